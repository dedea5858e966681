"""Batch-invariant token sampling and top-k selection. No function here synchronizes with the host.

Probabilities are converted to integers, because the order of PyTorch's floating-point sums depends on the batch.
"""

import torch
from torch import Tensor

_WEIGHT_SCALE = 2.0**48  # a row's sum of weights is exact in float64
# SplitMix64's constants, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MIX_STEPS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def compute_weights(logprobs: Tensor) -> Tensor:
    """Return the probabilities of float32 `[rows, vocab]` `logprobs` as int64 multiples of 2**-48. NaN becomes 0."""
    return logprobs.exp().mul_(_WEIGHT_SCALE).nan_to_num_(0.0).long()


def truncate_weights(weights: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Zero the weights that any of the three `[rows]` limits excludes. Among equal weights, lower ids rank first."""
    sorted_weights, token_ids = weights.sort(dim=-1, descending=True, stable=True)
    cumulative = sorted_weights.cumsum(-1)
    is_kept = torch.arange(weights.shape[-1], device=weights.device) < top_k[:, None]
    is_kept &= cumulative - sorted_weights <= (cumulative[:, -1:] * top_p[:, None].double()).long()
    is_kept &= sorted_weights >= (sorted_weights[:, :1] * min_p[:, None].double()).long()
    return torch.empty_like(weights).scatter_(-1, token_ids, sorted_weights * is_kept)


def compute_uniforms(seeds: Tensor, positions: Tensor) -> Tensor:
    """Return one float64 in [0, 1) per row, which depends only on the row's int64 seed and position."""
    bits = _mix_bits(_mix_bits(seeds) + (positions.long() + 1) * _INCREMENT)
    return _shift_right_logical(bits, 11).double() * 2.0**-53


def sample_tokens(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Return the int64 token id at which each row's cumulative distribution first exceeds its value in `uniforms`."""
    cumulative = weights.cumsum(-1)
    thresholds = (cumulative[:, -1:] * uniforms[:, None]).long()
    return torch.searchsorted(cumulative, thresholds, right=True)[:, 0].clamp_(max=weights.shape[-1] - 1)


def select_top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `x.topk(k, -1)` with ties in index order. PyTorch's order depends on k, which is the batch's maximum."""
    if k == 0:
        return x.topk(0, -1)
    width = x.shape[-1]
    threshold = x.topk(k, -1).values[..., -1:]
    tie_priorities = torch.arange(width, 0, -1, dtype=torch.int32, device=x.device)
    priorities = torch.where(x == threshold, tie_priorities, 0).masked_fill_(x > threshold, width + 1)
    indices = priorities.topk(k, -1).indices.sort(-1).values
    values, order = x.gather(-1, indices).sort(dim=-1, descending=True, stable=True)
    return values, indices.gather(-1, order)


def _mix_bits(bits: Tensor) -> Tensor:
    for shift, multiplier in _MIX_STEPS:
        bits = (bits ^ _shift_right_logical(bits, shift)) * multiplier
    return bits ^ _shift_right_logical(bits, 31)


def _shift_right_logical(bits: Tensor, shift: int) -> Tensor:
    return (bits >> shift) & ((1 << (64 - shift)) - 1)
