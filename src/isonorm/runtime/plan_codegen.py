"""Generation of a plan's Python code.

A small call spends most of its time in Python, so a plan is straight-line code for its own operands, as the methods of
a dataclass are. The source is registered with `linecache`, so tracebacks and `inspect.getsource` show it.
"""

import functools
import itertools
import linecache
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from isonorm.core import torch_private
from isonorm.core.strides import MAX_ALIGNMENT

# Takes the tuple of operands and returns the results. Returns None, with no effect, if the call does not match.
Binding = Callable[[Any], Any]

MAX_STORAGE_OFFSET = 2**40  # bytes

# The compiler removes a branch whose condition is the constant False.
_TEMPLATE = """\
def make_binding(_matches, _allocators, _launch, _low_bits, _device_index, _extents, _check_overlap):
    [{allocator_names}] = _allocators
    [{extent_names}] = _extents

    def run_binding(_operands):
        {operand_names}, = _operands
        if {has_same_operands} and _matches({distinct_names}) and {can_bypass_dispatcher}:
            {read_addresses}
            if {has_storage} and {has_same_alignment} and {is_current_device}:
                {allocate_outputs}
                _addresses = {addresses},
                {compute_end_addresses}
                if {may_overlap}:
                    _check_overlap(_addresses)
                {increment_versions}
                _launch(_addresses)
                return {results}
        return None

    return run_binding
"""
_GLOBALS = {
    "_count_dispatch_modes": torch_private.count_dispatch_modes,
    "_is_forward_ad_enabled": torch_private.is_forward_ad_enabled,
    "_is_grad_enabled": torch.is_grad_enabled,
    "_get_current_device": torch_private.get_current_device,
    "_increment_version": torch_private.increment_version,
}
_file_numbers = itertools.count()


class CallStructure(NamedTuple):
    """Everything that determines a plan's code. Operands are identified by name."""

    operands: tuple[str, ...]
    # For each operand, the first operand that is the same tensor object; None if it is absent
    sources: tuple[str | None, ...]
    outputs: tuple[str, ...]
    aligned: tuple[str, ...]  # distinct operands whose addresses determine the alignment
    overlap_pairs: tuple[tuple[str, str], ...]  # of distinct operands: one that is written, and another
    is_cuda: bool
    bypasses_dispatcher: bool  # so it declines calls that autograd or a dispatch mode must see
    requires_grad: bool

    @property
    def distinct(self) -> list[str]:
        return [name for name, source in zip(self.operands, self.sources, strict=True) if name == source]

    @property
    def allocated(self) -> list[str]:
        """The outputs that the caller did not pass."""
        return [name for name in self.outputs if self.sources[self.operands.index(name)] is None]

    @property
    def overlap_operands(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.overlap_pairs)))


@functools.cache
def compile_binding_factory(structure: CallStructure) -> Callable[..., Binding]:
    """Return the template's `make_binding`. Its arguments are:

    - a guard for the tensors of `structure.distinct`;
    - an allocator for each of `structure.allocated`;
    - the launch;
    - the low bits of the addresses of `structure.aligned`, combined with OR;
    - the index of the device;
    - the byte extent of each of `structure.overlap_operands`;
    - the exact overlap check, which takes the addresses.
    """
    source, filename = _generate_source(structure), f"<isonorm plan {next(_file_numbers)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace: dict[str, Any] = dict(_GLOBALS)
    exec(compile(source, filename, "exec"), namespace)
    return namespace["make_binding"]


def _generate_source(structure: CallStructure) -> str:
    sources = dict(zip(structure.operands, structure.sources, strict=True))
    distinct, allocated = structure.distinct, structure.allocated
    addresses = {name: f"{source}_ptr" if source else "0" for name, source in sources.items()}
    addresses |= {name: f"{name}.data_ptr()" for name in allocated}
    overwritten = [name for name in structure.outputs if name not in allocated]
    bypass_conditions = ["not _count_dispatch_modes()", "not _is_forward_ad_enabled()"]
    if structure.requires_grad:
        bypass_conditions.append("not _is_grad_enabled()")
    combined_addresses = " | ".join(f"{name}_ptr" for name in structure.aligned) or "0"
    return _TEMPLATE.format(
        allocator_names=", ".join(f"_allocate_{name}" for name in allocated),
        extent_names=", ".join(f"_{name}_extent" for name in structure.overlap_operands),
        operand_names=", ".join(structure.operands),
        has_same_operands=_join_all(f"{name} is {source}" for name, source in sources.items() if name != source),
        distinct_names=", ".join(distinct),
        can_bypass_dispatcher=_join_all(bypass_conditions) if structure.bypasses_dispatcher else "True",
        read_addresses="; ".join(f"{name}_ptr = {name}.data_ptr()" for name in distinct),
        # With freed storage, a tensor's address is its byte offset. Only such a low address needs the slower test.
        has_storage=_join_all(
            f"({name}_ptr > {MAX_STORAGE_OFFSET} or {name}_ptr > {name}.storage_offset() * {name}.itemsize)"
            for name in distinct
        ),
        has_same_alignment=f"({combined_addresses}) & {MAX_ALIGNMENT - 1} == _low_bits"
        if structure.is_cuda
        else "True",
        is_current_device="_get_current_device() == _device_index" if structure.is_cuda else "True",
        allocate_outputs="; ".join(f"{name} = _allocate_{name}()" for name in allocated),
        addresses=", ".join(addresses.values()),
        compute_end_addresses="; ".join(
            f"_{name}_end = {name}_ptr + _{name}_extent" for name in structure.overlap_operands
        ),
        may_overlap=" or ".join(
            f"({other}_ptr < _{output}_end and {output}_ptr < _{other}_end)"
            for output, other in structure.overlap_pairs
        )
        or "False",
        increment_versions=f"_increment_version(({', '.join(overwritten)},))" if overwritten else "",
        results=", ".join(structure.outputs),
    )


def _join_all(conditions: Iterable[str]) -> str:
    return " and ".join(conditions) or "True"
