"""`isonorm.nn`."""

import pytest
import torch
from torch import nn

import isonorm
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP32, randn


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("RMSNorm", 64, {}),
        ("RMSNorm", (4, 64), {"eps": 1e-3}),
        ("RMSNorm", 64, {"elementwise_affine": False}),
        ("LayerNorm", 64, {}),
        ("LayerNorm", (4, 64), {"bias": False}),
    ],
)
def test_modules_match_torch_nn(device, name, shape, options):
    reference = getattr(nn, name)(shape, **options, device=device)
    for seed, parameter in enumerate(reference.parameters()):
        parameter.data.copy_(randn(*parameter.shape, dtype=FP32, seed=seed + 1))
    module = getattr(isonorm.nn, name)(shape, **options, device=device)
    module.load_state_dict(reference.state_dict())
    x = 1e-3 * randn(3, 4, 64, dtype=FP32, device=device)  # small enough to show eps
    torch.testing.assert_close(module(x), reference(x))
    with pytest.raises(ValueError, match="must end in normalized_shape"):
        module(x[..., :32])


def test_default_eps_matches_torch_nn_in_16_bits(device):
    x = torch.full((2, 64), 1e-3, dtype=BF16, device=device)
    options = {"device": device, "dtype": BF16}
    assert_bitwise_equal(isonorm.nn.RMSNorm(64, **options)(x), nn.RMSNorm(64, **options)(x))
