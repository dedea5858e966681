"""docs/arithmetic.md, step by step in NumPy's float32. Both backends must match it bitwise."""

import functools
import math

import ml_dtypes
import numpy as np
import torch

F32 = np.float32
NUMPY_DTYPES = {torch.float32: F32, torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16}
# The tile width, by the maximum row width that uses it.
TILE_WIDTHS = {64: 32, 128: 64, 256: 128, 1024: 256, 2048: 512, 8192: 1024, 16384: 2048, 32768: 4096, 2**20: 8192}
GRADIENT_TILE_WIDTHS = TILE_WIDTHS | {4096: 1024, 8192: 2048}


def round_to_dtype(values, dtype):
    return values.astype(NUMPY_DTYPES[dtype]).astype(F32)


def pad_columns(values, multiple):
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % multiple)])


def reduce_pairwise(values):
    while values.shape[-1] > 1:
        values = pad_columns(values, 2)
        values = values[..., 0::2] + values[..., 1::2]
    return values[..., 0]


def compute_mean(rows, tile_widths=TILE_WIDTHS):
    width = rows.shape[-1]
    tile_width = tile_widths[min(limit for limit in tile_widths if width <= limit)]
    tiles = pad_columns(rows, tile_width).reshape(*rows.shape[:-1], math.ceil(width / tile_width), tile_width)
    segments = [sum(np.moveaxis(tiles[..., start : start + 16, :], -2, 0)) for start in range(0, tiles.shape[-2], 16)]
    total = reduce_pairwise(np.stack([reduce_pairwise(segment) for segment in segments], -1))
    return ((total + F32(0)) * F32(1 / width))[..., None]


def compute_moments(rows, subtract_mean):
    mean = compute_mean(rows) if subtract_mean else F32(0)
    centered = rows - mean
    return mean, centered, compute_mean(centered * centered)


