"""`Plan`: the generated code and guards for all calls that differ only in their dynamic sizes."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor

from isonorm.core import torch_private
from isonorm.core.strides import MAX_ALIGNMENT
from isonorm.runtime import aliasing
from isonorm.runtime.operation import Operation, TensorSpec
from isonorm.runtime.plan_codegen import Binding, CallStructure, compile_binding_factory
from isonorm.runtime.workspace import bind_workspaces


class Plan:
    """A binding specializes a plan for one combination of dynamic sizes, strides and alignment.

    It holds the output allocators, the launch, the overlap bounds and one guard for the exact shapes and strides. That
    guard costs less than reading the shapes from Python.
    """

    def __init__(
        self, operation: Operation, operands: Any, outputs: tuple[str, ...], bypasses_dispatcher: bool
    ) -> None:
        self.operation, self.outputs = operation, outputs
        self.bindings: dict[Hashable, tuple[Binding, ...]] = {}  # by `get_binding_key`; filled by the plan cache
        names: tuple[str, ...] = operands._fields
        self._source_indices = _find_source_indices(operands)
        sources = {name: None if i is None else names[i] for name, i in zip(names, self._source_indices, strict=True)}
        present = {name: source for name, source in sources.items() if source is not None}
        static_ranks = {present[name]: rank for name, rank in operation.dynamic_sizes.items() if name in present}
        aligned = [
            source
            for name, source in present.items()
            if name not in operation.unaligned_operands
            and (static_ranks.get(source) == 0 or getattr(operands, name).shape[-1:] > (1,))
        ]
        overlap_pairs = [
            (present[output], present[other])
            for output, other in aliasing.list_operand_pairs(list(present), operation.outputs)
            if not (present[output] == present[other] and other in operation.outputs[output])
        ]
        self.structure = structure = CallStructure(
            operands=names,
            sources=tuple(sources.values()),
            outputs=outputs,
            aligned=tuple(dict.fromkeys(aligned)),
            overlap_pairs=tuple(dict.fromkeys(overlap_pairs)),
            is_cuda=operands[0].is_cuda,
            bypasses_dispatcher=bypasses_dispatcher,
            requires_grad=any(getattr(operands, name).requires_grad for name in present),
        )
        self._make_binding = compile_binding_factory(structure)
        self._distinct, self._dynamic, self._aligned, self._allocated, self._overlapping = (
            [names.index(name) for name in group]
            for group in (
                structure.distinct,
                static_ranks,
                structure.aligned,
                structure.allocated,
                structure.overlap_operands,
            )
        )
        self._matches_static = torch_private.make_tensor_guard(
            [operands[index] for index in self._distinct], [static_ranks.get(name) for name in structure.distinct]
        )

    def matches(self, operands: Any) -> bool:
        """Whether `operands` differ from the plan's only in dynamic sizes, addresses and values."""
        return _find_source_indices(operands) == self._source_indices and self._matches_static(
            *[operands[index] for index in self._distinct]
        )

    def get_binding_key(self, operands: Any) -> Hashable:
        layouts = [(operands[index].shape, operands[index].stride()) for index in self._dynamic]
        return self._get_low_address_bits(operands) if self.structure.is_cuda else 0, *layouts

    def bind(self, params: Any, operands: Any, with_outputs: Any, labels: Mapping[str, str]) -> Binding:
        """Return the binding for checked, non-empty `operands`. `with_outputs` also has the allocated outputs."""
        operation, device = self.operation, operands[0].device
        check_overlap = None
        if len(self._allocated) < len(self.outputs):
            check_overlap = aliasing.make_overlap_check(operands, operation.outputs, labels)
        low_bits = self._get_low_address_bits(operands)
        prepared = operation.prepare_launch(params, with_outputs, math.gcd(MAX_ALIGNMENT, low_bits))
        outputs = [with_outputs[index] for index in self._allocated]
        binding = self._make_binding(
            torch_private.make_tensor_guard([operands[index] for index in self._distinct]),
            [torch_private.make_allocator(out.shape, out.stride(), out.dtype, device) for out in outputs],
            bind_workspaces(prepared, operands._fields, device),
            low_bits,
            device.index,
            [aliasing.get_extent(operands[index]) for index in self._overlapping],
            check_overlap,
        )
        if operation.epilogue is None:
            return binding
        return lambda tensors: (
            None if (raw := binding(tensors)) is None else run_epilogue(operation, params, tensors, raw)
        )

    def _get_low_address_bits(self, operands: Any) -> int:
        bits = 0
        for index in self._aligned:
            bits |= operands[index].data_ptr()
        return bits % MAX_ALIGNMENT


def _find_source_indices(operands: Any) -> list[int | None]:
    """For each operand, the index of the first that is the same object; None if it is absent."""
    first_indices: dict[int, int] = {}
    return [None if t is None else first_indices.setdefault(id(t), index) for index, t in enumerate(operands)]


def run_epilogue(operation: Operation, params: Any, operands: Any, outputs: Any) -> Any:
    """Return the results for the kernels' `outputs`. Both are one tensor, or a tuple of several."""
    if operation.epilogue is None:
        return outputs
    results = operation.epilogue.run(params, operation.operands_type._make(operands), to_tuple(outputs))
    return tuple(results) if len(results) > 1 else results[0]


def to_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def allocate_outputs(operands: Any, outputs: Mapping[str, TensorSpec]) -> Any:
    """Return `operands`, with a new tensor for each of `outputs` that is absent."""
    tensors, names = list(operands), operands._fields
    for name, spec in outputs.items():
        if tensors[index := names.index(name)] is None:
            tensors[index] = spec.allocate(operands[0])
    return type(operands)(*tensors)
