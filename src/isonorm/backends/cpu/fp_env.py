"""Disables flush-to-zero in a kernel, which `torch.set_flush_denormal` or a fast-math library may have enabled."""

import platform

from llvmlite import ir
from numba import types
from numba.core import cgutils

from isonorm.backends.cpu.simd import I32, define_intrinsic, emit_call

_X86 = platform.machine().lower() in ("x86_64", "amd64")
_DEFAULT_MXCSR = 0x1F80


@define_intrinsic(types.int32())
def enter_ieee_mode(builder: ir.IRBuilder) -> ir.Value:
    """Load the default MXCSR on x86, and return the previous value for `restore_fp_mode`."""
    previous = _emit_mxcsr_call(builder, "llvm.x86.sse.stmxcsr", I32(0))
    _emit_mxcsr_call(builder, "llvm.x86.sse.ldmxcsr", I32(_DEFAULT_MXCSR))
    return previous


@define_intrinsic(types.none(types.int32))
def restore_fp_mode(builder: ir.IRBuilder, mode: ir.Value) -> None:
    _emit_mxcsr_call(builder, "llvm.x86.sse.ldmxcsr", mode)


def _emit_mxcsr_call(builder: ir.IRBuilder, name: str, value: ir.Value) -> ir.Value:
    slot = cgutils.alloca_once_value(builder, value)
    if _X86:
        emit_call(builder, name, ir.VoidType(), slot)
    return builder.load(slot)
