"""A consumer warpgroup: the MMAs and the online softmax of its rows of each work item."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from isonorm.ops.attention.gpu import softmax
from isonorm.ops.attention.gpu.hopper.pipeline import (
    CONSUMERS,
    EXIT,
    REPORT,
    ROWS,
    SharedMemory,
    acquire_full,
    receive_message,
    signal_empty,
)
from isonorm.ops.attention.gpu.schedule import AttentionScalars, KeyRange, WorkItem
from isonorm.ops.attention.gpu.softmax import LOWEST_SCORE, ScoreFactors, SoftmaxState
from isonorm.ops.attention.problem import AttentionOperands

OUTPUT = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))


@gluon.constexpr_function
def get_mma_layout(columns):  # type: ignore[no-untyped-def]
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def run_consumer(
    ptrs: AttentionOperands,
    strides: AttentionOperands,
    scalars: AttentionScalars,
    shared: SharedMemory,
    CONSUMER: gl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Compute rows `CONSUMER * ROWS` onwards of each work item that the producer publishes, until `EXIT`."""
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, get_mma_layout(CONFIG.value_tile))
    zero = gl.program_id(0) * 0
    step, messages, turns, nonfinite = zero, zero, zero, gl.zeros([ROWS], gl.int1, ROW_LAYOUT)
    work, keys = receive_message(shared, messages)
    while work.sequence != EXIT:
        if work.sequence == REPORT:
            shared.starts.slice(CONSUMER * ROWS, ROWS).store(nonfinite.to(gl.int32))
            signal_empty(shared.q, messages, 1)
        elif work.first_row + CONSUMER * ROWS < work.row_count:
            state, factors, turns = _attend_tile(
                ptrs, strides, scalars, shared, work, keys, step, messages, turns, CONSUMER, CONFIG
            )
            nonfinite |= softmax.has_nonfinite_values(state)
            _store_result(ptrs, strides, scalars, shared, work, state, factors, CONSUMER, CONFIG)
            step += keys.block_count
        else:  # no rows
            signal_empty(shared.q, messages, 1)
            for _ in range(keys.block_count):
                acquire_full(shared.k, step, CONFIG.hopper.stages)
                signal_empty(shared.k, step, CONFIG.hopper.stages)
                acquire_full(shared.v, step, CONFIG.hopper.stages)
                signal_empty(shared.v, step, CONFIG.hopper.stages)
                step += 1
        messages += 1
        work, keys = receive_message(shared, messages)


