"""The forward row kernel. Its register-resident, streamed and split-row variants are bitwise identical."""

import triton
import triton.language as tl

from isonorm.backends.gpu.arch import pdl_launch_dependents, pdl_wait
from isonorm.ops.rowwise.gpu import quantize, rotary, stages
from isonorm.ops.rowwise.gpu.addressing import RowScalars, get_operand_pointers, get_program_rows
from isonorm.ops.rowwise.gpu.passes import (
    compute_output_span,
    reduce_segment_sums,
    run_rescale_fallback,
    store_output_span,
    store_output_tile,
    store_segment_sum,
    stream_mean,
    stream_output,
)
from isonorm.ops.rowwise.problem import RowOperands


@triton.jit
def rowwise_forward_kernel(
    base_ptrs: RowOperands, strides: RowOperands, row_shape: tl.tuple, scalars: RowScalars, CONFIG: tl.constexpr
) -> None:
    """Run the enabled stages: residual add, norm or activation, weight and modulation, rotary, and quantization.

    The grid is `cdiv(padded_row_count, block_rows) * programs_per_row`. A program computes `block_rows` rows, or one
    range of their tiles if `programs_per_row > 1`. `strides` has each operand's row strides and then its column stride,
    and `row_shape` omits the outermost dimension.
    """
    run_program(tl.program_id(0), base_ptrs, strides, row_shape, scalars, CONFIG)


@triton.jit
def qk_forward_kernel(
    q_base_ptrs: RowOperands,
    k_base_ptrs: RowOperands,
    q_program_count: tl.tensor,
    q_strides: RowOperands,
    q_row_shape: tl.tuple,
    q_scalars: RowScalars,
    Q_CONFIG: tl.constexpr,
    k_strides: RowOperands,
    k_row_shape: tl.tuple,
    k_scalars: RowScalars,
    K_CONFIG: tl.constexpr,
) -> None:
    """Run `rowwise_forward_kernel` for q and for k in one launch.

    The grid is q's `q_program_count` programs, followed by k's.
    """
    if tl.program_id(0) < q_program_count:
        run_program(tl.program_id(0), q_base_ptrs, q_strides, q_row_shape, q_scalars, Q_CONFIG)
    else:
        run_program(tl.program_id(0) - q_program_count, k_base_ptrs, k_strides, k_row_shape, k_scalars, K_CONFIG)


@triton.jit
def run_program(
    program: tl.tensor,
    base_ptrs: RowOperands,
    strides: RowOperands,
    row_shape: tl.tuple,
    scalars: RowScalars,
    CONFIG: tl.constexpr,
) -> None:
    first_row, row, row_mask, split_index = get_program_rows(program, scalars.row_count, CONFIG)
    ptrs = get_operand_pointers(base_ptrs, strides, row_shape, row, CONFIG)
    pdl_wait(CONFIG.arch, scalars.row_count)
    if CONFIG.tiling.streamed:
        pdl_launch_dependents(CONFIG.arch)
    if CONFIG.stages.writes_padding and split_index == 0:
        quantize.write_padding(ptrs, row, scalars, CONFIG)
    if not CONFIG.stages.writes_padding or first_row < scalars.row_count:
        if CONFIG.tiling.phase is not None:
            _process_split_rows(base_ptrs, ptrs, row, row_mask, split_index, scalars, CONFIG)
        elif CONFIG.tiling.streamed:
            _process_streamed_rows(base_ptrs, ptrs, row, row_mask, scalars, CONFIG)
        else:
            process_resident_rows(
                base_ptrs, ptrs, row, row_mask, split_index * CONFIG.tiling.tiles_per_program, scalars, CONFIG
            )


