"""Reference implementations in eager PyTorch, as model code writes them. Norms compute in float32."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm import Quantized
from isonorm.bench.cases import EPS, HEAD_SIZE, Operation
from isonorm.core.formats import E2M1, E4M3, E8M0
from isonorm.core.numerics import MIN_SCALE
from isonorm.ops.rowwise.activation import Approximation
from isonorm.recipe import Encoding

APPROXIMATIONS: dict[str, Approximation] = {"gelu": "none", "gelu_tanh": "tanh"}


def run_reference(operation: Operation, x: Tensor, matrix: Quantized | Tensor | None = None, **tensors: Tensor) -> Any:
    """Return y, or (y, h) for a residual norm."""
    y, *h = _compute_unquantized(operation, x, tensors)
    result: Any = quantize(y, operation.quant.encoding) if operation.quant else y
    if matrix is not None:
        result = F.linear(get_output_values(operation, result), _dequantize(matrix)).to(x.dtype)
    return (result, *h) if h else result


def run_unquantized_reference(
    operation: Operation, x: Tensor, matrix: Quantized | Tensor | None = None, **tensors: Tensor
) -> Tensor:
    if operation.has_backward:
        return run_training_step(partial(run_reference, operation), x=x, **tensors)[0]
    y = _compute_unquantized(operation, x, tensors)[0]
    return y if matrix is None else F.linear(y.float(), _dequantize(matrix))


def run_training_step(forward: Callable[..., Tensor], dy: Tensor, **inputs: Tensor) -> tuple[Tensor, ...]:
    """Run `forward` and its backward pass. Return the input gradients, with x's first."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    with torch.enable_grad():
        return torch.autograd.grad(forward(**leaves), [leaves.pop("x"), *leaves.values()], dy)


def get_output_values(operation: Operation, results: Any) -> Tensor:
    """Return y from any implementation's results, dequantized to float32."""
    y = results[0] if isinstance(results, tuple) else results
    if isinstance(y, Quantized) and operation.quant:
        encoding = operation.quant.encoding
        return replace(y, data=y.data.view(encoding.dtype), scale=y.scale.view(encoding.scale_dtype)).dequantize()
    return y.float()


def _dequantize(matrix: Quantized | Tensor) -> Tensor:
    return matrix.dequantize() if isinstance(matrix, Quantized) else matrix.float()


def _compute_unquantized(operation: Operation, x: Tensor, tensors: dict[str, Tensor]) -> tuple[Tensor, ...]:
    if operation.attention:
        causal = operation.attention == "prefill"  # PyTorch aligns a causal mask top-left, which is wrong for decode
        return (F.scaled_dot_product_attention(x, tensors["k"], tensors["v"], is_causal=causal, enable_gqa=True),)
    if operation.activation:
        approximate = APPROXIMATIONS.get(operation.activation)
        return ((F.gelu(x, approximate=approximate) if approximate else F.silu(x)) * tensors["up"],)
    if operation.norm is None:
        return (x,)
    if operation.rope == "qkv":
        cos, sin = (tensors[name][tensors["positions"]] for name in ("cos", "sin"))
        normed = (_compute_unquantized(Operation(), tensor, tensors)[0] for tensor in (x, tensors["k"]))
        return tuple(torch.cat(_rotate_pairs(tensor.chunk(2, -1), cos, sin), -1) for tensor in normed)
    if operation.rope:
        pairs = _compute_unquantized(Operation(), x, tensors)[0].unflatten(-1, (-1, HEAD_SIZE // 2, 2)).unbind(-1)
        return (
            torch.stack(_rotate_pairs(pairs, *(tensors[name][..., None, :] for name in ("cos", "sin"))), -1).flatten(
                -3
            ),
        )
    if operation.silu_gate == "first":
        return _compute_unquantized(Operation(), F.silu(tensors["silu_gate"]) * x, tensors)
    if operation.silu_gate:
        return (F.silu(tensors["silu_gate"]) * _compute_unquantized(Operation(), x, tensors)[0],)
    y = x.float() * tensors["gate"] if "gate" in tensors else x.float()
    if operation.has_residual:
        h = (y + tensors["residual"]).to(tensors["residual"].dtype)
        y = h.float()
    if operation.is_layer_norm:
        y = F.layer_norm(y, y.shape[-1:], eps=EPS)
    else:
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + EPS)
    if operation.round_before_weight:
        y = y.to(x.dtype)
    if "weight" in tensors:
        y = y * (tensors["weight"].float() + operation.weight_offset)
    if "bias" in tensors:
        y = y + tensors["bias"]
    if "mod_scale" in tensors:
        y = y * (1 + tensors["mod_scale"].float()) + tensors["mod_shift"]
    return (y.to(x.dtype), h) if operation.has_residual else (y.to(x.dtype),)


def _rotate_pairs(pairs: tuple[Tensor, ...], cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    a, b = pairs
    return (a * cos - b * sin).to(a.dtype), (b * cos + a * sin).to(a.dtype)


def quantize(y: Tensor, encoding: Encoding) -> Quantized:
    """Quantize with row-major scales, which spares PyTorch the swizzle. Dtypes that Inductor lacks stay uint8."""
    max_value, global_scale = encoding.maximum, None
    groups = y.float().unflatten(-1, (-1, encoding.group or y.shape[-1]))
    if encoding.has_global_scale:
        global_scale = groups.new_full((), encoding.constant)
        scale = (groups.abs().amax(-1) * (encoding.constant / max_value)).clamp_max(448).to(E4M3)
        scaled = groups * (encoding.constant / scale.float().clamp_min(2**-9))[..., None]
    elif encoding.per == "static":
        scale, scaled = groups.new_full((), encoding.constant), groups * (1 / encoding.constant)
    else:
        amax = groups.abs().amax() if encoding.per == "tensor" else groups.abs().amax(-1)
        scale = (amax / max_value).clamp_min(MIN_SCALE)
        scale = scale.log2().ceil().exp2() if encoding.power_of_two else scale
        scaled = groups * scale.reciprocal()[..., None]
        scale = (scale.view(torch.int32) >> 23).to(torch.uint8) if encoding.scale_dtype == E8M0 else scale
    return Quantized(
        _convert_scaled(scaled.flatten(-2).clamp(-max_value, max_value), encoding.dtype), scale, global_scale
    )


def _convert_scaled(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != E2M1:
        return (scaled if dtype.is_floating_point else scaled.round()).to(dtype)
    magnitude = scaled.abs()
    nibbles = torch.minimum(torch.minimum(2 * magnitude, magnitude + 2), magnitude / 2 + 4).round().to(torch.uint8)
    nibbles = nibbles | scaled.signbit().to(torch.uint8) << 3
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4
