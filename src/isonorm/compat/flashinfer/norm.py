"""FlashInfer's RMSNorm and LayerNorm, with and without FP8 quantization."""

from torch import Tensor

import isonorm
from isonorm import FP8, Quantized
from isonorm.compat.quant_schemes import ALLOCATE, bind_scale, get_static_encoding

_BLOCK_FP8_SCHEME = FP8(128, amax_floor=1e-4)


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Return `RMSNorm(input) * weight`, in `out` if it is given."""
    return isonorm.rms_norm(input, weight, eps, out=out)


def gemma_rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """Return `RMSNorm(input) * (1 + weight)`, in `out` if it is given."""
    return isonorm.rms_norm(input, weight, eps, weight_offset=1.0, out=out)


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """Overwrite `residual` with `input + residual`, and `input` with the RMSNorm of the unrounded sum."""
    isonorm.add_rms_norm(input, residual, weight, eps, round_sum=False, out=input, residual_out=residual)


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """As `fused_add_rmsnorm`, with the factor `1 + weight`."""
    isonorm.add_rms_norm(
        input, residual, weight, eps, weight_offset=1.0, round_sum=False, out=input, residual_out=residual
    )


def rmsnorm_quant(
    out: Tensor, input: Tensor, weight: Tensor, scale: float | Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """Quantize the RMSNorm of `input` into FP8 `out`, with the static per-tensor `scale`."""
    quant = bind_scale(get_static_encoding(out.dtype), scale)
    isonorm.rms_norm(input, weight, eps, quant=quant, round_before_quant=False, out=Quantized(out, ALLOCATE))


def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """As `rmsnorm_quant`, on `input + residual`, which overwrites `residual`."""
    isonorm.add_rms_norm(
        input,
        residual,
        weight,
        eps,
        round_sum=False,
        quant=bind_scale(get_static_encoding(out.dtype), scale),
        round_before_quant=False,
        out=Quantized(out, ALLOCATE),
        residual_out=residual,
    )


def fused_add_rmsnorm_fp8_block_quant(
    out: Tensor,
    block_scale: Tensor,
    normed_out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Add `input` to `residual` in place, and write the RMSNorm to `normed_out` and, in groups of 128, to FP8 `out`.

    `block_scale` is float32 `[groups, padded rows]`. Its padding is set to 1.
    """
    row_count, scale = input.size(0), block_scale.t()
    is_padded = scale.size(0) > row_count
    isonorm.add_rms_norm(
        input,
        residual,
        weight,
        eps,
        round_sum=False,
        quant=_BLOCK_FP8_SCHEME,
        out=Quantized(out, scale[:row_count] if is_padded else scale),
        unquantized_out=normed_out,
        residual_out=residual,
    )
    if is_padded:
        scale[row_count:] = 1


def layernorm(input: Tensor, gemma: Tensor, beta: Tensor, eps: float = 1e-6) -> Tensor:
    """Return `LayerNorm(input) * gemma + beta`. `gemma` is FlashInfer's name for the weight."""
    return isonorm.layer_norm(input, gemma, beta, eps)


def layernorm_quant(
    out: Tensor,
    input: Tensor,
    gemma: Tensor,
    beta: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Quantize the LayerNorm of `input` into FP8 `out`, with the static per-tensor `scale`."""
    quant = bind_scale(get_static_encoding(out.dtype), scale)
    isonorm.layer_norm(input, gemma, beta, eps, quant=quant, round_before_quant=False, out=Quantized(out, ALLOCATE))
