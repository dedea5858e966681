"""The GEMM microkernel, on packed panels whose rows are `PANEL_PITCH` words apart.

A dot product has 16 accumulator lanes, which are then summed pairwise. The result does not depend on the tile height. A
word is one float32, or a pair of bfloat16 where the processor multiplies those twice as fast.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from isonorm.backends.cpu.jit import TARGET_FEATURES
from isonorm.backends.cpu.simd import (
    FLOAT_VECTOR,
    I32,
    LANES,
    MICROKERNEL_ROWS,
    define_intrinsic,
    emit_call,
    emit_load,
    emit_shuffle,
    emit_store,
    float_vector,
)

CHUNK_WORDS = 512  # words per panel row
PANEL_PITCH = CHUNK_WORDS + 16  # a power-of-two stride would cause cache set conflicts
WEIGHT_ROWS, ACCUMULATOR_LANES = 4, 16
HAS_BF16_DOT = {"+avx512bf16", "+sse4a"} <= TARGET_FEATURES  # AMD only: not measured on Intel

# `vdpbf16ps` flushes subnormals. Inputs of at least 2⁻⁵⁵ produce none, since every sum is a multiple of 2⁻¹²⁴.
_MIN_SAFE_BITS = (127 - 55) << 7

_VECTOR, _INT32_VECTOR = ir.VectorType(ir.FloatType(), ACCUMULATOR_LANES), ir.VectorType(I32, ACCUMULATOR_LANES)
_I16 = ir.IntType(16)
_INT16_VECTOR, _DOUBLE_INT16_VECTOR = ir.VectorType(_I16, LANES), ir.VectorType(_I16, 2 * LANES)

MultiplyAdd = Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]


def _emit_float32_fma(b: ir.IRBuilder, left: ir.Value, right: ir.Value, acc: ir.Value) -> ir.Value:
    return emit_call(b, f"llvm.fma.v{ACCUMULATOR_LANES}f32", _VECTOR, left, right, acc)


def _emit_emulated_bf16_dot(b: ir.IRBuilder, left: ir.Value, right: ir.Value, acc: ir.Value) -> ir.Value:
    for shift in (0, 16):
        halves = (
            b.and_(b.shl(b.bitcast(side, _INT32_VECTOR), _INT32_VECTOR(shift)), _INT32_VECTOR(-(1 << 16)))
            for side in (left, right)
        )
        first, second = (b.bitcast(half, _VECTOR) for half in halves)
        acc = _emit_float32_fma(b, first, second, acc)
    return acc


def _emit_bf16_dot(b: ir.IRBuilder, left: ir.Value, right: ir.Value, acc: ir.Value) -> ir.Value:
    if not HAS_BF16_DOT:  # this branch of the kernel is compiled even where it never runs
        return _emit_emulated_bf16_dot(b, left, right, acc)
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return emit_call(b, name, _VECTOR, acc, b.bitcast(left, _INT32_VECTOR), b.bitcast(right, _INT32_VECTOR))


def _define_microkernel(row_count: int, multiply_add: MultiplyAdd) -> Any:
    @define_intrinsic(types.none(types.voidptr, types.int64, types.voidptr, types.voidptr, types.int64))
    def add_dots(
        b: ir.IRBuilder,
        accumulators: ir.Value,
        row_stride: ir.Value,
        x: ir.Value,
        weight: ir.Value,
        word_count: ir.Value,
    ) -> None:
        """Add `x @ weight.T` to `accumulators`, whose rows are `row_stride` bytes apart."""
        index_type = word_count.type
        partial_sums = [
            [cgutils.alloca_once_value(b, _VECTOR(None)) for _ in range(WEIGHT_ROWS)] for _ in range(row_count)
        ]
        with cgutils.for_range_slice(
            b, index_type(0), b.mul(word_count, index_type(4)), index_type(4 * ACCUMULATOR_LANES)
        ) as (offset, _):
            x_vectors, weight_vectors = (
                [
                    emit_load(b, b.gep(panel, [b.add(offset, index_type(4 * PANEL_PITCH * row))]), _VECTOR)
                    for row in range(rows)
                ]
                for panel, rows in ((x, row_count), (weight, WEIGHT_ROWS))
            )
            for left, slots in zip(x_vectors, partial_sums, strict=True):
                for right, slot in zip(weight_vectors, slots, strict=True):
                    b.store(multiply_add(b, left, right, b.load(slot)), slot)
        dots = _emit_pairwise_sums(b, [b.load(slot) for slots in partial_sums for slot in slots])
        for row in range(row_count):
            row_dots = emit_shuffle(b, dots, list(range(row * WEIGHT_ROWS, (row + 1) * WEIGHT_ROWS)))
            destination = b.gep(accumulators, [b.mul(row_stride, index_type(row))])
            emit_store(b, destination, b.fadd(emit_load(b, destination, row_dots.type), row_dots))

    return add_dots


def _emit_pairwise_sums(b: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """A vector whose lane i is the pairwise sum of `vectors[i]`. Two vectors share each level's shuffles."""
    for _ in range(ACCUMULATOR_LANES.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [
            b.fadd(
                *(
                    b.shuffle_vector(first, second, _INT32_VECTOR(list(range(side, 2 * ACCUMULATOR_LANES, 2))))
                    for side in (0, 1)
                )
            )
            for first, second in pairs
        ]
    return vectors[0]


add_float32_row = _define_microkernel(1, _emit_float32_fma)
add_float32_tile = _define_microkernel(MICROKERNEL_ROWS, _emit_float32_fma)
add_bf16_row = _define_microkernel(1, _emit_bf16_dot)
add_bf16_tile = _define_microkernel(MICROKERNEL_ROWS, _emit_bf16_dot)
add_emulated_bf16_row = _define_microkernel(1, _emit_emulated_bf16_dot)


# While a row is packed, the lower half of a float vector holds each lane's minimum magnitude as int16 bits minus 1, so
# that zero wraps to the maximum.
@define_intrinsic(float_vector())
def init_min_magnitudes(b: ir.IRBuilder) -> ir.Value:
    return b.bitcast(_DOUBLE_INT16_VECTOR(-1), FLOAT_VECTOR)


@define_intrinsic(float_vector(types.voidptr, types.voidptr, float_vector))
def pack_bf16(b: ir.IRBuilder, destination: ir.Value, source: ir.Value, min_magnitudes: ir.Value) -> ir.Value:
    """Copy `LANES` bfloat16 values, and return the updated `min_magnitudes`."""
    values = emit_load(b, source, _INT16_VECTOR)
    emit_store(b, destination, values)
    keys = b.sub(b.and_(values, _INT16_VECTOR(0x7FFF)), _INT16_VECTOR(1))
    keys = emit_call(b, f"llvm.umin.v{LANES}i16", _INT16_VECTOR, keys, _emit_lower_half(b, min_magnitudes))
    return b.bitcast(emit_shuffle(b, keys, 2 * list(range(LANES))), FLOAT_VECTOR)


@define_intrinsic(types.int64(float_vector))
def may_underflow(b: ir.IRBuilder, min_magnitudes: ir.Value) -> ir.Value:
    """1 if a packed value is nonzero and below 2⁻⁵⁵, and otherwise 0."""
    is_below_limit = b.icmp_unsigned("<", _emit_lower_half(b, min_magnitudes), _INT16_VECTOR(_MIN_SAFE_BITS - 1))
    return b.zext(emit_call(b, f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), is_below_limit), ir.IntType(64))


def _emit_lower_half(b: ir.IRBuilder, min_magnitudes: ir.Value) -> ir.Value:
    return emit_shuffle(b, b.bitcast(min_magnitudes, _DOUBLE_INT16_VECTOR), list(range(LANES)))
