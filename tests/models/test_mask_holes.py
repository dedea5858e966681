"""With padding between real tokens, the real tokens have the logits that they have alone."""

import itertools

import peft
import pytest
import torch
import transformers
from generation import SMALL, build_model, load_small_model, make_token_ids, pad_prompts

import isonorm
from support.assertions import assert_bitwise_equal
from support.tensors import FP32

GENERATE_OPTIONS = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
GENERATE_OPTIONS |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def make_batch_with_holes(length, device="cpu"):
    is_real = torch.rand(3, length, generator=torch.Generator().manual_seed(0)) < torch.tensor([[0.7], [0.3], [1]])
    return make_token_ids(3 * length, device).view(3, length), is_real.to(device)


def compute_logits_alone(model, input_ids, is_real):
    return torch.cat([model(row[mask][None]).logits[0] for row, mask in zip(input_ids, is_real, strict=True)])


def generate_alone(model, prompts):
    return torch.cat([torch.stack(model.generate(x[None], **GENERATE_OPTIONS).logits, 1) for x in prompts])


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma4_text", "gpt2", "opt"])
def test_prefill_chunks_and_decode_steps_give_the_logits_alone(tmp_path, device, family):
    model, (input_ids, is_real) = load_small_model(tmp_path, family).to(device), make_batch_with_holes(400, device)
    logits = model(input_ids, attention_mask=is_real.long()).logits
    assert not torch.equal(logits[is_real], compute_logits_alone(model, input_ids, is_real))
    isonorm.patch(model)
    expected = compute_logits_alone(model, input_ids, is_real)
    for boundaries in ((0, 400), (0, 100, 397, 398, 399, 400)):
        cache, logits = None, []
        for start, end in itertools.pairwise(boundaries):
            output = model(input_ids[:, start:end], attention_mask=is_real[:, :end].long(), cache=cache)
            cache = output.cache
            logits.append(output.logits)
        assert_bitwise_equal(torch.cat(logits, 1)[is_real], expected)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_generate_continues_right_padded_prompts_from_their_last_real_token(tmp_path, device, family):
    model, prompts = load_small_model(tmp_path, family).to(device), [make_token_ids(n, device) for n in (110, 3, 50)]
    batch = pad_prompts(prompts, "right")
    unpatched = model.generate(**batch, **GENERATE_OPTIONS)
    assert not torch.equal(torch.stack(unpatched.logits, 1), generate_alone(model, prompts))
    isonorm.patch(model)
    expected, embeddings = generate_alone(model, prompts), model.get_input_embeddings()(batch["input_ids"])
    for request in (
        {"inputs_embeds": embeddings, "attention_mask": batch["attention_mask"]},
        {"input_ids": batch["input_ids"]},  # generate infers the mask
        batch,
        batch | {"prefill_chunk_size": 16},
        batch | {"use_cache": False},
        batch | {"cache_implementation": "static"},
        batch | {"cache_implementation": "static", "prefill_chunk_size": 16},
    ):
        output = model.generate(**request, **GENERATE_OPTIONS)
        assert_bitwise_equal(torch.stack(output.logits, 1), expected)
    assert torch.equal(output.sequences[:, :110], pad_prompts(prompts, "right")["input_ids"])


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_second_turn_continues_a_sliding_cache(tmp_path, device, side):
    model = load_small_model(tmp_path, "gemma3_text").to(device)
    first_turn, second_turn = (
        pad_prompts([make_token_ids(length, device) for length in lengths], side) for lengths in ((60, 45), (2, 30))
    )

    def is_invariant():
        first = model.generate(**first_turn, **GENERATE_OPTIONS)
        input_ids = torch.cat([first.sequences, second_turn["input_ids"]], 1)
        masks = first_turn["attention_mask"], torch.ones_like(input_ids[:, :4]), second_turn["attention_mask"]
        mask = torch.cat(masks, 1)
        second = model.generate(input_ids, attention_mask=mask, cache=first.cache, **GENERATE_OPTIONS)
        conversations = [row[is_real] for row, is_real in zip(input_ids, mask.bool(), strict=True)]
        options = GENERATE_OPTIONS | {"pad_token_id": 127}  # a generated 0 is no padding
        alone = [model.generate(x[None], attention_mask=torch.ones_like(x[None]), **options) for x in conversations]
        return torch.equal(torch.stack(second.logits, 1), torch.cat([torch.stack(x.logits, 1) for x in alone]))

    assert not is_invariant()
    isonorm.patch(model)
    assert is_invariant()


