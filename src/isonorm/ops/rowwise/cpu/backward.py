"""The backward kernels. `gpu/backward.py` has the same functions. A task is one split of the reduced dimension."""

from typing import Any, NamedTuple

import numpy as np

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.fp_env import enter_ieee_mode, restore_fp_mode
from isonorm.backends.cpu.jit import KernelFn, inline_jit
from isonorm.backends.cpu.memory import RowPointer, load_vector, round_to_dtype, store_vector
from isonorm.backends.cpu.simd import LANES, ONE, ZERO
from isonorm.ops.rowwise.backward_problem import PARAMETERS, BackwardOperands
from isonorm.ops.rowwise.cpu.activations import apply_activation, compute_activation_grad
from isonorm.ops.rowwise.cpu.addressing import get_dimension, get_kernel_args, get_split_range, make_pointer_getter
from isonorm.ops.rowwise.cpu.config import CpuRowConfig
from isonorm.ops.rowwise.cpu.passes import RowTransform, make_mean_function
from isonorm.ops.rowwise.cpu.stages import MEAN_INDEX, PIVOT_INDEX, RSTD_INDEX, SCALE_INDEX, apply_weight

MEAN_TERMS, PROJECTION_TERMS = np.bool_(False), np.bool_(True)


GATE, WEIGHT, BIAS, MOD_SCALE, MOD_SHIFT = map(PARAMETERS.index, ("gate", "weight", "bias", "mod_scale", "mod_shift"))


class SplitOperands(NamedTuple):
    partial: RowPointer  # one row of partial sums per split
    result: RowPointer  # their sum


_PARTIAL_INDEX = SplitOperands._fields.index("partial")
_get_operand_pointers, _get_split_pointers = make_pointer_getter(BackwardOperands), make_pointer_getter(SplitOperands)


