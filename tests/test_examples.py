"""The scripts in examples/ run, on the GPU if there is one."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import isonorm

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, capsys):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        runpy.run_path(str(EXAMPLES / name))
    return capsys.readouterr().out


def test_fp8_decoder_block(capsys):
    assert run_example("fp8_decoder_block.py", capsys).startswith("0 values differ")


def test_wan_block(capsys):
    unquantized_error, fp8_error = map(
        float, re.findall(r"unpatched block is (\S+)", run_example("wan_block.py", capsys))
    )
    assert unquantized_error < 1e-5 < fp8_error < 2**-4


def test_training_step(capsys):
    differing_count, loss_before, loss_after = map(
        float, re.findall(r"[\d.]+", run_example("training_step.py", capsys))
    )
    assert differing_count == 0
    assert loss_after < loss_before


@pytest.mark.hub
def test_grpo_step(capsys, monkeypatch):
    output = run_example("grpo_step.py", capsys)
    assert "All 48 importance ratios are exactly 1" in output
    loss_before, loss_after = map(float, re.search(r"from (\S+) to (\S+)", output).groups())
    assert loss_after < loss_before

    monkeypatch.setattr(isonorm, "patch", lambda model: None)
    with pytest.raises(AssertionError, match="ratios differ from 1"):
        run_example("grpo_step.py", capsys)


def test_two_ranks():
    for rows in (1000, 500):  # so that the ranks find their kernel in the cache
        isonorm.rms_norm(torch.ones(rows, 512), torch.ones(512))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command, loopback_env = [*torchrun, "--nproc-per-node=2", EXAMPLES / "two_ranks.py"], {"GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output(command, env=os.environ | loopback_env, text=True)
    assert re.findall(r"is (\w+).*, and (\d+) values", output) == [("Shard", "0"), ("Replicate", "0")]
