"""Kernels with one fault each, which the audit must detect."""

import ctypes
import os
import time

import torch

from isonorm import Quantized

E4M3 = torch.float8_e4m3fn


def rms_norm(x, weight, eps):
    """The correct kernel, on which the faulty ones are based."""
    h = x.double().contiguous()
    return (h / (h.square().mean(-1, keepdim=True) + eps).sqrt() * weight).to(x.dtype)


def batch_dependent_reduction(x, weight, eps):
    squares = x.float().square()
    total = squares.cumsum(-1)[:, -1:] if len(x) > 256 else squares.sum(-1, keepdim=True)
    return (x * torch.rsqrt(total / x.shape[-1] + eps) * weight).to(x.dtype)


def int32_offset_overflow(x, weight, eps):
    """Read row 0 in place of any row whose int32 offset overflows."""
    offsets = (torch.arange(len(x)) * x.stride(0)).int()
    return rms_norm(x[torch.arange(len(x)) * (offsets >= 0)], weight, eps)


def mean_of_squares(x, weight, bias, eps):
    h = x.float()
    mean = h.mean(-1, keepdim=True)
    return ((h - mean) * torch.rsqrt(h.square().mean(-1, keepdim=True) - mean * mean + eps) * weight + bias).to(x.dtype)


def quantize_per_token(x, scale_dtype=torch.float32):
    scale = (x.float().abs().amax(-1, keepdim=True).clamp_min(1e-12) / 448).to(scale_dtype).float()
    return Quantized((x / scale).clamp(-448, 448).to(E4M3), scale)


def bfloat16_scale(x):
    return quantize_per_token(x, torch.bfloat16)


def unwritten_padding(x, rows):
    rows, unpadded = max(rows, len(x)), quantize_per_token(x)
    padded = Quantized(torch.empty(rows, x.shape[1], dtype=E4M3), torch.empty(rows, 1))
    padded.data[: len(x)], padded.scale[: len(x)] = unpadded.data, unpadded.scale
    return padded


def out_of_bounds_write(out, x, weight, eps):
    out.copy_(rms_norm(x, weight, eps))
    out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()


def mutates_input(x, weight, eps):
    return x.copy_(rms_norm(x, weight, eps))


def requires_alignment(x, weight, eps):
    if x.data_ptr() % 16:
        raise ValueError("[bold]x[/bold] is misaligned")
    return rms_norm(x, weight, eps)


def crashes_or_hangs(x, weight, eps):
    print("noise")
    if not len(x):
        time.sleep(600)
    if x.shape[-1] == 1076:
        ctypes.string_at(0)
    if x.stride(-1) != 1:
        os._exit(3)
    return rms_norm(x, weight, eps)
