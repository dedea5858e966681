"""The GEMM kernel's tile selection, compile-time configuration, grid and signature."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget

from isonorm.backends.gpu import arch
from isonorm.backends.gpu.arguments import bind_arg, get_signature, get_values
from isonorm.backends.gpu.compiler import ANY_ARCHITECTURE, KernelSpec, Requirement, RuntimeArg
from isonorm.backends.gpu.dtypes import TRITON_DTYPES
from isonorm.core.formats import E8M0, FORMATS, NumberFormat, get_swizzled_shape
from isonorm.core.int_math import cdiv
from isonorm.core.strides import MAX_ALIGNMENT
from isonorm.ops.linear.gpu import precision
from isonorm.ops.linear.gpu.kernel import gemm_kernel
from isonorm.ops.linear.gpu.operands import OperandLayout
from isonorm.ops.linear.gpu.tiles import (
    DEFAULT_TILES,
    HOPPER_16_BIT_TILES,
    HOPPER_DEQUANTIZING_TILES,
    HOPPER_TILES,
    TileConfig,
)
from isonorm.ops.linear.problem import GemmOperand, GemmProblem, LinearOperands

TMA_STORE_BYTES = 256  # bytes per row in one TMA store of a persistent tile
MAX_INT32_K_SIZE = 2**17 - 1  # the int32 sum of more products of -128 would overflow
# The product of two group scales is up to 57344² times smaller than the product of the values, so it would underflow
# first.
GROUP_SCALE_GAIN = 2.0**32
FALLBACK_X_ROWS, FALLBACK_WEIGHT_ROWS, MAX_FALLBACK_BLOCK_K = 16, 64, 64  # divisors of every tile shape
FALLBACK_E8M0_GAIN = 0.5  # an MX quantizer can round a finite value up to 2¹²⁸
_INT8_DOT = Requirement(arch.AMPERE, "linear of two torch.int8 operands")


@dataclass(frozen=True)
class OperandConfig:
    """The compile-time parameters of x or of the weight."""

    data_format: NumberFormat | None  # None for an unquantized tensor
    scale_format: NumberFormat | None  # of NVFP4's scales
    byte_scales: bool
    group_size: int
    padded_group_count: int
    block_rows: int
    in_one_block: bool  # all rows of a panel are in one scale block
    swizzled: bool
    panel_rows: int
    is_lhs: bool  # it is the MMA's left operand, so its rows are the accumulator's rows
    e8m0_gain: float  # multiplies MX scales as they are decoded


@dataclass(frozen=True)
class FallbackConfig:
    """The configuration of `fallback.recompute_nonfinite`. `GpuGemmConfig` describes the fields."""

    x: OperandConfig
    weight: OperandConfig
    k_size: int
    block_k: int
    ragged_k: bool
    value_dtype: tl.dtype
    precision: str | None
    is_hopper: bool
    is_amd: bool
    decodes: bool = True


class GpuGemmConfig(NamedTuple):
    x: OperandConfig
    weight: OperandConfig
    acc_rows: int
    acc_columns: int
    k_size: int
    block_k: int
    ragged_k: bool  # `block_k` does not divide `k_size`
    decodes: bool  # the operands are converted to `value_dtype` before the dot
    promotes: bool  # each K block has its own partial sum, which is scaled and added in float32
    scale_gain: float  # multiplies each K block's scale, and divides the accumulator in the epilogue
    has_two_row_factors: bool  # both operands have a factor to apply after the sum
    fallback: FallbackConfig | None  # None if no sum can overflow before it is scaled
    value_dtype: tl.dtype
    precision: str | None
    partial_dtype: tl.dtype
    acc_dtype: tl.dtype
    part_count: int
    unroll: int
    group_m: int  # consecutive tiles along M that are scheduled together
    swapped: bool
    persistent: bool
    is_hopper: bool
    is_amd: bool
    use_pdl: bool


def get_tile_configs(problem: GemmProblem, target: GPUTarget) -> tuple[TileConfig, ...]:
    if not arch.is_hopper(target) or precision.get_value_dtype(problem) == torch.float32:
        return DEFAULT_TILES
    if precision.is_unquantized(problem):
        return HOPPER_16_BIT_TILES
    return HOPPER_TILES if precision.get_native_dtypes(problem, target) else HOPPER_DEQUANTIZING_TILES


def choose_tile_config(problem: GemmProblem, choices: tuple[TileConfig, ...], sm_count: int) -> TileConfig:
    """The tile with the lowest estimated time, if wave times are known.

    Otherwise, the smallest tile whose grid fits in one wave, or that covers all rows of x.
    """
    if choices[0].wave_time:
        return min(choices, key=lambda tile: cdiv(_count_tiles(problem, tile), sm_count) * tile.wave_time)
    candidates = (
        tile
        for tile in choices
        if _count_tiles(problem, tile) <= 2 * sm_count or tile.x_rows * tile.part_count >= problem.x.row_count
    )
    return next(candidates, choices[-1])


def uses_tma(problem: GemmProblem, tile: TileConfig) -> bool:
    return tile.tma and all(
        len(operand.row_shape) == 1
        and operand.row_count < 2**31
        and operand.data.row_strides[0] >= problem.k_size
        and _get_vector_bytes(problem, operand) == MAX_ALIGNMENT
        for operand in (problem.x, problem.weight)
    )


def count_programs(problem: GemmProblem, tile: TileConfig, sm_count: int) -> int:
    tile_count = _count_tiles(problem, tile)
    return min(tile_count, sm_count) if _is_persistent(problem, tile) else tile_count


def _is_persistent(problem: GemmProblem, tile: TileConfig) -> bool:
    return (
        tile.persistent
        and uses_tma(problem, tile)
        and problem.weight.row_count * problem.out_dtype.itemsize % MAX_ALIGNMENT == 0
    )


def get_tma_block_shapes(problem: GemmProblem, tile: TileConfig, config: GpuGemmConfig) -> tuple[list[int] | None, ...]:
    """The TMA block shapes of x, the weight and the output. A matrix that does not use TMA has None."""
    load_shapes = (
        [operand_config.panel_rows, config.block_k] if uses_tma(problem, tile) else None
        for operand_config in (config.x, config.weight)
    )
    return *load_shapes, [tile.x_rows, TMA_STORE_BYTES // problem.out_dtype.itemsize] if config.persistent else None


def _count_tiles(problem: GemmProblem, tile: TileConfig) -> int:
    return cdiv(problem.x.row_count, tile.x_rows * tile.part_count) * cdiv(problem.weight.row_count, tile.weight_rows)


def make_kernel_arguments(problem: GemmProblem, config: GpuGemmConfig) -> tuple[Any, ...]:
    """The values of the kernel's arguments after the pointers and the descriptors."""
    return get_values(_bind_arguments(problem, config))


