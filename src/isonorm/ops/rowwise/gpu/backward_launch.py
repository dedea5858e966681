"""The GPU launches of a row-wise backward pass."""

import torch

from isonorm.backends.gpu import launcher
from isonorm.ops.rowwise.backward_problem import BackwardProblem, make_split_reduction_launch
from isonorm.ops.rowwise.gpu import backward_config
from isonorm.ops.rowwise.problem import STATISTICS, RowParams
from isonorm.runtime.operation import PreparedLaunch, Workspace, WorkspaceLaunch


def prepare_launch(params: RowParams, problem: BackwardProblem, device: torch.device) -> PreparedLaunch:
    target = launcher.get_target(device.index)
    split_count = backward_config.get_split_count(params, problem, launcher.get_sm_count(device.index))
    kernels = backward_config.make_launches(params, problem.split_rows(split_count), target)
    reductions = [backward_config.make_reduce_launch(problem, split_count, target)] if problem.reduced_indices else []
    launcher.load_kernels([kernel.spec for kernel in kernels + reductions], (), device.index)
    launches = [launcher.make_launcher(*kernel, device.index) for kernel in kernels]
    workspaces = {}
    if len(launches) > 1:
        workspaces["averages"] = Workspace(problem.outer_count * problem.row_count * len(STATISTICS), torch.float32)
    if not reductions:
        return WorkspaceLaunch(launches, workspaces) if workspaces else launches[0]
    reduce_splits = launcher.make_launcher(*reductions[0], device.index)
    combined = make_split_reduction_launch(problem, split_count, launches, reduce_splits)
    return combined._replace(workspaces={**combined.workspaces, **workspaces})