@inline_jit
def compute_row_gradients(
    begin: int, end: int, args_ptr: Any, is_broadcast: tuple[bool, ...], CONFIG: CpuRowConfig
) -> None:
    """Compute the gradients of the rows in `[begin, end)`, which belong to one split."""
    args = get_kernel_args(args_ptr)
    split_start = get_split_range(args_ptr, begin // args.row_count)[0]
    for row in range(begin, end):
        _differentiate_row(
            _get_operand_pointers(args_ptr, row, CONFIG), args.weight_offset, row > split_start, is_broadcast, CONFIG
        )


@inline_jit
def _differentiate_row(
    ptrs: BackwardOperands[RowPointer],
    weight_offset: np.float32,
    accumulate: bool,
    is_broadcast: tuple[bool, ...],
    CONFIG: CpuRowConfig,
) -> None:
    transform, rstd, mean, projection = RowTransform(ONE, ZERO, ZERO), ONE, ZERO, ZERO
    if CONFIG.normalize:
        statistics = simd.as_float32_pointer(ptrs.statistics.start)
        transform = RowTransform(statistics[SCALE_INDEX], statistics[PIVOT_INDEX], statistics[MEAN_INDEX])
        rstd = statistics[RSTD_INDEX]
        mean = (
            _compute_term_mean(ptrs, transform, (rstd, weight_offset, MEAN_TERMS), CONFIG)
            if CONFIG.subtract_mean
            else ZERO
        )
        projection = _compute_term_mean(ptrs, transform, (rstd, weight_offset, PROJECTION_TERMS), CONFIG)
    for column in range(0, CONFIG.width, LANES):
        dy, value, d_affine, dh = _compute_intermediates(ptrs, transform, rstd, weight_offset, column, CONFIG)
        if CONFIG.normalize:
            dh = (dh - mean - value * projection) * rstd * transform.scale
        elif CONFIG.activation:
            dh = dh * compute_activation_grad(load_vector(ptrs.x, column), CONFIG.activation)
        if ptrs.dh.dtype:
            dh = dh + load_vector(ptrs.dh, column)
        if ptrs.d_x.dtype:
            store_vector(ptrs.d_x, column, dh)
        if ptrs.d_addend.dtype:
            store_vector(ptrs.d_addend, column, dh * load_vector(ptrs.gate, column) if ptrs.gate.dtype else dh)

        value = round_to_dtype(value, CONFIG.round_to)
        if ptrs.d_gate.dtype:
            _store_parameter_grad(
                ptrs.d_gate, column, dh * load_vector(ptrs.addend, column), accumulate and is_broadcast[GATE]
            )
        _store_parameter_grad(ptrs.d_weight, column, d_affine * value, accumulate and is_broadcast[WEIGHT])
        _store_parameter_grad(ptrs.d_bias, column, d_affine, accumulate and is_broadcast[BIAS])
        if ptrs.d_mod_scale.dtype:
            y = apply_weight(value, ptrs.weight, column, weight_offset, CONFIG)
            _store_parameter_grad(
                ptrs.d_mod_scale,
                column,
                dy * (y + load_vector(ptrs.bias, column) if ptrs.bias.dtype else y),
                accumulate and is_broadcast[MOD_SCALE],
            )
        _store_parameter_grad(ptrs.d_mod_shift, column, dy, accumulate and is_broadcast[MOD_SHIFT])


@inline_jit
def _compute_intermediates(
    ptrs: BackwardOperands[RowPointer],
    transform: RowTransform,
    rstd: np.float32,
    weight_offset: np.float32,
    column: int,
    CONFIG: CpuRowConfig,
) -> tuple[Any, Any, Any, Any]:
    """Return dy, the normalized or activated value, and the gradients of `value * weight + bias` and of the value."""
    dy, value = load_vector(ptrs.dy, column), load_vector(ptrs.x, column)
    if CONFIG.normalize:
        value = (
            value * transform.scale - transform.pivot - transform.mean
            if CONFIG.subtract_mean
            else value * transform.scale
        ) * rstd
    elif CONFIG.activation:
        value = apply_activation(value, CONFIG.activation)
    d_affine = dy * (load_vector(ptrs.mod_scale, column) + ONE) if ptrs.mod_scale.dtype else dy
    return dy, value, d_affine, apply_weight(d_affine, ptrs.weight, column, weight_offset, CONFIG)


@inline_jit
def _compute_terms(
    ptrs: BackwardOperands[RowPointer],
    transform: RowTransform,
    column: int,
    options: tuple[Any, Any, np.bool_],
    CONFIG: CpuRowConfig,
) -> Any:
    rstd, weight_offset, is_projection = options
    _, value, _, d_value = _compute_intermediates(ptrs, transform, rstd, weight_offset, column, CONFIG)
    return d_value * value if is_projection else d_value


_compute_term_mean = make_mean_function(_compute_terms)


@inline_jit
def _store_parameter_grad(row: RowPointer, column: int, terms: Any, accumulate: bool) -> None:
    if row.dtype:
        store_vector(row, column, load_vector(row, column) + terms if accumulate else terms)


def make_backward_kernel(config: CpuRowConfig, is_broadcast: tuple[bool, ...], in_panels: bool) -> KernelFn:
    """With `in_panels`, the packing kernel calls the result, and `[begin, end)` is a range of rows, not of tasks."""

    def kernel(begin: int, end: int, args_ptr: Any) -> None:
        previous_mode = enter_ieee_mode()
        for task in range(begin, begin + 1 if in_panels else end):
            first, stop = (begin, end) if in_panels else get_split_range(args_ptr, task)
            compute_row_gradients(first, stop, args_ptr, is_broadcast, config)
        restore_fp_mode(previous_mode)

    return kernel


@inline_jit
def reduce_splits(begin: int, end: int, args_ptr: Any, CONFIG: CpuRowConfig) -> None:
    """Sum the partial gradients over the splits. A task is one index of the outer dimensions."""
    args = get_kernel_args(args_ptr)
    for outer_index in range(begin, end):
        ptrs = _get_split_pointers(args_ptr, outer_index * args.row_count, CONFIG)
        partial = ptrs.partial
        for column in range(0, CONFIG.width, LANES):
            acc = simd.negative_zeros()
            for split in range(args.row_count):
                start = simd.offset_pointer(partial.start, split * get_dimension(args_ptr, 0).strides[_PARTIAL_INDEX])
                acc = acc + load_vector(
                    RowPointer(start, partial.byte_stride, CONFIG.width, partial.dtype, partial.dense), column
                )
            store_vector(ptrs.result, column, acc)


def make_reduce_splits_kernel(config: CpuRowConfig) -> KernelFn:
    def kernel(begin: int, end: int, args_ptr: Any) -> None:
        previous_mode = enter_ieee_mode()
        reduce_splits(begin, end, args_ptr, config)
        restore_fp_mode(previous_mode)

    return kernel
