"""Streaming passes, which read rows from memory `SPAN_TILES` tiles at a time.

A pass operates on `h * scale - shifts[0] - shifts[1] ...`, where `scale` may be None and `shifts` may be empty.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from isonorm.backends.gpu import convert
from isonorm.backends.gpu.memory import RowPointers, upcast
from isonorm.ops.rowwise.gpu import kv_cache, quantize, rotary, stages
from isonorm.ops.rowwise.gpu.addressing import SEGMENT_TILES, RowScalars, Span, get_columns, load_span, store_tile
from isonorm.ops.rowwise.problem import RowOperands


class TermArgs(NamedTuple):
    """The arguments of the forward pass's `TERMS_FN` functions."""

    ptrs: RowOperands
    row_mask: tl.tensor
    scale: tl.tensor
    shifts: tl.tuple


@triton.jit
def stream_mean(
    ptrs: RowOperands,
    row_mask: tl.tensor,
    scale: tl.tensor,
    shifts: tl.tuple,
    SQUARE: tl.constexpr,
    FIRST_PASS: tl.constexpr,
    SPAN_TILES: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """The mean of each row, or with `SQUARE` of its squares. The `FIRST_PASS` also computes and stores h."""
    result = compute_mean_of_terms(
        _compute_input_terms if FIRST_PASS else _load_transformed_terms,
        TermArgs(ptrs, row_mask, scale, shifts),
        SQUARE,
        SPAN_TILES,
        CONFIG,
    )
    if FIRST_PASS:
        tl.debug_barrier()  # later passes may read what other threads stored
    return result


@triton.jit
def compute_mean_of_terms(
    TERMS_FN: tl.constexpr, term_args: tl.tuple, SQUARE: tl.constexpr, SPAN_TILES: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """The row means of the spans `TERMS_FN(term_args, first_tile, SPAN_TILES, CONFIG)`, or of their squares."""
    segment_sums = tl.zeros((CONFIG.tiling.block_rows, CONFIG.tiling.segment_slots), tl.float32)
    for segment_start in range(0, CONFIG.tiling.tile_count, SEGMENT_TILES):
        total = _sum_segment(TERMS_FN, term_args, segment_start, SQUARE, SPAN_TILES, CONFIG)
        is_current_slot = tl.arange(0, CONFIG.tiling.segment_slots)[None, :] == segment_start // SEGMENT_TILES
        segment_sums = tl.where(is_current_slot, total[:, None], segment_sums)
    return stages.compute_mean(stages.reduce_pairwise(segment_sums, CONFIG), CONFIG)


@triton.jit
def _sum_segment(
    TERMS_FN: tl.constexpr,
    term_args: tl.tuple,
    segment_start: tl.tensor,
    SQUARE: tl.constexpr,
    SPAN_TILES: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((CONFIG.tiling.block_rows, CONFIG.tiling.tile_width), tl.float32)
    for first_tile in range(segment_start, min(segment_start + SEGMENT_TILES, CONFIG.tiling.tile_count), SPAN_TILES):
        total = stages.accumulate_tiles(total, TERMS_FN(term_args, first_tile, SPAN_TILES, CONFIG), SQUARE)
    return stages.reduce_pairwise(total, CONFIG)


@triton.jit
def store_segment_sum(
    sums_ptr: tl.tensor,
    ptrs: RowOperands,
    row_mask: tl.tensor,
    segment: tl.tensor,
    shifts: tl.tuple,
    SQUARE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Store one segment's partial sum of `stream_mean`, as int32 bits, for `reduce_segment_sums` in a later launch."""
    TERMS_FN: tl.constexpr = _load_transformed_terms if len(shifts) > 0 else _compute_input_terms
    total = _sum_segment(
        TERMS_FN,
        TermArgs(ptrs, row_mask, None, shifts),
        segment * SEGMENT_TILES,
        SQUARE,
        CONFIG.tiling.span_tiles,
        CONFIG,
    )
    tl.store(sums_ptr + segment, total.to(tl.int32, bitcast=True))


@triton.jit
def reduce_segment_sums(sums_ptr: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The row mean, from the partial sums that `store_segment_sum` stored at `sums_ptr`."""
    slot = tl.arange(0, CONFIG.tiling.segment_slots)[None, :]
    segment_sums = tl.load(sums_ptr[:, None] + slot, slot * SEGMENT_TILES < CONFIG.tiling.tile_count, other=0)
    return stages.compute_mean(stages.reduce_pairwise(segment_sums.to(tl.float32, bitcast=True), CONFIG), CONFIG)


@triton.jit
def _compute_input_terms(
    term_args: TermArgs, first_tile: tl.tensor, SPAN_TILES: tl.constexpr, CONFIG: tl.constexpr
) -> Span:
    return compute_norm_input(term_args.ptrs, term_args.row_mask, first_tile, SPAN_TILES, CONFIG)


@triton.jit
def _load_transformed_terms(
    term_args: TermArgs, first_tile: tl.tensor, SPAN_TILES: tl.constexpr, CONFIG: tl.constexpr
) -> Span:
    return _load_transformed_span(
        term_args.ptrs, term_args.row_mask, first_tile, term_args.scale, term_args.shifts, SPAN_TILES, CONFIG
    )


@triton.jit
def compute_norm_input(
    ptrs: RowOperands, row_mask: tl.tensor, first_tile: tl.tensor, SPAN_TILES: tl.constexpr, CONFIG: tl.constexpr
) -> Span:
    return stages.add_residual(
        ptrs, row_mask, first_tile, stages.load_inputs(ptrs, row_mask, first_tile, SPAN_TILES, CONFIG), CONFIG
    )


@triton.jit
def stream_output(
    ptrs: RowOperands,
    row_mask: tl.tensor,
    scale: tl.tensor,
    shifts: tl.tuple,
    var_plus_eps: tl.tensor,
    multiplier: tl.tensor,
    scalars: RowScalars,
    SPAN_TILES: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Run the output pass, after an amax pass if the scale needs one. `var_plus_eps` is None if there is no norm."""
    rstd = None if var_plus_eps is None else stages.compute_rstd(var_plus_eps, False)
    stages.store_statistics(ptrs.statistics, row_mask, scale, shifts, rstd)
    rstd = None if rstd is None else rstd[:, None]
    if CONFIG.stages.needs_row_amax:
        amax_tile = tl.zeros((CONFIG.tiling.block_rows, CONFIG.tiling.tile_width), tl.float32)
        for first_tile in range(0, CONFIG.tiling.tile_count, SPAN_TILES):
            y_span, parameters = _compute_output_and_parameters(
                ptrs, row_mask, first_tile, scale, shifts, rstd, scalars, SPAN_TILES, CONFIG, False
            )
            for k in tl.static_range(SPAN_TILES):
                values = quantize.prepare_quant_input(y_span[k], parameters, k, CONFIG)
                amax_tile = quantize.update_amax(amax_tile, values, CONFIG.quant.spans_rows)
        multiplier = quantize.compute_row_multiplier(ptrs, row_mask, amax_tile, scalars, CONFIG)
    if len(ptrs.out) > 0 or len(ptrs.codes) > 0 or not CONFIG.stages.needs_row_amax:
        # Iterate in reverse, so that the tiles read last hit in L2. Evict-first hints keep L2 for rows that will be
        # read again.
        for tiles_done in range(0, CONFIG.tiling.tile_count, SPAN_TILES):
            first_tile = (CONFIG.tiling.tile_count - 1) // SPAN_TILES * SPAN_TILES - tiles_done
            store_output_span(ptrs, row_mask, first_tile, scale, shifts, rstd, multiplier, scalars, SPAN_TILES, CONFIG)


@triton.jit
def store_output_span(
    ptrs: RowOperands,
    row_mask: tl.tensor,
    first_tile: tl.tensor,
    scale: tl.tensor,
    shifts: tl.tuple,
    rstd: tl.tensor,
    multiplier: tl.tensor,
    scalars: RowScalars,
    SPAN_TILES: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    y_span, parameters = _compute_output_and_parameters(
        ptrs, row_mask, first_tile, scale, shifts, rstd, scalars, SPAN_TILES, CONFIG, True
    )
    for k in tl.static_range(SPAN_TILES):
        store_output_tile(ptrs, row_mask, first_tile + k, y_span[k], CONFIG, LAST_USE=True)
        if CONFIG.quant is not None:
            quantize.store_quantized_tile(
                ptrs,
                row_mask,
                first_tile + k,
                quantize.prepare_quant_input(y_span[k], parameters, k, CONFIG),
                multiplier,
                scalars,
                CONFIG,
            )


@triton.jit
def store_output_tile(
    ptrs: RowOperands,
    row_mask: tl.tensor,
    tile: tl.tensor,
    y: tl.tensor,
    CONFIG: tl.constexpr,
    LAST_USE: tl.constexpr = False,
) -> None:
    """Store a tile of y in `out`, if that is present. The cache stage stores the same rounded values."""
    if len(ptrs.out) > 0:
        rounded = store_tile(ptrs.out, row_mask, tile, y, CONFIG, LAST_USE)
        if CONFIG.cache is not None:
            kv_cache.store_cache_tile(ptrs.cache, row_mask, tile, rounded, CONFIG)  # type: ignore[attr-defined]


@triton.jit
def _compute_output_and_parameters(
    ptrs: RowOperands,
    row_mask: tl.tensor,
    first_tile: tl.tensor,
    scale: tl.tensor,
    shifts: tl.tuple,
    rstd: tl.tensor,
    scalars: RowScalars,
    SPAN_TILES: tl.constexpr,
    CONFIG: tl.constexpr,
    LAST_USE: tl.constexpr,
) -> tl.tuple:
    """Return a span of y, and the parameter spans of the same columns."""
    span = _load_transformed_span(ptrs, row_mask, first_tile, scale, shifts, SPAN_TILES, CONFIG, LAST_USE)
    parameters = stages.load_parameters(ptrs, row_mask, first_tile, SPAN_TILES, CONFIG)
    tables = rotary.load_tables(ptrs, row_mask, first_tile, SPAN_TILES, scalars, CONFIG)
    return compute_output_span(
        ptrs, row_mask, first_tile, span, scale, shifts, rstd, parameters, tables, scalars, CONFIG
    ), parameters


@triton.jit
def compute_output_span(
    ptrs: RowOperands,
    row_mask: tl.tensor,
    first_tile: tl.tensor,
    span: Span,
    scale: tl.tensor,
    shifts: tl.tuple,
    rstd: tl.tensor,
    parameters: stages.ParameterSpans,
    tables: tl.tuple,
    scalars: RowScalars,
    CONFIG: tl.constexpr,
) -> Span:
    """Compute y for `span`, and rotate it if the rotary stage is enabled."""
    y_span = _compute_output_tiles(span, rstd, parameters, scalars, CONFIG)
    if CONFIG.rotary is not None:
        partners = ()
        if CONFIG.rotary.reloads_partners:  # recomputing y from cache is cheaper than a cross-thread exchange
            partner_inputs = _load_transformed_span(
                ptrs, row_mask, first_tile, scale, shifts, len(span), CONFIG, False, True
            )
            partner_parameters = stages.load_parameters(ptrs, row_mask, first_tile, len(span), CONFIG, True)
            partners = _compute_output_tiles(partner_inputs, rstd, partner_parameters, scalars, CONFIG)
            tl.debug_barrier()  # in place, other threads are about to overwrite the partners
        y_span = rotary.apply_rotary(y_span, partners, tables, first_tile, CONFIG)
    return y_span


@triton.jit
def _compute_output_tiles(
    span: Span, rstd: tl.tensor, parameters: stages.ParameterSpans, scalars: RowScalars, CONFIG: tl.constexpr
) -> Span:
    y_span = ()
    for k in tl.static_range(len(span)):
        y_span += (stages.compute_output(span[k], rstd, parameters, k, scalars.weight_offset, CONFIG),)
    return y_span


@triton.jit
def run_rescale_fallback(
    ptrs: RowOperands, row_mask: tl.tensor, multiplier: tl.tensor, scalars: RowScalars, CONFIG: tl.constexpr
) -> None:
    """Normalize the rows in `row_mask`, whose statistics were unreliable and whose output is not yet written.

    The rows are scaled by a power of two, shifted by a pivot, and reduced again. This is rare, so it streams single
    tiles and adds no register pressure to the common path.
    """
    if tl.max(row_mask.to(tl.int32), 0) > 0:
        tl.debug_barrier()  # h may have been stored by other threads
        amax_bits = tl.zeros((CONFIG.tiling.block_rows, CONFIG.tiling.tile_width), tl.int32)
        for tile in range(CONFIG.tiling.tile_count):
            amax_bits = tl.maximum(
                amax_bits,
                convert.get_magnitude_bits(_load_transformed_span(ptrs, row_mask, tile, None, (), 1, CONFIG)[0]),
            )
        scale = stages.compute_rescale_factor(tl.max(amax_bits, 1), scalars.eps)
        shifts = ()
        if CONFIG.stages.subtract_mean:
            first_value = _load_first_column(ptrs, row_mask, CONFIG) * scale
            pivot = first_value + stream_mean(ptrs, row_mask, scale, (first_value,), False, False, 1, CONFIG)
            shifts = (pivot, stream_mean(ptrs, row_mask, scale, (pivot,), False, False, 1, CONFIG))
        var_plus_eps = stream_mean(ptrs, row_mask, scale, shifts, True, False, 1, CONFIG) + scalars.eps * scale * scale
        stream_output(
            ptrs,
            row_mask,
            scale,
            shifts,
            tl.where(var_plus_eps == 0.0, 1.0, var_plus_eps),
            multiplier,
            scalars,
            CONFIG.tiling.min_span_tiles,
            CONFIG,
        )


@triton.jit
def _load_first_column(ptrs: RowOperands, row_mask: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.stages.round_sum:
        value = tl.load(_get_h_pointers(ptrs).base_ptrs, row_mask, other=0.0).to(tl.float32)
    else:
        value = tl.sum(
            tl.where(get_columns(0, CONFIG) == 0, compute_norm_input(ptrs, row_mask, 0, 1, CONFIG)[0], 0.0), 1
        )
    return value


@triton.jit
def _get_h_pointers(ptrs: RowOperands) -> RowPointers:
    return ptrs.residual_out if len(ptrs.residual_out) > 0 else ptrs.x


@triton.jit
def _load_transformed_span(
    ptrs: RowOperands,
    row_mask: tl.tensor,
    first_tile: tl.tensor,
    scale: tl.tensor,
    shifts: tl.tuple,
    SPAN_TILES: tl.constexpr,
    CONFIG: tl.constexpr,
    LAST_USE: tl.constexpr = False,
    PARTNERS: tl.constexpr = False,
) -> Span:
    """Load or recompute a span of h, and apply `scale` and `shifts`."""
    if CONFIG.stages.gate_first or not CONFIG.stages.round_sum:
        span = compute_norm_input(ptrs, row_mask, first_tile, SPAN_TILES, CONFIG)
        if LAST_USE:
            stages.store_residual_sum(ptrs, row_mask, first_tile, span, CONFIG)
    else:
        span = [
            upcast(tile, CONFIG.arch)
            for tile in load_span(_get_h_pointers(ptrs), row_mask, first_tile, SPAN_TILES, CONFIG, LAST_USE, PARTNERS)
        ]
    if scale is not None:
        span = [tile * scale[:, None] for tile in span]
    for k in tl.static_range(len(shifts)):
        span = stages.subtract_shift(span, shifts[k], first_tile, CONFIG)
    return span
