"""The GPU launches of a row-wise operation. Configurations and kernel specs are cached for each batch bucket."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from triton.backends.compiler import GPUTarget

from isonorm.backends.gpu import launcher
from isonorm.backends.gpu.compiler import KernelLaunch, KernelSpec
from isonorm.core.formats import SCALE_BLOCK_SIZE
from isonorm.core.int_math import cdiv
from isonorm.core.strides import MAX_ALIGNMENT, RowView
from isonorm.ops.rowwise.gpu import signature
from isonorm.ops.rowwise.gpu.config import GpuRowConfig, KernelPass, configure_passes, split_into_phases
from isonorm.ops.rowwise.gpu.heuristics import get_batch_buckets, get_qk_batch_sizes, needs_dense_copy
from isonorm.ops.rowwise.problem import RowOperands, RowParams, RowProblem, make_row_params
from isonorm.runtime.operation import PreparedLaunch, Workspace, WorkspaceLaunch

MAX_CACHED_CONFIGS = 1024


def prepare_launch(params: RowParams, problem: RowProblem, device: torch.device) -> PreparedLaunch:
    if needs_dense_copy(params, problem):
        return _prepare_with_dense_copy(params, problem, device)
    target, generic = launcher.get_target(device.index), _generalize_problem(problem)
    buckets = get_batch_buckets(params, problem.width)
    configs, specs = _configure_kernels(params, generic, _find_bucket(buckets, problem.row_count), target)
    other_specs = (spec for bucket in buckets for spec in _configure_kernels(params, generic, bucket, target)[1])
    launcher.load_kernels(specs, other_specs, device.index)
    launches = [
        launcher.make_launcher(
            spec,
            signature.count_programs(kernel_pass),
            signature.make_kernel_arguments(params, kernel_pass),
            device.index,
        )
        for spec, kernel_pass in zip(specs, _make_passes(params, problem, configs), strict=True)
    ]
    if len(launches) == 1:
        return launches[0]
    return WorkspaceLaunch(launches, {"amax": _describe_workspace(problem, configs[0])})


def _generalize_problem(problem: RowProblem) -> RowProblem:
    """Return one problem for all that have the same kernels in each batch bucket, to serve as a cache key.

    A kernel depends only on the rank, on whether the row count fits in 32 bits, and on whether a stride is 0, 1 or a
    multiple of the vector width.
    """

    def generalize_stride(stride: int) -> int:
        return stride if stride <= 1 else MAX_ALIGNMENT + stride % MAX_ALIGNMENT

    views: RowOperands[RowView | None] = RowOperands(
        *[
            view and RowView(view.dtype, tuple(map(generalize_stride, view.row_strides)), min(view.column_stride, 2))
            for view in problem.views
        ]
    )
    row_count, padded_row_count = (
        1 if count < 2**31 else 2**31 for count in (problem.row_count, problem.padded_row_count)
    )
    row_shape = (1,) * len(problem.row_shape)
    return RowProblem(
        row_shape, row_count, padded_row_count, problem.width, views, problem.alignment, problem.rotary_tables
    )


def _find_bucket(buckets: list[int], row_count: int) -> int:
    """Return the smallest of `buckets` that is at least `row_count`, or else the largest."""
    return min([bucket for bucket in buckets if bucket >= row_count], default=max(buckets))


@functools.lru_cache(MAX_CACHED_CONFIGS)
def _configure_kernels(
    params: RowParams, problem: RowProblem, batch_size: int, target: GPUTarget
) -> tuple[list[GpuRowConfig], list[KernelSpec]]:
    passes = split_into_phases(params, configure_passes(params, problem, batch_size, target), batch_size)
    return [each.config for each in passes], [signature.make_kernel_spec(params, each) for each in passes]


def _make_passes(params: RowParams, problem: RowProblem, configs: list[GpuRowConfig]) -> list[KernelPass]:
    """Pair cached `configs` with the parts of the actual `problem`."""
    if len(configs) == 1:
        return [KernelPass(problem, configs[0])]
    if params.encoding is not None:
        return list(map(KernelPass, problem.split_amax_pass(params.round_sum), configs))
    with_workspace = problem._replace(views=problem.get_views_with_workspace())
    return [KernelPass(with_workspace, config) for config in configs]


def _describe_workspace(problem: RowProblem, config: GpuRowConfig) -> Workspace:
    """The partial sums of split rows, or the amax of each block or slot."""
    if config.quant is None:
        return Workspace(2 * config.tiling.segment_slots * problem.row_count, torch.int32)
    if config.quant.scale_source == "block":
        block_count = cdiv(problem.row_count, SCALE_BLOCK_SIZE) * config.quant.scale_count
        return Workspace(block_count, torch.int32, zeroed=True)
    return Workspace(config.quant.amax_slots, torch.int32, zeroed=problem.row_count > config.quant.amax_slots)


def _prepare_with_dense_copy(params: RowParams, problem: RowProblem, device: torch.device) -> WorkspaceLaunch:
    copy_problem, dense_problem = problem.split_dense_copy()
    assert problem.views.x is not None
    dtype = problem.views.x.dtype
    copy = prepare_launch(make_row_params("none", out_dtype=dtype), copy_problem, device)
    assert not isinstance(copy, WorkspaceLaunch)
    prepared = prepare_launch(params, dense_problem, device)
    launches, workspaces = prepared if isinstance(prepared, WorkspaceLaunch) else ([prepared], {})
    absent: RowOperands[int] = RowOperands._make(0 for _ in RowOperands._fields)

    def launch_after_copy(addresses: Sequence[int], dense_x: int) -> None:
        operands: RowOperands[int] = RowOperands._make(addresses)
        copy(tuple(absent._replace(x=operands.x, out=dense_x)))
        addresses = tuple(operands._replace(x=dense_x))
        for launch in launches:
            launch(addresses)

    dense_workspace = Workspace(problem.row_count * problem.width, dtype)
    return WorkspaceLaunch([launch_after_copy], {**workspaces, "dense_x": dense_workspace})


def prepare_qk_launch(
    params: RowParams, problems: Sequence[RowProblem], device: torch.device
) -> Callable[[Sequence[int], Sequence[int]], None]:
    """Return one launch for q and k, which are not quantized. It takes the addresses of each."""
    launch, other_specs = configure_qk_launch(params, problems, launcher.get_target(device.index))
    launcher.load_kernels([launch.spec], other_specs, device.index)
    return launcher.make_launcher(launch.spec, launch.program_count, launch.arguments, device.index)


def configure_qk_launch(
    params: RowParams, problems: Sequence[RowProblem], target: GPUTarget
) -> tuple[KernelLaunch, Iterator[KernelSpec]]:
    """The launch of `qk_forward_kernel`, and the specs of all batch buckets."""
    generic = tuple(map(_generalize_problem, problems))
    buckets = [bucket for problem in problems for bucket in get_batch_buckets(params, problem.width)]
    row_count = sum(problem.row_count for problem in problems)
    configs, spec = _configure_qk_kernel(params, generic, _find_bucket(buckets, row_count), target)
    other_specs = (_configure_qk_kernel(params, generic, bucket, target)[1] for bucket in buckets)
    q_pass, k_pass = map(KernelPass, problems, configs)
    q_program_count = signature.count_programs(q_pass)
    arguments = (
        q_program_count,
        *signature.make_kernel_arguments(params, q_pass),
        *signature.make_kernel_arguments(params, k_pass),
    )
    return KernelLaunch(spec, q_program_count + signature.count_programs(k_pass), arguments), other_specs


@functools.lru_cache(MAX_CACHED_CONFIGS)
def _configure_qk_kernel(
    params: RowParams, problems: tuple[RowProblem, ...], batch_size: int, target: GPUTarget
) -> tuple[list[GpuRowConfig], KernelSpec]:
    """Both use the smaller warp count. With more warps than its own, an in-place call could race."""
    batch_sizes = get_qk_batch_sizes(params, [problem.width for problem in problems], batch_size)
    calls = list(zip(problems, batch_sizes, strict=True))
    num_warps = min(configure_passes(params, *call, target)[0].config.tiling.num_warps for call in calls)
    passes = [configure_passes(params, *call, target, num_warps)[0] for call in calls]
    spec = signature.make_qk_kernel_spec(*[signature.make_kernel_spec(params, each) for each in passes])
    return [each.config for each in passes], spec
