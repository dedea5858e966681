"""Launching through NVIDIA's driver, with every argument but the addresses packed beforehand.

Triton's public launcher converts them all at each call. It is the fallback whenever a `CompiledKernel` lacks an
undocumented attribute that is read here, or its PTX declares other parameters than expected.
"""

import ctypes
import functools
import operator
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from triton.compiler import CompiledKernel

from isonorm.backends.gpu import libcuda, tma
from isonorm.backends.gpu.compiler import KernelSpec, RuntimeArg, iterate_leaves
from isonorm.core.torch_private import get_current_stream

_SLOT_BYTES = 8  # each parameter's value is stored in a slot of this size
_SLOT_FORMATS = {"fp32": "f4x", "i32": "i4x", "u32": "I4x"}  # for `struct`; all other types have 64 bits
_SCRATCH_POINTERS = 2  # Triton appends up to this many parameters of its own
_DEPENDENT_LAUNCH = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_UNSUPPORTED_METADATA = ("global_scratch_size", "profile_scratch_size", "instrumentation_mode")


class _LaunchAttribute(ctypes.Structure):
    """CUlaunchAttribute."""

    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_int32 * 16))


class _LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


_PDL_ATTRIBUTE = ctypes.pointer(_LaunchAttribute(_DEPENDENT_LAUNCH, (1,)))


class _ParameterLayout(NamedTuple):
    """A kernel's parameters in the order of its PTX: the pointers, and then the others."""

    pointer_count: int
    select_pointers: Callable[[tuple[int, ...]], tuple[int, ...]]  # from the concatenated tuples of addresses
    pack_pointers: Callable[..., None]
    value_paths: list[tuple[int, ...]]  # of the run-time leaves among the remaining arguments
    pack_values: Callable[..., None]
    sizes: list[int]  # in bytes


def make_driver_launcher(
    kernel: CompiledKernel,
    spec: KernelSpec,
    grid: tuple[int, ...],
    arguments: tuple[Any, ...],
    device_index: int,
    fallback: Callable[..., None],
) -> Callable[..., None] | None:
    """Return a launch like `launcher.make_launcher`'s, or None if `kernel` is not as expected.

    If the driver reports an error, the launch calls `fallback` with its addresses.
    """
    tuple_count = len(spec.signature) - len(arguments)
    try:
        metadata, function = kernel.metadata, ctypes.c_void_p(kernel.function)
        # As in Triton's launcher. After compilation, `num_warps` includes a warp-specialized kernel's worker warps.
        block_shape, shared_bytes = (32 * metadata.num_warps, 1, 1), metadata.shared
        launch_kernel = libcuda.load_library().cuLaunchKernelEx
        layout = _lay_out_parameters(spec.signature, tuple_count)
        if layout is None or not function or not _has_parameter_sizes(kernel, layout.sizes):
            return None
    except (AttributeError, KeyError, OSError):
        return None
    if (collected := _collect_values(layout, arguments, metadata)) is None:
        return None
    values, tensor_maps = collected
    slot_count, use_pdl = len(layout.sizes) + _SCRATCH_POINTERS, spec.use_pdl

    def make_state() -> tuple[Any, ...]:
        """Return the memory that one launch owns until the driver has copied it."""
        slots, parameters = (ctypes.c_uint64 * slot_count)(), (ctypes.c_void_p * slot_count)()
        layout.pack_values(slots, _SLOT_BYTES * layout.pointer_count, *values)
        start = ctypes.addressof(slots)
        parameters[:] = range(start, start + _SLOT_BYTES * slot_count, _SLOT_BYTES)  # type: ignore[call-overload]
        config = _LaunchConfig(grid, block_shape, shared_bytes, None, _PDL_ATTRIBUTE, use_pdl)
        return slots, config, ctypes.byref(config), parameters, {}

    try:
        free_states = [make_state()]
    except (struct.error, OverflowError):  # a value is outside its type's range
        return None
    pack_pointers, select_pointers, encode_tensor_map = (
        layout.pack_pointers,
        layout.select_pointers,
        tma.encode_tensor_map,
    )

    def launch(first: tuple[int, ...], second: tuple[int, ...] = ()) -> None:
        try:
            state = free_states.pop()
        except IndexError:  # another thread is in the driver
            state = make_state()
        slots, config, config_address, parameters, storages = state
        pack_pointers(slots, 0, *select_pointers(first + second))
        if tensor_maps:
            try:  # `storages` keeps a tensor map alive if another thread evicts it from the cache
                for index, operand_index, map_layout in tensor_maps:
                    parameters[index], storages[index] = encode_tensor_map(map_layout, first[operand_index])
            except libcuda.DriverError:
                return fallback(*(first, second)[:tuple_count])
        config.stream = get_current_stream(device_index)
        status = launch_kernel(config_address, function, parameters, None)
        free_states.append(state)
        if status:  # Triton creates a new thread's context, and raises for any other error
            fallback(*(first, second)[:tuple_count])

    return launch