def make_kernel_spec(problem: GemmProblem, tile: TileConfig, target: GPUTarget) -> KernelSpec:
    x, weight = problem.x, problem.weight
    native_types = precision.get_native_dtypes(problem, target)
    config = _configure(problem, tile, native_types is not None, target)
    x_type, weight_type = native_types or (TRITON_DTYPES.get(operand.data.dtype, "u8") for operand in (x, weight))
    out_type = TRITON_DTYPES[problem.out_dtype]
    base_ptrs: LinearOperands[RuntimeArg | None] = LinearOperands(
        x=RuntimeArg(f"*{x_type}", _get_vector_bytes(problem, x)),
        x_scale=_make_scale_arg(x),
        x_global_scale=RuntimeArg("*fp32") if x.has_global_scale else None,
        weight=RuntimeArg(f"*{weight_type}", _get_vector_bytes(problem, weight)),
        weight_scale=_make_scale_arg(weight),
        weight_global_scale=RuntimeArg("*fp32") if weight.has_global_scale else None,
        bias=problem.bias and RuntimeArg(f"*{TRITON_DTYPES[problem.bias.dtype]}"),
        out=RuntimeArg(f"*{out_type}", MAX_ALIGNMENT),
    )
    blocks = zip((x_type, weight_type, out_type), get_tma_block_shapes(problem, tile, config), strict=True)
    descriptors = (shape and RuntimeArg(f"tensordesc<{element_type}{shape}>") for element_type, shape in blocks)
    signature = (base_ptrs, *descriptors, *get_signature(_bind_arguments(problem, config)))
    requirement = _INT8_DOT if config.partial_dtype == tl.int32 else ANY_ARCHITECTURE
    return KernelSpec(gemm_kernel, signature, tile.num_warps, config.use_pdl, tile.num_stages, requirement)


def _make_scale_arg(operand: GemmOperand) -> RuntimeArg | None:
    return operand.scale and RuntimeArg("*u8" if precision.has_byte_scales(operand) else "*fp32")


def _bind_arguments(problem: GemmProblem, config: GpuGemmConfig) -> tuple[Any, ...]:
    # The weight's row count is the output's row stride, so its divisibility lets the stores vectorize.
    return (
        _bind_layout(problem, problem.x, 1),
        _bind_layout(problem, problem.weight, math.gcd(problem.weight.row_count, 16)),
        bind_arg(problem.bias and problem.bias.column_stride, "i64"),
        config,
    )


