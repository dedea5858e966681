"""Vector loads and stores of a row, `LANES` columns at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.dtypes import BFLOAT16, BYTE, FLOAT32
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.simd import LANES
from isonorm.core.strides import RowView

CACHE_LINE = 64
TO_BUFFER, TO_ROW = np.bool_(False), np.bool_(True)


class RowPointer(NamedTuple):
    """One row of one tensor. `dense` means a column stride of 1. For an absent operand, `dtype` is `ABSENT`, or 0."""

    start: Any
    byte_stride: int
    width: int
    dtype: int | np.int64
    dense: bool | np.bool_


@inline_jit
def get_swizzled_row_offset(row: int, padded_columns: int) -> int:
    """The row's term of a scale's offset in the 128 x 4 swizzled layout (see `formats.unswizzle_scales`)."""
    return row // 128 * 128 * padded_columns + row % 32 * 16 + row % 128 // 32 * 4


@inline_jit
def get_swizzled_column_offset(column: int) -> int:
    """The column's term of that offset."""
    return column // 4 * 512 + column % 4


@inline_jit
def is_tail(row: RowPointer, column: int) -> bool:
    """Whether the vector at `column` extends past the end of the row."""
    return row.width % LANES != 0 and column + LANES > row.width


@inline_jit
def load_vector(row: RowPointer, column: int) -> Any:
    """Load `LANES` values from `column` as float32, with zeros past the end of the row."""
    return _load_as_float32(get_contiguous_pointer(row, column, simd.allocate_scratch()), row.dtype)


@inline_jit
def get_contiguous_pointer(row: RowPointer, column: int, buffer: Any) -> Any:
    """The address of `LANES` contiguous elements from `column`: in the row, or a zero-padded copy in `buffer`."""
    if row.dense and not is_tail(row, column):
        return simd.offset_pointer(row.start, column * get_itemsize(row.dtype))
    simd.store_zeros(buffer)
    copy_elements(row, column, count_valid_lanes(row, column), buffer, TO_BUFFER)
    return buffer


@inline_jit
def store_vector(row: RowPointer, column: int, values: Any) -> None:
    """Round `values` to the row's dtype, and store them from `column` up to the end of the row."""
    if row.dense and not is_tail(row, column):
        _store_as_dtype(simd.offset_pointer(row.start, column * get_itemsize(row.dtype)), row.dtype, values)
    else:
        buffer = simd.allocate_scratch()
        _store_as_dtype(buffer, row.dtype, values)
        copy_elements(row, column, count_valid_lanes(row, column), buffer, TO_ROW)


@inline_jit
def count_valid_lanes(row: RowPointer, column: int) -> int:
    return row.width % LANES if is_tail(row, column) else LANES


@inline_jit
def prefetch_vector(row: RowPointer, column: int) -> None:
    itemsize = get_itemsize(row.dtype)
    if row.dense:
        for line in range(0, LANES * itemsize, CACHE_LINE):
            simd.prefetch(simd.offset_pointer(row.start, column * itemsize + line))


@inline_jit
def copy_elements(row: RowPointer, column: int, count: int, buffer: Any, to_row: np.bool_) -> None:
    """Copy `count` elements between `buffer` and `row`: at once if the row is dense, and one by one if not."""
    itemsize = get_itemsize(row.dtype)
    byte_stride = itemsize if row.dense else row.byte_stride
    copy_count, byte_count = (1, count * itemsize) if row.dense else (count, itemsize)
    for index in range(copy_count):
        row_ptr = simd.offset_pointer(row.start, (column + index) * byte_stride)
        buffer_ptr = simd.offset_pointer(buffer, index * itemsize)
        simd.copy_bytes(row_ptr if to_row else buffer_ptr, buffer_ptr if to_row else row_ptr, byte_count)


@inline_jit
def broadcast_groups(buffer: Any, column: int, group_size: int) -> Any:
    """Expand `buffer`, with one float per `group_size` columns, to the lanes from `column`.

    `group_size` is at least 16.
    """
    values, k = simd.as_float32_pointer(buffer), column // group_size
    if group_size >= LANES:
        return simd.splat(values[k])
    return simd.splat_quarters(
        values[k], values[k + 16 // group_size], values[k + 32 // group_size], values[k + 48 // group_size]
    )


@inline_jit
def round_to_dtype(values: Any, dtype: int) -> Any:
    buffer = simd.allocate_scratch()
    _store_as_dtype(buffer, dtype, values)
    return _load_as_float32(buffer, dtype)


@inline_jit
def get_itemsize(dtype: int) -> int:
    return 4 if dtype == FLOAT32 else 1 if dtype == BYTE else 2


@inline_jit
def _load_as_float32(source: Any, dtype: int) -> Any:
    if dtype == FLOAT32:
        return simd.load_float32(source)
    return simd.load_bfloat16(source) if dtype == BFLOAT16 else simd.load_float16(source)


@inline_jit
def _store_as_dtype(destination: Any, dtype: int, values: Any) -> None:
    if dtype == FLOAT32:
        simd.store_float32(destination, values)
    elif dtype == BFLOAT16:
        simd.store_bfloat16(destination, values)
    else:
        simd.store_float16(destination, values)


ByteStrides = tuple[int, ...]


def get_byte_strides(
    row_shape: tuple[int, ...], views: Sequence[RowView | None]
) -> tuple[ByteStrides, list[tuple[int, ByteStrides]]]:
    """Return the views' column strides, and each dimension's size and the views' strides, innermost first.

    Strides are in bytes, and 0 for an absent view.
    """
    byte_strides = [
        [stride * view.dtype.itemsize for stride in (*view.row_strides, view.column_stride)]
        if view
        else [0] * (len(row_shape) + 1)
        for view in views
    ]
    *row_strides, column_strides = zip(*byte_strides, strict=True)
    return column_strides, list(zip(row_shape, row_strides, strict=True))[::-1]
