"""The operation behind `qk_rms_norm` and `qk_rotary` with `cache`: that of `qk_op`, and the KV cache write."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isonorm.backends import loader
from isonorm.core.numerics import MAX_ROTATED_WIDTH
from isonorm.core.strides import RowView
from isonorm.ops.rowwise import op
from isonorm.ops.rowwise.kv_cache import CACHE_WRITE_OPERATION, KVCacheWrite, register_cache_operation, run_cache_write
from isonorm.ops.rowwise.kv_cache_checks import check_cache_arguments
from isonorm.ops.rowwise.kv_cache_problem import CacheOperands, CacheParams, make_cache_problems, make_row_view
from isonorm.ops.rowwise.problem import RowParams, make_row_params
from isonorm.ops.rowwise.qk_op import QK_OPERATION, QKOperands, make_row_selectors, split_qk_operands
from isonorm.recipe import Rotation
from isonorm.rope import unpack_rope
from isonorm.runtime.operation import LaunchFn, Operation, TensorSpec
from isonorm.runtime.plan_cache import run_operation
from isonorm.runtime.schema import Schema


class QKCacheParams(NamedTuple):
    """The fields of `RowParams` that apply to q and k, and those of `CacheParams`."""

    function: str
    eps: float
    weight_offset: float
    round_to: torch.dtype
    out_dtype: torch.dtype
    rotation: Rotation | None
    k_factor: float
    v_factor: float


class QKCacheOperands[T](NamedTuple):
    q: T
    k: T
    q_weight: T
    k_weight: T
    cos: T
    sin: T
    positions: T
    v: T
    slots: T
    k_scale: T
    v_scale: T
    q_out: T
    k_out: T
    k_cache: T
    v_cache: T


_select_q, _select_k = make_row_selectors(QKCacheOperands._fields)
# Takes the items of a `QKCacheOperands`, and returns those of the `CacheOperands` that write `k_out`.
_select_cache = operator.itemgetter(
    *[QKCacheOperands._fields.index("k_out" if name == "k" else name) for name in CacheOperands._fields]
)


def _get_row_params(params: QKCacheParams) -> RowParams:
    return make_row_params(
        params.function,
        eps=params.eps,
        weight_offset=params.weight_offset,
        round_to=params.round_to,
        out_dtype=params.out_dtype,
        rotation=params.rotation,
    )


def _select_operands(operands_type: type[Any], operands: QKCacheOperands[Any]) -> Any:
    """Return an `operands_type` with the operands of the same names, and None for the others."""
    names = QKCacheOperands._fields
    return operands_type(*[getattr(operands, name) if name in names else None for name in operands_type._fields])


def _check_arguments(params: Any, operands: QKCacheOperands[Any]) -> tuple[QKCacheParams, dict[str, TensorSpec]]:
    row_params, outputs = QK_OPERATION.check(_get_row_params(params), _select_operands(QKOperands, operands))
    cache_params, caches = check_cache_arguments(
        params, _select_operands(CacheOperands, operands), row_params.out_dtype
    )
    q, k, head_size, rotation = operands.q, operands.k, operands.k_cache.shape[-1], row_params.rotation
    if q.ndim not in (2, 3):
        raise ValueError(f"q must be [tokens, heads, d] or [tokens, heads * d] with cache, got shape {tuple(q.shape)}")
    if k.shape[-1] > MAX_ROTATED_WIDTH:
        raise ValueError(f"k must have at most {MAX_ROTATED_WIDTH} columns with cache, got shape {tuple(k.shape)}")
    if rotation is not None and head_size % (rotation.head_size or k.shape[-1]):
        raise ValueError(
            f"rope's head_size must divide k_cache's last dimension, {head_size}, "
            f"got {rotation.head_size or None} for k of shape {tuple(k.shape)}"
        )
    normalized = QKCacheParams(
        function=row_params.function,
        eps=row_params.eps,
        weight_offset=row_params.weight_offset,
        round_to=row_params.round_to,
        out_dtype=row_params.out_dtype,
        rotation=rotation,
        k_factor=cache_params.k_factor,
        v_factor=cache_params.v_factor,
    )
    return normalized, outputs | caches


def _keep_dimensions(
    tensors: Sequence[Tensor | None], leading_shape: Sequence[int]
) -> tuple[tuple[int, ...], list[RowView | None]]:
    """Replaces `coalesce_dimensions`. Kernels need k's token index, and a single token must not change the rank."""
    rank = len(leading_shape) + 1
    return tuple(leading_shape), [None if tensor is None else make_row_view(tensor, rank) for tensor in tensors]


