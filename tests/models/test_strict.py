"""`patch` makes the code between modules batch-invariant, or raises before it changes anything."""

import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from generation import (
    SMALL,
    WINDOWED,
    build_model,
    build_small_model,
    count_differing_logits,
    load_small_model,
    make_token_ids,
    pad_prompts,
)
from torch import nn

import isonorm
from support.assertions import assert_bitwise_equal
from support.operators import OperatorRecorder
from support.tensors import FP32, randn

EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "eos_token_id": 2}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 12, "long_factor": [4.0] * 12}
DELTA_RULE = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_RULE |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
LLAMA4 = {"moe_layers": [], "intermediate_size_mlp": 200, "attention_chunk_size": 8}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("family", "changes", "name", "reason"),
    [
        ("mixtral", EXPERTS, "model.layers.0.mlp.experts", "mixture of experts"),
        ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 32}, "model.layers.0.mlp.experts", "mixture of experts"),
        ("qwen3_5_text", DELTA_RULE, "model.layers.0.linear_attn", "delta_rule"),
        ("gpt_oss", EXPERTS, "model.layers.0.mlp.experts", "mixture of experts"),
        ("gemma4_text", {"global_head_dim": 640}, "model.layers.1.self_attn", "head size of 640"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "model.rotary_emb", "longest sequence"),
        ("phi3", {"rope_parameters": LONGROPE, "pad_token_id": 0}, "model.rotary_emb", "longest sequence"),
        ("bloom", {}, "transformer.h.0.self_attention", "softmax"),
        ("doge", {}, "model.layers.0.self_attn", "fails with isonorm's attention"),
        ("llama4_text", LLAMA4 | {"no_rope_layers": [1, 0]}, "model.layers.1.self_attn", "cache's length"),
    ],
)
def test_an_unsupported_model_is_refused_unchanged_and_the_advice_works(family, changes, name, reason):
    model, token_ids = build_small_model(family, **changes), make_token_ids(20)[None]
    expected, config = model(token_ids).logits, model.config
    with pytest.raises(NotImplementedError, match=rf"(?s){name}.*{reason}.*strict=False.*only_norms=True"):
        isonorm.patch(model)
    assert model.config is config
    assert b"isonorm" not in pickle.dumps(model)
    assert reason in isonorm.patch(model, strict=False).left[name]
    torch.testing.assert_close(model(token_ids).logits, expected, rtol=1e-3, atol=1e-3)
    isonorm.patch(model, only_norms=True)
    torch.testing.assert_close(model(token_ids).logits, expected, rtol=1e-3, atol=1e-3)


def test_gpt_oss_is_refused_only_for_its_experts_and_attends_with_its_sinks(tmp_path):
    model, token_ids = load_small_model(tmp_path, "gpt_oss", **EXPERTS, **WINDOWED), make_token_ids(60)[None]
    for layer in model.model.layers:
        layer.self_attn.sinks.copy_(randn(4, dtype=FP32) + 3)
    expected = model(token_ids).logits
    assert set(isonorm.patch(model, strict=False).left) == {f"model.layers.{index}.mlp.experts" for index in (0, 1)}
    assert model.config._attn_implementation == "isonorm"
    torch.testing.assert_close(model(token_ids).logits, expected, rtol=1e-3, atol=1e-3)
    packed = model(token_ids.repeat(1, 2), cu_seq_lens_q=torch.tensor([0, 60, 120])).logits
    torch.testing.assert_close(packed[:, 60:], expected, rtol=1e-3, atol=1e-3)


def test_attention_dropout_is_refused_in_training_mode():
    model, token_ids = build_small_model("llama", attention_dropout=0.1).train(), make_token_ids(6)[None]
    with pytest.raises(NotImplementedError, match="attention dropout in training mode"):
        isonorm.patch(model)
    isonorm.patch(model.eval())
    with pytest.raises(NotImplementedError, match="attention dropout in training mode"):
        model.train()(token_ids)
    assert count_differing_logits(model.eval()) == 0


def test_the_advice_of_a_call_time_error_works_on_the_same_model():
    isonorm.patch(model := build_small_model("llama"))
    with pytest.raises(NotImplementedError, match="only_norms=True"):
        model(make_token_ids(6)[None], output_attentions=True)
    isonorm.patch(model, only_norms=True)
    assert len(model(make_token_ids(6)[None], output_attentions=True).attentions) == 2


