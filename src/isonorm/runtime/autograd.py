"""Autograd support. Eager calls and operators share `AutogradSpec`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from isonorm.core import torch_private
from isonorm.runtime import plan_cache
from isonorm.runtime.operation import Derivative, Operation

MAX_CACHED_SPECS = 4096

_specs: dict[tuple[Any, ...], "AutogradSpec"] = {}


def get_derivative(operation: Operation) -> Derivative:
    """Return the operation's derivative, or else one that saves no tensor and raises in the backward pass."""

    def raise_not_implemented(*_: Any) -> NoReturn:
        raise NotImplementedError(f"isonorm::{operation.name} has no gradient; detach its inputs or its results")

    return operation.derivative or Derivative(raise_not_implemented, lambda *_: operation.operands_type._fields)


class AutogradSpec:
    """The state that is common to all calls with the same params, dtypes, last dimensions and `requires_grad` flags."""

    def __init__(self, operation: Operation, derivative: Derivative, params: Any, operands: Any) -> None:
        self.operation, self.derivative = operation, derivative
        self.params, outputs = operation.check(params, operands)
        inputs = {name: tensor for name, tensor in operands._asdict().items() if tensor is not None}
        self.input_names = list(inputs)
        self.grad_dtypes = {name: tensor.dtype for name, tensor in inputs.items() if tensor.requires_grad}
        self.result_count = len([name for name in outputs if name not in derivative.internal_outputs])
        # Both lists have an item for each input, then for each output.
        self.operand_indices = [operands._fields.index(name) for name in (*inputs, *outputs)]
        unused = derivative.get_unused_tensors(self.params, self.grad_dtypes)
        self.is_saved = [name not in unused for name in (*inputs, *outputs)]

    def scatter_operands(self, indices: Sequence[int], tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return the fields of the operands, with `tensors` at `indices` and None elsewhere."""
        operands: list[Tensor | None] = [None] * len(self.operation.operands_type._fields)
        for index, tensor in zip(indices, tensors, strict=False):
            operands[index] = tensor
        return operands

    def setup_context(self, ctx: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        tensors = zip((*inputs, *outputs), self.is_saved, strict=True)
        ctx.save_for_backward(*[tensor if is_saved else None for tensor, is_saved in tensors])
        ctx.mark_non_differentiable(*outputs[self.result_count :])
        ctx.set_materialize_grads(False)
        ctx.spec = self

    def compute_gradients(self, ctx: Any, grad_outputs: Sequence[Tensor | None]) -> dict[str, Tensor]:
        if torch.is_grad_enabled():
            raise NotImplementedError("isonorm's gradients cannot be differentiated again; use create_graph=False")
        if all(gradient is None for gradient in grad_outputs):
            return {}
        make_operands, output_indices = (
            self.operation.operands_type._make,
            self.operand_indices[len(self.input_names) :],
        )
        saved = make_operands(self.scatter_operands(self.operand_indices, ctx.saved_tensors))
        dense_grads = make_operands(self.scatter_operands(output_indices, [*map(_materialize, grad_outputs)]))
        gradients = self.derivative.backward(self.params, saved, dense_grads, self.grad_dtypes)
        return {name: gradients[name] for name in self.grad_dtypes if name in gradients}


def _materialize(gradient: Tensor | None) -> Tensor | None:
    """Autograd may pass a sparse gradient, as from an embedding, or zeros with no storage, as from `sgn`."""
    if gradient is None:
        return None
    if gradient.is_sparse:
        return gradient.to_dense()
    return gradient.clone() if torch_private.is_zero_tensor(gradient) else gradient


def run_with_autograd(operation: Operation, derivative: Derivative, params: Any, operands: Any) -> Any:
    """Run an eager call on ordinary tensors. This has a fraction of the overhead of an operator's autograd kernel."""
    key = (operation, params, *[None if t is None else (t.dtype, t.shape[-1:], t.requires_grad) for t in operands])
    try:
        spec = _specs[key]
    except (KeyError, TypeError):  # a new call, or an invalid argument
        if len(_specs) >= MAX_CACHED_SPECS:
            _specs.clear()
        spec = _specs[key] = AutogradSpec(operation, derivative, derivative.get_training_params(params), operands)
    outputs = _OperationFunction.apply(spec, *[tensor for tensor in operands if tensor is not None])
    return outputs[: spec.result_count] if spec.result_count > 1 else outputs[0]


class _OperationFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: AutogradSpec, *inputs: Tensor) -> tuple[Tensor, ...]:
        operands = tuple(spec.scatter_operands(spec.operand_indices, inputs))
        outputs = plan_cache.run_without_dispatch(spec.operation, spec.params, operands)
        spec.setup_context(ctx, inputs, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        return None, *map(ctx.spec.compute_gradients(ctx, grad_outputs).get, ctx.spec.input_names)
