"""Inputs for attention's tests, and calls as a back end receives them."""

import torch

from isonorm.core.int_math import cdiv
from isonorm.ops.attention import checks
from isonorm.ops.attention.problem import AttentionOperands, AttentionParams, make_attention_problem
from isonorm.runtime.plan import allocate_outputs
from support.tensors import BF16, randn

SM_COUNT = 132


def make_qkv(device, length, dtype=BF16, batch=1, head_dim=64, value_dim=None, seed=0):
    """Dense q with 6 heads, and k and v with 2."""
    shapes = (6, length, head_dim), (2, length, head_dim), (2, length, value_dim or head_dim)
    return [randn(batch, *shape, dtype=dtype, device=device, seed=seed + index) for index, shape in enumerate(shapes)]


def pack_sequences(tensors):
    """`[tokens, heads, d]` and the cumulative lengths, from a list of `[1, heads, length, d]`."""
    lengths = torch.tensor([0] + [tensor.shape[2] for tensor in tensors], device=tensors[0].device)
    return torch.cat([tensor[0].transpose(0, 1) for tensor in tensors]), lengths.cumsum(0).int()


def make_paged_cache(keys, values, page_size, heads_first=False):
    """k, v, seqused_k and block_table, from lists of `[1, kv_heads, length, d]`.

    Pages are shuffled, unused slots hold NaN, and unused entries of the table are out of range.
    """
    device, lengths = keys[0].device, [tensor.shape[2] for tensor in keys]
    page_counts = [cdiv(length, page_size) for length in lengths]
    order = torch.randperm(sum(page_counts) + 2, generator=torch.Generator().manual_seed(0)).to(device)
    table = torch.full((len(keys), max(page_counts) + 1), 2**31 - 1, dtype=torch.int32, device=device)
    for row, pages in zip(table, order[:-2].split(page_counts), strict=True):
        row[: len(pages)] = pages
    caches = []
    for tensors in (keys, values):
        cache = torch.full((len(order), page_size, *tensors[0].shape[1::2]), torch.nan, device=device)
        for row, tensor in zip(table, tensors, strict=True):
            positions = torch.arange(tensor.shape[2], device=device)
            cache[row[positions // page_size].long(), positions % page_size] = tensor[0].transpose(0, 1).float()
        cache = cache.to(tensors[0].dtype)
        caches.append(cache.transpose(1, 2).contiguous().transpose(1, 2) if heads_first else cache)
    return *caches, torch.tensor(lengths, dtype=torch.int32, device=device), table


def build_attention_problem(q, k, v, causal, window=None, scale=None, softcap=None, keeps_lse=False, **tensors):
    """The operands with their outputs, and the problem. `cu_seqlens_q` selects `varlen_attention`."""
    operands = AttentionOperands(q, k, v, *map(tensors.get, AttentionOperands._fields[3:]))
    check = checks.check_dense_arguments if operands.cu_seqlens_q is None else checks.check_varlen_arguments
    params, outputs = check(AttentionParams(causal, window, scale, softcap, keeps_lse=keeps_lse), operands)
    operands = allocate_outputs(operands, outputs)
    return operands, make_attention_problem(params, operands, 16)


def make_attention_specs(target, dtype, head_dim, query_count=9, key_count=100):
    """The main kernel and the merge kernel of a dense call."""
    from isonorm.ops.attention.gpu.launch import make_launches  # an interpreter process must import Triton later

    q, k = torch.ones(2, 6, query_count, head_dim, dtype=dtype), torch.ones(2, 2, key_count, head_dim, dtype=dtype)
    options = {"window": key_count, "softcap": 5.0, "key_start": torch.zeros(2, dtype=torch.int64)}
    return make_launches(build_attention_problem(q, k, k, True, **options)[1], target, SM_COUNT).specs


def build_paged_problem(
    dtype,
    head_dim,
    sequence_count=4,
    token_count=100,
    max_pages=200,
    page_count=9,
    cache_dtype=None,
    device="cpu",
    **options,
):
    """As `build_attention_problem`, for uninitialized tensors with 32 query heads, 8 KV heads and pages of 16."""
    q = torch.empty(token_count, 32, head_dim, dtype=dtype, device=device)
    k = torch.empty(page_count, 16, 8, head_dim, dtype=cache_dtype or dtype, device=device)
    shapes = {
        "cu_seqlens_q": [sequence_count + 1],
        "seqused_k": [sequence_count],
        "block_table": [sequence_count, max_pages],
    }
    indices = {name: torch.empty(shape, dtype=torch.int32, device=device) for name, shape in shapes.items()}
    return build_attention_problem(q, k, k, True, **indices, **options)
