"""The attention kernel for any GPU and dtype, and the kernel that merges the segments of split sequences."""

import triton
import triton.language as tl

from isonorm.backends.gpu.arch import pdl_launch_dependents, pdl_wait
from isonorm.ops.attention.gpu import schedule, softmax
from isonorm.ops.attention.gpu.schedule import RECORD_HEADER, SCAN_WIDTH, AttentionScalars, Sequence, WorkItem
from isonorm.ops.attention.gpu.softmax import LOWEST_SCORE, ScoreFactors, SoftmaxState
from isonorm.ops.attention.problem import AttentionOperands


@triton.jit
def attention_kernel(
    ptrs: AttentionOperands, strides: AttentionOperands, scalars: AttentionScalars, CONFIG: tl.constexpr
) -> None:
    """Grid: (any number of programs, slices of v's channels). A program computes one slice of its work items."""
    lanes, columns = tl.arange(0, SCAN_WIDTH), tl.arange(0, CONFIG.value_tile)
    pdl_wait(CONFIG)
    pdl_launch_dependents(CONFIG)
    turn = tl.program_id(0) * 0
    work, sequence, cursor = schedule.find_work(ptrs, strides, scalars, schedule.start_scan(), turn, lanes, CONFIG)
    while work.sequence >= 0:
        rows = work.first_row + tl.arange(0, CONFIG.tile_rows)
        factors = softmax.load_factors(ptrs, strides, scalars, work.kv_head)
        state = _attend_tile(ptrs, strides, scalars, work, sequence, factors, CONFIG, False)
        if tl.max(softmax.has_nonfinite_values(state).to(tl.int32), 0) > 0:
            state = _attend_tile(ptrs, strides, scalars, work, sequence, factors, CONFIG, True)
        if work.first_record >= 0:
            softmax.store_state(ptrs, scalars, work, rows, columns, state, CONFIG)
        else:
            values = softmax.normalize(ptrs, strides, scalars, work, rows, state, factors, CONFIG)
            softmax.store_output(ptrs, strides, work, rows, _get_value_channels(CONFIG), values, CONFIG)
        turn += 1
        work, sequence, cursor = schedule.find_work(ptrs, strides, scalars, cursor, turn, lanes, CONFIG)


@triton.jit
def _attend_tile(
    ptrs: AttentionOperands,
    strides: AttentionOperands,
    scalars: AttentionScalars,
    work: WorkItem,
    sequence: Sequence,
    factors: ScoreFactors,
    CONFIG: tl.constexpr,
    MASK_NONFINITE: tl.constexpr,
) -> SoftmaxState:
    tile_rows, columns = tl.arange(0, CONFIG.tile_rows), tl.arange(0, CONFIG.block)
    channels, value_channels = tl.arange(0, CONFIG.padded_head_dim), _get_value_channels(CONFIG)
    channel_mask, value_mask = (channels < CONFIG.head_dim)[None, :], (value_channels < CONFIG.value_dim)[None, :]
    q_ptrs = schedule.get_row_ptrs(ptrs.q, strides.q, work, work.first_row + tile_rows, CONFIG)
    row_mask = (work.first_row + tile_rows < work.row_count)[:, None]
    q = tl.load(q_ptrs[:, None] + (channels * strides.q[3])[None, :], row_mask & channel_mask, 0.0)
    starts, ends, keys = schedule.load_key_ranges(ptrs, strides, scalars, work, sequence, tile_rows, CONFIG)

    total = _make_empty_state((CONFIG.tile_rows,), CONFIG)
    first_segment = keys.block_start - ((keys.block_start - keys.phase) & (CONFIG.segment - 1))
    for segment_start in range(first_segment, keys.last, CONFIG.segment):
        state = _make_empty_state((CONFIG.tile_rows,), CONFIG)
        begin, end = tl.maximum(segment_start, keys.block_start), tl.minimum(segment_start + CONFIG.segment, keys.last)
        # ptxas serializes the MMAs of a loop that may not run. A block outside the keys adds exact zeros.
        for block in tl.range(
            tl.maximum(tl.cdiv(end - begin, CONFIG.block), 1), num_stages=1 if MASK_NONFINITE else None
        ):
            start = begin + block * CONFIG.block
            outer, position, valid, missing = schedule.locate_keys(
                ptrs, strides, scalars, work, sequence, keys, start + columns, CONFIG
            )
            k_ptrs = schedule.get_key_ptrs(ptrs.k, strides.k, work, outer, position, channels)
            v_ptrs = schedule.get_key_ptrs(ptrs.v, strides.v, work, outer, position, value_channels)
            k = softmax.decode_keys(tl.load(k_ptrs, valid[:, None] & channel_mask, 0), q.dtype, CONFIG)
            v = softmax.decode_keys(tl.load(v_ptrs, valid[:, None] & value_mask, 0), q.dtype, CONFIG)
            if MASK_NONFINITE:
                k, v = softmax.move_nonfinite_to_keys(k, v, missing)
            scores = tl.dot(q, k.T, None, CONFIG.precision)
            if CONFIG.varlen:
                scores = tl.where(missing[None, :], float("nan"), scores)
            scores = softmax.mask_scores(scores, start, columns, starts, ends, keys, factors, CONFIG)
            row_max, decay, weights = softmax.compute_weights(scores, state.row_max, factors)
            acc = tl.dot(weights.to(v.dtype), v, state.acc * decay[:, None], CONFIG.precision)
            state = SoftmaxState(row_max, tl.fma(state.exp_sum, decay, softmax.sum_pairwise(weights)), acc)
        total = softmax.merge_states(total, state, factors)
    return total


