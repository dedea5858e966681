"""Conversion to every quantized format, on every 16-bit input and around every tie, against ml_dtypes."""

import numpy as np
import pytest
import torch

import isonorm
from support import quant_spec
from support.assertions import assert_quantize_matches_spec
from support.tensors import BF16, E4M3, E5M2, FNUZ, FP16, FP32

E2M1 = torch.float4_e2m1fn_x2


def make_all_values(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def list_magnitudes(quant_dtype):
    if quant_dtype == torch.int8:
        return torch.arange(130.0)
    values = np.arange(8 if quant_dtype == E2M1 else 128, dtype=np.uint8).view(quant_spec.CODE_DTYPES[quant_dtype])
    values = torch.from_numpy(values.astype(np.float32))
    return values[values.isfinite()]


def make_neighbors(points):
    """Return the float32 values within 2 ulps of `points`, with both signs, repeated to fill whole rows."""
    neighbors = (points.view(torch.int32)[:, None] + torch.arange(-2, 3, dtype=torch.int32)).clamp_min(0).view(FP32)
    return torch.cat([neighbors, -neighbors]).flatten().repeat(1024)[: 2**16]


def make_inputs(dtype, quant_dtype):
    if dtype != FP32:
        return make_all_values(dtype).view(-1, 256)
    values = list_magnitudes(quant_dtype)
    values = torch.cat([values, 2 * values[-1:] - values[-2]])  # the first value that overflows
    extremes = torch.tensor([1e-45, 2.0**-126, 3e38, torch.inf])
    return make_neighbors(torch.cat([values, (values[1:] + values[:-1]) / 2, extremes])).view(-1, 256)


def scatter_into_groups(values, group_size, fill_value):
    groups = torch.full((values.numel(), group_size), fill_value, dtype=values.dtype)
    indices = torch.arange(values.numel())
    groups[indices, indices % group_size] = values.flatten()
    return groups.view(-1, 1024)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize(
    ("quant_dtype", "maximum"), [(E4M3, None), (E4M3, 240), (E5M2, None), (FNUZ, None), (FNUZ, 224)]
)
def test_fp8(encoding_device, dtype, quant_dtype, maximum):
    assert_quantize_matches_spec(
        make_inputs(dtype, quant_dtype), "FP8", encoding_device, dtype=quant_dtype, scale=1.0, maximum=maximum
    )


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_int8(encoding_device, dtype):
    assert_quantize_matches_spec(make_inputs(dtype, torch.int8), "INT8", encoding_device, scale=1.0)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_e2m1(encoding_device, dtype):
    """In a group of sixes with a global scale of 448, a finite value is multiplied by exactly 1."""
    x = scatter_into_groups(make_inputs(dtype, E2M1), 16, 6.0)
    result = assert_quantize_matches_spec(x, "NVFP4", encoding_device, global_scale=448.0, swizzled=False)
    assert torch.equal(result.scale.float().cpu() == 448, x.view(-1, 64, 16).isfinite().all(-1))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_nvfp4_scale_of_every_amax(encoding_device, dtype):
    x = scatter_into_groups(make_inputs(dtype, E4M3), 16, 0.0)
    assert_quantize_matches_spec(x, "NVFP4", encoding_device, global_scale=6.0, swizzled=False)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize(("name", "max_value"), [("MXFP8", 448), ("MXFP4", 6)])
def test_power_of_two_scale_of_every_amax(encoding_device, dtype, name, max_value):
    thresholds = (max_value * torch.arange(-140.0, 126.0).double().exp2()).clamp_max(3e38).float()
    values = make_neighbors(thresholds) if dtype == FP32 else make_all_values(dtype)
    result = assert_quantize_matches_spec(scatter_into_groups(values, 32, 0.0), name, encoding_device, swizzled=False)
    finite = values.isfinite()
    scale, amax = result.scale.cpu().double().flatten()[finite], values.double().abs()[finite]
    assert (amax <= max_value * scale).all()
    assert ((amax > max_value * scale / 2) | (scale == 2.0**-126)).all()


@pytest.mark.parametrize("quant_dtype", [E4M3, E5M2, FNUZ, E2M1, torch.int8])
def test_every_code_is_decoded(device, quant_dtype):
    """Checks `dequantize`, and `linear` with a weight in another format."""
    data = torch.zeros(256, 32, dtype=torch.uint8)
    data[:, 0] = torch.arange(256)
    first_codes = data[:, 0].numpy() & (15 if quant_dtype == E2M1 else 255)
    expected = torch.from_numpy(first_codes.view(quant_spec.CODE_DTYPES.get(quant_dtype, np.int8)).astype(np.float32))
    x = isonorm.Quantized(data.to(device).view(quant_dtype), torch.ones((), device=device))
    torch.testing.assert_close(x.dequantize()[:, 0].cpu(), expected, rtol=0, atol=0, equal_nan=True)

    weight = isonorm.quantize(torch.eye(1, x.shape[-1], device=device), isonorm.MXFP4())
    y, finite = isonorm.linear(x, weight, out_dtype=FP32)[:, 0].cpu(), expected.isfinite()
    assert torch.equal(y[finite], expected[finite])
    assert not y[~finite].isfinite().any()
