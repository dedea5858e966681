"""The cache stage, which stores tiles at their tokens' slots in a KV cache. `CACHE` is `CONFIG.cache`."""

from typing import NamedTuple

import triton
import triton.language as tl

from isonorm.backends.gpu import convert
from isonorm.backends.gpu.memory import get_row_pointers, unravel_index, upcast
from isonorm.ops.rowwise.gpu.addressing import get_columns


class CacheArgs(NamedTuple):
    """The run-time arguments of one cache.

    `column_stride` may be compiled in, so it is not in the tuple of strides: in a branch, Triton 3.6 loses a constexpr
    that is nested in a tuple with other run-time members.
    """

    row_strides: tl.tuple  # of each slot dimension and of a head
    page_shape: tl.tuple  # `(page_size,)`, or `()` for a cache without pages
    column_stride: tl.tensor
    slot_count: tl.tensor
    slots_stride: tl.tensor
    scale_stride: tl.tensor
    factor: tl.tensor  # the FP8 scale if there is no scale tensor


class CacheRows(NamedTuple):
    """The destinations of a program's rows."""

    base_ptr: tl.tensor
    args: CacheArgs
    slot: tl.tensor
    head: tl.tensor  # the row's first
    scale: tl.tensor  # for each row; or with `scale_per_column`, the pointer to the scales


@triton.jit
def load_cache_rows(
    cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    args: CacheArgs,
    index: tl.tuple,
    row_mask: tl.tensor,
    CONFIG: tl.constexpr,
) -> CacheRows:
    """Load the slots and the scales. `index` is each row's `(token, head)`, or `(token,)` if a row has all heads.

    The loaded values are first used in `store_cache_tile`, so that the loads of the rows do not wait for them.
    """
    token = index[0]
    head = index[1] if len(index) > 1 else tl.zeros_like(token)
    slot = tl.load(slots_ptr + token.to(tl.int64) * args.slots_stride, row_mask, other=-1)
    if scale_ptr is None:
        scale = tl.zeros(token.shape, tl.float32) + args.factor
    elif CONFIG.cache.scale_per_column:
        scale = scale_ptr
    else:
        scale = tl.load(scale_ptr + head.to(tl.int64) * args.scale_stride, row_mask, other=1.0)
    return CacheRows(cache_ptr, args, slot, head, scale)


@triton.jit
def store_cache_tile(
    cache: CacheRows, row_mask: tl.tensor, tile: tl.tensor, values: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """Store tile number `tile` of the rows whose slots are in range. `values` are in the dtype of k or v."""
    CACHE: tl.constexpr = CONFIG.cache
    slot_count = cache.args.slot_count
    row_mask &= cache.slot.to(tl.int64).to(tl.uint64) < slot_count.to(tl.uint64)  # a negative slot wraps around
    slot_index = unravel_index(cache.slot.to(slot_count.dtype), cache.args.page_shape)
    strides = cache.args.row_strides + (cache.args.column_stride,)
    row_ptrs = get_row_pointers(cache.base_ptr, strides, slot_index + (cache.head,))
    column = get_columns(tile, CONFIG)
    mask = row_mask[:, None] & (column < CONFIG.tiling.width)
    if CONFIG.tiling.width > CACHE.head_size:
        head = (column // CACHE.head_size).to(tl.int64)
        offsets = head * strides[len(slot_index)] + column % CACHE.head_size * row_ptrs.column_stride
    else:
        offsets = column * row_ptrs.column_stride

    if CACHE.data_format is not None:
        if CACHE.scale_per_column:
            scale = tl.load(cache.scale + head * cache.args.scale_stride, column < CONFIG.tiling.width, other=1.0)
            multiplier = tl.div_rn(1.0, scale.to(tl.float32))
        else:
            multiplier = tl.div_rn(1.0, cache.scale.to(tl.float32))[:, None]
        FORMAT: tl.constexpr = CACHE.data_format
        scaled = upcast(values, CONFIG.arch) * multiplier
        stored = convert.encode_values(scaled, FORMAT, FORMAT.max_value, CONFIG.arch.is_hopper)
    else:
        stored = values
    tl.store(row_ptrs.base_ptrs[:, None] + offsets, stored, mask)
