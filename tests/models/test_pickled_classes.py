"""Pickles of patched models name these modules, classes and attributes."""

import dataclasses
import importlib
import pickle

import pytest
import torch
from generation import build_small_model, make_token_ids

import isonorm
from isonorm.models.attention_interface import attention_forward
from isonorm.models.behaviour import Behaviour
from isonorm.models.forward import Forward
from isonorm.models.layers import Activation, GatedMLP, Linear
from isonorm.models.rotation import FusedRotary
from support.assertions import assert_bitwise_equal

FIELDS = {
    "forward.Forward": (),
    "behaviour.Behaviour": ("centre", "eps", "weight", "bias", "weight_offset", "rounding", "joint_shape", "eps_name"),
    "layers.Linear": (),
    "layers.TransposedLinear": (),
    "layers.FP8Linear": (),
    "layers.Patches": (),
    "layers.Activation": ("name",),
    "layers.GatedMLP": ("gate", "up", "down", "act", "activation"),
    "rotation.FusedRotary": (),
    "wan.WanBlock": (),
    "wan.WanAttention": (),
    "attention_interface.attention_forward": (),
    "guard.Guard": (),
    "guard.Entry": ("body", "padding_policy", "strict"),
    "guard.run_guard": (),
    "interception.Intercepted": ("level", "inner", "is_overridden", "method_name"),
    "interception.Level": (),
    "overrides.Passthrough": (),
    "overrides.Replicator": (),
    "plan.Options": (),
    "inputs.InputPolicy": ("parameter_names", "padding_policy", "is_decoder", "supports_holes", "supports_packing"),
    "generate_steps.PrepareCache": (),
    "generate_steps.Prefill": (),
    "generate_steps.UnpaddedIfPaged": (),
    "continuous_batching.InitContinuousBatching": (),
    "positions.PositionsFromMask": ("parameter_names", "first_position"),
    "positions.RightPaddingOnly": ("parameter_names",),
}


@pytest.mark.parametrize("path", FIELDS)
def test_a_pickled_name_keeps_its_module_and_fields(path):
    module_name, _, name = f"isonorm.models.{path}".rpartition(".")
    value = getattr(importlib.import_module(module_name), name)
    assert (value.__module__, value.__qualname__) == (module_name, name)
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    assert tuple(field.name for field in fields)[: len(FIELDS[path])] == FIELDS[path]


def build_with_state(cls, **state):
    instance = object.__new__(cls)
    vars(instance).update(state)
    return instance


@torch.no_grad()
def test_a_model_with_the_state_that_0_1_0_pickled_runs_and_can_be_patched_again():
    """A stored pickle would depend on the version of transformers, so the test builds the same objects."""
    model, reference, token_ids = build_small_model("llama"), build_small_model("llama"), make_token_ids(20)[None]
    norm = {"centre": False, "eps": 1e-6, "weight": "weight", "bias": None, "weight_offset": 0.0, "rounding": "input"}
    replacements = {
        "LlamaRMSNorm": build_with_state(Behaviour, **norm, joint_shape=None),
        "Linear": Linear(),
        "SiLUActivation": Activation("SiLU"),
        "LlamaMLP": GatedMLP("gate_proj", "up_proj", "down_proj", "act_fn", Activation("SiLU")),
        "LlamaAttention": FusedRotary(type(model.model.layers[0].self_attn), False, False),
    }
    for module in model.modules():
        if replacement := replacements.get(type(module).__name__):
            module.forward = build_with_state(Forward, module=module, replacement=replacement)
    model._isonorm_attention = attention_forward
    model.set_attn_implementation("isonorm")

    loaded = pickle.loads(pickle.dumps(model))
    isonorm.patch(reference)
    assert_bitwise_equal(loaded(token_ids).logits, reference(token_ids).logits)
    assert isonorm.patch(loaded).left == {}
    assert_bitwise_equal(loaded.train()(token_ids).logits, reference(token_ids).logits)
