"""What a back end is asked to compute for the gradients of `attention` and `varlen_attention`.

Query i sees the same keys j as in the forward pass. With k and v dequantized, and sums over those pairs only:

    score[i, j] = scale * (q[i] . k[j]), or with a soft cap, softcap * t[i, j] for t = tanh(that / softcap)
    p[i, j]     = exp(score[i, j] - lse[i])                   lse includes the sink, so sinks are never read
    delta[i]    = out[i] . d_out[i]
    ds[i, j]    = p[i, j] * (d_out[i] . v[j] - delta[i]), and with a soft cap, times 1 - t[i, j]^2
    d_q[i]      = scale * sum_j ds[i, j] * k[j]
    d_k[j]      = scale * sum_i ds[i, j] * q[i]               i runs over all the heads of the KV head's group
    d_v[j]      = sum_i p[i, j] * d_out[i]

A back end writes every element of `delta`, and of each of `d_q`, `d_k` and `d_v` that is present. They start
uninitialized, and all three may be absent. `d_k` and `d_v` are never present for a paged or an FP8 cache.

A query that sees no key gets zeros in `d_q` and `delta`, and a key that no query sees gets zeros in `d_k` and `d_v`.
That includes packed tokens outside every sequence, and keys beyond `seqused_k`. Their q, k, v, `d_out` and `lse` may be
NaN or infinite, and must affect no other gradient.

Sums are in float32, in an order that depends only on positions within the sequence, counted from its origin. So the
batch, the padding, the thread count and the set of requested gradients change no bit. Padding before the first query is
an exception if those queries see keys, as they do without `causal`: it may regroup the terms of `d_k` and `d_v`.
"""

from typing import Any, NamedTuple

from isonorm.ops.attention.problem import (
    AttentionOperands,
    AttentionParams,
    AttentionProblem,
    TensorView,
    make_attention_problem,
    make_view,
)


class BackwardParams(NamedTuple):
    """The normalized `AttentionParams` of the forward call, and the gradients to return."""

    causal: bool
    window: int | None
    scale: float
    softcap: float | None
    k_factor: float
    v_factor: float
    needs_d_q: bool
    needs_d_k: bool
    needs_d_v: bool
    needs_d_sinks: bool


class BackwardOperands[T](NamedTuple):
    """One item for each tensor, in the order in which back ends receive addresses.

    The fields up to `lse` are those of `AttentionOperands`.
    """

    q: T
    k: T
    v: T
    key_start: T
    key_end: T
    origin: T
    cu_seqlens_q: T
    cu_seqlens_k: T
    seqused_k: T
    block_table: T
    sinks: T
    k_scale: T
    v_scale: T
    out: T
    lse: T
    d_out: T  # out's shape and dtype. Its channels are contiguous
    d_q: T  # the first output. Each gradient has the shape and dtype of its input, and contiguous channels
    d_k: T
    d_v: T
    delta: T  # float32, with lse's shape


class BackwardProblem(NamedTuple):
    forward: AttentionProblem  # the sizes and the params. Its alignment also holds for `d_out` and the gradients
    views: BackwardOperands[TensorView | None]  # a gradient has four strides, like q. `delta` has three, like lse


_PER_HEAD = ("q", "k", "v", "out", "lse", "d_out", "d_q", "d_k", "d_v", "delta")


def make_backward_problem(params: BackwardParams, operands: BackwardOperands[Any], alignment: int) -> BackwardProblem:
    """Describe checked operands, outputs included. `alignment` is in bytes."""
    forward_params = AttentionParams(
        params.causal, params.window, params.scale, params.softcap, params.k_factor, params.v_factor, keeps_lse=True
    )
    shared = [getattr(operands, name, None) for name in AttentionOperands._fields[1:]]
    forward = make_attention_problem(forward_params, AttentionOperands(operands.q, *shared), alignment)
    views: BackwardOperands[TensorView | None] = BackwardOperands._make(
        None if tensor is None else make_view(tensor, name in _PER_HEAD, forward.is_varlen)
        for name, tensor in zip(operands._fields, operands, strict=True)
    )
    return BackwardProblem(forward, views)
