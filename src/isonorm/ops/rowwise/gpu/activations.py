"""The activation stage. `cpu/activations.py` has the same functions."""

import triton
import triton.language as tl

from isonorm.backends.gpu import ieee_math
from isonorm.backends.gpu.exponential import EXP_SCALE, MIN_EXP_ARGUMENT, compute_scaled_exp, evaluate_polynomial
from isonorm.core import numerics

TAIL_RATE, RECIPROCAL_SERIES, TAIL_SERIES, TANH_SERIES = map(
    tl.constexpr, (numerics.TAIL_RATE, numerics.RECIPROCAL_SERIES, numerics.TAIL_SERIES, numerics.TANH_SERIES)
)
TANH_GRAD_SERIES, INV_SQRT_2PI = map(tl.constexpr, (numerics.TANH_GRAD_SERIES, numerics.INV_SQRT_2PI))


@triton.jit
def apply_activation(x: tl.tensor, FUNCTION: tl.constexpr, IS_HOPPER: tl.constexpr = False) -> tl.tensor:
    """`x * CDF(x)`, with the normal CDF for GELU and a sigmoid otherwise. `tail` is CDF(-|x|), free of cancellation."""
    if FUNCTION == "gelu":
        tail = compute_scaled_exp(x * x * -0.5) * _compute_tail_ratio(x, IS_HOPPER)
        y = tl.where(x < 0.0, tl.maximum(x, MIN_EXP_ARGUMENT) * tail * EXP_SCALE, x * tl.fma(tail, -EXP_SCALE, 1.0))
    else:
        tail = _compute_scaled_odds(x, FUNCTION)
        numerator = tl.where(x < 0.0, tl.maximum(x, MIN_EXP_ARGUMENT) * tail * EXP_SCALE, x)
        y = numerator * _compute_reciprocal(tl.fma(tail, EXP_SCALE, 1.0))
    return y


@triton.jit
def compute_activation_grad(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """The activation's derivative, `CDF(x) + x * PDF(x)`."""
    masked_x = tl.where(tl.abs(x) > -MIN_EXP_ARGUMENT, 0.0, x)  # the PDF underflows
    if FUNCTION == "gelu":
        gaussian = compute_scaled_exp(x * x * -0.5) * EXP_SCALE
        tail, density = gaussian * _compute_tail_ratio(x, False), gaussian * INV_SQRT_2PI
    else:
        odds = _compute_scaled_odds(x, FUNCTION)
        complement = _compute_reciprocal(tl.fma(odds, EXP_SCALE, 1.0))  # shared with `apply_activation` by CSE
        tail = odds * EXP_SCALE * complement
        density = (
            tail * complement
            if FUNCTION == "silu"
            else tail * complement * evaluate_polynomial(masked_x * masked_x, TANH_GRAD_SERIES)
        )
    return tl.fma(masked_x, density, tl.where(x < 0.0, tail, 1.0 - tail))


@triton.jit
def _compute_tail_ratio(x: tl.tensor, IS_HOPPER: tl.constexpr) -> tl.tensor:
    """The normal CDF at `-|x|`, divided by `exp(-x² / 2)`."""
    divisor = tl.fma(tl.abs(x), TAIL_RATE, 1.0)
    # The clamp keeps `divisor` in the range of `rcp_rn`. The tail is negligible far below that bound.
    t = ieee_math.rcp_rn(tl.minimum(divisor, 2.0**100)) if IS_HOPPER else tl.div_rn(1.0, divisor)
    return evaluate_polynomial(t, TAIL_SERIES) * t


@triton.jit
def _compute_scaled_odds(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """`exp(-|z|) / EXP_SCALE`, where z is the argument of the activation's sigmoid."""
    return compute_scaled_exp(tl.abs(x if FUNCTION == "silu" else evaluate_polynomial(x * x, TANH_SERIES) * x) * -1.0)


@triton.jit
def _compute_reciprocal(values: tl.tensor) -> tl.tensor:
    """`1 / values` for `values` in [1, 2], by two Newton iterations."""
    estimate = evaluate_polynomial(values, RECIPROCAL_SERIES)
    for _ in tl.static_range(2):
        estimate = tl.fma(estimate, tl.fma(values * -1.0, estimate, 1.0), estimate)
    return estimate
