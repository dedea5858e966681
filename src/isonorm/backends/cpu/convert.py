"""Conversions between float vectors and buffers of quantized values. Encoding rounds to nearest even, and saturates."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from isonorm.backends.cpu.dtypes import FormatParams
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.magnitudes import emit_min_max
from isonorm.backends.cpu.simd import (
    FLOAT_VECTOR,
    I32,
    INT32_VECTOR,
    LANES,
    define_intrinsic,
    emit_load,
    emit_magnitude_bits,
    emit_shuffle,
    emit_splat,
    emit_store,
    float_vector,
)
from isonorm.core import formats

_BYTE_VECTOR, _PACKED_FP4_VECTOR = ir.VectorType(ir.IntType(8), LANES), ir.VectorType(ir.IntType(8), LANES // 2)
_FORMAT_PARAMS = types.NamedUniTuple(types.int64, len(FormatParams._fields), FormatParams)
E4M3_PARAMS, E4M3_MAX = FormatParams.from_dtype(formats.E4M3), np.float32(formats.FORMATS[formats.E4M3].max_value)


@inline_jit
def encode_values(destination: Any, values: Any, format_params: FormatParams, max_value: np.float32) -> None:
    if format_params.mantissa_bits:
        _encode_float(destination, values, max_value, format_params)
    else:
        _encode_int8(destination, values)


@inline_jit
def decode_values(source: Any, format_params: FormatParams) -> Any:
    return _decode_float(source, format_params) if format_params.mantissa_bits else _decode_int8(source)


@define_intrinsic(types.none(types.voidptr, float_vector))
def _encode_int8(b: ir.IRBuilder, destination: ir.Value, values: ir.Value) -> None:
    values = b.select(b.fcmp_ordered("ord", values, values), values, FLOAT_VECTOR(None))
    for predicate, bound in (("<", FLOAT_VECTOR(127.0)), (">", FLOAT_VECTOR(-128.0))):
        values = b.select(b.fcmp_ordered(predicate, values, bound), values, bound)
    # The ULP is 1 from 2²³ to 2²⁴.
    emit_store(
        b, destination, b.trunc(b.bitcast(b.fadd(values, FLOAT_VECTOR(1.5 * 2**23)), INT32_VECTOR), _BYTE_VECTOR)
    )


@define_intrinsic(float_vector(types.voidptr))
def _decode_int8(b: ir.IRBuilder, source: ir.Value) -> ir.Value:
    return b.sitofp(emit_load(b, source, _BYTE_VECTOR), FLOAT_VECTOR)


@define_intrinsic(types.none(types.voidptr, float_vector, types.float32, _FORMAT_PARAMS))
def _encode_float(
    b: ir.IRBuilder, destination: ir.Value, values: ir.Value, max_value: ir.Value, format_params: ir.Value
) -> None:
    # Adding a power of two whose ULP equals the format's ULP rounds the value, and leaves its ULP count in the low
    # bits.
    bits, mantissa_bits, bias, _, nan_code = _splat_format_params(b, format_params)
    dropped_bits = b.sub(INT32_VECTOR(23), mantissa_bits)
    min_normal_bits = b.shl(b.sub(INT32_VECTOR(128), bias), INT32_VECTOR(23))
    magnitude = emit_min_max(
        b, "umin", emit_magnitude_bits(b, values), b.bitcast(emit_splat(b, max_value), INT32_VECTOR)
    )
    binade = emit_min_max(b, "umax", b.and_(magnitude, INT32_VECTOR(0x7F800000)), min_normal_bits)
    magic_bits = b.add(binade, b.shl(dropped_bits, INT32_VECTOR(23)))
    sum_bits = b.bitcast(b.fadd(b.bitcast(magnitude, FLOAT_VECTOR), b.bitcast(magic_bits, FLOAT_VECTOR)), INT32_VECTOR)
    encoded = b.add(b.sub(sum_bits, magic_bits), b.lshr(b.sub(binade, min_normal_bits), dropped_bits))

    signed = b.or_(
        encoded, b.shl(b.lshr(b.bitcast(values, INT32_VECTOR), INT32_VECTOR(31)), b.sub(bits, INT32_VECTOR(1)))
    )
    is_unsigned_zero = b.and_(
        b.icmp_signed("==", nan_code, INT32_VECTOR(0x80)), b.icmp_signed("==", encoded, INT32_VECTOR(None))
    )
    signed = b.select(is_unsigned_zero, encoded, signed)  # FNUZ formats use the bit pattern of -0 for NaN
    encoded = b.trunc(b.select(b.fcmp_ordered("ord", values, values), signed, nan_code), _BYTE_VECTOR)
    with b.if_else(b.icmp_signed("==", b.extract_element(bits, I32(0)), I32(4))) as (packed, unpacked):
        with packed:
            low, high = (emit_shuffle(b, encoded, list(range(offset, LANES, 2))) for offset in (0, 1))
            emit_store(b, destination, b.or_(low, b.shl(high, _PACKED_FP4_VECTOR(4))))
        with unpacked:
            emit_store(b, destination, encoded)


@define_intrinsic(float_vector(types.voidptr, _FORMAT_PARAMS))
def _decode_float(b: ir.IRBuilder, source: ir.Value, format_params: ir.Value) -> ir.Value:
    """Reads `LANES` bytes, of which FP4 uses the first half."""
    bits, mantissa_bits, bias, max_code, nan_code = _splat_format_params(b, format_params)
    stored, packed = emit_load(b, source, _BYTE_VECTOR), b.icmp_signed("==", bits, INT32_VECTOR(4))
    nibbles = b.zext(emit_shuffle(b, stored, [lane // 2 for lane in range(LANES)]), INT32_VECTOR)
    encoded = b.select(packed, b.lshr(nibbles, INT32_VECTOR([0, 4] * (LANES // 2))), b.zext(stored, INT32_VECTOR))
    left_aligned = b.shl(encoded, b.sub(INT32_VECTOR(32), bits))
    magnitude = b.lshr(emit_magnitude_bits(b, left_aligned), b.sub(INT32_VECTOR(32), bits))

    # A subnormal is decoded with an implicit leading 1, which is then subtracted: x86 multiplies subnormals slowly.
    min_normal_bits = b.shl(b.sub(INT32_VECTOR(128), bias), INT32_VECTOR(23))
    shifted = b.add(b.shl(magnitude, b.sub(INT32_VECTOR(23), mantissa_bits)), min_normal_bits)
    normal = b.bitcast(b.sub(shifted, INT32_VECTOR(1 << 23)), FLOAT_VECTOR)
    subnormal = b.fsub(b.bitcast(shifted, FLOAT_VECTOR), b.bitcast(min_normal_bits, FLOAT_VECTOR))
    values = b.select(b.icmp_unsigned("<", magnitude, b.shl(INT32_VECTOR(1), mantissa_bits)), subnormal, normal)
    values = b.bitcast(
        b.or_(b.bitcast(values, INT32_VECTOR), b.and_(left_aligned, INT32_VECTOR(-(1 << 31)))), FLOAT_VECTOR
    )
    nan = b.or_(b.icmp_unsigned(">", magnitude, max_code), b.icmp_signed("==", encoded, nan_code))
    return b.select(b.and_(nan, b.not_(packed)), FLOAT_VECTOR(float("nan")), values)


@define_intrinsic(types.none(types.voidptr, float_vector))
def encode_e8m0(b: ir.IRBuilder, destination: ir.Value, powers_of_two: ir.Value) -> None:
    emit_store(b, destination, b.trunc(b.lshr(b.bitcast(powers_of_two, INT32_VECTOR), INT32_VECTOR(23)), _BYTE_VECTOR))


@define_intrinsic(float_vector(types.voidptr))
def decode_e8m0(b: ir.IRBuilder, source: ir.Value) -> ir.Value:
    encoded = b.zext(emit_load(b, source, _BYTE_VECTOR), INT32_VECTOR)
    bits = b.shl(encoded, INT32_VECTOR(23))
    is_0_or_255 = b.icmp_unsigned(">", b.sub(encoded, INT32_VECTOR(1)), INT32_VECTOR(253))
    return b.bitcast(b.select(is_0_or_255, b.or_(bits, INT32_VECTOR(0x400000)), bits), FLOAT_VECTOR)  # 2⁻¹²⁷ and NaN


def _splat_format_params(b: ir.IRBuilder, format_params: ir.Value) -> list[ir.Value]:
    return [emit_splat(b, b.trunc(field, I32)) for field in cgutils.unpack_tuple(b, format_params)]
