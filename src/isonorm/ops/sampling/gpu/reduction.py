"""The reduction of a segment, and of a row's segments, in the order of docs/logprobs.md."""

import triton
import triton.language as tl

from isonorm.backends.gpu.exponential import EXP_SCALE
from isonorm.backends.gpu.memory import RowPointers, upcast
from isonorm.ops.sampling import constants
from isonorm.ops.sampling.gpu.softmax import Statistics, Temperature, compute_exp_factors

TILE_WIDTH, SEGMENT_WIDTH = map(tl.constexpr, (constants.TILE_WIDTH, constants.SEGMENT_WIDTH))


@triton.jit
def assume_aligned(ptr: tl.tensor, BYTE_COUNT: tl.constexpr) -> tl.tensor:
    """Declare that `ptr` is a multiple of `BYTE_COUNT`. On an `addptr`, the hint would be lost when Triton folds it."""
    return tl.multiple_of((ptr.to(tl.int64) & -BYTE_COUNT).to(ptr.dtype), BYTE_COUNT)


@triton.jit
def get_misalignment(ptr: tl.tensor, VECTOR_WIDTH: tl.constexpr) -> tl.tensor:
    """The number of elements from the previous vector boundary to `ptr`."""
    return (ptr.to(tl.int64) >> (ptr.dtype.element_ty.primitive_bitwidth // 16)).to(tl.int32) & (VECTOR_WIDTH - 1)


@triton.jit
def load_segment(row: RowPointers, segment: tl.tensor, PADDING: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """The tiles of a segment, in the row's dtype, with `PADDING` outside the segment.

    With `CONFIG.realigns`, tiles start at the vector boundary before the segment, and there is one more of them. That
    rotates the running sums by the misalignment, which does not change the result of `sum_halves`.
    """
    start = segment * SEGMENT_WIDTH
    ptr = row.base_ptrs + start.to(tl.int64) * row.column_stride
    shift = get_misalignment(ptr, CONFIG.arch.vector_width) if CONFIG.realigns else 0
    if CONFIG.arch.vector_width > 1:
        ptr = assume_aligned(ptr - shift, 16)
    if segment < CONFIG.vocab_size // SEGMENT_WIDTH:
        tiles = _load_tiles(ptr, row.column_stride, shift, SEGMENT_WIDTH, PADDING, CONFIG)
    else:
        tiles = _load_tiles(ptr, row.column_stride, shift, CONFIG.vocab_size % SEGMENT_WIDTH.value, PADDING, CONFIG)
    return tiles


@triton.jit
def _load_tiles(
    ptr: tl.tensor,
    column_stride: tl.tensor,
    shift: tl.tensor,
    WIDTH: tl.constexpr,
    PADDING: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Load the `WIDTH` elements from offset `shift`. Only a tile that may cross either end is masked."""
    tiles = ()
    for tile in tl.static_range(CONFIG.tile_count):
        offsets = tile * TILE_WIDTH + tl.arange(0, TILE_WIDTH)
        ptrs = ptr + offsets.to(tl.int64) * column_stride
        if tile * TILE_WIDTH >= WIDTH + (CONFIG.arch.vector_width - 1 if CONFIG.realigns else 0):
            values = tl.full((TILE_WIDTH,), PADDING, tl.float32).to(ptr.dtype.element_ty)
        elif (tile + 1) * TILE_WIDTH > WIDTH or (CONFIG.realigns and tile == 0):
            values = tl.load(ptrs, (offsets >= shift) & (offsets < shift + WIDTH), other=PADDING)
        else:
            values = tl.load(ptrs)
        tiles += (values,)
    return tiles


@triton.jit
def sum_halves(values: tl.tensor) -> tl.tensor:
    """Add the upper half of `values` to the lower half, until one value is left."""
    for _ in tl.static_range(_get_log2(values.shape[0])):
        values = tl.sum(tl.reshape(values, (2, values.shape[0] // 2)), 0)
    return tl.sum(values, 0)


@triton.constexpr_function
def _get_log2(power_of_2: int) -> int:
    return power_of_2.bit_length() - 1


@triton.jit
def sum_tiles(tiles: tl.tuple) -> tl.tensor:
    sums = tl.zeros((TILE_WIDTH,), tl.float32)
    for tile in tl.static_range(len(tiles)):
        sums += tiles[tile]
    return sum_halves(sums)


@triton.jit
def compute_segment_statistics(tiles: tl.tuple, temperature: Temperature, CONFIG: tl.constexpr) -> Statistics:
    """Logits that equal the maximum are counted, not summed, so that they do not absorb the small terms."""
    max_logit = _reduce_max(tiles, CONFIG)
    sums, max_counts = tl.zeros((TILE_WIDTH,), tl.float32), tl.zeros((TILE_WIDTH,), tl.float32)
    for tile in tl.static_range(len(tiles)):
        logits = upcast(tiles[tile], CONFIG.arch)
        mantissa, power_of_2 = compute_exp_factors(logits, max_logit, temperature)
        sums = tl.where(logits == max_logit, sums, tl.fma(mantissa, power_of_2, sums))
        max_counts = tl.where(logits == max_logit, max_counts + 1.0, max_counts)
    return Statistics(max_logit, tl.fma(sum_halves(sums), EXP_SCALE, tl.sum(max_counts, 0) - 1.0))


@triton.jit
def _reduce_max(tiles: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """It may ignore NaN, which reaches the result through the sum."""
    maxima = tiles[0]
    for tile in tl.static_range(1, len(tiles)):
        if CONFIG.packed_max_ptx is not None:
            maxima = tl.inline_asm_elementwise(
                CONFIG.packed_max_ptx, "=r,r,r", [maxima, tiles[tile]], maxima.dtype, True, 2
            )
        else:
            maxima = tl.maximum(maxima.to(tl.float32), tiles[tile].to(tl.float32))
    return tl.max(maxima.to(tl.float32), 0)


@triton.jit
def merge_statistics(segments: Statistics, temperature: Temperature) -> Statistics:
    """A row's statistics from those of its segments. `tail_sum` is NaN unless the maximum is finite."""
    max_logit = tl.max(segments.max_logit, 0) + 0.0  # gives zero one sign
    mantissa, power_of_2 = compute_exp_factors(segments.max_logit, max_logit, temperature)
    weights = mantissa * power_of_2 * EXP_SCALE
    is_max = segments.max_logit == max_logit
    total = sum_halves(tl.where(is_max, segments.tail_sum, tl.fma(segments.tail_sum, weights, weights)))
    return Statistics(max_logit, total + (tl.sum(is_max.to(tl.float32), 0) - 1.0) + (max_logit - max_logit))
