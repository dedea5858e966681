"""The CPU launch of a GEMM."""

import struct

import numpy as np
import torch

from isonorm.backends.cpu import transpose
from isonorm.backends.cpu.dtypes import DTYPE_CODES, FormatParams, get_dtype_code
from isonorm.backends.cpu.jit import compile_kernel
from isonorm.backends.cpu.launcher import make_launcher
from isonorm.backends.cpu.memory import get_byte_strides
from isonorm.core.formats import E4M3, E8M0, get_swizzled_shape
from isonorm.core.int_math import cdiv
from isonorm.ops.linear.cpu import config as linear_config
from isonorm.ops.linear.cpu import kernel as linear_kernel
from isonorm.ops.linear.cpu import microkernel
from isonorm.ops.linear.problem import GemmOperand, GemmProblem, LinearOperands
from isonorm.runtime.operation import LaunchFn

TASKS_PER_THREAD = 6  # fewer would balance the load badly. The block size does not affect the result
_ADDRESSES = struct.Struct(f"{len(LinearOperands._fields)}q")
_SCALE_KINDS = {
    None: linear_config.NO_SCALES,
    torch.float32: linear_config.FLOAT_SCALES,
    E4M3: linear_config.E4M3_SCALES,
    E8M0: linear_config.E8M0_SCALES,
}


def prepare_launch(problem: GemmProblem, device: torch.device) -> LaunchFn:
    x, weight = problem.x, problem.weight
    is_unbounded = x.has_unbounded_terms or weight.has_unbounded_terms
    operand_configs = (
        _make_operand_config(x, problem.k_size, 0, 0, is_unbounded),
        _make_operand_config(weight, problem.k_size, 1, len(x.row_shape), is_unbounded),
    )
    uses_pairs = microkernel.HAS_BF16_DOT and x.data.dtype == weight.data.dtype == torch.bfloat16
    config = linear_config.CpuGemmConfig(
        *operand_configs, get_dtype_code(problem.bias), DTYPE_CODES[problem.out_dtype], uses_pairs
    )

    column_byte_strides, dimensions = zip(
        *(get_byte_strides(matrix.row_shape, (matrix.data, matrix.scale)) for matrix in (x, weight)), strict=True
    )
    bias_byte_stride = problem.bias.column_stride * problem.bias.dtype.itemsize if problem.bias else 0
    block = linear_config.LARGE_BLOCK
    if _count_tasks(problem, block) < TASKS_PER_THREAD * torch.get_num_threads():
        block = linear_config.SMALL_BLOCK
    word_count = cdiv(problem.k_size, 2) if uses_pairs else problem.k_size
    header = np.array(
        (0, 0, (x.row_count, weight.row_count), block, column_byte_strides, bias_byte_stride, word_count),
        linear_config.KERNEL_ARGS,
    ).tobytes()
    fixed_args = header[_ADDRESSES.size :] + np.array(dimensions[0] + dimensions[1], linear_config.DIMENSION).tobytes()

    kernel = compile_kernel(linear_kernel.make_gemm_kernel, config)
    return make_launcher(kernel, _ADDRESSES, fixed_args, _count_tasks(problem, block), block[1] * problem.k_size)


def _count_tasks(problem: GemmProblem, block: tuple[int, int]) -> int:
    return cdiv(problem.x.row_count, block[0]) * cdiv(problem.weight.row_count, block[1])


def _make_operand_config(
    matrix: GemmOperand, k_size: int, index: int, first_dimension: int, is_unbounded: bool
) -> linear_config.OperandConfig:
    return linear_config.OperandConfig(
        operand_index=index,
        first_dimension=first_dimension,
        rank=len(matrix.row_shape),
        k_size=k_size,
        dtype=get_dtype_code(matrix.data),
        data_format=FormatParams.from_dtype(matrix.data.dtype if matrix.scale else E4M3),  # Numba needs a format
        dense=matrix.data.column_stride == 1,
        transposed=transpose.is_transposed(matrix.data, matrix.row_shape),
        scale_kind=_SCALE_KINDS[matrix.scale_dtype],
        group_size=matrix.group_size,
        padded_group_count=get_swizzled_shape(0, k_size // matrix.group_size)[1] if matrix.swizzled else 0,
        block_rows=matrix.block_rows,
        has_global_scale=matrix.has_global_scale,
        prescales=is_unbounded and matrix.has_row_factor,
    )
