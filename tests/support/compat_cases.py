"""Inputs for the shims in `isonorm.compat`, and expected results computed from the specs alone."""

import torch

from support import quant_spec, spec
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP32, randn

ROWS, WIDTH, EPS = 6, 256, 1e-5


def make_inputs(device, shape=(ROWS, WIDTH)):
    """Return x, a residual and a weight. In x and the residual, row 1 is zero and row 2 is about 1e-14."""
    x, residual = (randn(*shape, seed=seed) for seed in range(2))
    for tensor in (x, residual):
        tensor.view(-1, shape[-1])[1:3] *= torch.tensor([[0], [1e-14]])
    return x.to(device), residual.to(device), randn(shape[-1], seed=2).to(device)


def compute_rms_norm(x, weight, residual=None, **options):
    """Return y, or (y, h) with a residual."""
    if residual is None:
        return spec.evaluate("rms_norm", x, weight=weight, eps=EPS, **options)
    return spec.evaluate("add_rms_norm", x, residual=residual, weight=weight, eps=EPS, **options)


def compute_unrounded_rms_norm(x, weight, residual=None, **options):
    return compute_rms_norm(x, weight, residual, round_sum=False, out_dtype=FP32, **options)


def make_poisoned_buffer(*shape, device, dtype=BF16):
    """Return a buffer filled with 0x7F bytes, so that unwritten bytes are detectable."""
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), 0x7F, dtype=torch.uint8, device=device).view(dtype)


def assert_quantized_equal(outputs, y, scheme_name, **options):
    """Compare the quantized data, and the scales if `outputs` has them, ignoring shape and one-byte dtype."""
    for output, expected in zip(outputs, quant_spec.quantize(y, scheme_name, **options), strict=False):
        assert_bitwise_equal(
            (output.view(torch.uint8) if output.itemsize == 1 else output).reshape(expected.shape), expected
        )


def get_shapes_and_dtypes(*tensors):
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
