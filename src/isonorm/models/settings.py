"""The state of a module that can change what it computes, as a value that can be compared and pickled."""

import enum
import sys
from typing import Any

from torch import Tensor, nn

from isonorm.models.forward import Forward
from isonorm.models.overrides import Replicator, get_foreign_forward

FORWARD_ATTRIBUTES = ("forward", "_old_forward")  # the second is accelerate's
# What transformers keeps from earlier calls. It does not describe the model.
CALL_STATE_ATTRIBUTES = ("rope_deltas", "_compiled_call", "_last_compile_config", "_cached_continuous_batching_manager")
_BOOKKEEPING = frozenset({*vars(nn.Module()), *FORWARD_ATTRIBUTES, *CALL_STATE_ATTRIBUTES})
_MAX_DEPTH = 4


def is_config(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.configuration_utils"), "PreTrainedConfig", ()))


def list_attributes(module: nn.Module) -> list[tuple[str, Any]]:
    """Return the instance attributes that belong neither to `nn.Module` nor to isonorm."""
    return [
        (name, value)
        for name, value in vars(module).items()
        if name not in _BOOKKEEPING and not name.startswith("_isonorm") and not isinstance(value, Forward | Replicator)
    ]


def describe_settings(module: nn.Module) -> tuple[Any, ...]:
    """Return the module's code, its public attributes, and the names of its tensors and submodules.

    A replacement stays valid while this is unchanged. Sharding and offloading do not change it.
    """
    attributes = [(name, value) for name, value in list_attributes(module) if not name.startswith("_")]
    values = tuple((name, describe_value(x)) for name, x in attributes if not (isinstance(x, Tensor) or is_config(x)))
    return _describe_structure(module, attributes), values


def describe_state(module: nn.Module, exact_floats: bool = False) -> tuple[Any, ...]:
    """Return what can select the code that the module runs, apart from its configs.

    By default floats count only as zero or nonzero, so a schedule for an adapter's scale repeats no dry run.
    """
    attributes = [(name, x) for name, x in list_attributes(module) if not is_config(x)]
    values = tuple((name, describe_value(x, exact_floats)) for name, x in attributes)
    return _describe_structure(module, attributes), module.training, values


def _describe_structure(module: nn.Module, attributes: list[tuple[str, Any]]) -> tuple[Any, ...]:
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *attributes]
    return (
        describe_value(type(module).forward),
        describe_value(get_foreign_forward(module)),
        tuple(sorted(name for name, value in tensors if isinstance(value, Tensor))),
        tuple((name, type(child).__name__) for name, child in module.named_children()),
    )


def describe_config(config: Any) -> Any:
    """Return a config's values, but for the attention implementation, which `patch` itself sets."""
    values = {name: x for name, x in vars(config).items() if "attn_implementation" not in name and not is_config(x)}
    return describe_value(values, False)


def describe_value(value: Any, exact_floats: bool = True, depth: int = 0) -> Any:
    if isinstance(value, float):
        return repr(value) if exact_floats else bool(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, enum.Enum):
        return str(value)
    if isinstance(value, dict | list | tuple) and depth < _MAX_DEPTH:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return tuple((str(key), describe_value(item, exact_floats, depth + 1)) for key, item in items)
    if isinstance(value, Tensor | nn.Module):
        return "object"
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', type(value).__name__)}"
