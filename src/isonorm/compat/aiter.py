"""AITER's norms and quantizers. Unless they return a tensor, they write into their arguments."""

import math

import torch
from torch import Tensor

import isonorm
from isonorm import Quantized, Scheme
from isonorm.compat.aiter_scales import (
    AMAX_FLOOR,
    PER_TOKEN_SCHEMES,
    QuantOutputs,
    get_scheme,
    prepare_outputs,
    store_e8m0_scales,
)
from isonorm.compat.buffers import can_skip_views, require_views, view_output
from isonorm.compat.quant_schemes import ALLOCATE, FP4_DTYPES, bind_scale, get_static_encoding, raise_unsupported
from isonorm.core.validation import check_tensor

GROUP_SIZES = (32, 64, 128)


def rmsnorm(out: Tensor, input: Tensor, weight: Tensor, epsilon: float, gemma_norm: bool = False) -> None:
    """Write `RMSNorm(input) * weight` to `out`. With `gemma_norm`, the factor is `1 + weight`."""
    if can_skip_views():
        try:
            isonorm.rms_norm(input, weight, epsilon, weight_offset=gemma_norm, out=out)
            return
        except ValueError:
            require_views()
    isonorm.rms_norm(input, weight, epsilon, weight_offset=gemma_norm, out=view_output("out", out, input.shape))


def rms_norm_cu(out: Tensor, input: Tensor, weight: Tensor, epsilon: float) -> None:
    """Write `RMSNorm(input) * weight` to `out`."""
    rmsnorm(out, input, weight, epsilon)


def fused_add_rms_norm_cu(input: Tensor, residual_in: Tensor, weight: Tensor, epsilon: float) -> None:
    """Overwrite `input` with the result, and `residual_in` with the sum."""
    isonorm.add_rms_norm(input, residual_in, weight, epsilon, round_sum=False, out=input, residual_out=residual_in)


def rms_norm(input: Tensor, weight: Tensor, epsilon: float, use_model_sensitive_rmsnorm: int = 0) -> Tensor:
    """Return `RMSNorm(input) * weight`. `use_model_sensitive_rmsnorm` rounds before the weight."""
    return isonorm.rms_norm(input, weight, epsilon, round_before_weight=use_model_sensitive_rmsnorm != 0)


rmsnorm2d_fwd = rms_norm


def add_rmsnorm(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    epsilon: float,
    gemma_norm: bool = False,
) -> None:
    """Write `input + residual_in` to `residual_out`, and the RMSNorm of the unrounded sum to `out`."""
    rmsnorm2d_fwd_with_add(out, input, residual_in, residual_out, weight, epsilon, gemma_norm)


def rmsnorm2d_fwd_with_add(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    epsilon: float,
    gemma_norm: bool = False,
    use_model_sensitive_rmsnorm: int = 0,
) -> None:
    """As `add_rmsnorm`. `use_model_sensitive_rmsnorm` rounds the sum, and rounds before the weight."""
    is_model_sensitive = use_model_sensitive_rmsnorm != 0
    if not (skips_views := can_skip_views()):
        out = view_output("out", out, input.shape)
        residual_in, residual_out = _view_residuals(residual_in, residual_out, input.shape)
    try:
        isonorm.add_rms_norm(
            input,
            residual_in,
            weight,
            epsilon,
            weight_offset=gemma_norm,
            round_sum=is_model_sensitive,
            round_before_weight=is_model_sensitive,
            out=out,
            residual_out=residual_out,
        )
        return
    except ValueError:
        if not skips_views:
            raise
        require_views()
    rmsnorm2d_fwd_with_add(out, input, residual_in, residual_out, weight, epsilon, gemma_norm, is_model_sensitive)


