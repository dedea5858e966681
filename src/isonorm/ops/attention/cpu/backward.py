"""The kernels of attention's backward pass. `backward_problem` has the formulas.

One work item sums each gradient element, in one chain of FMAs over keys or over rows, so both kernels compute the
scores. A masked pair adds an exact zero, so the tiles, the padding and the thread count change no bit.
"""

from typing import Any

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.fp_env import enter_ieee_mode, restore_fp_mode
from isonorm.backends.cpu.jit import KernelFn, inline_jit
from isonorm.backends.cpu.simd import LANES, ONE, ZERO, load_float32, offset_pointer, splat, store_float32
from isonorm.backends.cpu.workspace import define_workspace
from isonorm.ops.attention.cpu import addressing, packing, schedule, softmax
from isonorm.ops.attention.cpu.addressing import (
    D_K,
    D_OUT,
    D_Q,
    D_V,
    DELTA,
    K_SCALE,
    LSE,
    MAX_PITCH,
    OUT,
    V_SCALE,
    VECTOR_BYTES,
    K,
    Q,
    Sequence,
    Tile,
    V,
    get_pitch,
    get_row_address,
    get_row_scalar,
    load_head_value,
)
from isonorm.ops.attention.cpu.microkernel import GRANULE, KEY_PITCH, accumulate_transposed, multiply_buffers
from isonorm.ops.attention.cpu.packing import NAN, round_to_granule
from isonorm.ops.attention.cpu.schedule import CHUNK_ROWS, MAX_TILE_ROWS
from isonorm.ops.attention.problem import MAX_HEAD_DIM

_KEY_PASS_ROWS = 2 * CHUNK_ROWS  # rows that are added to d_k and d_v at once

_acquire_buffers = define_workspace(
    key_ranges=16 * MAX_TILE_ROWS,
    statistics=8 * MAX_TILE_ROWS,  # each row's lse and delta
    key_table=8 * 2 * LANES,  # with the next block, for prefetching
    value_table=8 * 2 * LANES,
    poison=VECTOR_BYTES,
    weights=_KEY_PASS_ROWS * KEY_PITCH,
    d_scores=_KEY_PASS_ROWS * KEY_PITCH,
    transposed_keys=MAX_HEAD_DIM * KEY_PITCH,
    transposed_values=MAX_HEAD_DIM * KEY_PITCH,
    keys=LANES * MAX_PITCH,  # also the staging buffer for other rows
    queries=MAX_TILE_ROWS * MAX_PITCH,
    d_outs=MAX_TILE_ROWS * MAX_PITCH,
    acc=MAX_TILE_ROWS * MAX_PITCH,  # d_q or d_k
    d_values=LANES * MAX_PITCH,
)


def make_query_gradient_kernel() -> KernelFn:
    """Return the kernel for delta and d_q. A work item is a tile of rows, as in the forward kernel."""
    return _make_kernel(schedule.choose_tiles, _compute_query_gradients)


def make_key_gradient_kernel() -> KernelFn:
    """Return the kernel for d_k and d_v, which reads delta. A work item is a block of one KV head's keys."""
    return _make_kernel(_choose_key_blocks, _compute_key_gradients)


def _make_kernel(choose_parts: Any, run_item: Any) -> KernelFn:
    """`choose_parts` returns the size and the number of a sequence's parts, and `run_item` computes one."""

    def kernel(begin: int, end: int, context: Any) -> None:
        args = addressing.read_kernel_args(context)
        buffers = _acquire_buffers(args)
        if args.out_of_memory:
            return
        mode, item, first_item = enter_ieee_mode(), schedule.claim_item(context), 0
        max_item_cost = schedule.compute_max_item_cost(args)
        for index in range(addressing.count_sequences(args)):
            sequence = addressing.load_sequence(args, index)
            part_size, part_count = choose_parts(args, sequence, max_item_cost)
            while item < first_item + part_count * args.kv_heads:
                kv_head, part = divmod(item - first_item, part_count)
                run_item(args, buffers, sequence, kv_head, part, part_size, part_count)
                item = schedule.claim_item(context)
            first_item += part_count * args.kv_heads
        restore_fp_mode(mode)

    return kernel


