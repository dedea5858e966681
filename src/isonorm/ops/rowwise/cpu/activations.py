"""The activation stage. `gpu/activations.py` has the same functions."""

from typing import Any

import numpy as np

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.exponential import (
    EXP_SCALE,
    MIN_EXP_ARGUMENT,
    clamp_exp_argument,
    compute_scaled_exp,
    evaluate_polynomial,
)
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.simd import ONE, ZERO, fma, splat
from isonorm.core import numerics
from isonorm.ops.rowwise.cpu.config import GELU, SILU

TAIL_RATE, MINUS_HALF = np.float32(numerics.TAIL_RATE), np.float32(-0.5)
RECIPROCAL_SERIES, TAIL_SERIES, TANH_SERIES = (
    tuple(map(np.float32, series))
    for series in (numerics.RECIPROCAL_SERIES, numerics.TAIL_SERIES, numerics.TANH_SERIES)
)
TANH_GRAD_SERIES, INV_SQRT_2PI = tuple(map(np.float32, numerics.TANH_GRAD_SERIES)), np.float32(numerics.INV_SQRT_2PI)


@inline_jit
def apply_activation(x: Any, function: int) -> Any:
    """`x * CDF(x)`, with the normal CDF for GELU and a sigmoid otherwise. `tail` is CDF(-|x|), free of cancellation."""
    one = splat(ONE)
    if function == GELU:
        tail = compute_scaled_exp(x * x * MINUS_HALF) * _compute_tail_ratio(x)
        return simd.select_less_than(
            x, ZERO, clamp_exp_argument(x) * tail * EXP_SCALE, x * fma(tail, splat(-EXP_SCALE), one)
        )
    tail = _compute_scaled_odds(x, function)
    numerator = simd.select_less_than(x, ZERO, clamp_exp_argument(x) * tail * EXP_SCALE, x)
    return numerator * _compute_reciprocal(fma(tail, splat(EXP_SCALE), one))


@inline_jit
def compute_activation_grad(x: Any, function: int) -> Any:
    """The activation's derivative, `CDF(x) + x * PDF(x)`."""
    masked_x = simd.select_less_than(simd.negative_abs(x), MIN_EXP_ARGUMENT, splat(ZERO), x)  # the PDF underflows
    if function == GELU:
        gaussian = compute_scaled_exp(x * x * MINUS_HALF) * EXP_SCALE
        tail, density = gaussian * _compute_tail_ratio(x), gaussian * INV_SQRT_2PI
    else:
        odds = _compute_scaled_odds(x, function)
        # Shared with `apply_activation` by CSE.
        complement = _compute_reciprocal(fma(odds, splat(EXP_SCALE), splat(ONE)))
        tail = odds * EXP_SCALE * complement
        density = (
            tail * complement
            if function == SILU
            else tail * complement * evaluate_polynomial(masked_x * masked_x, TANH_GRAD_SERIES)
        )
    return fma(masked_x, density, simd.select_less_than(x, ZERO, tail, splat(ONE) - tail))


@inline_jit
def _compute_tail_ratio(x: Any) -> Any:
    """The normal CDF at `-|x|`, divided by `exp(-x² / 2)`."""
    t = splat(ONE) / fma(simd.negative_abs(x), splat(-TAIL_RATE), splat(ONE))
    return evaluate_polynomial(t, TAIL_SERIES) * t


@inline_jit
def _compute_scaled_odds(x: Any, function: int) -> Any:
    """`exp(-|z|) / EXP_SCALE`, where z is the argument of the activation's sigmoid."""
    return compute_scaled_exp(simd.negative_abs(x if function == SILU else evaluate_polynomial(x * x, TANH_SERIES) * x))


@inline_jit
def _compute_reciprocal(values: Any) -> Any:
    """`1 / values` for `values` in [1, 2], by two Newton iterations."""
    estimate = evaluate_polynomial(values, RECIPROCAL_SERIES)
    for _ in range(2):
        estimate = fma(estimate, fma(simd.negative_abs(values), estimate, splat(ONE)), estimate)
    return estimate
