"""With none of PyTorch's private names, isonorm takes public routes and gives bitwise identical results."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import isonorm
from isonorm.core import torch_private
from support.assertions import assert_bitwise_equal
from support.operators import OperatorRecorder
from support.tensors import FP32, randn

# PyTorch needs its own private names, so they are hidden from isonorm alone.
RUN_WITH_PUBLIC_ROUTES = """
import operator, re, sys, torch, torch._dynamo
if sys.argv[1] == "missing names":
    attrgetter = operator.attrgetter
    operator.attrgetter = lambda *names: attrgetter(*[re.sub(r"\\b_(?=[A-Za-z])", "missing", n) for n in names])
    import isonorm
    isonorm.core.torch_private.find_private = lambda name, default=None: default
    operator.attrgetter = attrgetter
    assert isonorm.core.torch_private.pytree is None and isonorm.core.torch_private.is_intercepted()
else:
    version, torch.__version__ = torch.__version__, "2.99.0"
    import isonorm
    torch.__version__ = version
assert isonorm.core.torch_private._TensorGuards is None
import test_public_routes
torch.save(test_public_routes.run_calls(sys.argv[2]), sys.argv[3])
"""


def run_calls(device):
    x, weight = randn(8, 8, device=device), randn(8, device=device)
    results = [isonorm.rms_norm(view, weight) for view in (x, x.T, x.half()) * 2]
    with pytest.raises(TypeError, match="weight must be a tensor, got float"):
        isonorm.rms_norm(x, 1.0)
    with OperatorRecorder() as calls:
        isonorm.rms_norm(x, weight)
    assert len(calls.seen) == 1

    out = torch.empty_like(x)
    version = out._version
    results.append(isonorm.rms_norm(x, weight, out=out))
    assert out._version > version

    leaf = randn(8, 8, dtype=FP32, device=device).requires_grad_()
    results += torch.autograd.grad(isonorm.rms_norm(leaf).square().sum(), leaf)
    results += torch.autograd.grad(isonorm.rms_norm(leaf).sgn().sum(), leaf)  # a gradient of zeros with no storage
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        isonorm.rms_norm(torch.autograd.forward_ad.make_dual(x, x), weight)

    def quantize_norm(x):
        return isonorm.rms_norm(x, weight, quant=isonorm.FP8())

    quantized = torch.compile(quantize_norm, fullgraph=True, backend="aot_eager")(x)
    return (*results, quantized.data.view(torch.uint8), quantized.scale)


@pytest.mark.parametrize("condition", ["missing names", "untested release"])
def test_public_routes_give_identical_results(device, condition, tmp_path):
    expected = run_calls(device)
    script = f"import sys; sys.path[:] = {sys.path!r}" + RUN_WITH_PUBLIC_ROUTES
    subprocess.run([sys.executable, "-c", script, condition, str(device), tmp_path / "results.pt"], check=True)
    assert_bitwise_equal(torch.load(tmp_path / "results.pt"), expected)


def test_oldest_tested_release_is_the_one_that_ci_installs():
    script = (Path(__file__).parents[2] / ".ci" / "run").read_text()
    assert re.findall(r"torch==(\d+\.\d+)", script) == [torch_private.TESTED_RELEASES[0]]
