"""The hardware and versions that a check or a benchmark ran on."""

import platform
from importlib import metadata
from pathlib import Path

import torch

import isonorm

_BASELINE_PACKAGES = (
    "flashinfer-python",
    "quack-kernels",
    "liger-kernel",
    "vllm",
    "sglang",
    "amd-aiter",
    "tensorrt-llm",
)
_PACKAGES = ("triton", "numba", "transformers", *_BASELINE_PACKAGES)


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe_environment(device: torch.device) -> dict[str, str]:
    cpu = f"{_get_cpu_name()}, {torch.get_num_threads()} threads"
    description = {"gpu": torch.cuda.get_device_name(device)} if device.type == "cuda" else {}
    description |= {"cpu": cpu, "python": platform.python_version(), "isonorm": isonorm.__version__}
    installed = {
        name: distribution.version for name in _PACKAGES for distribution in list(metadata.distributions(name=name))[:1]
    }
    return description | {"torch": str(torch.__version__)} | installed


def _get_cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
