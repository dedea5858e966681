"""The arguments of the attention kernels, and how they find sequences, key ranges and rows.

Every length and page index is clamped or checked before it is used, so no value leads to an access out of bounds.
"""

from typing import Any, NamedTuple

import numpy as np

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.dtypes import INT32
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.memory import CACHE_LINE, RowPointer, get_itemsize, load_vector
from isonorm.backends.cpu.simd import LANES
from isonorm.backends.cpu.workspace import STATUS_FIELD
from isonorm.ops.attention.backward_problem import BackwardOperands
from isonorm.ops.attention.problem import MAX_HEAD_DIM, AttentionOperands

SEGMENT = 16 * LANES  # keys. It decides the bits
VECTOR_BYTES = 4 * LANES
MAX_PITCH = 4 * MAX_HEAD_DIM + CACHE_LINE

# Indices of operands. The forward and the backward operands agree up to lse.
OPERAND_COUNT = len(BackwardOperands._fields)
Q, K, V = range(3)
KEY_START, KEY_END, ORIGIN, CU_SEQLENS_Q, CU_SEQLENS_K, SEQUSED_K, BLOCK_TABLE = map(
    AttentionOperands._fields.index,
    ("key_start", "key_end", "origin", "cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table"),
)
SINKS, K_SCALE, V_SCALE, OUT, LSE = map(AttentionOperands._fields.index, ("sinks", "k_scale", "v_scale", "out", "lse"))
PARTIALS = AttentionOperands._fields.index("partials")
D_OUT, D_Q, D_K, D_V, DELTA = map(BackwardOperands._fields.index, ("d_out", "d_q", "d_k", "d_v", "delta"))

INTEGER_FIELDS = (
    *("sequence_count", "kv_heads", "group_size", "query_count", "key_count", "page_size", "page_count"),
    *("head_dim", "value_dim", "causal", "window"),
    *("mantissa_bits", "exponent_bias", "max_code", "nan_code"),  # of FP8 keys and values
    "min_items",  # work items that keep all threads busy
    "max_records",  # softmax states that `partials` holds; zero to split nothing
)
FLOAT_FIELDS = ("softcap_factor", "score_factor", "scale", "k_factor", "v_factor")
# Unless `max_records` is zero, `min_items` int64 counters follow this record: one for each split tile.
KERNEL_ARGS = np.dtype(
    [
        ("addresses", np.int64, OPERAND_COUNT),
        STATUS_FIELD,
        ("next_item", np.int64),  # the threads' shared counter of work items
        ("byte_strides", np.int64, (OPERAND_COUNT, 4)),  # in the order of `TensorView.strides`
        ("dtypes", np.int64, OPERAND_COUNT),  # ABSENT, which is false, for a tensor that the call lacks
        *((name, np.int64) for name in INTEGER_FIELDS),
        *((name, np.float32) for name in FLOAT_FIELDS),
    ],
    align=True,
)
read_kernel_args = simd.make_record_reader(KERNEL_ARGS)

_MAX_INDEX = 2**31 - 1


class Sequence(NamedTuple):
    """Key indices are relative to `key_offset`."""

    batch_index: int
    query_offset: int
    query_count: int
    key_offset: int
    key_limit: int  # keys from here on have no memory; a query that sees one gets NaN
    key_end: int
    phase: int  # the origin modulo `SEGMENT`


class Tile(NamedTuple):
    """Consecutive rows of one KV head in one sequence. No row sees a key outside `key_start`..`key_end`."""

    sequence: Sequence
    kv_head: int
    first_row: int
    row_count: int
    key_start: int
    key_end: int


@inline_jit
def count_sequences(args: Any) -> int:
    """With cu_seqlens_q, two more sequences with no keys hold the tokens after the last and before the first."""
    return args.sequence_count + (2 if args.dtypes[CU_SEQLENS_Q] else 0)


