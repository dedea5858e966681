"""The launches of `log_softmax`, `token_logprobs` and their gradients."""

import struct

import numpy as np
import torch

from isonorm.backends.cpu.dtypes import get_dtype_code
from isonorm.backends.cpu.jit import compile_kernel
from isonorm.backends.cpu.launcher import ELEMENTS_PER_THREAD, make_launcher
from isonorm.backends.cpu.memory import get_byte_strides
from isonorm.core.int_math import cdiv
from isonorm.ops.sampling.cpu.kernel import DIMENSION, KERNEL_ARGS, CpuLogprobsConfig, make_logprobs_kernel
from isonorm.ops.sampling.problem import LogprobsOperands, LogprobsProblem
from isonorm.runtime.operation import LaunchFn, PreparedLaunch, WorkspaceLaunch

MIN_ROWS_PER_THREAD = 4  # with fewer, whole rows balance the threads badly
_ADDRESSES = struct.Struct(f"{len(LogprobsOperands._fields)}q")


def prepare_launch(problem: LogprobsProblem, device: torch.device) -> PreparedLaunch:
    """One launch over whole rows, which stay in the cache; or one per phase, over parts of rows."""
    tasks_per_row = _choose_tasks_per_row(problem, torch.get_num_threads())
    if tasks_per_row == 1 or problem.reduced_view is None:
        launches = [_make_launch(problem, tasks_per_row, reduces=True, writes=True)]
    else:
        launches = [
            _make_launch(problem, tasks_per_row, reduces=True, writes=False),
            _make_launch(problem, 1 if problem.ids_per_row else tasks_per_row, reduces=False, writes=True),
        ]
    return WorkspaceLaunch(launches, problem.workspaces)


def _choose_tasks_per_row(problem: LogprobsProblem, thread_count: int) -> int:
    if problem.row_count % thread_count == 0 or problem.row_count >= MIN_ROWS_PER_THREAD * thread_count:
        return 1
    return min(thread_count, cdiv(problem.vocab_size, ELEMENTS_PER_THREAD))


def _make_launch(problem: LogprobsProblem, tasks_per_row: int, reduces: bool, writes: bool) -> LaunchFn:
    config = CpuLogprobsConfig(
        dtypes=tuple(map(get_dtype_code, problem.views)),
        dense=tuple(problem.dense_operands),
    )
    column_byte_strides, dimensions = get_byte_strides(problem.row_shape, problem.views)
    args = np.zeros((), KERNEL_ARGS)
    for name in ("vocab_size", "ids_per_row", "segment_count", "partials_per_row", "temperature"):
        args[name] = getattr(problem, name)
    args["column_byte_strides"], args["rank"] = column_byte_strides, len(dimensions)
    args["tasks_per_row"], args["reduces"], args["writes"] = tasks_per_row, reduces, writes
    packed_args = args.tobytes()[_ADDRESSES.size :] + np.array(dimensions, DIMENSION).tobytes()

    only_gathers = not reduces and problem.ids_per_row > 0
    elements_per_task = problem.ids_per_row if only_gathers else cdiv(problem.vocab_size, tasks_per_row)
    kernel = compile_kernel(make_logprobs_kernel, config)
    return make_launcher(kernel, _ADDRESSES, packed_args, problem.row_count * tasks_per_row, elements_per_task)
