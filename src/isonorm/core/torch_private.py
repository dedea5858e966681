"""Every private PyTorch name that isonorm uses, each with a public route for when it is missing.

The names that only save time, about half of a small call's, are used on the releases that CI runs. The queries of
PyTorch's tracing state are used wherever they exist. Without them, every call goes through the dispatcher.
"""

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.autograd.forward_ad
from torch import Tensor

TESTED_RELEASES = ("2.11", "2.16")
IS_TESTED_VERSION = ".".join(torch.__version__.split(".")[:2]) in TESTED_RELEASES


def find_private(name: str, default: Any = None) -> Any:
    """The attribute of `torch` with the dotted `name`, or `default` if this release lacks it."""
    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        return default


def _find_fast_path(name: str, default: Any = None) -> Any:
    return find_private(name, default) if IS_TESTED_VERSION else default


def _assume_active() -> bool:
    return True


def _is_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


def _has_null_address(tensor: Tensor) -> bool:
    try:
        return tensor.data_ptr() == 0 and tensor.numel() > 0
    except RuntimeError:  # a wrapper with no storage of its own
        return False


def _get_public_stream(device_index: int) -> int:
    return torch.cuda.current_stream(device_index).cuda_stream


pytree = find_private("utils._pytree")
is_any_autocast_enabled: Callable[[], bool] = _find_fast_path("_C._is_any_autocast_enabled", _is_autocast_enabled)
# Whether a tensor is zeros with no storage, which autograd may pass as a gradient
is_zero_tensor: Callable[[Tensor], bool] = find_private("Tensor._is_zerotensor", _has_null_address)
count_dispatch_modes: Callable[[], int] = find_private("_C._len_torch_dispatch_stack", _assume_active)
get_current_device: Callable[[], int] = _find_fast_path("_C._cuda_getDevice", torch.cuda.current_device)
get_current_stream: Callable[[int], int] = _find_fast_path("_C._cuda_getCurrentRawStream", _get_public_stream)
increment_version = _find_fast_path("_C._increment_version", torch.autograd.graph.increment_version)
_is_transformed = find_private("_C._are_functorch_transforms_active", _assume_active)
_is_tracing = _find_fast_path("_C._is_tracing", getattr(torch.jit, "is_tracing", bool))  # TorchScript is deprecated
_forward_ad: Any = torch.autograd.forward_ad
_HAS_FORWARD_LEVEL = find_private("autograd.forward_ad._current_level") is not None
_HAS_EXPORT_FLAG = _find_fast_path("compiler._is_exporting_flag") is not None
_TensorGuards = _find_fast_path("_C._dynamo.guards.TensorGuards")
_EMPTY_STRIDED = {kind: _find_fast_path(f"_C._dynamo.guards._empty_strided_{kind}") for kind in ("cpu", "cuda")}


def is_intercepted() -> bool:
    """Whether a tracer, a dispatch mode, a function transform or forward-mode AD may need to see each operation."""
    return bool(_is_tracing() or count_dispatch_modes() or _is_transformed() or is_forward_ad_enabled())


def is_plain_tensor(tensor: Any) -> bool:
    """Whether `tensor` is fully described by its memory."""
    is_base_type = type(tensor) in (Tensor, torch.nn.Parameter)
    return is_base_type and not (tensor.is_neg() or tensor.is_meta or is_zero_tensor(tensor))


def is_exporting() -> bool:
    """Under Dynamo, PyTorch 2.11's public function returns True for `torch.compile` too, which is only slower."""
    compiler: Any = torch.compiler
    return compiler._is_exporting_flag if _HAS_EXPORT_FLAG else compiler.is_exporting()


def is_forward_ad_enabled() -> bool:
    """Whether a tensor may have a forward-mode tangent."""
    return not _HAS_FORWARD_LEVEL or _forward_ad._current_level >= 0


def make_tensor_guard(
    examples: Sequence[Tensor], static_ranks: Sequence[int | None] | None = None
) -> Callable[..., bool]:
    """Return a predicate: distinct tensors differ from `examples` only in addresses and values, under the same tracers.

    A tensor with an integer in `static_ranks` may also differ in its strides, and in all but that many trailing sizes.
    """
    if _TensorGuards is None:
        ranks = static_ranks or [None] * len(examples)
        expected = _collect_metadata(examples, ranks)
        return lambda *tensors: _collect_metadata(tensors, ranks) == expected
    if static_ranks is None:
        sizes: list[Any] = [list(tensor.shape) for tensor in examples]
        strides: list[Any] = [list(tensor.stride()) for tensor in examples]
    else:
        sizes, strides = map(list, zip(*map(_get_static_layout, examples, static_ranks), strict=True))
    return _TensorGuards(*examples, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _get_static_layout(tensor: Tensor, static_rank: int | None) -> tuple[list[int | None], list[int | None]]:
    """Return the sizes and the strides, with None for the dynamic ones."""
    if static_rank is None:
        return list(tensor.shape), list(tensor.stride())
    sizes = [size if dim >= tensor.ndim - static_rank else None for dim, size in enumerate(tensor.shape)]
    return sizes, [None] * tensor.ndim


def _collect_metadata(tensors: Sequence[Any], static_ranks: Sequence[int | None]) -> list[Any]:
    return [is_intercepted()] + [
        (type(t), _get_static_layout(t, rank), t.dtype, t.device, t.requires_grad, is_plain_tensor(t))
        for t, rank in zip(tensors, static_ranks, strict=True)
        if type(t) in (Tensor, torch.nn.Parameter) and t.layout == torch.strided and not t.is_nested
    ]


def make_allocator(
    shape: Sequence[int], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Return a function that allocates an uninitialized tensor. A GPU must be the current device when it is called."""
    if empty_strided := _EMPTY_STRIDED.get(device.type):
        return functools.partial(empty_strided, tuple(shape), strides, dtype)
    return functools.partial(torch.empty_strided, tuple(shape), strides, dtype=dtype, device=device)


@functools.cache
def register_storage_offset_lowering() -> bool:
    """Teach Inductor a view's symbolic storage offset, and return whether it now knows it.

    Without a lowering, Inductor takes 0, so an operator that mutates `buffer[1]` would write to `buffer[0]`.
    """
    with contextlib.suppress(ImportError):
        importlib.import_module("torch._inductor.lowering")
    lowering, operator_overload = find_private("_inductor.lowering"), torch.ops.aten.sym_storage_offset.default
    if not all(hasattr(lowering, name) for name in ("register_lowering", "V")):
        return False

    def lower_storage_offset(_: Any) -> Any:
        offset = lowering.V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowering.register_lowering(operator_overload)(lower_storage_offset)
    return True
