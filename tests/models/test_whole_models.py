"""`patch` on small random transformers: the same model, with logits that no chunking or batch changes."""

import copy
import pickle

import pytest
import torch
import transformers
from generation import (
    FAMILIES,
    SMALL,
    WINDOWED,
    assert_invariant,
    build_model,
    build_small_model,
    generate_logits,
    make_token_ids,
    pad_prompts,
)
from transformers import AutoConfig, AutoModelForImageTextToText

import isonorm
from isonorm.bench.models import MODELS
from support.assertions import assert_bitwise_equal
from support.operators import OperatorRecorder
from support.tensors import BF16, FP16, FP32, randn

VISION = {"hidden_size": 96, "intermediate_size": 200, "num_hidden_layers": 2, "num_attention_heads": 4}
IMAGE, VIDEO = 126, 127


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def patch_and_compare(model, request):
    """Patch a float32 model, and check that nothing is left and that it computes the same function."""
    real, positions = request["attention_mask"].bool(), (request["attention_mask"].cumsum(1) - 1).clamp(min=0)
    expected = model(**request, position_ids=positions).logits
    assert isonorm.patch(model).left == {}
    torch.testing.assert_close(model(**request).logits[real], expected[real], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_reproduced_and_invariant(device, family):
    model, prompts = build_small_model(family, device), [make_token_ids(length, device) for length in (150, 3, 77)]
    patch_and_compare(model, pad_prompts(prompts))
    assert_invariant(model, [pad_prompts([prompt]) for prompt in prompts], pad_prompts(prompts))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_16_bit_models_are_invariant(device, dtype):
    model, prompts = (
        build_small_model("gemma3_text", device, dtype),
        [make_token_ids(length, device) for length in (600, 90)],
    )
    isonorm.patch(model)
    assert_invariant(model, [pad_prompts([prompt]) for prompt in prompts], pad_prompts(prompts), chunk_sizes=(7, 64))


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_static_cache_gives_bitwise_identical_logits(device, family):
    model, prompts = build_small_model(family, device), [make_token_ids(length, device) for length in (100, 37)]
    isonorm.patch(model)
    requests = [pad_prompts([prompt]) for prompt in prompts]
    assert_invariant(model, requests, pad_prompts(prompts), chunk_sizes=(7,), cache_implementation="static")


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_right_padding_and_no_mask_give_bitwise_identical_logits(device, family, monkeypatch):
    model, prompts = build_small_model(family, device), [make_token_ids(length, device) for length in (100, 37)]
    isonorm.patch(model)
    alone = [model(prompt[None], use_cache=False).logits[0] for prompt in prompts]
    monkeypatch.setattr("isonorm.models.key_ranges.MAX_MASK_ELEMENTS", 3000)
    for logits, expected in zip(model(**pad_prompts(prompts, "right")).logits, alone, strict=True):
        assert_bitwise_equal(logits[: len(expected)], expected)


def test_llava_onevision_on_videos_with_chunk_edges_inside_them(device):
    vision = transformers.SiglipVisionConfig(**VISION, image_size=56, patch_size=7, vision_use_head=False)
    config = transformers.LlavaOnevisionConfig(
        vision_config=vision,
        text_config=transformers.Qwen2Config(**SMALL),
        image_token_index=IMAGE,
        video_token_index=VIDEO,
    )
    model = build_model(config, device, FP32, AutoModelForImageTextToText)
    videos = [randn(1, frames, 3, 56, 56, dtype=FP32, device=device, seed=frames) for frames in (2, 6, 8, 10)]
    prompts = [
        torch.cat([make_token_ids(5), torch.full((16 * v.shape[1] + 1,), VIDEO), make_token_ids(9)]).to(device)
        for v in videos
    ]
    requests = [
        pad_prompts([prompt]) | {"pixel_values_videos": video} for prompt, video in zip(prompts, videos, strict=True)
    ]
    patch_and_compare(model, requests[1])

    # One tensor cannot hold videos of different lengths. So all the frames go through the tower as one video.
    features = model.get_video_features(torch.cat(videos, 1), return_dict=True)
    *frames, newline = features.pooler_output[0].split([16 * video.shape[1] for video in videos] + [1])
    features.pooler_output = torch.cat([part for own in frames for part in (own, newline)])[None]
    embeddings = model.get_input_embeddings()((batch := pad_prompts(prompts))["input_ids"])
    embeddings[batch["input_ids"] == VIDEO] = features.pooler_output[0]
    alone = [generate_logits(model, request, new_tokens=1)[0][0] for request in requests]
    for chunk_size in (1, 7, 64):
        assert_bitwise_equal(generate_logits(model, requests[3], chunk_size, new_tokens=1)[0][0], alone[3])
    for chunk_size in (1, 7, 64, 1000):
        cache, mask = transformers.DynamicCache(config=config), batch["attention_mask"]
        positions, logits = (mask.cumsum(1) - 1).clamp(min=0), []
        for start in range(0, mask.shape[1], chunk_size):
            window = slice(start, start + chunk_size)
            inputs = {"inputs_embeds": embeddings[:, window], "position_ids": positions[:, window]}
            logits.append(model(**inputs, attention_mask=mask[:, : window.stop], cache=cache).logits)
        for row, expected in zip(torch.cat(logits, 1), alone, strict=True):
            assert_bitwise_equal(row[-len(expected) :], expected)


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_smolvlm_with_different_numbers_of_images(device, family):
    vision = VISION | {"image_size": 56, "patch_size": 7}
    config = AutoConfig.for_model(
        family, vision_config=vision, text_config=SMALL | {"model_type": "llama"}, image_token_id=IMAGE, pad_token_id=0
    )
    model = build_model(config, device, FP32, AutoModelForImageTextToText)
    pixels = randn(2, 3, 3, 56, 56, dtype=FP32, device=device)
    pixels[1, 1:] = 0  # as the processor pads
    prompts = [
        torch.cat([make_token_ids(5), torch.full((16 * count,), IMAGE), make_token_ids(9)]).to(device)
        for count in (3, 1)
    ]
    requests = [
        pad_prompts([prompts[row]]) | {"pixel_values": pixels[row : row + 1, :n]} for row, n in enumerate((3, 1))
    ]
    patch_and_compare(model, batch := pad_prompts(prompts) | {"pixel_values": pixels})
    assert_invariant(model, requests, batch)


def test_qwen2_vl_keeps_its_multimodal_positions_in_a_padded_batch(device):
    rope = {"rope_type": "default", "mrope_section": [4, 4, 4], "rope_theta": 1e4}
    config = transformers.Qwen2VLConfig(
        vision_config={"depth": 2, "embed_dim": 96, "hidden_size": 96, "num_heads": 4, "patch_size": 4},
        text_config=SMALL | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        image_token_id=IMAGE,
    )
    model = build_model(config, device, FP32, AutoModelForImageTextToText)
    prompts = [torch.cat([make_token_ids(n), torch.full((4,), IMAGE), make_token_ids(3)]).to(device) for n in (9, 4)]
    pixels = randn(2, 16, 96, dtype=FP32, device=device)

    def build_request(rows):
        request = pad_prompts(prompts[rows])
        grids = torch.tensor([[1, 4, 4]] * len(prompts[rows]), device=device)
        token_types = (request["input_ids"] == IMAGE).int()
        return request | {
            "pixel_values": pixels[rows].flatten(0, 1),
            "image_grid_thw": grids,
            "mm_token_type_ids": token_types,
        }

    requests, batch = [build_request(slice(row, row + 1)) for row in range(2)], build_request(slice(2))
    expected = model(**requests[1]).logits[0]
    assert not torch.equal(model(**batch).logits[1, -len(expected) :], expected)
    isonorm.patch(model)
    alone = model(**requests[1]).logits[0]
    torch.testing.assert_close(alone, expected, rtol=1e-3, atol=1e-3)
    assert_bitwise_equal(model(**batch).logits[1, -len(alone) :], alone)
    assert_invariant(model, requests, batch, chunk_sizes=())


def test_gemma3_keeps_bidirectional_attention_within_an_image(device):
    config = transformers.Gemma3Config(
        text_config=SMALL | WINDOWED,
        vision_config=VISION | {"image_size": 56, "patch_size": 7, "vision_use_head": False},
        mm_tokens_per_image=16,
        image_token_index=IMAGE,
    )
    model = build_model(config, device, FP32, AutoModelForImageTextToText)
    model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.2)
    request = pad_prompts([torch.cat([make_token_ids(50), torch.full((16,), IMAGE), make_token_ids(9)]).to(device)])
    request |= {"token_type_ids": (request["input_ids"] == IMAGE).long()}
    request |= {"pixel_values": randn(1, 3, 56, 56, dtype=FP32, device=device)}
    expected = model(**request).logits
    assert isonorm.patch(model).left == {}
    torch.testing.assert_close(model(**request).logits, expected, rtol=1e-3, atol=1e-3)


