"""Resolution of an implementation's name to its kernels."""

import pkgutil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import isonorm
from isonorm import FP8, NVFP4, Quantized
from isonorm.audit.conventions import CONVENTIONS, Kernels
from isonorm.audit.kernel import GROUP_SIZE


class ImplementationNotFoundError(Exception):
    """The name or convention does not resolve to any kernel."""


def _compute_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


def _compute_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return (_compute_rms_norm(x.float() - x.float().mean(-1, keepdim=True), weight, eps) + bias).to(x.dtype)


def _quantize_fp8(x: Tensor, rows: int = 0) -> Quantized:
    x = F.pad(x, (0, 0, 0, max(rows - len(x), 0)))
    scale = x.abs().amax(-1, keepdim=True).clamp_min(1e-12) / 448
    return Quantized((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale.float())


def _make_unfused_kernels(rms_norm: Any, layer_norm: Any) -> Kernels:
    def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return rms_norm(h := x + residual, weight, eps).to(x.dtype), h

    return {"rms_norm": rms_norm, "add_rms_norm": add_rms_norm, "layer_norm": layer_norm}


BUILT_IN: dict[str, Kernels] = {
    "isonorm": {
        "rms_norm": isonorm.rms_norm,
        "rms_norm_into": lambda out, x, weight, eps: isonorm.rms_norm(x, weight, eps, out=out),
        "gemma_rms_norm": lambda x, weight, eps: isonorm.rms_norm(x, weight, eps, weight_offset=1.0),
        "add_rms_norm": isonorm.add_rms_norm,
        "add_rms_norm_in_place": lambda x, residual, weight, eps: isonorm.add_rms_norm(
            x, residual, weight, eps, out=x, residual_out=residual
        ),
        "layer_norm": isonorm.layer_norm,
        "rms_norm_fp8": lambda x, weight, scale, eps: isonorm.rms_norm(x, weight, eps, quant=FP8(scale=scale)).data,
        "fp8_static": lambda x, scale: isonorm.quantize(x, FP8(scale=scale)).data,
        "fp8_token": lambda x: isonorm.quantize(x, FP8()),
        "fp8_group": lambda x: isonorm.quantize(x, FP8(GROUP_SIZE)),
        "fp8_tensor": lambda x: isonorm.quantize(x, FP8("tensor")),
        "fp8_padded": lambda x, rows: isonorm.quantize(x, FP8(pad_rows=rows)),
        "nvfp4": lambda x, scale: isonorm.quantize(x, NVFP4(scale)),
        "layer_norm_nvfp4": lambda x, scale, shift, global_scale, eps: isonorm.layer_norm(
            x, eps=eps, mod_scale=scale, mod_shift=shift, quant=NVFP4(global_scale)
        ),
    },
    "pytorch": _make_unfused_kernels(
        lambda x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps),
        lambda x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps),
    ),
    "formula": _make_unfused_kernels(_compute_rms_norm, _compute_layer_norm)
    | {"fp8_token": _quantize_fp8, "fp8_padded": _quantize_fp8},
}

# The modules that define each library's functions.
LIBRARY_MODULES = {
    "flashinfer": ("flashinfer.norm", "flashinfer"),
    "quack": ("quack.rmsnorm:",),
    "liger": tuple(f"liger_kernel.ops.{name}:" for name in ("rms_norm", "fused_add_rms_norm", "layer_norm")),
    "vllm": ("vllm._custom_ops", "vllm.model_executor.layers.quantization.utils.fp8_utils", "torch:ops._C"),
    "sglang": ("sglang.kernels.ops.quantization.fp8_kernel",),
    "aiter": ("aiter",),
    "trtllm": ("tensorrt_llm", "torch:ops.trtllm"),
}
KNOWN_LIBRARIES = (*BUILT_IN, *LIBRARY_MODULES)


def check_name(name: str, convention: str | None) -> None:
    if convention is None and name not in KNOWN_LIBRARIES:
        raise ImplementationNotFoundError(
            f"{name} is not one of {', '.join(KNOWN_LIBRARIES)}; a custom kernel requires a convention"
        )
    if convention not in (None, *LIBRARY_MODULES, *CONVENTIONS):
        raise ImplementationNotFoundError(
            f"unknown convention {convention}; choose from {', '.join([*LIBRARY_MODULES, *CONVENTIONS])}"
        )


def load_kernels(name: str, convention: str | None) -> Kernels:
    """Load a known library, `module:function` with a function convention, or a module with a library convention."""
    if convention is None:
        return BUILT_IN.get(name) or _collect_kernels(
            name, [_import_object(module_name) for module_name in LIBRARY_MODULES[name]], name
        )
    if convention in LIBRARY_MODULES:
        return _collect_kernels(name, [_import_object(name)], convention)
    if not callable(function := _import_object(name)):
        raise ImplementationNotFoundError(
            f"{name} is not a function; the convention {convention} requires module:function"
        )
    return CONVENTIONS[convention](function)


def _collect_kernels(name: str, modules: list[Any], library: str) -> Kernels:
    adapters = {key.split(".")[1]: adapt for key, adapt in CONVENTIONS.items() if key.startswith(f"{library}.")}
    kernels: Kernels = {}
    for function_name, adapt in adapters.items():
        for module in [module for module in modules if hasattr(module, function_name)][:1]:
            kernels |= adapt(getattr(module, function_name))
    if not kernels:
        raise ImplementationNotFoundError(f"{name} has none of {', '.join(adapters)}")
    return kernels


def _import_object(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # an import runs arbitrary code
        raise ImplementationNotFoundError(f"cannot load {name}: {type(error).__name__}: {error}") from error
