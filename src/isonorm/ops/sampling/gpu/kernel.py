"""The kernels of `log_softmax` and `token_logprobs`. All have the same parameters.

| Call | Forward | Backward |
|---|---|---|
| `token_logprobs` | `reduce_segments`, `merge_segments` | `write_blocks` |
| `log_softmax` | `reduce_segments`, `merge_segments`, `write_blocks` | The same three |
"""

from typing import NamedTuple

import triton
import triton.language as tl

from isonorm.backends.gpu.arch import pdl_launch_dependents, pdl_wait
from isonorm.backends.gpu.memory import RowPointers, downcast, get_row_pointers, unravel_index
from isonorm.ops.sampling import constants
from isonorm.ops.sampling.gpu import reduction, softmax
from isonorm.ops.sampling.gpu.softmax import Statistics, Temperature
from isonorm.ops.sampling.problem import LogprobsOperands

IGNORE_INDEX = tl.constexpr(constants.IGNORE_INDEX)


class Scalars(NamedTuple):
    inner_sizes: tl.tuple  # of the row dimensions after the first
    ids_per_row: tl.tensor
    temperature: tl.tensor


class TokenScan(NamedTuple):
    """What the backward pass of a block needs from the row's token ids."""

    dy_sum: tl.tensor  # over the ids in range
    has_valid_id: tl.tensor
    has_id_in_block: tl.tensor


