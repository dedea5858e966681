"""`varlen_attention`: each query has the result of `attention`, for any packing, paging, chunking and batch."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from isonorm import attention, varlen_attention
from support.assertions import assert_attention_close, assert_bitwise_equal, assert_thread_count_invariant
from support.attention_cases import make_paged_cache, make_qkv, pack_sequences
from support.tensors import BF16, E4M3, FP16, FP32, draw_strided_view, randn

MIXED_BATCH = [(1, 1), (300, 300), (0, 5), (3, 1100), (0, 0), (1, 1600), (40, 600), (1, 513), (70, 70)]


def make_sequences(device, lengths, dtype=BF16, head_dim=64, value_dim=None):
    """Lists of q, k and v, for (queries, keys) in `lengths`."""
    tensors = [
        make_qkv(device, keys, dtype, 1, head_dim, value_dim, 3 * seed) for seed, (_, keys) in enumerate(lengths)
    ]
    queries, keys, values = map(list, zip(*tensors, strict=True))
    return [q[:, :, q.shape[2] - count :] for q, (count, _) in zip(queries, lengths, strict=True)], keys, values


def attend_each(queries, keys, values, **options):
    return pack_sequences([attention(*qkv, **options) for qkv in zip(queries, keys, values, strict=True)])[0]


def attend_paged(queries, keys, values, page_size=16, heads_first=False, **options):
    q, cu_seqlens = pack_sequences(queries)
    k, v, lengths, table = make_paged_cache(keys, values, page_size, heads_first)
    return varlen_attention(q, k, v, cu_seqlens, seqused_k=lengths, block_table=table, **options)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "page_size", "options"),
    [
        (BF16, 64, 1, {"causal": True}),
        (BF16, 128, 16, {"causal": True}),
        (FP16, 72, 7, {"causal": True, "window": 600, "softcap": 3.0}),
        (FP16, 256, 256, {"causal": False}),
        (FP32, 64, 16, {"causal": True, "window": 100}),
    ],
    ids=str,
)
def test_paged_and_packed_batches_equal_each_sequence_alone(device, dtype, head_dim, page_size, options):
    sequences = make_sequences(device, MIXED_BATCH, dtype, head_dim)
    expected = attend_each(*sequences, **options)
    for heads_first in (False, True):
        assert_bitwise_equal(attend_paged(*sequences, page_size, heads_first, **options), expected)
    (q, cu_seqlens_q), (k, cu_seqlens_k), (v, _) = map(pack_sequences, sequences)
    assert_bitwise_equal(varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options), expected)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_chunks_in_one_batch_equal_whole_prefill(device, dtype):
    q, k, v = make_qkv(device, 1300, dtype)
    chunks = list(itertools.pairwise([0, 1, 38, 511, 512, 513, 1024, 1025, 1030, 1299, 1300]))
    queries = [q[:, :, start:end] for start, end in chunks]
    keys, values = ([tensor[:, :, :end] for _, end in chunks] for tensor in (k, v))
    result = attend_paged(queries, keys, values, causal=True).transpose(0, 1)[None]
    assert_attention_close(result, q, k, v, causal=True)
    assert_bitwise_equal(result, attention(q, k, v, causal=True))

    def attend_with_pytorch(start, end):
        mask = torch.ones(end - start, end, dtype=torch.bool, device=device).tril(start)
        return F.scaled_dot_product_attention(q[:, :, start:end], k[:, :, :end], v[:, :, :end], mask, enable_gqa=True)

    control = torch.cat([attend_with_pytorch(*chunk) for chunk in chunks], 2)
    assert not torch.equal(control, F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))


@given(data=st.data())
def test_random_lengths_and_strides(device, data):
    key_counts = data.draw(st.lists(st.sampled_from([0, 1, 17, 129, 530]), min_size=1, max_size=5))
    lengths = [(min(keys, data.draw(st.sampled_from([0, 1, 2, 30]))), keys) for keys in key_counts]
    options = {"causal": True, "window": data.draw(st.sampled_from([20, 2000]))}
    sequences = make_sequences(device, lengths, FP16, 24)
    q, cu_seqlens = pack_sequences(sequences[0])
    k, v, used, table = make_paged_cache(*sequences[1:], 4)
    if q.numel():
        q, k, v, cu_seqlens, used, table = (
            draw_strided_view(data.draw, tensor, device) for tensor in (q, k, v, cu_seqlens.long(), used, table)
        )
    result = varlen_attention(q, k, v, cu_seqlens, seqused_k=used, block_table=table, **options)
    assert_bitwise_equal(result, attend_each(*sequences, **options))


def test_many_sequences_that_share_their_pages(device):
    """The workspace is sized by the cache, so on a GPU only some of these sequences are split."""
    q, k, v = make_qkv(device, 2100)
    positions = torch.arange(2099, 0, -7, device=device)
    k_cache, v_cache, _, table = make_paged_cache([k], [v], 16)
    options = {"seqused_k": positions.int() + 1, "block_table": table.expand(len(positions), -1), "causal": True}
    cu_seqlens = torch.arange(len(positions) + 1, dtype=torch.int32, device=device)
    result = varlen_attention(q[0, :, positions].transpose(0, 1), k_cache, v_cache, cu_seqlens, **options)
    assert_bitwise_equal(result, attention(q, k, v, causal=True)[0, :, positions].transpose(0, 1))


def test_long_decodes_among_short_ones(device):
    """The long sequences are split into segments, and each has its own part of the workspace."""
    sequences = make_sequences(device, [(1, 30), (2, 5000), (0, 0), (1, 1025), (1, 6200), (5, 5)], FP32)
    padded_queries = [F.pad(q, (0, 0, 30, 0)) for q in sequences[0]]  # too many rows to be split
    results = [attention(*qkv, causal=False)[:, :, 30:] for qkv in zip(padded_queries, *sequences[1:], strict=True)]
    assert_bitwise_equal(attend_paged(*sequences, causal=False), pack_sequences(results)[0])


def test_self_attention_needs_no_key_lengths_and_seqused_k_shortens_packed_keys(device):
    queries, keys, values = make_sequences(device, [(20, 20), (150, 150)])
    (q, cu_seqlens), (k, _), (v, _) = map(pack_sequences, (queries, keys, values))
    assert_bitwise_equal(
        varlen_attention(q, k, v, cu_seqlens, causal=True), attend_each(queries, keys, values, causal=True)
    )
    used = torch.tensor([7, 140], dtype=torch.int32, device=device)
    keys, values = ([tensors[0][:, :, :7], tensors[1][:, :, :140]] for tensors in (keys, values))
    result = varlen_attention(q, k, v, cu_seqlens, cu_seqlens, seqused_k=used, causal=False)
    assert_bitwise_equal(result, attend_each(queries, keys, values, causal=False))


def test_sinks_and_an_fp8_cache_in_prefill_and_decode(device):
    queries, keys, values = make_sequences(device, MIXED_BATCH)
    keys, values = ([(tensor * 8).to(E4M3) for tensor in tensors] for tensors in (keys, values))
    scales = {"k_scale": torch.tensor([0.1, 0.15], device=device), "v_scale": torch.tensor(0.125, device=device)}
    options = {"causal": True, "sinks": randn(6, dtype=FP32, device=device), **scales}
    assert_bitwise_equal(attend_paged(queries, keys, values, **options), attend_each(queries, keys, values, **options))


def test_tokens_outside_every_sequence_and_queries_before_the_first_key_get_zeros(device):
    queries, keys, values = make_sequences(device, [(30, 30)])
    q, (k, v, used, table) = pack_sequences(queries)[0], make_paged_cache(keys, values, 16)
    padded = F.pad(q, (0, 0, 0, 0, 9, 200), value=1.0)
    padded[:4] = padded[-200:] = torch.nan
    out, cu_seqlens = torch.full_like(padded, 7), torch.tensor([4, 39], dtype=torch.int32, device=device)
    assert varlen_attention(padded, k, v, cu_seqlens, seqused_k=used, block_table=table, causal=True, out=out) is out
    assert_bitwise_equal(out, F.pad(attend_each(queries, keys, values, causal=True), (0, 0, 0, 0, 9, 200)))


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("bad_page", [-1, 10**6, 2**32])
def test_page_out_of_range_gives_nan_only_to_the_queries_that_see_it(device, dtype, bad_page):
    queries, keys, values = make_sequences(device, [(200, 200), (1, 1100), (1, 1100)], dtype)
    (q, cu_seqlens), (k, v, used, table) = pack_sequences(queries), make_paged_cache(keys, values, 16)
    expected, table = attend_each(queries, keys, values, causal=True), table.long()
    table[:2, 9] = bad_page
    expected[9 * 16 : 201] = torch.nan
    assert_bitwise_equal(
        varlen_attention(q, k, v, cu_seqlens, seqused_k=used, block_table=table, causal=True), expected
    )


def test_lengths_out_of_range_stay_in_bounds(device):
    queries, keys, values = make_sequences(device, [(5, 40), (5, 40)])
    (q, cu_seqlens), (k, v, used, table) = pack_sequences(queries), make_paged_cache(keys, values, 16)
    expected = attend_each(queries, keys, values, causal=True)
    used[0], cu_seqlens[2], expected[:5] = 2**31 - 1, 2**31 - 1, torch.nan
    assert_bitwise_equal(
        varlen_attention(q, k, v, cu_seqlens, seqused_k=used, block_table=table, causal=True), expected
    )
    (k, cu_seqlens_k), (v, _) = pack_sequences(keys), pack_sequences(values)
    used[0], used[1], cu_seqlens_k[2] = -3, 10**6, 10**6
    result = varlen_attention(q, k, v, cu_seqlens, cu_seqlens_k, seqused_k=used, causal=True)
    assert not result[:5].any()
    assert result[5:].isnan().all()


def test_pages_past_2_to_the_31(device):
    queries, keys, values = make_sequences(device, [(3, 3)])
    q, cu_seqlens = pack_sequences(queries)
    pool = torch.empty(2**31 + 256, dtype=BF16, device=device).as_strided((3, 1, 2, 128), (2**30, 0, 128, 1))
    pool.copy_(torch.cat([keys[0], values[0]], -1).permute(2, 0, 1, 3).flip(0))
    table = torch.tensor([[2, 1, 0]], dtype=torch.int32, device=device)
    result = varlen_attention(q, *pool.chunk(2, -1), cu_seqlens, cu_seqlens, block_table=table, causal=True)
    assert_bitwise_equal(result, attend_each(queries, keys, values, causal=True))


def test_no_sequences_give_zeros(device):
    q, cu_seqlens = randn(3, 2, 64, device=device), torch.zeros(1, dtype=torch.int32, device=device)
    assert not varlen_attention(q, q, q, cu_seqlens, causal=True).any()
    assert varlen_attention(q[:0], q[:0], q[:0], cu_seqlens, causal=True).shape == (0, 2, 64)


def test_thread_count_invariance():
    sequences = make_sequences("cpu", MIXED_BATCH, FP32)
    assert_thread_count_invariant(lambda: attend_paged(*sequences, causal=True))


def test_compiles_with_dynamic_sizes_and_writes_out(device):
    def attend(q, k, v, cu_seqlens, used, table, out):
        first = varlen_attention(q, k, v, cu_seqlens, seqused_k=used, block_table=table, causal=True)
        varlen_attention(q, k, v, cu_seqlens, seqused_k=used, block_table=table, causal=True, out=out)
        return first

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([(3, 40), (5, 9)], [(1, 70), (2, 2), (6, 6)]):
        sequences = make_sequences(device, lengths)
        (q, cu_seqlens), (k, v, used, table) = pack_sequences(sequences[0]), make_paged_cache(*sequences[1:], 16)
        expected, out = attend_each(*sequences, causal=True), torch.empty_like(q)
        assert_bitwise_equal((compiled(q, k, v, cu_seqlens, used, table, out), out), (expected, expected))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["portable", "hopper"], indirect=True)
@pytest.mark.usefixtures("device")
def test_one_cuda_graph_serves_every_batch():
    q, k, v = make_qkv("cuda", 3000)
    whole, (k_cache, v_cache, _, table) = attention(q, k, v, causal=True), make_paged_cache([k], [v], 16)
    tokens, indices = q.new_zeros(300, 6, 64), torch.zeros(7, dtype=torch.int32, device="cuda")
    arguments = tokens, k_cache, v_cache, indices[:4]
    options = {"seqused_k": indices[4:], "block_table": table.expand(3, -1), "causal": True}
    varlen_attention(*arguments, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = varlen_attention(*arguments, **options)
    for chunks in ([(0, 300), (0, 0), (0, 0)], [(2999, 3000), (512, 513), (7, 8)], [(1500, 1503), (0, 0), (900, 1100)]):
        packed, cu_seqlens = pack_sequences([q[:, :, start:end] for start, end in chunks])
        tokens[: len(packed)], indices[:4], indices[4:] = packed, cu_seqlens, torch.tensor(chunks)[:, 1]
        graph.replay()
        assert_bitwise_equal(
            result[: len(packed)], pack_sequences([whole[:, :, start:end] for start, end in chunks])[0]
        )
        assert not result[len(packed) :].any()


INVALID_ARGUMENTS = [
    (lambda args: {"q": args["q"][None]}, ValueError, r"q must have shape \[tokens, heads, d\]"),
    (
        lambda args: {"block_table": None},
        ValueError,
        r"k must have shape \[tokens, kv_heads, d\] without a block_table",
    ),
    (
        lambda args: {"k": args["k"][0], "v": args["v"][0]},
        ValueError,
        r"k must have shape \[pages, page_size, kv_heads, d\]",
    ),
    (lambda args: {"k": args["k"][0], "v": args["v"][0], "block_table": None}, ValueError, "cu_seqlens_k is required"),
    (lambda args: {"seqused_k": None}, ValueError, "seqused_k or cu_seqlens_k is required"),
    (lambda args: {"seqused_k": args["seqused_k"][:1]}, ValueError, r"seqused_k must have shape \(2,\)"),
    (lambda args: {"cu_seqlens_q": [0, 3, 8]}, TypeError, "cu_seqlens_q must be a tensor"),
    (
        lambda args: {"cu_seqlens_q": args["cu_seqlens_q"][:0]},
        ValueError,
        r"cu_seqlens_q must have shape \(sequences \+ 1,\)",
    ),
    (lambda args: {"cu_seqlens_k": args["seqused_k"]}, ValueError, r"cu_seqlens_k must have shape \(3,\)"),
    (
        lambda args: {"block_table": args["block_table"].float()},
        TypeError,
        "block_table must have dtype int32 or int64",
    ),
    (
        lambda args: {"block_table": args["block_table"][:1]},
        ValueError,
        r"block_table must have shape \(2, max_pages\)",
    ),
    (
        lambda args: {"block_table": args["block_table"].to("meta")},
        ValueError,
        "block_table must be on the device of q",
    ),
    (lambda args: {"out": args["q"]}, ValueError, "out .*overlap"),
]


@pytest.mark.parametrize(("change", "error", "message"), INVALID_ARGUMENTS, ids=[row[2] for row in INVALID_ARGUMENTS])
def test_invalid_call_after_a_valid_one(device, change, error, message):
    queries, keys, values = make_sequences(device, [(3, 40), (5, 9)])
    names = ("q", "cu_seqlens_q", "k", "v", "seqused_k", "block_table")
    arguments = dict(zip(names, (*pack_sequences(queries), *make_paged_cache(keys, values, 16)), strict=True))
    varlen_attention(**arguments, causal=True)
    with pytest.raises(error, match=message):
        varlen_attention(**arguments | change(arguments), causal=True)
