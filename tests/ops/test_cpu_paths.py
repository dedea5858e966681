"""The CPU kernels' fast paths are bitwise identical to their general paths."""

import dataclasses

import pytest
import torch

import isonorm
from isonorm.audit.inputs import make_edge_case_rows
from isonorm.ops.rowwise.cpu.config import MAX_CACHED_WIDTH
from support import spec
from support.assertions import assert_bitwise_equal, assert_thread_count_invariant
from support.tensors import BF16, FILL_VALUE, FP32, randn


@pytest.mark.parametrize("special_value", [0.0, 2.0**-127, -(2.0**-133), 3.4e38, float("inf"), float("nan")])
def test_bfloat16_rounds_to_even_beside_special_values(special_value):
    ties = 1 + torch.arange(64) / 256
    values = ties.repeat(64, 1).fill_diagonal_(special_value)
    y = isonorm.rms_norm(torch.ones(64, 64), values, eps=0.0, out_dtype=BF16)
    assert_bitwise_equal(y, values.to(BF16))


@pytest.mark.parametrize("width", [MAX_CACHED_WIDTH, MAX_CACHED_WIDTH + 1])
def test_strided_rows_around_the_max_cached_width(width):
    x = make_edge_case_rows((8, width), FP32, 0)
    expected = isonorm.quantize(spec.evaluate("rms_norm", x), isonorm.FP8())
    assert_bitwise_equal(isonorm.rms_norm(x.repeat_interleave(2, -1)[:, ::2], quant=isonorm.FP8()), expected)


def make_transposed_view(values):
    """Return a column-major copy of `values`, and the buffer of FILL_VALUE that contains it."""
    *batch, row_count, width = values.shape
    buffer = torch.full((*batch, width + 2, row_count + 5), FILL_VALUE, dtype=values.dtype)
    return buffer[..., 1:-1, 3:-2].mT.copy_(values), buffer


def to_column_major(values):
    return make_transposed_view(values)[0]


# Several panels with partial tiles; a batch; panels smaller than a tile; and rows too wide for a panel.
@pytest.mark.parametrize("shape", [(531, 77), (3, 21, 77), (19, 7001), (9, 50001)], ids=str)
def test_transposed_tensors_in_place(shape):
    x, residual, gate = randn(*shape), randn(*shape, dtype=FP32, seed=1), randn(*shape, seed=2)
    expected = spec.evaluate("add_layer_norm", x, residual=residual, gate=gate)
    views, buffers = zip(*map(make_transposed_view, (x, residual, gate)), strict=True)
    isonorm.add_layer_norm(*views[:2], gate=views[2], out=views[0], residual_out=views[1])
    assert_bitwise_equal(buffers, tuple(make_transposed_view(values)[1] for values in (*expected, gate)))


@pytest.mark.parametrize("round_sum", [True, False])
@pytest.mark.parametrize("quant", [isonorm.FP8("tensor"), isonorm.MXFP8()], ids=["two passes", "padded scales"])
def test_transposed_tensors_with_quantization(quant, round_sum):
    def run_norm(set_layout):
        x, residual = set_layout(randn(300, 96)), set_layout(randn(300, 96, seed=1))
        return isonorm.add_rms_norm(x, residual, residual_out=residual, quant=quant, round_sum=round_sum)

    assert_bitwise_equal(run_norm(to_column_major), run_norm(torch.clone))
    assert_thread_count_invariant(lambda: run_norm(to_column_major))


@pytest.mark.parametrize("shape", [(531, 77), (2, 50, 4100)], ids=["many splits", "several panels per split"])
def test_transposed_tensors_in_a_backward_pass(shape):
    def compute_gradients(set_layout):
        x, residual, dy, dh = (set_layout(randn(*shape, dtype=FP32, seed=seed)) for seed in range(4))
        inputs = [tensor.requires_grad_() for tensor in (x, residual, randn(shape[-1]), randn(shape[-1], seed=1))]
        return torch.autograd.grad(isonorm.add_layer_norm(*inputs[:3], gate=inputs[3]), inputs, (dy, dh))

    assert_bitwise_equal(compute_gradients(to_column_major), compute_gradients(torch.clone))


@pytest.mark.parametrize(
    ("dtype", "quant"), [(BF16, None), (FP32, isonorm.FP8()), (BF16, isonorm.NVFP4(50.0))], ids=["pairs", "fp8", "fp4"]
)
def test_transposed_linear_operands(dtype, quant):
    x, weight = randn(2, 75, 1104, dtype=dtype), randn(141, 1104, seed=1)
    if quant:
        weight = isonorm.quantize(weight, quant)
        data = to_column_major(weight.data.view(torch.uint8)).view(weight.data.dtype)
    transposed_weight = dataclasses.replace(weight, data=data) if quant else to_column_major(weight)
    assert_bitwise_equal(
        isonorm.linear(to_column_major(x), transposed_weight, out_dtype=FP32), isonorm.linear(x, weight, out_dtype=FP32)
    )


def test_linear_is_invariant_to_the_block_size(monkeypatch):
    x, weight = randn(135, 1100), randn(300, 1100, seed=1)
    x[[3, 70, 133]] *= 2.0**-125
    weight[290] *= 2.0**-125
    results = []
    for task_count in (0, 2**20):
        monkeypatch.setattr("isonorm.ops.linear.cpu.launch.TASKS_PER_THREAD", task_count)
        monkeypatch.setattr("isonorm.runtime.plan_cache._plans", {})
        results.append(isonorm.linear(x, weight, out_dtype=FP32))
    assert_bitwise_equal(*results)
