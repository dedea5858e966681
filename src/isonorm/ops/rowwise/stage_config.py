"""The compile-time parameters of the rotary and quantize stages, derived once for both back ends."""

from dataclasses import dataclass

import torch

from isonorm.core.formats import SWIZZLE_COLUMNS
from isonorm.core.int_math import round_up
from isonorm.ops.rowwise.problem import RowParams, RowProblem


@dataclass(frozen=True)
class RotaryConfig:
    interleaved: bool  # pairs are adjacent columns (GPT-J style), not the two halves (NeoX style)
    per_column: bool  # cos and sin have an entry per column, not per pair
    head_size: int
    pair_count: int  # rotated pairs per head
    input_dtype: torch.dtype  # y is rounded to this before the rotation


@dataclass(frozen=True)
class QuantConfig:
    data_dtype: torch.dtype
    input_dtype: torch.dtype  # y is rounded to this before quantization
    max_value: float  # the quantized magnitude that the amax maps to
    scale_divisor: float  # see `Encoding.scale_divisor`
    # "token", "group", "block" or "tensor" for dynamic scales. "static" or "channel" for scales that the caller
    # provides. For NVFP4, this describes the global scale.
    granularity: str
    amax_pass: bool  # this pass only records the amax of the tensor or of its blocks
    group_size: int  # columns that share a scale in this pass, or 0 if there are no groups
    scale_count: int  # scales per row
    padded_scale_count: int  # including the padding of the swizzled layout
    has_global_scale: bool  # this pass applies NVFP4's two-level scaling
    byte_scales: bool  # scales are stored as E8M0 or E4M3
    power_of_two: bool
    swizzled: bool


def derive_rotary_config(params: RowParams, problem: RowProblem) -> RotaryConfig | None:
    """The rotary stage's parameters, or None if the call has no such stage."""
    rotation, tables = params.rotation, problem.rotary_tables
    if rotation is None or tables is None:
        return None
    return RotaryConfig(
        interleaved=rotation.interleaved,
        per_column=rotation.per_column,
        head_size=tables.head_size,
        pair_count=tables.rotary_dim // 2,
        input_dtype=params.rotated_dtype,
    )


def derive_quant_config(params: RowParams, problem: RowProblem) -> QuantConfig | None:
    """The quantize stage's parameters for the pass `problem`, or None if the call has no such stage."""
    if (encoding := params.encoding) is None:
        return None
    static_scale, amax_pass = problem.views.given_scale, problem.views.codes is None
    per_channel = static_scale is not None and static_scale.column_stride != 0
    group_size = 0 if amax_pass and encoding.per == "tensor" else encoding.group
    scale_count = problem.width if per_channel else problem.width // (group_size or problem.width)
    swizzled = encoding.layout == "swizzled"
    return QuantConfig(
        data_dtype=encoding.dtype,
        input_dtype=params.encoded_dtype,
        max_value=encoding.maximum,
        scale_divisor=encoding.scale_divisor,
        granularity="channel" if per_channel else encoding.per,
        amax_pass=amax_pass,
        group_size=group_size,
        scale_count=scale_count,
        padded_scale_count=round_up(scale_count, SWIZZLE_COLUMNS) if swizzled else scale_count,
        has_global_scale=encoding.has_global_scale and not amax_pass,
        byte_scales=encoding.scale_dtype != torch.float32,
        power_of_two=encoding.power_of_two,
        swizzled=swizzled,
    )
