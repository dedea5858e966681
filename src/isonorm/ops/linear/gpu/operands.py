"""Loading and decoding GEMM operands. `OPERAND` is the `OperandConfig` of x or of the weight."""

from typing import NamedTuple

import triton
import triton.language as tl

from isonorm.backends.gpu import convert
from isonorm.backends.gpu.memory import (
    RowPointers,
    downcast,
    get_row_pointers,
    get_swizzled_column_offset,
    get_swizzled_row_offset,
    unravel_index,
)


class OperandLayout(NamedTuple):
    """The run-time shape and strides of x or the weight. `row_shape` omits the outermost dimension."""

    row_count: tl.tensor
    row_shape: tl.tuple
    data_strides: tl.tuple
    scale_strides: tl.tuple


class OperandPanel(NamedTuple):
    """The rows of one operand that a tile multiplies. Out-of-range rows use the last row's scales."""

    first_row: tl.tensor
    row_mask: tl.tensor
    data: RowPointers
    scales: RowPointers


@triton.jit
def make_panel(
    data: tl.tensor, scale: tl.tensor, layout: OperandLayout, first_row: tl.tensor, OPERAND: tl.constexpr
) -> OperandPanel:
    unclamped_row = first_row + tl.arange(0, OPERAND.panel_rows)
    row = tl.minimum(unclamped_row, layout.row_count - 1)
    index = unravel_index(row, layout.row_shape)
    if OPERAND.swizzled:
        scales = RowPointers(scale + get_swizzled_row_offset(row.to(tl.int64), OPERAND.padded_group_count), 0)
    elif OPERAND.in_one_block:
        scales = get_row_pointers(
            scale, layout.scale_strides, (tl.minimum(first_row, layout.row_count - 1) // OPERAND.block_rows,)
        )
    else:
        scales = get_row_pointers(
            scale, layout.scale_strides, (row // OPERAND.block_rows,) if OPERAND.block_rows > 1 else index
        )
    return OperandPanel(
        first_row, unclamped_row < layout.row_count, get_row_pointers(data, layout.data_strides, index), scales
    )


@triton.jit
def load_row_factor(panel: OperandPanel, global_scale: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """The factor of each row's scale that is constant along K."""
    factor = tl.full(panel.data.base_ptrs.shape, 1.0, tl.float32)
    if len(panel.scales) > 0 and not OPERAND.group_size:
        factor *= tl.load(panel.scales.base_ptrs)
    if global_scale is not None:
        factor = tl.div_rn(factor, tl.load(global_scale))
    return factor


@triton.jit
def load_block(
    panel: OperandPanel, desc: tl.tensor_descriptor, k_start: tl.tensor, OPERAND: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """Load the K block at `k_start` as a dot operand: as stored, or decoded to a dtype that holds it exactly."""
    FORMAT: tl.constexpr = OPERAND.data_format
    PACKING_FACTOR: tl.constexpr = 1 if FORMAT is None else 8 // FORMAT.bits
    if desc is not None:
        values = desc.load([panel.first_row.to(tl.int32), k_start // PACKING_FACTOR])
    else:
        column = k_start // PACKING_FACTOR + tl.arange(0, CONFIG.block_k // PACKING_FACTOR)[None, :]
        ptrs = panel.data.base_ptrs[:, None] + column * panel.data.column_stride
        mask = (
            panel.row_mask[:, None] & (column < CONFIG.k_size // PACKING_FACTOR)
            if CONFIG.ragged_k
            else panel.row_mask[:, None]
        )
        values = tl.load(ptrs, mask, other=0.0)
    if CONFIG.decodes and FORMAT is not None:
        values = values.to(tl.uint8, bitcast=True)  # the fallback decodes what the main loop takes as FP8 or INT8
        values = convert.decode_values(
            tl.interleave(values, values >> 4) if FORMAT.bits == 4 else values, FORMAT, CONFIG.is_hopper
        )
        if OPERAND.byte_scales:
            group = (
                k_start // OPERAND.group_size
                + tl.arange(0, (CONFIG.block_k + OPERAND.group_size - 1) // OPERAND.group_size)[None, :]
            )
            offsets = get_swizzled_column_offset(group) if OPERAND.swizzled else group * panel.scales.column_stride
            scale_bytes = tl.load(
                panel.scales.base_ptrs[:, None] + offsets, group < CONFIG.k_size // OPERAND.group_size, other=0
            )
            SCALE_FORMAT: tl.constexpr = OPERAND.scale_format
            scales = (
                convert.decode_e8m0(scale_bytes) * OPERAND.e8m0_gain
                if SCALE_FORMAT is None
                else convert.decode_values(scale_bytes, SCALE_FORMAT, CONFIG.is_hopper)
            )
            groups = tl.reshape(values, scales.shape + (CONFIG.block_k // scales.shape[1],)) * scales[:, :, None]
            values = tl.reshape(groups, values.shape)
    return downcast(values, CONFIG.value_dtype, CONFIG) if CONFIG.decodes else values


@triton.jit
def load_group_scale(panel: OperandPanel, k_start: tl.tensor, OPERAND: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """The float32 group scale of each row for the K block at `k_start`, or 1 if there is none."""
    scale = tl.full((), 1.0, tl.float32)
    if OPERAND.group_size and not OPERAND.byte_scales:
        scale = tl.load(
            panel.scales.base_ptrs
            + tl.minimum(k_start, CONFIG.k_size - 1) // OPERAND.group_size * panel.scales.column_stride
        )
        if not OPERAND.in_one_block:
            scale = expand_to_accumulator(scale, OPERAND)
    return scale


@triton.jit
def expand_to_accumulator(values: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """Expand one value per operand row along the accumulator's other axis."""
    return values[:, None] if OPERAND.is_lhs else values[None, :]
