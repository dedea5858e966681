"""Argument validation and output shapes of row-wise calls. Reads only metadata, so it works on fake tensors."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from isonorm.core.formats import SCALE_BLOCK_SIZE, get_packing_factor, get_swizzled_shape
from isonorm.core.int_math import round_up
from isonorm.core.numerics import MAX_ROTATED_WIDTH, MAX_WIDTH
from isonorm.core.validation import (
    FLOAT32_MAX,
    check_dtype,
    check_eps,
    check_flag,
    check_number,
    check_tensor,
    is_broadcastable,
    is_flag,
)
from isonorm.ops.rowwise.problem import STATISTICS, Gating, RowOperands, RowParams
from isonorm.quantized import get_block_scale_shape
from isonorm.recipe import Encoding, Rotation
from isonorm.rope import get_rotary_dim
from isonorm.runtime.operation import TensorSpec

DEEPGEMM_ROW_MULTIPLE = 4  # 16 bytes of float32: the stride alignment that TMA requires

BIASES = {"gate_bias": "gate", "mod_scale_bias": "mod_scale", "mod_shift_bias": "mod_shift"}
_BROADCAST_OPERANDS = ("weight", "bias", *BIASES.values(), *BIASES, "smooth", "given_scale")
_QUANTIZING_LABELS = {
    "given_scale": "the static scale",
    "out": "unquantized_out",
    "codes": "out.data",
    "scale": "out.scale",
    "global_scale": "out.global_scale",
}


def get_labels(params: RowParams) -> Mapping[str, str]:
    """Map operand names to the public argument names that error messages use, where the two differ."""
    labels = {"weight": "up"} if params.activates else {"residual_out": "out"} if params.only_adds else {}
    return (_QUANTIZING_LABELS if params.encoding else {}) | labels


def check_row_arguments(
    raw_params: Any, operands: RowOperands[Any], labels: Mapping[str, str] | None = None
) -> tuple[RowParams, dict[str, TensorSpec]]:
    """Validate a call, and return its canonical parameters and the spec of each output.

    `labels` overrides `get_labels`. Raises TypeError or ValueError for an invalid call.
    """
    x, labels = operands.x, labels or get_labels(raw_params)
    x_name = labels.get("x", "x")
    check_tensor(x_name, x)
    if x.ndim == 0 or not 1 <= x.shape[-1] <= MAX_WIDTH:
        raise ValueError(f"{x_name} must have a last dimension from 1 to {MAX_WIDTH}, got shape {tuple(x.shape)}")
    if raw_params.adds:
        _check_like_x("residual", operands.residual, x)
    if raw_params.gating is not None:
        _check_like_x("gate", operands.gate, x)
    for name in _BROADCAST_OPERANDS:
        if (tensor := getattr(operands, name)) is not None:
            label = labels.get(name, name)
            check_tensor(label, tensor, reference=x, reference_name=x_name)
            if not is_broadcastable(tensor.shape, x.shape):
                raise ValueError(
                    f"{label} must broadcast to the shape of {x_name}, {tuple(x.shape)}, got {tuple(tensor.shape)}"
                )
            if name in BIASES and getattr(operands, BIASES[name]) is None:
                raise ValueError(f"{name} requires {BIASES[name]}, got {BIASES[name]}=None")
    if raw_params.rotation is not None:
        _check_rotation(raw_params.rotation, operands, x_name)

    params, outputs = _canonicalize_params(raw_params, operands), {}
    if operands.out is not None:
        label = labels.get("out", "out")
        if (dtype := _check_like_x(label, operands.out, x, x_name)) != params.out_dtype:
            raise TypeError(f"{label} must have dtype {params.out_dtype}, got {dtype}; or pass out_dtype={dtype}")
    if operands.out is not None or not (params.encoding is not None or params.only_adds):
        outputs["out"] = TensorSpec(x.shape, params.out_dtype)
    if raw_params.adds:
        outputs["residual_out"] = TensorSpec(x.shape, operands.residual.dtype)
        h, label = operands.residual_out, labels.get("residual_out", "residual_out")
        if h is not None and _check_like_x(label, h, x) != operands.residual.dtype:
            raise TypeError(f"{label} must have the dtype of residual, {operands.residual.dtype}, got {h.dtype}")
    if params.encoding is not None:
        outputs |= _check_quantized_outputs(params.encoding, operands)
    if params.keeps_statistics:
        outputs["statistics"] = TensorSpec((*x.shape[:-1], len(STATISTICS)), torch.float32)
    return params, outputs


def _canonicalize_params(raw_params: Any, operands: RowOperands[Any]) -> RowParams:
    """Validate the scalar arguments, and resolve their defaults and equivalent spellings."""
    x, gating = operands.x, raw_params.gating
    out_dtype = x.dtype if raw_params.out_dtype is None else check_dtype("out_dtype", raw_params.out_dtype)
    eps = check_eps(raw_params.eps)
    weight_offset = check_number("weight_offset", raw_params.weight_offset, -FLOAT32_MAX)
    if weight_offset and operands.weight is None:
        raise ValueError(f"weight_offset must be 0 when weight is None, got {weight_offset}")
    rounding = raw_params.round_to
    if is_flag(rounding):
        rounding = x.dtype if rounding else torch.float32
    round_to = check_dtype(
        f"round_before_{'mul' if raw_params.activates else 'weight'}", rounding, alternatives="True, False, "
    )
    if gating is not None:
        gate_first, inner_dtype = gating
        gating = Gating(
            check_flag("gate_first", gate_first),
            x.dtype if inner_dtype is None else check_dtype("inner_dtype", inner_dtype),
        )
    round_sum = check_flag("round_sum", raw_params.round_sum) or operands.residual.dtype == torch.float32
    round_before_quant = check_flag("round_before_quant", raw_params.round_before_quant) or raw_params.encoding is None
    return RowParams(
        function=raw_params.function,
        adds=raw_params.adds,
        eps=eps,
        weight_offset=weight_offset,
        round_to=round_to,
        out_dtype=out_dtype,
        gating=gating,
        round_sum=round_sum,
        round_before_quant=round_before_quant,
        rotation=raw_params.rotation,
        encoding=raw_params.encoding,
        keeps_statistics=raw_params.keeps_statistics,
    )


def _check_like_x(name: str, tensor: Any, x: torch.Tensor, x_name: str = "x") -> torch.dtype:
    check_tensor(name, tensor, reference=x, reference_name=x_name)
    if tensor.shape != x.shape:
        raise ValueError(f"{name} must have the shape of {x_name}, {tuple(x.shape)}, got {tuple(tensor.shape)}")
    return tensor.dtype


def _check_quantized_outputs(encoding: Encoding, operands: RowOperands[Any]) -> dict[str, TensorSpec]:
    x, static_scale = operands.x, operands.given_scale
    leading_shape, width = tuple(x.shape[:-1]), x.shape[-1]
    if encoding.group and width % encoding.group:
        raise ValueError(f"x must have a last dimension divisible by {encoding.group}, got shape {tuple(x.shape)}")
    if encoding.pad_rows:
        if x.ndim != 2:
            raise ValueError(f"x must be 2-D with pad_rows, got shape {tuple(x.shape)}")
        leading_shape = (torch.sym_max(leading_shape[0], encoding.pad_rows),)

    outputs = {
        "codes": TensorSpec((*leading_shape, width // get_packing_factor(encoding.dtype)), encoding.dtype),
        "scale": _get_scale_spec(encoding, x, leading_shape, static_scale),
    }
    if encoding.has_global_scale:
        _check_one_element("global_scale", static_scale, x)
        outputs["global_scale"] = TensorSpec((), torch.float32)
    elif operands.global_scale is not None:
        raise ValueError("out.global_scale must be None unless the scheme is NVFP4, got a tensor")
    _check_one_element("amax_bound", operands.amax_bound, x)

    for name, spec in outputs.items():
        if (tensor := getattr(operands, name)) is not None:
            _check_output(name, tensor, spec, x, encoding)
    return outputs | _to_compat_layout(encoding, outputs["codes"], outputs["scale"])


def _check_one_element(name: str, tensor: Any, x: torch.Tensor) -> None:
    if tensor is not None:
        check_tensor(name, tensor, reference=x)
        if tensor.numel() != 1:
            raise ValueError(f"{name} must have one element, got shape {tuple(tensor.shape)}")


def _to_compat_layout(encoding: Encoding, data: TensorSpec, scale: TensorSpec) -> dict[str, TensorSpec]:
    """Return the specs in another library's layout, if `encoding` asks for one: as uint8, or with merged rows."""
    shape = _flatten_to_rank(scale.shape, encoding.scale_rank) if encoding.scale_rank else scale.shape
    strides = scale.strides and scale.strides[-len(shape) :]
    return {
        "codes": TensorSpec(data.shape, torch.uint8 if encoding.data_as_bytes else data.dtype),
        "scale": TensorSpec(shape, torch.uint8 if encoding.scale_as_bytes else scale.dtype, strides),
    }


