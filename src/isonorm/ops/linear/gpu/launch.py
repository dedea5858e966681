"""The GPU launch of a GEMM."""

import functools

import torch

from isonorm.backends.gpu import launcher
from isonorm.backends.gpu.tma import DescriptorSpec
from isonorm.core.strides import RowView
from isonorm.ops.linear.gpu import config as linear_config
from isonorm.ops.linear.gpu.tiles import TileConfig
from isonorm.ops.linear.problem import GemmProblem, LinearOperands
from isonorm.runtime.operation import LaunchFn

_make_kernel_spec = functools.lru_cache(1024)(linear_config.make_kernel_spec)


def prepare_launch(problem: GemmProblem, device: torch.device) -> LaunchFn:
    target, sm_count = launcher.get_target(device.index), launcher.get_sm_count(device.index)
    generic = _generalize_problem(problem)
    tiles = linear_config.get_tile_configs(problem, target)
    tile = linear_config.choose_tile_config(problem, tiles, sm_count)
    spec = _make_kernel_spec(generic, tile, target)
    launcher.load_kernels([spec], (_make_kernel_spec(generic, other, target) for other in tiles), device.index)
    *_, config = spec.signature
    arguments = (*_make_descriptor_specs(problem, tile, config), *linear_config.make_kernel_arguments(problem, config))
    return launcher.make_launcher(spec, linear_config.count_programs(problem, tile, sm_count), arguments, device.index)


def _generalize_problem(problem: GemmProblem) -> GemmProblem:
    """Return a cache key. A tile's kernel depends neither on a row count of x below 2³⁰ nor on its scales' strides."""
    x, rank = problem.x, len(problem.x.row_shape)
    if x.row_count >= 2**30:
        return problem
    return problem._replace(
        x=x._replace(row_shape=(1,) * rank, scale=x.scale and RowView(x.scale.dtype, (0,) * rank, 0))
    )


def _make_descriptor_specs(
    problem: GemmProblem, tile: TileConfig, config: linear_config.GpuGemmConfig
) -> list[DescriptorSpec | None]:
    """For x, the weight and the output. None for a matrix that TMA does not move."""
    dtype = torch.uint8 if problem.x.scale else problem.x.data.dtype
    matrices = (
        ("x", dtype, (problem.x.row_count, problem.k_size), problem.x.data.row_strides[0]),
        ("weight", dtype, (problem.weight.row_count, problem.k_size), problem.weight.data.row_strides[0]),
        ("out", problem.out_dtype, (problem.x.row_count, problem.weight.row_count), problem.weight.row_count),
    )
    return [
        DescriptorSpec(LinearOperands._fields.index(name), element_dtype, shape, (stride, 1), tuple(block))
        if block
        else None
        for (name, element_dtype, shape, stride), block in zip(
            matrices, linear_config.get_tma_block_shapes(problem, tile, config), strict=True
        )
    ]
