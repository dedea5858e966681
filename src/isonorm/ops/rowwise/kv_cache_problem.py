"""The operands and memory layout of a KV cache write, as the back ends receive them."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from isonorm.core.strides import RowView, get_broadcast_strides


class CacheParams(NamedTuple):
    """The FP8 scales that are numbers. Each is 1 if its scale is a tensor."""

    k_factor: float
    v_factor: float


class CacheOperands[T](NamedTuple):
    """One item for each tensor of a cache write, in the order in which back ends receive addresses."""

    k: T
    v: T
    slots: T
    k_scale: T
    v_scale: T
    k_cache: T
    v_cache: T


class CacheProblem(NamedTuple):
    """The write of k, or of v, into its cache."""

    token_count: int
    head_count: int
    head_size: int
    slot_shape: tuple[int, ...]  # `(pages, page_size)` or `(slots,)`
    source: RowView  # with the row strides of a token and of a head
    cache: RowView  # with the row strides of `slot_shape`, and then of a head
    slots: RowView  # one row, with a column per token
    scale: RowView | None  # one row, with a column per head
    factor: float  # the scale if `scale` is None
    alignment: int  # bytes that divide the addresses of the source and the cache

    @property
    def slot_count(self) -> int:
        return math.prod(self.slot_shape)

    @property
    def quantizes(self) -> bool:
        return self.cache.dtype != self.source.dtype


def make_cache_problems(
    params: CacheParams, operands: CacheOperands[Any], alignment: int
) -> tuple[CacheProblem, CacheProblem]:
    """Describe the writes of k and of v, for checked `operands`."""

    def make_problem(source: Tensor, cache: Tensor, scale: Tensor | None, factor: float) -> CacheProblem:
        *slot_shape, head_count, head_size = cache.shape
        return CacheProblem(
            token_count=source.shape[0],
            head_count=head_count,
            head_size=head_size,
            slot_shape=tuple(slot_shape),
            source=make_row_view(source.view(-1, head_count, head_size) if source.ndim == 2 else source, 3),
            cache=make_row_view(cache, cache.ndim),
            slots=make_row_view(operands.slots, 1),
            scale=None if scale is None else make_row_view(scale, 1),
            factor=factor,
            alignment=alignment,
        )

    return (
        make_problem(operands.k, operands.k_cache, operands.k_scale, params.k_factor),
        make_problem(operands.v, operands.v_cache, operands.v_scale, params.v_factor),
    )


def make_row_view(tensor: Tensor, rank: int) -> RowView:
    """The view of `tensor` broadcast to `rank` dimensions, with none merged."""
    *row_strides, column_stride = get_broadcast_strides(tensor, rank)
    return RowView(tensor.dtype, tuple(row_strides), column_stride)
