"""Attention's gradients match float64, do not depend on the batch, and take linear memory."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import isonorm
from support.assertions import assert_bitwise_equal, assert_thread_count_invariant
from support.attention_cases import make_paged_cache, make_qkv, pack_sequences
from support.attention_gradients import (
    DENSE_OPTIONS,
    assert_gradients_close,
    compute_gradients,
    compute_reference_gradients,
    fill_unused_with_nan,
    make_dense_inputs,
)
from support.operators import OperatorRecorder
from support.tensors import BF16, E4M3, FP16, FP32, move_arguments, randn

HEAD_DIM = 16  # shared by most tests, so that few kernels are compiled


def make_inputs(device, dtype=FP32, head_dim=HEAD_DIM, value_dim=HEAD_DIM):
    return [tensor.to(device) for tensor in make_dense_inputs(dtype, head_dim, value_dim)]


def make_sequence(device, query_count, key_count):
    """q, k, v and d_out of one sequence."""
    q, k, v = make_qkv(device, key_count, FP32, head_dim=HEAD_DIM, seed=key_count)
    return q[:, :, key_count - query_count :], k, v, randn(1, 6, query_count, HEAD_DIM, dtype=FP32, device=device)


def assert_same_gradients(actual, expected):
    for name, gradient in actual.items():
        assert_bitwise_equal(gradient, expected[name])


@pytest.mark.parametrize("name", DENSE_OPTIONS)
def test_accuracy_with_nan_in_unused_tokens(device, name):
    inputs, options = make_inputs(device), DENSE_OPTIONS[name]
    with_nan = fill_unused_with_nan(*inputs, **options)
    actual = compute_gradients(isonorm.attention, *with_nan, **move_arguments(device, options))
    assert_gradients_close(actual, compute_reference_gradients(*inputs, **options), FP32)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "value_dim"),
    [
        (BF16, 128, 128),
        (FP16, 72, 20),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(BF16, 64, 64), (BF16, 256, 256), (BF16, 192, 128), (FP16, 512, 512), (FP32, 3, 512)]
        ),
    ],
)
def test_accuracy_for_dtypes_and_head_sizes(device, dtype, head_dim, value_dim):
    inputs, options = make_inputs(device, dtype, head_dim, value_dim), DENSE_OPTIONS["causal"]
    actual = compute_gradients(isonorm.attention, *inputs, **move_arguments(device, options))
    assert [gradient.dtype for gradient in actual.values()] == [dtype, dtype, dtype, FP32]
    assert_gradients_close(actual, compute_reference_gradients(*inputs, **options), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("window", [None, 700])
def test_long_sequences_are_accurate_and_deterministic(head_dim, window):
    inputs = [*make_qkv("cuda", 1999, head_dim=head_dim), randn(1, 6, 1999, head_dim, device="cuda", seed=3)]
    actual = compute_gradients(isonorm.attention, *inputs, causal=True, window=window)
    assert_gradients_close(actual, compute_reference_gradients(*inputs, causal=True, window=window), BF16)
    batch = [tensor.repeat(32, 1, 1, 1) for tensor in inputs]  # several waves of programs
    repeated = compute_gradients(isonorm.attention, *batch, causal=True, window=window)
    assert_same_gradients(repeated, {name: gradient.repeat(32, 1, 1, 1) for name, gradient in actual.items()})


@pytest.mark.parametrize("names", [["q"], ["k"], ["v"], ["sinks"], ["v", "sinks"]], ids="+".join)
def test_only_requested_gradients_are_computed(device, names):
    inputs, options = make_inputs(device), move_arguments(device, DENSE_OPTIONS["causal"])
    with OperatorRecorder() as calls:
        actual = compute_gradients(isonorm.attention, *inputs, names, **options)
    operator, arguments = calls.seen[-1]
    assert len(operator(*[a.detach() if torch.is_tensor(a) else a for a in arguments])) == len(names)
    assert_same_gradients(actual, compute_gradients(isonorm.attention, *inputs, **options))


def test_strides_change_no_bit(device):
    q, k, v, d_out = make_inputs(device)
    k, d_out = k[:, :1].expand_as(k), d_out[:1, :, :, :1].expand_as(d_out)
    strided = q.mT.contiguous().mT, k, F.pad(v, (1, 0))[..., 1:], d_out
    expected = compute_gradients(isonorm.attention, *[tensor.contiguous() for tensor in strided], causal=True)
    assert_same_gradients(compute_gradients(isonorm.attention, *strided, causal=True), expected)


def test_gradients_keep_the_layout_of_dense_inputs(device):
    q, k, v, d_out = make_inputs(device)
    gradients = compute_gradients(isonorm.attention, q, k, v, d_out, causal=True)
    assert (gradients["q"].stride(), gradients["k"].stride()) == (q.stride(), k.stride())


def test_thread_count_changes_no_bit():
    inputs, options = make_inputs("cpu"), DENSE_OPTIONS["causal"]
    assert_thread_count_invariant(lambda: tuple(compute_gradients(isonorm.attention, *inputs, **options).values()))


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize(("left", "right"), [(0, 45), (77, 0)])
def test_padding_and_batch_change_no_bit(device, left, right, window):
    length, sequence = 150, make_sequence(device, 150, 150)
    expected = compute_gradients(isonorm.attention, *sequence, causal=True, window=window)
    other = make_sequence(device, left + length + right, left + length + right)
    batch = [torch.cat([a, F.pad(b, (0, 0, left, right))]) for a, b in zip(other, sequence, strict=True)]
    key_start = torch.tensor([0, left], device=device)
    actual = compute_gradients(isonorm.attention, *batch, causal=True, window=window, key_start=key_start)
    assert_same_gradients({name: each[1:, :, left : left + length] for name, each in actual.items()}, expected)


@pytest.mark.parametrize("options", [{"causal": True, "window": 40, "softcap": 2.0}, {"causal": False}], ids=str)
def test_packed_sequences_equal_dense_ones(device, options):
    """Tokens before the first sequence, after the last, and beyond `seqused_k` hold NaN and get zeros."""
    sequences = [make_sequence(device, *counts) for counts in [(70, 70), (0, 9), (1, 130), (33, 41), (0, 0)]]
    gradients = [compute_gradients(isonorm.attention, *sequence, **options) for sequence in sequences]

    def pack(tensors, unused_count, value):
        packed, cu_seqlens = pack_sequences([F.pad(each, (0, 0, 0, unused_count), value=value) for each in tensors])
        return F.pad(packed, (0, 0, 0, 0, 70, 3), value=value), cu_seqlens + 70

    (q, cu_seqlens_q), (k, cu_seqlens_k), (v, _), (d_out, _) = (
        pack(tensors, unused_count, torch.nan)
        for tensors, unused_count in zip(zip(*sequences, strict=True), (0, 5, 5, 0), strict=True)
    )
    indices = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "seqused_k": cu_seqlens_k.diff() - 5}
    actual = compute_gradients(isonorm.varlen_attention, q, k, v, d_out, **indices, **options)
    expected = {name: pack([each[name] for each in gradients], 0 if name == "q" else 5, 0.0)[0] for name in actual}
    assert_same_gradients(actual, expected)


@pytest.mark.parametrize("cache_dtype", [FP32, E4M3])
def test_frozen_paged_cache(device, cache_dtype):
    q, k, v, d_out = make_sequence(device, 21, 100)
    k, v, scales = k.to(cache_dtype), v.to(cache_dtype), {}
    k_values, v_values = k.float(), v.float()
    if cache_dtype == E4M3:
        scales = {"k_scale": torch.tensor([0.5, 1.5], device=device), "v_scale": 3.0}
        k_values, v_values = k_values * scales["k_scale"][:, None, None], v_values * 3
    options = {"causal": True, "sinks": randn(6, dtype=FP32, device=device)}
    dense = compute_gradients(isonorm.attention, q, k, v, d_out, ["q", "sinks"], **options, **scales)
    assert_gradients_close(dense, compute_reference_gradients(q, k_values, v_values, d_out, **options), FP32)

    (q, cu_seqlens), (d_out, _) = pack_sequences([q]), pack_sequences([d_out])
    k, v, used, table = make_paged_cache([k], [v], 7)
    indices = {"cu_seqlens_q": cu_seqlens, "seqused_k": used, "block_table": table}
    paged = compute_gradients(isonorm.varlen_attention, q, k, v, d_out, ["q", "sinks"], **indices, **options, **scales)
    assert_bitwise_equal(paged["q"], pack_sequences([dense["q"]])[0])
    torch.testing.assert_close(paged["sinks"], dense["sinks"])


def test_infinite_sinks_have_zero_gradients(device):
    sinks = torch.tensor([-torch.inf, torch.inf] * 3, device=device)
    options = move_arguments(device, DENSE_OPTIONS["left padding"]) | {"sinks": sinks}
    gradients = compute_gradients(isonorm.attention, *make_inputs(device), **options)
    assert not gradients["sinks"].any()
    assert all(gradient.isfinite().all() for gradient in gradients.values())


@pytest.mark.parametrize(("query_count", "key_count"), [(0, 5), (5, 0)])
def test_empty_inputs_give_zeros(device, query_count, key_count):
    q, k = (torch.ones(2, 2, count, HEAD_DIM, device=device) for count in (query_count, key_count))
    gradients = compute_gradients(isonorm.attention, q, k, k, q, causal=False, sinks=torch.ones(2, device=device))
    assert [gradient.shape for gradient in gradients.values()] == [q.shape, k.shape, k.shape, (2,)]
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("k", FP32, "k must not require grad with a block_table"),
        ("v", FP32, "v must not require grad with a block_table"),
        ("k_scale", E4M3, "k_scale must not require grad"),
        ("v_scale", E4M3, "v_scale must not require grad"),
    ],
)
def test_unsupported_gradients_raise_in_the_forward_call(device, name, dtype, message):
    q, k, v, _ = make_sequence(device, 3, 9)
    k, v, used, table = make_paged_cache([k.to(dtype)], [v.to(dtype)], 7)
    q, cu_seqlens = pack_sequences([q])
    tensors = {"k": k, "v": v, "cu_seqlens_q": cu_seqlens, "seqused_k": used, "block_table": table}
    tensors[name] = tensors.get(name, torch.ones(2, device=device)).requires_grad_()
    with pytest.raises(NotImplementedError, match=message):
        isonorm.varlen_attention(q, causal=True, **tensors)
    with torch.no_grad():
        assert isonorm.varlen_attention(q, causal=True, **tensors).isfinite().all()


def test_fp8_keys_that_require_grad_raise(device):
    q, k, v, _ = make_sequence(device, 3, 9)
    with pytest.raises(NotImplementedError, match="an FP8 cache has no gradient"):
        isonorm.attention(q, k.to(E4M3).requires_grad_(), v.to(E4M3), causal=True)


def test_default_scale_follows_the_head_size(device):
    for head_dim in (16, 32):
        x = randn(1, 1, 9, head_dim, dtype=FP32, device=device)
        expected = isonorm.attention(x, x, x, causal=True)
        assert_bitwise_equal(isonorm.attention(x.requires_grad_(), x, x, causal=True).detach(), expected)


class DenseAndPacked(torch.nn.Module):
    def forward(self, q, k, v, sinks):
        dense = isonorm.attention(q, k, v, causal=True, window=40, sinks=sinks)
        q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (dense, k, v))
        cu_seqlens_q, cu_seqlens_k = (torch.arange(3, device=q.device) * (each.shape[0] // 2) for each in (q, k))
        packed = isonorm.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=True, sinks=sinks)
        return packed.unflatten(0, (2, -1)).transpose(1, 2)


def export_module(module, tensors, requires_grad):
    """Without `requires_grad` the operator calls keep no lse, like all those that release 0.1.0 exported."""
    examples = {name: tensor.detach().requires_grad_(requires_grad) for name, tensor in tensors.items()}
    torch.export.save(torch.export.export(module, (), examples), file := io.BytesIO())
    return torch.export.load(file).module()


TRANSFORMS = {
    "compile": lambda module, _: torch.compile(module, fullgraph=True, backend="aot_eager"),
    "compile dynamic": lambda module, _: torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager"),
    "export": lambda module, tensors: export_module(module, tensors, requires_grad=True),
    "export for inference": lambda module, tensors: export_module(module, tensors, requires_grad=False),
    "checkpoint": lambda module, _: lambda **tensors: checkpoint(module, use_reentrant=False, **tensors),
    "inductor": lambda module, _: torch.compile(module, fullgraph=True),
}


@pytest.mark.parametrize("name", [*list(TRANSFORMS)[:-1], pytest.param("inductor", marks=pytest.mark.slow)])
def test_transformed_calls_give_eager_bits(device, name):
    torch.compiler.reset()
    (q, k, v, d_out), sinks = make_inputs(device), randn(6, dtype=FP32, device=device)
    transformed = TRANSFORMS[name](DenseAndPacked(), {"q": q, "k": k, "v": v, "sinks": sinks})
    expected = compute_gradients(DenseAndPacked(), q, k, v, d_out, sinks=sinks)
    assert_same_gradients(compute_gradients(transformed, q, k, v, d_out, sinks=sinks), expected)


def test_operator_call_of_the_first_release(device):
    def call_operator(q, k, v):
        return torch.ops.isonorm.attention(q, k, v, None, None, None, True, 9, 0.25, None)[0]

    inputs = make_inputs(device)
    expected = compute_gradients(isonorm.attention, *inputs, causal=True, window=9, scale=0.25)
    assert_same_gradients(compute_gradients(call_operator, *inputs), expected)


def test_backward_operator_passes_opcheck(device):
    with OperatorRecorder() as calls:
        compute_gradients(isonorm.attention, *make_inputs(device), **move_arguments(device, DENSE_OPTIONS["causal"]))
    operator, arguments = calls.seen[-1]
    torch.library.opcheck(operator, [each.detach() if torch.is_tensor(each) else each for each in arguments])


def measure_allocated_bytes(function, device):
    """All that `function` allocates, including what it frees."""
    if device.type == "cuda":
        before = torch.cuda.memory_stats(device)["requested_bytes.all.allocated"]
        function()
        return torch.cuda.memory_stats(device)["requested_bytes.all.allocated"] - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    return sum(max(event.nbytes(), 0) for event in profile.kineto_results.events())


def test_memory_is_linear(device):
    """A boolean mask of all pairs would alone exceed the limit."""
    length = 2048
    inputs = [tensor[:, :1] for tensor in make_sequence(device, length, length)]
    options = {"causal": True, "window": 9, "softcap": 2.0, "key_start": torch.tensor([3]), "sinks": torch.ones(1)}
    options, limit = move_arguments(device, options), 5 * inputs[0].nbytes  # out, three gradients, and statistics
    assert limit < length**2
    compute_gradients(isonorm.attention, *inputs, **options)  # a new plan allocates its outputs twice
    assert measure_allocated_bytes(lambda: compute_gradients(isonorm.attention, *inputs, **options), device) < limit
