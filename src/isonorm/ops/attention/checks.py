"""Argument checks of `attention` and `varlen_attention`. They read no values, so they work on fake tensors too."""

from typing import Any

import torch
from torch import Tensor

from isonorm.core.kv_scales import FP8_DTYPES, MAX_FACTOR, MIN_FACTOR, check_kv_scale
from isonorm.core.numerics import FLOAT_DTYPES
from isonorm.core.validation import check_flag, check_number, check_tensor, is_broadcastable, to_integer
from isonorm.ops.attention.grad import check_differentiable
from isonorm.ops.attention.problem import MAX_HEAD_DIM, MAX_LENGTH, AttentionOperands, AttentionParams
from isonorm.runtime.operation import TensorSpec

INDEX_DTYPES = (torch.int32, torch.int64)

Checked = tuple[AttentionParams, dict[str, TensorSpec]]


def check_dense_arguments(params: Any, operands: AttentionOperands[Any]) -> Checked:
    """The normalized params and the outputs of `attention`."""
    q, k, v = _check_qkv(operands, "[B, heads, queries, d]", "[B, kv_heads, keys, d]", 4, 4)
    (batch_size, heads, query_count, _), (_, kv_heads, key_count, _) = q.shape, k.shape
    if k.shape[0] != batch_size:
        raise ValueError(f"k must have q's batch size, {batch_size}, got shape {tuple(k.shape)}")
    _check_counts(batch_size, heads, query_count, key_count)
    params = _check_options(params, operands, kv_heads)
    if params.causal and query_count > key_count:
        raise ValueError(f"with causal, the queries must be among the keys, got {query_count} and {key_count}")
    for name in ("key_start", "key_end", "origin"):
        if (bound := getattr(operands, name)) is not None:
            check_tensor(name, bound, INDEX_DTYPES, q, "q")
            per_query = bound.ndim > 1 and not params.causal and name != "origin"
            if not is_broadcastable(bound.shape, (batch_size, query_count) if per_query else (batch_size,)):
                alternative = "" if name == "origin" else f", or ({batch_size}, {query_count}) without causal"
                raise ValueError(f"{name} must have shape ({batch_size},){alternative}, got {tuple(bound.shape)}")
    value_dim = v.shape[3]
    strides = (query_count * heads * value_dim, value_dim, heads * value_dim, 1)
    return params, _check_outputs(params, operands, strides)


def check_varlen_arguments(params: Any, operands: AttentionOperands[Any]) -> Checked:
    """The normalized params and the outputs of `varlen_attention`."""
    table = operands.block_table
    if table is None:
        kv_layout, kv_rank = "[tokens, kv_heads, d] without a block_table", 3
    else:
        kv_layout, kv_rank = "[pages, page_size, kv_heads, d] with a block_table", 4
    q, k, _ = _check_qkv(operands, "[tokens, heads, d]", kv_layout, 3, kv_rank)
    check_tensor("cu_seqlens_q", operands.cu_seqlens_q, INDEX_DTYPES, q, "q")
    if operands.cu_seqlens_q.ndim != 1 or operands.cu_seqlens_q.shape[0] == 0:
        raise ValueError(f"cu_seqlens_q must have shape (sequences + 1,), got {tuple(operands.cu_seqlens_q.shape)}")
    sequence_count = operands.cu_seqlens_q.shape[0] - 1
    for name, size in (("cu_seqlens_k", sequence_count + 1), ("seqused_k", sequence_count)):
        if (lengths := getattr(operands, name)) is not None:
            check_tensor(name, lengths, INDEX_DTYPES, q, "q")
            if lengths.shape != (size,):
                raise ValueError(f"{name} must have shape ({size},) to match cu_seqlens_q, got {tuple(lengths.shape)}")
    if operands.cu_seqlens_k is None:
        if table is None:
            raise ValueError("cu_seqlens_k is required for packed keys with seqused_k, or with other tokens than q's")
        if operands.seqused_k is None:
            raise ValueError("seqused_k or cu_seqlens_k is required with a block_table")
    key_count = k.shape[0]
    if table is not None:
        check_tensor("block_table", table, INDEX_DTYPES, q, "q")
        if table.ndim != 2 or table.shape[0] != sequence_count:
            raise ValueError(f"block_table must have shape ({sequence_count}, max_pages), got {tuple(table.shape)}")
        if k.shape[0] > MAX_LENGTH:
            raise ValueError(f"k must have at most 2^30 pages, got {k.shape[0]}")
        key_count = table.shape[1] * k.shape[1]
    _check_counts(sequence_count, q.shape[1], q.shape[0], key_count)
    params = _check_options(params, operands, k.shape[-2])
    return params, _check_outputs(params, operands, None)


