"""PEFT adapters, added before or after `patch`."""

import copy

import peft
import pytest
import torch
from generation import count_differing_logits, load_small_model, make_token_ids

import isonorm
from support.assertions import assert_bitwise_equal

TARGETS = {"target_modules": ["q_proj", "v_proj", "up_proj"], "task_type": "CAUSAL_LM"}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(**TARGETS, modules_to_save=["lm_head"]),
    "embedding lora": lambda: peft.LoraConfig(target_modules=["embed_tokens", "lm_head"], task_type="CAUSAL_LM"),
    "dora": lambda: peft.LoraConfig(**TARGETS, use_dora=True),
    "ia3": lambda: peft.IA3Config(**TARGETS, feedforward_modules=["up_proj"]),
    "adalora": lambda: peft.AdaLoraConfig(**TARGETS, total_step=10),
    "loha": lambda: peft.LoHaConfig(**TARGETS),
    "vera": lambda: peft.VeraConfig(**TARGETS, r=16),
}
TOKEN_IDS = make_token_ids(20)[None]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def add_adapter(model, name="lora"):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, ADAPTERS[name]())
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) / 10)
    return model.eval()


def compute_logits(model):
    return model(input_ids=TOKEN_IDS).logits


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_is_batch_invariant_in_either_order(tmp_path, adapter):
    base = load_small_model(tmp_path)
    patched_last = add_adapter(copy.deepcopy(base), adapter)
    unpatched = compute_logits(patched_last)
    assert count_differing_logits(patched_last) > 0
    assert isonorm.patch(patched_last).left == {}
    isonorm.patch(base)
    patched_first = add_adapter(base, adapter)
    assert count_differing_logits(patched_first) == count_differing_logits(patched_last) == 0
    torch.testing.assert_close(compute_logits(patched_last), unpatched, rtol=1e-3, atol=1e-3)
    assert_bitwise_equal(compute_logits(patched_first.train()), compute_logits(patched_last))


def test_switching_merging_and_unloading_adapters(tmp_path):
    isonorm.patch(base := load_small_model(tmp_path))
    expected, model = compute_logits(base), add_adapter(base)
    first = compute_logits(model)
    with model.disable_adapter():
        assert_bitwise_equal(compute_logits(model), expected)
    model.add_adapter("second", peft.LoraConfig(**TARGETS, use_dora=True, init_lora_weights=False))
    model.set_adapter("second")
    assert count_differing_logits(model) == 0
    assert not torch.equal(compute_logits(model), first)
    model.set_adapter("default")
    assert_bitwise_equal(compute_logits(model), first)
    merged = model.merge_and_unload()
    assert count_differing_logits(merged) == 0
    torch.testing.assert_close(compute_logits(merged), first, rtol=1e-3, atol=1e-3)


def test_an_adapter_that_was_merged_during_patch_is_checked_when_unmerged(tmp_path):
    model = add_adapter(load_small_model(tmp_path), "loha")
    model.merge_adapter()
    isonorm.patch(model)
    model.unmerge_adapter()
    assert count_differing_logits(model) == 0


def test_an_adapter_with_no_invariant_equivalent_raises(tmp_path):
    isonorm.patch(base := load_small_model(tmp_path))
    model = peft.get_peft_model(base, peft.OFTConfig(**TARGETS, oft_block_size=8))
    with pytest.raises(NotImplementedError, match=r"oft.*einsum"):
        compute_logits(model)
