"""The steps of `generate` that do not handle every kind of padding. Pickles name these classes."""

from typing import Any

import torch
from torch import Tensor

from isonorm.models import caches, configs
from isonorm.models.forward import Block
from isonorm.models.overrides import GUARD_ATTRIBUTE
from isonorm.models.positions import Arguments, require


class PrepareCache(Block):
    """Gives a request with holes or right padding a cache that keeps every key."""

    method_name = "_prepare_cache_for_generation"

    def apply(self, model: Any, /, generation_config: Any, model_kwargs: dict[str, Any], *args: Any) -> Any:
        generation_mode, _, max_length = args
        is_new_cache = model_kwargs.get("cache") is None
        result = type(model)._prepare_cache_for_generation(model, generation_config, model_kwargs, *args)
        if (mask := _get_mask(model, model_kwargs)) is not None and caches.has_padding_after_tokens(mask):
            if not mask[:, -1].all():
                _check_right_padding_support(model, generation_mode, model_kwargs)
            max_length = max(max_length, generation_config.max_cache_len or 0) if is_new_cache else None
            caches.disable_eviction(model_kwargs.get("cache"), mask, max_length)
        return result


class Prefill(Block):
    """Continues a right-padded row from its last real token.

    `generate` reads the logits and the position of a row's last index. That index gets a copy of the last real token
    and of its position. It stays masked, so it attends to the same keys as that token, and no query attends to it.
    """

    method_name = "_prefill"

    def apply(
        self, model: Any, /, input_ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        if (mask := _get_mask(model, model_kwargs)) is not None and not mask[:, -1].all():
            padding = (mask.flip(1).bool().cumsum(1) == 0).sum(1)
            positions = model_kwargs["position_ids"]
            positions = positions.expand(*positions.shape[:-2], len(mask), -1).movedim((-2, -1), (0, 1))
            model_kwargs["position_ids"] = _copy_last_token(positions, padding).movedim((0, 1), (-2, -1))
            if model_kwargs.get("inputs_embeds") is None:
                input_ids = _copy_last_token(input_ids, padding)
            else:
                model_kwargs["inputs_embeds"] = _copy_last_token(model_kwargs["inputs_embeds"], padding)
        return type(model)._prefill(model, input_ids, generation_config, model_kwargs, **kwargs)


class UnpaddedIfPaged:
    """Refuses padding in `generate(cache_implementation="paged")`, which ignores the mask and so attends to it."""

    def prepare_arguments(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if kwargs.get("cache_implementation") == "paged" and (mask := _get_mask(model, kwargs)) is not None:
            require(mask.all(), 'attention_mask must be all ones with cache_implementation="paged"; use generate_batch')
        return args, kwargs


def _get_mask(model: Any, model_kwargs: dict[str, Any]) -> Tensor | None:
    """Return the 2-D mask of a decoder-only model that uses isonorm's attention."""
    mask = model_kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or model.config.is_encoder_decoder:
        return None
    return mask if configs.has_isonorm_attention(model) else None


def _check_right_padding_support(model: Any, generation_mode: str, model_kwargs: dict[str, Any]) -> None:
    policy = vars(model)[GUARD_ATTRIBUTE].padding_policy
    peft_model = getattr(model.prepare_inputs_for_generation, "__self__", None)
    if generation_mode == "assisted_generation":  # it has no prefill step
        cause = "assisted generation"
    elif getattr(getattr(peft_model, "active_peft_config", None), "is_prompt_learning", False):  # it drops positions
        cause = "prompt learning"
    elif model_kwargs.get("position_ids") is None or policy is None or not policy.supports_holes:
        cause = type(model).__name__
    else:
        return
    raise NotImplementedError(f"right padding changes the result of {cause}; pad attention_mask on the left")


def _copy_last_token(x: Tensor, padding: Tensor) -> Tensor:
    """Return `x`, `[B, tokens, ...]`, with index `-1 - padding[row]` of each row copied to its last index."""
    if (padding >= x.shape[1]).any():
        raise ValueError("attention_mask must have a real token among the inputs of each row, got only padding")
    result = x.clone()
    result[:, -1] = x[torch.arange(len(x), device=x.device), -1 - padding.to(x.device)]
    return result
