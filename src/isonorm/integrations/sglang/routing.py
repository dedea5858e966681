"""Walks a loaded SGLang model, and replaces the `forward` of each module or refuses the model."""

import functools
from typing import Any

from torch import Tensor, nn

from isonorm.integrations import layers
from isonorm.integrations.checks import UnsupportedServerError
from isonorm.integrations.layers import GEMMA_NORM, LLAMA_NORM
from isonorm.integrations.rotary_tables import compute_rotary_tables
from isonorm.integrations.sglang.attention_backend import IsonormAttentionBackend, get_window
from isonorm.integrations.sglang.routes import (
    AttentionRoute,
    MLPRoute,
    NormRoute,
    OutputLayerRoute,
    Route,
    VisionRoute,
)

ARCHITECTURES = (
    "LlamaForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Gemma3ForCausalLM",
    "LlavaQwenForCausalLM",
)
_MODEL_REMEDY = f"Serve one of {', '.join(ARCHITECTURES)}"
# If one of these is set, SGLang's model computes a different function from transformers'.
_UNSUPPORTED_CONFIG_FIELDS = (
    "attn_logit_softcapping",
    "enable_lm_head_fp32",
    "enable_lm_head_output_fp32",
    "final_logit_softcapping",
    "mlp_bias",
    "use_bidirectional_attention",
)


def check_architecture(config: Any) -> None:
    """Raise UnsupportedServerError before the weights are loaded. `route_model` checks the loaded modules."""
    if not config.architectures or config.architectures[0] not in ARCHITECTURES:
        raise UnsupportedServerError(f"the architecture {config.architectures} is not supported", _MODEL_REMEDY)
    for field in _UNSUPPORTED_CONFIG_FIELDS:
        if value := getattr(config, field, None):
            raise UnsupportedServerError(f"{field} must be unset, got {value!r}", "Serve a model without it")


def route_model(model: nn.Module, config: Any, backend: IsonormAttentionBackend) -> list[Route]:
    """Route every module of `model` through isonorm, in place, and return the routes.

    Raises:
        UnsupportedServerError: A module's exact class is unknown, or it has hooks or an unsupported option.
    """
    router = _Router(config, backend)
    router.route_module("model", model)
    return router.routes


