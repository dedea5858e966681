"""The elementwise arithmetic of docs/logprobs.md. `cpu/softmax.py` has the same names.

Negation is written as a product with -1, because Triton computes `-v` as `0 - v`, which differs at zero.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from isonorm.backends.gpu.exponential import EXP_ROUNDING_BIAS, EXP_SCALE, LN2, evaluate_polynomial
from isonorm.ops.sampling import constants

MIN_TEMPERATURE, MAX_TEMPERATURE = map(tl.constexpr, (constants.MIN_TEMPERATURE, constants.MAX_TEMPERATURE))
TWO_LOG2_E, MIN_HALF_DIFFERENCE = map(tl.constexpr, (constants.TWO_LOG2_E, constants.MIN_HALF_DIFFERENCE))
EXP2_SERIES, LOG1P_SERIES = map(tl.constexpr, (constants.EXP2_SERIES, constants.LOG1P_SERIES))
SQRT_HALF_BITS = tl.constexpr(constants.SQRT_HALF_BITS)


class Temperature(NamedTuple):
    """Factors derived from a row's temperature. All are NaN if it is out of range."""

    reciprocal: tl.tensor
    exponent_factor: tl.tensor  # from a half difference to a base-2 exponent
    min_half_difference: tl.tensor


class Statistics(NamedTuple):
    """Of a row or a segment: `sum(exp((x - max_logit) / temperature))` is `1 + tail_sum`."""

    max_logit: tl.tensor
    tail_sum: tl.tensor


@triton.jit
def make_temperature(value: tl.tensor) -> Temperature:
    value = tl.where((value >= MIN_TEMPERATURE) & (value <= MAX_TEMPERATURE), value, float("nan"))
    reciprocal = tl.div_rn(1.0, value)
    return Temperature(reciprocal, reciprocal * TWO_LOG2_E, value * MIN_HALF_DIFFERENCE)


@triton.jit
def compute_half_difference(logits: tl.tensor, max_logit: tl.tensor) -> tl.tensor:
    return tl.fma(logits, 0.5, max_logit * -0.5)


@triton.jit
def compute_exp_factors(logits: tl.tensor, max_logit: tl.tensor, temperature: Temperature) -> tl.tuple:
    """A mantissa and a power of two whose product is `exp((logits - max_logit) / temperature) / EXP_SCALE`."""
    half_difference = compute_half_difference(logits, max_logit)
    clamped = tl.maximum(half_difference, temperature.min_half_difference, tl.PropagateNan.ALL)
    rounded = tl.fma(clamped, temperature.exponent_factor, EXP_ROUNDING_BIAS)
    fraction = tl.fma(clamped, temperature.exponent_factor, EXP_ROUNDING_BIAS - rounded)
    power_of_2 = (rounded.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)
    return evaluate_polynomial(fraction, EXP2_SERIES), power_of_2


@triton.jit
def compute_log1p(value: tl.tensor) -> tl.tensor:
    """`log(1 + value)`, for `value` from 0 to 2**21."""
    exponent = ((value + 1.0).to(tl.int32, bitcast=True) - SQRT_HALF_BITS) >> 23
    scale = ((127 - exponent) << 23).to(tl.float32, bitcast=True)
    reduced = tl.fma(value, scale, scale - 1.0)
    logarithm = tl.fma(reduced * reduced, evaluate_polynomial(reduced, LOG1P_SERIES), reduced)
    return tl.fma(exponent.to(tl.float32), LN2[0], tl.fma(exponent.to(tl.float32), LN2[1], logarithm))


@triton.jit
def compute_logprobs(logits: tl.tensor, statistics: Statistics, temperature: Temperature) -> tl.tensor:
    half_difference = compute_half_difference(logits, statistics.max_logit)
    return tl.fma(half_difference, temperature.reciprocal * 2.0, compute_log1p(statistics.tail_sum) * -1.0)


@triton.jit
def compute_logit_gradients(
    logits: tl.tensor, dy: tl.tensor, dy_sum: tl.tensor, statistics: Statistics, temperature: Temperature
) -> tl.tensor:
    """`(dy - dy_sum * softmax) / temperature`. For a probability above 1/2, `1 - softmax` comes from `tail_sum`."""
    max_probability = tl.div_rn(1.0, statistics.tail_sum + 1.0)
    mantissa, power_of_2 = compute_exp_factors(logits, statistics.max_logit, temperature)
    general = tl.fma(mantissa * power_of_2 * (max_probability * EXP_SCALE), dy_sum * -1.0, dy)
    dominant = tl.fma(statistics.tail_sum * max_probability, dy_sum, dy - dy_sum)
    dominant_logit = tl.where(statistics.tail_sum < 1.0, statistics.max_logit, float("nan"))
    return tl.where(logits == dominant_logit, dominant, general) * temperature.reciprocal
