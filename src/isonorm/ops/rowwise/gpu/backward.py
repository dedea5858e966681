"""The backward kernels. `cpu/backward.py` has the same functions.

The rows of the reduced dimension are interleaved over `split_count` splits, so that concurrent programs read nearby
memory. A program handles `span_tiles` tiles of each row in its split. If that is less than a row, a norm runs
`backward_means_kernel` first.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from isonorm.backends.gpu.arch import pdl_launch_dependents, pdl_wait
from isonorm.backends.gpu.memory import RowPointers, get_row_pointers, round_to_dtype, unravel_index, upcast
from isonorm.ops.rowwise.backward_problem import PARAMETERS, BackwardOperands
from isonorm.ops.rowwise.gpu import stages
from isonorm.ops.rowwise.gpu.activations import apply_activation, compute_activation_grad
from isonorm.ops.rowwise.gpu.addressing import Span, load_span, store_tile
from isonorm.ops.rowwise.gpu.passes import compute_mean_of_terms
from isonorm.ops.rowwise.gpu.stages import MEAN_INDEX, PIVOT_INDEX, RSTD_INDEX, SCALE_INDEX

PARAMETER_COUNT = tl.constexpr(len(PARAMETERS))
MEAN_GRAD_INDEX, PROJECTION_INDEX = map(tl.constexpr, range(2))  # the columns of `averages`


class BackwardScalars(NamedTuple):
    row_count: tl.tensor  # the size of the reduced dimension
    split_count: tl.tensor
    weight_offset: tl.tensor


class BackwardParameterSpans(NamedTuple):
    """A span of each parameter that a gradient depends on."""

    gate: Span
    weight: Span
    bias: Span
    mod_scale: Span


class BackwardIntermediates(NamedTuple):
    """Spans in float32."""

    dy: Span
    x: Span
    value: Span  # the normalized or activated x
    d_affine: Span  # the gradient of `value * weight + bias`
    d_value: Span


@triton.jit
def rowwise_backward_kernel(
    base_ptrs: BackwardOperands,
    strides: BackwardOperands,
    row_shape: tl.tuple,
    scalars: BackwardScalars,
    CONFIG: tl.constexpr,
) -> None:
    """Store the input gradients, and accumulate partial parameter gradients in registers.

    The grid is `outer_count * split_count * programs_per_row`. A program runs a grid-stride loop over the rows of one
    split, and stores one partial sum per broadcast parameter. Other parameters' gradients are stored row by row.
    """
    PROGRAMS_PER_ROW: tl.constexpr = CONFIG.tiling.programs_per_row
    BLOCK_ROWS: tl.constexpr = CONFIG.tiling.block_rows
    SPAN_TILES: tl.constexpr = CONFIG.tiling.span_tiles
    first_tile = tl.program_id(0) % PROGRAMS_PER_ROW * SPAN_TILES if PROGRAMS_PER_ROW > 1 else 0
    split_index = (tl.program_id(0) // PROGRAMS_PER_ROW).to(scalars.row_count.dtype)
    index = unravel_index(split_index, row_shape + (scalars.split_count,))
    row_offset = tl.arange(0, BLOCK_ROWS).to(scalars.row_count.dtype)
    split_ptrs = _get_operand_pointers(base_ptrs, strides, index + (row_offset,))
    pdl_wait(CONFIG.arch)
    pdl_launch_dependents(CONFIG.arch)

    broadcast_parameters = _load_parameters(split_ptrs, row_offset >= 0, first_tile, SPAN_TILES, True, CONFIG)
    accumulators = ()
    for _ in tl.static_range(PARAMETER_COUNT * SPAN_TILES):
        accumulators += (tl.zeros((BLOCK_ROWS, CONFIG.tiling.tile_width), tl.float32),)
    for first_row in tl.range(
        split_index % scalars.split_count * BLOCK_ROWS,
        scalars.row_count,
        scalars.split_count * BLOCK_ROWS,
        num_stages=CONFIG.num_stages,
    ):
        ptrs = _get_operand_pointers(base_ptrs, strides, index + (first_row + row_offset,))
        row_mask = first_row + row_offset < scalars.row_count if BLOCK_ROWS > 1 else tl.full((1,), True, tl.int1)
        parameters = _merge_parameters(
            broadcast_parameters, _load_parameters(ptrs, row_mask, first_tile, SPAN_TILES, False, CONFIG)
        )
        terms = _compute_row_gradients(ptrs, row_mask, first_tile, parameters, scalars, CONFIG)
        grad_ptrs = _get_parameter_grad_pointers(ptrs)
        updated = ()
        for parameter in tl.static_range(PARAMETER_COUNT):
            for k in tl.static_range(SPAN_TILES):
                acc = accumulators[parameter * SPAN_TILES + k]
                if len(grad_ptrs[parameter]) > 0:
                    if CONFIG.is_broadcast[parameter]:
                        acc += terms[k][parameter]
                    else:
                        store_tile(grad_ptrs[parameter], row_mask, first_tile + k, terms[k][parameter], CONFIG)
                updated += (acc,)
        accumulators = updated

    partial_ptrs = _get_parameter_grad_pointers(split_ptrs)
    for parameter in tl.static_range(PARAMETER_COUNT):
        if len(partial_ptrs[parameter]) > 0 and CONFIG.is_broadcast[parameter]:
            for k in tl.static_range(SPAN_TILES):
                acc = accumulators[parameter * SPAN_TILES + k]
                store_tile(
                    partial_ptrs[parameter],
                    row_offset == 0,
                    first_tile + k,
                    acc if BLOCK_ROWS == 1 else _sum_over_rows(acc),
                    CONFIG,
                )


@triton.jit
def backward_means_kernel(
    base_ptrs: BackwardOperands,
    strides: BackwardOperands,
    row_shape: tl.tuple,
    scalars: BackwardScalars,
    CONFIG: tl.constexpr,
) -> None:
    """Store `mean(d_value)` and `mean(d_value * value)` in `averages`. The grid has one program per row."""
    row = tl.program_id(0).to(scalars.row_count.dtype) + tl.zeros((1,), scalars.row_count.dtype)
    ptrs = _get_operand_pointers(
        base_ptrs, strides, unravel_index(row // scalars.row_count, row_shape) + (row * 0, row % scalars.row_count)
    )
    row_mask = tl.full((1,), True, tl.int1)
    pdl_wait(CONFIG.arch)
    pdl_launch_dependents(CONFIG.arch)
    if CONFIG.stages.subtract_mean:
        tl.store(
            ptrs.averages.base_ptrs,
            compute_mean_of_terms(_compute_mean_terms, (ptrs, row_mask, scalars), False, 1, CONFIG),
            row_mask,
        )
    tl.store(
        ptrs.averages.base_ptrs + PROJECTION_INDEX,
        compute_mean_of_terms(_compute_projection_terms, (ptrs, row_mask, scalars), False, 1, CONFIG),
        row_mask,
    )


@triton.jit
def reduce_splits_kernel(base_ptrs: tl.tuple, split_count: tl.tensor, CONFIG: tl.constexpr) -> None:
    """Sum the partial parameter gradients over the splits.

    `base_ptrs` has two pointers per gradient: its `[outer_count, split_count, width]` partial sums, then its output.
    The grid is `outer_count * cdiv(width, block_columns)`. A program reduces `block_columns` columns of every gradient.
    """
    COLUMN_BLOCKS: tl.constexpr = (CONFIG.width + CONFIG.block_columns - 1) // CONFIG.block_columns
    outer_index = (tl.program_id(0) // COLUMN_BLOCKS).to(tl.int64)
    column = tl.program_id(0) % COLUMN_BLOCKS * CONFIG.block_columns + tl.arange(0, CONFIG.block_columns)
    pdl_wait(CONFIG.arch)
    pdl_launch_dependents(CONFIG.arch)
    for k in tl.static_range(CONFIG.gradient_count):
        acc = tl.zeros((CONFIG.block_splits, CONFIG.block_columns), tl.float32)
        for first_split in range(0, split_count, CONFIG.block_splits):
            split = first_split + tl.arange(0, CONFIG.block_splits)[:, None]
            partial_ptrs = base_ptrs[2 * k] + (outer_index * split_count + split) * CONFIG.width + column[None, :]
            acc += tl.load(partial_ptrs, (split < split_count) & (column < CONFIG.width)[None, :], 0.0)
        tl.store(base_ptrs[2 * k + 1] + outer_index * CONFIG.width + column, tl.sum(acc, 0), column < CONFIG.width)


@triton.jit
def _compute_row_gradients(
    ptrs: BackwardOperands,
    row_mask: tl.tensor,
    first_tile: tl.tensor,
    parameters: BackwardParameterSpans,
    scalars: BackwardScalars,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Store the input gradients. Return, for each tile, the rows' terms of the gradient of each of `PARAMETERS`."""
    SPAN_TILES: tl.constexpr = CONFIG.tiling.span_tiles
    state = _compute_intermediates(ptrs, row_mask, first_tile, SPAN_TILES, parameters, scalars, CONFIG)
    dh_span = load_span(ptrs.dh, row_mask, first_tile, SPAN_TILES, CONFIG)
    addend = load_span(ptrs.addend, row_mask, first_tile, SPAN_TILES, CONFIG)
    if CONFIG.stages.normalize:
        scale = _load_statistic(ptrs.statistics, SCALE_INDEX, row_mask)
        rstd = _load_statistic(ptrs.statistics, RSTD_INDEX, row_mask)
        if CONFIG.tiling.programs_per_row > 1:
            mean = _load_statistic(ptrs.averages, MEAN_GRAD_INDEX, row_mask)
            projection = _load_statistic(ptrs.averages, PROJECTION_INDEX, row_mask)
        else:
            mean = (
                stages.compute_span_mean(state.d_value, False, CONFIG)[:, None] if CONFIG.stages.subtract_mean else None
            )
            projection = stages.compute_span_mean(_multiply_spans(state.d_value, state.value), False, CONFIG)[:, None]
    terms = ()
    for k in tl.static_range(SPAN_TILES):
        dh = state.d_value[k]
        if CONFIG.stages.normalize:
            centered = dh - mean if CONFIG.stages.subtract_mean else dh
            dh = (centered - state.value[k] * projection) * rstd * scale
        if CONFIG.stages.activation is not None:
            dh *= compute_activation_grad(state.x[k], CONFIG.stages.activation)
        if len(dh_span) > 0:
            dh += upcast(dh_span[k], CONFIG.arch)
        if len(ptrs.d_x) > 0:
            store_tile(ptrs.d_x, row_mask, first_tile + k, dh, CONFIG)
        if len(ptrs.d_addend) > 0:
            store_tile(
                ptrs.d_addend,
                row_mask,
                first_tile + k,
                dh * upcast(parameters.gate[k], CONFIG.arch) if len(parameters.gate) > 0 else dh,
                CONFIG,
            )

        value = round_to_dtype(state.value[k], CONFIG.stages.round_to, CONFIG.arch)
        y = stages.apply_weight(value, parameters.weight, k, scalars.weight_offset, CONFIG)
        y = y + upcast(parameters.bias[k], CONFIG.arch) if len(parameters.bias) > 0 else y
        d_gate = dh * upcast(addend[k], CONFIG.arch) if len(addend) > 0 else dh
        terms += ((d_gate, state.d_affine[k] * value, state.d_affine[k], state.dy[k] * y, state.dy[k]),)
    return terms


