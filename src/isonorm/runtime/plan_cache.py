"""The entry point of an eager call, and the caches that let it skip validation and launch preparation.

A call is served by the first of these that matches:

1. A recent binding with the same params and the same element count in the first operand. This is the hot path.
2. A binding in the table of a `Plan`, which is found by the params and the operation's plan key.
3. A new binding of that plan. The operation's `check` and `prepare_launch` run again.
4. A new plan.
"""

import collections
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from isonorm.core import torch_private
from isonorm.runtime import aliasing
from isonorm.runtime.operation import Operation, TensorSpec
from isonorm.runtime.plan import Plan, allocate_outputs, run_epilogue, to_tuple

DispatchFn = Callable[[Any, Any], Any]  # takes params and operands, and sends the call through PyTorch


class _FifoPolicy:
    """Bounds the entries of tables that map a key to a tuple, newest first. A thread race can only drop an entry."""

    def __init__(self, max_entries: int, max_entries_per_key: int) -> None:
        self.max_entries, self.max_entries_per_key = max_entries, max_entries_per_key
        self._insertions: collections.deque[tuple[dict[Any, Any], Hashable, object]] = collections.deque()

    def insert(self, table: dict[Any, Any], key: Hashable, entry: object) -> None:
        table[key] = (entry, *table.get(key, ()))[: self.max_entries_per_key]
        self._insertions.append((table, key, entry))
        if len(self._insertions) > self.max_entries:
            table, key, oldest = self._insertions.popleft()
            if remaining := tuple([other for other in table.pop(key, ()) if other is not oldest]):
                table[key] = remaining


# Plans and recent bindings share the root table, so clearing it resets the cache. A plan's key ends in `Plan`.
_plans: dict[tuple[Any, ...], tuple[Any, ...]] = {}
_plan_policy = _FifoPolicy(max_entries=1024, max_entries_per_key=32)
_binding_policy = _FifoPolicy(max_entries=4096, max_entries_per_key=1)
_recent_policy = _FifoPolicy(max_entries=2048, max_entries_per_key=8)


def run_operation(
    operation: Operation, params: tuple[Any, ...], operands: tuple[Any, ...], dispatch: DispatchFn | None
) -> Any:
    """Return the one output, or a tuple of several.

    Args:
        params: The fields of `operation.params_type`. Here and in `operands`, a plain tuple is faster to build.
        operands: All the fields of `operation.operands_type`.
        dispatch: Receives a call that is traced, differentiated or on tensor subclasses. None inside an operator.
    """
    if is_dynamo_compiling() and dispatch:
        return dispatch(operation.params_type(*params), operation.operands_type(*operands))
    try:
        bindings = _plans[params, operands[0].numel(), dispatch or operation]
    except (KeyError, AttributeError, TypeError):  # a new call, an invalid argument or a symbolic size
        bindings = ()
    for binding in bindings:
        results = binding(operands)
        if results is not None:
            return results
    return _run_slow_path(operation, params, operation.operands_type(*operands), dispatch)


def run_without_dispatch(
    operation: Operation, params: tuple[Any, ...], operands: tuple[Any, ...]
) -> tuple[Tensor, ...]:
    """Return all the outputs, for a call that has already passed through PyTorch."""
    return to_tuple(run_operation(operation, params, operands, None))


def _run_slow_path(operation: Operation, params: tuple[Any, ...], operands: Any, dispatch: DispatchFn | None) -> Any:
    if dispatch and (needs_gradient(operands) or not can_bypass_dispatcher(operands)):
        return dispatch(operation.params_type(*params), operands)
    first = operands[0]
    if isinstance(first, Tensor) and first.is_cuda and first.device.index != torch_private.get_current_device():
        with torch.cuda.device(first.device):
            return run_operation(operation, params, operands, dispatch)

    owner = dispatch or operation
    if plan := _find_plan(operation, params, operands, owner):
        binding_key = plan.get_binding_key(operands)
        for binding in plan.bindings.get(binding_key, ()):
            if (results := binding(operands)) is not None:
                _recent_policy.insert(_plans, (params, first.numel(), owner), binding)
                return results

    normalized, outputs = operation.check(operation.params_type(*params), operands)
    labels = operation.get_labels(normalized)
    aliasing.check_storage(operands, labels)
    with_outputs = allocate_outputs(operands, outputs)
    if not all([tensor.numel() for tensor in with_outputs if tensor is not None]):  # noqa: C419 (a list is faster)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in operands]
        aliasing.make_overlap_check(operands, operation.outputs, labels)(addresses)
        operation.run_empty(normalized, with_outputs)
        return run_epilogue(operation, normalized, operands, get_results(with_outputs, outputs))

    if plan is None or plan.outputs != tuple(outputs):
        plan = Plan(operation, operands, tuple(outputs), bypasses_dispatcher=dispatch is not None)
        _plan_policy.insert(_plans, _get_plan_key(operation, params, operands, owner), plan)
        binding_key = plan.get_binding_key(operands)
    binding = plan.bind(normalized, operands, with_outputs, labels)
    del with_outputs  # the binding allocates its own
    _binding_policy.insert(plan.bindings, binding_key, binding)
    _recent_policy.insert(_plans, (params, first.numel(), owner), binding)
    return binding(operands)


def _get_plan_key(operation: Operation, params: tuple[Any, ...], operands: Any, owner: object) -> tuple[Any, ...]:
    size = None
    if operation.plan_key is not None:
        name, dim = operation.plan_key
        size = getattr(operands, name).shape[dim]
    return params, size, owner, Plan


def _find_plan(operation: Operation, params: tuple[Any, ...], operands: Any, owner: object) -> Plan | None:
    try:
        plans = _plans.get(_get_plan_key(operation, params, operands, owner), ())
    except (AttributeError, IndexError, RuntimeError, TypeError):  # an invalid argument, which `check` reports
        return None
    for plan in plans:
        if plan.matches(operands):
            return plan
    return None


def get_results(operands: Any, outputs: Mapping[str, TensorSpec]) -> Any:
    results = tuple(getattr(operands, name) for name in outputs)
    return results if len(results) > 1 else results[0]


def needs_gradient(operands: Any) -> bool:
    if torch.is_grad_enabled():
        for tensor in operands:
            if tensor is not None and isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False


def can_bypass_dispatcher(operands: Any) -> bool:
    """Whether every tensor is fully described by its memory, and no tracer or mode intercepts the call."""
    if torch_private.is_intercepted():
        return False
    return all(map(torch_private.is_plain_tensor, [tensor for tensor in operands if tensor is not None]))
