"""Tensors of any rank and strides, described as rows that share one index space."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

MAX_ALIGNMENT = 16  # bytes in a GPU thread's widest load or store


class RowView(NamedTuple):
    """One tensor's dtype and strides over the shared rows. Strides are in elements, and 0 where it is broadcast."""

    dtype: torch.dtype
    row_strides: tuple[int, ...]
    column_stride: int


def coalesce_dimensions(
    tensors: Sequence[torch.Tensor | None], leading_shape: Sequence[int]
) -> tuple[tuple[int, ...], list[RowView | None]]:
    """Merge the adjacent dimensions of `leading_shape` that every tensor can traverse with a single stride.

    Each tensor broadcasts to `(*leading_shape, width)`. Returns the merged shape, which has at least one dimension,
    and a `RowView` per tensor (None for None).
    """
    present = {index: tensor for index, tensor in enumerate(tensors) if tensor is not None}
    *strides_by_dim, column_strides = zip(
        *(get_broadcast_strides(tensor, len(leading_shape) + 1) for tensor in present.values()), strict=True
    )

    merged_sizes: list[int] = []
    merged_strides: list[tuple[int, ...]] = []  # for each merged dimension, every tensor's stride
    for size, strides in zip(leading_shape, strides_by_dim, strict=True):
        if size == 1:
            continue
        if merged_strides and merged_strides[-1] == tuple(size * stride for stride in strides):
            size *= merged_sizes.pop()
            merged_strides.pop()
        merged_sizes.append(size)
        merged_strides.append(strides)
    if not merged_sizes:
        merged_sizes, merged_strides = [1], [(0,) * len(present)]

    views = {
        index: RowView(tensor.dtype, row_strides, column_stride)
        for (index, tensor), row_strides, column_stride in zip(
            present.items(), zip(*merged_strides, strict=True), column_strides, strict=True
        )
    }
    return tuple(merged_sizes), list(map(views.get, range(len(tensors))))


def get_broadcast_strides(tensor: torch.Tensor, rank: int) -> tuple[int, ...]:
    """Return the strides of `tensor` broadcast to `rank` dimensions: 0 for a missing or size-1 dimension."""
    strides = (0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return ((0,) * rank + tuple(strides))[-rank:]
