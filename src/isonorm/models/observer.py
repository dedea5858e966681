"""Recording the PyTorch functions that each module of a skeleton calls, with stubs for the expensive ones."""

import collections
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from isonorm.models import functions
from isonorm.models.attention_interface import find_unsupported_argument, get_attention_arguments
from isonorm.models.key_ranges import compute_key_ranges
from isonorm.models.packing import PACKING_ARGUMENT
from isonorm.models.rewrites import find_rewrite, is_outer_product
from isonorm.models.skeleton import is_large_placeholder, make_placeholder
from isonorm.ops.attention.op import attention

ATTENTION_STUB_NAME = "isonorm_dry_run"
ERROR_ATTRIBUTE = "_isonorm_attention_error"

_INVARIANT = functions.EXACT | functions.CASTS | functions.ELEMENTWISE


class Call(NamedTuple):
    """A call whose result may depend on the shape of its operands."""

    function_name: str
    caller_name: str  # the Python function that made the call
    shapes: tuple[tuple[int, ...], ...]
    has_rewrite: bool
    reduction_size: int


class Observer(TorchFunctionMode):
    """Records one forward pass. `enter_module` and `exit_module` are the hooks of every module."""

    def __init__(self, replaced_names: set[str]) -> None:
        super().__init__()
        self.replaced_names = replaced_names  # leaves whose own code will not run in the patched model
        self.module_stack: list[str] = []
        self.calls: dict[str, set[Call]] = collections.defaultdict(set)
        self.inputs: dict[str, list[Tensor]] = {}  # the first floating-point argument of each module
        self.outputs: dict[str, list[Tensor]] = {}  # in the order in which the modules returned

    def enter_module(self, name: str, arguments: Any) -> None:
        self.module_stack.append(name)
        self.inputs.setdefault(name, _copy_activations(arguments)[:1])

    def exit_module(self, name: str, output: Any) -> None:
        self.module_stack.pop()
        self.outputs.setdefault(name, _copy_activations(output))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = functions.get_function_name(function)
        result = _call_stub(function, name, args, kwargs)
        if not self.module_stack or self.module_stack[-1] in self.replaced_names:
            return result
        if name in functions.EXACT or getattr(function, "namespace", None) == "isonorm":
            return result
        operands = list(iterate_tensors((args, kwargs)))
        if not (_has_floats(operands) and _has_floats(list(iterate_tensors(result)))):
            return result
        if name in ("matmul", "bmm") and is_outer_product(*operands[:2]):
            return result
        if name in ("sum", "cumsum") and _is_mask(operands[0]):
            return result  # counting the ones of a mask is exact
        has_rewrite = find_rewrite(function, name, args, kwargs) is not None
        if has_rewrite or name not in _INVARIANT:
            shapes = tuple(tuple(x.shape) for x in operands)
            call = Call(name, _get_caller_name(), shapes, has_rewrite, _get_reduction_size(name, operands, result))
            self.calls[self.module_stack[-1]].add(call)
        return result


def iterate_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_tensors(item)


def _copy_activations(value: Any) -> list[Tensor]:
    """Return row 0 of each floating-point tensor, as a copy that later operations in place do not reach."""
    return [x[:1].clone().expand(x.shape) for x in iterate_tensors(value) if _is_activation(x)]


def _is_activation(x: Tensor) -> bool:
    return x.is_floating_point() and x.ndim > 0 and not is_large_placeholder(x)


def _is_mask(x: Tensor) -> bool:
    return not x.is_meta and bool(x.eq(1).logical_or(x.eq(0)).all() and x.any())


def _has_floats(tensors: list[Tensor]) -> bool:
    return any(x.is_floating_point() or x.is_complex() for x in tensors)


def _get_reduction_size(name: str, operands: list[Tensor], result: Any) -> int:
    """Return the number of terms in each sum of a function that has a rewrite."""
    if name in ("sum", "mean") or name.startswith("adaptive_avg_pool"):
        return operands[0].numel() // max(result.numel(), 1)
    x = operands[1 if name == "addmm" else 0]
    return x.shape[-1] if x.ndim else 1


def _get_caller_name() -> str:
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__", "").startswith(("torch.", __name__)) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_name


def _call_stub(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `function`, or a cheap substitute with the same result shape in which rows stay independent."""
    if name.startswith("dropout") and args:
        return args[0]
    if args and isinstance(args[0], Tensor) and args[0].is_meta:
        return function(*args, **kwargs)
    if name == "eye" and len(args) == 1:
        return make_placeholder((args[0], args[0]))
    if name in ("linear", "matmul", "mm", "addmm") and len(args) >= 2 + (name == "addmm"):
        x, weight = args[1:3] if name == "addmm" else args[:2]
        if weight.ndim == 2 and x.ndim >= 2 and x.is_floating_point():
            column_count = weight.shape[0 if name == "linear" else 1]
            if is_large_placeholder(x):
                return make_placeholder((*x.shape[:-1], column_count))
            return x[..., torch.arange(column_count) % x.shape[-1]] / 2
    if name in functions.ROUNDING and any(map(is_large_placeholder, args)):
        meta_args = [x.to("meta") if isinstance(x, Tensor) else x for x in args]
        return make_placeholder(function(*meta_args, **kwargs).shape)
    return function(*args, **kwargs)


def _attend_with_stub(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Check the arguments as `attention_forward` would, and mix each query with the first and last of its keys.

    Unlike real attention, the result changes when all positions are shifted, at any precision.
    """
    reason = find_unsupported_argument(None, kwargs)
    if mask_reason := find_unsupported_argument(attention_mask, {}):
        if not query.is_meta:  # no result would be comparable, so the caller runs the model's own attention instead
            raise NotImplementedError(mask_reason)
        reason, attention_mask = mask_reason, None
    key, value, options = get_attention_arguments(module, key, value, attention_mask, kwargs)
    if (rows := kwargs.get(PACKING_ARGUMENT)) is not None and attention_mask is not None:
        rows.check_mask(attention_mask, kwargs.get("sliding_window"))
        options["key_start"] = options["key_start"].maximum(rows.sequence_start)
    if reason is None and ERROR_ATTRIBUTE not in vars(module):
        meta_options: Any = {name: x.to("meta") if isinstance(x, Tensor) else x for name, x in options.items()}
        try:
            attention(query.to("meta"), key.to("meta"), value.to("meta"), **meta_options)
        except (ValueError, TypeError) as error:
            reason = f"isonorm's attention does not support its head size of {query.shape[-1]} or its options ({error})"
    vars(module)[ERROR_ATTRIBUTE] = vars(module).get(ERROR_ATTRIBUTE) or reason
    if query.is_meta:
        return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3]), None

    (batch_size, _, query_count, _), key_count = query.shape, key.shape[2]
    last_keys = torch.arange(key_count - query_count, key_count) if options["causal"] else torch.tensor(key_count - 1)
    bounds = options.get("key_start", torch.tensor(0)), options.get("key_end", last_keys + 1) - 1
    mixed = key[:, :1, :, :1] + key[:, :1].amax(-1, keepdim=True) + value[:, :1]
    result = query.amax(-1, keepdim=True) + query[..., :1]
    for bound in bounds:
        index = bound.expand(batch_size, query_count).clamp(0, key_count - 1)
        result = result + mixed.take_along_dim(index[:, None, :, None], 2)
    return (result / 4).transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION_STUB_NAME, _attend_with_stub)
AttentionMaskInterface.register(ATTENTION_STUB_NAME, compute_key_ranges)
