"""The shims cache schemes by argument equality, so a cache miss must accept every value that a cache hit accepts."""

from decimal import Decimal

import numpy as np
import pytest
import torch

from isonorm.compat import aiter, sglang, vllm
from support.operators import OperatorRecorder
from support.tensors import E4M3


def quantize_norm_per_group(x, group):
    return aiter.rmsnorm_quant(x.to(E4M3), x, x[:, :2].float(), x[0], 1e-6, group)


@pytest.mark.parametrize("number_type", [float, np.int64, Decimal, complex])
@pytest.mark.parametrize(
    ("call", "number"),
    [
        (lambda x, rows: vllm.scaled_fp8_quant(x, None, rows), 17),
        (lambda x, rows: vllm.scaled_fp8_quant(x, x[0, 0], rows), 17),
        (lambda x, rows: sglang.scaled_fp8_quant(x, None, rows, True), 17),
        (lambda x, group: vllm.per_token_group_quant_fp8(x, group), 128),
        (lambda x, eps: vllm.per_token_group_quant_fp8(x, 128, eps, use_ue8m0=True), 1),
        (lambda x, group: vllm.rms_norm_per_block_quant(x, x[0], 1e-6, torch.int8, [1, group]), 128),
        (quantize_norm_per_group, 128),
    ],
)
def test_equal_numbers_make_the_same_scheme(monkeypatch, call, number, number_type):
    # Bypass the caches.
    monkeypatch.setattr("isonorm.compat.quant_schemes.is_dynamo_compiling", lambda: True)
    x, recorded_calls = torch.empty(4, 256, device="meta"), []
    for value in (number_type(number), number):
        with OperatorRecorder() as calls:
            call(x, value)
        recorded_calls.append(repr(calls.seen))
    assert recorded_calls[0] == recorded_calls[1]
