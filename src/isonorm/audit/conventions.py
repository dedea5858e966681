"""Calling conventions. A convention adapts one library function to the kernel signatures that it implements."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isonorm import Quantized
from isonorm.audit.kernel import GROUP_SIZE, SIGNATURES
from isonorm.compat.quant_schemes import make_engine_fp8_scheme
from isonorm.core.formats import E2M1, E4M3

Function = Any  # or, in Liger, a class
Kernels = dict[str, Function]


def _allocate_fp8(x: Tensor) -> Tensor:
    return x.new_empty(x.shape, dtype=make_engine_fp8_scheme(None).encoding.dtype)


def _allocate_scales(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=torch.float32)


def _call_with_outputs(function: Function, *outputs: Tensor) -> Any:
    """Call `function`, which writes into `outputs`, and return them."""
    function(*outputs)
    return outputs if len(outputs) > 1 else outputs[0]


def _wrap_nvfp4(outputs: tuple[Tensor, Tensor], global_scale: Tensor) -> Quantized:
    data, scales = outputs
    return Quantized(data.view(E2M1), scales.view(E4M3), global_scale, swizzled=True)


def _adapt_in_place_add(function: Function) -> Kernels:
    return {
        "add_rms_norm_in_place": lambda x, residual, weight, eps: _call_with_outputs(
            lambda *buffers: function(*buffers, weight, eps), x, residual
        )
    }


def _adapt_out_parameter(function: Function) -> Kernels:
    return {"rms_norm_into": function}


def _adapt_fp8_norm(function: Function) -> Kernels:
    return {
        "rms_norm_fp8": lambda x, weight, scale, eps: _call_with_outputs(
            lambda out: function(out, x, weight, scale, eps), _allocate_fp8(x)
        )
    }


def _adapt_float32_layer_norm(function: Function) -> Kernels:
    return {"layer_norm": lambda x, weight, bias, eps: function(x, weight.float(), bias.float(), eps=eps)}


def _adapt_nvfp4_quantizer(function: Function) -> Kernels:
    return {"nvfp4": lambda x, scale: _wrap_nvfp4(function(x, scale), scale)}


def _adapt_engine_fp8_quantizer(function: Function) -> Kernels:
    return {
        "fp8_static": lambda x, scale: function(x, scale)[0],
        "fp8_tensor": lambda x: Quantized(*function(x)),
        "fp8_token": lambda x: Quantized(*function(x, use_per_token_if_dynamic=True)),
        "fp8_padded": lambda x, rows: Quantized(*function(x, num_token_padding=rows, use_per_token_if_dynamic=True)),
    }


def _adapt_aiter_add(function: Function) -> Kernels:
    def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Any:
        y, h = x.new_empty(x.shape), residual.new_empty(x.shape)
        function(y, x, residual, h, weight, eps)
        return y, h

    return {"add_rms_norm": add_rms_norm}


def _make_aiter_quantizer_adapter(
    name: str, get_scale_shape: Callable[[Tensor], tuple[int, ...]]
) -> Callable[[Function], Kernels]:
    def adapt(function: Function) -> Kernels:
        return {
            name: lambda x: Quantized(
                *_call_with_outputs(
                    lambda out, scale: function(out, x, scale),
                    _allocate_fp8(x),
                    _allocate_scales(x, *get_scale_shape(x)),
                )
            )
        }

    return adapt


def _adapt_trtllm_nvfp4(function: Function) -> Kernels:
    def layer_norm_nvfp4(x: Tensor, scale: Tensor, shift: Tensor, global_scale: Tensor, eps: float) -> Quantized:
        return _wrap_nvfp4(function(x, None, None, scale[None], shift[None], global_scale, len(x), eps), global_scale)

    return {"layer_norm_nvfp4": layer_norm_nvfp4}


def _make_identity_adapter(name: str) -> Callable[[Function], Kernels]:
    return lambda function: {name: function}


CONVENTIONS: dict[str, Callable[[Function], Kernels]] = {name: _make_identity_adapter(name) for name in SIGNATURES} | {
    "flashinfer.rmsnorm": lambda function: {
        "rms_norm": function,
        "rms_norm_into": lambda out, x, weight, eps: function(x, weight, eps, out),
    },
    "flashinfer.gemma_rmsnorm": _make_identity_adapter("gemma_rms_norm"),
    "flashinfer.fused_add_rmsnorm": _adapt_in_place_add,
    "flashinfer.layernorm": _adapt_float32_layer_norm,
    "flashinfer.rmsnorm_quant": _adapt_fp8_norm,
    "flashinfer.fp4_quantize": _adapt_nvfp4_quantizer,
    "vllm.rms_norm": _adapt_out_parameter,
    "vllm.fused_add_rms_norm": _adapt_in_place_add,
    "vllm.rms_norm_static_fp8_quant": _adapt_fp8_norm,
    "vllm.scaled_fp8_quant": _adapt_engine_fp8_quantizer,
    "vllm.per_token_group_quant_fp8": lambda function: {
        "fp8_group": lambda x: Quantized(*function(x, GROUP_SIZE, use_ue8m0=False))
    },
    "vllm.scaled_fp4_quant": _adapt_nvfp4_quantizer,
    "sglang.scaled_fp8_quant": _adapt_engine_fp8_quantizer,
    "aiter.rmsnorm": _adapt_out_parameter,
    "aiter.rms_norm": _make_identity_adapter("rms_norm"),
    "aiter.rmsnorm2d_fwd_with_add": _adapt_aiter_add,
    "aiter.layernorm2d_fwd": _make_identity_adapter("layer_norm"),
    "aiter.static_per_tensor_quant": lambda function: {
        "fp8_static": lambda x, scale: _call_with_outputs(lambda out: function(out, x, scale), _allocate_fp8(x))
    },
    "aiter.dynamic_per_tensor_quant": _make_aiter_quantizer_adapter("fp8_tensor", lambda x: (1,)),
    "aiter.dynamic_per_token_scaled_quant": _make_aiter_quantizer_adapter("fp8_token", lambda x: (len(x), 1)),
    "trtllm.fused_adaptive_layernorm": lambda function: {
        "layer_norm": lambda x, weight, bias, eps: function(x, weight, bias, None, None, 0, eps)
    },
    "trtllm.fused_adaptive_layernorm_quant": _adapt_trtllm_nvfp4,
    "quack.rmsnorm": lambda function: {
        "rms_norm": lambda x, weight, eps: function(x, weight, eps=eps),
        "gemma_rms_norm": lambda x, weight, eps: function(x, weight, eps=eps, weight_offset=1.0),
        "add_rms_norm": lambda x, residual, weight, eps: function(x, weight, residual=residual, eps=eps, prenorm=True),
    },
    "quack.layernorm_fwd": _adapt_float32_layer_norm,
    "liger.LigerRMSNormFunction": lambda function: {
        "rms_norm": function.apply,
        "gemma_rms_norm": lambda x, weight, eps: function.apply(x, weight, eps, 1.0, "gemma"),
    },
    "liger.LigerFusedAddRMSNormFunction": lambda function: {"add_rms_norm": function.apply},
    "liger.LigerLayerNormFunction": lambda function: {"layer_norm": function.apply},
}
