"""Allocation of a launch's named workspaces."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm.core import torch_private
from isonorm.runtime.operation import LaunchFn, PreparedLaunch, Workspace, WorkspaceLaunch


def bind_workspaces(prepared: PreparedLaunch, operand_names: Sequence[str], device: torch.device) -> LaunchFn:
    """Return a launch that allocates the workspaces of `prepared` on `device` at each call."""
    if not isinstance(prepared, WorkspaceLaunch):
        return prepared
    launches = prepared.launches
    allocators = [
        (name, operand_names.index(name) if name in operand_names else None, *_make_allocator(workspace, device))
        for name, workspace in prepared.workspaces.items()
    ]

    def launch_with_workspaces(addresses: Sequence[int]) -> None:
        updated, keywords, buffers = list(addresses), {}, []  # `buffers` keeps the memory alive during the launches
        for name, index, allocate, get_address in allocators:
            buffers.append(buffer := allocate())
            if index is None:
                keywords[name] = get_address(buffer)
            else:
                updated[index] = get_address(buffer)
        addresses = tuple(updated)
        for launch in launches:
            launch(addresses, **keywords)

    return launch_with_workspaces


def _make_allocator(workspace: Workspace, device: torch.device) -> tuple[Callable[[], Any], Callable[[Any], int]]:
    """Return a function that allocates a buffer, and one that returns the buffer's address."""
    size = max(workspace.size, 1)
    if workspace.zeroed and device.type == "cpu":  # several times faster than a tensor and `zero_`
        return ctypes.c_char * (size * workspace.dtype.itemsize), ctypes.addressof
    allocate = torch_private.make_allocator((size,), (1,), workspace.dtype, device)
    return (lambda: allocate().zero_()) if workspace.zeroed else allocate, Tensor.data_ptr
