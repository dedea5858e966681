"""DTensors on four real processes: any sharding is bitwise identical to a single device."""

import functools
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves

import isonorm
from isonorm import FP8, NVFP4, Rope
from support.assertions import assert_bitwise_equal
from support.tensors import FP32, randn

RANKS = 4


def gather(tensor):
    """gloo does not support FP8, so quantized data is gathered as bytes."""
    if tensor.itemsize > 1:
        return tensor.full_tensor().detach()
    local, metadata = tensor.to_local().view(torch.uint8), {"shape": tensor.shape, "stride": tensor.stride()}
    return DTensor.from_local(local, tensor.device_mesh, tensor.placements, **metadata).full_tensor().view(tensor.dtype)


def compare_with_single_device(mesh, function, *operands):
    """Each operand is a tensor, then its placements. Returns the results' placements."""
    results = function(*(distribute_tensor(t, mesh, placements) if placements else t for t, *placements in operands))
    results, expected = (
        [t for t in tree_leaves(r) if t is not None] for r in (results, function(*(t for t, *_ in operands)))
    )
    assert_bitwise_equal(tuple(map(gather, results)), tuple(expected))
    return [result.placements for result in results]


def check_row_operations(mesh_1d, mesh_2d):
    x, weight, gate = randn(2, 7, 64), randn(64, seed=1), randn(2, 1, 64, seed=2)

    def run_block(x, residual, weight, gate):
        return isonorm.add_layer_norm(x, residual, weight, gate=gate)

    for placement, expected in [(Shard(0), Shard(0)), (Shard(1), Shard(1)), (Shard(2), Replicate())]:
        assert (
            compare_with_single_device(
                mesh_1d, run_block, (x, placement), (x * 3, placement), (weight, Shard(0)), (gate,)
            )
            == [(expected,)] * 2
        )
    for placements in itertools.product([Shard(0), Shard(1), Shard(2)], repeat=2):
        compare_with_single_device(
            mesh_2d,
            run_block,
            (x, *placements),
            (x * 3, Replicate(), Shard(1)),
            (weight,),
            (gate, Shard(0), Replicate()),
        )

    partial = DTensor.from_local(x * (dist.get_rank() == 2), mesh_1d, [Partial()])
    assert_bitwise_equal(gather(isonorm.rms_norm(partial, weight)), isonorm.rms_norm(x, weight))
    compare_with_single_device(mesh_1d, lambda x: (isonorm.rms_norm(x, weight, out=(y := x.clone())), y), (x, Shard(2)))
    with pytest.raises(TypeError, match="out must be a DTensor"):
        isonorm.rms_norm(partial, out=x.clone())


def check_quantization(mesh_1d, mesh_2d):
    x = randn(3, 64) * torch.tensor([[2**-12], [2**-9], [2**-14]], dtype=torch.bfloat16)  # the last rank has no row
    x[0, 5] = torch.inf
    schemes = [FP8(), FP8("tensor"), FP8("tensor", power_of_two=True), FP8(pad_rows=5)]
    for quant in [*schemes, NVFP4("tensor", swizzled=False), NVFP4("tensor")]:
        placements = compare_with_single_device(
            mesh_1d, functools.partial(isonorm.quantize, quant=quant), (x, Shard(0))
        )
        assert placements[0] == (
            Replicate() if quant.encoding.pad_rows or quant.encoding.layout == "swizzled" else Shard(0),
        )

    def run_with_unquantized_out(x):
        return isonorm.rms_norm(x, quant=FP8("tensor"), unquantized_out=(y := torch.empty_like(x))), y

    compare_with_single_device(mesh_2d, run_with_unquantized_out, (randn(4, 3, 64), Shard(0), Shard(1)))


