"""The implementations that are timed. Each binds a case's inputs to a call, or returns None if it has no such kernel.

Conversions that a library needs, such as float32 parameters, are made here and are not timed.
"""

import functools
import importlib
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import isonorm
from isonorm import Quantized, Rope
from isonorm.bench.cases import EPS, HEAD_SIZE, STATIC_SCALE, Case, Operation
from isonorm.bench.reference import APPROXIMATIONS, run_reference, run_training_step

Call = Callable[[], Any]  # returns y, or a tuple that begins with y
BindFn = Callable[[Case, dict[str, Any]], Call | None]

_PLAIN_RMS = ("rms", "rms-qk")
_ADD_RMS = ("add-rms", "add-rms-in-place", "add-rms-unrounded")
_ADD_RMS_FP8 = ("add-rms+fp8", "add-rms+fp8-static")
_OPTIONS = ("weight_offset", "round_before_weight", "quant")


def _bind_isonorm(case: Case, inputs: dict[str, Any]) -> Call:
    operation, x, quant = case.operation, inputs["x"], case.operation.quant
    if operation.has_backward:
        forward_case = case._replace(name=case.name.removesuffix("+backward"))
        return partial(run_training_step, lambda **leaves: _bind_isonorm(forward_case, leaves)(), **inputs)
    if operation.rope == "qkv":
        k, weight, rope = inputs["k"], inputs["weight"], Rope(inputs["cos"], inputs["sin"], inputs["positions"])
        return partial(isonorm.qk_rms_norm, x, k, weight, weight, EPS, rope=rope, q_out=x, k_out=k)
    if operation.rope:
        rope = Rope(inputs["cos"], inputs["sin"], interleaved=True, head_size=HEAD_SIZE)
        return partial(isonorm.rms_norm, x, inputs["weight"], EPS, rope=rope)
    if operation.silu_gate:
        gate_first = operation.silu_gate == "first"
        return partial(isonorm.gated_rms_norm, x, inputs["silu_gate"], inputs["weight"], EPS, gate_first=gate_first)
    if operation.attention:
        return partial(isonorm.attention, x, inputs["k"], inputs["v"], causal=True)
    if operation.matrix and not quant:
        return partial(isonorm.linear, x, inputs["matrix"])
    if quant and operation.matrix:
        matrix = inputs["matrix"]
        return lambda: isonorm.linear(isonorm.quantize(x, quant), matrix)
    if operation.activation == "silu":
        return partial(isonorm.silu_mul, x, inputs["up"], quant=quant)
    if operation.activation:
        return partial(isonorm.gelu_mul, x, inputs["up"], approximate=APPROXIMATIONS[operation.activation], quant=quant)
    if quant and not operation.norm:
        return partial(isonorm.quantize, x, quant)
    if operation.has_residual:
        norm, names = getattr(isonorm, f"add_{operation.norm}_norm"), ["x", "residual", "weight"]
    else:
        norm, names = getattr(isonorm, f"{operation.norm}_norm"), ["x", "weight"]
    if operation.is_layer_norm:
        names.append("bias")
    options: dict[str, Any] = dict(inputs)
    positional_args = [options.pop(name, None) for name in names]
    if operation.in_place:
        options |= {"out": inputs["x"], "residual_out": inputs["residual"], "round_sum": operation.round_sum}
    options |= {name: value for name in _OPTIONS if (value := getattr(operation, name))}
    if case.variant == "module":
        return _bind_module(isonorm.nn, case, inputs)
    if case.variant == "compiled":
        norm = torch.compile(norm, dynamic=False, fullgraph=True)
    return partial(norm, *positional_args, EPS, **options, **_make_out_argument(case, x))


def _bind_module(namespace: ModuleType, case: Case, inputs: dict[str, Any]) -> Call:
    layer = (namespace.LayerNorm if case.operation.is_layer_norm else namespace.RMSNorm)(case.shape[-1], EPS)
    layer.load_state_dict({name: inputs[name] for name in case.operation.parameters}, assign=True)
    return partial(layer, inputs["x"])


