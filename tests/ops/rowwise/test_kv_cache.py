"""The KV cache write, alone and fused, against the separate steps."""

import dataclasses

import pytest
import torch

import isonorm
from isonorm.runtime import plan_cache
from support.assertions import assert_bitwise_equal
from support.kv_cache_cases import LAYOUTS, SLOT_COUNT, CacheCall, CacheCase, assert_matches_separate_steps
from support.tensors import BF16, E4M3, E5M2, FNUZ, FP16, FP32, randn

FUNCTIONS = ["qk_rms_norm", "write_kv_cache"]
CASES = {
    "rotary in place": CacheCase("qk_rotary", "hnd", in_place=True, slots_dtype=torch.int32),
    "norm without rotary": CacheCase(rope=None, options={"weight_offset": 1.0, "round_before_weight": True}),
    "out_dtype": CacheCase(cache_dtype=E4M3, options={"out_dtype": FP16}),
    "partial rotary": CacheCase(dtype=FP16, head_size=80, v_head_size=24, rope={"rotary_dim": 32}, in_place=True),
    "norm across heads": CacheCase(layout="hnd", flat=True, cache_dtype=E4M3, scales="per head", in_place=True),
    "flat write": CacheCase("write_kv_cache", "interleaved", flat=True),
    "one head": CacheCase(kv_heads=1, heads=1, cache_dtype=E4M3, scales="per head"),
    "transposed inputs": CacheCase(rope=None, transposed=True),
    "64-bit offsets": CacheCase(cache_dtype=E4M3, page_stride=2**30),
    "e5m2": CacheCase(cache_dtype=E5M2, scales="number"),
    "e4m3fnuz": CacheCase("write_kv_cache", dtype=FP32, cache_dtype=FNUZ, scales="tensor"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("cache_dtype", "scales"), [(None, None), (E4M3, "per head")], ids=str)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_cache_layouts(device, function, layout, cache_dtype, scales):
    assert_matches_separate_steps(CacheCall(CacheCase(function, layout, BF16, cache_dtype, scales), device=device))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("token_count", [19, 700])
def test_options(device, name, token_count):
    assert_matches_separate_steps(CacheCall(CASES[name], token_count, device))


def test_write_copies_every_bit_pattern(device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(256, 2, 128)
    pool = torch.zeros(2, *values.shape, dtype=BF16, device=device)
    isonorm.write_kv_cache(values.view(BF16), values.view(BF16), *pool, torch.arange(256, device=device))
    assert torch.equal(pool.view(torch.int16), values.expand(pool.shape))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_empty_tensors(device, function):
    assert_matches_separate_steps(CacheCall(CacheCase(function), 0, device))
    call = CacheCall(CacheCase(function), device=device)
    call.q = call.q[:, :0]
    assert_matches_separate_steps(call)
    call = CacheCall(CacheCase(function), device=device)
    call.k_cache, call.v_cache = call.k_cache[:0], call.v_cache[:0]
    assert_bitwise_equal(call.run(), call.compute_expected()[0])


@pytest.mark.parametrize("cache_dtype", [BF16, E4M3], ids=str)
def test_prefill_and_decode_match_attention(device, cache_dtype):
    lengths, page_size, d = (11, 6), 4, 128
    scales = {"k_scale": torch.tensor([0.02, 0.03], device=device), "v_scale": 0.01} if cache_dtype == E4M3 else {}
    qkv, (weight,) = randn(2, 11, 8, d, device=device), randn(1, d, device=device, seed=1)
    tables = randn(11, d, dtype=FP32, device=device, seed=2).chunk(2, 1)
    block_table = torch.tensor([[5, 0, 3], [1, 6, -1]], device=device)
    pool = torch.full((7, 2, 2, page_size, d), torch.nan, device=device).to(cache_dtype)
    k_cache, v_cache = pool.transpose(2, 3).unbind(1)

    def run_step(*ranges):
        """Run the positions `ranges[i]` of sequence i, and one token of padding."""
        tokens = [(sequence, position) for sequence, positions in enumerate(ranges) for position in positions]
        sequences, positions = torch.tensor([*tokens, (0, 0)], device=device).T
        slots = block_table[sequences, positions // page_size] * page_size + positions % page_size
        slots[-1] = -1
        q, k, v = qkv[sequences, positions].split([4, 2, 2], 1)
        cache = isonorm.KVCacheWrite(v, k_cache, v_cache, slots, **scales)
        rope = isonorm.Rope(*tables, positions[:, None])
        isonorm.qk_rms_norm(q, k, weight, weight, rope=rope, q_out=q, k_out=k, cache=cache)
        cu_seqlens = torch.tensor([0, len(ranges[0]), len(tokens)], device=device)
        key_counts = torch.tensor([positions.stop for positions in ranges], device=device)
        return isonorm.varlen_attention(
            q, k_cache, v_cache, cu_seqlens, seqused_k=key_counts, block_table=block_table, causal=True, **scales
        )[:-1].split([len(positions) for positions in ranges])

    steps = [run_step(range(9), range(2)), run_step(range(9, 10), range(2, 5)), run_step(range(10, 11), range(5, 6))]
    for sequence, length in enumerate(lengths):
        q, k, v = qkv[sequence, :length].split([4, 2, 2], 1)
        rope = isonorm.Rope(*tables, torch.arange(length, device=device)[:, None])
        q, k = isonorm.qk_rms_norm(q, k, weight, weight, rope=rope)
        if scales:
            k = isonorm.quantize(k, isonorm.FP8(scale=scales["k_scale"][:, None])).data
            v = isonorm.quantize(v, isonorm.FP8(scale=scales["v_scale"])).data
        expected = isonorm.attention(*(x.transpose(0, 1)[None] for x in (q, k, v)), causal=True, **scales)
        assert expected.isfinite().all()
        assert_bitwise_equal(torch.cat([step[sequence] for step in steps]), expected[0].transpose(0, 1))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_new_token_count_builds_no_plan_or_kernel(device, function, monkeypatch):
    from isonorm.backends.cpu import jit

    case = CacheCase(function, "interleaved", in_place=function == "qk_rms_norm")
    calls = [CacheCall(case, token_count, device) for token_count in (5, 1, 2, 64, 3000)]
    calls[0].run()
    monkeypatch.setattr(plan_cache.Plan, "__init__", lambda *_, **__: pytest.fail("a plan was built"))
    monkeypatch.setattr(jit, "run_in_compiler_thread", lambda *_: pytest.fail("a CPU kernel was compiled"))
    if device.type == "cuda":
        monkeypatch.setattr("isonorm.backends.gpu.launcher.compile_kernel", lambda *_, **__: pytest.fail("compiled"))
    for call in calls[1:]:
        pool = call.pool.clone()
        call.run()
        assert not torch.equal(call.pool, pool)


@pytest.mark.gpu
@pytest.mark.parametrize("function", FUNCTIONS)
def test_cuda_graph_reads_slots_at_replay(function):
    call, graph = (
        CacheCall(CacheCase(function, cache_dtype=E4M3, scales="tensor"), device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    call.run()
    with torch.cuda.graph(graph):
        results = call.run()
    call.slots.copy_(call.slots.flip(0))
    call.scales["k_scale"].fill_(2.0)
    assert_matches_separate_steps(call, lambda _: graph.replay() or results)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_meta_tensors(function):
    call = CacheCall(CacheCase(function, cache_dtype=E4M3, scales="per head"), device="meta")
    expected = [("meta", x.shape, BF16) for x in (call.q, call.k) if function == "qk_rms_norm"]
    assert [(y.device.type, y.shape, y.dtype) for y in call.run()] == expected


@pytest.mark.parametrize(
    "case",
    [
        CacheCase(layout="interleaved", in_place=True),
        CacheCase("qk_rotary", "hnd", cache_dtype=E4M3, scales="number"),
        CacheCase("write_kv_cache", cache_dtype=E4M3, scales="per head"),
    ],
    ids=lambda case: case.function,
)
def test_compiled_call_does_not_copy_the_cache(device, case, monkeypatch):
    """The graph takes the pool and the QKV buffer and slices them, as an engine's layer does."""

    @torch.compile(fullgraph=True)
    def run_layer(call):
        q, k, v = call.qkv.unflatten(1, (-1, case.head_size)).split([case.heads, case.kv_heads, case.kv_heads], 1)
        return call.run_on(q, k, v, *call.get_caches(call.pool))

    addresses, run_operation = [], plan_cache.run_operation

    def record_address(operation, params, operands, dispatch):
        addresses.append(operands.k_cache.data_ptr())
        return run_operation(operation, params, operands, dispatch)

    torch.compiler.reset()
    monkeypatch.setattr(plan_cache, "run_operation", record_address)
    for index, token_count in enumerate((5, 19, 8)):
        call = CacheCall(case, token_count, device)
        with torch.compiler.set_stance("fail_on_recompile" if index == 2 else "default"):
            assert_matches_separate_steps(call, run_layer)
        assert addresses.pop() == call.k_cache.data_ptr()


def replace_attribute(name, transform):
    return lambda call: setattr(call, name, transform(getattr(call, name)))


def set_scale(name, scale):
    return lambda call: call.scales.update({name: scale})


def alias_v_with_cache(call):
    call.v = call.v_cache.view(SLOT_COUNT, *call.v.shape[1:])[:19]


def alias_slots_with_cache(call):
    call.slots = call.k_cache.view(-1).view(torch.int64)[:19]


@pytest.mark.parametrize(
    ("modify", "error", "message"),
    [
        (replace_attribute("v", lambda _: None), TypeError, "v must be a tensor"),
        (replace_attribute("v", lambda v: v[1:]), ValueError, "v must have k's token count"),
        (replace_attribute("v", lambda v: v[:, :1]), ValueError, r"v must be \[tokens, 2, 128\]"),
        (replace_attribute("v", lambda v: v[0, 0, 0]), ValueError, r"v must be \[tokens, 2, 128\]"),
        (replace_attribute("v", lambda v: v.to("meta")), ValueError, "v must be on the device of k"),
        (replace_attribute("v", lambda v: v.clone().requires_grad_()), RuntimeError, "has no gradient"),
        (replace_attribute("k", lambda k: k.clone().requires_grad_()), RuntimeError, "has no gradient"),
        (replace_attribute("k", lambda k: k[:, :1]), ValueError, r"k must be \[tokens, 2, 128\]"),
        (replace_attribute("k_cache", lambda _: None), TypeError, "k_cache.* must be"),
        (replace_attribute("k_cache", torch.Tensor.float), TypeError, "k_cache must have dtype bfloat16, float8"),
        (replace_attribute("k_cache", lambda cache: cache[None]), ValueError, r"k_cache must be \[pages"),
        (replace_attribute("v_cache", lambda cache: cache[1:]), ValueError, r"v_cache.shape\[:-1\] must equal"),
        (replace_attribute("v_cache", lambda cache: cache[:1].expand_as(cache)), ValueError, "must not overlap itself"),
        (replace_attribute("slots", torch.Tensor.float), TypeError, "slots must have dtype int32 or int64"),
        (replace_attribute("slots", lambda slots: slots[1:]), ValueError, "slots must have one index per token"),
        (lambda call: setattr(call, "v_cache", call.k_cache), ValueError, "v_cache overlaps k_cache"),
        (alias_v_with_cache, ValueError, "v_cache overlaps v"),
        (alias_slots_with_cache, ValueError, "k_cache overlaps slots"),
        (set_scale("k_scale", 2.0), TypeError, "k_scale requires k_cache in FP8"),
        (set_scale("v_scale", torch.ones(1)), TypeError, "v_scale requires v_cache in FP8"),
    ],
)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_invalid_arguments_write_nothing(function, modify, error, message):
    case = CacheCase(function, in_place=function == "qk_rms_norm")
    CacheCall(case).run()  # a cached plan must not accept the invalid call
    call = CacheCall(case)
    modify(call)
    expected = call.pool.clone(), call.qkv.clone()
    with pytest.raises(error, match=message):
        call.run()
    assert_bitwise_equal((call.pool, call.qkv), expected)


@pytest.mark.parametrize(
    ("scale", "error", "message"),
    [
        (0.0, ValueError, "k_scale must be from"),
        (float("nan"), ValueError, "k_scale must be from"),
        (None, TypeError, "k_scale must be a tensor or a number"),
        ([1.0], TypeError, "k_scale must be a tensor or a number"),
        (torch.ones(3), ValueError, r"k_scale must have one element or shape \(2,\)"),
        (torch.ones(2, dtype=torch.float64), TypeError, "k_scale must have dtype"),
    ],
)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_invalid_scale(function, scale, error, message):
    call = CacheCall(CacheCase(function, cache_dtype=E4M3))
    call.scales["k_scale"] = scale
    with pytest.raises(error, match=message):
        call.run()


def test_invalid_fused_arguments():
    case = CacheCase("qk_rotary", flat=True)
    call = CacheCall(case)
    with pytest.raises(TypeError, match="cache must be a KVCacheWrite"):
        call.run_qk(call.q, call.k, cache=(call.v, call.k_cache, call.v_cache, call.slots))
    with pytest.raises(ValueError, match="k_out overlaps v"):
        call.run_qk(
            call.q, call.k, cache=isonorm.KVCacheWrite(call.v, call.k_cache, call.v_cache, call.slots), k_out=call.v
        )
    with pytest.raises(ValueError, match="rope's head_size must divide"):
        CacheCall(dataclasses.replace(case, rope={"head_size": None})).run()
    with pytest.raises(TypeError, match="k_cache must have dtype float16"):
        CacheCall(CacheCase(options={"out_dtype": FP16})).run()
    with pytest.raises(ValueError, match="k must have at most 16384 columns"):
        CacheCall(CacheCase(flat=True, kv_heads=129, rope=None)).run()
    call = CacheCall(CacheCase(rope=None))
    call.q = call.q[None]
    with pytest.raises(ValueError, match=r"q must be \[tokens, heads, d\]"):
        call.run()
