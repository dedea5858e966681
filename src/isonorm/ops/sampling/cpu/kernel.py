"""The kernel of `log_softmax`, `token_logprobs` and their gradients.

A task is a range of one row's segments. It reduces them into `partials`, or merges all the row's partials and writes
its range of the output, or, if it has the whole row, does both.
"""

from typing import Any, NamedTuple

import numpy as np

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.constexpr import constexpr
from isonorm.backends.cpu.dtypes import FLOAT32, INT32
from isonorm.backends.cpu.fp_env import enter_ieee_mode, restore_fp_mode
from isonorm.backends.cpu.jit import KernelFn, inline_jit
from isonorm.backends.cpu.memory import RowPointer, load_vector, store_vector
from isonorm.backends.cpu.simd import LANES, ZERO, as_float32_pointer, offset_pointer
from isonorm.backends.cpu.workspace import STATUS_FIELD, define_workspace
from isonorm.ops.sampling.constants import IGNORE_INDEX, SEGMENT_WIDTH, TILE_WIDTH
from isonorm.ops.sampling.cpu import reduction, softmax
from isonorm.ops.sampling.cpu.softmax import NAN, Statistics, Temperature
from isonorm.ops.sampling.problem import LogprobsOperands

_OPERAND_COUNT = len(LogprobsOperands._fields)
_INDEX: LogprobsOperands[int] = LogprobsOperands._make(range(_OPERAND_COUNT))

# A `DIMENSION` for each row dimension follows the record, innermost first.
KERNEL_ARGS = np.dtype(
    [
        ("addresses", np.int64, _OPERAND_COUNT),
        STATUS_FIELD,
        ("column_byte_strides", np.int64, _OPERAND_COUNT),
        *((name, np.int64) for name in ("rank", "vocab_size", "ids_per_row", "segment_count", "partials_per_row")),
        *((name, np.int64) for name in ("tasks_per_row", "reduces", "writes")),
        ("temperature", np.float64),
    ]
)
DIMENSION = np.dtype([("size", np.int64), ("byte_strides", np.int64, _OPERAND_COUNT)])
_KERNEL_ARGS_BYTES, _DIMENSION_BYTES = KERNEL_ARGS.itemsize, DIMENSION.itemsize

_read_kernel_args, _read_dimension = simd.make_record_reader(KERNEL_ARGS), simd.make_record_reader(DIMENSION)
_acquire_buffers = define_workspace(segment=4 * SEGMENT_WIDTH, sums=4 * TILE_WIDTH, row_addresses=8 * _OPERAND_COUNT)


@constexpr
class CpuLogprobsConfig(NamedTuple):
    dtypes: tuple[int, ...]  # the dtype code of each operand
    dense: tuple[bool, ...]  # `LogprobsProblem.dense_operands`


class Task(NamedTuple):
    row_addresses: Any  # of each operand
    first_segment: int
    end_segment: int
    temperature: Temperature


def make_logprobs_kernel(config: CpuLogprobsConfig) -> KernelFn:
    def kernel(begin: int, end: int, context: Any) -> None:
        mode = enter_ieee_mode()
        _run_tasks(begin, end, context, config)
        restore_fp_mode(mode)

    return kernel


@inline_jit
def _run_tasks(begin: int, end: int, context: Any, CONFIG: CpuLogprobsConfig) -> None:
    args = _read_kernel_args(context)
    buffers = _acquire_buffers(args)
    if args.out_of_memory:
        return
    row_addresses = simd.as_int64_pointer(buffers.row_addresses)
    for task_index in range(begin, end):
        row, part = divmod(task_index, args.tasks_per_row)
        _compute_row_addresses(row_addresses, row, context)
        temperature = np.float32(args.temperature)
        if CONFIG.dtypes[_INDEX.temperatures]:
            temperature = _load_element(_get_operand(row_addresses, _INDEX.temperatures, 1, args, CONFIG), 0)
        task = Task(
            row_addresses,
            part * args.segment_count // args.tasks_per_row,
            (part + 1) * args.segment_count // args.tasks_per_row,
            softmax.make_temperature(temperature),
        )
        if CONFIG.dtypes[_INDEX.dy]:
            _run_backward_task(task, args, buffers, CONFIG)
        else:
            _run_forward_task(task, args, buffers, CONFIG)


