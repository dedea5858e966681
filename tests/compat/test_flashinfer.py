import pytest
import torch

from isonorm.compat import flashinfer
from support import spec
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
    make_poisoned_buffer,
)
from support.tensors import BF16, E4M3, E5M2, FP32, randn

FP4, UINT8 = torch.float4_e2m1fn_x2, torch.uint8


@pytest.mark.parametrize("shape", [(ROWS, WIDTH), (2, 3, WIDTH)])
@pytest.mark.parametrize(("prefix", "offset"), [("", 0), ("gemma_", 1)])
def test_norms(device, prefix, offset, shape):
    (x, residual, weight), out = make_inputs(device, shape), make_poisoned_buffer(*shape, device=device)
    norm, fused = (getattr(flashinfer, prefix + name) for name in ("rmsnorm", "fused_add_rmsnorm"))
    assert norm(x, weight, EPS, out, enable_pdl=True) is out
    assert_bitwise_equal((out, norm(x, weight, eps=EPS)), (compute_rms_norm(x, weight, weight_offset=offset),) * 2)
    expected = compute_rms_norm(x, weight, residual, weight_offset=offset, round_sum=False)
    assert fused(x, residual, weight, EPS) is None
    assert_bitwise_equal((x, residual), expected)


def test_norms_quantized_to_fp8(device):
    (x, residual, weight), out = make_inputs(device), make_poisoned_buffer(ROWS, WIDTH, dtype=E4M3, device=device)
    flashinfer.rmsnorm_quant(out.view(E5M2), x, weight, 0.3, EPS)
    assert_quantized_equal([out], compute_unrounded_rms_norm(x, weight), "FP8", dtype=E5M2, scale=0.3)
    (y, h), scale = compute_unrounded_rms_norm(x, weight, residual), torch.tensor(0.3, device=device)
    flashinfer.fused_add_rmsnorm_quant(out, x, residual, weight, scale, EPS)
    assert_quantized_equal([out], y, "FP8", scale=0.3)
    assert_bitwise_equal((x, residual), (make_inputs(device)[0], h))
    assert scale._version == 0


def test_block_quantized_norm_writes_the_scale_padding(device):
    (x, residual, weight), unquantized = make_inputs(device), make_poisoned_buffer(ROWS, WIDTH, device=device)
    out = make_poisoned_buffer(ROWS, WIDTH, dtype=E4M3, device=device)
    scale = make_poisoned_buffer(2, 8, dtype=FP32, device=device)
    y, h = compute_rms_norm(x, weight, residual, round_sum=False)
    flashinfer.fused_add_rmsnorm_fp8_block_quant(out, scale, unquantized, x, residual, weight, EPS)
    assert_quantized_equal((out, scale.T[:ROWS]), y, "FP8", per=128, amax_floor=1e-4)
    assert_bitwise_equal((unquantized, residual), (y, h))
    assert (scale[:, ROWS:] == 1).all()


def test_layer_norms(device):
    x, out = make_inputs(device)[0], make_poisoned_buffer(ROWS, WIDTH, dtype=E4M3, device=device)
    weight, bias = randn(2, WIDTH, dtype=FP32, device=device)
    y = spec.evaluate("layer_norm", x, weight=weight, bias=bias, eps=1e-6, out_dtype=FP32)
    assert_bitwise_equal(flashinfer.layernorm(x, gemma=weight, beta=bias), y.to(BF16))
    flashinfer.layernorm_quant(out, x, weight, bias, torch.tensor([0.3], device=device))
    assert_quantized_equal([out], y, "FP8", scale=0.3)


