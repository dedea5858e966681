"""The public rotary embedding, and the calls that take queries and keys together."""

from typing import Any, Unpack, overload

import torch
from torch import Tensor

from isonorm.ops.rowwise.kv_cache import KVCacheWrite
from isonorm.ops.rowwise.op import PlainOutput, QuantizedOutput, run_rows
from isonorm.ops.rowwise.qk_cache_op import run_qk_with_cache
from isonorm.ops.rowwise.qk_op import run_qk
from isonorm.quantized import Quantized
from isonorm.rope import Rope, unpack_rope
from isonorm.schemes import Scheme


@overload
def rotary(x: Tensor, rope: Rope, *, out_dtype: torch.dtype | None = ..., **options: Unpack[PlainOutput]) -> Tensor: ...
@overload
def rotary(
    x: Tensor, rope: Rope, *, out_dtype: torch.dtype | None = ..., quant: Scheme, **options: Unpack[QuantizedOutput]
) -> Quantized: ...
def rotary(
    x: Tensor,
    rope: Rope,
    *,
    out_dtype: torch.dtype | None = None,
    quant: Scheme | None = None,
    unquantized_out: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """Apply a rotary embedding to each head, in float32 with one rounding, bitwise identically on every device.

    The other arguments are those of `rms_norm`.

    Args:
        x: `[..., d]`, or `[..., heads * d]` if `rope` has a `head_size`; in float32, bfloat16 or float16.
        rope: The tables and the pairing of columns.
        out: Receives the result. `out=x` works in place.

    Returns:
        y, with x's shape: a tensor in `out_dtype`, or with `quant` a `Quantized`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or an output overlaps another tensor.
    """
    if rope is None:
        unpack_rope(rope, required=True)  # raises
    return run_rows("none", x, None, 0.0, out, quant, out_dtype, unquantized_out, rope=rope)


def qk_rotary(
    q: Tensor,
    k: Tensor,
    rope: Rope,
    *,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    cache: KVCacheWrite | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `rotary` of q and of k in one launch.

    Args:
        q: `[..., heads, d]` in float32, bfloat16 or float16, with any strides.
        k: In q's dtype. Its head count may differ.
        rope: Broadcasts to both.
        q_out: Receives the result for q. `q_out=q` works in place, also on a slice of a QKV buffer.
        k_out: The same for k.
        cache: Also writes k's result and v into a KV cache, as `write_kv_cache` does. q and k must then be
            `[tokens, heads, d]` or `[tokens, heads * d]`, and no tensor may require a gradient.

    Returns:
        The rotated q and k, with their shapes and dtype.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or an output overlaps another tensor.
    """
    if rope is None:
        unpack_rope(rope, required=True)  # raises
    if cache is not None:
        return run_qk_with_cache("none", q, k, cache, rope, q_out, k_out)
    return run_qk("none", q, k, rope=rope, q_out=q_out, k_out=k_out)


def qk_rms_norm(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    rope: Rope | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool | torch.dtype = False,
    out_dtype: torch.dtype | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    cache: KVCacheWrite | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `rms_norm` of q and of k in one launch.

    The other arguments are those of `rms_norm`, and apply to both.

    Args:
        q: In float32, bfloat16 or float16, with any strides. To normalize each head, pass `[..., heads, d]`. To
            normalize across heads, pass `[..., heads * d]`, and a rope with `head_size=d`.
        k: In q's dtype. Its head count may differ.
        q_weight: Broadcasts to q's shape.
        k_weight: Broadcasts to k's shape.
        q_out: Receives the result for q. `q_out=q` works in place, also on a slice of a QKV buffer.
        k_out: The same for k.
        cache: Also writes k's result and v into a KV cache, as `write_kv_cache` does. q and k must then be
            `[tokens, heads, d]` or `[tokens, heads * d]`, and no tensor may require a gradient.

    Returns:
        The results for q and k, with their shapes, in `out_dtype`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or an output overlaps another tensor.
    """
    if cache is not None:
        return run_qk_with_cache(
            "rms",
            q,
            k,
            cache,
            rope,
            q_out,
            k_out,
            q_weight,
            k_weight,
            eps,
            weight_offset,
            round_before_weight,
            out_dtype,
        )
    return run_qk(
        "rms",
        q,
        k,
        q_weight,
        k_weight,
        eps,
        rope=rope,
        q_out=q_out,
        k_out=k_out,
        out_dtype=out_dtype,
        round_to=round_before_weight,
        weight_offset=weight_offset,
    )
