"""The run-time arguments that all attention kernels take, forward and backward, and their types."""

import functools
import math
from typing import Any, NamedTuple

import torch

from isonorm.backends.gpu.compiler import RuntimeArg
from isonorm.backends.gpu.dtypes import TRITON_ELEMENT_TYPES
from isonorm.ops.attention.gpu.schedule import AttentionScalars
from isonorm.ops.attention.problem import AttentionProblem

_SCALAR_TYPES = {int: RuntimeArg("i32"), float: RuntimeArg("fp32")}


class ArgumentTypes(NamedTuple):
    """The first three entries of a kernel's signature."""

    ptrs: Any
    strides: Any
    scalars: AttentionScalars


class _ViewKind(NamedTuple):
    """All of a `TensorView` that a kernel is compiled for."""

    dtype: torch.dtype
    rank: int
    has_contiguous_channels: bool


def make_scalars(problem: AttentionProblem, max_records: int | None) -> AttentionScalars:
    softcap_factor, score_factor = problem.score_factors
    return AttentionScalars(
        sequence_count=problem.sequence_count,
        kv_heads=problem.kv_heads,
        query_count=problem.query_count,
        key_count=problem.key_count,
        page_count=problem.page_count or None,
        window=problem.params.window,
        max_records=max_records,
        softcap_factor=softcap_factor or None,
        score_factor=score_factor * math.log2(math.e),
        k_factor=problem.params.k_factor,
        v_factor=problem.params.v_factor,
    )


def get_strides(views: Any) -> Any:
    """The kernel's `strides`, from a named tuple of views."""
    return views._make(view.strides if view else () for view in views)


def get_argument_types(views: Any, scalars: AttentionScalars, vector_width: int) -> ArgumentTypes:
    """The types depend on no size, so they are cached for a KV cache that grows at every token."""
    kinds = tuple(view and _ViewKind(view.dtype, len(view.strides), view.strides[3:] == (1,)) for view in views)
    return _make_argument_types(views.__class__, kinds, tuple(map(type, scalars)), vector_width)


@functools.lru_cache(256)
def _make_argument_types(
    operands_type: Any, kinds: tuple[_ViewKind | None, ...], scalar_types: tuple[type, ...], vector_width: int
) -> ArgumentTypes:
    return ArgumentTypes(
        operands_type._make(kind and _make_pointer_arg(kind, vector_width) for kind in kinds),
        operands_type._make(_make_stride_args(kind, vector_width) if kind else () for kind in kinds),
        AttentionScalars._make(map(_SCALAR_TYPES.get, scalar_types)),
    )


def _make_pointer_arg(kind: _ViewKind, vector_width: int) -> RuntimeArg:
    """FP8 is passed as bytes. Only tensors with channels are moved in vectors."""
    alignment = vector_width * kind.dtype.itemsize if kind.rank == 4 else 1
    return RuntimeArg(f"*{TRITON_ELEMENT_TYPES.get(kind.dtype, 'u8')}", alignment)


def _make_stride_args(kind: _ViewKind, vector_width: int) -> tuple[RuntimeArg | int, ...]:
    if kind.rank < 4:
        return (RuntimeArg("i64"),) * kind.rank
    return (*(RuntimeArg("i64", vector_width),) * 3, 1 if kind.has_contiguous_channels else RuntimeArg("i64"))
