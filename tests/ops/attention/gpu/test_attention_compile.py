"""The attention kernels compile for every supported architecture."""

import re
import subprocess

import pytest
import torch
import triton

from isonorm.backends.gpu.compiler import compile_kernel
from isonorm.ops.attention.gpu import config
from isonorm.ops.attention.gpu.launch import make_launches
from support.attention_cases import SM_COUNT, build_paged_problem, make_attention_specs
from support.compilation import HOPPER, TARGETS, assert_shared_memory_fits, get_arch_name
from support.tensors import BF16, E4M3, FP16, FP32


def assert_compiles(spec, target):
    kernel = compile_kernel(spec, target)
    assert_shared_memory_fits(kernel, target)
    assert not re.search(r"tf32|xf32", kernel.asm.get("ptx") or kernel.asm["amdgcn"])
    if target == HOPPER and not spec.kernel.is_gluon():  # the PTX of a Gluon kernel begins with its workers
        assert kernel.asm["ptx"].index("griddepcontrol.wait") < kernel.asm["ptx"].index("ld.global")
    return kernel


@pytest.mark.parametrize("target", TARGETS, ids=get_arch_name)
@pytest.mark.parametrize(("dtype", "head_dim"), [(BF16, 256), (BF16, 512), (FP32, 512)])
def test_dense_kernel_compiles_for_every_target(target, dtype, head_dim):
    assert_compiles(make_attention_specs(target, dtype, head_dim)[0], target)


@pytest.mark.parametrize("target", TARGETS, ids=get_arch_name)
def test_paged_fp8_kernels_compile_for_every_target(target):
    _, problem = build_paged_problem(FP16, 128, cache_dtype=E4M3, sinks=torch.ones(32), k_scale=torch.ones(8))
    for spec in make_launches(problem, target, SM_COUNT).specs:
        assert_compiles(spec, target)


@pytest.mark.parametrize(("head_dim", "cache_dtype"), [(256, BF16), (72, E4M3)])
def test_hopper_kernel_compiles(monkeypatch, head_dim, cache_dtype):
    monkeypatch.setattr(config, "supports_gluon", lambda: True)
    _, problem = build_paged_problem(BF16, head_dim, cache_dtype=cache_dtype, softcap=5.0, sinks=torch.ones(32))
    assert_compiles(make_launches(problem, HOPPER, SM_COUNT).specs[0], HOPPER)


def test_hopper_kernel_overlaps_softmax_with_the_tensor_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(config, "supports_gluon", lambda: True)
    spec = make_launches(build_paged_problem(BF16, 128)[1], HOPPER, SM_COUNT).specs[0]
    (tmp_path / "kernel.cubin").write_bytes(assert_compiles(spec, HOPPER).asm["cubin"])
    # Triton's own listing ends after 4096 instructions.
    sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "kernel.cubin"], text=True)
    assert set(re.findall(r"LDGSTS\.\S*", sass)) <= {"LDGSTS.E.BYPASS.128", "LDGSTS.E.BYPASS.128.ZFILL"}
    overlapped = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", sass, re.DOTALL)
    assert len(overlapped) == config.HOPPER_CONSUMERS
    assert all(section.count("MUFU.EX2") >= 64 for section in overlapped)
