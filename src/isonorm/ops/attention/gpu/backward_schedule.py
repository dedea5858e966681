"""How the programs of attention's backward pass find their tiles, and the queries that see a block of keys.

Each program has one tile. Programs are ordered by sequence, then from the longest causal tile to the shortest, then by
KV head. The grid is an upper bound that does not depend on the lengths, and a program beyond its sequence exits.

Packed tokens are divided into spans: those before the first sequence, each sequence's, and those after the last.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from isonorm.ops.attention.backward_problem import BackwardOperands
from isonorm.ops.attention.gpu import schedule
from isonorm.ops.attention.gpu.schedule import AttentionScalars, Sequence, WorkItem

SEARCH_WIDTH = tl.constexpr(128)  # spans or queries that are examined at once


class KeyBlock(NamedTuple):
    """Every field is an int32 scalar. Key indices are relative to `key_offset`."""

    sequence: tl.tensor
    kv_head: tl.tensor
    key_offset: tl.tensor
    stored_count: tl.tensor  # keys of the sequence or span, padding included. Each has a gradient
    start: tl.tensor  # negative in a first block that begins before the origin's block boundary
    first: tl.tensor  # first..last are the block's keys within the sequence's bounds and the queries' windows
    last: tl.tensor


class QueryRange(NamedTuple):
    """The queries of a `KeyBlock`. Every field is an int32 scalar."""

    first: tl.tensor  # no query outside first..last sees a key of the block
    last: tl.tensor
    unmasked_start: tl.tensor  # unmasked_start..unmasked_end see all of its keys
    unmasked_end: tl.tensor


@triton.jit
def find_query_tile(
    ptrs: BackwardOperands, strides: BackwardOperands, scalars: AttentionScalars, CONFIG: tl.constexpr
) -> tl.tuple:
    """This program's `WorkItem` and `Sequence`. `first_row` is negative if it has no rows."""
    tile, kv_head = tl.program_id(0) // scalars.kv_heads, tl.program_id(0) % scalars.kv_heads
    if CONFIG.varlen:
        span, tile = _find_span(
            ptrs.cu_seqlens_q,
            strides.cu_seqlens_q,
            scalars,
            scalars.query_count,
            tile,
            CONFIG.group_size,
            CONFIG.tile_rows,
        )
        index = _get_sequence_index(span, scalars)
    else:
        tiles = tl.cdiv(scalars.query_count * CONFIG.group_size, CONFIG.tile_rows)
        index, tile = tile // tiles, tile % tiles
    sequence = schedule.load_sequence(ptrs, strides, scalars, index, CONFIG)
    row_count, zero = sequence.query_count * CONFIG.group_size, kv_head * 0
    first_row = (tl.cdiv(row_count, CONFIG.tile_rows) - 1 - tile) * CONFIG.tile_rows
    return WorkItem(index, kv_head, first_row, row_count, sequence.query_offset, zero - 1, zero, zero), sequence


@triton.jit
def find_key_block(
    ptrs: BackwardOperands, strides: BackwardOperands, scalars: AttentionScalars, CONFIG: tl.constexpr
) -> tl.tuple:
    """This program's `KeyBlock` and `Sequence`. It has no keys if `start` is at least `stored_count`."""
    tile, kv_head = tl.program_id(0) // scalars.kv_heads, tl.program_id(0) % scalars.kv_heads
    if CONFIG.varlen:
        span, tile = _find_span(
            ptrs.cu_seqlens_k, strides.cu_seqlens_k, scalars, scalars.key_count, tile, 1, CONFIG.block
        )
        index = _get_sequence_index(span, scalars)
        key_offset = _load_span_start(ptrs.cu_seqlens_k, strides.cu_seqlens_k, scalars, scalars.key_count, span)
        span_end = _load_span_start(ptrs.cu_seqlens_k, strides.cu_seqlens_k, scalars, scalars.key_count, span + 1)
        stored_count = span_end - key_offset
    else:
        tiles = tl.num_programs(0) // scalars.kv_heads // scalars.sequence_count
        index, tile, key_offset, stored_count = (
            tile // tiles,
            tile % tiles,
            kv_head * 0,
            kv_head * 0 + scalars.key_count,
        )
    sequence = schedule.load_sequence(ptrs, strides, scalars, index, CONFIG)
    start = tile * CONFIG.block - (-sequence.phase & (CONFIG.block - 1))
    first = tl.maximum(start, schedule.get_causal_range(sequence, 0, scalars, CONFIG)[0])
    last = tl.minimum(start + CONFIG.block, tl.minimum(sequence.key_end, stored_count))
    if CONFIG.varlen:
        last = tl.where(index < scalars.sequence_count, last, first)
    return KeyBlock(index, kv_head, key_offset, stored_count, start, first, last), sequence


