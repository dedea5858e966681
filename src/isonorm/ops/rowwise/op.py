"""The operation behind the norms, the activations and `quantize`: one pass of the pipeline over each row."""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn, TypedDict

import torch

from isonorm.backends import loader
from isonorm.core.formats import get_swizzled_shape
from isonorm.core.strides import coalesce_dimensions
from isonorm.ops.rowwise import checks, grad, sharding
from isonorm.ops.rowwise.problem import RotaryTables, RowOperands, RowParams, RowProblem
from isonorm.quantized import Quantized
from isonorm.rope import get_rotary_dim, unpack_rope
from isonorm.runtime import library
from isonorm.runtime.operation import Derivative, Operation, PreparedLaunch
from isonorm.runtime.plan_cache import run_operation
from isonorm.runtime.schema import Schema
from isonorm.schemes import Scheme


class PlainOutput(TypedDict, total=False):
    """With `QuantizedOutput`, the options from which a type checker learns a result's type."""

    quant: None
    out: torch.Tensor | None


class QuantizedOutput(TypedDict, total=False):
    unquantized_out: torch.Tensor | None
    out: Quantized | None


class FusedQuantizedOutput(QuantizedOutput, total=False):
    round_before_quant: bool


def make_row_problem(
    params: RowParams, operands: RowOperands[Any], alignment: int, make_views: Callable[..., Any] = coalesce_dimensions
) -> RowProblem:
    """Describe checked `operands`, which include the outputs, for a back end. `make_views` chooses the row shape."""
    encoding = params.encoding
    *row_shape, width = operands.x.shape
    row_count = padded_row_count = math.prod(row_shape)
    if encoding:
        *row_shape, _ = operands.codes.shape
        operands = checks.to_native_layout(encoding, operands)
        is_swizzled = encoding.layout == "swizzled"
        padded_row_count = get_swizzled_shape(row_count, 0)[0] if is_swizzled else math.prod(row_shape)
    tables = None
    if rotation := params.rotation:
        cos, sin, position_count, position_strides = operands.cos, operands.sin, 0, (0, 0)
        if operands.positions is not None:
            position_count, position_strides = cos.shape[0], (cos.stride(0), sin.stride(0))
            operands = operands._replace(cos=cos[0], sin=sin[0], positions=operands.positions[..., None])
        head_size = rotation.head_size or width
        tables = RotaryTables(head_size, get_rotary_dim(rotation, cos), position_count, position_strides)
    sizes, views = make_views(operands, row_shape)
    return RowProblem(sizes, row_count, padded_row_count, width, RowOperands(*views), alignment, tables)


def _prepare_launch(params: RowParams, operands: RowOperands[Any], alignment: int) -> PreparedLaunch:
    problem, device = make_row_problem(params, operands, alignment), operands.x.device
    return loader.load_backend(device, "rowwise").prepare_launch(params, problem, device)


def _run_empty(params: RowParams, operands: RowOperands[Any]) -> None:
    """With no rows, only the padding is written, and a scale that is static or has no amax."""
    if params.encoding:
        operands.codes.view(torch.uint8).zero_()
        scale = operands.scale if operands.global_scale is None else operands.global_scale
        static = operands.given_scale
        if static is not None and static.numel():
            scale.copy_((static.reshape(()) if static.numel() == 1 else static).clone())  # it may alias the output
        elif scale.dtype == torch.float32:
            scale.fill_(params.encoding.constant or 1.0)


def run_operands(params: RowParams, operands: RowOperands[Any]) -> Any:
    return run_operation(ROWS_OPERATION, params, operands, _dispatch)


