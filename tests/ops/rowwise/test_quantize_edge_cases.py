"""Inputs that broke other libraries' quantizers, with the correct results."""

import pytest
import torch

import isonorm
from isonorm import FP8, INT8, MXFP4, MXFP8, NVFP4, Quantized, quantize
from support.assertions import assert_bitwise_equal, assert_quantize_matches_spec
from support.tensors import BF16, E4M3, E5M2, FNUZ, FP16, FP32, randn

DYNAMIC_SCHEMES = [
    FP8(),
    FP8("tensor"),
    FP8(128),
    FP8((128, 128)),
    INT8(),
    NVFP4("tensor"),
    NVFP4(100.0),
    MXFP8(),
    MXFP4(),
]


def test_more_rows_than_a_grid_dimension(device):
    x = randn(262141, 128, device=device)
    full_batch = quantize(x, FP8(128))
    for start in range(0, len(x), 65535):
        rows = slice(start, start + 65535)
        assert_bitwise_equal(quantize(x[rows], FP8(128)), (full_batch.data[rows], full_batch.scale[rows]))


@pytest.mark.parametrize("name", ["x", "data", "scale"])
def test_stride_of_2_to_the_31(device, name):
    x = randn(2, 4096, device=device)
    expected = quantize(x, FP8(128))
    tensors = {"x": x, "data": torch.empty_like(expected.data), "scale": torch.empty_like(expected.scale)}
    compact = tensors[name]
    tensors[name] = torch.empty_strided(compact.shape, (2**31, 1), dtype=compact.dtype, device=device).copy_(compact)
    result = quantize(tensors["x"], FP8(128), out=Quantized(tensors["data"], tensors["scale"]))
    assert_bitwise_equal(result, expected)
    assert_bitwise_equal(isonorm.linear(result, result), isonorm.linear(expected, expected))


def test_offset_past_32_bits(device):
    x = torch.zeros(4194305, 512, dtype=FP16, device=device)
    x[-1:] = last_row = randn(1, 512, dtype=FP16, device=device)
    result = quantize(x, FP8())
    assert_bitwise_equal((result.data[-1:], result.scale[-1:]), quantize(last_row, FP8()))


@pytest.mark.parametrize("width", [1076, 1368])
def test_odd_width_between_guard_bytes(device, width):
    x, buffer = randn(7, width, dtype=FP16), torch.full((7 * width + 6,), 0x55, dtype=torch.uint8, device=device)
    out = Quantized(buffer[3:-3].view(E4M3).view(7, width), torch.empty(7, 1, device=device))
    assert_bitwise_equal(quantize(x.to(device), FP8(), out=out), assert_quantize_matches_spec(x, "FP8", device))
    assert buffer[:3].tolist() == buffer[-3:].tolist() == [0x55] * 3


@pytest.mark.parametrize("quant", [*DYNAMIC_SCHEMES, FP8(scale=0.5), FP8(128, column_major=True)], ids=repr)
def test_empty_batch(device, quant):
    result = isonorm.rms_norm(torch.empty(0, 128, dtype=BF16, device=device), quant=quant)
    assert result.dequantize().shape == (0, 128)
    assert result.scale.float().isfinite().all()
    assert isonorm.linear(result, quantize(randn(5, 128, device=device), FP8())).shape == (0, 5)


@pytest.mark.parametrize("per", ["token", "tensor", 128])
def test_padding_to_17_rows(device, per):
    x = randn(18, 256, device=device)
    for row_count in range(19):
        out = quantize(x[:row_count], FP8(per, pad_rows=17))
        out.data.view(torch.uint8).fill_(0x7F)
        out.scale.fill_(torch.nan)
        padded, unpadded = quantize(x[:row_count], FP8(per, pad_rows=17), out=out), quantize(x[:row_count], FP8(per))
        assert padded.shape == (max(row_count, 17), 256)
        assert_bitwise_equal(
            (padded.data[:row_count], padded.dequantize()[:row_count]), (unpadded.data, unpadded.dequantize())
        )
        assert not padded.data[row_count:].view(torch.uint8).any()
        assert padded.scale.isfinite().all()


@pytest.mark.parametrize("repeat_count", [1, 2048])
def test_reported_values(device, repeat_count):
    def make_row(values, dtype):
        return torch.tensor(values, dtype=dtype, device=device).repeat(repeat_count)

    assert quantize(make_row([1.125], FP16), FP8(dtype=E5M2, scale=1.0)).data.float()[0] == 1
    for options, scale in [({}, 1), ({"dtype": FNUZ, "maximum": 224}, 2), ({"dtype": FNUZ}, 448 / 240)]:
        assert quantize(make_row([448, 1], BF16), FP8(**options)).scale.item() == pytest.approx(scale, rel=1e-7)

    padded = quantize(torch.stack([make_row([448, 224], BF16), make_row([torch.nan] * 2, BF16)]), FP8("tensor"))
    assert padded.scale.item() == 1
    assert padded.data.float()[0, :2].tolist() == [448, 224]
    assert padded.data.float()[1].isnan().all()


