"""Running a kernel on PyTorch's own threads.

Sharing that pool obeys `torch.set_num_threads`, and never competes with workers that still spin after a
matmul. `torch_parallel_for` is part of libtorch's stable C interface.
"""

import ctypes
import struct
from collections.abc import Sequence
from pathlib import Path

import torch

from isonorm.backends import fork
from isonorm.backends.cpu.jit import CompiledKernel
from isonorm.core.int_math import cdiv
from isonorm.runtime.operation import LaunchFn

ELEMENTS_PER_THREAD = 16384  # less work than this is done before another thread wakes

# These are called with preconverted C values: declaring argument types would double the cost of a call.
_Kernel, _GilHoldingKernel = ctypes.CFUNCTYPE(None), ctypes.PYFUNCTYPE(None)
# A wheel has the library in its package. A system build has it elsewhere, where it is found by its soname.
_LIBTORCH = next(Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"), "libtorch_cpu.so")
_parallel_for = ctypes.CDLL(str(_LIBTORCH)).torch_parallel_for


def make_launcher(
    compiled: CompiledKernel, address_format: struct.Struct, fixed_args: bytes, task_count: int, elements_per_task: int
) -> LaunchFn:
    """Return a launch of `task_count` tasks. The kernel receives the packed addresses, followed by `fixed_args`."""
    holds_gil = task_count * elements_per_task <= ELEMENTS_PER_THREAD
    kernel, pack = (_GilHoldingKernel if holds_gil else _Kernel)(compiled.address), address_format.pack
    tasks_per_thread = cdiv(ELEMENTS_PER_THREAD, elements_per_task)
    begin, end, grain_size = map(ctypes.c_int64.from_param, (0, task_count, tasks_per_thread))
    is_serial = task_count <= tasks_per_thread
    status_offset = address_format.size  # of `workspace.STATUS_FIELD`

    def launch(addresses: Sequence[int]) -> None:
        kernel_args = pack(*addresses) + fixed_args  # a new object for each call, so the kernel may write its status
        if is_serial or fork.is_forked_child:
            kernel(begin, end, kernel_args)
        elif _parallel_for(begin, end, grain_size, kernel, kernel_args):
            raise RuntimeError("PyTorch could not start its worker threads")
        if kernel_args[status_offset]:
            raise MemoryError("could not allocate a thread's workspace for a CPU kernel")

    return launch
