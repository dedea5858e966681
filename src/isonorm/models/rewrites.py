"""Batch-invariant equivalents of the PyTorch functions that a module may call in its own `forward`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm.core.numerics import FLOAT_DTYPES, MAX_WIDTH
from isonorm.models import functions
from isonorm.models.autocast import apply_autocast
from isonorm.nn import DEFAULT_RMS_EPS, normalize_trailing_dims
from isonorm.ops.linear.op import linear
from isonorm.ops.rowwise.activation import gelu_mul, silu_mul
from isonorm.ops.rowwise.norm import layer_norm, rms_norm

# Each `_rewrite_*` function takes the arguments of PyTorch's function. It returns the deferred call, or None if the
# arguments have no batch-invariant equivalent.
type Rewrite = Callable[[], Tensor] | None


def find_rewrite(function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rewrite:
    """Return a batch-invariant equivalent of `function(*args, **kwargs)`, or None. `name` is the function's name."""
    if not args or not isinstance(args[0], Tensor) or kwargs.get("out") is not None:
        return None
    if name == "mul" and all(isinstance(x, Tensor) and x.is_complex() for x in args) and len(args) == 2:
        return functools.partial(_multiply_complex, *args, functions.is_in_place(function, kwargs))
    if name in functions.TAIL_DEPENDENT or (name in functions.MULTIPLY_ADDS and "alpha" in kwargs):
        return functools.partial(_call_without_simd, function, args, kwargs)
    if name in _REWRITES and _is_supported(args[0]):
        try:
            return _REWRITES[name](*args, **kwargs)
        except TypeError:  # an overload with other parameters
            return None
    return None


def _multiply_complex(x: Tensor, y: Tensor, in_place: bool) -> Tensor:
    """PyTorch's CPU kernel fuses the multiplications and additions for only some elements."""
    result = torch.complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)
    return x.copy_(result) if in_place else result


def _is_supported(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in FLOAT_DTYPES and x.ndim > 0 and 0 < x.shape[-1] <= MAX_WIDTH


def _call_without_simd(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """An operand with a stride of 2 makes PyTorch's CPU kernels use their scalar code for every element."""
    x = args[0]
    if x.device.type != "cpu":
        return function(*args, **kwargs)
    result = function(torch.stack((x, x), -1)[..., 0], *args[1:], **kwargs)
    return x.copy_(result) if functions.is_in_place(function, kwargs) else result


def _rewrite_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Rewrite:
    if not _is_supported(weight) or weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    return lambda: linear(*apply_autocast(x, weight, bias))


def _rewrite_matmul(x: Tensor, other: Tensor) -> Rewrite:
    if is_outer_product(x, other):
        return lambda: x * other
    return _rewrite_linear(x, other.T) if other.ndim == 2 else None


def is_outer_product(x: Tensor, other: Tensor) -> bool:
    """Return whether `x @ other` sums a single term."""
    return min(x.ndim, other.ndim) >= 2 and x.shape[-1] == 1


def _rewrite_addmm(bias: Tensor, x: Tensor, other: Tensor) -> Rewrite:
    return _rewrite_linear(x, other.T, bias)


def _sum_rows(x: Tensor) -> Tensor:
    return linear(x, x.new_ones(1, x.shape[-1]), out_dtype=torch.float32)


def _reduce_dims(x: Tensor, dim: Any, keepdim: bool, dtype: torch.dtype | None, is_mean: bool) -> Rewrite:
    dims = [each % x.ndim for each in (dim if isinstance(dim, tuple | list) else [dim or 0])]
    size = math.prod([x.shape[each] for each in dims])
    if not dims or 0 in dims or not 0 < size <= MAX_WIDTH:  # dimension 0 is the batch's
        return None
    shape = [1 if index in dims else length for index, length in enumerate(x.shape) if keepdim or index not in dims]

    def compute_reduction() -> Tensor:
        sums = _sum_rows(x.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims)))
        return (sums / size if is_mean else sums).to(dtype or x.dtype).view(shape)

    return compute_reduction


def _rewrite_sum(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Rewrite:
    return _reduce_dims(x, dim, keepdim, dtype, is_mean=False)


def _rewrite_mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Rewrite:
    return _reduce_dims(x, dim, keepdim, dtype, is_mean=True)


def _rewrite_adaptive_pool(function: Callable[..., Tensor], rank: int, x: Tensor, output_size: Any) -> Rewrite:
    """PyTorch pools to a single element with `mean`, and otherwise sums each window in order."""
    sizes = output_size if isinstance(output_size, tuple | list) else [output_size]
    if all(size == 1 for size in sizes):
        return _rewrite_mean(x, list(range(-rank, 0)), keepdim=True)
    return lambda: function(x, output_size)


def _rewrite_softmax(x: Tensor, dim: int | None = None, dtype: torch.dtype | None = None, **_: Any) -> Rewrite:
    def compute_softmax() -> Tensor:
        exponentials = (x.float() - x.detach().amax(-1, keepdim=True)).exp()
        return (exponentials / _sum_rows(exponentials)).to(dtype or x.dtype)

    return compute_softmax if dim in (-1, x.ndim - 1) else None


def _rewrite_layer_norm(
    x: Tensor, normalized_shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Rewrite:
    if math.prod(normalized_shape) > MAX_WIDTH:
        return None
    return lambda: normalize_trailing_dims(tuple(normalized_shape), layer_norm, x, weight, bias, eps=eps)


def _rewrite_rms_norm(
    x: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Rewrite:
    if math.prod(normalized_shape) > MAX_WIDTH:
        return None
    epsilon = DEFAULT_RMS_EPS if eps is None else eps
    return lambda: normalize_trailing_dims(tuple(normalized_shape), rms_norm, x, weight, eps=epsilon)


def _rewrite_silu(x: Tensor, inplace: bool = False) -> Rewrite:
    return lambda: x.copy_(silu_mul(x.clone(), None)) if inplace else silu_mul(x, None)


def _rewrite_gelu(x: Tensor, approximate: Any = "none") -> Rewrite:
    return lambda: gelu_mul(x, None, approximate=approximate)


_REWRITES: dict[str, Callable[..., Rewrite]] = {
    "linear": _rewrite_linear,
    "matmul": _rewrite_matmul,
    "mm": _rewrite_matmul,
    "addmm": _rewrite_addmm,
    "sum": _rewrite_sum,
    "mean": _rewrite_mean,
    "adaptive_avg_pool1d": functools.partial(_rewrite_adaptive_pool, F.adaptive_avg_pool1d, 1),
    "adaptive_avg_pool2d": functools.partial(_rewrite_adaptive_pool, F.adaptive_avg_pool2d, 2),
    "softmax": _rewrite_softmax,
    "layer_norm": _rewrite_layer_norm,
    "rms_norm": _rewrite_rms_norm,
    "silu": _rewrite_silu,
    "gelu": _rewrite_gelu,
}
