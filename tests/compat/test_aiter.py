import pytest
import torch

from isonorm.compat import aiter
from isonorm.core.formats import E2M1, E8M0
from isonorm.core.int_math import round_up
from support import quant_spec, spec
from support.assertions import assert_bitwise_equal
from support.compat_cases import (
    EPS,
    ROWS,
    WIDTH,
    assert_quantized_equal,
    compute_rms_norm,
    compute_unrounded_rms_norm,
    make_inputs,
    make_poisoned_buffer,
)
from support.tensors import BF16, E4M3, FNUZ, FP32, randn

FLOOR = {"amax_floor": 1e-10}
UNWRITTEN = 0x7F


def assert_unwritten(*buffers):
    assert all((buffer.view(torch.uint8) == UNWRITTEN).all() for buffer in buffers)


def get_tiled_indices(row_count, column_count):
    """The byte index of each scale in AITER's shuffled MX layout."""
    i, j, padded_columns = torch.arange(row_count)[:, None], torch.arange(column_count), round_up(column_count, 8)
    return i // 32 * 32 * padded_columns + j // 8 * 256 + j % 4 * 64 + i % 16 * 4 + j % 8 // 4 * 2 + i % 32 // 16


def test_norms(device):
    (x, _, weight), out = make_inputs(device), make_poisoned_buffer(ROWS, WIDTH, device=device)
    assert aiter.rmsnorm(out, x, weight, EPS, gemma_norm=True) is None
    assert_bitwise_equal(out, compute_rms_norm(x, weight, weight_offset=1))
    assert aiter.rms_norm_cu(out, x, weight, EPS) is None
    assert_bitwise_equal(out, compute_rms_norm(x, weight))
    assert_bitwise_equal(aiter.rms_norm(x, weight, EPS), compute_rms_norm(x, weight))
    assert_bitwise_equal(aiter.rmsnorm2d_fwd(x, weight, EPS, 1), compute_rms_norm(x, weight, round_before_weight=True))


@pytest.mark.parametrize(
    ("name", "trailing_args", "options"),
    [
        ("add_rmsnorm", (), {"round_sum": False}),
        ("add_rmsnorm", (True,), {"round_sum": False, "weight_offset": 1}),
        ("rmsnorm2d_fwd_with_add", (), {"round_sum": False}),
        ("rmsnorm2d_fwd_with_add", (False, 1), {"round_before_weight": True}),
        ("rmsnorm2d_fwd_with_add_ck", (1,), {"round_before_weight": True}),
    ],
)
def test_residual_norms_do_not_modify_their_inputs(device, name, trailing_args, options):
    (x, residual, weight), (out, h) = make_inputs(device), make_poisoned_buffer(2, ROWS, WIDTH, device=device)
    assert getattr(aiter, name)(out, x, residual, h, weight, EPS, *trailing_args) is None
    assert_bitwise_equal((x, residual, weight), make_inputs(device))
    assert_bitwise_equal((out, h), compute_rms_norm(x, weight, residual, **options))


def test_fused_add_rms_norm_cu_works_in_place(device):
    x, residual, weight = make_inputs(device)
    expected = compute_rms_norm(x, weight, residual, round_sum=False)
    assert aiter.fused_add_rms_norm_cu(x, residual, weight, EPS) is None
    assert_bitwise_equal((x, residual), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [("rmsnorm_quant", {}), ("rmsnorm_quant", {"gemma_norm": True}), ("rmsnorm2d_fwd_with_dynamicquant", {})],
)
def test_norm_quantized_to_fnuz_has_a_maximum_of_240(device, name, options):
    x, _, weight = make_inputs(device)
    out = make_poisoned_buffer(ROWS, WIDTH, dtype=FNUZ, device=device)
    scale = make_poisoned_buffer(ROWS, dtype=FP32, device=device)
    getattr(aiter, name)(out, x, scale, weight, EPS, **options)
    assert_quantized_equal(
        (out, scale), compute_unrounded_rms_norm(x, weight, weight_offset=len(options)), "FP8", dtype=FNUZ, **FLOOR
    )
    assert out.float().abs().max() == 240


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", ["add_rmsnorm_quant", "rmsnorm2d_fwd_with_add_dynamicquant"])
def test_residual_norm_with_group_quantization(device, name, shuffle):
    (x, residual, weight), h = make_inputs(device), make_poisoned_buffer(ROWS, WIDTH, device=device)
    out = make_poisoned_buffer(ROWS, WIDTH, dtype=E4M3, device=device)
    scale = make_poisoned_buffer(ROWS, 2, dtype=FP32, device=device)
    getattr(aiter, name)(out, x, residual, h, scale, weight, EPS, group_size=128, shuffle_scale=shuffle)
    y, expected_h = compute_unrounded_rms_norm(x, weight, residual)
    assert_quantized_equal((out, scale.view(2, ROWS).T if shuffle else scale), y, "FP8", per=128, **FLOOR)
    assert_bitwise_equal(h, expected_h)


