"""A copy of a model with no weights, hooks or patch, which runs on the CPU and shares no mutable state with it."""

import copy
import functools
import math
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from isonorm.models.overrides import SHAPES_ATTRIBUTE, copy_unpatched, get_foreign_forward
from isonorm.models.settings import CALL_STATE_ATTRIBUTES

MAX_DENSE_ELEMENTS = 2**18
MAX_BUFFER_ELEMENTS = 2**22


def make_placeholder(shape: Sequence[int]) -> Tensor:
    """Return a random float32 tensor. A large one has strides of 1, so its rows differ and it takes little memory."""
    if math.prod(shape) <= MAX_DENSE_ELEMENTS:
        return _get_random_values(MAX_DENSE_ELEMENTS)[: math.prod(shape)].view(tuple(shape)).clone()
    return _get_random_values(1 << sum(shape).bit_length()).as_strided(tuple(shape), (1,) * len(shape))


def is_large_placeholder(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim > 1 and x.numel() > MAX_DENSE_ELEMENTS and set(x.stride()) == {1}


@functools.cache
def _get_random_values(count: int) -> Tensor:
    return torch.randn(count, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu") / 2


def build_skeleton(model: nn.Module, is_meta: bool) -> tuple[Any, dict[nn.Module, nn.Module]]:
    """Return the copy, and the copy of each of the model's modules. With `is_meta`, its tensors have only shapes."""
    clones: dict[nn.Module, nn.Module] = {}
    config_memo: dict[int, Any] = {}

    def copy_value(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return clones[value] if value in clones else copy_module(value)
        if isinstance(value, Tensor):
            return _copy_tensor(value).to("meta") if is_meta else _copy_tensor(value)
        if isinstance(value, PreTrainedConfig):
            return copy.deepcopy(value, config_memo)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, copy_value(value.__self__))
        if isinstance(value, dict):
            result = copy.copy(value)
            result.update({key: copy_value(item) for key, item in value.items()})
            return result
        return type(value)(map(copy_value, value)) if type(value) in (list, tuple, set) else value

    def copy_module(module: nn.Module) -> nn.Module:
        if is_transparent_wrapper(module):
            return copy_value(next(module.children()))
        clone = clones[module] = copy_unpatched(module)
        for name, value in list(vars(clone).items()):
            if isinstance(value, dict) and name.endswith("_hooks"):
                vars(clone)[name] = type(value)()
            elif name in (*CALL_STATE_ATTRIBUTES, "_compiled_call_impl"):  # `Module.compile` sets the last
                vars(clone)[name] = None
            else:
                vars(clone)[name] = copy_value(value)
        if isinstance(forward := get_foreign_forward(module), types.MethodType):
            clone.forward = copy_value(forward)
        return clone

    return copy_value(model), clones


def restore_shapes(clone: nn.Module) -> None:
    """Give a skeleton's module the parameters that sharding has flattened, emptied or removed since `record_shapes`."""
    shapes = vars(clone).get(SHAPES_ATTRIBUTE, {})
    if not shapes and type(clone) is nn.Linear:  # such as an adapter that was added after `patch`
        shapes = {"weight": (clone.out_features, clone.in_features)}
        if getattr(clone, "bias", None) is not None:
            shapes["bias"] = (clone.out_features,)
    for name, shape in shapes.items():
        if (current := getattr(clone, name, None)) is None or (current.ndim <= 1 and current.shape != shape):
            setattr(clone, name, nn.Parameter(make_placeholder(shape), requires_grad=False))


def record_shapes(module: nn.Module) -> None:
    parameters = module.named_parameters(recurse=False)
    if shapes := {name: tuple(parameter.shape) for name, parameter in parameters}:
        vars(module)[SHAPES_ATTRIBUTE] = shapes


def is_transparent_wrapper(module: nn.Module) -> bool:
    """Return whether the module only calls its one child, as the wrappers of `torch.compile` and FSDP do."""
    is_wrapper = type(module).forward.__module__.startswith("torch.distributed")
    return (is_wrapper or type(module).__name__ == "OptimizedModule") and len(list(module.children())) == 1


def _copy_tensor(x: Tensor) -> Tensor:
    has_values = type(x) is Tensor and not x.is_meta and x.untyped_storage().nbytes() > 0
    if has_values and x.numel() <= MAX_BUFFER_ELEMENTS:
        return x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype, copy=True)
    if not x.is_floating_point():
        return torch.zeros((), dtype=x.dtype, device="cpu").expand(x.shape)
    placeholder = make_placeholder(x.shape)
    return nn.Parameter(placeholder, requires_grad=False) if isinstance(x, nn.Parameter) else placeholder
