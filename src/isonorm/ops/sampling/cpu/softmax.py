"""The elementwise arithmetic of docs/logprobs.md, on vectors. `gpu/softmax.py` has the same names."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.exponential import EXP_ROUNDING_BIAS, EXP_SCALE, LN2, evaluate_polynomial
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.simd import FLOAT_VECTOR, INT32_VECTOR, ONE, define_intrinsic, float_vector, fma, splat
from isonorm.ops.sampling import constants

MIN_TEMPERATURE, MAX_TEMPERATURE = map(np.float32, (constants.MIN_TEMPERATURE, constants.MAX_TEMPERATURE))
TWO_LOG2_E, MIN_HALF_DIFFERENCE = map(np.float32, (constants.TWO_LOG2_E, constants.MIN_HALF_DIFFERENCE))
EXP2_SERIES = tuple(map(np.float32, constants.EXP2_SERIES))
LOG1P_SERIES = tuple(map(np.float32, constants.LOG1P_SERIES))
HALF, TWO, NAN = map(np.float32, (0.5, 2, np.nan))
EXPONENT_FIELD_BIAS = np.float32(1.5 * 2**23 + 127)  # adding an integer leaves its biased exponent in the low bits


class Temperature(NamedTuple):
    """Factors derived from a row's temperature. All are NaN if it is out of range."""

    reciprocal: np.float32
    exponent_factor: np.float32  # from a half difference to a base-2 exponent
    min_half_difference: np.float32


class Statistics(NamedTuple):
    """Of a row or a segment: `sum(exp((x - max_logit) / temperature))` is `1 + tail_sum`."""

    max_logit: np.float32
    tail_sum: np.float32


@inline_jit
def make_temperature(value: np.float32) -> Temperature:
    value = value if MIN_TEMPERATURE <= value <= MAX_TEMPERATURE else NAN
    reciprocal = ONE / value
    return Temperature(reciprocal, reciprocal * TWO_LOG2_E, value * MIN_HALF_DIFFERENCE)


@inline_jit
def compute_half_difference(logits: Any, max_logit: np.float32) -> Any:
    return fma(logits, splat(HALF), splat(max_logit * -HALF))


@inline_jit
def compute_exp_factors(logits: Any, max_logit: np.float32, temperature: Temperature) -> tuple[Any, Any]:
    """A mantissa and a power of two whose product is `exp((logits - max_logit) / temperature) / EXP_SCALE`."""
    half_difference, bound = compute_half_difference(logits, max_logit), temperature.min_half_difference
    clamped = simd.select_less_than(half_difference, bound, splat(bound), half_difference)
    rounded = fma(clamped, splat(temperature.exponent_factor), splat(EXP_ROUNDING_BIAS))
    fraction = fma(clamped, splat(temperature.exponent_factor), splat(EXP_ROUNDING_BIAS) - rounded)
    return evaluate_polynomial(fraction, EXP2_SERIES), simd.low_bits_as_exponent(rounded)


@inline_jit
def compute_log1p(value: np.float32) -> np.float32:
    """`log(1 + value)`, for `value` from 0 to 2**21."""
    exponent = _get_nearest_exponent(splat(value + ONE))
    scale = simd.low_bits_as_exponent(splat(EXPONENT_FIELD_BIAS) - exponent)
    reduced = fma(splat(value), scale, scale - ONE)
    logarithm = fma(reduced * reduced, evaluate_polynomial(reduced, LOG1P_SERIES), reduced)
    return simd.extract_first(fma(exponent, splat(LN2[0]), fma(exponent, splat(LN2[1]), logarithm)))


@inline_jit
def compute_logprobs(logits: Any, max_logit: np.float32, log_denominator: np.float32, temperature: Temperature) -> Any:
    """`log_denominator` is `compute_log1p(tail_sum)`."""
    return fma(compute_half_difference(logits, max_logit), splat(temperature.reciprocal * TWO), splat(-log_denominator))


@inline_jit
def compute_logit_gradients(
    logits: Any, dy: Any, dy_sum: np.float32, statistics: Statistics, temperature: Temperature
) -> Any:
    """`(dy - dy_sum * softmax) / temperature`. For a probability above 1/2, `1 - softmax` comes from `tail_sum`."""
    max_probability = ONE / (statistics.tail_sum + ONE)
    mantissa, power_of_2 = compute_exp_factors(logits, statistics.max_logit, temperature)
    general = fma(mantissa * power_of_2 * (max_probability * EXP_SCALE), splat(-dy_sum), dy)
    dominant = fma(splat(statistics.tail_sum * max_probability), splat(dy_sum), dy - dy_sum)
    dominant_logit = statistics.max_logit if statistics.tail_sum < ONE else NAN
    return select_equal(logits, dominant_logit, dominant, general) * temperature.reciprocal


@define_intrinsic(float_vector(float_vector, types.float32, float_vector, float_vector))
def select_equal(
    builder: ir.IRBuilder, tested: ir.Value, value: ir.Value, if_equal: ir.Value, otherwise: ir.Value
) -> ir.Value:
    return builder.select(builder.fcmp_ordered("==", tested, simd.emit_splat(builder, value)), if_equal, otherwise)


@define_intrinsic(float_vector(float_vector))
def _get_nearest_exponent(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """The integer k for which `values / 2**k` is from sqrt(1/2) to sqrt(2)."""
    offset_bits = builder.sub(builder.bitcast(values, INT32_VECTOR), INT32_VECTOR(constants.SQRT_HALF_BITS))
    return builder.sitofp(builder.ashr(offset_bits, INT32_VECTOR(23)), FLOAT_VECTOR)
