"""Hooks on SGLang's resolution of its server arguments. Each takes the arguments and the step that it wraps."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.environ import envs

from isonorm.integrations.checks import SettingRule, UnsupportedServerError, check_settings

BACKEND_NAME = "isonorm"

RULES = (
    SettingRule("device", "this device", ("cuda", "cpu")),
    SettingRule("attention_backend", "another attention backend", (BACKEND_NAME,)),
    SettingRule("prefill_attention_backend", "another attention backend", (BACKEND_NAME,)),
    SettingRule("decode_attention_backend", "another attention backend", (BACKEND_NAME,)),
    SettingRule("sampling_backend", "another sampler", (BACKEND_NAME,)),
    SettingRule("tp_size", "tensor parallelism", (1,)),
    SettingRule("pp_size", "pipeline parallelism", (1,)),
    SettingRule("dp_size", "data parallelism", (1,)),
    SettingRule("attn_dp_size", "data-parallel attention", (1,)),
    SettingRule("attn_cp_size", "context parallelism", (1,)),
    SettingRule("dcp_size", "context parallelism", (1,)),
    SettingRule("disaggregation_mode", "disaggregation", ("null",)),
    SettingRule("encoder_only", "disaggregation"),
    SettingRule("language_only", "disaggregation"),
    SettingRule("enable_lora", "LoRA"),
    SettingRule("lora_paths", "LoRA", ([],)),
    SettingRule("speculative_algorithm", "speculative decoding"),
    SettingRule("dllm_algorithm", "diffusion decoding"),
    SettingRule("training_free_loop", "repeating layers"),
    SettingRule("is_embedding", "serving embeddings"),
    SettingRule("enable_mis", "multi-item scoring"),
    SettingRule("enable_watermark", "watermarking"),
    SettingRule("model_impl", "this model implementation", ("auto", "sglang")),
    SettingRule("kv_cache_dtype", "a quantized KV cache", ("auto", "bf16", "bfloat16")),
    SettingRule("enable_page_major_kv_layout", "this KV cache layout"),
    SettingRule("enable_unified_memory", "this KV cache layout"),
    SettingRule("prefill_only_disable_kv_cache", "attention without a KV cache"),
    SettingRule("enable_hisparse", "sparse attention"),
    SettingRule("enable_hierarchical_cache", "an external KV cache"),
    SettingRule("enable_unified_cache_external_linker", "an external KV cache"),
    SettingRule("enable_lmcache", "an external KV cache"),
    SettingRule("enable_flexkv", "an external KV cache"),
    SettingRule("cpu_offload_gb", "weight offloading", (0,)),
    SettingRule("offload_group_size", "weight offloading", (-1,)),
    SettingRule("weight_cache_mode", "sharing weights between processes", ("off",)),
    SettingRule("startup_weight_load_mode", "deferred weight loading", ("serial",)),
    SettingRule("enable_deterministic_inference", "SGLang's own deterministic mode"),
    SettingRule("rl_on_policy_target", "SGLang's own deterministic mode"),
    SettingRule("enable_fp32_lm_head", "a float32 output layer"),
    SettingRule("enable_tf32_matmul", "TF32"),
    SettingRule("enable_torch_compile", "torch.compile"),
    SettingRule("enable_two_batch_overlap", "two-batch overlap"),
    SettingRule("enable_nvidia_megakernel", "a whole-model kernel"),
    SettingRule("enable_amd_monokernel", "a whole-model kernel"),
    SettingRule("forward_hooks", "a forward hook", ([],)),
)

ResolutionStep = Callable[[Any], None]


def check_requested_settings(server_args: Any, previous: ResolutionStep) -> None:
    """Run first, so that SGLang neither overwrites an unsupported setting nor fails on it with another message."""
    if envs.SGLANG_USE_AITER.get():
        raise UnsupportedServerError("AITER's fused kernels bypass the replaced layers", "Set SGLANG_USE_AITER=0")
    check_settings(resolving_view(server_args), RULES)
    previous(server_args)


def select_backends(server_args: Any, previous: ResolutionStep) -> None:
    """Override the defaults of the device and the model. Sliding-window layers share the pool of the other layers."""
    declare_resolution(
        server_args,
        BACKEND_NAME,
        attention_backend=BACKEND_NAME,
        sampling_backend=BACKEND_NAME,
        disable_hybrid_swa_memory=True,
    )
    previous(server_args)


def check_resolved_settings(server_args: Any, previous: ResolutionStep) -> None:
    """Run last, to see the settings that SGLang derives from the model and the environment."""
    previous(server_args)
    settings = resolving_view(server_args)
    check_settings(settings, RULES)
    if settings.cuda_graph_config.prefill.backend == "full":
        raise UnsupportedServerError(
            "prefill attention cannot be captured in a CUDA graph", "Pass --cuda-graph-backend-prefill breakable"
        )
