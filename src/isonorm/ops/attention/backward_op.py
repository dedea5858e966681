"""The operation that computes the gradients of `attention` and `varlen_attention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm.backends import loader
from isonorm.ops.attention.backward_problem import BackwardOperands, BackwardParams, make_backward_problem
from isonorm.runtime import library
from isonorm.runtime.operation import Epilogue, Operation, PreparedLaunch, TensorSpec
from isonorm.runtime.plan import to_tuple
from isonorm.runtime.plan_cache import run_operation
from isonorm.runtime.schema import Schema

_OUTPUTS = ("d_q", "d_k", "d_v", "delta")
_VECTORIZED = ("q", "k", "v", "out", "d_out", "d_q", "d_k", "d_v")
_INDICES = ("key_start", "key_end", "origin", "cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table")

Checked = tuple[BackwardParams, dict[str, TensorSpec]]


def run_backward(params: BackwardParams, operands: BackwardOperands[Any]) -> tuple[Tensor, ...]:
    """Return those gradients of q, k, v and sinks that `params` requests, in that order."""
    return to_tuple(run_operation(BACKWARD_OPERATION, params, operands, _dispatch))


def _make_gradient_specs(params: BackwardParams, operands: BackwardOperands[Any]) -> dict[str, TensorSpec]:
    inputs = {"d_q": operands.q, "d_k": operands.k, "d_v": operands.v}
    return {name: _make_gradient_spec(tensor) for name, tensor in inputs.items() if getattr(params, f"needs_{name}")}


def _make_gradient_spec(tensor: Tensor) -> TensorSpec:
    """Heads and positions keep their order in memory, so that the projection's backward pass needs no copy."""
    if tensor.ndim == 4 and tensor.stride(1) < tensor.stride(2):
        _, heads, length, dim = tensor.shape
        return TensorSpec(tensor.shape, tensor.dtype, (length * heads * dim, dim, heads * dim, 1))
    return TensorSpec(tensor.shape, tensor.dtype)


def _check_outputs(params: BackwardParams, operands: BackwardOperands[Any]) -> Checked:
    """The forward call has checked the inputs."""
    return params, _make_gradient_specs(params, operands) | {"delta": TensorSpec(operands.lse.shape, torch.float32)}


def _check_results(params: BackwardParams, operands: BackwardOperands[Any]) -> Checked:
    results = _make_gradient_specs(params, operands)
    if params.needs_d_sinks:  # the epilogue returns it in place of delta
        results["delta"] = TensorSpec(operands.sinks.shape, operands.sinks.dtype)
    return params, results


def _reduce_sink_gradient(
    params: BackwardParams, operands: BackwardOperands[Any], outputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """A sink is a key whose value is zero, so its gradient is the sum of `-p * delta` over its head's queries."""
    *gradients, delta = outputs
    if not params.needs_d_sinks:
        return gradients
    sinks = operands.sinks.detach()
    weights = (sinks - operands.lse.movedim(1, -1)).exp_().movedim(-1, 1)
    terms = weights.mul_(delta).masked_fill_(delta == 0, 0.0)  # a weight is NaN if both sink and lse are infinite
    total = terms.sum([dim for dim in range(terms.ndim) if dim != 1], dtype=torch.float64)
    return [*gradients, total.neg_().to(sinks.dtype)]


def _prepare_launch(params: BackwardParams, operands: BackwardOperands[Any], alignment: int) -> PreparedLaunch:
    problem, device = make_backward_problem(params, operands, alignment), operands.q.device
    return loader.load_backend(device, "attention", "backward_launch").prepare_launch(problem, device)


def _run_empty(_: BackwardParams, operands: BackwardOperands[Any]) -> None:
    for name in _OUTPUTS:
        if (output := getattr(operands, name)) is not None:
            output.zero_()


BACKWARD_OPERATION = Operation(
    name="attention_backward",
    params_type=BackwardParams,
    operands_type=BackwardOperands,
    outputs=dict.fromkeys(_OUTPUTS, ()),
    check=_check_outputs,
    prepare_launch=_prepare_launch,
    run_empty=_run_empty,
    unaligned_operands=tuple(name for name in BackwardOperands._fields if name not in _VECTORIZED),
    plan_key=("q", -1),
    dynamic_sizes=dict.fromkeys(("q", "k", "v", "out", "d_out"), 1) | dict.fromkeys(("lse", *_INDICES), 0),
    schema=Schema(
        inputs="Tensor q, Tensor k, Tensor v, Tensor? key_start, Tensor? key_end, Tensor? origin, "
        "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_k, Tensor? block_table, Tensor? sinks, "
        "Tensor? k_scale, Tensor? v_scale, Tensor out, Tensor lse, Tensor d_out",
        options="bool causal, int? window, float scale, float? softcap, float k_factor, float v_factor, "
        "bool needs_d_q, bool needs_d_k, bool needs_d_v, bool needs_d_sinks",
    ),
    epilogue=Epilogue(_check_results, _reduce_sink_gradient),
)
_dispatch = library.register_operation(BACKWARD_OPERATION)
