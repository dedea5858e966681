"""Launch heuristics: how rows map to programs and threads. The thresholds come from sweeps on Hopper.

Small batches are tuned for the latency of one row, and large batches for occupancy.
"""

from typing import NamedTuple

from isonorm.core.int_math import cdiv, next_power_of_2, round_up
from isonorm.core.numerics import get_tile_width
from isonorm.ops.rowwise.problem import RowParams, RowProblem

MAX_THREADS = 1024
MAX_RESIDENT_WIDTH = 32768
MAX_VECTOR_WIDTH = 8
NARROW_TILE_WIDTH = 256  # up to this width, one warp handles a row, and a program handles several rows
MAX_SPLIT_ROWS = 32  # with more rows, one SM per row is as fast
MAX_TRANSPOSED_BYTES = 128 * 1024  # input bytes per program for transposed rows: half of the register file
TRANSPOSED_ROWS = 8  # rows per such program, if they fit
MAX_TRANSPOSED_TILES = 5  # with more tiles, TRANSPOSED_ROWS rows spill
MAX_SINGLE_PROGRAM_ELEMENTS = 16384  # up to this size, one program finds a tensor's amax as fast as two launches


class LaunchShape(NamedTuple):
    """A heuristic's choice. `config.RowTiling` describes the fields."""

    tile_width: int
    block_rows: int
    thread_count: int
    tiles_per_program: int = 1
    span_tiles: int = 1
    min_span_tiles: int = 1
    streamed: bool = False
    prefetch: bool = True


def get_batch_buckets(params: RowParams, width: int) -> list[int]:
    """One row count from each range that has its own compiled kernels. There are at most four."""
    limit = get_small_batch_limit(params, width)
    return [*get_single_program_buckets(params, width), limit, limit + 1]


