"""`linear` matches float64, and is invariant to the batch, strides, alignment and thread count."""

import pytest
import torch

import isonorm
from isonorm import FP8, INT8, MXFP4, MXFP8, NVFP4, Quantized, linear, quantize
from support.assertions import assert_bitwise_equal, assert_thread_count_invariant
from support.linear_cases import (
    convert,
    values,
)
from support.tensors import BF16, DTYPES, E4M3, E5M2, FNUZ, FP16, FP32, randn

OPERAND_PAIRS = {
    "fp8": (FP8(), FP8()),
    "static": (FP8(dtype=E5M2, scale=0.001), FP8("tensor")),
    "blocks": (FP8(128, column_major=True), FP8((128, 128))),
    "groups": (FP8(32), FP8(256)),
    "fnuz": (FP8(16, FNUZ), FP8(dtype=FNUZ)),
    "int8": (INT8(), INT8()),
    "nvfp4": (NVFP4(300.0), NVFP4("tensor")),
    "mx": (MXFP8(swizzled=False), MXFP4()),
    "bf16": (BF16, BF16),
    "fp16": (FP16, FP16),
    "fp32": (FP32, FP32),
    "two dtypes": (BF16, FP16),
    "fp16 by blocks": (FP16, FP8((128, 128))),
    "bf16 by nvfp4": (BF16, NVFP4("tensor")),
}


def assert_matches_float64(y, x, weight, bias=0):
    """FP8 tensor cores round each product to about 14 bits of the running sum. All else is float32's error."""
    x, weight, uses_fp8_tensor_cores = values(x), values(weight), y.is_cuda and x.data.dtype in (E4M3, E5M2)
    expected = x @ weight.T + bias
    bound = (2**-11 if uses_fp8_tensor_cores else 2**-20) * (x.abs() @ weight.abs().T) + torch.finfo(
        y.dtype
    ).eps * expected.abs()
    assert ((y - expected).abs() <= bound).all()


def make_scaled_rows(row_count, width, device, seed):
    magnitudes = randn(row_count, 1, dtype=FP32, device=device, seed=seed + 10).exp()
    return (randn(row_count, width, dtype=FP32, device=device, seed=seed) * magnitudes).to(BF16)


@pytest.mark.parametrize("pair", OPERAND_PAIRS)
def test_matches_float64_and_is_batch_invariant(device, pair):
    x_scheme, weight_scheme = OPERAND_PAIRS[pair]
    column_count = 1928 if device.type == "cuda" else 328  # large enough that these batches select every tile size
    x, bias = make_scaled_rows(2100, 1280, device, 0), randn(column_count, dtype=FP16, device=device)
    weight, full_batch = convert(make_scaled_rows(column_count, 1280, device, 1), weight_scheme), convert(x, x_scheme)
    y = linear(full_batch, weight, bias, out_dtype=FP32)
    assert_matches_float64(y, full_batch, weight, bias)
    for start, size in [(0, 1), (2099, 1), (1, 7), (5, 16), (8, 17), (3, 64), (70, 200), (263, 500), (519, 1024)]:
        chunk = convert(x[start : start + size], x_scheme)
        assert_bitwise_equal(linear(chunk, weight, bias, out_dtype=FP32), y[start : start + size])


@pytest.mark.parametrize(
    ("pair", "k_size"),
    [("fp8", 1), ("fp8", 1077), ("fp8", 144), ("int8", 77), ("nvfp4", 48), ("bf16", 1), ("bf16", 4099), ("bf16", 72)],
)
def test_unaligned_k_and_n(device, pair, k_size):
    x_scheme, weight_scheme = OPERAND_PAIRS[pair]
    weight = convert(randn(1067, k_size, device=device), weight_scheme)
    x = randn(2000, k_size, device=device, seed=1)
    y = linear(convert(x, x_scheme), weight)
    assert y.dtype == BF16
    assert_matches_float64(y, convert(x, x_scheme), weight)
    assert_bitwise_equal(linear(convert(x[4], x_scheme), weight), y[4])