def _make_out_argument(case: Case, x: Tensor) -> dict[str, Tensor]:
    return {"out": torch.empty_like(x)} if case.variant == "out" else {}


def _bind_pytorch(case: Case, inputs: dict[str, Any]) -> Call | None:
    x, weight, width = inputs["x"], inputs.get("weight"), case.shape[-1:]
    if case.variant == "module":
        return _bind_module(torch.nn, case, inputs)
    if case.operation.has_backward:
        norm: Any = F.layer_norm if case.operation.is_layer_norm else F.rms_norm
        forward = (
            partial(run_reference, case.operation)
            if weight is None
            else lambda x, **parameters: norm(x, width, **parameters, eps=EPS)
        )
        return partial(run_training_step, forward, **inputs)
    if case.name in _PLAIN_RMS:
        return partial(F.rms_norm, x, width, weight, EPS)
    if case.name in _ADD_RMS:
        return lambda: F.rms_norm(x + inputs["residual"], width, weight, EPS)
    if case.name in ("layer", "layer-plain"):
        return partial(F.layer_norm, x, width, weight, inputs.get("bias"), EPS)
    if case.name == "add-layer":
        return lambda: F.layer_norm(x + inputs["residual"], width, weight, inputs["bias"], EPS)
    if case.operation.attention and x.is_cuda:
        return sdpa_kernel(SDPBackend.FLASH_ATTENTION)(partial(run_reference, case.operation, **inputs))
    if case.operation.matrix and not case.operation.quant:
        return partial(F.linear, x, inputs["matrix"])
    if case.operation.matrix and x.is_cuda:
        return _bind_scaled_mm(case, x, inputs["matrix"])
    return partial(run_reference, case.operation, **inputs)


def _bind_scaled_mm(case: Case, x: Tensor, matrix: Quantized) -> Call | None:
    """Use isonorm's quantizer, so that only the GEMMs differ."""
    quant, weight, weight_scale = case.operation.quant, matrix.data.t(), matrix.scale.t()
    if quant is None or weight.dtype != torch.float8_e4m3fn:
        return None

    def call() -> Tensor:
        quantized = isonorm.quantize(x, quant)
        return torch._scaled_mm(quantized.data, weight, quantized.scale, weight_scale, out_dtype=case.dtype)

    return call


def _bind_torch_compile(case: Case, inputs: dict[str, Any]) -> Call | None:
    if case.operation.matrix or case.operation.attention:  # it would call PyTorch's kernel
        return None
    forward = partial(_compile_reference(case), case.operation)
    return partial(run_training_step, forward, **inputs) if case.operation.has_backward else partial(forward, **inputs)


@functools.lru_cache(1)
def _compile_reference(case: Case) -> Callable[..., Any]:
    torch.compiler.reset()  # otherwise the cases count as recompilations of one function, and fall back to eager
    return torch.compile(run_reference, dynamic=False, fullgraph=True)


def _bind_flashinfer(norm: ModuleType, case: Case, inputs: dict[str, Any]) -> Call | None:
    x, weight = inputs["x"], inputs.get("weight")
    if case.name in _PLAIN_RMS:
        return partial(norm.rmsnorm, x, weight, EPS, **_make_out_argument(case, x))
    if case.name == "rms-gemma":
        return partial(norm.gemma_rmsnorm, x, weight, EPS)
    if case.name in _ADD_RMS:
        x, residual = _clone_tensors(x, inputs["residual"])
        return lambda: norm.fused_add_rmsnorm(x, residual, weight, EPS) or x
    if case.name in _ADD_RMS_FP8:  # FlashInfer has only the static form, which does less work
        y = Quantized(
            torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_full((1,), STATIC_SCALE, dtype=torch.float32)
        )
        (residual,) = _clone_tensors(inputs["residual"])
        return lambda: norm.fused_add_rmsnorm_quant(y.data, x, residual, weight, y.scale, EPS) or y
    affine = _get_affine_parameters(case, inputs, torch.float32)
    return affine and partial(norm.layernorm, x, *affine, EPS)


