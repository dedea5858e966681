"""The replacements for layers other than norms, and their recognition. Pickles name these classes."""

import functools
import inspect
import itertools
import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isonorm.core.numerics import FLOAT_DTYPES, MAX_WIDTH
from isonorm.models.autocast import apply_autocast
from isonorm.models.forward import has_hooks, replacement_of
from isonorm.models.norm_probe import FLOAT32_TOLERANCE, UnrecognisedError, UnsupportedModuleError
from isonorm.models.overrides import copy_unpatched
from isonorm.ops.linear.op import linear
from isonorm.ops.rowwise.activation import gelu_mul, silu_mul
from isonorm.ops.rowwise.quantize import quantize
from isonorm.quantized import Quantized
from isonorm.schemes import FP8

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# isonorm's function and PyTorch's. Recognition uses the latter, so that `patch` compiles no kernel.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[[Tensor], Tensor]]] = {
    "SiLU": (silu_mul, F.silu),
    "GELU": (gelu_mul, F.gelu),
    "tanh GELU": (functools.partial(gelu_mul, approximate="tanh"), functools.partial(F.gelu, approximate="tanh")),
}


class Linear:
    def apply(self, module: Any, x: Tensor) -> Tensor:
        return linear(*apply_autocast(x, module.weight, module.bias))

    def __str__(self) -> str:
        return "linear"


class TransposedLinear:
    """transformers' `Conv1D`, a linear layer whose weight is `[K, N]`."""

    def apply(self, module: Any, x: Tensor) -> Tensor:
        return linear(*apply_autocast(x, module.weight.T, module.bias))

    def __str__(self) -> str:
        return "linear"


class FP8Linear:
    """Quantizes the weight at each call. That is cheap for a long sequence, and leaves no copy that can go stale."""

    scheme = FP8()

    def apply(self, module: Any, x: Tensor | Quantized) -> Tensor:
        quantized_x = x if isinstance(x, Quantized) else quantize(x, self.scheme)
        return linear(quantized_x, quantize(module.weight, self.scheme), module.bias)

    def __str__(self) -> str:
        return "linear, in FP8"


class Patches:
    """A convolution whose stride equals its kernel size, such as a vision tower's patch embedding."""

    def apply(self, module: Any, x: Tensor) -> Tensor:
        patch_rank = 1 + len(module.kernel_size)
        channel_dim = x.ndim - patch_rank
        for dim, size in enumerate(module.kernel_size, channel_dim + 1):
            x = x.unfold(dim, size, size)
        patches = x.movedim(channel_dim, -patch_rank).flatten(-patch_rank)
        return linear(*apply_autocast(patches, module.weight.flatten(1), module.bias)).movedim(-1, channel_dim)

    def __str__(self) -> str:
        return "linear, over patches"


@dataclass(frozen=True)
class Activation:
    name: str

    def apply(self, module: nn.Module, x: Tensor) -> Tensor:
        function = _ACTIVATIONS[self.name][0]
        if not vars(module).get("inplace"):
            return function(x, None)
        if x.requires_grad:
            return x.copy_(function(x.clone(), None))  # the backward pass reads the input
        return function(x, None, out=x)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class GatedMLP:
    """`down(act(gate(x)) * up(x))`, by the names of those submodules. The fusion is bitwise identical."""

    gate: str
    up: str
    down: str
    act: str
    activation: Activation

    def apply(self, module: Any, x: Tensor) -> Tensor:
        children = module.__dict__.get("_modules") or dict(module.named_children())
        activation = replacement_of(children[self.act])
        if not isinstance(activation, Activation) or has_hooks(children[self.act]):
            return type(module).forward(module, x)
        function = _ACTIVATIONS[activation.name][0]
        return children[self.down](function(children[self.gate](x), children[self.up](x), round_before_mul=True))

    def __str__(self) -> str:
        return f"{self.activation} and its product, fused"


Layer = Linear | TransposedLinear | Patches | Activation | GatedMLP