def get_small_batch_limit(params: RowParams, width: int) -> int:
    """The largest row count that uses the small-batch kernels."""
    if can_split_rows(params, width):
        return MAX_SPLIT_ROWS
    if _has_independent_columns(params):
        return max(2**18 // width, 1)
    tile_width = get_tile_width(width)
    if tile_width == NARROW_TILE_WIDTH:
        return width * 5 // 4  # with more one-row programs, scheduling would take longer than execution
    return (2**17 if tile_width < NARROW_TILE_WIDTH else 3 * 2**19) // min(width, 6144)


def get_qk_batch_sizes(params: RowParams, widths: list[int], batch_size: int) -> list[int]:
    """The batch size to configure q and k with, given their `widths`, when they share a launch.

    A narrow operand's small-batch kernel would limit a wider operand to one warp, so it uses the large-batch kernel.
    """
    narrow = [get_tile_width(width) < NARROW_TILE_WIDTH for width in widths]
    return [
        get_small_batch_limit(params, width) + 1 if is_narrow and not all(narrow) else batch_size
        for width, is_narrow in zip(widths, narrow, strict=True)
    ]


def get_single_program_buckets(params: RowParams, width: int) -> list[int]:
    """The row counts up to which one program computes a per-tensor scale, with no amax pass."""
    if params.encoding is None or params.encoding.per != "tensor":
        return []
    # A norm's rescale fallback runs after the other rows are written, so it could not contribute to their amax.
    max_rows = MAX_SINGLE_PROGRAM_ELEMENTS // next_power_of_2(max(width, 32)) if not params.normalizes else 1
    return [1, max_rows] if max_rows > 1 else [1]


def can_split_rows(params: RowParams, width: int) -> bool:
    return params.normalizes and params.encoding is None and width > MAX_RESIDENT_WIDTH


def _has_independent_columns(params: RowParams) -> bool:
    """Whether no column depends on one outside its group. Each tile then has its own program, and any width."""
    needs_whole_rows = params.normalizes or params.rotation is not None
    return not needs_whole_rows and (params.encoding is None or params.encoding.per not in ("token", "tensor"))


def is_transposed(problem: RowProblem, is_small_batch: bool) -> bool:
    """Whether x has a row stride of 1, and enough rows for loads that are coalesced across rows."""
    x = problem.views.x
    return not is_small_batch and x is not None and x.column_stride > 1 and x.row_strides[-1] == 1


def needs_dense_copy(params: RowParams, problem: RowProblem) -> bool:
    """Whether x is transposed, and so few of its rows fit in registers that copying it first is faster."""
    views = problem.views
    other_views = filter(None, (views.residual, views.out, views.residual_out))  # a copy of x would not help these
    if not is_transposed(problem, is_small_batch=False) or any(view.column_stride > 1 for view in other_views):
        return False
    shape = choose_launch_shape(params, problem, MAX_VECTOR_WIDTH, is_small_batch=False, min_block_rows=0)
    return shape.block_rows < TRANSPOSED_ROWS or shape.tiles_per_program > MAX_TRANSPOSED_TILES


def choose_launch_shape(
    params: RowParams, problem: RowProblem, vector_width: int, is_small_batch: bool, min_block_rows: int
) -> LaunchShape:
    """Choose the tile and thread counts. `min_block_rows` is the row count that one program must cover, or 0."""
    if _has_independent_columns(params):
        return _choose_single_tile_shape(params, problem.width, is_small_batch, is_transposed(problem, is_small_batch))

    width, views, encoding, rotation = problem.width, problem.views, params.encoding, params.rotation
    tile_width = get_tile_width(width)
    tile_count = cdiv(width, tile_width)
    channel_scale = views.given_scale if views.given_scale and views.given_scale.column_stride else None
    modulation = (views.mod_scale, views.mod_shift, views.mod_scale_bias, views.mod_shift_bias)
    parameters = list(filter(None, (views.weight, views.bias, *modulation, views.smooth, channel_scale)))
    inputs = (views.x, views.residual, views.gate, views.gate_bias)
    row_bytes = width * sum(view.dtype.itemsize for view in (*inputs, *parameters) if view)
    x = next(filter(None, (views.x, views.residual_out)))
    has_interleaved_rotary = rotation is not None and rotation.interleaved and tile_width > NARROW_TILE_WIDTH
    heads_cross_tiles = (
        rotation and problem.rotary_tables and not rotation.interleaved and tile_width % problem.rotary_tables.head_size
    )
    min_span_tiles = tile_count if heads_cross_tiles else 1

    # Prefetching hides memory latency, but its registers lower occupancy.
    is_register_heavy = (
        encoding or row_bytes > 48 * 1024 or any(view.dtype.itemsize > x.dtype.itemsize for view in parameters)
    )
    has_register_pressure = len(parameters) > 1 and (width > 8192 if is_small_batch else is_register_heavy)
    if width > (
        MAX_RESIDENT_WIDTH // 2 if has_register_pressure and not (is_small_batch or encoding) else MAX_RESIDENT_WIDTH
    ):
        span_tiles = 4 if width > MAX_RESIDENT_WIDTH else 2
        return LaunchShape(
            tile_width, 1, MAX_THREADS, tile_count, span_tiles, min_span_tiles, streamed=True, prefetch=False
        )
    if is_transposed(problem, is_small_batch) and rotation is None:
        return _choose_transposed_shape(tile_width, tile_count, sum(view.dtype.itemsize for view in inputs if view))
    prefetch = not has_register_pressure and row_bytes <= 160 * 1024 and (is_small_batch or not has_interleaved_rotary)
    loads_whole_row = prefetch or (
        row_bytes <= 128 * 1024 and not (has_interleaved_rotary or (encoding and not is_small_batch))
    )
    span_tiles = tile_count if loads_whole_row else min_span_tiles
    is_lightweight = prefetch and row_bytes < 48 * 1024 and not (encoding or rotation or params.gating)
    block_rows, thread_count = _choose_rows_and_threads(
        params, tile_width, tile_count, vector_width, is_small_batch, prefetch, is_lightweight
    )
    if min_block_rows > block_rows:
        block_rows, thread_count = min_block_rows, max(min_block_rows * tile_width // MAX_VECTOR_WIDTH, 128)
    return LaunchShape(tile_width, block_rows, thread_count, tile_count, span_tiles, min_span_tiles, prefetch=prefetch)


def _choose_transposed_shape(tile_width: int, tile_count: int, column_bytes: int) -> LaunchShape:
    """Consecutive transposed rows share memory sectors, so a program handles several."""
    max_rows = max(MAX_TRANSPOSED_BYTES // (tile_width * tile_count * column_bytes), 1)
    block_rows = max(min(1 << (max_rows.bit_length() - 1), TRANSPOSED_ROWS), 1024 // tile_width)
    thread_elements = 16 if tile_count <= MAX_TRANSPOSED_TILES else 8
    return LaunchShape(
        tile_width, block_rows, max(block_rows * tile_width // thread_elements, 128), tile_count, prefetch=False
    )


def _choose_single_tile_shape(params: RowParams, width: int, is_small_batch: bool, transposed: bool) -> LaunchShape:
    """One tile per program: the widest that pads the row by at most 1/16."""
    group_size = params.encoding.group if params.encoding else 0
    min_tile_width = max(group_size, min(next_power_of_2(width), 32))
    max_padded_width = max(width + width // 16, round_up(width, min_tile_width))
    tile_width = next(
        tile_width for shift in range(11) if round_up(width, tile_width := 1024 >> shift) <= max_padded_width
    )
    if transposed:  # more rows, and fewer columns
        tile_width = min(tile_width, max(group_size, 128))
        return LaunchShape(tile_width, 2048 // tile_width, 128)
    if is_small_batch and group_size <= 128:  # a group has to stay within a warp
        return LaunchShape(tile_width, 1024 // tile_width, 256)
    # A standalone quantizer does so little work that smaller programs would be bound by the launch rate.
    return LaunchShape(
        tile_width, (2048 if params.encoding and not (params.activates or is_small_batch) else 1024) // tile_width, 128
    )


def _choose_rows_and_threads(
    params: RowParams,
    tile_width: int,
    tile_count: int,
    vector_width: int,
    is_small_batch: bool,
    prefetch: bool,
    is_lightweight: bool,
) -> tuple[int, int]:
    """Return `block_rows` and `thread_count` for programs that hold whole rows.

    A tile never has fewer elements than threads: two warps that held the same element would race in an in-place call.
    """
    encoding = params.encoding
    if tile_width < NARROW_TILE_WIDTH:
        return (256 // tile_width, 32) if is_small_batch else (1024 // tile_width, 128)
    if tile_width <= 512 and vector_width == MAX_VECTOR_WIDTH and params.function == "none":
        return 1024 // tile_width, 128
    if tile_width == NARROW_TILE_WIDTH:
        if is_small_batch:
            return (2 if encoding is not None and encoding.group > 0 else 1), 128
        return (4, 128) if vector_width >= 4 else (1, 64)
    # Every thread recomputes the statistics and a dynamic scale. With both, fewer threads are faster.
    has_dynamic_scale = encoding is not None and (encoding.per != "static" or encoding.group > 0)
    if (is_small_batch or is_lightweight) and tile_width <= 1024:
        return 1, max(tile_width // (8 if has_dynamic_scale else 4), 128)
    return 1, max(
        tile_width // (max(vector_width, 4) * (2 if has_dynamic_scale and tile_count <= 3 and not prefetch else 1)), 64
    )


def launches_dependents_early(
    params: RowParams, block_rows: int, num_warps: int, width: int, program_count: int
) -> bool:
    """Whether to trigger PDL as soon as a program has issued its loads. This is a run-time flag.

    Programs that start early are placed unevenly, on whichever SMs have free resources. That costs most for a grid of
    about one wave.
    """
    if not params.normalizes:
        return params.activates or not 256 < program_count <= 2048
    if num_warps == 1 or block_rows > 1:
        return num_warps == 1
    if width <= 1024:
        return program_count > 256 or (params.function == "rms" and params.encoding is None)
    is_long_running = width > 6144 and (params.adds or params.encoding is not None)
    return program_count > 512 or (is_long_running and program_count <= 32)
