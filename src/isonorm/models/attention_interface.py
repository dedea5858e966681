"""isonorm as one of transformers' attention implementations. Importing this module registers it."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from isonorm.models import key_ranges
from isonorm.models.autocast import apply_autocast
from isonorm.models.packing import PACKING_ARGUMENT, get_score_options
from isonorm.ops.attention.op import attention

NAME = "isonorm"

# The arguments that change a result in transformers' own implementations, each with its name for users.
_UNSUPPORTED_ARGUMENTS = {
    "dropout": "attention dropout in training mode",
    "output_attentions": "returning attention weights",
    "position_bias": "position biases",
    "head_mask": "head masks",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}
_ADVICE = "call isonorm.patch(model, only_norms=True) to use the model's own attention"
_cached_views: tuple[Tensor, key_ranges.KeyRanges] | None = None


def attention_forward(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Attend with the arguments of transformers' attention interface. Pickles name this function."""
    if reason := find_unsupported_argument(attention_mask, kwargs):
        raise NotImplementedError(f"{reason}; {_ADVICE}")
    query, key, value = apply_autocast(query, key, value)
    packing = kwargs.get(PACKING_ARGUMENT)
    if (
        packing is not None
        and (output := packing.attend(module, query, key, value, attention_mask, kwargs)) is not None
    ):
        return output, None
    key, value, options = get_attention_arguments(module, key, value, attention_mask, kwargs)
    return attention(query, key, value, **options).transpose(1, 2), None


def find_unsupported_argument(attention_mask: Tensor | None, kwargs: dict[str, Any]) -> str | None:
    """Return why `attention` cannot compute a call of the attention interface, or None if it can."""
    for name, feature in _UNSUPPORTED_ARGUMENTS.items():
        if (argument := kwargs.get(name)) is not None and (isinstance(argument, Tensor) or argument):
            return f"isonorm's attention cannot honour {name} ({feature})"
    if PACKING_ARGUMENT not in kwargs and (lengths := _find_lengths_argument(kwargs)):
        return f"isonorm's attention cannot honour {lengths} (packed sequences) outside a decoder, or with a 4-D mask"
    if attention_mask is not None and not key_ranges.is_key_ranges(attention_mask):
        return (
            f"isonorm's attention cannot honour a ready-made mask of shape {tuple(attention_mask.shape)}, "
            "only a 2-D attention_mask"
        )
    return None


def _find_lengths_argument(kwargs: dict[str, Any]) -> str | None:
    if kwargs.get("cu_seq_lens_q") is not None:
        return "cu_seq_lens_q"
    return None if kwargs.get("cu_seq_lens_k") is None else "cu_seq_lens_k"


def get_attention_arguments(
    module: torch.nn.Module, key: Tensor, value: Tensor, attention_mask: Tensor | None, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Translate the arguments of the attention interface into the keys, values and keywords of `attention`."""
    options = get_score_options(kwargs)
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
        return key, value, options | {"causal": causal, "window": kwargs.get("sliding_window")}
    ranges = _get_key_ranges(attention_mask, key)
    if ranges.key_order is not None:
        key, value = (x.gather(2, ranges.key_order.expand_as(x)) for x in (key, value))
    options.update(causal=False, key_start=ranges.start, key_end=ranges.end, origin=ranges.origin)
    return key, value, options


def _get_key_ranges(attention_mask: Tensor, key: Tensor) -> key_ranges.KeyRanges:
    """Consecutive layers get the same mask, so the last views are cached."""
    global _cached_views
    is_eager = type(attention_mask) is Tensor and not torch.compiler.is_compiling()
    if is_eager and (cached := _cached_views) and cached[0] is attention_mask:
        return cached[1]
    views = key_ranges.split_key_ranges(attention_mask, key.shape[2])
    if is_eager:
        _cached_views = attention_mask, views
    return views


AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, key_ranges.compute_key_ranges)