def _bind_layout(problem: GemmProblem, operand: GemmOperand, row_count_divisibility: int) -> OperandLayout:
    data, scale = operand.data, operand.scale
    index_type = "i32" if max(problem.x.row_count, problem.weight.row_count) < 2**30 else "i64"
    vector_width = _get_vector_bytes(problem, operand) // data.dtype.itemsize
    column_stride = 1 if data.column_stride == 1 else bind_arg(data.column_stride, "i64")
    scale_strides = (*scale.row_strides, scale.column_stride) if scale else ()
    return OperandLayout(
        row_count=bind_arg(operand.row_count, index_type, row_count_divisibility),
        row_shape=tuple(bind_arg(size, index_type) for size in operand.row_shape[1:]),
        data_strides=(*(bind_arg(stride, "i64", vector_width) for stride in data.row_strides), column_stride),
        scale_strides=tuple(bind_arg(stride, "i64") for stride in scale_strides),
    )


def _configure(problem: GemmProblem, tile: TileConfig, is_native: bool, target: GPUTarget) -> GpuGemmConfig:
    group_sizes, value_dtype = precision.get_float_group_sizes(problem), precision.get_value_dtype(problem)
    block_k = (
        tile.block_k
        if precision.is_unquantized(problem) and value_dtype != torch.float32
        else precision.get_scaling_block_k(problem)
    )
    is_int8 = is_native and problem.x.data.dtype == torch.int8
    promotes = bool(group_sizes) or (is_native and not (is_int8 and problem.k_size <= MAX_INT32_K_SIZE))
    unroll = tile.unroll if problem.k_size % (block_k * tile.unroll) == 0 else 1
    config = GpuGemmConfig(
        x=_configure_operand(problem.x, problem.k_size, tile.x_rows, not tile.swapped),
        weight=_configure_operand(problem.weight, problem.k_size, tile.weight_rows, tile.swapped),
        acc_rows=tile.weight_rows if tile.swapped else tile.x_rows,
        acc_columns=tile.x_rows if tile.swapped else tile.weight_rows,
        k_size=problem.k_size,
        block_k=block_k,
        ragged_k=problem.k_size % block_k != 0,
        decodes=not is_native,
        promotes=promotes,
        scale_gain=GROUP_SCALE_GAIN if len(group_sizes) == 2 else 1.0,
        has_two_row_factors=problem.x.has_row_factor and problem.weight.has_row_factor,
        fallback=None,
        value_dtype=TRITON_DTYPES[value_dtype],
        precision="ieee" if value_dtype == torch.float32 else None,
        partial_dtype=tl.int32 if is_int8 else tl.float32,
        acc_dtype=tl.int32 if is_int8 and not promotes else tl.float32,
        part_count=tile.part_count,
        unroll=unroll,
        group_m=8 if precision.is_unquantized(problem) else 32,
        swapped=tile.swapped,
        persistent=_is_persistent(problem, tile),
        is_hopper=arch.is_hopper(target),
        is_amd=arch.is_amd(target),
        use_pdl=arch.supports_pdl(target),
    )
    return (
        config._replace(fallback=_configure_fallback(problem, config))
        if precision.can_overflow_unscaled(problem)
        else config
    )


def _configure_fallback(problem: GemmProblem, config: GpuGemmConfig) -> FallbackConfig:
    block_k = min(precision.get_scaling_block_k(problem), MAX_FALLBACK_BLOCK_K)
    return FallbackConfig(
        x=_configure_operand(problem.x, problem.k_size, FALLBACK_X_ROWS, False, FALLBACK_E8M0_GAIN),
        weight=_configure_operand(problem.weight, problem.k_size, FALLBACK_WEIGHT_ROWS, True, FALLBACK_E8M0_GAIN),
        k_size=problem.k_size,
        block_k=block_k,
        ragged_k=problem.k_size % block_k != 0,
        value_dtype=config.value_dtype,
        precision=config.precision,
        is_hopper=config.is_hopper,
        is_amd=config.is_amd,
    )


def _configure_operand(
    operand: GemmOperand, k_size: int, panel_rows: int, is_lhs: bool, e8m0_gain: float = 1.0
) -> OperandConfig:
    return OperandConfig(
        data_format=FORMATS.get(operand.data.dtype),
        scale_format=operand.scale and FORMATS.get(operand.scale.dtype),
        byte_scales=precision.has_byte_scales(operand),
        group_size=operand.group_size,
        padded_group_count=get_swizzled_shape(0, k_size // operand.group_size)[1] if operand.swizzled else 0,
        block_rows=operand.block_rows,
        in_one_block=operand.block_rows >= panel_rows,
        swizzled=operand.swizzled,
        panel_rows=panel_rows,
        is_lhs=is_lhs,
        e8m0_gain=e8m0_gain if operand.scale_dtype == E8M0 else 1.0,
    )


def _get_vector_bytes(problem: GemmProblem, operand: GemmOperand) -> int:
    """The widest aligned load of `operand`, in bytes."""
    view, itemsize = operand.data, operand.data.dtype.itemsize
    return (
        math.gcd(problem.alignment, *(itemsize * stride for stride in view.row_strides))
        if view.column_stride == 1
        else itemsize
    )
