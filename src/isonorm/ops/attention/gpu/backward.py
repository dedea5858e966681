"""The kernels of attention's backward pass, for any GPU and dtype. `backward_problem` has the formulas.

One program sums each gradient element, so there are no atomics, and both kernels compute the scores. A masked pair adds
an exact zero. Blocks of keys are counted from the origin, and a block's tiles of queries from the first that sees it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from isonorm.backends.gpu.arch import pdl_launch_dependents, pdl_wait
from isonorm.backends.gpu.memory import downcast
from isonorm.ops.attention.backward_problem import BackwardOperands
from isonorm.ops.attention.gpu import backward_schedule, schedule, softmax
from isonorm.ops.attention.gpu.schedule import AttentionScalars
from isonorm.ops.attention.gpu.softmax import LN_2, LOG2_E, ScoreFactors

MAX_THREADS = tl.constexpr(256)  # of a program, and at least twice the rows of a step


class Rows(NamedTuple):
    """Rows of q, k, v, out or one of their gradients."""

    ptrs: tl.tensor  # to each row's first channel
    channel_stride: tl.tensor
    mask: tl.tensor  # other rows are read as zeros and are not written


@triton.jit
def query_gradient_kernel(
    ptrs: BackwardOperands,
    strides: BackwardOperands,
    scalars: AttentionScalars,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Grid: (tiles of rows x KV heads, slices of channels). A program computes delta and a slice of d_q for a tile."""
    pdl_wait(CONFIG)
    pdl_launch_dependents(CONFIG)
    work, sequence = backward_schedule.find_query_tile(ptrs, strides, scalars, CONFIG)
    if work.first_row >= 0:
        tile_rows, columns = tl.arange(0, CONFIG.tile_rows), tl.arange(0, CONFIG.block)
        rows = work.first_row + tile_rows
        starts, ends, keys = schedule.load_key_ranges(ptrs, strides, scalars, work, sequence, tile_rows, CONFIG)
        exists = rows < work.row_count
        q_rows = Rows(schedule.get_row_ptrs(ptrs.q, strides.q, work, rows, CONFIG), strides.q[3], exists)
        out_rows = Rows(schedule.get_row_ptrs(ptrs.out, strides.out, work, rows, CONFIG), strides.out[3], exists)
        d_out_ptrs = schedule.get_row_ptrs(ptrs.d_out, strides.d_out, work, rows, CONFIG)
        d_out_rows = Rows(d_out_ptrs, strides.d_out[3], exists)
        q = _load_slice(q_rows, tl.program_id(1), CONFIG.head_dim, TILING.head_tile, TILING)
        d_out = _load_slice(d_out_rows, tl.program_id(1), CONFIG.value_dim, TILING.value_tile, TILING)
        delta = tl.where(starts < ends, _compute_delta(out_rows, d_out_rows, d_out, CONFIG, TILING), 0.0)
        delta_ptrs = schedule.get_row_ptrs(ptrs.delta, strides.delta, work, rows, CONFIG)
        tl.store(delta_ptrs, delta, rows < tl.where(tl.program_id(1) == 0, work.row_count, 0))

        if TILING.computes_d_q:
            lse = tl.load(schedule.get_row_ptrs(ptrs.lse, strides.lse, work, rows, CONFIG), exists, 0.0)
            factors = softmax.load_factors(ptrs, strides, scalars, work.kv_head)
            v_scale = softmax.load_scale(ptrs.v_scale, strides.v_scale, scalars.v_factor, work.kv_head)
            d_q = tl.zeros((CONFIG.tile_rows, TILING.head_tile), tl.float32)
            for step in range(tl.maximum(keys.block_count, 1)):  # see `key_value_gradient_kernel`
                start = keys.block_start + step * CONFIG.block
                key = start + columns
                outer, position, valid, _ = schedule.locate_keys(
                    ptrs, strides, scalars, work, sequence, keys, key, CONFIG
                )
                k_rows = _get_rows(ptrs.k, strides.k, outer, work.kv_head, position, valid)
                v_rows = _get_rows(ptrs.v, strides.v, outer, work.kv_head, position, valid)
                k = _load_slice(k_rows, tl.program_id(1), CONFIG.head_dim, TILING.head_tile, TILING)
                v = _load_slice(v_rows, tl.program_id(1), CONFIG.value_dim, TILING.value_tile, TILING)
                k, v = softmax.decode_keys(k, q.dtype, CONFIG), softmax.decode_keys(v, q.dtype, CONFIG)
                scores = _multiply_rows(q_rows, q, k_rows, k, CONFIG.head_dim, CONFIG, TILING)
                d_weights = _multiply_rows(d_out_rows, d_out, v_rows, v, CONFIG.value_dim, CONFIG, TILING)
                if CONFIG.kv_format is not None:
                    d_weights *= v_scale
                if CONFIG.softcap:
                    scores = softmax.tanh(scores * factors.softcap)
                if (start < keys.unmasked_start) | (start + CONFIG.block > keys.unmasked_end):
                    visible = _is_column_in_range(columns[None, :], (starts - start)[:, None], (ends - start)[:, None])
                    scores = tl.where(visible, scores, float("-inf"))
                    if CONFIG.start_per_query or CONFIG.end_per_query:
                        d_weights = tl.where(visible, d_weights, 0.0)
                weights = _compute_weights(scores, lse[:, None], factors)
                d_scores = _compute_score_gradients(scores, weights, d_weights, delta[:, None], CONFIG)
                if CONFIG.start_per_query or CONFIG.end_per_query:
                    # A key between two queries' ranges is loaded, and a factor of zero would not cancel its NaN.
                    k = tl.where(tl.abs(k) < float("inf"), k, tl.zeros_like(k))
                d_q = tl.dot(d_scores.to(q.dtype), k, d_q, CONFIG.precision)
            d_q = tl.where((starts < ends)[:, None], d_q * _get_score_scale(factors, CONFIG), 0.0)
            d_q_rows = Rows(schedule.get_row_ptrs(ptrs.d_q, strides.d_q, work, rows, CONFIG), strides.d_q[3], exists)
            _store_slice(d_q_rows, d_q, CONFIG.head_dim, CONFIG, TILING)


