"""`attention`: accurate against float64, and bitwise identical in prefill, in chunks and in decode."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from isonorm import attention
from support.assertions import assert_attention_close, assert_bitwise_equal, assert_thread_count_invariant
from support.attention_cases import make_qkv
from support.tensors import BF16, DTYPES, E4M3, E5M2, FNUZ, FP16, FP32, draw_strided_view, move_arguments


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_pytorch(device, dtype, causal):
    q, k, v = make_qkv(device, 100, dtype, batch=2)
    y = attention(q, k, v, causal=causal)
    assert y.transpose(1, 2).is_contiguous()
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal, enable_gqa=True)
    torch.testing.assert_close(y, exact.to(dtype), rtol=0, atol=16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "value_dim"), [(BF16, 72, 72), (FP16, 256, 256), (BF16, 512, 512), (FP32, 1, 130)]
)
@given(data=st.data())
def test_any_options_lengths_and_strides(device, dtype, head_dim, value_dim, data):
    keys, causal = data.draw(st.sampled_from([1, 63, 65, 600])), data.draw(st.booleans())
    queries = data.draw(st.integers(1, min(keys, 40)))
    q, k, v = make_qkv("cpu", keys, dtype, 2, head_dim, value_dim)
    q, shape = q[:, :, :queries], (2,) if causal else (2, queries)
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 99)))
    options = {
        "causal": causal,
        "window": data.draw(st.integers(1, 700)) if causal else None,
        "key_start": torch.randint(-keys, keys, shape, generator=generator),
        "key_end": torch.randint(0, 2 * keys, shape, generator=generator, dtype=torch.int32),
        "scale": data.draw(st.sampled_from([None, 0.05])),
        "softcap": data.draw(st.sampled_from([None, 1.5, 1e6])),
    }
    with_origin = move_arguments(device, options | {"origin": None if causal else options["key_start"][:, 0]})
    y = attention(q.to(device), k.to(device), v.to(device), **with_origin)
    assert_attention_close(y, q, k, v, **options)
    assert_bitwise_equal(attention(*(draw_strided_view(data.draw, t, device) for t in (q, k, v)), **with_origin), y)


@pytest.mark.parametrize("window", [None, 100, 700])
@pytest.mark.parametrize("dtype", DTYPES)
def test_chunks_decode_and_a_cache_that_drops_keys_equal_prefill(device, dtype, window):
    q, k, v = make_qkv(device, 1300, dtype)
    whole = attention(q, k, v, causal=True, window=window)
    assert_attention_close(whole, q, k, v, causal=True, window=window)
    for start, size in [(0, 1), (0, 64), (63, 2), (511, 1), (512, 1), (500, 600), (1020, 7), (1299, 1)]:
        first, end = max(start - (window or start + 1) + 1, 0), start + size
        cache, key_start = [t[:, :, first:end] for t in (k, v)], torch.tensor([-first], device=device)
        chunk = attention(q[:, :, start:end], *cache, causal=True, window=window, key_start=key_start)
        assert_bitwise_equal(chunk, whole[:, :, start:end])


@pytest.mark.parametrize("keys", [15 * 512, 15 * 512 + 1, 20000])
def test_decode_over_many_segments_equals_prefill(device, keys):
    q, k, v = make_qkv(device, keys, FP16)
    chunk = attention(q[:, :, -30:], k, v, causal=True)
    assert_bitwise_equal(attention(q[:, :, -1:], k, v, causal=True), chunk[:, :, -1:])


@pytest.mark.parametrize(("head_dim", "value_dim"), [(64, 64), (80, 208), (20, 48)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_small_query_count_equals_prefill(device, dtype, head_dim, value_dim):
    """With one query head for each KV head, the row count selects every register tile of the CPU's microkernels."""
    q, k, v = make_qkv(device, 2100, dtype, 1, head_dim, value_dim)
    q, options = q[:, :2, -40:], {"causal": True, "key_start": torch.tensor([21], device=device)}
    whole = attention(q, k, v, **options)
    assert_attention_close(whole, q, k, v, **options)
    for query_count in range(1, 14):
        assert_bitwise_equal(attention(q[:, :, -query_count:], k, v, **options), whole[:, :, -query_count:])


