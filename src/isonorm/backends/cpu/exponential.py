"""The exponential function of docs/arithmetic.md. `backends/gpu/exponential.py` has the same functions."""

from typing import Any

import numpy as np

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.simd import fma, splat
from isonorm.core import numerics

MIN_EXP_ARGUMENT, LOG2_E, EXP_ROUNDING_BIAS, EXP_SCALE = map(
    np.float32, (numerics.MIN_EXP_ARGUMENT, numerics.LOG2_E, numerics.EXP_ROUNDING_BIAS, numerics.EXP_SCALE)
)
LN2, EXP_SERIES = (tuple(map(np.float32, series)) for series in (numerics.LN2, numerics.EXP_SERIES))


@inline_jit
def compute_scaled_exp(x: Any) -> Any:
    """`exp(x) / EXP_SCALE` for `x <= 0`. The result is never subnormal."""
    x = clamp_exp_argument(x)
    rounded = fma(x, splat(LOG2_E), splat(EXP_ROUNDING_BIAS))
    exponent = rounded - EXP_ROUNDING_BIAS
    remainder = fma(exponent, splat(-LN2[1]), fma(exponent, splat(-LN2[0]), x))
    return evaluate_polynomial(remainder, EXP_SERIES) * simd.low_bits_as_exponent(rounded)


@inline_jit
def clamp_exp_argument(values: Any) -> Any:
    return simd.select_less_than(values, MIN_EXP_ARGUMENT, splat(MIN_EXP_ARGUMENT), values)


@inline_jit
def evaluate_polynomial(values: Any, coefficients: tuple[np.float32, ...]) -> Any:
    """Horner's method with FMAs. `coefficients` starts with the highest degree."""
    result = splat(coefficients[0])
    for k in range(1, len(coefficients)):
        result = fma(result, values, splat(coefficients[k]))
    return result
