"""Keeping padding from shifting the positions of a row's tokens."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

type Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def get_parameter_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def replace_arguments(
    parameter_names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any], changes: dict[str, Any]
) -> Arguments:
    """Apply `changes` to the arguments of a call, each by position if it was passed so."""
    positional_names = parameter_names[: len(args)]
    args = tuple([changes.get(name, value) for name, value in zip(positional_names, args, strict=True)])
    return args, kwargs | {name: value for name, value in changes.items() if name not in positional_names}


def get_tokens(arguments: dict[str, Any]) -> Tensor | None:
    return arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]


def get_cache(arguments: dict[str, Any]) -> Any:
    return arguments.get("past_key_values") if arguments.get("cache") is None else arguments["cache"]


def get_token_indices(tokens: Tensor, cache: Any) -> Tensor:
    """Return the indices of the new tokens in a mask that covers the cached ones too."""
    return torch.arange(tokens.shape[1], device=tokens.device) + (0 if cache is None else cache.get_seq_length())


@dataclass(frozen=True)
class PositionsFromMask:
    """Supplies `position_ids` that count each row's real tokens, as those of `generate` do."""

    parameter_names: tuple[str, ...]  # of the module's forward
    first_position: int = 0

    @classmethod
    def for_module(cls, module: nn.Module) -> "PositionsFromMask | None":
        """Return None unless the module's `forward` takes tokens, a mask and positions."""
        names = get_parameter_names(module)
        takes_tokens = "input_ids" in names or "inputs_embeds" in names
        return cls(names) if takes_tokens and "attention_mask" in names and "position_ids" in names else None

    def prepare_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Return the arguments, with `position_ids` added if they have a 2-D mask and no positions."""
        if kwargs.get("position_ids") is not None:
            return args, kwargs
        arguments = dict(zip(self.parameter_names, args, strict=False)) | kwargs
        mask, tokens = arguments.get("attention_mask"), get_tokens(arguments)
        if arguments.get("position_ids") is not None or tokens is None or not isinstance(mask, Tensor):
            return args, kwargs
        if mask.ndim != 2 or tokens.ndim < 2 or mask.shape[0] != tokens.shape[0]:
            return args, kwargs
        indices, is_real = get_token_indices(tokens, get_cache(arguments)), mask.to(tokens.device).bool()
        padding = (~is_real).cumsum(1)
        # Right padding shifts no real token, and keeps the positions that it has in the unpatched model.
        max_padding = torch.where(is_real, padding, 0).amax(1, keepdim=True)
        padding = padding[:, indices.clamp(max=mask.shape[1] - 1)].minimum(max_padding)
        positions = (indices - padding).clamp(min=0) + self.first_position
        return replace_arguments(self.parameter_names, args, kwargs, {"position_ids": positions})


@dataclass(frozen=True)
class RightPaddingOnly:
    """Refuses left padding, for an encoder that reads index 0 or that takes no `position_ids`."""

    parameter_names: tuple[str, ...]

    def prepare_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        mask = (dict(zip(self.parameter_names, args, strict=False)) | kwargs).get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2:
            require(mask[:, 0].all(), "left padding changes this model's result; pad attention_mask on the right")
        return args, kwargs


type PaddingPolicy = PositionsFromMask | RightPaddingOnly


def require(condition: Tensor, message: str, error_class: type[Exception] = NotImplementedError) -> None:
    """Raise `error_class` unless `condition` holds. A graph cannot synchronize, so it asserts on the device."""
    if is_tracing(condition) and hasattr(torch, "_assert_async"):
        torch._assert_async(condition, message)
    elif not condition.is_meta and not condition:
        raise error_class(message)
