"""Running a module's own `forward` under a torch function mode, which reaches the code between its submodules."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isonorm.core.torch_private import is_exporting
from isonorm.models import functions, opaque
from isonorm.models.forward import Block, Replacement
from isonorm.models.overrides import get_foreign_forward
from isonorm.models.rewrites import find_rewrite

# Without this private query, a nested module enters a second mode, which costs only time.
_get_mode_stack: Callable[[], list[Any]] = getattr(torch.overrides, "_get_current_function_mode_stack", list)
_CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"


class Level(enum.IntEnum):
    """How much of a module's own code is intercepted. Each level includes those before it."""

    NONE = 0
    COMPILED = 1  # under torch.compile, functions that round run with their eager kernels
    REWRITE = 2  # functions that are not batch-invariant are replaced by equivalents that are
    ENFORCE = 3  # those with no equivalent raise; for code that the dry run did not reach


class InvariantMode(TorchFunctionMode):
    def __init__(self, level: int, owner_name: str) -> None:
        super().__init__()
        self.level = level
        self.owner_name = owner_name

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.level >= Level.REWRITE and (name := _get_shape_dependent_name(function)):
            if rewrite := find_rewrite(function, name, args, kwargs):
                if not torch.compiler.is_dynamo_compiling():
                    return rewrite()
                with InvariantMode(Level.COMPILED, self.owner_name):
                    return rewrite()
            if (
                self.level == Level.ENFORCE
                and name in functions.REDUCTIONS
                and _has_float_operand([*args, *kwargs.values()])
            ):
                raise NotImplementedError(
                    f"{self.owner_name} calls {name}, which is not batch-invariant; "
                    "call isonorm.patch(model, strict=False) to accept that"
                )
        if torch.compiler.is_dynamo_compiling() and (qualified_name := opaque.get_qualified_name(function)):
            return opaque.call_opaque(qualified_name, args, kwargs)
        return function(*args, **kwargs)


@torch.compiler.assume_constant_result
def _get_shape_dependent_name(function: Callable[..., Any]) -> str:
    name = functions.get_function_name(function)
    return name if name in functions.SHAPE_DEPENDENT else ""


def _has_float_operand(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(_has_float_operand(item) for item in value)
    return isinstance(value, Tensor) and value.is_floating_point()


@dataclass(frozen=True)
class Intercepted(Block):
    """A module's own method, or the replacement `inner`, under `InvariantMode`."""

    level: int
    inner: Replacement | None = None
    is_overridden: bool = False  # whether other code had assigned the module a `forward`
    method_name: str = "forward"

    def apply(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        min_level = Level.COMPILED if torch.compiler.is_dynamo_compiling() and not is_exporting() else Level.REWRITE
        if self.level < min_level:
            return self._call_method(module, args, kwargs)
        mode = functools.partial(_call_under_mode, self.level, type(module).__name__)
        checkpoint = module.__dict__.get(_CHECKPOINT_FUNCTION)
        if checkpoint is None or not module.training or torch.compiler.is_dynamo_compiling():
            return mode(self._call_method, module, args, kwargs)
        # Gradient checkpointing calls the class's forward again in the backward pass, which needs the mode too.
        vars(module)[_CHECKPOINT_FUNCTION] = lambda f, *a, **k: checkpoint(functools.partial(mode, f), *a, **k)
        try:
            return mode(self._call_method, module, args, kwargs)
        finally:
            vars(module)[_CHECKPOINT_FUNCTION] = checkpoint

    def _call_method(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.inner is not None:
            return self.inner.apply(module, *args, **kwargs)
        if self.is_overridden and (forward := get_foreign_forward(module)):
            return forward(*args, **kwargs)
        return getattr(type(module), self.method_name)(module, *args, **kwargs)

    def __str__(self) -> str:
        return str(self.inner or "its own code, with batch-invariant functions")


def _call_under_mode(level: int, owner_name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(mode, InvariantMode) and mode.level >= level for mode in _get_mode_stack()):
        return function(*args, **kwargs)
    with InvariantMode(level, owner_name):
        return function(*args, **kwargs)
