"""The log-probability kernels compile for every supported architecture, and their launches match their signatures."""

import re

import pytest
import torch

from isonorm.backends.gpu.compiler import compile_kernel
from isonorm.ops.sampling.gpu.config import make_launches
from isonorm.ops.sampling.gpu.launch import prepare_launch
from isonorm.runtime.workspace import bind_workspaces
from support.compilation import HOPPER, TARGETS, get_arch_name, get_stack_bytes
from support.launches import CPU, get_addresses
from support.logprobs_cases import build_logprobs_problem
from support.tensors import BF16, FP16, FP32


def build_problems(logits, temperature=1.0):
    """Forward and backward, of `token_logprobs` and then of `log_softmax`."""
    token_ids = logits.new_empty(logits.shape[:-1], dtype=torch.int64)
    return [
        build_logprobs_problem(logits, ids, temperature, dy)
        for ids, out_shape in ((token_ids, token_ids.shape), (None, logits.shape))
        for dy in (None, logits.new_empty(out_shape, dtype=FP32))
    ]


def make_specs(logits, target, temperature=1.0):
    problems = build_problems(logits, temperature)
    return [launch.spec for _, problem in problems for launch in make_launches(problem, target)]


@pytest.mark.parametrize("target", TARGETS, ids=get_arch_name)
def test_kernels_compile_for_every_target(target):
    logits, temperatures = torch.empty(2, 1001, dtype=FP16, device="meta"), torch.empty(2, device="meta")
    for spec in make_specs(logits, target, temperatures):
        kernel = compile_kernel(spec, target)
        # The hardware's approximate exponential and logarithm are not portable.
        assert not re.search(r"ex2\.|lg2\.|v_exp_|v_log_", kernel.asm.get("ptx") or kernel.asm["amdgcn"])


@pytest.mark.parametrize(("vocab_size", "dtype"), [(151936, BF16), (50257, BF16), (50257, FP32)])
def test_hopper_kernels_are_vectorized_and_do_not_spill(vocab_size, dtype, tmp_path):
    for spec in make_specs(torch.empty(2, vocab_size, dtype=dtype, device="meta"), HOPPER):
        kernel = compile_kernel(spec, HOPPER)
        ptx = kernel.asm["ptx"]
        assert get_stack_bytes(kernel, tmp_path) == 0
        assert ptx.index("griddepcontrol.wait") < ptx.index("ld.global")
        if spec.kernel.__name__ == "reduce_segments":
            assert ptx.count("ld.global.v4.b32") >= 15
            assert "convert_layout" not in kernel.asm["ttgir"]
        elif spec.kernel.__name__ == "write_blocks":
            assert re.search(r"ld\.global\.v[24]\.b32", ptx)
            assert re.search(r"st\.global\.v[24]\.b32", ptx)


@pytest.mark.parametrize(("vocab_size", "column_stride"), [(1, 1), (2**20, 3)])
def test_extreme_vocabularies_compile(vocab_size, column_stride, tmp_path):
    logits = torch.empty(2, 3, vocab_size * column_stride, dtype=BF16, device="meta")[..., ::column_stride]
    for spec in make_specs(logits, HOPPER):
        assert get_stack_bytes(compile_kernel(spec, HOPPER), tmp_path) == 0


@pytest.mark.parametrize("vocab_size", [32000, 50257])
def test_row_count_selects_no_other_kernel(vocab_size):
    shifted_logits = [
        torch.empty(batch, length, vocab_size, dtype=BF16, device="meta")[:, :-1]
        for batch, length in [(1, 2), (1, 9), (2, 2), (3, 17), (16, 4097)]
    ]
    assert len({tuple(make_specs(logits, HOPPER)) for logits in shifted_logits}) == 1


@pytest.mark.parametrize("columns", [slice(None), slice(1, None), slice(None, None, 2), slice(1)])
def test_launch_arguments_match_signatures(launched, columns):
    for operands, problem in build_problems(torch.empty(2, 3, 5000, dtype=BF16)[..., columns], torch.ones(2, 1)):
        bind_workspaces(prepare_launch(problem, CPU), operands._fields, CPU)(get_addresses(operands))
    reduction = ["reduce_segments", "merge_segments"]
    assert launched == [*reduction, "write_blocks"] * 3
