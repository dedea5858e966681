"""Addressing, decoding and packing of GEMM operands. `OPERAND` is the `OperandConfig` of x or of the weight."""

from typing import Any

import numpy as np

from isonorm.backends.cpu import convert, simd, transpose
from isonorm.backends.cpu.convert import E4M3_PARAMS
from isonorm.backends.cpu.dtypes import BYTE, FLOAT32
from isonorm.backends.cpu.int_math import cdiv
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.memory import (
    TO_BUFFER,
    RowPointer,
    broadcast_groups,
    copy_elements,
    count_valid_lanes,
    get_contiguous_pointer,
    get_itemsize,
    get_swizzled_column_offset,
    get_swizzled_row_offset,
    load_vector,
    prefetch_vector,
)
from isonorm.backends.cpu.simd import LANES, ONE
from isonorm.ops.linear.cpu import microkernel
from isonorm.ops.linear.cpu.config import (
    DATA,
    DATA_ADDRESSES,
    DIMENSION,
    E4M3_SCALES,
    FLOAT_SCALES,
    GLOBAL_SCALE_ADDRESSES,
    SCALE,
    SCALE_ADDRESSES,
    STAGING_ROWS,
    CpuGemmConfig,
    OperandConfig,
)
from isonorm.ops.linear.cpu.microkernel import CHUNK_WORDS, PANEL_PITCH, WEIGHT_ROWS
from isonorm.ops.linear.problem import MAX_PRESCALE_EXPONENT, MIN_PRESCALE_EXPONENT

_FLOAT32_MAX = np.finfo(np.float32).max
_LARGE_SCALE_BITS, _INFINITY_BITS = (127 + 112) << 23, 255 << 23  # no value overflows with a scale below 2¹¹²
_DIMENSION_BYTES = DIMENSION.itemsize
_read_dimension = simd.make_record_reader(DIMENSION)


@inline_jit
def _get_row_pointers(args: Any, dimensions: Any, row: int, OPERAND: OperandConfig) -> tuple[RowPointer, RowPointer]:
    """The data and the scales of `row`."""
    data = args.addresses[DATA_ADDRESSES[OPERAND.operand_index]]
    scale, outer_index = args.addresses[SCALE_ADDRESSES[OPERAND.operand_index]], row
    for dim in range(OPERAND.rank):
        dimension = _read_dimension(simd.offset_pointer(dimensions, (OPERAND.first_dimension + dim) * _DIMENSION_BYTES))
        outer_index, index = divmod(outer_index, dimension.size) if dim + 1 < OPERAND.rank else (0, outer_index)
        data += index * dimension.strides[DATA]
        scale += index // OPERAND.block_rows * dimension.strides[SCALE]
    if OPERAND.padded_group_count:
        scale += get_swizzled_row_offset(row, OPERAND.padded_group_count)
    column_strides = args.column_strides[OPERAND.operand_index]
    scale_dtype = FLOAT32 if OPERAND.scale_kind == FLOAT_SCALES else BYTE
    return (
        RowPointer(simd.int_to_pointer(data), column_strides[DATA], OPERAND.k_size, OPERAND.dtype, OPERAND.dense),
        RowPointer(simd.int_to_pointer(scale), column_strides[SCALE], OPERAND.k_size, scale_dtype, np.bool_(False)),
    )


@inline_jit
def _load_row_factor(args: Any, dimensions: Any, row: int, OPERAND: OperandConfig) -> np.float32:
    """The factor of a row's scale that is constant along K."""
    factor = ONE
    if OPERAND.scale_kind and not OPERAND.group_size:
        factor = simd.as_float32_pointer(_get_row_pointers(args, dimensions, row, OPERAND)[1].start)[0]
    if OPERAND.has_global_scale:
        factor /= simd.as_float32_pointer(
            simd.int_to_pointer(args.addresses[GLOBAL_SCALE_ADDRESSES[OPERAND.operand_index]])
        )[0]
    return factor


@inline_jit
def split_row_factor(args: Any, dimensions: Any, row: int, OPERAND: OperandConfig) -> tuple[np.float32, np.float32]:
    """Split the row factor into a power of two for the packed values, and a remainder for the epilogue.

    Each term of the sum then has its true magnitude.
    """
    factor = _load_row_factor(args, dimensions, row, OPERAND)
    if not OPERAND.prescales:
        return ONE, factor
    return split_scale(factor, min(max(get_exponent(factor), MIN_PRESCALE_EXPONENT), MAX_PRESCALE_EXPONENT))


@inline_jit
def get_exponent(value: np.float32) -> int:
    return (int(np.float32(abs(value)).view(np.int32)) >> 23) - 127


@inline_jit
def split_scale(scale: np.float32, exponent: int) -> tuple[np.float32, np.float32]:
    """Return `2**exponent` and the exact quotient `scale / 2**exponent`."""
    return np.int32((127 + exponent) << 23).view(np.float32), scale * np.int32((127 - exponent) << 23).view(np.float32)