def test_norm_quantized_to_fp4(device):
    x, _, weight = make_inputs(device, (2, 3, WIDTH))
    outputs = flashinfer.rmsnorm_fp4quant(x, weight, eps=EPS)
    assert get_shapes_and_dtypes(*outputs) == [((2, 3, WIDTH // 2), FP4), ((2, 3, WIDTH // 16), E4M3)]
    assert_quantized_equal(outputs, compute_unrounded_rms_norm(x, weight), "NVFP4", global_scale=1.0, swizzled=False)
    outputs = flashinfer.rmsnorm_fp4quant(x, weight, eps=EPS, block_size=32, is_sf_swizzled_layout=True)
    assert get_shapes_and_dtypes(*outputs) == [((2, 3, WIDTH // 2), FP4), ((128 * 8,), UINT8)]
    assert_quantized_equal(outputs, compute_unrounded_rms_norm(x, weight), "MXFP4")


@pytest.mark.parametrize("has_residual", [False, True])
def test_swizzled_block_scale_may_be_longer_than_needed(device, has_residual):
    (x, residual, weight), buffer = make_inputs(device), make_poisoned_buffer(2, 128 * 16, dtype=UINT8, device=device)
    y = (
        compute_rms_norm(x, weight, residual, out_dtype=FP32)[0]
        if has_residual
        else compute_unrounded_rms_norm(x, weight)
    )
    norm, tensors = (
        (flashinfer.add_rmsnorm_fp4quant, (x, residual)) if has_residual else (flashinfer.rmsnorm_fp4quant, (x,))
    )
    quantized_data, scales = norm(*tensors, weight, block_scale=buffer, eps=EPS, is_sf_swizzled_layout=True)
    assert scales is buffer
    assert_quantized_equal((quantized_data, buffer[0]), y, "NVFP4", global_scale=1.0)
    assert (buffer[1] == 0x7F).all()


@pytest.mark.parametrize("has_buffers", [False, True])
def test_residual_norm_quantized_to_fp4_in_both_layouts(device, has_buffers):
    (x, residual, weight), unquantized = make_inputs(device), make_poisoned_buffer(ROWS, WIDTH, device=device)
    shapes = {"y_fp4": (ROWS, WIDTH // 2), "block_scale": (128 * 16,), "block_scale_unswizzled": (ROWS, 16)}
    buffers = {
        name: make_poisoned_buffer(*shape, dtype=UINT8, device=device) for name, shape in shapes.items() if has_buffers
    }
    (y, h), scale = compute_rms_norm(x, weight, residual, out_dtype=FP32), torch.tensor([40.0], device=device)
    quantized_data, swizzled, row_major = outputs = flashinfer.add_rmsnorm_fp4quant(
        x, residual, weight, global_scale=scale, eps=EPS, output_both_sf_layouts=True, y_out=unquantized, **buffers
    )
    assert get_shapes_and_dtypes(*outputs) == list(
        zip(shapes.values(), [UINT8] * 3 if has_buffers else [FP4, E4M3, E4M3], strict=True)
    )
    assert all(output is buffer for output, buffer in zip(outputs, buffers.values(), strict=False))
    assert_quantized_equal((quantized_data, swizzled), y, "NVFP4", global_scale=40.0)
    assert_quantized_equal((quantized_data, row_major), y, "NVFP4", global_scale=40.0, swizzled=False)
    assert_bitwise_equal((unquantized, residual), (y.to(BF16), h))


def test_quantizers(device):
    x, scale = make_inputs(device, (ROWS, 96))[0], torch.tensor([32.0], device=device)
    for outputs in (
        flashinfer.fp4_quantize(x, scale),
        flashinfer.fp4_quantize(x, 1 / scale, is_global_scale_inversed=True),
        flashinfer.nvfp4_quantize(x, scale),
        [output.T for output in flashinfer.fp4_quantize(x.T, scale)],
    ):
        assert get_shapes_and_dtypes(*outputs) == [((ROWS, 48), UINT8), ((128, 8), UINT8)]
        assert_quantized_equal(outputs, x, "NVFP4", global_scale=32.0)
    outputs = flashinfer.mxfp4_quantize(x, sfLayout=flashinfer.SfLayout.layout_linear)
    assert get_shapes_and_dtypes(*outputs) == [((ROWS, 48), UINT8), ((ROWS, 3), UINT8)]
    assert_quantized_equal(outputs, x, "MXFP4", swizzled=False)
    outputs = flashinfer.mxfp8_quantize(x, alignment=WIDTH)
    assert get_shapes_and_dtypes(*outputs) == [((ROWS, WIDTH), E4M3), ((128 * 8,), UINT8)]
    assert_quantized_equal(outputs, torch.nn.functional.pad(x, (0, WIDTH - 96)), "MXFP8")


def make_dit_inputs(device):
    """Return inputs whose modulation has the strides of Wan's per-token table."""
    x, residual, _ = make_inputs(device, (2, 3, WIDTH))
    gate, scale, shift = randn(2, 3, 6, WIDTH, device=device).unbind(2)[:3]
    return x, residual, gate, scale, shift, randn(3, 1, WIDTH, dtype=FP32, device=device)


def compute_dit_expected(x, residual, **tensors):
    return spec.evaluate("add_layer_norm", x, residual=residual, eps=1e-6, round_sum=False, **tensors)[::-1]


def test_dit_norms(device):
    x, residual, gate, scale, shift, biases = make_dit_inputs(device)
    (weight, bias), factor = biases[:2, 0], torch.tensor([0.7], device=device)
    assert_bitwise_equal(
        flashinfer.fused_dit_gate_residual_layernorm_gamma_beta(
            x, residual, gate.flatten(0, 1), weight, bias, gate_bias=biases[2], input_global_scaling_factor=factor
        ),
        compute_dit_expected(x, residual, gate=(gate.float() + biases[2]) * factor, weight=weight, bias=bias),
    )
    assert_bitwise_equal(
        flashinfer.fused_dit_residual_layernorm_scale_shift(x, scale, shift),
        compute_dit_expected(x, torch.zeros_like(x), mod_scale=scale, mod_shift=shift),
    )


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(("name", "values_per_word"), [("NVFP4", 8), ("MXFP8", 4)])
def test_dit_norm_swizzles_scales_per_batch_item(device, name, values_per_word, batch):
    *tensors, biases = make_dit_inputs(device)
    x, residual, gate, scale, shift = tensors = [tensor[:batch] for tensor in tensors]
    scales = make_poisoned_buffer(
        batch, 1, WIDTH // (64 if name == "NVFP4" else 128), 32, 4, 4, dtype=UINT8, device=device
    )
    h, packed_words = flashinfer.fused_dit_gate_residual_layernorm_scale_shift(
        *tensors,
        **dict(zip(("gate_bias", "scale_bias", "shift_bias"), biases, strict=True)),
        **{f"use_{name.lower()}": True},
        global_scaling_factor=torch.tensor([40.0], device=device),
        sf_out=scales,
    )
    named_biases = dict(zip(("gate_bias", "mod_scale_bias", "mod_shift_bias"), biases, strict=True))
    expected_h, y = compute_dit_expected(x, residual, gate=gate, mod_scale=scale, mod_shift=shift, **named_biases)
    assert get_shapes_and_dtypes(packed_words) == [((batch, 3, WIDTH // values_per_word), torch.int32)]
    assert_bitwise_equal(h, expected_h)
    for batch_index in range(batch):
        options = {"global_scale": 40.0} if name == "NVFP4" else {}
        assert_quantized_equal(
            (packed_words[batch_index].view(UINT8), scales[batch_index]), y[batch_index], name, **options
        )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fp4_quantize", {"is_sf_8x4_layout": True}),
        ("fp4_quantize", {"sf_vec_size": 32}),
        ("fp4_quantize", {"nvfp4_4over6": True}),
        ("nvfp4_quantize", {"do_shuffle": True}),
        ("nvfp4_quantize", {"per_token_activation": True}),
        ("nvfp4_quantize", {"sfLayout": flashinfer.SfLayout.layout_8x4}),
        ("rmsnorm_fp4quant", {"block_size": 32, "scale_format": "e4m3"}),
    ],
    ids=str,
)
def test_unsupported_arguments_raise(name, options):
    with pytest.raises(NotImplementedError, match="is not supported"):
        getattr(flashinfer, name)(make_inputs("cpu")[0], torch.ones(1), **options)


def test_a_static_scale_has_one_element():
    x, _, weight = make_inputs("cpu")
    with pytest.raises(ValueError, match=r"scale must have one element, got shape \(256,\)"):
        flashinfer.rmsnorm_quant(x.to(E4M3), x, weight, weight)
    with pytest.raises(TypeError, match="scale must be a tensor or a number, got NoneType"):
        flashinfer.rmsnorm_quant(x.to(E4M3), x, weight, None)
    with pytest.raises(ValueError, match=r"global_scale must have one element, got shape \(256,\)"):
        flashinfer.fp4_quantize(x, weight)
    with pytest.raises(ValueError, match=r"global_scale must be .*, got 1e\+38"):
        flashinfer.fp4_quantize(x, 1e38)
