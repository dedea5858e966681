"""The overhead of each shim in `isonorm.compat` over the call that it wraps, on one row.

The direct call reuses a prebuilt scheme and `Quantized`, and creates only the views that any caller would need.
"""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from isonorm import (
    FP8,
    INT8,
    MXFP8,
    NVFP4,
    Quantized,
    Rope,
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    linear,
    qk_rms_norm,
    quantize,
    rms_norm,
    silu_mul,
)
from isonorm.bench import timing
from isonorm.bench.cases import EPS
from isonorm.bench.runner import Result
from isonorm.compat import aiter, flashinfer, sglang, trtllm, vllm
from isonorm.compat.quant_schemes import ALLOCATE

WIDTH, HEAD_COUNTS, HEAD_SIZE, REPEATS = 4096, (24, 4, 4), 128, 9

Call = Callable[[], Any]


@torch.no_grad()
def measure_shims(device: torch.device) -> Iterator[Result]:
    for name, (shim, direct) in _make_call_pairs(device).items():
        repeats = [timing.measure_eager_times({"isonorm": [direct], "shim": [shim]}, device) for _ in range(REPEATS)]
        times = {key: statistics.median(repeat[key] for repeat in repeats) for key in repeats[0]}
        yield Result(name, (1, WIDTH), "bfloat16", 0, eager=times)


