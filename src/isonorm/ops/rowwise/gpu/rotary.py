"""The rotary stage. `cpu/rotary.py` has the same functions. `ROTARY` is `CONFIG.rotary`."""

import triton
import triton.language as tl

from isonorm.backends.gpu.memory import RowPointers, round_to_dtype, upcast
from isonorm.ops.rowwise.gpu.addressing import RowScalars, Span, get_columns
from isonorm.ops.rowwise.problem import RowOperands


@triton.jit
def load_tables(
    ptrs: RowOperands,
    row_mask: tl.tensor,
    first_tile: tl.tensor,
    SPAN_TILES: tl.constexpr,
    scalars: RowScalars,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Load spans of cos and sin with one entry per column. Entries are NaN for an out-of-range position."""
    tables = ()
    if CONFIG.rotary is not None:
        cos, sin = ptrs.cos, ptrs.sin
        if len(ptrs.positions) > 0:
            position = tl.load(ptrs.positions.base_ptrs, row_mask, other=0).to(tl.int64)
            row_mask &= (position >= 0) & (position < scalars.position_count)
            cos = RowPointers(cos.base_ptrs + position * scalars.cos_stride, cos.column_stride)
            sin = RowPointers(sin.base_ptrs + position * scalars.sin_stride, sin.column_stride)
        tables = (
            _load_table(cos, row_mask, first_tile, SPAN_TILES, CONFIG),
            _load_table(sin, row_mask, first_tile, SPAN_TILES, CONFIG),
        )
    return tables


@triton.jit
def _load_table(
    row_ptrs: RowPointers, row_mask: tl.tensor, first_tile: tl.tensor, SPAN_TILES: tl.constexpr, CONFIG: tl.constexpr
) -> Span:
    ROTARY: tl.constexpr = CONFIG.rotary
    COLUMNS_PER_ENTRY: tl.constexpr = 2 if ROTARY.interleaved and not ROTARY.per_column else 1
    span = ()
    for k in tl.static_range(SPAN_TILES):
        if k > 0 and ROTARY.tiles_share_tables:
            span += (span[0],)
        else:
            column = (first_tile + k) * (CONFIG.tiling.tile_width // COLUMNS_PER_ENTRY) + tl.arange(
                0, CONFIG.tiling.tile_width // COLUMNS_PER_ENTRY
            )[None, :]
            entry = column % (ROTARY.head_size // COLUMNS_PER_ENTRY)
            mask = row_mask[:, None] & (entry < 2 * ROTARY.pair_count // COLUMNS_PER_ENTRY)
            if not ROTARY.per_column and not ROTARY.interleaved:
                entry = tl.where(entry < ROTARY.pair_count, entry, entry - ROTARY.pair_count)
            values = tl.load(row_ptrs.base_ptrs[:, None] + entry * row_ptrs.column_stride, mask, other=float("nan"))
            span += (tl.interleave(values, values) if COLUMNS_PER_ENTRY > 1 else values,)
    return span


@triton.jit
def apply_rotary(y_span: Span, partners: Span, tables: tl.tuple, first_tile: tl.tensor, CONFIG: tl.constexpr) -> Span:
    """Rotate `y_span`.

    With `reloads_partners`, `partners` has y at the partner columns; otherwise `y_span` has them.
    """
    ROTARY: tl.constexpr = CONFIG.rotary
    cos, sin = tables
    y_span, rotated = _round_span(y_span, CONFIG), ()
    partners = _round_span(partners, CONFIG)
    for k in tl.static_range(len(y_span)):
        head_column = get_columns(first_tile + k, CONFIG) % ROTARY.head_size
        if ROTARY.interleaved:
            even, odd = tl.split(tl.reshape(y_span[k], (CONFIG.tiling.block_rows, CONFIG.tiling.tile_width // 2, 2)))
            partner = tl.interleave(odd * -1.0, even)
        elif ROTARY.reloads_partners:
            partner = tl.where(head_column < ROTARY.pair_count, partners[k] * -1.0, partners[k])
        elif k * CONFIG.tiling.tile_width % ROTARY.head_size < ROTARY.pair_count:
            partner = y_span[k + ROTARY.pair_count // CONFIG.tiling.tile_width] * -1.0
        else:
            partner = y_span[k - ROTARY.pair_count // CONFIG.tiling.tile_width]
        y = y_span[k] * upcast(cos[k], CONFIG.arch) + partner * upcast(sin[k], CONFIG.arch)
        rotated += (
            y
            if 2 * ROTARY.pair_count == ROTARY.head_size
            else tl.where(head_column < 2 * ROTARY.pair_count, y, y_span[k]),
        )
    return rotated


@triton.jit
def _round_span(span: Span, CONFIG: tl.constexpr) -> Span:
    return [round_to_dtype(tile, CONFIG.rotary.round_to, CONFIG.arch) for tile in span]