def _bind_quack(rmsnorm: ModuleType, case: Case, inputs: dict[str, Any]) -> Call | None:
    x, operation = inputs["x"], case.operation
    if case.name == "rms+backward":
        return partial(run_training_step, partial(rmsnorm.rmsnorm, eps=EPS), **inputs)
    if case.name == "layer+backward":  # quack has both kernels, but no autograd function
        weight, bias = inputs["weight"].float(), inputs["bias"].float()
        forward = partial(rmsnorm.layernorm_fwd, x, weight, bias, EPS, return_rstd=True, return_mean=True)
        return lambda: rmsnorm.layernorm_bwd(x, weight, inputs["dy"], *forward()[1:])
    if _is_unfused_rms_norm(operation) and not operation.round_before_weight:
        weight = inputs["weight"].expand(case.shape[1:]).contiguous()  # quack's 3-D form has a per-head weight
        return partial(
            rmsnorm.rmsnorm_fwd, x, weight, None, inputs.get("residual"), eps=EPS, weight_offset=operation.weight_offset
        )
    affine = _get_affine_parameters(case, inputs, torch.float32)
    return affine and partial(rmsnorm.layernorm_fwd, x, *affine, EPS)


def _bind_liger(ops: ModuleType, case: Case, inputs: dict[str, Any]) -> Call | None:
    x, operation = inputs["x"], case.operation
    norm_args = (EPS, operation.weight_offset, "llama" if operation.round_before_weight else "gemma")
    if case.name in _ADD_RMS:
        return partial(
            ops.fused_add_rms_norm.fused_add_rms_norm_forward, x, inputs["residual"], inputs["weight"], *norm_args
        )
    if case.name == "rms+backward":  # by default Liger overwrites the output gradient
        function = ops.rms_norm.LigerRMSNormFunction
        return partial(run_training_step, lambda x, weight: function.apply(x, weight, *norm_args, False), **inputs)
    if case.name == "layer+backward":
        function = ops.layer_norm.LigerLayerNormFunction
        return partial(run_training_step, lambda x, weight, bias: function.apply(x, weight, bias, EPS), **inputs)
    if _is_unfused_rms_norm(operation) and not operation.has_residual:
        return lambda: ops.rms_norm.rms_norm_forward(x.contiguous(), inputs["weight"], *norm_args, None)
    affine = _get_affine_parameters(case, inputs, case.dtype)
    return affine and partial(ops.layer_norm.layer_norm_forward, x, *affine, EPS)


def _bind_vllm(ops: ModuleType, case: Case, inputs: dict[str, Any]) -> Call | None:
    x, weight = inputs["x"], inputs.get("weight")
    if case.name in _PLAIN_RMS:
        return lambda: ops.rms_norm(y := x.new_empty(x.shape), x, weight, EPS) or y
    if case.name in _ADD_RMS:
        x, residual = _clone_tensors(x, inputs["residual"])
        return lambda: ops.fused_add_rms_norm(x, residual, weight, EPS) or x
    return None


