"""The exponential function of docs/arithmetic.md. `backends/cpu/exponential.py` has the same functions."""

import triton
import triton.language as tl

from isonorm.core import numerics

MIN_EXP_ARGUMENT, LOG2_E, EXP_ROUNDING_BIAS, EXP_SCALE = map(
    tl.constexpr, (numerics.MIN_EXP_ARGUMENT, numerics.LOG2_E, numerics.EXP_ROUNDING_BIAS, numerics.EXP_SCALE)
)
LN2, EXP_SERIES = map(tl.constexpr, (numerics.LN2, numerics.EXP_SERIES))


@triton.jit
def compute_scaled_exp(x: tl.tensor) -> tl.tensor:
    """`exp(x) / EXP_SCALE` for `x <= 0`. The result is never subnormal."""
    x = tl.maximum(x, MIN_EXP_ARGUMENT)
    rounded = tl.fma(x, LOG2_E, EXP_ROUNDING_BIAS)
    exponent = rounded - EXP_ROUNDING_BIAS
    remainder = tl.fma(exponent, -LN2[1], tl.fma(exponent, -LN2[0], x))
    return evaluate_polynomial(remainder, EXP_SERIES) * (rounded.to(tl.int32, bitcast=True) << 23).to(
        tl.float32, bitcast=True
    )


@triton.jit
def evaluate_polynomial(values: tl.tensor, COEFFICIENTS: tl.constexpr) -> tl.tensor:
    """Horner's method with FMAs. `COEFFICIENTS` starts with the highest degree."""
    result = tl.fma(values, COEFFICIENTS[0], COEFFICIENTS[1])
    for k in tl.static_range(2, _get_length(COEFFICIENTS)):
        result = tl.fma(result, values, COEFFICIENTS[k])
    return result


@triton.constexpr_function
def _get_length(coefficients: tuple[float, ...]) -> int:
    return len(coefficients)