@pytest.mark.parametrize("slope", [-0.05, 0.003, 0.05, 2.0])
def test_scores_that_rise_or_fall_along_the_keys(device, slope):
    """Rising scores rescale the running sums in some blocks or in all. Falling ones make later segments negligible."""
    q, k, v = make_qkv(device, 2100, FP32)
    q, k = torch.zeros_like(q[:, :, -30:]), k.clone()
    q[..., 0], k[..., 0] = 1, (torch.arange(2100, device=device) - (2100 if slope > 0 else 0)) * slope
    chunk = attention(q, k, v, causal=True, scale=1.0)
    assert_attention_close(chunk[:, :, -2:], q[:, :, -2:], k, v, causal=True, scale=1.0)
    assert_bitwise_equal(attention(q[:, :, -1:], k, v, causal=True, scale=1.0), chunk[:, :, -1:])


@pytest.mark.parametrize("causal", [True, False])
def test_padding_on_both_sides_changes_nothing_even_if_it_is_nan(device, causal):
    q, k, v = make_qkv(device, 600, FP32)
    alone, left_pads = attention(q, k, v, causal=causal), torch.tensor([0, 1, 70, 530], device=device)
    q, k, v = (
        torch.cat([F.pad(t, (0, 0, n, 530 - n), value=torch.nan) for n in left_pads.tolist()]) for t in (q, k, v)
    )
    bounds = {"key_start": left_pads, "key_end": left_pads + 600}
    prefill = attention(q, k, v, causal=causal, **bounds)
    for sequence, left in enumerate(left_pads.tolist()):
        assert_bitwise_equal(prefill[sequence, :, left : left + 600], alone[0])
    decode = attention(q[:1, :, 599:600].expand(4, -1, -1, -1), k, v, causal=causal, **bounds)
    assert_bitwise_equal(decode, alone[:, :, -1:].expand_as(decode))


def test_per_query_key_ranges_equal_the_causal_window(device):
    q, k, v = make_qkv(device, 700, FP32)
    end = torch.arange(601, 701, device=device)[None]
    y = attention(q[:, :, 600:], k, v, causal=False, key_start=end - 90, key_end=end, origin=end.new_zeros(1))
    assert_bitwise_equal(y, attention(q, k, v, causal=True, window=90)[:, :, 600:])
    end = end[:, 37:]
    chunk = attention(q[:, :, 637:], k, v, causal=False, key_start=end - 90, key_end=end, origin=end.new_zeros(1))
    assert_bitwise_equal(chunk, y[:, :, 37:])


