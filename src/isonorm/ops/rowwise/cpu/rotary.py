"""The rotary stage. `gpu/rotary.py` has the same functions. A row of y is rotated in place in a float32 buffer."""

from typing import Any

import numpy as np

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.dtypes import INT32
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.memory import RowPointer, load_vector
from isonorm.backends.cpu.simd import LANES
from isonorm.ops.rowwise.cpu.config import CpuRotaryConfig
from isonorm.ops.rowwise.problem import RowOperands

NAN = np.float32(np.nan)


@inline_jit
def load_tables(ptrs: RowOperands[RowPointer], cos: Any, sin: Any, args: Any, ROTARY: CpuRotaryConfig) -> None:
    """Load the row's entries into the buffers `cos` and `sin`. Entries are NaN for an out-of-range position."""
    position, is_in_range, entry_count = 0, True, ROTARY.pair_count * (2 if ROTARY.per_column else 1)
    if ptrs.positions.dtype:
        as_int32, as_int64 = simd.as_int32_pointer(ptrs.positions.start), simd.as_int64_pointer(ptrs.positions.start)
        position = as_int32[0] if ptrs.positions.dtype == INT32 else as_int64[0]
        is_in_range = 0 <= position < args.position_count
    _load_table(ptrs.cos, position * args.cos_stride, is_in_range, entry_count, cos)
    _load_table(ptrs.sin, position * args.sin_stride, is_in_range, entry_count, sin)


@inline_jit
def _load_table(table: RowPointer, byte_offset: int, is_in_range: bool, entry_count: int, buffer: Any) -> None:
    row = RowPointer(
        simd.offset_pointer(table.start, byte_offset), table.byte_stride, entry_count, table.dtype, table.dense
    )
    for entry in range(0, entry_count, LANES):
        simd.store_float32(
            simd.offset_pointer(buffer, 4 * entry), load_vector(row, entry) if is_in_range else simd.splat(NAN)
        )


@inline_jit
def apply_rotary(
    y_buffer: Any, cos_buffer: Any, sin_buffer: Any, ptrs: RowOperands[RowPointer], args: Any, ROTARY: CpuRotaryConfig
) -> None:
    y = simd.as_float32_pointer(y_buffer)
    load_tables(ptrs, cos_buffer, sin_buffer, args, ROTARY)
    cos = simd.as_float32_pointer(cos_buffer)
    sin = simd.as_float32_pointer(sin_buffer)
    for head in range(0, ptrs.x.width, ROTARY.head_size):
        for pair in range(ROTARY.pair_count):
            i, j = (2 * pair, 2 * pair + 1) if ROTARY.interleaved else (pair, pair + ROTARY.pair_count)
            entry_i, entry_j = (i, j) if ROTARY.per_column else (pair, pair)
            a, b = y[head + i], y[head + j]
            y[head + i], y[head + j] = a * cos[entry_i] - b * sin[entry_i], b * cos[entry_j] + a * sin[entry_j]