@inline_jit
def _compute_row_addresses(row_addresses: Any, row: int, context: Any) -> None:
    args = _read_kernel_args(context)
    for operand in range(_OPERAND_COUNT):
        row_addresses[operand] = args.addresses[operand]
    row_addresses[_INDEX.partials] += 4 * row * args.partials_per_row
    for dim in range(args.rank):
        dimension = _read_dimension(offset_pointer(context, _KERNEL_ARGS_BYTES + dim * _DIMENSION_BYTES))
        row, index = divmod(row, dimension.size)
        for operand in range(_OPERAND_COUNT):
            row_addresses[operand] += index * dimension.byte_strides[operand]


@inline_jit
def _get_operand(row_addresses: Any, operand: int, width: int, args: Any, CONFIG: CpuLogprobsConfig) -> RowPointer:
    start = simd.int_to_pointer(row_addresses[operand])
    return RowPointer(start, args.column_byte_strides[operand], width, CONFIG.dtypes[operand], CONFIG.dense[operand])


@inline_jit
def _get_partials(task: Task, offset: int, args: Any) -> RowPointer:
    """One float per segment, from float `offset` of the row's partials."""
    start = simd.int_to_pointer(task.row_addresses[_INDEX.partials] + 4 * offset)
    return RowPointer(start, 4, args.segment_count, np.int64(FLOAT32), np.bool_(True))


@inline_jit
def _get_element_pointer(row: RowPointer, column: int) -> Any:
    return offset_pointer(row.start, column * row.byte_stride)


@inline_jit
def _load_element(row: RowPointer, column: int) -> np.float32:
    element = RowPointer(_get_element_pointer(row, column), row.byte_stride, 1, row.dtype, np.bool_(True))
    return simd.extract_first(load_vector(element, 0))


@inline_jit
def _store_float32(row: RowPointer, column: int, value: np.float32) -> None:
    as_float32_pointer(_get_element_pointer(row, column))[0] = value


@inline_jit
def _load_token_id(token_ids: RowPointer, column: int) -> int:
    pointer = _get_element_pointer(token_ids, column)
    return simd.as_int32_pointer(pointer)[0] if token_ids.dtype == INT32 else simd.as_int64_pointer(pointer)[0]


@inline_jit
def _run_forward_task(task: Task, args: Any, buffers: Any, CONFIG: CpuLogprobsConfig) -> None:
    x = _get_operand(task.row_addresses, _INDEX.x, args.vocab_size, args, CONFIG)
    tail_sums, maxima = _get_partials(task, 0, args), _get_partials(task, args.segment_count, args)
    if args.reduces:
        for segment in range(task.first_segment, task.end_segment):
            statistics = reduction.compute_segment_statistics(x, segment * SEGMENT_WIDTH, task.temperature, buffers)
            _store_float32(maxima, segment, statistics.max_logit)
            _store_float32(tail_sums, segment, statistics.tail_sum)
    if not args.writes:
        return

    max_logit, tail_sum = reduction.merge_statistics(maxima, tail_sums, task.temperature, buffers)
    if CONFIG.dtypes[_INDEX.statistics] and task.first_segment == 0:
        kept = _get_operand(task.row_addresses, _INDEX.statistics, 2, args, CONFIG)
        _store_float32(kept, 0, max_logit)
        _store_float32(kept, 1, tail_sum)
    log_denominator = softmax.compute_log1p(tail_sum)
    out = _get_operand(task.row_addresses, _INDEX.out, args.vocab_size, args, CONFIG)
    if not CONFIG.dtypes[_INDEX.token_ids]:
        for column in range(task.first_segment * SEGMENT_WIDTH, min(task.end_segment * SEGMENT_WIDTH, x.width), LANES):
            logprobs = softmax.compute_logprobs(load_vector(x, column), max_logit, log_denominator, task.temperature)
            store_vector(out, column, logprobs)
        return

    token_ids = _get_operand(task.row_addresses, _INDEX.token_ids, args.ids_per_row, args, CONFIG)
    for column in range(token_ids.width):
        token_id = _load_token_id(token_ids, column)
        logprob = ZERO if token_id == IGNORE_INDEX else NAN
        if 0 <= token_id < x.width:
            logit = simd.splat(_load_element(x, token_id))
            logprob = simd.extract_first(softmax.compute_logprobs(logit, max_logit, log_denominator, task.temperature))
        _store_float32(out, column, logprob)


