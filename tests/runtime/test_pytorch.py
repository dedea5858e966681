"""Interoperability with `torch.compile`, tracers and autograd."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import isonorm
from isonorm import FP8, NVFP4
from support.assertions import assert_bitwise_equal
from support.tensors import FP32, randn


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_compiled_calls_match_eager(device):
    def run_block(x, residual, weight):
        y, h = isonorm.add_rms_norm(x, residual, weight, 1e-6, round_before_weight=True)
        return isonorm.layer_norm(y, weight, eps=1e-5, weight_offset=1.0), h

    compiled = torch.compile(run_block, fullgraph=True, dynamic=True)
    for rows in (1024, 17):
        arguments = (
            randn(rows, 4096, device=device),
            randn(rows, 4096, device=device, seed=1),
            randn(4096, device=device),
        )
        assert_bitwise_equal(compiled(*arguments), run_block(*arguments))


def test_compiled_calls_work_in_place(device):
    x, residual = randn(8, 256, device=device), randn(8, 256, device=device, seed=1)
    expected = isonorm.add_rms_norm(x, residual)
    torch.compile(lambda x, r: isonorm.add_rms_norm(x, r, out=x, residual_out=r), fullgraph=True)(x, residual)
    assert_bitwise_equal((x, residual), expected)


def test_fake_outputs_match_real_ones(device):
    x = randn(1, 8, 4, device=device).transpose(1, 2)
    residual = x.float()
    real = isonorm.add_layer_norm(x, residual)
    with FakeTensorMode() as mode:
        fake = isonorm.add_layer_norm(mode.from_tensor(x), mode.from_tensor(residual))
    assert [(t.shape, t.stride(), t.dtype) for t in fake] == [(t.shape, t.stride(), t.dtype) for t in real]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "jit"] if hasattr(torch.jit, "trace") else ["make_fx"])
def test_a_tracer_sees_a_call_that_already_has_a_plan(device, tracer):
    trace = torch.jit.trace if tracer == "jit" else lambda function, x: make_fx(function)(x)
    x, other = randn(4, 64, device=device), randn(4, 64, device=device, seed=1)
    isonorm.rms_norm(x)
    assert_bitwise_equal(trace(lambda x: isonorm.rms_norm(x), x)(other), isonorm.rms_norm(other))


def test_lazily_negated_view(device):
    x = randn(4, 64, 2, dtype=FP32, device=device)
    isonorm.rms_norm(x[..., 1])
    assert_bitwise_equal(isonorm.rms_norm(torch.view_as_complex(x).conj().imag), isonorm.rms_norm(-x[..., 1]))
    with pytest.raises(ValueError, match="out must be an ordinary tensor, got a lazily negated view"):
        isonorm.rms_norm(x[..., 0], out=torch.view_as_complex(x).conj().imag)


def test_zero_tensor_without_storage(device):
    x = randn(4, 64, dtype=FP32, device=device)
    isonorm.rms_norm(x)
    assert_bitwise_equal(isonorm.rms_norm(torch._efficientzerotensor(4, 64, device=device)), torch.zeros(4, 64))


def test_zero_and_sparse_grad_outputs(device):
    x, rows = randn(4, 64, dtype=FP32, device=device).requires_grad_(), torch.tensor([1], device=device)
    assert not torch.autograd.grad(isonorm.rms_norm(x).sgn().sum(), x)[0].any()
    sparse, dense = (F.embedding(rows, isonorm.rms_norm(x), sparse=flag).sum() for flag in (True, False))
    assert_bitwise_equal(torch.autograd.grad(sparse, x), torch.autograd.grad(dense, x))


def test_autograd_detects_an_in_place_write(device):
    x, scale = randn(4, 64, device=device), randn(64, device=device).requires_grad_()
    loss = (x * scale).sum()
    isonorm.rms_norm(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(device):
    expected = isonorm.rms_norm(randn(4, 64, device=device))
    with torch.inference_mode():
        x = randn(4, 64, device=device)
        assert isonorm.rms_norm(x).is_inference()
        assert_bitwise_equal(isonorm.rms_norm(x, out=x), expected)


def test_plans_keep_no_tensor_alive(device):
    x = randn(5, 64, device=device)
    isonorm.rms_norm(x, out=x)
    reference = weakref.ref(x)
    del x
    assert reference() is None


@pytest.mark.parametrize(
    "make_scheme",
    [lambda: FP8(pad_rows=17), lambda: FP8(128, column_major=True), lambda: NVFP4("tensor")],
    ids=["padded", "columns", "nvfp4"],
)
def test_compiled_quantized_layer_matches_eager(device, make_scheme):
    matrix = isonorm.quantize(randn(64, 256, device=device), FP8())

    def run_layer(x, weight):
        y, h = isonorm.add_rms_norm(x, x, weight, quant=make_scheme())
        return y, h, isonorm.linear(y, matrix)

    compiled = torch.compile(run_layer, fullgraph=True, dynamic=True)
    for rows in (301, 5):
        arguments = randn(rows, 256, device=device), randn(256, device=device)
        results, expected = compiled(*arguments), run_layer(*arguments)
        assert_bitwise_equal(results, expected)
        assert results[0].scale.stride() == expected[0].scale.stride()


def test_integer_arguments_may_be_symbolic():
    def run_layer(x, group, rows):
        return isonorm.quantize(x[0, 0], FP8(group, pad_rows=rows)), isonorm.attention(
            x, x, x, causal=True, window=rows
        )

    compiled = torch.compile(run_layer, fullgraph=True, dynamic=True, backend="eager")
    assert compiled(torch.empty(1, 1, 5, 64, device="meta"), 32, 17)[0].scale.shape == (17, 2)


def test_compiled_quantizer_writes_to_given_buffers(device):
    x, quant = randn(8, 256, device=device), FP8(scale=torch.tensor(0.5, device=device))
    out = isonorm.quantize(x * 0, FP8("tensor"))
    torch.compile(lambda x: isonorm.quantize(x, quant, out=out), fullgraph=True)(x)
    assert_bitwise_equal(out, isonorm.quantize(x, quant))


def test_symbolic_offset_is_refused_if_inductor_cannot_be_taught_it(monkeypatch):
    monkeypatch.setattr("isonorm.core.torch_private.register_storage_offset_lowering", bool)
    compiled = torch.compile(lambda x, buffer: isonorm.rms_norm(x, out=buffer[1]), fullgraph=True, dynamic=True)
    with pytest.raises(Exception, match="out must have a static storage offset"):
        compiled(randn(5, 64), randn(3, 5, 64))


def test_compiled_call_writes_to_a_view_with_a_symbolic_offset(device):
    def write_views(x, buffer):
        isonorm.rms_norm(x, out=buffer[1])
        isonorm.rms_norm(x[1:], out=buffer[2, 1:])

    torch.compiler.reset()
    compiled = torch.compile(write_views, fullgraph=True, dynamic=True)
    for row_count in (5, 7):
        x = randn(row_count, 64, device=device)
        result, expected = (x.new_zeros(4, row_count, 64) for _ in range(2))
        write_views(x, expected)
        compiled(x, result)
        assert_bitwise_equal(result, expected)