@triton.jit
def _compute_intermediates(
    ptrs: BackwardOperands,
    row_mask: tl.tensor,
    first_tile: tl.tensor,
    SPAN_TILES: tl.constexpr,
    parameters: BackwardParameterSpans,
    scalars: BackwardScalars,
    CONFIG: tl.constexpr,
) -> BackwardIntermediates:
    """Recompute the forward value, and backpropagate dy through the modulation and the weight."""
    dy = [upcast(tile, CONFIG.arch) for tile in load_span(ptrs.dy, row_mask, first_tile, SPAN_TILES, CONFIG)]
    x = [upcast(tile, CONFIG.arch) for tile in load_span(ptrs.x, row_mask, first_tile, SPAN_TILES, CONFIG)]
    value = x
    if CONFIG.stages.normalize:
        scale = _load_statistic(ptrs.statistics, SCALE_INDEX, row_mask)
        rstd = _load_statistic(ptrs.statistics, RSTD_INDEX, row_mask)
        value = [tile * scale for tile in value]
        if CONFIG.stages.subtract_mean:
            pivot = _load_statistic(ptrs.statistics, PIVOT_INDEX, row_mask)
            mean = _load_statistic(ptrs.statistics, MEAN_INDEX, row_mask)
            value = [tile - pivot - mean for tile in value]
        value = [tile * rstd for tile in value]
    if CONFIG.stages.activation is not None:
        value = [apply_activation(tile, CONFIG.stages.activation) for tile in value]
    d_affine, d_value = dy, ()
    if len(parameters.mod_scale) > 0:
        d_affine = _multiply_spans(dy, [1.0 + upcast(tile, CONFIG.arch) for tile in parameters.mod_scale])
    for k in tl.static_range(SPAN_TILES):
        d_value += (stages.apply_weight(d_affine[k], parameters.weight, k, scalars.weight_offset, CONFIG),)
    return BackwardIntermediates(dy, x, value, d_affine, d_value)


