"""vLLM's norms, quantizers and SwiGLU kernels, as in `vllm._custom_ops`, `fp8_utils` and `torch.ops._C`."""

import math
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import isonorm
from isonorm import INT8, Quantized, Rope, Scheme
from isonorm.compat.buffers import can_skip_views, require_views, view_nvfp4_scales, view_output
from isonorm.compat.quant_schemes import (
    ALLOCATE,
    NVFP4_ENCODINGS,
    bind_global_scale,
    bind_scale,
    cache_if_eager,
    get_engine_dynamic_scheme,
    get_engine_static_encoding,
    get_static_encoding,
    make_dynamic_int8_scheme,
    make_engine_fp8_scheme,
    raise_unsupported,
    replace_encoding,
)
from isonorm.core.int_math import round_up
from isonorm.ops.rowwise.checks import DEEPGEMM_ROW_MULTIPLE
from isonorm.recipe import Encoding

AMAX_FLOOR = 1 / 512
INT8_AMAX_FLOOR = 127 * 2.0**-23
MIN_POWER_OF_TWO_SCALE = 1e-10
MAX_8X4_LAYOUT_ROWS = 32


def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    """Write `RMSNorm(input) * weight` to `out`."""
    if weight is not None and weight.ndim == 2:  # one row per index of input's first dimension
        weight = weight.unflatten(1, (*[1] * (input.ndim - 2), -1))
    if can_skip_views():
        try:
            isonorm.rms_norm(input, weight, epsilon, out=out)
            return
        except ValueError:
            require_views()
    isonorm.rms_norm(input, weight, epsilon, out=view_output("out", out, input.shape))


def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float, *extra_args: Any
) -> None:
    """Overwrite `residual` with `input + residual`, and `input` with the RMSNorm of the rounded sum."""
    if extra_args:
        raise TypeError(
            f"fused_add_rms_norm takes (input, residual, weight, epsilon) and is in-place, but {4 + len(extra_args)} "
            "arguments were given; for (out, input, residual_in, residual_out, weight, epsilon), use "
            "isonorm.compat.aiter.rmsnorm2d_fwd_with_add"
        )
    isonorm.add_rms_norm(input, residual, weight, epsilon, out=input, residual_out=residual)


def rms_norm_static_fp8_quant(out: Tensor, input: Tensor, weight: Tensor, scale: Tensor, epsilon: float) -> None:
    """Quantize the RMSNorm of `input` into FP8 `out`, with the static per-tensor `scale`."""
    quant, out = bind_scale(get_engine_static_encoding(out.dtype, 0), scale), view_output("out", out, input.shape)
    isonorm.rms_norm(input, weight, epsilon, quant=quant, out=Quantized(out, ALLOCATE))


