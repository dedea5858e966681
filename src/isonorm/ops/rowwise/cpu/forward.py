"""The forward row kernel. A task is one row."""

from typing import Any

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.fp_env import enter_ieee_mode, restore_fp_mode
from isonorm.backends.cpu.int_math import cdiv
from isonorm.backends.cpu.jit import KernelFn, inline_jit
from isonorm.backends.cpu.memory import RowPointer
from isonorm.backends.cpu.simd import LANES, ONE, ZERO
from isonorm.backends.cpu.workspace import define_workspace
from isonorm.core.numerics import MAX_ROTATED_WIDTH
from isonorm.ops.rowwise.cpu import quantize, stages
from isonorm.ops.rowwise.cpu.addressing import get_kernel_args, make_pointer_getter, set_x_pointer
from isonorm.ops.rowwise.cpu.config import (
    MAX_CACHED_WIDTH,
    CpuQuantConfig,
    CpuRotaryConfig,
    CpuRowConfig,
    configure_input_cache,
)
from isonorm.ops.rowwise.cpu.passes import (
    SQUARES,
    VALUES,
    RowTransform,
    run_rescale_fallback,
    stream_mean,
    stream_output,
)
from isonorm.ops.rowwise.problem import RowOperands

BLOCK_ELEMENTS, BLOCK_ROWS = 4096, 16  # a block of rows fits in L1
get_operand_pointers = make_pointer_getter(RowOperands)
_acquire_buffers = define_workspace(
    h=4 * MAX_CACHED_WIDTH,
    unquantized=4 * MAX_CACHED_WIDTH,
    rotated=4 * MAX_ROTATED_WIDTH,
    cos=4 * MAX_ROTATED_WIDTH,
    sin=4 * MAX_ROTATED_WIDTH,
)


@inline_jit
def process_rows(
    begin: int,
    end: int,
    args_ptr: Any,
    INPUT_CONFIG: CpuRowConfig,
    CONFIG: CpuRowConfig,
    QUANT: CpuQuantConfig | None,
    ROTARY: CpuRotaryConfig | None,
) -> None:
    """Run the enabled stages on the rows in `[begin, end)`. `CONFIG` is `configure_input_cache(INPUT_CONFIG)`."""
    args = get_kernel_args(args_ptr)
    buffers = _acquire_buffers(args)
    if args.out_of_memory:
        return
    if QUANT is not None and not QUANT.amax_pass:
        for row in range(begin, args.padded_row_count if end == args.row_count else end):
            quantize.write_padding(get_operand_pointers(args_ptr, row, CONFIG), row, args, QUANT)

    # Each pass covers a block of rows, so that the dependent additions of consecutive rows overlap.
    block_rows = max(1, min(BLOCK_ELEMENTS // CONFIG.width, BLOCK_ROWS))
    means = simd.as_float32_pointer(simd.allocate_scratch())
    variances = simd.as_float32_pointer(simd.allocate_scratch())
    rstds = simd.as_float32_pointer(simd.allocate_scratch())
    h_cache = buffers.h
    for first_row in range(begin, end, block_rows):
        row_count = min(block_rows, end - first_row)
        if CONFIG.caches_input:
            for k in range(row_count):
                _cache_input(
                    get_operand_pointers(args_ptr, first_row + k, INPUT_CONFIG),
                    _get_cache_row(h_cache, k, CONFIG),
                    INPUT_CONFIG,
                )
        for k in range(row_count):
            ptrs = _redirect_to_cache(get_operand_pointers(args_ptr, first_row + k, CONFIG), h_cache, k, CONFIG)
            if ptrs.residual.dtype and CONFIG.round_sum:
                for column in range(0, CONFIG.width, LANES):
                    stages.store_residual_sum(ptrs, column, stages.add_residual(ptrs, column))
            means[k] = (
                stream_mean(ptrs, RowTransform(ONE, ZERO, ZERO), VALUES, CONFIG) if CONFIG.subtract_mean else ZERO
            )
        if CONFIG.normalize:
            for k in range(row_count):
                ptrs = _redirect_to_cache(get_operand_pointers(args_ptr, first_row + k, CONFIG), h_cache, k, CONFIG)
                variances[k] = stream_mean(
                    ptrs, RowTransform(ONE, ZERO, means[k] if CONFIG.subtract_mean else ZERO), SQUARES, CONFIG
                )
            for k in range(row_count):
                rstds[k] = stages.compute_rstd(variances[k] + args.eps)
        for k in range(row_count):
            row, mean = first_row + k, means[k] if CONFIG.subtract_mean else ZERO
            ptrs = _redirect_to_cache(get_operand_pointers(args_ptr, row, CONFIG), h_cache, k, CONFIG)
            if QUANT is None and not ptrs.out.dtype:
                break
            if not CONFIG.normalize or stages.are_statistics_reliable(mean, variances[k], args.eps):
                prefetch_ptrs = get_operand_pointers(args_ptr, row + block_rows * args.prefetches, INPUT_CONFIG)
                stream_output(
                    ptrs,
                    row,
                    RowTransform(ONE, ZERO, mean),
                    rstds[k],
                    prefetch_ptrs,
                    args,
                    buffers,
                    CONFIG,
                    QUANT,
                    ROTARY,
                )
            else:
                transform, rstd = run_rescale_fallback(ptrs, args, CONFIG)
                stream_output(ptrs, row, transform, rstd, ptrs, args, buffers, CONFIG, QUANT, ROTARY)


@inline_jit
def _cache_input(ptrs: RowOperands[RowPointer], cache_row: Any, CONFIG: CpuRowConfig) -> None:
    for column in range(0, CONFIG.width, LANES):
        simd.store_float32(simd.offset_pointer(cache_row, 4 * column), stages.load_norm_input(ptrs, column, CONFIG))


@inline_jit
def _redirect_to_cache(
    ptrs: RowOperands[RowPointer], h_cache: Any, k: int, CONFIG: CpuRowConfig
) -> RowOperands[RowPointer]:
    if CONFIG.caches_input:
        set_x_pointer(ptrs, _get_cache_row(h_cache, k, CONFIG))
    return ptrs


@inline_jit
def _get_cache_row(h_cache: Any, k: int, CONFIG: CpuRowConfig) -> Any:
    return simd.offset_pointer(h_cache, 4 * LANES * cdiv(CONFIG.width, LANES) * k)


def make_forward_kernel(
    config: CpuRowConfig, quant_config: CpuQuantConfig | None, rotary_config: CpuRotaryConfig | None
) -> KernelFn:
    cached_config = configure_input_cache(config)

    def kernel(begin: int, end: int, args_ptr: Any) -> None:
        previous_mode = enter_ieee_mode()
        process_rows(begin, end, args_ptr, config, cached_config, quant_config, rotary_config)
        restore_fp_mode(previous_mode)

    return kernel
