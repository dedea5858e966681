"""The attention kernels in Triton's interpreter, which is exact for float32 and float16.

The Hopper kernel runs on a simulation of Gluon, which checks its logic and its barriers but not its layouts.
"""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from support.assertions import assert_attention_close, assert_bitwise_equal
from support.attention_cases import build_attention_problem, make_paged_cache, make_qkv, pack_sequences
from support.gluon_simulator import install_gluon_simulator
from support.interpreter import INTERPRETER_TARGET
from support.tensors import E4M3, FP16, FP32, randn


def interpret_attention(q, k, v, is_hopper, options):
    """The operands after the launches, and the number of launches."""
    from isonorm.backends.gpu import arch
    from isonorm.ops.attention.gpu import config, launch

    install_gluon_simulator()
    config.arch = SimpleNamespace(**vars(arch) | {"is_hopper": lambda _: is_hopper})
    config.supports_gluon = lambda: True
    operands, problem = build_attention_problem(q, k, v, **options)
    launch.PORTABLE_PROGRAMS_PER_SM = 1
    launches, _, workspace_sizes = launch.make_launches(problem, INTERPRETER_TARGET, sm_count=3)
    workspaces = {name: torch.full((size,), torch.nan) for name, size in workspace_sizes.items()}
    operands = operands._replace(**{"partials": torch.empty(1)} | workspaces)
    if k.itemsize == 1:
        operands = operands._replace(k=k.view(torch.uint8), v=v.view(torch.uint8))
    operands.out.fill_(torch.nan)
    for spec, grid, arguments in launches:
        spec.kernel[grid](operands, *arguments)
    return operands.out, operands.lse, len(launches)


@pytest.fixture(params=["portable", "hopper"])
def interpret(pool, request):
    def run(q, k, v, **options):
        return pool.submit(interpret_attention, q, k, v, request.param == "hopper", options).result()

    return run


@pytest.mark.parametrize(
    ("interpret", "dtype", "head_dim", "value_dim"),
    [
        ("portable", FP16, 72, 72),
        ("portable", FP16, 192, 136),
        ("portable", FP32, 8, 20),
        ("hopper", FP16, 72, 72),
        ("hopper", FP16, 192, 130),
    ],
    indirect=["interpret"],
)
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "window": 70, "softcap": 2.0, "key_end": torch.tensor([150, 99], dtype=torch.int32)},
        {"causal": False, "key_start": torch.tensor([-3, 200]), "sinks": randn(6, dtype=FP32)},
        {"causal": False, "key_start": torch.arange(50).view(2, 25), "key_end": torch.arange(0, 200, 4).view(2, 25)},
    ],
    ids=["causal", "empty", "per query"],
)
def test_accuracy(interpret, options, dtype, head_dim, value_dim):
    q, k = randn(2, 25, 6, head_dim, dtype=dtype).transpose(1, 2), randn(2, 2, 150, head_dim, dtype=dtype, seed=1)
    v = randn(2, 2, 150, value_dim, dtype=dtype, seed=2)
    assert_attention_close(interpret(q, k, v, **options)[0], q, k, v, **options)


@pytest.mark.parametrize(("window", "value_dim"), [(None, 16), (600, 144)])
def test_split_decode_of_a_padded_sequence_equals_its_prefill(interpret, window, value_dim):
    q, k = randn(1, 2, 60, 16, dtype=FP16), randn(1, 1, 1100, 16, dtype=FP16, seed=1)
    v = randn(1, 1, 1100, value_dim, dtype=FP16, seed=2)
    whole, _, launch_count = interpret(q, k, v, causal=True, window=window)
    assert launch_count == 1
    assert_attention_close(whole, q, k, v, causal=True, window=window)
    k, v = (F.pad(tensor, (0, 0, 37, 500), value=torch.nan) for tensor in (k, v))
    v[:, :, 37 + 1099] = torch.inf  # only the last query sees it
    options = {"causal": True, "window": window, "key_start": torch.tensor([37]), "key_end": torch.tensor([1137])}
    last, _, launch_count = interpret(q[:, :, -5:], k, v, **options)
    assert launch_count == 2
    assert_bitwise_equal(last[:, :, :-1], whole[:, :, -5:-1])
    assert last[:, :, -1].isnan().all()


def test_mixed_paged_batch_equals_dense_prefill(interpret):
    q, k, v = make_qkv("cpu", 1100, FP16, head_dim=16)
    k, v = k.to(E4M3), v.to(E4M3)
    options = {"causal": True, "sinks": randn(6), "k_scale": torch.tensor([0.5, 2.0]), "keeps_lse": True}
    whole, whole_lse, _ = interpret(q[:, :, 1070:], k, v, **options)
    scores = q[:, :, -1:].double() @ (k.double() * options["k_scale"][:, None, None]).repeat_interleave(3, 1).mT / 4
    expected_lse = torch.cat([scores.view(6, -1), options["sinks"][:, None]], 1).logsumexp(1)
    torch.testing.assert_close(whole_lse[0, :, -1], expected_lse.float())

    # The empty sequences move the later ones into a second step of the scan.
    chunks = [(1099, 1100), *[(0, 0)] * 33, (1070, 1100), (1080, 1083), (1075, 1076)]
    packed, cu_seqlens = pack_sequences([q[:, :, start:end] for start, end in chunks])
    k, v, used, table = make_paged_cache(*([tensor[:, :, :end] for _, end in chunks] for tensor in (k, v)), 7)
    table[-1, 100] = len(k)
    padded = F.pad(packed, (0, 0, 0, 0, 2, 3), value=torch.nan)
    result, _, _ = interpret(padded, k, v, cu_seqlens_q=cu_seqlens + 2, seqused_k=used, block_table=table, **options)
    expected = pack_sequences([whole[:, :, start - 1070 : end - 1070] for start, end in chunks])[0]
    expected[-1] = torch.nan
    assert_bitwise_equal(result, F.pad(expected, (0, 0, 0, 0, 2, 3)))


def test_sequences_beyond_the_workspace_are_not_split(interpret):
    q, k, v = make_qkv("cpu", 1030, FP16, head_dim=16)
    whole = interpret(q[:, :3, -30:], k[:, :1], v[:, :1], causal=True)[0]
    k, v, used, table = make_paged_cache([k[:, :1]], [v[:, :1]], 512)
    indices = {"cu_seqlens_q": torch.arange(7), "seqused_k": used.expand(6), "block_table": table.expand(6, -1)}
    result = interpret(q[0, :3, -1].expand(6, -1, -1), k, v, causal=True, **indices)[0]
    assert_bitwise_equal(result, whole[0, :, -1].expand(6, -1, -1))


def test_packed_keys_equal_dense_ones(interpret):
    sequences = [make_qkv("cpu", length, FP16, head_dim=8, seed=length) for length in (3, 50)]
    (q, cu_seqlens), (k, _), (v, _) = map(pack_sequences, zip(*sequences, strict=True))
    expected = pack_sequences([interpret(*qkv, causal=True)[0] for qkv in sequences])[0]
    assert_bitwise_equal(interpret(q, k, v, causal=True, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens)[0], expected)
