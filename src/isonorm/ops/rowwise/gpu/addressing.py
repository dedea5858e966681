"""Row addressing, and tile loads and stores.

A tile is a `[block_rows, tile_width]` tensor, and a span is a tuple of consecutive tiles. For an absent operand, both
its `RowPointers` and its spans are empty tuples. `CONFIG` is a `GpuRowConfig` or a `GpuBackwardConfig`. `base_ptrs`
holds each operand's base pointer, `ptrs` its `RowPointers`, and `row_mask` selects the rows to access.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

from isonorm.backends.gpu.memory import (
    RowPointers,
    downcast_packed,
    get_row_pointers,
    get_swizzled_row_offset,
    unravel_index,
)
from isonorm.core import formats, numerics
from isonorm.ops.rowwise.problem import RowOperands

Span: TypeAlias = tl.tuple  # noqa: UP040 (Triton evaluates annotations, and rejects a `type` alias)

SCALE_BLOCK_SIZE, SEGMENT_TILES = tl.constexpr(formats.SCALE_BLOCK_SIZE), tl.constexpr(numerics.SEGMENT_TILES)


class RowScalars(NamedTuple):
    """The row kernel's run-time scalars. A scalar that the kernel does not use is None."""

    row_count: tl.tensor
    launch_dependents_early: tl.tensor  # nonzero to trigger PDL before the statistics are reduced
    eps: tl.tensor
    weight_offset: tl.tensor
    static_scale: tl.tensor
    amax_bound: tl.tensor
    amax_floor: tl.tensor
    padded_row_count: tl.tensor
    scale_row_count: tl.tensor  # rows that store a scale
    position_count: tl.tensor  # positions in the rotary tables
    cos_stride: tl.tensor  # between positions
    sin_stride: tl.tensor


