"""Conversion of rows between a call's tensors and the float32 buffers that the microkernels read and write."""

from typing import Any

import numpy as np

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.convert import decode_values
from isonorm.backends.cpu.dtypes import BYTE, FLOAT32, FormatParams
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.magnitudes import select_finite
from isonorm.backends.cpu.memory import RowPointer, get_contiguous_pointer, get_itemsize, load_vector, store_vector
from isonorm.backends.cpu.simd import LANES, ZERO, load_float32, offset_pointer, splat, store_float32
from isonorm.ops.attention.cpu.addressing import VECTOR_BYTES, get_pitch
from isonorm.ops.attention.cpu.microkernel import GRANULE, KEY_GROUP, transpose_keys

NAN = np.float32(np.nan)


@inline_jit
def round_to_granule(count: int) -> int:
    return (count + GRANULE - 1) & -GRANULE


@inline_jit
def get_lane_range(start: int, end: int, block_start: int) -> tuple[int, int]:
    """Return the lanes of a block that hold the keys `start`..`end`. The end may precede the start."""
    return max(start - block_start, 0), min(end - block_start, LANES)


@inline_jit
def is_readable_in_place(args: Any, operand: int, width: int) -> bool:
    """Whether the microkernels can read the rows of k or v through an address table."""
    dtype = args.dtypes[operand]
    return dtype != BYTE and args.byte_strides[operand, 3] == get_itemsize(dtype) and width % GRANULE == 0


@inline_jit
def _make_row_pointer(args: Any, operand: int, address: int, width: int) -> RowPointer:
    dtype, byte_stride = args.dtypes[operand], args.byte_strides[operand, 3]
    return RowPointer(simd.int_to_pointer(address), byte_stride, width, dtype, byte_stride == get_itemsize(dtype))


@inline_jit
def load_row(target: Any, args: Any, operand: int, address: int, width: int) -> Any:
    """Convert a row to float32, padded with zeros. Return a vector of zeros, or with a NaN if it is not finite.

    A key with no memory has the address zero, and is read as NaN.
    """
    row, probe = _make_row_pointer(args, operand, address, width), splat(ZERO)
    if width % LANES:
        simd.store_zeros(offset_pointer(target, 4 * (width & -LANES)))
    for start in range(0, width, LANES):
        column = max(min(start, width - LANES), 0)  # a last vector that overlaps is faster than a partial one
        if not address:
            values = splat(NAN)
        elif row.dtype == BYTE:
            kv_format = FormatParams(8, args.mantissa_bits, args.exponent_bias, args.max_code, args.nan_code)
            values = decode_values(get_contiguous_pointer(row, column, simd.allocate_scratch()), kv_format)
        else:
            values = load_vector(row, column)
        store_float32(offset_pointer(target, 4 * column), values)
        probe = simd.fma(values, splat(ZERO), probe)
    return probe


@inline_jit
def remove_nonfinite(row: Any, width: int) -> bool:
    """Replace the NaNs and infinities of a float32 row with zeros, and return whether there were any.

    A weight of zero would not keep such a value from the results that must not depend on it. So the caller puts NaN
    into the row's scores instead, where masks contain it.
    """
    probe = splat(ZERO)
    for offset in range(0, 4 * width, VECTOR_BYTES):
        values = load_float32(offset_pointer(row, offset))
        probe = simd.fma(values, splat(ZERO), probe)
        store_float32(offset_pointer(row, offset), select_finite(values, values, ZERO))
    return simd.reduce_max_magnitude_bits(probe) != 0


@inline_jit
def load_finite_block(
    target: Any, poison: Any, args: Any, operand: int, table: Any, lanes: tuple[int, int], width: int
) -> bool:
    """Load `lanes` of a block of k or v, apply `remove_nonfinite`, and return whether all values were finite.

    If not, `poison` receives a float for each lane: NaN if its row was not finite, and otherwise zero.
    """
    probe, addresses, pitch = splat(ZERO), simd.as_int64_pointer(table), get_pitch(width)
    for lane in range(lanes[0], lanes[1]):
        probe = probe + load_row(offset_pointer(target, lane * pitch), args, operand, addresses[lane], width)
    if not simd.reduce_max_magnitude_bits(probe):
        return True
    simd.store_zeros(poison)
    for lane in range(lanes[0], lanes[1]):
        if remove_nonfinite(offset_pointer(target, lane * pitch), width):
            simd.as_float32_pointer(poison)[lane] = NAN
    return False


@inline_jit
def load_transposed_block(
    target: Any,
    staging: Any,
    args: Any,
    operand: int,
    table: Any,
    lanes: tuple[int, int],
    width: int,
    in_place: bool,
) -> None:
    """Transpose `lanes` of a block of k or v, widened to granules. Unless `in_place`, rows go through `staging`.

    `table` has the addresses of this block and of the next.
    """
    first, last, dtype = lanes[0] & -GRANULE, round_to_granule(lanes[1]), args.dtypes[operand]
    prefetch_table = offset_pointer(table, 8 * KEY_GROUP)
    if not in_place:
        addresses, table, dtype = simd.as_int64_pointer(table), simd.allocate_scratch(), FLOAT32
        for lane in range(first, last):
            row = offset_pointer(staging, lane * get_pitch(width))
            load_row(row, args, operand, addresses[lane], width)
            simd.as_int64_pointer(table)[lane] = simd.pointer_to_int(row)
    tables = offset_pointer(table, 8 * first), prefetch_table
    transpose_keys(offset_pointer(target, 4 * first), *tables, dtype, last - first, round_to_granule(width))


@inline_jit
def store_row(args: Any, operand: int, address: int, width: int, source: Any, factor: Any) -> None:
    """Write `source * factor` to a row of a tensor."""
    row = _make_row_pointer(args, operand, address, width)
    for column in range(0, width, LANES):
        # Adding zero gives a zero sum one sign, however many masked terms went into it.
        store_vector(row, column, load_float32(offset_pointer(source, 4 * column)) * factor + ZERO)
