"""The kernel under audit, behind one of a fixed set of signatures."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from rich.text import Text
from torch import Tensor

from isonorm.audit.bits import flatten_tensors

EPS, STATIC_SCALE, PADDED_ROWS, GROUP_SIZE = 1e-6, 2.0**-3, 17, 128

# docs/audit.md lists the return values.
SIGNATURES = {
    "rms_norm": ("x", "weight", "eps"),
    "rms_norm_into": ("out", "x", "weight", "eps"),
    "gemma_rms_norm": ("x", "weight", "eps"),
    "add_rms_norm": ("x", "residual", "weight", "eps"),
    "add_rms_norm_in_place": ("x", "residual", "weight", "eps"),
    "layer_norm": ("x", "weight", "bias", "eps"),
    "rms_norm_fp8": ("x", "weight", "scale", "eps"),
    "fp8_static": ("x", "scale"),
    "fp8_token": ("x",),
    "fp8_group": ("x",),
    "fp8_tensor": ("x",),
    "fp8_padded": ("x", "rows"),
    "nvfp4": ("x", "global_scale"),
    "layer_norm_nvfp4": ("x", "mod_scale", "mod_shift", "global_scale", "eps"),
}
RESIDUAL_NORMS = ("add_rms_norm", "add_rms_norm_in_place")
RMS_NORMS = ("rms_norm", "rms_norm_into", *RESIDUAL_NORMS)
NORMS = (*RMS_NORMS, "gemma_rms_norm", "layer_norm")
DYNAMIC_FP8 = ("fp8_token", "fp8_group", "fp8_tensor")
# Kernels in which each output row depends only on the same row of x.
ROWWISE_KERNELS = (*NORMS, "rms_norm_fp8", "fp8_static", "fp8_token", "fp8_group")


class UnsupportedInputError(Exception):
    """The kernel under audit raised an exception."""


class Kernel(NamedTuple):
    """A `function` with the signature `SIGNATURES[name]`."""

    name: str
    function: Callable[..., Any]

    def __call__(self, x: Tensor, **overrides: Any) -> list[Tensor]:
        """Run the kernel, and return its output tensors."""
        return flatten_tensors(self.run(x, **overrides))

    def run(self, x: Tensor, **overrides: Any) -> Any:
        """Run the kernel, and return its result or its `out` argument."""
        arguments = self.make_arguments(x, **overrides)
        try:
            result = self.function(*arguments.values())
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            raise UnsupportedInputError(describe_error(error)) from error
        return arguments.get("out", result)

    def make_arguments(self, x: Tensor, **overrides: Any) -> dict[str, Any]:
        """Return `overrides` with defaults added. A row's default arguments depend on no other row."""
        overrides = overrides | {"x": x}
        return {
            name: overrides[name] if name in overrides else _make_default_argument(name, x)
            for name in SIGNATURES[self.name]
        }

    def has_parameter(self, argument: str) -> bool:
        return argument in SIGNATURES[self.name]


def describe_error(error: BaseException) -> str:
    """Return the error's type and message on one line, without ANSI escape codes."""
    return " ".join(Text.from_ansi(f"{type(error).__name__}: {error}").plain.split())[:160]


def make_random_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, seed: int = 0) -> Tensor:
    """Return normal values that are identical on every device, so that findings reproduce across devices."""
    return _generate_random_tensor(shape, dtype, seed).to(device, copy=True)


@functools.lru_cache(2)  # a probe passes the same inputs to each kernel
def _generate_random_tensor(shape: tuple[int, ...], dtype: torch.dtype, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)


def _make_default_argument(name: str, x: Tensor) -> Any:
    if name == "out":
        return x.new_empty(x.shape)
    if name == "residual":
        return x.flip(-1).contiguous()
    if name in ("eps", "rows"):
        return EPS if name == "eps" else PADDED_ROWS
    return _get_parameter(name, x.shape[-1], x.dtype, x.device)


@functools.cache  # avoids a host-to-device copy during CUDA graph capture, after one warm-up call
def _get_parameter(name: str, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if name in ("scale", "global_scale"):
        return torch.tensor([STATIC_SCALE if name == "scale" else 1.0], dtype=torch.float32, device=device)
    return make_random_tensor((width,), dtype, device, 1 + ("weight", "bias", "mod_scale", "mod_shift").index(name))
