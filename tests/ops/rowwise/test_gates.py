"""Gated RMSNorm, gated residuals, and the biases of the gate and the modulation."""

import functools

import pytest
import torch
from transformers.models.mamba2.modeling_mamba2 import Mamba2RMSNormGated
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

import isonorm
from isonorm import FP8, gated_add, gated_rms_norm
from isonorm.audit.inputs import make_edge_case_rows
from support import spec
from support.assertions import assert_bitwise_equal, assert_matches_spec
from support.tensors import BF16, FP16, FP32, randn


@pytest.mark.parametrize(
    ("width", "dtype", "inner_dtype"), [(128, BF16, None), (1000, FP16, FP32), (40000, BF16, None)]
)
@pytest.mark.parametrize("gate_first", [False, True])
def test_gated_norm_equals_unfused_calls(device, gate_first, width, dtype, inner_dtype):
    x, gate, weight = (
        make_edge_case_rows((16, width), dtype, 0),
        4 * randn(16, width, dtype=dtype),
        randn(width, dtype=FP32),
    )
    norm_options = {"weight": weight, "weight_offset": 1.0, "round_before_weight": dtype}
    if gate_first:
        inner = spec.apply_activation("silu_mul", gate, x, out_dtype=inner_dtype)
        expected = spec.evaluate("rms_norm", inner, **norm_options, out_dtype=dtype)
    else:
        expected = spec.apply_activation(
            "silu_mul", gate, spec.evaluate("rms_norm", x, **norm_options, out_dtype=inner_dtype)
        )
    x, gate = x.to(device), gate.to(device)
    options = norm_options | {"weight": weight.to(device), "gate_first": gate_first, "inner_dtype": inner_dtype}
    assert_bitwise_equal(gated_rms_norm(x, gate, **options), expected)
    assert_bitwise_equal(gated_rms_norm(x, gate, **options, quant=FP8()), isonorm.quantize(expected, FP8()))
    assert_bitwise_equal(gated_rms_norm(x, gate, **options, out=gate), expected)


@pytest.mark.parametrize(
    ("module_class", "options"),
    [
        (Qwen3NextRMSNormGated, {"round_before_weight": True}),
        (
            functools.partial(Mamba2RMSNormGated, group_size=128),
            {"gate_first": True, "inner_dtype": FP32, "round_before_weight": True},
        ),
    ],
)
def test_documented_options_match_the_models_rounding(module_class, options):
    """A different reduction order changes a few results. A different rounding point changes a fifth or more."""
    module, x, gate = module_class(128).to(BF16).requires_grad_(False), randn(64, 128), randn(64, 128, seed=1)
    module.weight.copy_(randn(128, seed=2))
    assert (gated_rms_norm(x, gate, module.weight, **options) != module(x, gate)).float().mean() < 0.005


@pytest.mark.parametrize("width", [100, 3072, 33001])
def test_biases_are_added_to_per_token_modulation(device, width):
    names = ("gate", "mod_scale", "mod_shift")
    tensors = dict(zip(names, randn(2, 8, 3, width).unbind(2), strict=True))
    tensors |= dict(zip((f"{name}_bias" for name in names), randn(3, width, dtype=FP32, seed=1), strict=True))
    x, residual = randn(2, 8, width, seed=2), make_edge_case_rows((2, 8, width), BF16, 0)
    assert_matches_spec("add_layer_norm", device, x=x, residual=residual, **tensors)

    _, h = spec.evaluate("add_layer_norm", x, residual=residual, **tensors)
    x, residual, gate, bias = (tensor.to(device) for tensor in (x, residual, tensors["gate"], tensors["gate_bias"]))
    assert_bitwise_equal(gated_add(x, residual, None), x + residual)
    assert_bitwise_equal(gated_add(x, residual, gate, gate_bias=bias), h)
    assert gated_add(x, residual, gate, gate_bias=bias, out=residual) is residual
    assert_bitwise_equal(residual, h)


INVALID_CALLS = [
    (lambda x: gated_rms_norm(x, x[0]), ValueError, r"gate must have the shape of x, .*, got \(64,\)"),
    (lambda x: gated_rms_norm(x, None), TypeError, "gate must be a tensor, got NoneType"),
    (lambda x: gated_rms_norm(x, x, gate_first="yes"), TypeError, "gate_first must be .*, got 'yes'"),
    (lambda x: gated_rms_norm(x, x, inner_dtype=torch.int8), TypeError, "inner_dtype must be .*, got torch.int8"),
    (lambda x: isonorm.rms_norm(x, mod_scale_bias=x), ValueError, "mod_scale_bias requires mod_scale"),
    (
        lambda x: gated_add(x, x, x, out=x.float()),
        TypeError,
        "^out must have the dtype of residual, .*, got torch.float32",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), INVALID_CALLS, ids=[row[2] for row in INVALID_CALLS])
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(4, 64))
