"""GPU targets, kernel specifications, and checks of compiled kernels."""

import re
import subprocess

import torch
import triton
from torch._subclasses import FakeTensorMode
from triton.backends.compiler import GPUTarget

import isonorm
from isonorm.ops.linear.gpu import config as linear_config
from isonorm.ops.rowwise.gpu import signature
from isonorm.ops.rowwise.gpu.config import configure_passes, split_into_phases
from isonorm.ops.rowwise.gpu.heuristics import get_batch_buckets
from support.problems import build_gemm_problem, build_row_problem

HOPPER = GPUTarget("cuda", 90, 32)
TARGETS = [
    GPUTarget("cuda", 80, 32),
    GPUTarget("cuda", 89, 32),
    HOPPER,
    GPUTarget("cuda", 100, 32),
    GPUTarget("hip", "gfx942", 64),
    GPUTarget("hip", "gfx950", 64),
    GPUTarget("hip", "gfx1151", 32),
]


def get_arch_name(target):
    return f"sm_{target.arch}" if target.backend == "cuda" else target.arch


def make_case_specs(case, target, is_small_batch, quant=None):
    operation = case.operation
    options = {name: getattr(operation, name) for name in ("weight_offset", "round_before_weight")}
    with FakeTensorMode():
        tensors = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in case.get_input_specs().items()}
        if "up" in tensors:
            tensors["weight"] = tensors.pop("up")
        params, _, problem = build_row_problem(
            operation.norm or operation.activation or "none", **tensors, **options, quant=quant or operation.quant
        )
    batch_size = get_batch_buckets(params, problem.width)[-2 if is_small_batch else -1]
    return [
        signature.make_kernel_spec(params, launch)
        for launch in split_into_phases(params, configure_passes(params, problem, batch_size, target), batch_size)
    ]


def get_stack_bytes(kernel, directory):
    (directory / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", directory / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def make_row_spec(target, is_small_batch, x, **options):
    params, _, problem = build_row_problem("rms", x=x, weight=x[0, 0], **options)
    return signature.make_kernel_spec(
        params, *configure_passes(params, problem, 1 if is_small_batch else 2**30, target)
    )


def assert_preserves_negative_zero(kernel):
    """A multiplication that is emitted as a fused multiply-add with an addend of +0 turns -0 into +0."""
    assert not re.search(r"v_(fma|mad)_mix\w* [^,\n]+, [^,\n]+, [^,\n]+, 0\b(?!\.)", kernel.asm["amdgcn"])


def make_linear_spec(target, x_form, weight_form, out_dtype):
    x, weight = (
        torch.ones(64, 64).to(form) if isinstance(form, torch.dtype) else isonorm.quantize(torch.ones(64, 64), form)
        for form in (x_form, weight_form)
    )
    _, problem = build_gemm_problem(x, weight, None, torch.empty(0, dtype=out_dtype))
    return linear_config.make_kernel_spec(problem, linear_config.get_tile_configs(problem, target)[0], target)


def assert_shared_memory_fits(kernel, target):
    assert kernel.metadata.shared <= {90: 227, 100: 227, 80: 163, 89: 99}.get(target.arch, 64) * 1024
