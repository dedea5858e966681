"""How attention's kernels find their work on the device, and the addresses of its rows and keys.

A work item is a tile of one KV head's rows in one sequence. A sequence with few rows is split instead: each segment of
its keys is an item, whose softmax states go to the `partials` workspace for `merge_segments`. Splitting changes no bit.
Items are numbered by sequence, and each program finds its own from the lengths, so the grid does not depend on them.

These functions take their index vectors from the caller, so they serve Triton and Gluon kernels alike.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from isonorm.ops.attention.problem import AttentionOperands

SCAN_WIDTH = tl.constexpr(32)  # sequences whose items are counted at once
RECORD_HEADER = tl.constexpr(4)  # floats before a stored state's accumulator: row_max, exp_sum and padding
L2_BYTES = tl.constexpr(24 * 2**20)  # of a sequence's keys and values, up to which all its heads run together


class AttentionScalars(NamedTuple):
    """A kernel's scalar arguments. See `AttentionProblem`. Each is None where the kernel does not use it."""

    sequence_count: tl.tensor
    kv_heads: tl.tensor
    query_count: tl.tensor
    key_count: tl.tensor
    page_count: tl.tensor
    window: tl.tensor
    max_records: tl.tensor  # the (query, segment) pairs that `partials` holds; zero to split nothing
    softcap_factor: tl.tensor
    score_factor: tl.tensor  # for exp2
    k_factor: tl.tensor
    v_factor: tl.tensor


class Sequence(NamedTuple):
    """One sequence, or a vector of them. Key indices are relative to `key_offset`."""

    query_offset: tl.tensor
    query_count: tl.tensor
    key_offset: tl.tensor
    key_limit: tl.tensor  # keys from here on have no memory; a query that sees one gets NaN
    key_start: tl.tensor
    key_end: tl.tensor
    phase: tl.tensor  # the origin modulo the segment length


class Cursor(NamedTuple):
    """A position in the scan over sequences, with the counts of all that precedes it."""

    sequence: tl.tensor
    items: tl.tensor
    records: tl.tensor


class WorkItem(NamedTuple):
    """Every field is an int32 scalar."""

    sequence: tl.tensor  # negative after the last item
    kv_head: tl.tensor
    first_row: tl.tensor
    row_count: tl.tensor  # of the whole sequence
    query_offset: tl.tensor
    first_record: tl.tensor  # of the sequence; negative unless it is split
    segment: tl.tensor
    segment_count: tl.tensor


class KeyRange(NamedTuple):
    """The keys of a work item. Every field is an int32 scalar."""

    first: tl.tensor  # no row sees a key outside first..last, and none is read
    last: tl.tensor
    block_start: tl.tensor  # of the first block
    block_count: tl.tensor  # at least one
    phase: tl.tensor
    unmasked_start: tl.tensor  # every row sees unmasked_start..unmasked_end
    unmasked_end: tl.tensor


@triton.jit
def load_sequence(
    ptrs: AttentionOperands,
    strides: AttentionOperands,
    scalars: AttentionScalars,
    index: tl.tensor,
    CONFIG: tl.constexpr,
) -> Sequence:
    """With cu_seqlens_q, two more sequences with no keys hold the tokens after the last and before the first."""
    count, exists, zero = scalars.sequence_count, index < scalars.sequence_count, index * 0
    query_offset, query_count = zero, tl.where(exists, scalars.query_count, 0)
    key_offset, key_limit, key_start, phase = zero, zero + scalars.key_count, zero, zero
    key_end = key_limit
    if ptrs.cu_seqlens_q is not None:
        query_offset = load_index(ptrs.cu_seqlens_q, strides.cu_seqlens_q, index, index <= count, scalars.query_count)
        following = tl.where(exists, index + 1, 0)
        end = load_index(ptrs.cu_seqlens_q, strides.cu_seqlens_q, following, index < count + 2, scalars.query_count)
        query_count = tl.maximum(tl.where(index == count, scalars.query_count, end) - query_offset, 0)
        if ptrs.cu_seqlens_k is not None:
            start = load_index(ptrs.cu_seqlens_k, strides.cu_seqlens_k, index, exists, 2**31 - 1)
            key_end = load_index(ptrs.cu_seqlens_k, strides.cu_seqlens_k, index + 1, exists, 2**31 - 1) - start
            if ptrs.block_table is None:
                key_offset = tl.minimum(start, scalars.key_count)
                key_limit = tl.maximum(tl.minimum(key_end, scalars.key_count - key_offset), 0)
        if ptrs.seqused_k is not None:
            key_end = load_index(ptrs.seqused_k, strides.seqused_k, index, exists, 2**31 - 1)
        # Beyond this length every query sees a key with no memory, so a longer one gives the same NaN.
        key_end = tl.maximum(tl.minimum(key_end, key_limit + query_count), 0)
    if ptrs.key_start is not None and not CONFIG.start_per_query:
        key_start = load_index(ptrs.key_start, strides.key_start, index, exists, scalars.key_count)
    if ptrs.key_end is not None and not CONFIG.end_per_query:
        key_end = load_index(ptrs.key_end, strides.key_end, index, exists, scalars.key_count)
    if ptrs.origin is not None:
        phase = tl.load(ptrs.origin + index * strides.origin[0], exists, 0).to(tl.int32)
    elif ptrs.key_start is not None:
        phase = tl.load(ptrs.key_start + index * strides.key_start[0], exists, 0).to(tl.int32)
    return Sequence(query_offset, query_count, key_offset, key_limit, key_start, key_end, phase & (CONFIG.segment - 1))


