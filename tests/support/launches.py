"""A mock GPU launcher that checks each launch's arguments against the kernel's signature."""

from types import SimpleNamespace

import pytest
import torch
from triton.backends.compiler import GPUTarget

from isonorm.backends.gpu import launcher
from isonorm.backends.gpu.compiler import RuntimeArg
from isonorm.runtime.workspace import bind_workspaces
from support.tensors import BF16, FP16, FP32

CPU = torch.device("cpu")


def assert_matches_signature(declared, value):
    if not isinstance(declared, RuntimeArg) and isinstance(declared, tuple):
        for pair in zip(declared, value, strict=True):
            assert_matches_signature(*pair)
    elif not isinstance(declared, RuntimeArg):
        assert value == declared or (declared, value) == (None, 0)  # an absent tensor's address
    elif declared.triton_type.startswith("tensordesc"):
        element = {BF16: "bf16", FP16: "fp16", FP32: "fp32"}[value.dtype]
        assert declared.triton_type == f"tensordesc<{element}{list(value.block_shape)}>"
    elif declared.triton_type == "fp32":
        assert type(value) is float
    else:
        assert type(value) is int
        assert value % declared.divisibility == 0
        assert value or not declared.triton_type.startswith("*")


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that were launched."""
    names, loaded = [], []

    def make_checking_launcher(spec, grid, arguments, _):
        def launch(*addresses):
            assert spec in loaded
            assert min(grid if isinstance(grid, tuple) else [grid]) > 0
            assert_matches_signature(spec.signature, (*addresses, *arguments))
            names.append(spec.kernel.__name__)

        return launch

    monkeypatch.setattr(launcher, "get_target", lambda _: GPUTarget("cuda", 90, 32))
    monkeypatch.setattr(
        launcher, "load_kernels", lambda required, precompiled, _: loaded.extend([*required, *precompiled])
    )
    monkeypatch.setattr(launcher, "make_launcher", make_checking_launcher)
    monkeypatch.setattr(launcher, "get_sm_count", lambda _: 132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))
    return names


def run_launch(prepared, operands):
    """Run what `prepare_launch` returned, with its workspaces on the CPU."""
    bind_workspaces(prepared, operands._fields, CPU)(get_addresses(operands))


def get_addresses(operands):
    return tuple(0 if tensor is None else tensor.data_ptr() for tensor in operands)
