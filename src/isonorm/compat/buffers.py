"""Views of the caller's buffers, for libraries whose kernels take a pointer and never check a buffer's size.

Comparing a buffer's shape costs about 0.3 µs, and the operation validates it anyway. So the hottest shims first pass
their buffers through unchanged, and build views only if the operation raises, which it does before it writes. A
rejected call costs about 20 µs, so after the first one the process always builds the views.
"""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from isonorm.core.formats import E4M3, SCALE_GROUP_SIZES, get_swizzled_shape

_always_view = False


def can_skip_views() -> bool:
    """Return whether to try the buffers unchanged. Dynamo cannot catch an operator's error, so it always views."""
    return not (is_dynamo_compiling() or _always_view)


def require_views() -> None:
    """Record that an operation rejected unchanged buffers."""
    global _always_view
    _always_view = True


def view_prefix(name: str, buffer: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """Reinterpret the start of a contiguous buffer as a 1-D tensor of `count` elements of `dtype`."""
    if not buffer.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous in this layout, got shape {tuple(buffer.shape)} and strides {buffer.stride()}"
        )
    flat = buffer.view(-1) if buffer.dtype == dtype else buffer.view(-1).view(dtype)
    if flat.shape[0] < count:
        raise ValueError(
            f"{name} must hold at least {count * dtype.itemsize} bytes, "
            f"got shape {tuple(buffer.shape)} and dtype {buffer.dtype}"
        )
    return flat[:count]


def view_output(name: str, out: Tensor, shape: tuple[int, ...]) -> Tensor:
    """View the leading rows of `out` as `shape`. It may have extra rows or another rank, but not another width."""
    if out.shape == shape:
        return out
    row_count = math.prod(shape[:-1])
    if out.shape[-1:] == shape[-1:]:
        rows = out.flatten(0, -2) if out.ndim > 2 and out.is_contiguous() else out
        if rows.ndim == 2 and rows.shape[0] >= row_count:
            return rows[:row_count].view(shape)
    elif out.ndim == 1:
        return view_prefix(name, out, math.prod(shape), out.dtype).view(shape)
    raise ValueError(
        f"{name} must have shape {tuple(shape)}, or be a matrix or contiguous tensor of that width "
        f"with at least {row_count} rows, got shape {tuple(out.shape)}"
    )


def trim_swizzled_scales(name: str, scales: Tensor, shape: tuple[int, ...], group_size: int) -> Tensor:
    """Return the prefix of a one-byte buffer that holds the swizzled scales for values of `shape`."""
    row_count, column_count = get_swizzled_shape(math.prod(shape[:-1]), shape[-1] // group_size)
    count = row_count * column_count
    return scales if scales.numel() == count else view_prefix(name, scales, count, scales.dtype)


def view_nvfp4_scales(name: str, scales: Tensor, quantized_data: Tensor) -> Tensor:
    """View a buffer of any dtype as the swizzled e4m3 scales of packed FP4 `quantized_data`."""
    *leading_shape, byte_count = quantized_data.shape
    return trim_swizzled_scales(name, scales.view(E4M3), (*leading_shape, 2 * byte_count), SCALE_GROUP_SIZES[E4M3])