@triton.jit
def load_index(ptr: tl.tensor, strides: tl.tuple, index: tl.tensor, mask: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(ptr + index * strides[0], mask, 0), 0), limit).to(tl.int32)


@triton.jit
def get_causal_range(sequence: Sequence, query: tl.tensor, scalars: AttentionScalars, CONFIG: tl.constexpr) -> tl.tuple:
    """The (start, end) of the keys that `query` sees, but for bounds that are given for each query."""
    start, end = sequence.key_start + query * 0, sequence.key_end + query * 0
    if CONFIG.causal:
        cached = sequence.key_end - sequence.query_count
        after = (cached if CONFIG.varlen else tl.maximum(cached, 0)) + query + 1
        end = tl.minimum(end, after)
        if scalars.window is not None:
            start = tl.maximum(start, after - scalars.window)
    return start, end


@triton.jit
def get_segments(sequence: Sequence, scalars: AttentionScalars, CONFIG: tl.constexpr) -> tl.tuple:
    """The first key of the first segment that any query sees, and the number of segments."""
    first, _ = get_causal_range(sequence, 0, scalars, CONFIG)
    start = first - ((first - sequence.phase) & (CONFIG.segment - 1))
    return start, (sequence.key_end - start + (CONFIG.segment - 1)) // CONFIG.segment


@triton.jit
def start_scan() -> Cursor:
    zero = tl.program_id(0) * 0
    return Cursor(zero, zero.to(tl.int64), zero.to(tl.int64))


