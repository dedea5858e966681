"""The instance-level `forward` that `patch` gives a module. Pickles name these classes."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

_HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Replacement(Protocol):
    """The computation that replaces a module's `forward`. Its `str` is the module's line in the report."""

    @property
    def apply(self) -> Any:
        """A callable that takes the module, followed by the arguments of its `forward`."""


class Block:
    """Base of the replacements that accept keyword arguments by name. Any other replacement takes one tensor."""


class Forward:
    """A replacement bound to a module. Unlike a closure, it follows the module through `deepcopy` and pickling."""

    settings: Any = None  # the module's settings at the time when the replacement was recognised
    original: Callable[..., Any] | None = None  # the instance attribute that this object replaced

    def __init__(self, module: nn.Module, replacement: Replacement) -> None:
        self.module = module
        self.replacement = replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs and not isinstance(self.replacement, Block):
            return self.replacement.apply(self.module, *args, *kwargs.values())
        return self.replacement.apply(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` and `Trainer` select a model's inputs by the signature of its `forward`."""
        return inspect.signature(self.original or getattr(type(self.module), self.__name__).__get__(self.module))

    @property
    def __name__(self) -> str:
        return getattr(self.replacement, "method_name", "forward")

    @property
    def __code__(self) -> Any:
        """`torch.export` reads the file and line of a model's `forward`."""
        return getattr(type(self.module), self.__name__).__code__


def replacement_of(module: nn.Module) -> Any:
    """Return the module's replacement, or None if it is unpatched or its `forward` has been wrapped since."""
    forward = module.__dict__.get("forward")
    return forward.replacement if isinstance(forward, Forward) else None


def has_hooks(module: nn.Module) -> bool:
    """Return whether a hook would be skipped if the module were fused into its parent.

    PyTorch has no public query. Without its private attributes the result is True, which disables only the fusion.
    """
    attributes = module.__dict__
    for name in _HOOK_ATTRIBUTES:  # noqa: SIM110 - a generator expression is twice as slow
        if attributes.get(name, True):
            return True
    return False
