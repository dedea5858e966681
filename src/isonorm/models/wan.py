"""The blocks of diffusers' Wan 2.1 and 2.2 transformers, with their norms, sums and rotations fused.

A submodule that has hooks, or whose forward has been wrapped since, is called normally, which loses only its fusion.
Pickles name these classes.
"""

from dataclasses import dataclass
from typing import Any

from diffusers.models.transformers import transformer_wan
from torch import Tensor, nn

from isonorm.models.behaviour import Behaviour
from isonorm.models.forward import Block, Replacement, has_hooks, replacement_of
from isonorm.models.layers import FP8Linear, is_plain_linear
from isonorm.ops.rowwise.norm import add_layer_norm, gated_add, layer_norm
from isonorm.rope import Rope


@dataclass(frozen=True)
class WanBlock(Block):
    def apply(
        self, block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
    ) -> Tensor:
        norm1, norm2, norm3 = block.norm1, block.norm2, block.norm3
        skips_norm2 = isinstance(norm2, nn.Identity) and not has_hooks(norm2)
        if not (_can_be_fused(norm1) and (skips_norm2 or _can_be_fused(norm2)) and _can_be_fused(norm3)):
            return type(block).forward(block, hidden_states, encoder_hidden_states, temb, rotary_emb)
        h, dtype = hidden_states, hidden_states.dtype
        before_attention, attention_gate, before_ffn, ffn_gate = _get_modulation_options(block.scale_shift_table, temb)

        y = layer_norm(h, *_get_affine_arguments(norm1), **before_attention, quant=_get_quant_scheme(block.attn1))
        update = block.attn1(y, None, None, rotary_emb)
        if skips_norm2:
            y = h = gated_add(update, h, **attention_gate)
        else:
            y, h = add_layer_norm(
                update,
                h,
                *_get_affine_arguments(norm2),
                **attention_gate,
                out_dtype=dtype,
                quant=_get_quant_scheme(block.attn2),
            )
        update = block.attn2(y, encoder_hidden_states, None, None)
        y, h = add_layer_norm(
            update, h, *_get_affine_arguments(norm3), **before_ffn, out_dtype=dtype, quant=_get_quant_scheme(block.ffn)
        )
        return gated_add(block.ffn(y), h, **ffn_gate)

    def __str__(self) -> str:
        return "adaptive LayerNorms and gated residuals, fused"


@dataclass(frozen=True)
class WanAttention(Block):
    """Calls diffusers' processor and attention backends, with QK norms that also apply the rotary embedding."""

    def apply(
        self,
        attention: Any,
        hidden_states: Any,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
        **kwargs: Any,
    ) -> Tensor:
        processor, norms = attention.processor, (attention.norm_q, attention.norm_k)
        if rotary_emb is not None and _has_default_processor(attention) and all(_can_be_fused(norm) for norm in norms):
            cos, sin = (table[:, :, 0].float() for table in rotary_emb)
            rope = Rope(cos, sin, interleaved=True, per_column=True, head_size=cos.shape[-1])
            attention, rotary_emb = _RotaryNormProxy(attention, rope), None
        return processor(attention, hidden_states, encoder_hidden_states, attention_mask, rotary_emb, **kwargs)

    def __str__(self) -> str:
        return "QK norm and rotary embedding, fused"


class _RotaryNormProxy:
    """A proxy for an attention module during one call."""

    def __init__(self, attention: Any, rope: Rope) -> None:
        self.attention = attention
        self.rope = rope

    def __getattr__(self, name: str) -> Any:
        return getattr(self.attention, name)

    def norm_q(self, q: Tensor) -> Tensor:
        return replacement_of(self.attention.norm_q).apply(self.attention.norm_q, q, rope=self.rope)

    def norm_k(self, k: Tensor) -> Tensor:
        return replacement_of(self.attention.norm_k).apply(self.attention.norm_k, k, rope=self.rope)


def find_replacements(model: nn.Module, fp8: bool) -> dict[nn.Module, Replacement]:
    replacements: dict[nn.Module, Replacement] = {}
    block: Any
    for block in model.modules():
        if type(block).forward is transformer_wan.WanTransformerBlock.forward:
            replacements |= {block: WanBlock(), block.attn1: WanAttention(), block.attn2: WanAttention()}
            input_linears = [
                linear for sublayer in (block.attn1, block.attn2, block.ffn) for linear in _get_input_linears(sublayer)
            ]
            replacements |= {linear: FP8Linear() for linear in input_linears if fp8 and is_plain_linear(linear)}
    return replacements


def _get_modulation_options(table: Tensor, temb: Tensor) -> list[dict[str, Any]]:
    """Return the options of norm, gated add, norm, gated add. With per-token modulation, the kernels add `table`."""
    names = ("mod_shift", "mod_scale", "gate") * 2
    if temb.ndim == 3:
        options = [{name: chunk} for name, chunk in zip(names, (table + temb.float()).split(1, 1), strict=True)]
    else:
        options = [{name: temb[:, :, k], f"{name}_bias": table[0, k]} for k, name in enumerate(names)]
    return [options[0] | options[1], options[2], options[3] | options[4], options[5]]


def _get_affine_arguments(norm: Any) -> tuple[Tensor | None, Tensor | None, float]:
    return norm.weight, norm.bias, norm.eps


def _can_be_fused(norm: nn.Module) -> bool:
    return isinstance(replacement_of(norm), Behaviour) and not has_hooks(norm)


def _has_default_processor(attention: Any) -> bool:
    return type(attention.processor) is transformer_wan.WanAttnProcessor


def _get_input_linears(sublayer: Any) -> list[nn.Module]:
    """Return the linear layers that read the input of an attention module or of the feed-forward network."""
    if not hasattr(sublayer, "processor"):
        return [sublayer.net[0].proj]
    if sublayer.is_cross_attention:
        return [sublayer.to_q]
    return [sublayer.to_qkv] if sublayer.fused_projections else [sublayer.to_q, sublayer.to_k, sublayer.to_v]


def _get_quant_scheme(sublayer: Any) -> Any:
    """Return the scheme for the norm before `sublayer`, or None unless only FP8 linear layers read its result."""
    linears = _get_input_linears(sublayer)
    if not all(isinstance(replacement_of(linear), FP8Linear) for linear in linears):
        return None
    if hasattr(sublayer, "processor"):
        call_path, is_direct = [sublayer], replacement_of(sublayer) is not None and _has_default_processor(sublayer)
    else:
        call_path = [sublayer, sublayer.net[0]]
        is_direct = not any("forward" in module.__dict__ for module in call_path)
    return FP8Linear.scheme if is_direct and not any(has_hooks(module) for module in call_path + linears) else None
