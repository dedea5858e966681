"""Imports an operation's back end for a device at its first call, since Triton and Numba are slow to load."""

import functools
import importlib
from types import ModuleType

import torch

from isonorm.backends.compiler_thread import run_in_compiler_thread

_BACKENDS = {"cpu": "cpu", "cuda": "gpu"}


def load_backend(device: torch.device, operation: str, module: str = "launch") -> ModuleType:
    """Import `module` from the package of `isonorm.ops.<operation>` that has the kernels for `device`."""
    return _import_module(f"isonorm.ops.{operation}.{_BACKENDS[device.type]}.{module}")


@functools.cache
def _import_module(name: str) -> ModuleType:
    return run_in_compiler_thread(importlib.import_module, name)