@torch.no_grad()
def recognise_layer(module: nn.Module) -> Layer | None:
    """Return the module's replacement, or None for another kind of module. Raises UnrecognisedError otherwise."""
    if isinstance(module, _get_matmul_classes()):
        return _recognise_matmul(module)
    if _may_be_activation(module):
        return _recognise_activation(module)
    return _recognise_gated_mlp(module)


def is_plain_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward and type(module.weight) in (Tensor, nn.Parameter)


def _get_matmul_classes() -> tuple[Any, ...]:
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    return nn.Linear, *_CONVOLUTIONS, conv1d


def _recognise_matmul(module: Any) -> Linear | TransposedLinear | Patches:
    weight = module.weight
    dtensor_class = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", Tensor)
    if type(weight) not in (Tensor, nn.Parameter, dtensor_class) or weight.dtype not in FLOAT_DTYPES:
        raise UnsupportedModuleError("its weight is not an ordinary tensor in float32, bfloat16 or float16")
    if all(type(module).forward is not base.forward for base in _get_matmul_classes()):
        raise UnrecognisedError("it has a forward of its own")
    if not 1 <= math.prod(weight.shape[1:]) <= MAX_WIDTH:
        raise UnrecognisedError(
            f"its weight has shape {tuple(weight.shape)}, and a row must have 1 to {MAX_WIDTH} elements"
        )
    if isinstance(module, nn.Linear):
        return Linear()
    if not isinstance(module, _CONVOLUTIONS):
        return TransposedLinear()
    unpadded = module.padding == "valid" or not any(module.padding)
    if module.stride != module.kernel_size or not unpadded or module.groups > 1 or max(module.dilation) > 1:
        raise UnrecognisedError("it is not a matmul over patches that lie side by side")
    return Patches()


def _may_be_activation(module: nn.Module) -> bool:
    return bool(re.search("gelu|silu|swish", type(module).__name__, re.IGNORECASE)) and not module.state_dict()


def _recognise_activation(module: nn.Module) -> Activation:
    x = _make_probe_input()
    for name, (_, reference) in _ACTIVATIONS.items():
        if _reproduces(copy_unpatched(module), x, reference(x)):
            return Activation(name)
    raise UnrecognisedError("it is neither SiLU nor GELU")


def _recognise_gated_mlp(module: nn.Module) -> GatedMLP | None:
    """Its submodules are replaced separately, so an unrecognised MLP loses only speed."""
    activations = [name for name, child in module.named_children() if _may_be_activation(child)]
    linears = [name for name, child in module.named_children() if hasattr(child, "out_features")]
    if (len(linears), len(activations), len(list(module.children()))) != (3, 1, 4):
        return None
    if [*module.parameters(recurse=False), *module.buffers(recurse=False)]:  # these could change what it computes
        return None
    try:
        activation = _recognise_activation(module.get_submodule(activations[0]))
    except UnrecognisedError:
        return None
    inputs, reference = [_make_probe_input().to(dtype) for dtype in FLOAT_DTYPES], _ACTIVATIONS[activation.name][1]
    stubs = {name: functools.partial(torch.add, other=1 + 2 * k) for k, name in enumerate(linears)}
    clone = copy_unpatched(module)
    vars(clone).update(stubs | {activations[0]: reference})
    for gate, up, down in itertools.permutations(linears):
        if all(_reproduces(clone, x, stubs[down](reference(stubs[gate](x)) * stubs[up](x))) for x in inputs):
            return GatedMLP(gate, up, down, activations[0], activation)
    return None


def _make_probe_input() -> Tensor:
    """Most values are in the range where activations differ. The large ones expose clipping."""
    return torch.linspace(-12, 12, 768, dtype=torch.float32, device="cpu").sinh().view(2, 6, 64)


def _reproduces(clone: nn.Module, x: Tensor, expected: Tensor) -> bool:
    if len(inspect.signature(clone.forward).parameters) != 1:
        return False
    try:
        for clone.training in (False, True):
            with torch.random.fork_rng(devices=[]):
                y = clone.forward(x.clone())
            torch.testing.assert_close(y, expected, rtol=FLOAT32_TOLERANCE, atol=FLOAT32_TOLERANCE, equal_nan=True)
    except Exception:  # third-party code may raise anything
        return False
    return True
