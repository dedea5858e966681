"""The configuration, grids and signatures of the backward kernels. The thresholds come from sweeps on an H200."""

import math
from typing import Any, NamedTuple

import torch
from triton.backends.compiler import GPUTarget

from isonorm.backends.gpu.arch import ArchConfig, make_arch_config
from isonorm.backends.gpu.arguments import bind_arg, get_signature, get_values
from isonorm.backends.gpu.compiler import ANY_ARCHITECTURE, KernelLaunch, KernelSpec, RuntimeArg
from isonorm.backends.gpu.dtypes import TRITON_DTYPES
from isonorm.core.int_math import cdiv, next_power_of_2
from isonorm.core.numerics import get_backward_tile_width
from isonorm.core.strides import MAX_ALIGNMENT
from isonorm.ops.rowwise.backward_problem import PARAMETERS, BackwardOperands, BackwardProblem
from isonorm.ops.rowwise.gpu import backward, signature
from isonorm.ops.rowwise.gpu.config import RowTiling, StageConfig, count_segment_slots, get_max_vector_width
from isonorm.ops.rowwise.gpu.heuristics import MAX_THREADS, MAX_VECTOR_WIDTH
from isonorm.ops.rowwise.problem import RowParams

MAX_RESIDENT_WIDTH = 8192
MIN_PROGRAM_ELEMENTS = 1024  # per loop iteration of a program
THREAD_ELEMENTS = 32
PIPELINE_BYTES = 96 * 1024
MAX_PIPELINE_STAGES = 4
SM_ELEMENTS = 4096  # per loop iteration of all the programs on one SM
REDUCE_BLOCK_SPLITS, REDUCE_BLOCK_COLUMNS, REDUCE_WARPS = 256, 16, 4


class BroadcastFlags(NamedTuple):
    """`BackwardProblem.is_broadcast` by name, in the order of `PARAMETERS`."""

    gate: bool
    weight: bool
    bias: bool
    mod_scale: bool
    mod_shift: bool


class GpuBackwardConfig(NamedTuple):
    """The `CONFIG` of `rowwise_backward_kernel` and `backward_means_kernel`."""

    stages: StageConfig
    tiling: RowTiling
    arch: ArchConfig
    is_broadcast: BroadcastFlags
    num_stages: int  # the software pipeline depth of the loop over rows


class ReduceSplitsConfig(NamedTuple):
    """The `CONFIG` of `reduce_splits_kernel`."""

    gradient_count: int
    width: int
    block_splits: int  # splits per load
    block_columns: int  # columns per program
    arch: ArchConfig


