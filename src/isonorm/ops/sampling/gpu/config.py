"""The compile-time configuration, grids and arguments of the kernels. None of it affects results."""

from typing import Any, NamedTuple

import torch
from triton.backends.compiler import GPUTarget

from isonorm.backends.gpu import arch
from isonorm.backends.gpu.arch import ArchConfig
from isonorm.backends.gpu.arguments import bind_arg, get_signature, get_values
from isonorm.backends.gpu.compiler import KernelLaunch, KernelSpec, RuntimeArg
from isonorm.backends.gpu.dtypes import TRITON_ELEMENT_TYPES
from isonorm.core.int_math import cdiv, next_power_of_2
from isonorm.core.strides import MAX_ALIGNMENT, RowView
from isonorm.ops.sampling.constants import SEGMENT_WIDTH, TILE_WIDTH
from isonorm.ops.sampling.gpu import kernel
from isonorm.ops.sampling.problem import LogprobsOperands, LogprobsProblem

MAX_BLOCK_BYTES = 8192  # of logits
STEPS_PER_BLOCK = 4
BLOCK_BYTES_PER_THREAD = 64
_PACKED_MAX_PTX = {torch.bfloat16: "max.bf16x2 $0, $1, $2;", torch.float16: "max.f16x2 $0, $1, $2;"}


class GpuLogprobsConfig(NamedTuple):
    vocab_size: int
    is_backward: bool
    has_token_ids: bool
    has_temperatures: bool
    keep_statistics: bool
    arch: ArchConfig  # its `vector_width` is that of `reduce_segments`
    # `reduce_segments`
    segment_count: int
    tile_count: int  # per segment
    realigns: bool  # rows are contiguous, but may start between vector boundaries
    packed_max_ptx: str | None
    # `merge_segments`
    padded_segment_count: int
    partials_per_row: int
    ids_per_block: int
    # `write_blocks`
    block_count: int  # per row
    block_width: int
    block_vector_width: int
    step_width: int  # columns per iteration, in a block that is not vectorized


def make_launches(problem: LogprobsProblem, target: GPUTarget) -> list[KernelLaunch]:
    """The launches of a call, in order."""
    config = _make_config(problem, target)
    pointer_types, strides = _describe_operands(problem)
    scalars = kernel.Scalars(
        inner_sizes=tuple(bind_arg(size, "i32") for size in problem.row_shape[1:]),
        ids_per_row=bind_arg(problem.ids_per_row, "i32"),
        temperature=bind_arg(problem.temperature, "fp32"),
    )
    arguments = (strides, scalars, config)

    def make_launch(function: Any, programs_per_row: int, thread_count: int) -> KernelLaunch:
        num_warps = min(cdiv(thread_count, target.warp_size), 4)
        spec = KernelSpec(function, (pointer_types, *get_signature(arguments)), num_warps, config.arch.use_pdl)
        return KernelLaunch(spec, problem.row_count * programs_per_row, get_values(arguments))

    launches = []
    if problem.reduced_view is not None:
        thread_count = TILE_WIDTH // config.arch.vector_width
        launches.append(make_launch(kernel.reduce_segments, config.segment_count, thread_count))
        launches.append(make_launch(kernel.merge_segments, 1, target.warp_size))
    if config.is_backward or not config.has_token_ids:
        assert problem.views.x is not None
        thread_count = cdiv(config.block_width * problem.views.x.dtype.itemsize, BLOCK_BYTES_PER_THREAD)
        launches.append(make_launch(kernel.write_blocks, config.block_count, thread_count))
    return launches


def _make_config(problem: LogprobsProblem, target: GPUTarget) -> GpuLogprobsConfig:
    views, reduced, vocab_size = problem.views, problem.reduced_view, problem.vocab_size
    assert views.x is not None
    assert views.out is not None
    vector_width = MAX_ALIGNMENT // reduced.dtype.itemsize if reduced and reduced.column_stride == 1 else 1
    realigns = vector_width > 1 and not problem.has_aligned_rows
    has_packed_max = arch.is_nvidia(target, since=arch.AMPERE) and vector_width > 1

    # All operands of a block use one vector width, because Triton converts between layouts through shared memory.
    is_sparse_backward = problem.is_backward and problem.ids_per_row > 0
    block_vector_width = MAX_ALIGNMENT // (views.out.dtype.itemsize if is_sparse_backward else 4)
    shifted_width = vocab_size + (block_vector_width - 1 if vocab_size % block_vector_width else 0)
    block_width = min(next_power_of_2(shifted_width), MAX_BLOCK_BYTES // views.x.dtype.itemsize)
    return GpuLogprobsConfig(
        vocab_size=vocab_size,
        is_backward=problem.is_backward,
        has_token_ids=views.token_ids is not None,
        has_temperatures=views.temperatures is not None,
        keep_statistics=views.statistics is not None,
        arch=arch.make_arch_config(target, vector_width),
        segment_count=problem.segment_count,
        tile_count=cdiv(min(vocab_size, SEGMENT_WIDTH) + (vector_width - 1 if realigns else 0), TILE_WIDTH),
        realigns=realigns,
        packed_max_ptx=_PACKED_MAX_PTX.get(views.x.dtype) if has_packed_max else None,
        padded_segment_count=next_power_of_2(problem.segment_count),
        partials_per_row=problem.partials_per_row,
        ids_per_block=target.warp_size,
        block_count=cdiv(shifted_width, block_width),
        block_width=block_width,
        block_vector_width=block_vector_width,
        step_width=cdiv(block_width, STEPS_PER_BLOCK),
    )


def _describe_operands(problem: LogprobsProblem) -> tuple[LogprobsOperands[Any], LogprobsOperands[Any]]:
    """The pointer types, and the strides as bound arguments. The kernels declare alignment where they rely on it."""

    def describe_operand(view: RowView | None, is_dense: bool) -> tuple[RuntimeArg | None, tuple[Any, ...]]:
        if view is None:
            return None, ()
        row_strides = (bind_arg(stride, "i64") for stride in view.row_strides)
        column_stride = 1 if is_dense else bind_arg(view.column_stride, "i64")
        return RuntimeArg(f"*{TRITON_ELEMENT_TYPES[view.dtype]}"), (*row_strides, column_stride)

    pointer_types, strides = zip(*map(describe_operand, problem.views, problem.dense_operands), strict=True)
    partials_type = RuntimeArg("*fp32") if problem.workspaces else None
    return LogprobsOperands(*pointer_types)._replace(partials=partials_type), LogprobsOperands(*strides)