class Functional(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.matrix = function, nn.Parameter(randn(96, 96, dtype=FP32) / 10)

    def forward(self, x):
        return self.function(x, self.matrix)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, matrix: x @ matrix,
        lambda x, matrix: F.linear(x, matrix / matrix.norm(dim=1)),
        lambda x, _: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6),
        lambda x, _: 30 * x.softmax(-1),
        lambda x, _: F.layer_norm(F.gelu(x), (96,)),
        lambda x, _: x * torch.sigmoid(1.702 * x),
    ],
)
def test_functions_in_a_custom_forward_are_rewritten(function):
    model, token_ids = build_small_model("llama"), make_token_ids(20)[None]
    model.model.norm = Functional(function)
    expected = model(token_ids).logits
    assert count_differing_logits(model) > 0
    assert "model.norm" in isonorm.patch(model).replaced
    assert count_differing_logits(model) == 0
    torch.testing.assert_close(model(token_ids).logits, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, _: x - x.mean(1, keepdim=True), "mean"),
        (lambda x, _: x.mT.softmax(-1).mT, "softmax"),
        (lambda x, matrix: torch.einsum("btk,kn->btn", x, matrix), "einsum"),
        (lambda x, _: x / x.abs().max(), "padding or with the other rows"),
        (lambda x, _: x + torch.arange(x.shape[1])[:, None], "padding or with the other rows"),
        (lambda x, _: x + torch.cat([x[:, :1], x[:, :-1]], 1), "padding or with the other rows"),
    ],
)
def test_functions_that_depend_on_the_batch_are_refused(function, reason):
    model = build_small_model("llama")
    model.model.norm = Functional(function)
    with pytest.raises(NotImplementedError, match=f"model.norm: Functional: .*{reason}"):
        isonorm.patch(model)


def test_a_wrapper_with_a_matmul_of_its_own_is_refused():
    class ValueHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.vector = build_small_model("llama"), nn.Parameter(torch.ones(128))

        def forward(self, input_ids):
            return self.model(input_ids).logits @ self.vector

    with pytest.raises(NotImplementedError, match=r"the model itself: ValueHead: .*calls matmul"):
        isonorm.patch(ValueHead())


def test_a_quantized_cache_is_refused():
    isonorm.patch(model := build_small_model("llama"))
    cache = object.__new__(transformers.QuantizedCache)  # its constructor needs an optional backend
    with pytest.raises(NotImplementedError, match="quantized KV cache"):
        model(make_token_ids(6)[None], cache=cache)


