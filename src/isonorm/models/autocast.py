"""isonorm's functions ignore autocast, so the replacement of a module has to apply it."""

from typing import Any

import torch
from torch import Tensor

from isonorm.core.torch_private import is_any_autocast_enabled


def apply_autocast(x: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """Return the operands of a matmul in the dtype that autocast would cast them to."""
    if not (is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type)):
        return x, *others
    dtype = torch.get_autocast_dtype(x.device.type)
    return tuple([None if tensor is None else tensor.to(dtype) for tensor in (x, *others)])
