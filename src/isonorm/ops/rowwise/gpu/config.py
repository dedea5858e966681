"""The compile-time configuration of the row kernel. No tiling or architecture choice changes a bit of the result.

Triton keeps the fields of a named tuple as constexprs, which `tl.static_range` and calls require, but a kernel cannot
assign such a tuple to a variable. It treats a frozen dataclass as one constant, which a kernel can assign.
"""

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget

from isonorm.backends.gpu import ieee_math
from isonorm.backends.gpu.arch import ArchConfig, is_hopper, make_arch_config
from isonorm.backends.gpu.dtypes import TRITON_DTYPES
from isonorm.core.formats import E4M3, FORMATS, NumberFormat, get_packing_factor
from isonorm.core.int_math import cdiv, next_power_of_2, round_up
from isonorm.core.numerics import SEGMENT_TILES, get_tile_width
from isonorm.core.strides import MAX_ALIGNMENT, RowView
from isonorm.ops.rowwise.gpu import heuristics
from isonorm.ops.rowwise.gpu.heuristics import MAX_THREADS, MAX_VECTOR_WIDTH, LaunchShape
from isonorm.ops.rowwise.problem import RowParams, RowProblem
from isonorm.ops.rowwise.stage_config import QuantConfig, RotaryConfig, derive_quant_config, derive_rotary_config

SLICE_WIDTH, SLICE_THREADS = 512, 128  # the tile width and thread count of a program in a split-row launch


class StageConfig(NamedTuple):
    """Which stages run, and their rounding points. A stage that reads a tensor runs if that tensor is present."""

    normalize: bool
    subtract_mean: bool
    activation: str | None
    round_to: tl.dtype | None  # the normalized or activated value is rounded to this before the weight
    gate_first: bool = False  # a SiLU gate multiplies the norm's input
    gate_last: bool = False  # a SiLU gate multiplies the norm's output
    inner_dtype: tl.dtype | None = None  # the rounding between the SiLU gate and the norm
    round_sum: bool = True  # the norm reads h as stored in `residual_out`
    needs_row_amax: bool = False  # quantization waits for the amax of the whole row
    channel_scale: bool = False
    writes_padding: bool = False  # the grid extends past the last row, to pad the quantized outputs


@dataclass(frozen=True)
class GpuRotaryConfig(RotaryConfig):
    round_to: tl.dtype  # `input_dtype` as a Triton type
    tiles_share_tables: bool  # every tile reads the same cos and sin entries
    reloads_partners: bool  # a column's partner is neither adjacent nor at the same offset in another tile


@dataclass(frozen=True)
class GpuQuantConfig(QuantConfig):
    data_format: NumberFormat
    scale_format: NumberFormat  # of NVFP4's group scales
    round_to: tl.dtype | None  # `input_dtype` as a Triton type, or None for float32
    scale_divisor_bits: int
    # The source of a scale that covers a whole row: "static", or the amax of the "row", of all rows in the "program",
    # or in the "workspace" that the amax pass filled. "channel", "group" and "block" have no such scale.
    scale_source: str
    spans_rows: bool
    amax_slots: int  # workspace elements over which the amax pass distributes the rows
    tile_group_size: int  # columns of a tile that share a scale, or 0 if the whole row does
    fast_division: bool  # `ieee_math` divides by `max_value` and inverts the quotient


@dataclass(frozen=True)
class GpuCacheConfig:
    head_size: int  # a wider row has several heads
    data_format: NumberFormat | None  # None if the cache has the dtype of k or v
    scale_per_column: bool  # a row has several heads, each with its own scale


