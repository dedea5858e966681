"""The online softmax of the CPU kernels. With `microkernel`, it decides the bits.

Keys are cut into segments of blocks, counted from the origin. Each segment starts from the empty state, and segments
are merged from first to last. A key that a row does not see adds an exact zero to it, so a row's bits do not depend on
the other rows of its tile.

A row's state is a float32 record: the sum of weights in each of a block's lanes, then the reference score, to which
all weights are relative, and from `ACC_OFFSET` on the weighted sum of values.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.memory import CACHE_LINE
from isonorm.backends.cpu.simd import LANES, ONE, ZERO, load_float32, offset_pointer, splat, store_float32
from isonorm.core import numerics
from isonorm.ops.attention import problem
from isonorm.ops.attention.cpu.addressing import K_SCALE, VECTOR_BYTES, get_pitch, load_head_value

ACC_OFFSET = VECTOR_BYTES + CACHE_LINE
LOWEST_SCORE, SMALL_TANH, MASKED_SCORE, TWO, THIRD = map(
    np.float32, (problem.LOWEST_SCORE, problem.SMALL_TANH, -np.inf, 2, 1 / 3)
)
# The reference score is raised only by a scaled score that exceeds it by more than this, so rescaling is rare.
RESCALE_THRESHOLD = np.float32(4)

# exp2(n + fraction) is computed as 2**(n - _SHIFT) * (2**_SHIFT * exp2(fraction)), so it is exactly zero if n is
# _ZERO_EXPONENT. Smaller weights could give subnormal products, which x86 computes slowly.
_SHIFT = 11
_ZERO_EXPONENT = _SHIFT - 127
_ROUNDING_BIAS = 1.5 * 2**23 - _ZERO_EXPONENT  # adding it rounds to n, and leaves the exponent field in the low bits
_EXP2_SERIES = [2**_SHIFT * term * math.log(2) ** power for power, term in enumerate(numerics.EXP_SERIES[::-1])][::-1]


class ScoreFactors(NamedTuple):
    softcap: np.float32  # inside tanh; zero without a soft cap
    exponent: np.float32  # before exp


@inline_jit
def load_factors(args: Any, kv_head: int) -> ScoreFactors:
    k_scale = load_head_value(args, K_SCALE, kv_head, args.k_factor)
    if args.softcap_factor:
        return ScoreFactors(args.softcap_factor * k_scale, args.score_factor)
    return ScoreFactors(ZERO, args.score_factor * k_scale)


@simd.define_intrinsic(simd.float_vector(simd.float_vector, types.float32))
def compute_exp(builder: ir.IRBuilder, values: ir.Value, factor: ir.Value) -> ir.Value:
    """Return `exp(values * factor)`, for products up to 88. It is exactly one for zero."""
    floats, integers = simd.FLOAT_VECTOR, simd.INT32_VECTOR
    powers = builder.fmul(values, simd.emit_splat(builder, builder.fmul(factor, factor.type(math.log2(math.e)))))
    lowest, bias = floats(_ZERO_EXPONENT), floats(_ROUNDING_BIAS)
    powers = builder.select(builder.fcmp_ordered("<", powers, lowest), lowest, powers)
    rounded = builder.fadd(powers, bias)
    fraction, series = builder.fsub(powers, builder.fsub(rounded, bias)), floats(_EXP2_SERIES[0])
    for term in _EXP2_SERIES[1:]:
        series = simd.emit_call(builder, f"llvm.fma.v{LANES}f32", floats, series, fraction, floats(term))
    return builder.fmul(series, builder.bitcast(builder.shl(builder.bitcast(rounded, integers), integers(23)), floats))


@inline_jit
def _compute_scalar_exp(value: Any, factor: Any) -> Any:
    return simd.extract_first(compute_exp(splat(value), factor))


@inline_jit
def compute_tanh(values: Any) -> Any:
    one, decay = splat(ONE), compute_exp(simd.negative_abs(values), TWO)
    quotient = simd.select_less_than(values, ZERO, decay - one, one - decay) / (one + decay)
    series = values - values * values * values * THIRD
    return simd.select_less_than(simd.negative_abs(values), -SMALL_TANH, quotient, series)


@inline_jit
def mask_keys(values: Any, start: int, end: int, other: Any) -> Any:
    """Replace the lanes outside `start`..`end`, which may exceed the block, with `other`."""
    if start > 0 or end < LANES:
        return simd.mask_lanes(values, min(max(start, 0), LANES), min(max(end, 0), LANES), other)
    return values


@inline_jit
def get_state_pitch(value_dim: int) -> int:
    return VECTOR_BYTES + get_pitch(value_dim)


@inline_jit
def reset_state(state: Any, value_dim: int) -> None:
    simd.store_zeros(state)
    simd.as_float32_pointer(state)[LANES] = LOWEST_SCORE
    for offset in range(ACC_OFFSET, get_state_pitch(value_dim), VECTOR_BYTES):
        simd.store_zeros(offset_pointer(state, offset))


@inline_jit
def update_reference(state: Any, scores: Any, factor: Any, value_dim: int) -> None:
    """If a block's `scores` require it, raise the state's reference score and rescale its sums."""
    header, block_max = simd.as_float32_pointer(state), simd.reduce_max(scores)
    if (block_max - header[LANES]) * factor > RESCALE_THRESHOLD:
        if header[LANES] > LOWEST_SCORE:
            decay = _compute_scalar_exp(header[LANES] - block_max, factor)
            store_float32(state, load_float32(state) * decay)
            for offset in range(ACC_OFFSET, get_state_pitch(value_dim), VECTOR_BYTES):
                acc = offset_pointer(state, offset)
                store_float32(acc, load_float32(acc) * decay)
        header[LANES] = block_max


@inline_jit
def compute_weights(state: Any, scores: Any, factor: Any) -> None:
    """Replace the block of scores at `scores` with their weights, and add those to the state's sum of weights."""
    weights = compute_exp(load_float32(scores) - simd.as_float32_pointer(state)[LANES], factor)
    store_float32(scores, weights)
    store_float32(state, load_float32(state) + weights)


