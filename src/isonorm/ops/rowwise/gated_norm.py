"""The public gated norm."""

from typing import Any, TypedDict, Unpack, overload

import torch
from torch import Tensor

from isonorm.ops.rowwise.op import FusedQuantizedOutput, PlainOutput, run_rows
from isonorm.quantized import Quantized
from isonorm.schemes import Scheme


class _Options(TypedDict, total=False):
    gate_first: bool
    inner_dtype: torch.dtype | None
    weight_offset: float
    round_before_weight: bool | torch.dtype
    out_dtype: torch.dtype | None


class _PlainOptions(_Options, PlainOutput): ...


class _QuantizedOptions(_Options, FusedQuantizedOutput): ...


@overload
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None = ..., eps: float = ..., **options: Unpack[_PlainOptions]
) -> Tensor: ...
@overload
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    quant: Scheme,
    **options: Unpack[_QuantizedOptions],
) -> Quantized: ...
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    gate_first: bool = False,
    inner_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool | torch.dtype = False,
    out_dtype: torch.dtype | None = None,
    quant: Scheme | None = None,
    round_before_quant: bool = True,
    unquantized_out: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """Compute `silu_mul(gate, rms_norm(x, weight))` in one pass, bitwise identically to the two calls.

    The other arguments are those of `rms_norm`.

    Args:
        x: `[..., H]` in float32, bfloat16 or float16, with any rank and strides.
        gate: Has x's shape, in any of those dtypes.
        gate_first: Compute `rms_norm(silu_mul(gate, x), weight)`, as Mamba 2 does.
        inner_dtype: The dtype of the inner call's result; x's by default.
        out: Receives the result. It may be x or the gate.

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
        gate=gate,
        gating=(gate_first, inner_dtype),
    )
