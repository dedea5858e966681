"""The quantizers of docs/arithmetic.md in NumPy's float32, with ml_dtypes' conversions. It imports no isonorm code."""

import functools
import math

import ml_dtypes
import numpy as np
import torch

F32 = np.float32
CODE_DTYPES = {
    torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn,
    torch.float8_e5m2: ml_dtypes.float8_e5m2,
    torch.float8_e4m3fnuz: ml_dtypes.float8_e4m3fnuz,
    torch.float4_e2m1fn_x2: ml_dtypes.float4_e2m1fn,
}
NAN_CODES = {torch.float8_e4m3fnuz: 0x80, torch.float4_e2m1fn_x2: 0}


def get_max_value(dtype):
    return F32(127 if dtype == torch.int8 else ml_dtypes.finfo(CODE_DTYPES[dtype]).max)


@np.errstate(all="ignore")
def encode(values, dtype, maximum=None):
    """Round `values` to `dtype` with saturation, and return the bytes."""
    if dtype == torch.int8:
        return np.rint(np.nan_to_num(values).clip(-128, 127)).astype(np.int8).view(np.uint8)
    maximum = F32(maximum or get_max_value(dtype))
    data = values.clip(-maximum, maximum).astype(CODE_DTYPES[dtype]).view(np.uint8)
    data = np.where(np.isnan(values), np.uint8(NAN_CODES.get(dtype, 0x7F)), data)
    return data[..., 0::2] | data[..., 1::2] << 4 if dtype == torch.float4_e2m1fn_x2 else data


def compute_dynamic_scale(amax, maximum, amax_bound=None, amax_floor=0, power_of_two=False):
    bounded = np.maximum(np.minimum(amax, F32(amax_bound or np.inf)), F32(amax_floor))
    scale = np.maximum(bounded / F32(maximum), F32(2.0**-126))
    if power_of_two:
        scale = np.exp2(np.ceil(np.log2(scale.astype(np.float64)))).astype(F32)
    return np.where(np.isfinite(amax), scale, F32(np.nan))


def compute_group_amax(values, group_size):
    return np.abs(values).reshape(*values.shape[:-1], values.shape[-1] // group_size, group_size).max(-1)


def mask_nonfinite(values):
    return np.where(np.isfinite(values), np.abs(values), F32(0))


def swizzle(scales):
    scales = scales.reshape(-1, scales.shape[-1])
    i, j = np.indices(scales.shape)
    column_tile_count = math.ceil(scales.shape[1] / 4)
    stored = np.zeros((math.ceil(len(scales) / 128) * 128, 4 * column_tile_count), np.uint8)
    stored.reshape(-1)[(i // 128 * column_tile_count + j // 4) * 512 + i % 32 * 16 + i % 128 // 32 * 4 + j % 4] = scales
    return stored


def quantize_fp8(
    values,
    per="token",
    dtype=torch.float8_e4m3fn,
    scale=None,
    maximum=None,
    column_major=False,
    pad_rows=0,
    **scale_options,
):
    compute_scale = functools.partial(compute_dynamic_scale, maximum=maximum or get_max_value(dtype), **scale_options)
    width = values.shape[-1]
    if scale is not None:
        expanded_scale = scale = np.asarray(scale, F32)
    elif per == "tensor":
        expanded_scale = scale = compute_scale(mask_nonfinite(values).max())
    elif per == (128, 128):
        row_amax = compute_group_amax(mask_nonfinite(values), 128)
        scale = compute_scale(np.maximum.reduceat(row_amax, np.arange(0, values.shape[-2], 128), -2))
        expanded_scale = scale.repeat(128, -2).repeat(128, -1)[..., : values.shape[-2], :]
    else:
        scale = compute_scale(compute_group_amax(values, width if per == "token" else per))
        expanded_scale = scale.repeat(width // scale.shape[-1], -1)
    data = encode(values * (1 / expanded_scale), dtype, maximum)
    if pad_rows > len(values):
        padding = [(0, pad_rows - len(values)), (0, 0)]
        data = np.pad(data, padding)
        per_token = (
            scale.ndim == 2
            and len(scale) == len(values)
            and (len(values) > 1 or expanded_scale is not scale or scale.size == 1)
        )
        scale = np.pad(scale, padding, constant_values=1) if per_token else scale
    return data, scale


def quantize_int8(values, scale=None, smooth=None, **options):
    return quantize_fp8(values if smooth is None else values * smooth, dtype=torch.int8, scale=scale, **options)


def quantize_nvfp4(values, global_scale, swizzled=True):
    if isinstance(global_scale, str):
        global_scale = F32(448 * 6) / np.maximum(mask_nonfinite(values).max(), F32(2.0**-106))
    global_scale, amax = np.asarray(global_scale, F32).reshape(()), compute_group_amax(values, 16)
    stored = encode(np.where(np.isfinite(amax), amax * global_scale * F32(1 / 6), F32(np.nan)), torch.float8_e4m3fn)
    scale = stored.view(ml_dtypes.float8_e4m3fn).astype(F32)
    factor = np.where(scale == 0, F32(0), global_scale / scale)
    data = encode(values * factor.repeat(16, -1), torch.float4_e2m1fn_x2)
    return data, swizzle(stored) if swizzled else stored, global_scale


def compute_exponent_scale(amax, dtype, scale_rounding):
    """The power of two that maps the exponent of the amax, after any rounding, to the format's largest exponent."""
    info = ml_dtypes.finfo(CODE_DTYPES[dtype])
    fraction, exponent = np.frexp(amax.astype(np.float64))
    if scale_rounding == "even":
        steps = 2 ** (info.nmant + 1)
        exponent = exponent + (np.rint(fraction * steps) == steps)
    exponent = np.where(amax == 0, -126, np.maximum(exponent - np.frexp(get_max_value(dtype))[1], -126))
    return np.where(np.isfinite(amax), np.ldexp(F32(1), exponent), F32(np.nan))


def quantize_mxfp8(values, dtype=torch.float8_e4m3fn, swizzled=True, scale_rounding="up", per=32, amax_floor=0):
    """`per` and `amax_floor` are for AITER's variants, and are not options of the public scheme."""
    if scale_rounding == "up":
        data, scale = quantize_fp8(values, per, dtype, power_of_two=True, amax_floor=amax_floor)
    else:
        scale = compute_exponent_scale(compute_group_amax(values, per), dtype, scale_rounding)
        data = encode(values * (1 / scale).repeat(per, -1), dtype)
    stored = scale.astype(ml_dtypes.float8_e8m0fnu).view(np.uint8)
    return data, swizzle(stored) if swizzled else stored


def quantize_mxfp4(values, **options):
    return quantize_mxfp8(values, torch.float4_e2m1fn_x2, **options)


@np.errstate(all="ignore")
def quantize(y, scheme, **options):
    """Return the data, scales and any global scale of `isonorm.<scheme>(**options)`, with one-byte dtypes as uint8."""
    options = {
        name: value.cpu().float().numpy() if torch.is_tensor(value) else value for name, value in options.items()
    }
    parts = globals()[f"quantize_{scheme.lower()}"](y.cpu().float().numpy(), **options)
    assert all(part.dtype in (F32, np.uint8) for part in parts)
    return tuple(torch.from_numpy(np.array(part)) for part in parts)
