"""The CPU launches of a row-wise backward pass."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from isonorm.backends.cpu.jit import compile_kernel
from isonorm.backends.cpu.launcher import make_launcher
from isonorm.core.numerics import get_backward_tile_width
from isonorm.core.strides import RowView
from isonorm.ops.rowwise.backward_problem import BackwardProblem, make_split_reduction_launch
from isonorm.ops.rowwise.cpu import config as rowwise_config
from isonorm.ops.rowwise.cpu import packing
from isonorm.ops.rowwise.cpu.backward import make_backward_kernel, make_reduce_splits_kernel
from isonorm.ops.rowwise.problem import RowParams
from isonorm.runtime.operation import LaunchFn, PreparedLaunch

TARGET_TASK_COUNT = 128  # more than there are threads
MIN_SPLIT_ROWS = 16  # keeps the partial sums small relative to the rows


def prepare_launch(params: RowParams, problem: BackwardProblem, device: torch.device) -> PreparedLaunch:
    min_split_rows = MIN_SPLIT_ROWS if problem.reduced_indices else 1
    split_count = max(min(TARGET_TASK_COUNT // problem.outer_count, problem.row_count // min_split_rows), 1)
    backward = _prepare_backward(params, problem, split_count)
    results = filter(None, (problem.views[index] for index in problem.reduced_indices))
    reductions = [_prepare_reduction(params, problem, split_count, result.dtype) for result in results]
    if not reductions:
        return backward

    def reduce_splits(addresses: Sequence[int]) -> None:
        for reduction, pair in zip(reductions, itertools.batched(addresses, 2), strict=True):
            reduction(pair)

    return make_split_reduction_launch(problem, split_count, [backward], reduce_splits)


def _prepare_backward(params: RowParams, problem: BackwardProblem, split_count: int) -> LaunchFn:
    split_problem = problem.split_rows(split_count)
    packing_plan = packing.plan_packing(split_problem)
    config = _make_config(params, packing_plan.dense_problem if packing_plan else split_problem)
    kernel = compile_kernel(make_backward_kernel, config, problem.is_broadcast, bool(packing_plan))
    kernel_args = rowwise_config.pack_kernel_args(params, split_problem)
    if packing_plan:
        kernel, kernel_args = packing_plan.wrap_kernel(kernel, kernel_args)
    return _make_padded_launcher(kernel, kernel_args, split_problem, problem.row_count // split_count)


def _prepare_reduction(params: RowParams, problem: BackwardProblem, split_count: int, dtype: torch.dtype) -> LaunchFn:
    """The launch takes the address of one gradient's partial sums, and that of its result in `dtype`."""
    width = problem.width
    views: Any = RowView(torch.float32, (split_count * width, width), 1), RowView(dtype, (width, 0), 1)
    reduction = problem._replace(row_shape=(problem.outer_count, split_count), views=views)
    kernel = compile_kernel(make_reduce_splits_kernel, _make_config(params, reduction))
    return _make_padded_launcher(kernel, rowwise_config.pack_kernel_args(params, reduction), reduction, split_count)


def _make_config(params: RowParams, problem: BackwardProblem) -> rowwise_config.CpuRowConfig:
    return rowwise_config.make_row_config(params, problem)._replace(tile_width=get_backward_tile_width(problem.width))


def _make_padded_launcher(kernel: Any, kernel_args: bytes, problem: BackwardProblem, rows_per_task: int) -> LaunchFn:
    """The kernels take as many addresses as the forward pass's."""
    elements_per_task = rows_per_task * problem.width
    launch = make_launcher(kernel, rowwise_config.ADDRESSES, kernel_args, problem.outer_count, elements_per_task)
    padding = (0,) * (rowwise_config.OPERAND_COUNT - len(problem.views))
    return lambda addresses: launch((*addresses, *padding))
