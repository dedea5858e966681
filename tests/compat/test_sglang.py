from types import SimpleNamespace

import pytest
import torch

import isonorm
from isonorm import FP8
from isonorm.compat import sglang
from support.assertions import assert_bitwise_equal
from support.compat_cases import (
    EPS,
    ROWS,
    WIDTH,
    assert_quantized_equal,
    compute_rms_norm,
    compute_unrounded_rms_norm,
    get_shapes_and_dtypes,
    make_inputs,
)
from support.tensors import BF16, E4M3, FP16, FP32, randn


def make_layer(weight, **options):
    norm = sglang.RMSNorm(WIDTH, EPS, weight_dtype=weight.dtype, **options).to(weight.device)
    norm.load_state_dict({"weight": weight})
    return norm


@pytest.mark.parametrize("cast", [False, True])
def test_layer_works_in_place_only_where_sglang_does(device, cast):
    x, residual, weight = make_inputs(device)
    norm = make_layer(weight, cast_x_before_out_mul=cast)
    expected = compute_rms_norm(x, weight, round_before_weight=cast)
    assert_bitwise_equal(norm(x), expected)
    expected = compute_rms_norm(x, weight, residual, round_sum=False, round_before_weight=cast)
    assert_bitwise_equal(norm(x, residual), expected)
    with torch.no_grad():
        assert_bitwise_equal(norm(x, residual), expected)
    assert_bitwise_equal((x, residual), expected if device.type == "cuda" else make_inputs(device)[:2])


@torch.no_grad()
def test_dtypes_and_post_residual_addition(device):
    x, residual, weight = make_inputs(device)
    addition = residual.flip(-1)
    expected = compute_rms_norm(x, weight, residual + addition, round_sum=False)
    assert_bitwise_equal(make_layer(weight)(x.clone(), residual, addition), expected)
    expected = compute_rms_norm(x, weight, residual.float() + addition, out_dtype=FP16)
    assert_bitwise_equal(
        make_layer(weight, fp32_residual=True, override_orig_dtype=FP16)(x, residual, addition), expected
    )
    y, h = compute_rms_norm(x, weight, residual.float(), out_dtype=FP16)
    assert_bitwise_equal(make_layer(weight, override_orig_dtype=FP16)(x, residual), (y, h.to(FP16)))
    assert_bitwise_equal(sglang.RMSNorm(WIDTH, EPS, has_weight=False)(x), isonorm.rms_norm(x, eps=EPS))


@pytest.mark.parametrize("block_quant", [False, True])
@torch.no_grad()
def test_cuda_path_quantizes_for_a_linear_layer_with_a_static_scale(device, block_quant):
    (x, residual, weight), scale = make_inputs(device), torch.tensor([0.3], device=device)
    method = type("Fp8LinearMethod", (), {"block_quant": block_quant})()
    norm, (y, h) = make_layer(weight), compute_unrounded_rms_norm(x, weight, residual)
    norm.fuse_input_quant(SimpleNamespace(input_scale=scale, quant_method=method))
    result, _ = sglang.apply_rms_norm(norm, x, residual, None, None, is_cuda_path=True)
    assert_bitwise_equal(residual, h)
    if block_quant:
        assert_bitwise_equal((result, x), (y.to(BF16),) * 2)
    else:
        assert (result[1] is scale, result[2]) == (True, BF16)
        assert_quantized_equal(result[:1], y, "FP8", scale=0.3)


@pytest.mark.parametrize("rows", [1, 16, 17, 18])
def test_padding_to_17_tokens(device, rows):
    x, scale = randn(rows, WIDTH, device=device), torch.tensor([0.3], device=device)
    for static_scale, per_token, options in (
        (None, True, {}),
        (None, False, {"per": "tensor"}),
        (scale, True, {"scale": 0.3}),
    ):
        outputs = sglang.scaled_fp8_quant(x, static_scale, 17, per_token)
        padded_row_count = max(rows, 17)
        assert get_shapes_and_dtypes(*outputs) == [
            ((padded_row_count, WIDTH), E4M3),
            ((1,) if options else (padded_row_count, 1), FP32),
        ]
        assert_quantized_equal(outputs, x, "FP8", pad_rows=17, **options)


@pytest.mark.parametrize("repeat", [False, True])
def test_static_quantizer(device, repeat):
    x, scale = make_inputs(device, (2, 3, WIDTH))[0], torch.tensor([0.3], device=device)
    quantized_data, scales = sglang.static_quant_fp8(x, scale, repeat)
    assert_quantized_equal([quantized_data], x, "FP8", scale=0.3)
    assert_bitwise_equal(scales, scale.repeat(ROWS, 1) if repeat else scale)


@pytest.mark.parametrize("weight_per", ["token", "tensor"])
def test_fp8_linear(device, weight_per):
    x, bias = make_inputs(device, (2, 3, WIDTH))[0], randn(WIDTH, device=device)
    quantized_weight = isonorm.quantize(randn(WIDTH, WIDTH, device=device), FP8(weight_per))
    scale = bias[0].float().abs()
    weights = (quantized_weight.data.t(), quantized_weight.scale.flatten())
    for quant, options in [
        (FP8(), {}),
        (FP8(), {"compressed_tensor_quant": True, "use_per_token_if_dynamic": True, "pad_output": True}),
        (FP8("tensor"), {"compressed_tensor_quant": True}),
        (FP8(amax_bound=scale), {"input_scale_ub": scale}),
        (FP8(scale=scale), {"input_scale": scale}),
    ]:
        quantized_data = isonorm.quantize(x, quant)
        expected = isonorm.linear(quantized_data, quantized_weight, bias)
        assert_bitwise_equal(sglang.apply_fp8_linear(x, *weights, bias=bias, **options), expected)
        assert_bitwise_equal(
            sglang.apply_fp8_linear(quantized_data.data, *weights, quantized_data.scale.flatten(), bias=bias), expected
        )


def test_fp8_linear_rejects_a_weight_that_aiter_shuffled():
    weight = isonorm.quantize(randn(WIDTH, WIDTH), FP8())
    weight.data.is_shuffled = True
    with pytest.raises(NotImplementedError, match="unshuffled layout"):
        sglang.apply_fp8_linear(randn(ROWS, WIDTH), weight.data, weight.scale)


@pytest.mark.parametrize("options", [{"var_hidden_size": 128}, {"x_pad_to_multiple": 512}], ids=str)
def test_unsupported_arguments_raise(options):
    with pytest.raises(NotImplementedError, match=f"{next(iter(options))} is"):
        sglang.RMSNorm(WIDTH, **options)
