"""Row pointers, swizzled scale offsets and float conversions. `ARCH` is described in `arch.ArchConfig`."""

from typing import NamedTuple

import triton
import triton.language as tl


class RowPointers(NamedTuple):
    """The rows of one tensor that a program accesses."""

    base_ptrs: tl.tensor  # one pointer per row
    column_stride: tl.tensor


@triton.jit
def unravel_index(row: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """Convert a flat `row` to one index per leading dimension. `sizes` omits the outermost dimension."""
    index = ()
    for dim in tl.static_range(len(sizes) - 1, -1, -1):
        index = (row % sizes[dim],) + index
        row = row // sizes[dim]
    return (row,) + index


@triton.jit
def get_row_pointers(pointer: tl.tensor, strides: tl.tuple, index: tl.tuple) -> RowPointers:
    """The rows at `index`, with 64-bit offsets, or `()` if `pointer` is None. `strides` ends with the column stride."""
    row_ptrs = ()
    if pointer is not None:
        for dim in tl.static_range(len(index)):
            pointer += index[dim].to(tl.int64) * strides[dim]
        row_ptrs = RowPointers(pointer, strides[len(index)])
    return row_ptrs


@triton.jit
def get_swizzled_row_offset(row: tl.tensor, padded_columns: tl.constexpr) -> tl.tensor:
    """The row's term of a scale's offset in the 128 x 4 swizzled layout (see `formats.unswizzle_scales`)."""
    return row // 128 * 128 * padded_columns + row % 32 * 16 + row % 128 // 32 * 4


@triton.jit
def get_swizzled_column_offset(column: tl.tensor) -> tl.tensor:
    """The column's term of that offset."""
    return column // 4 * 512 + column % 4


@triton.jit
def downcast_packed(values: tl.tensor, dtype: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Like `downcast`, but with two bfloat16 conversions per instruction on NVIDIA GPUs."""
    if ARCH.is_nvidia and dtype == tl.bfloat16:
        # For values that have another use, Triton emits scalar conversions, which have a quarter of the throughput.
        rounded = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [values], tl.bfloat16, True, 2)
    else:
        rounded = downcast(values, dtype, ARCH)
    return rounded


@triton.jit
def downcast(values: tl.tensor, dtype: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Convert the values to `dtype`, preserving the sign of zero."""
    if ARCH.is_amd and dtype == tl.float16 and values.dtype == tl.float32:
        # Triton 3.6's LLVM fuses a multiplication and this conversion into `v_fma_mixlo_f16 a, b, 0`, which turns a
        # product of -0 into +0. Empty assembly is an optimization barrier that emits no instruction.
        values = tl.inline_asm_elementwise("", "=v,0", [values], tl.float32, True, 1)
    return values.to(dtype)


@triton.jit
def upcast(values: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Convert `values` to float32."""
    if ARCH.is_nvidia and ARCH.vector_width > 1 and values.dtype == tl.bfloat16:
        # Triton emits three instructions per pair, where two suffice.
        UNPACK: tl.constexpr = "{ .reg .b32 v; mov.b32 v, $2; shl.b32 $0, v, 16; and.b32 $1, v, 0xFFFF0000; }"
        result = tl.inline_asm_elementwise(UNPACK, "=r,=r,r", [values], tl.float32, True, 2)
    else:
        result = values.to(tl.float32)
    return result


@triton.jit
def round_to_dtype(values: tl.tensor, dtype: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Round `values` to `dtype`, and return them as float32."""
    if ARCH.is_nvidia and dtype == tl.bfloat16:
        # A bfloat16 in the high half of a register, with zero in the low half, is the same value as a float32.
        PACK_WITH_ZERO: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
        rounded = tl.inline_asm_elementwise(PACK_WITH_ZERO, "=r,r", [values], tl.float32, True, 1)
    else:
        rounded = downcast(values, dtype, ARCH).to(tl.float32)
    return rounded
