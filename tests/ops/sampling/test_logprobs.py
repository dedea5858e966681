"""The values of `log_softmax`, `token_logprobs` and their gradients."""

import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import isonorm
from support import logprobs_spec
from support.assertions import assert_bitwise_equal
from support.logprobs_cases import make_edge_case_logits, make_token_ids, run_forward_backward
from support.tensors import BF16, DTYPES, FP16, FP32, draw_strided_view, randn

UNIT_ROUNDOFF = 2.0**-24


def run_both_functions(logits, dy, token_ids, temperature=1.0):
    """The results and gradients of `log_softmax` and `token_logprobs`. The second reads the first columns of `dy`."""
    token_dy = dy[..., :1].expand(token_ids.shape)
    return (
        *run_forward_backward(isonorm.log_softmax, logits, dy, temperature=temperature),
        *run_forward_backward(isonorm.token_logprobs, logits, token_dy, token_ids, temperature=temperature),
    )


def run_spec(logits, dy, token_ids, temperature=1.0):
    """As `run_both_functions`."""
    return (
        logprobs_spec.log_softmax(logits, temperature),
        logprobs_spec.compute_logit_gradients(logits, dy, None, temperature),
        logprobs_spec.token_logprobs(logits, token_ids, temperature),
        logprobs_spec.compute_logit_gradients(logits, dy[..., :1].expand(token_ids.shape), token_ids, temperature),
    )


def compute_exact_logprobs(logits, temperature=1.0):
    """In float64, with `log1p`: `torch.log_softmax` loses a log-probability near zero."""
    logits = logits.cpu().double()
    max_logit, max_index = logits.max(-1, keepdim=True)
    scores = (logits - max_logit) / torch.tensor(temperature).double()
    return scores - scores.exp().scatter(-1, max_index, 0).sum(-1, keepdim=True).log1p()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab_size", [1, 2, 255, 4096, 4097, 12289])
def test_edge_cases_match_spec(device, vocab_size, dtype):
    logits = make_edge_case_logits(vocab_size, dtype)
    inputs = logits, randn(*logits.shape, dtype=FP32, seed=1), make_token_ids((10,), vocab_size)
    assert_bitwise_equal(run_both_functions(*(t.to(device) for t in inputs), 0.7), run_spec(*inputs, 0.7))


@pytest.mark.parametrize("vocab_size", [300001, 2**20])
def test_large_vocabulary_matches_spec(device, vocab_size):
    logits, token_ids = randn(1, vocab_size) * 3, torch.tensor([[vocab_size - 1, 5]])
    inputs = logits, randn(1, vocab_size, dtype=FP32, seed=1), token_ids
    assert_bitwise_equal(run_both_functions(*(t.to(device) for t in inputs)), run_spec(*inputs))


@given(data=st.data())
def test_any_rank_and_strides_match_spec(device, data):
    row_shape = data.draw(st.sampled_from([(), (3,), (2, 3), (2, 1, 2)]))
    vocab_size = data.draw(st.sampled_from([72, 4101]))
    logits, dy = randn(*row_shape, vocab_size) * 3, randn(*row_shape, vocab_size, dtype=FP32, seed=1)
    token_ids = make_token_ids(row_shape, vocab_size, torch.int32).roll(1)
    inputs = logits, dy, token_ids, randn(*row_shape, 1, dtype=FP32, seed=2).exp()
    views = [draw_strided_view(data.draw, tensor, device) for tensor in inputs[:2]]
    others = [tensor.to(device).repeat_interleave(2, -1)[..., ::2] for tensor in inputs[2:]]
    assert_bitwise_equal(run_both_functions(*views, *others), run_spec(*inputs))


def make_integer_pattern(row_count, vocab_size, multiplier):
    """Values from -16 to 16 that depend on no random number generator."""
    index = torch.arange(row_count * vocab_size).view(row_count, vocab_size)
    return (index * index % 1000003 * multiplier % 65521 - 32760) / 2048


