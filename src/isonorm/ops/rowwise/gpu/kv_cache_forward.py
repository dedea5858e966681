"""The kernels that write a KV cache: alone, and in the launch of the row kernel for q and k."""

from collections import namedtuple
from typing import Any, NamedTuple

import triton
import triton.language as tl

from isonorm.backends.gpu.arch import pdl_launch_dependents, pdl_wait
from isonorm.backends.gpu.memory import get_row_pointers, unravel_index
from isonorm.ops.rowwise.gpu.addressing import RowScalars, get_operand_pointers, get_program_rows, load_span
from isonorm.ops.rowwise.gpu.forward import process_resident_rows, run_program
from isonorm.ops.rowwise.gpu.kv_cache import CacheArgs, load_cache_rows, store_cache_tile
from isonorm.ops.rowwise.kv_cache_problem import CacheOperands
from isonorm.ops.rowwise.problem import RowOperands

# The stages read operands by name, so these extended tuples replace a `RowOperands` for k's programs.
FusedBasePointers: Any = namedtuple("FusedBasePointers", RowOperands._fields + CacheOperands._fields)
FusedRowPointers: Any = namedtuple("FusedRowPointers", (*RowOperands._fields, "cache"))


class SourceArgs(NamedTuple):
    """The run-time arguments of a tensor that is written without another stage. A row is one head of one token."""

    row_strides: tl.tuple  # of a token and of a head
    column_stride: tl.tensor  # separate, as in `CacheArgs`
    row_count: tl.tensor
    head_count: tl.tensor


@triton.jit
def kv_cache_write_kernel(
    base_ptrs: CacheOperands,
    k_program_count: tl.tensor,
    k_source: SourceArgs,
    k_cache: CacheArgs,
    K_CONFIG: tl.constexpr,
    v_source: SourceArgs,
    v_cache: CacheArgs,
    V_CONFIG: tl.constexpr,
) -> None:
    """Write k and v into their caches.

    The grid is k's `k_program_count` programs, followed by v's. A program writes one tile of `block_rows` heads.
    """
    program = tl.program_id(0)
    if program < k_program_count:
        _write_tile(
            program, base_ptrs.k, base_ptrs.k_cache, base_ptrs.slots, base_ptrs.k_scale, k_source, k_cache, K_CONFIG
        )
    else:
        _write_v_tile(program - k_program_count, base_ptrs, v_source, v_cache, V_CONFIG)


@triton.jit
def qk_cache_write_kernel(
    q_base_ptrs: RowOperands,
    base_ptrs: tl.tuple,
    q_program_count: tl.tensor,
    q_strides: RowOperands,
    q_row_shape: tl.tuple,
    q_scalars: RowScalars,
    Q_CONFIG: tl.constexpr,
    k_strides: RowOperands,
    k_row_shape: tl.tuple,
    k_scalars: RowScalars,
    K_CONFIG: tl.constexpr,
    k_cache: CacheArgs,
    qk_program_count: tl.tensor,
    v_source: SourceArgs,
    v_cache: CacheArgs,
    V_CONFIG: tl.constexpr,
) -> None:
    """Run `qk_forward_kernel`, with the cache stage for k, and write v into its cache.

    The grid is the `qk_program_count` programs of `qk_forward_kernel`, followed by v's programs of
    `kv_cache_write_kernel`. `base_ptrs` is a `FusedBasePointers`. k's rows must fit in registers.
    """
    program = tl.program_id(0)
    if program < q_program_count:
        run_program(program, q_base_ptrs, q_strides, q_row_shape, q_scalars, Q_CONFIG)
    elif program < qk_program_count:
        _process_k_rows(program - q_program_count, base_ptrs, k_strides, k_row_shape, k_scalars, k_cache, K_CONFIG)
    else:
        _write_v_tile(program - qk_program_count, base_ptrs, v_source, v_cache, V_CONFIG)


@triton.jit
def _process_k_rows(
    program: tl.tensor,
    base_ptrs: tl.tuple,
    strides: RowOperands,
    row_shape: tl.tuple,
    scalars: RowScalars,
    cache_args: CacheArgs,
    CONFIG: tl.constexpr,
) -> None:
    tl.static_assert(not CONFIG.tiling.streamed and CONFIG.tiling.programs_per_row == 1)
    _, row, row_mask, _ = get_program_rows(program, scalars.row_count, CONFIG)
    ptrs = get_operand_pointers(base_ptrs, strides, row_shape, row, CONFIG)
    index = unravel_index(row, row_shape)
    pdl_wait(CONFIG.arch, scalars.row_count)
    cache = load_cache_rows(base_ptrs.k_cache, base_ptrs.slots, base_ptrs.k_scale, cache_args, index, row_mask, CONFIG)
    process_resident_rows(base_ptrs, FusedRowPointers(*ptrs, cache), row, row_mask, 0, scalars, CONFIG)


@triton.jit
def _write_v_tile(
    program: tl.tensor, base_ptrs: tl.tuple, source: SourceArgs, cache_args: CacheArgs, CONFIG: tl.constexpr
) -> None:
    _write_tile(program, base_ptrs.v, base_ptrs.v_cache, base_ptrs.slots, base_ptrs.v_scale, source, cache_args, CONFIG)


@triton.jit
def _write_tile(
    program: tl.tensor,
    source_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    source: SourceArgs,
    cache_args: CacheArgs,
    CONFIG: tl.constexpr,
) -> None:
    _, row, row_mask, tile = get_program_rows(program, source.row_count, CONFIG)
    index = unravel_index(row, (source.head_count,))
    column_stride = source.column_stride  # a tensor once assigned; Triton 3.6 rejects an int in a new tuple
    source_ptrs = get_row_pointers(source_ptr, source.row_strides + (column_stride,), index)
    pdl_wait(CONFIG.arch, source.row_count)
    cache = load_cache_rows(cache_ptr, slots_ptr, scale_ptr, cache_args, index, row_mask, CONFIG)
    values = load_span(source_ptrs, row_mask, tile, 1, CONFIG)[0]
    pdl_launch_dependents(CONFIG.arch)
    store_cache_tile(cache, row_mask, tile, values, CONFIG)