def test_gemma3_image_pooling_and_projection_are_batch_invariant(device):
    vision = VISION | {"image_size": 56, "patch_size": 7, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=SMALL | WINDOWED, vision_config=vision, mm_tokens_per_image=1)
    model = build_model(config, device, FP32, AutoModelForImageTextToText)
    model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.2)
    images = randn(5, 3, 56, 56, dtype=FP32, device=device)

    def is_invariant():
        alone, batched = (model.get_image_features(x, return_dict=True).pooler_output[0] for x in (images[:1], images))
        return torch.equal(alone, batched)

    assert not is_invariant()
    isonorm.patch(model)
    assert is_invariant()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.zeros(1, 1, 6, 6)}, "ready-made mask"),
        ({"position_ids": torch.tensor([[0, 1, 2, 7, 8, 9]]), "use_cache": False}, "packed into one row"),
        ({"output_attentions": True}, "cannot honour output_attentions"),
        ({"cu_seq_lens_k": torch.tensor([0, 3, 6])}, "cannot honour cu_seq_lens_k"),
    ],
)
def test_unsupported_attention_arguments_raise(arguments, message):
    isonorm.patch(model := build_small_model("llama"))
    with pytest.raises(NotImplementedError, match=message):
        model(make_token_ids(6)[None], **arguments)


