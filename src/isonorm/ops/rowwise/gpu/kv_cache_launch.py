"""The GPU launches of a KV cache write: their configurations, signatures and argument values."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from triton.backends.compiler import GPUTarget

from isonorm.backends.gpu import launcher
from isonorm.backends.gpu.arguments import bind_arg, get_signature, get_values
from isonorm.backends.gpu.compiler import KernelLaunch, KernelSpec, RuntimeArg
from isonorm.core.formats import FORMATS
from isonorm.ops.rowwise.gpu import signature
from isonorm.ops.rowwise.gpu.config import GpuCacheConfig, GpuRowConfig, configure_passes, get_max_vector_width
from isonorm.ops.rowwise.gpu.heuristics import get_batch_buckets
from isonorm.ops.rowwise.gpu.kv_cache import CacheArgs
from isonorm.ops.rowwise.gpu.kv_cache_forward import (
    FusedBasePointers,
    SourceArgs,
    kv_cache_write_kernel,
    qk_cache_write_kernel,
)
from isonorm.ops.rowwise.gpu.launch import configure_qk_launch
from isonorm.ops.rowwise.kv_cache_problem import CacheOperands, CacheProblem
from isonorm.ops.rowwise.problem import RowParams, RowProblem, make_row_operands, make_row_params
from isonorm.runtime.operation import LaunchFn


class _WritePrograms(NamedTuple):
    """The programs that write a tensor without another stage."""

    count: int
    config: GpuRowConfig
    arguments: tuple[Any, ...]  # the bound `SourceArgs` and `CacheArgs`, and `config`


def prepare_launch(k_problem: CacheProblem, v_problem: CacheProblem, device: torch.device) -> LaunchFn:
    """Return a launch that takes the addresses of a `CacheOperands`."""
    launch = configure_launch(k_problem, v_problem, launcher.get_target(device.index))
    launcher.load_kernels([launch.spec], (), device.index)
    return launcher.make_launcher(launch.spec, launch.program_count, launch.arguments, device.index)


def prepare_fused_launch(
    params: RowParams,
    row_problems: Sequence[RowProblem],
    k_problem: CacheProblem,
    v_problem: CacheProblem,
    device: torch.device,
) -> Callable[..., None]:
    """Return a launch that takes the addresses of q's and k's `RowOperands`, and of a `CacheOperands`."""
    target = launcher.get_target(device.index)
    fused, other_specs = configure_fused_launch(params, row_problems, k_problem, v_problem, target)
    launcher.load_kernels([fused.spec], other_specs, device.index)
    launch = launcher.make_launcher(fused.spec, fused.program_count, fused.arguments, device.index)
    return lambda q_addresses, k_addresses, cache_addresses: launch(q_addresses, k_addresses + cache_addresses)


def configure_launch(k_problem: CacheProblem, v_problem: CacheProblem, target: GPUTarget) -> KernelLaunch:
    """The launch of `kv_cache_write_kernel`. One kernel serves every token count."""
    k, v = _configure_write(k_problem, target), _configure_write(v_problem, target)
    base_ptrs = _declare_pointers(k_problem, k.config, v_problem, v.config)
    arguments = (bind_arg(k.count, "i32"), *k.arguments, *v.arguments)
    spec = KernelSpec(
        kv_cache_write_kernel, (base_ptrs, *get_signature(arguments)), k.config.tiling.num_warps, k.config.arch.use_pdl
    )
    return KernelLaunch(spec, k.count + v.count, get_values(arguments))


def configure_fused_launch(
    params: RowParams,
    row_problems: Sequence[RowProblem],
    k_problem: CacheProblem,
    v_problem: CacheProblem,
    target: GPUTarget,
) -> tuple[KernelLaunch, Iterator[KernelSpec]]:
    """The launch of `qk_cache_write_kernel`, and the specs for all token counts. They extend `qk_forward_kernel`'s."""
    qk, other_specs = configure_qk_launch(params, row_problems, target)
    assert isinstance(qk.program_count, int)
    *qk_arguments, row_config = qk.arguments
    k_config, v = _add_cache_stage(row_config, k_problem), _configure_write(v_problem, target)
    cache_ptrs = _declare_pointers(k_problem, k_config, v_problem, v.config)
    cache_arguments = (_bind_cache_args(k_problem, k_config), bind_arg(qk.program_count, "i32"), *v.arguments)

    def extend_spec(spec: KernelSpec) -> KernelSpec:
        q_ptrs, k_ptrs, *qk_signature, bucket_config = spec.signature
        pointers = q_ptrs, FusedBasePointers(*k_ptrs, *cache_ptrs)
        cache_signature = _add_cache_stage(bucket_config, k_problem), *get_signature(cache_arguments)
        return spec._replace(kernel=qk_cache_write_kernel, signature=(*pointers, *qk_signature, *cache_signature))

    arguments = (*qk_arguments, k_config, *get_values(cache_arguments))
    return KernelLaunch(extend_spec(qk.spec), qk.program_count + v.count, arguments), map(extend_spec, other_specs)


