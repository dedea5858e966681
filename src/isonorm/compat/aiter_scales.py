"""AITER's dynamic quantization schemes and scale layouts, which the dtypes of the output buffers select."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm import FP8, MXFP4, Quantized, Scheme
from isonorm.compat.buffers import view_output, view_prefix
from isonorm.compat.quant_schemes import (
    ALLOCATE,
    FP4_DTYPES,
    cache_if_eager,
    make_dynamic_int8_scheme,
    replace_encoding,
)
from isonorm.core.formats import E4M3, E4M3_FNUZ, E8M0, SCALE_GROUP_SIZES
from isonorm.core.int_math import round_up
from isonorm.core.validation import check_tensor

AMAX_FLOOR = 1e-10
MX_GROUP_SIZE = SCALE_GROUP_SIZES[E8M0]
TILE_ROWS, TILE_COLUMNS = 32, 8  # of shuffled MX scales

# The scheme, its `out` argument, and the destination for `store_e8m0_scales` if the kernel cannot write the scales.
QuantOutputs = tuple[Scheme, Quantized, Tensor | None]


def prepare_outputs(
    out: Tensor, scales: Tensor, shape: tuple[int, ...], group_size: int, shuffle: bool, amax_floor: float
) -> QuantOutputs:
    """Validate and view the buffers for values of `shape`. A `group_size` of 0 selects one scale per row."""
    dtype = out.dtype
    # The common call, with per-token scales and buffers of exactly the right shapes, needs no view.
    is_exact = not group_size and out.shape == shape and len(shape) == 2 and scales.shape == (shape[0], 1)
    if is_exact and (scheme := PER_TOKEN_SCHEMES.get((dtype, amax_floor))):
        return scheme, Quantized(out, scales), None

    width, is_e8m0 = shape[-1], (is_fp4 := dtype in FP4_DTYPES)
    if scales.dtype is not torch.float32:
        is_e8m0 = is_fp4 or (dtype != torch.int8 and group_size != 0)
        check_tensor("scale", scales, (torch.float32, torch.uint8, E8M0) if is_e8m0 else (torch.float32,))
    scheme = (_get_e8m0_scheme if is_e8m0 else get_scheme)(dtype, group_size or None, amax_floor)
    group_size = scheme.encoding.group
    if width % (multiple := group_size or (2 if is_fp4 else 1)):
        raise ValueError(f"input's last dimension must be a multiple of {multiple}, got shape {tuple(shape)}")
    out = view_output("out", out, (*shape[:-1], width // 2) if is_fp4 else shape)
    scale_shape = (*shape[:-1], width // group_size if group_size else 1)
    if not is_e8m0:
        return scheme, Quantized(out, _view_scales(scales, torch.float32, scale_shape, shuffle)), None
    if scales.device != out.device:  # `copy_` would accept it
        raise ValueError(f"scale must be on the device of out, {out.device}, got {scales.device}")
    if group_size != MX_GROUP_SIZE:
        return scheme, Quantized(out, ALLOCATE), _view_scales(scales, torch.uint8, scale_shape, shuffle)
    if shuffle:
        return scheme, Quantized(out, ALLOCATE), _view_tiled_scales(scales, scale_shape)
    return scheme, Quantized(out, _view_scales(scales, torch.uint8, scale_shape, False)), None


def store_e8m0_scales(destination: Tensor, scales: Tensor) -> None:
    """Copy the kernel's row-major scales into the destination that `prepare_outputs` returned."""
    if scales.dtype == torch.float32:  # powers of two or NaN, whose exponent field is the e8m0 value
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
    else:
        row_count, column_count = scales.shape
        scales = F.pad(scales, (0, -column_count % TILE_COLUMNS, 0, -row_count % TILE_ROWS))
    destination.copy_(scales.view(destination.shape))


@cache_if_eager
def get_scheme(dtype: torch.dtype, per: Any, amax_floor: float) -> Scheme:
    """Return the FP8 or INT8 scheme with float32 scales. `per` is as in `FP8`."""
    scheme = (
        make_dynamic_int8_scheme(per, amax_floor) if dtype == torch.int8 else FP8(per, dtype, amax_floor=amax_floor)
    )
    return replace_encoding(scheme, scale_rank=2)


@cache_if_eager
def _get_e8m0_scheme(dtype: torch.dtype, group_size: int | None, amax_floor: float) -> Scheme:
    """The kernels write e8m0 only for groups of 32. Other groups get the same scales in float32."""
    is_fp4 = dtype in FP4_DTYPES
    scheme: Scheme = FP8(group_size, E4M3 if is_fp4 else dtype, amax_floor=amax_floor, power_of_two=True)
    if is_fp4:
        fp4 = MXFP4().encoding
        scheme = replace_encoding(scheme, dtype=fp4.dtype, maximum=fp4.maximum, data_as_bytes=dtype == torch.uint8)
    if scheme.encoding.group == MX_GROUP_SIZE:
        scheme = replace_encoding(scheme, scale_dtype=E8M0, scale_as_bytes=True)
    return replace_encoding(scheme, scale_rank=2)


# By output dtype and amax floor. A dict lookup is faster than `get_scheme`'s cache.
PER_TOKEN_SCHEMES = {
    (dtype, amax_floor): get_scheme(dtype, None, amax_floor)
    for dtype in (E4M3, E4M3_FNUZ, torch.int8)
    for amax_floor in (0.0, AMAX_FLOOR)
}


def _view_scales(scales: Tensor, dtype: torch.dtype, shape: tuple[int, ...], column_major: bool) -> Tensor:
    """View the buffer as `shape`, which is `(*rows, groups)`.

    AITER ignores the buffer's shape and strides, so a dense buffer is addressed in memory order. A strided one
    is indexed through its strides, and must have the scales' shape.
    """
    if not column_major and scales.dtype is dtype and scales.shape == shape:
        return scales
    count, transposed_shape = math.prod(shape), (shape[-1], *shape[:-1])
    if column_major and not scales.is_contiguous() and (transposed := scales.movedim(-1, 0)).is_contiguous():
        scales = transposed
    if scales.is_contiguous():
        if scales.dtype is not dtype or scales.numel() != count:
            scales = view_prefix("scale", scales, count, dtype)
        return scales.view(transposed_shape).movedim(0, -1) if column_major else scales.view(shape)
    if scales.itemsize == dtype.itemsize:
        strided = scales.view(dtype)
        if strided.ndim == 1 and strided.shape[0] >= count:
            strided = strided[:count].view(transposed_shape if column_major else shape)
        if not column_major:
            return view_output("scale", strided, shape)
        if strided.shape == shape and strided.ndim > 1 and strided.stride(-2) == 1:
            return strided
        if strided.shape == transposed_shape:
            return strided.movedim(0, -1)
    raise ValueError(
        f"scale must be contiguous, or a {'column-major ' if column_major else ''}{dtype} tensor of shape {shape}, "
        f"got shape {tuple(scales.shape)}, strides {scales.stride()} and dtype {scales.dtype}"
    )


def _view_tiled_scales(scales: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return a view whose row-major order is that of the scale matrix, padded to whole tiles."""
    row_count, column_count = round_up(math.prod(shape[:-1]), TILE_ROWS), round_up(shape[-1], TILE_COLUMNS)
    flat = view_prefix("scale", scales, row_count * column_count, torch.uint8)
    # The byte of row i and column j is at [i // 32, j // 8, j % 4, i % 16, j % 8 // 4, i % 32 // 16].
    return flat.view(row_count // TILE_ROWS, column_count // TILE_COLUMNS, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
