"""An operator that runs one PyTorch function with its eager kernel, which a compiler can neither fuse nor replace."""

import contextlib
import functools
import json
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isonorm.models import functions

_NAMESPACES = ("Tensor", "nn.functional", "linalg", "")
_HALF_DTYPES = (torch.bfloat16, torch.float16)


@torch.compiler.assume_constant_result
def get_qualified_name(function: Callable[..., Any]) -> str:
    """Return the path of `function` within `torch` if the function can round, and otherwise an empty string."""
    if functions.get_function_name(function) not in functions.ROUNDING | functions.CASTS:
        return ""
    name = function.__name__.removeprefix("linalg_")
    paths = [f"{namespace}.{name}".lstrip(".") for namespace in _NAMESPACES]
    candidates = {}
    for path in paths:
        with contextlib.suppress(AttributeError):
            candidates[path] = get_function(path)
    identical = (path for path, candidate in candidates.items() if candidate is function)
    return next(identical, None) or next(iter(candidates), "")


def get_function(qualified_name: str) -> Callable[..., Any]:
    return operator.attrgetter(qualified_name)(torch)


@torch.compiler.allow_in_graph
def call_opaque(qualified_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function of `torch` so that a compiled graph gets the bits of eager mode."""
    function = get_function(qualified_name)
    in_place = functions.is_in_place(function, kwargs)
    operands = (args[0].clone(), *args[1:]) if in_place else args
    # This call only gives the result's type. A compiler removes it as dead code.
    example = function(*((args[0].clone(), *args[1:]) if in_place else args), **kwargs)
    if not _can_round(function, args, example) or kwargs.get("out") is not None:
        return args[0].copy_(example) if in_place else example
    tensors: list[Tensor] = []
    integers: list[int] = []
    arguments = json.dumps(_encode_argument((operands, kwargs), tensors, integers))
    device_type = example.device.type
    autocast_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    result = _call_eager(qualified_name, arguments, tensors, integers, autocast_dtype)
    return args[0].copy_(result) if in_place else result


def _can_round(function: Callable[..., Any], args: tuple[Any, ...], result: Any) -> bool:
    if not isinstance(result, Tensor) or not (result.is_floating_point() or result.is_complex()):
        return False
    is_cast = functions.get_function_name(function) in functions.CASTS
    return not is_cast or (result.dtype in _HALF_DTYPES and result.dtype != args[0].dtype)


def _encode_argument(value: Any, tensors: list[Tensor], integers: list[Any]) -> tuple[str, Any]:
    """Return a JSON-serializable (kind, content) pair. Tensors and symbolic integers become indices into the lists."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return "tensor", len(tensors) - 1
    if isinstance(value, torch.SymInt):
        integers.append(value)
        return "integer", len(integers) - 1
    if isinstance(value, tuple | list):
        return "tuple", [_encode_argument(item, tensors, integers) for item in value]
    if isinstance(value, dict):
        return "dict", {key: _encode_argument(item, tensors, integers) for key, item in value.items()}
    if isinstance(value, torch.dtype | torch.memory_format):
        return "attribute", str(value).removeprefix("torch.")
    if isinstance(value, torch.device):
        return "constant", str(value)
    return "constant", float(value) if isinstance(value, torch.SymFloat) else value


def _decode_argument(encoded: Any, tensors: list[Tensor], integers: list[int]) -> Any:
    match encoded:
        case "tensor", index:
            return tensors[index]
        case "integer", index:
            return integers[index]
        case "tuple", items:
            return tuple([_decode_argument(item, tensors, integers) for item in items])
        case "dict", items:
            return {key: _decode_argument(item, tensors, integers) for key, item in items.items()}
        case "attribute", name:
            return getattr(torch, name)
    return encoded[1]


@functools.cache
def _parse_call(qualified_name: str, arguments: str) -> tuple[Callable[..., Tensor], Any]:
    return get_function(qualified_name), json.loads(arguments)


def _evaluate_call(
    qualified_name: str, arguments: str, tensors: list[Tensor], integers: list[int], autocast_dtype: torch.dtype | None
) -> Tensor:
    function, encoded = _parse_call(qualified_name, arguments)
    args, kwargs = _decode_argument(encoded, tensors, integers)
    if functions.is_in_place(function, kwargs):
        args = (args[0].clone(), *args[1:])
    with torch.autocast(tensors[0].device.type, autocast_dtype) if autocast_dtype else contextlib.nullcontext():
        return function(*args, **kwargs)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.qualified_name, ctx.arguments, tensors, ctx.integers, ctx.autocast_dtype = inputs
    ctx.save_for_backward(*tensors)


def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
    tensors = [x.detach().requires_grad_(x.requires_grad) for x in ctx.saved_tensors]
    with torch.enable_grad():
        output = _evaluate_call(ctx.qualified_name, ctx.arguments, tensors, ctx.integers, ctx.autocast_dtype)
    grads = iter(torch.autograd.grad(output, [x for x in tensors if x.requires_grad], grad_output, allow_unused=True))
    return None, None, [next(grads) if x.requires_grad else None for x in tensors], None if ctx.integers else [], None


_call_eager = torch.library.custom_op("isonorm_models::call_eager", _evaluate_call, mutates_args=())
_call_eager.register_fake(_evaluate_call)
_call_eager.register_autograd(_compute_gradients, setup_context=_setup_context)
