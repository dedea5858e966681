"""What a back end is asked to compute for `attention` and `varlen_attention`."""

from typing import Any, NamedTuple

import torch

from isonorm.core.strides import get_broadcast_strides

MAX_HEAD_DIM = 512
MAX_LENGTH = 2**30  # of a sequence's keys, and of its queries times the heads: kernels count both in 32 bits
LOWEST_SCORE = torch.finfo(torch.float32).min  # the initial running maximum, which is thus never infinite
SMALL_TANH = 0.04  # below it tanh uses its series, since the quotient of exponentials would cancel

_PER_HEAD = ("q", "k", "v", "out", "lse")


class AttentionParams(NamedTuple):
    """The arguments that are not tensors."""

    causal: bool
    window: int | None
    scale: float
    softcap: float | None
    k_factor: float = 1.0  # a `k_scale` that is given as a number
    v_factor: float = 1.0
    keeps_lse: bool = False  # for the backward pass


class AttentionOperands[T](NamedTuple):
    """One item for each tensor, in the order in which back ends receive addresses."""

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
    lse: T  # float32: the natural logarithm of each query's softmax denominator
    partials: T  # workspace: the softmax states of sequences that are split into segments
    totals: T  # workspace: each program's merged state, where shared memory cannot hold it


class TensorView(NamedTuple):
    """A tensor's dtype, and its strides in elements, which are zero where it is broadcast or lacks the dimension.

    q, k, v and out have strides by (sequence or page, head, position, channel), and lse has the first three. All other
    tensors have two: by (sequence or head, query or page).
    """

    dtype: torch.dtype
    strides: tuple[int, ...]


class AttentionProblem(NamedTuple):
    """The rows of a KV head are the queries that read it, ordered by position and then by head within the group."""

    params: AttentionParams
    sequence_count: int
    kv_heads: int
    group_size: int  # query heads for each KV head
    query_count: int  # of each sequence; with cu_seqlens_q, of all together
    key_count: int  # of each sequence; with packed keys, of all together; with pages, what a block table row addresses
    page_size: int  # zero without a block table
    page_count: int
    head_dim: int
    value_dim: int
    views: AttentionOperands[TensorView | None]
    alignment: int  # bytes that divide the addresses of q, k, v and out, up to MAX_ALIGNMENT

    @property
    def dtype(self) -> torch.dtype:
        """Of q and out."""
        assert self.views.q is not None
        return self.views.q.dtype

    @property
    def is_varlen(self) -> bool:
        return self.views.cu_seqlens_q is not None

    @property
    def score_factors(self) -> tuple[float, float]:
        """What multiplies a dot product inside the soft cap's tanh (zero for none), and a score before exp."""
        scale, softcap = self.params.scale, self.params.softcap
        return (scale / softcap, softcap) if softcap else (0.0, scale)


def make_attention_problem(
    params: AttentionParams, operands: AttentionOperands[Any], alignment: int
) -> AttentionProblem:
    """Describe checked operands, outputs included. `alignment` is in bytes."""
    q, k, is_varlen = operands.q, operands.k, operands.cu_seqlens_q is not None
    views: AttentionOperands[TensorView | None] = AttentionOperands._make(
        None if tensor is None else make_view(tensor, name in _PER_HEAD, is_varlen)
        for name, tensor in zip(operands._fields, operands, strict=True)
    )
    page_size = page_count = 0
    if not is_varlen:
        sequence_count, kv_heads, query_count, key_count = q.shape[0], k.shape[1], q.shape[2], k.shape[2]
    else:
        sequence_count, kv_heads = operands.cu_seqlens_q.shape[0] - 1, k.shape[-2]
        query_count, key_count = q.shape[0], k.shape[0]
        if operands.block_table is not None:
            page_count, page_size = k.shape[:2]
            key_count = operands.block_table.shape[1] * page_size
    return AttentionProblem(
        params=params,
        sequence_count=sequence_count,
        kv_heads=kv_heads,
        group_size=q.shape[1] // kv_heads,
        query_count=query_count,
        key_count=key_count,
        page_size=page_size,
        page_count=page_count,
        head_dim=q.shape[-1],
        value_dim=operands.v.shape[-1],
        views=views,
        alignment=alignment,
    )


def make_view(tensor: torch.Tensor, per_head: bool, is_varlen: bool) -> TensorView:
    """`per_head` is for a tensor with a dimension for heads and one for positions, like q or lse."""
    strides = get_broadcast_strides(tensor, max(tensor.ndim, 1))
    if not per_head:
        return TensorView(tensor.dtype, (*strides, 0)[:2])
    if is_varlen:
        outer, position, head, *channel = strides if tensor.ndim == 4 else (0, *strides)
        strides = (outer, head, position, *channel)
    return TensorView(tensor.dtype, strides)