@inline_jit
def merge_states(state: Any, later_state: Any, factor: Any, value_dim: int) -> None:
    """Merge `later_state` into `state`. Merging with the empty state is exact."""
    header, later_reference = simd.as_float32_pointer(state), simd.as_float32_pointer(later_state)[LANES]
    decay, later_decay = ONE, _compute_scalar_exp(-abs(header[LANES] - later_reference), factor)
    if later_reference > header[LANES]:
        decay, later_decay, header[LANES] = later_decay, ONE, later_reference
    store_float32(state, simd.fma(load_float32(state), splat(decay), load_float32(later_state) * later_decay))
    for offset in range(ACC_OFFSET, get_state_pitch(value_dim), VECTOR_BYTES):
        acc, later_acc = offset_pointer(state, offset), load_float32(offset_pointer(later_state, offset))
        store_float32(acc, simd.fma(load_float32(acc), splat(decay), later_acc * later_decay))


@inline_jit
def has_nonfinite_values(state: Any, value_dim: int) -> bool:
    probe = splat(ZERO)
    for offset in range(ACC_OFFSET, get_state_pitch(value_dim), VECTOR_BYTES):
        probe = simd.fma(load_float32(offset_pointer(state, offset)), splat(ZERO), probe)
    return simd.reduce_max_magnitude_bits(probe) != 0


@inline_jit
def compute_normalizer(state: Any, factor: Any, sink: Any, v_scale: Any) -> tuple[Any, Any, Any]:
    """Return the factor from the state's sum to the result, and `peak` and `denominator`: lse is `peak + log(that)`.

    `sink` is -inf for a call without sinks.
    """
    peak, denominator = simd.as_float32_pointer(state)[LANES] * factor, simd.reduce_pairwise(load_float32(state))
    if sink != MASKED_SCORE:
        peak = max(min(peak, -LOWEST_SCORE), LOWEST_SCORE)
        decay = _compute_scalar_exp(-abs(sink - peak), ONE)
        if sink > peak:
            denominator, v_scale, peak = denominator * decay + ONE, v_scale * decay, sink
        else:
            denominator += decay
    return v_scale / denominator if denominator else ZERO, peak, denominator
