"""The CPU launches of a row-wise operation."""

from collections.abc import Callable, Hashable, Sequence

import torch

from isonorm.backends.cpu.jit import CompiledKernel, compile_kernel
from isonorm.backends.cpu.launcher import make_launcher
from isonorm.core.formats import SCALE_BLOCK_SIZE
from isonorm.core.int_math import cdiv
from isonorm.ops.rowwise.cpu import config, packing
from isonorm.ops.rowwise.cpu.forward import make_forward_kernel
from isonorm.ops.rowwise.problem import RowParams, RowProblem
from isonorm.runtime.operation import LaunchFn, PreparedLaunch, Workspace, WorkspaceLaunch

MAX_CACHED_KERNELS = 1024

_kernels: dict[Hashable, CompiledKernel] = {}


def prepare_launch(params: RowParams, problem: RowProblem, device: torch.device) -> PreparedLaunch:
    if params.encoding is None or not params.encoding.spans_rows:
        return _prepare_pass(params, problem)
    launches = [_prepare_pass(params, part) for part in problem.split_amax_pass(params.round_sum)]
    block_count = cdiv(problem.row_count, SCALE_BLOCK_SIZE) * (problem.width // SCALE_BLOCK_SIZE)
    amax = Workspace(block_count if params.encoding.per == "block" else 1, torch.float32, zeroed=True)
    return WorkspaceLaunch(launches, {"amax": amax})


def prepare_qk_launch(
    params: RowParams, problems: Sequence[RowProblem], device: torch.device
) -> Callable[[Sequence[int], Sequence[int]], None]:
    launch_q, launch_k = (_prepare_pass(params, problem) for problem in problems)

    def launch(q_addresses: Sequence[int], k_addresses: Sequence[int]) -> None:
        launch_q(q_addresses)
        launch_k(k_addresses)

    return launch


def _prepare_pass(params: RowParams, problem: RowProblem) -> LaunchFn:
    is_strided = any([view.column_stride > 1 for view in problem.views if view])  # noqa: C419 (a list is faster)
    packing_plan = packing.plan_packing(problem) if is_strided else None
    kernel = _get_kernel(params, packing_plan.dense_problem if packing_plan else problem)
    kernel_args = config.pack_forward_args(params, problem)
    if packing_plan:
        kernel, kernel_args = packing_plan.wrap_kernel(kernel, kernel_args)
    return make_launcher(kernel, config.ADDRESSES, kernel_args, problem.row_count, problem.width)


def _get_kernel(params: RowParams, problem: RowProblem) -> CompiledKernel:
    """A kernel depends on no row count or row stride, and building its configurations is slower than this lookup."""
    columns = tuple([view and (view.dtype, view.column_stride) for view in problem.views])
    key = (params, problem.width, len(problem.row_shape), problem.rotary_tables, columns)
    if (kernel := _kernels.get(key)) is None:
        if len(_kernels) >= MAX_CACHED_KERNELS:
            _kernels.clear()
        kernel = _kernels[key] = compile_kernel(
            make_forward_kernel,
            config.make_row_config(params, problem),
            config.make_quant_config(params, problem),
            config.make_rotary_config(params, problem),
        )
    return kernel