@gluon.jit
def _attend_tile(
    ptrs: AttentionOperands,
    strides: AttentionOperands,
    scalars: AttentionScalars,
    shared: SharedMemory,
    work: WorkItem,
    keys: KeyRange,
    step: gl.tensor,
    messages: gl.tensor,
    turns: gl.tensor,
    CONSUMER: gl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The state of this consumer's rows over all blocks, the score factors, and the count of turns taken."""
    SCORES: gl.constexpr = get_mma_layout(CONFIG.block)
    ACC: gl.constexpr = get_mma_layout(CONFIG.value_tile)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, ACC, 2)
    q = shared.q.buffers.index(CONSUMER)
    factors = softmax.load_factors(ptrs, strides, scalars, work.kv_head)
    starts = shared.starts.slice(CONSUMER * ROWS, ROWS).load(gl.SliceLayout(1, SCORES))
    ends = shared.ends.slice(CONSUMER * ROWS, ROWS).load(gl.SliceLayout(1, SCORES))
    takes_turns = work.first_row + (CONSUMERS - 1) * ROWS < work.row_count
    no_scores = gl.zeros([ROWS, CONFIG.block], gl.float32, SCORES)
    acc = gl.zeros([ROWS, CONFIG.value_tile], gl.float32, ACC)
    total_max = gl.full([ROWS], LOWEST_SCORE, gl.float32, gl.SliceLayout(1, ACC))
    total_sum, has_total = gl.zeros_like(total_max), step < 0

    k = acquire_full(shared.k, step, CONFIG.hopper.stages)
    scores = warpgroup_mma_wait(0, (warpgroup_mma(q, k.permute((1, 0)), no_scores, use_acc=False, is_async=True),))
    signal_empty(shared.k, step, CONFIG.hopper.stages)
    row_max, _, exp_sum, block_weights = _compute_block_weights(
        scores, total_max, keys.block_start, starts, ends, keys, factors, CONFIG
    )
    weights = gl.convert_layout(block_weights.to(q.dtype), WEIGHTS)

    for block in range(1, keys.block_count):
        start = keys.block_start + block * CONFIG.block
        begins_segment = ((start - keys.phase) & (CONFIG.segment - 1)) == 0
        k = acquire_full(shared.k, step + block, CONFIG.hopper.stages)
        mbarrier.wait(shared.turns.index(CONSUMER), (turns & 1) ^ (CONSUMER == 0), takes_turns)
        pending_scores = warpgroup_mma(q, k.permute((1, 0)), no_scores, use_acc=False, is_async=True)
        v = acquire_full(shared.v, step + block - 1, CONFIG.hopper.stages)
        pending_acc = warpgroup_mma(weights, v, acc, is_async=True)
        mbarrier.arrive(shared.turns.index(1 - CONSUMER), pred=takes_turns)
        turns += takes_turns.to(gl.int32)
        scores = warpgroup_mma_wait(1, (pending_scores,))
        signal_empty(shared.k, step + block, CONFIG.hopper.stages)
        previous_max = gl.where(begins_segment, LOWEST_SCORE, row_max)
        new_max, decay, block_sum, block_weights = _compute_block_weights(
            scores, previous_max, start, starts, ends, keys, factors, CONFIG
        )
        # The assembler would hoist the next wait above the softmax, but cannot cross this one's loop.
        acquire_full(shared.v, step + block - 1, CONFIG.hopper.stages)
        acc, weights, block_weights = warpgroup_mma_wait(0, (pending_acc, weights, block_weights))
        signal_empty(shared.v, step + block - 1, CONFIG.hopper.stages)
        weights = gl.convert_layout(block_weights.to(q.dtype), WEIGHTS)
        if begins_segment:
            state = SoftmaxState(row_max, exp_sum, acc)
            total_max, total_sum, acc = _merge_total(
                ptrs, strides, scalars, shared, state, total_max, total_sum, has_total, factors, CONSUMER, CONFIG
            )
            if CONFIG.hopper.totals_in_shared:
                shared.totals.index(CONSUMER).store(acc)
            else:
                gl.store(_get_total_ptrs(ptrs, CONSUMER, CONFIG), acc)
            has_total, exp_sum, acc = step >= 0, gl.zeros_like(exp_sum), gl.zeros_like(acc)
        row_max, exp_sum, acc = new_max, gl.fma(exp_sum, decay, block_sum), acc * decay[:, None]

    signal_empty(shared.q, messages, 1)
    v = acquire_full(shared.v, step + keys.block_count - 1, CONFIG.hopper.stages)
    acc, weights = warpgroup_mma_wait(0, (warpgroup_mma(weights, v, acc, is_async=True), weights))
    signal_empty(shared.v, step + keys.block_count - 1, CONFIG.hopper.stages)
    state = SoftmaxState(row_max, exp_sum, acc)
    return (
        _merge_total(ptrs, strides, scalars, shared, state, total_max, total_sum, has_total, factors, CONSUMER, CONFIG),
        factors,
        turns,
    )


