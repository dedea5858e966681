"""Passes over one row of h, which is in cache after the first pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from isonorm.backends.cpu import magnitudes, simd
from isonorm.backends.cpu.dtypes import ABSENT
from isonorm.backends.cpu.int_math import cdiv
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.memory import (
    RowPointer,
    broadcast_groups,
    is_tail,
    prefetch_vector,
    round_to_dtype,
    store_vector,
)
from isonorm.backends.cpu.simd import LANES, ONE, ZERO
from isonorm.backends.cpu.workspace import prefer_stack
from isonorm.core.numerics import SEGMENT_TILES
from isonorm.ops.rowwise.cpu import quantize, rotary, stages
from isonorm.ops.rowwise.cpu.config import (
    BLOCK,
    MAX_CACHED_WIDTH,
    STATIC,
    TENSOR,
    CpuQuantConfig,
    CpuRotaryConfig,
    CpuRowConfig,
)
from isonorm.ops.rowwise.cpu.stages import MEAN_INDEX, PIVOT_INDEX, RSTD_INDEX, SCALE_INDEX
from isonorm.ops.rowwise.problem import RowOperands

# NumPy booleans, since Numba would compile a specialization for each Python literal.
VALUES, SQUARES = np.bool_(False), np.bool_(True)


class RowTransform(NamedTuple):
    """A pass operates on `h * scale - pivot - mean`. The constants 1 and 0 fold away."""

    scale: np.float32
    pivot: np.float32
    mean: np.float32


@inline_jit
def stream_output(
    ptrs: RowOperands[RowPointer],
    row: int,
    transform: RowTransform,
    rstd: np.float32,
    prefetch_ptrs: RowOperands[RowPointer],
    args: Any,
    buffers: Any,
    CONFIG: CpuRowConfig,
    QUANT: CpuQuantConfig | None,
    ROTARY: CpuRotaryConfig | None,
) -> None:
    """Store the row's outputs, while prefetching the inputs of the later row `prefetch_ptrs`.

    `buffers` is the row kernel's workspace. `buffers.unquantized` holds up to `MAX_CACHED_WIDTH` values while their
    scale is computed.
    """
    if ptrs.statistics.dtype:
        statistics = simd.as_float32_pointer(ptrs.statistics.start)
        statistics[SCALE_INDEX], statistics[PIVOT_INDEX] = transform.scale, transform.pivot
        statistics[MEAN_INDEX], statistics[RSTD_INDEX] = transform.mean, rstd
    rotated = prefer_stack(buffers.rotated, CONFIG.width)
    if ROTARY is not None:
        for column in range(0, CONFIG.width, LANES):
            y = round_to_dtype(_compute_output(ptrs, transform, rstd, column, args, CONFIG), ROTARY.input_dtype)
            simd.store_float32(simd.offset_pointer(rotated, 4 * column), y)
        rotary.apply_rotary(
            rotated,
            prefer_stack(buffers.cos, CONFIG.width),
            prefer_stack(buffers.sin, CONFIG.width),
            ptrs,
            args,
            ROTARY,
        )
    if QUANT is None:
        for column in range(0, CONFIG.width, LANES):
            _prefetch_inputs(prefetch_ptrs, column)
            _store_outputs(ptrs, column, _get_output(ptrs, transform, rstd, rotated, column, args, CONFIG), CONFIG)
        return

    multiplier = quantize.load_known_multiplier(ptrs, row, args, QUANT)
    has_local_scales = QUANT.has_global_scale or (QUANT.granularity != STATIC and QUANT.granularity != TENSOR)
    computes_amax = QUANT.amax_pass or (has_local_scales and QUANT.granularity != BLOCK)
    # Both are multiples of the group size.
    amax_width, chunk_width = max(QUANT.group_size, LANES), max(QUANT.group_size * QUANT.groups_per_chunk, LANES)
    caches_values = (
        computes_amax
        and not QUANT.amax_pass
        and (CONFIG.normalize or CONFIG.activation != ABSENT)
        and chunk_width <= MAX_CACHED_WIDTH
    )
    unquantized = prefer_stack(buffers.unquantized, chunk_width)
    amax_buffer = simd.allocate_scratch()
    multiplier_buffer = simd.allocate_scratch()
    simd.store_zeros(amax_buffer)
    for chunk_start in range(0, CONFIG.width, chunk_width):
        chunk_end = min(chunk_start + chunk_width, CONFIG.width)
        for group_start in range(chunk_start, chunk_end if computes_amax else chunk_start, amax_width):
            amax = simd.splat(ZERO)
            for column in range(group_start, group_start + amax_width, LANES):
                y = _get_output(ptrs, transform, rstd, rotated, column, args, CONFIG)
                values = quantize.prepare_quant_input(y, ptrs, column, QUANT)
                amax = quantize.update_amax(amax, _mask_tail(values, ptrs.x, column), QUANT)
                if caches_values:
                    simd.store_float32(simd.offset_pointer(unquantized, 4 * (column - chunk_start)), values)
                    _store_outputs(ptrs, column, y, CONFIG)
            magnitudes.store_group_maxima(
                simd.offset_pointer(amax_buffer, (group_start - chunk_start) // QUANT.group_size * 4),
                amax,
                QUANT.group_size,
            )
        if QUANT.amax_pass:
            quantize.record_amax(ptrs, row, chunk_start, amax_buffer, QUANT)
            continue
        multipliers = (
            quantize.compute_group_multipliers(ptrs, row, chunk_start, amax_buffer, multiplier, args, QUANT)
            if has_local_scales
            else multiplier
        )
        simd.store_float32(multiplier_buffer, multipliers)
        for column in range(chunk_start, chunk_end, LANES):
            _prefetch_inputs(prefetch_ptrs, column)
            if caches_values:
                values = simd.load_float32(simd.offset_pointer(unquantized, 4 * (column - chunk_start)))
            else:
                y = _get_output(ptrs, transform, rstd, rotated, column, args, CONFIG)
                values = quantize.prepare_quant_input(y, ptrs, column, QUANT)
                _store_outputs(ptrs, column, y, CONFIG)
            lane_multipliers = (
                broadcast_groups(multiplier_buffer, column - chunk_start, QUANT.group_size)
                if QUANT.groups_per_chunk > 1
                else multipliers
            )
            quantize.store_quantized(ptrs.codes, column, values * lane_multipliers, QUANT)


@inline_jit
def _store_outputs(ptrs: RowOperands[RowPointer], column: int, y: Any, CONFIG: CpuRowConfig) -> None:
    if not CONFIG.round_sum:  # deferred: in place, h cannot be recomputed after this store
        stages.store_residual_sum(ptrs, column, stages.add_residual(ptrs, column))
    if ptrs.out.dtype:
        store_vector(ptrs.out, column, y)


@inline_jit
def run_rescale_fallback(
    ptrs: RowOperands[RowPointer], args: Any, CONFIG: CpuRowConfig
) -> tuple[RowTransform, np.float32]:
    """Return the transform and rstd of a row whose statistics were unreliable, by rescaling and reducing it again."""
    amax_bits = 0
    for column in range(0, CONFIG.width, LANES):
        amax_bits = max(amax_bits, simd.reduce_max_magnitude_bits(stages.load_norm_input(ptrs, column, CONFIG)))
    scale = stages.compute_rescale_factor(amax_bits, args.eps)
    transform = RowTransform(scale, ZERO, ZERO)
    if CONFIG.subtract_mean:
        first_value = simd.extract_first(stages.load_norm_input(ptrs, np.int64(0), CONFIG)) * scale
        pivot = first_value + stream_mean(ptrs, RowTransform(scale, first_value, ZERO), VALUES, CONFIG)
        transform = RowTransform(scale, pivot, stream_mean(ptrs, RowTransform(scale, pivot, ZERO), VALUES, CONFIG))
    var_plus_eps = stream_mean(ptrs, transform, SQUARES, CONFIG) + args.eps * scale * scale
    return transform, stages.compute_rstd(ONE if var_plus_eps == 0 else var_plus_eps)


def make_mean_function(compute_terms: Callable[..., Any]) -> Any:
    """Return a function for the row mean of `compute_terms(ptrs, transform, column, option, CONFIG)`."""

    def compute_row_mean(ptrs: Any, transform: RowTransform, option: Any, CONFIG: CpuRowConfig) -> np.float32:
        segment_sums = simd.as_float32_pointer(simd.allocate_scratch())
        vector_sums = simd.as_float32_pointer(simd.allocate_scratch())
        has_two_tiles_per_vector = CONFIG.tile_width < CONFIG.width <= LANES
        segment_width = CONFIG.tile_width * SEGMENT_TILES
        segment_count = cdiv(CONFIG.width, segment_width)
        vector_count = cdiv(min(CONFIG.width, CONFIG.tile_width), LANES)
        for segment in range(segment_count):
            start = segment * segment_width
            stop = min(start + segment_width, CONFIG.width)
            for vector in range(vector_count):
                acc = simd.negative_zeros()
                for column in range(start + vector * LANES, stop, max(CONFIG.tile_width, LANES)):
                    acc = acc + _mask_tail(compute_terms(ptrs, transform, column, option, CONFIG), ptrs.x, column)
                vector_sums[vector] = simd.reduce_pairwise(simd.add_halves(acc) if has_two_tiles_per_vector else acc)
            segment_sums[segment] = stages.reduce_pairwise(vector_sums, vector_count)
        return stages.compute_mean(stages.reduce_pairwise(segment_sums, segment_count), CONFIG)

    return inline_jit(compute_row_mean)


@inline_jit
def _load_terms(
    ptrs: RowOperands[RowPointer], transform: RowTransform, column: int, square: np.bool_, CONFIG: CpuRowConfig
) -> Any:
    values = _load_transformed(ptrs, transform, column, CONFIG)
    return values * values if square else values


stream_mean = make_mean_function(_load_terms)


@inline_jit
def _get_output(
    ptrs: RowOperands[RowPointer],
    transform: RowTransform,
    rstd: np.float32,
    rotated: Any,
    column: int,
    args: Any,
    CONFIG: CpuRowConfig,
) -> Any:
    if CONFIG.rotates:
        return simd.load_float32(simd.offset_pointer(rotated, 4 * column))
    return _compute_output(ptrs, transform, rstd, column, args, CONFIG)


@inline_jit
def _compute_output(
    ptrs: RowOperands[RowPointer],
    transform: RowTransform,
    rstd: np.float32,
    column: int,
    args: Any,
    CONFIG: CpuRowConfig,
) -> Any:
    return stages.compute_output(
        _load_transformed(ptrs, transform, column, CONFIG), rstd, ptrs, column, args.weight_offset, CONFIG
    )


@inline_jit
def _mask_tail(values: Any, row: RowPointer, column: int) -> Any:
    return simd.mask_lanes(values, 0, row.width % LANES, ZERO) if is_tail(row, column) else values


@inline_jit
def _prefetch_inputs(prefetch_ptrs: RowOperands[RowPointer], column: int) -> None:
    prefetch_vector(prefetch_ptrs.x, column)
    prefetch_vector(prefetch_ptrs.residual, column)


@inline_jit
def _load_transformed(ptrs: RowOperands[RowPointer], transform: RowTransform, column: int, CONFIG: CpuRowConfig) -> Any:
    return stages.load_norm_input(ptrs, column, CONFIG) * transform.scale - transform.pivot - transform.mean
