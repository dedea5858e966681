"""SGLang's linear layers on isonorm. Parameters are read at each call, so that weight updates take effect."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.quantization.compressed_tensors.schemes import CompressedTensorsW8A8Fp8
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import Tensor

import isonorm
from isonorm import FP8, Quantized
from isonorm.integrations.checks import UnsupportedServerError
from isonorm.integrations.layers import apply_fp8_linear

_BLOCK_SIZE = 128
_QUANTIZATION_REMEDY = "Serve a 16-bit or FP8 checkpoint, without --quantization"

LinearFunction = Callable[[Tensor], Tensor]


def make_linear_function(layer: Any) -> LinearFunction:
    """Return the function that computes `layer`. Raises UnsupportedServerError for any quantization but FP8 W8A8."""
    method = getattr(layer, "scheme", None) or layer.quant_method
    if type(method) is UnquantizedLinearMethod:
        return functools.partial(_apply_linear, layer)
    if type(method) is Fp8LinearMethod and method.is_checkpoint_fp8_serialized and not method.use_mxfp8:
        scale_name = "weight_scale_inv" if method.block_quant else "weight_scale"
        has_power_of_two_scales = method.quant_config.scale_fmt == "ue8m0"
        return _make_fp8_function(layer, scale_name, method.weight_block_size, has_power_of_two_scales)
    if type(method) is CompressedTensorsW8A8Fp8:
        return _make_fp8_function(layer, "weight_scale", method.weight_block_size, False)
    raise UnsupportedServerError(
        f"a linear layer is quantized by {type(method).__name__}, and not stored as FP8 with float32 scales",
        _QUANTIZATION_REMEDY,
    )


def _apply_linear(layer: Any, x: Tensor) -> Tensor:
    return isonorm.linear(x, layer.weight.data, _get_bias(layer))


def _get_bias(layer: Any) -> Tensor | None:
    return None if layer.bias is None else layer.bias.data


def _make_fp8_function(layer: Any, scale_name: str, block_size: Any, has_power_of_two_scales: bool) -> LinearFunction:
    if block_size is not None:
        if list(block_size) != [_BLOCK_SIZE, _BLOCK_SIZE]:
            raise UnsupportedServerError(
                f"weight_block_size must be [128, 128], got {block_size}", _QUANTIZATION_REMEDY
            )
        input_scheme = FP8(per=_BLOCK_SIZE, power_of_two=has_power_of_two_scales)
    elif (input_scale := getattr(layer, "input_scale", None)) is not None:
        # Packed projections share their input, so they need one scale. The largest saturates no calibrated value.
        input_scheme = FP8(scale=input_scale.data.fill_(input_scale.data.max())[0])
    else:
        input_scheme = FP8(per="token")  # a dynamic per-tensor scale would depend on the batch

    # A per-tensor checkpoint has one scale for each packed projection, which is expanded to that projection's rows.
    projection_indices = None
    if getattr(layer, scale_name).ndim == 1 and len(layer.logical_widths) > 1:
        projection_indices = torch.repeat_interleave(torch.tensor(layer.logical_widths, device=layer.weight.device))[
            :, None
        ]

    def apply(x: Tensor) -> Tensor:
        scale = getattr(layer, scale_name).data
        weight = Quantized(layer.weight.data, scale if projection_indices is None else scale[projection_indices])
        return apply_fp8_linear(x, weight, _get_bias(layer), input_scheme)

    return apply