@inline_jit
def _compute_query_gradients(
    args: Any, buffers: Any, sequence: Sequence, kv_head: int, part: int, tile_rows: int, tile_count: int
) -> None:
    first_row, pitch = (tile_count - 1 - part) * tile_rows, get_pitch(args.head_dim)  # the longest tiles come first
    tile = addressing.load_tile(args, sequence, kv_head, first_row, tile_rows, buffers.key_ranges)
    key_ranges = simd.as_int64_pointer(buffers.key_ranges)
    for index in range(tile.row_count):
        row, delta = tile.first_row + index, ZERO
        if key_ranges[2 * index] < key_ranges[2 * index + 1]:
            delta = _compute_delta(args, buffers, tile, row)
        get_row_scalar(args, DELTA, sequence, kv_head, row)[0] = delta
    if not args.dtypes[D_Q]:
        return
    for index in range(tile.row_count):
        _load_row_operands(args, buffers, tile, tile.first_row + index, index)
    _zero_rows(buffers.acc, tile.row_count, args.head_dim)
    first_block = addressing.align_key(sequence, tile.key_start, LANES)
    for start in range(first_block, tile.key_end if tile.key_start < tile.key_end else first_block, LANES):
        lanes = _load_block(args, buffers, tile, start)
        # A key that is not finite reaches the rows that see it through their scores, so `poison` is not needed.
        packing.load_finite_block(buffers.keys, buffers.poison, args, K, buffers.key_table, lanes, args.head_dim)
        for first_row in range(0, tile.row_count, CHUNK_ROWS):
            row_count = min(tile.row_count - first_row, CHUNK_ROWS)
            bounds = simd.as_int64_pointer(offset_pointer(buffers.key_ranges, 16 * first_row))
            first, last = packing.get_lane_range(*addressing.merge_key_ranges(bounds, row_count), start)
            if first < last:
                _compute_score_gradients(args, buffers, kv_head, start, (first, last), first_row, row_count)
                acc, keys = offset_pointer(buffers.acc, first_row * pitch), offset_pointer(buffers.keys, first * pitch)
                d_scores = offset_pointer(buffers.d_scores, 4 * first)
                shape = row_count, round_to_granule(args.head_dim), last - first
                multiply_buffers(acc, pitch, d_scores, KEY_PITCH, keys, pitch, *shape, True)
    factor = args.scale * load_head_value(args, K_SCALE, kv_head, args.k_factor)
    for index in range(tile.row_count):
        address = get_row_address(args, D_Q, sequence, kv_head, tile.first_row + index)
        packing.store_row(args, D_Q, address, args.head_dim, offset_pointer(buffers.acc, index * pitch), factor)


@inline_jit
def _compute_delta(args: Any, buffers: Any, tile: Tile, row: int) -> Any:
    for operand, target in ((OUT, buffers.keys), (D_OUT, buffers.d_outs)):
        address = get_row_address(args, operand, tile.sequence, tile.kv_head, row)
        packing.load_row(target, args, operand, address, args.value_dim)
    total = splat(ZERO)
    for offset in range(0, 4 * args.value_dim, VECTOR_BYTES):
        out, d_out = offset_pointer(buffers.keys, offset), offset_pointer(buffers.d_outs, offset)
        total = simd.fma(load_float32(out), load_float32(d_out), total)
    return simd.reduce_pairwise(total)


@inline_jit
def _choose_key_blocks(args: Any, sequence: Sequence, max_item_cost: float) -> tuple[int, int]:
    """The blocks cover all keys that have memory, whether or not a query sees them."""
    return LANES, (sequence.key_limit - addressing.align_key(sequence, 0, LANES) + LANES - 1) // LANES


@inline_jit
def _compute_key_gradients(
    args: Any, buffers: Any, sequence: Sequence, kv_head: int, part: int, block_size: int, block_count: int
) -> None:
    start = addressing.align_key(sequence, 0, LANES) + part * block_size
    tile = Tile(sequence, kv_head, 0, 0, max(start, 0), min(start + LANES, sequence.key_limit))
    lanes, key_ranges = _load_block(args, buffers, tile, start), simd.as_int64_pointer(buffers.key_ranges)
    _zero_rows(buffers.acc, LANES, args.head_dim)
    _zero_rows(buffers.d_values, LANES, args.value_dim)
    first_query, last_query = 0, sequence.query_count
    if args.causal:
        offset = addressing.get_causal_offset(args, sequence)
        first_query, last_query = max(tile.key_start - offset, 0), min(tile.key_end + args.window - offset, last_query)
    row_count = 0  # of the gathered rows: those that see a key of the block
    for query in range(first_query, last_query):
        key_start, key_end = addressing.get_key_range(args, sequence, query)
        if max(key_start, tile.key_start) < min(key_end, tile.key_end):
            for row in range(query * args.group_size, (query + 1) * args.group_size):
                if row_count == _KEY_PASS_ROWS:
                    _accumulate_key_gradients(args, buffers, kv_head, start, lanes, row_count)
                    row_count = 0
                key_ranges[2 * row_count], key_ranges[2 * row_count + 1] = key_start, key_end
                _load_row_operands(args, buffers, tile, row, row_count)
                row_count += 1
    if row_count:
        _accumulate_key_gradients(args, buffers, kv_head, start, lanes, row_count)
    for operand, acc, width, factor in (
        (D_K, buffers.acc, args.head_dim, args.scale),
        (D_V, buffers.d_values, args.value_dim, ONE),
    ):
        for lane in range(lanes[0], lanes[1] if args.dtypes[operand] else 0):
            position = sequence.key_offset + start + lane
            address = addressing.get_address(args, operand, sequence.batch_index, kv_head, position)
            packing.store_row(args, operand, address, width, offset_pointer(acc, lane * get_pitch(width)), factor)


