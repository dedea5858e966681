"""Attention's backward kernels in Triton's interpreter, with `out` and `lse` from the CPU's forward pass."""

import pytest
import torch
import torch.nn.functional as F

from support.assertions import assert_bitwise_equal
from support.attention_cases import make_paged_cache, pack_sequences
from support.attention_gradients import (
    DENSE_OPTIONS,
    assert_gradients_close,
    build_backward_problem,
    compute_reference_gradients,
    fill_unused_with_nan,
    make_dense_inputs,
)
from support.interpreter import INTERPRETER_TARGET
from support.tensors import E4M3, FP16, FP32, randn


def interpret_backward(operands, problem, hopper_shapes, search_width):
    """The gradients of q, k and v that `problem` has, by name."""
    import triton.language as tl

    from isonorm.ops.attention.gpu import backward_config, backward_launch, backward_schedule

    backward_schedule.SEARCH_WIDTH = tl.constexpr(search_width)
    backward_launch.get_tile_shapes = backward_config.get_tile_shapes
    if hopper_shapes is not None:
        backward_launch.get_tile_shapes = lambda *_: backward_config.TILE_SHAPES["hopper"][hopper_shapes]
    if operands.k.itemsize == 1:
        operands = operands._replace(k=operands.k.view(torch.uint8), v=operands.v.view(torch.uint8))
    gradients = {name: each for name in "qkv" if (each := getattr(operands, f"d_{name}")) is not None}
    for output in (*gradients.values(), operands.delta):
        output.fill_(torch.nan)
    for spec, grid, arguments in backward_launch.make_launches(problem, INTERPRETER_TARGET):
        spec.kernel[grid](operands, *arguments)
    assert operands.delta.isfinite().all()
    return gradients


@pytest.fixture
def interpret(pool):
    def run(*inputs, hopper_shapes=None, search_width=128, **options):
        operands, problem = build_backward_problem(*inputs, **options)
        return pool.submit(interpret_backward, operands, problem, hopper_shapes, search_width).result()

    return run


def make_sequence(query_count, key_count, head_dim=16, value_dim=16, dtype=FP16):
    """q, k, v and d_out of one sequence, with 2 query heads and 1 KV head."""
    shapes = (
        (2, query_count, head_dim),
        (1, key_count, head_dim),
        (1, key_count, value_dim),
        (2, query_count, value_dim),
    )
    return [randn(1, *shape, dtype=dtype, seed=key_count + index) for index, shape in enumerate(shapes)]


@pytest.mark.parametrize("name", DENSE_OPTIONS)
def test_accuracy_with_nan_in_unused_tokens(interpret, name):
    inputs, options = make_dense_inputs(FP32, 8, 20), DENSE_OPTIONS[name]
    actual = interpret(*fill_unused_with_nan(*inputs, **options), hopper_shapes=128, **options)
    assert_gradients_close(actual, compute_reference_gradients(*inputs, **options), FP32)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "value_dim", "hopper_shapes"),
    [(FP16, 72, 72, None), (FP16, 192, 136, 256), (FP16, 136, 24, None), (FP32, 24, 72, None)],
    ids=["one slice", "separate d_v", "slices of k", "slices of v"],
)
def test_accuracy_for_head_sizes(interpret, dtype, head_dim, value_dim, hopper_shapes):
    inputs = make_sequence(40, 70, head_dim, value_dim, dtype)
    actual = interpret(*inputs, hopper_shapes=hopper_shapes, causal=True)
    assert_gradients_close(actual, compute_reference_gradients(*inputs, causal=True), dtype)


@pytest.mark.parametrize("masking", ["window", "per query", "per query with a gap"])
def test_accuracy_with_masked_and_unmasked_tiles(interpret, masking):
    inputs, query = make_sequence(260, 260), torch.arange(260)[None]
    options = {"causal": True, "window": 170}
    if masking != "window":
        key_end = torch.where((query == 150) & (masking != "per query"), 3, query + 1)
        options = {"causal": False, "key_start": query - 169, "key_end": key_end, "origin": torch.tensor([0])}
    assert_gradients_close(interpret(*inputs, **options), compute_reference_gradients(*inputs, **options), FP16)


@pytest.mark.parametrize("name", "qkv")
def test_requesting_one_gradient_changes_no_bit(interpret, name):
    inputs = make_sequence(20, 30)
    actual = interpret(*inputs, [name], causal=True)
    assert list(actual) == [name]
    assert_bitwise_equal(actual[name], interpret(*inputs, causal=True)[name])


def test_padding_changes_no_bit(interpret):
    inputs, options = make_sequence(100, 100, dtype=FP32), {"causal": True, "window": 70}
    padded = [F.pad(tensor, (0, 0, 45, 21)) for tensor in inputs]
    actual = interpret(*padded, key_start=torch.tensor([45]), **options)
    for name, expected in interpret(*inputs, **options).items():
        assert_bitwise_equal(actual[name], F.pad(expected, (0, 0, 45, 21)))


def test_packed_sequences_equal_dense_ones(interpret):
    """Tokens outside every sequence hold NaN and get zeros. A search width of 2 makes the search take several steps."""
    sequences = [make_sequence(*counts) for counts in [(70, 70), (9, 9), (1, 130), (33, 41)]]
    gradients = [interpret(*sequence, causal=True) for sequence in sequences]
    for name, tensor in zip("qkv", sequences[1], strict=False):
        gradients[1][name] = torch.zeros_like(tensor)  # `seqused_k` leaves this sequence no key

    def pack(tensors, value):
        packed, cu_seqlens = pack_sequences(tensors)
        return F.pad(packed, (0, 0, 0, 0, 70, 3), value=value), cu_seqlens + 70

    (q, cu_seqlens_q), (k, cu_seqlens_k), (v, _), (d_out, _) = (
        pack(tensors, torch.nan) for tensors in zip(*sequences, strict=True)
    )
    indices = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "seqused_k": torch.tensor([70, 0, 130, 41])}
    for name, actual in interpret(q, k, v, d_out, search_width=2, causal=True, **indices).items():
        assert_bitwise_equal(actual, pack([each[name] for each in gradients], 0.0)[0])


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_paged_fp8_cache(interpret, softcap):
    q, k, v, d_out = make_sequence(21, 100)
    k, v, options = k.to(E4M3), v.to(E4M3), {"causal": True, "softcap": softcap}
    expected = compute_reference_gradients(q, k.float() * 0.5, v.float() * 3, d_out, **options)
    (q, cu_seqlens), (d_out, _) = pack_sequences([q]), pack_sequences([d_out])
    k, v, used, table = make_paged_cache([k], [v], 7)
    indices = {"cu_seqlens_q": cu_seqlens, "seqused_k": used, "block_table": table}
    d_q = interpret(q, k, v, d_out, ["q"], k_scale=0.5, v_scale=torch.tensor([3.0]), **indices, **options)["q"]
    assert_gradients_close({"q": d_q.transpose(0, 1)[None]}, expected, FP16)
