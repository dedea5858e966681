"""The GEMM kernel compiles for every supported architecture."""

import re

import pytest
import torch

import isonorm
from isonorm import FP8, INT8, MXFP4, MXFP8, NVFP4
from isonorm.backends.gpu.compiler import compile_kernel
from isonorm.ops.linear.gpu import config as linear_config
from isonorm.ops.linear.gpu import tiles
from support.compilation import (
    HOPPER,
    TARGETS,
    assert_shared_memory_fits,
    get_arch_name,
    get_stack_bytes,
    make_linear_spec,
)
from support.problems import build_gemm_problem


@pytest.mark.parametrize("target", TARGETS, ids=get_arch_name)
@pytest.mark.parametrize(
    "schemes",
    [
        (FP8(128), FP8((128, 128))),
        (FP8(dtype=torch.float8_e4m3fnuz),) * 2,
        (INT8(), INT8()),
        (MXFP8(), NVFP4("tensor")),
    ],
    ids=["blocks", "fnuz", "int8", "decoded"],
)
def test_quantized_gemm_compiles_for_every_target(target, schemes):
    x, weight = (isonorm.quantize(torch.ones(256, 640), scheme) for scheme in schemes)
    _, problem = build_gemm_problem(x, weight, torch.ones(256), torch.empty(256, 256, dtype=torch.bfloat16))
    for tile in linear_config.get_tile_configs(problem, target):
        kernel = compile_kernel(linear_config.make_kernel_spec(problem, tile, target), target)
        assert kernel.metadata.shared <= (227 if target == HOPPER else 64) * 1024
        if target == HOPPER:  # wgmma and mma.sync round FP8 sums differently
            assert "wgmma" in kernel.asm["ptx"]
            assert "mma.sync" not in kernel.asm["ptx"]


@pytest.mark.parametrize(
    ("target", "x_form", "weight_form"),
    [(HOPPER, FP8(16), MXFP4()), (HOPPER, torch.float32, INT8()), (TARGETS[3], torch.bfloat16, FP8())],
    ids=["block_k below group", "float32", "sm_100"],
)
def test_mixed_operands_compile_with_the_overflow_fallback(target, x_form, weight_form):
    kernel_spec = make_linear_spec(target, x_form, weight_form, torch.float16)
    assert kernel_spec.signature[-1].fallback is not None
    assert_shared_memory_fits(compile_kernel(kernel_spec, target), target)


def test_block_scaled_gemm_does_not_spill(tmp_path):
    x, weight = (isonorm.quantize(torch.ones(256, 640), FP8(per)) for per in (128, (128, 128)))
    _, problem = build_gemm_problem(x, weight, torch.ones(256), torch.empty(256, 256, dtype=torch.bfloat16))
    assert (
        get_stack_bytes(
            compile_kernel(linear_config.make_kernel_spec(problem, tiles.HOPPER_TILES[-1], HOPPER), HOPPER),
            tmp_path,
        )
        == 0
    )


@pytest.mark.parametrize("k_size", [1024, 1077])
def test_row_count_is_not_compiled_in(k_size):
    weight, kernel_specs = isonorm.quantize(torch.ones(64, k_size), FP8()), set()
    for row_count in (1, 3, 16, 17, 1000):
        _, problem = build_gemm_problem(
            isonorm.quantize(torch.ones(row_count, k_size), FP8()), weight, None, torch.empty(0)
        )
        kernel_specs |= {linear_config.make_kernel_spec(problem, tile, HOPPER) for tile in tiles.HOPPER_TILES}
    assert len(kernel_specs) == len(tiles.HOPPER_TILES)


@pytest.mark.parametrize("target", TARGETS, ids=get_arch_name)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_unquantized_gemm_compiles_for_every_target(tmp_path, target, dtype):
    x = torch.ones(256, 640, dtype=dtype)
    _, problem = build_gemm_problem(x, x, x[:, 0], x)
    for tile in linear_config.get_tile_configs(problem, target):
        kernel = compile_kernel(linear_config.make_kernel_spec(problem, tile, target), target)
        assert_shared_memory_fits(kernel, target)
        assert not re.search(r"tf32|xf32", kernel.asm.get("ptx") or kernel.asm["amdgcn"])
        if target == HOPPER:
            assert get_stack_bytes(kernel, tmp_path) == 0
            assert ("cp.async.bulk.tensor" in kernel.asm["ptx"]) == tile.tma


@pytest.mark.parametrize(
    ("column_count", "row_stride"), [(256, 640), (255, 640), (256, 642)], ids=["tma", "odd", "unaligned"]
)
def test_16_bit_tiles_with_float32_output_fit_in_shared_memory(column_count, row_stride):
    x = torch.ones(column_count, row_stride, dtype=torch.float16)[:, :640]
    _, problem = build_gemm_problem(x, x, None, torch.empty(0))
    for tile in tiles.HOPPER_16_BIT_TILES:
        assert_shared_memory_fits(compile_kernel(linear_config.make_kernel_spec(problem, tile, HOPPER), HOPPER), HOPPER)
