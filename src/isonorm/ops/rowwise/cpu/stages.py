"""The arithmetic of docs/arithmetic.md, one function per step. `gpu/stages.py` has the same functions."""

from typing import Any

import numpy as np

from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.memory import RowPointer, load_vector, round_to_dtype, store_vector
from isonorm.backends.cpu.simd import ONE, ZERO
from isonorm.core import numerics
from isonorm.core.numerics import RESCALE_EXPONENT
from isonorm.ops.rowwise.cpu.activations import apply_activation
from isonorm.ops.rowwise.cpu.config import SILU, CpuRowConfig
from isonorm.ops.rowwise.problem import STATISTICS, RowOperands

MIN_VAR_PLUS_EPS, MAX_MEAN_RATIO = np.float32(numerics.MIN_VAR_PLUS_EPS), np.float32(numerics.MAX_MEAN_RATIO)
SCALE_INDEX, PIVOT_INDEX, MEAN_INDEX, RSTD_INDEX = range(len(STATISTICS))


@inline_jit
def add_residual(ptrs: RowOperands[RowPointer], column: int) -> Any:
    """`residual + gate * x`."""
    h = load_vector(ptrs.x, column)
    if ptrs.gate.dtype:
        h = h * _load_biased(ptrs.gate, ptrs.gate_bias, column)
    return h + load_vector(ptrs.residual, column)


@inline_jit
def store_residual_sum(ptrs: RowOperands[RowPointer], column: int, h: Any) -> None:
    store_vector(ptrs.residual_out, column, h)


@inline_jit
def load_norm_input(ptrs: RowOperands[RowPointer], column: int, CONFIG: CpuRowConfig) -> Any:
    """Load h: `x`, `silu(gate) * x`, or the residual sum, as stored with `round_sum` and recomputed without."""
    if not CONFIG.round_sum:
        return add_residual(ptrs, column)
    h = load_vector(ptrs.residual_out if ptrs.residual_out.dtype else ptrs.x, column)
    return (
        round_to_dtype(_apply_silu(load_vector(ptrs.gate, column)) * h, CONFIG.gate_first) if CONFIG.gate_first else h
    )


@inline_jit
def _apply_silu(gate: Any) -> Any:
    return apply_activation(gate, np.int64(SILU))


@inline_jit
def _load_biased(row: RowPointer, bias: RowPointer, column: int) -> Any:
    values = load_vector(row, column)
    return values + load_vector(bias, column) if bias.dtype else values


@inline_jit
def reduce_pairwise(sums: Any, count: int) -> np.float32:
    """The upper levels of the tree that `simd.reduce_pairwise` starts. Overwrites `sums`."""
    while count > 1:
        pair_count = count >> 1
        for pair in range(pair_count):
            sums[pair] = sums[2 * pair] + sums[2 * pair + 1]
        if count & 1:
            sums[pair_count] = sums[count - 1]
        count -= pair_count
    return sums[0]


@inline_jit
def compute_mean(total: np.float32, CONFIG: CpuRowConfig) -> np.float32:
    # Adding +0 makes the sign of a zero sum independent of the padding.
    return (total + ZERO) * np.float32(1 / CONFIG.width)


@inline_jit
def are_statistics_reliable(mean: np.float32, variance: np.float32, eps: np.float32) -> Any:
    """Whether the statistics are free of overflow, underflow and cancellation. `mean` is 0 for RMSNorm."""
    return MIN_VAR_PLUS_EPS <= variance + eps < np.inf and (mean * mean < MAX_MEAN_RATIO * variance or mean == 0)


@inline_jit
def compute_rescale_factor(amax_bits: int, eps: np.float32) -> np.float32:
    """The power of two that scales `max(amax, sqrt(eps))` to about `2**RESCALE_EXPONENT`."""
    exponent = max(amax_bits >> 23, ((int(np.float32(abs(eps)).view(np.int32)) >> 23) + 127) >> 1)
    return np.int32((254 + RESCALE_EXPONENT - exponent) << 23).view(np.float32)


@inline_jit
def compute_rstd(var_plus_eps: np.float32) -> np.float32:
    return ONE / np.sqrt(var_plus_eps)


@inline_jit
def apply_weight(values: Any, weight: RowPointer, column: int, offset: np.float32, CONFIG: CpuRowConfig) -> Any:
    if not weight.dtype:
        return values
    weights = load_vector(weight, column)
    return values * (weights + offset if CONFIG.has_weight_offset else weights)


@inline_jit
def compute_output(
    h: Any,
    rstd: np.float32,
    ptrs: RowOperands[RowPointer],
    column: int,
    weight_offset: np.float32,
    CONFIG: CpuRowConfig,
) -> Any:
    """Normalize or activate `h`, round to `round_to`, and apply the weight, bias, modulation and gate."""
    y = h * rstd if CONFIG.normalize else apply_activation(h, CONFIG.activation) if CONFIG.activation else h
    y = apply_weight(round_to_dtype(y, CONFIG.round_to), ptrs.weight, column, weight_offset, CONFIG)
    if ptrs.bias.dtype:
        y = y + load_vector(ptrs.bias, column)
    if ptrs.mod_scale.dtype:
        y = y * (_load_biased(ptrs.mod_scale, ptrs.mod_scale_bias, column) + ONE)
    if ptrs.mod_shift.dtype:
        y = y + _load_biased(ptrs.mod_shift, ptrs.mod_shift_bias, column)
    return _apply_silu(load_vector(ptrs.gate, column)) * round_to_dtype(y, CONFIG.gate_last) if CONFIG.gate_last else y
