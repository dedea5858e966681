"""`FloatVectorType`: a Numba type for 64 float32 values, which LLVM keeps in vector registers.

With it, CPU kernels have the structure of Triton's, and do not depend on the auto-vectorizer. A branch on a dtype is
amortized over 64 lanes, and folds away when the dtype is a constant.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from isonorm.backends.cpu.jit import TARGET_FEATURES

ZERO, ONE = np.float32(0), np.float32(1)  # Numba types a Python float as float64

LANES = 64
# Limited by the vector registers available for accumulators.
MICROKERNEL_ROWS = 4 if "+avx512f" in TARGET_FEATURES else 1
SCRATCH_FLOATS = 128  # one partial sum per vector of the widest tile

_I16, I32 = ir.IntType(16), ir.IntType(32)
FLOAT_VECTOR, _FLOAT16_VECTOR = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.HalfType(), LANES)
INT32_VECTOR, _INT16_VECTOR = ir.VectorType(I32, LANES), ir.VectorType(_I16, LANES)

# The lane order of each level's sums in `reduce_pairwise`. The order does not affect the result. This one minimizes
# shuffles across 128-bit boundaries.
_LEVEL_ORDERS = (
    [
        16 * half + 8 * quarter + 2 * group + k
        for half in (0, 1)
        for group in range(4)
        for quarter in (0, 1)
        for k in (0, 1)
    ],
    [4 * quarter + group for group in range(4) for quarter in range(4)],
    [0, 2, 4, 6, 1, 3, 5, 7],
    [0, 1, 2, 3],
    [0, 1],
    [0],
)


class FloatVectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("FloatVector")


@register_model(FloatVectorType)
class _FloatVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: FloatVectorType) -> None:
        super().__init__(manager, numba_type, FLOAT_VECTOR)


float_vector = FloatVectorType()


def define_intrinsic(signature: Any) -> Callable[[Callable[..., ir.Value | None]], Any]:
    """Decorate `emit(builder, *arguments)`, which emits LLVM IR, as a Numba intrinsic with `signature`."""

    def decorate(emit: Callable[..., ir.Value | None]) -> Any:
        def generate(
            context: Any, builder: ir.IRBuilder, call_signature: Any, packed_arguments: list[ir.Value]
        ) -> ir.Value:
            typed_arguments = zip(
                cgutils.unpack_tuple(builder, packed_arguments[0]), call_signature.args[0], signature.args, strict=True
            )
            return emit(builder, *(context.cast(builder, *argument) for argument in typed_arguments))

        def typer(_: Any, *arguments: types.Type) -> Any:
            return signature.return_type(types.StarArgTuple.from_types(arguments)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return decorate


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    """Define `vector op vector` and `vector op float32`, each as one rounded operation that LLVM may not fuse."""
    type_callable(function)(
        lambda _: lambda a, b: float_vector if a == float_vector and b in (float_vector, types.float32) else None
    )

    def generate(_: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        left, right = arguments
        return getattr(builder, instruction)(
            left, right if signature.args[1] == float_vector else emit_splat(builder, right)
        )

    lower_builtin(function, FloatVectorType, FloatVectorType)(generate)
    lower_builtin(function, FloatVectorType, types.float32)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@define_intrinsic(float_vector(types.float32))
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return emit_splat(builder, value)


@define_intrinsic(float_vector(*[types.float32] * 4))
def splat_quarters(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
    """Broadcast each of four values to a quarter of the lanes."""
    vector = ir.VectorType(ir.FloatType(), 4)(None)
    for index, value in enumerate(values):
        vector = builder.insert_element(vector, value, I32(index))
    return emit_shuffle(builder, vector, [4 * lane // LANES for lane in range(LANES)])


@define_intrinsic(float_vector())
def negative_zeros(_: ir.IRBuilder) -> ir.Value:
    """A vector of -0, the additive identity, so that LLVM can fold its addition."""
    return FLOAT_VECTOR(-0.0)


@define_intrinsic(float_vector(float_vector, types.int32, types.int32, types.float32))
def mask_lanes(builder: ir.IRBuilder, values: ir.Value, start: ir.Value, end: ir.Value, other: ir.Value) -> ir.Value:
    """Keep the lanes in `[start, end)`, and set the rest to `other`."""
    before_start, before_end = (
        builder.icmp_signed("<", INT32_VECTOR(list(range(LANES))), emit_splat(builder, n)) for n in (start, end)
    )
    return builder.select(builder.and_(builder.not_(before_start), before_end), values, emit_splat(builder, other))


@define_intrinsic(float_vector(float_vector, types.float32, float_vector, float_vector))
def select_less_than(
    builder: ir.IRBuilder, tested: ir.Value, bound: ir.Value, if_true: ir.Value, if_false: ir.Value
) -> ir.Value:
    """`if_true` in the lanes where `tested < bound`, and `if_false` in the others, including those with NaN."""
    return builder.select(builder.fcmp_ordered("<", tested, emit_splat(builder, bound)), if_true, if_false)


@define_intrinsic(float_vector(float_vector, float_vector, float_vector))
def fma(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
    return emit_call(builder, f"llvm.fma.v{LANES}f32", FLOAT_VECTOR, *operands)


@define_intrinsic(float_vector(float_vector))
def negative_abs(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """-|values|."""
    return builder.bitcast(builder.or_(builder.bitcast(values, INT32_VECTOR), INT32_VECTOR(-(1 << 31))), FLOAT_VECTOR)


@define_intrinsic(float_vector(float_vector))
def low_bits_as_exponent(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """Shift the low bits of each value into the exponent field."""
    return builder.bitcast(builder.shl(builder.bitcast(values, INT32_VECTOR), INT32_VECTOR(23)), FLOAT_VECTOR)


@define_intrinsic(types.float32(float_vector))
def extract_first(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    return builder.extract_element(values, I32(0))


@define_intrinsic(float_vector(float_vector))
def add_halves(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """The lower half plus the upper half, padded with -0."""
    lower, upper = (emit_shuffle(builder, values, list(range(start, start + LANES // 2))) for start in (0, LANES // 2))
    return builder.shuffle_vector(builder.fadd(lower, upper), lower.type(-0.0), INT32_VECTOR(list(range(LANES))))


@define_intrinsic(types.float32(float_vector))
def reduce_pairwise(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """Sum the lanes in a pairwise tree."""
    lane_order = list(range(LANES))  # the index of this level's sum in each lane
    for next_order in _LEVEL_ORDERS:
        left, right = ([lane_order.index(2 * index + side) for index in next_order] for side in (0, 1))
        values = builder.fadd(emit_shuffle(builder, values, left), emit_shuffle(builder, values, right))
        lane_order = next_order
    return builder.extract_element(values, I32(0))


@define_intrinsic(types.float32(float_vector))
def reduce_max(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """The maximum lane. If a lane is NaN, the result may be NaN or any other lane."""
    while (half := values.type.count // 2) > 0:
        lower, upper = (emit_shuffle(builder, values, list(range(start, start + half))) for start in (0, half))
        values = builder.select(builder.fcmp_ordered(">", lower, upper), lower, upper)
    return builder.extract_element(values, I32(0))


@define_intrinsic(types.int32(float_vector))
def reduce_max_magnitude_bits(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """The bits of the maximum magnitude, with NaN as the largest."""
    return emit_call(builder, f"llvm.vector.reduce.umax.v{LANES}i32", I32, emit_magnitude_bits(builder, values))


@define_intrinsic(types.voidptr())
def allocate_scratch(builder: ir.IRBuilder) -> ir.Value:
    """Stack memory for `SCRATCH_FLOATS` floats, valid until the caller returns. Larger buffers go in a workspace."""
    return emit_stack_buffer(builder, SCRATCH_FLOATS)


def emit_stack_buffer(builder: ir.IRBuilder, float_count: int) -> ir.Value:
    start = cgutils.alloca_once(builder, ir.FloatType(), size=float_count)
    start.align = 64
    return builder.bitcast(start, cgutils.voidptr_t)


@define_intrinsic(types.none(types.voidptr))
def store_zeros(builder: ir.IRBuilder, buffer: ir.Value) -> None:
    emit_store(builder, buffer, FLOAT_VECTOR(None))


@define_intrinsic(types.voidptr(types.int64))
def int_to_pointer(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, cgutils.voidptr_t)


@define_intrinsic(types.int64(types.voidptr))
def pointer_to_int(builder: ir.IRBuilder, start: ir.Value) -> ir.Value:
    return builder.ptrtoint(start, ir.IntType(64))


def _define_pointer_cast(element: types.Type, llvm_type: ir.Type) -> Any:
    return define_intrinsic(types.CPointer(element)(types.voidptr))(
        lambda b, start: b.bitcast(start, llvm_type.as_pointer())
    )


# Typed pointers for indexing. These compile much faster than `numba.carray`.
as_float32_pointer = _define_pointer_cast(types.float32, ir.FloatType())
as_int64_pointer = _define_pointer_cast(types.int64, ir.IntType(64))
as_int32_pointer = _define_pointer_cast(types.int32, I32)


def make_record_reader(dtype: np.dtype) -> Any:
    """Return an intrinsic that casts an address to a record of the structured `dtype`."""
    llvm_type = ir.ArrayType(ir.IntType(8), dtype.itemsize)
    return define_intrinsic(from_dtype(dtype)(types.voidptr))(lambda b, start: b.bitcast(start, llvm_type.as_pointer()))


@define_intrinsic(types.voidptr(types.voidptr, types.int64))
def offset_pointer(builder: ir.IRBuilder, start: ir.Value, byte_offset: ir.Value) -> ir.Value:
    return builder.gep(start, [byte_offset])


@define_intrinsic(types.none(types.voidptr, types.voidptr, types.int64))
def copy_bytes(builder: ir.IRBuilder, destination: ir.Value, source: ir.Value, byte_count: ir.Value) -> None:
    cgutils.raw_memcpy(builder, destination, source, byte_count, itemsize=1)


@define_intrinsic(types.none(types.voidptr))
def prefetch(builder: ir.IRBuilder, source: ir.Value) -> None:
    """Prefetch the cache line at `source`, which need not be a valid address."""
    read_access, max_locality, data_cache = I32(0), I32(3), I32(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), source, read_access, max_locality, data_cache)


@define_intrinsic(float_vector(types.voidptr))
def load_float32(builder: ir.IRBuilder, source: ir.Value) -> ir.Value:
    return emit_load(builder, source, FLOAT_VECTOR)


@define_intrinsic(float_vector(types.voidptr))
def load_float16(builder: ir.IRBuilder, source: ir.Value) -> ir.Value:
    return builder.fpext(emit_load(builder, source, _FLOAT16_VECTOR), FLOAT_VECTOR)


@define_intrinsic(float_vector(types.voidptr))
def load_bfloat16(builder: ir.IRBuilder, source: ir.Value) -> ir.Value:
    return builder.bitcast(
        builder.shl(builder.zext(emit_load(builder, source, _INT16_VECTOR), INT32_VECTOR), INT32_VECTOR(16)),
        FLOAT_VECTOR,
    )


@define_intrinsic(types.none(types.voidptr, float_vector))
def store_float32(builder: ir.IRBuilder, destination: ir.Value, values: ir.Value) -> None:
    emit_store(builder, destination, values)


@define_intrinsic(types.none(types.voidptr, float_vector))
def store_float16(builder: ir.IRBuilder, destination: ir.Value, values: ir.Value) -> None:
    emit_store(builder, destination, builder.fptrunc(values, _FLOAT16_VECTOR))


@define_intrinsic(types.none(types.voidptr, float_vector))
def store_bfloat16(builder: ir.IRBuilder, destination: ir.Value, values: ir.Value) -> None:
    if not {"+avx512bf16", "+avx512dq"} <= TARGET_FEATURES:
        emit_store(builder, destination, _emit_bfloat16(builder, values))
        return
    # The AVX-512 instruction flushes subnormals and produces other NaN payloads, so both take the emulated path.
    parts = [emit_shuffle(builder, values, list(range(start, start + 16))) for start in range(0, LANES, 16)]
    mask, nan_or_subnormal = ir.VectorType(ir.IntType(1), 16), I32(0xA1)
    masks = (emit_call(builder, "llvm.x86.avx512.fpclass.ps.512", mask, part, nan_or_subnormal) for part in parts)
    needs_emulation = cgutils.is_true(builder, builder.bitcast(functools.reduce(builder.or_, masks), _I16))
    with builder.if_else(needs_emulation, likely=False) as (emulated, native):
        with emulated:
            emit_store(builder, destination, _emit_bfloat16(builder, values))
        with native:
            low, high = (
                emit_call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(_I16, 32), upper, lower)
                for lower, upper in (parts[:2], parts[2:])
            )
            emit_store(builder, destination, builder.shuffle_vector(low, high, INT32_VECTOR(list(range(LANES)))))


def _emit_bfloat16(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    bits = builder.bitcast(values, INT32_VECTOR)
    odd = builder.and_(builder.lshr(bits, INT32_VECTOR(16)), INT32_VECTOR(1))
    rounded = builder.add(bits, builder.add(odd, INT32_VECTOR(0x7FFF)))
    nan = builder.sext(builder.fcmp_unordered("uno", values, values), INT32_VECTOR)
    return builder.trunc(builder.lshr(builder.or_(rounded, nan), INT32_VECTOR(16)), _INT16_VECTOR)


def emit_call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_magnitude_bits(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """The bits of `|values|` as integers. They order as the magnitudes do, with NaN as the largest."""
    return builder.and_(builder.bitcast(values, INT32_VECTOR), INT32_VECTOR(0x7FFFFFFF))


def emit_load(builder: ir.IRBuilder, source: ir.Value, vector: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(source, vector.as_pointer()), align=1)


def emit_store(builder: ir.IRBuilder, destination: ir.Value, values: ir.Value) -> None:
    builder.store(values, builder.bitcast(destination, values.type.as_pointer()), align=1)


def emit_splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    vector = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(vector, vector, INT32_VECTOR(None))


def emit_shuffle(builder: ir.IRBuilder, values: ir.Value, indices: list[int]) -> ir.Value:
    return builder.shuffle_vector(values, values, ir.VectorType(I32, len(indices))(indices))
