"""The options that skip an intermediate rounding, to match other libraries."""

import functools

import pytest
import torch

import isonorm
from isonorm import FP8, Rope
from isonorm.audit.inputs import make_edge_case_rows, make_typical_rows
from support import quant_spec, spec
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP16, FP32, get_stored_tensors, make_scheme, move_arguments, randn

SHAPES = {"narrow": (140, 100), "many": (2200, 1152), "streamed": (16, 33024)}


def run_in_place(function, device, arguments, output="out", **options):
    """Run in place, where the rescale fallback and later passes could read inputs that are already overwritten."""
    operands = {name: tensor.to(device, copy=True) for name, tensor in arguments.items()}
    outputs = {output: operands["x"], "residual_out": operands["residual"]}
    result = getattr(isonorm, function)(**operands, **outputs, round_sum=False, **options)
    return result[0], operands["x"], operands["residual"]


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(("function", "dtype"), [("add_rms_norm", FP16), ("add_layer_norm", BF16)])
def test_norm_of_the_unrounded_sum_in_place(device, function, dtype, shape):
    arguments = {"x": make_edge_case_rows(shape, dtype, 0), "residual": make_edge_case_rows(shape, dtype, 1)}
    if function == "add_layer_norm":
        arguments["gate"] = make_typical_rows((shape[0], 1), FP32, 2)
    expected = spec.evaluate(function, **arguments, round_sum=False)
    assert_bitwise_equal(run_in_place(function, device, arguments)[1:], expected)
    assert not torch.equal(expected[0][:4], spec.evaluate(function, **arguments)[0][:4])


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("FP8", {"amax_bound": torch.tensor([2.5]), "amax_floor": 1.5}, SHAPES["streamed"]),
        ("FP8", {"per": "tensor"}, SHAPES["narrow"]),
        ("NVFP4", {"global_scale": 100.0}, SHAPES["many"]),
    ],
    ids=["token", "tensor", "nvfp4"],
)
def test_quantizing_the_unrounded_result_with_unquantized_out(device, name, options, shape):
    arguments = {"x": make_edge_case_rows(shape, BF16, 0), "residual": make_edge_case_rows(shape, BF16, 1)}
    y, h = spec.evaluate("add_rms_norm", **arguments, round_sum=False, out_dtype=FP32)
    quant = make_scheme(name, device, **options)
    quantized, *unquantized = run_in_place(
        "add_rms_norm", device, arguments, "unquantized_out", quant=quant, round_before_quant=False
    )
    assert_bitwise_equal(
        (get_stored_tensors(quantized), *unquantized), (quant_spec.quantize(y, name, **options), y.to(BF16), h)
    )
    assert quantized.source_dtype == BF16


def test_rotating_the_unrounded_result(device):
    x, (cos, sin) = make_edge_case_rows((16, 128), BF16, 0), make_typical_rows((2, 16, 64), FP32, 1) / 4
    y = isonorm.rms_norm(x.to(device), rope=Rope(cos.to(device), sin.to(device), round_before=False))
    assert_bitwise_equal(y, spec.apply_rotary(spec.evaluate("rms_norm", x, out_dtype=FP32), cos, sin, out_dtype=BF16))


def test_reported_values(device):
    """With the defaults, the audit's probes see 0.447265625 and 1.25."""
    make_row = functools.partial(torch.tensor, dtype=BF16, device=device)
    assert isonorm.add_rms_norm(make_row([1, 3]), make_row([2**-8, 0]), round_sum=False)[0][0] == 0.44921875
    quantized = isonorm.rms_norm(make_row([2, 5]), quant=FP8(scale=1.0), round_before_quant=False)
    assert quantized.data.float().tolist() == [0.5, 1.375]


def test_gradients_equal_those_with_a_float32_residual(device):
    def compute_gradients(residual_dtype, round_sum):
        tensors = {"x": randn(70, 512), "residual": randn(70, 512, seed=1), "weight": randn(512, seed=2)}
        x, residual, weight = leaves = [tensor.requires_grad_() for tensor in move_arguments(device, tensors).values()]
        y, _ = isonorm.add_rms_norm(x, residual.to(residual_dtype), weight, round_sum=round_sum)
        return torch.autograd.grad(y, leaves, randn(70, 512, seed=3).to(device))

    assert_bitwise_equal(compute_gradients(BF16, False), compute_gradients(FP32, True))


@pytest.mark.parametrize("option", ["round_sum", "round_before_quant"])
def test_non_boolean_option_raises(option):
    x = randn(2, 64)
    with pytest.raises(TypeError, match=f"{option} must be True or False, got None"):
        isonorm.add_rms_norm(x, x, quant=FP8(), **{option: None})
