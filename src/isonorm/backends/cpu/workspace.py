"""Per-thread heap memory for kernel buffers that are too large for a 128 KiB stack.

A thread allocates its workspace in the first kernel that it runs, grows it on demand, and frees it at exit. It is POSIX
thread-specific data, since OpenMP workers have no Python state. A later call costs one `pthread_getspecific`.
"""

import collections
import ctypes
import itertools
import os
from typing import Any

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from isonorm.backends.cpu.simd import I32, define_intrinsic, emit_call, emit_stack_buffer
from isonorm.core.int_math import round_up

ALIGNMENT = 64  # also the size of the header, which stores the allocation's size in bytes
MAX_STACK_FLOATS = 1024

# In every kernel's argument record, this field directly follows the operand addresses, where `launcher` reads it.
STATUS_FIELD = ("out_of_memory", np.int64)

# A kernel that calls another kernel needs a workspace that the callee neither overwrites nor reallocates.
INNER_SLOT, OUTER_SLOT = range(2)

_I64, _POINTER = ir.IntType(64), cgutils.voidptr_t
_KEY_SYMBOLS = "isonorm_inner_workspace_key", "isonorm_outer_workspace_key"


def _create_key(symbol: str) -> ctypes.c_uint64:
    """Create a `pthread_key_t` with `free` as its destructor, and export it to kernels as `symbol`."""
    libc, key = ctypes.CDLL(None), ctypes.c_uint64()
    if error := libc.pthread_key_create(ctypes.byref(key), libc.free):
        raise OSError(error, f"pthread_key_create failed: {os.strerror(error)}")
    llvm.add_symbol(symbol, ctypes.addressof(key))
    return key


_keys = [_create_key(symbol) for symbol in _KEY_SYMBOLS]


def define_workspace(slot: int = INNER_SLOT, /, **buffer_bytes: int) -> Any:
    """Return `acquire_buffers(args)`, which compiled code calls once for a named tuple of uninitialized buffers.

    If allocation fails, it sets `args.out_of_memory`, and the kernel must return without accessing a buffer.
    """
    sizes = (round_up(size, ALIGNMENT) for size in buffer_bytes.values())
    *offsets, total_bytes = itertools.accumulate(sizes, initial=ALIGNMENT)
    buffers_class = collections.namedtuple("Buffers", buffer_bytes)  # type: ignore[misc]
    buffers_type = types.NamedUniTuple(types.voidptr, len(offsets), buffers_class)

    @intrinsic
    def acquire_buffers(_: Any, args: types.Record) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, call: Any, arguments: list[ir.Value]) -> ir.Value:
            status = cgutils.get_record_member(builder, arguments[0], args.offset(STATUS_FIELD[0]), _I64)
            base = _emit_acquire(builder, _KEY_SYMBOLS[slot], total_bytes, status)
            return context.make_tuple(builder, buffers_type, [_emit_buffer(builder, base, n) for n in offsets])

        return buffers_type(args), generate

    return acquire_buffers


@define_intrinsic(types.voidptr(types.voidptr, types.int64))
def prefer_stack(builder: ir.IRBuilder, buffer: ir.Value, float_count: ir.Value) -> ir.Value:
    """Return stack memory, valid until the caller returns, if `float_count` floats fit in it; otherwise `buffer`.

    With a constant `float_count`, LLVM promotes a small stack buffer to registers, which it cannot do for a workspace.
    """
    fits = builder.icmp_signed("<=", float_count, _I64(MAX_STACK_FLOATS))
    return builder.select(fits, emit_stack_buffer(builder, MAX_STACK_FLOATS), buffer)


def _emit_acquire(builder: ir.IRBuilder, key_symbol: str, total_bytes: int, status: ir.Value) -> ir.Value:
    """Emit the lookup of this thread's workspace, and its reallocation if it is smaller than `total_bytes`."""
    key = builder.load(builder.module.globals.get(key_symbol) or ir.GlobalVariable(builder.module, _I64, key_symbol))
    current = emit_call(builder, "pthread_getspecific", _POINTER, key)
    base, capacity = cgutils.alloca_once_value(builder, current), cgutils.alloca_once_value(builder, _I64(0))
    with builder.if_then(cgutils.is_not_null(builder, current), likely=True):
        builder.store(builder.load(builder.bitcast(current, capacity.type)), capacity)
    with builder.if_then(builder.icmp_signed("<", builder.load(capacity), _I64(total_bytes)), likely=False):
        allocation = emit_call(builder, "aligned_alloc", _POINTER, _I64(ALIGNMENT), _I64(total_bytes))
        builder.store(allocation, base)
        error = cgutils.alloca_once_value(builder, I32(1))
        with builder.if_then(cgutils.is_not_null(builder, allocation)):
            builder.store(_I64(total_bytes), builder.bitcast(allocation, capacity.type))
            builder.store(emit_call(builder, "pthread_setspecific", I32, key, allocation), error)
        failed = cgutils.is_true(builder, builder.load(error))
        emit_call(builder, "free", ir.VoidType(), builder.select(failed, allocation, current))
        with builder.if_then(failed):
            builder.store(_I64(1), status)
    return builder.load(base)


def _emit_buffer(builder: ir.IRBuilder, base: ir.Value, offset: int) -> ir.Value:
    """Emit `base + offset` as a `noalias` call result, so that LLVM optimizes each buffer as it would an `alloca`."""
    name = builder.module.get_unique_name("get_workspace_buffer")
    function = ir.Function(builder.module, ir.FunctionType(_POINTER, [_POINTER]), name)
    function.linkage = "internal"
    function.attributes.add("noinline")
    function.return_value.add_attribute("noalias")
    function.return_value.attributes.align = ALIGNMENT
    body = ir.IRBuilder(function.append_basic_block())
    body.ret(body.gep(function.args[0], [_I64(offset)]))
    return builder.call(function, [base])