def _prepare_launch(params: QKCacheParams, operands: QKCacheOperands[Any], alignment: int) -> LaunchFn:
    device, row_params = operands.q.device, _get_row_params(params)
    row_problems = [
        op.make_row_problem(row_params, row_operands, alignment, _keep_dimensions)
        for row_operands in split_qk_operands(_select_operands(QKOperands, operands))
    ]
    cache_params = CacheParams(params.k_factor, params.v_factor)
    cache_problems = make_cache_problems(cache_params, CacheOperands(*_select_cache(operands)), alignment)
    backend = loader.load_backend(device, "rowwise", "kv_cache_launch")
    launch = backend.prepare_fused_launch(row_params, row_problems, *cache_problems, device)

    def launch_fused(addresses: Sequence[int]) -> None:
        addresses = (*addresses, 0)
        launch(_select_q(addresses), _select_k(addresses), _select_cache(addresses))

    return launch_fused


def _run_separately(params: QKCacheParams, operands: QKCacheOperands[Any]) -> None:
    QK_OPERATION.run_empty(_get_row_params(params), _select_operands(QKOperands, operands))
    run_cache_write((params.k_factor, params.v_factor), _select_cache(operands))


QK_CACHE_OPERATION = Operation(
    name="qk_write_kv_cache",
    params_type=QKCacheParams,
    operands_type=QKCacheOperands,
    outputs={"q_out": ("q",), "k_out": ("k",), "k_cache": (), "v_cache": ()},
    unaligned_operands=(*QK_OPERATION.unaligned_operands, *CACHE_WRITE_OPERATION.unaligned_operands),
    check=_check_arguments,
    prepare_launch=_prepare_launch,
    run_empty=_run_separately,
    plan_key=("q", -1),
    dynamic_sizes={
        name: static_rank
        for name, static_rank in {**QK_OPERATION.dynamic_sizes, **CACHE_WRITE_OPERATION.dynamic_sizes}.items()
        if name in QKCacheOperands._fields
    },
    schema=Schema(
        inputs="Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor? cos, Tensor? sin, Tensor? positions, "
        "Tensor v, Tensor slots, Tensor? k_scale, Tensor? v_scale",
        outputs="Tensor(a0!) q_out, Tensor(a1!) k_out, Tensor(a2!) k_cache, Tensor(a3!) v_cache",
        options="str function, float eps, float weight_offset, ScalarType round_to, ScalarType out_dtype, "
        "bool? rotation_interleaved, bool? rotation_per_column, int? rotation_head_size, "
        "bool? rotation_round_before, float k_factor, float v_factor",
    ),
)
_dispatch = register_cache_operation(QK_CACHE_OPERATION)


def run_qk_with_cache(
    function: str,
    q: Any,
    k: Any,
    cache: Any,
    rope: Any,
    q_out: Any,
    k_out: Any,
    q_weight: Any = None,
    k_weight: Any = None,
    eps: Any = 0.0,
    weight_offset: Any = 0.0,
    round_to: Any = False,
    out_dtype: Any = None,
) -> Any:
    """Pack a public call into `QKCacheParams` and `QKCacheOperands`, run it, and return the results for q and k."""
    if not isinstance(cache, KVCacheWrite):
        raise TypeError(f"cache must be a KVCacheWrite(v, k_cache, v_cache, slots), got {type(cache).__name__}")
    rotation, (cos, sin, positions) = unpack_rope(rope)
    params = (function, eps, weight_offset, round_to, out_dtype, rotation, cache.k_factor, cache.v_factor)
    operands = (
        q, k, q_weight, k_weight, cos, sin, positions, cache.v, cache.slots, cache.k_scale, cache.v_scale, q_out, k_out,
        cache.k_cache, cache.v_cache,
    )  # fmt: skip
    return run_operation(QK_CACHE_OPERATION, params, operands, _dispatch)[:2]
