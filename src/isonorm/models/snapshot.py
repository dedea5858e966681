"""Detecting at each call whether a model's modules have changed, with comparisons that run in C."""

import operator
from collections.abc import Callable
from typing import Any

from torch import nn

from isonorm.models.norm_probe import may_be_norm
from isonorm.models.overrides import find_override
from isonorm.models.settings import FORWARD_ATTRIBUTES, describe_config, describe_state, is_config, list_attributes

_CHILDREN, _PARAMETERS = "_modules", "_parameters"


class Snapshot:
    """The modules' classes and attributes, and copies of the containers that hold their children and configs."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        self.classes: list[Any] = list(map(type, modules))
        self.class_forwards = {module_class: module_class.forward for module_class in self.classes}
        configs = {id(x): x for module in modules for _, x in list_attributes(module) if is_config(x)}
        owners = [*modules, *configs.values()]
        self.descriptions = {id(owner): _describe(owner) for owner in owners}

        self.attribute_dicts = list(map(vars, modules))
        self.attribute_getters = list(map(_make_attribute_getter, modules))
        self.attribute_counts = list(map(len, self.attribute_dicts))
        self.attribute_values = list(map(operator.call, self.attribute_getters, self.attribute_dicts))

        owned_containers = [(owner, container) for owner in owners for container in _list_containers(owner)]
        self.container_owners = [owner for owner, _ in owned_containers]
        self.containers = [container for _, container in owned_containers]
        self.container_copies = [container.copy() for container in self.containers]
        # Without PyTorch's private dictionary of children, they are listed through the public API at each call.
        self.children = None if _CHILDREN in vars(modules[0]) else self._list_children()

    def is_current(self) -> bool:
        """Return whether nothing has changed that can affect what the modules compute."""
        if list(map(type, self.modules)) != self.classes:
            return False
        if any(module_class.forward is not forward for module_class, forward in self.class_forwards.items()):
            return False
        if list(map(len, self.attribute_dicts)) != self.attribute_counts:
            return False
        if self.children is not None and self.children != self._list_children():
            return False
        try:
            values = list(map(operator.call, self.attribute_getters, self.attribute_dicts))
        except KeyError:
            return False
        if _are_equal(values, self.attribute_values) and _are_equal(self.containers, self.container_copies):
            return True

        # The difference may be only a replaced tensor, such as a cached table.
        owners = (*self.modules, *self.container_owners)
        pairs = zip(values + self.containers, self.attribute_values + self.container_copies, strict=True)
        for owner, (current, recorded) in zip(owners, pairs, strict=True):
            if not _are_equal(current, recorded) and _describe(owner) != self.descriptions[id(owner)]:
                return False
        self.attribute_values, self.container_copies = values, [container.copy() for container in self.containers]
        return True

    def _list_children(self) -> list[list[nn.Module]]:
        return [list(module.children()) for module in self.modules]


def _make_attribute_getter(module: nn.Module) -> Callable[[dict[str, Any]], Any]:
    """Skip `nn.Module`'s many hook dictionaries, since reading each one would miss the CPU's cache."""
    names = [name for name, _ in list_attributes(module)]
    names += [name for name in ("training", *FORWARD_ATTRIBUTES) if name in vars(module)]
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential) and _CHILDREN in vars(module):
        names.append(_CHILDREN)  # deleting an item assigns a new dictionary
    return operator.itemgetter(*names) if names else len


def _list_containers(owner: Any) -> list[Any]:
    if not isinstance(owner, nn.Module):
        return [vars(owner), *(x for x in vars(owner).values() if type(x) in (dict, list))]
    containers = [x for name, x in list_attributes(owner) if type(x) in (dict, list) and not name.startswith("_")]
    if next(owner.children(), None) is not None or isinstance(owner, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        containers.append(vars(owner).get(_CHILDREN))
    elif may_be_norm(owner):  # it may gain or lose a weight; a copy for other modules would keep old matrices alive
        containers.append(vars(owner).get(_PARAMETERS))
    return [container for container in containers if container is not None]


def _describe(owner: Any) -> tuple[Any, ...]:
    containers = [id(container) for container in _list_containers(owner)]
    if not isinstance(owner, nn.Module):
        return describe_config(owner), getattr(owner, "_attn_implementation", None), containers
    configs = [id(value) for _, value in list_attributes(owner) if is_config(value)]
    children = list(owner.children())
    return describe_state(owner, exact_floats=True), find_override(owner), children, configs, containers


def _are_equal(first: Any, second: Any) -> bool:
    try:
        return first == second
    except (RuntimeError, ValueError, TypeError):  # two distinct tensors or arrays have no single truth value
        return False
