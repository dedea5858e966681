"""The variants of RMSNorm and LayerNorm that models use, each as an isonorm call. Pickles name `Behaviour`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from isonorm.nn import normalize_trailing_dims
from isonorm.ops.rowwise.norm import layer_norm, rms_norm
from isonorm.rope import Rope

# "once": the result has x's dtype. Otherwise the normalized value is rounded to x's dtype (Llama) or to the
# weight's (T5) before the weight, and the result has the dtype that PyTorch gives that product.
Rounding = Literal["once", "input", "weight"]


@dataclass(frozen=True)
class Behaviour:
    """What a norm module computes. `centre` subtracts the mean; `weight` and `bias` are parameter names."""

    centre: bool
    eps: float
    weight: str | None
    bias: str | None
    weight_offset: float
    rounding: Rounding
    joint_shape: tuple[int, ...] | None  # several trailing dimensions that are normalized as one row
    eps_name: str | None = None  # the attribute that holds eps, which is then read at each call

    def get_dtypes(self, x_dtype: torch.dtype, weight_dtype: torch.dtype | None) -> tuple[torch.dtype, torch.dtype]:
        """Return the dtype of the normalized value before the weight, and the dtype of the result."""
        if weight_dtype is None or self.rounding == "once":
            return torch.float32, x_dtype
        normalized_dtype = x_dtype if self.rounding == "input" else weight_dtype
        return normalized_dtype, normalized_dtype if normalized_dtype == weight_dtype else torch.float32

    def apply(self, module: torch.nn.Module, x: Tensor, rope: Rope | None = None) -> Tensor:
        weight = getattr(module, self.weight) if self.weight else None
        parameters = (weight, getattr(module, self.bias) if self.bias else None) if self.centre else (weight,)
        normalized_dtype, out_dtype = self.get_dtypes(x.dtype, None if weight is None else weight.dtype)
        norm: Any = layer_norm if self.centre else rms_norm
        options = {
            "eps": getattr(module, self.eps_name) if self.eps_name else self.eps,
            "weight_offset": self.weight_offset,
            "round_before_weight": normalized_dtype,
            "out_dtype": out_dtype,
            "rope": rope,
        }
        if self.joint_shape:
            return normalize_trailing_dims(self.joint_shape, norm, x, *parameters, **options)
        return norm(x, *parameters, **options)

    def __str__(self) -> str:
        traits = ["LayerNorm" if self.centre else "RMSNorm", f"eps {self.eps:g}"]
        if self.weight is None:
            traits.append("no weight")
        if self.weight_offset:
            traits.append("1 + weight")
        if self.rounding != "once":
            traits.append(f"rounded to the {self.rounding}'s dtype before the weight")
        return ", ".join(traits)


def list_candidates(
    parameter_names: list[str], shape: tuple[int, ...], eps: float, eps_name: str | None
) -> Iterator[Behaviour]:
    """Yield every behaviour that a module with these parameters could have."""
    roundings: tuple[Rounding, ...] = ("once", "input", "weight")
    for names in itertools.permutations(parameter_names):
        weight, bias = (*names, None, None)[:2]
        styles = (
            [(0.0, rounding) for rounding in roundings] + [(1.0, roundings[0])] if weight else [(0.0, roundings[0])]
        )
        for centre, (offset, rounding), joint_shape in itertools.product(
            (True,) if bias else (False, True), styles, (shape, None) if len(shape) > 1 else (None,)
        ):
            yield Behaviour(centre, eps, weight, bias, offset, rounding, joint_shape, eps_name)
