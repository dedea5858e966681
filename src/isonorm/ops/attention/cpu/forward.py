"""The forward kernel of attention.

A work item is a tile of one KV head's rows in one sequence. A tile of few rows that holds a large share of the call's
work is split instead: each segment of its keys is an item, whose softmax states go to the `partials` workspace, and the
thread that completes the last one merges them.
"""

import math
from typing import Any, NamedTuple

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.fp_env import enter_ieee_mode, restore_fp_mode
from isonorm.backends.cpu.jit import KernelFn, inline_jit
from isonorm.backends.cpu.memory import CACHE_LINE, get_itemsize
from isonorm.backends.cpu.simd import LANES, load_float32, offset_pointer, store_float32
from isonorm.backends.cpu.workspace import define_workspace
from isonorm.ops.attention.cpu import addressing, microkernel, packing, schedule, softmax
from isonorm.ops.attention.cpu.addressing import (
    LSE,
    MAX_PITCH,
    OUT,
    PARTIALS,
    SEGMENT,
    SINKS,
    V_SCALE,
    VECTOR_BYTES,
    K,
    Q,
    Tile,
    V,
    get_pitch,
    get_row_address,
    load_head_value,
)
from isonorm.ops.attention.cpu.microkernel import GRANULE, KEY_GROUP, KEY_PITCH
from isonorm.ops.attention.cpu.packing import round_to_granule
from isonorm.ops.attention.cpu.schedule import CHUNK_ROWS, MAX_TILE_ROWS
from isonorm.ops.attention.cpu.softmax import ACC_OFFSET, MASKED_SCORE, ScoreFactors, get_state_pitch
from isonorm.ops.attention.problem import MAX_HEAD_DIM

MAX_SPLIT_ROWS = CHUNK_ROWS  # so a sequence that is split has one tile
MAX_IN_PLACE_ROWS = 8  # with more rows, it is faster to convert v to float32 once

_acquire_buffers = define_workspace(
    key_ranges=16 * MAX_TILE_ROWS,
    key_table=8 * (SEGMENT + LANES),
    value_table=8 * (SEGMENT + LANES),
    poison=VECTOR_BYTES,
    scores=CHUNK_ROWS * KEY_PITCH,
    keys=MAX_HEAD_DIM * KEY_PITCH,  # transposed
    values=LANES * MAX_PITCH,
    queries=MAX_TILE_ROWS * MAX_PITCH,
    states=MAX_TILE_ROWS * (VECTOR_BYTES + MAX_PITCH),
    segment_states=MAX_TILE_ROWS * (VECTOR_BYTES + MAX_PITCH),
)


class Block(NamedTuple):
    """`LANES` keys from `start` on."""

    start: int
    key_table: Any
    value_table: Any
    keys_in_place: bool  # whether the microkernels read k itself, rather than a float32 copy
    values_in_place: bool


def make_attention_kernel() -> KernelFn:
    """Return the kernel. Each thread calls it once and claims its own items, so the range of tasks is unused."""

    def kernel(begin: int, end: int, context: Any) -> None:
        mode = enter_ieee_mode()
        _run_items(context)
        restore_fp_mode(mode)

    return kernel


@inline_jit
def _run_items(context: Any) -> None:
    args = addressing.read_kernel_args(context)
    buffers = _acquire_buffers(args)
    if args.out_of_memory:
        return
    max_item_cost = schedule.compute_max_item_cost(args)
    item, first_item, first_record, first_counter = schedule.claim_item(context), 0, 0, 0
    for index in range(addressing.count_sequences(args)):
        sequence = addressing.load_sequence(args, index)
        row_count, segment_count = sequence.query_count * args.group_size, 0
        tile_rows, tile_count = schedule.choose_tiles(args, sequence, max_item_cost)
        has_counters = args.max_records > 0 and first_counter + args.kv_heads <= args.min_items
        if has_counters and row_count <= MAX_SPLIT_ROWS and schedule.estimate_cost(args, sequence) > max_item_cost:
            tile = addressing.load_tile(args, sequence, 0, 0, row_count, buffers.key_ranges)
            segment_count = addressing.count_segments(tile)
        record_count = segment_count * row_count
        is_split = segment_count > 1 and first_record + record_count * args.kv_heads <= args.max_records
        part_count = segment_count if is_split else tile_count
        while item < first_item + part_count * args.kv_heads:
            kv_head, part = divmod(item - first_item, part_count)
            first_row = 0 if is_split else (tile_count - 1 - part) * tile_rows  # the longest tiles come first
            tile = addressing.load_tile(args, sequence, kv_head, first_row, tile_rows, buffers.key_ranges)
            factors, states = softmax.load_factors(args, kv_head), buffers.states
            if is_split:
                states = _get_records(args, first_record + kv_head * record_count)
            segments = (part, part + 1) if is_split else (0, max(addressing.count_segments(tile), 1))
            part_states = offset_pointer(states, segments[0] * row_count * get_state_pitch(args.value_dim))
            _attend_segments(args, buffers, tile, factors, segments, part_states)
            if not is_split or schedule.count_completion(context, first_counter + kv_head) == segment_count:
                _store_results(args, tile, factors, states, segment_count if is_split else 1)
            item = schedule.claim_item(context)
        first_item += part_count * args.kv_heads
        if is_split:
            first_record, first_counter = first_record + record_count * args.kv_heads, first_counter + args.kv_heads


