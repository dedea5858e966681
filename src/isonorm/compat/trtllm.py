"""TensorRT-LLM's adaptive LayerNorm, FP4 quantizer and NVFP4 GEMM, as in `torch.ops.trtllm`, at any width."""

from typing import Any

import torch
from torch import Tensor

import isonorm
from isonorm import Quantized
from isonorm.compat.buffers import view_nvfp4_scales
from isonorm.compat.quant_schemes import NVFP4_ENCODINGS, bind_global_scale, get_mx_scheme, raise_unsupported
from isonorm.core.formats import E2M1, E4M3, E8M0, SCALE_GROUP_SIZES

_NVFP4_ENCODING = NVFP4_ENCODINGS[True, True, True, 1]


def fused_adaptive_layernorm(
    x: Tensor,
    ln_weight: Tensor | None,
    ln_bias: Tensor | None,
    scale_msa: Tensor | None,
    shift_msa: Tensor | None,
    seq_len_per_batch: int,
    eps: float,
) -> Tensor:
    """Return the LayerNorm of `x`, with `[D]` affine parameters or `[M / seq_len_per_batch, D]` modulation."""
    _check_affine(x, ln_weight, ln_bias, scale_msa)
    x_view, scale, shift = _view_per_batch(x, scale_msa, shift_msa, seq_len_per_batch)
    y = isonorm.layer_norm(x_view, ln_weight, ln_bias, eps, mod_scale=scale, mod_shift=shift)
    return y if x_view is x else y.flatten(0, 1)


def fused_adaptive_layernorm_quant(
    x: Tensor,
    ln_weight: Tensor | None,
    ln_bias: Tensor | None,
    scale_msa: Tensor | None,
    shift_msa: Tensor | None,
    sf_scale: Tensor,
    seq_len_per_batch: int,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """As `fused_adaptive_layernorm`, into uint8 NVFP4 data and flat swizzled scales, with the global `sf_scale`."""
    _check_affine(x, ln_weight, ln_bias, scale_msa)
    x_view, scale, shift = _view_per_batch(x, scale_msa, shift_msa, seq_len_per_batch)
    quant = bind_global_scale(_NVFP4_ENCODING, sf_scale)
    y = isonorm.layer_norm(
        x_view, ln_weight, ln_bias, eps, mod_scale=scale, mod_shift=shift, quant=quant, round_before_quant=False
    )
    return y.data if x_view is x else y.data.flatten(0, 1), y.scale


def fp4_quantize(
    input: Tensor,
    globalScale: Tensor | None,
    sfVecSize: int,
    sfUseUE8M0: bool = False,
    isSfSwizzledLayout: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return uint8 data and flat uint8 scales: NVFP4, or with `sfUseUE8M0` MXFP4, which ignores `globalScale`."""
    if sfVecSize != (group_size := SCALE_GROUP_SIZES[E8M0 if sfUseUE8M0 else E4M3]):
        raise ValueError(f"sfVecSize must be {group_size} with sfUseUE8M0={sfUseUE8M0}, got {sfVecSize!r}")
    if sfUseUE8M0:
        quant = get_mx_scheme(torch.uint8, isSfSwizzledLayout, 1)
    elif globalScale is None:
        raise ValueError("globalScale must be a tensor with sfUseUE8M0=False, got None")
    elif globalScale.numel() != 1:
        raise_unsupported("the shape of globalScale", tuple(globalScale.shape), "NVFP4 has one global scale")
    else:
        quant = bind_global_scale(NVFP4_ENCODINGS[isSfSwizzledLayout, True, True, 1], globalScale)
    result = isonorm.quantize(input, quant)
    return result.data, result.scale


def nvfp4_gemm(
    act_fp4: Tensor,
    weight: Tensor,
    act_sf: Tensor,
    weight_scale: Tensor,
    alpha: Tensor,
    output_dtype: torch.dtype,
    output_buffer_kind: int = 0,
    allowed_backends: str = "cutlass,cublaslt,cuda_core",
    group: Any = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Return `alpha * act_fp4 @ weight.T + bias`, for packed NVFP4 operands with swizzled scales."""
    if output_buffer_kind:
        raise_unsupported("output_buffer_kind", output_buffer_kind, "outputs are always in ordinary device memory")
    if group is not None:
        raise_unsupported("group", group, "outputs are always in ordinary device memory, and are not all-reduced")
    x = Quantized(act_fp4.view(E2M1), view_nvfp4_scales("act_sf", act_sf, act_fp4), alpha.reciprocal(), swizzled=True)
    quantized_weight = Quantized(
        weight.view(E2M1), view_nvfp4_scales("weight_scale", weight_scale, weight), swizzled=True
    )
    return isonorm.linear(x, quantized_weight, bias, out_dtype=output_dtype)


def _check_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, scale: Tensor | None) -> None:
    if weight is None and bias is None:
        return
    if scale is not None:
        raise ValueError("ln_weight and ln_bias are mutually exclusive with scale_msa and shift_msa")
    _check_pair(("ln_weight", "ln_bias"), weight, bias, x.shape[-1:])


def _check_pair(names: tuple[str, str], first: Any, second: Any, shape: tuple[int, ...]) -> None:
    """Both tensors must have exactly `shape`: broadcasting would apply other shapes to the wrong rows."""
    if first is None or second is None:
        missing_name = names[0] if first is None else names[1]
        raise ValueError(f"{names[0]} and {names[1]} must be given together, but {missing_name} is None")
    if first.shape != shape or second.shape != shape:
        raise ValueError(
            f"{names[0]} and {names[1]} must have shape {tuple(shape)}, "
            f"got {tuple(first.shape)} and {tuple(second.shape)}"
        )


def _view_per_batch(x: Tensor, scale: Any, shift: Any, seq_len: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return views of `x`, `scale` and `shift` that broadcast against each other."""
    if scale is None and shift is None:
        return x, None, None
    shape = x.shape
    if len(shape) != 2 or seq_len <= 0 or (row_count := shape[0]) % seq_len:
        raise ValueError(f"seq_len_per_batch must divide the rows of a 2-D x, got {seq_len} and shape {tuple(shape)}")
    _check_pair(("scale_msa", "shift_msa"), scale, shift, (row_count // seq_len, shape[1]))
    if seq_len in (1, row_count):
        return x, scale, shift
    return x.unflatten(0, (row_count // seq_len, seq_len)), scale.unsqueeze(1), shift.unsqueeze(1)