@pytest.mark.parametrize(
    ("vocab_size", "dtype", "digest"),
    [(1000, FP32, "6e0395896adf1953"), (50257, FP16, "b39d86277733a7f2"), (151936, BF16, "f6dd994bd398794c")],
)
def test_recorded_digests(device, vocab_size, dtype, digest):
    """The digests were recorded from the spec."""
    results = run_both_functions(*(tensor.to(device) for tensor in make_digest_inputs(vocab_size, dtype)))
    assert compute_digest(results) == digest


def make_digest_inputs(vocab_size, dtype):
    logits, dy = make_integer_pattern(3, vocab_size, 7919).to(dtype), make_integer_pattern(3, vocab_size, 104729) + 1
    logits[1, 17], logits[2, ::3] = 40, -torch.inf
    return logits, dy, torch.tensor([[1, 999], [17, -100], [4, 4]]), torch.tensor([1.0, 0.6, 1.7])


def compute_digest(results):
    return hashlib.sha256(b"".join(t.cpu().view(torch.uint8).numpy().tobytes() for t in results)).hexdigest()[:16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("temperature", [1.0, 0.7, 4.0, 1e-30, 1e30])
def test_logprobs_are_accurate(device, dtype, temperature):
    logits = make_edge_case_logits(50257, dtype)
    actual = isonorm.log_softmax(logits.to(device), temperature=temperature).cpu()
    exact = compute_exact_logprobs(logits, temperature)
    # A log-probability of -p, for small p, is a sum of exponentials whose arguments near ln(p) are rounded.
    tolerance = (6 + 3 * exact.abs().clamp(1e-45, 1).log().abs()) * UNIT_ROUNDOFF * exact.abs() + 2.0**-140
    assert (((actual - exact).abs() <= tolerance) | (actual == exact.float())).all()


def test_bfloat16_log_softmax_of_pytorch_is_inaccurate(device):
    """The control: it moves an importance ratio by more than 5%, and rounds a log-probability near zero to zero."""
    logits = (randn(2, 151936) * 3).to(device)
    logits[1, 0] = 45
    exact = compute_exact_logprobs(logits)
    assert (logits.log_softmax(-1).cpu() - exact)[0].expm1().abs().max() > 0.05
    assert (isonorm.log_softmax(logits).cpu() - exact)[0].expm1().abs().max() < 2e-6
    assert logits.float().log_softmax(-1)[1, 0] == 0
    assert isonorm.log_softmax(logits)[1, 0].item() == pytest.approx(exact[1, 0].item(), rel=2e-6, abs=0)


def test_only_unmasked_token_has_logprob_zero(device):
    logits = torch.full((2, 9000), -torch.inf, device=device)
    logits[:, 5000] = torch.tensor([3.0, -3e38])
    assert_bitwise_equal(isonorm.log_softmax(logits), logits.where(logits.isinf(), 0))


def test_gradients_are_accurate(device):
    logits, dy = make_edge_case_logits(9001, FP32), randn(10, 9001, dtype=FP32, seed=1)
    probabilities = compute_exact_logprobs(logits, 0.7).exp()
    _, actual = run_forward_backward(isonorm.log_softmax, logits.to(device), dy.to(device), temperature=0.7)
    exact = (dy - probabilities * dy.double().sum(-1, keepdim=True)) / 0.7
    scale = (dy.abs() + probabilities * dy.abs().sum(-1, keepdim=True)) / 0.7
    assert ((actual.cpu() - exact).abs() <= 8 * UNIT_ROUNDOFF * scale).all()


def test_token_gradients_have_relative_accuracy(device):
    """Also at a dominant token, where `1 - softmax` would cancel."""
    logits, token_ids = make_edge_case_logits(9001, FP32), torch.full((10,), 4500)
    logprobs = compute_exact_logprobs(logits)
    exact = -logprobs.exp()
    exact[:, 4500] = -logprobs[:, 4500].expm1()
    dy = torch.ones(10, device=device)
    _, actual = run_forward_backward(isonorm.token_logprobs, logits.to(device), dy, token_ids.to(device))
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=5e-6, atol=1e-44)


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_token_logprobs_equals_log_softmax_and_gather(device, id_dtype):
    logits, dy = (randn(2, 3, 5001) * 3).to(device), randn(2, 3, dtype=FP32, device=device)
    token_ids = torch.tensor([[0, 4095, 4096], [5000, 7, 7]], device=device)
    assert_bitwise_equal(
        run_forward_backward(isonorm.token_logprobs, logits, dy, token_ids.to(id_dtype)),
        run_forward_backward(lambda x: isonorm.log_softmax(x).gather(-1, token_ids[..., None])[..., 0], logits, dy),
    )


