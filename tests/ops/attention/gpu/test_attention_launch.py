"""Attention's launch arguments match its kernels' signatures, and no size selects another kernel."""

import pytest
import torch

from isonorm.ops.attention.gpu import launch as attention_launch
from support.attention_cases import SM_COUNT, build_attention_problem, build_paged_problem, make_attention_specs
from support.compilation import HOPPER
from support.launches import CPU, run_launch
from support.tensors import FP16, FP32


@pytest.mark.parametrize(
    ("query_count", "key_count", "is_split"), [(1, 512, False), (1, 1025, True), (2, 7311, True), (10, 7311, False)]
)
@pytest.mark.parametrize(
    ("dtype", "head_dim", "row_stride"), [(FP16, 128, 128), (FP16, 256, 256), (FP16, 72, 76), (FP32, 1, 1)]
)
@pytest.mark.parametrize("options", [{}, {"window": 9, "softcap": 50, "key_end": torch.ones(2, dtype=torch.int32)}])
def test_dense_launches(launched, query_count, key_count, is_split, dtype, head_dim, row_stride, options):
    q = torch.empty(2, query_count, 28, head_dim, dtype=dtype).transpose(1, 2)
    k = torch.empty(2, 4, key_count, row_stride, dtype=dtype)[..., :head_dim]
    operands, problem = build_attention_problem(q, k, k, True, **options)
    # With no split, the kernel does not read `partials`, and gets a null pointer that the mock would refuse.
    run_launch(attention_launch.prepare_launch(problem, CPU), operands._replace(partials=torch.empty(4)))
    assert launched[0].endswith("attention_kernel")
    assert launched[1:] == (["merge_segments"] if is_split else [])


def test_paged_launches(launched):
    operands, problem = build_paged_problem(FP16, 128, sinks=torch.ones(32), keeps_lse=True)
    run_launch(attention_launch.prepare_launch(problem, CPU), operands)
    assert launched[1:] == ["merge_segments"]


def test_lengths_are_not_compiled_in():
    lengths = [(1, 1), (1, 17), (16, 16), (7, 1000)]
    assert len({make_attention_specs(HOPPER, FP16, 64, *pair) for pair in lengths}) == 1
    problems = [build_paged_problem(FP16, 128, *sizes)[1] for sizes in [(1, 1, 1), (3, 200, 9), (64, 64, 4096)]]
    assert len({attention_launch.make_launches(problem, HOPPER, SM_COUNT).specs for problem in problems}) == 1


@pytest.mark.parametrize(("sequence_count", "token_count"), [(1, 1), (256, 256), (256, 8192)])
def test_workspace_is_a_small_fraction_of_the_cache(sequence_count, token_count):
    operands, problem = build_paged_problem(
        FP16, 128, sequence_count, token_count, 8192, page_count=2**16, device="meta"
    )
    workspace_bytes = 4 * sum(attention_launch.make_launches(problem, HOPPER, SM_COUNT).workspace_sizes.values())
    assert 0 < workspace_bytes < 0.05 * (operands.k.nbytes + operands.v.nbytes)