@inline_jit
def _accumulate_key_gradients(
    args: Any, buffers: Any, kv_head: int, start: int, lanes: tuple[int, int], row_count: int
) -> None:
    _compute_score_gradients(args, buffers, kv_head, start, lanes, 0, row_count)
    for operand, acc, left, right, width in (
        (D_K, buffers.acc, buffers.d_scores, buffers.queries, args.head_dim),
        (D_V, buffers.d_values, buffers.weights, buffers.d_outs, args.value_dim),
    ):
        if args.dtypes[operand]:
            pitch, shape = get_pitch(width), (lanes[1] - lanes[0], round_to_granule(width), row_count)
            out, transposed = offset_pointer(acc, lanes[0] * pitch), offset_pointer(left, 4 * lanes[0])
            accumulate_transposed(out, transposed, right, pitch, *shape)


@inline_jit
def _zero_rows(buffer: Any, row_count: int, width: int) -> None:
    for row in range(row_count):
        for offset in range(0, 4 * width, VECTOR_BYTES):
            simd.store_zeros(offset_pointer(buffer, row * get_pitch(width) + offset))


@inline_jit
def _load_row_operands(args: Any, buffers: Any, tile: Tile, row: int, index: int) -> None:
    """Load a row's q, d_out, lse and delta to position `index` of the buffers. lse is NaN unless both are finite."""
    lse = get_row_scalar(args, LSE, tile.sequence, tile.kv_head, row)[0]
    for operand, buffer, width in ((Q, buffers.queries, args.head_dim), (D_OUT, buffers.d_outs, args.value_dim)):
        address = get_row_address(args, operand, tile.sequence, tile.kv_head, row)
        target = offset_pointer(buffer, index * get_pitch(width))
        if simd.reduce_max_magnitude_bits(packing.load_row(target, args, operand, address, width)):
            packing.remove_nonfinite(target, width)
            lse = NAN
    statistics = simd.as_float32_pointer(buffers.statistics)
    statistics[2 * index] = lse
    statistics[2 * index + 1] = get_row_scalar(args, DELTA, tile.sequence, tile.kv_head, row)[0]


@inline_jit
def _load_block(args: Any, buffers: Any, tile: Tile, start: int) -> tuple[int, int]:
    """Transpose k and v for the block of keys from `start` on, and return its lanes in the tile's range."""
    all_exist = addressing.locate_blocks(args, tile, start, 2, buffers.key_table, buffers.value_table)
    lanes = packing.get_lane_range(tile.key_start, tile.key_end, start)
    for operand, target, table, width in (
        (K, buffers.transposed_keys, buffers.key_table, args.head_dim),
        (V, buffers.transposed_values, buffers.value_table, args.value_dim),
    ):
        in_place = all_exist and packing.is_readable_in_place(args, operand, width)
        packing.load_transposed_block(target, buffers.keys, args, operand, table, lanes, width, in_place)
    return lanes


@inline_jit
def _compute_score_gradients(
    args: Any, buffers: Any, kv_head: int, start: int, lanes: tuple[int, int], first_row: int, row_count: int
) -> None:
    """Write p to `buffers.weights` and ds to `buffers.d_scores`, for `lanes` of the block and a range of rows."""
    lane = lanes[0] & -GRANULE
    for out, left, right, width in (
        (buffers.weights, buffers.queries, buffers.transposed_keys, args.head_dim),
        (buffers.d_scores, buffers.d_outs, buffers.transposed_values, args.value_dim),
    ):
        pitch, shape = get_pitch(width), (row_count, round_to_granule(lanes[1]) - lane, width)
        rows, columns = offset_pointer(left, first_row * pitch), offset_pointer(right, 4 * lane)
        multiply_buffers(offset_pointer(out, 4 * lane), KEY_PITCH, rows, pitch, columns, KEY_PITCH, *shape, False)
    factors, v_scale = softmax.load_factors(args, kv_head), load_head_value(args, V_SCALE, kv_head, args.v_factor)
    key_ranges, statistics = simd.as_int64_pointer(buffers.key_ranges), simd.as_float32_pointer(buffers.statistics)
    for index in range(row_count):
        row, offset = first_row + index, index * KEY_PITCH
        weights, d_scores = offset_pointer(buffers.weights, offset), offset_pointer(buffers.d_scores, offset)
        first, last = key_ranges[2 * row] - start, key_ranges[2 * row + 1] - start
        store_float32(d_scores, load_float32(d_scores) * v_scale - statistics[2 * row + 1])
        if factors.softcap:
            capped = softmax.compute_tanh(load_float32(weights) * factors.softcap)
            store_float32(weights, capped)
            store_float32(d_scores, load_float32(d_scores) * (splat(ONE) - capped * capped))
        values = softmax.compute_exp(load_float32(weights) * factors.exponent - statistics[2 * row], ONE)
        store_float32(weights, softmax.mask_keys(values, first, last, ZERO))
        store_float32(d_scores, softmax.mask_keys(values * load_float32(d_scores), first, last, ZERO))
