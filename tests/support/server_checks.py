"""Exact comparisons of the token ids and log-probabilities that an SGLang server returns."""

import torch

import isonorm
from support.sglang_server import parse_completion

NEW_TOKEN_COUNT = 8
GREEDY = {"temperature": 0, "max_new_tokens": NEW_TOKEN_COUNT, "ignore_eos": True}


def make_prompt(length, vocab_size, seed=0):
    return torch.randint(3, vocab_size, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def generate_alone(server, prompt, sampling_params=GREEDY, **options):
    return parse_completion(server.generate([prompt], sampling_params, **options)[0])


def generate_in_batch(server, prompt, other_prompts, sampling_params=GREEDY):
    """`prompt` is last, so the other prompts shift its chunk boundaries."""
    return parse_completion(server.generate([*other_prompts, prompt], sampling_params)[-1])


def generate_from_cached_prefix(server, prompt):
    prefix_length = 2 * len(prompt) // 3
    server.generate([prompt[:prefix_length]], GREEDY | {"max_new_tokens": 1})
    (meta_info,) = server.generate([prompt], GREEDY, flush_cache=False)
    assert meta_info["cached_tokens"] >= prefix_length
    return parse_completion(meta_info)


def score_by_prefill(server, token_ids):
    """Return the log-probability of every token after the first."""
    (meta_info,) = server.generate([token_ids], GREEDY | {"max_new_tokens": 0}, logprob_start_len=0)
    return parse_completion(meta_info, "input_token_logprobs").logprobs


def score_by_training_pass(model_path, token_ids, *, is_patched=True):
    """The same from transformers, in training mode with gradients enabled."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_path).train()
    if is_patched:
        isonorm.patch(model)
    input_ids = torch.tensor([token_ids])
    logits = model(input_ids=input_ids, use_cache=False).logits
    return isonorm.token_logprobs(logits[0, :-1], input_ids[0, 1:]).tolist()


def assert_server_is_invariant(server, prompt, other_prompts):
    """Compare a request alone, in a batch, cached and rescored. Return all its tokens and their log-probabilities."""
    expected = generate_alone(server, prompt)
    assert generate_in_batch(server, prompt, other_prompts) == expected
    assert generate_from_cached_prefix(server, prompt) == expected
    token_ids = prompt + expected.token_ids
    logprobs = score_by_prefill(server, token_ids)
    assert logprobs[-NEW_TOKEN_COUNT:] == expected.logprobs
    return token_ids, logprobs
