"""Assertions that several test modules share."""

import torch

import isonorm
from isonorm.audit.bits import count_differing_rows, flatten_tensors
from support import oracle, quant_spec, spec
from support.tensors import get_stored_tensors, make_scheme, move_arguments


def assert_bitwise_equal(actual, expected):
    for actual_tensor, expected_tensor in zip(flatten_tensors(actual), flatten_tensors(expected), strict=True):
        assert (actual_tensor.shape, actual_tensor.dtype) == (expected_tensor.shape, expected_tensor.dtype)
        assert count_differing_rows(actual_tensor, expected_tensor) == 0


def assert_thread_count_invariant(call):
    expected, original_thread_count = call(), torch.get_num_threads()
    try:
        for thread_count in (1, 5):
            torch.set_num_threads(thread_count)
            assert_bitwise_equal(call(), expected)
    finally:
        torch.set_num_threads(original_thread_count)


def assert_attention_close(y, q, k, v, **options):
    """The tolerance covers rounding the result, and on a GPU the softmax weights, to y's dtype, and float32 scores."""
    expected, magnitude = (oracle.attention(q, k, values, **options) for values in (v, v.abs()))
    assert ((y.cpu() - expected).abs() <= (torch.finfo(y.dtype).eps + 2**-18) * magnitude).all()


def assert_matches_spec(function, device, **arguments):
    assert_bitwise_equal(
        getattr(isonorm, function)(**move_arguments(device, arguments)), spec.evaluate(function, **arguments)
    )


def assert_quantize_matches_spec(x, name, device, /, **options):
    result = isonorm.quantize(x.to(device), make_scheme(name, device, **options))
    assert_bitwise_equal(get_stored_tensors(result), quant_spec.quantize(x, name, **options))
    return result
