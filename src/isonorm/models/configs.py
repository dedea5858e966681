"""The settings of a transformers model that `patch` changes: its attention implementation and its hub kernels."""

import copy
import functools
import gc
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from isonorm.models.attention_interface import NAME, attention_forward

# A config holds only NAME. This attribute makes unpickling import the module that registers NAME.
_IMPORT_MARKER = "_isonorm_attention"
_ORIGINAL_IMPLEMENTATION = "_isonorm_original_attention"


def get_config(module: nn.Module) -> Any:
    """Return the module's own config, or None."""
    config = vars(module).get("config")
    return config if isinstance(config, PreTrainedConfig) else None


def get_implementation(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def set_implementation(config: Any, name: str | None) -> None:
    config._attn_implementation = {"": name}  # a string would be set in the sub-configs too


def has_isonorm_attention(model: Any) -> bool:
    """Return whether the text layers of a transformers model select isonorm's attention, or the dry run's stub."""
    return (get_implementation(model.config.get_text_config()) or "").startswith(NAME)


def uses_attention_interface(module: nn.Module) -> bool:
    """Return whether the module selects its attention function by its config."""
    module_class: Any = type(module)
    return hasattr(get_config(module), "_attn_implementation") and _reads_attention_registry(module_class)


@functools.cache
def _reads_attention_registry(module_class: type) -> bool:
    methods = (inspect.unwrap(method) for _, method in inspect.getmembers_static(module_class, inspect.isfunction))
    return not issubclass(module_class, PreTrainedModel) and any(
        "ALL_ATTENTION_FUNCTIONS" in getattr(getattr(method, "__code__", None), "co_names", ()) for method in methods
    )


def select_configs(modules: Iterable[nn.Module], unsupported: Iterable[nn.Module]) -> set[int]:
    """Return the ids of the configs that can use isonorm's attention.

    A config also selects the format of masks, so every attention module under its owner has to accept isonorm's.
    """
    excluded = {id(get_config(module)) for module in unsupported}
    selected = set()
    for module in modules:
        if (config := get_config(module)) is not None:
            used = {id(get_config(each)) for each in module.modules() if uses_attention_interface(each)}
            if used and excluded.isdisjoint(used):
                selected.add(id(config))
    return selected - excluded


def switch_attention(modules: Iterable[nn.Module], config_ids: set[int]) -> None:
    """Select isonorm's attention in the configs with these ids, and the original implementation in the others."""
    owners = [(module, config) for module in modules if (config := get_config(module)) is not None]
    implementations = {id(config): get_implementation(config) for _, config in owners}
    for module, config in owners:
        attributes, current = vars(module), implementations[id(config)]
        if id(config) in config_ids:
            attributes[_IMPORT_MARKER] = attention_forward
            if current != NAME:
                attributes[_ORIGINAL_IMPLEMENTATION] = current
                set_implementation(config, NAME)
        else:
            attributes.pop(_IMPORT_MARKER, None)
            original = attributes.pop(_ORIGINAL_IMPLEMENTATION, NAME)
            if current == NAME != original:
                set_implementation(config, original)


def unshare_configs(model: nn.Module, config_ids: set[int]) -> set[int]:
    """Give the model copies of its configs, which other models may share. Returns the ids of these configs' copies.

    A transformers model that contains this one gets the same copies, since its `generate` builds masks from them.
    """
    memo: dict[int, Any] = {}
    for module in {module for root in (model, *_find_outer_models(model)) for module in root.modules()}:
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, memo)
    return {id(memo[config_id]) for config_id in config_ids}


def _find_outer_models(model: nn.Module) -> list[nn.Module]:
    """A module has no reference to its parent, so this searches the objects that the garbage collector tracks."""
    if hasattr(model, "generate"):
        return []
    models = (each for each in gc.get_objects() if issubclass(type(each), PreTrainedModel))
    return [each for each in models if get_config(each) is not None and model in each.modules()]


def disable_hub_kernels(model: nn.Module) -> list[Callable[[], None]]:
    """Turn off the hub kernels, which `train` and `eval` would write over each `forward`. Returns how to undo that."""
    owners = [each for each in model.modules() if isinstance(each, PreTrainedModel) and each.use_kernels]
    for owner in owners:
        owner.use_kernels = False
    return [functools.partial(owner.set_use_kernels, True) for owner in owners]
