"""The LayerNorms of diffusion transformers, at any width. Each returns `(residual_out, norm_out)`."""

from typing import Any

import torch
from torch import Tensor

import isonorm
from isonorm import Quantized
from isonorm.compat.quant_schemes import NVFP4_ENCODINGS, bind_global_scale, get_mx_scheme
from isonorm.core.formats import E4M3, SWIZZLE_ROWS


def fused_dit_gate_residual_layernorm_gamma_beta(
    input: Tensor,
    residual: Tensor,
    gate: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    gate_bias: Tensor | None = None,
    epsilon: float = 1e-6,
    use_nvfp4: bool = False,
    use_mxfp8: bool = False,
    global_scaling_factor: Tensor | None = None,
    input_global_scaling_factor: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    sf_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `h = residual + input * (gate + gate_bias)` and `LayerNorm(h) * gamma + beta`."""
    gate, gate_bias = _prepare_gate(input, gate, gate_bias, input_global_scaling_factor)
    tensors = (input, residual, gate, gate_bias, gamma, beta, None, None, None, None, residual_out)
    return _run_dit_norm(tensors, epsilon, use_nvfp4, use_mxfp8, global_scaling_factor, norm_out, sf_out)


def fused_dit_gate_residual_layernorm_scale_shift(
    input: Tensor,
    residual: Tensor,
    gate: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    gate_bias: Tensor | None = None,
    scale_bias: Tensor | None = None,
    shift_bias: Tensor | None = None,
    epsilon: float = 1e-6,
    use_nvfp4: bool = False,
    use_mxfp8: bool = False,
    global_scaling_factor: Tensor | None = None,
    input_global_scaling_factor: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    sf_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `h = residual + input * gate` and `LayerNorm(h) * (1 + scale) + shift`, each parameter plus its bias."""
    if input_global_scaling_factor is not None or not gate.ndim == scale.ndim == shift.ndim == 3:
        gate, gate_bias = _prepare_gate(input, gate, gate_bias, input_global_scaling_factor)
        scale, shift = _view_per_token(input, scale), _view_per_token(input, shift)
    tensors = (input, residual, gate, gate_bias, None, None, scale, scale_bias, shift, shift_bias, residual_out)
    return _run_dit_norm(tensors, epsilon, use_nvfp4, use_mxfp8, global_scaling_factor, norm_out, sf_out)


def fused_dit_residual_layernorm_scale_shift(
    input: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    residual: Tensor | None = None,
    scale_bias: Tensor | None = None,
    shift_bias: Tensor | None = None,
    epsilon: float = 1e-6,
    use_nvfp4: bool = False,
    use_mxfp8: bool = False,
    global_scaling_factor: Tensor | None = None,
    input_global_scaling_factor: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    sf_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `h = residual + input` and `LayerNorm(h) * (1 + scale) + shift`, each parameter plus its bias."""
    if residual is None:
        residual = input.new_zeros(input.size(-1)).expand_as(input)
    gate, scale, shift = input_global_scaling_factor, _view_per_token(input, scale), _view_per_token(input, shift)
    tensors = (input, residual, gate, None, None, None, scale, scale_bias, shift, shift_bias, residual_out)
    return _run_dit_norm(tensors, epsilon, use_nvfp4, use_mxfp8, global_scaling_factor, norm_out, sf_out)


def _view_per_token(input: Tensor, parameter: Tensor) -> Tensor:
    """View a `[batch * tokens, width]` parameter with the shape of `input`. Other ranks broadcast."""
    return parameter.view(input.shape) if parameter.ndim == 2 else parameter


def _prepare_gate(
    input: Tensor, gate: Tensor, bias: Tensor | None, factor: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return the gate and its bias, with the input's scaling `factor` folded in."""
    gate = _view_per_token(input, gate)
    if factor is None:
        return gate, bias
    return (gate.float() if bias is None else gate.float() + bias) * factor, None


def _run_dit_norm(
    tensors: tuple[Any, ...], eps: float, use_nvfp4: bool, use_mxfp8: bool, global_scale: Any, out: Any, scales: Any
) -> tuple[Tensor, Tensor]:
    if not (use_nvfp4 or use_mxfp8):
        y, h = _add_layer_norm(tensors, eps, None, out)
        return h, y
    if use_nvfp4 and (use_mxfp8 or global_scale is None):
        raise ValueError("use_nvfp4 requires global_scaling_factor, and is mutually exclusive with use_mxfp8")

    x, *_ = tensors
    batch_size, token_count, width = x.shape
    quant = (
        bind_global_scale(NVFP4_ENCODINGS[True, True, True, 1], global_scale)
        if use_nvfp4
        else get_mx_scheme(E4M3, True, 1)
    )
    packed_words = (
        x.new_empty((batch_size, token_count, width // (8 if use_nvfp4 else 4)), dtype=torch.int32)
        if out is None
        else out
    )
    quantized_data = packed_words.view(torch.uint8 if use_nvfp4 else E4M3)
    if batch_size == 1 or token_count % SWIZZLE_ROWS == 0 or scales is None:
        _, h = _add_layer_norm(tensors, eps, quant, Quantized(quantized_data, scales))
        return h, packed_words

    # The swizzled scales of each batch item are padded separately.
    *inputs, residual_out = tensors
    h, scales = torch.empty_like(x) if residual_out is None else residual_out, scales.view(batch_size, -1)
    for batch_index in range(batch_size):
        item_tensors = tuple(
            tensor if tensor is None or tensor.ndim < 3 else tensor.expand_as(x)[batch_index] for tensor in (*inputs, h)
        )
        _add_layer_norm(item_tensors, eps, quant, Quantized(quantized_data[batch_index], scales[batch_index]))
    return h, packed_words


def _add_layer_norm(tensors: tuple[Any, ...], eps: float, quant: Any, out: Any) -> tuple[Any, Tensor]:
    x, residual, gate, gate_bias, weight, bias, scale, scale_bias, shift, shift_bias, residual_out = tensors
    return isonorm.add_layer_norm(
        x,
        residual,
        weight,
        bias,
        eps,
        gate=gate,
        gate_bias=gate_bias,
        round_sum=False,
        mod_scale=scale,
        mod_scale_bias=scale_bias,
        mod_shift=shift,
        mod_shift_bias=shift_bias,
        quant=quant,
        out=out,
        residual_out=residual_out,
    )
