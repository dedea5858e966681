"""Registers everything that routes SGLang's forward pass through isonorm."""

import pkgutil
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.rotary_embedding import base as rotary_module
from sglang.srt.layers.sampler import register_sampler_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from isonorm.integrations.checks import UnsupportedServerError
from isonorm.integrations.sglang import settings
from isonorm.integrations.sglang.attention_backend import IsonormAttentionBackend
from isonorm.integrations.sglang.routing import check_architecture, route_model
from isonorm.integrations.sglang.sampler import IsonormSampler, call_with_invariant_logprobs
from isonorm.integrations.sglang.warm_up import warm_up_kernels

_RUNNER = "model_executor.model_runner.ModelRunner"
_COMPRESSED_TENSORS = "layers.quantization.compressed_tensors"
_LOGPROB_METHODS = (
    "layers.logprob_processor.InputLogprobProcessor.forward",
    "layers.logprob_processor.OutputLogprobProcessor.compute_logprobs",
    "layers.logprob_processor.OutputLogprobProcessor.compute_logprobs_only",
    "layers.logits_processor.LogitsProcessor.compute_logprobs_at_positions",
)
# These repack or requantize a weight for the device's own kernels. isonorm reads the checkpoint's layout.
_WEIGHT_REPACKING_CLASSES = (
    "layers.quantization.unquant.UnquantizedLinearMethod",
    "layers.quantization.fp8.Fp8LinearMethod",
    f"{_COMPRESSED_TENSORS}.schemes.compressed_tensors_w8a8_fp8.CompressedTensorsW8A8Fp8",
)


def register_hooks() -> None:
    add_attention_backend_choices([settings.BACKEND_NAME])
    register_attention_backend(settings.BACKEND_NAME)(IsonormAttentionBackend)
    register_sampler_backend(settings.BACKEND_NAME, IsonormSampler)
    register_resolution_hook("validate_removed_options")(settings.check_requested_settings)
    register_resolution_hook("handle_deterministic_inference")(settings.select_backends)
    register_resolution_hook("validate_training_free_loop")(settings.check_resolved_settings)

    _register_hook(f"{_RUNNER}.load_model", _load_model, HookType.AROUND)
    _register_hook(f"{_RUNNER}.init_attention_backends", _init_attention_backends, HookType.AROUND)
    _register_hook("layers.rotary_embedding.base.RotaryEmbedding.__init__", _init_rotary_embedding, HookType.AROUND)
    for method in _LOGPROB_METHODS:
        _register_hook(method, call_with_invariant_logprobs, HookType.AROUND)
    for class_path in _WEIGHT_REPACKING_CLASSES:
        _register_hook(f"{class_path}.process_weights_after_loading", lambda method, layer: None, HookType.REPLACE)
    # isonorm multiplies FP8 on every device, and `route_model` refuses the other schemes.
    capability_check = f"{_COMPRESSED_TENSORS}.compressed_tensors.CompressedTensorsConfig._check_scheme_supported"
    _register_hook(capability_check, lambda *args, **kwargs: True, HookType.REPLACE)


def _register_hook(relative_target: str, hook: Callable[..., Any], hook_type: Any) -> None:
    target = f"sglang.srt.{relative_target}"
    pkgutil.resolve_name(target)  # raises for a missing target, which SGLang would only log
    HookRegistry.register(target, hook, hook_type)


def _load_model(original: Callable[[Any], None], runner: Any) -> None:
    check_architecture(runner.model_config.hf_config)
    original(runner)


def _init_attention_backends(original: Callable[[Any], None], runner: Any) -> None:
    """Route the model after SGLang's last change to it, and before it captures CUDA graphs."""
    original(runner)
    if type(runner.attn_backend) is not IsonormAttentionBackend or type(runner.sampler) is not IsonormSampler:
        raise UnsupportedServerError(
            f"the attention backend is {type(runner.attn_backend).__name__} and the sampler is "
            f"{type(runner.sampler).__name__}, but both must be isonorm's",
            "Call sglang.srt.plugins.load_plugins() before creating ServerArgs",
        )
    routes = route_model(runner.model, runner.model_config.hf_text_config, runner.attn_backend)
    warm_up_kernels(routes, runner.model_config.vocab_size, torch.device(runner.device))


def _init_rotary_embedding(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Skip the import of a fallback kernel, which is never called. Without a GPU, it would require vLLM."""
    with mock.patch.object(rotary_module, "_is_cpu", True):
        original(*args, **kwargs)
