"""Operands of `linear`, shared by the device tests and the Triton interpreter tests."""

import torch

from isonorm import FP8, INT8, MXFP4, MXFP8, NVFP4, Quantized, quantize
from isonorm.core.int_math import cdiv
from support.tensors import BF16, E4M3, E5M2, FP32, randn

WIDE_RANGE_FORMS = {
    "row": FP8(),
    "tensor": FP8("tensor"),
    "e5m2": FP8(dtype=E5M2),
    "group": FP8(64),
    "group16": FP8(16),
    "block": FP8((128, 128)),
    "int8": INT8(),
    "nvfp4": NVFP4("tensor"),
    "mxfp8": MXFP8(),
    "mxfp4": MXFP4(),
    "bf16": BF16,
    "fp32": FP32,
}
SATURATING_SCHEMES = [MXFP8(), MXFP4(), FP8(64, power_of_two=True), FP8(power_of_two=True), INT8()]
MAGNITUDES = [(1e35, 1e-30), (1e-30, 1e35), (1e35, 1.0), (1.0, 1e35), (1e-19, 1e-18)]


def convert(x, form):
    """Cast x if `form` is a dtype, or quantize it if `form` is a scheme."""
    return x.to(form) if isinstance(form, torch.dtype) else quantize(x, form)


def values(operand):
    """Return a tensor or a `Quantized` in float64."""
    return (operand.dequantize() if isinstance(operand, Quantized) else operand).double()


def make_scaled_operands(names, magnitudes, device="cpu", row_counts=(3, 5)):
    """Return x and a weight, with K = 256 and positive values up to `magnitudes`, and their float64 GEMM."""
    x, weight = (
        convert((randn(row_count, 256, dtype=FP32, device=device, seed=row_count).sigmoid()) * magnitude, form)
        for form, magnitude, row_count in zip(map(WIDE_RANGE_FORMS.get, names), magnitudes, row_counts, strict=True)
    )
    return x, weight, values(x) @ values(weight).T


def make_saturating_operands(scheme, device="cpu"):
    """Return an x that `scheme` rounds up to ±2¹²⁸, a weight, and their float64 GEMM."""
    x = torch.tensor([[1.0], [-1.0]], device=device).repeat(1, 256) * torch.finfo(FP32).max
    x, weight = quantize(x, scheme), quantize(torch.full((5, 256), 1e-30, device=device), MXFP4())
    return x, weight, values(x) @ values(weight).T


def make_block_operand(row_count, column_count, device="cpu"):
    """Return positive FP8 data with a scale per 128 x 128 block, whole or partial, and its float64 values."""
    data = randn(row_count, column_count, dtype=FP32, device=device, seed=row_count).abs().to(E4M3)
    scale = randn(cdiv(row_count, 128), cdiv(column_count, 128), dtype=FP32, device=device, seed=1).exp()
    expanded = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:row_count, :column_count]
    return Quantized(data, scale), data.double() * expanded
