"""SGLang's RMSNorm layer, FP8 quantizers and FP8 linear layer."""

from typing import Any

import torch
from torch import Tensor, nn

import isonorm
from isonorm import Quantized, Scheme
from isonorm.compat.quant_schemes import (
    ALLOCATE,
    bind_scale,
    cache_if_eager,
    get_engine_dynamic_scheme,
    get_engine_static_encoding,
    raise_unsupported,
)
from isonorm.core.formats import E4M3

_IS_NVIDIA = torch.version.hip is None


class RMSNorm(nn.Module):
    """SGLang's RMSNorm layer. With a residual it runs in place on an NVIDIA GPU, and out of place elsewhere."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        var_hidden_size: int | None = None,
        cast_x_before_out_mul: bool = False,
        fp32_residual: bool = False,
        has_weight: bool = True,
        weight_dtype: torch.dtype | None = None,
        override_orig_dtype: torch.dtype | None = None,
        x_pad_to_multiple: int = 0,
        force_native: bool = False,
    ) -> None:
        super().__init__()
        if var_hidden_size not in (None, hidden_size):
            raise_unsupported("var_hidden_size", var_hidden_size, "the variance always covers the whole row")
        if x_pad_to_multiple and hidden_size % x_pad_to_multiple:
            raise_unsupported("x_pad_to_multiple", x_pad_to_multiple, "the output always has the input's width")
        self.hidden_size, self.variance_epsilon, self.has_weight = hidden_size, eps, has_weight
        self.cast_x_before_out_mul, self.fp32_residual = cast_x_before_out_mul, fp32_residual
        self.override_orig_dtype, self.force_native = override_orig_dtype, force_native
        ones = torch.ones(hidden_size, dtype=weight_dtype)
        self.weight = nn.Parameter(ones) if has_weight else ones
        self._quant_linear: Any = None

    def fuse_input_quant(self, linear: nn.Module) -> None:
        """Make `linear` the default `quant_linear`."""
        object.__setattr__(self, "_quant_linear", linear)  # avoids registering a submodule

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None,
        quant_linear: nn.Module | None = None,
    ) -> Any:
        """Return y, or `(y, residual)`. For a static FP8 `quant_linear`, y is `(data, scale, dtype)` on NVIDIA."""
        is_cuda_path = _IS_NVIDIA and x.is_cuda and not self.force_native
        return apply_rms_norm(self, x, residual, post_residual_addition, quant_linear, is_cuda_path)


def apply_rms_norm(
    layer: Any,
    x: Tensor,
    residual: Tensor | None,
    post_residual_addition: Tensor | None,
    quant_linear: Any,
    is_cuda_path: bool,
) -> Any:
    """Run the forward pass of `layer`, which is this module's `RMSNorm` or SGLang's own.

    Only SGLang's NVIDIA path, which `is_cuda_path` selects, runs in place and quantizes for `quant_linear`.
    """
    weight, input_dtype = layer.weight, x.dtype
    out_dtype = dtype = layer.override_orig_dtype or input_dtype
    round_before_weight: Any = False
    quant: Any = None
    if layer.cast_x_before_out_mul:
        round_before_weight, out_dtype = dtype, torch.promote_types(dtype, weight.dtype)
    elif (
        is_cuda_path
        and (linear := quant_linear or layer._quant_linear)
        and (scale := _get_static_input_scale(linear)) is not None
    ):
        quant = Scheme(get_engine_static_encoding(E4M3, 0), scale)

    y: Any
    weight, eps = weight if layer.has_weight else None, layer.variance_epsilon
    if residual is None:
        y = isonorm.rms_norm(
            x,
            weight,
            eps,
            round_before_weight=round_before_weight,
            out_dtype=out_dtype,
            quant=quant,
            round_before_quant=False,
        )
        return y if quant is None else (y.data, scale, input_dtype)

    residual_dtype = torch.float32 if layer.fp32_residual else dtype
    if residual.dtype is not residual_dtype:
        residual = residual.float()
    if post_residual_addition is not None:
        residual = residual + post_residual_addition
    in_place = is_cuda_path and x is not residual and not torch.is_grad_enabled()
    out: Any = x if in_place and quant is None and out_dtype is input_dtype else None
    y, h = isonorm.add_rms_norm(
        x,
        residual,
        weight,
        eps,
        round_sum=False,
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
        quant=quant,
        round_before_quant=False,
        out=out,
        residual_out=residual if in_place else None,
    )
    if h.dtype is not residual_dtype:
        h = h.to(residual_dtype)
    return y if quant is None else (y.data, scale, input_dtype), h


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    use_per_token_if_dynamic: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return FP8 data and its scale: the static `scale`, or a dynamic one per tensor or per token."""
    if scale is not None:
        return isonorm.quantize(
            input, bind_scale(get_engine_static_encoding(None, num_token_padding), scale)
        ).data, scale
    result = isonorm.quantize(input, get_engine_dynamic_scheme(None, use_per_token_if_dynamic, num_token_padding))
    return result.data, result.scale


