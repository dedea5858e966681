"""Fine-tuning a patched transformers model."""

import copy

import pytest
import torch
from generation import (
    build_small_model,
    make_token_ids,
    pad_prompts,
)

import isonorm
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP32


def train_model(model, batch, steps, dtype):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-3), []
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for _ in range(steps):
        with torch.autocast(labels.device.type, dtype, enabled=dtype != FP32):
            loss = model(**batch, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.parametrize(("family", "dtype"), [("qwen3", FP32), ("gemma2", FP32), ("llama", BF16)])
def test_the_loss_curve_follows_the_unpatched_model(device, family, dtype):
    unpatched, batch = (
        build_small_model(family, device).train(),
        pad_prompts([make_token_ids(length, device) for length in (50, 31)], "right"),
    )
    isonorm.patch(patched := copy.deepcopy(unpatched))
    actual, expected = (train_model(model, batch, 20, dtype) for model in (patched, unpatched))
    assert expected[-1] < expected[0] / 2
    # Rounding makes two runs diverge by about one ulp of the first loss.
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=torch.finfo(dtype).eps * float(expected[0]))


def test_a_trainer_with_checkpointing_has_the_samplers_logits(device):
    model, ids = build_small_model("qwen3", device, BF16), make_token_ids(50, device)[None]
    isonorm.patch(model)
    with torch.no_grad():
        sampled = model(ids).logits
    model.train().gradient_checkpointing_enable()
    output = model(ids, labels=ids)
    assert_bitwise_equal(output.logits.detach(), sampled)
    output.loss.backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


def test_patched_matmuls_follow_autocast(device):
    model, ids = build_small_model("llama", device), make_token_ids(20, device)[None]
    isonorm.patch(model)
    with torch.no_grad(), torch.autocast(device.type, BF16):
        assert model(ids).logits.dtype == BF16


def test_in_place_activation_has_the_unpatched_gradients(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 96), torch.nn.SiLU(inplace=True)).to(device)
    x = torch.ones(2, 8, device=device)
    expected = torch.autograd.grad(model(x).sum(), model.parameters())
    isonorm.patch(model)
    torch.testing.assert_close(torch.autograd.grad(model(x).sum(), model.parameters()), expected)


def test_checkpointing_recomputes_a_layer_with_its_rewritten_functions():
    model, token_ids = build_small_model("llama").train(), make_token_ids(20)[None]

    class GatedLayer(type(model.model.layers[0])):
        def forward(self, hidden_states, **kwargs):
            gate = (hidden_states @ self.self_attn.o_proj.weight).softmax(-1)
            return super().forward(hidden_states, **kwargs) * gate

    model.model.layers[0].__class__ = GatedLayer
    assert "model.layers.0" in isonorm.patch(model).replaced
    expected = torch.autograd.grad(model(token_ids, labels=token_ids).loss, model.parameters())
    model.gradient_checkpointing_enable()
    assert_bitwise_equal(torch.autograd.grad(model(token_ids, labels=token_ids).loss, model.parameters()), expected)