@triton.jit
def _stream_intermediates(
    term_args: tl.tuple, first_tile: tl.tensor, SPAN_TILES: tl.constexpr, CONFIG: tl.constexpr
) -> BackwardIntermediates:
    ptrs, row_mask, scalars = term_args
    parameters = _merge_parameters(
        _load_parameters(ptrs, row_mask, first_tile, SPAN_TILES, True, CONFIG),
        _load_parameters(ptrs, row_mask, first_tile, SPAN_TILES, False, CONFIG),
    )
    return _compute_intermediates(ptrs, row_mask, first_tile, SPAN_TILES, parameters, scalars, CONFIG)


@triton.jit
def _compute_mean_terms(
    term_args: tl.tuple, first_tile: tl.tensor, SPAN_TILES: tl.constexpr, CONFIG: tl.constexpr
) -> Span:
    return _stream_intermediates(term_args, first_tile, SPAN_TILES, CONFIG).d_value


@triton.jit
def _compute_projection_terms(
    term_args: tl.tuple, first_tile: tl.tensor, SPAN_TILES: tl.constexpr, CONFIG: tl.constexpr
) -> Span:
    intermediates = _stream_intermediates(term_args, first_tile, SPAN_TILES, CONFIG)
    return _multiply_spans(intermediates.d_value, intermediates.value)


