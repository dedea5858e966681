"""The quantize stage: amax, scales, then quantized data. `cpu/quantize.py` has the same functions.

A row's `multiplier` is the reciprocal of its scale, or for NVFP4 the global scale. It is an empty tuple if no scale
covers the whole row. `QUANT` is `CONFIG.quant`.
"""

import triton
import triton.language as tl

from isonorm.backends.gpu import convert, ieee_math
from isonorm.backends.gpu.memory import RowPointers, get_swizzled_column_offset, round_to_dtype, upcast
from isonorm.core import numerics
from isonorm.ops.rowwise.gpu.addressing import SCALE_BLOCK_SIZE, RowScalars, get_columns, load_span
from isonorm.ops.rowwise.gpu.stages import ParameterSpans
from isonorm.ops.rowwise.problem import RowOperands

MIN_SCALE = tl.constexpr(numerics.MIN_SCALE)
MIN_GLOBAL_AMAX = tl.constexpr(numerics.MIN_GLOBAL_AMAX)
NVFP4_RANGE = tl.constexpr(numerics.NVFP4_RANGE)
STORE_BYTE_PTX, STORE_WORD_PTX = (
    tl.constexpr(f"{{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.b{bits} [$1], $2; }}") for bits in (8, 32)
)


@triton.jit
def prepare_quant_input(y: tl.tensor, parameters: ParameterSpans, k: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Round tile `k` of y to `round_to`, multiply it by `smooth`, and divide it by the per-channel static scale."""
    values = round_to_dtype(y, CONFIG.quant.round_to, CONFIG.arch) if CONFIG.quant.round_to is not None else y
    if len(parameters.smooth) > 0:
        values *= upcast(parameters.smooth[k], CONFIG.arch)
    if len(parameters.channel_scale) > 0:
        values *= tl.div_rn(1.0, upcast(parameters.channel_scale[k], CONFIG.arch))
    return values


@triton.jit
def update_amax(amax_tile: tl.tensor, values: tl.tensor, FINITE_ONLY: tl.constexpr) -> tl.tensor:
    """The elementwise maximum of `amax_tile`, initially None, and `|values|`. NaN propagates, unless `FINITE_ONLY`."""
    magnitudes = tl.abs(values)
    if FINITE_ONLY:
        magnitudes = tl.where(magnitudes < float("inf"), magnitudes, 0.0)
    return magnitudes if amax_tile is None else _max_propagating_nan(amax_tile, magnitudes)


@triton.jit
def _max_propagating_nan(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right, tl.PropagateNan.ALL)


@triton.jit
def load_known_multiplier(
    base_ptrs: RowOperands,
    ptrs: RowOperands,
    row: tl.tensor,
    row_mask: tl.tensor,
    first_tile: tl.tensor,
    scalars: RowScalars,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Return the multiplier if it comes from a static scale or from the amax pass, and store the scale.

    Of the programs of one row, only the one whose `first_tile` is 0 stores it.
    """
    multiplier = ()
    if CONFIG.quant is not None:
        QUANT: tl.constexpr = CONFIG.quant
        store_mask = row_mask & (row < tl.where(first_tile == 0, scalars.scale_row_count, 0))
        if QUANT.scale_source == "static":
            if len(ptrs.given_scale) > 0:
                scale = tl.load(ptrs.given_scale.base_ptrs, row_mask, other=1.0).to(tl.float32)
            else:
                scale = tl.zeros(row.shape, tl.float32) + scalars.static_scale
            multiplier = _store_row_scale(ptrs, store_mask, scale, QUANT)
        elif QUANT.scale_source == "workspace":
            slot = tl.arange(0, QUANT.amax_slots)
            amax = tl.max(tl.load(base_ptrs.amax + slot, slot < scalars.row_count, other=0), 0).to(
                tl.float32, bitcast=True
            )
            multiplier = _store_row_scale(
                ptrs,
                store_mask,
                compute_dynamic_scale(tl.zeros(row.shape, tl.float32) + amax, ptrs, scalars, QUANT),
                QUANT,
            )
        elif QUANT.scale_source == "channel":  # noqa: SIM102 (the outer test is at compile time)
            if tl.max(store_mask.to(tl.int32), 0) > 0:
                for tile in range(CONFIG.tiling.tile_count):
                    scales = load_span(ptrs.given_scale, row_mask, tile, 1, CONFIG)[0].to(tl.float32)
                    _store_scales(
                        ptrs.scale, store_mask, get_columns(tile, CONFIG), CONFIG.tiling.width, scales, CONFIG
                    )
    return multiplier


@triton.jit
def compute_row_multiplier(
    ptrs: RowOperands, row_mask: tl.tensor, amax_tile: tl.tensor, scalars: RowScalars, CONFIG: tl.constexpr
) -> tl.tensor:
    """Reduce `amax_tile`, store the scale and return the multiplier. The amax pass only records the amax."""
    QUANT: tl.constexpr = CONFIG.quant
    amax_bits = tl.max(amax_tile.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    multiplier = ()
    if QUANT.amax_pass:
        if scalars.row_count <= QUANT.amax_slots:  # each row has its own slot, so the workspace needs no zeroing
            tl.store(ptrs.amax.base_ptrs, amax_bits, row_mask)
        else:
            tl.atomic_max(ptrs.amax.base_ptrs, amax_bits, row_mask, sem="relaxed")
    else:
        if QUANT.scale_source == "program":
            amax_bits = tl.maximum(amax_bits, tl.max(amax_bits, 0))
        multiplier = _store_row_scale(
            ptrs, row_mask, compute_dynamic_scale(amax_bits.to(tl.float32, bitcast=True), ptrs, scalars, QUANT), QUANT
        )
    return multiplier


@triton.jit
def _store_row_scale(ptrs: RowOperands, store_mask: tl.tensor, scale: tl.tensor, QUANT: tl.constexpr) -> tl.tensor:
    """Store the scale of a whole row, and return its multiplier."""
    tl.store(ptrs.global_scale.base_ptrs if QUANT.has_global_scale else ptrs.scale.base_ptrs, scale, store_mask)
    return scale if QUANT.has_global_scale else _compute_reciprocal(scale, QUANT)


@triton.jit
def compute_dynamic_scale(amax: tl.tensor, ptrs: RowOperands, scalars: RowScalars, QUANT: tl.constexpr) -> tl.tensor:
    """The scale for `amax`, clamped by the bound and the floor. It is NaN if `amax` is not finite.

    For NVFP4, this returns the global scale.
    """
    if QUANT.has_global_scale:
        scale = tl.div_rn(NVFP4_RANGE, tl.maximum(amax, MIN_GLOBAL_AMAX))
    else:
        is_finite = amax < float("inf")
        if scalars.amax_bound is not None:
            amax = tl.minimum(amax, scalars.amax_bound)
        if len(ptrs.amax_bound) > 0:
            amax = tl.minimum(amax, tl.abs(tl.load(ptrs.amax_bound[0]).to(tl.float32)))
        if scalars.amax_floor is not None:
            amax = tl.maximum(amax, scalars.amax_floor)
        if QUANT.power_of_two:
            # The difference of two floats' bits crosses a multiple of 2²³ where their quotient crosses a power of two.
            quotient = amax.to(tl.int32, bitcast=True) - (QUANT.scale_divisor_bits - 0x3F800000)
            scale = (tl.maximum(quotient + 0x7FFFFF, 0x800000) & 0x7F800000).to(tl.float32, bitcast=True)
        else:
            scale = ieee_math.div_rn(amax, QUANT.max_value) if QUANT.fast_division else tl.div_rn(amax, QUANT.max_value)
            scale = tl.maximum(scale, MIN_SCALE)
        scale = tl.where(is_finite, scale, float("nan"))
    return scale


@triton.jit
def _compute_reciprocal(scale: tl.tensor, QUANT: tl.constexpr) -> tl.tensor:
    if QUANT.power_of_two:
        negated_exponent = (0x7F000000 - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
        reciprocal = tl.where(scale == scale, negated_exponent, scale)
    elif QUANT.fast_division and QUANT.scale_source != "static":
        reciprocal = ieee_math.rcp_rn(scale)
    else:
        reciprocal = tl.div_rn(1.0, scale)
    return reciprocal


@triton.jit
def store_quantized_tile(
    ptrs: RowOperands,
    row_mask: tl.tensor,
    tile: tl.tensor,
    values: tl.tensor,
    multiplier: tl.tensor,
    scalars: RowScalars,
    CONFIG: tl.constexpr,
) -> None:
    """Quantize and store a tile and its group scales. The amax pass only records the amax of its blocks."""
    QUANT: tl.constexpr = CONFIG.quant
    if QUANT.tile_group_size:
        groups = tl.reshape(
            values, CONFIG.tiling.block_rows, CONFIG.tiling.tile_width // QUANT.tile_group_size, QUANT.tile_group_size
        )
        amax = tl.reduce(update_amax(None, groups, QUANT.amax_pass), 2, _max_propagating_nan)
        values = tl.reshape(
            groups * compute_group_multipliers(ptrs, row_mask, tile, amax, multiplier, scalars, CONFIG)[:, :, None],
            values.shape,
        )
    elif QUANT.scale_source != "channel" and not QUANT.amax_pass:
        values *= multiplier[:, None]
    if not QUANT.amax_pass:
        _store_quantized_data(ptrs.codes, row_mask, tile, values, CONFIG)


@triton.jit
def compute_group_multipliers(
    ptrs: RowOperands,
    row_mask: tl.tensor,
    tile: tl.tensor,
    amax: tl.tensor,
    multiplier: tl.tensor,
    scalars: RowScalars,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Store the scales of a tile's groups, and return each group's multiplier."""
    QUANT: tl.constexpr = CONFIG.quant
    group = (
        tile * (CONFIG.tiling.tile_width // QUANT.tile_group_size)
        + tl.arange(0, CONFIG.tiling.tile_width // QUANT.tile_group_size)[None, :]
    )
    if QUANT.scale_source == "block":
        group = group * QUANT.tile_group_size // SCALE_BLOCK_SIZE  # a narrow tile is half a block
        amax_ptrs, mask = ptrs.amax.base_ptrs[:, None] + group, row_mask[:, None] & (group < QUANT.scale_count)
        if QUANT.amax_pass:
            tl.atomic_max(amax_ptrs, amax.to(tl.int32, bitcast=True), mask, sem="relaxed")
        else:
            amax = tl.load(amax_ptrs, mask, other=0).to(tl.float32, bitcast=True)

    if QUANT.has_global_scale:
        E4M3: tl.constexpr = QUANT.scale_format
        # Adding amax * 0 turns an infinity into NaN.
        stored_scale = convert.encode_values(
            (amax * multiplier[:, None] + amax * 0.0) * (1 / 6), E4M3, 448.0, CONFIG.arch.is_hopper
        )
        scale = convert.decode_values(stored_scale, E4M3, CONFIG.arch.is_hopper)
        multipliers = tl.div_rn(multiplier[:, None], tl.where(scale == 0.0, float("inf"), scale))
    else:
        scale = compute_dynamic_scale(amax, ptrs, scalars, QUANT)
        stored_scale = (scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8) if QUANT.byte_scales else scale
        multipliers = _compute_reciprocal(scale, QUANT)
    if not QUANT.amax_pass:
        _store_scales(ptrs.scale, row_mask, group, QUANT.scale_count, stored_scale, CONFIG)
    return multipliers


@triton.jit
def _store_scales(
    row_ptrs: RowPointers,
    row_mask: tl.tensor,
    column: tl.tensor,
    COLUMN_COUNT: tl.constexpr,
    scales: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    offsets = (
        get_swizzled_column_offset(column.to(tl.uint32)) if CONFIG.quant.swizzled else column * row_ptrs.column_stride
    )
    store_ptrs, mask = row_ptrs.base_ptrs[:, None] + offsets, row_mask[:, None] & (column < COLUMN_COUNT)
    if CONFIG.arch.is_nvidia:
        # `tl.store` would first convert the scales' layout through shared memory, to coalesce the store.
        STORE_PTX: tl.constexpr = STORE_WORD_PTX if scales.dtype == tl.float32 else STORE_BYTE_PTX
        bits = scales.to(tl.int32, bitcast=scales.dtype == tl.float32)
        tl.inline_asm_elementwise(STORE_PTX, "=r,l,r,r", [store_ptrs, bits, mask.to(tl.int32)], tl.int32, False, 1)
    else:
        tl.store(store_ptrs, scales, mask)


@triton.jit
def _store_quantized_data(
    row_ptrs: RowPointers, row_mask: tl.tensor, tile: tl.tensor, values: tl.tensor, CONFIG: tl.constexpr
) -> None:
    QUANT: tl.constexpr = CONFIG.quant
    FORMAT: tl.constexpr = QUANT.data_format
    if FORMAT.bits == 4:
        words = convert.encode_e2m1(values, CONFIG.tiling.word_bytes, CONFIG.arch.is_hopper)
        word = tile * words.shape[1] + tl.arange(0, words.shape[1])[None, :]
        word_ptrs = row_ptrs.base_ptrs.to(tl.pointer_type(CONFIG.tiling.word_dtype))
        mask = row_mask[:, None] & (word < CONFIG.tiling.width // (2 * CONFIG.tiling.word_bytes))
        tl.store(word_ptrs[:, None] + word * row_ptrs.column_stride, words.to(CONFIG.tiling.word_dtype), mask)
    else:
        column = get_columns(tile, CONFIG)
        store_ptrs = row_ptrs.base_ptrs[:, None] + column * row_ptrs.column_stride
        mask = row_mask[:, None] & (column < CONFIG.tiling.width)
        tl.store(store_ptrs, convert.encode_values(values, FORMAT, QUANT.max_value, CONFIG.arch.is_hopper), mask)


@triton.jit
def write_padding(ptrs: RowOperands, row: tl.tensor, scalars: RowScalars, CONFIG: tl.constexpr) -> None:
    """Fill the padding of the outputs: zero bytes for data and swizzled scales, and 1 for float32 scales."""
    QUANT: tl.constexpr = CONFIG.quant
    padding_mask = (row >= scalars.row_count) & (row < scalars.padded_row_count)
    if QUANT.swizzled and QUANT.scale_count < QUANT.padded_scale_count:
        padding_column = tl.arange(0, 4)[None, :] + QUANT.scale_count
        _store_scales(
            ptrs.scale,
            row < scalars.row_count,
            padding_column,
            QUANT.padded_scale_count,
            tl.zeros((CONFIG.tiling.block_rows, 4), tl.uint8),
            CONFIG,
        )
    if tl.max(padding_mask.to(tl.int32), 0) > 0:
        BLOCK_COLUMNS: tl.constexpr = 256 if CONFIG.tiling.block_rows == 1 else 16
        for first_column in range(0, QUANT.padded_scale_count, BLOCK_COLUMNS):
            column = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
            if QUANT.swizzled:
                _store_scales(
                    ptrs.scale,
                    padding_mask,
                    column,
                    QUANT.padded_scale_count,
                    tl.zeros((CONFIG.tiling.block_rows, BLOCK_COLUMNS), tl.uint8),
                    CONFIG,
                )
            else:
                ones = tl.full((CONFIG.tiling.block_rows, BLOCK_COLUMNS), 1.0, tl.float32)
                _store_scales(
                    ptrs.scale, padding_mask & (row < scalars.scale_row_count), column, QUANT.scale_count, ones, CONFIG
                )
        if not QUANT.swizzled:
            for tile in range(CONFIG.tiling.tile_count):
                _store_quantized_data(
                    ptrs.codes,
                    padding_mask,
                    tile,
                    tl.zeros((CONFIG.tiling.block_rows, CONFIG.tiling.tile_width), tl.float32),
                    CONFIG,
                )
