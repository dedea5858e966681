"""The GEMM kernel in Triton's interpreter, which is exact for float32 and float16."""

import dataclasses

import pytest
import torch

import isonorm
from isonorm import FP8, INT8, MXFP8, NVFP4
from isonorm.audit.inputs import make_typical_rows
from isonorm.ops.linear.gpu import tiles
from support.assertions import assert_bitwise_equal
from support.interpreter import INTERPRETER_TARGET
from support.linear_cases import (
    MAGNITUDES,
    SATURATING_SCHEMES,
    make_block_operand,
    make_saturating_operands,
    make_scaled_operands,
)
from support.problems import build_gemm_problem
from support.tensors import FP16, FP32, randn


def interpret_quantized_gemm(x, weight, bias, tile_indices=range(5)):
    """The result with each of Hopper's tiles, and with float32 in place of bfloat16."""
    import triton.language as tl

    from isonorm.ops.linear.gpu import config as linear_config

    results = []
    for tile in map(tiles.HOPPER_TILES.__getitem__, tile_indices):
        results.append(torch.full((*x.shape[:-1], len(bias)), torch.nan))
        operands, problem = build_gemm_problem(x, weight, bias, results[-1])
        kernel_spec = linear_config.make_kernel_spec(problem, tile, INTERPRETER_TARGET)
        config = kernel_spec.signature[-1]
        fallback = config.fallback and dataclasses.replace(config.fallback, value_dtype=tl.float32)
        config = config._replace(value_dtype=tl.float32, fallback=fallback)
        as_bytes = [
            t.view(torch.uint8) if t is not None and t.itemsize == 1 and config.decodes else t for t in operands
        ]
        kernel_spec.kernel[(linear_config.count_programs(problem, tile, 2),)](
            operands._make(as_bytes), None, None, None, *linear_config.make_kernel_arguments(problem, config)
        )
    return results


def interpret_unquantized_gemm(x, weight, bias):
    """The result with each of Hopper's 16-bit tiles, using TMA and a persistent grid where the tile does."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    from isonorm.ops.linear.gpu import config as linear_config

    results = []
    for tile in tiles.HOPPER_16_BIT_TILES:
        results.append(torch.full((len(x), len(bias)), torch.nan))
        operands, problem = build_gemm_problem(x, weight, bias, results[-1])
        kernel_spec = linear_config.make_kernel_spec(problem, tile, INTERPRETER_TARGET)
        config = kernel_spec.signature[-1]
        block_shapes = zip(
            (x, weight, results[-1]), linear_config.get_tma_block_shapes(problem, tile, config), strict=True
        )
        descriptors = (block and TensorDescriptor.from_tensor(matrix, block) for matrix, block in block_shapes)
        kernel_spec.kernel[(linear_config.count_programs(problem, tile, 3),)](
            operands, *descriptors, *linear_config.make_kernel_arguments(problem, config)
        )
    return results


@pytest.mark.parametrize(
    ("x_scheme", "weight_scheme", "k_size"),
    [
        (INT8(), INT8(), 300),
        (FP8(64, column_major=True), FP8((128, 128)), 256),
        (MXFP8(swizzled=False), NVFP4("tensor"), 160),
    ],
    ids=["int8", "blocks", "decoded"],
)
def test_quantized_gemm(pool, x_scheme, weight_scheme, k_size):
    x, weight, bias = (make_typical_rows(shape, FP32, len(shape)) for shape in [(2, 70, k_size), (150, k_size), (150,)])
    x, weight = x * torch.arange(1, 71)[:, None] / 70, weight * torch.arange(1, 151)[:, None] / 150
    x, weight = isonorm.quantize(x, x_scheme), isonorm.quantize(weight, weight_scheme)
    expected = x.dequantize() @ weight.dequantize().T + bias
    for y in pool.submit(interpret_quantized_gemm, x, weight, bias).result():
        torch.testing.assert_close(y, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("row_count", "column_count", "k_size"), [(1, 1, 192), (130, 129, 200), (130, 129, 40)])
def test_ragged_blocks(pool, row_count, column_count, k_size):
    (x, x_values), (weight, weight_values) = (make_block_operand(n, k_size) for n in (row_count, column_count))
    (y,) = pool.submit(interpret_quantized_gemm, x, weight, torch.zeros(column_count), [4]).result()
    torch.testing.assert_close(y.double(), x_values @ weight_values.T, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "names",
    [
        ("row", "e5m2"),
        ("int8", "int8"),
        ("nvfp4", "tensor"),
        ("group", "block"),
        ("row", "group"),
        ("group16", "mxfp4"),
        ("mxfp8", "nvfp4"),
        ("fp32", "row"),
        ("block", "fp32"),
    ],
    ids="-".join,
)
def test_the_order_of_scaling_causes_no_overflow_or_underflow(pool, names):
    for magnitudes in MAGNITUDES:
        x, weight, expected = make_scaled_operands(names, magnitudes)
        (y,) = pool.submit(interpret_quantized_gemm, x, weight, torch.zeros(5), [0]).result()
        torch.testing.assert_close(y.double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("quant", SATURATING_SCHEMES, ids=["mxfp8", "mxfp4", "group", "row", "int8"])
def test_the_largest_finite_input_has_a_finite_result(pool, quant):
    x, weight, expected = make_saturating_operands(quant)
    (y,) = pool.submit(interpret_quantized_gemm, x, weight, torch.zeros(5), [0]).result()
    torch.testing.assert_close(y.double(), expected, rtol=1e-5, atol=0)


def test_the_overflow_fallback_is_the_same_for_every_tile_and_keeps_finite_elements(pool):
    x, weight, bias = randn(90, 128, dtype=FP32), randn(70, 128, dtype=FP32, seed=1) / 64, randn(70, dtype=FP32)
    weight = isonorm.quantize(weight, FP8())
    (without_overflow,) = pool.submit(
        interpret_quantized_gemm, isonorm.quantize(x, FP8(64)), weight, bias, [4]
    ).result()
    x[85] *= 1e37
    x = isonorm.quantize(x, FP8(64))
    small_tile, large_tile = pool.submit(interpret_quantized_gemm, x, weight, bias, [1, 4]).result()
    assert_bitwise_equal(small_tile, large_tile)
    assert_bitwise_equal(large_tile[:85], without_overflow[:85])
    torch.testing.assert_close(large_tile[85], x.dequantize()[85] @ weight.dequantize().T, rtol=0, atol=1e31)


@pytest.mark.parametrize(("weight_dtype", "k_size"), [(FP16, 328), (FP16, 77), (FP32, 77)])
def test_unquantized_gemm(pool, weight_dtype, k_size):
    x, weight, bias = (
        make_typical_rows((150, k_size), FP16, 0),
        make_typical_rows((300, k_size), weight_dtype, 1),
        make_typical_rows((300,), FP32, 2),
    )
    for y in pool.submit(interpret_unquantized_gemm, x, weight, bias).result():
        torch.testing.assert_close(y, x.float() @ weight.float().T + bias, rtol=1e-5, atol=1e-4)