@functools.cache
def _lay_out_parameters(signature: tuple[Any, ...], tuple_count: int) -> _ParameterLayout | None:
    """Return None unless the run-time leaves of the first `tuple_count` arguments are pointers."""
    leading = [leaf for _, leaf in iterate_leaves(signature[:tuple_count])]
    indices = [index for index, leaf in enumerate(leading) if isinstance(leaf, RuntimeArg)]
    if not indices or not all(leading[index].triton_type.startswith("*") for index in indices):
        return None
    leaves = {path: leaf for path, leaf in iterate_leaves(signature[tuple_count:]) if isinstance(leaf, RuntimeArg)}
    codes, sizes = "", [8] * len(indices)
    for leaf in leaves.values():
        if leaf.triton_type.startswith("tensordesc"):
            # A CUtensorMap by value, which needs no slot's memory; then its shape in 32 bits and its strides in 64
            rank = leaf.triton_type.partition("]")[0].count(",") + 1
            codes += "8x" + "i4x" * rank + "q" * rank
            sizes += [tma.TENSOR_MAP_BYTES] + [4] * rank + [8] * rank
        else:
            codes += _SLOT_FORMATS.get(leaf.triton_type, "q")
            sizes.append(4 if leaf.triton_type in _SLOT_FORMATS else 8)
    select = (
        operator.itemgetter(*indices) if len(indices) > 1 else operator.itemgetter(slice(indices[0], indices[0] + 1))
    )
    pack_pointers, pack_values = struct.Struct(f"{len(indices)}Q").pack_into, struct.Struct(f"={codes}").pack_into
    return _ParameterLayout(len(indices), select, pack_pointers, list(leaves), pack_values, sizes)


def _collect_values(
    layout: _ParameterLayout, arguments: tuple[Any, ...], metadata: Any
) -> tuple[list[Any], list[tuple[int, int, tma.TensorMapLayout]]] | None:
    """Return the scalars, and each tensor map's parameter index, operand index and layout.

    Return None if a descriptor is not compiled to a known kind of tensor map.
    """
    values: list[Any] = []
    tensor_maps: list[tuple[int, int, tma.TensorMapLayout]] = []
    descriptor_metadata = iter(getattr(metadata, "tensordesc_meta", None) or ())
    for path in layout.value_paths:
        value: Any = arguments
        for index in path:
            value = value[index]
        if type(value) is not tma.DescriptorSpec:
            values.append(value)
        elif map_layout := tma.get_layout(value, next(descriptor_metadata, None)):
            tensor_maps.append((layout.pointer_count + len(values) + len(tensor_maps), value.operand_index, map_layout))
            values += (*value.shape, *value.strides)
        else:
            return None
    return values, tensor_maps


def _has_parameter_sizes(kernel: CompiledKernel, sizes: list[int]) -> bool:
    """Whether the kernel's PTX declares parameters of these sizes, and then only pointers to unused scratch."""
    # Instrumentation needs arguments that only Triton's launcher passes.
    if any(getattr(kernel.metadata, name, 0) for name in _UNSUPPORTED_METADATA):
        return False
    declared = _parse_parameter_sizes(kernel.asm["ptx"])
    scratch_count = len(declared) - len(sizes)
    return 0 <= scratch_count <= _SCRATCH_POINTERS and declared == sizes + [8] * scratch_count


@functools.cache
def _parse_parameter_sizes(ptx: str) -> list[int]:
    declarations = ptx.partition(".entry")[2].partition(")")[0].split(".param")[1:]
    return list(map(_parse_parameter_size, declarations))


def _parse_parameter_size(declaration: str) -> int:
    """The bytes of `.u64 .ptr .global .align 1 name` or `.align 64 .b8 name[128]`. Zero for an unknown type."""
    bits, length = re.search(r"\.[bsuf](\d+)\s", declaration), re.search(r"\[(\d+)\]", declaration)
    return int(bits[1]) // 8 * (int(length[1]) if length else 1) if bits else 0
