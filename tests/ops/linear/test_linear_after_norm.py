"""End-to-end accuracy of a norm that quantizes its result, followed by `linear`."""

import math

import pytest
import torch.nn.functional as F

import isonorm
from isonorm import NVFP4, linear, quantize
from support import oracle
from support.tensors import randn


def assert_close_in_direction_and_magnitude(y, expected):
    """Write y = a * exact + e, with e orthogonal to it. Then |y| / |exact| = a / cosine, and 1 / cosine < 1.021.

    In a random row, rounding to nearest averages out, so a is within 1% of 1. The first row has nearly all its
    weight in two values of one block. The scale's rounding moves the larger by up to 1/16. The other moves most
    if it falls on the tie at 5, between the values 4 and 6. Together they change the magnitude by up to 1/8.
    """
    y, min_cosine = y.double().cpu(), 0.98
    ratio = y.norm(dim=-1) / expected.norm(dim=-1)
    assert y.isfinite().all()
    assert (F.cosine_similarity(y, expected, -1) > min_cosine).all()
    assert 7 / 8 < ratio[0] < 9 / 8 / min_cosine, "wrong magnitude"
    assert ((ratio[1:] > 0.99) & (ratio[1:] < 1.01 / min_cosine)).all(), "wrong magnitude"


@pytest.mark.parametrize("eps", [1e-6, 1e-5])
@pytest.mark.parametrize(
    "names", [(), ("weight", "bias"), ("mod_scale", "mod_shift")], ids=["plain", "affine", "modulated"]
)
def test_adaptive_layer_norm_into_nvfp4_into_linear(device, names, eps):
    x = randn(9, 5120)
    x[0], x[0, :2] = 15.75, 15.6875
    parameters = {name: randn(5120, seed=seed + 1) * 0.2 + (name == "weight") for seed, name in enumerate(names)}
    matrix = randn(1024, 5120, seed=5) / math.sqrt(5120)
    expected = oracle.norm(x, subtract_mean=True, eps=eps, **parameters) @ matrix.double().T

    on_device = {name: tensor.to(device) for name, tensor in parameters.items()}
    y, weight = (
        isonorm.layer_norm(x.to(device), eps=eps, **on_device, quant=NVFP4("tensor")),
        quantize(matrix.to(device), NVFP4("tensor")),
    )
    assert_close_in_direction_and_magnitude(linear(y, weight), expected)
    y.global_scale /= 2
    with pytest.raises(AssertionError, match="wrong magnitude"):
        assert_close_in_direction_and_magnitude(linear(y, weight), expected)
