import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from isonorm.bench.attention import cases, implementations, inputs, report, runner
from isonorm.bench.attention.cases import AttentionCase
from support.cli import run_command

CPU = torch.device("cpu")


def run_benchmark(tmp_path, *options, device="cpu"):
    """Return the command's result, and the rows of its JSON file."""
    json_path = tmp_path / "times.json"
    result = run_command("bench", "--attention", "--device", device, "--head-dim", 64, "--json", json_path, *options)
    return result, json.loads(json_path.read_text())["results"]


def test_every_operation_is_checked_and_timed(device, tmp_path):
    result, rows = run_benchmark(tmp_path, "--shape", "3x40", "--peer", "pytorch", "--peer", "flash", device=device)
    assert result.exit_code == 0, result.output
    assert [row["operation"] for row in rows] == list(cases.OPERATIONS)
    for row in rows:
        times = row["graph" if device.type == "cuda" else "eager"]
        assert (row["failures"], "isonorm" in times) == ({}, True)
        assert ("pytorch" in times) == (device.type == "cpu" or row["operation"] == "logprobs")
        assert ("flash" in times) == (device.type == "cuda" and row["operation"] in ("decode", "prefill", "backward"))
        assert ("copy" in times) == (row["operation"] == "logprobs")
    assert "geometric mean" in result.output


def test_failing_and_oversized_cases_do_not_end_the_run(tmp_path, monkeypatch):
    def bind_faulty_kernel(case, tensors):
        if case.batch_size == 1:
            raise RuntimeError("launch failed")
        if case.batch_size == 2:  # reads the other sequence's pages
            tensors = tensors._replace(block_table=tensors.block_table.flip(0))
        return implementations.bind_reference(case, tensors)

    monkeypatch.setattr(implementations, "bind_isonorm", bind_faulty_kernel)
    shapes = [f"--shape={shape}" for shape in ("1x40", "2x40", "256x128000", "3x40")]
    result, (raised, wrong, oversized, correct) = run_benchmark(tmp_path, "--op", "decode", *shapes)
    assert result.exit_code == 1
    assert raised["failures"] == {"isonorm": "RuntimeError: launch failed"}
    assert wrong["failures"]["isonorm"].startswith("wrong result")
    assert "GiB" in oversized["skipped"]
    timed_names = [set(row["eager"]) for row in (raised, wrong, oversized, correct)]
    assert timed_names == [{"pytorch"}, {"pytorch"}, set(), {"isonorm", "pytorch"}]


@pytest.mark.parametrize("name", ["ragged-decode", "mixed", "fp8-prefill"])
def test_fa3_arguments_describe_the_case(name):
    """A float32 model of `flash_attn_varlen_func` must reproduce the reference from the arguments that it receives."""

    def run_fa3(q, k, v, *, cu_seqlens_q, seqused_k, block_table, max_seqlen_q, max_seqlen_k, **options):
        assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), seqused_k.max())
        assert (options["fa_version"], options["causal"], options["scheduler_metadata"]) == (3, True, q.dtype)
        assert q.dtype == k.dtype == v.dtype
        assert cu_seqlens_q.dtype == seqused_k.dtype == block_table.dtype == torch.int32
        scales = [options.get(f"{tensor}_descale", torch.ones(1, 1))[0, 0] for tensor in "qkv"]
        q, k, v = (tensor.float() * scale for tensor, scale in zip((q, k, v), scales, strict=True))
        outputs = []
        for queries, pages, length in zip(q.split(cu_seqlens_q.diff().tolist()), block_table, seqused_k, strict=True):
            keys, values = (cache[pages].flatten(0, 1)[:length].repeat_interleave(4, 1) for cache in (k, v))
            is_masked = torch.ones(len(queries), length, dtype=torch.bool).triu(length - len(queries) + 1)
            scores = torch.einsum("qhd,khd->hqk", queries, keys).masked_fill(is_masked, -torch.inf) / 8
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        return torch.cat(outputs)

    stub = SimpleNamespace(
        flash_attn_varlen_func=run_fa3, get_scheduler_metadata=lambda **options: options["qkv_dtype"]
    )
    bind = partial(implementations._bind_fa3, stub, has_schedule=True)
    (result,) = runner.measure_cases([AttentionCase(name, 3, 40, 64)], {"fa3": bind}, CPU)
    assert (result.failures, list(result.eager)) == ({}, ["fa3"])


def test_input_sets_have_disjoint_shuffled_pages():
    case = AttentionCase("ragged-decode", 4, 400, 8)
    pool = inputs.InputPool(inputs.count_pool_elements(case, 2), case.dtype, CPU)
    first, second = (inputs.make_inputs(case, pool, seed) for seed in range(2))
    assert second.q.data_ptr() >= first.v.data_ptr() + first.v.nbytes
    assert (min(case.get_key_lengths()), max(case.get_key_lengths())) == (200, 400)
    is_used = torch.arange(25) * cases.PAGE_SIZE < first.seqused_k[:, None]
    pages = first.block_table[is_used].tolist()
    assert pages != sorted(pages) == list(range(len(first.k)))


def test_traffic_and_flop_counts():
    decode, fp8_decode, prefill = (AttentionCase(name, 2, 100, 128) for name in ("decode", "fp8-decode", "prefill"))
    assert decode.count_bytes_moved() == 2 * (2 * 100 * 8 + 2 * 32) * 128 * 2
    assert fp8_decode.count_bytes_moved() == 2 * (2 * 100 * 8 + 2 * 32 * 2) * 128
    assert prefill.count_flops() == 2 * 5050 * 32 * 128 * 4
    assert prefill._replace(name="backward").count_flops() == 3.5 * prefill.count_flops()


def test_summary_has_the_geometric_mean_and_the_worst_case():
    results = [
        runner.AttentionResult("decode", (1, 16000, 128), "bfloat16", 1, {"isonorm": 1, "fa3": 8, "flash": 3}),
        runner.AttentionResult("ragged-decode", (8, 500, 128), "bfloat16", 1, {"isonorm": 2, "fa3": 1}),
    ]
    summary = report.make_tables(results, ["isonorm", "fa3", "flash"])[-1]
    rows = list(zip(*(column.cells for column in summary.columns), strict=True))
    assert ("decode, d=128", "fa3", "2", "2.00x", "0.50x", "ragged-decode 8x500x128") in rows
    assert ("long decode, d=128", "best", "1", "3.00x", "3.00x", "decode 1x16000x128") in rows


@pytest.mark.parametrize(
    "options",
    [("--op", "rms"), ("--peer", "liger"), ("--shape", "1x2x3"), ("--dtype", "int8"), ("--head-dim", 0), ("--sweep",)],
    ids=str,
)
def test_invalid_options_are_rejected(options):
    result = run_command("bench", "--attention", *options)
    assert result.exit_code == 2
    assert options[0] in result.output


def test_head_dim_requires_attention():
    result = run_command("bench", "--head-dim", 64)
    assert (result.exit_code, "--attention" in result.output) == (2, True)
