"""Finding a replacement for one module, without regard to the code that calls it."""

import dis
import inspect
import types
from typing import Any

from torch import nn

import isonorm.nn
from isonorm.models import functions
from isonorm.models.forward import Replacement
from isonorm.models.layers import recognise_layer
from isonorm.models.norm_probe import UnrecognisedError, UnsupportedModuleError, may_be_norm, recognise_norm
from isonorm.models.overrides import find_override, get_foreign_forward
from isonorm.models.rotation import recognise_rotary

NATIVE_CLASSES = (isonorm.nn.RMSNorm, isonorm.nn.LayerNorm)
# `sum` and `mean` are not among these, since in a model's outer code they usually compute a loss.
_REPORTED_FUNCTIONS = functions.CONTRACTIONS | {"matmul", "mm", "addmm", "linear", "softmax", "layer_norm", "rms_norm"}
# These move, select or compare values, and round nothing.
_EXACT_CLASSES = (
    nn.Embedding,
    nn.Dropout,
    nn.Identity,
    nn.ReLU,
    nn.Flatten,
    nn.Unflatten,
    nn.Sequential,
    nn.ModuleList,
    nn.ModuleDict,
    nn.ParameterList,
    nn.ParameterDict,
)


def recognise_module(module: nn.Module, settings: Any, only_norms: bool, is_attention: bool) -> Replacement | None:
    """Return the module's replacement, or None if it is of no kind that has one.

    Args:
        settings: The module's settings. The current replacement is reused if it was found for equal ones.
        is_attention: Whether the module uses isonorm's attention.

    Raises:
        UnrecognisedError: The module resembles a kind that has a replacement, but computes something else.
    """
    is_norm = may_be_norm(module)
    if only_norms and not is_norm:
        return None
    override = find_override(module)
    if override and override.settings == settings:
        return getattr(override.replacement, "inner", override.replacement)
    replacement: Replacement | None
    if is_norm:
        replacement = recognise_norm(module)
    else:
        replacement = recognise_rotary(module) if is_attention else recognise_layer(module)
    if replacement and get_foreign_forward(module):
        if is_leaf(module):
            raise UnsupportedModuleError("its forward is already overridden")
        return None  # only a fusion is lost
    return replacement


def check_supported(module: nn.Module, name: str, is_in_transformers: bool) -> None:
    """Raise UnsupportedModuleError for a module whose fault a dry run on a few tokens may not show."""
    rope_type = str(vars(module).get("rope_type"))
    if "dynamic" in rope_type or "longrope" in rope_type:
        raise UnsupportedModuleError("its rotary frequencies depend on the longest sequence in the call")
    if not is_in_transformers:
        return
    if is_experts(name):
        raise UnsupportedModuleError("isonorm has no operation for it (a mixture of experts)")
    forward = get_foreign_forward(module)
    if forward and not isinstance(forward, types.MethodType):
        wrapped = inspect.unwrap(forward)
        if inspect.unwrap(getattr(wrapped, "__func__", wrapped)) is not inspect.unwrap(type(module).forward):
            raise UnsupportedModuleError("its forward is already overridden")


def check_unobserved(module: nn.Module, attention_modules: set[nn.Module], is_intercepted: bool) -> None:
    """Raise UnrecognisedError for a module that has no replacement and that no dry run has reached.

    Args:
        attention_modules: Those that use isonorm's attention.
        is_intercepted: Whether the module's own code will be checked and rewritten at each call.
    """
    if "attention" in type(module).__name__.lower() and attention_modules.isdisjoint(module.modules()):
        raise UnrecognisedError("it does not attend through transformers' attention interface")
    names = _list_called_names(module) & (functions.CONTRACTIONS if is_intercepted else _REPORTED_FUNCTIONS)
    if names:
        raise UnrecognisedError(f"isonorm has no operation for it (its forward calls {', '.join(sorted(names))})")
    if is_intercepted:
        is_unsupported = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.RNNBase)
    else:
        has_own_code = is_leaf(module) or any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
        is_unsupported = has_own_code and not isinstance(module, _EXACT_CLASSES) and not hasattr(module, "rope_type")
    if is_unsupported:
        raise UnrecognisedError("isonorm has no operation for it")


def _list_called_names(module: nn.Module) -> set[str]:
    """Return the global and attribute names in the module's `forward`, apart from its submodules. `@` is "matmul"."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or hasattr(module, "rope_type"):  # a rotary table's matmul is an outer product
        return set()
    if type(module).__module__.startswith("peft.") and hasattr(module, "peft_config"):  # only in a regularization loss
        return set()
    names = {*code.co_names, *("matmul" for each in dis.get_instructions(code) if each.argrepr == "@")}
    return names - dict(module.named_children()).keys()


def is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def is_experts(name: str) -> bool:
    return name.rpartition(".")[2] == "experts"


def has_exact_forward(module: nn.Module) -> bool:
    return any(type(module).forward is base.forward for base in _EXACT_CLASSES) and not get_foreign_forward(module)
