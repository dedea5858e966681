"""Patched against unpatched transformers models, with random weights."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import isonorm
from isonorm.bench import timing
from isonorm.bench.runner import Result, find_mismatch

EXTRA_CACHE_TOKENS = 128  # more than are decoded while timing
TOLERANCE = 0.1  # the relative error between two 16-bit runs of the whole model


class Model(NamedTuple):
    config: dict[str, Any]
    dtype: torch.dtype
    prompt_lengths: tuple[int, ...]


def _make_config(model_type: str, *sizes: int) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return dict(zip((*names, "vocab_size"), sizes, strict=True)) | {"model_type": model_type}


MODELS = {
    "smollm2": Model(_make_config("llama", 30, 576, 1536, 9, 3, 49152), torch.bfloat16, (32, 299, 1500)),
    "qwen2-7b": Model(_make_config("qwen2", 28, 3584, 18944, 28, 4, 152064), torch.float16, (1024, 7311)),
}


@torch.no_grad()
def measure_model(name: str, dtype: torch.dtype | None, device: torch.device) -> Iterator[Result]:
    from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache

    model, dtype = MODELS[name], dtype or MODELS[name].dtype
    with device:
        unpatched = AutoModelForCausalLM.from_config(AutoConfig.for_model(**model.config), dtype=dtype).eval()
    patched = copy.deepcopy(unpatched, {id(weight): weight for weight in unpatched.parameters()})
    isonorm.patch(patched)
    implementations = {"isonorm": patched, "pytorch": unpatched}

    for length in model.prompt_lengths:
        prompt = torch.randint(unpatched.config.vocab_size, (1, length), device=device)
        cache_factories: dict[str, Any] = {
            "decode": DynamicCache,
            "static decode": partial(StaticCache, max_cache_len=length + EXTRA_CACHE_TOKENS),
        }
        calls_by_phase: dict[str, dict[str, Callable[[], Any]]] = {
            "prefill": {label: partial(variant, prompt, logits_to_keep=1) for label, variant in implementations.items()}
        }
        for phase, make_cache in cache_factories.items():
            calls_by_phase[phase] = {
                label: _bind_decode_step(variant, prompt, make_cache(config=variant.config))
                for label, variant in implementations.items()
            }
        for phase, calls in calls_by_phase.items():
            result = Result(f"{name} {phase}", (1, length), str(dtype).removeprefix("torch."), 0)
            actual, expected = (call().logits.float() for call in calls.values())
            if mismatch := find_mismatch(actual, expected, TOLERANCE):
                result.failures["isonorm"] = mismatch
            timed = {label: [call] for label, call in calls.items() if label not in result.failures}
            result.eager = timing.measure_eager_times(timed, device)
            if phase == "static decode" and device.type == "cuda":
                result.graph = timing.measure_graph_times(timed, timing.ROUND_SECONDS)
            yield result


def _bind_decode_step(model: Any, prompt: Tensor, cache: Any) -> Callable[[], Any]:
    model(prompt, cache=cache, logits_to_keep=1)
    return partial(model, prompt[:, -1:], cache=cache)
