"""vLLM's RMSNorm and FP8 layers. `forward` itself is replaced, so no `custom_ops` setting bypasses it."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.custom_op import maybe_get_oot_by_class
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT

import isonorm
from isonorm.compat import vllm as ops
from isonorm.schemes import GROUP_SIZES


class IsonormRMSNorm(RMSNorm):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if self.variance_size_override is not None:
            return super().forward(x, residual)
        if not (self.pass_weight if residual is None else self.pass_weight_add):
            return _apply_rms_norm(x, residual, None, self.variance_epsilon, 0.0, False)
        weight = self.weight
        return _apply_rms_norm(x, residual, weight, self.variance_epsilon, 0.0, weight.dtype)


class IsonormGemmaRMSNorm(GemmaRMSNorm):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return _apply_rms_norm(x, residual, self.weight, self.variance_epsilon, 1.0, False)


class IsonormQuantFP8(QuantFP8):
    def forward(
        self, x: Tensor, scale: Tensor | None = None, scale_ub: Tensor | None = None, use_triton: bool = False
    ) -> tuple[Tensor, Tensor]:
        if (scale is not None) != self.static:
            raise ValueError(f"scale must be given if and only if static is True, got static={self.static}")
        if self.static or not self.is_group_quant:
            per_token, group_shape = self.use_per_token_if_dynamic, self.group_shape
            return ops.scaled_fp8_quant(x, scale, self.num_token_padding, scale_ub, per_token, None, group_shape)
        if self.group_size not in GROUP_SIZES or x.size(-1) % self.group_size or self._packs_scales():
            return super().forward(x, scale, scale_ub, use_triton)
        return ops.per_token_group_quant_fp8(
            x,
            self.group_size,
            column_major_scales=self.column_major_scales,
            tma_aligned_scales=self.tma_aligned_scales,
            use_ue8m0=self.use_ue8m0,
        )

    def _packs_scales(self) -> bool:
        """Return whether vLLM packs four scales per int32, for DeepGEMM on Blackwell."""
        may_pack = self.use_ue8m0 and self.use_deep_gemm_supported
        return may_pack and DeepGemmQuantScaleFMT.from_oracle() == DeepGemmQuantScaleFMT.UE8M0


def register_layers() -> None:
    for layer_class in (IsonormRMSNorm, IsonormGemmaRMSNorm, IsonormQuantFP8):
        (base_class,) = layer_class.__bases__
        if maybe_get_oot_by_class(base_class) is not layer_class:
            base_class.register_oot(layer_class)
            del layer_class.name  # set by `register_oot`; it would shadow the name that `custom_ops` matches


def _apply_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    round_before_weight: bool | torch.dtype,
) -> Any:
    """Apply RMSNorm with the rounding points of vLLM's `forward_native`, which vLLM compiles by default."""
    if weight is not None and torch.is_grad_enabled():
        weight = weight.detach()
    if residual is None:
        return isonorm.rms_norm(x, weight, eps, weight_offset=weight_offset, round_before_weight=round_before_weight)
    y, h = isonorm.add_rms_norm(
        x, residual, weight, eps, weight_offset=weight_offset, round_sum=False, round_before_weight=round_before_weight
    )
    return y, h if h.dtype == x.dtype else h.to(x.dtype)