@triton.jit
def merge_segments(
    ptrs: AttentionOperands, strides: AttentionOperands, scalars: AttentionScalars, CONFIG: tl.constexpr
) -> None:
    """Grid: (sequences x query heads, slices). If its sequence was split, a program finishes one head of each query.

    The merges of a row are a dependent chain, so the next segments' states are loaded ahead of it.
    """
    heads = scalars.kv_heads * CONFIG.group_size
    index, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    pdl_wait(CONFIG)
    pdl_launch_dependents(CONFIG)
    sequence = schedule.load_sequence(ptrs, strides, scalars, index, CONFIG)
    first_record = tl.load(ptrs.partials + index, sequence.query_count > 0, 0.0).to(tl.int32, bitcast=True)
    _, segment_count = schedule.get_segments(sequence, scalars, CONFIG)
    row_count, zero = sequence.query_count * CONFIG.group_size, index * 0
    kv_head = head // CONFIG.group_size
    work = WorkItem(index, kv_head, zero, row_count, sequence.query_offset, first_record, zero, segment_count)
    factors = softmax.load_factors(ptrs, strides, scalars, kv_head)
    for row in range(head % CONFIG.group_size, tl.where(first_record < 0, 0, row_count), CONFIG.group_size):
        records = schedule.get_record_ptrs(ptrs, scalars, work, row, CONFIG)
        total, loaded = _make_empty_state((), CONFIG), _load_states(records, 0, segment_count, CONFIG)
        for first in range(0, segment_count, CONFIG.merge_depth):
            following = _load_states(records, first + CONFIG.merge_depth, segment_count, CONFIG)
            for offset in tl.static_range(CONFIG.merge_depth):
                total = softmax.merge_states(total, SoftmaxState(*loaded[offset]), factors)
            loaded = following
        rows = tl.zeros((1,), tl.int32) + row
        state = SoftmaxState(total.row_max[None], total.exp_sum[None], total.acc[None, :])
        values = softmax.normalize(ptrs, strides, scalars, work, rows, state, factors, CONFIG)
        softmax.store_output(ptrs, strides, work, rows, _get_value_channels(CONFIG), values, CONFIG)


@triton.jit
def _load_states(records: tl.tensor, first: tl.tensor, segment_count: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """One row's states from segment `first` on, at constant offsets from one address. Those past the last are empty."""
    stride: tl.constexpr = CONFIG.slices * (RECORD_HEADER + CONFIG.value_tile)
    records, remaining, loaded = records + tl.cast(first, tl.int64) * stride, segment_count - first, ()
    for offset in tl.static_range(CONFIG.merge_depth):
        record, exists = records + offset * stride, remaining > offset
        row_max, exp_sum = tl.load(record, exists, LOWEST_SCORE), tl.load(record + 1, exists, 0.0)
        acc = tl.load(record + RECORD_HEADER + tl.arange(0, CONFIG.value_tile), remaining[None] > offset, 0.0)
        loaded += ((row_max, exp_sum, acc),)
    return loaded


@triton.jit
def _make_empty_state(SHAPE: tl.constexpr, CONFIG: tl.constexpr) -> SoftmaxState:
    """A single row has scalars, or Triton 3.6 would merge them once for each of two layouts."""
    zeros = tl.zeros(SHAPE, tl.float32)
    acc = tl.expand_dims(zeros, -1) + tl.zeros((CONFIG.value_tile,), tl.float32)
    return SoftmaxState(zeros + LOWEST_SCORE, zeros, acc)


@triton.jit
def _get_value_channels(CONFIG: tl.constexpr) -> tl.tensor:
    """Registers hold two accumulators of only so many channels. Wider values are cut into slices, a program each."""
    return tl.program_id(1) * CONFIG.value_tile + tl.arange(0, CONFIG.value_tile)
