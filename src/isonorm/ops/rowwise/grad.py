"""The gradients of a row operation. A rotation or a SiLU gate is differentiated as the equivalent unfused call."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from isonorm.ops.rowwise import backward_op
from isonorm.ops.rowwise.checks import BIASES
from isonorm.ops.rowwise.problem import Gating, RowOperands, RowParams, make_row_operands, make_row_params
from isonorm.recipe import Rotation
from isonorm.runtime.operation import GradDtypes

ForwardFn = Callable[[RowParams, RowOperands[Any]], Any]


def get_training_params(params: RowParams) -> RowParams:
    """With a gate after the norm, the backward pass recomputes the norm, and its statistics with it."""
    is_recomputed = params.gating is not None and not Gating(*params.gating).gate_first
    keeps_statistics = params.normalizes and params.encoding is None and not is_recomputed
    fields: dict[str, Any] = params._asdict() | {"keeps_statistics": keeps_statistics}
    return RowParams(**fields)


def get_unused_tensors(params: RowParams, grad_dtypes: GradDtypes) -> Collection[str]:
    unused = {"out", "codes", "scale"}
    if not params.round_sum:
        return unused
    unused.add("residual")
    reads_x = "gate" in grad_dtypes or "gate_bias" in grad_dtypes if params.adds else params.function != "none"
    if not reads_x:
        unused.add("x")
    if params.only_adds:
        unused.add("residual_out")
    return unused


def compute_gradients(
    forward: ForwardFn,
    params: RowParams,
    saved: RowOperands[Any],
    grad_outputs: RowOperands[Any],
    grad_dtypes: GradDtypes,
) -> dict[str, Tensor]:
    if grad_outputs.codes is not None or grad_outputs.scale is not None or grad_outputs.global_scale is not None:
        raise NotImplementedError("quantized results have no gradient; detach them, or train without quant")
    dy = grad_outputs.out
    if params.rotation is not None:
        if "cos" in grad_dtypes or "sin" in grad_dtypes:
            raise NotImplementedError("a Rope's tables have no gradient; detach cos and sin")
        dtype = params.rotated_dtype if params.normalizes else grad_dtypes["x"]
        sin = _transpose_rotation(params.rotation, saved.sin)
        dy = forward(
            make_row_params("none", out_dtype=dtype, rotation=params.rotation),
            make_row_operands(x=dy, cos=saved.cos, sin=sin, positions=saved.positions),
        )
        if not params.normalizes:
            return {"x": dy}
    if params.gating is not None:
        return _differentiate_gated_norm(forward, params, params.gating, saved, dy, grad_dtypes)
    return _differentiate_pass(forward, params, saved, dy, grad_outputs.residual_out, grad_dtypes)


def _differentiate_gated_norm(
    forward: ForwardFn, params: RowParams, gating: Gating, saved: RowOperands[Any], dy: Tensor, grad_dtypes: GradDtypes
) -> dict[str, Tensor]:
    inner_dtype, x, weight = gating.inner_dtype, saved.x, saved.weight
    norm_params = params._replace(gating=None, keeps_statistics=False)
    norm_grad_dtypes = {name: grad_dtypes[name] for name in ("weight",) if name in grad_dtypes} | {"x": inner_dtype}
    silu_params = make_row_params("silu", out_dtype=inner_dtype)
    silu_grad_dtypes = {"x": inner_dtype, "weight": inner_dtype}
    if gating.gate_first:
        silu_inputs = make_row_operands(x=saved.gate, weight=x)
        norm_inputs = make_row_operands(x=forward(silu_params, silu_inputs), weight=weight, statistics=saved.statistics)
        norm_grads = _differentiate_pass(forward, norm_params, norm_inputs, dy, None, norm_grad_dtypes)
        silu_grads = _differentiate_pass(forward, silu_params, silu_inputs, norm_grads["x"], None, silu_grad_dtypes)
        return norm_grads | {"gate": silu_grads["x"], "x": silu_grads["weight"]}
    y, statistics = forward(
        norm_params._replace(out_dtype=inner_dtype, keeps_statistics=True), make_row_operands(x=x, weight=weight)
    )
    silu_inputs = make_row_operands(x=saved.gate, weight=y)
    silu_grads = _differentiate_pass(forward, silu_params, silu_inputs, dy, None, silu_grad_dtypes)
    norm_inputs = make_row_operands(x=x, weight=weight, statistics=statistics)
    norm_grads = _differentiate_pass(forward, norm_params, norm_inputs, silu_grads["weight"], None, norm_grad_dtypes)
    return norm_grads | {"gate": silu_grads["x"]}


def _transpose_rotation(rotation: Rotation, sin: Tensor) -> Tensor:
    """Return the sin table of the transposed rotation."""
    if not rotation.per_column:
        return -sin
    pairs, dim = (sin.unflatten(-1, (-1, 2)), -1) if rotation.interleaved else (sin.unflatten(-1, (2, -1)), -2)
    return -pairs.flip(dim).flatten(-2)


def _differentiate_pass(
    forward: ForwardFn,
    params: RowParams,
    saved: RowOperands[Any],
    dy: Tensor | None,
    dh: Tensor | None,
    grad_dtypes: GradDtypes,
) -> dict[str, Tensor]:
    """Return the gradients of a norm or an activation and its parameters, and of a preceding residual sum."""
    if dy is None:  # only h was used, which depends on no parameter but the gate
        params, dy, dh = params._replace(function="none"), dh, None
        saved = make_row_operands(x=saved.x, gate=saved.gate, gate_bias=saved.gate_bias, residual_out=dy)
        grad_dtypes = {
            name: grad_dtypes[name] for name in ("x", "residual", "gate", "gate_bias") if name in grad_dtypes
        }
    h, statistics = saved.residual_out if params.adds else saved.x, saved.statistics
    if params.normalizes and not params.round_sum:  # the unrounded sum was never stored
        h = saved.residual.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        terms = make_row_operands(x=saved.x, residual=h, gate=saved.gate, gate_bias=saved.gate_bias, residual_out=h)
        forward(make_row_params("none", adds=True), terms)
    if params.normalizes and statistics is None:  # the call was traced with no input that required a gradient
        norm_params = make_row_params(params.function, eps=params.eps, out_dtype=h.dtype, keeps_statistics=True)
        _, statistics = forward(norm_params, make_row_operands(x=h))

    has_separate_addend = params.adds and (saved.gate is not None or grad_dtypes.get("x") != h.dtype)
    sources, grad_names = _map_gradient_sources(tuple(grad_dtypes), has_separate_addend)
    if not grad_names:
        return {}
    gradients = backward_op.run_backward(
        function=params.function,
        weight_offset=params.weight_offset,
        round_to=params.round_to,
        addend_dtype=grad_dtypes.get("x", h.dtype),
        grad_names=grad_names,
        x=h,
        statistics=statistics,
        dy=dy,
        dh=dh,
        addend=saved.x if "gate" in grad_names else None,
        gate=_add_bias(saved.gate, saved.gate_bias),
        weight=saved.weight,
        bias=saved.bias,
        mod_scale=_add_bias(saved.mod_scale, saved.mod_scale_bias),
        mod_shift=_add_bias(saved.mod_shift, saved.mod_shift_bias),
    )
    return {
        name: _reduce_like(gradients[source], getattr(saved, name)) if source in BIASES.values() else gradients[source]
        for name, source in sources.items()
    }


@functools.cache
def _map_gradient_sources(names: tuple[str, ...], has_separate_addend: bool) -> tuple[dict[str, str], list[str]]:
    """Return the backward operand whose gradient each of `names` takes, and those operands in the kernel's order."""
    aliases = BIASES | {"x": "addend" if has_separate_addend else "x", "residual": "x"}
    sources = {name: aliases.get(name, name) for name in names}
    return sources, [name for name in backward_op.INPUTS if name in sources.values()]


def _add_bias(parameter: Any, bias: Tensor | None) -> Any:
    return parameter if bias is None else parameter.float() + bias


def _reduce_like(gradient: Tensor, tensor: Tensor) -> Tensor:
    """A parameter and its bias are differentiated as their sum, to whose shape both broadcast."""
    return gradient.sum_to_size(tensor.shape).to(tensor.dtype)
