"""The public activations."""

from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from isonorm.ops.rowwise.op import FusedQuantizedOutput, PlainOutput, run_rows
from isonorm.quantized import Quantized
from isonorm.schemes import Scheme

Approximation = Literal["none", "tanh"]


class _Options(TypedDict, total=False):
    round_before_mul: bool | torch.dtype
    out_dtype: torch.dtype | None


class _PlainOptions(_Options, PlainOutput): ...


class _QuantizedOptions(_Options, FusedQuantizedOutput): ...


@overload
def silu_mul(x: Tensor, up: Tensor | None, **options: Unpack[_PlainOptions]) -> Tensor: ...
@overload
def silu_mul(x: Tensor, up: Tensor | None, *, quant: Scheme, **options: Unpack[_QuantizedOptions]) -> Quantized: ...
def silu_mul(
    x: Tensor,
    up: Tensor | None,
    *,
    round_before_mul: bool | torch.dtype = False,
    out_dtype: torch.dtype | None = None,
    quant: Scheme | None = None,
    round_before_quant: bool = True,
    unquantized_out: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """Compute SwiGLU, `x * sigmoid(x) * up`, bitwise identically on every device.

    The other arguments are those of `rms_norm`.

    Args:
        x: `[..., H]` in float32, bfloat16 or float16, with any rank and strides. For a packed buffer, pass
            `*packed.chunk(2, -1)`.
        up: Broadcasts to x's shape, in any of those dtypes. With None, the result is the activation alone.
        round_before_mul: Round the activation first, as two PyTorch operations do: to x's dtype, or to the one passed.
        out: Receives the result. It may be x or `up`.

    Returns:
        y, with x's shape: a tensor in `out_dtype`, or with `quant` a `Quantized`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or an output overlaps another tensor.
    """
    return run_rows(
        "silu",
        x,
        up,
        0.0,
        out,
        quant,
        out_dtype,
        unquantized_out,
        round_before_quant=round_before_quant,
        round_to=round_before_mul,
    )


@overload
def gelu_mul(
    x: Tensor, up: Tensor | None, *, approximate: Approximation = ..., **options: Unpack[_PlainOptions]
) -> Tensor: ...
@overload
def gelu_mul(
    x: Tensor,
    up: Tensor | None,
    *,
    approximate: Approximation = ...,
    quant: Scheme,
    **options: Unpack[_QuantizedOptions],
) -> Quantized: ...
def gelu_mul(
    x: Tensor,
    up: Tensor | None,
    *,
    approximate: Approximation = "none",
    round_before_mul: bool | torch.dtype = False,
    out_dtype: torch.dtype | None = None,
    quant: Scheme | None = None,
    round_before_quant: bool = True,
    unquantized_out: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """Compute GeGLU, `gelu(x) * up`, bitwise identically on every device.

    The other arguments are those of `silu_mul`.

    Args:
        x: `[..., H]` in float32, bfloat16 or float16, with any rank and strides.
        up: Broadcasts to x's shape, in any of those dtypes. With None, the result is the activation alone.
        approximate: "none" or "tanh", as in `torch.nn.functional.gelu`.

    Returns:
        y, with x's shape: a tensor in `out_dtype`, or with `quant` a `Quantized`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or an output overlaps another tensor.
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    function = "gelu" if approximate == "none" else "gelu_tanh"
    return run_rows(
        function,
        x,
        up,
        0.0,
        out,
        quant,
        out_dtype,
        unquantized_out,
        round_before_quant=round_before_quant,
        round_to=round_before_mul,
    )
