"""The functions that a patched model's own code may call are batch-invariant, as they are or after a rewrite."""

import pytest
import torch
import torch.nn.functional as F

from isonorm.models import functions
from isonorm.models.interception import InvariantMode, Level
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP32, randn

WIDTH = 75  # no multiple of a SIMD width, so that a row's elements move between the vector loop and its tail
UNARY = "reciprocal square sqrt exp log log2 log10 log1p expm1 sin cos tanh erf leaky_relu"
UNARY += " sigmoid softplus mish elu selu celu hardswish hardsigmoid softsign rsqrt exp2 sinh cosh silu gelu"
CALLS = {name: getattr(torch, name, None) or getattr(F, name) for name in UNARY.split()} | {
    "pow": lambda x: x**1.3,
    "div": lambda x: x / 1.7 / x.flip(-1),
    "alpha": lambda x: torch.add(x, x.flip(-1), alpha=0.3),
    "in place": lambda x: x.clone().sigmoid_(),
    "complex": lambda x: torch.view_as_real(torch.polar(x.float(), x.float()) * torch.polar(x.float(), -x.float() / 3)),
    "mean": lambda x: x.mean(-1),
    "mean of patches": lambda x: x.unflatten(1, (25, 3)).mean(dim=1, keepdim=True),
    "sum": lambda x: x.unflatten(1, (5, 3, 5)).sum((1, 3), dtype=FP32),
    "global pool": lambda x: F.adaptive_avg_pool2d(x.unflatten(1, (3, 5, 5)), (1, 1)),
    "softmax": lambda x: F.softmax(x, dim=-1),
    "rms_norm": lambda x: F.rms_norm(x, (WIDTH,)),
    "addmm": lambda x: torch.addmm(x.new_ones(7), x, randn(WIDTH, 7, dtype=x.dtype, device=x.device).abs()),
}


def call_by_row(function, x):
    return torch.cat([function(row.clone()) for row in x.split(1)])


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("name", CALLS)
def test_a_function_keeps_its_value_and_is_batch_invariant(device, name, dtype):
    function, x = CALLS[name], randn(37, WIDTH, dtype=dtype, device=device).abs() + 0.1
    with InvariantMode(Level.ENFORCE, "Test"):
        batched, by_row = function(x), call_by_row(function, x)
    assert_bitwise_equal(by_row, batched)
    torch.testing.assert_close(batched, function(x))


def test_the_control_is_not_batch_invariant():
    x = randn(37, WIDTH, dtype=FP32)
    assert not torch.equal(call_by_row(CALLS["addmm"], x), CALLS["addmm"](x))


@pytest.mark.parametrize("name", ["mish", "mean", "softmax", "addmm"])
def test_a_rewrite_keeps_the_gradient(name):
    x = randn(5, WIDTH, dtype=FP32).requires_grad_()
    with InvariantMode(Level.ENFORCE, "Test"):
        y = CALLS[name](x)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sin().sum(), x) for each in (y, CALLS[name](x))), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(),
        lambda x: x.cumsum(1),
        lambda x: x[None] @ x.T[None],
        lambda x: torch.einsum("ij,kj->ik", [x, x]),
        lambda x: torch.mean(input=x, dim=0),
        lambda x: F.log_softmax(x, -1),
    ],
)
def test_a_reduction_with_no_rewrite_raises(function):
    with InvariantMode(Level.ENFORCE, "Test"), pytest.raises(NotImplementedError, match=r"Test calls \w+, which"):
        function(randn(5, WIDTH, dtype=FP32))


def test_no_function_is_in_two_conflicting_classes():
    assert functions.EXACT.isdisjoint(functions.ROUNDING | functions.CASTS)
    assert functions.ELEMENTWISE.isdisjoint(functions.TAIL_DEPENDENT | functions.REDUCTIONS)
