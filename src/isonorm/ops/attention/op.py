"""`attention` and `varlen_attention`. Both run the same kernels."""

from typing import Any

from torch import Tensor

from isonorm.backends import loader
from isonorm.ops.attention import checks, grad, sharding
from isonorm.ops.attention.problem import AttentionOperands, AttentionParams, make_attention_problem
from isonorm.runtime import library
from isonorm.runtime.operation import CheckFn, Operation, PreparedLaunch
from isonorm.runtime.plan_cache import run_operation
from isonorm.runtime.schema import Schema


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    window: int | None = None,
    key_start: Tensor | None = None,
    key_end: Tensor | None = None,
    origin: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float = 1.0,
    v_scale: Tensor | float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """Compute `softmax(q @ k.T * scale) @ v` for a padded batch.

    On one kind of device, a query's result is bitwise identical in prefill, in any chunk, in decode and in any batch.

    Args:
        q: `[B, heads, queries, d]`, in float32, bfloat16 or float16, with any strides. d is at most 512.
        k: `[B, kv_heads, keys, d]`, in q's dtype or in FP8. Consecutive heads of q share a KV head.
        v: Like k, but its last dimension may differ.
        causal: Query i is key `max(key_end - queries, 0) + i`, and sees no later key.
        window: With `causal`, the maximum number of keys that a query sees, its own included.
        key_start: `[B]` integers: each sequence's first real key. It is negative if a cache has dropped that key.
        key_end: `[B]` integers: one past each sequence's last real key. Without `causal`, this and `key_start`
            may be `[B, queries]`, to give each query its own range of keys.
        origin: `[B]` integers: the key from which blocks are counted. It is `key_start` by default, and is required
            if that is `[B, queries]`.
        scale: `1 / sqrt(d)` by default.
        softcap: A scaled score s becomes `softcap * tanh(s / softcap)`.
        sinks: `[heads]`: for each head, one more logit in the softmax's denominator.
        k_scale: For FP8, the positive factor that dequantizes k: a number, or a tensor with 1 or `kv_heads` elements.
        v_scale: The same for v.
        out: Receives the result. It must not overlap an input.

    Returns:
        `[B, heads, queries, v's last dimension]` in q's dtype. If it is allocated, `transpose(1, 2)` is contiguous.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or `out` overlaps an input.
    """
    if origin is None and isinstance(key_start, Tensor) and key_start.ndim > 1:
        raise ValueError(
            f"origin is required with a key_start for each query, got key_start of shape {tuple(key_start.shape)}; "
            "pass the index of each sequence's first key, so that the result does not depend on the chunking"
        )
    indices = key_start, key_end, origin, None, None, None, None
    params, operands = _pack_arguments(q, k, v, indices, causal, window, scale, softcap, sinks, k_scale, v_scale, out)
    return run_operation(ATTENTION_OPERATION, params, operands, _dispatch_dense)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    causal: bool,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float = 1.0,
    v_scale: Tensor | float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """Compute attention for packed sequences, over packed keys or a paged KV cache.

    A query's result is bitwise identical to that of `attention`, for any page size, page order, chunk and batch.
    Lengths and pages are read on the device, so one CUDA graph serves every batch. Index tensors are int32 or int64.

    Args:
        q: `[tokens, heads, d]`, in float32, bfloat16 or float16, with any strides. d is at most 512.
        k: `[tokens, kv_heads, d]`, or with `block_table` `[pages, page_size, kv_heads, d]`. It is in q's dtype or in
            FP8, with any strides. Slots that no query sees may hold anything.
        v: Like k, but its last dimension may differ.
        cu_seqlens_q: `[B + 1]`, non-decreasing: sequence i has the tokens from `cu_seqlens_q[i]` up to the next.
            Tokens outside every sequence get zeros.
        cu_seqlens_k: The same for the keys. For packed keys with as many tokens as q, the default is `cu_seqlens_q`.
        seqused_k: `[B]`: each sequence's number of keys, in place of the differences of `cu_seqlens_k`.
        block_table: `[B, max_pages]`: key j of sequence i is in page `block_table[i, j // page_size]`. A query that
            sees a key whose page is out of range gets NaN.
        causal: A sequence's queries are its last keys, and each sees no later key.
        window: With `causal`, the maximum number of keys that a query sees, its own included.
        scale: `1 / sqrt(d)` by default.
        softcap: A scaled score s becomes `softcap * tanh(s / softcap)`.
        sinks: `[heads]`: for each head, one more logit in the softmax's denominator.
        k_scale: For FP8, the positive factor that dequantizes k: a number, or a tensor with 1 or `kv_heads` elements.
        v_scale: The same for v.
        out: Receives the result. It must not overlap an input.

    Returns:
        `[tokens, heads, v's last dimension]` in q's dtype.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or `out` overlaps an input.
    """
    if cu_seqlens_k is None and block_table is None and seqused_k is None and _have_equal_tokens(q, k):
        cu_seqlens_k = cu_seqlens_q
    indices = None, None, None, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table
    params, operands = _pack_arguments(q, k, v, indices, causal, window, scale, softcap, sinks, k_scale, v_scale, out)
    return run_operation(VARLEN_OPERATION, params, operands, _dispatch_varlen)


