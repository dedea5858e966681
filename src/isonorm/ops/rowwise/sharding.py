"""The sharding rule of the row-wise operation: rows may be sharded, and columns may not."""

from typing import Any

import torch
from torch import Tensor

from isonorm.ops.rowwise.problem import RowOperands, RowParams
from isonorm.runtime.operation import Axes, LocalShards, ShardingRule


def _get_axes(params: RowParams, operands: RowOperands[Any]) -> dict[str, Axes]:
    encoding, row_axes = params.encoding, tuple(range(operands.x.ndim - 1))
    if encoding is not None and (encoding.is_flat or encoding.pad_rows):
        return {}  # a shard's scales would not be a slice of the full scale tensor
    axes: dict[str, Axes] = dict.fromkeys(operands._fields, (*row_axes, None))
    return axes if operands.positions is None else axes | {"positions": row_axes, "cos": (), "sin": ()}


def _run_local(params: RowParams, operands: RowOperands[Any], shards: LocalShards) -> dict[str, Tensor]:
    encoding, x = params.encoding, shards.inputs["x"]
    if encoding is None:
        return shards.run(params)
    # A quantizing call writes `out` only if it is passed.
    out = None if operands.out is None else x.new_empty(x.shape, dtype=params.out_dtype)
    results = shards.run(params, out=out)
    if encoding.per != "tensor" or not shards.is_partitioned or operands.x.numel() == 0:
        return results
    static = encoding._replace(per="static", amax_bound=0.0, amax_floor=0.0, power_of_two=False)
    scale = _reduce_scale(results, shards)
    return shards.run(params._replace(encoding=static), out=out, given_scale=scale, amax_bound=None)


def _reduce_scale(results: dict[str, Tensor], shards: LocalShards) -> Tensor:
    """A scale increases with the amax and a global scale decreases, so the extreme over the shards is the tensor's."""
    name, reduction, identity = (
        ("global_scale", "min", torch.inf) if "global_scale" in results else ("scale", "max", 0.0)
    )
    local = results[name].detach() if results["codes"].numel() else torch.full_like(results[name], identity)
    return shards.all_reduce(local, reduction)


SHARDING_RULE = ShardingRule(_get_axes, _run_local)