def test_undo_deepcopy_and_only_norms():
    model, ids = build_small_model("qwen3"), make_token_ids(20)[None]
    unpatched, report = model(ids).logits, isonorm.patch(model)
    patched, clone = model(ids).logits, copy.deepcopy(model)
    assert b"isonorm.models.attention_interface" in pickle.dumps(model)  # or a new process would not register it
    report.undo()
    assert b"isonorm" not in pickle.dumps(model)
    assert_bitwise_equal((model(ids).logits, clone(ids).logits), (unpatched, patched))
    assert not torch.equal(unpatched, patched)

    report = isonorm.patch(model, only_norms=True)
    assert all(name.endswith("norm") for name in report.replaced)
    assert model(ids, output_attentions=True).attentions[0].shape == (1, 4, 20, 20)


def test_a_patched_model_compiles_with_fullgraph(device):
    model, batch = (
        build_small_model("mistral", device),
        pad_prompts([make_token_ids(60, device), make_token_ids(9, device)]),
    )
    isonorm.patch(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_bitwise_equal(compiled(**batch).logits, model(**batch).logits)
    batch["attention_mask"][0, 5] = 0
    if device.type == "cpu":  # on a GPU this would end the process
        with pytest.raises(RuntimeError, match="padding between real tokens"):
            compiled(**batch)


@pytest.mark.gpu
def test_cuda_graph_decode_is_bitwise_identical_to_prefill():
    model, ids = build_small_model("llama", "cuda", FP16), make_token_ids(600, "cuda")[None]
    isonorm.patch(model)
    whole, cache, token = model(ids).logits, transformers.StaticCache(model.config, 700), ids[:, 590:591].clone()
    model(ids[:, :590], cache=cache)
    model(token, cache=cache)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = model(token, cache=cache).logits
    for position in range(591, 600):
        token.copy_(ids[:, position : position + 1])
        graph.replay()
        assert_bitwise_equal(logits[:, 0], whole[:, position])


@pytest.mark.gpu
def test_model_with_qwen2_7b_shape_is_batch_invariant():
    with torch.device("cuda"):
        isonorm.patch(model := build_model(AutoConfig.for_model(**MODELS["qwen2-7b"].config), "cuda", FP16))
    request = pad_prompts([make_token_ids(7311, "cuda")])
    assert_bitwise_equal(generate_logits(model, request, 1024), generate_logits(model, request))
    prompts = [make_token_ids(600 - 17 * row, "cuda") for row in range(32)]
    logits, _ = generate_logits(model, pad_prompts(prompts), new_tokens=8)
    for row in (0, 13, 31):
        alone = generate_logits(model, pad_prompts([prompts[row]]), new_tokens=8)[0][0]
        assert_bitwise_equal(logits[row, -len(alone) :], alone)


@pytest.mark.parametrize(
    ("family", "changes", "fused"),
    [("llama", {}, True), ("cohere", {}, True), ("phi3", {"pad_token_id": 0, "partial_rotary_factor": 0.5}, True),
     ("glm", {"pad_token_id": 0}, False)],
)  # fmt: skip
def test_rotary_is_fused_where_it_is_recognised_and_in_this_model_alone(family, changes, fused):
    model, other, request = (
        build_small_model(family, **changes),
        build_small_model(family, **changes),
        pad_prompts([make_token_ids(20)]),
    )
    patch_and_compare(model, request)
    model.model.layers[1] = pickle.loads(pickle.dumps(model.model.layers[1]))
    for each, expected_fused in ((model, fused), (other, False)):
        with OperatorRecorder() as calls:
            each(**request)
        assert sum("pairs" in str(operator) for operator, _ in calls.seen) == 2 * expected_fused