def rmsnorm2d_fwd_with_add_ck(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
) -> None:
    """As `rmsnorm2d_fwd_with_add`, without `gemma_norm`."""
    rmsnorm2d_fwd_with_add(out, input, residual_in, residual_out, weight, epsilon, False, use_model_sensitive_rmsnorm)


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    scale: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int = 0,
    shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """Quantize the RMSNorm of `input` into `out` and `scale`, per token or per `group_size` columns."""
    _run_dynamic_quant_norm(
        out, scale, group_size, shuffle_scale, input, None, None, weight, epsilon, False, gemma_norm
    )


def add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    scale: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int = 0,
    shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """As `rmsnorm_quant`, on `input + residual_in`, which is also written to `residual_out`."""
    _run_dynamic_quant_norm(
        out, scale, group_size, shuffle_scale, input, residual_in, residual_out, weight, epsilon, False, gemma_norm
    )


def rmsnorm2d_fwd_with_dynamicquant(
    out: Tensor,
    input: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
    group_size: int = 0,
    shuffle_scale: bool = False,
) -> None:
    """As `rmsnorm_quant`. `use_model_sensitive_rmsnorm` is ignored with `group_size` or `shuffle_scale`."""
    is_model_sensitive = use_model_sensitive_rmsnorm != 0 and not (group_size or shuffle_scale)
    _run_dynamic_quant_norm(
        out, yscale, group_size, shuffle_scale, input, None, None, weight, epsilon, is_model_sensitive, False
    )


def rmsnorm2d_fwd_with_add_dynamicquant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
    group_size: int = 0,
    shuffle_scale: bool = False,
) -> None:
    """As `rmsnorm2d_fwd_with_dynamicquant`, on `input + residual_in`, which is also written to `residual_out`."""
    is_model_sensitive = use_model_sensitive_rmsnorm != 0 and not (group_size or shuffle_scale)
    _run_dynamic_quant_norm(
        out,
        yscale,
        group_size,
        shuffle_scale,
        input,
        residual_in,
        residual_out,
        weight,
        epsilon,
        is_model_sensitive,
        False,
    )


def rmsnorm2d_fwd_with_smoothquant(
    out: Tensor,
    input: Tensor,
    xscale: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
) -> None:
    """Quantize the RMSNorm of `input`, times the per-column `xscale`, per token into `out` and `yscale`."""
    quant, quantized = _prepare_smooth_outputs(out, xscale, yscale, input)
    _run_quant_norm(quant, quantized, input, None, None, weight, epsilon, use_model_sensitive_rmsnorm != 0)


def rmsnorm2d_fwd_with_add_smoothquant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    xscale: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    out_before_quant: Tensor | None = None,
    use_model_sensitive_rmsnorm: int = 0,
) -> None:
    """As `rmsnorm2d_fwd_with_smoothquant`, with a residual. `out_before_quant` receives the product with `xscale`."""
    quant, quantized = _prepare_smooth_outputs(out, xscale, yscale, input)
    residuals, unrounded = _view_residuals(residual_in, residual_out, input.shape), None
    if out_before_quant is not None:
        check_tensor("out_before_quant", out_before_quant, (input.dtype,), input, "input")
        out_before_quant = view_output("out_before_quant", out_before_quant, input.shape)
        unrounded = input.new_empty(input.shape, dtype=torch.float32)
    is_model_sensitive = use_model_sensitive_rmsnorm != 0
    _run_quant_norm(quant, quantized, input, *residuals, weight, epsilon, is_model_sensitive, False, unrounded)
    if out_before_quant is not None and unrounded is not None:
        out_before_quant.copy_(unrounded.mul_(xscale))


def layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    x_bias: Tensor | None = None,
) -> Tensor:
    """Return the LayerNorm of `input + x_bias`, in the dtype of `input`."""
    return isonorm.layer_norm(_add_bias(input, x_bias), weight, bias, epsilon, out_dtype=input.dtype)


def layernorm2d_fwd(
    input: Tensor, weight: Tensor, bias: Tensor, epsilon: float = 1e-5, x_bias: Tensor | None = None
) -> Tensor:
    """As `layer_norm`."""
    return layer_norm(input, weight, bias, epsilon, x_bias)


