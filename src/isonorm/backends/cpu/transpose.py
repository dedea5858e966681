"""Copying rows between a transposed tensor and a dense buffer.

Each element of a transposed row is in a different cache line, and often a different page, so several rows are copied at
once.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.memory import CACHE_LINE
from isonorm.backends.cpu.simd import I32, define_intrinsic, emit_load, emit_store
from isonorm.core.strides import RowView

TRANSPOSE_TILE = 8
PREFETCH_DISTANCE = 16  # in columns; the hardware prefetcher does not cross pages


def is_transposed(view: RowView, row_shape: tuple[int, ...]) -> bool:
    return view.row_strides[-1] == 1 < view.column_stride and row_shape[-1] >= TRANSPOSE_TILE


@inline_jit
def copy_transposed(
    tensor: Any,
    column_stride: int,
    buffer: Any,
    buffer_stride: int,
    row_count: int,
    width: int,
    itemsize: int,
    to_tensor: Any,
) -> None:
    """Copy `[row_count, width]` elements from `tensor` to `buffer`, or back if `to_tensor`. Strides are in bytes."""
    for column in range(0, width, TRANSPOSE_TILE):
        for prefetch_column in range(column + PREFETCH_DISTANCE, column + PREFETCH_DISTANCE + TRANSPOSE_TILE):
            for line in range(0, row_count * itemsize, CACHE_LINE):
                simd.prefetch(simd.offset_pointer(tensor, prefetch_column * column_stride + line))
        for row in range(0, row_count, TRANSPOSE_TILE):
            tensor_tile = simd.offset_pointer(tensor, column * column_stride + row * itemsize), column_stride
            buffer_tile = simd.offset_pointer(buffer, row * buffer_stride + column * itemsize), buffer_stride
            tile_columns, tile_rows = min(width - column, TRANSPOSE_TILE), min(row_count - row, TRANSPOSE_TILE)
            if to_tensor:
                _transpose_block(*tensor_tile, *buffer_tile, tile_rows, tile_columns, itemsize)
            else:
                _transpose_block(*buffer_tile, *tensor_tile, tile_columns, tile_rows, itemsize)


@inline_jit
def _transpose_block(
    destination: Any,
    destination_stride: int,
    source: Any,
    source_stride: int,
    row_count: int,
    column_count: int,
    itemsize: int,
) -> None:
    """Transpose a source of `[row_count, column_count]` elements whose rows are contiguous."""
    if row_count == column_count == TRANSPOSE_TILE:
        _transpose_tile(destination, destination_stride, source, source_stride, itemsize)
        return
    for row in range(row_count):
        for column in range(column_count):
            destination_ptr = simd.offset_pointer(destination, column * destination_stride + row * itemsize)
            source_ptr = simd.offset_pointer(source, row * source_stride + column * itemsize)
            _copy_element(destination_ptr, source_ptr, itemsize)


@define_intrinsic(types.none(types.voidptr, types.int64, types.voidptr, types.int64, types.int64))
def _transpose_tile(
    b: ir.IRBuilder,
    destination: ir.Value,
    destination_stride: ir.Value,
    source: ir.Value,
    source_stride: ir.Value,
    itemsize: ir.Value,
) -> None:
    for element in _emit_itemsize_cases(b, itemsize):
        emit_transpose(
            b, destination, destination_stride, source, source_stride, ir.VectorType(element, TRANSPOSE_TILE)
        )


def emit_transpose(
    b: ir.IRBuilder,
    destination: ir.Value,
    destination_stride: ir.Value,
    source: ir.Value,
    source_stride: ir.Value,
    row_type: ir.VectorType,
) -> None:
    """Emit the transpose of a square tile whose rows have `row_type`, with a power of two of elements."""
    size, half = row_type.count, row_type.count // 2
    rows = [emit_load(b, b.gep(source, [b.mul(source_stride, source_stride.type(k))]), row_type) for k in range(size)]
    interleave_masks = [
        ir.VectorType(I32, size)([start + k // 2 + k % 2 * size for k in range(size)]) for start in (0, half)
    ]
    for _ in range(half.bit_length()):  # each round exchanges one bit of the row and column indices
        rows = [b.shuffle_vector(rows[k], rows[k + half], mask) for k in range(half) for mask in interleave_masks]
    for k, values in enumerate(rows):
        emit_store(b, b.gep(destination, [b.mul(destination_stride, source_stride.type(k))]), values)


@define_intrinsic(types.none(types.voidptr, types.voidptr, types.int64))
def _copy_element(b: ir.IRBuilder, destination: ir.Value, source: ir.Value, itemsize: ir.Value) -> None:
    for element in _emit_itemsize_cases(b, itemsize):
        emit_store(b, destination, emit_load(b, source, element))


def _emit_itemsize_cases(builder: ir.IRBuilder, itemsize: ir.Value) -> Iterator[ir.Type]:
    """Yield each integer type inside a branch that runs only if the type has `itemsize` bytes."""
    for case_bytes in (1, 2, 4):
        with builder.if_then(builder.icmp_signed("==", itemsize, itemsize.type(case_bytes))):
            yield ir.IntType(8 * case_bytes)
