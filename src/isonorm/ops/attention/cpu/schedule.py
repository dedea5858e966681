"""How the attention kernels divide their work among threads. It changes no bit.

Work items are numbered by sequence. Threads claim them from a shared counter, and each thread finds its item by a scan
over the lengths that only moves forward, so the time is linear in the number of sequences.
"""

from typing import Any

from llvmlite import ir
from numba import types

from isonorm.backends.cpu.jit import inline_jit
from isonorm.backends.cpu.simd import LANES, define_intrinsic, offset_pointer
from isonorm.ops.attention.cpu import addressing
from isonorm.ops.attention.cpu.addressing import KERNEL_ARGS, OPERAND_COUNT, Sequence

CHUNK_ROWS = 24  # rows whose scores are computed together; they stay in L1 with a panel of keys
MAX_TILE_ROWS = 16 * CHUNK_ROWS  # rows that share one float32 copy of a block of keys

_KEY_LOAD_ROWS = 8  # loading a key takes about as long as computing with it for this many rows
_NEXT_ITEM_OFFSET, _COUNTERS_OFFSET = 8 * (OPERAND_COUNT + 1), KERNEL_ARGS.itemsize


@inline_jit
def claim_item(context: Any) -> int:
    """Return the index of the next work item that no thread has claimed."""
    return _fetch_and_increment(offset_pointer(context, _NEXT_ITEM_OFFSET))


@inline_jit
def count_completion(context: Any, counter: int) -> int:
    """Count one more completed segment of a split tile, and return how many are complete."""
    return _fetch_and_increment(offset_pointer(context, _COUNTERS_OFFSET + 8 * counter)) + 1


@define_intrinsic(types.int64(types.voidptr))
def _fetch_and_increment(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    one = ir.IntType(64)(1)
    return builder.atomic_rmw("add", builder.bitcast(counter, one.type.as_pointer()), one, "acq_rel")


@inline_jit
def estimate_cost(args: Any, sequence: Sequence) -> float:
    """Return a number that is roughly proportional to the time for one KV head of the sequence."""
    if not sequence.query_count:
        return 0.0
    start, end = addressing.get_key_range(args, sequence, sequence.query_count - 1)
    return float(max(end - start, 0) + LANES) * (sequence.query_count * args.group_size + _KEY_LOAD_ROWS)


@inline_jit
def compute_max_item_cost(args: Any) -> float:
    """Return the cost of a work item at which the call has `args.min_items` of them."""
    total = 0.0
    for index in range(addressing.count_sequences(args)):
        total += estimate_cost(args, addressing.load_sequence(args, index))
    return total * args.kv_heads / args.min_items


@inline_jit
def choose_tiles(args: Any, sequence: Sequence, max_item_cost: float) -> tuple[int, int]:
    """Return the rows per tile, as many as `max_item_cost` allows, and the number of tiles for one KV head."""
    row_count = sequence.query_count * args.group_size
    affordable_rows = min(row_count * max_item_cost / max(estimate_cost(args, sequence), 1.0), MAX_TILE_ROWS)
    tile_rows = max(int(affordable_rows) // CHUNK_ROWS, 1) * CHUNK_ROWS
    return tile_rows, (row_count + tile_rows - 1) // tile_rows