@triton.jit
def _load_parameters(
    ptrs: BackwardOperands,
    row_mask: tl.tensor,
    first_tile: tl.tensor,
    SPAN_TILES: tl.constexpr,
    BROADCAST: tl.constexpr,
    CONFIG: tl.constexpr,
) -> BackwardParameterSpans:
    """Load the parameters that are broadcast along the reduced dimension if `BROADCAST`, and the others if not."""
    return BackwardParameterSpans(
        load_span(ptrs.gate if CONFIG.is_broadcast.gate == BROADCAST else (), row_mask, first_tile, SPAN_TILES, CONFIG),
        load_span(
            ptrs.weight if CONFIG.is_broadcast.weight == BROADCAST else (), row_mask, first_tile, SPAN_TILES, CONFIG
        ),
        load_span(ptrs.bias if CONFIG.is_broadcast.bias == BROADCAST else (), row_mask, first_tile, SPAN_TILES, CONFIG),
        load_span(
            ptrs.mod_scale if CONFIG.is_broadcast.mod_scale == BROADCAST else (),
            row_mask,
            first_tile,
            SPAN_TILES,
            CONFIG,
        ),
    )


@triton.jit
def _merge_parameters(a: BackwardParameterSpans, b: BackwardParameterSpans) -> BackwardParameterSpans:
    """Combine two results of `_load_parameters`. Each span is empty in at least one of them."""
    return BackwardParameterSpans(a.gate + b.gate, a.weight + b.weight, a.bias + b.bias, a.mod_scale + b.mod_scale)


@triton.jit
def _get_operand_pointers(base_ptrs: BackwardOperands, strides: BackwardOperands, index: tl.tuple) -> BackwardOperands:
    return BackwardOperands(
        get_row_pointers(base_ptrs.x, strides.x, index),
        get_row_pointers(base_ptrs.statistics, strides.statistics, index),
        get_row_pointers(base_ptrs.dy, strides.dy, index),
        get_row_pointers(base_ptrs.dh, strides.dh, index),
        get_row_pointers(base_ptrs.addend, strides.addend, index),
        get_row_pointers(base_ptrs.gate, strides.gate, index),
        get_row_pointers(base_ptrs.weight, strides.weight, index),
        get_row_pointers(base_ptrs.bias, strides.bias, index),
        get_row_pointers(base_ptrs.mod_scale, strides.mod_scale, index),
        get_row_pointers(base_ptrs.mod_shift, strides.mod_shift, index),
        get_row_pointers(base_ptrs.d_x, strides.d_x, index),
        get_row_pointers(base_ptrs.d_addend, strides.d_addend, index),
        get_row_pointers(base_ptrs.d_gate, strides.d_gate, index),
        get_row_pointers(base_ptrs.d_weight, strides.d_weight, index),
        get_row_pointers(base_ptrs.d_bias, strides.d_bias, index),
        get_row_pointers(base_ptrs.d_mod_scale, strides.d_mod_scale, index),
        get_row_pointers(base_ptrs.d_mod_shift, strides.d_mod_shift, index),
        get_row_pointers(base_ptrs.averages, strides.averages, index),
    )


@triton.jit
def _get_parameter_grad_pointers(ptrs: BackwardOperands) -> tl.tuple:
    return ptrs.d_gate, ptrs.d_weight, ptrs.d_bias, ptrs.d_mod_scale, ptrs.d_mod_shift


@triton.jit
def _load_statistic(row_ptrs: RowPointers, INDEX: tl.constexpr, row_mask: tl.tensor) -> tl.tensor:
    return tl.load(row_ptrs.base_ptrs + INDEX, row_mask, other=0.0)[:, None]


@triton.jit
def _multiply_spans(left: Span, right: Span) -> Span:
    products = ()
    for k in tl.static_range(len(left)):
        products += (left[k] * right[k],)
    return products


@triton.jit
def _sum_over_rows(acc: tl.tensor) -> tl.tensor:
    return tl.broadcast_to(tl.sum(acc, 0)[None, :], acc.shape)
