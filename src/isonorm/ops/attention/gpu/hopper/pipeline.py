"""The shared memory through which the producer feeds the consumers, and the protocol of its barriers.

`step` counts a pipeline's uses. It selects the stage, and the parity of the barrier's phase.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
)

from isonorm.ops.attention.gpu import config
from isonorm.ops.attention.gpu.schedule import KeyRange, WorkItem

# Both were renamed after Triton 3.6.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
sync_warpgroup = getattr(gl, "barrier", None) or gl.thread_barrier

CONSUMERS, ROWS = gl.constexpr(config.HOPPER_CONSUMERS), gl.constexpr(config.WARPGROUP_ROWS)  # ROWS of a consumer
MESSAGE_SIZE = gl.constexpr(16)  # a `WorkItem`, a `KeyRange` and padding
REPORT, EXIT = gl.constexpr(-1), gl.constexpr(-2)  # messages in place of a work item's sequence
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Pipeline(NamedTuple):
    """Buffers in shared memory, with the barriers that say when each is full and empty."""

    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class SharedMemory(NamedTuple):
    """A program's shared memory. The message and the rows' key ranges are guarded by the barriers of q."""

    q: Pipeline
    k: Pipeline
    v: Pipeline
    message: gl.shared_memory_descriptor
    starts: gl.shared_memory_descriptor  # also each row's answer to `REPORT`
    ends: gl.shared_memory_descriptor
    totals: gl.shared_memory_descriptor  # each consumer's merged accumulator
    turns: gl.shared_memory_descriptor  # barriers by which consumers take turns on the tensor cores


@gluon.constexpr_function
def get_replicated_layout(size_per_thread):  # type: ignore[no-untyped-def]
    """For a vector of up to 32 times so many elements. Each warp has all of it, so a reduction needs no barrier."""
    return gl.BlockedLayout([size_per_thread], [32], [4], [0])


@gluon.jit
def allocate_pipeline(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, ROW_COUNT: gl.constexpr, WIDTH: gl.constexpr
) -> Pipeline:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROW_COUNT, WIDTH], DTYPE)
    buffers = gl.allocate_shared_memory(DTYPE, [COUNT, ROW_COUNT, WIDTH], LAYOUT)
    return Pipeline(buffers, allocate_barriers(COUNT, 1), allocate_barriers(COUNT, CONSUMERS))


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def acquire_empty(pipeline: Pipeline, step: gl.tensor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    mbarrier.wait(pipeline.empty.index(step % STAGES), (step // STAGES & 1) ^ 1)
    return pipeline.buffers.index(step % STAGES)


@gluon.jit
def signal_full(pipeline: Pipeline, step: gl.tensor, STAGES: gl.constexpr) -> None:
    """The barrier completes when the copies that are in flight have landed."""
    async_copy.mbarrier_arrive(pipeline.full.index(step % STAGES))
    sync_warpgroup()
    mbarrier.arrive(pipeline.full.index(step % STAGES))


@gluon.jit
def acquire_full(pipeline: Pipeline, step: gl.tensor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    mbarrier.wait(pipeline.full.index(step % STAGES), step // STAGES & 1)
    return pipeline.buffers.index(step % STAGES)


@gluon.jit
def signal_empty(pipeline: Pipeline, step: gl.tensor, STAGES: gl.constexpr) -> None:
    sync_warpgroup()
    mbarrier.arrive(pipeline.empty.index(step % STAGES))


@gluon.jit
def publish_message(shared: SharedMemory, fields: tl.tuple, messages: gl.tensor) -> None:
    indices = gl.arange(0, MESSAGE_SIZE, get_replicated_layout(1))
    message = indices * 0
    for index in gl.static_range(len(fields)):
        message = gl.where(indices == index, fields[index], message)
    shared.message.store(message)
    signal_full(shared.q, messages, 1)


@gluon.jit
def receive_message(shared: SharedMemory, messages: gl.tensor) -> tl.tuple:
    acquire_full(shared.q, messages, 1)
    LAYOUT: gl.constexpr = get_replicated_layout(MESSAGE_SIZE)
    indices, message, fields = gl.arange(0, MESSAGE_SIZE, LAYOUT), shared.message.load(LAYOUT), ()
    for index in gl.static_range(MESSAGE_SIZE):
        fields += (gl.sum(gl.where(indices == index, message, 0), 0),)
    return WorkItem(*fields[:8]), KeyRange(*fields[8:15])