class RowTiling(NamedTuple):
    """How rows and columns map to programs, tiles and threads."""

    width: int
    tile_width: int
    tile_count: int  # tiles per row
    tiles_per_program: int  # tiles that a program keeps in registers, unless `streamed`
    span_tiles: int  # tiles per load of the parameters, or of a streamed row
    segment_slots: int  # segments per row, rounded up to a power of two
    block_rows: int  # rows per program
    programs_per_row: int
    num_warps: int
    warp_columns: int  # consecutive columns that one warp holds
    min_span_tiles: int = 1  # the shortest span that contains each column's rotary partner
    streamed: bool = False  # each pass reads the row from memory again
    prefetch: bool = False  # the parameters are loaded before the statistics are reduced
    reverse_rows: bool = False  # start with the last rows, which the previous pass left in L2
    transposed: bool = False  # x has a row stride of 1, and loads are coalesced across rows
    permuted_width: int = 1  # consecutive columns per thread after such a load, if they are summed
    word_bytes: int = 1  # bytes of packed FP4 values per store
    word_dtype: tl.dtype = tl.uint8
    phase: str | None = None  # "mean", "variance" or "output" in a split-row launch
    slice_count: int = 1  # in a split-row launch, tiles per tile of the reduction order in docs/arithmetic.md


class GpuRowConfig(NamedTuple):
    """The row kernel's `CONFIG`: all that is compiled in, besides the argument types."""

    stages: StageConfig
    rotary: GpuRotaryConfig | None
    quant: GpuQuantConfig | None
    tiling: RowTiling
    arch: ArchConfig
    cache: GpuCacheConfig | None = None  # set only by the kernels of `kv_cache_forward`


class KernelPass(NamedTuple):
    """One launch of the row kernel."""

    problem: RowProblem
    config: GpuRowConfig


def configure_passes(
    params: RowParams, problem: RowProblem, batch_size: int, target: GPUTarget, max_warps: int = MAX_THREADS
) -> list[KernelPass]:
    """Configure a call's launches: one, or an amax pass and a quantize pass if a scale spans rows.

    The result depends on `batch_size` only through its bucket (see `heuristics.get_batch_buckets`).
    """
    is_small_batch = batch_size <= heuristics.get_small_batch_limit(params, problem.width)
    buckets = heuristics.get_single_program_buckets(params, problem.width)
    min_block_rows = next((row_count for row_count in buckets if batch_size <= row_count), 0)
    needs_amax_pass = params.encoding is not None and params.encoding.spans_rows and not min_block_rows
    problems = problem.split_amax_pass(params.round_sum) if needs_amax_pass else (problem,)
    return [
        KernelPass(part, _configure_pass(params, part, is_small_batch, min_block_rows, max_warps, target))
        for part in problems
    ]


