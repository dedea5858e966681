"""The parameters, operands and memory layout of a GEMM, as the back ends receive them."""

import math
from typing import NamedTuple

import torch

from isonorm.core.formats import E4M3
from isonorm.core.strides import RowView

# Codes may be multiplied by the power of two in their scale before the sum, so that no partial sum overflows where the
# result does not. Within these exponents, that product is exact and normal in bfloat16 for every format.
MIN_PRESCALE_EXPONENT, MAX_PRESCALE_EXPONENT = -100, 110

# A nonzero sum of products of codes is between 2⁻³² and 2⁶². It is multiplied by x's row factor up to these exponents,
# by the weight's, and by the rest of x's. No step then leaves float32's range unless the result does.
MIN_FIRST_EXPONENT, MAX_FIRST_EXPONENT = -80, 60


class LinearParams(NamedTuple):
    x_swizzled: bool
    weight_swizzled: bool
    out_dtype: torch.dtype


class LinearOperands[T](NamedTuple):
    """One item for each tensor of `linear`, in the order in which back ends receive addresses."""

    x: T
    x_scale: T
    x_global_scale: T
    weight: T
    weight_scale: T
    weight_global_scale: T
    bias: T
    out: T

    @property
    def x_parts(self) -> tuple[T, T, T]:
        return self.x, self.x_scale, self.x_global_scale

    @property
    def weight_parts(self) -> tuple[T, T, T]:
        return self.weight, self.weight_scale, self.weight_global_scale


class GemmOperand(NamedTuple):
    """x or the weight: the layout of its data and of its scales. A plain tensor has no scales."""

    row_shape: tuple[int, ...]
    data: RowView
    scale: RowView | None
    group_size: int  # columns that share a scale; zero if a whole row does
    block_rows: int  # rows that share a scale
    swizzled: bool
    has_global_scale: bool

    @property
    def row_count(self) -> int:
        return math.prod(self.row_shape)

    @property
    def scale_dtype(self) -> torch.dtype | None:
        return None if self.scale is None else self.scale.dtype

    @property
    def has_row_factor(self) -> bool:
        """Whether part of a row's scale is the same all along K."""
        return self.has_global_scale or (self.scale is not None and not self.group_size)

    @property
    def has_unbounded_terms(self) -> bool:
        """Whether the values that enter the sum, which include group scales, can span float32's range."""
        if self.scale is None:
            return self.data.dtype != torch.float16
        return self.group_size > 0 and self.scale_dtype != E4M3


class GemmProblem(NamedTuple):
    """`out = x @ weight.T + bias`, where out is contiguous."""

    x: GemmOperand
    weight: GemmOperand
    k_size: int
    bias: RowView | None
    out_dtype: torch.dtype
    alignment: int  # bytes that divide the addresses of both matrices' data, up to MAX_ALIGNMENT