def sglang_per_token_quant_fp8(
    x: Tensor, dtype: torch.dtype | None = None, *, output_q: Tensor | None = None, output_s: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return FP8 data and float32 `[tokens, 1]` scales, in `output_q` and `output_s` if they are given."""
    out = None
    if output_q is not None or output_s is not None:
        out = Quantized(ALLOCATE if output_q is None else output_q, ALLOCATE if output_s is None else output_s)
    result = isonorm.quantize(
        x, get_engine_dynamic_scheme(dtype if output_q is None else output_q.dtype, True, 0), out=out
    )
    return result.data, result.scale


def static_quant_fp8(x: Tensor, x_s: Tensor, repeat_scale: bool = False) -> tuple[Tensor, Tensor]:
    """Return FP8 data and the static scale `x_s`, which `repeat_scale` expands to `[tokens, 1]`."""
    quant = bind_scale(get_engine_static_encoding(None, 0), x_s)
    if not repeat_scale:
        return isonorm.quantize(x, quant).data, x_s
    result = isonorm.quantize(x, Scheme(quant.encoding, x_s.view(1).expand(*x.shape[:-1], 1)))
    return result.data, result.scale.view(-1, 1)


def apply_fp8_linear(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    input_scale_ub: Tensor | None = None,
    bias: Tensor | None = None,
    cutlass_fp8_supported: bool = True,
    use_per_token_if_dynamic: bool = False,
    pad_output: bool | None = None,
    compressed_tensor_quant: bool = False,
    pre_quant_output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Quantize `input` unless it is FP8, and multiply it by the FP8 `[K, N]` `weight`.

    isonorm's GEMM needs no padding, so `pad_output` has no effect.
    """
    if getattr(weight, "is_shuffled", False):  # set by AITER's shuffle_weight
        raise_unsupported("weight.is_shuffled", True, "the weight must be in the unshuffled layout")
    if input.itemsize == 1:
        if input_scale is None:
            raise ValueError("input_scale must be a tensor for FP8 input, got None")
        scale = input_scale if input_scale.numel() == 1 else input_scale.view(*input.shape[:-1], 1)
        x = Quantized(input, scale, source_dtype=pre_quant_output_dtype or torch.bfloat16)
    elif input_scale is not None:
        x = isonorm.quantize(input, bind_scale(get_engine_static_encoding(weight.dtype, 0), input_scale))
    else:
        allows_per_tensor = compressed_tensor_quant or (not _IS_NVIDIA and weight_scale.numel() == 1)
        quant = get_engine_dynamic_scheme(weight.dtype, use_per_token_if_dynamic or not allows_per_tensor, 0, 0.0, 0)
        x = isonorm.quantize(
            input, quant if input_scale_ub is None else Scheme(quant.encoding, None, None, input_scale_ub)
        )
    if weight_scale.ndim == 1:
        weight_scale = weight_scale.unsqueeze(1)
    return isonorm.linear(x, Quantized(weight.t(), weight_scale), bias)


def _get_static_input_scale(linear: Any) -> Tensor | None:
    """Return the input scale of `linear` if it accepts `(data, scale, dtype)` as its input."""
    scale, method = getattr(linear, "input_scale", None), getattr(linear, "quant_method", None)
    if scale is None or scale.numel() != 1:
        return None
    if _is_subclass_named(type(method), "Fp8LinearMethod"):
        uses_other_kernel = any(getattr(method, flag, False) for flag in ("block_quant", "use_mxfp8", "use_marlin"))
        return None if uses_other_kernel else scale
    scheme: Any = getattr(linear, "scheme", None)
    is_static = _is_subclass_named(type(scheme), "CompressedTensorsW8A8Fp8") and scheme.is_static_input_scheme
    return scale if is_static else None


@cache_if_eager
def _is_subclass_named(cls: type, name: str) -> bool:
    """Match base classes by `name`, so that SGLang need not be imported."""
    return any(base.__name__ == name for base in cls.__mro__)
