"""The reduction of a segment, and of a row's segments, in the order of docs/logprobs.md.

A tile is `TILE_WIDTH // LANES` vectors. `buffers` has `segment`, for a segment in float32, and `sums`, for a tile.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.exponential import EXP_SCALE
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.memory import RowPointer, load_vector, prefetch_vector
from isonorm.backends.cpu.simd import I32, LANES, ZERO, define_intrinsic, float_vector, fma, offset_pointer, splat
from isonorm.ops.sampling.constants import SEGMENT_WIDTH, TILE_WIDTH
from isonorm.ops.sampling.cpu.softmax import Statistics, Temperature, compute_exp_factors, select_equal

NEGATIVE_INFINITY = np.float32(-np.inf)


@inline_jit
def sum_segment(row: RowPointer, start: int, buffers: Any) -> np.float32:
    """The sum of the segment at column `start`."""
    end = min(start + SEGMENT_WIDTH, row.width)
    for lane in range(0, TILE_WIDTH, LANES):
        simd.store_zeros(offset_pointer(buffers.sums, 4 * lane))
    for column in range(start, end, LANES):
        sums = offset_pointer(buffers.sums, 4 * (column % TILE_WIDTH))
        simd.store_float32(sums, simd.load_float32(sums) + load_vector(row, column))
    return _sum_halves(buffers.sums)


@inline_jit
def compute_segment_statistics(row: RowPointer, start: int, temperature: Temperature, buffers: Any) -> Statistics:
    """Logits that equal the maximum are counted, not summed, so that they do not absorb the small terms."""
    width = min(SEGMENT_WIDTH, row.width - start)
    max_logit, max_count = _stage_logits(row, start, width, buffers.segment), 0
    for lane in range(0, TILE_WIDTH, LANES):
        sums = splat(ZERO)
        for offset in range(lane, width, TILE_WIDTH):
            prefetch_vector(row, start + SEGMENT_WIDTH + offset)
            logits = simd.load_float32(offset_pointer(buffers.segment, 4 * offset))
            mantissa, power_of_2 = compute_exp_factors(logits, max_logit, temperature)
            sums = select_equal(logits, max_logit, sums, fma(mantissa, power_of_2, sums))
            max_count += _count_equal(logits, max_logit)
        simd.store_float32(offset_pointer(buffers.sums, 4 * lane), sums)
    tail_sum = fma(splat(_sum_halves(buffers.sums)), splat(EXP_SCALE), splat(np.float32(max_count - 1)))
    return Statistics(max_logit, simd.extract_first(tail_sum))


@inline_jit
def merge_statistics(maxima: RowPointer, tail_sums: RowPointer, temperature: Temperature, buffers: Any) -> Statistics:
    """A row's statistics from those of its segments. `tail_sum` is NaN unless the maximum is finite."""
    if maxima.width == 1:  # the same result, since the other terms are zero
        max_logit = simd.as_float32_pointer(maxima.start)[0] + ZERO
        return Statistics(max_logit, simd.as_float32_pointer(tail_sums.start)[0] + (max_logit - max_logit))
    max_logit, max_count = _stage_logits(maxima, 0, maxima.width, buffers.segment) + ZERO, 0  # gives zero one sign
    for lane in range(0, TILE_WIDTH, LANES):
        terms = splat(ZERO)
        if lane < maxima.width:
            logits, sums = simd.load_float32(offset_pointer(buffers.segment, 4 * lane)), load_vector(tail_sums, lane)
            mantissa, power_of_2 = compute_exp_factors(logits, max_logit, temperature)
            weights = mantissa * power_of_2 * EXP_SCALE
            terms = select_equal(logits, max_logit, sums, fma(sums, weights, weights))
            max_count += _count_equal(logits, max_logit)
        simd.store_float32(offset_pointer(buffers.sums, 4 * lane), terms)
    return Statistics(max_logit, _sum_halves(buffers.sums) + np.float32(max_count - 1) + (max_logit - max_logit))


@inline_jit
def _stage_logits(row: RowPointer, start: int, width: int, buffer: Any) -> np.float32:
    """Copy `width` logits to `buffer` as float32, padded with -inf to whole vectors. Return their maximum.

    The maximum ignores NaN, which reaches the result through the sum.
    """
    maxima = splat(NEGATIVE_INFINITY)
    for offset in range(0, width, LANES):
        logits = load_vector(row, start + offset)
        if offset + LANES > width:
            logits = simd.mask_lanes(logits, 0, width - offset, NEGATIVE_INFINITY)
        simd.store_float32(offset_pointer(buffer, 4 * offset), logits)
        maxima = _select_greater(logits, maxima)
    return simd.reduce_max(maxima)


@define_intrinsic(float_vector(float_vector, float_vector))
def _select_greater(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@define_intrinsic(types.int64(float_vector, types.float32))
def _count_equal(builder: ir.IRBuilder, values: ir.Value, value: ir.Value) -> ir.Value:
    is_equal = builder.fcmp_ordered("==", values, simd.emit_splat(builder, value))
    return builder.ctpop(builder.bitcast(is_equal, ir.IntType(LANES)))


@define_intrinsic(types.float32(types.voidptr))
def _sum_halves(builder: ir.IRBuilder, tile: ir.Value) -> ir.Value:
    """Add the upper half of `TILE_WIDTH` floats to the lower half, until one value is left."""
    values = simd.emit_load(builder, tile, ir.VectorType(ir.FloatType(), TILE_WIDTH))
    while (half := values.type.count // 2) > 0:
        lower, upper = (simd.emit_shuffle(builder, values, list(range(start, start + half))) for start in (0, half))
        values = builder.fadd(lower, upper)
    return builder.extract_element(values, I32(0))