@inline_jit
def _get_records(args: Any, index: int) -> Any:
    return simd.int_to_pointer(args.addresses[PARTIALS] + index * get_state_pitch(args.value_dim))


@inline_jit
def _attend_segments(
    args: Any, buffers: Any, tile: Tile, factors: ScoreFactors, segments: tuple[int, int], states: Any
) -> None:
    """Write to `states` each row's merged state over the range `segments`."""
    for row in range(tile.row_count):
        query = offset_pointer(buffers.queries, row * get_pitch(args.head_dim))
        address = get_row_address(args, Q, tile.sequence, tile.kv_head, tile.first_row + row)
        packing.load_row(query, args, Q, address, args.head_dim)
    for segment in range(segments[0], segments[1]):
        is_first = segment == segments[0]
        _attend_segment(args, buffers, tile, factors, segment, states if is_first else buffers.segment_states)
        if not is_first:
            _merge_tile(args, tile, factors, states, buffers.segment_states)


@inline_jit
def _attend_segment(args: Any, buffers: Any, tile: Tile, factors: ScoreFactors, segment: int, states: Any) -> None:
    segment_start = addressing.align_key(tile.sequence, tile.key_start, SEGMENT) + segment * SEGMENT
    start, end = max(tile.key_start, segment_start), min(tile.key_end, segment_start + SEGMENT)
    first_block, pitch = addressing.align_key(tile.sequence, start, LANES), get_state_pitch(args.value_dim)
    block_count = (end - first_block + LANES - 1) // LANES if start < end else 0
    tables = buffers.key_table, buffers.value_table
    # The tables have one more block, for prefetching.
    all_exist = block_count > 0 and addressing.locate_blocks(args, tile, first_block, block_count + 1, *tables)
    keys_in_place = all_exist and packing.is_readable_in_place(args, K, args.head_dim)
    values_in_place = all_exist and packing.is_readable_in_place(args, V, args.value_dim)
    values_in_place &= tile.row_count <= MAX_IN_PLACE_ROWS
    while True:
        for row in range(tile.row_count):
            softmax.reset_state(offset_pointer(states, row * pitch), args.value_dim)
        for lane in range(0, block_count * LANES, LANES):
            key_table, value_table = offset_pointer(tables[0], 8 * lane), offset_pointer(tables[1], 8 * lane)
            block = Block(first_block + lane, key_table, value_table, keys_in_place, values_in_place)
            _attend_block(args, buffers, tile, factors, block, states)
        # Values that are read in place are not checked, so a result that is not finite is computed again from copies.
        must_repeat = False
        for row in range(tile.row_count if values_in_place else 0):
            must_repeat |= softmax.has_nonfinite_values(offset_pointer(states, row * pitch), args.value_dim)
        if not must_repeat:
            return
        values_in_place = False


