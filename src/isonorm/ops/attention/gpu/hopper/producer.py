"""The producer warpgroup: it finds each work item, and copies q, k and v into shared memory."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
)

from isonorm.ops.attention.gpu import schedule, softmax
from isonorm.ops.attention.gpu.hopper.pipeline import (
    CONSUMERS,
    EXIT,
    REPORT,
    ROWS,
    Pipeline,
    SharedMemory,
    acquire_empty,
    async_load,
    get_replicated_layout,
    publish_message,
    signal_full,
    sync_warpgroup,
)
from isonorm.ops.attention.gpu.schedule import SCAN_WIDTH, AttentionScalars, KeyRange, Sequence, WorkItem
from isonorm.ops.attention.problem import AttentionOperands

CHUNK = gl.constexpr(16)  # rows that the producer moves through registers at once
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def run_producer(
    ptrs: AttentionOperands,
    strides: AttentionOperands,
    scalars: AttentionScalars,
    shared: SharedMemory,
    CONFIG: tl.constexpr,
) -> None:
    """Feed the consumers every work item. If a value was not finite or a key missing, repeat with `mask_nonfinite`."""
    lanes = gl.arange(0, SCAN_WIDTH, get_replicated_layout(1))
    tile_rows = gl.arange(0, CONFIG.tile_rows, get_replicated_layout(CONFIG.tile_rows // 32))
    zero = gl.program_id(0) * 0
    step, messages, turn, cursor, mask_nonfinite, running = (
        zero,
        zero,
        zero,
        schedule.start_scan(),
        zero != 0,
        zero == 0,
    )
    missing = gl.zeros([CONFIG.block], gl.int1, gl.SliceLayout(1, COPY))
    while running:
        work, sequence, cursor = schedule.find_work(ptrs, strides, scalars, cursor, turn, lanes, CONFIG)
        if work.sequence >= 0:
            starts, ends, keys = schedule.load_key_ranges(ptrs, strides, scalars, work, sequence, tile_rows, CONFIG)
            for block in range(keys.block_count):
                start = keys.block_start + block * CONFIG.block
                missing |= _copy_block(
                    ptrs, strides, scalars, shared, work, sequence, keys, start, step, mask_nonfinite, CONFIG
                )
                step += 1
                if block == 0:  # the buffers of k and v become empty before those of q
                    acquire_empty(shared.q, messages, 1)
                    _copy_queries(ptrs, strides, scalars, shared, work, CONFIG)
                    shared.starts.store(starts)
                    shared.ends.store(ends)
                    publish_message(shared, work + keys, messages)
            turn += 1
            messages += 1
        else:
            acquire_empty(shared.q, messages, 1)
            publish_message(shared, (zero + REPORT,), messages)
            acquire_empty(shared.q, messages + 1, 1)
            failures = gl.max(shared.starts.load(tile_rows.type.layout), 0)
            if CONFIG.varlen:
                failures += gl.max(missing.to(gl.int32), 0)
            running = (failures > 0) & ~mask_nonfinite
            messages, turn, cursor, mask_nonfinite = messages + 1, zero, schedule.start_scan(), zero == 0
    publish_message(shared, (zero + EXIT,), messages)


@gluon.jit
def _copy_queries(
    ptrs: AttentionOperands,
    strides: AttentionOperands,
    scalars: AttentionScalars,
    shared: SharedMemory,
    work: WorkItem,
    CONFIG: tl.constexpr,
) -> None:
    channels = gl.arange(0, CONFIG.padded_head_dim, gl.SliceLayout(0, COPY))
    for consumer in range(gl.minimum((work.row_count - work.first_row + (ROWS - 1)) // ROWS, CONSUMERS)):
        rows = work.first_row + consumer * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, COPY))
        q_ptrs = (
            schedule.get_row_ptrs(ptrs.q, strides.q, work, rows, CONFIG)[:, None] + (channels * strides.q[3])[None, :]
        )
        mask = (rows < work.row_count)[:, None] & (channels < CONFIG.head_dim)[None, :]
        if CONFIG.hopper.async_queries:
            async_load(shared.q.buffers.index(consumer), q_ptrs, mask)
        else:
            shared.q.buffers.index(consumer).store(gl.load(q_ptrs, mask, 0.0))
            fence_async_shared()


@gluon.jit
def _copy_block(
    ptrs: AttentionOperands,
    strides: AttentionOperands,
    scalars: AttentionScalars,
    shared: SharedMemory,
    work: WorkItem,
    sequence: Sequence,
    keys: KeyRange,
    start: gl.tensor,
    step: gl.tensor,
    mask_nonfinite: gl.tensor,
    CONFIG: tl.constexpr,
) -> gl.tensor:
    """Fill one stage of k and of v. Returns the mask of the keys that are missing."""
    key = start + gl.arange(0, CONFIG.block, gl.SliceLayout(1, COPY))
    outer, position, valid, missing = schedule.locate_keys(ptrs, strides, scalars, work, sequence, keys, key, CONFIG)
    k = _copy_keys(shared.k, step, ptrs.k, strides.k, work, (outer, position, valid), CONFIG.head_dim, CONFIG)
    if not mask_nonfinite:
        signal_full(shared.k, step, CONFIG.hopper.stages)
    v = _copy_keys(shared.v, step, ptrs.v, strides.v, work, (outer, position, valid), CONFIG.value_dim, CONFIG)
    if mask_nonfinite:
        async_copy.commit_group()
        async_copy.wait_group(0)
        sync_warpgroup()
        for first in gl.static_range(0, CONFIG.block, CHUNK):
            chunk = start + first + gl.arange(0, CHUNK, gl.SliceLayout(1, COPY))
            chunk_missing = schedule.locate_keys(ptrs, strides, scalars, work, sequence, keys, chunk, CONFIG)[3]
            k_chunk, v_chunk = k.slice(first, CHUNK), v.slice(first, CHUNK)
            k_values, v_values = softmax.move_nonfinite_to_keys(k_chunk.load(COPY), v_chunk.load(COPY), chunk_missing)
            k_chunk.store(k_values)
            v_chunk.store(v_values)
        fence_async_shared()
        signal_full(shared.k, step, CONFIG.hopper.stages)
    signal_full(shared.v, step, CONFIG.hopper.stages)
    return missing


@gluon.jit
def _copy_keys(
    pipeline: Pipeline,
    step: gl.tensor,
    ptr: gl.tensor,
    strides: tl.tuple,
    work: WorkItem,
    location: tl.tuple,
    WIDTH: gl.constexpr,
    CONFIG: tl.constexpr,
) -> gl.shared_memory_descriptor:
    """Start to fill a stage. FP8 and unaligned rows go through registers."""
    outer, position, valid = location
    channels = gl.arange(0, pipeline.buffers.shape[2], gl.SliceLayout(0, COPY))
    key_ptrs = schedule.get_key_ptrs(ptr, strides, work, outer, position, channels)
    mask = valid[:, None] & (channels < WIDTH)[None, :]
    if CONFIG.hopper.async_keys:
        buffer = acquire_empty(pipeline, step, CONFIG.hopper.stages)
        async_load(buffer, key_ptrs, mask)
    else:
        stored = gl.load(key_ptrs, mask, 0)
        buffer = acquire_empty(pipeline, step, CONFIG.hopper.stages)
        buffer.store(softmax.decode_keys(stored, buffer.dtype, CONFIG))
        fence_async_shared()
    return buffer
