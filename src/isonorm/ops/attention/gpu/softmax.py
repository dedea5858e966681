"""The arithmetic of attention on a GPU, for Triton and Gluon kernels alike. It decides the bits.

Keys are cut into segments of blocks, counted from the origin. Each segment starts from the empty state, and segments
are merged from first to last: by one program, or by a second kernel if each had a program of its own. A key that a row
does not see adds an exact zero to it, so a row's bits do not depend on the other rows of its tile.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from isonorm.backends.gpu.convert import decode_values
from isonorm.backends.gpu.memory import downcast
from isonorm.ops.attention import problem
from isonorm.ops.attention.gpu.schedule import (
    RECORD_HEADER,
    AttentionScalars,
    KeyRange,
    WorkItem,
    get_heads,
    get_record_ptrs,
    get_row_ptrs,
)
from isonorm.ops.attention.problem import AttentionOperands

LOWEST_SCORE, SMALL_TANH = tl.constexpr(problem.LOWEST_SCORE), tl.constexpr(problem.SMALL_TANH)
LOG2_E, LN_2 = tl.constexpr(math.log2(math.e)), tl.constexpr(math.log(2))


class SoftmaxState(NamedTuple):
    """Online-softmax state per query row. `exp_sum` and `acc` are relative to `row_max`, which is an unscaled score."""

    row_max: tl.tensor
    exp_sum: tl.tensor
    acc: tl.tensor


class ScoreFactors(NamedTuple):
    softcap: tl.tensor  # inside tanh; unused without a soft cap
    exponent: tl.tensor  # before exp2


@triton.jit
def load_factors(
    ptrs: AttentionOperands, strides: AttentionOperands, scalars: AttentionScalars, kv_head: tl.tensor
) -> ScoreFactors:
    k_scale = load_scale(ptrs.k_scale, strides.k_scale, scalars.k_factor, kv_head)
    if scalars.softcap_factor is None:
        factors = ScoreFactors(scalars.score_factor, scalars.score_factor * k_scale)
    else:
        factors = ScoreFactors(scalars.softcap_factor * k_scale, scalars.score_factor)
    return factors


@triton.jit
def load_scale(ptr: tl.tensor, strides: tl.tuple, factor: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    if ptr is not None:
        factor = tl.load(ptr + kv_head * strides[0]).to(tl.float32)
    return factor


@triton.jit
def mask_scores(
    scores: tl.tensor,
    block_start: tl.tensor,
    columns: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    keys: KeyRange,
    factors: ScoreFactors,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Apply the soft cap, and set the score of each key outside a row's `starts`..`ends` to -inf."""
    if CONFIG.softcap:
        scores = tanh(scores * factors.softcap)
    if (block_start < keys.unmasked_start) | (block_start + CONFIG.block > keys.unmasked_end):
        # In a thread's registers the second term is an immediate, so no register holds a column index.
        offsets = (((columns & 7)[None, :] + (block_start - starts)[:, None]) + (columns & ~7)[None, :]).to(tl.uint32)
        scores = tl.where(offsets < tl.maximum(ends - starts, 0).to(tl.uint32)[:, None], scores, float("-inf"))
    return scores


@triton.jit
def compute_weights(scores: tl.tensor, row_max: tl.tensor, factors: ScoreFactors) -> tl.tuple:
    """The new row maxima, the factor by which earlier sums decay, and the block's weights."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    decay = tl.exp2((row_max - new_max) * factors.exponent)
    return new_max, decay, tl.exp2((scores - new_max[:, None]) * factors.exponent)


@triton.jit
def sum_pairwise(tile: tl.tensor) -> tl.tensor:
    """Each row's sum. Only pairs are ever added, and a pair has the same sum in any layout."""
    for _ in tl.static_range(8):
        if tile.shape[1] > 2:
            tile = tl.sum(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), 1)
    return tl.sum(tile, 1)


@triton.jit
def merge_states(first: SoftmaxState, second: SoftmaxState, factors: ScoreFactors) -> SoftmaxState:
    """Merging with the empty state is exact."""
    row_max = tl.maximum(first.row_max, second.row_max)
    first_decay = tl.exp2((first.row_max - row_max) * factors.exponent)
    second_decay = tl.exp2((second.row_max - row_max) * factors.exponent)
    acc = tl.fma(first.acc, tl.expand_dims(first_decay, -1), second.acc * tl.expand_dims(second_decay, -1))
    return SoftmaxState(row_max, tl.fma(first.exp_sum, first_decay, second.exp_sum * second_decay), acc)


