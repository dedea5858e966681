"""Compilation of CPU kernels with Numba.

Numba types each `inline_jit` helper once, for any configuration. A kernel's configuration is a constant, so when LLVM
inlines the helpers, every branch on a dtype or a stage folds away.
"""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite
import numba
from numba import types

from isonorm.backends.compiler_thread import run_in_compiler_thread
from isonorm.backends.cpu import disk_cache
from isonorm.backends.cpu.object_code import CPU_FEATURES, CPU_NAME, TRIPLE, ObjectCode, emit_object_code
from isonorm.backends.cpu.source_hash import compute_source_hash

KernelFn = Callable[[int, int, Any], None]  # `kernel(begin, end, args_ptr)` runs the tasks in `[begin, end)`

TARGET_FEATURES = set(CPU_FEATURES.split(","))
NUMBA_OPTIONS: dict[str, Any] = {"error_model": "numpy"}  # and never fastmath
TESTED_NUMBA_RELEASE = (0, 68)  # the one that CI runs


def _get_pipeline_options() -> tuple[dict[str, Any], dict[str, Any]]:
    """Return Numba's options for helpers and for kernels. Empty options select its public, slower pipeline."""
    if numba.version_info.short == TESTED_NUMBA_RELEASE:
        with contextlib.suppress(ImportError, AttributeError):  # a private name is missing
            from isonorm.backends.cpu import numba_private

            return numba_private.HELPER_OPTIONS, numba_private.KERNEL_OPTIONS
    return {}, {}


HELPER_OPTIONS, KERNEL_OPTIONS = _get_pipeline_options()
inline_jit = numba.njit(
    forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **NUMBA_OPTIONS, **HELPER_OPTIONS
)

# With the sources and the configurations, this determines a kernel's object code.
_TOOLCHAIN = (
    (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, bool(KERNEL_OPTIONS)),
    (TRIPLE, CPU_NAME, CPU_FEATURES),
    (numba.config.OPT, numba.config.LOOP_VECTORIZE, numba.config.SLP_VECTORIZE),
)
_SIGNATURE = types.void(types.int64, types.int64, types.voidptr)


class CompiledKernel(NamedTuple):
    address: int  # of a C function with `KernelFn`'s signature


@functools.cache
def compile_kernel(make_kernel: Callable[..., KernelFn], *configs: Any) -> CompiledKernel:
    """Compile `make_kernel(*configs)` to a C function, or load it from the disk cache."""
    return run_in_compiler_thread(_load_or_compile, make_kernel, configs)


@functools.cache  # again, for a caller that was interrupted or that raced another: a symbol must be loaded only once
def _load_or_compile(make_kernel: Callable[..., KernelFn], configs: tuple[Any, ...]) -> CompiledKernel:
    source_hash = compute_source_hash(make_kernel.__module__)
    identity = repr((make_kernel.__module__, make_kernel.__qualname__, configs, source_hash, _TOOLCHAIN))
    key = f"{make_kernel.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    payload = disk_cache.read_entry(key)
    if payload is None or not (object_code := ObjectCode.deserialize(payload)).is_loadable():
        function = numba.cfunc(_SIGNATURE, **NUMBA_OPTIONS, **KERNEL_OPTIONS)(make_kernel(*configs))
        llvm_ir = function.inspect_llvm()
        object_code = emit_object_code(llvm_ir, function.native_name, key)
        # A dynamic global, such as a ctypes function, is an address that is valid in this process only.
        if source_hash is not None and "numba.dynamic.globals" not in llvm_ir:
            disk_cache.write_entry(key, object_code.serialize())
    return CompiledKernel(object_code.load(key))
