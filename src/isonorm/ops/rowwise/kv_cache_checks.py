"""Argument validation of a KV cache write. Reads only metadata, so it works on fake tensors."""

from typing import Any

import torch
from torch import Tensor

from isonorm.core.kv_scales import FP8_DTYPES, check_kv_scale
from isonorm.core.numerics import FLOAT_DTYPES, MAX_ROTATED_WIDTH
from isonorm.core.validation import check_tensor
from isonorm.ops.rowwise.kv_cache_problem import CacheOperands, CacheParams
from isonorm.runtime.operation import TensorSpec


def check_cache_arguments(
    params: Any, operands: CacheOperands[Any], k_dtype: torch.dtype | None = None
) -> tuple[CacheParams, dict[str, TensorSpec]]:
    """Validate a cache write, and return its normalized params and the specs of the caches.

    `k_dtype` is the dtype in which k is written, if a fused stage changes it. Raises TypeError or ValueError.
    """
    k, v, slots, k_cache, v_cache = operands.k, operands.v, operands.slots, operands.k_cache, operands.v_cache
    check_tensor("k", k)
    check_tensor("v", v, FLOAT_DTYPES, k, "k")
    check_tensor("slots", slots, (torch.int32, torch.int64), k, "k")
    _check_cache("k", k, k_dtype or k.dtype, k_cache)
    _check_cache("v", v, v.dtype, v_cache)
    if v_cache.shape[:-1] != k_cache.shape[:-1]:
        raise ValueError(
            f"v_cache.shape[:-1] must equal k_cache.shape[:-1], {tuple(k_cache.shape[:-1])}, "
            f"got {tuple(v_cache.shape[:-1])}"
        )
    if v.shape[0] != k.shape[0]:
        raise ValueError(f"v must have k's token count, {k.shape[0]}, got shape {tuple(v.shape)}")
    if slots.shape != k.shape[:1]:
        raise ValueError(f"slots must have one index per token, shape ({k.shape[0]},), got {tuple(slots.shape)}")
    normalized = CacheParams(
        k_factor=_check_scale("k", params.k_factor, operands.k_scale, k_cache),
        v_factor=_check_scale("v", params.v_factor, operands.v_scale, v_cache),
    )
    return normalized, {
        "k_cache": TensorSpec(k_cache.shape, k_cache.dtype),
        "v_cache": TensorSpec(v_cache.shape, v_cache.dtype),
    }


def _check_cache(name: str, source: Tensor, source_dtype: torch.dtype, cache: Any) -> None:
    check_tensor(f"{name}_cache", cache, (source_dtype, *FP8_DTYPES), source, name)
    if cache.ndim not in (3, 4) or not 1 <= cache.shape[-1] <= MAX_ROTATED_WIDTH:
        raise ValueError(
            f"{name}_cache must be [pages, page_size, kv_heads, d] or [slots, kv_heads, d], "
            f"with d from 1 to {MAX_ROTATED_WIDTH}, got shape {tuple(cache.shape)}"
        )
    head_count, head_size = cache.shape[-2:]
    if tuple(source.shape[1:]) != ((head_count * head_size,) if source.ndim == 2 else (head_count, head_size)):
        raise ValueError(
            f"{name} must be [tokens, {head_count}, {head_size}] or [tokens, {head_count * head_size}] "
            f"to match {name}_cache, got shape {tuple(source.shape)}"
        )


def _check_scale(name: str, number: Any, tensor: Tensor | None, cache: Tensor) -> float:
    return check_kv_scale(f"{name}_scale", number, tensor, cache, f"{name}_cache", cache.shape[-2])
