"""A patch holds through later changes to the model, or the next call raises."""

import copy
import pickle
import sys
import types

import accelerate
import pytest
import torch
from generation import (
    SMALL,
    build_small_model,
    count_differing_logits,
    generate_logits,
    load_small_model,
    make_token_ids,
    pad_prompts,
)
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import isonorm
from isonorm.models import dry_run, interception, overrides, snapshot
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, FP32, randn

TOKEN_IDS = make_token_ids(20)[None]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def model(tmp_path):
    return load_small_model(tmp_path)


def compute_logits(model):
    return model(TOKEN_IDS).logits


@pytest.mark.parametrize("only_norms", [False, True])
def test_train_and_eval_give_bitwise_identical_logits(model, only_norms):
    unpatched, report = compute_logits(model), isonorm.patch(model, only_norms=only_norms)
    expected = compute_logits(model)
    assert not torch.equal(expected, unpatched)
    for training in (True, False, True):
        model.train(training)
        assert all("forward" in vars(model.get_submodule(name)) for name in report.replaced)
        assert_bitwise_equal(compute_logits(model), expected)


def replace_norm(model):
    model.model.norm = nn.LayerNorm(96)


def replace_activation(model):
    model.model.layers[0].mlp.act_fn = nn.Mish()


def append_layer(model):
    model.model.layers.append(type(model.model.layers[0])(model.config, 2))
    model.config.num_hidden_layers = 3


def override_mlp_forward(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = types.MethodType(lambda self, x: self.down_proj(x @ self.up_proj.weight.T), mlp)


def override_model_forward(model):
    model.model.forward = types.MethodType(type(model.model).forward, model.model)


def add_accelerate_hooks(model):
    for module in model.modules():
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())


