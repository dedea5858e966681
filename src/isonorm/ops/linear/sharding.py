"""The sharding rule of `linear`: the rows of x and of the weight may be sharded, and K may not."""

from typing import Any

from isonorm.ops.linear.problem import LinearOperands, LinearParams
from isonorm.quantized import check_quantized_tensors
from isonorm.runtime.operation import Axes, ShardingRule


def _get_axes(params: LinearParams, operands: LinearOperands[Any]) -> dict[str, Axes]:
    row_axes = tuple(range(operands.x.ndim - 1))
    axes: dict[str, Axes] = {}
    if _has_row_scales(*operands.x_parts, params.x_swizzled):
        axes |= dict.fromkeys(("x", "x_scale"), (*row_axes, None))
    if _has_row_scales(*operands.weight_parts, params.weight_swizzled):
        axes |= dict.fromkeys(("weight", "weight_scale"), ("n", None)) | {"bias": ("n",)}
    return axes | {"out": (*row_axes, "n")}


def _has_row_scales(data: Any, scale: Any, global_scale: Any, swizzled: bool) -> bool:
    """Whether a slice of the rows has a slice of the scales, or there are no scales."""
    return scale is None or not (swizzled or check_quantized_tensors("", data, scale, global_scale, False).rows > 1)


SHARDING_RULE = ShardingRule(_get_axes)