@pytest.mark.parametrize("quant", DYNAMIC_SCHEMES, ids=repr)
def test_zero_input_gives_zero_data_and_a_finite_scale(device, quant):
    result = quantize(torch.zeros(3, 256, dtype=BF16, device=device), quant)
    assert not result.data.view(torch.uint8).any()
    assert result.scale.float().isfinite().all()
    assert result.global_scale is None or result.global_scale.isfinite()
    assert not result.dequantize().any()


ROUNDING_UP_SCHEMES = [
    FP8(power_of_two=True),
    FP8(dtype=E5M2, power_of_two=True),
    FP8(dtype=FNUZ, maximum=224),
    FP8(scale=2.0**120),
    INT8(2.0**122),
    MXFP8(E5M2),
    MXFP8(scale_rounding="even"),
]


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("quant", [*DYNAMIC_SCHEMES, *ROUNDING_UP_SCHEMES], ids=repr)
def test_largest_finite_input_dequantizes_to_a_finite_value(device, quant, dtype):
    max_value = torch.finfo(dtype).max
    x = torch.tensor([max_value, -max_value], device=device).repeat(2, 64)
    result = quantize(x, quant)
    for out_dtype in (FP32, BF16, FP16):
        values = result.dequantize(out_dtype)
        assert values.dtype == out_dtype
        assert values.isfinite().all()
        if quant.encoding.per != "static":
            expected = x.clamp(torch.finfo(out_dtype).min, torch.finfo(out_dtype).max)
            torch.testing.assert_close(values.double(), expected.double(), rtol=2**-7, atol=0)


def test_dequantize_saturates_only_finite_data_and_scales(device):
    inf, nan, max_value = torch.inf, torch.nan, torch.finfo(FP32).max
    data = torch.tensor([4, -4, inf, -inf, nan, -0.0], device=device).to(E5M2).repeat(3, 1)
    scale = torch.tensor([[2.0**127], [inf], [nan]], device=device)
    expected = [[max_value, -max_value, inf, -inf, nan, -0.0], [inf, -inf, inf, -inf, nan, nan], [nan] * 6]
    assert_bitwise_equal(Quantized(data, scale).dequantize(), torch.tensor(expected, device=device))

    nvfp4 = quantize(torch.full((1, 16), 6.0, device=device), NVFP4(1.0))
    for global_scale, value in ((2.0**-126, max_value), (0.0, inf)):
        nvfp4.global_scale.fill_(global_scale)
        assert nvfp4.dequantize().tolist() == [[value] * 16]
    with pytest.raises(TypeError, match=r"dtype must be .*, got torch\.int8"):
        nvfp4.dequantize(torch.int8)


def test_swizzled_padding_is_written(device):
    data, scale = (torch.full((size,), 0x7F, dtype=torch.uint8, device=device) for size in (8, 512))
    out = Quantized(data.view(torch.float4_e2m1fn_x2)[None], scale.view(E4M3))
    quantize(torch.full((1, 16), 6.0, device=device), NVFP4(1.0), out=out)
    assert scale.tolist() == [0x38] + [0] * 511
    assert out.dequantize().tolist() == [[6.0] * 16]


@pytest.mark.parametrize("swizzled", [True, False])
@pytest.mark.parametrize(
    "make_scheme", [MXFP4, MXFP8, lambda swizzled: NVFP4(1.0, swizzled=swizzled)], ids=["mx4", "mx8", "nv"]
)
def test_distinct_scales_round_trip(device, make_scheme, swizzled):
    """Equal scales would hide a wrong layout. Two seeds distinguish each index from nearly every other."""
    quant = make_scheme(swizzled=swizzled)
    for seed in range(2):
        exponents = torch.randint(-6, 8, (2, 150, 7), generator=torch.Generator().manual_seed(seed))
        x = (6.0 * exponents.float().exp2()).repeat_interleave(quant.encoding.group, -1).to(device)
        assert torch.equal(quantize(x, quant).dequantize(), x)


def test_column_major_scales_have_deepgemm_strides(device):
    assert quantize(randn(5, 512, device=device), FP8(128, column_major=True)).scale.stride() == (1, 8)
    assert quantize(randn(2, 3, 512, device=device), FP8(128, column_major=True)).scale.stride() == (3, 1, 8)


def test_result_holds_a_copy_of_the_static_scale(device):
    x, scale = randn(4, 64, device=device), torch.tensor([0.5], device=device)
    result = quantize(x, FP8(scale=scale))
    before = result.dequantize()
    scale *= 4
    assert_bitwise_equal(result.dequantize(), before)
    assert_bitwise_equal(
        quantize(x, FP8(scale=scale), out=Quantized(result.data, scale)), quantize(x, FP8(scale=scale))
    )
    quantize(x[:0], FP8(scale=scale), out=Quantized(result.data[:0], scale))
    assert scale.item() == 2


def test_stacked_experts_are_quantized_independently(device):
    experts = randn(3, 256, 256, device=device) * torch.tensor([1, 9, 0.1], device=device, dtype=BF16)[:, None, None]
    stacked = quantize(experts, FP8((128, 128)))
    for index, expert in enumerate(experts):
        expected = quantize(expert, FP8((128, 128)))
        assert_bitwise_equal(
            (stacked.scale[index], stacked.dequantize()[index]), (expected.scale, expected.dequantize())
        )