CHANGES = {
    "dtype": lambda model: model.to(BF16).to(FP32),
    "eps": lambda model: setattr(model.model.norm, "variance_epsilon", 0.5),
    "attention implementation": lambda model: model.set_attn_implementation("eager"),
    "resized embeddings": lambda model: model.resize_token_embeddings(140, mean_resizing=False),
    "hub kernels": lambda model: (model.set_use_kernels(True), model.train(), model.eval()),
    "head": lambda model: setattr(model, "lm_head", nn.Linear(96, 128)),
    "norm": replace_norm,
    "activation": replace_activation,
    "appended layer": append_layer,
    "mlp forward": override_mlp_forward,
    "model forward": override_model_forward,
    "accelerate hooks": add_accelerate_hooks,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_patch_equals_the_same_change_before_it(model, change):
    reference, report = copy.deepcopy(model), isonorm.patch(model)
    compute_logits(model)
    for each in (model, reference):
        torch.manual_seed(1)
        CHANGES[change](each)
    unpatched = compute_logits(reference)
    assert count_differing_logits(reference) > 0
    isonorm.patch(reference)
    assert count_differing_logits(model) == 0
    assert_bitwise_equal(compute_logits(model), compute_logits(reference))
    torch.testing.assert_close(compute_logits(model), unpatched, rtol=1e-3, atol=1e-3)
    report.undo()
    assert_bitwise_equal(compute_logits(model), unpatched)


def test_a_direct_call_of_forward_sees_a_change(model):
    isonorm.patch(model)
    model.lm_head = nn.Linear(96, 128)
    assert_bitwise_equal(
        model.forward(TOKEN_IDS).logits, isonorm.linear(model.model(TOKEN_IDS)[0], *model.lm_head.parameters())
    )


def test_generate_with_a_static_cache_sees_a_changed_attention_implementation(model):
    isonorm.patch(model)
    request = pad_prompts([make_token_ids(9), make_token_ids(20)])
    expected = generate_logits(model, request, cache_implementation="static")
    model.set_attn_implementation("eager")
    assert_bitwise_equal(generate_logits(model, request, cache_implementation="static"), expected)


def test_a_layer_added_after_a_deletion_is_patched(model):
    isonorm.patch(model)
    del model.model.layers[1]
    compute_logits(model)
    model.model.layers.append(type(model.model.layers[0])(model.config, 1))
    assert count_differing_logits(model) == 0


def test_a_norm_called_alone_reads_its_current_eps():
    norm, x = nn.RMSNorm(64, 1e-6), randn(3, 64, dtype=FP32)
    isonorm.patch(norm)
    norm.eps = 0.5
    assert_bitwise_equal(norm(x), isonorm.rms_norm(x, norm.weight, 0.5))


def test_a_module_added_to_a_plain_model_is_patched():
    model, x = nn.Sequential(nn.Identity()), randn(3, 96, dtype=FP32)
    isonorm.patch(model)
    model.append(nn.Linear(96, 7))
    assert_bitwise_equal(model(x), isonorm.linear(x, *model[1].parameters()))


class CumulativeSum(nn.Module):
    def forward(self, x):
        return x.cumsum(1)


def test_an_unsupported_module_added_later_raises_until_it_is_accepted(model):
    isonorm.patch(model)
    model.model.norm = CumulativeSum()
    for _ in range(2):
        with pytest.raises(NotImplementedError, match=r"(?s)changed since patch.*norm: CumulativeSum.*strict=False"):
            compute_logits(model)
    assert list(isonorm.patch(model, strict=False).left) == ["model.norm"]
    model.model.layers[0].input_layernorm = CumulativeSum()
    with pytest.warns(UserWarning, match="layers.0.input_layernorm: CumulativeSum"):
        compute_logits(model)


def test_an_unchanged_model_is_not_checked_again(model, monkeypatch):
    isonorm.patch(model)
    compute_logits(model.train())
    monkeypatch.setattr(dry_run, "run_dry", None)
    compute_logits(model.eval())  # the dry run of each mode is cached
    monkeypatch.setattr(snapshot, "_describe", None)
    model.model.norm.weight.mul_(2)
    assert model.generate(TOKEN_IDS, max_new_tokens=2, min_new_tokens=2, pad_token_id=0).shape == (1, 22)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_its_own_patch(model, duplicate):
    report = isonorm.patch(model)
    expected, clone = compute_logits(model), duplicate(model)
    report.undo()
    assert_bitwise_equal(compute_logits(clone.train()), expected)
    replace_norm(clone)
    assert count_differing_logits(clone) == 0
    assert count_differing_logits(model) > 0


def test_models_that_share_a_config_are_independent():
    config = LlamaConfig(**SMALL)
    first, second = LlamaForCausalLM(config), LlamaForCausalLM(config)
    unpatched, report = compute_logits(second), isonorm.patch(first)
    assert_bitwise_equal(compute_logits(second), unpatched)
    isonorm.patch(second)
    report.undo()
    assert [each.config._attn_implementation for each in (first, second)] == ["sdpa", "isonorm"]
    assert count_differing_logits(second) == 0


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_generate_works_when_only_the_inner_model_is_patched(tmp_path, family):
    model, batch = load_small_model(tmp_path, family), pad_prompts([make_token_ids(length) for length in (50, 9)])
    sibling, (unpatched, _) = type(model)(model.config), generate_logits(model, batch)
    report = isonorm.patch(model.model)
    assert sibling.config._attn_implementation == "sdpa"
    dynamic, static = (generate_logits(model, batch, cache_implementation=name)[0] for name in ("dynamic", "static"))
    assert_bitwise_equal(static, dynamic)
    assert not torch.equal(dynamic[0], unpatched[0])
    torch.testing.assert_close(dynamic[0], unpatched[0], rtol=1e-3, atol=1e-3)
    report.undo()
    assert model.config._attn_implementation == "sdpa"
    assert_bitwise_equal(generate_logits(model, batch)[0], unpatched)


class DivideByMaximum(nn.Module):
    """It depends on the batch, and calls no function that a check at call time would refuse."""

    def forward(self, x):
        return x / x.abs().max()


def partition_parameters(model):
    """Keep the parameters empty except while their module runs, as DeepSpeed's ZeRO-3 does."""
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            data, parameter.data = parameter.data, torch.empty(0)
            module.register_forward_pre_hook(lambda *_, x=parameter, data=data: setattr(x, "data", data))
            module.register_forward_hook(lambda *_, x=parameter: setattr(x, "data", torch.empty(0)))


def test_a_model_with_partitioned_parameters_is_still_checked(model):
    isonorm.patch(model)
    expected = compute_logits(model)
    partition_parameters(model)
    assert_bitwise_equal(compute_logits(model.train()), expected)
    assert count_differing_logits(model) == 0
    model.model.layers[0].mlp = DivideByMaximum()
    with pytest.raises(NotImplementedError, match="DivideByMaximum: its result changes with padding"):
        compute_logits(model)


def test_a_change_that_the_dry_run_cannot_run_raises_or_warns(model):
    class LongInputsOnly(DivideByMaximum):
        def forward(self, x):
            assert x.shape[1] >= 20
            return super().forward(x)

    other = copy.deepcopy(model)
    isonorm.patch(model)
    isonorm.patch(other, strict=False)
    model.model.layers[0].mlp = other.model.layers[0].mlp = LongInputsOnly()
    with pytest.raises(NotImplementedError, match="cannot be checked, since a dry run raised AssertionError"):
        compute_logits(model)
    with pytest.warns(UserWarning, match="cannot be checked"):
        compute_logits(other)


def test_a_second_patch_changes_the_options_and_its_undo_restores_them(model):
    first = isonorm.patch(model)
    expected = compute_logits(model)
    isonorm.patch(model).undo()
    second = isonorm.patch(model, only_norms=True)
    assert not torch.equal(compute_logits(model), expected)
    second.undo()
    assert_bitwise_equal(compute_logits(model), expected)
    first.undo()
    assert b"isonorm" not in pickle.dumps(model)
    assert model.use_kernels


def replicate(model, monkeypatch):
    """Run `DataParallel`'s replication on the CPU, with doubled weights."""
    module = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(module, "_get_device_index", lambda *_: 0)
    monkeypatch.setattr(
        module,
        "_broadcast_coalesced_reshape",
        lambda tensors, *_, **__: [[2 * x if isinstance(x, nn.Parameter) else x for x in tensors]],
    )
    return module.replicate(model, [0])[0]


@pytest.mark.parametrize("has_private_names", [True, False])
def test_a_data_parallel_replica_uses_its_own_weights(model, monkeypatch, has_private_names):
    if not has_private_names:
        monkeypatch.setattr(overrides, "_REPLICATE", "_missing")
    isonorm.patch(model)
    reference = copy.deepcopy(model)
    for parameter in reference.parameters():
        parameter.mul_(2)
    assert_bitwise_equal(compute_logits(replicate(model, monkeypatch)), compute_logits(reference))


def test_changes_are_detected_without_private_names(monkeypatch):
    monkeypatch.setattr(snapshot, "_CHILDREN", "_missing")
    monkeypatch.setattr(snapshot, "_PARAMETERS", "_missing")
    monkeypatch.setattr(interception, "_get_mode_stack", list)
    monkeypatch.setattr("isonorm.models.forward._HOOK_ATTRIBUTES", ("_missing",))
    isonorm.patch(model := build_small_model("llama"))
    replace_activation(model)
    assert count_differing_logits(model) == 0
