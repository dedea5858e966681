"""GPU architecture queries, and programmatic dependent launch (PDL)."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

VOLTA, AMPERE, ADA, HOPPER = 70, 80, 89, 90
CONDITIONAL_WAIT_PTX, CONDITIONAL_LAUNCH_PTX = (
    tl.constexpr(f"{{ .reg .pred p; setp.ne.b64 p, $1, 0; @p griddepcontrol.{action}; }}")
    for action in ("wait", "launch_dependents")
)


class ArchConfig(NamedTuple):
    """The compile-time flags that select instructions.

    A function's `ARCH` parameter takes this, or any configuration that has the attributes that the function reads.
    """

    is_nvidia: bool
    is_amd: bool
    is_hopper: bool
    use_pdl: bool
    vector_width: int  # consecutive elements per load or store of a thread


def make_arch_config(target: GPUTarget, vector_width: int = 1) -> ArchConfig:
    return ArchConfig(is_nvidia(target), is_amd(target), is_hopper(target), supports_pdl(target), vector_width)


def is_nvidia(target: GPUTarget, since: int = 0) -> bool:
    """Whether `target` is an NVIDIA GPU whose compute capability is at least `since`."""
    return target.backend == "cuda" and target.arch >= since


def is_amd(target: GPUTarget) -> bool:
    return target.backend == "hip"


def format_architecture(target: GPUTarget) -> str:
    return f"sm_{target.arch}" if is_nvidia(target) else str(target.arch)


def is_hopper(target: GPUTarget) -> bool:
    return is_nvidia(target) and target.arch == HOPPER


def supports_pdl(target: GPUTarget) -> bool:
    return is_nvidia(target, since=HOPPER)


@triton.jit
def pdl_wait(ARCH: tl.constexpr, nonzero: tl.tensor = None) -> None:
    """Wait for the previous kernel, which may still be running. No load or store may precede this call.

    ptxas hoists an unconditional wait to the kernel's entry. A wait that is predicated on `nonzero`, any nonzero
    run-time value, stays in position, so address computation overlaps the previous kernel.
    """
    if ARCH.use_pdl and nonzero is not None:
        tl.inline_asm_elementwise(CONDITIONAL_WAIT_PTX, "=r,l", [nonzero.to(tl.int64)], tl.int32, False, 1)
    elif ARCH.use_pdl:
        gdc_wait()


@triton.jit
def pdl_launch_dependents(ARCH: tl.constexpr, predicate: tl.tensor = None) -> None:
    """Let the next kernel run up to its `pdl_wait`, unless `predicate` is zero. Program exit has the same effect."""
    if ARCH.use_pdl and predicate is not None:
        tl.inline_asm_elementwise(CONDITIONAL_LAUNCH_PTX, "=r,l", [predicate.to(tl.int64)], tl.int32, False, 1)
    elif ARCH.use_pdl:
        gdc_launch_dependents()