@triton.jit
def reduce_segments(
    pointers: LogprobsOperands, strides: LogprobsOperands, scalars: Scalars, CONFIG: tl.constexpr
) -> None:
    """Grid: rows * segments. A program stores one segment's statistics, or in the backward pass its sum of dy."""
    segment = tl.program_id(0) % CONFIG.segment_count
    row = _get_row(pointers, strides, tl.program_id(0) // CONFIG.segment_count, scalars, CONFIG)
    pdl_wait(CONFIG.arch)
    pdl_launch_dependents(CONFIG.arch)

    if CONFIG.is_backward:
        tl.store(row.partials + segment, reduction.sum_tiles(reduction.load_segment(row.dy, segment, 0.0, CONFIG)))
    else:
        tiles = reduction.load_segment(row.x, segment, float("-inf"), CONFIG)
        statistics = reduction.compute_segment_statistics(tiles, _load_temperature(row, scalars, CONFIG), CONFIG)
        tl.store(row.partials + segment, statistics.tail_sum)
        tl.store(row.partials + CONFIG.segment_count + segment, statistics.max_logit)


@triton.jit
def merge_segments(
    pointers: LogprobsOperands, strides: LogprobsOperands, scalars: Scalars, CONFIG: tl.constexpr
) -> None:
    """Grid: rows. A program merges one row's segments, and writes the log-probabilities of its token ids."""
    row = _get_row(pointers, strides, tl.program_id(0), scalars, CONFIG)
    segments = tl.arange(0, CONFIG.padded_segment_count)
    mask = segments < CONFIG.segment_count
    pdl_wait(CONFIG.arch)
    pdl_launch_dependents(CONFIG.arch)

    sums = tl.load(row.partials + segments, mask, other=0.0)
    if CONFIG.is_backward:
        tl.store(row.partials + 2 * CONFIG.segment_count, reduction.sum_halves(sums))
    else:
        maxima = tl.load(row.partials + CONFIG.segment_count + segments, mask, other=float("-inf"))
        temperature = _load_temperature(row, scalars, CONFIG)
        statistics = reduction.merge_statistics(Statistics(maxima, sums), temperature)
        if CONFIG.keep_statistics:
            _store_statistics(row.statistics, statistics)
        if CONFIG.has_token_ids:
            _write_token_logprobs(row, statistics, temperature, scalars, CONFIG)
        else:
            _store_statistics(RowPointers(row.partials + 2 * CONFIG.segment_count, 1), statistics)


@triton.jit
def write_blocks(pointers: LogprobsOperands, strides: LogprobsOperands, scalars: Scalars, CONFIG: tl.constexpr) -> None:
    """Grid: rows * blocks. A program writes one block of a row's log-probabilities, or of the logits' gradient.

    Blocks start at vector boundaries of `out`. They run in reverse order, since the rows that the previous kernels read
    last are still in the L2 cache.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    row = _get_row(pointers, strides, program // CONFIG.block_count, scalars, CONFIG)
    start = program % CONFIG.block_count * CONFIG.block_width
    if CONFIG.vocab_size % CONFIG.block_vector_width != 0:
        start -= reduction.get_misalignment(row.out.base_ptrs, CONFIG.block_vector_width)
    is_vectorized = _is_aligned(row.x, start, CONFIG) & _is_aligned(row.out, start, CONFIG)
    if CONFIG.vocab_size % CONFIG.block_vector_width != 0:
        is_vectorized &= (start >= 0) & (start + CONFIG.block_width <= CONFIG.vocab_size)
    pdl_wait(CONFIG.arch)
    pdl_launch_dependents(CONFIG.arch)

    tokens = ()
    if CONFIG.has_token_ids:
        tokens = _scan_token_ids(row, start, scalars, CONFIG)
        is_vectorized &= ~tokens.has_id_in_block
    elif CONFIG.is_backward:
        is_vectorized &= _is_aligned(row.dy, start, CONFIG)
    if is_vectorized:
        _write_columns(row, start, tokens, scalars, CONFIG.block_width, True, CONFIG)
    else:
        # In several steps, so that this path does not determine the register count.
        for step_start in range(start, tl.minimum(start + CONFIG.block_width, CONFIG.vocab_size), CONFIG.step_width):
            _write_columns(row, step_start, tokens, scalars, CONFIG.step_width, False, CONFIG)


@triton.jit
def _get_row(
    pointers: LogprobsOperands, strides: LogprobsOperands, row: tl.tensor, scalars: Scalars, CONFIG: tl.constexpr
) -> LogprobsOperands:
    """The `RowPointers` of each operand in `row`, and a plain pointer for `partials`."""
    index = unravel_index(row, scalars.inner_sizes)
    partials = ()
    if pointers.partials is not None:
        partials = pointers.partials + row.to(tl.int64) * CONFIG.partials_per_row
    return LogprobsOperands(
        get_row_pointers(pointers.x, strides.x, index),
        get_row_pointers(pointers.token_ids, strides.token_ids, index),
        get_row_pointers(pointers.temperatures, strides.temperatures, index),
        get_row_pointers(pointers.dy, strides.dy, index),
        get_row_pointers(pointers.saved_statistics, strides.saved_statistics, index),
        get_row_pointers(pointers.out, strides.out, index),
        get_row_pointers(pointers.statistics, strides.statistics, index),
        partials,
    )


@triton.jit
def _get_column_pointers(row: RowPointers, columns: tl.tensor) -> tl.tensor:
    return row.base_ptrs + tl.cast(columns, tl.int64) * row.column_stride


@triton.jit
def _load_temperature(row: LogprobsOperands, scalars: Scalars, CONFIG: tl.constexpr) -> Temperature:
    value = tl.load(row.temperatures.base_ptrs).to(tl.float32) if CONFIG.has_temperatures else scalars.temperature
    return softmax.make_temperature(value)


@triton.jit
def _load_statistics(row: RowPointers) -> Statistics:
    return Statistics(tl.load(row.base_ptrs), tl.load(row.base_ptrs + row.column_stride))


@triton.jit
def _store_statistics(row: RowPointers, statistics: Statistics) -> None:
    tl.store(row.base_ptrs, statistics.max_logit)
    tl.store(row.base_ptrs + row.column_stride, statistics.tail_sum)


@triton.jit
def _write_token_logprobs(
    row: LogprobsOperands, statistics: Statistics, temperature: Temperature, scalars: Scalars, CONFIG: tl.constexpr
) -> None:
    for start in range(0, scalars.ids_per_row, CONFIG.ids_per_block):
        columns = start + tl.arange(0, CONFIG.ids_per_block)
        mask = columns < scalars.ids_per_row
        token_ids = tl.load(_get_column_pointers(row.token_ids, columns), mask, other=IGNORE_INDEX)
        is_valid = (token_ids >= 0) & (token_ids < CONFIG.vocab_size)
        logits = tl.load(_get_column_pointers(row.x, token_ids), is_valid, other=0.0).to(tl.float32)
        fill_values = tl.where(token_ids == IGNORE_INDEX, 0.0, float("nan"))
        logprobs = tl.where(is_valid, softmax.compute_logprobs(logits, statistics, temperature), fill_values)
        tl.store(_get_column_pointers(row.out, columns), logprobs, mask)


@triton.jit
def _is_aligned(row: RowPointers, start: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return reduction.get_misalignment(_get_column_pointers(row, start), CONFIG.block_vector_width) == 0


@triton.jit
def _get_block_pointers(
    row: RowPointers, start: tl.tensor, WIDTH: tl.constexpr, VECTORIZED: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    ptr = _get_column_pointers(row, start)
    if VECTORIZED:
        ptr = reduction.assume_aligned(ptr, CONFIG.block_vector_width * ptr.dtype.element_ty.primitive_bitwidth // 8)
    return ptr + tl.arange(0, WIDTH).to(tl.int64) * row.column_stride


@triton.jit
def _write_columns(
    row: LogprobsOperands,
    start: tl.tensor,
    tokens: TokenScan,
    scalars: Scalars,
    WIDTH: tl.constexpr,
    VECTORIZED: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Write `WIDTH` columns from `start`.

    With `VECTORIZED`, they start at a vector boundary of every operand, and have no partial vector and no token id.
    """
    columns = start + tl.arange(0, WIDTH)
    if not VECTORIZED:
        mask = (columns >= 0) & (columns < CONFIG.vocab_size)
    elif CONFIG.vocab_size % CONFIG.block_vector_width == 0:
        mask = columns < CONFIG.vocab_size
    else:
        mask = None
    logits = tl.load(_get_block_pointers(row.x, start, WIDTH, VECTORIZED, CONFIG), mask).to(tl.float32)
    if not CONFIG.is_backward:
        statistics = _load_statistics(RowPointers(row.partials + 2 * CONFIG.segment_count, 1))
        result = softmax.compute_logprobs(logits, statistics, _load_temperature(row, scalars, CONFIG))
    else:
        if CONFIG.has_token_ids:
            dy = 0.0 if VECTORIZED else _scatter_token_gradients(row, columns, scalars, CONFIG)
            dy_sum = tokens.dy_sum
        else:
            dy = tl.load(_get_block_pointers(row.dy, start, WIDTH, VECTORIZED, CONFIG), mask)
            dy_sum = tl.load(row.partials + 2 * CONFIG.segment_count)
        statistics, temperature = _load_statistics(row.saved_statistics), _load_temperature(row, scalars, CONFIG)
        result = softmax.compute_logit_gradients(logits, dy, dy_sum, statistics, temperature)
        if CONFIG.has_token_ids:
            result = tl.where(tokens.has_valid_id, result, 0.0)
    out_ptrs = _get_block_pointers(row.out, start, WIDTH, VECTORIZED, CONFIG)
    tl.store(out_ptrs, downcast(result, out_ptrs.dtype.element_ty, CONFIG.arch), mask)


@triton.jit
def _load_token_gradient(row: LogprobsOperands, index: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The token id at `index` and its dy; -1 and zero if the id is out of range."""
    token_id = tl.load(_get_column_pointers(row.token_ids, index))
    dy = tl.load(_get_column_pointers(row.dy, index))
    is_valid = (token_id >= 0) & (token_id < CONFIG.vocab_size)
    return tl.where(is_valid, token_id, -1).to(tl.int32), tl.where(is_valid, dy, 0.0)


@triton.jit
def _scan_token_ids(row: LogprobsOperands, start: tl.tensor, scalars: Scalars, CONFIG: tl.constexpr) -> TokenScan:
    dy_sum, has_valid_id, has_id_in_block = 0.0, tl.full((), False, tl.int1), tl.full((), False, tl.int1)
    for index in range(scalars.ids_per_row):
        token_id, dy = _load_token_gradient(row, index, CONFIG)
        dy_sum += dy
        has_valid_id |= token_id >= 0
        has_id_in_block |= (token_id >= start) & (token_id < start + CONFIG.block_width)
    return TokenScan(dy_sum, has_valid_id, has_id_in_block)


@triton.jit
def _scatter_token_gradients(
    row: LogprobsOperands, columns: tl.tensor, scalars: Scalars, CONFIG: tl.constexpr
) -> tl.tensor:
    """The dense dy at `columns`. Repeated ids add up."""
    dense_dy = tl.zeros(columns.shape, tl.float32)
    for index in range(scalars.ids_per_row):
        token_id, dy = _load_token_gradient(row, index, CONFIG)
        dense_dy = tl.where(columns == token_id, dense_dy + dy, dense_dy)
    return dense_dy
