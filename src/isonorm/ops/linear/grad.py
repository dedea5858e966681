"""The gradients of `linear`, by PyTorch's matmul. They are not batch-invariant."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from isonorm.ops.linear.problem import LinearOperands, LinearParams
from isonorm.quantized import Quantized
from isonorm.runtime.operation import GradDtypes


def get_unused_tensors(_: LinearParams, grad_dtypes: GradDtypes) -> Collection[str]:
    """Each matrix is needed only for the gradient of the other."""
    return {"out"} | {name for name, other in (("x", "weight"), ("weight", "x")) if other not in grad_dtypes}


def compute_gradients(
    params: LinearParams, saved: LinearOperands[Any], grad_outputs: LinearOperands[Any], grad_dtypes: GradDtypes
) -> dict[str, Tensor]:
    """One operand may be quantized, such as a frozen weight, if only the other needs a gradient."""
    if any(name != "bias" and ("scale" in name or dtype.itemsize == 1) for name, dtype in grad_dtypes.items()):
        raise NotImplementedError("a quantized operand of linear has no gradient; detach its data and scales")
    dy, gradients = _flatten_rows(grad_outputs.out), {}
    if "x" in grad_dtypes:
        weight = _dequantize(saved.weight_parts, params.weight_swizzled)
        gradients["x"] = _multiply(dy, weight, grad_dtypes["x"]).view(*grad_outputs.out.shape[:-1], weight.shape[-1])
    if "weight" in grad_dtypes:
        x = _dequantize(saved.x_parts, params.x_swizzled)
        gradients["weight"] = _multiply(dy.T, _flatten_rows(x), grad_dtypes["weight"])
    if "bias" in grad_dtypes:
        gradients["bias"] = dy.sum(0, dtype=torch.float32).to(grad_dtypes["bias"])
    return gradients


def _flatten_rows(tensor: Tensor) -> Tensor:
    return tensor[None].flatten(0, -2)


def _dequantize(parts: tuple[Any, ...], swizzled: bool) -> Tensor:
    data, scale, global_scale = parts
    return data if scale is None else Quantized(data, scale, global_scale, swizzled=swizzled).dequantize()


def _multiply(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    common_dtype = functools.reduce(torch.promote_types, (left.dtype, right.dtype, dtype))
    return (left.to(common_dtype) @ right.to(common_dtype)).to(dtype)
