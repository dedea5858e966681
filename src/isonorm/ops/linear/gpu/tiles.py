"""The GEMM kernel's tile shapes."""

from typing import NamedTuple


class TileConfig(NamedTuple):
    """An output tile of `part_count * x_rows` by `weight_rows`, and its launch options."""

    x_rows: int  # per part
    weight_rows: int
    num_warps: int
    num_stages: int
    part_count: int = 1
    unroll: int = 1
    swapped: bool = False  # the weight is the MMA's left operand, which needs at least 64 rows
    tma: bool = False
    block_k: int = 64  # for 16-bit operands, whose single accumulator does not depend on the block size
    persistent: bool = False
    wave_time: float = 0.0  # the relative time of one wave of this tile


# In ascending size, with two programs per SM. From sweeps on Hopper, where all are bitwise identical.
HOPPER_TILES = (
    TileConfig(16, 64, num_warps=4, num_stages=5, unroll=2, swapped=True),
    TileConfig(32, 64, num_warps=4, num_stages=4, unroll=2, swapped=True),
    TileConfig(64, 64, num_warps=4, num_stages=6, tma=True),
    TileConfig(64, 128, num_warps=4, num_stages=4, tma=True),
    TileConfig(64, 128, num_warps=4, num_stages=3, part_count=2, tma=True),
)
HOPPER_DEQUANTIZING_TILES = (
    TileConfig(16, 64, num_warps=4, num_stages=3, swapped=True),
    TileConfig(64, 64, num_warps=4, num_stages=3),
    TileConfig(64, 128, num_warps=4, num_stages=3, part_count=2),
)
# One program per SM. For few rows, a large `block_k` saturates memory bandwidth without split-K. Under sustained load
# at the power limit, the largest tile is faster than a short benchmark shows.
HOPPER_16_BIT_TILES = (
    TileConfig(16, 64, num_warps=4, num_stages=4, swapped=True, tma=True, block_k=256, wave_time=6.3),
    TileConfig(32, 64, num_warps=4, num_stages=4, swapped=True, tma=True, block_k=256, wave_time=6.6),
    TileConfig(64, 64, num_warps=4, num_stages=6, tma=True, block_k=128, wave_time=9),
    TileConfig(64, 128, num_warps=4, num_stages=4, tma=True, block_k=128, wave_time=13),
    TileConfig(128, 128, num_warps=4, num_stages=6, tma=True, persistent=True, wave_time=21.5),
    TileConfig(128, 256, num_warps=8, num_stages=4, tma=True, persistent=True, wave_time=39),
)
# A single shape guarantees batch invariance on architectures where shapes have not been compared.
DEFAULT_TILES = (TileConfig(64, 64, num_warps=4, num_stages=2),)
