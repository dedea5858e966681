"""The launch of the forward kernel."""

import torch

from isonorm.backends.cpu.jit import compile_kernel
from isonorm.backends.cpu.launcher import make_launcher
from isonorm.backends.cpu.simd import LANES
from isonorm.core.int_math import cdiv, round_up
from isonorm.ops.attention.cpu import forward, softmax
from isonorm.ops.attention.cpu.addressing import SEGMENT
from isonorm.ops.attention.cpu.kernel_args import Workload, estimate_workload, make_address_struct, pack_kernel_args
from isonorm.ops.attention.problem import AttentionOperands, AttentionProblem
from isonorm.runtime.operation import PreparedLaunch, Workspace, WorkspaceLaunch

MAX_PARTIALS_BYTES = 2**24  # a sequence whose states do not fit is not split

_ADDRESSES = make_address_struct(len(AttentionOperands._fields))


def prepare_launch(problem: AttentionProblem, device: torch.device) -> PreparedLaunch:
    workload, record_bytes = estimate_workload(problem), softmax.ACC_OFFSET + 4 * round_up(problem.value_dim, LANES)
    max_records = min(_count_records(problem, workload), MAX_PARTIALS_BYTES // record_bytes)
    kernel_args = pack_kernel_args(problem, problem.views, workload.min_items, max_records)
    max_items, kernel = workload.max_tiles + max_records, compile_kernel(forward.make_attention_kernel)
    launch = make_launcher(kernel, _ADDRESSES, kernel_args, max_items, workload.tile_elements)
    if not max_records:
        return launch
    return WorkspaceLaunch([launch], {"partials": Workspace(max_records * record_bytes, torch.uint8)})


def _count_records(problem: AttentionProblem, workload: Workload) -> int:
    """Return an upper bound on the (row, segment) pairs of the tiles that the kernel may split."""
    row_count, views = problem.query_count * problem.group_size, problem.views
    visible_keys = min(problem.key_count, (problem.params.window or problem.key_count) + forward.MAX_SPLIT_ROWS)
    if visible_keys <= SEGMENT or problem.kv_heads >= workload.min_items:
        return 0
    if not problem.is_varlen:
        is_ragged = views.key_start is not None or views.key_end is not None
        if row_count > forward.MAX_SPLIT_ROWS or (workload.max_tiles >= workload.min_items and not is_ragged):
            return 0
    split_rows = min(workload.max_tiles, workload.min_items) * min(row_count, forward.MAX_SPLIT_ROWS)
    return split_rows * (cdiv(visible_keys, SEGMENT) + 1)