def test_gradients_equal_those_of_the_sequences_alone(tmp_path, device):
    model, (input_ids, is_real) = load_small_model(tmp_path, "mistral").to(device), make_batch_with_holes(70, device)
    with torch.enable_grad():
        expected = torch.autograd.grad(compute_logits_alone(model, input_ids, is_real).sin().mean(), model.parameters())
        isonorm.patch(model)
        loss = model(input_ids, attention_mask=is_real).logits[is_real].sin().mean()
        torch.testing.assert_close(torch.autograd.grad(loss, model.parameters()), expected, rtol=1e-3, atol=1e-5)


def test_an_encoder_gives_the_hidden_states_alone():
    model = build_model(transformers.BertConfig(**SMALL), "cpu", FP32, transformers.AutoModelForMaskedLM)
    input_ids, is_real = make_batch_with_holes(70)
    assert not torch.equal(model(input_ids, is_real).logits[is_real], compute_logits_alone(model, input_ids, is_real))
    isonorm.patch(model)
    assert_bitwise_equal(model(input_ids, is_real).logits[is_real], compute_logits_alone(model, input_ids, is_real))


def test_a_model_that_takes_positions_from_token_ids_refuses_holes():
    model = build_model(transformers.RobertaConfig(**SMALL), "cpu", FP32, transformers.AutoModelForMaskedLM)
    isonorm.patch(model)
    with pytest.raises(NotImplementedError, match="padding between real tokens changes this model's result"):
        model(*make_batch_with_holes(20))


def test_prompt_tuning_supports_left_padding_and_refuses_right_padded_generation(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(load_small_model(tmp_path), config).eval()
    prompts = [make_token_ids(length) for length in (9, 20)]

    def is_invariant():
        return torch.equal(model(**pad_prompts(prompts)).logits[0, -9:], model(prompts[0][None]).logits[0, -9:])

    assert not is_invariant()
    isonorm.patch(model)
    assert is_invariant()
    with pytest.raises(NotImplementedError, match="prompt learning"):
        model.generate(**pad_prompts(prompts, "right"), max_new_tokens=1)


def test_a_cache_that_has_dropped_real_keys_raises_and_the_advice_works(tmp_path):
    isonorm.patch(model := load_small_model(tmp_path, "mistral"))
    input_ids, is_real = make_batch_with_holes(100)
    is_real[:, -1] = True

    def decode_last_token(cache):
        model(input_ids[:, :-1], attention_mask=is_real[:, :-1], cache=cache)
        return model(input_ids[:, -1:], attention_mask=is_real, cache=cache).logits[0, -1]

    with pytest.raises(NotImplementedError, match=r"dropped real keys; pass cache=DynamicCache\(\)"):
        decode_last_token(transformers.StaticCache(model.config, 128))
    expected = compute_logits_alone(model, input_ids[:1], is_real[:1])[-1]
    assert_bitwise_equal(decode_last_token(transformers.DynamicCache()), expected)


def test_chunked_attention_refuses_holes_and_right_padded_generation(tmp_path):
    changes = {"moe_layers": [], "intermediate_size_mlp": 200, "attention_chunk_size": 8}
    isonorm.patch(model := load_small_model(tmp_path, "llama4_text", **changes))
    with pytest.raises(NotImplementedError, match="padding between real tokens"):
        model(*make_batch_with_holes(20))
    with pytest.raises(NotImplementedError, match="pad attention_mask on the left"):
        model.generate(**pad_prompts([make_token_ids(n) for n in (20, 9)], "right"), max_new_tokens=1)


def test_assisted_generation_refuses_right_padding(tmp_path):
    isonorm.patch(model := load_small_model(tmp_path))
    request = {"input_ids": make_token_ids(4)[None], "attention_mask": torch.tensor([[1, 1, 1, 0]])}
    with pytest.raises(NotImplementedError, match="assisted generation"):
        model.generate(**request, prompt_lookup_num_tokens=2, max_new_tokens=2)
