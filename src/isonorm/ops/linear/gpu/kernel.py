"""The GEMM kernel's grid and main loop.

Every output element is summed along K in ascending order, in blocks of `CONFIG.block_k`. Neither the tile shape nor the
order of the MMA operands changes a bit of the result. `CONFIG` is a `GpuGemmConfig`.
"""

import triton
import triton.language as tl

from isonorm.backends.gpu.arch import pdl_launch_dependents, pdl_wait
from isonorm.backends.gpu.convert import get_magnitude_bits
from isonorm.backends.gpu.memory import downcast
from isonorm.ops.linear.gpu.epilogue import add_bias, apply_row_factors, get_output_pointers, store_with_tma
from isonorm.ops.linear.gpu.fallback import recompute_nonfinite
from isonorm.ops.linear.gpu.operands import (
    OperandLayout,
    expand_to_accumulator,
    load_block,
    load_group_scale,
    load_row_factor,
    make_panel,
)
from isonorm.ops.linear.problem import LinearOperands

FLOAT16_MAX_BITS, BFLOAT16_MAX_BITS = tl.constexpr(0x477FE000), tl.constexpr(0x7F7F0000)  # as float32


@triton.jit
def gemm_kernel(
    base_ptrs: LinearOperands,
    x_desc: tl.tensor_descriptor,
    weight_desc: tl.tensor_descriptor,
    out_desc: tl.tensor_descriptor,
    x_layout: OperandLayout,
    weight_layout: OperandLayout,
    bias_stride: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Compute `out = x @ weight.T + bias`, for x of `[M, K]` and a weight of `[N, K]`, each plain or quantized.

    The grid has one program per output tile. With `CONFIG.persistent`, it has at most one per SM, and each runs a
    grid-stride loop over tiles. A descriptor is None if its matrix does not use TMA.
    """
    program = tl.program_id(0).to(x_layout.row_count.dtype)
    if CONFIG.persistent:
        # Flattened with the K loop, so that the next tile's loads overlap this tile's epilogue.
        pdl_wait(CONFIG)
        tile_count = tl.cdiv(x_layout.row_count, CONFIG.x.panel_rows * CONFIG.part_count) * tl.cdiv(
            weight_layout.row_count, CONFIG.weight.panel_rows
        )
        for tile_index in tl.range(program, tile_count, tl.num_programs(0), flatten=True):
            _compute_tile(
                tile_index, base_ptrs, x_desc, weight_desc, out_desc, x_layout, weight_layout, bias_stride, CONFIG
            )
    else:
        _compute_tile(program, base_ptrs, x_desc, weight_desc, out_desc, x_layout, weight_layout, bias_stride, CONFIG)


@triton.jit
def _compute_tile(
    tile: tl.tensor,
    base_ptrs: LinearOperands,
    x_desc: tl.tensor_descriptor,
    weight_desc: tl.tensor_descriptor,
    out_desc: tl.tensor_descriptor,
    x_layout: OperandLayout,
    weight_layout: OperandLayout,
    bias_stride: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    X: tl.constexpr = CONFIG.x
    WEIGHT: tl.constexpr = CONFIG.weight
    first_m, first_n = _get_tile_origin(tile, x_layout.row_count, weight_layout.row_count, CONFIG)
    weight_panel = make_panel(base_ptrs.weight, base_ptrs.weight_scale, weight_layout, first_n, WEIGHT)
    # The rows of x are split into parts, so that only one part's partial sums occupy registers at a time.
    accumulators, x_factors, x_scales = (), (), ()
    if not CONFIG.persistent:
        pdl_wait(CONFIG)
        pdl_launch_dependents(CONFIG)
    weight_factor = load_row_factor(weight_panel, base_ptrs.weight_global_scale, WEIGHT)
    for part in tl.static_range(CONFIG.part_count):
        x_panel = make_panel(base_ptrs.x, base_ptrs.x_scale, x_layout, first_m + part * X.panel_rows, X)
        x_factors += (load_row_factor(x_panel, base_ptrs.x_global_scale, X),)
        x_scales += (load_group_scale(x_panel, 0, X, CONFIG),)
        accumulators += (tl.zeros((CONFIG.acc_rows, CONFIG.acc_columns), CONFIG.acc_dtype),)
    weight_scale = load_group_scale(weight_panel, 0, WEIGHT, CONFIG)

    for k_start in range(0, CONFIG.k_size, CONFIG.block_k * CONFIG.unroll):
        for unroll_index in tl.static_range(CONFIG.unroll):
            column = k_start + unroll_index * CONFIG.block_k
            weight_values = load_block(weight_panel, weight_desc, column, WEIGHT, CONFIG)
            # Prefetch the scales one block ahead: Triton pipelines only the loads that feed a dot.
            updated = ()
            next_x_scales = ()
            next_weight_scale = load_group_scale(weight_panel, column + CONFIG.block_k, WEIGHT, CONFIG)
            for part in tl.static_range(CONFIG.part_count):
                # Loop-invariant.
                x_panel = make_panel(base_ptrs.x, base_ptrs.x_scale, x_layout, first_m + part * X.panel_rows, X)
                next_x_scales += (load_group_scale(x_panel, column + CONFIG.block_k, X, CONFIG),)
                x_values = load_block(x_panel, x_desc, column, X, CONFIG)
                scale = x_scales[part] * (weight_scale * CONFIG.scale_gain)
                updated += (_accumulate_block(accumulators[part], x_values, weight_values, scale, CONFIG),)
            accumulators, x_scales, weight_scale = updated, next_x_scales, next_weight_scale

    OUT_DTYPE: tl.constexpr = base_ptrs.out.dtype.element_ty
    n, max_bits = first_n + tl.arange(0, WEIGHT.panel_rows), 0
    for part in tl.static_range(CONFIG.part_count):
        m = first_m + part * X.panel_rows + tl.arange(0, X.panel_rows)
        x_factor = expand_to_accumulator(x_factors[part], X)
        y = apply_row_factors(
            accumulators[part].to(tl.float32),
            x_factor,
            expand_to_accumulator(weight_factor * (1 / CONFIG.scale_gain), WEIGHT),
            CONFIG,
        )
        y = add_bias(y, base_ptrs.bias, bias_stride, n, weight_layout.row_count, WEIGHT)
        if CONFIG.fallback is not None:
            # Reduce both axes at once: Triton 3.6 cannot compile two consecutive reductions for sm_100.
            max_bits = tl.maximum(max_bits, tl.max(get_magnitude_bits(y)))
        y = downcast(y, OUT_DTYPE, CONFIG)
        if out_desc is not None:
            store_with_tma(out_desc, first_m + part * X.panel_rows, first_n, y)
        else:
            ptrs, mask = get_output_pointers(base_ptrs.out, m, n, x_layout.row_count, weight_layout.row_count, CONFIG)
            tl.store(ptrs, y, mask)

    FALLBACK: tl.constexpr = CONFIG.fallback
    if FALLBACK is not None and max_bits >= (FLOAT16_MAX_BITS if tl.float16 == OUT_DTYPE else BFLOAT16_MAX_BITS):
        tl.debug_barrier()  # the fallback reads what other threads stored
        SUBTILES_N: tl.constexpr = WEIGHT.panel_rows // FALLBACK.weight.panel_rows
        for subtile in range(X.panel_rows * CONFIG.part_count // FALLBACK.x.panel_rows * SUBTILES_N):
            subtile_m = first_m + subtile // SUBTILES_N * FALLBACK.x.panel_rows
            subtile_n = first_n + subtile % SUBTILES_N * FALLBACK.weight.panel_rows
            recompute_nonfinite(subtile_m, subtile_n, base_ptrs, x_layout, weight_layout, bias_stride, FALLBACK)


@triton.jit
def _get_tile_origin(
    tile: tl.tensor, x_row_count: tl.tensor, weight_row_count: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """The first rows of x and the weight for `tile`. Tiles are ordered in groups of `group_m` along M, for L2 reuse."""
    BLOCK_M: tl.constexpr = CONFIG.x.panel_rows * CONFIG.part_count
    tiles_per_group = tl.cdiv(weight_row_count, CONFIG.weight.panel_rows) * CONFIG.group_m
    first_x_tile = tile // tiles_per_group * CONFIG.group_m
    group_height = tl.minimum(tl.cdiv(x_row_count, BLOCK_M) - first_x_tile, CONFIG.group_m)
    index_in_group = tile % tiles_per_group
    return (
        first_x_tile + index_in_group % group_height
    ) * BLOCK_M, index_in_group // group_height * CONFIG.weight.panel_rows


@triton.jit
def _accumulate_block(
    acc: tl.tensor, x: tl.tensor, weight: tl.tensor, scale: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    lhs, rhs = (weight, x) if CONFIG.swapped else (x, weight)
    if not CONFIG.promotes:
        acc = tl.dot(lhs, rhs.T, acc, CONFIG.precision, out_dtype=CONFIG.acc_dtype)
    else:
        # FP8 tensor cores accumulate with about 14 bits, so each block's partial sum is promoted to float32.
        partial = tl.dot(lhs, rhs.T, None, CONFIG.precision, out_dtype=CONFIG.partial_dtype).to(tl.float32)
        scale = tl.broadcast_to(scale, partial.shape)
        if CONFIG.is_hopper and CONFIG.part_count > 1:
            # Marked impure, or the compiler would delay the FMA until the next part's partial sums are live too.
            FMA: tl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
            acc = tl.inline_asm_elementwise(FMA, "=f,f,f,f", [partial, scale, acc], tl.float32, False, 1)
        else:
            acc = tl.fma(partial, scale, acc)
    return acc
