"""transformers' attention masks, as the contiguous range of keys that each query attends to.

The result is a `[B, 1, queries, 3]` tensor of each query's start, end and origin. transformers passes a 4-D tensor to
the attention function unchanged, also from `generate`, across devices and under `torch.compile`.

If the padding mask has holes, the ranges index the keys after the real ones have been moved to the front. The result
is then `[B, 1, queries + keys, 4]`: the ranges are `[:queries, :3]`, and the new order of the keys is `[queries:, 3]`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from isonorm.models.positions import require

DTYPE = torch.int64
MAX_MASK_ELEMENTS = 2**24  # materialized at a time

_ERROR = "isonorm's attention cannot be used: "
_HOLE_ERROR = _ERROR + "attention_mask has padding between real tokens"
_GRAPH_ERROR = _HOLE_ERROR + ", under torch.compile or in a CUDA graph; pad on the left, or call generate"
_PATTERN_ERROR = _HOLE_ERROR + ", and the model's mask is not causal, sliding or bidirectional; pad on the left"
_EVICTION_ERROR = (
    _HOLE_ERROR + ", and the sliding-window cache has dropped real keys; pass cache=DynamicCache() with no config"
)
_RANGE_ERROR = _ERROR + "the model's mask gives a query keys that are not contiguous"
_PACKING_ERROR = (
    _ERROR + "transformers takes position_ids for several sequences packed into one row, and isonorm supports that "
    "only in a decoder whose positions restart; give each sequence its own row, or pass an attention_mask"
)


class KeyRanges(NamedTuple):
    """Views of the result of `compute_key_ranges`."""

    start: Tensor  # [B, queries]
    end: Tensor  # [B, queries]
    origin: Tensor  # [B]
    key_order: Tensor | None  # [B, 1, keys, 1]


def is_key_ranges(attention_mask: Tensor) -> bool:
    return attention_mask.dtype == DTYPE and attention_mask.shape[1::2] in ((1, 3), (1, 4))


def split_key_ranges(attention_mask: Tensor, key_count: int) -> KeyRanges:
    ranges, key_order = attention_mask.squeeze(1), None
    if ranges.shape[2] == 4:
        ranges, key_order = ranges[:, :-key_count, :3], attention_mask[:, :, -key_count:, 3:]
    start, end, origin = ranges.unbind(-1)
    return KeyRanges(start, end, origin.select(1, 0), key_order)


def compute_key_ranges(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,  # a tensor, for a static cache
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    local_size: int | None = None,
    config: Any = None,
    **_: Any,
) -> Tensor:
    """Implement transformers' mask interface. Offsets index the whole sequence, of which a cache may hold a suffix."""
    query_end = torch.arange(1, q_length + 1, device=device) + q_offset
    is_causal = mask_function is masking_utils.causal_mask_function
    is_bidirectional = mask_function is masking_utils.bidirectional_mask_function
    is_chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    if not (is_causal or is_bidirectional):
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        lower, upper = _evaluate_mask_function(*sizes, mask_function, use_vmap, device)

    if attention_mask is None:
        origin = query_end.new_zeros(batch_size, 1)
        end = origin + (kv_offset + kv_length)
    else:
        origin, end, is_contiguous = find_ranges(attention_mask[:, None])
        if is_tracing(is_contiguous):
            require(is_contiguous, _GRAPH_ERROR)
        elif not is_contiguous.is_meta and not is_contiguous:
            if is_bidirectional:
                return _compact_keys(attention_mask, query_end, kv_offset, kv_length, False, None)
            if getattr(config, "is_encoder_decoder", False):  # its decoder takes positions from the cache's length
                raise NotImplementedError(f"{_HOLE_ERROR}, in the decoder of an encoder-decoder model")
            if not is_causal:
                expected_lower = (query_end - (local_size or kv_offset + kv_length)).clamp(min=kv_offset)
                require(((lower == expected_lower) & (upper == query_end)).all() & (not is_chunked), _PATTERN_ERROR)
            return _compact_keys(attention_mask, query_end, kv_offset, kv_length, True, local_size)
    start = origin

    if is_causal:
        end = end.minimum(query_end)
    elif not is_bidirectional:
        if attention_mask is None and local_size != 1:  # transformers packs sequences only when there is no mask
            starts_sequence = (lower == query_end - 1) & (lower > 0)
            if local_size is not None and is_chunked:
                starts_sequence &= lower % local_size != 0
            require(~starts_sequence.any(), _PACKING_ERROR)
        elif local_size is not None and not is_chunked:
            # Right padding gets the window of the last real token, whose logits `generate` reads from there.
            lower = torch.where(query_end > end, end - local_size, lower)
        start, end = lower.maximum(origin), upper.minimum(end)
    bounds = [bound.expand(batch_size, q_length) for bound in (start, end, origin)]
    return (torch.stack(bounds, -1) - kv_offset)[:, None]


def find_ranges(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the start and end of the True values in each row, and whether they are contiguous in every row."""
    mask = mask.bool()
    length, count = mask.shape[-1], mask.sum(-1)
    index = torch.arange(length, dtype=torch.int32, device=mask.device)
    end = torch.where(mask, index + 1, 0).amax(-1).long()  # Inductor's argmax does not return the first of equal values
    start = end - count
    return start, end, ~(mask & (index < start[..., None])).any()


def _evaluate_mask_function(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any,
    kv_offset: int,
    mask_function: Callable[..., Any],
    use_vmap: bool,
    device: torch.device | str,
) -> tuple[Tensor, Tensor]:
    """Return the start and end of each query's keys without regard to padding, each `[B, queries]`."""
    block_size = max(MAX_MASK_ELEMENTS // (batch_size * kv_length), 1)
    options: dict[str, Any] = {"allow_is_causal_skip": False, "use_vmap": use_vmap, "device": device}
    starts, ends = [], []
    for block_start in range(0, q_length, block_size):
        query_count = min(block_size, q_length - block_start)
        mask: Any = masking_utils.sdpa_mask(
            batch_size, query_count, kv_length, q_offset + block_start, kv_offset, mask_function, **options
        )
        start, end, is_contiguous = find_ranges(mask[:, 0])
        require(is_contiguous, _RANGE_ERROR)
        starts.append(start)
        ends.append(end)
    return torch.cat(starts, 1) + kv_offset, torch.cat(ends, 1) + kv_offset


def _compact_keys(
    attention_mask: Tensor, query_end: Tensor, kv_offset: int, kv_length: int, is_causal: bool, window: int | None
) -> Tensor:
    """Return the ranges and the key order for a mask with holes. `window` counts real keys only."""
    is_real = F.pad(attention_mask.bool(), (0, kv_offset + kv_length - attention_mask.shape[1]))
    real_counts = is_real.cumsum(1)
    dropped_count = is_real[:, :kv_offset].sum(1, keepdim=True)
    end = real_counts[:, query_end - 1] if is_causal else real_counts[:, -1:].expand(-1, len(query_end))
    start = torch.zeros_like(end) if window is None else (end - window).clamp(min=0)
    if kv_offset:
        require(((start >= dropped_count) | ~is_real[:, query_end - 1]).all(), _EVICTION_ERROR)
    result = end.new_zeros(len(is_real), 1, len(query_end) + kv_length, 4)
    result[:, 0, :-kv_length, :3] = torch.stack([start, end, torch.zeros_like(end)], -1) - dropped_count[..., None]
    result[:, 0, -kv_length:, 3] = (~is_real[:, kv_offset:]).to(torch.uint8).argsort(dim=1, stable=True)
    return result
