"""Compiling a kernel from an explicit signature. This needs no GPU.

Triton's JIT would infer a signature from the values. With an explicit one, a kernel depends on no size or stride beyond
what its code needs: a new row count is never a new signature.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from isonorm.backends.gpu import arch

try:
    from triton.experimental.gluon._runtime import GluonASTSource
except ImportError:  # the module is private
    GluonASTSource = None

HAS_GLUON = GluonASTSource is not None

Grid = int | tuple[int, ...]  # the program count along each of up to three axes


class RuntimeArg(NamedTuple):
    """An argument that is passed at run time. Any other leaf of a signature is compiled in."""

    triton_type: str
    divisibility: int = 1


class Requirement(NamedTuple):
    """The lowest NVIDIA compute capability that a kernel compiles for, and the reason, in the user's terms."""

    min_capability: int
    feature: str


ANY_ARCHITECTURE = Requirement(0, "")


class KernelSpec(NamedTuple):
    """Everything that determines a compiled kernel."""

    kernel: triton.JITFunction  # Triton or Gluon
    signature: tuple[Any, ...]  # the kernel's arguments, with a `RuntimeArg` for each that is not compiled in
    num_warps: int  # without the worker warps of a warp-specialized kernel
    use_pdl: bool
    num_stages: int = 1
    requirement: Requirement = ANY_ARCHITECTURE
    max_registers: int | None = None  # for each thread; NVIDIA only


class KernelLaunch(NamedTuple):
    spec: KernelSpec
    program_count: Grid
    arguments: tuple[Any, ...]  # the kernel's arguments after the pointers


def compile_kernel(spec: KernelSpec, target: GPUTarget) -> CompiledKernel:
    _check_architecture(spec, target)
    leaves = dict(iterate_leaves(spec.signature))
    is_gluon = spec.kernel.is_gluon()
    if is_gluon and not HAS_GLUON:
        raise NotImplementedError(f"kernel {spec.kernel.__name__} requires Gluon, got Triton {triton.__version__}")
    ast = (GluonASTSource if is_gluon else ASTSource)(
        spec.kernel,
        signature=dict(zip(spec.kernel.arg_names, _get_types(spec.signature), strict=True)),
        constexprs={path: leaf for path, leaf in leaves.items() if not isinstance(leaf, RuntimeArg)},
        attrs={
            path: [["tt.divisibility", leaf.divisibility]]
            for path, leaf in leaves.items()
            if isinstance(leaf, RuntimeArg) and leaf.divisibility > 1
        },
    )
    options = {"num_warps": spec.num_warps, "num_stages": spec.num_stages, "enable_fp_fusion": False}
    if spec.use_pdl:
        options["launch_pdl"] = True
    if spec.max_registers is not None and arch.is_nvidia(target):
        options["maxnreg"] = spec.max_registers
    return triton.compile(ast, target=target, options=options)


def _check_architecture(spec: KernelSpec, target: GPUTarget) -> None:
    """Raise before Triton runs, because it prints the whole IR or PTX of a kernel that fails to compile."""
    min_capability, feature = spec.requirement
    if arch.is_nvidia(target) and target.arch < min_capability:
        raise NotImplementedError(
            f"{feature} requires sm_{min_capability} or later, but this GPU is {arch.format_architecture(target)}"
        )


def iterate_leaves(node: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(node, RuntimeArg) or not isinstance(node, tuple):
        yield path, node
    else:
        for position, child in enumerate(node):
            yield from iterate_leaves(child, (*path, position))


def _get_types(node: Any) -> Any:
    if isinstance(node, RuntimeArg):
        return node.triton_type
    if not isinstance(node, tuple):
        return "constexpr"
    return type(node)(*map(_get_types, node)) if hasattr(node, "_fields") else tuple(map(_get_types, node))