def _bind_sglang(kernels: ModuleType, case: Case, inputs: dict[str, Any]) -> Call | None:
    """Bind SGLang's JIT kernels, which need nvcc."""
    x, weight, operation = inputs["x"], inputs.get("weight"), case.operation

    def import_kernel_module(module: str) -> ModuleType:
        return importlib.import_module(f"{kernels.__name__}.{module}")

    if operation.quant:
        allocate_fp8 = partial(torch.empty_like, x, dtype=torch.float8_e4m3fn)
        static_scale = x.new_full((1,), STATIC_SCALE, dtype=torch.float32)
    if case.name == "rms":
        rmsnorm, out = import_kernel_module("layernorm.norm").rmsnorm, _make_out_argument(case, x).get("out")
        return lambda: rmsnorm(x, weight, y := x.new_empty(x.shape) if out is None else out, EPS) or y
    if case.name in _ADD_RMS:
        add = import_kernel_module("layernorm.norm").fused_add_rmsnorm
        (x, residual) = _clone_tensors(x, inputs["residual"])
        return lambda: add(x, residual, weight, EPS) or x
    if case.name in _ADD_RMS_FP8:  # static only, as in FlashInfer
        add = import_kernel_module("layernorm.norm").fused_add_rmsnorm_quant
        (residual,) = _clone_tensors(inputs["residual"])
        y = allocate_fp8()
        return lambda: add(x, residual, weight, static_scale, y, EPS) or Quantized(y, static_scale)
    if case.name == "fp8":
        quantize = import_kernel_module("quantization.per_token_quant_fp8").per_token_quant_fp8
        allocate_scales = partial(static_scale.new_empty, len(x), 1)
        return lambda: quantize(x, y := allocate_fp8(), scale := allocate_scales()) or Quantized(y, scale)
    if case.name == "fp8-static":
        quantize = import_kernel_module("quantization.per_tensor_quant_fp8").per_tensor_quant_fp8
        return lambda: quantize(x, y := allocate_fp8(), static_scale, True) or Quantized(y, static_scale)
    packed = torch.cat([x, inputs["up"]], -1) if operation.activation else x
    if case.name in ("fp8-group", "silu-mul+fp8-group"):
        quantize = import_kernel_module("quantization.per_token_group_quant").per_token_group_quant
        fuses_silu = packed is not x
        allocate_scales = partial(static_scale.new_empty, len(x), x.shape[-1] // 128)
        return lambda: Quantized(*quantize(packed, allocate_fp8(), allocate_scales(), fuse_silu_and_mul=fuses_silu))
    if operation.activation and not (operation.quant or operation.has_backward):
        return partial(
            getattr(import_kernel_module("activation.activation"), f"{operation.activation}_and_mul"), packed
        )
    return None


def _clone_tensors(*tensors: Tensor) -> list[Tensor]:
    """Clone an in-place baseline's inputs. A shared residual would overflow, and trigger isonorm's rescale fallback."""
    return [tensor.clone() for tensor in tensors]


def _is_unfused_rms_norm(operation: Operation) -> bool:
    return operation.norm == "rms" and not (operation.quant or operation.rope or operation.silu_gate)


def _get_affine_parameters(case: Case, inputs: dict[str, Any], dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """Return the weight and bias that express the case as one LayerNorm, or None."""
    x = inputs["x"]
    if case.name == "layer":
        weight, bias = inputs["weight"], inputs["bias"]
    elif case.name == "layer-modulated":
        weight, bias = 1 + inputs["mod_scale"], inputs["mod_shift"]
    elif case.name == "layer-plain":
        weight, bias = x.new_ones(x.shape[-1]), x.new_zeros(x.shape[-1])
    else:
        return None
    return weight.to(dtype), bias.to(dtype)


_BUILT_IN: dict[str, BindFn] = {"isonorm": _bind_isonorm, "pytorch": _bind_pytorch, "compile": _bind_torch_compile}
_GPU_LIBRARIES = {
    "flashinfer": ("flashinfer.norm", _bind_flashinfer),
    "quack": ("quack.rmsnorm", _bind_quack),
    "liger": ("liger_kernel.ops", _bind_liger),
    "sglang": ("sglang.kernels.ops", _bind_sglang),
    "vllm": ("vllm._custom_ops", _bind_vllm),
}
BASELINES = ("pytorch", "compile", *_GPU_LIBRARIES)


def load_implementations(baseline_names: list[str], device: torch.device) -> tuple[dict[str, BindFn], dict[str, str]]:
    """Return the implementations that can run on `device`, and the import error of each unavailable baseline."""
    implementations, unavailable = {}, {}
    for name in ("isonorm", *baseline_names):
        if name in _BUILT_IN:
            implementations[name] = _BUILT_IN[name]
        elif device.type == "cuda":
            module, bind = _GPU_LIBRARIES[name]
            try:
                implementations[name] = partial(bind, importlib.import_module(module))
            except Exception as error:  # a broken installation can raise any exception
                unavailable[name] = f"{type(error).__name__}: {error}"
    return implementations, unavailable
