"""The CPU GEMM kernel. A task is one block of the output, summed along K one chunk at a time."""

from typing import Any

import numpy as np

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.fp_env import enter_ieee_mode, restore_fp_mode
from isonorm.backends.cpu.int_math import cdiv
from isonorm.backends.cpu.jit import KernelFn, inline_jit
from isonorm.backends.cpu.memory import RowPointer, get_itemsize, load_vector, store_vector
from isonorm.backends.cpu.simd import LANES, MICROKERNEL_ROWS
from isonorm.backends.cpu.workspace import define_workspace
from isonorm.ops.linear.cpu import microkernel
from isonorm.ops.linear.cpu.config import (
    BIAS_ADDRESS,
    KERNEL_ARGS,
    LARGE_BLOCK,
    OUT_ADDRESS,
    STAGING_ROWS,
    WEIGHT,
    CpuGemmConfig,
    X,
)
from isonorm.ops.linear.cpu.microkernel import CHUNK_WORDS, PANEL_PITCH, WEIGHT_ROWS
from isonorm.ops.linear.cpu.operands import get_chunk_pointer, get_exponent, pack_row, split_row_factor, split_scale
from isonorm.ops.linear.problem import MAX_FIRST_EXPONENT, MIN_FIRST_EXPONENT

_ACCUMULATOR_STRIDE = 4 * (LARGE_BLOCK[WEIGHT] + 16)  # in bytes; like PANEL_PITCH, not a power of two
_ARGS_BYTES = KERNEL_ARGS.itemsize
_read_kernel_args = simd.make_record_reader(KERNEL_ARGS)
_acquire_buffers = define_workspace(
    x_panel=4 * LARGE_BLOCK[X] * PANEL_PITCH,
    weight_panel=4 * WEIGHT_ROWS * PANEL_PITCH,
    accumulators=LARGE_BLOCK[X] * _ACCUMULATOR_STRIDE,
    staging=4 * STAGING_ROWS * PANEL_PITCH,
    underflow_flags=4 * LARGE_BLOCK[X],
)


