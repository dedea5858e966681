"""The tile shapes of attention's backward kernels.

They decide the gradients' bits, so only the GPU, q's dtype and the head sizes choose them.
"""

from typing import NamedTuple

import torch
from triton.backends.compiler import GPUTarget

from isonorm.backends.gpu import arch
from isonorm.core.int_math import cdiv, next_power_of_2
from isonorm.ops.attention.backward_problem import BackwardProblem

MIN_TILE = 16  # of each dimension of `tl.dot`


class TileShape(NamedTuple):
    rows: int  # of q, in one step
    keys: int
    num_warps: int
    num_stages: int
    max_registers: int | None = None  # of a thread, so that several programs share a multiprocessor


class TileShapes(NamedTuple):
    """The kernels' shapes for one class of GPU and one head size."""

    channels: int  # of a gradient in one program. Wider heads are cut into slices, which each compute the scores
    d_q: TileShape
    d_k: TileShape
    d_v: TileShape | None = None  # a launch of its own, where registers cannot hold both d_k and d_v


class Tiling(NamedTuple):
    """The compile-time configuration of a backward kernel, beside `GpuAttentionConfig`."""

    head_tile: int  # channels of q and k in a slice, padding included
    value_tile: int
    slices: int
    computes_d_q: bool = False
    computes_d_k: bool = False
    computes_d_v: bool = False


# The first entry whose key is at least both head sizes applies. Some GPUs have only 64 KiB of shared memory.
TILE_SHAPES = {
    "hopper": {
        64: TileShapes(64, TileShape(128, 64, 8, 3, max_registers=128), TileShape(64, 128, 8, 3)),
        128: TileShapes(128, TileShape(128, 64, 8, 3), TileShape(64, 128, 8, 3)),
        256: TileShapes(256, TileShape(128, 32, 8, 3), TileShape(32, 128, 8, 3), TileShape(32, 128, 8, 4)),
        512: TileShapes(128, TileShape(64, 64, 4, 1), TileShape(32, 64, 4, 1)),
    },
    "other": {
        64: TileShapes(64, TileShape(64, 64, 4, 2), TileShape(32, 64, 4, 2)),
        128: TileShapes(128, TileShape(64, 32, 4, 2), TileShape(32, 64, 4, 2)),
        512: TileShapes(128, TileShape(64, 32, 4, 1), TileShape(32, 64, 4, 1)),
    },
    "float32": {
        512: TileShapes(64, TileShape(32, 32, 4, 1), TileShape(32, 32, 4, 1)),
    },
}


def get_tile_shapes(problem: BackwardProblem, target: GPUTarget) -> TileShapes:
    forward = problem.forward
    table = TILE_SHAPES[
        "float32" if forward.dtype == torch.float32 else "hopper" if arch.is_hopper(target) else "other"
    ]
    return next(shapes for limit, shapes in table.items() if max(forward.head_dim, forward.value_dim) <= limit)


def make_tiling(problem: BackwardProblem, shapes: TileShapes) -> Tiling:
    dims = problem.forward.head_dim, problem.forward.value_dim
    head_tile, value_tile = (min(max(next_power_of_2(dim), MIN_TILE), shapes.channels) for dim in dims)
    return Tiling(head_tile, value_tile, cdiv(max(dims), shapes.channels))
