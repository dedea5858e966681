"""The GEMM's launch arguments match its kernel's signature."""

import pytest
import torch

import isonorm
from isonorm.backends.gpu import launcher
from isonorm.ops.linear.gpu import config as linear_config
from isonorm.ops.linear.gpu import launch as linear_launch
from support.launches import CPU, get_addresses
from support.problems import build_gemm_problem
from support.tensors import BF16, FP16, FP32


@pytest.mark.parametrize("row_count", [1, 32, 200, 7311])
@pytest.mark.parametrize(
    ("x_dtype", "row_stride", "weight"),
    [(FP16, 128, FP16), (BF16, 130, BF16), (FP32, 129, FP32), (FP16, 128, BF16), (BF16, 128, isonorm.FP8())],
    ids=str,
)
def test_linear(launched, row_count, x_dtype, row_stride, weight):
    x, matrix = torch.empty(row_count, row_stride, dtype=x_dtype)[:, :128], torch.ones(3584, 128)
    matrix = matrix.to(weight) if isinstance(weight, torch.dtype) else isonorm.quantize(matrix, weight)
    operands, problem = build_gemm_problem(x, matrix, torch.empty(3584), torch.empty(row_count, 3584))
    linear_launch.prepare_launch(problem, CPU)(get_addresses(operands))
    assert launched == ["gemm_kernel"]


@pytest.mark.usefixtures("launched")
@pytest.mark.parametrize("quant", [None, isonorm.FP8(), isonorm.FP8(128, column_major=True)], ids=str)
def test_cached_spec_equals_that_of_the_actual_problem(monkeypatch, quant):
    specs, target = [], launcher.get_target(0)
    monkeypatch.setattr(launcher, "make_launcher", lambda spec, *_: specs.append(spec))
    for row_count in (1, 17, 64, 200, 7311, 2**30):
        x, weight = (torch.empty(rows, 256, dtype=BF16, device="meta") for rows in (row_count, 3584))
        if quant:
            x, weight = isonorm.quantize(x, quant), isonorm.quantize(weight, isonorm.FP8())
        _, problem = build_gemm_problem(x, weight, None, torch.empty(row_count, 3584, dtype=BF16, device="meta"))
        linear_launch.prepare_launch(problem, CPU)
        tile = linear_config.choose_tile_config(problem, linear_config.get_tile_configs(problem, target), 132)
        assert specs[-1] == linear_config.make_kernel_spec(problem, tile, target)
