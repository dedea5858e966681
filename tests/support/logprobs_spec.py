"""docs/logprobs.md, step by step in NumPy's float32. Both backends must give exactly these bits."""

import numpy as np
import torch

from support.spec import F32, evaluate_polynomial, fma

TILE_WIDTH, SEGMENT_TILES = 256, 16
ROUNDING_BIAS, EXP_SCALE = F32(12583103), F32(2.0**-64)
EXP2_SERIES = (0.0013264742, 0.009671518, 0.055507336, 0.24022242, 0.693147, 1.0)
LOG1P_SERIES = (
    -0.07621883, 0.12904574, -0.13243015, 0.14181805, -0.16609077, 0.20001975, -0.25001583, 0.33333325, -0.49999988,
)  # fmt: skip


def to_numpy(tensor):
    return tensor.detach().cpu().float().numpy()


def get_temperature(temperature, logits):
    """One value per row, as a column. NaN if it is out of range."""
    values = to_numpy(torch.as_tensor(temperature))
    values = values if values.ndim == logits.ndim else values[..., None]
    return np.where((values >= F32(1e-30)) & (values <= F32(1e30)), values, F32(np.nan))


def pad_columns(values, multiple, padding):
    widths = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % multiple)]
    return np.pad(values, widths, constant_values=padding)


def split_into_tiles(values, padding):
    """[..., segments, SEGMENT_TILES, TILE_WIDTH]."""
    padded = pad_columns(values, SEGMENT_TILES * TILE_WIDTH, padding)
    return padded.reshape(*values.shape[:-1], -1, SEGMENT_TILES, TILE_WIDTH)


def sum_halves(values):
    values = pad_columns(values, TILE_WIDTH, 0)
    while values.shape[-1] > 1:
        values = np.add(*np.split(values, 2, -1))
    return values


def compute_half_difference(x, max_logit):
    return fma(x, 0.5, max_logit * F32(-0.5))


def compute_exp_factors(x, max_logit, temperature):
    clamped = np.maximum(compute_half_difference(x, max_logit), temperature * F32(-66.19556))
    factor = F32(1) / temperature * F32(2.88539)
    exponent = fma(clamped, factor, ROUNDING_BIAS) - ROUNDING_BIAS
    power_of_2 = np.where(exponent > -191, np.ldexp(F32(1), np.nan_to_num(exponent).astype(np.int32) + 64), F32(0))
    return evaluate_polynomial(fma(clamped, factor, -exponent), *EXP2_SERIES), power_of_2


def compute_log1p(value):
    exponent = ((value + F32(1)).view(np.int32) - 0x3F3504F3) >> 23
    scale = np.ldexp(F32(1), -exponent)
    reduced = fma(value, scale, scale - F32(1))
    logarithm = fma(reduced * reduced, evaluate_polynomial(reduced, *LOG1P_SERIES), reduced)
    return fma(exponent, 0.693359375, fma(exponent, -0.00021219444, logarithm))


def compute_statistics(x, temperature):
    """Each row's maximum, and its softmax denominator minus one."""
    tiles = split_into_tiles(x, -np.inf)
    maxima, sums = tiles.max((-2, -1))[..., None], F32(0)
    for tile in np.moveaxis(tiles, -2, 0):
        sums = np.where(tile == maxima, sums, fma(*compute_exp_factors(tile, maxima, temperature[..., None]), sums))
    tail_sums = fma(sum_halves(sums)[..., 0], EXP_SCALE, (tiles == maxima[..., None]).sum((-2, -1)) - 1)

    maxima = maxima[..., 0]
    max_logit = maxima.max(-1, keepdims=True) + F32(0)
    weights = np.multiply(*compute_exp_factors(maxima, max_logit, temperature)) * EXP_SCALE
    total = sum_halves(np.where(maxima == max_logit, tail_sums, fma(tail_sums, weights, weights)))
    tail_sum = total + ((maxima == max_logit).sum(-1, keepdims=True) - 1).astype(F32)
    return max_logit, np.where(np.isfinite(max_logit), tail_sum, F32(np.nan))


@np.errstate(all="ignore")
def log_softmax(logits, temperature=1.0):
    x, temperature = to_numpy(logits), get_temperature(temperature, logits)
    max_logit, tail_sum = compute_statistics(x, temperature)
    return torch.from_numpy(
        fma(compute_half_difference(x, max_logit), F32(1) / temperature * F32(2), -compute_log1p(tail_sum))
    )


def token_logprobs(logits, token_ids, temperature=1.0):
    ids = token_ids.cpu().long().reshape(*logits.shape[:-1], -1)
    is_valid = (ids >= 0) & (ids < logits.shape[-1])
    logprobs = log_softmax(logits, temperature).gather(-1, ids * is_valid)
    return logprobs.where(is_valid, torch.where(ids == -100, 0.0, torch.nan)).reshape(token_ids.shape)


def scatter_token_gradients(token_ids, dy, shape):
    """The dense dy, each row's sum of dy, and whether each row has an id in range."""
    ids, dy = token_ids.cpu().numpy().reshape(*shape[:-1], -1), dy.reshape(*shape[:-1], -1)
    is_valid = (ids >= 0) & (ids < shape[-1])
    dense, dy_sum = np.zeros(shape, F32), F32(0)
    for k in range(ids.shape[-1]):
        token_dy = np.where(is_valid[..., k], dy[..., k], F32(0))[..., None]
        dense += np.where(np.arange(shape[-1]) == ids[..., k, None], token_dy, F32(0))
        dy_sum = dy_sum + token_dy
    return dense, dy_sum, is_valid.any(-1, keepdims=True)


@np.errstate(all="ignore")
def compute_logit_gradients(logits, dy, token_ids=None, temperature=1.0):
    x, dy, temperature = to_numpy(logits), to_numpy(dy), get_temperature(temperature, logits)
    if token_ids is None:
        segment_sums = sum_halves(sum(np.moveaxis(split_into_tiles(dy, 0), -2, 0)))
        dy_sum, has_gradient = sum_halves(segment_sums[..., 0]), True
    else:
        dy, dy_sum, has_gradient = scatter_token_gradients(token_ids, dy, x.shape)
    max_logit, tail_sum = compute_statistics(x, temperature)
    max_probability = F32(1) / (tail_sum + F32(1))
    probabilities = np.multiply(*compute_exp_factors(x, max_logit, temperature)) * (max_probability * EXP_SCALE)
    dominant = fma(tail_sum * max_probability, dy_sum, dy - dy_sum)
    gradients = np.where((x == max_logit) & (tail_sum < 1), dominant, fma(probabilities, -dy_sum, dy))
    return torch.from_numpy(np.where(has_gradient, gradients * (F32(1) / temperature), F32(0))).to(logits.dtype)
