"""The shims that pass buffers through unchecked, and fall back to views when the operation rejects them."""

import pytest
import torch

from isonorm.compat import aiter, buffers, vllm
from support.assertions import assert_bitwise_equal
from support.compat_cases import EPS, ROWS, WIDTH, make_inputs, make_poisoned_buffer
from support.tensors import E4M3, FP32

SHIMS = {
    "vllm.rms_norm": lambda x, residual, weight, y, h, data, scale: vllm.rms_norm(y, x, weight, EPS),
    "rmsnorm": lambda x, residual, weight, y, h, data, scale: aiter.rmsnorm(y, x, weight, EPS),
    "add_rmsnorm": lambda x, residual, weight, y, h, data, scale: aiter.add_rmsnorm(y, x, residual, h, weight, EPS),
    "rmsnorm_quant": lambda x, residual, weight, y, h, data, scale: aiter.rmsnorm_quant(data, x, scale, weight, EPS),
    "add_rmsnorm_quant": lambda x, residual, weight, y, h, data, scale: aiter.add_rmsnorm_quant(
        data, x, residual, h, scale, weight, EPS
    ),
    "per_token": lambda x, residual, weight, y, h, data, scale: aiter.dynamic_per_token_scaled_quant(data, x, scale),
}


def make_oversized_buffers(device):
    y, h = (make_poisoned_buffer(ROWS + 3, WIDTH, device=device) for _ in range(2))
    data = make_poisoned_buffer(ROWS + 3, WIDTH, dtype=E4M3, device=device)
    return y, h, data, make_poisoned_buffer(ROWS + 3, 1, dtype=FP32, device=device)


@pytest.mark.parametrize("name", SHIMS)
def test_only_an_oversized_buffer_disables_the_fast_path(device, name):
    inputs, expected = make_inputs(device), make_oversized_buffers(device)
    SHIMS[name](*inputs, *(buffer[:ROWS] for buffer in expected))
    assert buffers.can_skip_views()
    for _ in range(2):  # the call that falls back, and one after it
        SHIMS[name](*inputs, *(outputs := make_oversized_buffers(device)))
        assert_bitwise_equal(outputs, expected)
        assert not buffers.can_skip_views()


@pytest.mark.parametrize("name", SHIMS)
def test_oversized_buffers_compile_without_a_graph_break(device, name):
    inputs, outputs, expected = make_inputs(device), make_oversized_buffers(device), make_oversized_buffers(device)
    torch.compile(SHIMS[name], fullgraph=True, backend="eager")(*inputs, *outputs)
    SHIMS[name](*inputs, *expected)
    assert_bitwise_equal(outputs, expected)