def test_a_vision_model_that_would_fail_at_its_first_call_is_refused():
    sizes = {"hidden_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4, "image_size": 32}
    config = transformers.BeitConfig(**sizes, use_relative_position_bias=True)
    model, images = build_model(config, "cpu", FP32, transformers.AutoModel), randn(2, 3, 32, 32, dtype=FP32)
    expected = model(images).pooler_output
    with pytest.raises(NotImplementedError, match="BeitAttention: it fails with isonorm's attention"):
        isonorm.patch(model)
    isonorm.patch(model, strict=False)
    torch.testing.assert_close(model(images).pooler_output, expected, rtol=1e-3, atol=1e-3)

    model = build_model(transformers.ViTConfig(**sizes), "cpu", FP32, transformers.AutoModel)
    model.layernorm = Functional(lambda x, _: x.cumsum(1))
    with pytest.raises(NotImplementedError, match=r"layernorm: Functional: .*cumsum"):
        isonorm.patch(model)


def test_code_that_text_does_not_reach_is_checked_at_the_call():
    config = transformers.ViTConfig(hidden_size=96, num_hidden_layers=1, num_attention_heads=4, image_size=32)
    model, images = build_model(config, "cpu", FP32, transformers.AutoModel), randn(5, 3, 32, 32, dtype=FP32)
    model.layernorm = Functional(lambda x, matrix: x @ matrix)
    assert not torch.equal(model(images[:1]).pooler_output, model(images).pooler_output[:1])
    isonorm.patch(model)
    assert_bitwise_equal(model(images[:1]).pooler_output, model(images).pooler_output[:1])
    model.layernorm.function = lambda x, _: x - x.mean(0) if len(x) == 5 else x
    with pytest.raises(NotImplementedError, match="Model calls mean"):
        model(images)


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "gemma3_text"])
def test_left_padding_needs_no_position_ids(device, family):
    model = build_small_model(family, device)
    assert count_differing_logits(model) > 0
    isonorm.patch(model)
    assert count_differing_logits(model) == 0
    prompts = [make_token_ids(length, device) for length in (9, 20)]
    input_ids, mask = pad_prompts(prompts).values()
    cache = model(input_ids[:, :-2], attention_mask=mask[:, :-2], use_cache=True).cache
    logits = model(input_ids[:, -2:], attention_mask=mask, cache=cache).logits
    assert_bitwise_equal(logits[0], model(prompts[0][None]).logits[0, -2:])


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "gemma3_text"])
@pytest.mark.parametrize(("cache_type", "has_full_mask"), [("dynamic", False), ("dynamic", True), ("static", True)])
def test_a_callers_chunks_and_decode_steps_need_no_position_ids(tmp_path, family, cache_type, has_full_mask):
    model, prompts = load_small_model(tmp_path, family), [make_token_ids(length) for length in (50, 70)]
    input_ids, mask = pad_prompts(prompts).values()

    def count_differing_chunked_logits():
        cache = transformers.DynamicCache(config=model.config)
        if cache_type == "static":
            cache = transformers.StaticCache(model.config, 80)
        logits = [
            model(input_ids[:, start:end], attention_mask=mask if has_full_mask else mask[:, :end], cache=cache).logits
            for start, end in itertools.pairwise((0, 7, 30, 68, 69, 70))  # the first chunk of row 0 is all padding
        ]
        return int((torch.cat(logits, 1)[0, -50:] != model(prompts[0][None]).logits[0]).sum())

    if not has_full_mask:
        assert count_differing_chunked_logits() > 0
    isonorm.patch(model)
    assert count_differing_chunked_logits() == 0


def test_positions_that_start_at_one_are_kept():
    vision = {"hidden_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4, "vision_use_head": False}
    config = transformers.PaliGemmaConfig(text_config=SMALL, vision_config=vision, projection_dim=96)
    model = build_model(config, "cpu", FP32, transformers.AutoModelForImageTextToText)
    prompts = [make_token_ids(length) for length in (9, 20)]
    isonorm.patch(model)
    expected = model(prompts[0][None], position_ids=torch.arange(1, 10)[None]).logits[0]
    assert_bitwise_equal(model(**pad_prompts(prompts)).logits[0, -9:], expected)


def test_an_encoder_that_pools_its_first_token_refuses_left_padding():
    config = transformers.BertConfig(**SMALL)
    model = build_model(config, "cpu", FP32, transformers.AutoModelForSequenceClassification)
    prompts = [make_token_ids(length) for length in (9, 20)]
    isonorm.patch(model)
    assert_bitwise_equal(model(**pad_prompts(prompts, "right")).logits[:1], model(prompts[0][None]).logits)
    with pytest.raises(NotImplementedError, match="pad attention_mask on the right"):
        model(**pad_prompts(prompts))
    with pytest.raises(NotImplementedError, match="padding between real tokens"):
        model(prompts[0][None], attention_mask=(torch.arange(9) != 4)[None])


@pytest.mark.parametrize("use_cache", [False, True])
def test_chunked_attention_is_not_taken_for_packing(use_cache):
    model, token_ids = build_small_model("llama4_text", **LLAMA4), make_token_ids(9)[None]
    expected = model(token_ids).logits
    isonorm.patch(model)
    torch.testing.assert_close(model(token_ids, use_cache=use_cache).logits, expected, rtol=1e-3, atol=1e-3)
    assert count_differing_logits(model) == 0


def test_transformer_encoder_calls_the_modules_that_the_report_lists():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(96, 4, 200, batch_first=True), 2).eval()
    x, model = randn(2, 5, 96, dtype=FP32), nn.ModuleDict({"encoder": encoder})
    expected, report = encoder(x), isonorm.patch(model)
    with OperatorRecorder() as calls:
        actual = encoder(x)
    assert len(calls.seen) == len(report.replaced) == 8
    assert not torch.equal(encoder(x), expected)
    assert list(report.left) == ["encoder.layers.0.self_attn", "encoder.layers.1.self_attn"]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
