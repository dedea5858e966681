"""The arithmetic of docs/arithmetic.md, one function per step. `cpu/stages.py` has the same functions."""

from typing import NamedTuple

import triton
import triton.language as tl

from isonorm.backends.gpu import ieee_math
from isonorm.backends.gpu.convert import get_magnitude_bits
from isonorm.backends.gpu.memory import RowPointers, round_to_dtype, upcast
from isonorm.core import numerics
from isonorm.ops.rowwise.gpu.activations import apply_activation
from isonorm.ops.rowwise.gpu.addressing import Span, get_columns, load_span, store_tile
from isonorm.ops.rowwise.problem import STATISTICS, RowOperands

MIN_VAR_PLUS_EPS = tl.constexpr(numerics.MIN_VAR_PLUS_EPS)
MAX_MEAN_RATIO = tl.constexpr(numerics.MAX_MEAN_RATIO)
RESCALE_EXPONENT = tl.constexpr(numerics.RESCALE_EXPONENT)
SCALE_INDEX, PIVOT_INDEX, MEAN_INDEX, RSTD_INDEX = map(tl.constexpr, range(len(STATISTICS)))


class ParameterSpans(NamedTuple):
    """A span of each tensor that is applied after normalizing."""

    weight: Span
    bias: Span
    mod_scale: Span
    mod_scale_bias: Span
    mod_shift: Span
    mod_shift_bias: Span
    gate: Span
    smooth: Span
    channel_scale: Span


@triton.jit
def load_parameters(
    ptrs: RowOperands,
    row_mask: tl.tensor,
    first_tile: tl.tensor,
    SPAN_TILES: tl.constexpr,
    CONFIG: tl.constexpr,
    PARTNERS: tl.constexpr = False,
) -> ParameterSpans:
    return ParameterSpans(
        load_span(ptrs.weight, row_mask, first_tile, SPAN_TILES, CONFIG, False, PARTNERS),
        load_span(ptrs.bias, row_mask, first_tile, SPAN_TILES, CONFIG, False, PARTNERS),
        load_span(ptrs.mod_scale, row_mask, first_tile, SPAN_TILES, CONFIG, False, PARTNERS),
        load_span(ptrs.mod_scale_bias, row_mask, first_tile, SPAN_TILES, CONFIG, False, PARTNERS),
        load_span(ptrs.mod_shift, row_mask, first_tile, SPAN_TILES, CONFIG, False, PARTNERS),
        load_span(ptrs.mod_shift_bias, row_mask, first_tile, SPAN_TILES, CONFIG, False, PARTNERS),
        load_span(ptrs.gate if CONFIG.stages.gate_last else (), row_mask, first_tile, SPAN_TILES, CONFIG),
        load_span(ptrs.smooth, row_mask, first_tile, SPAN_TILES, CONFIG),
        load_span(ptrs.given_scale if CONFIG.stages.channel_scale else (), row_mask, first_tile, SPAN_TILES, CONFIG),
    )


