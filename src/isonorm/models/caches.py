"""Keeping the keys that a sliding window needs when padding follows real tokens.

A sliding-window cache layer holds a fixed number of slots, and padding takes slots from the real keys.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer


def has_padding_after_tokens(attention_mask: Tensor) -> bool:
    """Return whether the 2-D mask has holes or right padding. This synchronizes with the device."""
    is_real = attention_mask.bool()
    return bool((is_real[:, :-1] & ~is_real[:, 1:]).any())


def disable_eviction(cache: Any, attention_mask: Tensor, max_length: int | None = None) -> None:
    """Replace the cache's sliding-window layers with layers that keep every key.

    A layer that cannot be replaced stays, and the mask raises when a query needs a key that it has dropped.

    Args:
        attention_mask: `[B, cached and new tokens]`.
        max_length: The capacity for the layers of an empty static cache. Without it they stay.
    """
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicSlidingWindowLayer and _holds_full_window(layer, attention_mask):
            cache.layers[index] = replacement = DynamicLayer()
            if length := layer.get_seq_length():
                states: Any = layer.keys, layer.values
                keys, values = (F.pad(x, (0, 0, length - x.shape[-2], 0)) for x in states)
                replacement.update(keys, values)
        elif type(layer) is StaticSlidingWindowLayer and max_length is not None and layer.get_seq_length() == 0:
            cache.layers[index] = StaticLayer(max_length)


def _holds_full_window(layer: Any, attention_mask: Tensor) -> bool:
    """Return whether the layer still has every real key that the next token attends to."""
    if (length := layer.get_seq_length()) == 0:
        return True
    is_real = attention_mask[:, :length].bool()
    required_counts = is_real.sum(1).clamp(max=layer.sliding_window - 1)
    return bool((is_real[:, length - layer.keys.shape[-2] :].sum(1) >= required_counts).all())
