"""Reusing a cached plan changes neither the result nor the set of accepted arguments."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

import isonorm
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP16, randn


def get_result_or_error_type(call):
    try:
        return call()
    except (TypeError, ValueError) as error:
        return type(error)


def run_attention(x, **options):
    return isonorm.attention(*[x[None, None]] * 3, **{"causal": True} | options)


@pytest.mark.parametrize(
    ("function", "option"),
    [
        *((lambda x, **options: isonorm.add_rms_norm(x, x, x[0], **options)[0], name) for name in ("eps", "round_sum")),
        (isonorm.rms_norm, "round_before_weight"),
        (lambda x, **options: isonorm.gated_rms_norm(x, x, **options), "gate_first"),
        *((run_attention, name) for name in ("causal", "window", "scale")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_cached_plan_accepts_the_same_values_as_a_first_call(monkeypatch, function, option):
    """Plans are looked up by equality, and all of these values equal 1."""
    x, ones = randn(4, 64), [True, 1, 1.0, np.True_, np.float32(1), Fraction(1), Decimal(1), 1 + 0j, torch.tensor(1)]
    for value in ones:
        monkeypatch.setattr(isonorm.runtime.plan_cache, "_plans", {})
        uncached = get_result_or_error_type(lambda: function(x, **{option: value}))  # noqa: B023
        expected = function(x, **{option: True})
        cached = get_result_or_error_type(lambda: function(x, **{option: value}))  # noqa: B023
        if torch.is_tensor(value):
            assert uncached is cached in (TypeError, ValueError)
        else:
            assert_bitwise_equal((uncached, cached), (expected, expected))


def test_similar_calls_get_distinct_plans(device):
    x, other = randn(8, 8, device=device), randn(8, 8, device=device, seed=1)
    calls = [
        lambda: isonorm.rms_norm(x, x),
        lambda: isonorm.rms_norm(x, other),
        lambda: isonorm.rms_norm(x, mod_shift=other),
        lambda: isonorm.rms_norm(x.T, other),
        lambda: isonorm.rms_norm(x, other.view(FP16).nan_to_num()),
        lambda: isonorm.rms_norm(x, other, eps=1.0),
        lambda: isonorm.rms_norm(x.view(4, 16), out_dtype=BF16),
    ]
    uncached_results = []
    for call in calls:
        isonorm.runtime.plan_cache._plans.clear()
        uncached_results.append(call())
    for call, expected in zip(calls * 2, uncached_results * 2, strict=True):
        assert_bitwise_equal(call(), expected)
