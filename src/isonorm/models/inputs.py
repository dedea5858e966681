"""Preparing the arguments of a text model's `forward`, so that each sequence is computed as it would be alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation.continuous_batching import PagedAttentionCache
from transformers.utils.import_utils import is_tracing

from isonorm.models import caches, configs, key_ranges, packing
from isonorm.models.continuous_batching import PagedBatch
from isonorm.models.packing import PACKING_ARGUMENT
from isonorm.models.positions import (
    Arguments,
    PaddingPolicy,
    get_cache,
    get_token_indices,
    get_tokens,
    replace_arguments,
    require,
)

_GRAPH_ERROR = (
    "position_ids pack several sequences into one row; under torch.compile or in a CUDA graph, pass cu_seq_lens_q, "
    "or pass use_cache=False and no attention_mask"
)


@dataclass(frozen=True)
class InputPolicy:
    """What the dry run found about a model's inputs. Pickles name this class."""

    parameter_names: tuple[str, ...]  # of the model's forward
    padding_policy: PaddingPolicy | None = None
    is_decoder: bool = False
    supports_holes: bool = True
    supports_packing: bool = True
    first_position: int = 0

    def prepare_arguments(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Return the arguments for the model's own `forward`. Raises NotImplementedError for unsupported ones."""
        if PACKING_ARGUMENT in kwargs:  # an outer model has prepared them
            return args, kwargs
        arguments = dict(zip(self.parameter_names, args, strict=False)) | kwargs if args else kwargs
        if changes := self._find_changes(model, arguments):
            args, kwargs = replace_arguments(self.parameter_names, args, kwargs, changes)
        return (args, kwargs) if self.padding_policy is None else self.padding_policy.prepare_arguments(args, kwargs)

    def check_packing_support(self, model: Any) -> None:
        if not (self.is_decoder and self.supports_packing):
            raise NotImplementedError(
                f"{type(model).__name__} is not batch-invariant with several sequences in one row, as in packing and "
                "continuous batching; give each sequence its own row"
            )

    def _find_changes(self, model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        tokens, mask, cache = get_tokens(arguments), arguments.get("attention_mask"), get_cache(arguments)
        if tokens is None or tokens.ndim < 2:
            return {}
        if mask is not None and (not isinstance(mask, Tensor) or mask.ndim != 2 or len(mask) != len(tokens)):
            return {}
        has_lengths = arguments.get("cu_seq_lens_q") is not None
        is_decode_step = tokens.shape[1] <= 1 and self.supports_holes and not has_lengths
        if is_decode_step or not configs.has_isonorm_attention(model):
            return {}
        if isinstance(cache, PagedAttentionCache):
            self.check_packing_support(model)
            return {PACKING_ARGUMENT: PagedBatch(cache, arguments["position_ids"])}
        if self.is_decoder and (rows := self._find_packed_rows(model, arguments, tokens)):
            return self._get_packed_arguments(arguments, rows)
        if mask is None:
            return {}
        if not self.supports_holes:
            message = "padding between real tokens changes this model's result; pad attention_mask on one side"
            require(key_ranges.find_ranges(mask)[2], message)
        return self._prepare_sliding_cache(model, arguments, mask) if self.is_decoder and not is_tracing(mask) else {}

    def _find_packed_rows(self, model: Any, arguments: dict[str, Any], tokens: Tensor) -> packing.PackedRows | None:
        mask, cache = arguments.get("attention_mask"), get_cache(arguments)
        positions, cu_seq_lens_q = _get_text_positions(arguments, tokens), arguments.get("cu_seq_lens_q")
        if positions is None and cu_seq_lens_q is None:
            return None
        if mask is None:
            is_real = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
        else:
            is_real = mask.to(tokens.device).bool()[:, get_token_indices(tokens, cache).clamp(max=mask.shape[1] - 1)]
        if positions is not None and cu_seq_lens_q is None:
            is_reset = packing.find_position_resets(positions, is_real)
            if is_tracing(is_reset):
                # A graph cannot branch on values. It treats the rows as packed whenever transformers' masks would.
                if mask is not None or cache is not None or _uses_cache(model, arguments) or not self.supports_packing:
                    require(~is_reset.any(), _GRAPH_ERROR)
                    return None
            elif is_reset.is_meta or not is_reset.any():
                return None
        self.check_packing_support(model)
        if cache is not None:
            raise NotImplementedError("cache must be None with packed sequences; give each sequence its own row")
        if cu_seq_lens_q is None:
            return packing.pack_by_resets(is_reset, is_real)
        cu_seq_lens_k = arguments.get("cu_seq_lens_k")
        return packing.pack_by_lengths(
            cu_seq_lens_q, cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k, is_real
        )

    def _get_packed_arguments(self, arguments: dict[str, Any], rows: packing.PackedRows) -> dict[str, Any]:
        # With a mask, transformers does not look for packed sequences itself, which takes quadratic time.
        changes = {PACKING_ARGUMENT: rows, "attention_mask": torch.ones_like(rows.positions), "use_cache": False}
        changes |= {name: None for name in ("cu_seq_lens_q", "cu_seq_lens_k") if name in arguments}
        if arguments.get("position_ids") is None:
            if any(name.startswith("pixel_values") and value is not None for name, value in arguments.items()):
                raise NotImplementedError("position_ids are required for packed sequences with images or videos")
            changes["position_ids"] = rows.positions + self.first_position
        return changes

    def _prepare_sliding_cache(self, model: Any, arguments: dict[str, Any], mask: Tensor) -> dict[str, Any]:
        if (cache := get_cache(arguments)) is not None:
            if any(getattr(cache, "is_sliding", ())) and caches.has_padding_after_tokens(mask):
                caches.disable_eviction(cache, mask)
            return {}
        has_window = getattr(model.config.get_text_config(), "sliding_window", None) is not None
        if not (has_window and _uses_cache(model, arguments) and caches.has_padding_after_tokens(mask)):
            return {}
        caches.disable_eviction(cache := DynamicCache(config=model.config), mask)
        return {"cache" if "cache" in self.parameter_names else "past_key_values": cache}


def _get_text_positions(arguments: dict[str, Any], tokens: Tensor) -> Tensor | None:
    """Return `position_ids` as `[B, tokens]`. Multimodal ones of shape `[4, B, tokens]` have the text's first."""
    positions = arguments.get("position_ids")
    if isinstance(positions, Tensor) and positions.ndim == 3 and len(positions) == 4:
        positions = positions[0]
    if not isinstance(positions, Tensor) or positions.ndim != 2 or positions.shape[1] != tokens.shape[1]:
        return None
    return positions.to(tokens.device).expand(tokens.shape[:2])


def _uses_cache(model: Any, arguments: dict[str, Any]) -> bool:
    is_training = model.training and torch.is_grad_enabled()
    if is_training and any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
        return False
    use_cache = arguments.get("use_cache")
    return bool(getattr(model.config.get_text_config(), "use_cache", False) if use_cache is None else use_cache)
