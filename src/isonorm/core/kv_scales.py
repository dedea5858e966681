"""The FP8 KV cache's dtypes and static scales, which the cache write and attention must agree on."""

from typing import Any

from torch import Tensor

from isonorm.core.formats import E4M3, E4M3_FNUZ, E5M2
from isonorm.core.numerics import FLOAT_DTYPES
from isonorm.core.validation import check_number, check_tensor, is_broadcastable

FP8_DTYPES = (E4M3, E5M2, E4M3_FNUZ)
MIN_FACTOR, MAX_FACTOR = 2.0**-60, 2.0**60  # so that the product or quotient of two factors is a float32


def check_kv_scale(
    name: str, number: Any, tensor: Tensor | None, cache: Tensor, cache_name: str, kv_heads: int
) -> float:
    """Check a scale that is given as `tensor`, or else as `number`, and return `number` as a float."""
    factor = check_number(name, number, MIN_FACTOR, MAX_FACTOR, "a tensor or ")
    if (tensor is not None or factor != 1.0) and cache.dtype not in FP8_DTYPES:
        raise TypeError(f"{name} requires {cache_name} in FP8, got {cache.dtype}")
    if tensor is not None:
        check_tensor(name, tensor, FLOAT_DTYPES, cache, cache_name)
        if not is_broadcastable(tensor.shape, (kv_heads,)):
            raise ValueError(f"{name} must have one element or shape ({kv_heads},), got {tuple(tensor.shape)}")
    return factor
