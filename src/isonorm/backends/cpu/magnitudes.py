"""Vector operations on magnitudes and scales. Non-negative floats order as their bits do, with NaN as the largest."""

from llvmlite import ir
from numba import types

from isonorm.backends.cpu.simd import (
    FLOAT_VECTOR,
    I32,
    INT32_VECTOR,
    LANES,
    define_intrinsic,
    emit_call,
    emit_magnitude_bits,
    emit_shuffle,
    emit_splat,
    emit_store,
    float_vector,
)

_ONE_BITS, _INFINITY_BITS = 0x3F800000, 0x7F800000


@define_intrinsic(float_vector(float_vector, float_vector))
def max_magnitude(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """The lanewise maximum of `|first|` and `|second|`."""
    return builder.bitcast(
        emit_min_max(builder, "umax", *(emit_magnitude_bits(builder, v) for v in (first, second))), FLOAT_VECTOR
    )


@define_intrinsic(float_vector(float_vector, float_vector))
def min_magnitude(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.bitcast(
        emit_min_max(builder, "umin", *(emit_magnitude_bits(builder, v) for v in (first, second))), FLOAT_VECTOR
    )


@define_intrinsic(float_vector(float_vector, float_vector, types.float32))
def select_finite(builder: ir.IRBuilder, tested: ir.Value, values: ir.Value, otherwise: ir.Value) -> ir.Value:
    finite = builder.icmp_unsigned("<", emit_magnitude_bits(builder, tested), INT32_VECTOR(_INFINITY_BITS))
    return builder.select(finite, values, emit_splat(builder, otherwise))


@define_intrinsic(float_vector(float_vector))
def zero_to_infinity(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("==", values, FLOAT_VECTOR(None)), FLOAT_VECTOR(float("inf")), values)


@define_intrinsic(types.none(types.voidptr, float_vector, types.int32))
def store_group_maxima(
    builder: ir.IRBuilder, destination: ir.Value, magnitudes: ir.Value, group_size: ir.Value
) -> None:
    """Store one maximum per `group_size` lanes if that is 16 or 32, and otherwise the maximum of all lanes."""
    bits = builder.bitcast(magnitudes, INT32_VECTOR)
    for half in (8, 4, 2, 1):  # of the remaining lanes of each quarter
        lower = [2 * half * quarter + k for quarter in range(4) for k in range(half)]
        bits = _emit_max_of_lanes(builder, bits, lower, [lane + half for lane in lower])
    pairs = _emit_max_of_lanes(builder, bits, [0, 2], [1, 3])
    overall_max = emit_call(
        builder, f"llvm.vector.reduce.umax.v{LANES}i32", I32, builder.bitcast(magnitudes, INT32_VECTOR)
    )
    emit_store(builder, destination, overall_max)
    for size, maxima in ((16, bits), (32, pairs)):
        with builder.if_then(builder.icmp_signed("==", group_size, I32(size))):
            emit_store(builder, destination, maxima)


def _emit_max_of_lanes(builder: ir.IRBuilder, bits: ir.Value, left: list[int], right: list[int]) -> ir.Value:
    return emit_min_max(builder, "umax", emit_shuffle(builder, bits, left), emit_shuffle(builder, bits, right))


@define_intrinsic(float_vector(float_vector, types.float32))
def divide_to_power_of_2(builder: ir.IRBuilder, amax: ir.Value, divisor: ir.Value) -> ir.Value:
    """`amax / divisor`, rounded up to a power of two of at least 2⁻¹²⁶.

    The difference of two floats' bits crosses a multiple of 2²³ where their quotient crosses a power of two.
    """
    difference = builder.sub(
        builder.bitcast(amax, INT32_VECTOR), builder.bitcast(emit_splat(builder, divisor), INT32_VECTOR)
    )
    rounded_up = emit_min_max(
        builder, "smax", builder.add(difference, INT32_VECTOR(_ONE_BITS + 0x7FFFFF)), INT32_VECTOR(0x800000)
    )
    return builder.bitcast(builder.and_(rounded_up, INT32_VECTOR(_INFINITY_BITS)), FLOAT_VECTOR)


@define_intrinsic(float_vector(float_vector))
def negate_exponent(builder: ir.IRBuilder, powers_of_two: ir.Value) -> ir.Value:
    return builder.bitcast(
        builder.sub(INT32_VECTOR(2 * _ONE_BITS), builder.bitcast(powers_of_two, INT32_VECTOR)), FLOAT_VECTOR
    )


@define_intrinsic(types.none(types.voidptr, types.int32))
def atomic_max(builder: ir.IRBuilder, destination: ir.Value, bits: ir.Value) -> None:
    """An atomic maximum that skips the write if it would not change the value, so the cache line stays shared."""
    slot = builder.bitcast(destination, I32.as_pointer())
    with builder.if_then(builder.icmp_unsigned(">", bits, builder.load_atomic(slot, "monotonic", 4))):
        builder.atomic_rmw("umax", slot, bits, "monotonic")


def emit_min_max(builder: ir.IRBuilder, operation: str, first: ir.Value, second: ir.Value) -> ir.Value:
    return emit_call(builder, f"llvm.{operation}.v{first.type.count}i32", first.type, first, second)
