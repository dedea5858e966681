"""Fusing the rotary embedding of a transformers attention module, which calls a global function."""

import types
from typing import Any

import torch
from torch import Tensor, nn

from isonorm.core.numerics import FLOAT_DTYPES
from isonorm.models.forward import Block
from isonorm.models.norm_probe import FLOAT32_TOLERANCE
from isonorm.ops.rowwise.rotary import qk_rotary
from isonorm.rope import Rope

ROTARY_FUNCTION_NAME = "apply_rotary_pos_emb"


class FusedRotary(Block):
    """The class's forward with its rotary function replaced, for one instance. Pickles name this class."""

    def __init__(self, module_class: type[nn.Module], interleaved: bool, partial: bool) -> None:
        self.recipe = module_class, interleaved, partial
        original = _get_rotary_function(module_class)

        def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
            is_standard = not args and not kwargs and q.ndim == k.ndim == cos.ndim + 1 == 4 and not cos.requires_grad
            if (
                is_standard
                and q.dtype == k.dtype == cos.dtype in FLOAT_DTYPES
                and (partial or cos.shape[-1] == q.shape[-1])
            ):
                rope = Rope(cos.unsqueeze(1), sin.unsqueeze(1), interleaved=interleaved, per_column=True)
                return qk_rotary(q, k, rope)
            return original(q, k, cos, sin, *args, **kwargs)

        self.apply = _rebind_global(module_class.forward, rotate)

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedRotary, self.recipe

    def __str__(self) -> str:
        return "attention, and its rotary embedding in one launch"


def recognise_rotary(module: nn.Module) -> FusedRotary | None:
    """The unpatched function is batch-invariant too, so an unrecognised one loses only speed."""
    original = _get_rotary_function(type(module))
    if not original:
        return None
    for interleaved in (False, True):
        if _is_rotation(original, interleaved, 16):
            return FusedRotary(type(module), interleaved, _is_rotation(original, interleaved, 8))
    return None


def _get_rotary_function(module_class: type[nn.Module]) -> Any:
    """Return the function that the forward calls, if each of its decorators holds what it wraps in a closure."""
    forward: Any = module_class.forward
    while inner := getattr(forward, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in getattr(forward, "__closure__", None) or ()):
            return None
        forward = inner
    return forward.__globals__.get(ROTARY_FUNCTION_NAME) if ROTARY_FUNCTION_NAME in forward.__code__.co_names else None


def _rebind_global(forward: Any, function: Any) -> Any:
    """Copy the forward and its decorators, so that ROTARY_FUNCTION_NAME is `function`."""
    names, cells = forward.__globals__, forward.__closure__
    if inner := getattr(forward, "__wrapped__", None):
        cells = tuple(types.CellType(_rebind_global(inner, function)) if c.cell_contents is inner else c for c in cells)
    else:  # given the file's name, torch.compile would look the function up there
        names = {name: value for name, value in names.items() if name != "__name__"} | {ROTARY_FUNCTION_NAME: function}
    clone = types.FunctionType(forward.__code__, names, None, forward.__defaults__, cells)
    clone.__kwdefaults__ = forward.__kwdefaults__
    return clone


def _is_rotation(function: Any, interleaved: bool, rotary_dim: int) -> bool:
    """Return whether `function` is this rotary embedding. It is computed in PyTorch, so no kernel is compiled."""
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 4, 3, 16), (2, 1, 3, 16), (2, 3, rotary_dim), (2, 3, rotary_dim)
    q, k, cos, sin = (torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes)
    column = torch.arange(rotary_dim, device="cpu")
    partner = column ^ 1 if interleaved else column.roll(rotary_dim // 2)
    expected = [q.clone(), k.clone()]
    for x in expected:
        x[..., :rotary_dim] = x[..., column] * cos[:, None] + x[..., partner] * sin[:, None] * (column - partner).sign()
    try:
        torch.testing.assert_close(function(q, k, cos, sin), expected, rtol=0, atol=FLOAT32_TOLERANCE)
    except Exception:  # third-party code may raise anything
        return False
    return True
