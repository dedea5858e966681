"""Invalid calls raise a clear error before any write, with or without a cached plan."""

import itertools

import numpy as np
import pytest
import torch

import isonorm
from support.assertions import assert_bitwise_equal
from support.tensors import FP16, FP32, randn

INVALID_ARGUMENTS = [
    ("x", lambda x: x.tolist(), TypeError, "x must be a tensor, got list"),
    ("x", lambda x: np.ones((4, 64)), TypeError, "x must be a tensor, got ndarray"),
    ("x", lambda x: x.double(), TypeError, "x must have dtype float32, bfloat16 or float16, got torch.float64"),
    ("x", lambda x: x.to_sparse(), TypeError, "x must be a strided tensor, got torch.sparse_coo"),
    ("x", lambda x: x.to("meta"), ValueError, r"residual must be on the device of x \(meta\), got"),
    ("x", lambda x: x[0, 0], ValueError, r"x must have a last dimension .*, got shape \(\)"),
    ("x", lambda x: x[:, :0], ValueError, "last dimension from 1 to 1048576"),
    ("x", lambda x: x[:, :1].expand(4, 2**20 + 1), ValueError, "last dimension from 1 to 1048576"),
    ("residual", lambda x: None, TypeError, "residual must be a tensor, got NoneType"),
    ("residual", lambda x: x[:1], ValueError, r"residual must have the shape of x, \(4, 64\), got \(1, 64\)"),
    ("weight", lambda x: 1e-6, TypeError, "weight must be a tensor, got float"),
    ("weight", lambda x: x[0, :63], ValueError, r"weight must broadcast .*, got \(63,\)"),
    ("weight", lambda x: x[0].int(), TypeError, "weight must have dtype .*, got torch.int32"),
    ("weight", lambda x: x[0].to("meta"), ValueError, "weight must be on the device of x .*, got meta"),
    ("weight", lambda x: None, ValueError, "weight_offset must be 0 when weight is None, got 1.0"),
    ("bias", lambda x: x[0].double(), TypeError, "bias must have dtype .*, got torch.float64"),
    ("gate", lambda x: x[None], ValueError, r"gate must broadcast .*, got \(1, 4, 64\)"),
    ("mod_scale", lambda x: x[:2], ValueError, r"mod_scale must broadcast .*, got \(2, 64\)"),
    ("mod_shift", lambda x: x.T, ValueError, r"mod_shift must broadcast .*, got \(64, 4\)"),
    ("eps", lambda x: -1e-6, ValueError, "eps must be from 0 .*, got -1e-06"),
    ("eps", lambda x: float("nan"), ValueError, "eps must be .*, got nan"),
    ("eps", lambda x: 1e39, ValueError, r"eps must be .*, got 1e\+39"),
    ("eps", lambda x: 10**400, ValueError, "eps must be .*, got 1000"),
    ("eps", lambda x: x[0], TypeError, "eps must be a number, got Tensor"),
    ("eps", lambda x: [1e-6], TypeError, "eps must be a number, got list"),
    ("weight_offset", lambda x: float("inf"), ValueError, "weight_offset must be .*, got inf"),
    ("round_before_weight", lambda x: "llama", TypeError, "round_before_weight must be .*, got 'llama'"),
    ("out_dtype", lambda x: torch.int8, TypeError, "out_dtype must be .*, got torch.int8"),
    ("out", lambda x: x.float(), TypeError, "out must have dtype torch.bfloat16, got torch.float32"),
    ("out", lambda x: x.clone().view(2, 128), ValueError, r"out must have the shape of x, .*, got \(2, 128\)"),
    ("out", lambda x: x[:1].clone().expand(4, 64), ValueError, "out must not overlap itself"),
    ("out", lambda x: x.clone().as_strided((4, 64), (63, 1)), ValueError, "out must not overlap itself"),
    (
        "residual_out",
        lambda x: x.half(),
        TypeError,
        "residual_out must have the dtype of residual, .*, got torch.float16",
    ),
]


