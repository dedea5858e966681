"""The public norms."""

from typing import Any, TypedDict, Unpack, overload

import torch
from torch import Tensor

from isonorm.ops.rowwise.op import FusedQuantizedOutput, PlainOutput, run_rows
from isonorm.quantized import Quantized
from isonorm.rope import Rope
from isonorm.schemes import Scheme


class _Options(TypedDict, total=False):
    """For type checkers, which infer the result's type from `quant` through the overloads."""

    weight_offset: float
    round_before_weight: bool | torch.dtype
    mod_scale: Tensor | None
    mod_shift: Tensor | None
    mod_scale_bias: Tensor | None
    mod_shift_bias: Tensor | None
    out_dtype: torch.dtype | None


class _PlainOptions(_Options, PlainOutput): ...


class _QuantizedOptions(_Options, FusedQuantizedOutput): ...


class _RotaryOptions(_PlainOptions, total=False):
    rope: Rope | None


class _QuantizedRotaryOptions(_QuantizedOptions, total=False):
    rope: Rope | None


@overload
def rms_norm(x: Tensor, weight: Tensor | None = ..., eps: float = ..., **options: Unpack[_RotaryOptions]) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    quant: Scheme,
    **options: Unpack[_QuantizedRotaryOptions],
) -> Quantized: ...
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool | torch.dtype = False,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    mod_scale_bias: Tensor | None = None,
    mod_shift_bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    rope: Rope | None = None,
    quant: Scheme | None = None,
    round_before_quant: bool = True,
    unquantized_out: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """Compute `x / sqrt(mean(x²) + eps) * weight` over the last dimension, bitwise identically on every device.

    Args:
        x: `[..., H]` in float32, bfloat16 or float16, with any rank and strides.
        weight: Broadcasts to x's shape, in any of those dtypes.
        eps: Zero or more.
        weight_offset: Added to the weight in float32. Gemma uses 1.
        round_before_weight: Round the normalized value first, as Llama does: to x's dtype, or to the one passed.
        mod_scale: Broadcasts to x's shape. With `mod_shift`, the result becomes `y * (1 + mod_scale) + mod_shift`.
        mod_shift: Broadcasts to x's shape.
        mod_scale_bias: Added to `mod_scale` in float32.
        mod_shift_bias: Added to `mod_shift` in float32.
        out_dtype: The dtype of the result; x's by default.
        rope: Rotate the result: exactly `rotary(y, rope)`.
        quant: A scheme. The result, and `out` if passed, is then a `Quantized`: exactly `quantize(y, quant)`.
        round_before_quant: With False, y is quantized before it is rounded, as in FlashInfer and AITER.
        unquantized_out: With `quant`, receives y as well.
        out: Receives the result. `out=x` works in place.

    Returns:
        y, with x's shape: a tensor in `out_dtype`, or with `quant` a `Quantized`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or an output overlaps another tensor.
    """
    return run_rows(
        "rms",
        x,
        weight,
        eps,
        out,
        quant,
        out_dtype,
        unquantized_out,
        round_before_quant=round_before_quant,
        round_to=round_before_weight,
        weight_offset=weight_offset,
        modulation=(mod_scale, mod_shift, mod_scale_bias, mod_shift_bias),
        rope=rope,
    )


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    **options: Unpack[_RotaryOptions],
) -> Tensor: ...
@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    quant: Scheme,
    **options: Unpack[_QuantizedRotaryOptions],
) -> Quantized: ...
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool | torch.dtype = False,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    mod_scale_bias: Tensor | None = None,
    mod_shift_bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    rope: Rope | None = None,
    quant: Scheme | None = None,
    round_before_quant: bool = True,
    unquantized_out: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """Compute `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` over the last dimension.

    The other arguments are those of `rms_norm`.

    Args:
        x: `[..., H]` in float32, bfloat16 or float16, with any rank and strides.
        weight: Broadcasts to x's shape, in any of those dtypes.
        bias: Like `weight`.

    Returns:
        y, with x's shape: a tensor in `out_dtype`, or with `quant` a `Quantized`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or an output overlaps another tensor.
    """
    return run_rows(
        "layer",
        x,
        weight,
        eps,
        out,
        quant,
        out_dtype,
        unquantized_out,
        round_before_quant=round_before_quant,
        round_to=round_before_weight,
        weight_offset=weight_offset,
        modulation=(mod_scale, mod_shift, mod_scale_bias, mod_shift_bias),
        rope=rope,
        bias=bias,
    )


