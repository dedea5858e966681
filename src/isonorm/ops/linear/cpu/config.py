"""The CPU GEMM kernel's compile-time configuration and the layout of its run-time arguments."""

from typing import NamedTuple

import numpy as np

from isonorm.backends.cpu.constexpr import constexpr
from isonorm.backends.cpu.dtypes import FormatParams
from isonorm.backends.cpu.simd import LANES, MICROKERNEL_ROWS
from isonorm.backends.cpu.workspace import STATUS_FIELD
from isonorm.ops.linear.problem import LinearOperands

X, WEIGHT = range(2)  # indices into a pair with one entry per operand
DATA, SCALE = range(2)  # indices into a pair of one operand's strides

# A block's row counts of x and of the weight. A large block packs its panels less often, but needs the L2 size of
# processors with AVX-512.
SMALL_BLOCK = 48, 2 * LANES
LARGE_BLOCK = (128, 4 * LANES) if MICROKERNEL_ROWS > 1 else SMALL_BLOCK
STAGING_ROWS = 64
NO_SCALES, FLOAT_SCALES, E4M3_SCALES, E8M0_SCALES = range(4)

# The packed arguments are one KERNEL_ARGS, then a DIMENSION per leading dimension of x, innermost first, and one for
# the weight. Strides are in bytes.
KERNEL_ARGS = np.dtype(
    [
        ("addresses", np.int64, len(LinearOperands._fields)),
        STATUS_FIELD,
        ("row_counts", np.int64, 2),
        ("block_shape", np.int64, 2),
        ("column_strides", np.int64, (2, 2)),  # indexed by X or WEIGHT, then by DATA or SCALE
        ("bias_stride", np.int64),
        ("word_count", np.int64),  # per row; if constant, LLVM would unroll the dots and copy the panel
    ]
)
DIMENSION = np.dtype([("size", np.int64), ("strides", np.int64, 2)])
# Indices into `addresses`. Each tuple has x's, then the weight's.
DATA_ADDRESSES, SCALE_ADDRESSES, GLOBAL_SCALE_ADDRESSES = (
    tuple(LinearOperands._fields.index(name + suffix) for name in ("x", "weight"))
    for suffix in ("", "_scale", "_global_scale")
)
BIAS_ADDRESS, OUT_ADDRESS = map(LinearOperands._fields.index, ("bias", "out"))


@constexpr
class OperandConfig(NamedTuple):
    """The compile-time parameters of x or of the weight."""

    operand_index: int  # X or WEIGHT
    first_dimension: int
    rank: int
    k_size: int
    dtype: int
    data_format: FormatParams
    dense: bool
    transposed: bool  # chunks of several rows are first copied to a dense staging buffer
    scale_kind: int
    group_size: int
    padded_group_count: int  # zero unless the scales are swizzled
    block_rows: int
    has_global_scale: bool
    prescales: bool  # values are multiplied by their row factor's power of two before the sum


@constexpr
class CpuGemmConfig(NamedTuple):
    x: OperandConfig
    weight: OperandConfig
    bias_dtype: int
    out_dtype: int
    uses_bf16_dot: bool  # the panels hold pairs of bfloat16, not float32
