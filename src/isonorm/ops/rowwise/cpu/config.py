"""The CPU row kernels' compile-time configuration and packed run-time arguments."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from isonorm.backends.cpu.constexpr import constexpr
from isonorm.backends.cpu.dtypes import ABSENT, DTYPE_CODES, FLOAT32, FormatParams, get_dtype_code
from isonorm.backends.cpu.memory import get_byte_strides
from isonorm.backends.cpu.simd import LANES
from isonorm.backends.cpu.workspace import STATUS_FIELD
from isonorm.core.numerics import get_tile_width
from isonorm.core.strides import RowView
from isonorm.ops.rowwise.backward_problem import BackwardProblem
from isonorm.ops.rowwise.problem import RowOperands, RowParams, RowProblem
from isonorm.ops.rowwise.stage_config import derive_quant_config, derive_rotary_config

SILU, GELU, GELU_TANH = range(1, 4)
_ACTIVATION_CODES = {"silu": SILU, "gelu": GELU, "gelu_tanh": GELU_TANH}

STATIC, TOKEN, GROUP, BLOCK, TENSOR = range(5)
_GRANULARITY_CODES = {
    "static": STATIC,
    "channel": STATIC,
    "token": TOKEN,
    "group": GROUP,
    "block": BLOCK,
    "tensor": TENSOR,
}

MAX_CACHE_RESIDENT_ELEMENTS = 2**21  # a smaller input is likely cached, so prefetching only costs time
MAX_CACHED_WIDTH = 2**15  # up to this width, expensive values stay in the workspace for the next pass
QUANT_CHUNK_WIDTH = 4096  # columns that stay in L1 while their scales are computed
OPERAND_COUNT = len(RowOperands._fields)
_RESIDUAL_OUT = RowOperands._fields.index("residual_out")
ADDRESSES = struct.Struct(f"{OPERAND_COUNT}q")

# The packed arguments are one KERNEL_ARGS, then a DIMENSION per leading dimension, innermost first. Strides are in
# bytes.
KERNEL_ARGS = np.dtype(
    [
        ("addresses", np.int64, OPERAND_COUNT),
        STATUS_FIELD,
        ("column_strides", np.int64, OPERAND_COUNT),
        ("prefetches", np.int64),
        ("row_count", np.int64),
        ("padded_row_count", np.int64),
        ("scale_row_count", np.int64),
        ("position_count", np.int64),
        ("cos_stride", np.int64),  # between positions
        ("sin_stride", np.int64),
        ("eps", np.float32),
        ("weight_offset", np.float32),
        ("static_scale", np.float32),
        ("amax_bound", np.float32),
        ("amax_floor", np.float32),
    ],
    align=True,
)
DIMENSION = np.dtype([("size", np.int64), ("strides", np.int64, OPERAND_COUNT)])


@constexpr
class CpuRowConfig(NamedTuple):
    """The row kernels' `CONFIG`. Dtypes are the integers of `backends/cpu/dtypes.py`, one per operand in `dtypes`."""

    dtypes: tuple[int, ...]
    dense: tuple[bool, ...]  # whether each operand has a column stride of 1
    rank: int
    width: int
    tile_width: int
    normalize: bool
    subtract_mean: bool
    activation: int
    has_weight_offset: bool
    round_to: int
    gate_first: int  # the inner dtype of a SiLU gate before the norm, or ABSENT
    gate_last: int
    round_sum: bool
    rotates: bool
    caches_input: bool = False  # x points to a float32 copy of h in the workspace


class CpuRotaryConfig(NamedTuple):
    """A `stage_config.RotaryConfig` in types that Numba accepts."""

    interleaved: bool
    per_column: bool
    head_size: int
    pair_count: int
    input_dtype: int


@constexpr
class CpuQuantConfig(NamedTuple):
    """A `stage_config.QuantConfig` in types that Numba accepts."""

    data_format: FormatParams
    input_dtype: int
    max_value: np.float32
    scale_divisor: np.float32
    granularity: int
    amax_pass: bool
    channel_scale: bool
    group_size: int  # the row width if there are no groups
    scale_count: int
    groups_per_chunk: int  # groups whose scales are computed in one vector
    padded_scale_count: int
    has_global_scale: bool
    power_of_two: bool
    swizzled: bool


