"""Transposed inputs have their own kernels, or are copied first.

Results are bitwise identical to contiguous inputs'.
"""

import pytest
import torch

import isonorm
from isonorm import FP8, NVFP4, Rope
from isonorm.audit.inputs import make_edge_case_rows
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP16, FP32, randn

pytestmark = pytest.mark.gpu


def make_transposed(values):
    return values.mT.contiguous().mT


def make_rows(width, dtype=BF16, seed=0):
    """Two matrices, with more rows than a small batch. Programs straddle their boundary, and the end."""
    row_count = max(2**20 // width, 140) | 1
    return make_edge_case_rows((2 * row_count, width), dtype, seed).view(2, row_count, width).cuda()


@pytest.mark.parametrize("width", [3, 40, 128, 576, 1001, 1536, 4096, 5120, 7168, 16384, 40000])
def test_norms(width):
    x, residual, weight = make_rows(width), make_rows(width, seed=1), randn(width, device="cuda")
    assert_bitwise_equal(isonorm.rms_norm(make_transposed(x), weight), isonorm.rms_norm(x, weight))
    expected, x, residual = isonorm.add_layer_norm(x, residual, weight), make_transposed(x), make_transposed(residual)
    assert_bitwise_equal(isonorm.add_layer_norm(x, residual, weight, out=x, residual_out=residual), expected)


@pytest.mark.parametrize(("row_count", "width"), [(2, 9001), (31, 40000)])
def test_few_wide_rows(row_count, width):
    x = make_edge_case_rows((row_count, width), FP32, 0).cuda()
    for quant in (None, FP8(pad_rows=40)):
        assert_bitwise_equal(isonorm.layer_norm(make_transposed(x), quant=quant), isonorm.layer_norm(x, quant=quant))


def make_rope(x, **options):
    angles = randn(1, x.shape[1], 32, dtype=FP32, device="cuda")
    return Rope(angles.cos(), angles.sin(), head_size=64, **options)


def compute_output_and_gradient(x):
    y = isonorm.layer_norm(x.requires_grad_())
    return y.detach(), *torch.autograd.grad(y, x, y.detach())


CALLS = {
    "token": lambda x: isonorm.quantize(x, FP8()),
    "tensor": lambda x: isonorm.rms_norm(x, quant=FP8("tensor")),
    "group": lambda x: isonorm.quantize(x, FP8(128)),
    "block": lambda x: isonorm.quantize(x[0], FP8((128, 128))),
    "nvfp4": lambda x: isonorm.quantize(x, NVFP4(1.0)),
    "layer+nvfp4": lambda x: isonorm.layer_norm(x, quant=NVFP4(1.0)),
    "silu": lambda x: isonorm.silu_mul(x, x),
    "rotary_neox": lambda x: isonorm.rms_norm(x, rope=make_rope(x)),
    "rotary_interleaved": lambda x: isonorm.rms_norm(x, rope=make_rope(x, interleaved=True)),
    "qk": lambda x: isonorm.qk_rms_norm(x, x.contiguous(), *randn(2, x.shape[-1], device="cuda")),
    "gradient": compute_output_and_gradient,
}


@pytest.mark.parametrize(("width", "dtype"), [(128, FP32), (3072, FP16), (9216, BF16)])
@pytest.mark.parametrize("name", CALLS)
def test_other_stages(name, width, dtype):
    x = make_rows(width, dtype)
    if name in ("tensor", "block"):  # a single NaN would hide every other value
        x = randn(*x.shape, dtype=dtype, device="cuda")
    assert_bitwise_equal(CALLS[name](make_transposed(x)), CALLS[name](x))
