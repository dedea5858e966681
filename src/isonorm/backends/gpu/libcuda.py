"""NVIDIA's driver library, through ctypes."""

import ctypes
import functools
from typing import Any


class DriverError(RuntimeError):
    """A driver function returned a status other than CUDA_SUCCESS."""


@functools.cache
def load_library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def get_driver_version() -> int:
    """The latest CUDA version that the driver supports, as 1000 * major + 10 * minor."""
    version = ctypes.c_int()
    load_library().cuDriverGetVersion(ctypes.byref(version))
    return version.value
