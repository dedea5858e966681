"""The compile-time configuration of attention's forward kernels.

The kernel, the block and the segment decide the bits, so only the GPU, q's dtype and the head sizes choose them.
"""

import math
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from isonorm.backends.gpu import arch
from isonorm.backends.gpu.compiler import HAS_GLUON
from isonorm.core.formats import FORMATS, NumberFormat
from isonorm.core.int_math import cdiv, next_power_of_2
from isonorm.ops.attention.problem import AttentionProblem

# The releases of Triton, such as "3.6", on which the Hopper kernel has passed its tests on a GPU. Gluon is experimental
# and a barrier error would hang the GPU, so every other release gets the portable kernel.
GLUON_RELEASES: tuple[str, ...] = ()
SEGMENT = 512
MAX_PORTABLE_VALUE_TILE = 128
MAX_HOPPER_HEAD_DIM = 256
WARPGROUP_ROWS = 64
HOPPER_CONSUMERS = 2  # warpgroups, beside one producer
LAUNCH_REGISTERS = 168  # of each thread, which the warpgroups then redistribute


class HopperConfig(NamedTuple):
    """What only the warp-specialized kernel needs."""

    stages: int  # of k and of v in shared memory
    totals_in_shared: bool  # or else in the `totals` workspace
    async_queries: bool  # they are aligned 16-bit rows, which `cp.async` can copy
    async_keys: bool
    consumer_registers: int  # for each thread
    producer_registers: int


class GpuAttentionConfig(NamedTuple):
    causal: bool
    varlen: bool
    softcap: bool
    start_per_query: bool  # key_start varies along the queries
    end_per_query: bool
    page_size: int
    group_size: int
    head_dim: int
    padded_head_dim: int
    value_dim: int
    value_tile: int  # channels of v in a program, padding included
    slices: int  # programs that share v's channels
    key_bytes: int  # of one key and its value
    kv_format: NumberFormat | None  # of an FP8 cache
    tile_rows: int
    split_rows: int  # a sequence with at most so many rows may be split
    block: int  # keys in a step of the online softmax
    segment: int  # keys that are summed from the empty state
    merge_depth: int  # states that `merge_segments` loads at once
    precision: str | None
    is_amd: bool
    is_hopper: bool
    use_pdl: bool
    hopper: HopperConfig | None = None


def configure(problem: AttentionProblem, vector_width: int, target: GPUTarget) -> GpuAttentionConfig:
    """The configuration, which depends on no size but the heads' and the page's."""
    views, is_float32 = problem.views, problem.dtype == torch.float32
    assert views.k is not None
    padded_head_dim, padded_value_dim = (max(next_power_of_2(dim), 16) for dim in (problem.head_dim, problem.value_dim))
    if is_float32 or (padded_head_dim > 256 and not arch.is_hopper(target)):
        tile_rows, block = 16, 16
    else:
        tile_rows, block = 64, 64 if padded_head_dim <= 128 else 32
    value_tile = min(padded_value_dim, MAX_PORTABLE_VALUE_TILE)
    config = GpuAttentionConfig(
        causal=problem.params.causal,
        varlen=problem.is_varlen,
        softcap=problem.params.softcap is not None,
        start_per_query=views.key_start is not None and views.key_start.strides[1] != 0,
        end_per_query=views.key_end is not None and views.key_end.strides[1] != 0,
        page_size=problem.page_size,
        group_size=problem.group_size,
        head_dim=problem.head_dim,
        padded_head_dim=padded_head_dim,
        value_dim=problem.value_dim,
        value_tile=value_tile,
        slices=cdiv(problem.value_dim, value_tile),
        key_bytes=(problem.head_dim + problem.value_dim) * views.k.dtype.itemsize,
        kv_format=FORMATS.get(views.k.dtype),
        tile_rows=tile_rows,
        split_rows=tile_rows,
        block=block,
        segment=SEGMENT,
        merge_depth=16,
        precision="ieee" if is_float32 else None,
        is_amd=arch.is_amd(target),
        is_hopper=arch.is_hopper(target),
        use_pdl=arch.supports_pdl(target),
    )
    fits_hopper = not is_float32 and max(padded_head_dim, padded_value_dim) <= MAX_HOPPER_HEAD_DIM
    if fits_hopper and config.is_hopper and supports_gluon():
        return _configure_hopper(config, problem, vector_width)
    return config


def supports_gluon() -> bool:
    return HAS_GLUON and ".".join(triton.__version__.split(".")[:2]) in GLUON_RELEASES


def _configure_hopper(config: GpuAttentionConfig, problem: AttentionProblem, vector_width: int) -> GpuAttentionConfig:
    padded_head_dim, value_tile = (max(next_power_of_2(dim), 64) for dim in (problem.head_dim, problem.value_dim))
    widest, views = max(padded_head_dim, value_tile), problem.views
    q_is_dense, k_is_dense, v_is_dense = (
        vector_width == 8 and view is not None and view.strides[3] == 1 for view in (views.q, views.k, views.v)
    )
    async_keys = k_is_dense and v_is_dense and config.kv_format is None
    consumer_registers = (224 if widest > 128 else 216) if async_keys else 208
    hopper = HopperConfig(
        stages=4 if widest == 64 else 2,
        totals_in_shared=widest <= 128,
        async_queries=q_is_dense,
        async_keys=async_keys,
        consumer_registers=consumer_registers,
        producer_registers=LAUNCH_REGISTERS + HOPPER_CONSUMERS * (LAUNCH_REGISTERS - consumer_registers),
    )
    return config._replace(
        padded_head_dim=padded_head_dim,
        value_tile=value_tile,
        slices=1,
        tile_rows=HOPPER_CONSUMERS * WARPGROUP_ROWS,
        split_rows=WARPGROUP_ROWS,
        block=128 if widest <= 128 else 64,
        segment=SEGMENT if hopper.totals_in_shared else 2 * SEGMENT,  # a merge through global memory costs more
        hopper=hopper,
    )


def get_vector_width(problem: AttentionProblem) -> int:
    """The number of elements of q, k, v and out that a thread can move at once."""
    views = problem.views
    strides = [stride for view in (views.q, views.k, views.v, views.out) if view for stride in view.strides[:3]]
    aligned_elements = max(problem.alignment // problem.dtype.itemsize, 1)
    return math.gcd(aligned_elements, problem.head_dim, problem.value_dim, *strides)
