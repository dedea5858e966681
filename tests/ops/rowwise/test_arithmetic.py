"""The norms match the documented arithmetic bitwise, and are accurate against float64."""

import pytest
import torch

import isonorm
from isonorm.audit import digests
from isonorm.audit.inputs import make_edge_case_rows, make_typical_rows
from support import oracle, quant_spec, spec
from support.assertions import assert_bitwise_equal, assert_matches_spec
from support.tensors import BF16, DTYPES, FP16, FP32, NORM_FUNCTIONS, as_tuple, make_norm_inputs, move_arguments, randn

# Both sides of every change of tile width, kernel and segment count.
WIDTHS = [1, 2, 32, 33, 64, 65, 128, 129, 256, 257, 1024, 1025, 2048, 2049, 8192, 8193, 16384, 16385, 32768, 32769]
WIDTHS += [131072, 131073, 2**20]
RECORDED_OPTIONS = {
    "fp8 tensor": {"per": "tensor", "dtype": torch.float8_e5m2},
    "fp8 group": {"per": 128, "power_of_two": True},
    "fp8 block": {"per": (128, 128)},
    "fnuz": {"dtype": torch.float8_e4m3fnuz, "scale": 0.013, "maximum": 224},
    "nvfp4": {"global_scale": 100.0},
    "mxfp8 even": {"scale_rounding": "even"},
    "mxfp8 down": {"scale_rounding": "down"},
    "mxfp4 even": {"scale_rounding": "even"},
    "mxfp4 down": {"scale_rounding": "down"},
}


@pytest.mark.parametrize("name", digests.DIGEST_CASES)
def test_recorded_digests(device, name):
    assert digests.reproduces_digest(digests.DIGEST_CASES[name], device)


@pytest.mark.parametrize("name", digests.DIGEST_CASES)
def test_recorded_digests_match_the_spec(name):
    case = digests.DIGEST_CASES[name]
    arguments = case.make_arguments()
    quant = arguments.pop("quant", None)
    y, *h = as_tuple(arguments["x"] if case.function == "quantize" else spec.evaluate(case.function, **arguments))
    if quant:
        y = quant_spec.quantize(y, type(quant).__name__, **RECORDED_OPTIONS.get(name, {}))
    assert digests.compute_digest((y, *h)) == case.digest


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("function", "dtype"), [("rms_norm", FP32), ("layer_norm", BF16)])
def test_reduction_order(device, function, dtype, width):
    assert_matches_spec(function, device, x=make_edge_case_rows((16, width), dtype, width), out_dtype=FP32)


@pytest.mark.parametrize("width", [3, 64, 5120, 2**20 - 8])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("subtract_mean", [False, True])
def test_accuracy_from_subnormals_to_the_largest_float(device, subtract_mean, dtype, width):
    x = make_edge_case_rows((16 if width > 5120 else 320, width), dtype, 1)
    x = x[x.isfinite().all(-1)]
    for eps in (0.0, 1e-30, 1e-5, 1e30):
        y = (isonorm.layer_norm if subtract_mean else isonorm.rms_norm)(x.to(device), eps=eps).cpu()
        ulps, min_tolerance = (8, 2**-20) if dtype == FP32 else (1, 2**-16)
        for rows, results in zip(x.chunk(16), y.chunk(16), strict=True):  # so that the float64 reference stays in cache
            expected = oracle.norm(rows, subtract_mean=subtract_mean, eps=eps)
            bound = (ulps * oracle.get_ulp(expected, dtype)).clamp(min=min_tolerance if subtract_mean else 0)
            assert ((results.double() - expected).abs() / bound).max() <= 1


@pytest.mark.parametrize("width", [1, 3, 769, 5120])
@pytest.mark.parametrize("dtype", DTYPES)
def test_layer_norm_of_a_constant_row_is_zero(device, dtype, width):
    values = make_edge_case_rows((16, 40), dtype, 2).flatten()
    x = values[values.isfinite()][:, None].repeat(1, width).to(device)
    for eps in (0.0, 1e-5):
        assert not isonorm.layer_norm(x, eps=eps).any()


@pytest.mark.parametrize("function", NORM_FUNCTIONS)
def test_nan_and_infinity_stay_in_their_row(device, function):
    x = randn(64, 128, device=device)
    norm = getattr(isonorm, function)
    clean = norm(**make_norm_inputs(function, x))
    x[5, 3], x[6, 0] = torch.nan, torch.inf
    contaminated = norm(**make_norm_inputs(function, x))
    clean, contaminated = (clean[0], contaminated[0]) if function.startswith("add") else (clean, contaminated)
    other_rows = [row for row in range(64) if row not in (5, 6)]
    assert_bitwise_equal(contaminated[other_rows], clean[other_rows])
    assert contaminated[5].isnan().all()
    assert contaminated[6, 0].isnan()


@pytest.mark.parametrize("residual_dtype", [BF16, FP32])
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_fused_add_equals_unfused_calls(device, name, residual_dtype):
    x, residual = (
        make_edge_case_rows((2, 64, 896), BF16, 0).to(device),
        make_edge_case_rows((2, 64, 896), residual_dtype, 1).to(device),
    )
    weight, gate = randn(896, device=device), randn(2, 1, 896, dtype=FP32, device=device)
    fused, unfused = getattr(isonorm, f"add_{name}"), getattr(isonorm, name)
    h = x + residual
    assert_bitwise_equal(fused(x, residual, weight), (unfused(h, weight, out_dtype=BF16), h))
    h = (residual + gate * x).to(residual_dtype)
    assert_bitwise_equal(fused(x, residual, weight, gate=gate), (unfused(h, weight, out_dtype=BF16), h))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_conversions_are_exact_for_every_value_and_tie(device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 256)
    zeros = torch.full(values.shape, -0.0, device=device)
    assert_bitwise_equal(isonorm.add_rms_norm(values.to(device), zeros)[1], values.float())

    next_values = (values.view(torch.int16) + 1).view(dtype).double()
    overflows = next_values.isinf() & values.isfinite()
    next_values[overflows] = (values.double().abs().log2().ceil().exp2() * values.sign())[overflows]
    ties = ((values.double() + next_values) / 2).float().view(torch.int32)
    near_ties = torch.cat([ties - 1, ties, ties + 1, torch.full_like(ties, 0x7FFFFFFF)]).view(FP32)
    zeros = torch.full(near_ties.shape, -0.0, dtype=dtype, device=device)
    assert_bitwise_equal(isonorm.add_rms_norm(near_ties.to(device), zeros)[1], near_ties.to(dtype))


@pytest.mark.parametrize(
    "shape", [(1536,), (4, 1536), (2, 1, 1, 1536), (2, 3, 1, 1536), (2, 3, 4, 1536), (2, 1, 1, 1), ()]
)
def test_broadcast_parameters_match_the_oracle(device, shape):
    x = make_typical_rows((2, 3, 4, 1536), FP16, 0)
    dtypes = {"weight": BF16, "bias": FP16, "mod_scale": FP32, "mod_shift": BF16}
    parameters = {name: randn(*shape, dtype=dtype, seed=seed) for seed, (name, dtype) in enumerate(dtypes.items())}
    y = isonorm.layer_norm(x.to(device), **move_arguments(device, parameters), weight_offset=0.5, out_dtype=FP32)
    expected = oracle.norm(x, subtract_mean=True, eps=1e-5, weight_offset=0.5, **parameters)
    torch.testing.assert_close(y.cpu().double(), expected, rtol=1e-5, atol=1e-5)
