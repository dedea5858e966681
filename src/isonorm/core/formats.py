"""Number formats of quantized data and scales, and the swizzled scale layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from isonorm.core.int_math import round_up

E4M3, E5M2, E4M3_FNUZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
E2M1, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu


@dataclass(frozen=True)
class NumberFormat:
    """A quantized element format. Floats have a sign bit, an exponent and a mantissa, and support subnormals."""

    name: str
    bits: int
    max_value: float
    mantissa_bits: int = 0  # 0 for an integer format
    exponent_bias: int = 0
    max_code: int = 0x7F
    nan_code: int = 0  # the encoding of a NaN input, even if the format does not decode it as NaN


FORMATS = {
    E4M3: NumberFormat("e4m3", 8, 448.0, mantissa_bits=3, exponent_bias=7, max_code=0x7E, nan_code=0x7F),
    E5M2: NumberFormat("e5m2", 8, 57344.0, mantissa_bits=2, exponent_bias=15, max_code=0x7B, nan_code=0x7F),
    E4M3_FNUZ: NumberFormat("e4m3fnuz", 8, 240.0, mantissa_bits=3, exponent_bias=8, max_code=0x7F, nan_code=0x80),
    E2M1: NumberFormat("e2m1", 4, 6.0, mantissa_bits=1, exponent_bias=1, max_code=7),
    torch.int8: NumberFormat("int8", 8, 127.0),
}

SCALE_BLOCK_SIZE = 128  # rows and columns per scale of a block-scaled weight
SCALE_GROUP_SIZES = {E4M3: 16, E8M0: 32}  # columns per one-byte scale, by scale dtype: NVFP4 and MX

# Swizzled scales are stored in tiles of 128 rows and 4 columns. In a tile, rows that are 32 apart are adjacent.
SWIZZLE_ROWS, SWIZZLE_COLUMNS, SWIZZLE_PERIOD = 128, 4, 32


def get_packing_factor(dtype: torch.dtype) -> int:
    """Return the number of values per element of `dtype`."""
    return 2 if dtype == E2M1 else 1


def get_swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    """Return the shape of the swizzled buffer for `[rows, columns]` scales: both padded to whole tiles."""
    return round_up(rows, SWIZZLE_ROWS), round_up(columns, SWIZZLE_COLUMNS)


def unswizzle_scales(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Convert a swizzled buffer to row-major `[rows, columns]` scales, without the padding."""
    padded_rows, padded_columns = get_swizzled_shape(rows, columns)
    tiles = scales.reshape(
        padded_rows // SWIZZLE_ROWS,
        padded_columns // SWIZZLE_COLUMNS,
        SWIZZLE_PERIOD,
        SWIZZLE_ROWS // SWIZZLE_PERIOD,
        SWIZZLE_COLUMNS,
    )
    return tiles.transpose(1, 3).reshape(padded_rows, padded_columns)[:rows, :columns]
