"""Cases and references for attention's gradients, for the public functions' tests and the GPU kernels'."""

from unittest import mock

import torch

import isonorm
from isonorm.ops.attention import grad
from isonorm.ops.attention.backward_op import BACKWARD_OPERATION
from isonorm.ops.attention.backward_problem import make_backward_problem
from isonorm.runtime.plan import allocate_outputs
from support import oracle
from support.tensors import FP32, randn

QUERY_COUNT, KEY_COUNT = 37, 150
_QUERY = torch.arange(QUERY_COUNT)

# For a batch of two sequences with 6 query heads.
DENSE_OPTIONS = {
    "full": {"causal": False},
    "causal": {"causal": True, "scale": 0.3, "sinks": randn(6, dtype=FP32, seed=7)},
    "window": {"causal": True, "window": 70, "softcap": 2.0, "key_end": torch.tensor([150, 99], dtype=torch.int32)},
    "short window": {"causal": True, "window": 5, "key_end": torch.tensor([140, 13])},
    "left padding": {"causal": True, "key_start": torch.tensor([-3, 131]), "sinks": randn(6, dtype=FP32, seed=7)},
    "no keys": {"causal": False, "key_start": torch.tensor([21, 200]), "key_end": torch.tensor([77, 150])},
    "per query": {  # with keys between the ranges, and queries whose range is empty
        "causal": False,
        "softcap": 3.0,
        "key_start": torch.stack([_QUERY * 4, _QUERY % 5 * 30]),
        "key_end": torch.stack([_QUERY * 4 + _QUERY % 4, _QUERY % 3 * 20 + 11]),
        "origin": torch.tensor([0, 5]),
    },
    "end per query": {"causal": False, "key_start": torch.tensor([9, 0]), "key_end": (_QUERY * 4).expand(2, -1)},
}


def make_dense_inputs(dtype, head_dim, value_dim):
    """q, k, v and d_out for `DENSE_OPTIONS`, each with other strides."""
    return (
        randn(2, QUERY_COUNT, 6, head_dim, dtype=dtype).transpose(1, 2),
        randn(2, 2, KEY_COUNT, head_dim, dtype=dtype, seed=1),
        randn(KEY_COUNT, 2, 2, value_dim, dtype=dtype, seed=2).permute(2, 1, 0, 3),
        randn(2, 6, QUERY_COUNT, value_dim, dtype=dtype, seed=3),
    )


def compute_gradients(function, q, k, v, d_out, names=None, **options):
    """The gradients of `names`, by name. The default is q, k, v and any sinks."""
    tensors = {"q": q, "k": k, "v": v} | options
    names = names or [name for name in ("q", "k", "v", "sinks") if name in tensors]
    leaves = {name: tensors[name].detach().requires_grad_() for name in names}
    gradients = torch.autograd.grad(function(**tensors | leaves), list(leaves.values()), d_out)
    return dict(zip(names, gradients, strict=True))


def compute_reference_gradients(q, k, v, d_out, **options):
    """The gradients of `attention`, by autograd in float64."""
    doubles = {name: options[name].cpu().double() for name in options.keys() & {"sinks"}}
    tensors = [tensor.cpu().double() for tensor in (q, k, v, d_out)]
    return compute_gradients(oracle.attention, *tensors, **options | doubles)


def assert_gradients_close(actual, expected, dtype):
    """The error of each head is within a few roundings to `dtype`, relative to the norm of its gradient."""
    tolerance = 4 * torch.finfo(dtype).eps + 2**-18
    for name, gradient in actual.items():
        error, reference = gradient.cpu().double() - expected[name], expected[name]
        assert gradient.shape == reference.shape, name
        dims = (-2, -1) if gradient.ndim == 4 else None
        assert (error.norm(dim=dims) <= tolerance * reference.norm(dim=dims)).all(), name


def fill_unused_with_nan(q, k, v, d_out, **options):
    """Copies with NaN in the keys that no query sees, and in the queries that see no key."""
    identity = torch.eye(k.shape[2]).expand(*k.shape[:2], -1, -1)
    visible = oracle.attention(torch.zeros_like(q), k, identity, **options)[:, :1].to(q.device) > 0
    unused_queries, unused_keys = ~visible.any(3)[..., None], ~visible.any(2)[..., None]
    masks = unused_queries, unused_keys, unused_keys, unused_queries
    return [tensor.clone().masked_fill_(mask, torch.nan) for tensor, mask in zip((q, k, v, d_out), masks, strict=True)]


def build_backward_problem(q, k, v, d_out, names=None, **options):
    """Run the forward pass, and return the backward pass's operands, with uninitialized outputs, and its problem.

    `cu_seqlens_q` selects `varlen_attention`.
    """
    calls = []

    def record_call(params, operands):
        operands = allocate_outputs(operands, BACKWARD_OPERATION.check(params, operands)[1])
        operands = operands._make(None if tensor is None else tensor.detach() for tensor in operands)
        calls.append((operands, make_backward_problem(params, operands, 16)))
        return [spec.allocate(q) for spec in BACKWARD_OPERATION.epilogue.check(params, operands)[1].values()]

    function = isonorm.varlen_attention if "cu_seqlens_q" in options else isonorm.attention
    with mock.patch.object(grad, "run_backward", record_call):
        compute_gradients(function, q, k, v, d_out, names, **options)
    return calls[0]
