"""The attention kernel for 16-bit queries on Hopper, in Gluon.

A program is persistent, and has one producer warpgroup and two consumers. The producer finds each work item,
publishes it in shared memory, and copies q, k and v there with `cp.async`, which gathers pages of any size. Each
consumer owns 64 rows. It computes the softmax of one block while the tensor cores multiply the previous block's values.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isonorm.backends.gpu.arch import pdl_launch_dependents, pdl_wait
from isonorm.ops.attention.gpu.hopper.consumer import run_consumer
from isonorm.ops.attention.gpu.hopper.pipeline import (
    CONSUMERS,
    MESSAGE_SIZE,
    ROWS,
    VECTOR,
    SharedMemory,
    allocate_barriers,
    allocate_pipeline,
)
from isonorm.ops.attention.gpu.hopper.producer import run_producer
from isonorm.ops.attention.gpu.schedule import AttentionScalars
from isonorm.ops.attention.problem import AttentionOperands


@gluon.jit
def hopper_attention_kernel(
    ptrs: AttentionOperands, strides: AttentionOperands, scalars: AttentionScalars, CONFIG: tl.constexpr
) -> None:
    """Grid: up to one program for each SM. A program computes all of v's channels for each of its work items."""
    DTYPE: gl.constexpr = ptrs.q.dtype.element_ty
    TOTAL_ROWS: gl.constexpr = ROWS if CONFIG.hopper.totals_in_shared else 1
    shared = SharedMemory(
        allocate_pipeline(DTYPE, CONSUMERS, ROWS, CONFIG.padded_head_dim),
        allocate_pipeline(DTYPE, CONFIG.hopper.stages, CONFIG.block, CONFIG.padded_head_dim),
        allocate_pipeline(DTYPE, CONFIG.hopper.stages, CONFIG.block, CONFIG.value_tile),
        gl.allocate_shared_memory(gl.int32, [MESSAGE_SIZE], VECTOR),
        gl.allocate_shared_memory(gl.int32, [CONFIG.tile_rows], VECTOR),
        gl.allocate_shared_memory(gl.int32, [CONFIG.tile_rows], VECTOR),
        gl.allocate_shared_memory(
            gl.float32,
            [CONSUMERS, TOTAL_ROWS, CONFIG.value_tile if CONFIG.hopper.totals_in_shared else 1],
            gl.SwizzledSharedLayout(8, 1, 4, [1, 0]),
        ),
        allocate_barriers(CONSUMERS, 1),
    )
    pdl_wait(CONFIG)
    pdl_launch_dependents(CONFIG)
    gl.warp_specialize(
        [
            (run_consumer, (ptrs, strides, scalars, shared, 0, CONFIG)),
            (run_consumer, (ptrs, strides, scalars, shared, 1, CONFIG)),
            (run_producer, (ptrs, strides, scalars, shared, CONFIG)),
        ],
        [4, 4],
        [CONFIG.hopper.consumer_registers, CONFIG.hopper.producer_registers],
    )
