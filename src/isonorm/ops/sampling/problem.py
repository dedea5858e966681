"""The parameters, operands and problem description that the backends receive."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isonorm.core.int_math import cdiv
from isonorm.core.strides import MAX_ALIGNMENT, RowView, coalesce_dimensions
from isonorm.ops.sampling.constants import SEGMENT_WIDTH
from isonorm.runtime.operation import Workspace


class LogprobsParams(NamedTuple):
    temperature: float  # unused if the call has a `temperatures` operand
    keep_statistics: bool


class BackwardParams(NamedTuple):
    temperature: float


class LogprobsOperands[T](NamedTuple):
    """One item per tensor of the forward or backward pass, in the order in which backends receive addresses.

    A row's statistics are two floats: its maximum logit, and `tail_sum`, the softmax denominator minus one.
    """

    x: T  # the logits
    token_ids: T  # absent for `log_softmax`
    temperatures: T
    dy: T  # backward only: the gradient of the log-probabilities
    saved_statistics: T  # backward only
    out: T  # the log-probabilities, or in the backward pass the gradient of the logits
    statistics: T  # forward only, with `keep_statistics`
    partials: T  # workspace of `LogprobsProblem.partials_per_row` floats per row


class LogprobsProblem(NamedTuple):
    row_shape: tuple[int, ...]  # coalesced, outermost first
    vocab_size: int
    ids_per_row: int  # zero for `log_softmax`
    temperature: float
    views: LogprobsOperands[RowView | None]
    has_aligned_rows: bool  # every row of the reduced operand starts and ends at a multiple of MAX_ALIGNMENT bytes

    @property
    def row_count(self) -> int:
        return math.prod(self.row_shape)

    @property
    def is_backward(self) -> bool:
        return self.views.dy is not None

    @property
    def reduced_view(self) -> RowView | None:
        """The operand that is reduced by segments: x, or dy in the backward pass. A sparse dy needs no reduction."""
        if not self.is_backward:
            return self.views.x
        return None if self.ids_per_row else self.views.dy

    @property
    def dense_operands(self) -> LogprobsOperands[bool]:
        """Whether each operand has `vocab_size` contiguous columns. The others' strides select no kernel."""
        wide_names = ("x", "out", "dy") if not self.ids_per_row else ("x", "out") if self.is_backward else ("x",)
        return LogprobsOperands._make(
            name in wide_names and view is not None and view.column_stride == 1
            for name, view in self.views._asdict().items()
        )

    @property
    def segment_count(self) -> int:
        return cdiv(self.vocab_size, SEGMENT_WIDTH)

    @property
    def partials_per_row(self) -> int:
        """The segments' sums, then their maxima, then the row's statistics."""
        return 2 * self.segment_count + 2

    @property
    def workspaces(self) -> dict[str, Workspace]:
        if self.reduced_view is None:
            return {}
        return {"partials": Workspace(self.row_count * self.partials_per_row, torch.float32)}


def make_logprobs_problem(temperature: float, operands: LogprobsOperands[Any], alignment: int) -> LogprobsProblem:
    """Describe a checked call. `alignment` is a number of bytes that divides the address of the reduced operand."""
    x = operands.x
    with_columns: LogprobsOperands[Any] = LogprobsOperands._make(
        _add_column_dimension(tensor, x.ndim) for tensor in operands
    )
    row_shape, views = coalesce_dimensions(with_columns, x.shape[:-1])

    # Rank and alignment come from the uncoalesced tensors, so that a dimension of size one selects no other kernel.
    padding = max(x.ndim - 1, 1) - len(row_shape)
    padded_views = (view and view._replace(row_strides=(0,) * padding + view.row_strides) for view in views)
    reduced = x if operands.dy is None else operands.dy
    return LogprobsProblem(
        row_shape=(1,) * padding + row_shape,
        vocab_size=x.shape[-1],
        ids_per_row=0 if with_columns.token_ids is None else with_columns.token_ids.shape[-1],
        temperature=temperature,
        views=LogprobsOperands._make(padded_views),
        has_aligned_rows=all(
            byte_count % MAX_ALIGNMENT == 0
            for byte_count in (alignment, *(size * reduced.itemsize for size in (x.shape[-1], *reduced.stride()[:-1])))
        ),
    )


def _add_column_dimension(tensor: Tensor | None, rank: int) -> Tensor | None:
    """View a tensor with one value per row as one with a single column."""
    return tensor[..., None] if tensor is not None and tensor.ndim < rank else tensor