@triton.jit
def _find_span(
    ptr: tl.tensor,
    strides: tl.tuple,
    scalars: AttentionScalars,
    token_count: tl.tensor,
    tile: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> tl.tuple:
    """The span that owns `tile`, and the tile's index within it.

    Span s, whose first row is r, owns the tiles from `r // TILE_ROWS + s`. That leaves each span enough tiles, and
    increases with s, so a search finds the owner with no prefix sum.
    """
    span, candidates = tile * 0, tile * 0 + scalars.sequence_count + 2
    while candidates > 1:
        stride = tl.cdiv(candidates, SEARCH_WIDTH)
        probes = span + tl.arange(0, SEARCH_WIDTH) * stride
        first_rows = _load_span_start(ptr, strides, scalars, token_count, probes) * ROWS_PER_TOKEN
        precedes = (first_rows // TILE_ROWS + probes <= tile) & (probes < scalars.sequence_count + 2)
        span, candidates = tl.max(tl.where(precedes, probes, span), 0), stride
    return span, tile - span - _load_span_start(ptr, strides, scalars, token_count, span) * ROWS_PER_TOKEN // TILE_ROWS


@triton.jit
def _load_span_start(
    ptr: tl.tensor, strides: tl.tuple, scalars: AttentionScalars, token_count: tl.tensor, span: tl.tensor
) -> tl.tensor:
    is_stored = (span > 0) & (span <= scalars.sequence_count + 1)
    start = schedule.load_index(ptr, strides, span - 1, is_stored, token_count)
    return tl.where(span > scalars.sequence_count + 1, token_count, start)


@triton.jit
def _get_sequence_index(span: tl.tensor, scalars: AttentionScalars) -> tl.tensor:
    """The index of a span for `schedule.load_sequence`."""
    return tl.where(span == 0, scalars.sequence_count + 1, span - 1)


@triton.jit
def find_queries(
    ptrs: BackwardOperands,
    strides: BackwardOperands,
    scalars: AttentionScalars,
    block: KeyBlock,
    sequence: Sequence,
    CONFIG: tl.constexpr,
) -> QueryRange:
    """Unless bounds are given for each query, every query in the range sees a key of the block."""
    first, last = block.first * 0, sequence.query_count
    unmasked_start, unmasked_end = first, last
    if CONFIG.causal:
        first, last = get_causal_queries(sequence, block.first, block.last, scalars, CONFIG)
        _, unmasked_end = get_causal_queries(sequence, block.first, block.first + 1, scalars, CONFIG)
        unmasked_start, _ = get_causal_queries(sequence, block.last - 1, block.last, scalars, CONFIG)
        first, last = tl.maximum(first, 0), tl.minimum(last, sequence.query_count)
    elif CONFIG.start_per_query or CONFIG.end_per_query:
        first, last, _ = _scan_queries(ptrs, strides, scalars, block, sequence, 1, CONFIG)
        key_count = block.last - block.first
        unmasked_start, unmasked_end, count = _scan_queries(ptrs, strides, scalars, block, sequence, key_count, CONFIG)
        unmasked_end = tl.where(count == unmasked_end - unmasked_start, unmasked_end, 0)
    return QueryRange(first, tl.where(block.first < block.last, last, 0), unmasked_start, unmasked_end)


@triton.jit
def _scan_queries(
    ptrs: BackwardOperands,
    strides: BackwardOperands,
    scalars: AttentionScalars,
    block: KeyBlock,
    sequence: Sequence,
    min_keys: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Of the queries that see at least `min_keys` of the block's keys: the first, one past the last, and the count."""
    zeros = tl.zeros((SEARCH_WIDTH,), tl.int32)
    firsts, lasts, counts = zeros + sequence.query_count, zeros, zeros
    for start in range(0, sequence.query_count, SEARCH_WIDTH):
        query = start + tl.arange(0, SEARCH_WIDTH)
        starts, ends = load_query_bounds(ptrs, strides, scalars, block, sequence, query, CONFIG)
        matches = ends - starts >= min_keys
        firsts, lasts = tl.where(matches, tl.minimum(firsts, query), firsts), tl.where(matches, query + 1, lasts)
        counts += matches.to(tl.int32)
    return tl.min(firsts, 0), tl.max(lasts, 0), tl.sum(counts, 0)


@triton.jit
def get_causal_queries(
    sequence: Sequence, first_key: tl.tensor, last_key: tl.tensor, scalars: AttentionScalars, CONFIG: tl.constexpr
) -> tl.tuple:
    """The (start, end) of the queries that see any of `first_key`..`last_key`, not clamped to those that exist.

    This inverts `schedule.get_causal_range`, for keys within the sequence's bounds.
    """
    cached = schedule.get_causal_range(sequence, 0, scalars, CONFIG)[1] - 1
    end = last_key * 0 + sequence.query_count + CONFIG.tile_rows
    if scalars.window is not None:
        end = last_key - 1 - cached + scalars.window
    return first_key - cached, end


@triton.jit
def load_query_bounds(
    ptrs: BackwardOperands,
    strides: BackwardOperands,
    scalars: AttentionScalars,
    block: KeyBlock,
    sequence: Sequence,
    query: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The (start, end) of the block's keys that each `query` sees, where a bound is given for each query."""
    exists = query < sequence.query_count
    starts, ends = query * 0 + block.first, tl.where(exists, block.last, 0)
    if CONFIG.start_per_query:
        row = ptrs.key_start + block.sequence * strides.key_start[0]
        starts = tl.maximum(starts, schedule.load_index(row, strides.key_start[1:], query, exists, scalars.key_count))
    if CONFIG.end_per_query:
        row = ptrs.key_end + block.sequence * strides.key_end[0]
        ends = tl.minimum(ends, schedule.load_index(row, strides.key_end[1:], query, exists, scalars.key_count))
    return starts, ends
