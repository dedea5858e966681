"""The GEMM's slow path for sums that overflow before they are scaled. `FALLBACK` is a `FallbackConfig`."""

import triton
import triton.language as tl

from isonorm.backends.gpu.convert import get_magnitude_bits
from isonorm.backends.gpu.memory import downcast
from isonorm.ops.linear import problem
from isonorm.ops.linear.gpu.epilogue import add_bias, get_exponent, get_output_pointers, split_scale
from isonorm.ops.linear.gpu.operands import (
    OperandLayout,
    OperandPanel,
    expand_to_accumulator,
    load_block,
    load_group_scale,
    load_row_factor,
    make_panel,
)
from isonorm.ops.linear.problem import LinearOperands

MIN_PRESCALE_EXPONENT = tl.constexpr(problem.MIN_PRESCALE_EXPONENT)
MAX_PRESCALE_EXPONENT = tl.constexpr(problem.MAX_PRESCALE_EXPONENT)


@triton.jit
def recompute_nonfinite(
    first_m: tl.tensor,
    first_n: tl.tensor,
    base_ptrs: LinearOperands,
    x_layout: OperandLayout,
    weight_layout: OperandLayout,
    bias_stride: tl.tensor,
    FALLBACK: tl.constexpr,
) -> None:
    """Recompute the stored elements of a subtile that are not finite, since their sums may have overflowed.

    Here the quantized values are multiplied by their scales' powers of two before the dot, so that each term has its
    true magnitude. `FALLBACK` is the same for every tile shape, and finite elements are not rewritten, so the result
    stays batch-invariant.
    """
    X: tl.constexpr = FALLBACK.x
    WEIGHT: tl.constexpr = FALLBACK.weight
    m, n = first_m + tl.arange(0, X.panel_rows), first_n + tl.arange(0, WEIGHT.panel_rows)
    ptrs, mask = get_output_pointers(base_ptrs.out, m, n, x_layout.row_count, weight_layout.row_count, FALLBACK)
    is_nonfinite = get_magnitude_bits(tl.load(ptrs, mask, other=0.0).to(tl.float32)) >= 0x7F800000
    if tl.max(is_nonfinite.to(tl.int32)) > 0:
        x_panel = make_panel(base_ptrs.x, base_ptrs.x_scale, x_layout, first_m, X)
        weight_panel = make_panel(base_ptrs.weight, base_ptrs.weight_scale, weight_layout, first_n, WEIGHT)
        x_factor = expand_to_accumulator(load_row_factor(x_panel, base_ptrs.x_global_scale, X), X)
        weight_factor = expand_to_accumulator(
            load_row_factor(weight_panel, base_ptrs.weight_global_scale, WEIGHT), WEIGHT
        )
        y = tl.zeros(ptrs.shape, tl.float32)
        for k_start in tl.range(0, FALLBACK.k_size, FALLBACK.block_k, num_stages=1):
            x_values, x_remainder = _load_prescaled(x_panel, x_factor, k_start, X, FALLBACK)
            weight_values, weight_remainder = _load_prescaled(weight_panel, weight_factor, k_start, WEIGHT, FALLBACK)
            y = tl.fma(tl.dot(weight_values, x_values, None, FALLBACK.precision), x_remainder * weight_remainder, y)
        y = add_bias(y, base_ptrs.bias, bias_stride, n, weight_layout.row_count, WEIGHT)
        tl.store(ptrs, downcast(y, base_ptrs.out.dtype.element_ty, FALLBACK), is_nonfinite)


@triton.jit
def _load_prescaled(
    panel: OperandPanel, factor: tl.tensor, k_start: tl.tensor, OPERAND: tl.constexpr, FALLBACK: tl.constexpr
) -> tl.tuple:
    """Return a K block times the power of two in each row's scale, and the remainder of that scale."""
    scale = factor * load_group_scale(panel, k_start, OPERAND, FALLBACK)
    exponent = tl.minimum(tl.maximum(get_exponent(scale), MIN_PRESCALE_EXPONENT), MAX_PRESCALE_EXPONENT)
    power, remainder = split_scale(scale, exponent)
    values = load_block(panel, None, k_start, OPERAND, FALLBACK).to(tl.float32)
    return downcast((values if OPERAND.is_lhs else values.T) * power, FALLBACK.value_dtype, FALLBACK), remainder * (
        1 / OPERAND.e8m0_gain
    )