@pytest.mark.parametrize(
    ("name", "make_value", "error", "message"), INVALID_ARGUMENTS, ids=[row[3] for row in INVALID_ARGUMENTS]
)
def test_invalid_argument_raises_with_a_cached_plan(device, name, make_value, error, message):
    x = randn(4, 64, device=device)
    outputs = {"out": torch.empty_like(x), "residual_out": torch.empty_like(x)}
    valid_arguments = {"x": x, "residual": x + 1, "weight": x[0] + 2, "weight_offset": 1.0, **outputs}
    isonorm.add_layer_norm(**valid_arguments)
    for output in outputs.values():
        output.zero_()
    with pytest.raises(error, match=message):
        isonorm.add_layer_norm(**valid_arguments | {name: make_value(x)})
    assert not any(output.any() for output in outputs.values())


def test_overlap_is_checked_on_every_call(device):
    buffer = randn(12, 64, device=device)
    before = buffer.clone()
    isonorm.rms_norm(buffer[:4], out=torch.empty_like(buffer[:4]))
    for start in (1, 3):
        with pytest.raises(ValueError, match="out overlaps x"):
            isonorm.rms_norm(buffer[:4], out=buffer[start : start + 4])
    with pytest.raises(ValueError, match="out overlaps weight"):
        isonorm.rms_norm(buffer[:4], buffer[7], out=buffer[4:8])
    with pytest.raises(ValueError, match="out overlaps mod_scale"):
        isonorm.rms_norm(buffer[:4], mod_scale=buffer[4:8], out=buffer[4:8])
    with pytest.raises(ValueError, match="residual_out overlaps out"):
        isonorm.add_rms_norm(buffer[:4], buffer[4:8], out=buffer[8:], residual_out=buffer[8:])
    with pytest.raises(ValueError, match="out overlaps x"):
        isonorm.rms_norm(buffer[:8, :8], out=buffer[:8, :8].T)
    with pytest.raises(ValueError, match="out overlaps x"):
        isonorm.rms_norm(buffer[:4], out_dtype=FP32, out=buffer[:8].view(FP32).view(4, 64))
    assert_bitwise_equal(buffer, before)


def test_interleaved_views_raise_only_if_they_overlap():
    indices = torch.arange(64)
    for x_stride, out_strides, offset in itertools.product(
        [4, 8, 9], [(8, 1), (2, 3), (3, 2), (1, 6), (4, 2)], range(1, 10)
    ):
        buffer = randn(64, dtype=FP16)
        read, written = indices.as_strided((3, 3), (x_stride, 1)), indices.as_strided((3, 3), out_strides, offset)
        x, out = (buffer.as_strided((3, 3), view.stride(), view.storage_offset()) for view in (read, written))
        if torch.isin(written.flatten(), read.flatten()).any() or written.unique().numel() < 9:
            with pytest.raises(ValueError, match=r"overlaps|overlap itself"):
                isonorm.rms_norm(x, out=out)
        else:
            assert_bitwise_equal(isonorm.rms_norm(x, out=out), isonorm.rms_norm(x))


@pytest.mark.parametrize("eps", [1e-50, 1e-45, 1e-42, 5e-324])
def test_eps_that_float32_cannot_represent_raises(eps):
    with pytest.raises(ValueError, match="eps must be 0 or at least 1e-40"):
        isonorm.rms_norm(randn(4, 64), eps=eps)


@pytest.mark.parametrize("eps", [1e-40, 2.0**-149])
def test_subnormal_eps_is_applied(device, eps):
    x = torch.full((2, 64), eps**0.5, device=device)
    torch.testing.assert_close(isonorm.rms_norm(x, eps=eps), torch.full_like(x, 0.5**0.5), rtol=2**-16, atol=0)


@pytest.mark.parametrize("has_plan", [False, True])
@pytest.mark.parametrize("offset", [0, 4096])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("weight", lambda x, freed: isonorm.linear(x, freed)),
        ("x", lambda x, freed: isonorm.rms_norm(freed)),
        ("out", lambda x, freed: isonorm.rms_norm(x, out=freed)),
        ("v", lambda x, freed: isonorm.attention(x[None, None], x[None, None], freed, causal=True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensor_with_freed_storage_raises(monkeypatch, device, name, call, offset, has_plan):
    monkeypatch.setattr(isonorm.runtime.plan_cache, "_plans", {})
    x, flat = randn(4, 64, device=device), randn(offset + 256, device=device)
    view = flat[offset:].view((1, 1, 4, 64) if name == "v" else (4, 64))
    if has_plan:
        call(x, view)
    flat.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"{name} needs {2 * (offset + 256)} bytes of storage, got 0"):
        call(x, view)
