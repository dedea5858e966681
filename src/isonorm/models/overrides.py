"""Reading, installing and removing the instance attributes that override a module's methods."""

import copy
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from isonorm.models.forward import Block, Forward, Replacement

GUARD_ATTRIBUTE = "_isonorm_guard"
SHAPES_ATTRIBUTE = "_isonorm_shapes"  # of the module's parameters, before any sharding
_REPLICATE = "_replicate_for_data_parallel"
_HUB_KERNEL = "_kernel_repo"  # marks a `forward` from the kernels library, which computes what the class's does
_ACCELERATE_FORWARD = "_old_forward"  # what accelerate's device-placement wrapper calls


class Passthrough(Block):
    """Calls the class's `forward`. It takes the place of a removed replacement that another wrapper still calls."""

    def apply(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)


class Replicator:
    """Binds the overrides of a `DataParallel` replica, which starts as a shallow copy, to the replica."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self) -> nn.Module:
        if guard := vars(self.module).get(GUARD_ATTRIBUTE):  # the original itself may never be called
            guard.check()
        replica = getattr(type(self.module), _REPLICATE)(self.module)
        rebind_overrides(replica)
        return replica


def rebind_overrides(module: nn.Module) -> None:
    """Bind to `module` the overrides that it inherited from the module of which it is a shallow copy."""
    for name, value in list(vars(module).items()):
        if isinstance(value, Forward | Replicator) and value.module is not module:
            vars(module)[name] = rebound = copy.copy(value)
            rebound.module = module
            if isinstance(rebound, Forward) and isinstance(rebound.original, types.MethodType):
                rebound.original = types.MethodType(rebound.original.__func__, module)


def find_override(module: nn.Module, method_name: str = "forward") -> Forward | None:
    """Return isonorm's override of a method, also from under wrappers that set `__wrapped__`."""
    function = vars(module).get(_get_attribute_name(module, method_name))
    function = function and inspect.unwrap(function, stop=lambda wrapper: isinstance(wrapper, Forward))
    return function if isinstance(function, Forward) else None


def get_foreign_forward(module: nn.Module) -> Callable[..., Any] | None:
    """Return the callable that other code has assigned to `module.forward`, if it differs from the class's."""
    if override := find_override(module):
        return override.original
    function = vars(module).get(_get_attribute_name(module, "forward"))
    is_hub_kernel = isinstance(function, types.MethodType) and _HUB_KERNEL in vars(module)
    return None if is_hub_kernel or getattr(function, "__func__", None) is type(module).forward else function


def install_override(module: nn.Module, replacement: Replacement, settings: Any, method_name: str = "forward") -> None:
    override = find_override(module, method_name)
    if override is None:
        override = Forward(module, replacement)
        override.original = get_foreign_forward(module) if method_name == "forward" else None
        vars(module)[_get_attribute_name(module, method_name)] = override
    override.replacement, override.settings = replacement, settings
    install_replicator(module)


def install_replicator(module: nn.Module) -> None:
    if hasattr(nn.Module, _REPLICATE):  # otherwise the guard rebinds a replica when it is called
        vars(module).setdefault(_REPLICATE, Replicator(module))


def remove_override(module: nn.Module) -> None:
    if (override := find_override(module)) is None:
        return
    attributes, name = vars(module), _get_attribute_name(module, "forward")
    override.replacement, override.settings = Passthrough(), None
    if attributes[name] is override:
        del attributes[name]
        if override.original or name == _ACCELERATE_FORWARD:
            attributes[name] = override.original or types.MethodType(type(module).forward, module)


def remove_all_overrides(module: nn.Module) -> None:
    remove_override(module)
    vars(module).pop(SHAPES_ATTRIBUTE, None)
    for name, value in list(vars(module).items()):
        if isinstance(value, Forward | Replicator):
            del vars(module)[name]


def copy_unpatched(module: nn.Module) -> Any:
    """Return a shallow copy that runs the class's own methods. It shares the module's tensors and submodules."""
    clone = object.__new__(type(module))
    vars(clone).update(
        (name, value)
        for name, value in vars(module).items()
        if name not in ("forward", _ACCELERATE_FORWARD, GUARD_ATTRIBUTE) and not isinstance(value, Forward | Replicator)
    )
    return clone


def _get_attribute_name(module: nn.Module, method_name: str) -> str:
    return _ACCELERATE_FORWARD if method_name == "forward" and _ACCELERATE_FORWARD in vars(module) else method_name
