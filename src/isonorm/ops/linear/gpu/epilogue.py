"""The GEMM epilogue: row scales, bias and the output store."""

import triton
import triton.language as tl

from isonorm.backends.gpu.convert import get_magnitude_bits
from isonorm.ops.linear import problem
from isonorm.ops.linear.gpu.operands import expand_to_accumulator

MIN_FIRST_EXPONENT = tl.constexpr(problem.MIN_FIRST_EXPONENT)
MAX_FIRST_EXPONENT = tl.constexpr(problem.MAX_FIRST_EXPONENT)


@triton.jit
def apply_row_factors(acc: tl.tensor, x_factor: tl.tensor, weight_factor: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """`acc * x_factor * weight_factor`, with no intermediate overflow or underflow."""
    if CONFIG.has_two_row_factors:
        exponent = get_exponent(x_factor)
        power, remainder = split_scale(
            x_factor, exponent - tl.minimum(tl.maximum(exponent, MIN_FIRST_EXPONENT), MAX_FIRST_EXPONENT)
        )
        y = acc * remainder * weight_factor * power
    else:
        y = acc * x_factor * weight_factor
    return y


@triton.jit
def get_exponent(values: tl.tensor) -> tl.tensor:
    return (get_magnitude_bits(values) >> 23) - 127


@triton.jit
def split_scale(scale: tl.tensor, exponent: tl.tensor) -> tl.tuple:
    """Return `2**exponent` and the exact quotient `scale / 2**exponent`."""
    reciprocal = ((127 - exponent) << 23).to(tl.float32, bitcast=True)
    return ((127 + exponent) << 23).to(tl.float32, bitcast=True), scale * reciprocal


@triton.jit
def add_bias(
    y: tl.tensor, bias: tl.tensor, stride: tl.tensor, n: tl.tensor, column_count: tl.tensor, WEIGHT: tl.constexpr
) -> tl.tensor:
    if bias is not None:
        y += expand_to_accumulator(tl.load(bias + n.to(tl.int64) * stride, n < column_count).to(tl.float32), WEIGHT)
    return y


@triton.jit
def get_output_pointers(
    out: tl.tensor, m: tl.tensor, n: tl.tensor, row_count: tl.tensor, column_count: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """The pointers and the bounds mask of rows `m` and columns `n`, oriented as the accumulator is."""
    X: tl.constexpr = CONFIG.x
    WEIGHT: tl.constexpr = CONFIG.weight
    ptrs = out + expand_to_accumulator(m.to(tl.int64) * column_count, X) + expand_to_accumulator(n, WEIGHT)
    return ptrs, expand_to_accumulator(m < row_count, X) & expand_to_accumulator(n < column_count, WEIGHT)


@triton.jit
def store_with_tma(out_desc: tl.tensor_descriptor, first_row: tl.tensor, first_column: tl.tensor, y: tl.tensor) -> None:
    """Store `y` in column chunks of the descriptor's width, since the next tile's loads occupy most shared memory."""
    if y.shape[1] == out_desc.block_shape[1]:
        out_desc.store([first_row.to(tl.int32), first_column.to(tl.int32)], y)
    else:
        HALF: tl.constexpr = y.shape[1] // 2
        left_half, right_half = tl.split(tl.permute(tl.reshape(y, (y.shape[0], 2, HALF)), (0, 2, 1)))
        store_with_tma(out_desc, first_row, first_column, left_half)
        store_with_tma(out_desc, first_row, first_column + HALF, right_half)
