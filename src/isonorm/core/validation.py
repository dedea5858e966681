"""Validation of single arguments. Errors have the form "NAME must be ..., got ..."."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from isonorm.core.numerics import FLOAT_DTYPES

FLOAT32_MAX = torch.finfo(torch.float32).max
_FLOAT32_SUBNORMAL_STEP = 2.0**-149


def check_tensor(
    name: str,
    tensor: Any,
    dtypes: Collection[torch.dtype] = FLOAT_DTYPES,
    reference: Any = None,
    reference_name: str = "x",
) -> None:
    """Require a strided tensor with one of `dtypes`, on the device of `reference`.

    Without `reference`, the device must have a backend, or be meta.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(
            f"{name} must be a strided tensor, got {'a nested tensor' if tensor.is_nested else tensor.layout}"
        )
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {_format_dtypes(dtypes)}, got {tensor.dtype}")
    if reference is None and tensor.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{name} must be on the CPU or on an NVIDIA or AMD GPU, got {tensor.device}")
    if reference is not None and tensor.device != reference.device:
        raise ValueError(f"{name} must be on the device of {reference_name} ({reference.device}), got {tensor.device}")


def check_dtype(
    name: str, value: Any, dtypes: Collection[torch.dtype] = FLOAT_DTYPES, alternatives: str = ""
) -> torch.dtype:
    """Return `value` if it is in `dtypes`. `alternatives` names other accepted values in the error message."""
    if not isinstance(value, torch.dtype) or value not in dtypes:
        raise TypeError(f"{name} must be {alternatives}{_format_dtypes(dtypes)}, got {value!r}")
    return value


def check_flag(name: str, value: Any) -> bool:
    if value is True or value is False:  # fast path: callers often construct a `Rope` per call
        return value
    if not is_flag(value):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def is_flag(value: Any) -> bool:
    return is_real(value) and value in (False, True)


def is_real(value: Any) -> bool:
    """Whether `value` equals a real number.

    Plans and schemes are cached by equality, so every value that equals an accepted number must be accepted too.
    """
    return isinstance(value, numbers.Real) or (
        isinstance(value, numbers.Number | np.bool_) and value == _get_real_part(value)
    )


def to_integer(value: Any) -> int | None:
    """Return the int that equals `value`, or None."""
    if type(value) is int:  # under torch.compile this also matches symbolic ints, which have no `real`
        return value
    return int(value.real) if is_real(value) and value.real % 1 == 0 else None


def _get_real_part(value: Any) -> Any:
    return value if isinstance(value, numbers.Real) else value.real


def check_number(
    name: str, value: Any, min_value: float, max_value: float = FLOAT32_MAX, alternatives: str = ""
) -> float:
    """Return `value` as a float in `[min_value, max_value]`. `alternatives` is as in `check_dtype`."""
    if not is_real(value):
        raise TypeError(f"{name} must be {alternatives}a number, got {type(value).__name__}")
    try:
        number = float(_get_real_part(value))
    except OverflowError:  # an int or a Fraction beyond float64's range
        number = math.inf
    if not min_value <= number <= max_value:
        raise ValueError(f"{name} must be from {min_value:g} to {max_value:g}, got {value}")
    return number


def check_eps(value: Any) -> float:
    """Return eps as a float. Kernels add it in float32, which must represent it to 16 significant bits."""
    eps = check_number("eps", value, 0.0)
    if 0.0 < eps < 2**16 * _FLOAT32_SUBNORMAL_STEP and eps % _FLOAT32_SUBNORMAL_STEP:
        raise ValueError(f"eps must be 0 or at least 1e-40, since it is added in float32, got {value}")
    return eps


def is_broadcastable(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    aligned = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size == 1 or size == target_size for size, target_size in aligned)


def _format_dtypes(dtypes: Collection[torch.dtype]) -> str:
    *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last