def get_split_count(params: RowParams, problem: BackwardProblem, sm_count: int) -> int:
    """Splits of the reduced dimension: one persistent wave if a gradient is summed, or else one per block of rows."""
    tile_width, block_rows, span_tiles = _choose_block_shape(params, problem.width)
    block_count = cdiv(problem.row_count, block_rows)
    if not problem.reduced_indices:
        return block_count
    programs_per_row = cdiv(problem.width, span_tiles * tile_width)
    programs_per_sm = max(SM_ELEMENTS // (block_rows * span_tiles * tile_width), 1)
    return min(max(programs_per_sm * sm_count // (problem.outer_count * programs_per_row), 1), block_count)


def make_launches(params: RowParams, problem: BackwardProblem, target: GPUTarget) -> list[KernelLaunch]:
    """The launches for a result of `BackwardProblem.split_rows`, without the final reduction over splits."""
    config, views = _configure(params, problem, target), problem.views
    *outer_shape, split_count, row_count = problem.row_shape
    outer_count, programs_per_row = math.prod(outer_shape), config.tiling.programs_per_row
    needs_means = config.stages.normalize and programs_per_row > 1
    if needs_means:
        views = views._replace(averages=views.statistics)
    vector_widths = [1 if name in ("statistics", "averages") else config.arch.vector_width for name in views._fields]
    operands = list(zip(views, vector_widths, strict=True))
    base_ptrs: BackwardOperands[RuntimeArg | None] = BackwardOperands._make(
        view and signature.make_pointer_arg(view, vector_width) for view, vector_width in operands
    )
    index_type = "i32" if outer_count * row_count * programs_per_row < 2**30 else "i64"
    arguments: tuple[Any, ...] = (
        BackwardOperands._make(signature.bind_strides(view, width, is_per_row=True) for view, width in operands),
        tuple(bind_arg(size, index_type) for size in outer_shape[1:]),
        backward.BackwardScalars(
            row_count=bind_arg(row_count, index_type),
            split_count=bind_arg(split_count, index_type),
            weight_offset=bind_arg(params.weight_offset or None, "fp32"),
        ),
        config,
    )

    rounded_dtypes = [view.dtype for name, view in views._asdict().items() if view and name.startswith("d_")]
    if views.d_weight or views.d_mod_scale:
        rounded_dtypes.append(params.round_to)
    spec = KernelSpec(
        backward.rowwise_backward_kernel,
        (base_ptrs, *get_signature(arguments)),
        config.tiling.num_warps,
        config.arch.use_pdl,
        requirement=signature.BFLOAT16_ROUNDING if torch.bfloat16 in rounded_dtypes else ANY_ARCHITECTURE,
    )
    values = get_values(arguments)
    launch = KernelLaunch(spec, outer_count * split_count * programs_per_row, values)
    if not needs_means:
        return [launch]
    return [KernelLaunch(spec._replace(kernel=backward.backward_means_kernel), outer_count * row_count, values), launch]


def make_reduce_launch(problem: BackwardProblem, split_count: int, target: GPUTarget) -> KernelLaunch:
    """The launch that sums the partial parameter gradients of `split_count` splits."""
    gradients = [view for index in problem.reduced_indices if (view := problem.views[index])]
    config = ReduceSplitsConfig(
        len(gradients), problem.width, REDUCE_BLOCK_SPLITS, REDUCE_BLOCK_COLUMNS, make_arch_config(target)
    )
    base_ptrs = tuple(
        RuntimeArg(f"*{TRITON_DTYPES[dtype]}", MAX_ALIGNMENT)
        for view in gradients
        for dtype in (torch.float32, view.dtype)
    )
    arguments = (bind_arg(split_count, "i32"), config)
    spec = KernelSpec(
        backward.reduce_splits_kernel, (base_ptrs, *get_signature(arguments)), REDUCE_WARPS, config.arch.use_pdl
    )
    return KernelLaunch(spec, problem.outer_count * cdiv(problem.width, REDUCE_BLOCK_COLUMNS), get_values(arguments))


def _choose_block_shape(params: RowParams, width: int) -> tuple[int, int, int]:
    """Return `tile_width`, `block_rows` and `span_tiles`: what a program processes per loop iteration."""
    if params.normalizes:
        tile_width = get_backward_tile_width(width)
    else:
        tile_width = min(next_power_of_2(width), MIN_PROGRAM_ELEMENTS)
    block_rows = MIN_PROGRAM_ELEMENTS // tile_width if tile_width < 512 else 1
    span_tiles = cdiv(width, tile_width) if params.normalizes and width <= MAX_RESIDENT_WIDTH else 1
    return tile_width, block_rows, span_tiles


def _configure(params: RowParams, problem: BackwardProblem, target: GPUTarget) -> GpuBackwardConfig:
    tile_width, block_rows, span_tiles = _choose_block_shape(params, problem.width)
    tile_count, tile_elements = cdiv(problem.width, tile_width), block_rows * tile_width
    views = problem.views._replace(statistics=None)
    broadcast_names = {
        name for name, is_broadcast in zip(PARAMETERS, problem.is_broadcast, strict=True) if is_broadcast
    }
    loop_itemsizes = [  # of the inputs that each loop iteration loads
        view.dtype.itemsize
        for name, view in views._asdict().items()
        if view and name not in broadcast_names and not name.startswith("d_")
    ]
    max_vector_width = math.gcd(problem.width, MAX_VECTOR_WIDTH, MAX_ALIGNMENT // min(loop_itemsizes))
    arch = make_arch_config(target, get_max_vector_width(max_vector_width, views, problem.alignment))
    thread_count = max(
        tile_elements // MAX_VECTOR_WIDTH, next_power_of_2(tile_elements * span_tiles // THREAD_ELEMENTS)
    )
    thread_count = min(max(thread_count, target.warp_size), MAX_THREADS)
    iteration_bytes = tile_elements * span_tiles * sum(loop_itemsizes)
    is_persistent = bool(problem.reduced_indices)
    is_pipelined = arch.is_hopper and is_persistent
    return GpuBackwardConfig(
        stages=StageConfig(
            normalize=params.normalizes,
            subtract_mean=params.function == "layer",
            activation=params.function if params.activates else None,
            round_to=TRITON_DTYPES[params.round_to],
        ),
        tiling=RowTiling(
            width=problem.width,
            tile_width=tile_width,
            tile_count=tile_count,
            tiles_per_program=span_tiles,
            span_tiles=span_tiles,
            segment_slots=count_segment_slots(tile_count),
            block_rows=block_rows,
            programs_per_row=cdiv(tile_count, span_tiles),
            num_warps=thread_count // target.warp_size,
            warp_columns=max(min(arch.vector_width, tile_elements // thread_count), 1) * target.warp_size,
        ),
        # With PDL, persistent programs would concentrate on the SMs that the previous kernel frees first.
        arch=arch._replace(use_pdl=False) if is_persistent else arch,
        is_broadcast=BroadcastFlags._make(problem.is_broadcast),
        num_stages=min(1 + PIPELINE_BYTES // iteration_bytes, MAX_PIPELINE_STAGES) if is_pipelined else 1,
    )
