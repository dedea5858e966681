"""Every public operation as an operator: checked, compiled, exported, under autocast and on the meta device."""

import io
import re

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils._pytree import tree_leaves

import isonorm
from isonorm import FP8
from support.assertions import assert_bitwise_equal
from support.operators import CALLS, DIFFERENTIABLE_CALLS, CallsModule, OperatorRecorder, make_inputs
from support.tensors import FP32


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def flatten_tensors(results):
    return tuple(leaf.detach() for leaf in tree_leaves(results) if leaf is not None)


def test_every_public_operation_is_covered():
    functions = {name for name in isonorm.__all__ if name.islower()} - {"nn", "patch", "warm_up"}
    assert functions == set(CALLS) - {"in place"}


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(device, name):
    with OperatorRecorder() as calls:
        results = CALLS[name](*make_inputs(device, requires_grad=name in DIFFERENTIABLE_CALLS))
        if name == "rms_norm":
            results.backward(results.detach())
    assert calls.seen
    for operator, arguments in calls.seen:
        differentiable = name in DIFFERENTIABLE_CALLS and "backward" not in str(operator)
        detached = [
            a.detach().requires_grad_(a.requires_grad and differentiable) if torch.is_tensor(a) else a
            for a in arguments
        ]
        torch.library.opcheck(operator, tuple(detached))
        assert torch.Tag.pt2_compliant_tag in operator.tags


def test_compiled_once_for_any_row_count(device):
    calls = CallsModule(CALLS)
    compiled = torch.compile(calls, fullgraph=True)
    for rows in (7, 2, 300):
        x, weight = make_inputs(device, rows)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("default" if rows == 7 else "fail_on_recompile"):
            assert_bitwise_equal(flatten_tensors(compiled(x, weight)), flatten_tensors(calls(x, weight)))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_compiler_gets_the_packed_operator_unless_it_differentiates(requires_grad):
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or make_boxed_func(graph))
    torch.compile(isonorm.rms_norm, backend=backend)(*make_inputs("cpu", requires_grad=requires_grad))
    assert re.findall(r"ops\.isonorm\.(\w+)", graphs[0]) == ["rows" if requires_grad else "rows_packed"]


def test_compiled_gradients_match_eager(device):
    calls = [call for name, call in DIFFERENTIABLE_CALLS.items() if name not in ("layer_norm", "linear", "attention")]

    def forward(leaves):
        return tree_leaves([call(x, weight) for call, (x, weight) in zip(calls, leaves, strict=True)])

    def run_step(function, rows):
        leaves = [make_inputs(device, rows, requires_grad=True) for _ in calls]
        results = [y for y in function(leaves) if y.requires_grad]
        gradients = torch.autograd.grad(results, tree_leaves(leaves), flatten_tensors(results), allow_unused=True)
        return flatten_tensors([results, gradients])

    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_bitwise_equal(run_step(compiled, 7), run_step(forward, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_bitwise_equal(run_step(compiled, 300), run_step(forward, 300))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_saved_and_loaded(device, strict):
    calls, file = CallsModule(CALLS), io.BytesIO()
    rows = {0: torch.export.Dim("rows", max=2**20)}
    program = torch.export.export(calls, make_inputs(device), dynamic_shapes=(rows, None), strict=strict)
    assert not re.search(r"isonorm\.\w+_(compiled|packed)", str(program))  # those are not kept stable
    torch.export.save(program, file)
    file.seek(0)
    results = torch.export.load(file).module()(*make_inputs(device, 9))
    assert_bitwise_equal(flatten_tensors(results), flatten_tensors(calls(*make_inputs(device, 9))))
    assert results[-2].source_dtype == FP32


def test_a_program_exported_without_gradients_can_be_trained(device):
    calls = CallsModule({name: DIFFERENTIABLE_CALLS[name] for name in ("add_rms_norm", "qk_rms_norm")})

    def run_step(module):
        leaves = make_inputs(device, requires_grad=True)
        results = tree_leaves(module(*leaves))
        return torch.autograd.grad(results, leaves, flatten_tensors(results))

    torch.testing.assert_close(run_step(torch.export.export(calls, make_inputs(device)).module()), run_step(calls))


@pytest.mark.parametrize("mode", ["autocast", "inference", "grad"])
def test_results_are_bitwise_identical_in_every_mode(device, mode):
    calls = CallsModule(DIFFERENTIABLE_CALLS if mode == "grad" else CALLS)
    expected = flatten_tensors(calls(*make_inputs(device)))
    modes = {"autocast": torch.autocast(device.type), "inference": torch.inference_mode(), "grad": torch.enable_grad()}
    with modes[mode]:
        assert_bitwise_equal(flatten_tensors(calls(*make_inputs(device, requires_grad=mode == "grad"))), expected)


def test_meta_tensors_get_the_real_shapes_and_strides():
    real, meta = make_inputs("cpu"), [tensor.to("meta") for tensor in make_inputs("cpu")]
    for result, expected in zip(
        flatten_tensors(CallsModule(CALLS)(*meta)), flatten_tensors(CallsModule(CALLS)(*real)), strict=True
    ):
        assert result.is_meta
        assert (result.shape, result.stride(), result.dtype) == (expected.shape, expected.stride(), expected.dtype)


@pytest.mark.parametrize("through_operator", [False, True])
def test_every_output_that_is_written_gets_a_new_version(device, through_operator):
    x, weight = make_inputs(device)
    q, k, h, quantized = x.clone(), x.clone(), x.clone(), isonorm.quantize(x, FP8())
    written = (q, k, h, quantized.data, quantized.scale)
    before = [tensor._version for tensor in written]
    with OperatorRecorder() if through_operator else torch.no_grad():
        isonorm.qk_rms_norm(q, k, q_out=q, k_out=k)
        isonorm.add_rms_norm(x, h, weight, residual_out=h, quant=FP8(), out=quantized)
    assert all(tensor._version > version for tensor, version in zip(written, before, strict=True))