def normalize(h, subtract_mean, eps):
    """Return the normalized rows, their rstd, and the rescale fallback's scale (1 for a row that does not take it)."""
    mean, centered, variance = compute_moments(h, subtract_mean)
    var_plus_eps = variance + eps
    is_reliable = (var_plus_eps >= 2.0**-100) & (var_plus_eps < np.inf) & ((mean * mean < 16 * variance) | (mean == 0))

    amax_bits = np.abs(h).view(np.int32).max(-1, keepdims=True)
    exponent = np.maximum((amax_bits >> 23) - 127, ((np.abs(eps).view(np.int32) >> 23) - 127) // 2)
    scale = np.ldexp(F32(1), 40 - exponent)
    scaled = h * scale
    if subtract_mean:
        scaled = scaled - (scaled[..., :1] + compute_mean(scaled - scaled[..., :1]))
    _, fallback_centered, variance = compute_moments(scaled, subtract_mean)
    fallback_var_plus_eps = variance + eps * scale * scale
    fallback_var_plus_eps[fallback_var_plus_eps == 0] = 1
    rstd = 1 / np.sqrt(np.where(is_reliable, var_plus_eps, fallback_var_plus_eps))
    return np.where(is_reliable, centered, fallback_centered) * rstd, rstd, np.where(is_reliable, 1, scale)


@np.errstate(all="ignore")
def fma(a, b, c):
    """Fused multiply-add. The float64 sum is rounded to odd, which avoids double rounding at a float32 tie."""
    a, b, c = (np.asarray(v, F32).astype(np.float64) for v in (a, b, c))
    total = a * b + c
    part = total - c
    error = (a * b - part) + (c - (total - part))
    even = (total.view(np.int64) & 1 == 0) & (abs(error) > 0)
    return np.where(even, np.nextafter(total, error * np.inf), total).astype(F32)


def evaluate_polynomial(v, *series):
    return functools.reduce(lambda total, coefficient: fma(total, v, coefficient), series)


def compute_scaled_exp(t):
    t = np.fmax(t, F32(-110))
    n = fma(t, 1.442695, 12583103) - F32(12583103)
    r = fma(n, 0.00021219444, fma(n, -0.693359375, t))
    return np.ldexp(
        evaluate_polynomial(r, 0.008290289, 0.04189812, 0.16667637, 0.49999148, 0.9999997, 1), n.astype(int) + 64
    )


def compute_tail_ratio(v):
    t = 1 / fma(abs(v), 0.3125, 1)
    series = [0.03538053, -0.13602999, 0.14076672, -0.0049175033, 0.105621055, 0.10960266, 0.12491508, 0.12466154]
    return evaluate_polynomial(t, *series) * t


def compute_odds(function, v):
    return compute_scaled_exp(
        -abs(v if function == "silu_mul" else evaluate_polynomial(v * v, 0.07135481, 1.5957692) * v)
    )


def compute_reciprocal(d):
    estimate = evaluate_polynomial(d, 0.32323232, -1.4545455, 2.121212)
    for _ in range(2):
        estimate = fma(estimate, fma(-d, estimate, 1), estimate)
    return estimate


def compute_activation_grad(function, v, approximate):
    v, exp_scale = np.clip(v, -110, 110), F32(2**-64)
    if function == "gelu_mul" and approximate == "none":
        gaussian = compute_scaled_exp(v * v * F32(-0.5)) * exp_scale
        tail, density = gaussian * compute_tail_ratio(v), gaussian * F32(0.3989423)
    else:
        e = compute_odds(function, v) * exp_scale
        tail = e * compute_reciprocal(e + 1)
        density = (
            tail
            * compute_reciprocal(e + 1)
            * (1 if function == "silu_mul" else evaluate_polynomial(v * v, 0.21406443, 1.5957692))
        )
    return fma(v, density, np.where(v < 0, tail, 1 - tail))


def to_float32_array(tensor):
    return tensor.detach().cpu().float().numpy()


def to_tensor(values, dtype):
    assert values.dtype == F32
    return torch.from_numpy(round_to_dtype(values, dtype)).to(dtype)


@np.errstate(all="ignore")
def apply_rotary(x, cos, sin, positions=None, *, interleaved=False, per_column=False, head_size=None, out_dtype=None):
    """Return the expected result of `isonorm.rotary(x, Rope(...))`."""
    y, cos, sin = (
        to_float32_array(x).reshape(*x.shape[:-1], -1, head_size or x.shape[-1]).copy(),
        to_float32_array(cos),
        to_float32_array(sin),
    )
    if positions is not None:
        in_range = ((positions >= 0) & (positions < len(cos))).cpu().numpy()
        cos, sin = (np.where(in_range[..., None], t[positions.cpu().numpy() * in_range], np.nan) for t in (cos, sin))
    pair_count, cos, sin = cos.shape[-1] // (2 if per_column else 1), cos[..., None, :], sin[..., None, :]
    i = np.arange(pair_count) * (2 if interleaved else 1)
    j = i + (1 if interleaved else pair_count)
    (m, n), a, b = (i, j) if per_column else (np.arange(pair_count),) * 2, y[..., i], y[..., j]
    y[..., i], y[..., j] = a * cos[..., m] - b * sin[..., m], b * cos[..., n] + a * sin[..., n]
    return to_tensor(y.reshape(x.shape), out_dtype or x.dtype)


@np.errstate(all="ignore")
def compute_input_gradient(function, x, dy, *, eps=None, approximate="none", weight_offset=0.0, dh=None, **tensors):
    """Return the gradient with respect to x. For a residual norm, pass h as x."""
    g, weight = to_float32_array(dy), tensors.get("weight", tensors.get("up"))
    if "mod_scale" in tensors:
        g = g * (1 + to_float32_array(tensors["mod_scale"]))
    if weight is not None:
        g = g * (to_float32_array(weight) + F32(weight_offset) if weight_offset else to_float32_array(weight))
    if function.endswith("mul"):
        return to_tensor(g * compute_activation_grad(function, to_float32_array(x), approximate), x.dtype)
    subtract_mean = "layer" in function
    x_hat, rstd, scale = normalize(
        np.ascontiguousarray(to_float32_array(x)), subtract_mean, get_default_eps(subtract_mean, eps)
    )
    mean, projection = (compute_mean(terms, GRADIENT_TILE_WIDTHS) for terms in (g, g * x_hat))
    g = ((g - mean if subtract_mean else g) - x_hat * projection) * rstd * scale
    return to_tensor(g if dh is None else g + to_float32_array(dh), x.dtype)


def get_default_eps(subtract_mean, eps):
    return F32((1e-5 if subtract_mean else 1e-6) if eps is None else eps)


@np.errstate(all="ignore")
def apply_activation(function, x, up=None, *, approximate="none", round_before_mul=False, out_dtype=None):
    """Return the expected result of `isonorm.silu_mul` or `isonorm.gelu_mul`."""
    v, exp_scale = x.cpu().float().numpy(), F32(2**-64)
    if function == "gelu_mul" and approximate == "none":
        tail = compute_scaled_exp(v * v * F32(-0.5)) * compute_tail_ratio(v)
        y = np.where(v < 0, np.maximum(v, -110) * tail * exp_scale, v * fma(tail, -exp_scale, 1))
    else:
        tail = compute_odds(function, v)
        y = np.where(v < 0, np.maximum(v, -110) * tail * exp_scale, v) * compute_reciprocal(fma(tail, exp_scale, 1))
    y = round_to_dtype(y, x.dtype) if round_before_mul else y
    y = y if up is None else y * up.cpu().float().numpy()
    return to_tensor(y, out_dtype or x.dtype)


@np.errstate(all="ignore")
def evaluate(function, x, *, eps=None, weight_offset=0.0, round_before_weight=False, out_dtype=None, **tensors):
    """Return the expected result of `isonorm.<function>`, or of the function of that name in `audit.digests`."""
    if function == "rotate":
        return apply_rotary(x, **tensors)
    if function == "gradient":
        return compute_input_gradient(tensors.pop("of"), x, tensors.pop("dy").expand_as(x), **tensors)
    if function.endswith("mul"):
        return apply_activation(function, x, out_dtype=out_dtype, **tensors)
    subtract_mean, round_sum = "layer" in function, tensors.pop("round_sum", True)
    operands = {name: to_float32_array(tensor) for name, tensor in {"x": x, **tensors}.items()}
    for name in ("gate", "mod_scale", "mod_shift"):
        if f"{name}_bias" in operands:
            operands[name] = operands[name] + operands[f"{name}_bias"]
    h = operands["x"] * operands["gate"] if "gate" in operands else operands["x"]
    if "residual" in operands:
        h = round_to_dtype(h + operands["residual"], tensors["residual"].dtype if round_sum else torch.float32)
    y = normalize(np.ascontiguousarray(h), subtract_mean, get_default_eps(subtract_mean, eps))[0]
    if round_before_weight:
        y = round_to_dtype(y, x.dtype if round_before_weight is True else round_before_weight)
    if "weight" in operands:
        y = y * (operands["weight"] + F32(weight_offset) if weight_offset else operands["weight"])
    if "bias" in operands:
        y = y + operands["bias"]
    if "mod_scale" in operands:
        y = y * (1 + operands["mod_scale"])
    if "mod_shift" in operands:
        y = y + operands["mod_shift"]
    y = to_tensor(y, out_dtype or x.dtype)
    return (y, to_tensor(h, tensors["residual"].dtype)) if "residual" in operands else y