@inline_jit
def load_sequence(args: Any, index: int) -> Sequence:
    if not args.dtypes[CU_SEQLENS_Q]:
        origin = _load_index(args, ORIGIN if args.dtypes[ORIGIN] else KEY_START, index, 0, 0)
        return Sequence(index, 0, args.query_count, 0, args.key_count, args.key_count, origin & (SEGMENT - 1))
    count, tokens = args.sequence_count, args.query_count
    query_offset, query_end = _load_bounds(args, CU_SEQLENS_Q, index, tokens)
    query_count = max(query_end - query_offset, 0)
    start, end = _load_bounds(args, CU_SEQLENS_K, index, _MAX_INDEX)
    key_offset, key_limit, key_end = 0, args.key_count, 0
    if not args.dtypes[BLOCK_TABLE]:
        key_offset = min(start, args.key_count)
        key_limit = max(min(end, args.key_count) - key_offset, 0)
    if index < count:
        # Beyond this length every query sees a key with no memory, so a longer one gives the same NaN.
        key_end = _load_length(args, SEQUSED_K, index, 0, end - start, key_limit + query_count)
    return Sequence(index, query_offset, query_count, key_offset, key_limit, key_end, 0)


@inline_jit
def _load_bounds(args: Any, operand: int, index: int, limit: int) -> tuple[int, int]:
    """Return a sequence's start and end from cumulative lengths. See `count_sequences` for the last two indices."""
    if index > args.sequence_count:
        return 0, _load_length(args, operand, 0, 0, 0, limit)
    start = _load_length(args, operand, index, 0, 0, limit)
    return start, _load_length(args, operand, index + 1, 0, 0, limit) if index < args.sequence_count else limit


@inline_jit
def get_causal_offset(args: Any, sequence: Sequence) -> int:
    """Return the key index of the sequence's first query."""
    offset = _load_length(args, KEY_END, sequence.batch_index, 0, sequence.key_end, sequence.key_end)
    offset -= sequence.query_count
    return offset if args.dtypes[CU_SEQLENS_Q] else max(offset, 0)


@inline_jit
def get_key_range(args: Any, sequence: Sequence, query: int) -> tuple[int, int]:
    """Return the start and the end of the keys that `query` sees. The end may precede the start."""
    start = _load_length(args, KEY_START, sequence.batch_index, query, 0, args.key_count)
    end = _load_length(args, KEY_END, sequence.batch_index, query, sequence.key_end, sequence.key_end)
    if args.causal:
        after = get_causal_offset(args, sequence) + query + 1
        start, end = max(start, after - args.window), min(end, after)
    return start, end


