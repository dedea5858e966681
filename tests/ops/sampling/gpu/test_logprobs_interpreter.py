"""The log-probability kernels in Triton's interpreter, which is exact for float32 and float16."""

import pytest
import torch

from support import logprobs_spec
from support.assertions import assert_bitwise_equal
from support.interpreter import INTERPRETER_TARGET
from support.logprobs_cases import build_logprobs_problem, make_edge_case_logits, make_token_ids
from support.tensors import FP16, FP32, randn


def interpret_call(*arguments):
    from isonorm.ops.sampling.gpu.config import make_launches

    operands, problem = build_logprobs_problem(*arguments)
    for name, workspace in problem.workspaces.items():
        operands = operands._replace(**{name: torch.full((workspace.size,), torch.nan)})
    operands.out.fill_(7)
    for spec, grid, launch_arguments in make_launches(problem, INTERPRETER_TARGET):
        spec.kernel[(grid,)](operands, *launch_arguments)
    return operands


def interpret_forward_backward(logits, token_ids, temperature, dy):
    forward = interpret_call(logits, token_ids, temperature)
    return forward.out, interpret_call(logits, token_ids, temperature, dy, forward.statistics).out


def assert_matches_spec(pool, logits, temperature=1.0):
    token_ids = make_token_ids(logits.shape[:-1], logits.shape[-1])
    for ids, expected in (
        (None, logprobs_spec.log_softmax(logits, temperature)),
        (token_ids, logprobs_spec.token_logprobs(logits, token_ids, temperature)),
    ):
        dy = randn(*expected.shape, dtype=FP32, seed=1)
        assert_bitwise_equal(
            pool.submit(interpret_forward_backward, logits, ids, temperature, dy).result(),
            (expected, logprobs_spec.compute_logit_gradients(logits, dy, ids, temperature)),
        )


@pytest.mark.parametrize(("vocab_size", "dtype"), [(1, FP16), (255, FP32), (4104, FP32), (8191, FP16)])
def test_edge_cases_match_spec(pool, vocab_size, dtype):
    """An odd vocabulary gives the rows every misalignment."""
    assert_matches_spec(pool, make_edge_case_logits(vocab_size, dtype), 0.7)


def test_many_segments_match_spec(pool):
    assert_matches_spec(pool, randn(2, 21001, dtype=FP16) * 3)


@pytest.mark.parametrize("layout", ["shifted", "offset", "transposed"])
def test_strided_logits_match_spec(pool, layout):
    logits = {
        "shifted": randn(2, 3, 4099, dtype=FP16)[:, :-1],
        "offset": randn(2, 2, 4104, dtype=FP16)[..., 3:4099],
        "transposed": randn(300, 2, 2, dtype=FP16).permute(2, 1, 0),
    }[layout]
    assert_matches_spec(pool, logits, torch.tensor([[0.5], [1.3]]))


def test_nonfinite_rows_match_spec(pool):
    logits = randn(6, 4100, dtype=FP16)
    logits[0, 3], logits[1, 4097], logits[2], logits[3, 4096:] = torch.nan, torch.inf, -torch.inf, torch.nan
    assert_matches_spec(pool, logits, torch.tensor([1, 1, 1, 1, 0, 2.0]))
