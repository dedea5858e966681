import pytest
import torch

from isonorm.compat import vllm
from support import spec
from support.assertions import assert_bitwise_equal
from support.compat_cases import (
    EPS,
    ROWS,
    WIDTH,
    assert_quantized_equal,
    compute_rms_norm,
    get_shapes_and_dtypes,
    make_inputs,
    make_poisoned_buffer,
)
from support.tensors import BF16, E4M3, FNUZ, FP32, randn

FLOOR = {"amax_floor": 1 / 512}


def test_norms(device):
    (x, residual, weight), out = make_inputs(device), make_poisoned_buffer(ROWS, WIDTH, device=device)
    assert vllm.rms_norm(out, x, weight, EPS) is None
    assert_bitwise_equal(out, compute_rms_norm(x, weight))
    expected = compute_rms_norm(x, weight, residual)
    assert vllm.fused_add_rms_norm(x, residual, weight, EPS) is None
    assert_bitwise_equal((x, residual), expected)


@pytest.mark.parametrize(
    ("call", "dtype", "width"),
    [
        (lambda out, x, scale: vllm.rms_norm(out, x, x[0], EPS), BF16, WIDTH),
        (lambda out, x, scale: vllm.rms_norm_static_fp8_quant(out, x, x[0], scale, EPS), E4M3, WIDTH),
        (lambda out, x, scale: vllm.scaled_fp8_quant(x, scale, output=out), E4M3, WIDTH),
        (lambda out, x, scale: vllm.silu_and_mul(out, x), BF16, WIDTH // 2),
        (lambda out, x, scale: vllm.silu_and_mul_quant(out, x, scale), E4M3, WIDTH // 2),
        (lambda out, x, scale: vllm.silu_and_mul_nvfp4_quant(out, x.new_empty(999), x, scale), torch.uint8, WIDTH // 4),
    ],
)
def test_extra_rows_of_an_output_are_left_unwritten(device, call, dtype, width):
    x, scale = make_inputs(device)[0], torch.tensor([0.3], device=device)
    out, expected = make_poisoned_buffer(2, ROWS + 3, width, dtype=dtype, device=device)
    call(expected[:ROWS], x, scale)
    call(out, x, scale)
    assert_bitwise_equal(out, expected)


def test_per_token_weight_is_not_broadcast_per_head(device):
    x, weight = randn(3, 3, WIDTH, device=device), randn(3, WIDTH, device=device)
    vllm.rms_norm(out := torch.empty_like(x), x, weight, EPS)
    assert_bitwise_equal(out, compute_rms_norm(x, weight[:, None]))


def test_six_arguments_raise_an_error_that_names_the_aiter_function():
    x, residual, weight = make_inputs("cpu")
    with pytest.raises(TypeError, match=r"6 arguments were given.*isonorm\.compat\.aiter\.rmsnorm2d_fwd_with_add"):
        vllm.fused_add_rms_norm(torch.empty_like(x), x, residual, torch.empty_like(x), weight, EPS)
    assert_bitwise_equal((x, residual, weight), make_inputs("cpu"))


def test_norms_quantized_to_static_fnuz_have_a_maximum_of_224(device):
    (x, residual, weight), out = make_inputs(device), make_poisoned_buffer(ROWS, WIDTH, dtype=FNUZ, device=device)
    scale, options = torch.tensor([0.01], device=device), {"dtype": FNUZ, "maximum": 224, "scale": 0.01}
    vllm.rms_norm_static_fp8_quant(out, x, weight, scale, EPS)
    assert_quantized_equal([out], compute_rms_norm(x, weight), "FP8", **options)
    assert out.float().abs().max() == 224
    y, h = compute_rms_norm(x, weight, residual)
    vllm.fused_add_rms_norm_static_fp8_quant(out, x, residual, weight, scale, EPS)
    assert_quantized_equal([out], y, "FP8", **options)
    assert_bitwise_equal((x, residual), (make_inputs(device)[0], h))


def test_norms_with_dynamic_quantization(device):
    x, residual, weight = make_inputs(device, (2, 3, WIDTH))
    outputs = vllm.rms_norm_dynamic_per_token_quant(x, weight, EPS, torch.int8)
    assert get_shapes_and_dtypes(*outputs) == [((2, 3, WIDTH), torch.int8), ((ROWS, 1), FP32)]
    assert_quantized_equal(
        outputs, compute_rms_norm(x, weight, round_before_weight=True), "INT8", amax_floor=127 * 2**-23
    )
    y, h = compute_rms_norm(x, weight, residual, round_sum=False, round_before_weight=True)
    outputs = vllm.rms_norm_dynamic_per_token_quant(x, weight, EPS, E4M3, torch.tensor([3.0], device=device), residual)
    assert_quantized_equal(outputs, y, "FP8", amax_bound=3.0, **FLOOR)
    assert_bitwise_equal(residual, h)
    assert outputs[1][1] == torch.tensor(1 / (448 * 512))


@pytest.mark.parametrize(
    ("leading_shape", "transposed", "aligned", "shape", "strides"),
    [
        ((ROWS,), False, False, (ROWS, 2), (2, 1)),
        ((ROWS,), True, False, (ROWS, 2), (1, ROWS)),
        ((ROWS,), True, True, (ROWS, 2), (1, 8)),
        ((2, 3), True, True, (2, 3, 2), (8, 1, 4)),
    ],
)
def test_layouts_of_group_scales(device, leading_shape, transposed, aligned, shape, strides):
    x, _, weight = make_inputs(device, (*leading_shape, WIDTH))
    fused = vllm.rms_norm_per_block_quant(x, weight, EPS, E4M3, [1, 128], None, None, transposed, 4 * aligned)
    standalone = vllm.per_token_group_quant_fp8(x, 128, column_major_scales=transposed, tma_aligned_scales=aligned)
    assert [(scale.shape, scale.stride()) for _, scale in (fused, standalone)] == [(shape, strides)] * 2
    assert_quantized_equal(fused, compute_rms_norm(x, weight, round_before_weight=True), "FP8", per=128, **FLOOR)
    assert_quantized_equal(standalone, x, "FP8", per=128, amax_floor=1e-10)


def test_transposed_scales_of_a_3d_input_are_one_matrix(device):
    x, _, weight = make_inputs(device, (2, 3, WIDTH))
    outputs = vllm.rms_norm_per_block_quant(x, weight, EPS, E4M3, [1, 128], is_scale_transposed=True)
    assert (outputs[1].shape, outputs[1].stride()) == ((ROWS, 2), (1, ROWS))
    assert_quantized_equal(outputs, compute_rms_norm(x, weight, round_before_weight=True), "FP8", per=128, **FLOOR)


def test_power_of_two_group_scales(device):
    x, out = make_inputs(device)[0], make_poisoned_buffer(ROWS, WIDTH, dtype=E4M3, device=device)
    outputs = vllm.per_token_group_quant_fp8(x, 128, out_q=out, use_ue8m0=True)
    assert outputs[0] is out
    assert_quantized_equal(outputs, x, "FP8", per=128, power_of_two=True, amax_floor=448e-10)
    assert outputs[1].min() == 2**-33


def test_dynamic_fp8(device):
    x = make_inputs(device)[0]
    outputs = vllm.scaled_fp8_quant(x, None, 17, None, True)
    assert get_shapes_and_dtypes(*outputs) == [((17, WIDTH), E4M3), ((17, 1), FP32)]
    assert_quantized_equal(outputs, x, "FP8", pad_rows=17, **FLOOR)
    outputs = vllm.scaled_fp8_quant(x)
    assert get_shapes_and_dtypes(*outputs) == [((ROWS, WIDTH), E4M3), ((1,), FP32)]
    assert_quantized_equal(outputs, x, "FP8", per="tensor")


@pytest.mark.parametrize(
    ("shape", "group_shape", "block_counts"),
    [((1,), None, (1, 1)), ((8,), (1, -1), (8, 1)), ((8,), (-1, 1), (1, 8)), ((2, 4), None, (2, 4))],
)
def test_static_fp8(device, shape, group_shape, block_counts):
    x, scale = randn(8, 8, device=device), randn(*shape, dtype=FP32, device=device).abs()
    out = make_poisoned_buffer(8, 8, dtype=E4M3, device=device)
    quantized_data, returned_scale = vllm.scaled_fp8_quant(x, scale, output=out, group_shape=group_shape)
    assert (quantized_data is out, returned_scale is scale) == (True, True)
    per_element_scale = (
        scale.view(block_counts).repeat_interleave(8 // block_counts[0], 0).repeat_interleave(8 // block_counts[1], 1)
    )
    assert_quantized_equal([quantized_data], x, "FP8", scale=per_element_scale)


def test_empty_batch(device):
    x, scales = randn(0, WIDTH, device=device), torch.ones(0, device=device)
    assert get_shapes_and_dtypes(*vllm.scaled_fp8_quant(x, scales, group_shape=(1, -1))) == [
        ((0, WIDTH), E4M3),
        ((0,), FP32),
    ]
    assert get_shapes_and_dtypes(*vllm.scaled_fp8_quant(x, None, 17, None, True)) == [
        ((17, WIDTH), E4M3),
        ((17, 1), FP32),
    ]
    assert get_shapes_and_dtypes(*vllm.scaled_fp4_quant(x, torch.ones(1, device=device))) == [
        ((0, 128), torch.uint8),
        ((0, 16), E4M3),
    ]
    assert get_shapes_and_dtypes(*vllm.per_token_group_quant_fp8(x, 128, column_major_scales=True))[1] == ((0, 2), FP32)


def test_int8_and_fp4(device):
    x, scale = make_inputs(device, (2, 3, 96))[0], torch.tensor([32.0], device=device)
    *outputs, zero_point = vllm.scaled_int8_quant(x)
    assert (get_shapes_and_dtypes(*outputs), zero_point) == ([((2, 3, 96), torch.int8), ((ROWS, 1), FP32)], None)
    assert_quantized_equal(outputs, x, "INT8")
    assert_quantized_equal(vllm.scaled_int8_quant(x, 1 / scale)[:2], x, "INT8", scale=1 / 32)
    outputs = vllm.scaled_fp4_quant(x, scale)
    assert get_shapes_and_dtypes(*outputs) == [((ROWS, 48), torch.uint8), ((128, 8), E4M3)]
    assert_quantized_equal(outputs, x, "NVFP4", global_scale=32.0)
    padded = torch.nn.functional.pad(x, (0, WIDTH - 96))
    assert_quantized_equal(vllm.scaled_fp4_quant(x, scale, padded_n=WIDTH), padded, "NVFP4", global_scale=32.0)


@pytest.mark.parametrize("neox", [False, True])
def test_fused_qk_norm_rope(device, neox):
    qkv, weights, cache = randn(5, 8 * 64, device=device), randn(2, 64, device=device), randn(9, 32, device=device)
    positions, (*q_and_k, v) = torch.tensor([8, 0, 3, 3, 1], device=device), qkv.view(5, 8, 64).split([4, 2, 2], 1)
    tables = (*cache.chunk(2, -1), positions[:, None])
    expected = [
        spec.apply_rotary(
            compute_rms_norm(output, weight, out_dtype=FP32), *tables, interleaved=not neox, out_dtype=BF16
        )
        for output, weight in zip(q_and_k, weights, strict=True)
    ]
    expected.append(v.clone())
    vllm.fused_qk_norm_rope(qkv, 4, 2, 2, 64, EPS, *weights, cache, neox, positions)
    assert_bitwise_equal((*q_and_k, v), tuple(expected))


def test_swiglu(device):
    x, scale = make_inputs(device, (ROWS, 2 * WIDTH))[0], torch.tensor([0.004], device=device)
    out = make_poisoned_buffer(ROWS, WIDTH, device=device)
    quantized_data = make_poisoned_buffer(ROWS, WIDTH, dtype=E4M3, device=device)
    y = spec.apply_activation("silu_mul", *x.chunk(2, -1), round_before_mul=True)
    vllm.silu_and_mul(out, x)
    assert_bitwise_equal(out, y)
    vllm.silu_and_mul_quant(quantized_data, x, scale)
    assert_quantized_equal([quantized_data], y, "FP8", scale=scale)
    y = spec.apply_activation("silu_mul", *x.chunk(2, -1), out_dtype=FP32)
    outputs = vllm.silu_and_mul_per_block_quant(x, 128, E4M3, scale)
    assert_quantized_equal(outputs, y, "FP8", per=128, amax_bound=scale * 448, **FLOOR)
    quantized_data = make_poisoned_buffer(ROWS, 128, dtype=torch.uint8, device=device)
    packed_words = make_poisoned_buffer(128, 4, dtype=torch.int32, device=device)
    vllm.silu_and_mul_nvfp4_quant(quantized_data, packed_words, x, 1 / scale)
    assert_quantized_equal(
        (quantized_data, packed_words.view(torch.uint8)), y.to(BF16), "NVFP4", global_scale=1 / scale
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: vllm.scaled_int8_quant(x, symmetric=False), NotImplementedError, "symmetric is False"),
        (lambda x: vllm.scaled_fp4_quant(x, x[0, 0], backend="flashinfer-trtllm"), NotImplementedError, "8 x 4"),
        (lambda x: vllm.scaled_fp4_quant(x, x[0, 0], padded_n=16), ValueError, "padded_n must be .* got 16"),
        (lambda x: vllm.scaled_fp8_quant(x, x[0]), ValueError, "group_shape must be"),
        (lambda x: vllm.scaled_fp8_quant(x[None], x), ValueError, "input must be 2-D"),
        (lambda x: vllm.scaled_fp8_quant(x, x[:4]), ValueError, "must divide input's shape"),
        (lambda x: vllm.scaled_fp8_quant(x, x[:3], 17), NotImplementedError, "num_token_padding is 17"),
        (lambda x: vllm.rms_norm_per_block_quant(x, x[0], EPS, E4M3, [128, 128]), NotImplementedError, "group_size"),
    ],
)
def test_invalid_and_unsupported_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call(make_inputs("cpu")[0])


@pytest.mark.filterwarnings("error::UserWarning")
def test_calls_compile_without_a_graph_break(device):
    def layer(x, residual, weight):
        vllm.fused_add_rms_norm(x, residual, weight, EPS)
        return *vllm.scaled_fp8_quant(x), *vllm.scaled_fp4_quant(residual, weight[0].float().abs()), x, residual

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_bitwise_equal(compiled(*make_inputs(device)), layer(*make_inputs(device)))