def split_into_phases(params: RowParams, passes: list[KernelPass], batch_size: int) -> list[KernelPass]:
    """Return `passes`, or for a small batch of very wide rows, one split-row launch per phase.

    The phases exchange their partial sums through the workspace.
    """
    problem, config = passes[0]
    is_small_batch = batch_size <= heuristics.get_small_batch_limit(params, problem.width)
    if not (is_small_batch and heuristics.can_split_rows(params, problem.width)):
        return passes
    problem, unsplit = problem._replace(views=problem.get_views_with_workspace()), config.tiling
    slice_count = unsplit.tile_width // SLICE_WIDTH
    tiling = unsplit._replace(
        tile_width=SLICE_WIDTH,
        tile_count=round_up(unsplit.tile_count, SEGMENT_TILES) * slice_count,
        slice_count=slice_count,
        segment_slots=unsplit.segment_slots * slice_count,
        num_warps=unsplit.num_warps * SLICE_THREADS // MAX_THREADS,
        warp_columns=min(config.arch.vector_width, SLICE_WIDTH // SLICE_THREADS) * MAX_THREADS // unsplit.num_warps,
    )
    span_tiles_by_phase = {"mean": SEGMENT_TILES} if config.stages.subtract_mean else {}
    span_tiles_by_phase |= {"variance": SEGMENT_TILES, "output": unsplit.span_tiles}
    tilings = (
        tiling._replace(phase=phase, span_tiles=span_tiles, programs_per_row=tiling.tile_count // span_tiles)
        for phase, span_tiles in span_tiles_by_phase.items()
    )
    return [KernelPass(problem, config._replace(tiling=phase_tiling)) for phase_tiling in tilings]


def _configure_pass(
    params: RowParams, problem: RowProblem, is_small_batch: bool, min_block_rows: int, max_warps: int, target: GPUTarget
) -> GpuRowConfig:
    vector_width = _choose_vector_width(problem)
    shape = heuristics.choose_launch_shape(params, problem, vector_width, is_small_batch, min_block_rows)
    thread_count = min(max(shape.thread_count, target.warp_size), MAX_THREADS, max_warps * target.warp_size)
    shape = shape._replace(thread_count=thread_count)
    quant = _configure_quant(params, problem, shape.tile_width, is_small_batch, target)
    return GpuRowConfig(
        stages=_configure_stages(params, quant),
        rotary=_configure_rotary(params, problem),
        quant=quant,
        tiling=_configure_tiling(params, problem, shape, vector_width, is_small_batch, target.warp_size),
        arch=make_arch_config(target, vector_width),
    )


def _configure_stages(params: RowParams, quant: GpuQuantConfig | None) -> StageConfig:
    encoding, gating = params.encoding, params.gating
    has_padding = encoding is not None and (encoding.pad_rows > 0 or encoding.layout == "swizzled")
    return StageConfig(
        normalize=params.normalizes,
        subtract_mean=params.function == "layer",
        activation=params.function if params.activates else None,
        round_to=_get_rounding_dtype(params.round_to),
        gate_first=gating is not None and gating.gate_first,
        gate_last=gating is not None and not gating.gate_first,
        inner_dtype=gating and TRITON_DTYPES[gating.inner_dtype],
        round_sum=params.round_sum,
        needs_row_amax=quant is not None and quant.scale_source in ("row", "program"),
        channel_scale=quant is not None and quant.scale_source == "channel",
        writes_padding=has_padding and quant is not None and not quant.amax_pass,
    )


def _configure_tiling(
    params: RowParams, problem: RowProblem, shape: LaunchShape, vector_width: int, is_small_batch: bool, warp_size: int
) -> RowTiling:
    tile_count, quantized_data = cdiv(problem.width, shape.tile_width), problem.views.codes
    thread_elements = shape.block_rows * shape.tile_width // shape.thread_count
    thread_columns = min(vector_width, thread_elements)
    transposed = heuristics.is_transposed(problem, is_small_batch)
    permuted_width = min(max(thread_elements, 1), shape.tile_width) if transposed and params.normalizes else 1
    warp_columns = permuted_width * max(warp_size // shape.block_rows, 1) if transposed else thread_columns * warp_size
    word_bytes = max(thread_columns // 2, 1) if quantized_data and quantized_data.column_stride == 1 else 1
    follows_amax_pass = problem.views.amax is not None and quantized_data is not None
    return RowTiling(
        width=problem.width,
        tile_width=shape.tile_width,
        tile_count=tile_count,
        tiles_per_program=shape.tiles_per_program,
        span_tiles=shape.span_tiles,
        segment_slots=count_segment_slots(tile_count),
        block_rows=shape.block_rows,
        programs_per_row=cdiv(tile_count, shape.tiles_per_program),
        num_warps=shape.thread_count // warp_size,
        warp_columns=warp_columns,
        min_span_tiles=shape.min_span_tiles,
        streamed=shape.streamed,
        prefetch=shape.prefetch,
        reverse_rows=follows_amax_pass and not is_small_batch,
        transposed=transposed,
        permuted_width=permuted_width,
        word_bytes=word_bytes,
        word_dtype={1: tl.uint8, 2: tl.uint16, 4: tl.uint32}[word_bytes],
    )


def count_segment_slots(tile_count: int) -> int:
    return next_power_of_2(cdiv(tile_count, SEGMENT_TILES))


def _configure_rotary(params: RowParams, problem: RowProblem) -> GpuRotaryConfig | None:
    if (rotary := derive_rotary_config(params, problem)) is None:
        return None
    tile_width = get_tile_width(problem.width)
    halves_share_entries = not (rotary.interleaved or rotary.per_column) and 2 * rotary.pair_count == rotary.head_size
    table_period = rotary.pair_count if halves_share_entries else rotary.head_size
    return GpuRotaryConfig(
        **vars(rotary),
        round_to=TRITON_DTYPES[rotary.input_dtype],
        tiles_share_tables=tile_width % table_period == 0,
        reloads_partners=not rotary.interleaved and math.gcd(rotary.pair_count, rotary.head_size) % tile_width != 0,
    )


def _configure_quant(
    params: RowParams, problem: RowProblem, tile_width: int, is_small_batch: bool, target: GPUTarget
) -> GpuQuantConfig | None:
    if (quant := derive_quant_config(params, problem)) is None:
        return None
    scale_source, tile_group_size = quant.granularity, quant.group_size
    if quant.granularity == "block":
        tile_group_size = min(quant.group_size, tile_width)
    elif quant.granularity == "token" or quant.amax_pass or quant.group_size > tile_width:
        scale_source, tile_group_size = "row", 0  # a group that is wider than a tile is the whole row
    elif quant.granularity == "tensor":
        scale_source = "workspace" if problem.views.amax else "program"
    return GpuQuantConfig(
        **vars(quant),
        data_format=FORMATS[quant.data_dtype],
        scale_format=FORMATS[E4M3],
        round_to=_get_rounding_dtype(quant.input_dtype),
        scale_divisor_bits=int.from_bytes(struct.pack(">f", quant.scale_divisor)),
        scale_source=scale_source,
        spans_rows=quant.granularity in ("tensor", "block"),
        amax_slots=512 if is_small_batch else 64,
        tile_group_size=tile_group_size,
        fast_division=is_hopper(target) and quant.max_value in ieee_math.TESTED_DIVISORS,
    )


def _get_rounding_dtype(dtype: torch.dtype) -> tl.dtype | None:
    return None if dtype == torch.float32 else TRITON_DTYPES[dtype]


def _choose_vector_width(problem: RowProblem) -> int:
    """The widest access, in columns, that every tensor allows. With one width, all tiles share a register layout."""
    views = problem.views
    # Triton vectorizes a tile for its narrowest dtype, but a store is limited to 16 bytes. Packed FP4 data is a tile of
    # another shape, so x sets the limit there.
    has_byte_output = views.codes and get_packing_factor(views.codes.dtype) == 1
    limiting_views = filter(None, (views.out, views.residual_out, None if views.out or has_byte_output else views.x))
    limits = (MAX_ALIGNMENT // view.dtype.itemsize for view in limiting_views)
    vector_width = math.gcd(problem.width, MAX_VECTOR_WIDTH, *limits)
    if tables := problem.rotary_tables:
        vector_width = math.gcd(vector_width, tables.head_size, tables.rotary_dim // 2, *tables.position_strides)
    return get_max_vector_width(vector_width, views._replace(scale=None, statistics=None), problem.alignment)


def get_max_vector_width(vector_width: int, views: Iterable[RowView | None], alignment: int) -> int:
    """The largest divisor of `vector_width` to which every row of `views` is aligned. `alignment` is in bytes."""
    for view in views:
        if view and view.column_stride == 1:
            packing_factor = get_packing_factor(view.dtype)
            vector_width = math.gcd(vector_width, *(stride * packing_factor for stride in view.row_strides))
            if alignment < MAX_ALIGNMENT:
                vector_width = math.gcd(vector_width, max(1, alignment * packing_factor // view.dtype.itemsize))
    return vector_width
