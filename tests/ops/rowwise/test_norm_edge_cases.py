"""Inputs that broke other libraries' norms, with options and sizes that the audit's probes do not cover."""

import pytest
import torch

import isonorm
from support import oracle
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP16, FP32, NORM_FUNCTIONS, as_tuple, make_norm_inputs, randn

NORMS = [isonorm.rms_norm, isonorm.layer_norm]


@pytest.fixture(params=[1, 2048], ids=["short", "repeated"])
def make_row(request, device):
    """Return a factory of rows: the reported values, alone or repeated to a realistic width."""
    return lambda values, dtype=BF16: torch.tensor(values, dtype=dtype, device=device).repeat(request.param)


@pytest.mark.parametrize("width", [128, 768, 5120])
@pytest.mark.parametrize("function", ["rms_norm", "add_layer_norm"])
def test_chunks_of_a_large_batch(device, function, width):
    norm, inputs = getattr(isonorm, function), make_norm_inputs(function, randn(2**23 // width, width, device=device))
    full_batch = as_tuple(norm(**inputs, out_dtype=FP32))
    for start, size in [(0, 1), (1, 7), (8, 255), (263, 256), (519, 1024)]:
        chunk = norm(**{name: tensor[start : start + size] for name, tensor in inputs.items()}, out_dtype=FP32)
        assert_bitwise_equal(chunk, tuple(tensor[start : start + size] for tensor in full_batch))


@pytest.mark.parametrize("shape", [(2, 4, 128), (2, 4096)])
@pytest.mark.parametrize("name", ["x", "residual", "gate", "weight", "mod_shift", "out", "residual_out"])
def test_stride_of_2_to_the_31_in_any_tensor(device, name, shape):
    names = ["x", "residual", "gate", "weight", "mod_shift", "out", "residual_out"]
    arguments = {name: randn(*shape, device=device, seed=seed) for seed, name in enumerate(names)}
    expected = tuple(map(torch.clone, isonorm.add_rms_norm(**arguments)))
    compact = arguments[name]
    arguments[name] = torch.empty_strided(shape, (2**31, *compact.stride()[1:]), dtype=BF16, device=device)
    arguments[name].copy_(torch.zeros_like(compact) if "out" in name else compact)
    assert_bitwise_equal(isonorm.add_rms_norm(**arguments), expected)


def test_column_stride_past_32_bits(device):
    x = randn(4, 3, device=device)
    strided = torch.empty_strided(x.shape, (1, 2**30 + 4), dtype=BF16, device=device).copy_(x)
    assert_bitwise_equal(isonorm.layer_norm(strided), isonorm.layer_norm(x))


def test_offset_past_32_bits_in_a_contiguous_tensor(device):
    x = torch.zeros(4194305, 512, dtype=FP16, device=device)
    x[-2:] = last_rows = randn(2, 512, dtype=FP16, device=device)
    isonorm.rms_norm(x, out=x)
    assert_bitwise_equal(x[-2:], isonorm.rms_norm(last_rows))
    assert not x[:2].any()


def test_offset_past_32_bits_in_a_slice_of_qkv(device):
    q = torch.empty(2, 139811, 15360, dtype=BF16, device=device)[..., :5120]
    if device.type == "cpu":
        q = q[:, ::13981]  # the same offsets, without touching gigabytes
    q[:, -1] = last_rows = randn(2, 5120, device=device)
    for norm in NORMS:
        assert_bitwise_equal(norm(q)[:, -1], norm(last_rows))


@pytest.mark.gpu
def test_row_count_past_32_bits():
    x = torch.tensor([-2.0, 3.0], dtype=FP16, device="cuda").view(2, 1, 1).expand(2, 2**31 + 5, 1)
    y = isonorm.rms_norm(x, eps=0.0)
    assert y.amin((1, 2)).tolist() == y.amax((1, 2)).tolist() == [-1, 1]


def test_more_rows_than_a_grid_dimension(device):
    x = randn(262141, 128, device=device)
    assert_bitwise_equal(isonorm.rms_norm(x), torch.cat([isonorm.rms_norm(part) for part in x.split(65535)]))


@pytest.mark.parametrize("tokens", [1, 19])
def test_packed_qkv_in_place(device, tokens):
    qkv, weight = randn(tokens, 6144, device=device), randn(32, 128, device=device)
    original = qkv.clone()
    q = qkv[:, :4096].view(tokens, 32, 128)
    expected = isonorm.rms_norm(q.contiguous(), weight)
    assert isonorm.rms_norm(q, weight, out=q) is q
    assert_bitwise_equal((q, qkv[:, 4096:]), (expected, original[:, 4096:]))


@pytest.mark.parametrize("norm", NORMS)
def test_transposed(device, norm):
    x = randn(1, 8, 4, device=device).transpose(1, 2)
    assert x.stride() == (32, 1, 4)
    assert_bitwise_equal(norm(x), norm(x.contiguous()))


@pytest.mark.parametrize("name", ["x", "weight", "out"])
def test_misaligned_after_an_aligned_call(device, name):
    arguments = {"x": randn(64, 4096, device=device), "weight": randn(4096, device=device, seed=1)}
    arguments["out"] = torch.zeros_like(arguments["x"])
    expected = isonorm.rms_norm(**arguments).clone()
    aligned = arguments[name].zero_() if name == "out" else arguments[name]
    for offset in (1, 4):
        arguments[name] = aligned.new_empty(aligned.numel() + offset)[offset:].view(aligned.shape).copy_(aligned)
        assert_bitwise_equal(isonorm.rms_norm(**arguments), expected)


@pytest.mark.parametrize("norm", NORMS)
def test_odd_width_writes_no_guard_element(device, norm):
    x = randn(7, 769, dtype=FP16, device=device)
    buffer = torch.full((9, 771), 7.0, dtype=FP16, device=device)
    y = norm(x, eps=1e-6, out=buffer[1:-1, 1:-1])
    expected = oracle.norm(x, subtract_mean=norm is isonorm.layer_norm, eps=1e-6)
    torch.testing.assert_close(y.cpu().double(), expected, rtol=2**-10, atol=2**-16)
    y.fill_(7.0)
    assert (buffer == 7).all()


@pytest.mark.parametrize("shape", [(0, 128), (2, 0, 128)])
@pytest.mark.parametrize("function", NORM_FUNCTIONS)
def test_empty_batch(device, function, shape):
    x = torch.empty(shape, dtype=BF16, device=device)
    for result in as_tuple(
        getattr(isonorm, function)(**make_norm_inputs(function, x), weight=randn(128, device=device))
    ):
        assert (result.shape, result.dtype, result.device) == (x.shape, BF16, x.device)


@pytest.mark.parametrize("eps", [1e-6, 1e-5])
@pytest.mark.parametrize("names", [(), ("weight", "bias"), ("mod_scale", "mod_shift")])
def test_nearly_constant_row(device, names, eps):
    x = torch.tensor([15.6875] * 2 + [15.75] * 5118, dtype=BF16, device=device)
    parameters = {name: randn(5120, device=device, seed=seed) for seed, name in enumerate(names)}
    y = isonorm.layer_norm(x, eps=eps, out_dtype=FP32, **parameters).cpu()
    torch.testing.assert_close(
        y.double(), oracle.norm(x, subtract_mean=True, eps=eps, **parameters), rtol=1e-5, atol=1e-6
    )
    if eps == 1e-6 and not names:
        assert y[[0, -1]].tolist() == pytest.approx([-39.3147, 0.015363], rel=3e-5)


def test_large_mean(make_row):
    y = isonorm.layer_norm(make_row([40000, 40001, 40002, 40003], FP32))
    torch.testing.assert_close(y, make_row([-1.34164, -0.44721, 0.44721, 1.34164], FP32), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("value", "dtype"), [(256, FP16), (1e20, BF16), (3.3e38, BF16), (3.4e38, FP32)])
def test_squares_that_overflow(make_row, value, dtype):
    torch.testing.assert_close(
        isonorm.rms_norm(make_row([value] * 2, dtype)), make_row([1, 1], dtype), rtol=2e-7, atol=0
    )


def test_float32_residual_exceeds_the_float16_range(make_row):
    y, h = isonorm.add_rms_norm(make_row([40000, 20000], FP16), make_row([40000, 20000], FP32))
    assert_bitwise_equal((y, h), (make_row([1.2649, 0.6325], FP16), make_row([80000, 40000], FP32)))


def test_float32_weight_is_not_downcast(make_row):
    weight = make_row([1, 1 + 2**-20], FP32)
    assert_bitwise_equal(isonorm.rms_norm(make_row([1, 1]), weight, eps=0.0, out_dtype=FP32), weight)