@inline_jit
def get_chunk_pointer(
    staging: Any,
    staged_range: tuple[int, int],
    args: Any,
    dimensions: Any,
    row: int,
    end: int,
    k_start: int,
    OPERAND: OperandConfig,
    CONFIG: CpuGemmConfig,
) -> tuple[RowPointer, tuple[int, int]]:
    """Return the data of `row`, valid for the chunk at `k_start`, and the range of rows that `staging` then holds."""
    data = _get_row_pointers(args, dimensions, row, OPERAND)[0]
    if not OPERAND.transposed:
        return data, staged_range
    itemsize, packing_factor = get_itemsize(OPERAND.dtype), 8 // OPERAND.data_format.bits
    first_column = k_start // packing_factor
    column_count = min(CHUNK_WORDS * (2 if CONFIG.uses_bf16_dot else 1), OPERAND.k_size - k_start) // packing_factor
    if row >= staged_range[1]:
        inner_size = _read_dimension(simd.offset_pointer(dimensions, OPERAND.first_dimension * _DIMENSION_BYTES)).size
        row_count = min(STAGING_ROWS, end - row, inner_size - row % inner_size)
        source = simd.offset_pointer(data.start, first_column * data.byte_stride)
        transpose.copy_transposed(
            source, data.byte_stride, staging, 4 * PANEL_PITCH, row_count, column_count, itemsize, TO_BUFFER
        )
        staged_range = row, row + row_count
    origin = simd.offset_pointer(staging, 4 * PANEL_PITCH * (row - staged_range[0]) - first_column * itemsize)
    return RowPointer(origin, itemsize, OPERAND.k_size, OPERAND.dtype, np.bool_(True)), staged_range


@inline_jit
def pack_row(
    panel_row: Any,
    data: RowPointer,
    args: Any,
    dimensions: Any,
    row: int,
    k_start: int,
    OPERAND: OperandConfig,
    CONFIG: CpuGemmConfig,
) -> int:
    """Pack a row's chunk into `panel_row`, padded with zeros. Return `microkernel.may_underflow` for bfloat16, or 0."""
    scale = _get_row_pointers(args, dimensions, row, OPERAND)[1]
    prefetch_row = _get_row_pointers(args, dimensions, row + WEIGHT_ROWS, OPERAND)[0]
    if CONFIG.uses_bf16_dot:
        min_magnitudes, buffer = microkernel.init_min_magnitudes(), simd.allocate_scratch()
        for column in range(k_start, min(k_start + 2 * CHUNK_WORDS, OPERAND.k_size), LANES):
            prefetch_vector(prefetch_row, column)
            min_magnitudes = microkernel.pack_bf16(
                simd.offset_pointer(panel_row, 2 * (column - k_start)),
                get_contiguous_pointer(data, column, buffer),
                min_magnitudes,
            )
        return microkernel.may_underflow(min_magnitudes)
    if OPERAND.scale_kind:
        _decode_chunk(
            panel_row, data, scale, prefetch_row, k_start, split_row_factor(args, dimensions, row, OPERAND)[0], OPERAND
        )
    else:
        for column in range(k_start, min(k_start + CHUNK_WORDS, OPERAND.k_size), LANES):
            prefetch_vector(prefetch_row, column)
            simd.store_float32(simd.offset_pointer(panel_row, 4 * (column - k_start)), load_vector(data, column))
    return 0


@inline_jit
def _decode_chunk(
    panel_row: Any,
    data: RowPointer,
    scale: RowPointer,
    prefetch_row: RowPointer,
    k_start: int,
    prescale: np.float32,
    OPERAND: OperandConfig,
) -> None:
    """Decode a quantized chunk to float32, multiplied by `prescale` and by its group scales."""
    k_end, packing_factor = min(k_start + CHUNK_WORDS, OPERAND.k_size), 8 // OPERAND.data_format.bits
    buffer, scale_buffer = simd.allocate_scratch(), simd.allocate_scratch()
    if OPERAND.group_size:
        group_count = cdiv(k_end - k_start, OPERAND.group_size)
        simd.store_float32(
            scale_buffer, _load_group_scales(scale, k_start // OPERAND.group_size, group_count, OPERAND) * prescale
        )
    for column in range(k_start, k_end, LANES):
        prefetch_vector(prefetch_row, column // packing_factor)
        simd.store_zeros(buffer)
        if count_valid_lanes(data, column) == LANES:  # a constant-length copy is inlined
            copy_elements(data, column // packing_factor, LANES // packing_factor, buffer, TO_BUFFER)
        else:
            copy_elements(data, column // packing_factor, OPERAND.k_size % LANES // packing_factor, buffer, TO_BUFFER)
        values, offset = convert.decode_values(buffer, OPERAND.data_format), column - k_start
        if OPERAND.group_size:
            values = values * broadcast_groups(scale_buffer, offset, OPERAND.group_size)
        elif OPERAND.prescales:
            values = values * prescale
        simd.store_float32(simd.offset_pointer(panel_row, 4 * offset), values)
    if (
        OPERAND.group_size
        and _LARGE_SCALE_BITS <= simd.reduce_max_magnitude_bits(simd.load_float32(scale_buffer)) < _INFINITY_BITS
    ):
        _saturate(panel_row, k_end - k_start)


@inline_jit
def _saturate(panel_row: Any, count: int) -> None:
    """Clamp as `dequantize` does, since a quantizer can round a finite value up to 2¹²⁸."""
    values = simd.as_float32_pointer(panel_row)
    for index in range(count):
        if abs(values[index]) > _FLOAT32_MAX:
            values[index] = _FLOAT32_MAX if values[index] > 0 else -_FLOAT32_MAX


@inline_jit
def _load_group_scales(scale: RowPointer, first_group: int, group_count: int, OPERAND: OperandConfig) -> Any:
    buffer = simd.allocate_scratch()
    simd.store_zeros(buffer)
    if OPERAND.padded_group_count:
        for k in range(group_count):
            simd.copy_bytes(
                simd.offset_pointer(buffer, k),
                simd.offset_pointer(scale.start, get_swizzled_column_offset(first_group + k)),
                1,
            )
    else:
        copy_elements(scale, first_group, group_count, buffer, TO_BUFFER)
    if OPERAND.scale_kind == FLOAT_SCALES:
        return simd.load_float32(buffer)
    return (
        convert.decode_values(buffer, E4M3_PARAMS) if OPERAND.scale_kind == E4M3_SCALES else convert.decode_e8m0(buffer)
    )