@triton.jit
def load_inputs(
    ptrs: RowOperands, row_mask: tl.tensor, first_tile: tl.tensor, SPAN_TILES: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """Load spans of x, the residual, the input gate and its bias."""
    return (
        # `ptrs.x` is absent if the amax pass has already stored h in `residual_out`.
        load_span(
            ptrs.x if len(ptrs.x) > 0 else ptrs.residual_out,
            row_mask,
            first_tile,
            SPAN_TILES,
            CONFIG,
            PERMUTED=CONFIG.tiling.permuted_width > 1,
        ),
        load_span(ptrs.residual, row_mask, first_tile, SPAN_TILES, CONFIG),
        load_span(() if CONFIG.stages.gate_last else ptrs.gate, row_mask, first_tile, SPAN_TILES, CONFIG),
        load_span(ptrs.gate_bias, row_mask, first_tile, SPAN_TILES, CONFIG),
    )


@triton.jit
def add_residual(
    ptrs: RowOperands, row_mask: tl.tensor, first_tile: tl.tensor, inputs: tl.tuple, CONFIG: tl.constexpr
) -> Span:
    """Compute a span of h in float32: `x`, `silu(gate) * x`, or `residual + gate * x`.

    With `round_sum`, the sum is stored and rounded here. Otherwise `store_residual_sum` stores it later.
    """
    x, residual, gate, gate_bias = inputs
    span = ()
    for k in tl.static_range(len(x)):
        h = upcast(x[k], CONFIG.arch)
        if CONFIG.stages.gate_first:
            h = round_to_dtype(
                apply_activation(upcast(gate[k], CONFIG.arch), "silu") * h, CONFIG.stages.inner_dtype, CONFIG.arch
            )
        elif len(gate) > 0:
            h *= _add_bias(gate, gate_bias, k, CONFIG)
        if len(residual) > 0:
            h += upcast(residual[k], CONFIG.arch)
            if CONFIG.stages.round_sum:
                h = upcast(store_tile(ptrs.residual_out, row_mask, first_tile + k, h, CONFIG), CONFIG.arch)
        span += (h,)
    return span


@triton.jit
def store_residual_sum(
    ptrs: RowOperands, row_mask: tl.tensor, first_tile: tl.tensor, span: Span, CONFIG: tl.constexpr
) -> None:
    """Store h if `round_sum` is off. In place, this overwrites the inputs, so h cannot be recomputed afterwards."""
    if not CONFIG.stages.round_sum and len(ptrs.residual_out) > 0:
        for k in tl.static_range(len(span)):
            store_tile(ptrs.residual_out, row_mask, first_tile + k, span[k], CONFIG)


@triton.jit
def _add_bias(span: Span, bias: Span, k: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    return (
        upcast(span[k], CONFIG.arch) + upcast(bias[k], CONFIG.arch) if len(bias) > 0 else upcast(span[k], CONFIG.arch)
    )


@triton.jit
def subtract_shift(span: Span, shift: tl.tensor, first_tile: tl.tensor, CONFIG: tl.constexpr) -> Span:
    """Subtract `shift` from each row, and keep the columns past `width` at zero."""
    shifted = ()
    for k in tl.static_range(len(span)):
        shifted += (tl.where(get_columns(first_tile + k, CONFIG) < CONFIG.tiling.width, span[k] - shift[:, None], 0.0),)
    return shifted


@triton.jit
def accumulate_tiles(acc: tl.tensor, span: Span, SQUARE: tl.constexpr) -> tl.tensor:
    """Add the tiles of `span`, or their squares, to the tile `acc` in order. `acc` is None for the first span."""
    for k in tl.static_range(len(span)):
        term = span[k] * span[k] if SQUARE else span[k]
        acc = term if acc is None else acc + term
    return acc


@triton.jit
def reduce_pairwise(tile: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Sum each row of `tile` in a pairwise tree.

    Each addition has two terms, so the layout cannot change the result.
    """
    for level in tl.static_range(16):
        if tile.shape[1] > 1:
            pairs = tl.reshape(tile, (CONFIG.tiling.block_rows, tile.shape[1] // 2, 2))
            if (1 << level) < CONFIG.tiling.warp_columns:
                tile = tl.sum(pairs, 2)
            else:
                # Across warps, `tl.split` costs one barrier for all levels, and `tl.sum` two per level.
                left, right = tl.split(pairs)
                tile = left + right
    # The reshapes leave a layout that would replicate whole rows in each thread if it propagated to the tiles. It
    # cannot propagate through an axis that is reduced as axis 0 here and expanded as axis 1 by `[:, None]`.
    return tl.sum(tl.trans(tile), 0)


@triton.jit
def compute_mean(acc: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    # Adding +0 makes the sign of a zero sum independent of the padding.
    return (acc + 0.0) * (1.0 / CONFIG.tiling.width)


@triton.jit
def compute_span_mean(span: Span, SQUARE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """The mean of each row, or of its squares, for a `span` that covers the whole row."""
    return compute_mean(reduce_pairwise(accumulate_tiles(None, span, SQUARE), CONFIG), CONFIG)


@triton.jit
def are_statistics_reliable(mean: tl.tensor, variance: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """Whether the statistics are free of overflow, underflow and cancellation. `mean` is None for RMSNorm."""
    var_plus_eps = variance + eps
    reliable = (var_plus_eps >= MIN_VAR_PLUS_EPS) & (var_plus_eps < float("inf"))
    if mean is not None:
        reliable &= (mean * mean < variance * MAX_MEAN_RATIO) | (mean == 0.0)
    return reliable


@triton.jit
def compute_rescale_factor(amax_bits: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """The power of two that scales `max(amax, sqrt(eps))` to about `2**RESCALE_EXPONENT`."""
    exponent = tl.maximum(amax_bits >> 23, ((get_magnitude_bits(tl.cast(eps, tl.float32)) >> 23) + 127) >> 1)
    return ((-exponent + 254 + RESCALE_EXPONENT) << 23).to(tl.float32, bitcast=True)


@triton.jit
def compute_rstd(var_plus_eps: tl.tensor, USE_FAST_PATH: tl.constexpr) -> tl.tensor:
    """`1 / sqrt(var_plus_eps)`. `USE_FAST_PATH` needs Hopper, and is valid only where the statistics are reliable."""
    return (
        ieee_math.rcp_rn(ieee_math.sqrt_rn(var_plus_eps)) if USE_FAST_PATH else tl.div_rn(1.0, tl.sqrt_rn(var_plus_eps))
    )


@triton.jit
def store_statistics(
    row_ptrs: RowPointers, row_mask: tl.tensor, scale: tl.tensor, shifts: tl.tuple, rstd: tl.tensor
) -> None:
    """Store each row's `problem.STATISTICS`. `scale` may be None. `shifts` is `()`, `(mean,)` or `(pivot, mean)`."""
    if len(row_ptrs) > 0:
        tl.store(row_ptrs.base_ptrs, 1.0 if scale is None else scale, row_mask)
        tl.store(row_ptrs.base_ptrs + PIVOT_INDEX, shifts[0] if len(shifts) > 1 else 0.0, row_mask)
        tl.store(row_ptrs.base_ptrs + MEAN_INDEX, shifts[len(shifts) - 1] if len(shifts) > 0 else 0.0, row_mask)
        tl.store(row_ptrs.base_ptrs + RSTD_INDEX, rstd, row_mask)


@triton.jit
def apply_weight(
    values: tl.tensor, weight: Span, k: tl.constexpr, offset: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    if len(weight) > 0:
        values *= upcast(weight[k], CONFIG.arch) if offset is None else upcast(weight[k], CONFIG.arch) + offset
    return values


@triton.jit
def compute_output(
    h: tl.tensor,
    rstd: tl.tensor,
    parameters: ParameterSpans,
    k: tl.constexpr,
    weight_offset: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Normalize or activate `h`, round to `round_to`, and apply tile `k` of the weight, bias, modulation and gate."""
    y = h
    if CONFIG.stages.normalize:
        y *= rstd
    if CONFIG.stages.activation is not None:
        y = apply_activation(y, CONFIG.stages.activation, CONFIG.arch.is_hopper)
    if CONFIG.stages.round_to is not None:
        y = round_to_dtype(y, CONFIG.stages.round_to, CONFIG.arch)
    y = apply_weight(y, parameters.weight, k, weight_offset, CONFIG)
    if len(parameters.bias) > 0:
        y += upcast(parameters.bias[k], CONFIG.arch)
    if len(parameters.mod_scale) > 0:
        y *= 1.0 + _add_bias(parameters.mod_scale, parameters.mod_scale_bias, k, CONFIG)
    if len(parameters.mod_shift) > 0:
        y += _add_bias(parameters.mod_shift, parameters.mod_shift_bias, k, CONFIG)
    if len(parameters.gate) > 0:
        y = apply_activation(upcast(parameters.gate[k], CONFIG.arch), "silu") * round_to_dtype(
            y, CONFIG.stages.inner_dtype, CONFIG.arch
        )
    return y