@pytest.mark.parametrize("nonfinite", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand_index", [1, 2], ids=["key", "value"])
def test_nan_reaches_only_the_queries_that_see_it(device, operand_index, nonfinite):
    tensors = make_qkv(device, 100)
    tensors[0].abs_()  # so that an infinite key makes a score of +inf
    clean = attention(*tensors, causal=True, window=20)
    tensors[operand_index][:, :, 37, 5] = nonfinite
    clean[:, :, 37:57] = torch.nan
    assert_bitwise_equal(attention(*tensors, causal=True, window=20), clean)


@pytest.mark.parametrize("nonfinite", [torch.nan, torch.inf])
@pytest.mark.parametrize("key", [1498, 1499])
def test_nonfinite_value_in_decode_reaches_only_the_queries_that_see_it(device, key, nonfinite):
    q, k, v = make_qkv(device, 1500)
    expected = attention(q[:, :, -2:], k, v, causal=True)
    v[:, 1, key, 5], expected[:, 3:, key - 1498 :] = nonfinite, torch.nan
    assert_bitwise_equal(attention(q[:, :, -2:], k, v, causal=True), expected)


def test_huge_scores_select_one_key(device):
    _, k, v = make_qkv(device, 100, FP16)
    assert_bitwise_equal(attention(k * 1000, k * 1000, v, causal=True, scale=3.0), v)


def test_no_keys_give_zeros_and_no_queries_nothing(device):
    q, k, v = make_qkv(device, 5)
    assert not attention(q, k[:, :, :0], v[:, :, :0], causal=False).any()
    assert not attention(q, k, v, causal=True, key_start=torch.tensor([2**40], device=device)).any()
    assert attention(q[:, :, :0], k, v, causal=True).shape == (1, 6, 0, 64)


def test_keys_past_2_to_the_31(device):
    q, k, v = make_qkv(device, 3)
    strided = torch.empty(2**31 + 256, dtype=BF16, device=device).as_strided((1, 2, 3, 128), (0, 128, 2**30, 1))
    assert_bitwise_equal(
        attention(q, *strided.copy_(torch.cat([k, v], -1)).chunk(2, -1), causal=True), attention(q, k, v, causal=True)
    )


@pytest.mark.parametrize(("query_count", "key_count"), [(300, 300), (1, 9000)], ids=["prefill", "split decode"])
def test_thread_count_invariance(query_count, key_count):
    q, k, v = make_qkv("cpu", key_count, FP32)
    assert_thread_count_invariant(lambda: attention(q[:, :, -query_count:], k, v, causal=True))


def test_compiles_with_fullgraph(device):
    def call(q, k, v, end):
        return attention(q, k, v, causal=True, window=9, key_end=end).transpose(1, 2).view(1, 30, -1)

    arguments = *make_qkv(device, 30), torch.tensor([20], device=device)
    assert_bitwise_equal(torch.compile(call, fullgraph=True, backend="aot_eager")(*arguments), call(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["portable", "hopper"], indirect=True)
@pytest.mark.usefixtures("device")
def test_cuda_graph_follows_the_cache_length():
    q, k, v = make_qkv("cuda", 3000)
    whole, query, end = attention(q, k, v, causal=True), q[:, :, :1].clone(), torch.ones(1, dtype=torch.int32).cuda()
    attention(query, k, v, causal=True, key_end=end)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = attention(query, k, v, causal=True, key_end=end)
    for length in (1, 513, 3000):
        query.copy_(q[:, :, length - 1 : length])
        end.fill_(length)
        graph.replay()
        assert_bitwise_equal(y, whole[:, :, length - 1 : length])


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_sinks_in_prefill_and_decode(device, dtype):
    q, k, v = make_qkv(device, 1100, dtype)
    sinks = torch.tensor([0.0, 5.0, -3.0, 200.0, -200.0, -torch.inf], device=device)
    whole = attention(q, k, v, causal=True, sinks=sinks)
    assert_attention_close(whole[:, :3], q[:, :3], k[:, :1], v[:, :1], causal=True, sinks=sinks[:3])
    assert not whole[:, 3].any()
    assert_bitwise_equal(whole[:, 4:], attention(q, k, v, causal=True)[:, 4:])
    assert_bitwise_equal(attention(q[:, :, -1:], k, v, causal=True, sinks=sinks), whole[:, :, -1:])
    assert not attention(q, k, v, causal=True, sinks=sinks, key_start=torch.tensor([2000], device=device)).any()


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "softcap"), [(BF16, E4M3, None), (FP16, E5M2, 4.0), (FP32, FNUZ, None)]
)
def test_fp8_cache_in_prefill_and_decode(device, dtype, cache_dtype, softcap):
    q, k, v = make_qkv(device, 1100, dtype)
    k, v, k_scale = (k * 8).to(cache_dtype), (v * 8).to(cache_dtype), torch.tensor([0.1, 0.15], device=device)
    options = {"causal": True, "softcap": softcap}
    whole = attention(q, k, v, k_scale=k_scale, v_scale=0.3, **options)
    assert_attention_close(whole, q, k.double() * k_scale[:, None, None], v.double() * 0.3, **options)
    decode = attention(q[:, :, -1:], k, v, k_scale=k_scale, v_scale=torch.tensor(0.3, device=device), **options)
    assert_bitwise_equal(decode, whole[:, :, -1:])