class _Router:
    def __init__(self, config: Any, backend: IsonormAttentionBackend) -> None:
        self.config, self.backend = config, backend
        self.routes: list[Route] = []
        self.rotary_tables: dict[str, tuple[Tensor, Tensor]] = {}
        self.visited_modules: set[nn.Module] = set()

    def route_module(self, name: str, module: Any) -> None:
        if module in self.visited_modules:  # a tied output layer is also the embedding
            return
        self.visited_modules.add(module)
        if "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks:
            raise UnsupportedServerError(f"{name} has a hook or a replaced forward", "Disable what installs it")
        match f"{type(module).__module__}.{type(module).__name__}".removeprefix("sglang.srt."):
            case (
                "models.llama.LlamaForCausalLM"
                | "models.qwen2.Qwen2ForCausalLM"
                | "models.qwen3.Qwen3ForCausalLM"
                | "models.gemma3_causal.Gemma3ForCausalLM"
            ):
                self._route_output_layer(module)
                self._route_children(name, module)
            case (
                "torch.nn.modules.container.ModuleList"
                | "models.llama.LlamaModel"
                | "models.llama.LlamaDecoderLayer"
                | "models.qwen2.Qwen2Model"
                | "models.qwen2.Qwen2DecoderLayer"
                | "models.qwen3.Qwen3Model"
                | "models.qwen3.Qwen3DecoderLayer"
                | "models.gemma3_causal.Gemma3TextModel"
                | "models.gemma3_causal.Gemma3DecoderLayer"
            ):
                self._route_children(name, module)
            case "models.llava.LlavaQwenForCausalLM":
                self.routes.append(VisionRoute(module))
                self.visited_modules |= {module.vision_tower, module.multi_modal_projector}
                self._route_children(name, module)
            case "models.llama.LlamaAttention" | "models.qwen2.Qwen2Attention":
                self._route_attention(name, module, None)
            case "models.qwen3.Qwen3Attention":
                self._route_attention(name, module, (module.q_norm.variance_epsilon, LLAMA_NORM))
            case "models.gemma3_causal.Gemma3Attention":
                self._route_attention(name, module, (module.q_norm.eps, GEMMA_NORM))
            case "models.llama.LlamaMLP" | "models.qwen2.Qwen2MLP":
                self._install_route(module, MLPRoute(module, "silu"))
            case "models.gemma3_causal.Gemma3MLP":
                self._install_route(module, MLPRoute(module, "gelu_tanh"))
            case "layers.layernorm.RMSNorm":
                self._install_route(module, NormRoute(module, module.variance_epsilon, LLAMA_NORM))
            case "layers.layernorm.Gemma3RMSNorm":
                self._install_route(module, NormRoute(module, module.eps, GEMMA_NORM))
            case "models.gemma3_causal.Gemma3TextScaledWordEmbedding":
                scale = layers.round_embedding_scale(module.embed_scale, module.weight.dtype)
                module.forward = functools.partial(layers.apply_scaled_embedding, weight=module.weight, scale=scale)
            case "models.gemma3_causal.Gemma3RotaryEmbedding":
                module.forward = lambda x, positions: None  # `AttentionRoute` reads its own tables
            case (
                "layers.vocab_parallel_embedding.VocabParallelEmbedding"
                | "layers.vocab_parallel_embedding.ParallelLMHead"
            ):
                _check_embedding(name, module)
            case "layers.logits_processor.LogitsProcessor":
                pass  # see `_route_output_layer`
            case "layers.pooler.Pooler":
                pass  # only called with --is-embedding, which is refused
            case class_path:
                raise UnsupportedServerError(f"{name} is a {class_path}, which is not supported", _MODEL_REMEDY)

    def _route_children(self, name: str, module: nn.Module) -> None:
        for child_name, child in module.named_children():
            self.route_module(f"{name}.{child_name}", child)

    def _install_route(self, module: Any, route: Route) -> None:
        module.forward = route
        self.routes.append(route)

    def _route_output_layer(self, model: Any) -> None:
        route, processor = OutputLayerRoute(model.lm_head), model.logits_processor
        processor._compute_lm_head = route
        processor.input_logprob_processor.enable_fast_input_logprobs = False  # that path does not call `log_softmax`
        self.routes.append(route)

    def _route_attention(self, name: str, module: Any, qk_norm: tuple[float, layers.NormStyle] | None) -> None:
        config, rotary_embedding = self.config, module.rotary_emb
        layer_types = getattr(config, "layer_types", None)
        layer_type = layer_types[module.attn.layer_id] if layer_types else "full_attention"
        expected_window = config.sliding_window if layer_type == "sliding_attention" else None
        if get_window(module.attn) != expected_window:
            raise UnsupportedServerError(
                f"the sliding window of {name} must be {expected_window}, got {get_window(module.attn)} from SGLang",
                "Disable the sliding window in the model's configuration",
            )
        if not rotary_embedding.is_neox_style or rotary_embedding.rotary_dim != module.head_dim:
            raise UnsupportedServerError(f"the rotary embedding of {name} is interleaved or partial", _MODEL_REMEDY)
        if layer_type not in self.rotary_tables:
            self.rotary_tables[layer_type] = compute_rotary_tables(
                _get_rope_parameters(config, layer_type, rotary_embedding.base),
                module.head_dim,
                config.max_position_embeddings,
                self.backend.max_sequence_length,
                module.qkv_proj.params_dtype,
                self.backend.get_kv_caches(module.attn)[0].device,
            )
        self._install_route(module, AttentionRoute(module, self.backend, self.rotary_tables[layer_type], qk_norm))


def _get_rope_parameters(config: Any, layer_type: str, default_theta: float) -> dict[str, Any]:
    """Gemma 3 has parameters for each layer type. LLaVA's configuration may have none, or the legacy key "type"."""
    parameters = getattr(config, "rope_parameters", None) or {}
    parameters = parameters.get(layer_type, parameters)
    return {"rope_type": parameters.get("type", "default"), "rope_theta": default_theta} | parameters


def _check_embedding(name: str, module: Any) -> None:
    method_name = type(module.quant_method).__name__
    if method_name not in ("UnquantizedEmbeddingMethod", "UnquantizedLinearMethod"):
        raise UnsupportedServerError(
            f"the weight of {name} is quantized or packed by {method_name}", "Serve a checkpoint that has it in 16 bits"
        )