def make_row_config(params: RowParams, problem: RowProblem | BackwardProblem) -> CpuRowConfig:
    views, gating = _pad_views(problem.views), params.gating
    return CpuRowConfig(
        dtypes=tuple(map(get_dtype_code, views)),
        dense=tuple(view is not None and view.column_stride == 1 for view in views),
        rank=len(problem.row_shape),
        width=problem.width,
        tile_width=get_tile_width(problem.width),
        normalize=params.normalizes,
        subtract_mean=params.function == "layer",
        activation=_ACTIVATION_CODES.get(params.function, ABSENT),
        has_weight_offset=params.weight_offset != 0,
        round_to=DTYPE_CODES[params.round_to],
        gate_first=DTYPE_CODES[gating.inner_dtype] if gating and gating.gate_first else ABSENT,
        gate_last=DTYPE_CODES[gating.inner_dtype] if gating and not gating.gate_first else ABSENT,
        round_sum=params.round_sum,
        rotates=params.rotation is not None,
    )


def configure_input_cache(config: CpuRowConfig) -> CpuRowConfig:
    """The configuration of the passes. If h is expensive to load and is read twice, they read a float32 copy."""
    (_, *dtypes), (dense_x, *dense) = config.dtypes, config.dense
    is_expensive, has_residual = config.gate_first or not dense_x, config.dtypes[_RESIDUAL_OUT] or not config.round_sum
    if not (is_expensive and config.normalize) or has_residual or config.width > MAX_CACHED_WIDTH:
        return config
    return config._replace(dtypes=(FLOAT32, *dtypes), dense=(True, *dense), gate_first=ABSENT, caches_input=True)


def make_rotary_config(params: RowParams, problem: RowProblem) -> CpuRotaryConfig | None:
    if (rotary := derive_rotary_config(params, problem)) is None:
        return None
    return CpuRotaryConfig(
        interleaved=rotary.interleaved,
        per_column=rotary.per_column,
        head_size=rotary.head_size,
        pair_count=rotary.pair_count,
        input_dtype=DTYPE_CODES[rotary.input_dtype],
    )


def make_quant_config(params: RowParams, problem: RowProblem) -> CpuQuantConfig | None:
    if (quant := derive_quant_config(params, problem)) is None:
        return None
    groups_per_chunk = 1
    if quant.group_size and quant.granularity != "block":
        groups_per_chunk = max(min(quant.scale_count, LANES, QUANT_CHUNK_WIDTH // quant.group_size), 1)
    return CpuQuantConfig(
        data_format=FormatParams.from_dtype(quant.data_dtype),
        input_dtype=DTYPE_CODES[quant.input_dtype],
        max_value=np.float32(quant.max_value),
        scale_divisor=np.float32(quant.scale_divisor),
        granularity=_GRANULARITY_CODES[quant.granularity],
        amax_pass=quant.amax_pass,
        channel_scale=quant.granularity == "channel",
        group_size=quant.group_size or problem.width,
        scale_count=quant.scale_count,
        groups_per_chunk=groups_per_chunk,
        padded_scale_count=quant.padded_scale_count,
        has_global_scale=quant.has_global_scale,
        power_of_two=quant.power_of_two,
        swizzled=quant.swizzled,
    )


def pack_forward_args(params: RowParams, problem: RowProblem) -> bytes:
    scalars: dict[str, Any] = {"padded_row_count": problem.padded_row_count, "scale_row_count": problem.scale_row_count}
    if encoding := params.encoding:
        scalars |= {"static_scale": encoding.constant}
        scalars |= {"amax_bound": encoding.amax_bound or np.inf, "amax_floor": encoding.amax_floor}
    if (tables := problem.rotary_tables) and (cos := problem.views.cos) and (sin := problem.views.sin):
        cos_stride, sin_stride = np.multiply(tables.position_strides, (cos.dtype.itemsize, sin.dtype.itemsize))
        scalars |= {"position_count": tables.position_count, "cos_stride": cos_stride, "sin_stride": sin_stride}
    return pack_kernel_args(
        params, problem, prefetches=problem.row_count * problem.width > MAX_CACHE_RESIDENT_ELEMENTS, **scalars
    )


def pack_kernel_args(params: RowParams, problem: RowProblem | BackwardProblem, **scalars: Any) -> bytes:
    """The packed arguments after the leading `addresses`, which each launch prepends."""
    column_strides, dimensions = get_byte_strides(problem.row_shape, _pad_views(problem.views))
    args = np.zeros((), KERNEL_ARGS)
    scalars |= {"row_count": problem.row_count, "eps": params.eps, "weight_offset": params.weight_offset}
    for name, value in (scalars | {"column_strides": column_strides}).items():
        args[name] = value
    return args.tobytes()[ADDRESSES.size :] + np.array(dimensions, DIMENSION).tobytes()


def _pad_views(views: Sequence[RowView | None]) -> list[RowView | None]:
    """Pad with None: the backward pass has fewer operands, but the same `KERNEL_ARGS`."""
    return [*views, *[None] * (OPERAND_COUNT - len(views))]
