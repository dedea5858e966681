"""Row addressing for every operand.

Kernels read `ptrs` like a named tuple of `RowPointer`s, but it is only three pointers. Each attribute access builds a
`RowPointer`, so that its dtype is loaded from the constant `CpuRowConfig` and folds at compile time.
"""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.constexpr import ConstexprType, emit_field
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.memory import RowPointer
from isonorm.ops.rowwise.cpu.config import DIMENSION, KERNEL_ARGS, OPERAND_COUNT, CpuRowConfig

_ARGS_BYTES, _DIMENSION_BYTES = KERNEL_ARGS.itemsize, DIMENSION.itemsize
_ROW_POINTER = types.NamedTuple((types.voidptr, types.int64, types.int64, types.int64, types.boolean), RowPointer)
_INT64_POINTER = types.CPointer(types.int64)

get_kernel_args, _read_dimension = simd.make_record_reader(KERNEL_ARGS), simd.make_record_reader(DIMENSION)


class _OperandPointersType(types.Type):
    def __init__(self, operands_class: Any, config: ConstexprType) -> None:
        self.names, self.config = operands_class._fields, config
        super().__init__(f"{operands_class.__name__}[Row]")


@register_model(_OperandPointersType)
class _OperandPointersModel(models.StructModel):
    def __init__(self, manager: Any, numba_type: _OperandPointersType) -> None:
        super().__init__(
            manager,
            numba_type,
            [("addresses", _INT64_POINTER), ("args", _INT64_POINTER), ("config", numba_type.config)],
        )


@infer_getattr
class _OperandPointersAttributes(AttributeTemplate):
    key = _OperandPointersType

    def generic_resolve(self, numba_type: _OperandPointersType, name: str) -> types.Type | None:
        return _ROW_POINTER if name in numba_type.names else None


@lower_getattr_generic(_OperandPointersType)
def _lower_getattr(
    context: Any, builder: ir.IRBuilder, numba_type: _OperandPointersType, ptrs: ir.Value, name: str
) -> ir.Value:
    (addresses, args, config), operand_index = cgutils.unpack_tuple(builder, ptrs), numba_type.names.index(name)
    start = builder.load(cgutils.gep(builder, addresses, operand_index))
    byte_stride = _emit_array_load(builder, args, KERNEL_ARGS, "column_strides", operand_index)
    constants = (
        emit_field(builder, numba_type.config, config, *field)
        for field in (["width"], ["dtypes", operand_index], ["dense", operand_index])
    )
    return context.make_tuple(
        builder, _ROW_POINTER, [builder.inttoptr(start, cgutils.voidptr_t), byte_stride, *constants]
    )


def make_pointer_getter(operands_class: Any) -> Any:
    """Return `get_pointers(args_ptr, row, CONFIG)`, whose result has the fields of `operands_class`.

    The result is valid until the same call site runs again.
    """

    @intrinsic
    def make_pointers(_: Any, addresses: types.Type, args: types.Type, config: ConstexprType) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, call: Any, members: list[ir.Value]) -> ir.Value:
            return cgutils.make_anonymous_struct(builder, members)

        return _OperandPointersType(operands_class, config)(addresses, args, config), generate

    @numba.njit(inline="always")  # so that the scratch buffer is in the caller's frame
    def get_pointers(args_ptr: Any, row: int, CONFIG: CpuRowConfig) -> Any:
        addresses = simd.as_int64_pointer(simd.allocate_scratch())
        compute_row_addresses(addresses, args_ptr, row, CONFIG.rank)
        return make_pointers(addresses, simd.as_int64_pointer(args_ptr), CONFIG)

    return get_pointers


@intrinsic
def set_x_pointer(_: Any, ptrs: _OperandPointersType, start: types.Type) -> Any:
    """Redirect the first operand of `ptrs` to the address `start`."""

    def generate(context: Any, builder: ir.IRBuilder, call: Any, arguments: list[ir.Value]) -> None:
        addresses = builder.extract_value(arguments[0], 0)
        builder.store(builder.ptrtoint(arguments[1], ir.IntType(64)), addresses)

    return types.none(ptrs, start), generate


@inline_jit
def get_dimension(args_ptr: Any, dim: int) -> Any:
    return _read_dimension(simd.offset_pointer(args_ptr, _ARGS_BYTES + dim * _DIMENSION_BYTES))


@inline_jit
def get_split_range(args_ptr: Any, task: int) -> tuple[int, int]:
    """The row range of backward task `task`.

    The innermost dimension is the reduced rows, and the next is the splits.
    """
    row_count, split_count = get_dimension(args_ptr, 0).size, get_dimension(args_ptr, 1).size
    return task * row_count + task % split_count * row_count // split_count, task * row_count + (
        task % split_count + 1
    ) * row_count // split_count


@inline_jit
def compute_row_addresses(addresses: Any, args_ptr: Any, row: int, rank: int) -> None:
    _copy_addresses(addresses, simd.as_int64_pointer(args_ptr))
    for dim in range(rank):
        dimension = get_dimension(args_ptr, dim)
        row, index = divmod(row, dimension.size) if dim + 1 < rank else (0, row)
        _add_strides(addresses, dimension, index)


# These are unrolled, so that LLVM eliminates absent operands early.
@simd.define_intrinsic(types.none(_INT64_POINTER, _INT64_POINTER))
def _copy_addresses(builder: ir.IRBuilder, addresses: ir.Value, args: ir.Value) -> None:
    for operand_index in range(OPERAND_COUNT):
        builder.store(
            _emit_array_load(builder, args, KERNEL_ARGS, "addresses", operand_index),
            cgutils.gep(builder, addresses, operand_index),
        )


@simd.define_intrinsic(types.none(_INT64_POINTER, numba.from_dtype(DIMENSION), types.int64))
def _add_strides(builder: ir.IRBuilder, addresses: ir.Value, dimension: ir.Value, index: ir.Value) -> None:
    dimension = builder.bitcast(dimension, addresses.type)
    for operand_index in range(OPERAND_COUNT):
        start = cgutils.gep(builder, addresses, operand_index)
        byte_stride = _emit_array_load(builder, dimension, DIMENSION, "strides", operand_index)
        builder.store(builder.add(builder.load(start), builder.mul(byte_stride, index)), start)


def _emit_array_load(builder: ir.IRBuilder, record: ir.Value, dtype: Any, field: str, operand_index: int) -> ir.Value:
    value = builder.load(cgutils.gep(builder, record, dtype.fields[field][1] // 8 + operand_index))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # otherwise LLVM reloads it after each store
    return value
