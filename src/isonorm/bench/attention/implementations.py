"""The implementations in the attention benchmark.

Each binds a case's inputs to a call, or returns None if it does not support the case. The call returns the output, or
for "backward" the gradients of q, k and v. Conversions, such as gathering pages for SDPA, are not timed.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import isonorm
from isonorm.bench.attention.cases import KV_HEAD_COUNT, PAGE_SIZE, QUERY_HEAD_COUNT, AttentionCase
from isonorm.bench.attention.inputs import K_SCALE, V_SCALE, LogprobInputs, PackedInputs, PagedInputs
from isonorm.bench.implementations import Call
from isonorm.bench.reference import run_training_step
from isonorm.bench.runner import format_error

BindFn = Callable[[AttentionCase, Any], Call | None]


def bind_isonorm(case: AttentionCase, inputs: LogprobInputs | PackedInputs | PagedInputs) -> Call:
    if isinstance(inputs, LogprobInputs):
        return partial(isonorm.token_logprobs, inputs.logits, inputs.token_ids)
    if isinstance(inputs, PackedInputs):
        cu_seqlens = inputs.cu_seqlens
        return _bind_training_step(
            lambda x, k, v: isonorm.varlen_attention(x, k, v, cu_seqlens, cu_seqlens, causal=True), inputs
        )
    scales: dict[str, Any] = {"k_scale": K_SCALE, "v_scale": V_SCALE} if case.is_fp8 else {}
    return partial(
        isonorm.varlen_attention,
        inputs.q,
        inputs.k,
        inputs.v,
        inputs.cu_seqlens_q,
        seqused_k=inputs.seqused_k,
        block_table=inputs.block_table,
        causal=True,
        **scales,
    )


def bind_reference(case: AttentionCase, inputs: LogprobInputs | PackedInputs | PagedInputs) -> Call:
    """Bind PyTorch's operators, which support every case. Non-uniform batches run one sequence at a time."""
    if isinstance(inputs, LogprobInputs):
        logits, indices = inputs.logits, inputs.token_ids[:, None]
        return lambda: logits.log_softmax(-1, dtype=torch.float32).gather(-1, indices)[:, 0]
    return _bind_sdpa([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], case, inputs)


def _bind_training_step(forward: Callable[..., Tensor], inputs: PackedInputs) -> Call:
    return partial(run_training_step, forward, inputs.dy, x=inputs.q, k=inputs.k, v=inputs.v)


def _bind_sdpa(backends: list[SDPBackend], case: AttentionCase, inputs: PackedInputs | PagedInputs) -> Call:
    batch_shape = (case.batch_size, -1)
    if isinstance(inputs, PackedInputs):
        step = _bind_training_step(
            lambda x, k, v: _run_sdpa(backends, None, *(part.unflatten(0, batch_shape) for part in (x, k, v))), inputs
        )
        return _use_deterministic_algorithms()(step)
    if case.is_uniform:
        k, v = inputs.gather_keys_and_values(slice(None), case.length)
        return partial(_run_sdpa, backends, None, inputs.q.unflatten(0, batch_shape), k, v)

    calls = []
    for index, (q, length) in enumerate(
        zip(inputs.q.split(case.get_query_lengths()), case.get_key_lengths(), strict=True)
    ):
        mask = None
        if 1 < len(q) < length:  # `is_causal` would align the mask top-left
            mask = torch.ones(len(q), length, dtype=torch.bool, device=q.device).tril(length - len(q))
        k, v = inputs.gather_keys_and_values(slice(index, index + 1), length)
        calls.append(partial(_run_sdpa, backends, mask, q[None], k, v))
    return lambda: torch.cat([call() for call in calls])


def _run_sdpa(backends: list[SDPBackend], mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend over `[batch, tokens, heads, head_dim]` tensors, and return the packed output."""
    is_causal = mask is None and q.shape[1] > 1
    with sdpa_kernel(backends):
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)
    return output.transpose(1, 2).flatten(0, 1)


@contextlib.contextmanager
def _use_deterministic_algorithms() -> Iterator[None]:
    """Enable PyTorch's deterministic kernels, without the filling of new tensors that would slow the baseline."""
    options: Any = torch.utils.deterministic
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    was_filling, options.fill_uninitialized_memory = options.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)
        options.fill_uninitialized_memory = was_filling


