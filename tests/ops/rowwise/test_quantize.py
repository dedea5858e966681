"""Every scheme, unfused and fused, against the documented arithmetic."""

import pickle

import pytest
import torch

import isonorm
from isonorm.audit.inputs import make_edge_case_rows, make_typical_rows
from support import quant_spec, spec
from support.assertions import assert_bitwise_equal, assert_quantize_matches_spec
from support.tensors import (
    BF16,
    E5M2,
    FNUZ,
    FP16,
    FP32,
    get_stored_tensors,
    make_scheme,
    move_arguments,
    randn,
)

SCHEMES = {
    "token": ("FP8", {}),
    "bounded": ("FP8", {"amax_bound": 1.5, "dtype": FNUZ, "maximum": 224}),
    "static": ("FP8", {"scale": 0.3}),
    "tensor": ("FP8", {"per": "tensor"}),
    "group": ("FP8", {"per": 128, "column_major": True}),
    "power of two": ("FP8", {"per": 32, "power_of_two": True, "dtype": E5M2}),
    "block": ("FP8", {"per": (128, 128)}),
    "int8": ("INT8", {}),
    "nvfp4": ("NVFP4", {"global_scale": 100.0}),
    "nvfp4 dynamic": ("NVFP4", {"global_scale": "tensor"}),
    "mxfp8": ("MXFP8", {}),
    "mxfp4": ("MXFP4", {"swizzled": False}),
    "mxfp4 even": ("MXFP4", {"scale_rounding": "even"}),
}


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("options", [{"scale": 0.02}, {"per": "token"}, {"per": "tensor"}], ids=str)
def test_fp8_bytes_from_one_row_to_4096(device, dtype, options):
    for row_count in (1, 2, 7, 64, 513, 4096):
        gaussian = randn(row_count, 4096, dtype=FP32, seed=row_count)
        heavy_tailed = (gaussian / randn(row_count, 4096, dtype=FP32).abs().sqrt()).clamp(-6e4, 6e4)
        zero_rows = gaussian * (torch.arange(row_count)[:, None] % 3 != 0)
        for x in (gaussian, heavy_tailed, zero_rows):
            assert_quantize_matches_spec(x.to(dtype), "FP8", device, **options)


@pytest.mark.parametrize("shape", [(140, 128), (2200, 1152), (16, 33024)], ids=["narrow", "many", "streamed"])
@pytest.mark.parametrize("label", SCHEMES)
def test_fused_quantization_equals_unfused_calls(device, label, shape):
    name, options = SCHEMES[label]
    x, residual = make_edge_case_rows(shape, BF16, 0), make_edge_case_rows(shape, BF16, 1)
    arguments = {"residual": residual, "mod_scale": make_typical_rows(shape[-1:], FP32, 2)}
    y, h = spec.evaluate("add_layer_norm", x, **arguments)
    x, arguments = x.to(device), move_arguments(device, arguments)
    in_place = {"unquantized_out": x, "residual_out": arguments["residual"]}
    fused, _ = isonorm.add_layer_norm(x, **arguments, **in_place, quant=make_scheme(name, **options))
    assert_bitwise_equal((x, arguments["residual"]), (y, h))
    assert_bitwise_equal(fused, assert_quantize_matches_spec(y, name, device, **options))


@pytest.mark.parametrize("label", ["tensor", "nvfp4 dynamic"])
def test_per_tensor_scale_of_one_row_in_the_rescale_fallback(device, label):
    (name, options), x = SCHEMES[label], make_edge_case_rows((16, 2048), BF16, 0)
    for row in (0, 4, 9, 14):
        fused = isonorm.layer_norm(x[row].to(device), quant=make_scheme(name, **options))
        assert_bitwise_equal(
            get_stored_tensors(fused), quant_spec.quantize(spec.evaluate("layer_norm", x[row]), name, **options)
        )


@pytest.mark.parametrize("label", [label for label in SCHEMES if label not in ("bounded", "static", "nvfp4")])
def test_dynamic_schemes_round_trip_within_half_a_step_at_any_magnitude(device, label):
    name, options = SCHEMES[label]
    for magnitude in (1e-30, 1.0, 1e35):
        x = randn(140, 1152, dtype=FP32, device=device) * magnitude
        result = isonorm.quantize(x, make_scheme(name, **options))
        # Half the format's largest spacing, relative to its maximum. Power-of-two and NVFP4 scales widen the bound.
        relative_error = {E5M2: 1 / 8, torch.int8: 1 / 254, torch.float4_e2m1fn_x2: 1 / 3}.get(
            result.data.dtype, 1 / 16
        )
        amax = x.abs().max() if label in ("tensor", "block") else x.abs().amax(-1, keepdim=True)
        assert result.shape == x.shape
        assert ((result.dequantize() - x).abs() <= relative_error * 1.001 * amax).all()


