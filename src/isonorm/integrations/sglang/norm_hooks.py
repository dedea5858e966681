"""`ISONORM_ONLY_NORMS=1`: hooks on the RMSNorm layers and FP8 quantizers. Unsupported calls run the original."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

import isonorm
from isonorm.compat import sglang as ops
from isonorm.compat.vllm import per_token_group_quant_fp8
from isonorm.schemes import GROUP_SIZES

_NORM_MODULE, _QUANTIZER_MODULE = "sglang.srt.layers.layernorm", "sglang.kernels.ops.quantization.fp8_kernel"
_FORWARD_METHODS = ("forward_cuda", "forward_hip", "forward_cpu", "forward_native")

OriginalFn = Callable[..., Any]


def register_norm_hooks() -> None:
    for method_name in (*_FORWARD_METHODS, "forward_aiter"):
        HookRegistry.register(
            f"{_NORM_MODULE}.RMSNorm.{method_name}", _make_rms_norm_hook(method_name), HookType.AROUND
        )
    for class_name, eps_name in (("GemmaRMSNorm", "variance_epsilon"), ("Gemma3RMSNorm", "eps")):
        for method_name in _FORWARD_METHODS:
            HookRegistry.register(
                f"{_NORM_MODULE}.{class_name}.{method_name}",
                _make_gemma_rms_norm_hook(method_name, eps_name),
                HookType.AROUND,
            )
    for quantizer in (ops.scaled_fp8_quant, ops.sglang_per_token_quant_fp8, ops.static_quant_fp8):
        HookRegistry.register(f"{_QUANTIZER_MODULE}.{quantizer.__name__}", quantizer, HookType.REPLACE)
    for name in ("per_token_group_quant_fp8", "sglang_per_token_group_quant_fp8"):
        HookRegistry.register(f"{_QUANTIZER_MODULE}.{name}", _quantize_groups, HookType.AROUND)


def _make_rms_norm_hook(method_name: str) -> OriginalFn:
    def hook(
        original: OriginalFn,
        layer: Any,
        x: Tensor,
        residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None,
        quant_linear: Any = None,
    ) -> Any:
        if layer.variance_size_override is not None:  # only `forward_native` implements it
            original = original if method_name == "forward_native" else type(layer).forward_native
        elif (x.is_cuda or x.is_cpu) and not (
            method_name == "forward_aiter" and getattr(layer, "x_pad_to_multiple", False)
        ):
            return ops.apply_rms_norm(
                layer, x, residual, post_residual_addition, quant_linear, method_name == "forward_cuda"
            )
        return original(layer, x, residual, post_residual_addition, quant_linear)

    return hook


def _make_gemma_rms_norm_hook(method_name: str, eps_name: str) -> OriginalFn:
    def hook(
        original: OriginalFn,
        layer: Any,
        x: Tensor,
        residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None,
    ) -> Any:
        if residual is not None and post_residual_addition is not None:
            residual = residual + post_residual_addition
        if not (x.is_cuda or x.is_cpu):
            return original(layer, x, residual)
        weight, eps = layer.weight, getattr(layer, eps_name)
        if residual is None:
            return isonorm.rms_norm(x, weight, eps, weight_offset=1.0)
        in_place = method_name == "forward_cuda" and not torch.is_grad_enabled() and x is not residual
        y, h = (x, residual) if in_place else (None, None)
        return isonorm.add_rms_norm(x, residual, weight, eps, weight_offset=1.0, round_sum=False, out=y, residual_out=h)

    return hook


def _quantize_groups(original: OriginalFn, x: Tensor, group_size: int, *extra_args: Any, **options: Any) -> Any:
    """Quantize per group. Arguments after `group_size` must be keywords, as their order differs between platforms."""
    supported_options = ("eps", "column_major_scales", "scale_tma_aligned")
    has_unsupported_option = any(
        value is not None and value is not False for name, value in options.items() if name not in supported_options
    )
    if x.shape[1:] == (group_size,) and not (extra_args or options):
        return ops.sglang_per_token_quant_fp8(x)
    if extra_args or has_unsupported_option or group_size not in GROUP_SIZES:
        return original(x, group_size, *extra_args, **options)
    eps = options.get("eps", 1e-10)
    is_column_major, is_tma_aligned = options.get("column_major_scales", False), options.get("scale_tma_aligned", False)
    return per_token_group_quant_fp8(x, group_size, eps, None, is_column_major, is_tma_aligned, use_ue8m0=False)