@inline_jit
def _run_backward_task(task: Task, args: Any, buffers: Any, CONFIG: CpuLogprobsConfig) -> None:
    is_sparse = CONFIG.dtypes[_INDEX.token_ids] != 0
    dy = _get_operand(task.row_addresses, _INDEX.dy, args.vocab_size, args, CONFIG)
    segment_sums = _get_partials(task, 0, args)
    if args.reduces and not is_sparse:
        for segment in range(task.first_segment, task.end_segment):
            _store_float32(segment_sums, segment, reduction.sum_segment(dy, segment * SEGMENT_WIDTH, buffers))
    if not args.writes:
        return

    x = _get_operand(task.row_addresses, _INDEX.x, args.vocab_size, args, CONFIG)
    dx = _get_operand(task.row_addresses, _INDEX.out, args.vocab_size, args, CONFIG)
    token_ids = _get_operand(task.row_addresses, _INDEX.token_ids, args.ids_per_row, args, CONFIG)
    saved = _get_operand(task.row_addresses, _INDEX.saved_statistics, 2, args, CONFIG)
    statistics = Statistics(_load_element(saved, 0), _load_element(saved, 1))
    dy_sum, has_gradient = (ZERO if is_sparse else reduction.sum_segment(segment_sums, 0, buffers)), not is_sparse
    for start in range(task.first_segment * SEGMENT_WIDTH, task.end_segment * SEGMENT_WIDTH, SEGMENT_WIDTH):
        width = min(SEGMENT_WIDTH, x.width - start)
        if is_sparse:
            dy_sum, has_gradient = _scatter_token_gradients(token_ids, dy, start, width, buffers.segment)
        for offset in range(0, width, LANES):
            gradients = simd.splat(ZERO)
            if has_gradient:
                logits = load_vector(x, start + offset)
                if is_sparse:
                    dense_dy = simd.load_float32(offset_pointer(buffers.segment, 4 * offset))
                else:
                    dense_dy = load_vector(dy, start + offset)
                gradients = softmax.compute_logit_gradients(logits, dense_dy, dy_sum, statistics, task.temperature)
            store_vector(dx, start + offset, gradients)


@inline_jit
def _scatter_token_gradients(
    token_ids: RowPointer, dy: RowPointer, start: int, width: int, buffer: Any
) -> tuple[np.float32, bool]:
    """Write the dense dy of `width` columns from `start` to `buffer`. `dy.width` is the vocabulary size.

    Returns the sum of the row's dy, and whether any token id is in range.
    """
    for offset in range(0, width, LANES):
        simd.store_zeros(offset_pointer(buffer, 4 * offset))
    dy_sum, has_valid_id = ZERO, False
    for column in range(token_ids.width):
        token_id = _load_token_id(token_ids, column)
        if 0 <= token_id < dy.width:
            token_dy = as_float32_pointer(_get_element_pointer(dy, column))[0]
            dy_sum, has_valid_id = dy_sum + token_dy, True
            if start <= token_id < start + width:
                as_float32_pointer(buffer)[token_id - start] += token_dy
    return dy_sum, has_valid_id