@inline_jit
def load_tile(args: Any, sequence: Sequence, kv_head: int, first_row: int, max_rows: int, key_ranges: Any) -> Tile:
    """Return a tile, and write the start and the end of each row's keys to the buffer `key_ranges`."""
    row_count = min(sequence.query_count * args.group_size - first_row, max_rows)
    bounds = simd.as_int64_pointer(key_ranges)
    for row in range(row_count):
        start, end = get_key_range(args, sequence, (first_row + row) // args.group_size)
        bounds[2 * row], bounds[2 * row + 1] = (start, end) if start < end else (_MAX_INDEX, 0)
    key_start, key_end = merge_key_ranges(bounds, row_count)
    return Tile(sequence, kv_head, first_row, row_count, min(key_start, key_end), key_end)


@inline_jit
def merge_key_ranges(bounds: Any, row_count: int) -> tuple[int, int]:
    """Return the smallest range that contains each row's. If all are empty, the end precedes the start."""
    start, end = _MAX_INDEX, 0
    for row in range(row_count):
        start, end = min(start, bounds[2 * row]), max(end, bounds[2 * row + 1])
    return start, end


@inline_jit
def align_key(sequence: Sequence, key: int, size: int) -> int:
    """Return the first key of the block or segment that contains `key`. It may be negative."""
    return key - ((key - sequence.phase) & (size - 1))


@inline_jit
def count_segments(tile: Tile) -> int:
    return (tile.key_end - align_key(tile.sequence, tile.key_start, SEGMENT) + SEGMENT - 1) // SEGMENT


@inline_jit
def _load_length(args: Any, operand: int, row: int, column: int, default: int, limit: int) -> int:
    return min(max(_load_index(args, operand, row, column, default), 0), limit)


@inline_jit
def _load_index(args: Any, operand: int, row: int, column: int, default: int) -> int:
    pointer = simd.int_to_pointer(get_address(args, operand, row, column, 0))
    if args.dtypes[operand] == INT32:
        return simd.as_int32_pointer(pointer)[0]
    return simd.as_int64_pointer(pointer)[0] if args.dtypes[operand] else default


@inline_jit
def load_head_value(args: Any, operand: int, head: int, default: np.float32) -> np.float32:
    """Return a head's element of sinks, k_scale or v_scale, or `default` if the call lacks the tensor."""
    if not args.dtypes[operand]:
        return default
    buffer, dtype = simd.allocate_scratch(), args.dtypes[operand]
    simd.store_zeros(buffer)
    simd.copy_bytes(buffer, simd.int_to_pointer(get_address(args, operand, head, 0, 0)), get_itemsize(dtype))
    return simd.extract_first(load_vector(RowPointer(buffer, 0, LANES, dtype, True), 0))


@inline_jit
def get_address(args: Any, operand: int, outer: int, head: int, position: int) -> int:
    address = args.addresses[operand] + outer * args.byte_strides[operand, 0]
    return address + head * args.byte_strides[operand, 1] + position * args.byte_strides[operand, 2]


@inline_jit
def get_row_address(args: Any, operand: int, sequence: Sequence, kv_head: int, row: int) -> int:
    """Return the address of a KV head's `row` in a tensor that is indexed like q."""
    head, position = kv_head * args.group_size + row % args.group_size, sequence.query_offset + row // args.group_size
    return get_address(args, operand, sequence.batch_index, head, position)


@inline_jit
def get_row_scalar(args: Any, operand: int, sequence: Sequence, kv_head: int, row: int) -> Any:
    """Return a pointer to a row's element in a float32 tensor that is indexed like lse."""
    return simd.as_float32_pointer(simd.int_to_pointer(get_row_address(args, operand, sequence, kv_head, row)))


@inline_jit
def locate_blocks(args: Any, tile: Tile, start: int, block_count: int, key_table: Any, value_table: Any) -> bool:
    """Write the addresses in k and v of the keys from `start` on, and return whether all these keys have memory.

    A key with no memory gets the address zero. A key outside the tile's range gets that of the nearest key inside.
    """
    key_addresses, value_addresses = simd.as_int64_pointer(key_table), simd.as_int64_pointer(value_table)
    first, last = max(tile.key_start - start, 0), min(tile.key_end - start, block_count * LANES)
    index, all_exist = first, True
    while index < last:
        outer, position, count = _locate_key(args, tile.sequence, start + index)
        exists, count = outer >= 0, min(count, last - index)
        key_address, value_address, key_stride, value_stride = 0, 0, 0, 0
        if exists:
            key_address, key_stride = get_address(args, K, outer, tile.kv_head, position), args.byte_strides[K, 2]
            value_address, value_stride = get_address(args, V, outer, tile.kv_head, position), args.byte_strides[V, 2]
        for step in range(count):
            key_addresses[index + step] = key_address + step * key_stride
            value_addresses[index + step] = value_address + step * value_stride
        index, all_exist = index + count, all_exist and exists
    for index in range(first):
        key_addresses[index], value_addresses[index] = key_addresses[first], value_addresses[first]
    for index in range(last, block_count * LANES):
        key_addresses[index], value_addresses[index] = key_addresses[last - 1], value_addresses[last - 1]
    return all_exist


@inline_jit
def _locate_key(args: Any, sequence: Sequence, key: int) -> tuple[int, int, int]:
    """Return the key's sequence or page, its position there, and the number of keys from it to the end of that.

    The sequence or page is negative if these keys have no memory.
    """
    if key >= sequence.key_limit:
        return -1, 0, _MAX_INDEX
    if not args.dtypes[BLOCK_TABLE]:
        return sequence.batch_index, sequence.key_offset + key, sequence.key_limit - key
    entry, position = divmod(key, args.page_size)
    page = _load_index(args, BLOCK_TABLE, sequence.batch_index, entry, 0)
    return page if page < args.page_count else -1, position, args.page_size - position


@inline_jit
def get_pitch(width: int) -> int:
    """Return the bytes between the float32 rows of a buffer. The padding avoids cache set conflicts."""
    return 4 * ((width + LANES - 1) & -LANES) + CACHE_LINE
