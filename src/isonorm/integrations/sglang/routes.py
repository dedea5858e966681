"""The replacements for the `forward` of SGLang's modules. Each can also compile the kernels that it calls."""

from types import SimpleNamespace
from typing import Any, Literal, Protocol

import torch
from sglang.srt.model_executor.forward_mode import ForwardMode
from torch import Tensor

import isonorm
from isonorm import KVCacheWrite, Rope
from isonorm.integrations import layers
from isonorm.integrations.layers import NormStyle, QKNorm
from isonorm.integrations.sglang.attention_backend import IsonormAttentionBackend
from isonorm.integrations.sglang.linear import make_linear_function


class Route(Protocol):
    def warm_up(self, token_count: int) -> None:
        """Run on zeros, with the dtypes and strides of a forward pass of `token_count` tokens."""


class NormRoute:
    def __init__(self, module: Any, eps: float, style: NormStyle) -> None:
        self.module, self.eps, self.style = module, eps, style

    def __call__(self, x: Tensor, residual: Tensor | None = None, post_residual_addition: None = None) -> Any:
        if post_residual_addition is not None:
            raise ValueError(f"post_residual_addition must be None, got {type(post_residual_addition).__name__}")
        return layers.apply_norm(x, residual, self.module.weight.data, self.eps, self.style)

    def warm_up(self, token_count: int) -> None:
        x = self.module.weight.new_zeros(token_count, len(self.module.weight))
        self(x)
        self(x, x.clone())


class MLPRoute:
    """Bypasses SGLang's fused GEMM and quantization kernels, which it selects by the batch size."""

    def __init__(self, module: Any, activation: Literal["silu", "gelu_tanh"]) -> None:
        self.module, self.activation = module, activation
        self.gate_up, self.down = make_linear_function(module.gate_up_proj), make_linear_function(module.down_proj)

    def __call__(self, x: Tensor, forward_batch: Any = None) -> Tensor:
        return self.down(layers.apply_gated_activation(self.gate_up(x), self.activation))

    def warm_up(self, token_count: int) -> None:
        self(_make_zero_input(self.module.gate_up_proj, token_count))


class AttentionRoute:
    """The QKV projection, QK norm, rotary embedding, cache write, attention and output projection."""

    def __init__(
        self,
        module: Any,
        backend: IsonormAttentionBackend,
        rotary_tables: tuple[Tensor, Tensor],
        qk_norm: tuple[float, NormStyle] | None,
    ) -> None:
        """`qk_norm` is the eps and style of the module's `q_norm` and `k_norm`, or None if it has neither."""
        self.module, self.backend, self.rotary_tables, self.qk_norm = module, backend, rotary_tables, qk_norm
        self.qkv, self.output = make_linear_function(module.qkv_proj), make_linear_function(module.o_proj)

    def __call__(
        self, positions: Tensor, hidden_states: Tensor, forward_batch: Any, position_embeddings: None = None
    ) -> Tensor:
        q, k, v, is_cached = self._project(positions, hidden_states, forward_batch)
        return self.output(self.module.attn(q, k, v, forward_batch, save_kv_cache=not is_cached))

    def warm_up(self, token_count: int) -> None:
        """Every token is written to slot 0, which SGLang reserves for padding."""
        x = _make_zero_input(self.module.qkv_proj, token_count)
        zeros = torch.zeros(token_count, dtype=torch.int64, device=x.device)
        for mode, lengths in (
            (ForwardMode.DECODE, zeros + 1),
            (ForwardMode.EXTEND, zeros + 1),
            (ForwardMode.EXTEND, zeros[:1] + token_count),
        ):
            batch = SimpleNamespace(
                forward_mode=mode,
                seq_lens=lengths,
                seq_lens_cpu=lengths.cpu(),
                extend_seq_lens=lengths,
                req_pool_indices=zeros[: len(lengths)],
                out_cache_loc=zeros,
            )
            self.backend.init_forward_metadata(batch)
            q, k, v, is_cached = self._project(zeros, x, batch)
            self.output(self.backend.forward_extend(q, k, v, self.module.attn, batch, not is_cached))

    def _project(self, positions: Tensor, x: Tensor, forward_batch: Any) -> tuple[Tensor, Tensor, Tensor, bool]:
        """Return q, k, v and whether k and v were written to the cache.

        Only decode fuses the write. A prefill graph pads its tokens, and removes the padding only for the backend.
        """
        module, cache, norm = self.module, None, None
        head_counts = module.num_heads, module.num_kv_heads, module.num_kv_heads
        q, k, v = self.qkv(x).unflatten(-1, (-1, module.head_dim)).split(head_counts, -2)
        if forward_batch.forward_mode.is_decode():
            cache = KVCacheWrite(v, *self.backend.get_kv_caches(module.attn), forward_batch.out_cache_loc)
        if self.qk_norm is not None:
            norm = QKNorm(module.q_norm.weight.data, module.k_norm.weight.data, *self.qk_norm)
        q, k = layers.apply_rotary(q, k, Rope(*self.rotary_tables, positions.view(-1, 1)), norm, cache)
        return q.flatten(1), k, v, cache is not None


class OutputLayerRoute:
    """Replaces `LogitsProcessor._compute_lm_head`. The logits are rounded to the model's dtype, as in transformers."""

    def __init__(self, lm_head: Any) -> None:
        self.lm_head = lm_head

    def __call__(self, hidden_states: Tensor, lm_head: Any, embedding_bias: Any = None, out: Any = None) -> Tensor:
        return isonorm.linear(hidden_states, lm_head.weight.data, embedding_bias)

    def warm_up(self, token_count: int) -> None:
        weight = self.lm_head.weight
        self(weight.new_zeros(token_count, weight.shape[1]), self.lm_head)


class VisionRoute:
    """LLaVA's vision tower and projector. They are transformers modules, so `patch` routes them."""

    def __init__(self, model: Any) -> None:
        self.model = model
        if hasattr(model.vision_tower, "head"):  # SigLIP's pooling head is not invariant, and LLaVA ignores its output
            model.vision_tower.use_head = False
            del model.vision_tower.head
        isonorm.patch(model.vision_tower)
        isonorm.patch(model.multi_modal_projector)

    def warm_up(self, token_count: int) -> None:
        """Encode `token_count` images. SGLang's image processor returns float16."""
        model = self.model
        shape = token_count, model.vision_tower.config.num_channels, model.image_size, model.image_size
        model.encode_images(torch.zeros(shape, dtype=torch.float16, device=model.vision_tower.device))


def _make_zero_input(linear: Any, token_count: int) -> Tensor:
    return torch.zeros(token_count, linear.input_size, dtype=linear.params_dtype, device=linear.weight.device)
