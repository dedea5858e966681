"""Building small transformers models, and running them through `generate` as users do."""

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from support.assertions import assert_bitwise_equal
from support.tensors import FP32

SMALL = {
    "vocab_size": 128,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "initializer_range": 0.2,
}
WINDOWED = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
# Head sizes of 24 and 512, and two layers that reuse the keys of the first two.
GEMMA4 = {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 16, "sliding_window": 40}
GEMMA4 |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": WINDOWED["layer_types"] * 2}
FAMILIES = {
    "llama": {},
    "qwen2": WINDOWED | {"use_sliding_window": True},
    "qwen3": {},
    "mistral": {"sliding_window": 40},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 2.0},
    "gemma3_text": WINDOWED,
    "gemma4_text": GEMMA4,
    "olmo2": {"eos_token_id": 2},
    "gpt2": {"bos_token_id": 1, "eos_token_id": 2},
    "opt": {"ffn_dim": 200, "word_embed_proj_dim": 96, "init_std": 0.2},
}


def build_model(config, device, dtype, auto_class=AutoModelForCausalLM):
    torch.manual_seed(0)
    return auto_class.from_config(config, attn_implementation="eager", dtype=dtype).to(device).eval()


def build_small_model(family, device="cpu", dtype=FP32, **changes):
    return build_model(AutoConfig.for_model(family, **SMALL | FAMILIES.get(family, {}) | changes), device, dtype)


def load_small_model(directory, family="llama", dtype=FP32, **changes):
    """`from_pretrained` enables hub kernels, which `from_config` does not."""
    build_small_model(family, dtype=dtype, **changes).save_pretrained(directory)
    return AutoModelForCausalLM.from_pretrained(directory)


def make_token_ids(length, device="cpu"):
    return torch.randint(3, 120, (length,), generator=torch.Generator().manual_seed(length)).to(device)


def generate_logits(model, request, chunk_size=None, new_tokens=4, **options):
    """Return the logits at every position of the prompt and of a greedy completion, and that completion."""
    logits = []
    options |= {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False, "pad_token_id": 0}
    with model.register_forward_hook(lambda _, __, output: logits.append(output.logits)):
        sequences = model.generate(
            **request, **options, prefill_chunk_size=chunk_size, logits_to_keep=0, disable_compile=True
        )
    return torch.cat(logits, 1), sequences[:, -new_tokens:]


def pad_prompts(prompts, side="left"):
    max_length = max(map(len, prompts))

    def pad_row(row):
        return F.pad(row, (max_length - len(row), 0) if side == "left" else (0, max_length - len(row)))

    return {
        "input_ids": torch.stack([pad_row(prompt) for prompt in prompts]),
        "attention_mask": torch.stack([pad_row(torch.ones_like(prompt)) for prompt in prompts]),
    }


def assert_invariant(model, requests, batch, chunk_sizes=(1, 7, 64), **options):
    """Compare each request alone with its chunked prefill, and with its row of the left-padded batch."""
    expected = [generate_logits(model, request) for request in requests]
    for chunk_size in chunk_sizes:
        assert_bitwise_equal(generate_logits(model, requests[0], chunk_size, **options), expected[0])
    for chunk_size in (None, *chunk_sizes):
        logits, completions = generate_logits(model, batch, chunk_size, **options)
        for row, (row_logits, completion) in enumerate(expected):
            assert_bitwise_equal(
                (logits[row, -row_logits.shape[1] :], completions[row]), (row_logits[0], completion[0])
            )


@torch.no_grad()
def count_differing_logits(model):
    """Compare a request alone with a direct call on a left-padded batch, and with a decode step."""
    prompt, other = (make_token_ids(length, next(model.parameters()).device) for length in (21, 40))
    expected = model(input_ids=prompt[None]).logits[0]
    batched = model(**pad_prompts([prompt, other])).logits[0, -len(prompt) :]
    cache = model(input_ids=prompt[None, :-1], use_cache=True).cache
    decoded = model(input_ids=prompt[None, -1:], cache=cache).logits[0, -1]
    return int((batched != expected).sum() + (decoded != expected[-1]).sum())
