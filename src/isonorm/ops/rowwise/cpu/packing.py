"""Packing for transposed tensors: a kernel that copies their rows through dense panels, and calls the dense kernel."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from isonorm.backends.cpu import simd, transpose
from isonorm.backends.cpu.jit import KernelFn, compile_kernel, inline_jit
from isonorm.backends.cpu.memory import CACHE_LINE
from isonorm.backends.cpu.simd import define_intrinsic
from isonorm.backends.cpu.transpose import TRANSPOSE_TILE
from isonorm.backends.cpu.workspace import OUTER_SLOT, define_workspace
from isonorm.core.int_math import round_up
from isonorm.ops.rowwise.backward_problem import BackwardProblem
from isonorm.ops.rowwise.cpu.addressing import compute_row_addresses, get_dimension, get_kernel_args, get_split_range
from isonorm.ops.rowwise.cpu.config import DIMENSION, KERNEL_ARGS

WORKSPACE_BYTES = 384 * 1024
MAX_PANEL_ROWS = 256
_INPUT_OPERANDS = ("x", "residual", "gate", "weight", "bias", "mod_scale", "mod_shift", "dy", "dh", "addend")

# The dense kernel's arguments are followed by one HEADER, and a PANEL per transposed tensor. Strides and offsets are in
# bytes.
HEADER = np.dtype([(name, np.int64) for name in ("kernel", "panel_rows", "width", "panel_count")])
PANEL = np.dtype([(name, np.int64) for name in ("operand", "itemsize", "row_stride", "offset", "is_output")])
_ARGS_BYTES, _DIMENSION_BYTES, _HEADER_BYTES, _PANEL_BYTES = (
    dtype.itemsize for dtype in (KERNEL_ARGS, DIMENSION, HEADER, PANEL)
)
_read_header, _read_panel = simd.make_record_reader(HEADER), simd.make_record_reader(PANEL)
_acquire_buffers = define_workspace(OUTER_SLOT, args_and_panels=WORKSPACE_BYTES)


class PackingPlan(NamedTuple):
    dense_problem: Any  # the `RowProblem` or `BackwardProblem` that the dense kernel is compiled for
    panel_rows: int
    records: np.ndarray

    def wrap_kernel(self, dense_kernel: Any, args: bytes) -> tuple[Any, bytes]:
        """Return the packing kernel and its arguments, to launch instead of `dense_kernel` with `args`."""
        header = np.array((dense_kernel.address, self.panel_rows, self.dense_problem.width, len(self.records)), HEADER)
        kernel = compile_kernel(
            make_packing_kernel, len(self.dense_problem.row_shape), isinstance(self.dense_problem, BackwardProblem)
        )
        return kernel, args + header.tobytes() + self.records.tobytes()


def plan_packing(problem: Any) -> PackingPlan | None:
    """Plan the panels of a `RowProblem` or `BackwardProblem`.

    None if no tensor is transposed, or two rows do not fit.
    """
    views = {
        name: view for name in (*_INPUT_OPERANDS, "out", "residual_out") if (view := getattr(problem.views, name, None))
    }
    transposed_views = {name: view for name, view in views.items() if transpose.is_transposed(view, problem.row_shape)}
    if not transposed_views:
        return None
    # A row stride of an odd number of cache lines avoids cache set conflicts.
    row_strides = [
        round_up(problem.width * view.dtype.itemsize, CACHE_LINE) | CACHE_LINE for view in transposed_views.values()
    ]
    # The panels follow a copy of the arguments.
    offset = round_up(_ARGS_BYTES + len(problem.row_shape) * _DIMENSION_BYTES, CACHE_LINE)
    max_rows = min((WORKSPACE_BYTES - offset) // sum(row_strides), MAX_PANEL_ROWS)
    if max_rows < 2:
        return None
    panel_rows, records = max_rows // TRANSPOSE_TILE * TRANSPOSE_TILE or max_rows, []
    for (name, view), row_stride in zip(transposed_views.items(), row_strides, strict=True):
        is_output = name == "out" or (name == "residual_out" and "residual" in views)  # a second pass only reads h
        records.append((problem.views._fields.index(name), view.dtype.itemsize, row_stride, offset, is_output))
        offset += panel_rows * row_stride
    dense = problem.views._replace(**{name: view._replace(column_stride=1) for name, view in transposed_views.items()})
    return PackingPlan(problem._replace(views=dense), panel_rows, np.array(records, PANEL))


@inline_jit
def run_in_panels(begin: int, end: int, args_ptr: Any, rank: int) -> None:
    """Process the rows in `[begin, end)` by panels: copy the inputs in, call the kernel, and copy the outputs out."""
    args_bytes = _ARGS_BYTES + rank * _DIMENSION_BYTES
    header = _read_header(simd.offset_pointer(args_ptr, args_bytes))
    records = simd.offset_pointer(args_ptr, args_bytes + _HEADER_BYTES)
    args = get_kernel_args(args_ptr)
    args_copy, addresses = _acquire_buffers(args).args_and_panels, simd.as_int64_pointer(simd.allocate_scratch())
    if args.out_of_memory:
        return
    simd.copy_bytes(args_copy, args_ptr, args_bytes)
    inner_size, first_row = get_dimension(args_ptr, 0).size, begin
    while first_row < end:
        index = first_row % inner_size  # a panel stays within the innermost dimension
        row_count = min(header.panel_rows - index % header.panel_rows, inner_size - index, end - first_row)
        compute_row_addresses(addresses, args_ptr, first_row, rank)
        for is_copy_out in range(2):
            if is_copy_out:
                _call_kernel(header.kernel, first_row, first_row + row_count, args_copy)
                if get_kernel_args(args_copy).out_of_memory:
                    args.out_of_memory = 1
                    return
            for panel_index in range(header.panel_count):
                panel = _read_panel(simd.offset_pointer(records, panel_index * _PANEL_BYTES))
                operand_index, panel_ptr = panel.operand, simd.offset_pointer(args_copy, panel.offset)
                get_kernel_args(args_copy).addresses[operand_index] = (
                    simd.pointer_to_int(panel_ptr) - index * panel.row_stride
                )
                for dim in range(rank):
                    get_dimension(args_copy, dim).strides[operand_index] = 0 if dim else panel.row_stride
                if panel.is_output == is_copy_out:
                    tensor = simd.int_to_pointer(addresses[operand_index]), args.column_strides[operand_index]
                    transpose.copy_transposed(
                        *tensor, panel_ptr, panel.row_stride, row_count, header.width, panel.itemsize, is_copy_out == 1
                    )
        first_row += row_count


@define_intrinsic(types.none(types.int64, types.int64, types.int64, types.voidptr))
def _call_kernel(builder: ir.IRBuilder, kernel: ir.Value, *arguments: ir.Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(kernel, signature.as_pointer()), arguments)


def make_packing_kernel(rank: int, has_splits: bool) -> KernelFn:
    def kernel(begin: int, end: int, args_ptr: Any) -> None:
        for task in range(begin, end if has_splits else begin + 1):
            first_row, stop = get_split_range(args_ptr, task) if has_splits else (begin, end)
            run_in_panels(first_row, stop, args_ptr, rank)

    return kernel
