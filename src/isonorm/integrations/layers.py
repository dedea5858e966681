"""The arithmetic of a served model's layers, with the rounding points of a patched transformers model."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

import isonorm
from isonorm import KVCacheWrite, Quantized, Rope, Scheme


class NormStyle(NamedTuple):
    """The arguments of `rms_norm` that differ between model families."""

    weight_offset: float
    round_before_weight: bool


LLAMA_NORM = NormStyle(weight_offset=0.0, round_before_weight=True)
GEMMA_NORM = NormStyle(weight_offset=1.0, round_before_weight=False)


class QKNorm(NamedTuple):
    """The RMSNorm of each head of q and k. Both weights are `[head_dim]`."""

    q_weight: Tensor
    k_weight: Tensor
    eps: float
    style: NormStyle


def apply_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, style: NormStyle
) -> Tensor | tuple[Tensor, Tensor]:
    """Return the norm of x. With `residual`, return the norm of the rounded sum `x + residual`, and that sum."""
    offset, rounding = style.weight_offset, style.round_before_weight
    if residual is None:
        return isonorm.rms_norm(x, weight, eps, weight_offset=offset, round_before_weight=rounding)
    return isonorm.add_rms_norm(x, residual, weight, eps, weight_offset=offset, round_before_weight=rounding)


def apply_gated_activation(gate_up: Tensor, activation: Literal["silu", "gelu_tanh"]) -> Tensor:
    """Return `activation(gate) * up` for the two halves of `gate_up`. The activation is rounded before the product."""
    gate, up = gate_up.chunk(2, -1)
    if activation == "silu":
        return isonorm.silu_mul(gate, up, round_before_mul=True)
    return isonorm.gelu_mul(gate, up, approximate="tanh", round_before_mul=True)


def apply_rotary(
    q: Tensor, k: Tensor, rope: Rope, norm: QKNorm | None, cache: KVCacheWrite | None
) -> tuple[Tensor, Tensor]:
    """Normalize and rotate q and k of shape `[tokens, heads, head_dim]`, and write `cache`, in one GPU launch."""
    if norm is None:
        return isonorm.qk_rotary(q, k, rope, cache=cache)
    return isonorm.qk_rms_norm(
        q,
        k,
        norm.q_weight,
        norm.k_weight,
        norm.eps,
        rope=rope,
        weight_offset=norm.style.weight_offset,
        round_before_weight=norm.style.round_before_weight,
        cache=cache,
    )


def apply_fp8_linear(x: Tensor, weight: Quantized, bias: Tensor | None, input_scheme: Scheme) -> Tensor:
    """Quantize x with `input_scheme`, whose scales must be static or depend on one token, and multiply by `weight`."""
    return isonorm.linear(isonorm.quantize(x, input_scheme), weight, bias)


def apply_scaled_embedding(token_ids: Tensor, weight: Tensor, scale: float) -> Tensor:
    """Return the embeddings times `scale`. Use `round_embedding_scale` for that argument."""
    return torch.nn.functional.embedding(token_ids, weight) * scale


def round_embedding_scale(scale: float, dtype: torch.dtype) -> float:
    """Round `scale` to float32 and then to `dtype`, as transformers' Gemma does."""
    return torch.tensor(scale, dtype=torch.float32, device="cpu").to(dtype).item()
