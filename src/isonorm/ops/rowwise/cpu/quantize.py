"""The quantize stage: amax, scales, then quantized data. `gpu/quantize.py` has the same functions.

Scales are vectors too, with one lane for each of `groups_per_chunk` groups.
"""

from typing import Any

import numpy as np

from isonorm.backends.cpu import convert, magnitudes, simd
from isonorm.backends.cpu.convert import E4M3_MAX, E4M3_PARAMS
from isonorm.backends.cpu.dtypes import BYTE
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.memory import (
    TO_ROW,
    RowPointer,
    copy_elements,
    count_valid_lanes,
    get_swizzled_column_offset,
    get_swizzled_row_offset,
    load_vector,
    round_to_dtype,
)
from isonorm.backends.cpu.simd import LANES, ONE, ZERO
from isonorm.core import numerics
from isonorm.core.formats import SCALE_BLOCK_SIZE, SWIZZLE_COLUMNS
from isonorm.ops.rowwise.cpu.config import BLOCK, STATIC, TENSOR, CpuQuantConfig
from isonorm.ops.rowwise.problem import RowOperands

MIN_SCALE, MIN_GLOBAL_AMAX = np.float32(numerics.MIN_SCALE), np.float32(numerics.MIN_GLOBAL_AMAX)
NVFP4_RANGE, E2M1_MAX_RECIPROCAL, NAN = np.float32(numerics.NVFP4_RANGE), np.float32(1 / 6), np.float32(np.nan)


@inline_jit
def prepare_quant_input(y: Any, ptrs: RowOperands[RowPointer], column: int, QUANT: CpuQuantConfig) -> Any:
    """Round y to `input_dtype`, multiply it by `smooth`, and divide it by the per-channel static scale."""
    values = round_to_dtype(y, QUANT.input_dtype)
    if ptrs.smooth.dtype:
        values = values * load_vector(ptrs.smooth, column)
    if QUANT.channel_scale:
        values = values * (simd.splat(ONE) / load_vector(ptrs.given_scale, column))
    return values


@inline_jit
def update_amax(amax: Any, values: Any, QUANT: CpuQuantConfig) -> Any:
    """The lanewise maximum of `amax` and `|values|`. NaN propagates, but the amax pass counts only finite values."""
    return magnitudes.max_magnitude(amax, magnitudes.select_finite(values, values, ZERO) if QUANT.amax_pass else values)


@inline_jit
def load_known_multiplier(ptrs: RowOperands[RowPointer], row: int, args: Any, QUANT: CpuQuantConfig) -> Any:
    """Store a scale that is static or comes from the amax pass, and return its reciprocal, or NVFP4's global scale."""
    if QUANT.amax_pass or (QUANT.granularity != STATIC and QUANT.granularity != TENSOR):
        return simd.splat(ONE)
    scale_row = ptrs.global_scale if QUANT.has_global_scale else ptrs.scale
    stores_scale = row < args.scale_row_count
    if QUANT.channel_scale:
        for column in range(0, ptrs.x.width if stores_scale else 0, LANES):
            _store_scales(scale_row, column, count_valid_lanes(ptrs.x, column), load_vector(ptrs.given_scale, column))
        return simd.splat(ONE)
    if QUANT.granularity == TENSOR:
        scale = compute_dynamic_scale(_load_splat(ptrs.amax, 0), ptrs, args, QUANT)
    else:
        scale = _load_splat(ptrs.given_scale, 0) if ptrs.given_scale.dtype else simd.splat(args.static_scale)
    if stores_scale:
        _store_scales(scale_row, 0, 1, scale)
    return scale if QUANT.has_global_scale else _compute_reciprocal(scale, QUANT)


@inline_jit
def compute_dynamic_scale(amax: Any, ptrs: RowOperands[RowPointer], args: Any, QUANT: CpuQuantConfig) -> Any:
    if QUANT.has_global_scale:
        return simd.splat(NVFP4_RANGE) / magnitudes.max_magnitude(amax, simd.splat(MIN_GLOBAL_AMAX))
    bound = _load_splat(ptrs.amax_bound, 0) if ptrs.amax_bound.dtype else simd.splat(args.amax_bound)
    clamped = magnitudes.max_magnitude(magnitudes.min_magnitude(amax, bound), simd.splat(args.amax_floor))
    if QUANT.power_of_two:
        scale = magnitudes.divide_to_power_of_2(clamped, QUANT.scale_divisor)
    else:
        scale = magnitudes.max_magnitude(clamped / QUANT.max_value, simd.splat(MIN_SCALE))
    return magnitudes.select_finite(amax, scale, NAN)


@inline_jit
def _compute_reciprocal(scale: Any, QUANT: CpuQuantConfig) -> Any:
    if QUANT.power_of_two:
        return magnitudes.select_finite(scale, magnitudes.negate_exponent(scale), NAN)
    return simd.splat(ONE) / scale


@inline_jit
def record_amax(ptrs: RowOperands[RowPointer], row: int, column: int, amax_buffer: Any, QUANT: CpuQuantConfig) -> None:
    slot = _get_block_index(row, column, QUANT) if QUANT.granularity == BLOCK else 0
    magnitudes.atomic_max(simd.offset_pointer(ptrs.amax.start, 4 * slot), simd.as_int32_pointer(amax_buffer)[0])


