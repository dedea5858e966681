"""The row kernel's signature, argument values and grid size."""

from typing import Any

import torch
import triton.language as tl

from isonorm.backends.gpu import arch
from isonorm.backends.gpu.arguments import bind_arg, get_signature, get_values
from isonorm.backends.gpu.compiler import KernelSpec, Requirement, RuntimeArg
from isonorm.backends.gpu.dtypes import TRITON_ELEMENT_TYPES
from isonorm.core.formats import get_packing_factor
from isonorm.core.int_math import cdiv
from isonorm.core.strides import MAX_ALIGNMENT, RowView
from isonorm.ops.rowwise.gpu.addressing import RowScalars
from isonorm.ops.rowwise.gpu.config import GpuRowConfig, KernelPass
from isonorm.ops.rowwise.gpu.forward import qk_forward_kernel, rowwise_forward_kernel
from isonorm.ops.rowwise.gpu.heuristics import launches_dependents_early
from isonorm.ops.rowwise.problem import RowOperands, RowParams

# Operands that normally differ from row to row, so that a row stride of 0 is not compiled in.
_PER_ROW_OPERANDS = frozenset(
    ("x", "residual", "cos", "sin", "positions", "given_scale", "out", "residual_out", "codes", "scale", "statistics")
)
_UNALIGNED_OPERANDS = ("scale", "statistics")

_EVICTION_POLICIES = Requirement(arch.VOLTA, "a norm, activation, rotation or quantizer")
BFLOAT16_ROUNDING = Requirement(arch.AMPERE, "torch.bfloat16 in a norm, activation, rotation or quantizer")


def make_kernel_spec(params: RowParams, kernel_pass: KernelPass) -> KernelSpec:
    views, config = kernel_pass.problem.views, kernel_pass.config
    if views.amax:  # the kernel compares magnitudes as integers
        views = views._replace(amax=views.amax._replace(dtype=torch.int32))
    base_ptrs: RowOperands[RuntimeArg | None] = RowOperands._make(
        view and make_pointer_arg(view, _get_vector_width(name, config)) for name, view in views._asdict().items()
    )
    signature = (base_ptrs, *get_signature(_bind_arguments(params, kernel_pass)))
    requirement = BFLOAT16_ROUNDING if _rounds_to_bfloat16(kernel_pass) else _EVICTION_POLICIES
    return KernelSpec(
        rowwise_forward_kernel, signature, config.tiling.num_warps, config.arch.use_pdl, requirement=requirement
    )


def make_qk_kernel_spec(q: KernelSpec, k: KernelSpec) -> KernelSpec:
    (q_base_ptrs, *q_arguments), (k_base_ptrs, *k_arguments) = q.signature, k.signature
    signature = (q_base_ptrs, k_base_ptrs, RuntimeArg("i32"), *q_arguments, *k_arguments)
    return q._replace(kernel=qk_forward_kernel, signature=signature, requirement=max(q.requirement, k.requirement))


def make_kernel_arguments(params: RowParams, kernel_pass: KernelPass) -> tuple[Any, ...]:
    """The values of the kernel's arguments after `base_ptrs`."""
    return get_values(_bind_arguments(params, kernel_pass))


def count_programs(kernel_pass: KernelPass) -> int:
    tiling = kernel_pass.config.tiling
    return cdiv(kernel_pass.problem.padded_row_count, tiling.block_rows) * tiling.programs_per_row


