"""Rows that hold several sequences: finding their boundaries, and attending within each with `varlen_attention`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from isonorm.models.positions import require
from isonorm.ops.attention.op import varlen_attention

PACKING_ARGUMENT = "isonorm_packing"  # the keyword that carries a `Packing` from the model to its attention modules

_HOLE_ERROR = "attention_mask must have no padding before or between the real tokens of a packed sequence"
_MASK_ERROR = (
    "isonorm's attention supports packed sequences only with a causal or sliding-window mask; "
    "give each sequence its own row"
)


class Packing:
    """The sequences of one forward pass."""

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, key_ranges: Tensor | None, kwargs: dict[str, Any]
    ) -> Tensor | None:
        """Return `[B, queries, heads, d]` for inputs of `[B, heads, tokens, d]`, or None for other tokens than these.

        `kwargs` are those of transformers' attention interface.
        """
        raise NotImplementedError


class PackedRows(Packing):
    """Whole sequences, with no cache.

    Args:
        is_start: `[B, tokens]` Booleans: whether each token is the first of a sequence.
        cu_seqlens: The indices of those tokens in the flattened batch, followed by its size. By default they are
            computed from `is_start`.
    """

    def __init__(self, is_start: Tensor, cu_seqlens: Tensor | None = None) -> None:
        index = torch.arange(is_start.shape[1], device=is_start.device)
        self.sequence_start = torch.where(is_start, index, 0).cummax(1).values  # of each token, within its row
        self.positions = index - self.sequence_start
        self.cu_seqlens = _list_boundaries(is_start.flatten()) if cu_seqlens is None else cu_seqlens
        self.checked_masks: dict[int | None, Tensor] = {}  # by window, so that only the first layer synchronizes

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, key_ranges: Tensor | None, kwargs: dict[str, Any]
    ) -> Tensor | None:
        if key_ranges is None:  # a vision tower: the packed tokens always have a mask
            return None
        window = kwargs.get("sliding_window")
        if not key_ranges.shape[::2] == q.shape[::2] == k.shape[::2] == self.positions.shape:
            raise NotImplementedError(_MASK_ERROR)
        if is_tracing(q):
            self.check_mask(key_ranges, window)
        elif self.checked_masks.get(window) is not key_ranges:
            self.check_mask(key_ranges, window)
            self.checked_masks[window] = key_ranges
        cu_seqlens, options = self.cu_seqlens.to(q.device), get_score_options(kwargs)
        output = varlen_attention(*flatten_rows(q, k, v), cu_seqlens, cu_seqlens, causal=True, window=window, **options)
        return output.view(*self.positions.shape, *output.shape[1:])

    def check_mask(self, key_ranges: Tensor, window: int | None) -> None:
        """Raise unless the model's mask is causal with this `window` within each sequence."""
        start, end, _ = key_ranges[:, 0].to(self.positions.device).unbind(-1)
        expected_end = torch.arange(1, end.shape[1] + 1, device=end.device)
        expected_start = self.sequence_start if window is None else self.sequence_start.maximum(expected_end - window)
        require(((start.maximum(self.sequence_start) == expected_start) & (end == expected_end)).all(), _MASK_ERROR)


def get_score_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Translate the scale, soft cap and sinks of transformers' attention interface into isonorm's keywords."""
    sinks = kwargs.get("s_aux")
    return {
        "scale": kwargs.get("scaling"),
        "softcap": kwargs.get("softcap"),
        "sinks": kwargs.get("sinks") if sinks is None else sinks,
    }


def flatten_rows(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Convert `[B, heads, tokens, d]` to `[B * tokens, heads, d]`."""
    return q.transpose(1, 2).flatten(0, 1), k.transpose(1, 2).flatten(0, 1), v.transpose(1, 2).flatten(0, 1)


def find_position_resets(positions: Tensor, is_real: Tensor) -> Tensor:
    """Return which real tokens start a further sequence of their row. Both arguments are `[B, tokens]`.

    There the position decreases, or returns to the row's minimum. A gap or a repeated position starts no sequence.
    """
    index = torch.arange(positions.shape[1], device=positions.device)
    previous_index = F.pad(torch.where(is_real, index, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    previous = positions.gather(1, previous_index.clamp(min=0))
    minimum = torch.where(is_real, positions, positions.amax()).amin(1, keepdim=True)
    return is_real & (previous_index >= 0) & ((positions < previous) | (positions == minimum))


def pack_by_resets(is_reset: Tensor, is_real: Tensor) -> PackedRows:
    """Start a sequence at each row's first token, at its first real token and at each reset."""
    is_start = is_reset | (is_real & (is_real.cumsum(1) == 1))
    is_start = F.pad(is_start[:, 1:], (1, 0), value=True)
    _check_padding(is_start, is_real)
    return PackedRows(is_start)


def pack_by_lengths(cu_seq_lens_q: Any, cu_seq_lens_k: Any, is_real: Tensor) -> PackedRows:
    """Read cumulative lengths over the flattened batch. Only padding may follow the last sequence."""
    (batch_size, length), token_count = is_real.shape, is_real.numel()
    for name, value in (("cu_seq_lens_q", cu_seq_lens_q), ("cu_seq_lens_k", cu_seq_lens_k)):
        if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64):
            description = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"{name} must be an int32 or int64 tensor, got {description}")
        if value.ndim != 1 or value.shape[0] < 2 or value.shape != cu_seq_lens_q.shape:
            raise ValueError(f"{name} must have shape (sequences + 1,), got {tuple(value.shape)}")
    boundaries = cu_seq_lens_q.to(is_real.device, torch.int64)
    cu_seqlens = F.pad(boundaries, (0, 1), value=token_count)
    is_boundary = is_real.new_zeros(token_count + 1).index_fill(0, cu_seqlens.clamp(0, token_count), True)
    is_start = is_boundary[:-1].view(batch_size, length)
    is_valid = (boundaries == cu_seq_lens_k.to(is_real.device)).all() & (cu_seqlens[1:] >= cu_seqlens[:-1]).all()
    is_uncovered = is_real.flatten() & (torch.arange(token_count, device=is_real.device) >= boundaries[-1])
    is_valid = is_valid & (boundaries[0] == 0) & ~is_uncovered.any() & is_start[:, 0].all()
    message = (
        "cu_seq_lens_q and cu_seq_lens_k must be equal, must increase from 0 to the number of tokens in all rows, "
        "and must include the start of each row"
    )
    require(is_valid, message, ValueError)
    _check_padding(is_start, is_real)
    return PackedRows(is_start, cu_seqlens)


def _check_padding(is_start: Tensor, is_real: Tensor) -> None:
    """Padding at the end of a sequence is harmless, since no real token attends to it."""
    require(~(is_real[:, 1:] & ~is_real[:, :-1] & ~is_start[:, 1:]).any(), _HOLE_ERROR)


def _list_boundaries(is_start: Tensor) -> Tensor:
    token_count = is_start.shape[0]
    if is_tracing(is_start):  # a graph needs a fixed shape, so empty sequences follow the real ones
        starts = torch.where(is_start, torch.arange(token_count, device=is_start.device), token_count).sort().values
    else:
        starts = is_start.nonzero()[:, 0]
    return F.pad(starts, (0, 1), value=token_count)
