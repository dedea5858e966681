"""The operation behind the gradients of the norms and activations: one pass over each row."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isonorm.backends import loader
from isonorm.core.strides import RowView, coalesce_dimensions, get_broadcast_strides
from isonorm.ops.rowwise.backward_problem import PARAMETERS, BackwardOperands, BackwardProblem
from isonorm.ops.rowwise.problem import RowParams, make_row_params
from isonorm.runtime import library
from isonorm.runtime.operation import Epilogue, Operation, PreparedLaunch, TensorSpec
from isonorm.runtime.plan import to_tuple
from isonorm.runtime.plan_cache import run_operation
from isonorm.runtime.schema import Schema

INPUTS = BackwardOperands._fields[: BackwardOperands._fields.index("d_x")]
OUTPUTS = tuple(name for name in BackwardOperands._fields if name.startswith("d_"))


class BackwardParams(NamedTuple):
    function: str
    weight_offset: float
    round_to: torch.dtype
    addend_dtype: torch.dtype
    grad_names: str  # the inputs whose gradients are returned, in order and separated by spaces

    @property
    def forward(self) -> RowParams:
        return make_row_params(self.function, weight_offset=self.weight_offset, round_to=self.round_to)


def run_backward(
    *,
    function: str,
    weight_offset: float,
    round_to: torch.dtype,
    addend_dtype: torch.dtype,
    grad_names: Sequence[str],
    **inputs: Any,
) -> dict[str, Tensor]:
    """Return the gradient of each of `grad_names`, which are in the order of `INPUTS`. `inputs` has those by name."""
    if is_single_row := inputs["x"].ndim == 1:  # the kernels need a leading dimension
        inputs = {name: None if tensor is None else tensor[None] for name, tensor in inputs.items()}
    params = (function, weight_offset, round_to, addend_dtype, " ".join(grad_names))
    operands = tuple(map(inputs.get, BackwardOperands._fields))
    gradients = to_tuple(run_operation(BACKWARD_OPERATION, params, operands, _dispatch))
    return dict(zip(grad_names, [gradient[0] for gradient in gradients] if is_single_row else gradients, strict=True))


def _describe_gradients(
    params: BackwardParams, operands: BackwardOperands[Any]
) -> tuple[BackwardParams, dict[str, TensorSpec]]:
    """A gradient has the shape and dtype of its input. This adds no guard on a symbolic size."""
    specs = {}
    for name in params.grad_names.split():
        tensor = operands.x if name == "addend" else getattr(operands, name)
        specs[f"d_{name}"] = TensorSpec(tensor.shape, params.addend_dtype if name == "addend" else tensor.dtype)
    return params, specs


def _reduce_gradients(
    params: BackwardParams, operands: BackwardOperands[Any], partial: Sequence[Tensor]
) -> list[Tensor]:
    """Sum over the broadcast dimensions that the kernels did not reduce."""
    _, specs = _describe_gradients(params, operands)
    return [
        tensor
        if (tensor.shape, tensor.dtype) == (spec.shape, spec.dtype)
        else tensor.sum_to_size(spec.shape).to(spec.dtype)
        for tensor, spec in zip(partial, specs.values(), strict=True)
    ]


def _choose_reduction_dim(operands: BackwardOperands[Any]) -> tuple[int, tuple[bool, ...]]:
    """Return the longest leading dimension as a negative index, and which of PARAMETERS are broadcast along it."""
    dim = operands.x.shape.index(max(operands.x.shape[:-1])) - operands.x.ndim
    parameters = (getattr(operands, name) for name in PARAMETERS)
    return dim, tuple(t is not None and (t.ndim < -dim or t.shape[dim] == 1) for t in parameters)


def _describe_kernel_outputs(
    params: BackwardParams, operands: BackwardOperands[Any]
) -> tuple[BackwardParams, dict[str, TensorSpec]]:
    """A parameter's gradient stays in float32 if it has yet to be summed along other dimensions."""
    (dim, is_broadcast), x = _choose_reduction_dim(operands), operands.x
    outputs = {"x": TensorSpec(x.shape, x.dtype), "addend": TensorSpec(x.shape, params.addend_dtype)}
    for name, is_reduced in zip(PARAMETERS, is_broadcast, strict=True):
        if (parameter := getattr(operands, name)) is not None:
            shape = (*x.shape[:dim], 1, *x.shape[dim + 1 :]) if is_reduced else x.shape
            is_complete = parameter.numel() == math.prod(shape)
            outputs[name] = TensorSpec(shape, parameter.dtype if is_complete else torch.float32)
    return params, {f"d_{name}": outputs[name] for name in params.grad_names.split()}


def make_backward_problem(operands: BackwardOperands[Any], alignment: int) -> BackwardProblem:
    (dim, is_broadcast), x = _choose_reduction_dim(operands), operands.x
    slices = [None if t is None else t[(None,) * (x.ndim - t.ndim)].select(dim, 0) for t in operands]
    outer_shape, outer_views = coalesce_dimensions(slices, x.select(dim, 0).shape[:-1])
    views: BackwardOperands[RowView | None] = BackwardOperands._make(
        view and view._replace(row_strides=(*view.row_strides, get_broadcast_strides(tensor, x.ndim)[dim]))
        for tensor, view in zip(operands, outer_views, strict=True)
    )
    return BackwardProblem((*outer_shape, x.shape[dim]), x.shape[-1], views, is_broadcast, alignment)


def _run_empty(_: BackwardParams, operands: BackwardOperands[Any]) -> None:
    for name in OUTPUTS:
        if (gradient := getattr(operands, name)) is not None:
            gradient.zero_()


def _prepare_launch(params: BackwardParams, operands: BackwardOperands[Any], alignment: int) -> PreparedLaunch:
    problem, device = make_backward_problem(operands, alignment), operands.x.device
    return loader.load_backend(device, "rowwise", "backward_launch").prepare_launch(params.forward, problem, device)


BACKWARD_OPERATION = Operation(
    name="rows_backward",
    params_type=BackwardParams,
    operands_type=BackwardOperands,
    outputs=dict.fromkeys(OUTPUTS, ()),
    unaligned_operands=("statistics",),
    check=_describe_kernel_outputs,
    prepare_launch=_prepare_launch,
    run_empty=_run_empty,
    plan_key=("x", -1),
    dynamic_sizes=dict.fromkeys(INPUTS, 1),
    schema=Schema(
        inputs="Tensor? x, Tensor? statistics, Tensor? dy, Tensor? dh, Tensor? addend, Tensor? gate, Tensor? weight, "
        "Tensor? bias, Tensor? mod_scale, Tensor? mod_shift",
        options="str function, float weight_offset, ScalarType round_to, ScalarType addend_dtype, str wanted",
        field_names={"wanted": "grad_names"},
    ),
    epilogue=Epilogue(_describe_gradients, _reduce_gradients),
)
_dispatch = library.register_operation(BACKWARD_OPERATION)
