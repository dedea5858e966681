"""Conversions between float32 and quantized values. `FORMAT` is a compile-time `NumberFormat`.

Quantized values are bit patterns in the low bits of integers. Encoding rounds to nearest even, and saturates.
"""

import triton
import triton.language as tl

ROUND_AND_PACK_PTX = tl.constexpr("""{
    .reg .s32 a, b, c, d, high;
    cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
    cvt.pack.sat.s8.s32.b32 high, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, high;
}""")


@triton.jit
def encode_values(
    values: tl.tensor, FORMAT: tl.constexpr, MAX_VALUE: tl.constexpr, IS_HOPPER: tl.constexpr
) -> tl.tensor:
    """Encode float32 `values` as one uint8 each, saturating at `MAX_VALUE`.

    Only Hopper uses hardware conversions, since only those are tested on every rounding tie.
    """
    if IS_HOPPER and FORMAT.name == "int8":
        encoded = tl.inline_asm_elementwise(ROUND_AND_PACK_PTX, "=r,r,r,r,r", [values], tl.uint8, True, 4)
    elif FORMAT.name == "int8":
        encoded = _encode_int8(values)
    elif IS_HOPPER and (FORMAT.name == "e4m3" or FORMAT.name == "e5m2"):
        if FORMAT.max_value > MAX_VALUE:
            values = tl.clamp(values, -MAX_VALUE, MAX_VALUE, tl.PropagateNan.ALL)
        encoded = values.to(tl.float8e4nv if FORMAT.name == "e4m3" else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        encoded = _encode_float8(values, FORMAT, MAX_VALUE)
    return encoded.to(tl.uint8)


@triton.jit
def _encode_int8(values: tl.tensor) -> tl.tensor:
    clamped = tl.where(values == values, tl.minimum(tl.maximum(values, -128.0), 127.0), 0.0)
    return (clamped + 1.5 * 2.0**23).to(tl.int32, bitcast=True)  # the ULP is 1 from 2²³ to 2²⁴


@triton.jit
def _encode_float8(values: tl.tensor, FORMAT: tl.constexpr, MAX_VALUE: tl.constexpr) -> tl.tensor:
    # Adding a power of two whose ULP equals the format's ULP rounds the value, and leaves its ULP count in the low
    # bits.
    DROPPED_BITS: tl.constexpr = 23 - FORMAT.mantissa_bits
    MIN_NORMAL_BITS: tl.constexpr = (128 - FORMAT.exponent_bias) << 23
    magnitude = tl.minimum(tl.abs(values), MAX_VALUE)
    binade = tl.maximum(magnitude.to(tl.int32, bitcast=True) & 0x7F800000, MIN_NORMAL_BITS)
    magic_bits = binade + (DROPPED_BITS << 23)
    ulp_count = (magnitude + magic_bits.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - magic_bits
    encoded = ulp_count + ((binade - MIN_NORMAL_BITS) >> DROPPED_BITS)
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    if FORMAT.nan_code == 0x80:  # FNUZ formats use the bit pattern of -0 for NaN
        sign = tl.where(encoded == 0, 0, sign)
    return tl.where(values == values, encoded | sign, FORMAT.nan_code)


@triton.jit
def encode_e2m1(values: tl.tensor, WORD_BYTES: tl.constexpr, IS_HOPPER: tl.constexpr) -> tl.tensor:
    """Encode `[rows, columns]` float32 values as FP4, packed into words of `WORD_BYTES`, low nibble first."""
    COUNT: tl.constexpr = 2 * WORD_BYTES
    if not IS_HOPPER:  # on Hopper, a multiplication returns NaN with a clear sign bit
        values = tl.where(values == values, values, 0.0)
    # The float32 ULP is 1/2 below 2²³ and 1 above, as E2M1's is around 2. So the first sum gives the E2M1 index for
    # magnitudes up to 4, and the second adds 1 above 5. The products are exact, and saturation to [0, 1] is a free
    # instruction modifier.
    BIAS_BITS: tl.constexpr = 0x4AFFFFFC  # the bits of 2²³ - 2
    magnitude = tl.abs(values)
    biased_index = tl.fma(_saturate(magnitude * 0.25), 4.0, 2.0**23 - 2) + _saturate(tl.fma(magnitude, 0.5, -2.0))

    words = _pack_nibbles(biased_index.to(tl.uint32, bitcast=True), COUNT) - BIAS_BITS * (16**COUNT // 15) % 2**32
    signs = _pack_signs(values.to(tl.uint32, bitcast=True), COUNT, IS_HOPPER)
    return words | (signs & 0x88888888)


@triton.jit
def _saturate(values: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values, 0.0), 1.0)


@triton.jit
def _pack_nibbles(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Sum each `COUNT` consecutive values, with value i shifted left by 4 * i bits."""
    for level in tl.static_range(COUNT.bit_length() - 1):
        low, high = _split_even_odd(values)
        values = low + (high << (4 << level))
    return values


@triton.jit
def _pack_signs(bits: tl.tensor, COUNT: tl.constexpr, IS_HOPPER: tl.constexpr) -> tl.tensor:
    """Pack the signs of each `COUNT` consecutive values into the high bit of each nibble. Other bits are undefined."""
    if IS_HOPPER and COUNT == 8:
        # Byte permutes take a third of the instructions of one shift per sign.
        even, odd = _split_even_odd(bits)
        signs = ((_gather_high_bytes(even) >> 4) & 0x0F0F0F0F) | (_gather_high_bytes(odd) & 0xF0F0F0F0)
    else:
        signs = _pack_nibbles(bits >> 28, COUNT)
    return signs


@triton.jit
def _gather_high_bytes(words: tl.tensor) -> tl.tensor:
    first, second = _split_even_odd(words)
    halves = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x73;", "=r,r,r", [first, second], tl.uint32, True, 1)
    first, second = _split_even_odd(halves)
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x5410;", "=r,r,r", [first, second], tl.uint32, True, 1)


@triton.jit
def _split_even_odd(values: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))


@triton.jit
def decode_values(encoded: tl.tensor, FORMAT: tl.constexpr, IS_HOPPER: tl.constexpr) -> tl.tensor:
    """Decode each byte to float32, or for FP4, each low nibble."""
    if FORMAT.name == "int8":
        values = encoded.to(tl.int8, bitcast=True).to(tl.float32)
    elif IS_HOPPER and FORMAT.name == "e4m3":
        values = encoded.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        # An arithmetic shift keeps the sign bit, and aligns the exponent and mantissa with float32's. The
        # multiplication then corrects the exponent bias.
        EXPONENT_BITS: tl.constexpr = FORMAT.bits - 1 - FORMAT.mantissa_bits
        VALUE_MASK: tl.constexpr = -(2**31) + ((2 ** (FORMAT.bits - 1) - 1) << (23 - FORMAT.mantissa_bits))
        bits = encoded.to(tl.int32)
        shifted = ((bits << (32 - FORMAT.bits)) >> (8 - EXPONENT_BITS)) & VALUE_MASK
        values = shifted.to(tl.float32, bitcast=True) * 2.0 ** (127 - FORMAT.exponent_bias)
        if FORMAT.bits == 8:
            values = tl.where(((bits & 0x7F) > FORMAT.max_code) | (bits == FORMAT.nan_code), float("nan"), values)
    return values


@triton.jit
def decode_e8m0(encoded: tl.tensor) -> tl.tensor:
    """Decode E8M0 scales to float32. 0 is the subnormal 2⁻¹²⁷, and 255 is NaN."""
    bits = encoded.to(tl.int32) << 23
    return tl.where((encoded == 0) | (encoded == 255), bits | 0x400000, bits).to(tl.float32, bitcast=True)


@triton.jit
def get_magnitude_bits(values: tl.tensor) -> tl.tensor:
    """The bits of `|values|` as int32. They order as the magnitudes do, with NaN as the largest."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
