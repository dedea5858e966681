"""`linear`: a batch-invariant GEMM of plain or quantized matrices."""

from typing import Any

import torch
from torch import Tensor

from isonorm.backends import loader
from isonorm.core.numerics import MAX_WIDTH
from isonorm.core.strides import coalesce_dimensions
from isonorm.core.validation import check_dtype, check_tensor
from isonorm.ops.linear import grad, sharding
from isonorm.ops.linear.problem import GemmOperand, GemmProblem, LinearOperands, LinearParams
from isonorm.quantized import Quantized, ScaleBlockShape, check_quantized_tensors, get_unpacked_shape
from isonorm.runtime import library
from isonorm.runtime.operation import Derivative, LaunchFn, Operation, TensorSpec
from isonorm.runtime.plan_cache import run_operation
from isonorm.runtime.schema import Schema
from isonorm.schemes import GROUP_SIZES


def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Compute `x @ weight.T + bias`. It is batch-invariant: on one device, a row's result depends on no other row.

    Args:
        x: `[..., K]`, in float32, bfloat16 or float16, or quantized with any scheme whose scales are not per channel.
        weight: `[N, K]`, in any of those formats.
        bias: `[N]`, in float32, bfloat16 or float16.
        out_dtype: The dtype of the result. By default it is x's, or the dtype that x was quantized from.

    Returns:
        A contiguous `[..., N]` in `out_dtype`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape or device, or unsupported scales.
    """
    params, operands = pack_arguments(x, weight, bias, out_dtype)
    return run_operation(LINEAR_OPERATION, params, operands, _dispatch)


def pack_arguments(x: Any, weight: Any, bias: Any, out_dtype: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Return the fields of `LinearParams` and of `LinearOperands` as plain tuples, which are faster to build."""
    x_scale = x_global_scale = weight_scale = weight_global_scale = out = None
    x_swizzled = weight_swizzled = False
    if isinstance(x, Quantized):
        if out_dtype is None:
            out_dtype = x.source_dtype
        x, x_scale, x_global_scale, x_swizzled = x.data, x.scale, x.global_scale, x.swizzled
    if isinstance(weight, Quantized):
        weight_scale, weight_global_scale, weight_swizzled = weight.scale, weight.global_scale, weight.swizzled
        weight = weight.data
    operands = (x, x_scale, x_global_scale, weight, weight_scale, weight_global_scale, bias, out)
    return (x_swizzled, weight_swizzled, out_dtype), operands


def _check_matrices(params: LinearParams, operands: LinearOperands[Any]) -> tuple[ScaleBlockShape, ScaleBlockShape]:
    """Return the blocks that share a scale in x and in the weight."""
    return (
        _check_matrix("x", operands.x_parts, params.x_swizzled, None),
        _check_matrix("weight", operands.weight_parts, params.weight_swizzled, operands.x),
    )


def _check_matrix(name: str, parts: tuple[Any, ...], swizzled: bool, x: Tensor | None) -> ScaleBlockShape:
    data, scale, global_scale = parts
    if scale is not None or global_scale is not None or swizzled:
        return check_quantized_tensors(f"{name}.", data, scale, global_scale, swizzled, x)
    check_tensor(name, data, reference=x)
    if data.ndim == 0 or data.shape[-1] == 0:
        raise ValueError(f"{name} must have at least one column, got shape {tuple(data.shape)}")
    return ScaleBlockShape(1, data.shape[-1])


def _check_arguments(params: Any, operands: LinearOperands[Any]) -> tuple[LinearParams, dict[str, TensorSpec]]:
    x_block, weight_block = _check_matrices(params, operands)
    (*row_shape, k_size), weight_shape = get_unpacked_shape(operands.x), get_unpacked_shape(operands.weight)
    if k_size > MAX_WIDTH:
        raise ValueError(f"x must have at most {MAX_WIDTH} columns, got {k_size}")
    if len(weight_shape) != 2 or weight_shape[1] != k_size:
        raise ValueError(f"weight must have shape (N, {k_size}), got {weight_shape}")
    for name, block in (("x", x_block), ("weight", weight_block)):
        if block.columns != k_size and block.columns not in GROUP_SIZES:
            raise ValueError(
                f"{name} must have one scale per row, or a group size in {GROUP_SIZES}, got group size {block.columns}"
            )
    if x_block.rows > 1 and len(row_shape) > 1:
        raise ValueError(f"x must have two dimensions if it has block scales, got shape {(*row_shape, k_size)}")
    if (bias := operands.bias) is not None:
        check_tensor("bias", bias, reference=operands.x)
        if bias.shape != weight_shape[:1]:
            raise ValueError(f"bias must have shape {weight_shape[:1]}, got {tuple(bias.shape)}")
    out_dtype = check_dtype("out_dtype", operands.x.dtype if params.out_dtype is None else params.out_dtype)
    params = LinearParams(bool(params.x_swizzled), bool(params.weight_swizzled), out_dtype)
    return params, {"out": TensorSpec((*row_shape, weight_shape[0]), out_dtype)}


def make_gemm_problem(params: LinearParams, operands: LinearOperands[Any], alignment: int) -> GemmProblem:
    x_block, weight_block = _check_matrices(params, operands)
    bias_view = None
    if operands.bias is not None:
        _, (bias_view,) = coalesce_dimensions([operands.bias], ())
    return GemmProblem(
        x=_make_gemm_operand(operands.x_parts, x_block, params.x_swizzled),
        weight=_make_gemm_operand(operands.weight_parts, weight_block, params.weight_swizzled),
        k_size=get_unpacked_shape(operands.x)[-1],
        bias=bias_view,
        out_dtype=params.out_dtype,
        alignment=alignment,
    )


def _make_gemm_operand(parts: tuple[Any, ...], block: ScaleBlockShape, swizzled: bool) -> GemmOperand:
    data, scale, global_scale = parts
    row_shape, (data_view, scale_view) = coalesce_dimensions(
        [data, scale.as_strided((), ()) if swizzled else scale], data.shape[:-1]
    )
    assert data_view is not None
    if row_shape == (1,):  # with a nonzero stride, one row shares the kernels of any other row count
        data_view = data_view._replace(row_strides=(data.shape[-1],))
    is_per_row = scale is None or (scale.dtype == torch.float32 and block.columns >= get_unpacked_shape(data)[-1])
    group_size = 0 if is_per_row else block.columns
    return GemmOperand(row_shape, data_view, scale_view, group_size, block.rows, swizzled, global_scale is not None)


def _prepare_launch(params: LinearParams, operands: LinearOperands[Any], alignment: int) -> LaunchFn:
    problem, device = make_gemm_problem(params, operands, alignment), operands.x.device
    return loader.load_backend(device, "linear").prepare_launch(problem, device)


LINEAR_OPERATION = Operation(
    name="linear",
    params_type=LinearParams,
    operands_type=LinearOperands,
    outputs={"out": ()},
    unaligned_operands=("x_scale", "weight_scale", "bias"),
    check=_check_arguments,
    prepare_launch=_prepare_launch,
    plan_key=("weight", 0),
    dynamic_sizes={"x": 1, "x_scale": 0},
    schema=Schema(
        inputs="Tensor x, Tensor? x_scale, Tensor? x_global_scale, Tensor? weight, Tensor? weight_scale, "
        "Tensor? weight_global_scale, Tensor? bias",
        options="bool x_swizzled, bool weight_swizzled, ScalarType out_dtype",
    ),
    derivative=Derivative(grad.compute_gradients, grad.get_unused_tensors),
    sharding=sharding.SHARDING_RULE,
)
_dispatch = library.register_operation(LINEAR_OPERATION)