def layernorm2d_fwd_with_add(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float,
    x_bias: Tensor | None = None,
) -> None:
    """Write `input + x_bias + residual_in` to `residual_out`, and the LayerNorm of the unrounded sum to `out`."""
    shape = input.shape
    residual_in, residual_out = _view_residuals(residual_in, residual_out, shape)
    isonorm.add_layer_norm(
        _add_bias(input, x_bias),
        residual_in,
        weight,
        bias,
        epsilon,
        round_sum=False,
        out_dtype=input.dtype,
        out=view_output("out", out, shape),
        residual_out=residual_out,
    )


def static_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """Quantize `input / scale` into `out`, which is FP8 or INT8. `scale` has one element."""
    quantized = Quantized(view_output("out", out, input.shape), ALLOCATE)
    isonorm.quantize(input, bind_scale(get_static_encoding(out.dtype), scale), out=quantized)


def dynamic_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """Quantize `input` into `out`, and write the per-tensor scale to `scale`."""
    quantized = Quantized(view_output("out", out, input.shape), scale)
    isonorm.quantize(input, get_scheme(out.dtype, "tensor", 0.0), out=quantized)


def dynamic_per_token_scaled_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    scale_ub: Tensor | None = None,
    shuffle_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> None:
    """Quantize `input` into `out` and `scales`, with one scale per row.

    A row of 32, 64 or 128 columns is a quantization group, and a row of `out` may hold several groups.
    """
    shape = input.shape
    if (width := shape[-1]) in GROUP_SIZES:
        input = _merge_groups(input, out)
        # AITER treats each INT8 group as a row of its own here, so the transposition has no effect.
        shuffle = shuffle_scale and out.dtype != torch.int8
        outputs = prepare_outputs(out, scales, input.shape, width, shuffle, AMAX_FLOOR)
    else:
        quant = PER_TOKEN_SCHEMES.get((out.dtype, 0.0))
        if quant is not None and scale_ub is None and num_rows is None and can_skip_views():
            try:
                isonorm.quantize(input, quant, out=Quantized(out, scales))
                return
            except (TypeError, ValueError):
                require_views()
        outputs = prepare_outputs(out, scales, shape, 0, False, 0.0)
    _quantize_input(outputs, input, scale_ub, num_rows)


def dynamic_per_group_scaled_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    group_size: int = 32,
    shuffle_scale: bool = True,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> None:
    """Quantize `input` into `out` and `scales`, with one scale per `group_size` columns."""
    if group_size not in GROUP_SIZES:
        raise ValueError(f"group_size must be one of {GROUP_SIZES}, got {group_size!r}")
    outputs = prepare_outputs(out, scales, input.shape, group_size, shuffle_scale, AMAX_FLOOR)
    _quantize_input(outputs, input, None, num_rows)


