"""The GEMM's arithmetic: the dtypes of its dots, and the K block after which scales are applied.

These choices determine the result's bits, so none depends on a row count.
"""

import torch
from triton.backends.compiler import GPUTarget

from isonorm.backends.gpu import arch
from isonorm.core.formats import E4M3, E4M3_FNUZ, E5M2, E8M0
from isonorm.ops.linear.problem import GemmOperand, GemmProblem

MAX_BLOCK_K, MAX_FLOAT32_BLOCK_K = 128, 32


def is_unquantized(problem: GemmProblem) -> bool:
    return problem.x.scale is None and problem.weight.scale is None


def has_byte_scales(operand: GemmOperand) -> bool:
    return operand.scale_dtype not in (None, torch.float32)


def get_value_dtype(problem: GemmProblem) -> torch.dtype:
    """The narrowest dtype that holds both operands exactly.

    Quantized values fit either 16-bit dtype. Multiplied by byte scales, they fit only bfloat16.
    """
    operands = (problem.x, problem.weight)
    dtypes = {operand.data.dtype for operand in operands if operand.scale is None}
    dtypes |= {torch.bfloat16} if not dtypes or any(map(has_byte_scales, operands)) else set()
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def get_float_group_sizes(problem: GemmProblem) -> list[int]:
    return [
        operand.group_size
        for operand in (problem.x, problem.weight)
        if operand.group_size and operand.scale_dtype == torch.float32
    ]


def get_scaling_block_k(problem: GemmProblem) -> int:
    """The number of columns that are summed before a float32 scale is applied."""
    return min(
        [
            MAX_FLOAT32_BLOCK_K if get_value_dtype(problem) == torch.float32 else MAX_BLOCK_K,
            *get_float_group_sizes(problem),
        ]
    )


def get_native_dtypes(problem: GemmProblem, target: GPUTarget) -> tuple[str, str] | None:
    """The Triton types of x and the weight, if the tensor cores multiply that pair without decoding."""
    float8_types = (
        {E4M3: "fp8e4nv", E5M2: "fp8e5"} if target.arch == "gfx950" or arch.is_nvidia(target, arch.ADA) else {}
    )
    float8_types |= {E4M3_FNUZ: "fp8e4b8"} if target.arch == "gfx942" else {}
    x, weight = problem.x, problem.weight
    if get_scaling_block_k(problem) >= 32 and x.scale_dtype == weight.scale_dtype == torch.float32:
        for triton_types in (float8_types, {torch.int8: "i8"}):
            if x.data.dtype in triton_types and weight.data.dtype in triton_types:
                return triton_types[x.data.dtype], triton_types[weight.data.dtype]
    return None


def can_overflow_unscaled(problem: GemmProblem) -> bool:
    """Whether one operand's scale is applied after a dot in which the other can span float32's range.

    An MX value can also overflow when it is decoded.
    """
    return E8M0 in (problem.x.scale_dtype, problem.weight.scale_dtype) or any(
        (scaled.scale_dtype == torch.float32 or scaled.has_global_scale) and other.has_unbounded_terms
        for scaled, other in ((problem.x, problem.weight), (problem.weight, problem.x))
    )
