"""Plans serve all dynamic sizes, keep every check, and use bounded memory."""

import gc
import tracemalloc

import pytest
import torch
from torch.utils._pytree import tree_leaves

import isonorm
from isonorm import FP8, NVFP4, Rope
from isonorm.runtime import plan_cache
from isonorm.runtime.plan import Plan
from support.assertions import assert_bitwise_equal
from support.tensors import FP32, randn

WIDTH = 64


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch):
    monkeypatch.setattr(plan_cache, "_plans", {})


def list_plans():
    return [entry for entries in plan_cache._plans.values() for entry in entries if isinstance(entry, Plan)]


def run_in_place(new, count):
    x, residual = new(count, WIDTH), new(count, WIDTH) * 3
    return isonorm.add_rms_norm(x, residual, new(WIDTH), out=x, residual_out=residual)


def quantize_into_buffers(new, count):
    out = isonorm.quantize(new(count, WIDTH) * 3, FP8())
    return isonorm.quantize(new(count, WIDTH), FP8(), out=out)


def rotate_transposed(new, count):
    q, k = (new(1, count, heads, WIDTH).transpose(1, 2) for heads in (4, 2))
    return isonorm.qk_rotary(q, k, Rope(new(1, 1, count, WIDTH // 2), new(1, 1, count, WIDTH // 2)))


def differentiate_norm(new, count):
    leaves = new(count, WIDTH).requires_grad_(), new(WIDTH).requires_grad_()
    return torch.autograd.grad(isonorm.rms_norm(*leaves), leaves, new(count, WIDTH))


def decode(new, length):
    return isonorm.attention(new(1, 2, 1, WIDTH), new(1, 1, length, WIDTH), new(1, 1, length, WIDTH), causal=True)


# Each takes a tensor factory and the dynamic size.
DYNAMIC_CALLS = {
    "2-D": lambda new, count: isonorm.rms_norm(new(count, WIDTH), new(WIDTH)),
    "3-D": lambda new, count: isonorm.rms_norm(new(2, count, WIDTH), new(WIDTH)),
    "transposed matrix": lambda new, count: isonorm.rms_norm(new(WIDTH, count).T, new(WIDTH)),
    "transposed q and k": rotate_transposed,
    "in place": run_in_place,
    "quantized": quantize_into_buffers,
    "workspace": lambda new, count: isonorm.quantize(new(count, WIDTH), NVFP4("tensor")),
    "backward": differentiate_norm,
    "linear": lambda new, count: isonorm.linear(new(count, WIDTH), new(16, WIDTH)),
    "quantized linear": lambda new, count: isonorm.linear(isonorm.quantize(new(count, WIDTH), FP8()), new(16, WIDTH)),
    "KV cache": decode,
}


@pytest.mark.parametrize("name", DYNAMIC_CALLS)
def test_dynamic_sizes_build_no_plan_and_match_a_fresh_one(monkeypatch, device, name):
    def run(size):
        results = DYNAMIC_CALLS[name](lambda *shape: randn(*shape, dtype=FP32, device=device, seed=size), size)
        return tuple(tensor for tensor in tree_leaves(results) if tensor is not None)

    run(3)
    plans, sizes = list_plans(), [1, 2, 5, 3, 130, 5]
    results = [run(size) for size in sizes]
    assert plans
    assert list_plans() == plans
    for size, result in zip(sizes, results, strict=True):
        monkeypatch.setattr(plan_cache, "_plans", {})
        assert_bitwise_equal(result, run(size))


def test_static_size_builds_a_new_plan():
    for output_count in (16, 32):
        isonorm.linear(randn(2, WIDTH, dtype=FP32), randn(output_count, WIDTH, dtype=FP32))
    assert len(list_plans()) == 2


def test_cycling_cache_lengths_are_bound_once(monkeypatch):
    def run_all_lengths():
        return tuple(decode(lambda *shape: randn(*shape, dtype=FP32), length) for length in range(1, 40))

    expected = run_all_lengths()
    monkeypatch.delattr(Plan, "bind")
    assert_bitwise_equal(run_all_lengths(), expected)


def test_inconsistent_dynamic_sizes_raise_as_on_a_first_call():
    def get_message():
        with pytest.raises(ValueError, match="residual") as error:
            isonorm.add_rms_norm(randn(4, WIDTH, dtype=FP32), randn(5, WIDTH, dtype=FP32))
        return str(error.value)

    first_message = get_message()
    isonorm.add_rms_norm(randn(4, WIDTH, dtype=FP32), randn(4, WIDTH, dtype=FP32))
    assert get_message() == first_message


@pytest.mark.parametrize("row_count", [4, 6], ids=["bound size", "new size"])
def test_freed_storage_and_overlap_are_refused_on_every_call(device, row_count):
    buffer, weight = randn(16, WIDTH, dtype=FP32, device=device), randn(WIDTH, dtype=FP32, device=device)
    isonorm.rms_norm(buffer[:4], weight, out=buffer[8:12])
    freed = buffer[:row_count].clone()
    freed.untyped_storage().resize_(0)
    before = buffer.clone()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="storage was freed"):
            isonorm.rms_norm(freed, weight, out=buffer[8 : 8 + row_count])
        with pytest.raises(ValueError, match="out overlaps x"):
            isonorm.rms_norm(buffer[:row_count], weight, out=buffer[row_count - 1 : 2 * row_count - 1])
        with pytest.raises(ValueError, match="out must not overlap itself"):
            isonorm.rms_norm(buffer[:row_count], weight, out=buffer[8].expand(row_count, WIDTH))
    assert_bitwise_equal(buffer, before)


def test_memory_is_bounded_over_sizes_strides_and_params(monkeypatch):
    """With the limits divided by `factor`, the memory in use is as much smaller."""
    factor, buffer, weight = 64, randn(2, 128, dtype=FP32), randn(WIDTH, dtype=FP32)
    expected = isonorm.rms_norm(buffer[:, :WIDTH], weight)
    for name in ("_plan_policy", "_binding_policy", "_recent_policy"):
        policy = getattr(plan_cache, name)
        monkeypatch.setattr(plan_cache, name, type(policy)(policy.max_entries // factor, policy.max_entries_per_key))
    monkeypatch.setattr(plan_cache, "_plans", {})
    tracemalloc.start()
    try:
        for eps in range(1, 41):
            for stride in range(WIDTH, WIDTH + 10):
                isonorm.rms_norm(buffer.as_strided((1 + stride % 2, WIDTH), (stride, 1)), weight, eps)
        gc.collect()
        allocated_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(list_plans()) == plan_cache._plan_policy.max_entries
    assert sum(len(plan.bindings) for plan in list_plans()) == plan_cache._binding_policy.max_entries
    assert allocated_bytes * factor < 48 * 2**20
    assert_bitwise_equal(isonorm.rms_norm(buffer[:, :WIDTH], weight), expected)
