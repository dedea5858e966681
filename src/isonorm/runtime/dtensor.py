"""Calls on DTensors, bitwise identical to a call on one device.

An operation's `ShardingRule` gives each dimension an axis. A mesh dimension keeps the first axis that it finds sharded.
Every operand is then sharded along that axis, or replicated if it lacks the axis.

`torch.distributed.tensor` is slow to import, and a caller that has a DTensor has imported it. So this module only reads
its attributes at call time, and no call runs an import that Ctrl-C or `fork` could interrupt.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from isonorm.runtime import plan_cache
from isonorm.runtime.operation import Axes, Operation, ShardingRule, TensorSpec

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement

_REPLICATE_ALL = ShardingRule(lambda params, operands: {})


def is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and hasattr(tensor, "placements")


def run_sharded(operation: Operation, params: Any, operands: Any, dispatch: plan_cache.DispatchFn) -> Any:
    """Run a call with at least one DTensor. An ordinary tensor counts as replicated."""
    params, outputs = operation.check(params, operands)
    present = {name: tensor for name, tensor in operands._asdict().items() if tensor is not None}
    mesh, labels = _get_common_mesh(present), operation.get_labels(params)
    for name in outputs:
        if name in present and not is_dtensor(present[name]):
            raise TypeError(f"{labels.get(name, name)} must be a DTensor if an input is one, got an ordinary tensor")

    inputs = {name: tensor for name, tensor in present.items() if name not in outputs}
    rule = operation.sharding or _REPLICATE_ALL
    declared = rule.get_axes(params, operands)
    axes = {name: _align_axes(declared.get(name, ()), each.shape) for name, each in (inputs | outputs).items()}
    mesh_axes = _choose_mesh_axes(mesh, inputs, axes)
    local_inputs = {name: _to_local(tensor, mesh, axes[name], mesh_axes) for name, tensor in inputs.items()}
    shards = _LocalShards(operation, dispatch, list(outputs), mesh, mesh_axes, local_inputs)
    local_outputs = rule.run_local(params, operands, shards)

    results = []
    for name, spec in outputs.items():
        result = _from_local(local_outputs[name], mesh, axes[name], mesh_axes, spec)
        results.append(_copy_into(present[name], result) if name in present else result)
    return tuple(results) if len(results) > 1 else results[0]


class _LocalShards:
    """Implements `operation.LocalShards`."""

    def __init__(
        self,
        operation: Operation,
        dispatch: plan_cache.DispatchFn,
        output_names: list[str],
        mesh: DeviceMesh,
        mesh_axes: list[Hashable],
        inputs: dict[str, Tensor],
    ) -> None:
        self._operation, self._dispatch, self._output_names = operation, dispatch, output_names
        self._mesh, self._mesh_axes, self.inputs = mesh, mesh_axes, inputs
        self.is_partitioned = any(axis is not None for axis in mesh_axes)

    def run(self, params: Any, **overrides: Tensor | None) -> dict[str, Tensor]:
        tensors = self.inputs | overrides
        operands = tuple([tensors.get(name) for name in self._operation.operands_type._fields])
        results = plan_cache.run_operation(self._operation, params, operands, self._dispatch)
        return dict(zip(self._output_names, results if len(self._output_names) > 1 else [results], strict=False))

    def all_reduce(self, tensor: Tensor, reduction: str) -> Tensor:
        api = _get_dtensor_api()
        placements = _make_placements([], self._mesh_axes, api.Partial(reduction))
        return api.DTensor.from_local(tensor, self._mesh, placements).full_tensor()


def _get_dtensor_api() -> Any:
    return torch.distributed.tensor


def _get_common_mesh(tensors: Mapping[str, Any]) -> DeviceMesh:
    first, *others = [tensor.device_mesh for tensor in tensors.values() if is_dtensor(tensor)]
    for other in others:
        if other != first:
            raise ValueError(f"DTensors must share one mesh, got different meshes {first} and {other}")
    return first


def _align_axes(axes: Axes, shape: tuple[int, ...]) -> list[Hashable]:
    """Return one axis for each dimension of `shape`. A broadcast dimension has none."""
    aligned = ((None,) * len(shape) + axes)[len(axes) :]
    return [None if size == 1 else axis for axis, size in zip(aligned, shape, strict=True)]


def _choose_mesh_axes(mesh: DeviceMesh, inputs: Mapping[str, Any], axes: dict[str, list[Hashable]]) -> list[Hashable]:
    """Return the axis that each dimension of `mesh` keeps sharded, or None."""
    mesh_axes: list[Hashable] = []
    for mesh_dim in range(mesh.ndim):
        placements = {name: tensor.placements[mesh_dim] for name, tensor in inputs.items() if is_dtensor(tensor)}
        sharded = [axes[name][each.dim] for name, each in placements.items() if type(each) is _get_dtensor_api().Shard]
        candidates = [axis for axis in sharded if axis is not None]
        is_usable = candidates and _has_aligned_shards(candidates[0], mesh, mesh_axes, inputs, axes)
        mesh_axes.append(candidates[0] if is_usable else None)
    return mesh_axes


def _has_aligned_shards(
    axis: Hashable,
    mesh: DeviceMesh,
    mesh_axes: list[Hashable],
    inputs: Mapping[str, Tensor],
    axes: dict[str, list[Hashable]],
) -> bool:
    """Whether the next mesh dimension splits `axis` proportionally in all inputs, as query and key heads require."""
    shard_count = math.prod([mesh.size(dim) for dim, each in enumerate([*mesh_axes, axis]) if each == axis])
    sizes = [tensor.shape[axes[name].index(axis)] for name, tensor in inputs.items() if axis in axes[name]]
    return all(size == sizes[0] for size in sizes) or all(size % shard_count == 0 for size in sizes)


def _make_placements(axes: list[Hashable], mesh_axes: list[Hashable], default: Placement) -> list[Placement]:
    """`default` is for a mesh dimension that shards an axis which is not in `axes`."""
    api = _get_dtensor_api()
    return [
        api.Replicate() if axis is None else api.Shard(axes.index(axis)) if axis in axes else default
        for axis in mesh_axes
    ]


def _to_local(tensor: Any, mesh: DeviceMesh, axes: list[Hashable], mesh_axes: list[Hashable]) -> Tensor:
    api = _get_dtensor_api()
    if not is_dtensor(tensor):
        tensor = api.DTensor.from_local(tensor, mesh, [api.Replicate()] * mesh.ndim)
    redistributed = tensor.redistribute(mesh, _make_placements(axes, mesh_axes, api.Replicate()))
    return redistributed.to_local(grad_placements=_make_placements(axes, mesh_axes, api.Partial()))


def _from_local(
    local: Tensor, mesh: DeviceMesh, axes: list[Hashable], mesh_axes: list[Hashable], spec: TensorSpec
) -> Tensor:
    api = _get_dtensor_api()
    strides = spec.strides or torch.empty(spec.shape, device="meta").stride()
    placements = _make_placements(axes, mesh_axes, api.Replicate())
    return api.DTensor.from_local(local, mesh, placements, shape=torch.Size(spec.shape), stride=strides)


def _copy_into(target: Tensor, result: Tensor) -> Tensor:
    return target.copy_(result if result.shape == target.shape else result.view(target.shape))