@inline_jit
def _attend_block(args: Any, buffers: Any, tile: Tile, factors: ScoreFactors, block: Block, states: Any) -> None:
    lanes, dtype = packing.get_lane_range(tile.key_start, tile.key_end, block.start), args.dtypes[K]
    head_dim, value_dim = args.head_dim, args.value_dim
    query_pitch, value_pitch, state_pitch = get_pitch(head_dim), get_pitch(value_dim), get_state_pitch(value_dim)
    is_single_row, is_finite = tile.row_count == 1 and block.keys_in_place, True
    if not is_single_row:
        packing.load_transposed_block(
            buffers.keys, buffers.values, args, K, block.key_table, lanes, head_dim, block.keys_in_place
        )
    if not block.values_in_place:
        is_finite = packing.load_finite_block(
            buffers.values, buffers.poison, args, V, block.value_table, lanes, value_dim
        )
    for first_row in range(0, tile.row_count, CHUNK_ROWS):
        row_count = min(tile.row_count - first_row, CHUNK_ROWS)
        key_ranges = simd.as_int64_pointer(offset_pointer(buffers.key_ranges, 16 * first_row))
        first, last = packing.get_lane_range(*addressing.merge_key_ranges(key_ranges, row_count), block.start)
        if first >= last:
            continue
        lane, lane_count = first & -GRANULE, round_to_granule(last) - (first & -GRANULE)
        scores = offset_pointer(buffers.scores, 4 * lane)
        queries = offset_pointer(buffers.queries, first_row * query_pitch)
        if is_single_row:
            simd.store_zeros(buffers.scores)
            tables = offset_pointer(block.key_table, 8 * lane), offset_pointer(block.key_table, 8 * KEY_GROUP)
            microkernel.accumulate_scores(scores, queries, *tables, dtype, lane_count, head_dim)
        else:
            keys, shape = offset_pointer(buffers.keys, 4 * lane), (row_count, lane_count, head_dim)
            microkernel.multiply_buffers(scores, KEY_PITCH, queries, query_pitch, keys, KEY_PITCH, *shape, False)

        chunk_states = offset_pointer(states, first_row * state_pitch)
        _adjust_scores(buffers, factors, block, key_ranges, row_count, is_finite)
        for row in range(row_count):
            row_scores = load_float32(offset_pointer(buffers.scores, row * KEY_PITCH))
            state = offset_pointer(chunk_states, row * state_pitch)
            softmax.update_reference(state, row_scores, factors.exponent, value_dim)
        for row in range(row_count):
            state = offset_pointer(chunk_states, row * state_pitch)
            softmax.compute_weights(state, offset_pointer(buffers.scores, row * KEY_PITCH), factors.exponent)
            if not block.values_in_place and first_row + row < 2 * LANES:
                _prefetch_next_block(args, block, first_row + row)

        acc, weights = offset_pointer(chunk_states, ACC_OFFSET), offset_pointer(buffers.scores, 4 * first)
        shape = row_count, round_to_granule(value_dim), last - first
        if block.values_in_place:
            tables = offset_pointer(block.value_table, 8 * first), offset_pointer(block.value_table, 8 * LANES)
            microkernel.accumulate_values(acc, state_pitch, weights, *tables, dtype, *shape)
        else:
            rows = offset_pointer(buffers.values, first * value_pitch)
            microkernel.multiply_buffers(acc, state_pitch, weights, KEY_PITCH, rows, value_pitch, *shape, True)


@inline_jit
def _adjust_scores(
    buffers: Any, factors: ScoreFactors, block: Block, key_ranges: Any, row_count: int, is_finite: bool
) -> None:
    """Apply the soft cap, the NaN of values that are not finite, and each row's mask."""
    for row in range(row_count):
        start, end = key_ranges[2 * row] - block.start, key_ranges[2 * row + 1] - block.start
        if factors.softcap or not is_finite or start > 0 or end < LANES:
            scores = offset_pointer(buffers.scores, row * KEY_PITCH)
            if factors.softcap:
                store_float32(scores, softmax.compute_tanh(load_float32(scores) * factors.softcap))
            if not is_finite:
                store_float32(scores, load_float32(scores) + load_float32(buffers.poison))
            store_float32(scores, softmax.mask_keys(load_float32(scores), start, end, MASKED_SCORE))


@inline_jit
def _prefetch_next_block(args: Any, block: Block, index: int) -> None:
    """Prefetch one of the next block's `LANES` keys, or with `index` from `LANES` on, one of its values."""
    table, width = (block.key_table, args.head_dim) if index < LANES else (block.value_table, args.value_dim)
    row = simd.int_to_pointer(simd.as_int64_pointer(table)[LANES + index % LANES])
    for offset in range(0, width * get_itemsize(args.dtypes[K]), CACHE_LINE):
        simd.prefetch(offset_pointer(row, offset))


@inline_jit
def _merge_tile(args: Any, tile: Tile, factors: ScoreFactors, states: Any, later_states: Any) -> None:
    for row in range(tile.row_count):
        offset = row * get_state_pitch(args.value_dim)
        state, later_state = offset_pointer(states, offset), offset_pointer(later_states, offset)
        softmax.merge_states(state, later_state, factors.exponent, args.value_dim)


@inline_jit
def _store_results(args: Any, tile: Tile, factors: ScoreFactors, states: Any, part_count: int) -> None:
    """Merge the `part_count` consecutive sets of states at `states`, and write the tile's rows of out and lse."""
    pitch, v_scale = get_state_pitch(args.value_dim), load_head_value(args, V_SCALE, tile.kv_head, args.v_factor)
    for part in range(1, part_count):
        _merge_tile(args, tile, factors, states, offset_pointer(states, part * tile.row_count * pitch))
    for index in range(tile.row_count):
        row, state = tile.first_row + index, offset_pointer(states, index * pitch)
        sink = load_head_value(args, SINKS, tile.kv_head * args.group_size + row % args.group_size, MASKED_SCORE)
        normalizer, peak, denominator = softmax.compute_normalizer(state, factors.exponent, sink, v_scale)
        address = get_row_address(args, OUT, tile.sequence, tile.kv_head, row)
        packing.store_row(args, OUT, address, args.value_dim, offset_pointer(state, ACC_OFFSET), normalizer)
        if args.dtypes[LSE]:
            addressing.get_row_scalar(args, LSE, tile.sequence, tile.kv_head, row)[0] = peak + math.log(denominator)
