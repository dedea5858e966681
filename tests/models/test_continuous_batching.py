"""`generate_batch` gives each request the tokens and log-probabilities that `generate` gives it alone."""

import pytest
import torch
from generation import load_small_model, make_token_ids, pad_prompts
from transformers import ContinuousBatchingConfig, GenerationConfig

import isonorm
from isonorm.models.continuous_batching import SEGMENT_PERIOD

NEW_TOKENS = 5


def make_prompts(lengths):
    prompts = [make_token_ids(length).tolist() for length in lengths]
    return [*prompts, [*prompts[0][:40], 5, 6]]  # it shares cached pages with the first


@torch.no_grad()
def generate_alone(model, prompts):
    results, options = [], {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    for prompt in prompts:
        input_ids = torch.tensor([prompt], device=model.device)
        output = model.generate(input_ids, max_new_tokens=NEW_TOKENS, eos_token_id=-1, pad_token_id=0, **options)
        tokens = output.sequences[0, -NEW_TOKENS:]
        results.append((tokens.tolist(), isonorm.token_logprobs(torch.cat(output.logits), tokens).tolist()))
    return results


def generate_in_batches(model, prompts, persistent_manager=False, **options):
    options = {"page_size": 16, "num_blocks": 256, "max_batch_tokens": 96, "return_logprobs": True} | options
    generation_config = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    outputs = model.generate_batch(
        prompts, generation_config, ContinuousBatchingConfig(**options), persistent_manager=persistent_manager
    ).values()
    assert [output.error for output in outputs] == [None] * len(prompts)
    return [(output.generated_tokens, output.logprobs) for output in outputs]


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "gemma4_text"])
def test_each_request_gets_its_tokens_and_logprobs_alone(tmp_path, device, family):
    changes = {"num_kv_shared_layers": 0}  # transformers' paged cache cannot share keys between layers
    model, prompts = load_small_model(tmp_path, family, **changes).to(device), make_prompts((600, 3, 77, 1))
    assert generate_in_batches(model, prompts) != generate_alone(model, prompts)
    isonorm.patch(model)
    assert generate_in_batches(model, prompts) == generate_alone(model, prompts)
    assert model.config._attn_implementation == "isonorm"


def test_a_sliding_window_past_the_segment_period(tmp_path, device):
    isonorm.patch(model := load_small_model(tmp_path, "mistral", num_hidden_layers=1).to(device))
    prompts = make_prompts((SEGMENT_PERIOD + 37, 50))
    assert generate_in_batches(model, prompts, max_batch_tokens=500) == generate_alone(model, prompts)


def test_the_segment_period_is_a_multiple_of_each_segment_length():
    from isonorm.ops.attention.cpu import addressing
    from isonorm.ops.attention.gpu import config

    assert SEGMENT_PERIOD % addressing.SEGMENT == SEGMENT_PERIOD % (2 * config.SEGMENT) == 0


def test_a_persistent_manager_is_reused(tmp_path):
    isonorm.patch(model := load_small_model(tmp_path))
    prompts = make_prompts((50, 3))
    expected = generate_alone(model, prompts)
    for _ in range(2):
        assert generate_in_batches(model, prompts, persistent_manager=True) == expected
    model.destroy_cached_continuous_batching_manager()


def test_only_norms_keeps_the_models_own_attention(tmp_path):
    isonorm.patch(model := load_small_model(tmp_path), only_norms=True)
    prompts = make_prompts((50, 3))
    actual, expected = generate_in_batches(model, prompts), generate_alone(model, prompts)
    assert [tokens for tokens, _ in actual] == [tokens for tokens, _ in expected]


def test_paged_generate_refuses_the_padding_that_it_would_ignore(tmp_path):
    isonorm.patch(model := load_small_model(tmp_path))
    with pytest.raises(NotImplementedError, match="attention_mask must be all ones"):
        model.generate(**pad_prompts([make_token_ids(3), make_token_ids(5)]), cache_implementation="paged")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_cuda_graphs_give_the_same_tokens_and_logprobs(tmp_path, family):
    isonorm.patch(model := load_small_model(tmp_path, family).cuda())
    prompts = make_prompts((600, 3, 77, 1))
    assert generate_in_batches(model, prompts, use_cuda_graph=True) == generate_alone(model, prompts)
