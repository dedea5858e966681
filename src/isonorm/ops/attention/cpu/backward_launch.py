"""The launches of the backward kernels."""

import torch

from isonorm.backends.cpu.jit import compile_kernel
from isonorm.backends.cpu.launcher import make_launcher
from isonorm.backends.cpu.simd import LANES
from isonorm.core.int_math import cdiv
from isonorm.ops.attention.backward_problem import BackwardOperands, BackwardProblem
from isonorm.ops.attention.cpu import backward
from isonorm.ops.attention.cpu.kernel_args import estimate_workload, make_address_struct, pack_kernel_args
from isonorm.runtime.operation import PreparedLaunch, WorkspaceLaunch

_ADDRESSES = make_address_struct(len(BackwardOperands._fields))


def prepare_launch(problem: BackwardProblem, device: torch.device) -> PreparedLaunch:
    forward, workload = problem.forward, estimate_workload(problem.forward)
    kernel_args = pack_kernel_args(forward, problem.views, workload.min_items)
    kernel = compile_kernel(backward.make_query_gradient_kernel)
    query_launch = make_launcher(kernel, _ADDRESSES, kernel_args, workload.max_tiles, workload.tile_elements)
    if problem.views.d_k is None and problem.views.d_v is None:
        return query_launch
    block_count = cdiv(forward.key_count, LANES)
    block_count = block_count + forward.sequence_count if forward.is_varlen else block_count * forward.sequence_count
    block_elements = forward.query_count * forward.group_size * forward.head_dim * min(forward.key_count, LANES)
    kernel = compile_kernel(backward.make_key_gradient_kernel)
    key_launch = make_launcher(kernel, _ADDRESSES, kernel_args, block_count * forward.kv_heads, block_elements)
    return WorkspaceLaunch([query_launch, key_launch], {})
