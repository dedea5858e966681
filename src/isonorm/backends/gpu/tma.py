"""TMA descriptors: a kernel argument that describes a tensor, and its encodings for the driver and for Triton."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from isonorm.backends.gpu import libcuda

TENSOR_MAP_BYTES = 128
_TENSOR_MAP_ALIGNMENT = 128
_MAX_CACHED_DESCRIPTORS = 16384  # in the process, at about 600 bytes each
_DATA_TYPES = {torch.uint8: 0, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}  # CUtensorMapDataType
_INTERLEAVE_NONE, _L2_PROMOTION_128B, _OOB_FILL_ZERO = 0, 2, 0
_METADATA_KEYS = {"swizzle", "elem_size", "elem_type", "block_size"}

# Drivers up to CUDA 13.1 can set a flag that is invalid for a tensor below 128 KiB. CUTLASS and Triton clear it too.
_LAST_AFFECTED_DRIVER, _SMALL_TENSOR_BYTES = 13010, 128 * 1024
_FLAG_WORD, _FLAG_MASK = 1, 1 << 21


@dataclass(frozen=True)  # not a tuple, so that it is one leaf of a kernel's arguments
class DescriptorSpec:
    """The value of a `tensordesc` argument, which must be at the top level of the signature.

    The base address is that of the kernel's pointer `operand_index` at each launch. Out-of-bounds loads read zeros.
    """

    operand_index: int
    dtype: torch.dtype  # uint8 for any one-byte format
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; the last is 1
    block_shape: tuple[int, ...]


class TensorMap(NamedTuple):
    """An encoded CUtensorMap, valid while `storage` is referenced."""

    address: int
    storage: Any


class _BasePointer(NamedTuple):
    """The part of a tensor that Triton's `TensorDescriptor` reads."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


@functools.lru_cache(_MAX_CACHED_DESCRIPTORS)
def make_triton_descriptor(spec: DescriptorSpec, address: int) -> object:
    """The argument that Triton's public launcher takes."""
    base = _BasePointer(address, spec.dtype)
    return TensorDescriptor(base, list(spec.shape), list(spec.strides), list(spec.block_shape))


class TensorMapLayout:
    """The arguments of cuTensorMapEncodeTiled other than the addresses. Hashed by identity, which is fast."""

    def __init__(self, spec: DescriptorSpec, box_shape: tuple[int, ...], swizzle: int) -> None:
        rank, itemsize = len(spec.shape), spec.dtype.itemsize
        self.type_and_rank = _DATA_TYPES[spec.dtype], rank
        # The driver lists dimensions innermost first, and takes byte strides for all but the innermost.
        self.geometry = (
            (ctypes.c_uint64 * rank)(*spec.shape[::-1]),
            (ctypes.c_uint64 * rank)(*(itemsize * stride for stride in spec.strides[-2::-1])),
            (ctypes.c_uint32 * rank)(*box_shape[::-1]),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            _INTERLEAVE_NONE,
            swizzle,
            _L2_PROMOTION_128B,
            _OOB_FILL_ZERO,
        )
        last_offset = sum((size - 1) * stride for size, stride in zip(spec.shape, spec.strides, strict=True))
        is_small = last_offset * itemsize + 1 < _SMALL_TENSOR_BYTES
        self.clears_flag = is_small and libcuda.get_driver_version() <= _LAST_AFFECTED_DRIVER


_intern_layout = functools.lru_cache(1024)(TensorMapLayout)  # so that plans share a weight's tensor maps


def get_layout(spec: DescriptorSpec, metadata: Any) -> TensorMapLayout | None:
    """The layout that the compiler chose, from an entry of `tensordesc_meta`. None if the entry is not understood."""
    is_known = (
        isinstance(metadata, dict)
        and metadata.keys() >= _METADATA_KEYS
        and not any(value for key, value in metadata.items() if key not in _METADATA_KEYS)  # such as im2col
        and spec.dtype in _DATA_TYPES
        and metadata["elem_size"] == spec.dtype.itemsize
        and len(metadata["block_size"]) == len(spec.shape)
    )
    return _intern_layout(spec, tuple(metadata["block_size"]), metadata["swizzle"]) if is_known else None


@functools.lru_cache(_MAX_CACHED_DESCRIPTORS)
def encode_tensor_map(layout: TensorMapLayout, base_address: int) -> TensorMap:
    """A tensor map depends on the address and not on the allocation, so a cached one never goes stale."""
    storage = (ctypes.c_char * (TENSOR_MAP_BYTES + _TENSOR_MAP_ALIGNMENT))()
    address = ctypes.addressof(storage) + -ctypes.addressof(storage) % _TENSOR_MAP_ALIGNMENT
    status = libcuda.load_library().cuTensorMapEncodeTiled(
        ctypes.c_void_p(address), *layout.type_and_rank, ctypes.c_void_p(base_address), *layout.geometry
    )
    if status:
        raise libcuda.DriverError(f"cuTensorMapEncodeTiled returned {status}")
    if layout.clears_flag:
        ctypes.c_uint64.from_address(address + 8 * _FLAG_WORD).value &= ~_FLAG_MASK
    return TensorMap(address, storage)