def to_native_layout(encoding: Encoding, operands: RowOperands[Any]) -> RowOperands[Any]:
    """View the quantized outputs in the dtypes and shapes that kernels expect. Inverts `_to_compat_layout`."""
    data, scale = operands.codes.view(encoding.dtype), operands.scale.view(encoding.scale_dtype)
    if encoding.is_flat:
        scale = scale.as_strided((), ())
    elif _has_per_row_scales(encoding):
        scale = scale.view(*data.shape[:-1], operands.x.shape[-1] // (encoding.group or operands.x.shape[-1]))
    return operands._replace(codes=data, scale=scale)


def _has_per_row_scales(encoding: Encoding) -> bool:
    """Whether the scales are dynamic and per token or per group."""
    return encoding.per == "token" or (encoding.group > 0 and encoding.per != "block")


def _flatten_to_rank(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (math.prod(shape),) if rank == 1 else (math.prod(shape[:-1]), *shape[-1:])


def _get_scale_spec(
    encoding: Encoding, x: torch.Tensor, leading_shape: tuple[int, ...], static_scale: Any
) -> TensorSpec:
    group_count, dtype = x.shape[-1] // (encoding.group or x.shape[-1]), encoding.scale_dtype
    if encoding.layout == "swizzled":
        return TensorSpec(get_swizzled_shape(math.prod(leading_shape), group_count), dtype)
    if encoding.layout != "rows":
        strides = tuple(math.prod(leading_shape[dim + 1 :]) for dim in range(len(leading_shape)))
        multiple = DEEPGEMM_ROW_MULTIPLE if encoding.layout == "columns" else 1
        return TensorSpec(
            (*leading_shape, group_count), dtype, (*strides, round_up(math.prod(leading_shape), multiple))
        )
    if encoding.per == "block":
        if (shape := get_block_scale_shape(x.shape)) is None:
            raise ValueError(
                f"x must be a matrix for block scales, or a stack of matrices with a multiple of {SCALE_BLOCK_SIZE} "
                f"rows each, got shape {tuple(x.shape)}"
            )
        return TensorSpec(shape, dtype)
    if _has_per_row_scales(encoding):
        return TensorSpec((*leading_shape, group_count), dtype)
    if static_scale is None:
        return TensorSpec((), dtype)
    # With one row, a [1, 1] scale could be per token or per tensor. It counts as per token, so it is padded.
    per_token = (
        static_scale.ndim == 2 == x.ndim
        and static_scale.shape[0] == x.shape[0]
        and (x.shape[0] != 1 or static_scale.shape[1] == 1)
    )
    return TensorSpec((*leading_shape, static_scale.shape[1]) if per_token else static_scale.shape, dtype)


def _check_output(name: str, tensor: Any, spec: TensorSpec, x: torch.Tensor, encoding: Encoding) -> None:
    """Validate a caller's output tensor against `spec`."""
    label, is_flat = _QUANTIZING_LABELS[name], name == "scale" and encoding.is_flat
    as_bytes = encoding.data_as_bytes if name == "codes" else name == "scale" and encoding.scale_as_bytes
    check_tensor(label, tensor, (spec.dtype, torch.uint8) if as_bytes else (spec.dtype,), x)
    element_count, shapes = math.prod(spec.shape), [spec.shape]
    if name == "scale" and encoding.scale_rank:
        shapes += [_flatten_to_rank(spec.shape, 1), _flatten_to_rank(spec.shape, 2)]
    allows_any_shape = (is_flat and spec.dtype != torch.float32) or (element_count == 1 and name != "codes")
    if not (tensor.numel() == element_count if allows_any_shape else tensor.shape in shapes):
        raise ValueError(f"{label} must have shape {tuple(spec.shape)}, got {tuple(tensor.shape)}")
    if is_flat and not tensor.is_contiguous():
        raise ValueError(f"{label} must be contiguous for swizzled and block scales, got strides {tensor.stride()}")


def _check_rotation(rotation: Rotation, operands: RowOperands[Any], x_name: str) -> None:
    x, cos, sin, positions = operands.x, operands.cos, operands.sin, operands.positions
    *leading_shape, width = x.shape
    head_size = rotation.head_size or width
    if width > MAX_ROTATED_WIDTH or width % head_size or head_size % 2:
        raise ValueError(
            f"{x_name} must have whole heads of an even size and at most {MAX_ROTATED_WIDTH} columns for rope, "
            f"got shape {tuple(x.shape)} and head size {head_size}"
        )
    for name, table in (("cos", cos), ("sin", sin)):
        check_tensor(name, table, reference=x, reference_name=x_name)
    if sin.shape != cos.shape:
        raise ValueError(f"sin must have the shape of cos, {tuple(cos.shape)}, got {tuple(sin.shape)}")
    # At a lower rank, a token dimension would silently broadcast along the heads whenever the two sizes are equal.
    requirement = f"broadcast to {x_name}.shape[:-1], {tuple(leading_shape)}, with the same rank"
    if positions is None:
        if cos.ndim != x.ndim or not is_broadcastable(cos.shape[:-1], x.shape[:-1]):
            raise ValueError(f"cos.shape[:-1] must {requirement}, got {tuple(cos.shape[:-1])}")
    else:
        check_tensor("positions", positions, (torch.int32, torch.int64), x, x_name)
        if positions.ndim != len(leading_shape) or not is_broadcastable(positions.shape, x.shape[:-1]):
            raise ValueError(f"positions must {requirement}, got shape {tuple(positions.shape)}")
        if cos.ndim != 2 or cos.shape[0] == 0:
            raise ValueError(f"cos must be 2-D with a row per position, got shape {tuple(cos.shape)}")
    rotary_dim = get_rotary_dim(rotation, cos)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_size:
        hint = "" if rotation.per_column else "; if cos has one entry per column, pass per_column=True"
        raise ValueError(
            f"cos must cover an even number of columns from 2 to {head_size}, "
            f"got shape {tuple(cos.shape)}, which covers {rotary_dim}{hint}"
        )