@triton.jit
def get_program_rows(program: tl.tensor, row_count: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """Return `program`'s first row index, its row indices, their mask, and its index among the programs of a row."""
    program = tl.num_programs(0) - 1 - program if CONFIG.tiling.reverse_rows else program
    first_row = (program // CONFIG.tiling.programs_per_row).to(row_count.dtype) * CONFIG.tiling.block_rows
    row = first_row + tl.arange(0, CONFIG.tiling.block_rows).to(row_count.dtype)
    return (
        first_row,
        row,
        row < row_count if CONFIG.tiling.block_rows > 1 else tl.full((1,), True, tl.int1),
        program % CONFIG.tiling.programs_per_row,
    )


@triton.jit
def get_operand_pointers(
    base_ptrs: RowOperands, strides: RowOperands, row_shape: tl.tuple, row: tl.tensor, CONFIG: tl.constexpr
) -> RowOperands:
    """The `RowPointers` of every operand, for the row indices `row`."""
    index = unravel_index(row, row_shape)
    scale, amax = get_row_pointers(base_ptrs.scale, strides.scale, index), ()
    if CONFIG.quant is not None:
        QUANT: tl.constexpr = CONFIG.quant
        if QUANT.scale_source == "block":
            first_block = (row // SCALE_BLOCK_SIZE).to(tl.int64) * QUANT.scale_count
            amax = RowPointers(base_ptrs.amax + first_block, 1)
            if not QUANT.amax_pass:
                scale = RowPointers(base_ptrs.scale + first_block, 1)
        elif QUANT.amax_pass:
            amax = RowPointers(base_ptrs.amax + row % QUANT.amax_slots, 0)
        elif QUANT.swizzled:
            scale = RowPointers(
                base_ptrs.scale + get_swizzled_row_offset(row.to(tl.uint64), QUANT.padded_scale_count), 0
            )
    return RowOperands(
        get_row_pointers(base_ptrs.x, strides.x, index),
        get_row_pointers(base_ptrs.residual, strides.residual, index),
        get_row_pointers(base_ptrs.gate, strides.gate, index),
        get_row_pointers(base_ptrs.gate_bias, strides.gate_bias, index),
        get_row_pointers(base_ptrs.weight, strides.weight, index),
        get_row_pointers(base_ptrs.bias, strides.bias, index),
        get_row_pointers(base_ptrs.mod_scale, strides.mod_scale, index),
        get_row_pointers(base_ptrs.mod_scale_bias, strides.mod_scale_bias, index),
        get_row_pointers(base_ptrs.mod_shift, strides.mod_shift, index),
        get_row_pointers(base_ptrs.mod_shift_bias, strides.mod_shift_bias, index),
        get_row_pointers(base_ptrs.cos, strides.cos, index),
        get_row_pointers(base_ptrs.sin, strides.sin, index),
        get_row_pointers(base_ptrs.positions, strides.positions, index),
        get_row_pointers(base_ptrs.smooth, strides.smooth, index),
        get_row_pointers(base_ptrs.given_scale, strides.given_scale, index),
        () if base_ptrs.amax_bound is None else (base_ptrs.amax_bound,),
        get_row_pointers(base_ptrs.out, strides.out, index),
        get_row_pointers(base_ptrs.residual_out, strides.residual_out, index),
        get_row_pointers(base_ptrs.codes, strides.codes, index),
        scale,
        get_row_pointers(base_ptrs.global_scale, strides.global_scale, index),
        get_row_pointers(base_ptrs.statistics, strides.statistics, index),
        amax,
    )


@triton.jit
def get_columns(tile: tl.tensor, CONFIG: tl.constexpr, PERMUTED: tl.constexpr = False) -> tl.tensor:
    """The column indices of tile number `tile`, with shape `[1, tile_width]`."""
    if CONFIG.tiling.slice_count > 1:
        # Split-row launch: each SEGMENT_TILES consecutive slices have the same offset in the tiles of one segment.
        # Their sum is then a branch of that segment's reduction tree, and branch sums combine pairwise as segment sums
        # do.
        tile_index = tl.cast(tile, tl.int32)
        branch, level = tile_index // SEGMENT_TILES, tile_index % SEGMENT_TILES
        tile = (
            branch // CONFIG.tiling.slice_count * SEGMENT_TILES + level
        ) * CONFIG.tiling.slice_count + branch % CONFIG.tiling.slice_count
    offset = tl.arange(0, CONFIG.tiling.tile_width)[None, :]
    if PERMUTED:
        # Triton assigns the columns of a strided load to threads round-robin, so every pairwise sum would cross warps.
        # This permutation gives each thread consecutive columns.
        THREADS_PER_ROW: tl.constexpr = CONFIG.tiling.tile_width // CONFIG.tiling.permuted_width
        return (
            tile * CONFIG.tiling.tile_width
            + offset % THREADS_PER_ROW * CONFIG.tiling.permuted_width
            + offset // THREADS_PER_ROW
        )
    else:
        return tile * CONFIG.tiling.tile_width + offset


@triton.jit
def get_partner_columns(column: tl.tensor, ROTARY: tl.constexpr) -> tl.tensor:
    """The column that each `column` is paired with in NeoX-style rotation. An unrotated column maps to itself."""
    head_column = column % ROTARY.head_size
    # Written as a multiplication: otherwise Triton 3.9 cannot prove contiguity, and does not vectorize the load.
    return (
        column
        + (2 * (head_column < ROTARY.pair_count).to(tl.int32) - (head_column < 2 * ROTARY.pair_count).to(tl.int32))
        * ROTARY.pair_count
    )


@triton.jit
def load_span(
    row_ptrs: RowPointers,
    row_mask: tl.tensor,
    first_tile: tl.tensor,
    SPAN_TILES: tl.constexpr,
    CONFIG: tl.constexpr,
    LAST_USE: tl.constexpr = False,
    PARTNERS: tl.constexpr = False,
    PERMUTED: tl.constexpr = False,
) -> Span:
    """Load `SPAN_TILES` tiles from `first_tile`, in the stored dtype, with zeros past the end of the row.

    `LAST_USE` sets an evict-first cache hint. `PARTNERS` loads each column's rotary partner instead. `PERMUTED` is for
    a transposed tensor: it changes which thread loads an element, and not the result.
    """
    span = ()
    if len(row_ptrs) > 0:
        for k in tl.static_range(SPAN_TILES):
            tile_ptrs, mask = _get_tile_pointers(
                row_ptrs, row_mask, get_columns(first_tile + k, CONFIG, PERMUTED), CONFIG, PARTNERS
            )
            values = tl.load(tile_ptrs, mask, other=0.0, eviction_policy="evict_first" if LAST_USE else "")
            span += (_unpermute_columns(values, CONFIG) if PERMUTED else values,)
    return span


@triton.jit
def _unpermute_columns(permuted: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Undo the `PERMUTED` order of `get_columns`. No data moves between threads."""
    by_thread = tl.reshape(
        permuted,
        (
            CONFIG.tiling.block_rows,
            CONFIG.tiling.permuted_width,
            CONFIG.tiling.tile_width // CONFIG.tiling.permuted_width,
        ),
    )
    return tl.reshape(tl.permute(by_thread, (0, 2, 1)), (CONFIG.tiling.block_rows, CONFIG.tiling.tile_width))


@triton.jit
def store_tile(
    row_ptrs: RowPointers,
    row_mask: tl.tensor,
    tile: tl.tensor,
    values: tl.tensor,
    CONFIG: tl.constexpr,
    LAST_USE: tl.constexpr = False,
) -> tl.tensor:
    """Round `values` to the tensor's dtype, store them as tile number `tile`, and return the rounded values."""
    tile_ptrs, mask = _get_tile_pointers(row_ptrs, row_mask, get_columns(tile, CONFIG), CONFIG, False)
    rounded = downcast_packed(values, row_ptrs.base_ptrs.dtype.element_ty, CONFIG.arch)
    tl.store(tile_ptrs, rounded, mask, eviction_policy="evict_first" if LAST_USE else "")
    return rounded


@triton.jit
def _get_tile_pointers(
    row_ptrs: RowPointers, row_mask: tl.tensor, column: tl.tensor, CONFIG: tl.constexpr, PARTNERS: tl.constexpr
) -> tl.tensor:
    source_column = get_partner_columns(column, CONFIG.rotary) if PARTNERS else column
    return row_ptrs.base_ptrs[:, None] + source_column * row_ptrs.column_stride, row_mask[:, None] & (
        column < CONFIG.tiling.width
    )
