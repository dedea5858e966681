"""Packing of `addressing.KERNEL_ARGS` on the host. It runs for each new cache length, so it avoids NumPy."""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from isonorm.backends.cpu.dtypes import ABSENT, BYTE, DTYPE_CODES
from isonorm.core.formats import E4M3, FORMATS
from isonorm.core.int_math import cdiv
from isonorm.ops.attention.cpu.addressing import FLOAT_FIELDS, INTEGER_FIELDS, OPERAND_COUNT
from isonorm.ops.attention.cpu.schedule import CHUNK_ROWS
from isonorm.ops.attention.problem import AttentionProblem, TensorView

ITEMS_PER_THREAD = 6  # with fewer, the last items leave threads idle

_SCALARS = struct.Struct(f"{len(INTEGER_FIELDS)}q{len(FLOAT_FIELDS)}f0q")
_NO_WINDOW = 2**62


class Workload(NamedTuple):
    """The size of a call, from which the launcher chooses a thread count. The kernels choose the actual tiles."""

    max_tiles: int  # of all sequences and KV heads, if each tile has the fewest rows
    tile_elements: int  # an estimate of such a tile's work
    min_items: int  # work items that keep all threads busy


def estimate_workload(problem: AttentionProblem) -> Workload:
    row_count = problem.query_count * problem.group_size
    if problem.is_varlen:
        max_tiles = min(row_count, problem.sequence_count + 2 + row_count // CHUNK_ROWS)
    else:
        max_tiles = problem.sequence_count * cdiv(row_count, CHUNK_ROWS)
    tile_elements = (problem.key_count + 1) * problem.head_dim * min(row_count, CHUNK_ROWS)
    # A plan outlives a change of the thread count, so it provides for two threads at least.
    return Workload(max_tiles * problem.kv_heads, tile_elements, ITEMS_PER_THREAD * max(torch.get_num_threads(), 2))


def make_address_struct(operand_count: int) -> struct.Struct:
    """Return the format of `operand_count` addresses, padded to `OPERAND_COUNT`."""
    return struct.Struct(f"{operand_count}q{8 * (OPERAND_COUNT - operand_count)}x")


def pack_kernel_args(
    problem: AttentionProblem, views: Sequence[TensorView | None], min_items: int, max_records: int = 0
) -> bytes:
    """Return all that follows the addresses. `max_records` is the number of states that `partials` holds."""
    assert problem.views.k is not None
    params, kv_format = problem.params, FORMATS.get(problem.views.k.dtype) or FORMATS[E4M3]
    scalars = _SCALARS.pack(
        *(problem.sequence_count, problem.kv_heads, problem.group_size, problem.query_count, problem.key_count),
        *(problem.page_size, problem.page_count, problem.head_dim, problem.value_dim),
        *(params.causal, params.window or _NO_WINDOW),
        *(kv_format.mantissa_bits, kv_format.exponent_bias, kv_format.max_code, kv_format.nan_code),
        *(min_items, max_records),
        *(*problem.score_factors, params.scale, params.k_factor, params.v_factor),
    )
    byte_strides, dtypes = zip(*map(_pack_view, (*views, *[None] * (OPERAND_COUNT - len(views)))), strict=True)
    status_and_next_item, counters = bytes(16), bytes(8 * min_items if max_records else 0)
    return b"".join((status_and_next_item, *byte_strides, *dtypes, scalars, counters))


@functools.lru_cache(256)
def _pack_view(view: TensorView | None) -> tuple[bytes, bytes]:
    """Return a tensor's four byte strides, and its dtype code."""
    byte_strides = [stride * view.dtype.itemsize for stride in view.strides] if view else []
    dtype_code = DTYPE_CODES.get(view.dtype, BYTE) if view else ABSENT
    return struct.pack("4q", *(*byte_strides, 0, 0, 0, 0)[:4]), struct.pack("q", dtype_code)
