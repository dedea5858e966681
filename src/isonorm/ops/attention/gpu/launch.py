"""The launches of attention's forward pass: its kernels, grids and workspaces."""

import functools
from typing import NamedTuple

import torch
from triton.backends.compiler import GPUTarget

from isonorm.backends import loader
from isonorm.backends.gpu import arch, launcher
from isonorm.backends.gpu.compiler import KernelLaunch, KernelSpec, RuntimeArg
from isonorm.core.int_math import cdiv, round_up
from isonorm.core.strides import MAX_ALIGNMENT
from isonorm.ops.attention.gpu import forward
from isonorm.ops.attention.gpu.config import LAUNCH_REGISTERS, GpuAttentionConfig, configure, get_vector_width
from isonorm.ops.attention.gpu.schedule import RECORD_HEADER
from isonorm.ops.attention.gpu.signature import ArgumentTypes, get_argument_types, get_strides, make_scalars
from isonorm.ops.attention.problem import AttentionProblem
from isonorm.runtime.operation import PreparedLaunch, Workspace, WorkspaceLaunch

MAX_SPLIT_QUERIES = 4  # on average over the sequences, for which `partials` has room
PORTABLE_PROGRAMS_PER_SM = 16


class ForwardLaunches(NamedTuple):
    launches: list[KernelLaunch]
    specs: tuple[KernelSpec, KernelSpec]  # that any batch may need
    workspace_sizes: dict[str, int]  # in float32 elements


def prepare_launch(problem: AttentionProblem, device: torch.device) -> PreparedLaunch:
    sm_count = launcher.get_sm_count(device.index)
    launches, specs, workspace_sizes = make_launches(problem, launcher.get_target(device.index), sm_count)
    launcher.load_kernels(specs, (), device.index)
    steps = [launcher.make_launcher(*launch, device.index) for launch in launches]
    workspaces = {name: Workspace(size, torch.float32) for name, size in workspace_sizes.items()}
    return WorkspaceLaunch(steps, workspaces)


def make_launches(problem: AttentionProblem, target: GPUTarget, sm_count: int) -> ForwardLaunches:
    """The main kernel, and `merge_segments` if it may split a sequence."""
    vector_width = get_vector_width(problem)
    config = configure(problem, vector_width, target)
    max_records = _get_max_records(problem, config, sm_count)
    scalars = make_scalars(problem, max_records)
    specs = _make_kernel_specs(config, get_argument_types(problem.views, scalars, vector_width), arch.is_nvidia(target))
    arguments = (get_strides(problem.views), scalars, config)

    tiles = cdiv(problem.query_count * problem.group_size, config.tile_rows)
    tiles = tiles + problem.sequence_count if problem.is_varlen else tiles * problem.sequence_count
    max_programs = sm_count if config.hopper else sm_count * PORTABLE_PROGRAMS_PER_SM
    program_count = min((tiles + max_records) * problem.kv_heads, max_programs)
    launches, workspace_sizes = [KernelLaunch(specs[0], (program_count, config.slices), arguments)], {}
    if max_records:
        heads = problem.kv_heads * problem.group_size
        launches.append(KernelLaunch(specs[1], (problem.sequence_count * heads, config.slices), arguments))
        record_size = config.slices * (RECORD_HEADER.value + config.value_tile)
        workspace_sizes["partials"] = round_up(problem.sequence_count + 2, 4) + max_records * heads * record_size
    if config.hopper and not config.hopper.totals_in_shared:
        workspace_sizes["totals"] = program_count * config.tile_rows * config.value_tile
    return ForwardLaunches(launches, specs, workspace_sizes)


def _get_max_records(problem: AttentionProblem, config: GpuAttentionConfig, sm_count: int) -> int:
    """The capacity of `partials` in (query, segment) pairs. It stays a small fraction of the keys' size."""
    if problem.key_count <= config.segment:
        return 0
    segments = problem.sequence_count * (cdiv(problem.key_count, config.segment) + 1)  # wherever the origin is
    if problem.is_varlen:
        stored_keys = problem.page_count * problem.page_size or problem.key_count
        segments = min(segments, stored_keys // config.segment + 2 * problem.sequence_count)
        queries = min(cdiv(problem.query_count, problem.sequence_count), MAX_SPLIT_QUERIES)
    else:
        fills_gpu = problem.sequence_count * problem.kv_heads >= 8 * sm_count
        queries = (
            0 if fills_gpu or problem.query_count * problem.group_size > config.split_rows else problem.query_count
        )
    return min(queries * segments, 2**30)


@functools.lru_cache(256)
def _make_kernel_specs(
    config: GpuAttentionConfig, types: ArgumentTypes, is_nvidia: bool
) -> tuple[KernelSpec, KernelSpec]:
    workspace, hopper = RuntimeArg("*fp32", MAX_ALIGNMENT), config.hopper
    totals = workspace if hopper and not hopper.totals_in_shared else None
    signature = (types.ptrs._replace(partials=workspace, totals=totals), types.strides, types.scalars, config)
    if hopper:
        kernel = loader.load_backend(torch.device("cuda"), "attention", "hopper.kernel").hopper_attention_kernel
        main = KernelSpec(kernel, signature, 4, config.use_pdl, max_registers=LAUNCH_REGISTERS)
    else:
        stages = 3 if config.is_hopper else 2 if is_nvidia else 1  # as shared memory allows
        main = KernelSpec(forward.attention_kernel, signature, 4, config.use_pdl, stages)
    merge_warps = min(max(config.value_tile // 32, 1), 4)
    return main, KernelSpec(forward.merge_segments, signature, merge_warps, config.use_pdl)
