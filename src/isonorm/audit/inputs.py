"""Test values made by integer arithmetic alone, so that they are the same on every machine."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

_MANTISSA_BITS = {torch.float32: 23, torch.bfloat16: 7, torch.float16: 10}


def make_typical_rows(shape: tuple[int, ...], dtype: torch.dtype, seed: int) -> Tensor:
    """Both signs, with magnitudes from 1/16 to 4."""
    return _rows(shape, dtype, seed, kinds=1)


def make_edge_case_rows(shape: tuple[int, ...], dtype: torch.dtype, seed: int) -> Tensor:
    """In every 16 rows, ordinary ones and then one of each kind that can break a norm."""
    return _rows(shape, dtype, seed, kinds=16)


def _rows(shape: tuple[int, ...], dtype: torch.dtype, seed: int, kinds: int) -> Tensor:
    noise = _noise(math.prod(shape), seed).reshape(-1, shape[-1])
    bits = np.empty(noise.shape, f"u{dtype.itemsize}")
    for kind in range(kinds):
        bits[kind::kinds] = _bits(kind, noise[kind::kinds], dtype)
    return torch.from_numpy(bits).view(dtype).view(shape)


def _bits(kind: int, noise: npt.NDArray[np.int64], dtype: torch.dtype) -> npt.NDArray[np.int64]:
    mantissa_bits, sign_bit = _MANTISSA_BITS[dtype], 8 * dtype.itemsize - 1
    top = (1 << (sign_bit - mantissa_bits)) - 1  # the exponent of infinity
    one = top // 2
    sign, spread, mantissa = noise & 1, (noise >> 1) & 0xFFFF, (noise >> 17) & ((1 << mantissa_bits) - 1)

    def pack(sign: Any, exponent: Any, mantissa: Any) -> npt.NDArray[np.int64]:
        return np.left_shift(sign, sign_bit) | np.left_shift(exponent, mantissa_bits) | mantissa

    usual = pack(sign, one - 4 + spread % 6, mantissa)
    width = noise.shape[-1]
    column = np.arange(width)
    by_kind = {
        4: lambda: pack(sign, top - 1 - spread % 3, mantissa),  # squares overflow
        5: lambda: pack(sign, one // 4 + spread % 3, mantissa),  # squares underflow
        6: lambda: pack(sign, 0, mantissa),  # subnormal
        7: lambda: pack(sign, spread % top, mantissa),  # the whole range
        8: lambda: pack(0, one + 3, mantissa),  # a mean of five deviations
        9: lambda: pack(0, one + 3, mantissa[:, :1] ^ (spread % 64 == 0)),  # constant but for a last bit
        10: lambda: pack(1, one + 3, mantissa[:, :1]),  # constant
        11: lambda: pack(sign, 0, 0),  # zeros of both signs
        12: lambda: np.where(column == 0, pack(sign, one + 13, mantissa), usual),  # an outlier
        13: lambda: np.where(column == width // 2, pack(sign, top, 0), usual),  # an infinity
        14: lambda: np.where(column == width - 1, pack(sign, top, mantissa | 1), usual),  # a NaN
    }
    return by_kind[kind]() if kind in by_kind else usual


def _noise(count: int, seed: int) -> npt.NDArray[np.int64]:
    """SplitMix64's output function, which unlike a library's generator cannot change with its version."""
    state = (np.arange(1, count + 1, dtype=np.uint64) + np.uint64(seed << 40)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state >> np.uint64(1)).astype(np.int64)