def test_stride_and_alignment_invariance_of_quantized_operands(device):
    x, weight = quantize(randn(3, 200, 256, device=device), FP8(64)), quantize(randn(1280, 256, device=device), FP8())
    bias = randn(1280, 2, device=device)[:, 0]

    def misalign(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    def reverse_strides(tensor):
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)

    expected = linear(x, weight, bias.clone(), out_dtype=FP32)
    for set_layout in (misalign, reverse_strides):
        operands = [Quantized(set_layout(operand.data), set_layout(operand.scale)) for operand in (x, weight)]
        assert_bitwise_equal(linear(*operands, bias, out_dtype=FP32), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_stride_and_alignment_invariance_of_tensors(device, dtype):
    x, weight = randn(3, 200, 257, dtype=dtype, device=device)[..., 1:], randn(256, 1280, dtype=dtype, device=device).T
    assert_bitwise_equal(linear(x, weight, out_dtype=FP32), linear(x.contiguous(), weight.contiguous(), out_dtype=FP32))
    assert_bitwise_equal(linear(x.transpose(0, 1), weight), linear(x, weight).transpose(0, 1))


@pytest.mark.parametrize(("x_exponent", "weight_exponent"), [(-130, 100), (100, -130), (-64, -64)])
def test_subnormal_operands_and_products_are_not_flushed(device, x_exponent, weight_exponent):
    x, weight = randn(9, 256, device=device), randn(12, 256, device=device, seed=1)
    x[5], weight[6] = 2.0**x_exponent, 2.0**weight_exponent
    y = linear(x, weight, out_dtype=FP32)
    assert y[5, 6] == 256 * 2.0 ** (x_exponent + weight_exponent)
    assert_matches_float64(y, x, weight)
    assert_bitwise_equal(torch.stack([linear(row, weight, out_dtype=FP32) for row in x]), y)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("column_count", "k_size"), [(512, 3584), (3584, 18944), (18944, 3584)])
def test_every_tile_size_is_bitwise_identical_on_large_weights(dtype, column_count, k_size):
    x, weight = (
        randn(row_count, k_size, dtype=dtype, device="cuda", seed=row_count) for row_count in (7311, column_count)
    )
    y = linear(x, weight, out_dtype=FP32)
    for row_count in (1, 32, 64, 200, 1024):
        assert_bitwise_equal(linear(x[-row_count:], weight, out_dtype=FP32), y[-row_count:])


def test_weight_with_fewer_rows_than_a_block(device):
    x, weight = (
        quantize(randn(row_count, 384, device=device), scheme)
        for row_count, scheme in zip((5, 40), OPERAND_PAIRS["blocks"], strict=True)
    )
    assert_matches_float64(linear(x, weight), x, weight)


@pytest.mark.parametrize("pair", ["fp8", "blocks", "bf16 by nvfp4"])
def test_a_row_of_extreme_magnitude_is_batch_invariant(device, pair):
    x_form, weight_form = OPERAND_PAIRS[pair]
    x, weight = randn(700, 1280, device=device), convert(randn(1928, 1280, device=device, seed=1) * 1e-3, weight_form)
    clean = linear(convert(x, x_form), weight, out_dtype=FP32)
    x[-1] *= 1e37
    y = linear(convert(x, x_form), weight, out_dtype=FP32)
    assert y.isfinite().all()
    assert_bitwise_equal(y[:-1], clean[:-1])
    for row_count in (1, 30, 200):
        assert_bitwise_equal(linear(convert(x[-row_count:], x_form), weight, out_dtype=FP32), y[-row_count:])


def test_int8_sums_do_not_overflow(device):
    x = quantize(torch.full((2, 2**18), -128.0, device=device), INT8(1.0))
    assert linear(x, x).tolist() == [[2.0**32] * 2] * 2


def test_long_fp8_sums_keep_small_terms(device):
    """Accumulating in the FP8 tensor cores alone would lose all the small terms."""
    row = torch.ones(1, 8192, device=device)
    row[0, 0] = 448
    x = quantize(row, FP8(scale=1.0))
    assert linear(x, x).item() == pytest.approx(448**2 + 8191, abs=128)


def test_nan_stays_in_its_row(device):
    x, weight = randn(40, 1280, device=device), quantize(randn(328, 1280, device=device), FP8())
    clean = linear(quantize(x, FP8()), weight)
    x[39, 0] = torch.nan
    contaminated = linear(quantize(x, FP8()), weight)
    assert_bitwise_equal(contaminated[:39], clean[:39])
    assert contaminated[39].isnan().all()


@pytest.mark.parametrize("form", [FP8(), BF16, FP32], ids=str)
def test_thread_count_invariance(form):
    x, weight = convert(randn(300, 1280), form), convert(randn(328, 1280, seed=1), form)
    assert_thread_count_invariant(lambda: linear(x, weight, out_dtype=FP32))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("x_scheme", "weight_scheme"),
    [(FP8("tensor"), FP8(scale=0.01)), (FP8(), FP8()), (FP8(pad_rows=70), FP8()), OPERAND_PAIRS["blocks"]],
    ids=["tensor", "row", "padded", "blocks"],
)
def test_scaled_mm_accepts_quantized_results(x_scheme, weight_scheme):
    x = isonorm.rms_norm(make_scaled_rows(64, 1024, "cuda", 0), randn(1024, device="cuda"), quant=x_scheme)
    weight = quantize(make_scaled_rows(512, 1024, "cuda", 1), weight_scheme)
    assert_matches_float64(
        torch._scaled_mm(x.data, weight.data.t(), x.scale, weight.scale.t(), out_dtype=BF16), x, weight
    )