@pytest.mark.parametrize("model_sensitive", [0, 1])
def test_smoothquant(device, model_sensitive):
    (x, residual, weight), (h, smoothed) = make_inputs(device), make_poisoned_buffer(2, ROWS, WIDTH, device=device)
    out = make_poisoned_buffer(ROWS, WIDTH, dtype=torch.int8, device=device)
    scale = make_poisoned_buffer(ROWS, 1, dtype=FP32, device=device)
    smooth = randn(WIDTH, dtype=FP32, seed=3).abs().to(device)
    roundings = {"round_before_weight": bool(model_sensitive), "out_dtype": FP32}
    aiter.rmsnorm2d_fwd_with_smoothquant(out, x, smooth, scale, weight, EPS, model_sensitive)
    assert_quantized_equal((out, scale), compute_rms_norm(x, weight, **roundings), "INT8", smooth=smooth)
    y, expected_h = compute_rms_norm(x, weight, residual, round_sum=bool(model_sensitive), **roundings)
    for out_before_quant in (None, smoothed):
        outputs = (out.zero_(), x, residual, h, smooth, scale)
        aiter.rmsnorm2d_fwd_with_add_smoothquant(*outputs, weight, EPS, out_before_quant, model_sensitive)
        assert_quantized_equal((out, scale), y, "INT8", smooth=smooth)
    assert_bitwise_equal((smoothed, h), ((y * smooth.cpu()).to(BF16), expected_h))


