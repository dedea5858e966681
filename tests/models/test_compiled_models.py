"""A compiled patched model is bitwise identical to the eager one."""

import peft
import pytest
import torch
from generation import build_small_model, make_token_ids, pad_prompts
from torch import nn
from transformers import CompileConfig

import isonorm
from isonorm.models import opaque
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP32

ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "sliding_window": 16}


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def make_batch(device="cpu"):
    return pad_prompts([make_token_ids(length, device) for length in (20, 9)])


@torch.no_grad()
@pytest.mark.parametrize("dtype", [FP32, pytest.param(BF16, marks=pytest.mark.slow)])
def test_inductor_gives_the_eager_logits(device, dtype, monkeypatch):
    """Gemma 3 scales its embeddings, caps its logits and has a sliding mask. No mask is given, as for packing."""
    model = build_small_model("gemma3_text", device, dtype, **ONE_LAYER, final_logit_softcapping=3.0)
    isonorm.patch(model)
    request = {"input_ids": make_token_ids(120, device).view(3, 40), "use_cache": False}
    expected = model(**request).logits
    assert_bitwise_equal(torch.compile(model, fullgraph=True)(**request).logits, expected)
    if device.type == "cpu":
        torch.compiler.reset()
        monkeypatch.setattr(
            opaque, "call_opaque", lambda name, args, kwargs: opaque.get_function(name)(*args, **kwargs)
        )
        assert not torch.equal(torch.compile(model, fullgraph=True)(**request).logits, expected)


@torch.no_grad()
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_compiled_decode_of_generate_gives_the_eager_logits(device, backend):
    model, config = build_small_model("llama", device, BF16, num_hidden_layers=1), CompileConfig(backend=backend)
    config._compile_all_devices = True
    config.mode = config.mode if backend == "inductor" else None
    isonorm.patch(model)
    options = {"max_new_tokens": 4, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**make_batch(device), **options).logits
    options |= {"cache_implementation": "static", "compile_config": config}
    assert_bitwise_equal(model.generate(**make_batch(device), **options).logits, expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_an_adapter_added_after_patch_compiles_and_trains(backend):
    isonorm.patch(base := build_small_model("llama", dtype=BF16, num_hidden_layers=1, hidden_act="quick_gelu"))
    config = peft.LoraConfig(target_modules=["v_proj"], use_dora=True, init_lora_weights=False)
    model = peft.get_peft_model(base, config).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    compiled, eager = (each(**make_batch()).logits for each in (torch.compile(model, backend=backend), model))
    assert_bitwise_equal(compiled.detach(), eager.detach())
    actual, expected = (torch.autograd.grad(logits.float().square().mean(), parameters) for logits in (compiled, eager))
    for actual_grad, expected_grad in zip(actual, expected, strict=True):
        assert torch.dist(actual_grad, expected_grad) < 0.05 * expected_grad.norm()


@torch.no_grad()
def test_a_compiled_model_sees_a_later_change():
    isonorm.patch(model := build_small_model("llama", num_hidden_layers=1))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    compiled(**make_batch())
    model.lm_head = nn.Linear(96, 128)
    model.set_attn_implementation("eager")
    assert_bitwise_equal(compiled(**make_batch()).logits, model(**make_batch()).logits)


@torch.no_grad()
@pytest.mark.parametrize("scope", [pytest.param("graph break", marks=pytest.mark.slow), "blocks", "before patch"])
def test_no_rounding_reaches_the_compiler_from_a_partial_graph(scope):
    model, targets = build_small_model("llama", num_hidden_layers=1), []

    def record_operators(graph, _):
        for node in graph.graph.nodes:
            value = node.meta.get("example_value")
            if isinstance(value, torch.Tensor) and value.is_floating_point() and node.op.startswith("call"):
                targets.append(getattr(node.target, "__name__", node.target))
        return graph

    if scope == "blocks":
        model.model.layers[0].compile(backend=record_operators)
    else:
        model = torch.compile(model, backend=record_operators)
    if scope == "graph break":
        model.model.layers[0].mlp.register_forward_hook(torch.compiler.disable(lambda *_: None))
    isonorm.patch(model)
    model(**make_batch())
    assert "call_opaque" in targets
    assert {"add", "mul", "cos", "sin"}.isdisjoint(targets)


@torch.no_grad()
def test_a_patched_model_can_be_exported():
    isonorm.patch(model := build_small_model("llama", num_hidden_layers=1))
    request = make_batch() | {"use_cache": False}
    program = torch.export.export(model, (), request)
    assert_bitwise_equal(program.module()(**request).logits, model(**request).logits)
