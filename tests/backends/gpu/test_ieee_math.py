"""Hopper's branch-free sqrt, reciprocal and division equal the general instructions at every value in their ranges."""

import pytest
import torch
import triton
import triton.language as tl

from isonorm.backends.gpu import ieee_math
from isonorm.core.numerics import MIN_SCALE, MIN_VAR_PLUS_EPS

pytestmark = pytest.mark.gpu

BLOCK, FLOAT32_MAX = 4096, torch.finfo(torch.float32).max
MIN_SCALE_CONSTEXPR = tl.constexpr(MIN_SCALE)


@triton.jit
def count_mismatches_kernel(counts, first_bits, last_bits, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    bits = first_bits + tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = bits.to(tl.int32).to(tl.float32, bitcast=True)
    if FUNCTION == "sqrt":
        actual, expected = ieee_math.sqrt_rn(x), tl.sqrt_rn(x)
    elif FUNCTION == "reciprocal":
        actual, expected = ieee_math.rcp_rn(x), tl.div_rn(1.0, x)
    else:
        actual = tl.maximum(ieee_math.div_rn(x, FUNCTION), MIN_SCALE_CONSTEXPR)
        expected = tl.maximum(tl.div_rn(x, FUNCTION), MIN_SCALE_CONSTEXPR)
    tl.store(counts + tl.program_id(0), tl.sum(((actual != expected) & (bits <= last_bits)).to(tl.int32), 0))


def count_mismatches(function, min_value, max_value):
    if torch.cuda.get_device_capability() != (9, 0) or torch.version.hip:
        pytest.skip("ieee_math is used only on Hopper")
    first_bits, last_bits = torch.tensor([min_value, max_value]).view(torch.int32).tolist()
    counts = torch.full((triton.cdiv(last_bits + 1 - first_bits, BLOCK),), -1, device="cuda")
    count_mismatches_kernel[counts.shape](counts, first_bits, last_bits, function, BLOCK, enable_fp_fusion=False)
    return int(counts.abs().sum())


def test_sqrt():
    assert count_mismatches("sqrt", MIN_VAR_PLUS_EPS, FLOAT32_MAX) == 0
    assert count_mismatches("sqrt", 0.0, MIN_VAR_PLUS_EPS) > 0


def test_reciprocal():
    assert count_mismatches("reciprocal", MIN_SCALE, 2.0**122) == 0
    assert FLOAT32_MAX / min(ieee_math.TESTED_DIVISORS) < 2.0**122


@pytest.mark.parametrize("divisor", ieee_math.TESTED_DIVISORS)
def test_divide(divisor):
    assert count_mismatches(divisor, 0.0, FLOAT32_MAX) == 0