def test_out_with_any_strides(device):
    q, k, v = make_qkv(device, 100)
    buffer = torch.full((1, 64, 102, 6), 7, dtype=BF16, device=device)
    out = buffer[:, :, 1:-1].transpose(1, 3)
    assert attention(q, k, v, causal=True, out=out) is out
    assert_bitwise_equal(out, attention(q, k, v, causal=True))
    assert (buffer[:, :, [0, -1]] == 7).all()


INVALID_ARGUMENTS = [
    (lambda q, k: {"q": q[0]}, ValueError, r"q must have shape \[B, heads, queries, d\], got \(6, 5, 64\)"),
    (lambda q, k: {"v": k.repeat(1, 1, 1, 9)}, ValueError, "v must have a head size from 1 to 512"),
    (lambda q, k: {"k": k.float()}, TypeError, "k must have dtype bfloat16, float8_e4m3fn"),
    (lambda q, k: {"k": k.to(E4M3)}, TypeError, "v must have dtype float8_e4m3fn"),
    (lambda q, k: {"k": k.to("meta")}, ValueError, "k must be on the device of q"),
    (lambda q, k: dict.fromkeys("kv", q[:, :4]), ValueError, "divides q's 6, got 4"),
    (lambda q, k: {"v": k[:, :, :4]}, ValueError, "v must have k's leading dimensions"),
    (lambda q, k: dict.fromkeys("kv", k[:, :, :4]), ValueError, "the queries must be among the keys, got 5 and 4"),
    (lambda q, k: dict.fromkeys("kv", k[:, :, :1].expand(1, 2, 2**31, 64)), ValueError, r"at most 2\^30"),
    (lambda q, k: {"causal": None}, TypeError, "causal must be True or False, got None"),
    (lambda q, k: {"window": 0}, ValueError, "window must be a positive integer.* got 0"),
    (lambda q, k: {"window": 3, "causal": False}, ValueError, "requires causal=True, got 3"),
    (lambda q, k: {"scale": -1.0}, ValueError, "scale must be .* got -1.0"),
    (lambda q, k: {"softcap": float("nan")}, ValueError, "softcap must be .* got nan"),
    (lambda q, k: {"key_end": 3}, TypeError, "key_end must be a tensor, got int"),
    (lambda q, k: {"key_end": q.new_ones(1)}, TypeError, "key_end must have dtype int32 or int64"),
    (lambda q, k: {"key_start": q.new_ones(2).int()}, ValueError, r"key_start must have shape \(1,\)"),
    (lambda q, k: {"key_end": q.new_ones(1, 5).int()}, ValueError, r"or \(1, 5\) without causal"),
    (lambda q, k: {"key_start": q.new_ones(1, 5).int(), "causal": False}, ValueError, "origin is required"),
    (lambda q, k: {"key_start": q.new_ones(1, 1).int(), "causal": False}, ValueError, "origin is required with"),
    (lambda q, k: {"sinks": q.new_ones(2)}, ValueError, r"sinks must have shape \(6,\)"),
    (lambda q, k: {"k_scale": 0.5}, TypeError, "k_scale requires k in FP8"),
    (lambda q, k: {"v_scale": q.new_ones(3), **dict.fromkeys("kv", k.to(E4M3))}, ValueError, "v_scale must have one"),
    (lambda q, k: {"out": q.float()}, TypeError, "out must have dtype bfloat16"),
    (lambda q, k: {"out": k.clone()}, ValueError, r"out must have shape \(1, 6, 5, 64\)"),
    (lambda q, k: {"out": q}, ValueError, "out .*overlap"),
]


@pytest.mark.parametrize(("change", "error", "message"), INVALID_ARGUMENTS, ids=[row[2] for row in INVALID_ARGUMENTS])
def test_invalid_call_after_a_valid_one(device, change, error, message):
    q, k, v = make_qkv(device, 5)
    valid = {"q": q, "k": k, "v": v, "causal": True}
    attention(**valid)
    with pytest.raises(error, match=message):
        attention(**valid | change(q, k))