@triton.jit
def process_resident_rows(
    base_ptrs: RowOperands,
    ptrs: RowOperands,
    row: tl.tensor,
    row_mask: tl.tensor,
    first_tile: tl.tensor,
    scalars: RowScalars,
    CONFIG: tl.constexpr,
) -> None:
    """Load `tiles_per_program` tiles from `first_tile` once, and keep them in registers.

    These are the whole row, unless its columns are independent.
    """
    PROGRAM_TILES: tl.constexpr = CONFIG.tiling.tiles_per_program
    SPAN_TILES: tl.constexpr = CONFIG.tiling.span_tiles
    inputs = stages.load_inputs(ptrs, row_mask, first_tile, PROGRAM_TILES, CONFIG)
    if CONFIG.tiling.prefetch:
        parameters = stages.load_parameters(ptrs, row_mask, first_tile, PROGRAM_TILES, CONFIG)
        tables = rotary.load_tables(ptrs, row_mask, first_tile, PROGRAM_TILES, scalars, CONFIG)
    multiplier = quantize.load_known_multiplier(base_ptrs, ptrs, row, row_mask, first_tile, scalars, CONFIG)
    # The assembler moves no load past this, so all loads are in flight together.
    pdl_launch_dependents(CONFIG.arch, scalars.launch_dependents_early)
    h = stages.add_residual(ptrs, row_mask, first_tile, inputs, CONFIG)
    span = h
    reliable_mask, shifts, rstd = row_mask, (), ()
    if CONFIG.stages.normalize:
        mean = None
        if CONFIG.stages.subtract_mean:
            mean = stages.compute_span_mean(span, False, CONFIG)
            span, shifts = stages.subtract_shift(span, mean, 0, CONFIG), (mean,)
        variance = stages.compute_span_mean(span, True, CONFIG)
        reliable_mask = row_mask & stages.are_statistics_reliable(mean, variance, scalars.eps)
        stages.store_residual_sum(ptrs, reliable_mask, 0, h, CONFIG)
        rstd = stages.compute_rstd(variance + scalars.eps, CONFIG.arch.is_hopper)
        stages.store_statistics(ptrs.statistics, reliable_mask, None, shifts, rstd)
        rstd = rstd[:, None]
        pdl_launch_dependents(CONFIG.arch)

    quant_inputs, amax_tile = (), None
    for span_start in tl.static_range(0, PROGRAM_TILES, SPAN_TILES):
        if not CONFIG.tiling.prefetch:
            parameters = stages.load_parameters(ptrs, row_mask, first_tile + span_start, SPAN_TILES, CONFIG)
            tables = rotary.load_tables(ptrs, row_mask, span_start, SPAN_TILES, scalars, CONFIG)
        # Without rotary, each tile is stored before the next is computed, which saves registers.
        if CONFIG.rotary is not None:
            subspan = span if CONFIG.tiling.tile_count == SPAN_TILES else (span[span_start],)
            y_span = compute_output_span(
                ptrs, row_mask, span_start, subspan, None, shifts, rstd, parameters, tables, scalars, CONFIG
            )
        for k in tl.static_range(SPAN_TILES):
            if CONFIG.rotary is not None:
                y = y_span[k]
            else:
                y = stages.compute_output(span[span_start + k], rstd, parameters, k, scalars.weight_offset, CONFIG)
            store_output_tile(ptrs, reliable_mask, first_tile + span_start + k, y, CONFIG)
            if CONFIG.quant is not None:
                values = quantize.prepare_quant_input(y, parameters, k, CONFIG)
                if CONFIG.stages.needs_row_amax:
                    quant_inputs = quant_inputs + (values,)
                    amax_tile = quantize.update_amax(amax_tile, values, CONFIG.quant.spans_rows)
                else:
                    quantize.store_quantized_tile(
                        ptrs, reliable_mask, first_tile + span_start + k, values, multiplier, scalars, CONFIG
                    )
    if CONFIG.stages.needs_row_amax:
        row_multiplier = quantize.compute_row_multiplier(ptrs, reliable_mask, amax_tile, scalars, CONFIG)
        if not CONFIG.quant.amax_pass:
            for k in tl.static_range(CONFIG.tiling.tile_count):
                quantize.store_quantized_tile(ptrs, reliable_mask, k, quant_inputs[k], row_multiplier, scalars, CONFIG)
    if CONFIG.stages.normalize:
        run_rescale_fallback(ptrs, row_mask & ~reliable_mask, multiplier, scalars, CONFIG)


@triton.jit
def _process_streamed_rows(
    base_ptrs: RowOperands,
    ptrs: RowOperands,
    row: tl.tensor,
    row_mask: tl.tensor,
    scalars: RowScalars,
    CONFIG: tl.constexpr,
) -> None:
    """Process rows of any width, reading them from memory in each pass."""
    SPAN_TILES: tl.constexpr = CONFIG.tiling.span_tiles
    multiplier = quantize.load_known_multiplier(base_ptrs, ptrs, row, row_mask, 0, scalars, CONFIG)
    if CONFIG.stages.normalize:
        mean = None
        shifts = ()
        if CONFIG.stages.subtract_mean:
            mean = stream_mean(ptrs, row_mask, None, (), False, True, SPAN_TILES, CONFIG)
            shifts = (mean,)
        variance = stream_mean(ptrs, row_mask, None, shifts, True, not CONFIG.stages.subtract_mean, SPAN_TILES, CONFIG)
        reliable = stages.are_statistics_reliable(mean, variance, scalars.eps)
        stream_output(
            ptrs, row_mask & reliable, None, shifts, variance + scalars.eps, multiplier, scalars, SPAN_TILES, CONFIG
        )
        run_rescale_fallback(ptrs, row_mask & ~reliable, multiplier, scalars, CONFIG)
    else:
        stream_output(ptrs, row_mask, None, (), None, multiplier, scalars, SPAN_TILES, CONFIG)


@triton.jit
def _process_split_rows(
    base_ptrs: RowOperands,
    ptrs: RowOperands,
    row: tl.tensor,
    row_mask: tl.tensor,
    split_index: tl.tensor,
    scalars: RowScalars,
    CONFIG: tl.constexpr,
) -> None:
    """Run one phase for a small batch of very wide rows. Each phase is a launch with many programs per row."""
    SPAN_TILES: tl.constexpr = CONFIG.tiling.span_tiles
    square_sums_ptr = base_ptrs.amax + row * (2 * CONFIG.tiling.segment_slots)
    sums_ptr = square_sums_ptr + CONFIG.tiling.segment_slots
    if CONFIG.tiling.phase == "mean":
        store_segment_sum(sums_ptr, ptrs, row_mask, split_index, (), False, CONFIG)
    else:
        mean = None
        shifts = ()
        if CONFIG.stages.subtract_mean:
            mean = reduce_segment_sums(sums_ptr, CONFIG)
            shifts = (mean,)
        if CONFIG.tiling.phase == "variance":
            store_segment_sum(square_sums_ptr, ptrs, row_mask, split_index, shifts, True, CONFIG)
        else:
            variance = reduce_segment_sums(square_sums_ptr, CONFIG)
            reliable_mask = row_mask & stages.are_statistics_reliable(mean, variance, scalars.eps)
            rstd = stages.compute_rstd(variance + scalars.eps, CONFIG.arch.is_hopper)
            stages.store_statistics(ptrs.statistics, reliable_mask & (split_index == 0), None, shifts, rstd)
            first_tile = split_index * SPAN_TILES
            store_output_span(
                ptrs, reliable_mask, first_tile, None, shifts, rstd[:, None], (), scalars, SPAN_TILES, CONFIG
            )
            run_rescale_fallback(ptrs, row_mask & ~reliable_mask & (split_index == 0), (), scalars, CONFIG)