def dynamic_per_group_scaled_quant_fp4(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    group_size: int = 32,
    shuffle_scale: bool = True,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> None:
    """As `dynamic_per_group_scaled_quant`, for packed FP4 `out` only."""
    check_tensor("out", out, FP4_DTYPES)
    dynamic_per_group_scaled_quant(out, input, scales, group_size, shuffle_scale, num_rows, num_rows_factor)


def _add_bias(input: Tensor, x_bias: Tensor | None) -> Tensor:
    return input if x_bias is None else input.float() + x_bias


def _merge_groups(input: Tensor, out: Tensor) -> Tensor:
    """Reshape an input whose rows are groups to the row width of `out`."""
    width = out.shape[-1] * (2 if out.dtype in FP4_DTYPES else 1)
    if out.ndim == 1 and width >= input.numel():
        return input.reshape(-1)
    if not width or width % input.shape[-1] or input.numel() % width:
        raise ValueError(
            f"the row width of out must be a multiple of input's width, {input.shape[-1]}, "
            f"and divide its {input.numel()} elements, got {width}"
        )
    shape = (*out.shape[:-1], width)
    return input.reshape(shape if math.prod(shape) == input.numel() else (input.numel() // width, width))


def _quantize_input(outputs: QuantOutputs, input: Tensor, scale_ub: Tensor | None, num_rows: Tensor | None) -> None:
    if num_rows is not None:
        raise_unsupported("num_rows", num_rows, "every row is quantized, so slice the tensors or omit num_rows")
    quant, quantized, e8m0_scales = outputs
    isonorm.quantize(input, quant if scale_ub is None else Scheme(quant.encoding, amax_bound=scale_ub), out=quantized)
    if e8m0_scales is not None:
        store_e8m0_scales(e8m0_scales, quantized.scale)


def _view_residuals(residual_in: Tensor, residual_out: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    return view_output("residual_in", residual_in, shape), view_output("residual_out", residual_out, shape)


def _prepare_smooth_outputs(out: Tensor, xscale: Tensor, yscale: Tensor, input: Tensor) -> tuple[Scheme, Quantized]:
    encoding = get_scheme(out.dtype, None, 0.0).encoding  # raises for FP4
    _, quantized, _ = prepare_outputs(out, yscale, input.shape, 0, False, 0.0)
    return Scheme(encoding, None, xscale), quantized


def _run_dynamic_quant_norm(
    out: Tensor,
    scales: Tensor,
    group_size: int,
    shuffle: bool,
    input: Tensor,
    residual: Tensor | None,
    residual_out: Tensor | None,
    weight: Tensor,
    epsilon: float,
    is_model_sensitive: bool,
    gemma_norm: bool,
) -> None:
    """Run RMSNorm with dynamic quantization, in the format that the dtypes of `out` and `scales` select."""
    quant = None if group_size else PER_TOKEN_SCHEMES.get((out.dtype, AMAX_FLOOR))
    if quant is not None and can_skip_views():
        try:
            quantized = Quantized(out, scales)
            _run_quant_norm(
                quant, quantized, input, residual, residual_out, weight, epsilon, is_model_sensitive, gemma_norm
            )
            return
        except (TypeError, ValueError):
            require_views()

    if not group_size and out.dtype in FP4_DTYPES:
        raise ValueError(f"group_size must be nonzero for a norm with FP4 output, got {group_size!r}")
    shape = input.shape
    quant, quantized, e8m0_scales = prepare_outputs(out, scales, shape, group_size, shuffle, AMAX_FLOOR)
    if residual is not None and residual_out is not None:
        residual, residual_out = _view_residuals(residual, residual_out, shape)
    _run_quant_norm(quant, quantized, input, residual, residual_out, weight, epsilon, is_model_sensitive, gemma_norm)
    if e8m0_scales is not None:
        store_e8m0_scales(e8m0_scales, quantized.scale)


def _run_quant_norm(
    quant: Scheme,
    quantized: Quantized,
    input: Tensor,
    residual: Tensor | None,
    residual_out: Tensor | None,
    weight: Tensor,
    epsilon: float,
    is_model_sensitive: bool,
    gemma_norm: bool = False,
    unrounded_out: Tensor | None = None,
) -> None:
    """Quantize the float32 product with the weight, which is not rounded even if `is_model_sensitive`."""
    if residual is None:
        isonorm.rms_norm(
            input,
            weight,
            epsilon,
            weight_offset=gemma_norm,
            round_before_weight=is_model_sensitive,
            round_before_quant=False,
            quant=quant,
            out=quantized,
        )
    else:
        isonorm.add_rms_norm(
            input,
            residual,
            weight,
            epsilon,
            weight_offset=gemma_norm,
            round_sum=is_model_sensitive,
            round_before_weight=is_model_sensitive,
            round_before_quant=False,
            out_dtype=None if unrounded_out is None else torch.float32,
            quant=quant,
            out=quantized,
            residual_out=residual_out,
            unquantized_out=unrounded_out,
        )