@pytest.mark.parametrize(("group_size", "shuffle"), [(0, False), (0, True), (128, False)])
def test_model_sensitive_flag_applies_only_to_unshuffled_per_token_scales(device, group_size, shuffle):
    (x, residual, weight), h = make_inputs(device), make_poisoned_buffer(ROWS, WIDTH, device=device)
    out = make_poisoned_buffer(ROWS, WIDTH, dtype=E4M3, device=device)
    scale = make_poisoned_buffer(ROWS, WIDTH // (group_size or WIDTH), dtype=FP32, device=device)
    is_rounded, options = not (group_size or shuffle), {"per": group_size or "token", **FLOOR}
    roundings = {"round_before_weight": is_rounded, "out_dtype": FP32}
    aiter.rmsnorm2d_fwd_with_dynamicquant(out, x, scale, weight, EPS, 1, group_size, shuffle)
    assert_quantized_equal((out, scale), compute_rms_norm(x, weight, **roundings), "FP8", **options)
    aiter.rmsnorm2d_fwd_with_add_dynamicquant(out, x, residual, h, scale, weight, EPS, 1, group_size, shuffle)
    assert_quantized_equal(
        (out, scale), compute_rms_norm(x, weight, residual, round_sum=is_rounded, **roundings)[0], "FP8", **options
    )


@pytest.mark.parametrize(("dtype", "scale_dtype"), [(E2M1, FP32), (torch.uint8, torch.uint8), (FNUZ, E8M0)], ids=str)
def test_norm_quantized_to_mx_keeps_the_amax_floor(device, dtype, scale_dtype):
    """FP4 scales are bytes from the start of the buffer, whatever its dtype."""
    x, _, weight = make_inputs(device)
    name, options = ("MXFP8", {"dtype": dtype}) if dtype == FNUZ else ("MXFP4", {})
    out = make_poisoned_buffer(ROWS, WIDTH if dtype == FNUZ else WIDTH // 2, dtype=dtype, device=device)
    scale = make_poisoned_buffer(ROWS, 16 // scale_dtype.itemsize, dtype=scale_dtype, device=device)
    aiter.rmsnorm2d_fwd_with_dynamicquant(out, x, scale, weight, EPS, 1, 32)
    written, unused_bytes = scale.view(torch.uint8).view(2, ROWS, 8)
    assert_quantized_equal(
        (out, written), compute_unrounded_rms_norm(x, weight), name, swizzled=False, **options, **FLOOR
    )
    assert written[1].tolist() == [127 - (41 if dtype == FNUZ else 35)] * 8  # ceil(log2(1e-10 / maximum))
    assert_unwritten(unused_bytes)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", [E2M1, E4M3], ids=str)
def test_shuffled_mx_scales_are_tiled(device, dtype, fused):
    row_count, group_count = 50, 11
    x, _, weight = make_inputs(device, (row_count, 32 * group_count))
    x = x * (randn(row_count, group_count, seed=4) * 4).exp2().repeat_interleave(32, -1).to(device)
    out = make_poisoned_buffer(row_count, x.shape[1] // (2 if dtype == E2M1 else 1), dtype=dtype, device=device)
    scale = make_poisoned_buffer(256, 16, dtype=E8M0, device=device)
    if fused:
        aiter.rmsnorm_quant(out, x, scale, weight, EPS, 32, True)
    else:
        aiter.dynamic_per_group_scaled_quant(out, x, scale)
    y, name = compute_unrounded_rms_norm(x, weight) if fused else x, "MXFP4" if dtype == E2M1 else "MXFP8"
    quantized_data, row_major = quant_spec.quantize(y, name, swizzled=False, **FLOOR)
    expected = torch.zeros(64 * 16, dtype=torch.uint8)
    expected[get_tiled_indices(row_count, group_count)] = row_major
    assert_bitwise_equal((out.view(torch.uint8), scale.view(torch.uint8)[:64].flatten()), (quantized_data, expected))
    assert_unwritten(scale[64:])


@pytest.mark.parametrize(("group_size", "shuffle"), [(64, False), (128, True)])
def test_e8m0_scales_for_wider_groups(device, group_size, shuffle):
    x, group_count = make_inputs(device)[0], WIDTH // group_size
    x[4, 0] = torch.nan
    for dtype, name, width in ((FNUZ, "MXFP8", WIDTH), (E2M1, "MXFP4", WIDTH // 2)):
        out = make_poisoned_buffer(ROWS, width, dtype=dtype, device=device)
        scale = make_poisoned_buffer(ROWS, group_count, dtype=E8M0, device=device)
        quantize = aiter.dynamic_per_group_scaled_quant_fp4 if dtype == E2M1 else aiter.dynamic_per_group_scaled_quant
        quantize(out, x, scale, group_size, shuffle)
        scale, options = scale.view(torch.uint8), {"dtype": dtype} if dtype == FNUZ else {}
        scale = scale.view(group_count, ROWS).T if shuffle else scale
        assert_quantized_equal((out, scale), x, name, swizzled=False, per=group_size, **options, **FLOOR)


@pytest.mark.parametrize("width", [WIDTH, 6, 8200])
def test_fp4_per_token_has_one_scale_byte_per_row(device, width):
    x = make_inputs(device, (ROWS, width))[0]
    out = make_poisoned_buffer(ROWS, width // 2, dtype=E2M1, device=device)
    scale = make_poisoned_buffer(ROWS, 1, dtype=FP32, device=device)
    aiter.dynamic_per_token_scaled_quant(out, x, scale)
    scale_bytes = scale.view(torch.uint8).flatten()
    assert_quantized_equal((out, scale_bytes[:ROWS]), x, "MXFP4", swizzled=False, per="token")
    assert_unwritten(scale_bytes[ROWS:])


@pytest.mark.parametrize("row_count", [ROWS, 2], ids=["rectangular", "square"])
def test_shuffled_scales_are_column_major_in_memory_for_any_view(device, row_count):
    x, out = randn(row_count, WIDTH, device=device), make_poisoned_buffer(row_count, WIDTH, dtype=E4M3, device=device)
    for shape, transposed in [((2, row_count), False), ((2, row_count), True), ((row_count, 2), True), ((40,), False)]:
        storage = make_poisoned_buffer(*shape, dtype=FP32, device=device)
        aiter.dynamic_per_token_scaled_quant(out, x.view(-1, 128), storage.T if transposed else storage, None, True)
        assert_quantized_equal((out, storage.flatten()[: 2 * row_count].view(2, -1).T), x, "FP8", per=128, **FLOOR)
    padded = make_poisoned_buffer(2, 8, dtype=FP32, device=device)
    aiter.dynamic_per_group_scaled_quant(out, x, padded.T[:row_count], 128)
    assert_quantized_equal((out, padded.T[:row_count]), x, "FP8", per=128, **FLOOR)


def test_extra_rows_of_buffers_are_left_unwritten(device):
    (x, residual, weight), (y, h) = make_inputs(device), make_poisoned_buffer(2, ROWS + 3, WIDTH, device=device)
    out = make_poisoned_buffer(ROWS + 3, WIDTH, dtype=E4M3, device=device)
    scale = make_poisoned_buffer(ROWS + 3, 1, dtype=FP32, device=device)
    aiter.rmsnorm(y, x, weight, EPS)
    assert_bitwise_equal(y[:ROWS], compute_rms_norm(x, weight))
    aiter.add_rmsnorm(y, x, residual, h, weight, EPS)
    assert_bitwise_equal((y[:ROWS], h[:ROWS]), compute_rms_norm(x, weight, residual, round_sum=False))
    aiter.add_rmsnorm_quant(out, x, residual, h, scale, weight, EPS)
    assert_quantized_equal(
        (out[:ROWS], scale[:ROWS]), compute_unrounded_rms_norm(x, weight, residual)[0], "FP8", **FLOOR
    )
    aiter.dynamic_per_token_scaled_quant(out, x.view(2, 3, WIDTH), scale)
    assert_quantized_equal((out[:ROWS], scale[:ROWS]), x, "FP8")
    aiter.dynamic_per_tensor_quant(out, x, scale[0])
    assert_quantized_equal((out[:ROWS], scale[0]), x, "FP8", per="tensor")
    group_scale = make_poisoned_buffer(ROWS + 3, 2, dtype=FP32, device=device)
    aiter.dynamic_per_token_scaled_quant(out, x.view(-1, 128), group_scale)
    assert_quantized_equal((out[:ROWS], group_scale[:ROWS]), x, "FP8", per=128, **FLOOR)
    assert_unwritten(*(buffer[ROWS:] for buffer in (y, h, out, scale, group_scale)))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("dtype", "group_size"), [(E2M1, 32), (E2M1, 128), (E4M3, 128)], ids=str)
def test_empty_batch_writes_nothing(device, dtype, group_size, shuffle):
    x, scale = randn(0, WIDTH, device=device), make_poisoned_buffer(4, 2, dtype=FP32, device=device)
    out = make_poisoned_buffer(4, WIDTH // (2 if dtype == E2M1 else 1), dtype=dtype, device=device)
    for row_count in (0, 4):
        aiter.dynamic_per_group_scaled_quant(out[:row_count], x, scale[:row_count], group_size, shuffle)
        aiter.dynamic_per_token_scaled_quant(out[:row_count], x, scale[:row_count], None, shuffle)
    assert_unwritten(out, scale)


def test_per_token_quantizer_takes_an_odd_width_and_flat_scales(device):
    x, out = make_inputs(device, (ROWS, 7))[0], make_poisoned_buffer(ROWS, 7, dtype=E4M3, device=device)
    aiter.dynamic_per_token_scaled_quant(out, x, scale := make_poisoned_buffer(ROWS, dtype=FP32, device=device))
    assert_quantized_equal((out, scale), x, "FP8")


def test_strided_buffers_are_indexed_through_their_strides(device):
    x, out = make_inputs(device)[0], make_poisoned_buffer(ROWS + 1, 2 * WIDTH, dtype=E4M3, device=device)[:, :WIDTH]
    scale = make_poisoned_buffer(ROWS, 4, dtype=FP32, device=device)
    aiter.dynamic_per_token_scaled_quant(out, x, scale[:, 1])
    assert_quantized_equal((out[:ROWS], scale[:, 1]), x, "FP8")
    aiter.dynamic_per_group_scaled_quant(out, x, scale[:, ::2], 128, False)
    assert_quantized_equal((out[:ROWS], scale[:, ::2]), x, "FP8", per=128, **FLOOR)


def test_shuffled_mx_quantizer_compiles_without_a_graph_break(device):
    x = make_inputs(device)[0]
    buffers = [
        [make_poisoned_buffer(*shape, dtype=torch.uint8, device=device) for shape in ((8, 128), (32, 8))]
        for _ in range(2)
    ]
    compiled = torch.compile(aiter.dynamic_per_group_scaled_quant, fullgraph=True, backend="aot_eager")
    for quantize, (out, scale) in zip((aiter.dynamic_per_group_scaled_quant, compiled), buffers, strict=True):
        quantize(out, x, scale)
    assert_bitwise_equal(*map(tuple, buffers))


def test_layer_norms(device):
    (x, residual, weight), (out, h) = make_inputs(device), make_poisoned_buffer(2, ROWS, WIDTH, device=device)
    bias = weight.flip(0)
    parameters = {"weight": weight, "bias": bias, "out_dtype": BF16}
    assert_bitwise_equal(aiter.layernorm2d_fwd(x, weight, bias), spec.evaluate("layer_norm", x, **parameters))
    assert_bitwise_equal(aiter.layer_norm(x, weight, bias), spec.evaluate("layer_norm", x, **parameters))
    aiter.layernorm2d_fwd_with_add(out, x, residual, h, weight, bias, 1e-5, x_bias=weight)
    expected = spec.evaluate("add_layer_norm", x.float() + weight, residual=residual, round_sum=False, **parameters)
    assert_bitwise_equal((out, h), expected)


def test_quantizers(device):
    x, out = make_inputs(device, (2, 3, WIDTH))[0], make_poisoned_buffer(2, 3, WIDTH, dtype=FNUZ, device=device)
    scale, scales = torch.tensor([0.01], device=device), make_poisoned_buffer(ROWS, 1, dtype=FP32, device=device)
    aiter.static_per_tensor_quant(out, x, scale)
    assert_quantized_equal((out, scale), x, "FP8", dtype=FNUZ, scale=0.01)
    aiter.dynamic_per_tensor_quant(out, x, scale)
    assert_quantized_equal((out, scale), x, "FP8", dtype=FNUZ, per="tensor")
    aiter.dynamic_per_token_scaled_quant(out, x, scales, scale_ub=torch.tensor([2.0], device=device))
    assert_quantized_equal((out, scales), x, "FP8", dtype=FNUZ, amax_bound=2.0)


def test_input_rows_as_quantization_groups(device):
    x, out = make_inputs(device)[0], make_poisoned_buffer(ROWS, WIDTH, dtype=torch.int8, device=device)
    scale = make_poisoned_buffer(ROWS, 2, dtype=FP32, device=device)
    aiter.dynamic_per_token_scaled_quant(out, x.view(-1, 128), scale, shuffle_scale=True)
    # Unlike the per-group quantizer, this function never shuffles INT8 scales.
    assert_quantized_equal((out, scale), x.view(-1, 128), "INT8", **FLOOR)
    aiter.dynamic_per_group_scaled_quant(out.zero_(), x, scale, 128)
    assert_quantized_equal((out, scale.view(2, ROWS).T), x.view(-1, 128), "INT8", **FLOOR)
    out, scale = (make_poisoned_buffer(ROWS, WIDTH // divisor, dtype=torch.uint8, device=device) for divisor in (2, 32))
    for groups in (x.view(-1, 32), x.view(-1, 32).repeat(1, 2)[:, :32]):
        aiter.dynamic_per_token_scaled_quant(out.zero_(), groups, scale)
        assert_quantized_equal((out, scale), x, "MXFP4", swizzled=False, **FLOOR)


def test_invalid_arguments_raise_before_any_write():
    (x, residual, weight), h = make_inputs("cpu"), make_poisoned_buffer(ROWS, WIDTH, device="cpu")
    fp4, e8m0 = (make_poisoned_buffer(ROWS, width, dtype=torch.uint8, device="cpu") for width in (WIDTH // 2, 8))
    fp8 = make_poisoned_buffer(ROWS, WIDTH, dtype=E4M3, device="cpu")
    scale = make_poisoned_buffer(ROWS, 4, dtype=FP32, device="cpu")
    with pytest.raises(NotImplementedError, match="num_rows is a tensor"):
        aiter.dynamic_per_token_scaled_quant(fp4, x, e8m0, num_rows=torch.tensor([2]))
    for out, scales, options, error, message in [
        (fp4, e8m0, (32, True), ValueError, "at least 256 bytes"),
        (fp4, e8m0, (), ValueError, "group_size must be nonzero"),
        (fp8, e8m0, (), TypeError, "scale must have dtype .*, got torch.uint8"),
        (fp8.view(torch.int8), e8m0, (32,), TypeError, "scale must have dtype .*, got torch.uint8"),
        (fp8, scale, (32,), ValueError, "at least 192 bytes"),
        (fp8, scale[:, :2], (128, True), ValueError, "scale must be contiguous, or a column-major"),
        (fp8[1:], scale, (64,), ValueError, "at least 6 rows"),
    ]:
        with pytest.raises(error, match=message):
            aiter.add_rmsnorm_quant(out, x, residual, h, scales, weight, EPS, *options)
    with pytest.raises(ValueError, match="out_before_quant must have shape"):
        aiter.rmsnorm2d_fwd_with_add_smoothquant(fp8, x, residual, h, weight, scale, weight, EPS, h[1:])
    with pytest.raises(ValueError, match="group_size must be one of"):
        aiter.dynamic_per_group_scaled_quant(fp8, x, scale, 16)
    with pytest.raises(ValueError, match=r"the row width of out must be .* got 256"):
        aiter.dynamic_per_token_scaled_quant(fp8, x.view(-1, 128)[1:], scale)
    with pytest.raises(ValueError, match="scale must be on the device of out"):
        aiter.dynamic_per_group_scaled_quant(fp4, x, e8m0.to("meta"), 64)
    assert_unwritten(h, fp4, e8m0, fp8, scale)
