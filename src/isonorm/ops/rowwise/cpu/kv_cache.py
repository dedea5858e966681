"""The kernel that writes k or v into its cache. A task is one token."""

import struct
from typing import Any, NamedTuple

import numpy as np

from isonorm.backends.cpu import simd
from isonorm.backends.cpu.constexpr import constexpr
from isonorm.backends.cpu.dtypes import BYTE, INT32, FormatParams
from isonorm.backends.cpu.fp_env import enter_ieee_mode, restore_fp_mode
from isonorm.backends.cpu.jit import KernelFn, inline_jit
from isonorm.backends.cpu.memory import (
    TO_ROW,
    RowPointer,
    copy_elements,
    count_valid_lanes,
    get_contiguous_pointer,
    load_vector,
)
from isonorm.backends.cpu.simd import LANES, ONE
from isonorm.backends.cpu.workspace import STATUS_FIELD
from isonorm.ops.rowwise.cpu.quantize import store_quantized

ADDRESSES = struct.Struct("4q")
# Strides are in bytes.
KERNEL_ARGS = np.dtype(
    [
        *[(name, np.int64) for name in ("source", "slots", "scale", "cache")],
        STATUS_FIELD,
        ("source_strides", np.int64, 3),  # token, head, column
        ("cache_strides", np.int64, 4),  # page, offset in the page, head, column
        *[(name, np.int64) for name in ("slots_stride", "scale_stride", "slot_count", "page_size", "head_count")],
        ("factor", np.float32),
    ],
    align=True,
)
_get_kernel_args = simd.make_record_reader(KERNEL_ARGS)


@constexpr
class CpuCacheConfig(NamedTuple):
    """The kernel's `CONFIG`. Dtypes are the integers of `backends/cpu/dtypes.py`."""

    head_size: int
    source_dtype: int
    source_dense: bool
    cache_dtype: int
    cache_dense: bool
    slots_dtype: int
    scale_dtype: int
    data_format: FormatParams  # this and `max_value` are read only if `cache_dtype` is BYTE
    max_value: np.float32


@inline_jit
def write_tokens(begin: int, end: int, args_ptr: Any, CONFIG: CpuCacheConfig) -> None:
    """Write the heads of each token in `[begin, end)` whose slot is in range."""
    args = _get_kernel_args(args_ptr)
    token_stride, source_head_stride, source_column_stride = args.source_strides
    page_stride, offset_stride, cache_head_stride, cache_column_stride = args.cache_strides
    for token in range(begin, end):
        slot = _load_slot(args, token, CONFIG)
        if 0 <= slot < args.slot_count:
            page, offset = divmod(slot, args.page_size)
            source_address = args.source + token * token_stride
            cache_address = args.cache + page * page_stride + offset * offset_stride
            for head in range(args.head_count):
                source = RowPointer(
                    simd.int_to_pointer(source_address + head * source_head_stride),
                    source_column_stride,
                    CONFIG.head_size,
                    CONFIG.source_dtype,
                    CONFIG.source_dense,
                )
                cache = RowPointer(
                    simd.int_to_pointer(cache_address + head * cache_head_stride),
                    cache_column_stride,
                    CONFIG.head_size,
                    CONFIG.cache_dtype,
                    CONFIG.cache_dense,
                )
                if CONFIG.cache_dtype == BYTE:
                    _quantize_row(source, cache, ONE / _load_scale(args, head, CONFIG), CONFIG)
                else:
                    _copy_row(source, cache)


@inline_jit
def _load_slot(args: Any, token: int, CONFIG: CpuCacheConfig) -> int:
    slot_ptr = simd.int_to_pointer(args.slots + token * args.slots_stride)
    return simd.as_int32_pointer(slot_ptr)[0] if CONFIG.slots_dtype == INT32 else simd.as_int64_pointer(slot_ptr)[0]


@inline_jit
def _load_scale(args: Any, head: int, CONFIG: CpuCacheConfig) -> np.float32:
    if not CONFIG.scale_dtype:
        return args.factor
    scale = RowPointer(simd.int_to_pointer(args.scale + head * args.scale_stride), 0, 1, CONFIG.scale_dtype, True)
    return simd.extract_first(load_vector(scale, 0))


@inline_jit
def _quantize_row(source: RowPointer, cache: RowPointer, multiplier: np.float32, CONFIG: Any) -> None:
    for column in range(0, source.width, LANES):
        store_quantized(cache, column, load_vector(source, column) * multiplier, CONFIG)


@inline_jit
def _copy_row(source: RowPointer, cache: RowPointer) -> None:
    buffer = simd.allocate_scratch()
    for column in range(0, source.width, LANES):
        values_ptr = get_contiguous_pointer(source, column, buffer)
        copy_elements(cache, column, count_valid_lanes(cache, column), values_ptr, TO_ROW)


def make_cache_kernel(config: CpuCacheConfig) -> KernelFn:
    def kernel(begin: int, end: int, args_ptr: Any) -> None:
        previous_mode = enter_ieee_mode()
        write_tokens(begin, end, args_ptr, config)
        restore_fp_mode(previous_mode)

    return kernel