@triton.jit
def has_nonfinite_values(state: SoftmaxState) -> tl.tensor:
    """Per row. A weight of zero does not keep a NaN in v from a row, so its tile is computed again."""
    return ~(tl.abs(tl.sum(state.acc, 1)) < float("inf")) & (state.exp_sum < float("inf"))


@triton.jit
def move_nonfinite_to_keys(k: tl.tensor, v: tl.tensor, missing: tl.tensor) -> tl.tuple:
    """Make each key NaN whose value is not finite or is `missing`, and that value zero. Masks then contain the NaN."""
    finite = tl.abs(v.to(tl.float32)) < float("inf")
    poisoned = (tl.min(finite.to(tl.int32), 1) == 0) | missing
    k = tl.where(poisoned[:, None], float("nan"), k.to(tl.float32)).to(k.dtype)
    return k, tl.where(finite, v.to(tl.float32), 0.0).to(v.dtype)


@triton.jit
def normalize(
    ptrs: AttentionOperands,
    strides: AttentionOperands,
    scalars: AttentionScalars,
    work: WorkItem,
    rows: tl.tensor,
    state: SoftmaxState,
    factors: ScoreFactors,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """The float32 result for `rows`. This also stores their lse."""
    peak, denominator = state.row_max * factors.exponent, state.exp_sum
    numerator = load_scale(ptrs.v_scale, strides.v_scale, scalars.v_factor, work.kv_head)
    if ptrs.sinks is not None:
        sink = tl.load(ptrs.sinks + get_heads(work, rows, CONFIG) * strides.sinks[0]).to(tl.float32) * LOG2_E
        peak = tl.maximum(tl.minimum(peak, -LOWEST_SCORE), LOWEST_SCORE)
        decay = tl.exp2(tl.minimum(peak - sink, 0.0))
        denominator = tl.fma(denominator, decay, tl.exp2(tl.where(sink > peak, 0.0, sink - peak)))
        numerator, peak = numerator * decay, tl.maximum(peak, sink)
    if ptrs.lse is not None:
        lse = (peak + tl.log2(denominator)) * LN_2
        tl.store(get_row_ptrs(ptrs.lse, strides.lse, work, rows, CONFIG), lse, rows < work.row_count)
    inverse = tl.div_rn(numerator, tl.where(denominator == 0.0, 1.0, denominator))
    # Adding zero gives a zero sum one sign, however many masked keys went into it.
    return tl.fma(state.acc, inverse[:, None], 0.0)


@triton.jit
def store_output(
    ptrs: AttentionOperands,
    strides: AttentionOperands,
    work: WorkItem,
    rows: tl.tensor,
    channels: tl.tensor,
    values: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    out = get_row_ptrs(ptrs.out, strides.out, work, rows, CONFIG)[:, None] + (channels * strides.out[3])[None, :]
    mask = (rows < work.row_count)[:, None] & (channels < CONFIG.value_dim)[None, :]
    tl.store(out, downcast(values, ptrs.out.dtype.element_ty, CONFIG), mask)


@triton.jit
def store_state(
    ptrs: AttentionOperands,
    scalars: AttentionScalars,
    work: WorkItem,
    rows: tl.tensor,
    columns: tl.tensor,
    state: SoftmaxState,
    CONFIG: tl.constexpr,
) -> None:
    """Store one segment's state for `merge_segments`. `columns` is `arange(value_tile)`."""
    records, row_mask = get_record_ptrs(ptrs, scalars, work, rows, CONFIG), rows < work.row_count
    tl.store(records, state.row_max, row_mask)
    tl.store(records + 1, state.exp_sum, row_mask)
    tl.store(records[:, None] + RECORD_HEADER + columns[None, :], state.acc, row_mask[:, None])


@triton.jit
def tanh(values: tl.tensor) -> tl.tensor:
    decay = tl.exp2(tl.abs(values) * (-2.0 * LOG2_E))
    quotient = tl.where(values < 0.0, decay - 1.0, 1.0 - decay) / (1.0 + decay)
    return tl.where(tl.abs(values) > SMALL_TANH, quotient, values - values * values * values * (1 / 3))


@triton.jit
def decode_keys(stored: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Keys or values in `DTYPE`, which holds every FP8 value exactly."""
    if CONFIG.kv_format is not None:
        stored = decode_values(stored, CONFIG.kv_format, CONFIG.is_hopper).to(DTYPE)
    return stored
