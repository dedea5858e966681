"""Building a kernel's signature and its argument values from one description.

A description is a nested tuple in the order of the kernel's parameters. A leaf from `bind_arg` is passed at run time,
and any other leaf is compiled in:

    arguments = (bind_arg(row_count, "i32"), (bind_arg(row_stride, "i64", 16), 1), config)
    get_signature(arguments)  # (RuntimeArg("i32"), (RuntimeArg("i64", 16), 1), config)
    get_values(arguments)  # (row_count, (row_stride, 1), config)
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from isonorm.backends.gpu.compiler import RuntimeArg


@dataclass(frozen=True)
class BoundArg:
    """A run-time argument together with its value."""

    declaration: RuntimeArg
    value: Any


_NODES = (BoundArg, tuple)  # a traversal makes no recursive call for any other child


def bind_arg(value: Any, triton_type: str, divisibility: int = 1) -> Any:
    """Describe a run-time argument of `triton_type` whose `value` is a multiple of `divisibility`.

    Returns a `BoundArg`, or None, which is compiled in, if `value` is None. The result is typed `Any` so that it can
    fill a field that the kernel annotates as `tl.tensor`.
    """
    return None if value is None else BoundArg(RuntimeArg(triton_type, divisibility), value)


def get_signature(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """`arguments` with each `BoundArg` replaced by its `RuntimeArg`, for `KernelSpec.signature`."""
    return _map_bound_args(arguments, lambda bound: bound.declaration)


def get_values(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """`arguments` with each `BoundArg` replaced by its value, for the launch."""
    return _map_bound_args(arguments, lambda bound: bound.value)


def _map_bound_args(node: Any, function: Callable[[BoundArg], Any]) -> Any:
    if isinstance(node, BoundArg):
        return function(node)
    if not isinstance(node, tuple):
        return node
    children = [_map_bound_args(child, function) if isinstance(child, _NODES) and child else child for child in node]
    return type(node)(*children) if hasattr(node, "_fields") else tuple(children)
