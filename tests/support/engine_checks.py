"""Checks shared by the vLLM and SGLang plugin tests."""

import os
import subprocess
import sys

from isonorm import Quantized
from support import quant_spec, spec
from support.assertions import assert_bitwise_equal
from support.tensors import get_stored_tensors, randn

WIDTH, EPS, TOKENS = 256, 1e-6, [1, 16, 17]


def assert_decoder_layer_matches(first_norm, quantize, second_norm, token_count, device, scheme, **rounding):
    """Check a norm, FP8 quantization before and after attention, and the residual norm. Negation replaces attention."""
    x, weight = randn(token_count, WIDTH, device=device), randn(WIDTH, device=device, seed=1)
    for norm in (first_norm, second_norm):
        norm.weight.data = weight.clone()
    expected = spec.evaluate("rms_norm", x, weight=weight, **rounding)
    y = first_norm(x)
    assert_bitwise_equal(y, expected)
    for values in (y, -y):
        assert_bitwise_equal(
            get_stored_tensors(Quantized(*quantize(values))), quant_spec.quantize(values, "FP8", **scheme)
        )
    expected = spec.evaluate("add_rms_norm", -y, residual=x, weight=weight, round_sum=False, **rounding)
    assert_bitwise_equal(second_norm(-y, x), expected)


def run_with_plugin_disabled(environment_variable, program):
    environment = {name: value for name, value in os.environ.items() if name != environment_variable}
    return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).split()[-1]