@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    gate: Tensor | None = ...,
    gate_bias: Tensor | None = ...,
    round_sum: bool = ...,
    residual_out: Tensor | None = ...,
    **options: Unpack[_PlainOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    gate: Tensor | None = ...,
    gate_bias: Tensor | None = ...,
    round_sum: bool = ...,
    residual_out: Tensor | None = ...,
    quant: Scheme,
    **options: Unpack[_QuantizedOptions],
) -> tuple[Quantized, Tensor]: ...
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    gate: Tensor | None = None,
    gate_bias: Tensor | None = None,
    round_sum: bool = True,
    residual_out: Tensor | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool | torch.dtype = False,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    mod_scale_bias: Tensor | None = None,
    mod_shift_bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    quant: Scheme | None = None,
    round_before_quant: bool = True,
    unquantized_out: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """Compute `h = residual + (gate + gate_bias) * x` and `rms_norm(h)` in one pass.

    The other arguments are those of `rms_norm`.

    Args:
        x: `[..., H]` in float32, bfloat16 or float16, with any rank and strides.
        residual: Has x's shape, in any of those dtypes.
        gate: Broadcasts to x's shape. With None, `h = residual + x`.
        gate_bias: Added to `gate` in float32.
        round_sum: With False, the norm reads the sum before it is rounded, as in FlashInfer and AITER.
        residual_out: Receives h. `residual_out=residual` works in place.

    Returns:
        `(y, h)`, both with x's shape. y is as in `rms_norm`, and h is rounded to the residual's dtype.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or an output overlaps another tensor.
    """
    return run_rows(
        "rms",
        x,
        weight,
        eps,
        out,
        quant,
        out_dtype,
        unquantized_out,
        round_before_quant=round_before_quant,
        round_to=round_before_weight,
        weight_offset=weight_offset,
        modulation=(mod_scale, mod_shift, mod_scale_bias, mod_shift_bias),
        adds=True,
        residual=residual,
        residual_out=residual_out,
        round_sum=round_sum,
        gate=gate,
        gate_bias=gate_bias,
    )


@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    gate: Tensor | None = ...,
    gate_bias: Tensor | None = ...,
    round_sum: bool = ...,
    residual_out: Tensor | None = ...,
    **options: Unpack[_PlainOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    eps: float = ...,
    *,
    gate: Tensor | None = ...,
    gate_bias: Tensor | None = ...,
    round_sum: bool = ...,
    residual_out: Tensor | None = ...,
    quant: Scheme,
    **options: Unpack[_QuantizedOptions],
) -> tuple[Quantized, Tensor]: ...
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    gate: Tensor | None = None,
    gate_bias: Tensor | None = None,
    round_sum: bool = True,
    residual_out: Tensor | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool | torch.dtype = False,
    mod_scale: Tensor | None = None,
    mod_shift: Tensor | None = None,
    mod_scale_bias: Tensor | None = None,
    mod_shift_bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    quant: Scheme | None = None,
    round_before_quant: bool = True,
    unquantized_out: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """Compute `h = residual + (gate + gate_bias) * x` and `layer_norm(h)` in one pass.

    The other arguments are those of `add_rms_norm`.

    Args:
        x: `[..., H]` in float32, bfloat16 or float16, with any rank and strides.
        residual: Has x's shape, in any of those dtypes.
        bias: Broadcasts to x's shape, in any of those dtypes.

    Returns:
        `(y, h)`, both with x's shape. y is as in `layer_norm`, and h is rounded to the residual's dtype.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or an output overlaps another tensor.
    """
    return run_rows(
        "layer",
        x,
        weight,
        eps,
        out,
        quant,
        out_dtype,
        unquantized_out,
        round_before_quant=round_before_quant,
        round_to=round_before_weight,
        weight_offset=weight_offset,
        modulation=(mod_scale, mod_shift, mod_scale_bias, mod_shift_bias),
        bias=bias,
        adds=True,
        residual=residual,
        residual_out=residual_out,
        round_sum=round_sum,
        gate=gate,
        gate_bias=gate_bias,
    )


def gated_add(
    x: Tensor, residual: Tensor, gate: Tensor | None, *, gate_bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Compute `residual + (gate + gate_bias) * x`: the h of `add_rms_norm`, for a sum that no norm follows.

    Args:
        x: `[..., H]` in float32, bfloat16 or float16, with any rank and strides.
        residual: Has x's shape, in any of those dtypes.
        gate: Broadcasts to x's shape. With None, the result is `residual + x`.
        gate_bias: Added to `gate` in float32.
        out: Receives the result. It may be x or the residual.

    Returns:
        The sum, with the residual's shape and dtype.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or an output overlaps another tensor.
    """
    return run_rows("none", x, adds=True, residual=residual, residual_out=out, gate=gate, gate_bias=gate_bias)