def _make_call_pairs(device: torch.device) -> dict[str, tuple[Call, Call]]:
    def make_random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device).bfloat16()

    x = make_random(1, WIDTH)
    residual = make_random(1, WIDTH)
    y = make_random(1, WIDTH)
    h = make_random(1, WIDTH)
    weight = make_random(WIDTH)
    packed = make_random(1, 2 * WIDTH)
    scale = torch.ones(1, device=device)
    positions = x.new_zeros(1).long()
    cache = make_random(8, HEAD_SIZE)
    head_weight = make_random(HEAD_SIZE)
    per_token, static, per_group, padded = FP8(), FP8(scale=scale), FP8(128, column_major=True), FP8(pad_rows=17)
    int8, fp4, mxfp8, rows_fp4 = INT8(), NVFP4(scale), MXFP8(), NVFP4(scale, swizzled=False)
    x_fp8, matrix, x_fp4 = quantize(x, per_token), quantize(make_random(16, WIDTH), per_token), quantize(x, fp4)
    transposed_matrix = matrix.data.t()
    x_3d = x[None]
    residual_3d = residual[None]
    modulation = make_random(1, 1, WIDTH)
    layer = sglang.RMSNorm(WIDTH, EPS, weight_dtype=x.dtype).to(device)
    static_out = Quantized(x_fp8.data, ALLOCATE)
    fp4_bytes = x_fp4.data.view(torch.uint8)
    scale_bytes = x_fp4.scale.view(torch.uint8)
    in_place_args: Any = {"out": x, "residual_out": residual} if device.type == "cuda" else {}

    def bind_static_out(call: Callable[..., Any], *tensors: Any, **options: Any) -> Call:
        def run() -> Any:
            static_out.scale = ALLOCATE
            return call(*tensors, quant=static, out=static_out, **options)

        return run

    def run_qk_norm_rope() -> Any:
        queries, keys, _ = x.view(1, -1, HEAD_SIZE).split_with_sizes(HEAD_COUNTS, 1)
        cos, sin = cache.chunk(2, -1)
        rope = Rope(cos, sin, positions.unsqueeze(-1), round_before=False)
        return qk_rms_norm(queries, keys, head_weight, head_weight, EPS, rope=rope, q_out=queries, k_out=keys)

    return {
        "aiter.rmsnorm2d_fwd": (lambda: aiter.rmsnorm2d_fwd(x, weight, EPS), lambda: rms_norm(x, weight, EPS)),
        "aiter.add_rmsnorm": (
            lambda: aiter.add_rmsnorm(y, x, residual, h, weight, EPS),
            lambda: add_rms_norm(x, residual, weight, EPS, round_sum=False, out=y, residual_out=h),
        ),
        "aiter.add_rmsnorm_quant": (
            lambda: aiter.add_rmsnorm_quant(x_fp8.data, x, residual, h, x_fp8.scale, weight, EPS),
            lambda: add_rms_norm(x, residual, weight, EPS, round_sum=False, quant=per_token, out=x_fp8, residual_out=h),
        ),
        "aiter.dynamic_per_token_scaled_quant": (
            lambda: aiter.dynamic_per_token_scaled_quant(x_fp8.data, x, x_fp8.scale),
            lambda: quantize(x, per_token, out=x_fp8),
        ),
        "flashinfer.rmsnorm": (lambda: flashinfer.rmsnorm(x, weight, EPS), lambda: rms_norm(x, weight, EPS)),
        "flashinfer.fused_add_rmsnorm": (
            lambda: flashinfer.fused_add_rmsnorm(x, residual, weight, EPS),
            lambda: add_rms_norm(x, residual, weight, EPS, round_sum=False, out=x, residual_out=residual),
        ),
        "flashinfer.fused_add_rmsnorm_quant": (
            lambda: flashinfer.fused_add_rmsnorm_quant(x_fp8.data, x, residual, weight, scale, EPS),
            bind_static_out(add_rms_norm, x, residual, weight, EPS, round_sum=False, residual_out=residual),
        ),
        "flashinfer.rmsnorm_fp4quant": (
            lambda: flashinfer.rmsnorm_fp4quant(x, weight, None, None, scale),
            lambda: rms_norm(x, weight, EPS, quant=rows_fp4),
        ),
        "flashinfer.fused_dit_gate_residual_layernorm_scale_shift": (
            lambda: flashinfer.fused_dit_gate_residual_layernorm_scale_shift(
                x_3d, residual_3d, modulation, modulation, modulation
            ),
            lambda: add_layer_norm(
                x_3d, residual_3d, eps=EPS, gate=modulation, round_sum=False, mod_scale=modulation, mod_shift=modulation
            ),
        ),
        "flashinfer.fp4_quantize": (lambda: flashinfer.fp4_quantize(x, scale), lambda: quantize(x, fp4)),
        "flashinfer.mxfp8_quantize": (lambda: flashinfer.mxfp8_quantize(x), lambda: quantize(x, mxfp8)),
        "vllm.rms_norm": (lambda: vllm.rms_norm(y, x, weight, EPS), lambda: rms_norm(x, weight, EPS, out=y)),
        "vllm.fused_add_rms_norm": (
            lambda: vllm.fused_add_rms_norm(x, residual, weight, EPS),
            lambda: add_rms_norm(x, residual, weight, EPS, out=x, residual_out=residual),
        ),
        "vllm.rms_norm_dynamic_per_token_quant": (
            lambda: vllm.rms_norm_dynamic_per_token_quant(x, weight, EPS, x_fp8.data.dtype),
            lambda: rms_norm(x, weight, EPS, round_before_weight=True, quant=per_token),
        ),
        "vllm.scaled_fp8_quant": (lambda: vllm.scaled_fp8_quant(x, scale), lambda: quantize(x, static)),
        "vllm.scaled_int8_quant": (lambda: vllm.scaled_int8_quant(x), lambda: quantize(x, int8)),
        "vllm.scaled_fp4_quant": (lambda: vllm.scaled_fp4_quant(x, scale), lambda: quantize(x, fp4)),
        "vllm.per_token_group_quant_fp8": (
            lambda: vllm.per_token_group_quant_fp8(x, 128, 1e-10, None, True, True),
            lambda: quantize(x, per_group),
        ),
        "vllm.fused_qk_norm_rope": (
            lambda: vllm.fused_qk_norm_rope(
                x, *HEAD_COUNTS, HEAD_SIZE, EPS, head_weight, head_weight, cache, True, positions
            ),
            run_qk_norm_rope,
        ),
        "vllm.silu_and_mul": (
            lambda: vllm.silu_and_mul(y, packed),
            lambda: silu_mul(*packed.chunk(2, -1), round_before_mul=True, out=y),
        ),
        "sglang.RMSNorm.forward": (
            lambda: layer.forward(x, residual),
            lambda: add_rms_norm(x, residual, layer.weight, EPS, round_sum=False, **in_place_args),
        ),
        "sglang.scaled_fp8_quant": (lambda: sglang.scaled_fp8_quant(x, None, 17, True), lambda: quantize(x, padded)),
        "sglang.apply_fp8_linear": (
            lambda: sglang.apply_fp8_linear(x, transposed_matrix, matrix.scale),
            lambda: linear(quantize(x, per_token), Quantized(transposed_matrix.t(), matrix.scale)),
        ),
        "trtllm.fused_adaptive_layernorm_quant": (
            lambda: trtllm.fused_adaptive_layernorm_quant(x, None, None, y, y, scale, 1, EPS),
            lambda: layer_norm(x, eps=EPS, mod_scale=y, mod_shift=y, quant=fp4, round_before_quant=False),
        ),
        "trtllm.nvfp4_gemm": (
            lambda: trtllm.nvfp4_gemm(fp4_bytes, fp4_bytes, scale_bytes, scale_bytes, scale, x.dtype),
            lambda: linear(x_fp4, x_fp4),
        ),
    }
