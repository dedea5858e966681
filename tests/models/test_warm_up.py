"""After `warm_up`, no request compiles."""

import pytest
import torch
from generation import (
    build_small_model,
    make_token_ids,
    pad_prompts,
)

import isonorm
from support.tensors import BF16

LENGTHS = [(1,), (2,), (17,), (600,), (1, 1, 1), (5, 5), (64, 1), (3, 45, 16), (9,) * 33]


def assert_serves_without_compiling(family, device, options, count_kernels):
    """`count_kernels` returns the number of kernels compiled so far."""
    model = build_small_model(family, device, BF16)
    isonorm.patch(model)
    isonorm.warm_up(model, **options)
    before = count_kernels()
    for lengths in LENGTHS:
        request = pad_prompts([make_token_ids(length, device) for length in lengths])
        model.generate(**request, max_new_tokens=4, do_sample=False, pad_token_id=0, **options)
        assert count_kernels() == before, lengths


OPTIONS = [("qwen3", {}), ("gemma3_text", {"prefill_chunk_size": 8})]
OPTIONS += [("llama", {"cache_implementation": "static", "disable_compile": True})]


@pytest.mark.parametrize(("family", "options"), OPTIONS, ids=str)
def test_serving_compiles_nothing(device, family, options):
    from isonorm.backends.cpu.jit import compile_kernel

    def count_kernels():
        return (
            compile_kernel.cache_info().currsize
            if device.type == "cpu"
            else len(isonorm.backends.gpu.launcher._kernels)
        )

    assert_serves_without_compiling(family, device, options, count_kernels)


def test_a_model_that_cannot_generate_is_refused():
    with pytest.raises(TypeError, match="model is a Linear, which has no generate"):
        isonorm.warm_up(torch.nn.Linear(2, 2))
