"""The derivative of `attention` and `varlen_attention`."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from isonorm.core.numerics import FLOAT_DTYPES
from isonorm.ops.attention.backward_op import run_backward
from isonorm.ops.attention.backward_problem import BackwardOperands, BackwardParams
from isonorm.ops.attention.problem import AttentionOperands, AttentionParams
from isonorm.runtime.operation import Derivative, GradDtypes

ForwardFn = Callable[[AttentionParams, AttentionOperands[Any]], Any]

_DIFFERENTIABLE = ("q", "k", "v", "sinks")  # in the order of `run_backward`'s results


def make_derivative(run_forward: ForwardFn) -> Derivative:
    """`run_forward` recomputes lse for a call that did not keep it, as in a program exported for inference."""
    return Derivative(
        backward=functools.partial(_compute_gradients, run_forward),
        get_unused_tensors=lambda params, _: () if params.keeps_lse else ("out",),
        get_training_params=lambda params: AttentionParams(*params)._replace(keeps_lse=True),
        internal_outputs=("lse",),
    )


def check_differentiable(operands: AttentionOperands[Any]) -> None:
    """Raise in the forward call if a tensor requires a gradient that the backward pass does not compute."""
    if torch.is_grad_enabled():
        names = [name for name, tensor in operands._asdict().items() if tensor is not None and tensor.requires_grad]
        _check_requested_gradients(operands, names)


def _check_requested_gradients(operands: AttentionOperands[Any], names: Collection[str]) -> None:
    for name in ("k_scale", "v_scale"):
        if name in names:
            raise NotImplementedError(
                f"{name} must not require grad, because a static scale has no gradient; detach it"
            )
    for name in ("k", "v"):
        if name in names and operands.block_table is not None:
            raise NotImplementedError(
                f"{name} must not require grad with a block_table, because a paged cache has no gradient; "
                "detach it, or pass packed keys and values"
            )
        if name in names and operands.k.dtype not in FLOAT_DTYPES:
            raise NotImplementedError(
                f"{name} must not require grad in {operands.k.dtype}, because an FP8 cache has no gradient; detach it"
            )


def _compute_gradients(
    run_forward: ForwardFn,
    params: AttentionParams,
    saved: AttentionOperands[Any],
    grad_outputs: AttentionOperands[Any],
    grad_dtypes: GradDtypes,
) -> dict[str, Tensor]:
    _check_requested_gradients(saved, grad_dtypes)
    if saved.lse is None:
        out, lse = run_forward(params._replace(keeps_lse=True), saved)
        saved = saved._replace(out=out, lse=lse)
    d_out = grad_outputs.out if grad_outputs.out.stride(-1) == 1 else grad_outputs.out.contiguous()
    tensors = saved._asdict() | {"d_out": d_out}
    options = params.causal, params.window, params.scale, params.softcap, params.k_factor, params.v_factor
    gradients = run_backward(
        BackwardParams(*options, *[name in grad_dtypes for name in _DIFFERENTIABLE]),
        BackwardOperands._make(map(tensors.get, BackwardOperands._fields)),
    )
    return dict(zip([name for name in _DIFFERENTIABLE if name in grad_dtypes], gradients, strict=True))
