import functools
import json

import pytest
import torch

import isonorm
from isonorm.audit import digests, libraries
from isonorm.bench import cases, implementations, models, shims, wan
from support.cli import run_command


@pytest.fixture
def _reduce_check(monkeypatch):
    """Run only a few probes and digests, since each has its own test."""
    monkeypatch.setattr("isonorm.cli.check.CHECKED_PROBES", ("Cancellation", "Overflow"))
    monkeypatch.setattr(cases, "QUICK_CASES", cases.QUICK_CASES[:2])
    monkeypatch.setattr(digests, "DIGEST_CASES", {"qk": digests.DIGEST_CASES["qk"]})


@pytest.mark.usefixtures("_reduce_check")
def test_check_passes_although_pytorch_fails(device):
    result = run_command("check", "--device", device)
    assert result.exit_code == 0
    assert "fail 0, not 1" in result.output
    assert f"isonorm passed on {device}" in result.output


@pytest.mark.usefixtures("_reduce_check")
def test_check_fails_on_a_wrong_result_or_digest(monkeypatch):
    monkeypatch.setitem(libraries.BUILT_IN, "isonorm", libraries.BUILT_IN["formula"])
    digests.DIGEST_CASES["qk"] = digests.DIGEST_CASES["qk"]._replace(digest="0" * 16)
    result = run_command("check", "--device", "cpu")
    assert result.exit_code == 1
    assert "isonorm failed on cpu: Cancellation, Overflow, digest qk" in result.output


def test_bench_checks_and_times_every_operation(device, tmp_path):
    result = run_command(
        "bench", "--device", device, "--shape", "4x512", "--peer", "pytorch", "--json", tmp_path / "times.json"
    )
    assert result.exit_code == 0
    report = json.loads((tmp_path / "times.json").read_text())
    assert report["environment"]["torch"] == torch.__version__
    assert [row["operation"] for row in report["results"]] == list(cases.OPERATIONS)
    for row in report["results"]:
        assert row["operation"] in result.output
        has_baseline = device.type == "cpu" or row["operation"] not in ("int8+linear", "nvfp4+linear")
        assert set(row["eager"]) == ({"copy", "isonorm", "pytorch"} if has_baseline else {"copy", "isonorm"})
        assert set(row["graph"]) == (set(row["eager"]) if device.type == "cuda" else set())


def test_bench_draws_a_chart_of_a_sweep(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(cases, "get_sweep_cases", lambda _, get_all_cases=cases.get_sweep_cases: get_all_cases(_)[:1])
    result = run_command("bench", "--device", "cpu", "--sweep", "--peer", "pytorch", "--chart", tmp_path / "chart.svg")
    assert result.exit_code == 0
    assert all(text in (tmp_path / "chart.svg").read_text() for text in ("rms, 4 x 64", "isonorm, ", "pytorch, "))


def test_bench_times_the_shims(device, tmp_path, monkeypatch):
    monkeypatch.setattr(shims, "REPEATS", 1)
    monkeypatch.setattr(shims, "WIDTH", 256)
    monkeypatch.setattr(shims, "HEAD_SIZE", 8)
    assert run_command("bench", "--device", device, "--compat", "--json", tmp_path / "times.json").exit_code == 0
    rows = json.loads((tmp_path / "times.json").read_text())["results"]
    assert {row["operation"].split(".")[0] for row in rows} == {"aiter", "flashinfer", "sglang", "trtllm", "vllm"}
    assert all(set(row["eager"]) == {"isonorm", "shim"} for row in rows)


def test_bench_checks_and_times_a_whole_model(device, tmp_path, monkeypatch):
    tiny_model = models.Model(models._make_config("llama", 2, 96, 200, 4, 2, 128), torch.bfloat16, (20,))
    monkeypatch.setitem(models.MODELS, "smollm2", tiny_model)
    assert (
        run_command("bench", "--device", device, "--model", "smollm2", "--json", tmp_path / "times.json").exit_code == 0
    )
    rows = json.loads((tmp_path / "times.json").read_text())["results"]
    assert [row["operation"] for row in rows] == ["smollm2 prefill", "smollm2 decode", "smollm2 static decode"]
    assert all(set(row["eager"]) == {"isonorm", "pytorch"} for row in rows)
    assert bool(rows[-1]["graph"]) == (device.type == "cuda")


def test_bench_checks_and_times_a_wan_block(device, tmp_path, monkeypatch):
    monkeypatch.setitem(wan.MODELS, "wan2.2-5b", wan.Model(2, 320, 24, True))
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))  # Inductor is slow
    assert (
        run_command("bench", "--device", device, "--model", "wan2.2-5b", "--json", tmp_path / "times.json").exit_code
        == 0
    )
    rows = json.loads((tmp_path / "times.json").read_text())["results"]
    block_implementations = {"isonorm", "pytorch"}
    assert [set(row["eager"] | row["graph"]) for row in rows] == [
        block_implementations,
        block_implementations | {"copy", "compile"},
    ] * 2


@pytest.mark.parametrize(("name", "exit_code"), [("pytorch", 0), ("isonorm", 1)])
def test_bench_does_not_time_a_wrong_result(monkeypatch, tmp_path, name, exit_code):
    monkeypatch.setitem(implementations._BUILT_IN, name, lambda case, inputs: inputs["x"].clone)
    result = run_command(
        "bench",
        "--device",
        "cpu",
        "--op",
        "rms",
        "--shape",
        "4x256",
        "--peer",
        "pytorch",
        "--json",
        tmp_path / "times.json",
    )
    assert result.exit_code == exit_code
    assert f"{name} failed rms (4, 256): wrong result" in result.output
    assert name not in json.loads((tmp_path / "times.json").read_text())["results"][0]["eager"]


@pytest.mark.parametrize(
    ("option", "value"),
    [("--op", "[bold]"), ("--shape", "4096"), ("--shape", "4x100"), ("--shape", "1x2000000"),
     ("--dtype", "int8"), ("--peer", "apex"), ("--model", "gpt"), ("--chart", "chart.txt"),
     ("--device", "mps"), ("--json", "/no/such/directory/times.json")],
)  # fmt: skip
def test_bench_rejects_invalid_options(option, value):
    result = run_command("bench", option, value)
    assert result.exit_code == 2
    assert option in result.output


def test_version():
    result = run_command("--version")
    assert (result.exit_code, result.output) == (0, f"isonorm {isonorm.__version__}\n")
