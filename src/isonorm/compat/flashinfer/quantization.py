"""FlashInfer's FP4 and MXFP8 quantizers, standalone and fused with RMSNorm."""

import enum
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import isonorm
from isonorm import Quantized, Scheme
from isonorm.compat.buffers import trim_swizzled_scales
from isonorm.compat.quant_schemes import (
    NVFP4_ENCODINGS,
    bind_global_scale,
    cache_if_eager,
    get_mx_scheme,
    raise_unsupported,
)
from isonorm.core.formats import E2M1, E4M3, unswizzle_scales
from isonorm.core.int_math import round_up

_UNSUPPORTED_8X4_REASON = "the 8 x 4 scale layout is not implemented"
_GLOBAL_SCALE_REASON = "NVFP4 has one global scale"
_SCALE_FORMATS = {16: "e4m3", 32: "ue8m0"}
_BLOCK_SIZE_REASON = "e4m3 scales are for blocks of 16, and ue8m0 for 32"


class SfLayout(enum.IntEnum):
    """FlashInfer's scale factor layouts. `layout_8x4` is not supported."""

    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


def rmsnorm_fp4quant(
    input: Tensor,
    weight: Tensor,
    y_fp4: Tensor | None = None,
    block_scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    eps: float = 1e-6,
    block_size: int = 16,
    scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False,
    enable_pdl: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the RMSNorm of `input` as packed FP4 and block scales: NVFP4, or MXFP4 with `block_size=32`."""
    quant, out = _prepare_fp4_outputs(
        input, y_fp4, block_scale, global_scale, block_size, scale_format, is_sf_swizzled_layout
    )
    y = isonorm.rms_norm(input, weight, eps, quant=quant, round_before_quant=False, out=out)
    return y.data, y.scale if block_scale is None else block_scale


def add_rmsnorm_fp4quant(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    y_fp4: Tensor | None = None,
    block_scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    eps: float = 1e-6,
    block_size: int = 16,
    scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False,
    output_both_sf_layouts: bool = False,
    block_scale_unswizzled: Tensor | None = None,
    enable_pdl: bool | None = None,
    y_out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """As `rmsnorm_fp4quant`, on `input + residual`, which overwrites `residual`.

    With `output_both_sf_layouts`, the swizzled scales are followed by the row-major ones.
    """
    swizzled = is_sf_swizzled_layout or output_both_sf_layouts
    quant, out = _prepare_fp4_outputs(input, y_fp4, block_scale, global_scale, block_size, scale_format, swizzled)
    if output_both_sf_layouts:
        shape = (*input.shape[:-1], input.size(-1) // block_size)
        if block_scale_unswizzled is not None:  # an invalid buffer raises here, before `residual` is written
            unswizzled_out = block_scale_unswizzled.view(torch.uint8).view(shape)
    y, _ = isonorm.add_rms_norm(
        input,
        residual,
        weight,
        eps,
        quant=quant,
        round_before_quant=False,
        out=out,
        unquantized_out=y_out,
        residual_out=residual,
    )
    block_scale = y.scale if block_scale is None else block_scale
    if not output_both_sf_layouts:
        return y.data, block_scale
    row_major_scales = unswizzle_scales(y.scale.view(torch.uint8), math.prod(shape[:-1]), shape[-1]).reshape(shape)
    if block_scale_unswizzled is None:
        return y.data, block_scale, row_major_scales.contiguous().view(y.scale.dtype)
    unswizzled_out.copy_(row_major_scales)
    return y.data, block_scale, block_scale_unswizzled


def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    nvfp4_4over6: Any = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return uint8 FP4 data and scales: NVFP4, or MXFP4 with `sf_use_ue8m0`.

    A column-major input is quantized along its columns.
    """
    if is_sf_8x4_layout and is_sf_swizzled_layout:
        raise_unsupported("is_sf_8x4_layout", is_sf_8x4_layout, _UNSUPPORTED_8X4_REASON)
    if nvfp4_4over6 is not None:
        raise_unsupported("nvfp4_4over6", nvfp4_4over6, "a block's scale always maps its amax to 6")
    if is_global_scale_inversed and global_scale is not None:
        global_scale = global_scale.reciprocal()
    if sf_vec_size != (32 if sf_use_ue8m0 else 16):
        raise_unsupported("sf_vec_size", sf_vec_size, _BLOCK_SIZE_REASON)
    if sf_use_ue8m0:
        quant = get_mx_scheme(torch.uint8, is_sf_swizzled_layout, 2)
    else:
        encoding = NVFP4_ENCODINGS[is_sf_swizzled_layout, True, True, 2]
        quant = _get_unscaled_scheme(encoding) if global_scale is None else bind_global_scale(encoding, global_scale)
    if not input.is_contiguous() and input.ndim > 1 and input.stride(-2) == 1:
        result = isonorm.quantize(input.mT, quant)
        return result.data.mT, result.scale.mT
    result = isonorm.quantize(input, quant)
    return result.data, result.scale


def nvfp4_quantize(
    a: Tensor,
    a_global_sf: Tensor,
    sfLayout: int = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    per_token_activation: bool = False,
    expanded_idx_to_permuted_idx: Tensor | None = None,
    out_scale: Tensor | None = None,
    nvfp4_4over6: Any = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `fp4_quantize` for NVFP4, with the scales in `sfLayout`."""
    if do_shuffle:
        raise_unsupported("do_shuffle", do_shuffle, "rows are never reordered")
    if per_token_activation:
        raise_unsupported("per_token_activation", per_token_activation, _GLOBAL_SCALE_REASON)
    if expanded_idx_to_permuted_idx is not None:
        raise_unsupported("expanded_idx_to_permuted_idx", expanded_idx_to_permuted_idx, _GLOBAL_SCALE_REASON)
    if out_scale is not None:
        raise_unsupported("out_scale", out_scale, _GLOBAL_SCALE_REASON)
    return fp4_quantize(a, a_global_sf, sf_vec_size, False, _is_swizzled(sfLayout), nvfp4_4over6=nvfp4_4over6)


def mxfp4_quantize(
    a: Tensor,
    backend: str = "auto",
    enable_pdl: bool | None = None,
    sfLayout: int = SfLayout.layout_128x4,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `fp4_quantize` for MXFP4, with the scales in `sfLayout`."""
    return fp4_quantize(a, None, 32, True, _is_swizzled(sfLayout))


def mxfp8_quantize(
    input: Tensor,
    is_sf_swizzled_layout: bool = True,
    alignment: int = 32,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    sf_swizzle_layout: int | None = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return e4m3 data and flat uint8 scales, for `input` zero-padded to a multiple of `alignment` columns."""
    swizzled = is_sf_swizzled_layout if sf_swizzle_layout is None else _is_swizzled(sf_swizzle_layout)
    if alignment != 32 and (width := input.size(-1)) % alignment:
        input = F.pad(input, (0, round_up(width, alignment) - width))
    result = isonorm.quantize(input, get_mx_scheme(E4M3, swizzled, 1))
    return result.data, result.scale


def _is_swizzled(layout: int) -> bool:
    if layout not in (0, 2):
        raise_unsupported("the scale layout", layout, _UNSUPPORTED_8X4_REASON)
    return layout == 0


def _prepare_fp4_outputs(
    x: Tensor,
    quantized_data: Any,
    scale: Any,
    global_scale: Any,
    block_size: int,
    scale_format: str | None,
    swizzled: bool,
) -> tuple[Scheme, Quantized | None]:
    if block_size not in _SCALE_FORMATS or (scale_format is not None and scale_format != _SCALE_FORMATS[block_size]):
        raise_unsupported("block_size", block_size, _BLOCK_SIZE_REASON)
    if swizzled and scale is not None:
        scale = trim_swizzled_scales("block_scale", scale, x.shape, block_size)
    out = None if quantized_data is None and scale is None else Quantized(quantized_data, scale)
    data_as_bytes, scale_rank = quantized_data is not None and quantized_data.dtype is torch.uint8, 1 if swizzled else 0
    if block_size == 32:
        return get_mx_scheme(torch.uint8 if data_as_bytes else E2M1, swizzled, scale_rank), out
    encoding = NVFP4_ENCODINGS[swizzled, data_as_bytes, scale is not None and scale.dtype is torch.uint8, scale_rank]
    return _get_unscaled_scheme(encoding) if global_scale is None else bind_global_scale(encoding, global_scale), out


@cache_if_eager
def _get_unscaled_scheme(encoding: Any) -> Scheme:
    return bind_global_scale(encoding, 1.0)
