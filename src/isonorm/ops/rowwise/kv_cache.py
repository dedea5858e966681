"""The public KV cache write, and the operation that runs it alone."""

from typing import Any

from torch import Tensor

from isonorm.backends import loader
from isonorm.ops.rowwise.kv_cache_checks import check_cache_arguments
from isonorm.ops.rowwise.kv_cache_problem import CacheOperands, CacheParams, make_cache_problems
from isonorm.runtime import library
from isonorm.runtime.operation import LaunchFn, Operation
from isonorm.runtime.plan_cache import DispatchFn, needs_gradient, run_operation
from isonorm.runtime.schema import Schema


class KVCacheWrite:
    """The `cache` argument of `qk_rms_norm` and `qk_rotary`: `write_kv_cache` of their k, in the same GPU launch.

    The arguments are those of `write_kv_cache`. They are validated by the call that uses them.
    """

    __slots__ = ("k_cache", "k_factor", "k_scale", "slots", "v", "v_cache", "v_factor", "v_scale")

    def __init__(
        self,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        *,
        k_scale: Tensor | float = 1.0,
        v_scale: Tensor | float = 1.0,
    ) -> None:
        self.v, self.k_cache, self.v_cache, self.slots = v, k_cache, v_cache, slots
        self.k_scale, self.k_factor = _split_scale(k_scale)
        self.v_scale, self.v_factor = _split_scale(v_scale)


def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | float = 1.0,
    v_scale: Tensor | float = 1.0,
) -> None:
    """Write each token's k and v into a slot of the caches that `varlen_attention` reads, in one GPU launch.

    No other byte of a cache changes. An FP8 cache receives the data of `quantize(k, FP8(scale=k_scale))`.

    Args:
        k: `[tokens, kv_heads, d]` or `[tokens, kv_heads * d]`, in float32, bfloat16 or float16, with any strides.
        v: Like k, but its d may differ.
        k_cache: `[pages, page_size, kv_heads, d]` or `[slots, kv_heads, d]`, with any strides. It is in k's dtype, or
            in float8_e4m3fn, float8_e5m2 or float8_e4m3fnuz.
        v_cache: The same for v. The caches may be interleaved views of one pool.
        slots: `[tokens]`, int32 or int64, read on the device: `page * page_size + offset` for each token. A negative
            or out-of-range slot writes nothing. A slot that several tokens name gets an unspecified mix of them.
        k_scale: For FP8, the positive factor that dequantizes `k_cache`: a number, or a tensor with 1 or `kv_heads`
            elements.
        v_scale: The same for `v_cache`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or a cache overlaps itself or another tensor.
        RuntimeError: A tensor requires a gradient, and gradients are enabled.
    """
    k_tensor, k_factor = _split_scale(k_scale)
    v_tensor, v_factor = _split_scale(v_scale)
    run_cache_write((k_factor, v_factor), (k, v, slots, k_tensor, v_tensor, k_cache, v_cache))


def _split_scale(scale: Any) -> tuple[Tensor | None, Any]:
    """Return the scale's operand and its parameter."""
    if type(scale) is not float and isinstance(scale, Tensor):  # the first test is much faster
        return scale, 1.0
    return None, scale


def run_cache_write(params: tuple[Any, ...], operands: tuple[Any, ...]) -> None:
    """Run the write for the fields of `CacheParams` and of `CacheOperands`."""
    run_operation(CACHE_WRITE_OPERATION, params, operands, _dispatch)


def register_cache_operation(operation: Operation) -> DispatchFn:
    """Like `library.register_operation`, with a dispatch function that refuses gradients and DTensors."""
    dispatch_to_operator = library.register_operation(operation)

    def dispatch(params: Any, operands: Any) -> Any:
        if needs_gradient(operands):
            raise RuntimeError("a KV cache write has no gradient, got a tensor that requires grad; use torch.no_grad()")
        if library.is_sharded(operands):
            raise TypeError("a KV cache write requires local tensors, got a DTensor; use to_local()")
        if operands.k_cache is None or operands.v_cache is None:  # the runtime would allocate them, as it does outputs
            raise TypeError("k_cache and v_cache must be tensors, got None")
        return dispatch_to_operator(params, operands)

    return dispatch


def _prepare_launch(params: CacheParams, operands: CacheOperands[Any], alignment: int) -> LaunchFn:
    device = operands.k.device
    backend = loader.load_backend(device, "rowwise", "kv_cache_launch")
    return backend.prepare_launch(*make_cache_problems(params, operands, alignment), device)


CACHE_WRITE_OPERATION = Operation(
    name="write_kv_cache",
    params_type=CacheParams,
    operands_type=CacheOperands,
    outputs={"k_cache": (), "v_cache": ()},
    unaligned_operands=("slots", "k_scale", "v_scale"),
    check=check_cache_arguments,
    prepare_launch=_prepare_launch,
    plan_key=("k", -1),
    dynamic_sizes=dict.fromkeys(("k", "v", "k_cache", "v_cache"), 1) | {"slots": 0},
    schema=Schema(
        inputs="Tensor k, Tensor v, Tensor slots, Tensor? k_scale, Tensor? v_scale",
        outputs="Tensor(a0!) k_cache, Tensor(a1!) v_cache",
        options="float k_factor, float v_factor",
    ),
)
_dispatch = register_cache_operation(CACHE_WRITE_OPERATION)
