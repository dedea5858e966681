"""The Gluon operations that isonorm uses, on top of Triton's interpreter.

Each warpgroup is a thread, and layouts are ignored. Asynchronous operations complete as late as the hardware allows: a
copy when its barrier is signalled, and an MMA reads its operands when it is awaited. So a missing wait or an early
release gives a wrong result, and a deadlock raises.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

TIMEOUT_SECONDS = 120
_condition = threading.Condition()
_thread = threading.local()
_errors = []  # of the running kernel's partitions


def install_gluon_simulator():
    """Replace the Gluon modules. Call it with the interpreter enabled, before a Gluon kernel is imported."""
    import triton
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    class SharedMemory:
        def __init__(self, array, dtype):
            self.array, self.dtype, self.shape = array, dtype, array.shape

        def index(self, index):
            return SharedMemory(self.array[_to_int(index)], self.dtype)

        def slice(self, start, length):
            return SharedMemory(self.array[_to_int(start) :][: _to_int(length)], self.dtype)

        def permute(self, order):
            return SharedMemory(self.array.transpose(order), self.dtype)

        def store(self, values):
            self.array[...] = values.handle.data

        def load(self, _layout=None):
            return tl.tensor(TensorHandle(self.array.copy(), self.dtype), tl.block_type(self.dtype, list(self.shape)))

    def allocate_shared_memory(dtype, shape, _layout):
        garbage = np.nan if dtype.is_floating() else -77
        numpy_dtype = f"{'float' if dtype.is_floating() else 'int'}{dtype.primitive_bitwidth}"
        return SharedMemory(np.full([_to_int(size) for size in shape], garbage, numpy_dtype), dtype)

    def async_load(buffer, pointers, mask):
        buffer.array[...] = np.nan
        vars(_thread).setdefault("copies", []).append((buffer, tl.load(pointers, mask, 0.0)))

    def complete_copies(*_):
        for buffer, values in vars(_thread).pop("copies", []):
            buffer.store(values)

    def warpgroup_mma(a, b, acc, use_acc=True, is_async=False):
        assert is_async
        return lambda: tl.dot(a.load() if isinstance(a, SharedMemory) else a, b.load(), acc if use_acc else None)

    def warpgroup_mma_wait(_outstanding, dependencies):
        results = [dependency() if callable(dependency) else dependency for dependency in dependencies]
        return results[0] if len(results) == 1 else tuple(results)

    class Language:
        SwizzledSharedLayout = BlockedLayout = SliceLayout = DotOperandLayout = NVMMADistributedLayout = staticmethod(
            _ignore
        )
        barrier = staticmethod(_ignore)
        NVMMASharedLayout = SimpleNamespace(get_default_for=_ignore)
        shared_memory_descriptor = SharedMemory
        warp_specialize = staticmethod(_run_partitions)

        def __getattr__(self, name):
            """The interpreter replaces Triton's functions at each launch, so they are looked up late."""
            overrides = {
                "allocate_shared_memory": allocate_shared_memory,
                "arange": lambda start, end, _layout: tl.arange(start, end),
                "zeros": lambda shape, dtype, _layout: tl.zeros(shape, dtype),
                "full": lambda shape, value, dtype, _layout: tl.full(shape, value, dtype),
                "convert_layout": lambda values, _layout, assert_trivial=False: values,
            }
            return overrides.get(name) or getattr(tl, name)

    tl.block_type.layout = None
    gluon = SimpleNamespace(jit=triton.jit, constexpr_function=lambda function: function, language=Language())
    hopper = SimpleNamespace(
        async_copy=SimpleNamespace(
            async_load=async_load, mbarrier_arrive=complete_copies, commit_group=_ignore, wait_group=complete_copies
        ),
        mbarrier=SimpleNamespace(MBarrierLayout=_ignore, init=_init_barrier, arrive=_arrive, wait=_wait),
        fence_async_shared=_ignore,
        warpgroup_mma=warpgroup_mma,
        warpgroup_mma_wait=warpgroup_mma_wait,
    )
    sys.modules["triton.experimental"] = SimpleNamespace(gluon=gluon)
    sys.modules["triton.experimental.gluon"] = gluon
    sys.modules["triton.experimental.gluon.language.nvidia.hopper"] = hopper


def _ignore(*_):
    return None


def _to_int(value):
    return int(value.handle.data.item()) if hasattr(value, "handle") else int(getattr(value, "value", value))


def _run_partitions(partitions, _warps, _registers):
    def run_partition(function, arguments):
        try:
            function(*arguments)
        except Exception as error:
            with _condition:
                _errors.append(error)
                _condition.notify_all()

    _errors.clear()
    with ThreadPoolExecutor(len(partitions)) as pool:
        list(pool.map(run_partition, *zip(*partitions, strict=True)))
    if _errors:
        raise _errors[0]


def _init_barrier(barrier, count):
    """A barrier's word holds the arrivals that complete a phase, and above them all arrivals so far."""
    barrier.array[0] = _to_int(count)


def _arrive(barrier, pred=True):
    with _condition:
        barrier.array[0] += _to_int(pred) << 8
        _condition.notify_all()


def _wait(barrier, parity, pred=True):
    def has_completed():
        arrivals, count = divmod(int(barrier.array[0]), 1 << 8)
        return arrivals // count % 2 != _to_int(parity)

    with _condition:
        if _to_int(pred) and (not _condition.wait_for(lambda: _errors or has_completed(), TIMEOUT_SECONDS) or _errors):
            raise TimeoutError("deadlock on an mbarrier")