@triton.jit
def find_work(
    ptrs: AttentionOperands,
    strides: AttentionOperands,
    scalars: AttentionScalars,
    cursor: Cursor,
    turn: tl.tensor,
    lanes: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """This program's work item number `turn`, its sequence, and the cursor for the next turn.

    Programs take items in alternating order, which balances the causal triangle. `lanes` is `arange(SCAN_WIDTH)`.
    """
    program, programs = tl.program_id(0), tl.num_programs(0)
    item = turn.to(tl.int64) * programs + tl.where(turn % 2 == 0, program, programs - 1 - program)
    scan_end = scalars.sequence_count + (2 if CONFIG.varlen else 0)
    index, local_item, first_record = turn * 0 - 1, turn * 0, turn * 0
    while (index < 0) & (cursor.sequence < scan_end):
        sequences = load_sequence(ptrs, strides, scalars, cursor.sequence + lanes, CONFIG)
        _, segments = get_segments(sequences, scalars, CONFIG)
        rows = sequences.query_count * CONFIG.group_size
        records = tl.where((rows <= CONFIG.split_rows) & (segments > 1), sequences.query_count * segments, 0)
        record_ends = cursor.records + tl.cumsum(records.to(tl.int64), 0)
        is_split = (records > 0) & (record_ends <= scalars.max_records)
        items = tl.where(is_split, segments, (rows + (CONFIG.tile_rows - 1)) // CONFIG.tile_rows) * scalars.kv_heads
        item_ends = cursor.items + tl.cumsum(items.to(tl.int64), 0)
        matches = (item >= item_ends - items) & (item < item_ends)
        index = tl.max(tl.where(matches, cursor.sequence + lanes, -1), 0)
        local_item = tl.max(tl.where(matches, (item - item_ends + items).to(tl.int32), 0), 0)
        first_record = tl.max(tl.where(matches & is_split, (record_ends - records).to(tl.int32), -1), 0)
        if index < 0:
            cursor = Cursor(cursor.sequence + SCAN_WIDTH, tl.max(item_ends, 0), tl.max(record_ends, 0))

    sequence = load_sequence(ptrs, strides, scalars, tl.maximum(index, 0), CONFIG)
    _, segment_count = get_segments(sequence, scalars, CONFIG)
    row_count = sequence.query_count * CONFIG.group_size
    tiles = tl.maximum((row_count + (CONFIG.tile_rows - 1)) // CONFIG.tile_rows, 1)
    kv_head, part = local_item % scalars.kv_heads, local_item // scalars.kv_heads
    key_bytes = (sequence.key_end - sequence.key_start).to(tl.int64) * scalars.kv_heads * CONFIG.key_bytes
    if (first_record < 0) & (key_bytes > L2_BYTES):
        kv_head, part = local_item // tiles, local_item % tiles
        part = tl.where(kv_head % 2 == 0, part, tiles - 1 - part)
    first_row = tl.where(first_record < 0, (tiles - 1 - part) * CONFIG.tile_rows, 0)  # the longest tiles come first
    if (index >= 0) & (local_item == 0) & (scalars.max_records > 0):
        tl.store(ptrs.partials + index, first_record.to(tl.float32, bitcast=True))
    work = WorkItem(index, kv_head, first_row, row_count, sequence.query_offset, first_record, part, segment_count)
    return work, sequence, cursor


@triton.jit
def load_key_ranges(
    ptrs: AttentionOperands,
    strides: AttentionOperands,
    scalars: AttentionScalars,
    work: WorkItem,
    sequence: Sequence,
    tile_rows: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The start and the end of each row's keys, and the item's `KeyRange`. Rows past the last repeat its range."""
    query = tl.minimum(work.first_row + tile_rows, work.row_count - 1) // CONFIG.group_size
    starts, ends = get_causal_range(sequence, query, scalars, CONFIG)
    if CONFIG.start_per_query:
        row = ptrs.key_start + work.sequence * strides.key_start[0]
        starts = load_index(row, strides.key_start[1:], query, query >= 0, scalars.key_count)
    if CONFIG.end_per_query:
        row = ptrs.key_end + work.sequence * strides.key_end[0]
        ends = load_index(row, strides.key_end[1:], query, query >= 0, scalars.key_count)
    first = tl.min(tl.where(starts < ends, starts, sequence.key_end), 0)
    last = tl.max(tl.where(starts < ends, ends, 0), 0)
    if work.first_record >= 0:
        segment_start = get_segments(sequence, scalars, CONFIG)[0] + work.segment * CONFIG.segment
        first, last = tl.maximum(first, segment_start), tl.minimum(last, segment_start + CONFIG.segment)
    block_start = first - ((first - sequence.phase) & (CONFIG.block - 1))
    block_count = tl.where(first < last, (last - block_start + (CONFIG.block - 1)) // CONFIG.block, 1)
    ends = tl.minimum(ends, tl.where(first < last, last, 0))
    keys = KeyRange(first, last, block_start, block_count, sequence.phase, tl.max(starts, 0), tl.min(ends, 0))
    return starts, ends, keys


@triton.jit
def locate_keys(
    ptrs: AttentionOperands,
    strides: AttentionOperands,
    scalars: AttentionScalars,
    work: WorkItem,
    sequence: Sequence,
    keys: KeyRange,
    key: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """For a vector of key indices: each one's sequence or page, its position there, and two masks.

    The first mask is of the keys to load. The second is of those that a row may see, but that have no memory.
    """
    needed = (key >= keys.first) & (key < keys.last)
    valid, outer, position = needed, work.sequence, key
    if CONFIG.varlen:
        valid, position = needed & (key < sequence.key_limit), key + sequence.key_offset
    if ptrs.block_table is not None:
        unsigned = key.to(tl.uint32)
        entry = (unsigned // CONFIG.page_size).to(tl.int32) * strides.block_table[1]
        page = tl.load(ptrs.block_table + work.sequence * strides.block_table[0] + entry, valid, -1)
        valid = (page >= 0) & (page < scalars.page_count)
        outer, position = page.to(tl.int32), (unsigned % CONFIG.page_size).to(tl.int32)
    return outer, position, valid, needed & ~valid


@triton.jit
def get_key_ptrs(
    ptr: tl.tensor, strides: tl.tuple, work: WorkItem, outer: tl.tensor, position: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    """`[keys, channels]` pointers into k or v."""
    rows = ptr + work.kv_head * strides[1] + (outer * strides[0] + position * strides[2])
    return rows[:, None] + (channels * strides[3])[None, :]


@triton.jit
def get_heads(work: WorkItem, rows: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return work.kv_head * CONFIG.group_size + rows % CONFIG.group_size


@triton.jit
def get_row_ptrs(ptr: tl.tensor, strides: tl.tuple, work: WorkItem, rows: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Pointers to `rows` of q, out or lse."""
    position = work.query_offset + rows // CONFIG.group_size
    return ptr + work.sequence * strides[0] + get_heads(work, rows, CONFIG) * strides[1] + position * strides[2]


@triton.jit
def get_record_ptrs(
    ptrs: AttentionOperands, scalars: AttentionScalars, work: WorkItem, rows: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Pointers to the stored states of `rows` for the item's segment. A row's segments are contiguous.

    `partials` begins with each sequence's `first_record`.
    """
    heads, table_size = scalars.kv_heads * CONFIG.group_size, (scalars.sequence_count + 5) // 4 * 4
    row = (rows // CONFIG.group_size * heads + get_heads(work, rows, CONFIG)).to(tl.int64)
    record = work.first_record.to(tl.int64) * heads + row * work.segment_count + work.segment
    return (
        ptrs.partials + table_size + (record * CONFIG.slices + tl.program_id(1)) * (RECORD_HEADER + CONFIG.value_tile)
    )
