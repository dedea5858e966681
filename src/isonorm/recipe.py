"""`Encoding` and `Rotation`. Pickled schemes and `Rope` objects name this module, so they cannot move."""

import math
from typing import NamedTuple

import torch

from isonorm.core.formats import FORMATS


class Encoding(NamedTuple):
    """The non-tensor parameters of a quantization scheme. Pickled by position: append new fields, with defaults."""

    dtype: torch.dtype
    maximum: float  # quantized values saturate at this magnitude
    # Scale granularity: "token", "group", "block" or "tensor" for a dynamic scale, or "static".
    # NVFP4 always has group scales; there, this describes the global scale.
    per: str
    group: int = 0  # columns per scale; 0 if the scales are not per group or block
    scale_dtype: torch.dtype = torch.float32
    layout: str = "rows"  # scale layout: "rows", "columns", "unpadded columns" or "swizzled"
    constant: float = 0.0  # a static scale passed as a number; 0 if there is none
    amax_bound: float = 0.0  # 0 if it is absent or a tensor
    power_of_two: bool = False
    pad_rows: int = 0
    amax_floor: float = 0.0
    # Other libraries return the same bytes in other dtypes and shapes. Allocating those is cheaper than a view.
    data_as_bytes: bool = False
    scale_as_bytes: bool = False
    scale_rank: int = 0  # flatten the scales to this rank, 1 or 2; 0 keeps their shape
    scale_rounding: str = "up"  # of a power-of-two scale; one of SCALE_ROUNDINGS

    @property
    def scale_divisor(self) -> float:
        """The float32 D for which a power-of-two scale is `amax / D`, rounded up to a power of two.

        Each rounding doubles the scale at one significand of the amax, so D is the largest amax with a scale of 1.
        """
        if self.scale_rounding == "up":
            return self.maximum
        threshold = 2.0 - (2.0 ** -(FORMATS[self.dtype].mantissa_bits + 1) if self.scale_rounding == "even" else 0.0)
        return math.ldexp(threshold - 2.0**-23, math.frexp(self.maximum)[1] - 1)

    @property
    def has_global_scale(self) -> bool:
        return self.scale_dtype == torch.float8_e4m3fn

    @property
    def is_flat(self) -> bool:
        """Whether the scales are addressed by flat row index instead of by strides."""
        return self.layout == "swizzled" or self.per == "block"

    @property
    def spans_rows(self) -> bool:
        """Whether a scale depends on several rows, which requires an amax pass before quantization."""
        return self.per in ("tensor", "block")


class Rotation(NamedTuple):
    """The non-tensor parameters of a `Rope`. Pickled by position: append new fields, with defaults."""

    interleaved: bool
    per_column: bool  # the tables have one entry per column instead of one per pair
    head_size: int  # 0 if the row is one head
    round_before: bool  # round a fused norm's result to the output dtype before rotating it
