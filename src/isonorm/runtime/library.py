"""The `torch.library` operators, and the dispatch of calls that are compiled, traced, sharded or differentiated.

An operation has `name`, which returns new tensors, and may have `name_into`, which writes to the caller's.
`torch.compile` gets `name_compiled` for the first, which it traces to `name_packed` where no gradient is needed. That
has two arguments and no autograd kernel, and takes a quarter of the host time.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from isonorm.core import torch_private
from isonorm.runtime import autograd, dtensor, plan_cache, schema
from isonorm.runtime.operation import CheckFn, Derivative, Operation
from isonorm.runtime.plan import allocate_outputs
from isonorm.runtime.schema import Signature

_library = torch.library.Library("isonorm", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag,)  # the compiler can be set to refuse operators without it
_MAX_PARSED_CALLS = 4096


def register_operation(operation: Operation) -> plan_cache.DispatchFn:
    """Define the operators of `operation`, and return the `dispatch` argument for `run_operation`."""
    if (declared := operation.schema) is None:
        raise TypeError(f"operation {operation.name} must have a schema, got None")
    make_signature = functools.partial(
        Signature,
        params_type=operation.params_type,
        operands_type=operation.operands_type,
        field_names=declared.field_names or {},
    )
    derivative = autograd.get_derivative(operation)
    signature = make_signature((declared.inputs, declared.options))
    allocating = _define_allocating(operation, signature, derivative)
    compiled = _define_compiled(operation, signature, allocating)
    if declared.outputs:
        mutating_signature = make_signature((declared.inputs, declared.outputs, declared.options))
        mutating = _define_mutating(operation, mutating_signature)
    output_names, check = tuple(operation.outputs), _get_traced_check(operation)

    def dispatch(params: Any, operands: Any) -> Any:
        allocates = all(getattr(operands, name) is None for name in output_names)
        # An eager call on ordinary tensors comes here only if it needs a gradient.
        if allocates and not torch.compiler.is_compiling() and plan_cache.can_bypass_dispatcher(operands):
            return autograd.run_with_autograd(operation, derivative, params, operands)
        differentiated = plan_cache.needs_gradient(operands)
        if differentiated and not allocates:
            raise RuntimeError("outputs cannot be given for tensors that require grad; use torch.no_grad()")
        if is_sharded(operands):
            return dtensor.run_sharded(operation, params, operands, dispatch)
        params, outputs = check(derivative.get_training_params(params) if differentiated else params, operands)
        if torch_private.is_forward_ad_enabled() and any(_has_tangent(tensor) for tensor in operands):
            raise NotImplementedError("isonorm has no forward-mode derivatives; use backward")
        if not allocates:
            if not torch.compiler.is_compiling():
                _check_not_negated(operation, params, operands)
            with_outputs = allocate_outputs(operands, outputs)
            mutating(*mutating_signature.flatten(params, with_outputs))
            return plan_cache.get_results(with_outputs, outputs)
        uses_stable_operator = not torch.compiler.is_dynamo_compiling() or torch_private.is_exporting()
        results = (allocating if uses_stable_operator else compiled)(*signature.flatten(params, operands))
        result_count = len([name for name in outputs if not (differentiated and name in derivative.internal_outputs)])
        return tuple(results[:result_count]) if result_count > 1 else results[0]

    return dispatch


def is_sharded(operands: Any) -> bool:
    return any(dtensor.is_dtensor(tensor) for tensor in operands)


def _check_not_negated(operation: Operation, params: Any, operands: Any) -> None:
    """PyTorch resolves such a view for an operator that reads it, but not for one with optional outputs."""
    for name in operation.outputs:
        if (tensor := getattr(operands, name)) is not None and tensor.is_neg():
            label = operation.get_labels(params).get(name, name)
            raise ValueError(f"{label} must be an ordinary tensor, got a lazily negated view")


def _has_tangent(tensor: Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


def _define(name: str, declaration: str, kernel: Callable[..., Any], run_fake: Callable[..., Any] | None) -> Any:
    """Define an operator, and return it. One with no `run_fake` is decomposed by tracers."""
    _library.define(name + declaration, tags=_TAGS)
    _library.impl(name, kernel, "CompositeExplicitAutograd" if run_fake else "CompositeImplicitAutograd")
    if run_fake:
        torch.library.register_fake(f"isonorm::{name}", run_fake, lib=_library)
    return getattr(torch.ops.isonorm, name).default


def _get_traced_check(operation: Operation) -> CheckFn:
    return operation.check if operation.epilogue is None else operation.epilogue.check


def _allocate_results(operation: Operation, params: Any, operands: Any) -> list[Tensor]:
    _, outputs = _get_traced_check(operation)(params, operands)
    return [spec.allocate(operands[0]) for spec in outputs.values()]


def _define_allocating(operation: Operation, signature: Signature, derivative: Derivative) -> Any:
    def run(*arguments: Any) -> list[Tensor]:
        return list(plan_cache.run_without_dispatch(operation, *signature.unflatten(arguments)))

    def run_fake(*arguments: Any) -> list[Tensor]:
        return _allocate_results(operation, *signature.unflatten(arguments))

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        params, operands = signature.unflatten(inputs)
        spec = autograd.AutogradSpec(operation, derivative, params, operands)
        spec.setup_context(ctx, [tensor for tensor in operands if tensor is not None], output)

    def backward(ctx: Any, grad_outputs: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        names = signature.names[: len(ctx.needs_input_grad)]
        return tuple(map(ctx.spec.compute_gradients(ctx, grad_outputs).get, names))

    allocating = _define(operation.name, f"({signature.text}) -> Tensor[]", run, run_fake)
    torch.library.register_autograd(allocating, backward, setup_context=setup_context, lib=_library)
    return allocating


def _define_mutating(operation: Operation, signature: Signature) -> Any:
    def run(*arguments: Any) -> None:
        plan_cache.run_operation(operation, *signature.unflatten(arguments), None)

    def run_fake(*arguments: Any) -> None:
        operands = signature.unflatten(arguments)[1]
        for name in operation.outputs:
            is_dynamic = (tensor := getattr(operands, name)) is not None and type(tensor.storage_offset()) is not int
            if is_dynamic and not torch_private.register_storage_offset_lowering():
                raise NotImplementedError(
                    f"{name} must have a static storage offset under torch.compile with PyTorch {torch.__version__}; "
                    "pass dynamic=False"
                )

    return _define(f"{operation.name}_into", f"({signature.text}) -> ()", run, run_fake)


def _define_compiled(operation: Operation, signature: Signature, allocating: Any) -> Any:
    def run_packed(*arguments: Any) -> Any:
        if plan_cache.needs_gradient(arguments):
            return allocating(*arguments)
        indices = [index for index, argument in enumerate(arguments) if isinstance(argument, Tensor)]
        scalars = [None if index in indices else argument for index, argument in enumerate(arguments)]
        return packed([arguments[index] for index in indices], schema.serialize_scalars([indices, scalars]))

    @functools.lru_cache(_MAX_PARSED_CALLS)
    def parse_call(call: str) -> tuple[Any, Any]:
        """The params, and a function from the list of tensors and a final None to the operands."""
        indices, scalars = schema.deserialize_scalars(call)
        positions = {signature.names[index]: position for position, index in enumerate(indices)}
        select = operator.itemgetter(*[positions.get(name, -1) for name in operation.operands_type._fields])
        return signature.unflatten(scalars)[0], select

    def run(tensors: list[Any], call: str) -> list[Tensor]:
        params, select = parse_call(call)
        return list(plan_cache.run_without_dispatch(operation, params, select([*tensors, None])))

    def run_fake(tensors: list[Any], call: str) -> list[Tensor]:
        params, select = parse_call(call)
        return _allocate_results(operation, params, operation.operands_type(*select([*tensors, None])))

    packed = _define(f"{operation.name}_packed", "(Tensor[] tensors, str call) -> Tensor[]", run, run_fake)
    return _define(f"{operation.name}_compiled", f"({signature.text}) -> Tensor[]", run_packed, None)