def test_ids_outside_the_vocabulary_have_no_gradient(device):
    logits = randn(4, 300, device=device)
    logits[0] = torch.nan  # as in a padding position
    token_ids = torch.tensor([-100, -1, 300, 2**32 + 5], device=device)
    logprobs, gradient = run_forward_backward(isonorm.token_logprobs, logits, torch.ones(4, device=device), token_ids)
    assert_bitwise_equal(logprobs, torch.tensor([0, torch.nan, torch.nan, torch.nan]))
    assert_bitwise_equal(gradient, torch.zeros_like(logits))


@pytest.mark.parametrize("vocab_size", [70, 4100])
def test_invalid_rows_are_nan_and_affect_no_other(device, vocab_size):
    logits, dy = randn(9, vocab_size, device=device), randn(9, vocab_size, dtype=FP32, device=device, seed=1)
    logits[0, 3], logits[1, -3], logits[2], logits[3, -4:] = torch.nan, torch.inf, -torch.inf, torch.nan
    temperature = torch.tensor([1, 1, 1, 1, 0, -1, torch.inf, torch.nan, 0.7], device=device)
    token_ids = torch.ones(9, 1, dtype=torch.int64, device=device)
    results = run_both_functions(logits, dy, token_ids, temperature)
    assert all(result[:8].isnan().all() for result in results)
    assert_bitwise_equal(tuple(t[8:] for t in results), run_both_functions(logits[8:], dy[8:], token_ids[8:], 0.7))


@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (2, 3), (2, 3, 1), (2, 1, 1)])
def test_temperature_broadcasts_over_rows(device, shape):
    logits, temperature = randn(2, 3, 70, device=device), randn(*shape, dtype=FP16, device=device).exp()
    per_row = (temperature[..., 0] if len(shape) == 3 else temperature).expand(2, 3).flatten().tolist()
    expected = [isonorm.log_softmax(row, temperature=t) for row, t in zip(logits.flatten(0, 1), per_row, strict=True)]
    assert_bitwise_equal(isonorm.log_softmax(logits, temperature=temperature), torch.stack(expected).view(2, 3, 70))


def test_rows_are_batch_invariant(device):
    logits, dy = randn(33, 50257, device=device) * 3, randn(33, 50257, dtype=FP32, device=device, seed=1)
    inputs = logits, dy, make_token_ids((33,), 50257).to(device)
    whole = run_both_functions(*inputs)
    for rows in (slice(1, 2), slice(2, 5), slice(7, 23)):
        assert_bitwise_equal(run_both_functions(*(t[rows] for t in inputs)), tuple(t[rows] for t in whole))


@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_thread_count_changes_no_bit(thread_count):
    """Each thread count gets its own row stride, and so its own plan, which splits the rows differently."""
    inputs = randn(3, 70001) * 3, randn(3, 70001, dtype=FP32, seed=1), make_token_ids((3,), 70001)
    padded_logits = torch.nn.functional.pad(inputs[0], (0, thread_count))[:, :70001]
    previous_count = torch.get_num_threads()
    try:
        torch.set_num_threads(thread_count)
        assert_bitwise_equal(run_both_functions(padded_logits, *inputs[1:]), run_spec(*inputs))
    finally:
        torch.set_num_threads(previous_count)


def test_offsets_beyond_32_bits(device):
    """Only the pages of the two rows are touched."""
    row_stride = 2**31 + 3
    values, token_ids = randn(2, 4100, device=device), torch.tensor([[1], [4099]], device=device)
    logits = torch.empty(row_stride + 4100, dtype=BF16, device=device).as_strided((2, 4100), (row_stride, 1))
    dy = randn(2, 4100, dtype=FP32, device=device, seed=1)
    assert_bitwise_equal(run_both_functions(logits.copy_(values), dy, token_ids), run_spec(values, dy, token_ids))
