"""SmolLM2 and SmolVLM, with real weights."""

import peft
import pytest
import torch
import torch.nn.functional as F
from generation import (
    assert_invariant,
    pad_prompts,
)
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import isonorm
from isonorm.prefill.prompts import BUILT_IN_PROMPTS
from support import spec
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP32, move_arguments

pytestmark = pytest.mark.hub

MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def generation():
    """The patched model's report and answer on the CPU, and each norm call's input, weight and output."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL, dtype=BF16)
    report, calls = isonorm.patch(model, only_norms=True), []
    for name in report.replaced:
        model.get_submodule(name).register_forward_hook(lambda norm, x, y: calls.append((x[0], norm.weight.data, y)))
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = model.generate(**prompt, max_new_tokens=8, do_sample=False)
    return report, tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True), calls


def test_patched_model_generates_the_answer(generation):
    report, answer, _ = generation
    assert (len(report.replaced), report.left) == (61, {})
    assert answer.startswith("The capital of France is Paris")


@torch.no_grad()
def test_every_norm_of_that_run_has_the_documented_bits_on_each_device(generation, device):
    calls = generation[2]
    assert len(calls) == 61 * 8
    options = {"eps": 1e-5, "round_before_weight": True}
    for x, weight, y in calls:
        assert_bitwise_equal(y, spec.evaluate("rms_norm", x, weight=weight, **options))
        assert_bitwise_equal(isonorm.rms_norm(x.to(device), weight.to(device), **options), y)


def encode_chats(processor, chats):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return [dict(processor.apply_chat_template([{"role": "user", "content": chat}], **options)) for chat in chats]


def patch_and_compare_with_float32(auto_class, name, request):
    """The patched model, if its error is no worse than the unpatched model's.

    A constant offset of a position's logits changes no probability, so it is excluded. For SmolLM2, the ratio of the
    errors then has a deviation of 3.5% between prompts, and the bound is three of those.
    """
    exact, model = (auto_class.from_pretrained(name, dtype=dtype) for dtype in (FP32, BF16))
    exact, unpatched = exact(**request).logits, model(**request).logits
    assert isonorm.patch(model).left == {}
    assert (model(**request).logits - exact).std(-1).mean() < 1.1 * (unpatched - exact).std(-1).mean()
    return model


@torch.no_grad()
def test_smollm2_is_invariant_and_as_accurate(device):
    requests = encode_chats(
        AutoTokenizer.from_pretrained(MODEL), [BUILT_IN_PROMPTS[1], "What is the capital of France?"]
    )
    model = patch_and_compare_with_float32(AutoModelForCausalLM, MODEL, requests[0]).to(device)
    requests = [move_arguments(device, request) for request in requests]
    assert_invariant(model, requests, pad_prompts([request["input_ids"][0] for request in requests]))


def test_smollm2_with_lora_has_the_logits_of_generate_in_training_mode(device):
    (request,) = encode_chats(AutoTokenizer.from_pretrained(MODEL), ["What is the capital of France?"])
    request, base = move_arguments(device, request), AutoModelForCausalLM.from_pretrained(MODEL, dtype=FP32).to(device)
    report = isonorm.patch(base)
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data.normal_(std=0.01)

    def count_differing_logits():
        options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        sample = model.eval().generate(**request, **options)
        logits = model.train()(input_ids=sample.sequences).logits[:, request["input_ids"].shape[1] - 1 : -1]
        assert logits.requires_grad
        return int((logits != torch.stack(sample.logits, 1)).sum())

    assert count_differing_logits() == 0
    report.undo()
    assert count_differing_logits() > 0


@pytest.mark.slow
@torch.no_grad()
def test_smolvlm_is_invariant_and_as_accurate(device):
    processor = AutoProcessor.from_pretrained(VISION_MODEL, do_image_splitting=False)
    images = [{"type": "image", "image": Image.new("RGB", (90, 60), colour)} for colour in ("red", "blue")]
    question = {"type": "text", "text": "Which colours are these?"}
    requests = encode_chats(processor, [[*images, question], [images[1], question]])
    model = patch_and_compare_with_float32(AutoModelForImageTextToText, VISION_MODEL, requests[1]).to(device)
    pixels = torch.cat([requests[0]["pixel_values"], F.pad(requests[1]["pixel_values"], (0,) * 7 + (1,))])
    batch = pad_prompts([request["input_ids"][0] for request in requests]) | {"pixel_values": pixels}
    assert_invariant(
        model,
        [move_arguments(device, request) for request in requests],
        move_arguments(device, batch),
        chunk_sizes=(7,),
    )