@pytest.mark.parametrize("label", [label for label in SCHEMES if label != "static"])
def test_nan_propagates_only_within_its_row(device, label):
    (name, options), x = SCHEMES[label], randn(140, 1152, dtype=FP32, device=device)
    x[0, 0] = 10  # so that the amax of the tensor and of the first block are not in the rows that change
    clean = isonorm.quantize(x, make_scheme(name, **options)).dequantize()
    x[5, 3], x[6, 0] = torch.nan, -torch.inf
    contaminated = isonorm.quantize(x, make_scheme(name, **options)).dequantize()
    other_rows = [row for row in range(140) if row not in (5, 6)]
    assert_bitwise_equal(contaminated[other_rows], clean[other_rows])
    assert contaminated[5, 3].isnan()
    assert (
        contaminated[6, 0].item() == pytest.approx(-10) if label in ("tensor", "block") else contaminated[6, 0].isnan()
    )


@pytest.mark.parametrize(
    ("scale_rounding", "amax", "scale", "values"),
    [
        ("up", 6.5, 2, [6, 0]),
        ("even", 6.5, 1, [6, 0.5]),
        ("even", 7.0, 2, [8, 0]),
        ("even", 3.25, 0.5, [3, 0.5]),
        ("down", 7.5, 1, [6, 0.5]),
        ("down", 8.0, 2, [8, 0]),
    ],
)
def test_mxfp4_scale_rounding(device, scale_rounding, amax, scale, values):
    x = torch.tensor([amax] + [0.5] * 31, device=device)
    result = isonorm.quantize(x, isonorm.MXFP4(swizzled=False, scale_rounding=scale_rounding))
    assert (result.scale.float().item(), result.dequantize()[:2].tolist()) == (scale, values)


@pytest.mark.parametrize("scale_rounding", ["even", "down"])
@pytest.mark.parametrize(("name", "options"), [("MXFP4", {}), ("MXFP8", {}), ("MXFP8", {"dtype": E5M2})], ids=str)
def test_mx_scale_rounding_around_every_threshold(device, name, options, scale_rounding):
    """Each amax is a float32 with four mantissa bits, of any exponent, or one of its two neighbors."""
    bits = (torch.arange(256 * 16)[:, None] << 19) + torch.tensor([-1, 0, 1])
    x = bits.clamp(min=0).int().view(FP32).view(-1, 1) * torch.linspace(-1, 0.9, 32)
    assert_quantize_matches_spec(x, name, device, scale_rounding=scale_rounding, **options)


def test_scale_rounding_survives_export_compilation_and_pickling(device):
    quant = pickle.loads(pickle.dumps(isonorm.MXFP4(scale_rounding="even")))

    class Quantizer(torch.nn.Module):
        def forward(self, x):
            return isonorm.quantize(x, quant), isonorm.quantize(x, isonorm.MXFP4(scale_rounding="down"))

    x = randn(64, 32, dtype=FP32, device=device)
    expected = [quant_spec.quantize(x, "MXFP4", scale_rounding=rounding) for rounding in ("even", "down")]
    exported = torch.export.export(Quantizer(), (x,)).module()
    for function in (exported, torch.compile(Quantizer(), fullgraph=True, backend="aot_eager")):
        assert_bitwise_equal(tuple(map(get_stored_tensors, function(x))), tuple(expected))


def test_fp4_dequantizes_under_inductor(device):
    """Covers a direct call, and the one in the backward pass of `linear` with a frozen weight."""

    def run_layer(x, weight):
        return isonorm.linear(x, weight), weight.dequantize()

    weight = isonorm.quantize(randn(5, 64, device=device), isonorm.NVFP4(3.7))
    x, results = randn(3, 64, dtype=FP32, device=device, seed=1).requires_grad_(), []
    for function in (run_layer, torch.compile(run_layer, fullgraph=True)):
        y, values = function(x, weight)
        results.append((y.detach(), values, *torch.autograd.grad(y, x, torch.eye(3, 5, device=device))))
    assert_bitwise_equal(*results)