@triton.jit
def key_value_gradient_kernel(
    ptrs: BackwardOperands,
    strides: BackwardOperands,
    scalars: AttentionScalars,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Grid: (blocks of keys x KV heads, slices of channels). A program computes a slice of d_k and d_v for a block.

    It visits each head of the group for each tile of the queries that see the block. The last tile comes first, so that
    the programs of a causal sequence read the same rows at about the same time, and find them in L2.
    """
    pdl_wait(CONFIG)
    pdl_launch_dependents(CONFIG)
    block, sequence = backward_schedule.find_key_block(ptrs, strides, scalars, CONFIG)
    if block.start < block.stored_count:
        key, columns = block.start + tl.arange(0, CONFIG.block), tl.arange(0, CONFIG.tile_rows)
        position, in_bounds = block.key_offset + key, (key >= block.first) & (key < block.last)
        k_rows = _get_rows(ptrs.k, strides.k, block.sequence, block.kv_head, position, in_bounds)
        v_rows = _get_rows(ptrs.v, strides.v, block.sequence, block.kv_head, position, in_bounds)
        k = _load_slice(k_rows, tl.program_id(1), CONFIG.head_dim, TILING.head_tile, TILING)
        v = _load_slice(v_rows, tl.program_id(1), CONFIG.value_dim, TILING.value_tile, TILING)
        factors = softmax.load_factors(ptrs, strides, scalars, block.kv_head)
        queries = backward_schedule.find_queries(ptrs, strides, scalars, block, sequence, CONFIG)

        d_k = tl.zeros((CONFIG.block, TILING.head_tile), tl.float32)
        d_v = tl.zeros((CONFIG.block, TILING.value_tile), tl.float32)
        tile_count = tl.cdiv(queries.last - queries.first, CONFIG.tile_rows)
        last_start = queries.first + tl.maximum(tile_count - 1, 0) * CONFIG.tile_rows
        # If the loop could be skipped, ptxas would serialize its wgmma instructions. An empty range takes one step.
        for step in range(tl.maximum(tile_count * CONFIG.group_size, 1)):
            start = last_start - step // CONFIG.group_size * CONFIG.tile_rows
            head, token = block.kv_head * CONFIG.group_size + step % CONFIG.group_size, sequence.query_offset + start
            valid = columns < queries.last - start
            if CONFIG.start_per_query or CONFIG.end_per_query:
                bounds = backward_schedule.load_query_bounds(
                    ptrs, strides, scalars, block, sequence, start + columns, CONFIG
                )
                valid = bounds[0] < bounds[1]
            q_rows = _get_tile_rows(ptrs.q, strides.q, block.sequence, head, token, valid)
            d_out_rows = _get_tile_rows(ptrs.d_out, strides.d_out, block.sequence, head, token, valid)
            q = _load_slice(q_rows, tl.program_id(1), CONFIG.head_dim, TILING.head_tile, TILING)
            d_out = _load_slice(d_out_rows, tl.program_id(1), CONFIG.value_dim, TILING.value_tile, TILING)

            scores = _multiply_rows(k_rows, k, q_rows, q, CONFIG.head_dim, CONFIG, TILING)
            d_weights = tl.zeros_like(scores)
            if TILING.computes_d_k:
                d_weights = _multiply_rows(v_rows, v, d_out_rows, d_out, CONFIG.value_dim, CONFIG, TILING)
            if CONFIG.softcap:
                scores = softmax.tanh(scores * factors.softcap)
            # Rows of zeros after the last query add zeros, so they need no mask.
            if (start < queries.unmasked_start) | (start + CONFIG.tile_rows > queries.unmasked_end):
                if CONFIG.start_per_query or CONFIG.end_per_query:
                    starts, ends = backward_schedule.load_query_bounds(
                        ptrs, strides, scalars, block, sequence, start + columns, CONFIG
                    )
                    visible = (key[:, None] >= starts[None, :]) & (key[:, None] < ends[None, :])
                    scores, d_weights = tl.where(visible, scores, float("-inf")), tl.where(visible, d_weights, 0.0)
                elif CONFIG.causal:
                    first, last = backward_schedule.get_causal_queries(sequence, key, key + 1, scalars, CONFIG)
                    visible = _is_column_in_range(columns[None, :], (first - start)[:, None], (last - start)[:, None])
                    scores = tl.where(visible, scores, float("-inf"))
            lse, delta = _load_statistics(ptrs, strides, block.sequence, head, token, valid)
            weights = _compute_weights(scores, lse[None, :], factors)
            if TILING.computes_d_v:
                d_v = tl.dot(weights.to(q.dtype), d_out, d_v, CONFIG.precision)
            if TILING.computes_d_k:
                d_scores = _compute_score_gradients(scores, weights, d_weights, delta[None, :], CONFIG)
                d_k = tl.dot(d_scores.to(q.dtype), q, d_k, CONFIG.precision)

        stored = (key >= 0) & (key < block.stored_count)
        if TILING.computes_d_k:
            d_k = tl.where(in_bounds[:, None], d_k * _get_score_scale(factors, CONFIG), 0.0)
            d_k_rows = _get_rows(ptrs.d_k, strides.d_k, block.sequence, block.kv_head, position, stored)
            _store_slice(d_k_rows, d_k, CONFIG.head_dim, CONFIG, TILING)
        if TILING.computes_d_v:
            d_v_rows = _get_rows(ptrs.d_v, strides.d_v, block.sequence, block.kv_head, position, stored)
            _store_slice(d_v_rows, tl.where(in_bounds[:, None], d_v, 0.0), CONFIG.value_dim, CONFIG, TILING)


@triton.jit
def _compute_weights(scores: tl.tensor, lse: tl.tensor, factors: ScoreFactors) -> tl.tensor:
    return tl.exp2(tl.fma(scores, factors.exponent, lse * -LOG2_E))


@triton.jit
def _compute_score_gradients(
    scores: tl.tensor, weights: tl.tensor, d_weights: tl.tensor, delta: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Without the factor of `_get_score_scale`. With a soft cap, `scores` are results of tanh, or -inf if masked."""
    d_scores = weights * (d_weights - delta)
    if CONFIG.softcap:
        d_scores *= tl.maximum(tl.fma(scores, -scores, 1.0), 0.0)
    return d_scores


@triton.jit
def _get_score_scale(factors: ScoreFactors, CONFIG: tl.constexpr) -> tl.tensor:
    """The softmax scale, times k's scale for FP8."""
    return factors.exponent * LN_2 * factors.softcap if CONFIG.softcap else factors.exponent * LN_2


@triton.jit
def _compute_delta(
    out_rows: Rows, d_out_rows: Rows, d_out: tl.tensor, CONFIG: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """Only adjacent pairs are added, so the bits do not depend on the layout, which follows the strides."""
    products = tl.zeros(d_out.shape, tl.float32)
    for index in tl.static_range(TILING.slices):
        if TILING.slices > 1:
            d_out = _load_slice(d_out_rows, index, CONFIG.value_dim, TILING.value_tile, TILING)
        out = _load_slice(out_rows, index, CONFIG.value_dim, TILING.value_tile, TILING)
        products = tl.fma(out.to(tl.float32), d_out.to(tl.float32), products)
    for _ in tl.static_range(8):
        if products.shape[1] > 2:
            products = tl.sum(tl.reshape(products, (products.shape[0], products.shape[1] // 2, 2)), 2)
    return tl.sum(products, 1)


@triton.jit
def _load_statistics(
    ptrs: BackwardOperands,
    strides: BackwardOperands,
    sequence: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    mask: tl.tensor,
) -> tl.tuple:
    """Load lse and delta for the columns of a tile of scores.

    Triton gives a load with fewer elements than threads the layout of its user, in which each thread would hold the
    addresses of 16 columns. So one load takes both, and is padded with masked elements. Splits drop the padding,
    because they compile to plain reads of shared memory, where a sum would need barriers.
    """
    offsets, lanes = tl.arange(0, mask.shape[0]), tl.arange(0, MAX_THREADS // mask.shape[0])[None, :]
    lse_ptrs = _get_tile_ptrs(ptrs.lse, strides.lse, sequence, head, token, offsets)
    delta_ptrs = _get_tile_ptrs(ptrs.delta, strides.delta, sequence, head, token, offsets)
    values = tl.load(tl.where(lanes == 0, lse_ptrs[:, None], delta_ptrs[:, None]), mask[:, None] & (lanes < 2), 0.0)
    for _ in tl.static_range(4):
        if values.shape[1] > 2:
            halves = tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2))
            values = tl.split(tl.permute(halves, (0, 2, 1)))[0]
    return tl.split(values)


@triton.jit
def _multiply_rows(
    a_rows: Rows,
    a: tl.tensor,
    b_rows: Rows,
    b: tl.tensor,
    DIM: tl.constexpr,
    CONFIG: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """The dot product of each row of `a_rows` with each of `b_rows`. `a` and `b` are their slices in this program."""
    if TILING.slices == 1:
        products = tl.dot(a, b.T, None, CONFIG.precision)
    else:
        products = tl.zeros((a.shape[0], b.shape[0]), tl.float32)
        for index in tl.range(0, (DIM + a.shape[1] - 1) // a.shape[1], num_stages=1):
            a_slice = _load_slice(a_rows, index, DIM, a.shape[1], TILING)
            b_slice = softmax.decode_keys(_load_slice(b_rows, index, DIM, a.shape[1], TILING), a.dtype, CONFIG)
            products = tl.dot(a_slice, b_slice.T, products, CONFIG.precision)
    return products


@triton.jit
def _is_column_in_range(columns: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """In a thread's registers `columns & ~7` is an immediate, so no register holds a column index."""
    return (((columns & 7) - start) + (columns & ~7)).to(tl.uint32) < tl.maximum(end - start, 0).to(tl.uint32)


@triton.jit
def _get_rows(
    ptr: tl.tensor, strides: tl.tuple, outer: tl.tensor, head: tl.tensor, position: tl.tensor, mask: tl.tensor
) -> Rows:
    return Rows(ptr + head * strides[1] + outer * strides[0] + position * strides[2], strides[3], mask)


@triton.jit
def _get_tile_ptrs(
    ptr: tl.tensor, strides: tl.tuple, sequence: tl.tensor, head: tl.tensor, token: tl.tensor, offsets: tl.tensor
) -> tl.tensor:
    """Pointers to the tokens at `token + offsets`. Only a scalar changes from one tile to the next."""
    return ptr + (sequence * strides[0] + head * strides[1] + token * strides[2]) + offsets * strides[2]


@triton.jit
def _get_tile_rows(
    ptr: tl.tensor, strides: tl.tuple, sequence: tl.tensor, head: tl.tensor, token: tl.tensor, mask: tl.tensor
) -> Rows:
    return Rows(_get_tile_ptrs(ptr, strides, sequence, head, token, tl.arange(0, mask.shape[0])), strides[3], mask)


@triton.jit
def _locate_slice(
    rows: Rows, index: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr, TILING: tl.constexpr
) -> tl.tuple:
    """The pointers and the mask of slice `index`, which has `WIDTH` of a row's `DIM` channels."""
    channels = tl.arange(0, WIDTH)
    if TILING.slices > 1:
        channels += index * WIDTH
    return rows.ptrs[:, None] + (channels * rows.channel_stride)[None, :], rows.mask[:, None] & (channels < DIM)[
        None, :
    ]


@triton.jit
def _load_slice(
    rows: Rows, index: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    slice_ptrs, mask = _locate_slice(rows, index, DIM, WIDTH, TILING)
    return tl.load(slice_ptrs, mask, 0)


@triton.jit
def _store_slice(rows: Rows, values: tl.tensor, DIM: tl.constexpr, CONFIG: tl.constexpr, TILING: tl.constexpr) -> None:
    slice_ptrs, mask = _locate_slice(rows, tl.program_id(1), DIM, values.shape[1], TILING)
    # Adding zero gives a zero sum one sign, however many masked pairs went into it.
    tl.store(slice_ptrs, downcast(values + 0.0, slice_ptrs.dtype.element_ty, CONFIG), mask)
