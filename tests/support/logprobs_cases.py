"""Inputs for the tests of `log_softmax` and `token_logprobs`, and their calls as the backends receive them."""

import torch

from isonorm.ops.sampling.problem import LogprobsOperands, make_logprobs_problem
from support.tensors import FP32, randn


def make_edge_case_logits(vocab_size, dtype):
    """Ten rows with finite maxima."""
    logits, limits = randn(10, vocab_size, dtype=FP32) * 4, torch.finfo(dtype)
    logits[1, vocab_size // 2] = 60  # a dominant token
    logits[2, : vocab_size - 1] = -torch.inf  # one unmasked token
    logits[3, 1 : vocab_size * 7 // 8] = -torch.inf  # whole masked segments
    logits[4] = 7  # every logit is a maximum
    logits[5] = logits[5].round().clamp(max=3)  # ties, within and between segments
    logits[6] = (logits[6] / 8).clamp(-1, 1) * limits.max  # differences overflow
    logits[7] = logits[7].round() * limits.smallest_normal * limits.eps  # subnormals, and zeros of both signs
    logits[8] = -logits[8].abs().round()  # a maximum of -0
    logits[9] += 30000  # a large common offset
    return logits.to(dtype)


def make_token_ids(row_shape, vocab_size, dtype=torch.int64):
    """Six per row: the first, middle and last columns, a repeat, and two out of range. Row 0 has no valid id."""
    token_ids = torch.tensor([0, vocab_size // 2, -100, vocab_size - 1, vocab_size, vocab_size // 2], dtype=dtype)
    token_ids = token_ids.repeat(*row_shape, 1)
    token_ids.view(-1, 6)[0] = torch.tensor([-100, -1, vocab_size, torch.iinfo(dtype).max, torch.iinfo(dtype).min, -99])
    return token_ids


def run_forward_backward(function, logits, dy, *arguments, **options):
    """The result, and the gradient of the logits."""
    logits = logits.detach().requires_grad_()
    result = function(logits, *arguments, **options)
    return result.detach(), *torch.autograd.grad(result, logits, dy)


def build_logprobs_problem(logits, token_ids=None, temperature=1.0, dy=None, statistics=None):
    """The operands with their outputs, and the problem. With `dy`, that of the backward pass."""
    temperature, temperatures = (1.0, temperature) if torch.is_tensor(temperature) else (temperature, None)
    if statistics is None:
        statistics = logits.new_empty((*logits.shape[:-1], 2), dtype=FP32)
    if dy is None:
        out = logits.new_empty((logits if token_ids is None else token_ids).shape, dtype=FP32)
        operands = LogprobsOperands(logits, token_ids, temperatures, None, None, out, statistics, None)
    else:
        out = logits.new_empty(logits.shape)
        operands = LogprobsOperands(logits, token_ids, temperatures, dy, statistics, out, None, None)
    alignment = 16 if (logits if dy is None else dy).data_ptr() % 16 == 0 else 2
    return operands, make_logprobs_problem(temperature, operands, alignment)
