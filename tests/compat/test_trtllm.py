import pytest
import torch

import isonorm
from isonorm.compat import trtllm
from support import spec
from support.assertions import assert_bitwise_equal
from support.compat_cases import ROWS, WIDTH, assert_quantized_equal, get_shapes_and_dtypes, make_inputs
from support.tensors import BF16, FP32, randn


@pytest.mark.parametrize("seq_len", [0, 1, 3, ROWS])
def test_adaptive_norm_with_and_without_nvfp4(device, seq_len):
    """With `seq_len` 0, the parameters are a weight and a bias instead of the modulation."""
    x, global_scale = make_inputs(device)[0], torch.tensor([40.0], device=device)
    if seq_len:
        parameters = (None, None, *randn(2, ROWS // seq_len, WIDTH, device=device))
        tensors = {"mod_scale": parameters[2], "mod_shift": parameters[3]}
        tensors = {name: tensor.repeat_interleave(seq_len, 0) for name, tensor in tensors.items()}
    else:
        parameters = (*randn(2, WIDTH, dtype=FP32, device=device), None, None)
        tensors = {"weight": parameters[0], "bias": parameters[1]}
    y = spec.evaluate("layer_norm", x, eps=1e-6, out_dtype=FP32, **tensors)
    assert_bitwise_equal(trtllm.fused_adaptive_layernorm(x, *parameters, seq_len, 1e-6), y.to(BF16))
    outputs = trtllm.fused_adaptive_layernorm_quant(x, *parameters, global_scale, seq_len, 1e-6)
    assert get_shapes_and_dtypes(*outputs) == [((ROWS, WIDTH // 2), torch.uint8), ((128 * WIDTH // 16,), torch.uint8)]
    assert_quantized_equal(outputs, y, "NVFP4", global_scale=40.0)


def test_nvfp4_gemm_applies_alpha_and_scales(device):
    x, weight = (
        isonorm.quantize(randn(rows, WIDTH, device=device, seed=rows), isonorm.NVFP4(scale))
        for rows, scale in ((ROWS, 40.0), (48, 300.0))
    )
    as_bytes = [output.view(torch.uint8) for output in (x.data, weight.data, x.scale.flatten(), weight.scale.flatten())]
    alpha, bias = torch.tensor([1 / 12000], device=device), randn(48, device=device)
    y = trtllm.nvfp4_gemm(*as_bytes, alpha, FP32, bias=bias)
    expected = x.dequantize().double() @ weight.dequantize().double().T + bias
    torch.testing.assert_close(y.double(), expected, rtol=1e-5, atol=1e-4)
    oversized = [torch.cat([scales, scales.new_full((512,), 0x7F)]) for scales in as_bytes[2:]]
    assert_bitwise_equal(trtllm.nvfp4_gemm(*as_bytes[:2], *oversized, alpha, FP32, bias=bias), y)
    with pytest.raises(ValueError, match=r"weight_scale must hold at least 2048 bytes, got shape \(2047,\)"):
        trtllm.nvfp4_gemm(*as_bytes[:3], as_bytes[3][1:], alpha, FP32)
    for options in ({"output_buffer_kind": 1}, {"group": [0, 1]}):
        with pytest.raises(NotImplementedError, match="is not supported"):
            trtllm.nvfp4_gemm(*as_bytes, alpha, FP32, **options)


@pytest.mark.parametrize("seq_len", [0, 4])
def test_seq_len_must_divide_the_row_count(seq_len):
    x = make_inputs("cpu")[0]
    with pytest.raises(ValueError, match=f"seq_len_per_batch must divide .* got {seq_len}"):
        trtllm.fused_adaptive_layernorm(x, None, None, x[:1], x[:1], seq_len, 1e-6)


@pytest.mark.parametrize(
    ("shapes", "seq_len", "message"),
    [
        ((None, None, (3, 32), (3, 32)), 3, r"must have shape \(1, 32\), got \(3, 32\)"),
        ((None, None, (1, 32), (1, 32)), 1, r"must have shape \(3, 32\), got \(1, 32\)"),
        ((None, None, (1, 32), (1, 1)), 3, r"must have shape \(1, 32\)"),
        (((3, 32), (3, 32), None, None), 0, r"must have shape \(32,\)"),
        (((32,), (32,), (1, 32), (1, 32)), 3, "mutually exclusive"),
        (((32,), None, None, None), 0, "ln_bias is None"),
        ((None, (32,), None, None), 0, "ln_weight is None"),
        ((None, None, (1, 32), None), 3, "shift_msa is None"),
        (((32,), (32,), None, (1, 32)), 3, "scale_msa is None"),
    ],
)
def test_parameters_that_the_original_rejects_raise(shapes, seq_len, message):
    x, parameters = randn(3, 32), [shape and randn(*shape) for shape in shapes]
    with pytest.raises(ValueError, match=message):
        trtllm.fused_adaptive_layernorm(x, *parameters, seq_len, 1e-6)
    with pytest.raises(ValueError, match=message):
        trtllm.fused_adaptive_layernorm_quant(x, *parameters, torch.ones(1), seq_len, 1e-6)


@pytest.mark.parametrize("swizzled", [True, False])
def test_fp4_quantize(device, swizzled):
    x, global_scale = make_inputs(device, (2, 3, WIDTH))[0], torch.tensor([40.0], device=device)
    for group_size, name, options in ((16, "NVFP4", {"global_scale": 40.0}), (32, "MXFP4", {})):
        outputs = trtllm.fp4_quantize(x, global_scale, group_size, name == "MXFP4", swizzled)
        scale_count = (128 if swizzled else ROWS) * WIDTH // group_size
        assert get_shapes_and_dtypes(*outputs) == [((2, 3, WIDTH // 2), torch.uint8), ((scale_count,), torch.uint8)]
        assert_quantized_equal(outputs, x, name, swizzled=swizzled, **options)


def test_fp4_quantize_validates_its_arguments():
    x = randn(2, 32)
    with pytest.raises(ValueError, match="sfVecSize must be 16"):
        trtllm.fp4_quantize(x, torch.ones(1), 32)
    with pytest.raises(ValueError, match="globalScale must be a tensor"):
        trtllm.fp4_quantize(x, None, 16)
    with pytest.raises(NotImplementedError, match="one global scale"):
        trtllm.fp4_quantize(x, torch.ones(2), 16)
