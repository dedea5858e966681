"""Dtypes and number formats as integers, for Numba kernels."""

from typing import NamedTuple

import torch

from isonorm.core.formats import FORMATS
from isonorm.core.strides import RowView

ABSENT, FLOAT32, BFLOAT16, FLOAT16, BYTE, INT32, INT64 = range(7)
DTYPE_CODES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
DTYPE_CODES |= {torch.int32: INT32, torch.int64: INT64}


class FormatParams(NamedTuple):
    """The integer fields of a `NumberFormat`, which Numba can type."""

    bits: int
    mantissa_bits: int
    exponent_bias: int
    max_code: int
    nan_code: int

    @classmethod
    def from_dtype(cls, dtype: torch.dtype) -> "FormatParams":
        return cls(*(getattr(FORMATS[dtype], name) for name in cls._fields))


def get_dtype_code(view: RowView | None) -> int:
    return DTYPE_CODES.get(view.dtype, BYTE) if view else ABSENT