@gluon.jit
def _compute_block_weights(
    scores: gl.tensor,
    row_max: gl.tensor,
    start: gl.tensor,
    starts: gl.tensor,
    ends: gl.tensor,
    keys: KeyRange,
    factors: ScoreFactors,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The new row maxima, the decay and the sums of the weights, all in the layout of `row_max`; and the weights."""
    SCORES: gl.constexpr = scores.type.layout
    ROW_LAYOUT: gl.constexpr = row_max.type.layout
    columns = gl.arange(0, CONFIG.block, gl.SliceLayout(0, SCORES))
    scores = softmax.mask_scores(scores, start, columns, starts, ends, keys, factors, CONFIG)
    row_max = gl.convert_layout(row_max, gl.SliceLayout(1, SCORES), assert_trivial=True)
    new_max, decay, weights = softmax.compute_weights(scores, row_max, factors)
    return (
        gl.convert_layout(new_max, ROW_LAYOUT, assert_trivial=True),
        gl.convert_layout(decay, ROW_LAYOUT, assert_trivial=True),
        gl.convert_layout(softmax.sum_pairwise(weights), ROW_LAYOUT, assert_trivial=True),
        weights,
    )


@gluon.jit
def _merge_total(
    ptrs: AttentionOperands,
    strides: AttentionOperands,
    scalars: AttentionScalars,
    shared: SharedMemory,
    state: SoftmaxState,
    total_max: gl.tensor,
    total_sum: gl.tensor,
    has_total: gl.tensor,
    factors: ScoreFactors,
    CONSUMER: gl.constexpr,
    CONFIG: tl.constexpr,
) -> SoftmaxState:
    """The earlier segments' state, whose accumulator is in memory, merged with `state`."""
    if has_total:
        if CONFIG.hopper.totals_in_shared:
            total = shared.totals.index(CONSUMER).load(state.acc.type.layout)
        else:
            total = gl.load(_get_total_ptrs(ptrs, CONSUMER, CONFIG))
        state = softmax.merge_states(SoftmaxState(total_max, total_sum, total), state, factors)
    return state


@gluon.jit
def _get_total_ptrs(ptrs: AttentionOperands, CONSUMER: gl.constexpr, CONFIG: tl.constexpr) -> gl.tensor:
    """Each thread reads back only what it stored, and a warp's accesses are contiguous."""
    ACC: gl.constexpr = get_mma_layout(CONFIG.value_tile)
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, ACC)), gl.arange(0, CONFIG.value_tile, gl.SliceLayout(0, ACC))
    base = ptrs.totals + (gl.program_id(0) * CONSUMERS + CONSUMER) * (ROWS * CONFIG.value_tile)
    return base + (rows * 8)[:, None] + (columns % 8)[None, :] + (columns // 8 * (8 * ROWS))[None, :]


@gluon.jit
def _store_result(
    ptrs: AttentionOperands,
    strides: AttentionOperands,
    scalars: AttentionScalars,
    shared: SharedMemory,
    work: WorkItem,
    state: SoftmaxState,
    factors: ScoreFactors,
    CONSUMER: gl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    ACC: gl.constexpr = state.acc.type.layout
    first_row = work.first_row + CONSUMER * ROWS
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, ACC))
    channels = gl.arange(0, CONFIG.value_tile, gl.SliceLayout(0, ACC))
    if work.first_record >= 0:
        if CONSUMER == 0:  # a sequence that is split has no more rows
            softmax.store_state(ptrs, scalars, work, rows, channels, state, CONFIG)
    else:
        values = softmax.normalize(ptrs, strides, scalars, work, rows, state, factors, CONFIG)
        if CONFIG.hopper.totals_in_shared:  # through it, each store covers whole sectors
            shared.totals.index(CONSUMER).store(values)
            softmax.store_output(
                ptrs,
                strides,
                work,
                first_row + gl.arange(0, ROWS, gl.SliceLayout(1, OUTPUT)),
                gl.arange(0, CONFIG.value_tile, gl.SliceLayout(0, OUTPUT)),
                shared.totals.index(CONSUMER).load(OUTPUT),
                CONFIG,
            )
        else:
            softmax.store_output(ptrs, strides, work, rows, channels, values, CONFIG)