def _check_qkv(
    operands: AttentionOperands[Any], q_layout: str, kv_layout: str, q_rank: int, kv_rank: int
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = operands.q, operands.k, operands.v
    check_tensor("q", q)
    check_tensor("k", k, (q.dtype, *FP8_DTYPES), q, "q")
    check_tensor("v", v, (k.dtype,), q, "q")
    for name, tensor, layout, rank in (
        ("q", q, q_layout, q_rank),
        ("k", k, kv_layout, kv_rank),
        ("v", v, kv_layout, kv_rank),
    ):
        if tensor.ndim != rank:
            raise ValueError(f"{name} must have shape {layout}, got {tuple(tensor.shape)}")
        if not 1 <= tensor.shape[-1] <= MAX_HEAD_DIM:
            raise ValueError(f"{name} must have a head size from 1 to {MAX_HEAD_DIM}, got shape {tuple(tensor.shape)}")
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"k must have q's head size, {q.shape[-1]}, got shape {tuple(k.shape)}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v must have k's leading dimensions, {tuple(k.shape[:-1])}, got shape {tuple(v.shape)}")
    return q, k, v


def _check_counts(sequence_count: int, heads: int, query_count: int, key_count: int) -> None:
    if sequence_count > MAX_LENGTH or heads * query_count > MAX_LENGTH or key_count > MAX_LENGTH:
        raise ValueError(
            "sequences, heads x queries and keys must each be at most 2^30, "
            f"got {sequence_count}, {heads} x {query_count} and {key_count}"
        )


def _check_options(params: Any, operands: AttentionOperands[Any], kv_heads: int) -> AttentionParams:
    q, heads = operands.q, operands.q.shape[1]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k must have a number of heads that divides q's {heads}, got {kv_heads}")
    causal, window = check_flag("causal", params.causal), to_integer(params.window)
    if params.window is not None and not (causal and window is not None and window >= 1):
        raise ValueError(f"window must be a positive integer and requires causal=True, got {params.window!r}")
    if (sinks := operands.sinks) is not None:
        check_tensor("sinks", sinks, FLOAT_DTYPES, q, "q")
        if sinks.shape != (heads,):
            raise ValueError(f"sinks must have shape ({heads},), one for each head of q, got {tuple(sinks.shape)}")
    return AttentionParams(
        causal=causal,
        window=None if window is None else min(window, MAX_LENGTH),
        scale=q.shape[-1] ** -0.5 if params.scale is None else _check_factor("scale", params.scale),
        softcap=None if params.softcap is None else _check_factor("softcap", params.softcap),
        k_factor=check_kv_scale("k_scale", params.k_factor, operands.k_scale, operands.k, "k", kv_heads),
        v_factor=check_kv_scale("v_scale", params.v_factor, operands.v_scale, operands.v, "v", kv_heads),
        keeps_lse=params.keeps_lse,
    )


def _check_factor(name: str, value: Any) -> float:
    return check_number(name, value, MIN_FACTOR, MAX_FACTOR)


def _check_outputs(
    params: AttentionParams, operands: AttentionOperands[Any], strides: tuple[int, ...] | None
) -> dict[str, TensorSpec]:
    q, shape = operands.q, (*operands.q.shape[:-1], operands.v.shape[-1])
    if (out := operands.out) is not None:
        check_tensor("out", out, (q.dtype,), q, "q")
        if out.shape != shape:
            raise ValueError(f"out must have shape {shape}, got {tuple(out.shape)}")
    outputs = {"out": TensorSpec(shape, q.dtype, strides)}
    if params.keeps_lse:
        check_differentiable(operands)
        outputs["lse"] = TensorSpec(shape[:-1], torch.float32)
    return outputs
