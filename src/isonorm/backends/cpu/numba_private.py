"""Faster compilation, through private parts of Numba. `jit` imports this only on the release that CI runs.

Numba would optimize each helper with all its callees inlined, and for every dtype and stage at once.
"""

import graphlib
import operator
from typing import Any

from llvmlite import binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.cpu import CPUTargetOptions
from numba.core.registry import cpu_target


def _check_private_names() -> None:
    """Raise `AttributeError` at import, not during a compilation, if a name that this module uses is missing."""
    operator.attrgetter(
        "_codegen._data_layout",
        "_codegen._pass_builder",
        "_final_module",
        "_finalize_final_module",
        "_finalized",
        "_get_module_for_linking",
        "_linking_libraries",
        "_optimize_functions",
        "_verify_declare_only_symbols",
    )(JITCodeLibrary(cpu_target.target_context.codegen(), "probe"))
    operator.attrgetter("compile_extra")(Compiler)
    operator.attrgetter("_nrt")(CPUTargetOptions)


_check_private_names()


class _HelperLibrary(JITCodeLibrary):
    """A helper is only linked into kernels, so it is simplified, but neither linked with its callees nor compiled."""

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _verify_declare_only_symbols(self) -> None:
        pass

    def finalize(self) -> None:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.add_jump_threading_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(self._final_module, self._codegen._pass_builder())
        self._finalized = True
        self._get_module_for_linking()  # keeps a copy, for kernels
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        self._finalize_final_module()


class _KernelLibrary(JITCodeLibrary):
    """Links each helper before its callees. LLVM inlines in that order, so it never optimizes a dead branch."""

    _linking_libraries: list[Any]

    def finalize(self) -> None:
        callees, reachable = {self: self._linking_libraries}, list(self._linking_libraries)
        for library in reachable:
            if isinstance(library, _HelperLibrary) and library not in callees:
                callees[library] = library._linking_libraries
                reachable += callees[library]
        *helpers, _ = graphlib.TopologicalSorter(callees).static_order()
        self._linking_libraries = helpers[::-1]
        super().finalize()

    def _finalize_final_module(self) -> None:
        """Skip Numba's code generation: `object_code` compiles the optimized IR."""
        self._finalized = True


def _make_pipeline(library: type[JITCodeLibrary]) -> type[Compiler]:
    class Pipeline(Compiler):
        def compile_extra(self, function: Any) -> Any:
            self.state.library = library(self.state.targetctx.codegen(), function.__qualname__)
            return super().compile_extra(function)

    return Pipeline


_NO_REFCOUNTING = {"_nrt": False}  # nothing allocates, so there are no references to count
HELPER_OPTIONS = {"pipeline_class": _make_pipeline(_HelperLibrary)} | _NO_REFCOUNTING
KERNEL_OPTIONS = {"pipeline_class": _make_pipeline(_KernelLibrary)} | _NO_REFCOUNTING