@inline_jit
def compute_group_multipliers(
    ptrs: RowOperands[RowPointer],
    row: int,
    column: int,
    amax_buffer: Any,
    multiplier: Any,
    args: Any,
    QUANT: CpuQuantConfig,
) -> Any:
    """Store the scales of the groups from `column`, and return each group's multiplier."""
    if QUANT.granularity == BLOCK:
        block = _get_block_index(row, column, QUANT)
        scale = compute_dynamic_scale(_load_splat(ptrs.amax, block), ptrs, args, QUANT)
        if row % SCALE_BLOCK_SIZE == 0:
            _store_scales(_get_element_pointer(ptrs.scale, block), 0, 1, scale)
        return _compute_reciprocal(scale, QUANT)

    amax = (
        simd.load_float32(amax_buffer)
        if QUANT.groups_per_chunk > 1
        else simd.splat(simd.as_float32_pointer(amax_buffer)[0])
    )
    first_group, scale_bytes = column // QUANT.group_size, simd.allocate_scratch()
    count = min(QUANT.groups_per_chunk, QUANT.scale_count - first_group)
    if QUANT.has_global_scale:
        convert.encode_values(
            scale_bytes,
            magnitudes.select_finite(amax, amax * multiplier * E2M1_MAX_RECIPROCAL, NAN),
            E4M3_PARAMS,
            E4M3_MAX,
        )
        multipliers = multiplier / magnitudes.zero_to_infinity(convert.decode_values(scale_bytes, E4M3_PARAMS))
    else:
        scale = compute_dynamic_scale(amax, ptrs, args, QUANT)
        multipliers = _compute_reciprocal(scale, QUANT)
        if ptrs.scale.dtype != BYTE:
            _store_scales(ptrs.scale, first_group, count, scale)
            return multipliers
        convert.encode_e8m0(scale_bytes, scale)
    swizzled_count = count - count % SWIZZLE_COLUMNS if QUANT.swizzled else 0
    for k in range(0, swizzled_count, SWIZZLE_COLUMNS):
        simd.copy_bytes(
            _get_scale_byte_pointer(ptrs.scale, row, first_group + k, QUANT),
            simd.offset_pointer(scale_bytes, k),
            SWIZZLE_COLUMNS,
        )
    for k in range(swizzled_count, count):
        simd.copy_bytes(
            _get_scale_byte_pointer(ptrs.scale, row, first_group + k, QUANT), simd.offset_pointer(scale_bytes, k), 1
        )
    return multipliers


@inline_jit
def store_quantized(row: RowPointer, column: int, values: Any, QUANT: CpuQuantConfig) -> None:
    buffer, packing_factor = simd.allocate_scratch(), 8 // QUANT.data_format.bits
    convert.encode_values(buffer, values, QUANT.data_format, QUANT.max_value)
    if count_valid_lanes(row, column) == LANES:  # a constant-length copy is inlined
        copy_elements(row, column // packing_factor, LANES // packing_factor, buffer, TO_ROW)
    else:
        copy_elements(row, column // packing_factor, row.width % LANES // packing_factor, buffer, TO_ROW)


@inline_jit
def write_padding(ptrs: RowOperands[RowPointer], row: int, args: Any, QUANT: CpuQuantConfig) -> None:
    """Fill the padding of the outputs: zero bytes for data and swizzled scales, and 1 for float32 scales."""
    if QUANT.swizzled:
        zeros = simd.allocate_scratch()
        simd.store_zeros(zeros)
        if row < args.row_count:
            for group in range(QUANT.scale_count, QUANT.padded_scale_count):
                simd.copy_bytes(_get_scale_byte_pointer(ptrs.scale, row, group, QUANT), zeros, 1)
        else:
            for tile in range(QUANT.padded_scale_count // SWIZZLE_COLUMNS):
                simd.copy_bytes(
                    _get_scale_byte_pointer(ptrs.scale, row, SWIZZLE_COLUMNS * tile, QUANT), zeros, SWIZZLE_COLUMNS
                )
    elif row >= args.row_count:
        for column in range(0, ptrs.x.width, LANES):
            store_quantized(ptrs.codes, column, simd.splat(ZERO), QUANT)
        if row < args.scale_row_count:
            for group in range(QUANT.scale_count):
                _store_scales(ptrs.scale, group, 1, simd.splat(ONE))


@inline_jit
def _get_block_index(row: int, column: int, QUANT: CpuQuantConfig) -> int:
    return row // SCALE_BLOCK_SIZE * QUANT.scale_count + column // QUANT.group_size


@inline_jit
def _get_element_pointer(row: RowPointer, index: int) -> RowPointer:
    """A one-element row at `index`. An `index` other than 0 requires float32."""
    return RowPointer(simd.offset_pointer(row.start, 4 * index), 0, 1, row.dtype, True)


@inline_jit
def _load_splat(row: RowPointer, index: int) -> Any:
    return simd.splat(simd.extract_first(load_vector(_get_element_pointer(row, index), 0)))


@inline_jit
def _get_scale_byte_pointer(scales: RowPointer, row: int, group: int, QUANT: CpuQuantConfig) -> Any:
    swizzled = get_swizzled_row_offset(row, QUANT.padded_scale_count) + get_swizzled_column_offset(group)
    return simd.offset_pointer(scales.start, swizzled if QUANT.swizzled else group * scales.byte_stride)


@inline_jit
def _store_scales(row: RowPointer, first_group: int, count: int, scales: Any) -> None:
    buffer = simd.allocate_scratch()
    simd.store_float32(buffer, scales)
    for k in range(count):
        simd.copy_bytes(
            simd.offset_pointer(row.start, (first_group + k) * row.byte_stride), simd.offset_pointer(buffer, 4 * k), 4
        )