@inline_jit
def multiply_blocks(begin: int, end: int, args_ptr: Any, CONFIG: CpuGemmConfig) -> None:
    """Compute the output blocks in `[begin, end)`: pack a K chunk of each operand, accumulate, and run the epilogue."""
    args = _read_kernel_args(args_ptr)
    dimensions = simd.offset_pointer(args_ptr, _ARGS_BYTES)
    x_panel, weight_panel, accumulators, staging, underflow_flags = _acquire_buffers(args)
    if args.out_of_memory:
        return
    x_may_underflow, values_per_word = simd.as_int32_pointer(underflow_flags), 2 if CONFIG.uses_bf16_dot else 1
    m_block_count = cdiv(args.row_counts[X], args.block_shape[X])
    for task in range(begin, end):
        first_m, first_n = task % m_block_count * args.block_shape[X], task // m_block_count * args.block_shape[WEIGHT]
        m_size = min(args.row_counts[X] - first_m, args.block_shape[X])
        n_size = min(args.row_counts[WEIGHT] - first_n, args.block_shape[WEIGHT])
        for m in range(m_size):
            for n in range(0, n_size, LANES):
                simd.store_zeros(simd.offset_pointer(accumulators, m * _ACCUMULATOR_STRIDE + 4 * n))
        for k_start in range(0, CONFIG.x.k_size, CHUNK_WORDS * values_per_word):
            word_count = min(args.word_count - k_start // values_per_word, CHUNK_WORDS)
            staged_range = first_m, first_m
            for m in range(m_size):
                data, staged_range = get_chunk_pointer(
                    staging, staged_range, args, dimensions, first_m + m, first_m + m_size, k_start, CONFIG.x, CONFIG
                )
                x_may_underflow[m] = pack_row(
                    simd.offset_pointer(x_panel, 4 * PANEL_PITCH * m),
                    data,
                    args,
                    dimensions,
                    first_m + m,
                    k_start,
                    CONFIG.x,
                    CONFIG,
                )
            staged_range = first_n, first_n
            for n in range(0, n_size, WEIGHT_ROWS):
                may_underflow = 0
                for k in range(WEIGHT_ROWS):  # out-of-range rows repeat the last row
                    row = first_n + min(n + k, n_size - 1)
                    panel_row = simd.offset_pointer(weight_panel, 4 * PANEL_PITCH * k)
                    data, staged_range = get_chunk_pointer(
                        staging, staged_range, args, dimensions, row, first_n + n_size, k_start, CONFIG.weight, CONFIG
                    )
                    may_underflow |= pack_row(panel_row, data, args, dimensions, row, k_start, CONFIG.weight, CONFIG)
                _accumulate_panels(
                    simd.offset_pointer(accumulators, 4 * n),
                    x_panel,
                    weight_panel,
                    m_size,
                    word_count,
                    x_may_underflow,
                    may_underflow,
                    CONFIG,
                )
        for n in range(0, n_size, LANES):
            _run_epilogue(
                simd.offset_pointer(accumulators, 4 * n),
                args,
                dimensions,
                first_m,
                m_size,
                first_n + n,
                min(n_size - n, LANES),
                CONFIG,
            )


@inline_jit
def _accumulate_panels(
    accumulators: Any,
    x_panel: Any,
    weight_panel: Any,
    m_size: int,
    word_count: int,
    x_may_underflow: Any,
    weight_may_underflow: int,
    CONFIG: CpuGemmConfig,
) -> None:
    """Add the product of two panels. Rows whose products `vdpbf16ps` could flush to zero use its emulation."""
    m, row_stride = 0, _ACCUMULATOR_STRIDE
    while m < m_size:
        operands = (
            simd.offset_pointer(accumulators, m * row_stride),
            row_stride,
            simd.offset_pointer(x_panel, 4 * PANEL_PITCH * m),
            weight_panel,
            word_count,
        )
        tile_rows, may_underflow = MICROKERNEL_ROWS if m + MICROKERNEL_ROWS <= m_size else 1, weight_may_underflow
        for k in range(tile_rows if CONFIG.uses_bf16_dot else 0):
            may_underflow |= x_may_underflow[m + k]
        tile_rows = 1 if may_underflow else tile_rows
        if CONFIG.uses_bf16_dot and weight_may_underflow | x_may_underflow[m]:
            microkernel.add_emulated_bf16_row(*operands)
        elif CONFIG.uses_bf16_dot:
            microkernel.add_bf16_tile(*operands) if tile_rows > 1 else microkernel.add_bf16_row(*operands)
        else:
            microkernel.add_float32_tile(*operands) if tile_rows > 1 else microkernel.add_float32_row(*operands)
        m += tile_rows


@inline_jit
def _run_epilogue(
    accumulators: Any,
    args: Any,
    dimensions: Any,
    first_m: int,
    m_size: int,
    first_n: int,
    n_size: int,
    CONFIG: CpuGemmConfig,
) -> None:
    """Scale up to `LANES` columns of the block, add the bias, and store them."""
    weight_factors = simd.allocate_scratch()
    simd.store_zeros(weight_factors)
    for n in range(n_size):
        simd.as_float32_pointer(weight_factors)[n] = split_row_factor(args, dimensions, first_n + n, CONFIG.weight)[1]
    bias = RowPointer(
        simd.int_to_pointer(args.addresses[BIAS_ADDRESS] + first_n * args.bias_stride),
        args.bias_stride,
        n_size,
        CONFIG.bias_dtype,
        np.bool_(False),
    )
    biases = load_vector(bias, np.int64(0)) if CONFIG.bias_dtype else simd.negative_zeros()
    itemsize = get_itemsize(CONFIG.out_dtype)
    for m in range(m_size):
        y = simd.load_float32(simd.offset_pointer(accumulators, _ACCUMULATOR_STRIDE * m))
        x_factor = split_row_factor(args, dimensions, first_m + m, CONFIG.x)[1]
        exponent = get_exponent(x_factor)
        power, remainder = split_scale(x_factor, exponent - min(max(exponent, MIN_FIRST_EXPONENT), MAX_FIRST_EXPONENT))
        y = y * remainder * simd.load_float32(weight_factors) * power + biases
        out_ptr = simd.int_to_pointer(
            args.addresses[OUT_ADDRESS] + ((first_m + m) * args.row_counts[WEIGHT] + first_n) * itemsize
        )
        store_vector(RowPointer(out_ptr, itemsize, n_size, CONFIG.out_dtype, np.bool_(True)), np.int64(0), y)


def make_gemm_kernel(config: CpuGemmConfig) -> KernelFn:
    def kernel(begin: int, end: int, args_ptr: Any) -> None:
        previous_mode = enter_ieee_mode()
        multiply_blocks(begin, end, args_ptr, config)
        restore_fp_mode(previous_mode)

    return kernel
