"""Generated bindings behave like a plain closure, and tracebacks show their source."""

import dis
import itertools
import traceback
from typing import Any, NamedTuple

import pytest
import torch

import isonorm
from isonorm.core import torch_private
from isonorm.runtime import plan_codegen
from isonorm.runtime.plan_codegen import CallStructure, compile_binding_factory
from support.operators import CALLS, OperatorRecorder

EXTENT = 16  # bytes of each tensor


class Operands(NamedTuple):
    q: Any
    bias: Any
    out: Any


def make_reference_binding(structure, matches, allocators, launch, low_bits, device_index, extents, check_overlap):
    extents = dict(zip(structure.overlap_operands, extents, strict=True))

    def run_binding(operands):
        tensors = dict(zip(structure.operands, operands, strict=True))
        if any(tensor is not tensors.get(source) for tensor, source in zip(operands, structure.sources, strict=True)):
            return None
        if not matches(*[tensors[name] for name in structure.distinct]):
            return None
        needs_gradient = structure.requires_grad and torch.is_grad_enabled()
        if structure.bypasses_dispatcher and (torch_private.count_dispatch_modes() or needs_gradient):
            return None
        if any(tensors[name].untyped_storage().nbytes() == 0 for name in structure.distinct):
            return None
        address_bits = {tensors[name].data_ptr() % 16 for name in structure.aligned}
        if structure.is_cuda and (sum(address_bits) != low_bits or device_index != 0):
            return None
        overwritten = [tensors[name] for name in structure.outputs if tensors[name] is not None]
        tensors |= {name: allocate() for name, allocate in zip(structure.allocated, allocators, strict=True)}
        addresses = {name: 0 if tensor is None else tensor.data_ptr() for name, tensor in tensors.items()}
        if any(-extents[b] < addresses[b] - addresses[a] < extents[a] for a, b in structure.overlap_pairs):
            check_overlap(tuple(addresses.values()))
        torch.autograd.graph.increment_version(overwritten)
        launch(tuple(addresses.values()))
        return tensors["out"]

    return run_binding


def record_effects(factory, structure, operands, new_tensor, matches, device_index):
    effects = []
    binding = factory(
        lambda *_: matches,
        [lambda: new_tensor for _ in structure.allocated],
        lambda addresses: effects.append(("launch", addresses)),
        0,
        device_index,
        [EXTENT for _ in structure.overlap_operands],
        lambda addresses: effects.append(("overlap", addresses)),
    )
    version = None if operands.out is None else operands.out._version
    result = binding(operands)
    return effects, id(result), operands.out is not None and operands.out._version - version


@pytest.mark.parametrize(
    ("sources", "overlap_pairs"),
    [
        (("q", None, None), ()),
        (("q", "bias", "out"), (("out", "q"), ("out", "bias"))),
        (("q", "bias", "q"), (("q", "bias"),)),
    ],
    ids=["allocated", "passed", "in place"],
)
@pytest.mark.parametrize(("is_cuda", "bypasses_dispatcher", "requires_grad"), [(0, 0, 1), (0, 1, 1), (1, 1, 0)])
def test_binding_matches_the_reference(
    monkeypatch, sources, overlap_pairs, is_cuda, bypasses_dispatcher, requires_grad
):
    monkeypatch.setitem(plan_codegen._GLOBALS, "_get_current_device", lambda: 0)
    flags = is_cuda, bypasses_dispatcher, requires_grad
    structure = CallStructure(Operands._fields, sources, ("out",), ("q",), overlap_pairs, *flags)
    generated = compile_binding_factory.__wrapped__(structure)
    buffer, freed, new_tensor = torch.zeros(12), torch.zeros(8)[4:], torch.zeros(4)
    freed.untyped_storage().resize_(0)
    tensors = [buffer[:4], buffer[3:7], buffer[4:8], buffer[8:], freed]
    launch_count = 0
    for mode in (torch.no_grad, torch.enable_grad, OperatorRecorder):
        for *operands, (matches, device_index) in itertools.product(
            tensors, [None, *tensors], [None, *tensors], [(True, 0), (False, 0), (True, 1)]
        ):
            arguments = structure, Operands(*operands), new_tensor, matches, device_index
            if any(
                t is None and name in structure.distinct for name, t in zip(Operands._fields, operands, strict=True)
            ):
                continue  # the tensor guard refuses None
            with mode():
                expected = record_effects(lambda *args: make_reference_binding(structure, *args), *arguments)
                assert record_effects(generated, *arguments) == expected
            launch_count += bool(expected[0])
    assert launch_count


def test_traceback_shows_the_generated_source():
    structure = CallStructure(Operands._fields, ("q", None, None), ("out",), (), (), False, False, False)
    tensor = torch.zeros(4)
    binding = compile_binding_factory(structure)(lambda _: True, [lambda: tensor], lambda _: 1 / 0, 0, None, [], None)
    with pytest.raises(ZeroDivisionError) as error:
        binding((tensor, None, None))
    assert "_launch(_addresses)" in [frame.line for frame in traceback.extract_tb(error.tb)]


@pytest.mark.parametrize("name", [name for name in CALLS if hasattr(isonorm, name)])
def test_public_function_builds_no_keyword_dict(name):
    """CPython does so for a call with many keywords, at a cost of about a microsecond."""
    assert "BUILD_MAP" not in {instruction.opname for instruction in dis.get_instructions(getattr(isonorm, name))}