ROWS_DERIVATIVE = Derivative(
    backward=functools.partial(grad.compute_gradients, run_operands),
    get_unused_tensors=grad.get_unused_tensors,
    get_training_params=grad.get_training_params,
    internal_outputs=("statistics",),
)
SCHEMA = Schema(
    inputs="Tensor x, Tensor? residual, Tensor? gate, Tensor? gate_bias, Tensor? weight, Tensor? bias, "
    "Tensor? mod_scale, Tensor? mod_scale_bias, Tensor? mod_shift, Tensor? mod_shift_bias, Tensor? cos, Tensor? sin, "
    "Tensor? positions, Tensor? smooth, Tensor? given_scale, Tensor? amax_bound",
    outputs="Tensor(a0!)? out, Tensor(a1!)? residual_out, Tensor(a2!)? codes, Tensor(a3!)? scale, "
    "Tensor(a4!)? global_scale",
    options="str function, bool adds, float eps, float weight_offset, ScalarType round_to, ScalarType out_dtype, "
    "bool? gating_gate_first, ScalarType? gating_inner_dtype, bool round_sum, bool round_before_quant, "
    "bool? rotation_interleaved, bool? rotation_per_column, int? rotation_head_size, bool? rotation_round_before, "
    "ScalarType? encoding_dtype, float? encoding_maximum, str? encoding_per, int? encoding_group, "
    "ScalarType? encoding_scale_dtype, str? encoding_layout, float? encoding_constant, float? encoding_amax_bound, "
    "bool? encoding_power_of_two, int? encoding_pad_rows, float? encoding_amax_floor, bool? encoding_data_as_bytes, "
    "bool? encoding_scale_as_bytes, int? encoding_scale_rank, bool keeps_statistics, "
    "str? encoding_scale_rounding=None",
)
ROWS_OPERATION = Operation(
    name="rows",
    params_type=RowParams,
    operands_type=RowOperands,
    outputs={
        # Each element is read before the same element of an output is written.
        "out": ("x", "residual", "gate", "weight"),
        "residual_out": ("x", "residual"),
        "codes": (),
        "scale": ("given_scale",),
        "global_scale": ("given_scale",),
        "statistics": (),
    },
    unaligned_operands=("positions", "amax_bound", "scale", "global_scale"),
    check=checks.check_row_arguments,
    get_labels=checks.get_labels,
    prepare_launch=_prepare_launch,
    run_empty=_run_empty,
    plan_key=("x", -1),
    # Any operand may have a row for each token. Swizzled and flattened scales have no static dimension.
    dynamic_sizes=dict.fromkeys(RowOperands._fields, 1) | {"positions": 0, "scale": 0},
    schema=SCHEMA,
    derivative=ROWS_DERIVATIVE,
    sharding=sharding.SHARDING_RULE,
)
_dispatch = library.register_operation(ROWS_OPERATION)


def run_rows(
    function: str,
    x: Any,
    weight: Any = None,
    eps: Any = 0.0,
    out: Any = None,
    quant: Any = None,
    out_dtype: Any = None,
    unquantized_out: Any = None,
    /,
    round_before_quant: Any = True,
    round_to: Any = False,
    weight_offset: Any = 0.0,
    modulation: tuple[Any, Any, Any, Any] = (None, None, None, None),
    rope: Any = None,
    bias: Any = None,
    adds: bool = False,
    residual: Any = None,
    residual_out: Any = None,
    round_sum: Any = True,
    gate: Any = None,
    gate_bias: Any = None,
    gating: Any = None,
) -> Any:
    """Pack a public call into `RowParams` and `RowOperands`, run it, and return y or `(y, h)`.

    Pass the parameters after `/` by keyword. They are not keyword-only, because Python looks up each such default in
    a dict. The others are positional, because CPython builds a dict for a call whose positional arguments plus twice
    its keywords exceed 30, which would add a sixth to the host time.
    """
    rotation = cos = sin = positions = encoding = smooth = given_scale = amax_bound = None
    codes = scale = global_scale = None
    if rope is not None:
        rotation, (cos, sin, positions) = unpack_rope(rope)
    mod_scale, mod_shift, mod_scale_bias, mod_shift_bias = modulation
    y_out = out
    if quant is not None or unquantized_out is not None:
        if not isinstance(quant, Scheme):
            _raise_invalid_scheme(quant)
        if out is not None:
            if not isinstance(out, Quantized):
                raise TypeError(f"out must be a Quantized if quant is a scheme, got {type(out).__name__}")
            codes, scale, global_scale = out.data, out.scale, out.global_scale
        encoding, smooth, given_scale, amax_bound = quant.encoding, quant.smooth, quant.given_scale, quant.amax_bound
        y_out = unquantized_out

    # Plain tuples in the order of the fields, since named tuples would add a third to the host time of a call
    params = (
        function, adds, eps, weight_offset, round_to, out_dtype, gating, round_sum, round_before_quant, rotation,
        encoding,
    )  # fmt: skip
    operands = (
        x, residual, gate, gate_bias, weight, bias, mod_scale, mod_scale_bias, mod_shift, mod_shift_bias, cos, sin,
        positions, smooth, given_scale, amax_bound, y_out, residual_out, codes, scale, global_scale, None, None,
    )  # fmt: skip
    results = run_operation(ROWS_OPERATION, params, operands, _dispatch)
    if encoding is None:
        return results

    # The results are y if it is written, h if there is a sum, and then the quantized tensors.
    unquantized_count = (y_out is not None) + adds
    swizzled, source_dtype = encoding.layout == "swizzled", out_dtype or x.dtype
    if out is None:
        out = Quantized(*results[unquantized_count:], swizzled=swizzled, source_dtype=source_dtype)
    else:
        out.data, out.scale, out.global_scale = (*results[unquantized_count:], None)[:3]
        out.swizzled, out.source_dtype = swizzled, source_dtype
    return (out, results[unquantized_count - 1]) if adds else out


def _raise_invalid_scheme(quant: Any) -> NoReturn:
    if quant is None:
        raise TypeError("quant must be a scheme such as FP8() if unquantized_out is passed, got None")
    description = f"the class {quant.__name__}" if isinstance(quant, type) else type(quant).__name__
    raise TypeError(f"quant must be a scheme such as FP8(), got {description}")