def _bind_arguments(params: RowParams, kernel_pass: KernelPass) -> tuple[Any, ...]:
    problem, config, encoding = kernel_pass.problem, kernel_pass.config, params.encoding
    tiling, vector_width = config.tiling, config.arch.vector_width
    strides: RowOperands[Any] = RowOperands._make(
        bind_strides(view, _get_vector_width(name, config), _is_per_row(name, params))
        for name, view in problem.views._asdict().items()
    )
    if tiling.transposed:  # a compile-time row stride of 1 makes Triton coalesce the loads across rows
        *outer_strides, _, column_stride = strides.x
        strides = strides._replace(x=(*outer_strides, 1, column_stride))

    # Row indices are 32-bit where they fit, since division is then far cheaper. Offsets are always 64-bit.
    index_type = "u32" if problem.padded_row_count < 2**31 else "u64"
    position_count = cos_stride = sin_stride = None
    if (tables := problem.rotary_tables) and tables.position_count:
        position_count, (cos_stride, sin_stride) = tables.position_count, tables.position_strides
    is_early = launches_dependents_early(
        params, tiling.block_rows, tiling.num_warps, tiling.width, count_programs(kernel_pass)
    )
    scalars = RowScalars(
        row_count=bind_arg(problem.row_count, index_type),
        launch_dependents_early=bind_arg(int(is_early), index_type),
        eps=bind_arg(params.eps if config.stages.normalize else None, "fp32"),
        weight_offset=bind_arg(params.weight_offset or None, "fp32"),  # adding 0 would turn a weight of -0 into +0
        static_scale=bind_arg((encoding and encoding.constant) or None, "fp32"),
        amax_bound=bind_arg((encoding and encoding.amax_bound) or None, "fp32"),
        amax_floor=bind_arg((encoding and encoding.amax_floor) or None, "fp32"),
        padded_row_count=bind_arg(problem.padded_row_count if config.stages.writes_padding else None, index_type),
        scale_row_count=bind_arg(problem.scale_row_count if encoding else None, index_type),
        position_count=bind_arg(position_count, "i64"),
        cos_stride=bind_arg(cos_stride, "i64", vector_width),
        sin_stride=bind_arg(sin_stride, "i64", vector_width),
    )
    return strides, tuple(bind_arg(size, index_type) for size in problem.row_shape[1:]), scalars, config


def _is_per_row(name: str, params: RowParams) -> bool:
    is_up_projection, is_silu_gate = name == "weight" and params.activates, name == "gate" and params.gating is not None
    return name in _PER_ROW_OPERANDS or is_up_projection or is_silu_gate


def _get_vector_width(name: str, config: GpuRowConfig) -> int:
    return 1 if name in _UNALIGNED_OPERANDS else config.arch.vector_width


def _rounds_to_bfloat16(kernel_pass: KernelPass) -> bool:
    views, config = kernel_pass.problem.views, kernel_pass.config
    dtypes = [TRITON_ELEMENT_TYPES[view.dtype] for view in (views.out, views.residual_out) if view]
    dtypes += [stage.round_to for stage in (config.stages, config.rotary, config.quant) if stage]
    return any(dtype is tl.bfloat16 for dtype in (*dtypes, config.stages.inner_dtype))


def make_pointer_arg(view: RowView, vector_width: int) -> RuntimeArg:
    element_type = TRITON_ELEMENT_TYPES.get(view.dtype, "u8")
    alignment = min(_count_vector_elements(view, vector_width) * view.dtype.itemsize, MAX_ALIGNMENT)
    return RuntimeArg(f"*{element_type}", alignment)


def bind_strides(view: RowView | None, vector_width: int, is_per_row: bool) -> tuple[Any, ...]:
    """The row strides and then the column stride of `view`, or `()` for an absent operand.

    A column stride of 0 or 1 is compiled in. So is a row stride of 0, unless `is_per_row`: a single row has row strides
    of 0 too, and must not need its own kernel.
    """
    if view is None:
        return ()
    divisibility = _count_vector_elements(view, vector_width)
    row_strides = (bind_arg(stride, "i64", divisibility) if stride or is_per_row else 0 for stride in view.row_strides)
    return (*row_strides, view.column_stride if view.column_stride <= 1 else bind_arg(view.column_stride, "i64"))


def _count_vector_elements(view: RowView, vector_width: int) -> int:
    """Elements of `view.dtype` in one access of `vector_width` columns."""
    return max(vector_width // get_packing_factor(view.dtype), 1) if view.column_stride == 1 else 1