def check_heads_and_gemm(mesh_1d, mesh_2d):
    q, k, table = randn(6, 4, 64, dtype=FP32), randn(6, 1, 64, dtype=FP32, seed=1), randn(9, 32, dtype=FP32)
    positions = torch.arange(6)[:, None]
    for placement in (Shard(0), Shard(1)):
        operands = (q, placement), (k, placement), (table, Shard(0)), (positions,)
        compare_with_single_device(
            mesh_1d, lambda q, k, t, positions: isonorm.qk_rms_norm(q, k, rope=Rope(t, t, positions)), *operands
        )

    weight, bias = randn(10, 64, dtype=FP32), randn(10, dtype=FP32)
    assert compare_with_single_device(
        mesh_2d, isonorm.linear, (q, Shard(0), Replicate()), (weight, Replicate(), Shard(0)), (bias,)
    ) == [(Shard(0), Shard(2))]
    compare_with_single_device(mesh_1d, isonorm.linear, (q, Shard(2)), (weight, Shard(1)))

    def run_attention(q, k, end):
        return isonorm.attention(q, k, k, causal=True, key_end=end)

    q, k, end = randn(2, 4, 5, 16, dtype=FP32), randn(2, 2, 9, 16, dtype=FP32, seed=1), torch.tensor([9, 7])
    placements = Shard(0), Shard(1)
    assert compare_with_single_device(mesh_2d, run_attention, (q, *placements), (k, *placements), (end,)) == [
        placements
    ]
    for placement in (Shard(1), Shard(2)):  # four ranks cannot share two key heads
        assert compare_with_single_device(mesh_1d, run_attention, (q, placement), (k, placement), (end,)) == [
            (Replicate(),)
        ]

    def run_varlen(q, k, sinks):
        return isonorm.varlen_attention(q, k, k, torch.tensor([0, 2, 5]), causal=True, sinks=sinks)

    q, k, sinks = randn(5, 8, 16, dtype=FP32), randn(5, 4, 16, dtype=FP32, seed=1), randn(8, dtype=FP32)
    for placement, expected in [(Shard(1), Shard(1)), (Shard(0), Replicate())]:
        assert compare_with_single_device(mesh_1d, run_varlen, (q, placement), (k, placement), (sinks,)) == [
            (expected,)
        ]


def check_gradients(mesh_1d, _):
    x, weight, dy = randn(9, 64, dtype=FP32), randn(64, dtype=FP32, seed=1), randn(9, 64, dtype=FP32, seed=2)
    expected = torch.autograd.grad(isonorm.rms_norm(x.requires_grad_(), weight.requires_grad_()), (x, weight), dy)
    for placement, function in [
        (Shard(0), isonorm.rms_norm),
        (Shard(1), isonorm.rms_norm),
        (Shard(0), run_compiled_norm),
    ]:
        leaves = [
            distribute_tensor(t.detach(), mesh_1d, [p]).requires_grad_()
            for t, p in ((x, placement), (weight, Replicate()))
        ]
        y = function(*leaves)
        dx, d_weight = map(gather, torch.autograd.grad(y, leaves, distribute_tensor(dy, mesh_1d, y.placements)))
        assert_bitwise_equal(dx, expected[0])
        torch.testing.assert_close(d_weight, expected[1])
    y = isonorm.rms_norm(distribute_tensor(x.detach(), mesh_1d, [Shard(0)]), weight)
    torch.testing.assert_close(
        torch.autograd.grad(y, weight, distribute_tensor(dy, mesh_1d, [Shard(0)]))[0], expected[1]
    )


def check_attention_gradients(_, mesh_2d):
    shapes = (2, 4, 5, 64), (2, 2, 9, 64), (2, 2, 9, 64), (4,), (2, 4, 5, 64)
    tensors = [randn(*shape, dtype=FP32, seed=seed) for seed, shape in enumerate(shapes)]

    def compute_gradients(q, k, v, sinks, d_out):
        leaves = [tensor.requires_grad_() for tensor in (q, k, v, sinks)]
        return torch.autograd.grad(isonorm.attention(q, k, v, causal=True, sinks=sinks), leaves, d_out)

    placements = [[Replicate()] * 2 if tensor.ndim == 1 else [Shard(0), Shard(1)] for tensor in tensors]
    sharded = [distribute_tensor(tensor, mesh_2d, each) for tensor, each in zip(tensors, placements, strict=True)]
    actual, expected = tuple(map(gather, compute_gradients(*sharded))), compute_gradients(*tensors)
    assert_bitwise_equal(actual[:3], expected[:3])
    torch.testing.assert_close(actual[3], expected[3])  # the ranks add their sequences' sums


def run_compiled_norm(x, weight):
    return torch.compile(isonorm.rms_norm, fullgraph=True, backend="aot_eager")(x, weight)


def run_rank(rank, store_directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store_directory}/store", rank=rank, world_size=RANKS)
    meshes = init_device_mesh("cpu", (RANKS,)), init_device_mesh("cpu", (2, 2))
    for check in (check_row_operations, check_quantization, check_heads_and_gemm, check_gradients):
        check(*meshes)
    check_attention_gradients(*meshes)
    dist.destroy_process_group()


def test_sharded_calls_match_a_single_device(tmp_path):
    # Fill the disk cache, so that the ranks do not all compile the same kernels.
    x = randn(2, 2, 4, 64, dtype=FP32)
    isonorm.attention(isonorm.linear(x, x[0, 0]), x[..., :4], x, causal=True)
    isonorm.rms_norm(isonorm.rotary(x, Rope(x, x, per_column=True)), quant=FP8())
    isonorm.rms_norm(x.requires_grad_()).sum().backward()
    isonorm.attention(x, x, x, causal=True).sum().backward()
    torch.multiprocessing.spawn(run_rank, (tmp_path,), RANKS)  # a process that ran autograd cannot be forked
