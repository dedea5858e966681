"""Turns a kernel's optimized LLVM IR into object code, and loads object code into the process."""

import functools
from typing import NamedTuple, Self

from llvmlite import binding as llvm
from numba import config


def _detect_cpu_features() -> str:
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot detect them on this platform
        return ""
    if not config.ENABLE_AVX:
        features.update({name: False for name in features if name.startswith("avx")})
    return features.flatten()


# The target that Numba optimizes for. Features are separated by commas, each as "+name" or "-name".
TRIPLE = llvm.get_process_triple()
CPU_NAME = llvm.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
CPU_FEATURES = _detect_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


class ObjectCode(NamedTuple):
    external_symbols: list[str]
    content: bytes

    def serialize(self) -> bytes:
        return " ".join(self.external_symbols).encode() + b"\n" + self.content

    @classmethod
    def deserialize(cls, payload: bytes) -> Self:
        symbols, _, content = payload.partition(b"\n")
        return cls(symbols.decode().split(), content)

    def is_loadable(self) -> bool:
        """Whether every external symbol resolves. LLVM aborts the process on one that does not."""
        _get_engine()  # makes the process's own symbols searchable
        return all(map(llvm.address_of_symbol, self.external_symbols))

    def load(self, symbol: str) -> int:
        """Return the address of the function `symbol`, which stays valid for the life of the process."""
        engine = _get_engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(self.content))
        engine.finalize_object()
        return engine.get_function_address(symbol)


def emit_object_code(llvm_ir: str, entry_name: str, symbol: str) -> ObjectCode:
    """Compile `llvm_ir`. The object exports only the function `entry_name`, renamed to `symbol`."""
    external_symbols = []
    with llvm.create_context() as context, llvm.parse_assembly(llvm_ir, context) as module:
        for value in (*module.functions, *module.global_variables):
            if value.name.startswith("llvm."):
                continue
            if value.is_declaration:
                external_symbols.append(value.name)
            elif value.name == entry_name:
                value.name = symbol
            else:
                value.linkage = "internal"
        return ObjectCode(external_symbols, _get_target_machine().emit_object(module))


@functools.cache
def _get_target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(TRIPLE)
    return target.create_target_machine(CPU_NAME, CPU_FEATURES, opt=int(config.OPT), jit=True)


@functools.cache
def _get_engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(f'target triple = "{TRIPLE}"'), _get_target_machine())