def _configure_write(problem: CacheProblem, target: GPUTarget) -> _WritePrograms:
    """Use the tiling of a large-batch copy, which loads and stores the widest vectors, for every token count."""
    params, row_count = make_row_params("none"), problem.token_count * problem.head_count
    row_problem = RowProblem(
        row_shape=(problem.token_count, problem.head_count),
        row_count=row_count,
        padded_row_count=row_count,
        width=problem.head_size,
        views=make_row_operands(x=problem.source),
        alignment=problem.alignment,
    )
    (copy_pass,) = configure_passes(params, row_problem, max(get_batch_buckets(params, problem.head_size)), target)
    config, index_type = _add_cache_stage(copy_pass.config, problem), _get_index_type(row_count)
    *row_strides, column_stride = signature.bind_strides(problem.source, config.arch.vector_width, is_per_row=True)
    source = SourceArgs(
        row_strides=tuple(row_strides),
        column_stride=column_stride,
        row_count=bind_arg(row_count, index_type),
        head_count=bind_arg(problem.head_count, index_type),
    )
    arguments = source, _bind_cache_args(problem, config), config
    return _WritePrograms(signature.count_programs(copy_pass), config, arguments)


def _add_cache_stage(config: GpuRowConfig, problem: CacheProblem) -> GpuRowConfig:
    has_scale_per_head = problem.scale is not None and problem.scale.column_stride != 0
    cache = GpuCacheConfig(
        head_size=problem.head_size,
        data_format=FORMATS[problem.cache.dtype] if problem.quantizes else None,
        scale_per_column=has_scale_per_head and config.tiling.width > problem.head_size,
    )
    return config._replace(cache=cache)


def _declare_pointers(
    k_problem: CacheProblem, k_config: GpuRowConfig, v_problem: CacheProblem, v_config: GpuRowConfig
) -> CacheOperands[RuntimeArg | None]:
    return CacheOperands(
        k=signature.make_pointer_arg(k_problem.source, k_config.arch.vector_width),
        v=signature.make_pointer_arg(v_problem.source, v_config.arch.vector_width),
        slots=signature.make_pointer_arg(k_problem.slots, 1),
        k_scale=k_problem.scale and signature.make_pointer_arg(k_problem.scale, 1),
        v_scale=v_problem.scale and signature.make_pointer_arg(v_problem.scale, 1),
        k_cache=signature.make_pointer_arg(k_problem.cache, _get_cache_vector_width(k_problem, k_config)),
        v_cache=signature.make_pointer_arg(v_problem.cache, _get_cache_vector_width(v_problem, v_config)),
    )


def _bind_cache_args(problem: CacheProblem, config: GpuRowConfig) -> CacheArgs:
    index_type, vector_width = _get_index_type(problem.slot_count), _get_cache_vector_width(problem, config)
    *row_strides, column_stride = signature.bind_strides(problem.cache, vector_width, is_per_row=True)
    return CacheArgs(
        row_strides=tuple(row_strides),
        column_stride=column_stride,
        page_shape=tuple(bind_arg(size, index_type) for size in problem.slot_shape[1:]),
        slot_count=bind_arg(problem.slot_count, index_type),
        slots_stride=bind_arg(problem.slots.column_stride, "i64"),
        scale_stride=bind_arg(problem.scale.column_stride if problem.scale else 0, "i64"),
        factor=bind_arg(problem.factor, "fp32"),
    )


def _get_cache_vector_width(problem: CacheProblem, config: GpuRowConfig) -> int:
    """Columns per store to the cache. Its strides may allow fewer than the other tensors' do."""
    vector_width = math.gcd(config.arch.vector_width, problem.head_size)
    return get_max_vector_width(vector_width, [problem.cache], problem.alignment)


def _get_index_type(count: int) -> str:
    """Indices are 32-bit where they fit, since division is then far cheaper."""
    return "u32" if count < 2**31 else "u64"
