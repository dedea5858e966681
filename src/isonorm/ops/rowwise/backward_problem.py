"""The operands and memory layout of a row-wise backward pass, as the back ends receive them.

A parameter's gradient is a sum over rows. The rows along one dimension are divided into splits, and each split
accumulates a partial sum. The order of the sum thus depends on the shape and the device, and never on timing.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from isonorm.core.int_math import round_up
from isonorm.core.strides import MAX_ALIGNMENT, RowView
from isonorm.runtime.operation import LaunchFn, Workspace, WorkspaceLaunch

PARAMETERS = ("gate", "weight", "bias", "mod_scale", "mod_shift")


class BackwardOperands[T](NamedTuple):
    """One item for each tensor of a backward pass, in the order in which back ends receive addresses."""

    x: T  # the input of the norm or activation: h, if there is a residual
    statistics: T
    dy: T
    dh: T  # from the other users of h
    addend: T  # the term that the gate multiplied
    gate: T
    weight: T
    bias: T
    mod_scale: T
    mod_shift: T
    d_x: T
    d_addend: T
    d_gate: T
    d_weight: T
    d_bias: T
    d_mod_scale: T
    d_mod_shift: T
    averages: T  # workspace: each row's means, if a row does not fit in registers


class BackwardProblem(NamedTuple):
    """The last of `row_shape` is the dimension along which the kernels reduce parameter gradients."""

    row_shape: tuple[int, ...]
    width: int
    views: BackwardOperands[RowView | None]
    # Whether each of PARAMETERS is broadcast along that dimension, so that its gradient is a sum
    is_broadcast: tuple[bool, ...]
    alignment: int

    @property
    def row_count(self) -> int:
        return self.row_shape[-1]

    @property
    def outer_count(self) -> int:
        return math.prod(self.row_shape[:-1])

    @property
    def reduced_indices(self) -> list[int]:
        """The operand indices of the reduced gradients. Each is a contiguous `[outer_count, width]`."""
        first = BackwardOperands._fields.index(f"d_{PARAMETERS[0]}")
        return [index for index, is_reduced in enumerate(self.is_broadcast, first) if is_reduced and self.views[index]]

    def split_rows(self, split_count: int) -> "BackwardProblem":
        """Insert a dimension of splits before the last. Reduced gradients become `[outer_count, splits, width]`."""
        *outer_shape, row_count = self.row_shape
        strides = [math.prod(outer_shape[dim + 1 :]) * split_count * self.width for dim in range(len(outer_shape))]
        partial_view, reduced_indices = RowView(torch.float32, (*strides, self.width, 0), 1), self.reduced_indices
        views: BackwardOperands[RowView | None] = BackwardOperands._make(
            partial_view
            if index in reduced_indices
            else view and view._replace(row_strides=(*view.row_strides[:-1], 0, view.row_strides[-1]))
            for index, view in enumerate(self.views)
        )
        return self._replace(row_shape=(*outer_shape, split_count, row_count), views=views)


def make_split_reduction_launch(
    problem: BackwardProblem, split_count: int, kernels: Sequence[LaunchFn], reduce_splits: LaunchFn
) -> WorkspaceLaunch:
    """Run `kernels` with the reduced gradients redirected to a workspace, then `reduce_splits`.

    That takes two addresses for each reduced gradient: of its partial sums, and of its result.
    """
    indices = problem.reduced_indices
    size = round_up(problem.outer_count * split_count * problem.width, MAX_ALIGNMENT)
    byte_size = size * torch.float32.itemsize

    def launch(addresses: Sequence[int], partial_sums: int) -> None:
        redirected = list(addresses)
        for position, index in enumerate(indices):
            redirected[index] = partial_sums + byte_size * position
        for kernel in kernels:
            kernel(tuple(redirected))
        reduce_splits(tuple([address for index in indices for address in (redirected[index], addresses[index])]))

    return WorkspaceLaunch([launch], {"partial_sums": Workspace(len(indices) * size, torch.float32)})
