"""The CPU launches of a KV cache write."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from isonorm.backends.cpu.dtypes import FormatParams, get_dtype_code
from isonorm.backends.cpu.jit import compile_kernel
from isonorm.backends.cpu.launcher import make_launcher
from isonorm.core.formats import E4M3, FORMATS
from isonorm.core.strides import RowView
from isonorm.ops.rowwise.cpu.kv_cache import ADDRESSES, KERNEL_ARGS, CpuCacheConfig, make_cache_kernel
from isonorm.ops.rowwise.cpu.launch import prepare_qk_launch
from isonorm.ops.rowwise.kv_cache_problem import CacheProblem
from isonorm.ops.rowwise.problem import RowParams, RowProblem
from isonorm.runtime.operation import LaunchFn


def prepare_launch(k_problem: CacheProblem, v_problem: CacheProblem, device: torch.device) -> LaunchFn:
    """Return a launch that takes the addresses of a `CacheOperands`."""
    launch_k, launch_v = _prepare_write(k_problem), _prepare_write(v_problem)

    def launch(addresses: Sequence[int]) -> None:
        k, v, slots, k_scale, v_scale, k_cache, v_cache = addresses
        launch_k((k, slots, k_scale, k_cache))
        launch_v((v, slots, v_scale, v_cache))

    return launch


def prepare_fused_launch(
    params: RowParams,
    row_problems: Sequence[RowProblem],
    k_problem: CacheProblem,
    v_problem: CacheProblem,
    device: torch.device,
) -> Callable[..., None]:
    """Return a launch that takes the addresses of q's and k's `RowOperands`, and of a `CacheOperands`."""
    launch_qk = prepare_qk_launch(params, row_problems, device)
    launch_write = prepare_launch(k_problem, v_problem, device)

    def launch(q_addresses: Sequence[int], k_addresses: Sequence[int], cache_addresses: Sequence[int]) -> None:
        launch_qk(q_addresses, k_addresses)
        launch_write(cache_addresses)

    return launch


def _prepare_write(problem: CacheProblem) -> LaunchFn:
    data_dtype = problem.cache.dtype if problem.quantizes else E4M3
    config = CpuCacheConfig(
        head_size=problem.head_size,
        source_dtype=get_dtype_code(problem.source),
        source_dense=problem.source.column_stride == 1,
        cache_dtype=get_dtype_code(problem.cache),
        cache_dense=problem.cache.column_stride == 1,
        slots_dtype=get_dtype_code(problem.slots),
        scale_dtype=get_dtype_code(problem.scale),
        data_format=FormatParams.from_dtype(data_dtype),
        max_value=np.float32(FORMATS[data_dtype].max_value),
    )
    kernel = compile_kernel(make_cache_kernel, config)
    token_elements = problem.head_count * problem.head_size
    return make_launcher(kernel, ADDRESSES, _pack_kernel_args(problem), problem.token_count, token_elements)


def _pack_kernel_args(problem: CacheProblem) -> bytes:
    """The packed arguments after the addresses. A cache of `[slots, kv_heads, d]` is a single page."""
    cache_strides = _get_byte_strides(problem.cache)
    args = np.zeros((), KERNEL_ARGS)
    args["source_strides"] = _get_byte_strides(problem.source)
    args["cache_strides"] = cache_strides if len(problem.slot_shape) > 1 else [0, *cache_strides]
    (args["slots_stride"],) = _get_byte_strides(problem.slots)
    (args["scale_stride"],) = _get_byte_strides(problem.scale) if problem.scale else [0]
    args["slot_count"], args["page_size"] = problem.slot_count, problem.slot_shape[-1]
    args["head_count"], args["factor"] = problem.head_count, problem.factor
    return args.tobytes()[ADDRESSES.size :]


def _get_byte_strides(view: RowView) -> list[int]:
    return [stride * view.dtype.itemsize for stride in (*view.row_strides, view.column_stride)]
