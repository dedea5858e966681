"""Drop-in replacements for torch.nn's norms, with the same arguments and state dicts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isonorm.ops.rowwise.norm import layer_norm, rms_norm

__all__ = ["LayerNorm", "RMSNorm"]

DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps  # torch.nn.RMSNorm's value for eps=None, in every dtype


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, computed by `isonorm.rms_norm`.

    The input is `[..., *normalized_shape]`, in float32, bfloat16 or float16, and the result has its shape and dtype.
    An input with other trailing dimensions raises ValueError.
    """

    def forward(self, x: Tensor) -> Tensor:
        eps = DEFAULT_RMS_EPS if self.eps is None else self.eps
        if x.shape[-1:] == self.normalized_shape:  # fast path, which saves a microsecond
            return rms_norm(x, self.weight, eps)
        return normalize_trailing_dims(self.normalized_shape, rms_norm, x, self.weight, eps=eps)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by `isonorm.layer_norm`.

    The input is `[..., *normalized_shape]`, in float32, bfloat16 or float16, and the result has its shape and dtype.
    An input with other trailing dimensions raises ValueError.
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[-1:] == self.normalized_shape:
            return layer_norm(input, self.weight, self.bias, self.eps)
        return normalize_trailing_dims(self.normalized_shape, layer_norm, input, self.weight, self.bias, eps=self.eps)


def normalize_trailing_dims(
    shape: tuple[int, ...], norm: Callable[..., Tensor], x: Tensor, *parameters: Tensor | None, **options: Any
) -> Tensor:
    """Apply `norm` to x's trailing dimensions, which must equal `shape`, flattened into one row."""
    rank = len(shape)
    if x.shape[-rank:] != shape:
        raise ValueError(f"x.shape must end in normalized_shape {tuple(shape)}, got {tuple(x.shape)}")
    flattened = [None if parameter is None else parameter.flatten() for parameter in parameters]
    return norm(x.flatten(-rank), *flattened, **options).view(x.shape)