def _bind_pytorch(case: AttentionCase, inputs: Any) -> Call | None:
    """On a GPU, attention has one baseline per SDPA backend instead."""
    return bind_reference(case, inputs) if isinstance(inputs, LogprobInputs) or inputs.q.is_cpu else None


def _bind_flash(case: AttentionCase, inputs: Any) -> Call | None:
    is_supported = case.name in ("decode", "prefill", "backward")
    return _bind_sdpa([SDPBackend.FLASH_ATTENTION], case, inputs) if is_supported else None


def _bind_cudnn(case: AttentionCase, inputs: Any) -> Call | None:
    return _bind_sdpa([SDPBackend.CUDNN_ATTENTION], case, inputs) if case.name in ("decode", "prefill") else None


def _bind_fa3(
    flash_attn: ModuleType, case: AttentionCase, inputs: Any, *, num_splits: int = 0, has_schedule: bool = False
) -> Call | None:
    """Bind vLLM's FlashAttention 3. `has_schedule` precomputes the tile schedule, as vLLM does once for all layers."""
    if not isinstance(inputs, PagedInputs):
        return None
    q = inputs.q.to(inputs.k.dtype)
    options: dict[str, Any] = {
        "max_seqlen_q": max(case.get_query_lengths()),
        "max_seqlen_k": case.length,
        "cu_seqlens_q": inputs.cu_seqlens_q,
        "causal": True,
        "num_splits": num_splits,
    }
    if has_schedule:
        options["scheduler_metadata"] = flash_attn.get_scheduler_metadata(
            batch_size=case.batch_size,
            num_heads_q=QUERY_HEAD_COUNT,
            num_heads_kv=KV_HEAD_COUNT,
            headdim=case.head_dim,
            cache_seqlens=inputs.seqused_k,
            qkv_dtype=q.dtype,
            page_size=PAGE_SIZE,
            **options,
        )
    if case.is_fp8:
        for name, scale in (("q_descale", 1.0), ("k_descale", K_SCALE), ("v_descale", V_SCALE)):
            options[name] = torch.full((case.batch_size, KV_HEAD_COUNT), scale, dtype=torch.float32, device=q.device)
    options |= {"seqused_k": inputs.seqused_k, "block_table": inputs.block_table, "fa_version": 3}
    return partial(flash_attn.flash_attn_varlen_func, q, inputs.k, inputs.v, **options)


_SDPA_BACKENDS: dict[str, BindFn] = {"cudnn": _bind_cudnn, "flash": _bind_flash}
_FA3_OPTIONS: dict[str, dict[str, Any]] = {
    "fa3": {},
    "fa3-aot": {"has_schedule": True},
    "fa3-1split": {"num_splits": 1},
}
BASELINES = (*_FA3_OPTIONS, *_SDPA_BACKENDS, "pytorch")


def load_implementations(baseline_names: list[str], device: torch.device) -> tuple[dict[str, BindFn], dict[str, str]]:
    """Return the implementations that can run on `device`, and the reason why each other GPU baseline cannot."""
    implementations: dict[str, BindFn] = {"isonorm": bind_isonorm}
    unavailable = {}
    for name in baseline_names:
        if name == "pytorch":
            implementations[name] = _bind_pytorch
        elif device.type == "cuda" and name in _SDPA_BACKENDS:
            implementations[name] = _SDPA_BACKENDS[name]
        elif device.type == "cuda":
            try:
                implementations[name] = partial(_bind_fa3, _import_fa3(), **_FA3_OPTIONS[name])
            except Exception as error:  # a broken installation can raise any exception
                unavailable[name] = format_error(error)
    return implementations, unavailable


def _import_fa3() -> ModuleType:
    flash_attn = importlib.import_module("vllm.vllm_flash_attn")
    if not flash_attn.FA3_AVAILABLE:
        raise ImportError(flash_attn.fa_version_unsupported_reason(3))
    return flash_attn
