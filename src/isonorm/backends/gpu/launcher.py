"""Loading compiled kernels, and launching them with low host overhead.

In every function, `device_index` must be the current device.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from isonorm.backends.compiler_thread import map_in_compiler_threads, run_in_compiler_thread
from isonorm.backends.gpu import arch, driver, tma
from isonorm.backends.gpu.compiler import Grid, KernelSpec, compile_kernel
from isonorm.core.torch_private import get_current_stream

MAX_OUTER_GRID_SIZE = 65535  # programs along the second and the third axis

_kernels: dict[tuple[int, KernelSpec], CompiledKernel] = {}  # by device index and spec


@functools.cache
def get_target(device_index: int) -> GPUTarget:
    # The first access compiles and loads Triton's driver module. The query needs the caller's current device.
    return run_in_compiler_thread(lambda: triton.runtime.driver.active).get_current_target()


@functools.cache
def get_sm_count(device_index: int) -> int:
    return torch.cuda.get_device_properties(device_index).multi_processor_count


def load_kernels(
    required_specs: Iterable[KernelSpec], precompile_specs: Iterable[KernelSpec], device_index: int
) -> None:
    """Compile and load `required_specs`.

    If any is new, so are `precompile_specs`, the kernels for other batch sizes, so that no later request waits for the
    compiler. Otherwise that iterable is not read.
    """
    missing = [spec for spec in required_specs if (device_index, spec) not in _kernels]
    if not missing:
        return
    specs = list({*missing, *(spec for spec in precompile_specs if (device_index, spec) not in _kernels)})
    target = get_target(device_index)
    kernels = map_in_compiler_threads(functools.partial(compile_kernel, target=target), specs)
    for spec, kernel in zip(specs, kernels, strict=True):
        try:
            kernel[1, 1, 1]  # loads it onto the current device, and launches nothing
        except triton.OutOfResources as error:
            raise NotImplementedError(
                f"kernel {spec.kernel.__name__} exceeds a limit of {arch.format_architecture(target)} "
                f"for these shapes and dtypes: {error.name} is {error.required}, and the maximum is {error.limit}"
            ) from None
        _kernels[device_index, spec] = kernel


def make_launcher(spec: KernelSpec, grid: Grid, arguments: tuple[Any, ...], device_index: int) -> Callable[..., None]:
    """Return a launch on the current stream, which takes the kernel's leading one or two tuples of addresses.

    `arguments` are the remaining ones. They may include `tma.DescriptorSpec`s, whose base addresses come from the
    first tuple. `load_kernels` must have loaded `spec`.
    """
    target = get_target(device_index)
    grid = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[: max(len(grid), 3)]
    _check_grid(grid, spec, target)
    kernel = _kernels[device_index, spec]

    def fall_back(*addresses: Sequence[int]) -> None:
        _make_triton_launcher(kernel, grid, arguments, device_index)(*addresses)

    if target.backend == "cuda" and (
        launch := driver.make_driver_launcher(kernel, spec, grid, arguments, device_index, fall_back)
    ):
        return launch
    return _make_triton_launcher(kernel, grid, arguments, device_index)


def _check_grid(grid: tuple[int, ...], spec: KernelSpec, target: GPUTarget) -> None:
    """On the first axis, CUDA limits the programs and HIP the threads."""
    max_programs = 2**31 - 1 if target.backend == "cuda" else (2**32 - 1) // (spec.num_warps * target.warp_size)
    limits = (max_programs, MAX_OUTER_GRID_SIZE, MAX_OUTER_GRID_SIZE)
    if len(grid) != len(limits) or any(map(operator.gt, grid, limits)):
        raise ValueError(f"the launch grid must be at most {limits} on this GPU, got {grid}; split the batch")


def _make_triton_launcher(
    kernel: CompiledKernel, grid: tuple[int, ...], arguments: tuple[Any, ...], device_index: int
) -> Callable[..., None]:
    """Triton's public launcher: for AMD, and as the driver path's fallback."""
    run_kernel, arguments = kernel[grid], _to_plain_tuples(arguments)
    descriptors = [(index, value) for index, value in enumerate(arguments) if isinstance(value, tma.DescriptorSpec)]
    if not descriptors:
        return lambda *addresses: run_kernel(*addresses, *arguments, stream=get_current_stream(device_index))

    def launch_with_descriptors(*addresses: Sequence[int]) -> None:
        values = list(arguments)
        for index, descriptor in descriptors:
            values[index] = tma.make_triton_descriptor(descriptor, addresses[0][descriptor.operand_index])
        run_kernel(*addresses, *values, stream=get_current_stream(device_index))

    return launch_with_descriptors


def _to_plain_tuples(value: Any) -> Any:
    # Triton's launcher reads named tuples three times more slowly than plain ones.
    return tuple(map(_to_plain_tuples, value)) if isinstance(value, tuple) else value
