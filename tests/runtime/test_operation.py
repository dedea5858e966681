"""A new operation needs only an `Operation`: here, one with workspaces, a renamed argument and no derivative."""

import ctypes
import dataclasses
from typing import Any, NamedTuple

import pytest
import torch

from isonorm.runtime import library
from isonorm.runtime.operation import Operation, TensorSpec, Workspace, WorkspaceLaunch
from isonorm.runtime.plan_cache import run_operation
from isonorm.runtime.schema import Schema


class ShiftParams(NamedTuple):
    offset: float


class ShiftOperands(NamedTuple):
    values: Any
    total: Any  # a workspace that is not the last operand
    out: Any


def prepare_launch(params, operands, alignment):
    """Computes `values + sum(values) + offset`."""
    count = operands.values.numel()
    view = (ctypes.c_float * count).from_address

    def accumulate(addresses, shifted):
        named = ShiftOperands(*addresses)
        assert named.total % 16 == shifted % 16 == 0
        ctypes.c_float.from_address(named.total).value += sum(view(named.values))
        view(shifted)[:] = [value + params.offset for value in view(named.values)]

    def combine(addresses, shifted):
        named = ShiftOperands(*addresses)
        view(named.out)[:] = [value + ctypes.c_float.from_address(named.total).value for value in view(shifted)]

    workspaces = {"total": Workspace(1, torch.float32, zeroed=True), "shifted": Workspace(count, torch.float32)}
    return WorkspaceLaunch([accumulate, combine], workspaces)


OPERATION = Operation(
    name="test_shift",
    params_type=ShiftParams,
    operands_type=ShiftOperands,
    outputs={"out": ()},
    check=lambda params, operands: (params, {"out": TensorSpec(operands.values.shape, torch.float32)}),
    prepare_launch=prepare_launch,
    dynamic_sizes={"values": 0},
    schema=Schema(inputs="Tensor x", options="float offset", field_names={"x": "values"}),
)


@pytest.fixture(scope="module")
def shift():
    """The operators are removed afterwards, since other tests list the namespace."""
    with pytest.MonkeyPatch.context() as monkeypatch, torch.library._scoped_library("isonorm", "FRAGMENT") as fragment:
        monkeypatch.setattr(library, "_library", fragment)
        dispatch = library.register_operation(OPERATION)
        yield lambda values: run_operation(OPERATION, (0.5,), (values, None, None), dispatch)


def test_each_call_gets_new_workspaces(shift):
    for count in (3, 3, 5):
        values = torch.arange(float(count))
        assert torch.equal(shift(values), values + values.sum() + 0.5)


def test_operator_keeps_the_schemas_argument_name(shift):
    (result,) = torch.ops.isonorm.test_shift(x=torch.ones(3), offset=0.5)
    assert torch.equal(result, shift(torch.ones(3)))
    assert shift(torch.ones(3, device="meta")).shape == (3,)


def test_backward_without_a_derivative_raises(shift):
    result = shift(torch.ones(3, requires_grad=True))
    with pytest.raises(NotImplementedError, match="isonorm::test_shift has no gradient"):
        result.sum().backward()


def test_unknown_operand_name_is_refused():
    with pytest.raises(TypeError, match=r"must be fields of ShiftOperands, got \['x'\]"):
        dataclasses.replace(OPERATION, plan_key=("x", -1))