def _have_equal_tokens(q: Any, k: Any) -> bool:
    return isinstance(q, Tensor) and isinstance(k, Tensor) and q.shape[:1] == k.shape[:1]


def _pack_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: tuple[Tensor | None, ...],
    causal: bool,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    out: Tensor | None,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """`AttentionParams` and `AttentionOperands` as plain tuples. `indices` are key_start to block_table."""
    k_tensor = v_tensor = None
    if type(k_scale) is not float and isinstance(k_scale, Tensor):  # the first test is much faster
        k_tensor, k_scale = k_scale, 1.0
    if type(v_scale) is not float and isinstance(v_scale, Tensor):
        v_tensor, v_scale = v_scale, 1.0
    params = causal, window, scale, softcap, k_scale, v_scale, False
    return params, (q, k, v, *indices, sinks, k_tensor, v_tensor, out, None, None, None)


def _run_forward(params: AttentionParams, operands: AttentionOperands[Any]) -> Any:
    if operands.cu_seqlens_q is None:
        return run_operation(ATTENTION_OPERATION, params, operands, _dispatch_dense)
    return run_operation(VARLEN_OPERATION, params, operands, _dispatch_varlen)


def _prepare_launch(params: AttentionParams, operands: AttentionOperands[Any], alignment: int) -> PreparedLaunch:
    problem, device = make_attention_problem(params, operands, alignment), operands.q.device
    return loader.load_backend(device, "attention").prepare_launch(problem, device)


def _run_empty(_: AttentionParams, operands: AttentionOperands[Any]) -> None:
    operands.out.zero_()
    if operands.lse is not None:
        operands.lse.fill_(-float("inf"))


def _define_operation(name: str, check: CheckFn, schema: Schema) -> Operation:
    return Operation(
        name=name,
        params_type=AttentionParams,
        operands_type=AttentionOperands,
        outputs={"out": (), "lse": ()},
        unaligned_operands=tuple(name for name in AttentionOperands._fields if name not in ("q", "k", "v", "out")),
        check=check,
        prepare_launch=_prepare_launch,
        run_empty=_run_empty,
        plan_key=("q", -1),
        dynamic_sizes=dict.fromkeys(AttentionOperands._fields, 0) | dict.fromkeys(("q", "k", "v", "out"), 1),
        schema=schema,
        derivative=grad.make_derivative(_run_forward),
        sharding=sharding.SHARDING_RULE,
    )


_OPTIONS = (
    "bool causal, int? window, float scale, float? softcap, Tensor? sinks=None, Tensor? k_scale=None, "
    "Tensor? v_scale=None, float k_factor=1.0, float v_factor=1.0, bool keeps_lse=False"
)
_DENSE_SCHEMA = Schema(
    inputs="Tensor x, Tensor? k, Tensor? v, Tensor? key_start, Tensor? key_end, Tensor? origin",
    field_names={"x": "q"},
    outputs="Tensor(a0!) out",
    options=_OPTIONS,
)
_VARLEN_SCHEMA = Schema(
    inputs="Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_k, "
    "Tensor? block_table",
    outputs="Tensor(a0!) out",
    options=_OPTIONS,
)
ATTENTION_OPERATION = _define_operation("attention", checks.check_dense_arguments, _DENSE_SCHEMA)
VARLEN_OPERATION = _define_operation("varlen_attention", checks.check_varlen_arguments, _VARLEN_SCHEMA)
_dispatch_dense = library.register_operation(ATTENTION_OPERATION)
_dispatch_varlen = library.register_operation(VARLEN_OPERATION)
