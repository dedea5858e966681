import re
from pathlib import Path

import pytest
import torch


def run_example(index):
    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text("utf-8"), re.S)
    assert len(examples) == 2
    namespace = {}
    exec(examples[index], namespace)
    return namespace


@pytest.mark.hub
def test_patch_example_runs():
    assert run_example(0)["model"].config._attn_implementation == "isonorm"


def test_kernel_example_runs():
    out = run_example(1)["out"]
    assert (out.shape, out.dtype) == ((7, 1024), torch.bfloat16)
    assert out.isfinite().all()
