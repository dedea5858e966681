"""Attention's backward kernels compile for every supported architecture, and their launches match their signatures."""

import re

import pytest
import torch

from isonorm.backends.gpu.compiler import compile_kernel
from isonorm.ops.attention.gpu import backward_launch
from support.attention_gradients import build_backward_problem
from support.compilation import HOPPER, TARGETS, assert_shared_memory_fits, get_arch_name, get_stack_bytes
from support.launches import CPU, run_launch
from support.tensors import BF16, E4M3, FP16, FP32


def make_empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def build_dense_problem(dtype, head_dim, batch=2, query_count=9, key_count=100, names=None, **options):
    q, k = (
        make_empty(batch, 8, query_count, head_dim, dtype=dtype),
        make_empty(batch, 2, key_count, head_dim, dtype=dtype),
    )
    return build_backward_problem(q, k, k, q, names, **{"causal": True} | options)


def build_packed_problem(cache_dtype=BF16, cache_shape=(100,), names=None, **options):
    q, k = make_empty(9, 6, 128, dtype=BF16), make_empty(*cache_shape, 2, 128, dtype=cache_dtype)
    indices = {"cu_seqlens_q": make_empty(3), "cu_seqlens_k": make_empty(3), "seqused_k": make_empty(2)}
    return build_backward_problem(q, k, k, q, names, causal=True, **indices, **options)


def make_specs(call, target):
    return [launch.spec for launch in backward_launch.make_launches(call[1], target)]


CALLS = {
    "per query": lambda: build_dense_problem(
        FP16, 200, causal=False, softcap=5.0, key_start=make_empty(2, 9), key_end=make_empty(2, 9), origin=make_empty(2)
    ),
    "packed": lambda: build_packed_problem(window=7),
    "paged fp8": lambda: build_packed_problem(E4M3, (5, 16), ["q"], block_table=make_empty(2, 3), v_scale=2.0),
    "only sinks": lambda: build_dense_problem(BF16, 1, names=["sinks"], sinks=make_empty(8, dtype=BF16)),
}


@pytest.mark.parametrize("target", TARGETS, ids=get_arch_name)
@pytest.mark.parametrize(("dtype", "head_dim"), [(FP16, 128), (BF16, 512), (FP32, 512)])
def test_kernels_compile_for_every_target(target, dtype, head_dim):
    for spec in make_specs(build_dense_problem(dtype, head_dim, window=5, key_start=make_empty(2)), target):
        kernel = compile_kernel(spec, target)
        assert_shared_memory_fits(kernel, target)
        assert not re.search(r"tf32|xf32|\batom\.|\bred\.|_atomic_", kernel.asm.get("ptx") or kernel.asm["amdgcn"])
        if target == HOPPER:
            assert kernel.asm["ptx"].index("griddepcontrol.wait") < kernel.asm["ptx"].index("ld.global")


@pytest.mark.parametrize("name", CALLS)
def test_options_compile_for_hopper(name):
    for spec in make_specs(CALLS[name](), HOPPER):
        assert_shared_memory_fits(compile_kernel(spec, HOPPER), HOPPER)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_hopper_kernels_use_wgmma_and_asynchronous_copies(head_dim, tmp_path):
    for spec in make_specs(build_dense_problem(BF16, head_dim), HOPPER):
        kernel = compile_kernel(spec, HOPPER)
        assert_shared_memory_fits(kernel, HOPPER)
        assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", kernel.asm["ptx"])
        assert get_stack_bytes(kernel, tmp_path) <= 32  # a few values that only the epilogue reads
        # ptxas waits after every wgmma instruction if it cannot prove that the accumulators are left alone.
        assert kernel.asm["sass"].count("WARPGROUP.DEPBAR") <= 4 < kernel.asm["sass"].count("HGMMA")


def test_no_length_is_compiled_in():
    sizes = [(1, 1, 1), (2, 1, 17), (3, 16, 16), (1, 700, 1000)]
    assert len({spec for size in sizes for spec in make_specs(build_dense_problem(FP16, 64, *size), HOPPER)}) == 2


@pytest.mark.parametrize(
    ("name", "key_launch_count"), [("per query", 2), ("packed", 1), ("paged fp8", 0), ("only sinks", 0)]
)
def test_launch_arguments_match_the_signatures(launched, name, key_launch_count):
    operands, problem = CALLS[name]()
    operands = operands._make(None if tensor is None else torch.empty_like(tensor, device=CPU) for tensor in operands)
    run_launch(backward_launch.prepare_launch(problem, CPU), operands)
    assert launched == ["query_gradient_kernel"] + ["key_value_gradient_kernel"] * key_launch_count
