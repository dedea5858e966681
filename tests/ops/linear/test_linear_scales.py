"""Scales in `linear`: partial blocks, and magnitudes at the limits of float32."""

import pytest
import torch

from isonorm import FP8, Quantized, linear, quantize
from support.assertions import assert_bitwise_equal
from support.linear_cases import (
    MAGNITUDES,
    SATURATING_SCHEMES,
    make_block_operand,
    make_saturating_operands,
    make_scaled_operands,
)
from support.tensors import E4M3, FP32, randn


def test_partial_block_has_its_own_scale(device):
    weight = Quantized(torch.ones(128, 192, device=device).to(E4M3), torch.tensor([[1.0, 2.0]], device=device))
    assert linear(torch.ones(1, 192, device=device), weight).tolist() == [[256.0] * 128]


@pytest.mark.parametrize(
    ("row_count", "column_count", "k_size"), [(1, 1, 192), (130, 300, 192), (257, 130, 40), (5, 129, 577)]
)
def test_partial_blocks_in_either_operand(device, row_count, column_count, k_size):
    (x, x_values), (weight, weight_values) = (make_block_operand(n, k_size, device) for n in (row_count, column_count))
    assert_bitwise_equal(x.dequantize(), x_values.float())
    expected = x_values @ weight_values.T
    tolerance = 2**-10 if device.type == "cuda" else 2**-19
    for operands in ((x, weight), (x_values.float(), weight), (x, weight_values.float())):
        torch.testing.assert_close(linear(*operands, out_dtype=FP32).double(), expected, rtol=tolerance, atol=0)


def test_gradients_through_partial_blocks(device):
    quantized, dequantized = make_block_operand(130, 192, device)
    tensor = randn(3, 192, dtype=FP32, device=device).requires_grad_()
    for operands in ((tensor, quantized), (quantized, tensor)):
        (gradient,) = torch.autograd.grad(linear(*operands, out_dtype=FP32).sum(), tensor)
        torch.testing.assert_close(gradient, dequantized.sum(0).float().expand(3, -1))


def test_scales_of_opposite_magnitudes_cancel(device):
    large, small = (quantize(torch.full((1, 128), value, device=device), FP8()) for value in (1e35, 1e-30))
    assert [linear(large, small).item(), linear(small, large).item()] == pytest.approx([1.28e7] * 2, rel=1e-6)


@pytest.mark.parametrize(
    "names",
    [
        ("row", "tensor"),
        ("int8", "int8"),
        ("nvfp4", "nvfp4"),
        ("group", "block"),
        ("e5m2", "block"),
        ("group16", "mxfp4"),
        ("mxfp8", "int8"),
        ("bf16", "row"),
        ("fp32", "block"),
        ("nvfp4", "bf16"),
    ],
    ids="-".join,
)
def test_scaling_order_causes_no_overflow_or_underflow(device, names):
    for magnitudes in MAGNITUDES:
        x, weight, expected = make_scaled_operands(names, magnitudes, device)
        y = linear(x, weight, out_dtype=FP32).double()
        torch.testing.assert_close(y, expected, rtol=2**-10 if device.type == "cuda" else 2**-19, atol=0)


@pytest.mark.parametrize("scheme", SATURATING_SCHEMES[::2], ids=["mxfp8", "group", "int8"])
def test_largest_finite_input_gives_a_finite_result(device, scheme):
    x, weight, expected = make_saturating_operands(scheme, device)
    torch.testing.assert_close(linear(x, weight).double(), expected, rtol=2**-16, atol=0)
