"""`Operation`: everything that the runtime needs to know about an operation.

To add one, create `isonorm/ops/<name>/` with these, and export its public function from `isonorm`:

    OPERATION = Operation(name=..., schema=Schema(...), ...)
    _dispatch = library.register_operation(OPERATION)

    def public_function(x, weight, *, eps=1e-6, out=None):
        return run_operation(OPERATION, (eps,), (x, weight, out), _dispatch)

The callbacks receive `params` and `operands`, instances of the operation's `params_type` and `operands_type`.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from isonorm.runtime.schema import Schema

LaunchFn = Callable[[Sequence[int]], None]  # takes a tuple with each operand's address, or 0 if it is absent
GradDtypes = Mapping[str, torch.dtype]  # the dtype of each input that requires a gradient, by name
Axes = tuple[Hashable, ...]  # a label for each dimension, aligned with the last dimensions as in broadcasting


class TensorSpec(NamedTuple):
    """An output, as it is allocated if the caller passes none."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None  # None for contiguous

    def allocate(self, reference: Tensor) -> Tensor:
        """Return an uninitialized tensor on the device of `reference`."""
        if self.strides is None:
            return reference.new_empty(self.shape, dtype=self.dtype)
        return reference.new_empty_strided(self.shape, self.strides, dtype=self.dtype)


CheckFn = Callable[[Any, Any], tuple[Any, dict[str, TensorSpec]]]


class Workspace(NamedTuple):
    """Temporary device memory, aligned to 16 bytes. Each call gets its own, so streams and graphs share none."""

    size: int  # in elements
    dtype: torch.dtype
    zeroed: bool = False


class WorkspaceLaunch(NamedTuple):
    """Launches that run in order and share workspaces.

    A workspace's address takes the position of the operand with its name. If no operand has that name, the address is
    passed to each launch as a keyword argument.
    """

    launches: Sequence[Callable[..., None]]
    workspaces: Mapping[str, Workspace]


PreparedLaunch = LaunchFn | WorkspaceLaunch


class Derivative(NamedTuple):
    """The reverse-mode derivative of an operation."""

    # (params, saved operands, the outputs' gradients as operands, grad_dtypes) -> the inputs' gradients by name
    backward: Callable[[Any, Any, Any, GradDtypes], Mapping[str, Tensor]]
    # (params, grad_dtypes) -> the names of the inputs and outputs that `backward` does not read, which are not saved
    get_unused_tensors: Callable[[Any, GradDtypes], Collection[str]] = lambda *_: ("out",)
    # params -> the params of a call that will be differentiated
    get_training_params: Callable[[Any], Any] = lambda params: params
    internal_outputs: tuple[str, ...] = ()  # outputs that only such a call has. They come last and are not returned


class LocalShards(Protocol):
    """One rank's part of a call on DTensors."""

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        """The local shard of each input."""

    @property
    def is_partitioned(self) -> bool:
        """Whether ranks hold different shards."""

    def run(self, params: Any, **overrides: Tensor | None) -> dict[str, Tensor]:
        """Run the operation on `inputs`, with `overrides` for operands, and return its outputs by name."""

    def all_reduce(self, tensor: Tensor, reduction: str) -> Tensor:
        """Reduce `tensor` over the ranks that hold different shards. `reduction` is "min" or "max"."""


class ShardingRule(NamedTuple):
    """How a call on DTensors is partitioned, so that it is bitwise identical to a call on one device."""

    # (params, operands) -> the axes of each input and output, as in einsum. Dimensions with one label are sharded
    # together. None marks a dimension that a kernel needs whole. An operand that is left out is replicated.
    get_axes: Callable[[Any, Any], Mapping[str, Axes]]
    # (params, operands, shards) -> the local outputs by name. Override it if ranks have to exchange data.
    run_local: Callable[[Any, Any, LocalShards], dict[str, Tensor]] = lambda params, _, shards: shards.run(params)


class Epilogue(NamedTuple):
    """PyTorch code that turns the kernels' outputs into the results. Tracers do not see it, so cannot reorder it."""

    # Replaces `Operation.check` for tracers, and describes the results
    check: CheckFn
    # (params, operands, the kernels' outputs) -> the results
    run: Callable[[Any, Any, Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Operation:
    """A function of `params` and `operands` that returns its one output, or a tuple of its outputs.

    Attributes:
        name: The name of the `torch.library` operator. Exported programs store it.
        params_type: A named tuple of the hashable arguments that are not tensors.
        operands_type: A named tuple of the inputs, then the outputs, then any workspaces; None where absent. Back
            ends receive addresses in this order. The first is a required input, and its device is the call's.
        outputs: For each output, the inputs that it may alias exactly (in place). Any other overlap is refused.
        check: `(params, operands) -> (normalized params, output specs by name)`. Raises for an invalid call. It also
            runs on fake tensors, and again for each new combination of dynamic sizes. Of the tensors, only dtypes and
            last dimensions may affect the normalized params.
        prepare_launch: `(normalized params, operands with outputs, alignment) -> launch`. `alignment` is a byte
            count that divides the operands' addresses. The launch is reused for all calls with the same shapes and
            strides, so it must not reference the tensors or depend on their values. This runs for each new
            combination of dynamic sizes: cache whatever does not depend on them.
        run_empty: `(normalized params, operands with outputs)`. Replaces the launch if an operand has no elements.
        unaligned_operands: Operands that are never accessed in vectors, and so do not affect `alignment`.
        get_labels: `params -> {operand: its name in error messages}`, where the two differ.
        plan_key: An operand and one of its static dimensions, such as `("x", -1)`. Plans are looked up by that size,
            so choose the one that best distinguishes the layers of a model.
        dynamic_sizes: For each operand whose shape follows the token count or the cache length, the number of
            trailing dimensions that are static. Its other sizes and its strides may change without a new plan.
            Include the outputs that a caller may pass.
        schema: The arguments of the operators. Required by `library.register_operation`.
        derivative: With None, a backward pass through the operation raises `NotImplementedError`.
        sharding: With None, DTensor operands are replicated.
        epilogue: For an operation whose outputs cannot be passed in.
    """

    name: str
    params_type: type[Any]
    operands_type: type[Any]
    outputs: Mapping[str, tuple[str, ...]]
    check: CheckFn
    prepare_launch: Callable[[Any, Any, int], PreparedLaunch]
    run_empty: Callable[[Any, Any], object] = lambda params, operands: None
    unaligned_operands: tuple[str, ...] = ()
    get_labels: Callable[[Any], Mapping[str, str]] = lambda params: {}
    plan_key: tuple[str, int] | None = None
    dynamic_sizes: Mapping[str, int] = field(default_factory=dict)
    schema: Schema | None = None
    derivative: Derivative | None = None
    sharding: ShardingRule | None = None
    epilogue: Epilogue | None = None

    def __post_init__(self) -> None:
        names = {*self.outputs, *self.unaligned_operands, *self.dynamic_sizes}
        if self.plan_key is not None:
            names.add(self.plan_key[0])
        if unknown := names - set(self.operands_type._fields):
            raise TypeError(f"operand names must be fields of {self.operands_type.__name__}, got {sorted(unknown)}")
