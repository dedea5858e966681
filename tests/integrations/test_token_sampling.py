import pytest
import torch

from isonorm.integrations import sampling

PROBABILITIES = torch.tensor([[0.1, 0.4, 0.0, 0.2, 0.2, 0.1]])


def test_uniforms_are_the_splitmix64_sequence():
    """Seed 0 hashes to the state 0, whose first outputs are published test values."""
    uniforms = sampling.compute_uniforms(torch.zeros(2, dtype=torch.int64), torch.arange(2))
    assert uniforms.tolist() == [(bits >> 11) / 2**53 for bits in (0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4)]


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_frequencies_match_the_probabilities(varying):
    counter = torch.arange(40_000)
    seeds, positions = (counter - 9, counter * 0) if varying == "seed" else (counter * 0 + 5, counter)
    weights = sampling.compute_weights(PROBABILITIES.log().expand(len(counter), -1))
    token_ids = sampling.sample_tokens(weights, sampling.compute_uniforms(seeds, positions))
    torch.testing.assert_close(token_ids.bincount()[None] / len(counter), PROBABILITIES, rtol=0.05, atol=0)


def test_extreme_uniforms_select_no_masked_token():
    uniforms = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    weights = sampling.compute_weights(torch.tensor([[0, 0.5, 0.5, 0]] * 2).log())
    assert sampling.sample_tokens(weights, uniforms).tolist() == [1, 2]


def test_nan_row_gives_a_valid_token_id():
    weights = sampling.compute_weights(torch.full((1, 4), torch.nan))
    assert sampling.sample_tokens(weights, torch.tensor([0.5], dtype=torch.float64)).item() in range(4)


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p", "expected_ids"),
    [(2**30, 1.0, 0.0, [0, 1, 3, 4, 5]), (2, 1.0, 0.0, [1, 3]), (6, 0.7, 0.0, [1, 3, 4]), (6, 1.0, 0.6, [1])],
)
def test_truncation(top_k, top_p, min_p, expected_ids):
    weights = sampling.compute_weights(PROBABILITIES.log())
    truncated = sampling.truncate_weights(weights, *(torch.tensor([limit]) for limit in (top_k, top_p, min_p)))
    assert truncated[0].nonzero()[:, 0].tolist() == expected_ids
    assert torch.equal(truncated[0, expected_ids], weights[0, expected_ids])


def test_weights_are_batch_invariant():
    logprobs = -10 * torch.rand(9, 1001, generator=torch.Generator().manual_seed(0))
    assert torch.equal(sampling.compute_weights(logprobs), torch.stack([*map(sampling.compute_weights, logprobs)]))


@pytest.mark.parametrize("k", [0, 1, 5, 300])
def test_top_k_breaks_ties_by_index(k):
    x = torch.randint(20, (4, 300), generator=torch.Generator().manual_seed(0)).log()
    expected = x.sort(dim=-1, descending=True, stable=True)
    values, indices = sampling.select_top_k(x, k)
    assert torch.equal(values, expected.values[:, :k])
    assert torch.equal(indices, expected.indices[:, :k])
    assert k < 5 or not torch.equal(x.topk(k).indices, indices)