def fused_add_rms_norm_static_fp8_quant(
    out: Tensor, input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    """As `rms_norm_static_fp8_quant`, on `input + residual`, which overwrites `residual`."""
    quant, out = bind_scale(get_engine_static_encoding(out.dtype, 0), scale), view_output("out", out, input.shape)
    isonorm.add_rms_norm(
        input, residual, weight, epsilon, quant=quant, out=Quantized(out, ALLOCATE), residual_out=residual
    )


def rms_norm_dynamic_per_token_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the RMSNorm as FP8 or INT8 data and `[tokens, 1]` scales. `input` is added to `residual` in place."""
    return _run_quant_norm(input, residual, weight, epsilon, _get_fused_scheme(quant_dtype, None, "rows"), scale_ub)


def rms_norm_per_block_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    group_size: list[int],
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
    is_scale_transposed: bool = False,
    tma_alignment: int = 0,
) -> tuple[Tensor, Tensor]:
    """As `rms_norm_dynamic_per_token_quant`, with one scale per `group_size`, which is `[1, columns]`."""
    if len(group_size) != 2 or group_size[0] != 1:
        raise_unsupported("group_size", group_size, "it must be [1, columns]")
    if tma_alignment not in (0, DEEPGEMM_ROW_MULTIPLE):
        raise_unsupported("tma_alignment", tma_alignment, f"it must be 0 or {DEEPGEMM_ROW_MULTIPLE}")
    layout, out = _get_scale_layout(is_scale_transposed, tma_alignment != 0), None
    if layout == "columns" and input.ndim != 2:
        layout, out = "rows", _allocate_transposed_scales(input, group_size[1], layout)
    return _run_quant_norm(
        input, residual, weight, epsilon, _get_fused_scheme(quant_dtype, group_size[1], layout), scale_ub, out
    )


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
    output: Tensor | None = None,
    group_shape: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return FP8 data and its scale: the static `scale`, or a dynamic one per tensor or per token."""
    dtype, out = None, None
    if output is not None:
        dtype = output.dtype
        out = Quantized(output if num_token_padding else view_output("output", output, input.shape), ALLOCATE)
    if scale is None:
        quant = get_engine_dynamic_scheme(dtype, use_per_token_if_dynamic, num_token_padding, AMAX_FLOOR)
        result = isonorm.quantize(input, _bind_amax_bound(quant, scale_ub), out=out)
        quantized_data, scale = result.data, result.scale
    elif scale.numel() == 1:
        quantized_data = isonorm.quantize(
            input, Scheme(get_engine_static_encoding(dtype, num_token_padding), scale), out=out
        ).data
    else:
        quantized_data = _quantize_with_static_scales(
            input, get_engine_static_encoding(dtype, num_token_padding), scale, out, group_shape
        )
    return quantized_data if output is None else output, scale


def scaled_int8_quant(
    input: Tensor, scale: Tensor | None = None, azp: Tensor | None = None, symmetric: bool = True
) -> tuple[Tensor, Tensor, None]:
    """Return symmetric INT8 data, the static or per-token scale, and None for the zero point."""
    if not symmetric:
        raise_unsupported("symmetric", symmetric, "INT8 quantization is symmetric, with no zero point")
    if azp is not None:
        raise_unsupported("azp", azp, "INT8 quantization is symmetric, with no zero point")
    if scale is not None:
        return isonorm.quantize(input, bind_scale(get_static_encoding(torch.int8), scale)).data, scale, None
    result = isonorm.quantize(input, _INT8_SCHEME)
    return result.data, result.scale, None


def scaled_fp4_quant(
    input: Tensor,
    input_global_scale: Tensor,
    is_sf_swizzled_layout: bool = True,
    backend: str = "none",
    padded_n: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return 2-D uint8 NVFP4 data and e4m3 scales, for `input` zero-padded to `padded_n` columns."""
    if "trtllm" in backend and math.prod(input.shape[:-1]) <= MAX_8X4_LAYOUT_ROWS:
        raise_unsupported("backend", backend, f"up to {MAX_8X4_LAYOUT_ROWS} rows, it uses the 8 x 4 scale layout")
    if padded_n is not None and padded_n != input.size(-1):
        if padded_n < input.size(-1):
            raise ValueError(f"padded_n must be at least input's width, {input.size(-1)}, got {padded_n}")
        input = F.pad(input, (0, padded_n - input.size(-1)))
    result = isonorm.quantize(
        input, bind_global_scale(NVFP4_ENCODINGS[is_sf_swizzled_layout, True, False, 2], input_global_scale)
    )
    quantized_data = result.data
    return quantized_data if quantized_data.ndim == 2 else quantized_data.view(
        -1, quantized_data.shape[-1]
    ), result.scale


def per_token_group_quant_fp8(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
    tma_aligned_scales: bool = False,
    out_q: Tensor | None = None,
    use_ue8m0: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Return FP8 data and float32 scales, one per `group_size` columns.

    `use_ue8m0=None` follows vLLM's DeepGEMM setting if vLLM is imported, and is otherwise False.
    """
    layout = _get_scale_layout(column_major_scales, tma_aligned_scales)
    out = None if out_q is None else Quantized(out_q, ALLOCATE)
    if column_major_scales and x.ndim != 2:
        layout, out = "rows", _allocate_transposed_scales(x, group_size, layout, out_q)
    power_of_two = _vllm_uses_ue8m0() if use_ue8m0 is None else use_ue8m0
    result = isonorm.quantize(x, _get_group_scheme(dtype, group_size, eps, power_of_two, layout), out=out)
    return result.data, result.scale


def fused_qk_norm_rope(
    qkv: Tensor,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor | None,
    is_neox: bool,
    position_ids: Tensor | None,
    forced_token_heads_per_warp: int = -1,
) -> None:
    """Apply per-head RMSNorm and rotary embedding in place to Q and K of the packed `[tokens, heads * dim]` `qkv`."""
    head_counts = (num_heads_q, num_heads_k, num_heads_v)
    q, k, _ = qkv.view(qkv.shape[0], sum(head_counts), head_dim).split_with_sizes(head_counts, 1)
    rope = None
    if cos_sin_cache is not None:
        if position_ids is None:
            raise ValueError("position_ids must be a tensor when cos_sin_cache is given, got None")
        pair_count = cos_sin_cache.shape[-1] // 2
        cos, sin = cos_sin_cache.split_with_sizes((pair_count, pair_count), -1)  # faster than `chunk`
        rope = Rope(cos, sin, position_ids.unsqueeze(-1), interleaved=not is_neox, round_before=False)
    isonorm.qk_rms_norm(q, k, q_weight, k_weight, eps, rope=rope, q_out=q, k_out=k)


def silu_and_mul(out: Tensor, input: Tensor) -> None:
    """Write `SiLU(gate) * up` to `out`, where `gate` and `up` are the halves of `input`'s last dimension."""
    gate, up = input.chunk(2, -1)
    isonorm.silu_mul(gate, up, round_before_mul=True, out=view_output("out", out, gate.shape))


def silu_and_mul_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """As `silu_and_mul`, into FP8 `out` with the static per-tensor `scale`."""
    gate, up = input.chunk(2, -1)
    quant, out = bind_scale(get_engine_static_encoding(out.dtype, 0), scale), view_output("out", out, gate.shape)
    isonorm.silu_mul(gate, up, round_before_mul=True, quant=quant, out=Quantized(out, ALLOCATE))


def silu_and_mul_nvfp4_quant(
    result: Tensor, result_block_scale: Tensor, input: Tensor, input_global_scale: Tensor
) -> None:
    """As `silu_and_mul`, into NVFP4 `result` and swizzled `result_block_scale`."""
    gate, up = input.chunk(2, -1)
    quant = bind_global_scale(NVFP4_ENCODINGS[True, True, True, 2], input_global_scale)
    quantized_data = view_output("result", result, (*gate.shape[:-1], gate.shape[-1] // 2))
    scales = view_nvfp4_scales("result_block_scale", result_block_scale, quantized_data)
    isonorm.silu_mul(gate, up, quant=quant, out=Quantized(quantized_data, scales))


def silu_and_mul_per_block_quant(
    input: Tensor,
    group_size: int,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return SwiGLU as quantized data and per-group scales. Here `scale_ub` bounds the scale, not the amax."""
    gate, up = input.chunk(2, -1)
    quant = _get_fused_scheme(quant_dtype, group_size, _get_scale_layout(is_scale_transposed, False))
    if scale_ub is not None:
        quant = _bind_amax_bound(quant, scale_ub * quant.encoding.maximum)
    result = isonorm.silu_mul(gate, up, quant=quant, round_before_quant=False)
    return result.data, result.scale


def _run_quant_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    quant: Scheme,
    scale_ub: Tensor | None,
    out: Quantized | None = None,
) -> tuple[Tensor, Tensor]:
    quant = _bind_amax_bound(quant, scale_ub)
    if residual is None:
        y = isonorm.rms_norm(x, weight, eps, round_before_weight=True, quant=quant, out=out)
    else:
        y, _ = isonorm.add_rms_norm(
            x,
            residual,
            weight,
            eps,
            round_sum=False,
            round_before_weight=True,
            quant=quant,
            out=out,
            residual_out=residual,
        )
    return y.data, y.scale


def _quantize_with_static_scales(
    x: Tensor, encoding: Encoding, scale: Tensor, out: Quantized | None, group_shape: tuple[int, int] | None
) -> Tensor:
    """Quantize `x` with one element of `scale` per block."""
    if x.ndim != 2 or scale.ndim > 2:
        raise ValueError(
            "with multiple scales, input must be 2-D and scale at most 2-D, "
            f"got shapes {tuple(x.shape)} and {tuple(scale.shape)}"
        )
    row_count, width = x.shape
    if scale.ndim == 1:
        if group_shape is None or -1 not in group_shape:
            raise ValueError(f"group_shape must be (1, -1) or (-1, 1) for a 1-D scale, got {group_shape}")
        scale = scale.unsqueeze(0 if group_shape[0] == -1 else 1)
    row_block_count, column_block_count = scale.shape
    if row_block_count in (1, row_count) and column_block_count in (1, width):
        return isonorm.quantize(x, Scheme(encoding, scale), out=out).data
    if not scale.numel() or row_count % row_block_count or width % column_block_count:
        raise ValueError(f"scale's shape must divide input's shape, {tuple(x.shape)}, got {tuple(scale.shape)}")
    if encoding.pad_rows > row_count:
        raise_unsupported("num_token_padding", encoding.pad_rows, "static per-group scales cannot be padded")
    blocked_shape = (row_block_count, row_count // row_block_count, column_block_count, width // column_block_count)
    quant = Scheme(encoding._replace(pad_rows=0), scale[:, None, :, None])
    result = isonorm.quantize(
        x.view(blocked_shape), quant, out=out and Quantized(out.data.view(blocked_shape), ALLOCATE)
    )
    return result.data.view(row_count, width) if out is None else out.data


def _allocate_transposed_scales(
    x: Tensor, group_size: int, layout: str, quantized_data: Tensor | None = None
) -> Quantized:
    """Allocate scales that are column-major within each matrix of the batch."""
    *batch_shape, row_count, width = x.shape
    padded_row_count = round_up(row_count, DEEPGEMM_ROW_MULTIPLE) if layout == "columns" else row_count
    scales = x.new_empty((*batch_shape, width // group_size, padded_row_count), dtype=torch.float32).mT[
        ..., :row_count, :
    ]
    return Quantized(ALLOCATE if quantized_data is None else quantized_data, scales)


def _get_scale_layout(is_transposed: bool, is_tma_aligned: bool) -> str:
    return "rows" if not is_transposed else "columns" if is_tma_aligned else "unpadded columns"


def _bind_amax_bound(quant: Scheme, amax_bound: Tensor | None) -> Scheme:
    return quant if amax_bound is None else Scheme(quant.encoding, None, None, amax_bound)


_INT8_SCHEME = replace_encoding(INT8(), scale_rank=2)


@cache_if_eager
def _get_fused_scheme(dtype: torch.dtype, group_size: int | None, layout: str) -> Scheme:
    if dtype == torch.int8:
        return replace_encoding(make_dynamic_int8_scheme(group_size, INT8_AMAX_FLOOR), layout=layout, scale_rank=2)
    return replace_encoding(
        make_engine_fp8_scheme(dtype, per=group_size, amax_floor=AMAX_FLOOR), layout=layout, scale_rank=2
    )


@cache_if_eager
def _get_group_scheme(
    dtype: torch.dtype | None, group_size: int, eps: float, power_of_two: bool, layout: str
) -> Scheme:
    scheme = make_engine_fp8_scheme(dtype, per=group_size, amax_floor=eps, power_of_two=power_of_two)
    min_amax = MIN_POWER_OF_TWO_SCALE * scheme.encoding.maximum if power_of_two else 0.0
    return replace_encoding(scheme, layout=layout, amax_floor=max(scheme.encoding.amax_floor, min_amax))


def _vllm_uses_ue8m0() -> bool:
    deep_gemm = sys.modules.get("vllm.utils.deep_gemm")
    return deep_gemm is not None and deep_gemm.is_deep_gemm_e8m0_used()
