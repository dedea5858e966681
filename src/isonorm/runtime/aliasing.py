"""Memory checks: freed storage, and outputs that overlap themselves or another operand.

The overlap checks are exact, so interleaved slices of one buffer, such as Q and K, pass.
"""

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from isonorm.runtime.operation import LaunchFn

_MAX_SEARCH_STEPS = 100_000
_BASE_ADDRESS = 1 << 62


class Footprint(NamedTuple):
    """The bytes of a tensor, relative to its address. Dimensions of size 1 are left out."""

    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> "Footprint":
        itemsize, shape = tensor.itemsize, tensor.shape
        byte_strides = [stride * itemsize for size, stride in zip(shape, tensor.stride(), strict=True) if size > 1]
        return cls(tuple([size for size in shape if size > 1]), tuple(byte_strides), itemsize)

    def to_array(self, offset: int) -> Any:
        """Return a NumPy view for `shares_memory`, which never dereferences the fictitious address."""
        interface = {"shape": self.sizes, "strides": self.byte_strides, "typestr": f"|V{self.itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface | {"data": (_BASE_ADDRESS + offset, True)}))


def get_extent(tensor: torch.Tensor) -> int:
    """Return the byte count from the first element of a non-empty `tensor` to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last_offset = sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    return (last_offset + 1) * tensor.itemsize


def check_storage(operands: Any, labels: Mapping[str, str]) -> None:
    """Raise for a tensor whose storage is too small for it, such as a parameter that FSDP has freed."""
    for name, tensor in zip(operands._fields, operands, strict=True):
        if tensor is not None and tensor.numel():
            required = tensor.storage_offset() * tensor.itemsize + get_extent(tensor)
            if (available := tensor.untyped_storage().nbytes()) < required:
                raise RuntimeError(
                    f"{labels.get(name, name)} needs {required} bytes of storage, got {available}: "
                    "its storage was freed or resized"
                )


def list_operand_pairs(names: Sequence[str], outputs: Mapping[str, tuple[str, ...]]) -> list[tuple[str, str]]:
    """Return each output among `names`, paired with each name before it."""
    return [(name, other) for index, name in enumerate(names) if name in outputs for other in names[:index]]


def make_overlap_check(operands: Any, outputs: Mapping[str, tuple[str, ...]], labels: Mapping[str, str]) -> LaunchFn:
    """Raise for an output that overlaps itself, and return the check for the addresses of each call.

    `outputs` maps each output to the inputs that it may alias exactly.
    """
    names = operands._fields
    tensors = {name: t for name, t in zip(names, operands, strict=True) if t is not None and t.numel()}
    footprints = {name: Footprint.from_tensor(tensor) for name, tensor in tensors.items()}
    extents = {name: get_extent(tensor) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if name in outputs and not tensor.is_contiguous() and _overlaps_itself(footprints[name]):
            raise ValueError(
                f"{labels.get(name, name)} must not overlap itself, "
                f"got shape {tuple(tensor.shape)} and strides {tensor.stride()}"
            )
    pairs = [
        (
            names.index(output),
            names.index(other),
            -extents[other],
            extents[output],
            other in outputs[output] and footprints[other] == footprints[output],
        )
        for output, other in list_operand_pairs(list(tensors), outputs)
    ]

    def check_overlap(addresses: Sequence[int]) -> None:
        for output_index, other_index, min_offset, max_offset, may_alias in pairs:
            offset = addresses[other_index] - addresses[output_index]
            if min_offset < offset < max_offset and (offset or not may_alias):
                output, other = names[output_index], names[other_index]
                if _overlaps(footprints[output], footprints[other], offset):
                    aliases = " or ".join(labels.get(name, name) for name in footprints if name in outputs[output])
                    raise ValueError(
                        f"{labels.get(output, output)} overlaps {labels.get(other, other)}; it must have its own memory"
                        + (f", or alias {aliases} exactly" if aliases else "")
                    )

    return check_overlap


@functools.lru_cache(1024)
def _overlaps(first: Footprint, second: Footprint, offset: int) -> bool:
    return _shares_memory(first.to_array(0), second.to_array(offset))


def _overlaps_itself(footprint: Footprint) -> bool:
    extent = footprint.itemsize
    for byte_stride, size in sorted(zip(footprint.byte_strides, footprint.sizes, strict=True)):
        if byte_stride < extent:
            break
        extent += (size - 1) * byte_stride
    else:  # each stride skips all the smaller dimensions, as in any slice of a dense tensor
        return False
    # Two indices with one address first differ in some dimension, and can be shifted to zero up to that dimension.
    array = footprint.to_array(0)
    while array.ndim:
        if _shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def _shares_memory(first: Any, second: Any) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_MAX_SEARCH_STEPS)
    except np.exceptions.TooHardError:
        return True
