"""The launches of attention's backward pass: its kernels and grids."""

import math

import torch
from triton.backends.compiler import GPUTarget

from isonorm.backends.gpu import arch, launcher
from isonorm.backends.gpu.compiler import KernelLaunch, KernelSpec
from isonorm.core.int_math import cdiv
from isonorm.ops.attention.backward_problem import BackwardProblem
from isonorm.ops.attention.gpu import backward
from isonorm.ops.attention.gpu.backward_config import TileShape, get_tile_shapes, make_tiling
from isonorm.ops.attention.gpu.config import configure, get_vector_width
from isonorm.ops.attention.gpu.signature import get_argument_types, get_strides, make_scalars
from isonorm.ops.attention.problem import AttentionProblem
from isonorm.runtime.operation import PreparedLaunch, WorkspaceLaunch


def prepare_launch(problem: BackwardProblem, device: torch.device) -> PreparedLaunch:
    launches = make_launches(problem, launcher.get_target(device.index))
    launcher.load_kernels([launch.spec for launch in launches], (), device.index)
    steps = [launcher.make_launcher(*launch, device.index) for launch in launches]
    return WorkspaceLaunch(steps, {})


def make_launches(problem: BackwardProblem, target: GPUTarget) -> list[KernelLaunch]:
    """The kernel for delta and d_q, and then those for d_k and d_v, which read delta."""
    forward, views = problem
    shapes = get_tile_shapes(problem, target)
    tiling = make_tiling(problem, shapes)
    has_d_q, has_d_k, has_d_v = (view is not None for view in (views.d_q, views.d_k, views.d_v))
    passes = [(backward.query_gradient_kernel, shapes.d_q, tiling._replace(computes_d_q=has_d_q))]
    if has_d_k or (has_d_v and shapes.d_v is None):
        computed = tiling._replace(computes_d_k=has_d_k, computes_d_v=has_d_v and shapes.d_v is None)
        passes.append((backward.key_value_gradient_kernel, shapes.d_k, computed))
    if has_d_v and shapes.d_v is not None:
        passes.append((backward.key_value_gradient_kernel, shapes.d_v, tiling._replace(computes_d_v=True)))

    assert views.d_out is not None
    vector_width = math.gcd(get_vector_width(forward), *views.d_out.strides[:3])
    forward_config, scalars = configure(forward, vector_width, target), make_scalars(forward, max_records=None)
    argument_types, strides = get_argument_types(views, scalars, vector_width), get_strides(views)
    launches = []
    for kernel, shape, kernel_tiling in passes:
        config = forward_config._replace(tile_rows=shape.rows, block=shape.keys, hopper=None)
        signature = (*argument_types, config, kernel_tiling)
        stages = shape.num_stages if arch.is_nvidia(target) else 1
        spec = KernelSpec(kernel, signature, shape.num_warps, config.use_pdl, stages, max_registers=shape.max_registers)
        count_tiles = _count_query_tiles if kernel is backward.query_gradient_kernel else _count_key_blocks
        grid = (count_tiles(forward, shape) * forward.kv_heads, tiling.slices)
        launches.append(KernelLaunch(spec, grid, (strides, scalars, config, kernel_tiling)))
    return launches


def _count_query_tiles(problem: AttentionProblem, shape: TileShape) -> int:
    return _count_tiles(problem, problem.query_count * problem.group_size, shape.rows)


def _count_key_blocks(problem: AttentionProblem, shape: TileShape) -> int:
    """An origin can move the blocks' boundaries, so that the first block is partial."""
    has_origin = problem.views.origin is not None or problem.views.key_start is not None
    return _count_tiles(problem, problem.key_count + (shape.keys - 1 if has_origin else 0), shape.keys)


def _count_tiles(problem: AttentionProblem, row_count: int, tile_rows: int) -> int:
    """With packed sequences, `row_count` is their total, and each of `backward_schedule`'s spans has one more tile."""
    if problem.is_varlen:
        return row_count // tile_rows + problem.sequence_count + 2
    return cdiv(row_count, tile_rows) * problem.sequence_count
