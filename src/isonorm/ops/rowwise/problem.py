"""The parameters, operands and memory layout of a row-wise call, as the back ends receive them."""

import math
from typing import Any, NamedTuple

import torch

from isonorm.core.strides import RowView
from isonorm.recipe import Encoding, Rotation

NORMS, ACTIVATIONS = ("rms", "layer"), ("silu", "gelu", "gelu_tanh")


class Gating(NamedTuple):
    """A norm's input, or else its result, is multiplied by the gate's SiLU."""

    gate_first: bool
    inner_dtype: torch.dtype  # of the first step's result


class RowParams(NamedTuple):
    """A call's arguments other than tensors. The stages that read a tensor are switched on by its presence."""

    function: str  # one of NORMS or ACTIVATIONS, or "none"
    adds: bool
    eps: float
    weight_offset: float
    round_to: torch.dtype  # the dtype of the function's value before it is multiplied by the weight
    out_dtype: torch.dtype  # the dtype of y, also if only its quantized data is stored
    gating: Gating | None = None
    round_sum: bool = True  # the norm reads h as it is stored
    round_before_quant: bool = True  # the quantizer reads y as it would be stored
    rotation: Rotation | None = None
    encoding: Encoding | None = None
    keeps_statistics: bool = False  # for the backward pass

    @property
    def normalizes(self) -> bool:
        return self.function in NORMS

    @property
    def activates(self) -> bool:
        return self.function in ACTIVATIONS

    @property
    def only_adds(self) -> bool:
        """Whether h is the one result."""
        return self.adds and not self.normalizes

    @property
    def rotated_dtype(self) -> torch.dtype:
        """The dtype that y is rounded to before it is rotated."""
        rounds = self.normalizes and self.rotation is not None and self.rotation.round_before
        return self.out_dtype if rounds else torch.float32

    @property
    def encoded_dtype(self) -> torch.dtype:
        """The dtype that y is rounded to before it is quantized. If y is x itself, no rounding is needed."""
        changes_values = self.function != "none" or self.rotation is not None
        return self.out_dtype if changes_values and self.round_before_quant else torch.float32


class RowOperands[T](NamedTuple):
    """One item for each tensor of a call, in the order in which back ends receive addresses."""

    x: T
    residual: T
    gate: T
    gate_bias: T
    weight: T  # or an activation's `up`
    bias: T
    mod_scale: T
    mod_scale_bias: T
    mod_shift: T
    mod_shift_bias: T
    cos: T
    sin: T
    positions: T
    smooth: T
    given_scale: T
    amax_bound: T
    out: T
    residual_out: T
    codes: T
    scale: T
    global_scale: T
    statistics: T  # each row's `(h * scale - pivot - mean) * inverse` is its normalized value
    amax: T  # workspace: the amax of a tensor or of its blocks, or the partial sums of a row


STATISTICS = ("scale", "pivot", "mean", "inverse")


def make_row_params(
    function: str,
    *,
    adds: bool = False,
    eps: float = 0.0,
    weight_offset: float = 0.0,
    round_to: torch.dtype = torch.float32,
    out_dtype: torch.dtype = torch.float32,
    **options: Any,
) -> RowParams:
    """Return normalized params for an internal call. By default it rounds nothing."""
    return RowParams(function, adds, eps, weight_offset, round_to, out_dtype, **options)


def make_row_operands(**tensors: Any) -> RowOperands[Any]:
    """Return the named operands, with None for the others."""
    return RowOperands(*[tensors.get(name) for name in RowOperands._fields])


class RotaryTables(NamedTuple):
    """A rotation's cos and sin. Their views address a row's entries, or with `positions` those of position 0."""

    head_size: int
    rotary_dim: int  # columns at the start of each head
    position_count: int  # zero without `positions`
    position_strides: tuple[int, int]


class RowProblem(NamedTuple):
    """The rows of a call, and each tensor's view of them."""

    row_shape: tuple[int, ...]
    row_count: int
    padded_row_count: int  # of the quantized data or the scales
    width: int
    views: RowOperands[RowView | None]
    alignment: int  # bytes that divide the addresses of all aligned operands, up to MAX_ALIGNMENT
    rotary_tables: RotaryTables | None = None

    @property
    def scale_row_count(self) -> int:
        """The number of rows that write a scale. A shared scale is written by the first row only."""
        scale = self.views.global_scale or self.views.scale
        return self.padded_row_count if scale and any(scale.row_strides) else 1

    def get_views_with_workspace(self) -> RowOperands[RowView | None]:
        return self.views._replace(amax=RowView(torch.float32, (0,) * len(self.row_shape), 0))

    def split_amax_pass(self, round_sum: bool) -> tuple["RowProblem", "RowProblem"]:
        """For a scale that spans rows. The first pass stores the amax, and h if the second can read it as stored."""
        views = self.get_views_with_workspace()
        amax_views = views._replace(out=None, codes=None, scale=None, global_scale=None)
        if not round_sum:
            amax_views = amax_views._replace(residual_out=None)
        elif views.residual:
            views = views._replace(x=None, residual=None, gate=None, gate_bias=None)
        return self._replace(views=amax_views, padded_row_count=self.row_count), self._replace(views=views)

    def split_dense_copy(self) -> tuple["RowProblem", "RowProblem"]:
        """Return a problem that copies x into dense rows, and this problem with that copy as its x."""
        assert self.views.x is not None
        row_strides = tuple(math.prod(self.row_shape[dim + 1 :]) * self.width for dim in range(len(self.row_shape)))
        dense = RowView(self.views.x.dtype, row_strides, 1)
        copy_problem = self._replace(
            views=make_row_operands(x=self.views.x, out=dense), padded_row_count=self.row_count, rotary_tables=None
        )
        return copy_problem, self._replace(views=self.views._replace(x=dense))
