"""FlashInfer's norms and block quantizers. `enable_pdl`, `backend` and `batch_invariant` have no effect."""

from isonorm.compat.flashinfer.dit import (
    fused_dit_gate_residual_layernorm_gamma_beta,
    fused_dit_gate_residual_layernorm_scale_shift,
    fused_dit_residual_layernorm_scale_shift,
)
from isonorm.compat.flashinfer.norm import (
    fused_add_rmsnorm,
    fused_add_rmsnorm_fp8_block_quant,
    fused_add_rmsnorm_quant,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    layernorm,
    layernorm_quant,
    rmsnorm,
    rmsnorm_quant,
)
from isonorm.compat.flashinfer.quantization import (
    SfLayout,
    add_rmsnorm_fp4quant,
    fp4_quantize,
    mxfp4_quantize,
    mxfp8_quantize,
    nvfp4_quantize,
    rmsnorm_fp4quant,
)

__all__ = [
    "SfLayout",
    "add_rmsnorm_fp4quant",
    "fp4_quantize",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_fp8_block_quant",
    "fused_add_rmsnorm_quant",
    "fused_dit_gate_residual_layernorm_gamma_beta",
    "fused_dit_gate_residual_layernorm_scale_shift",
    "fused_dit_residual_layernorm_scale_shift",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "layernorm_quant",
    "mxfp4_quantize",
    "mxfp8_quantize",
    "nvfp4_quantize",
    "rmsnorm",
    "rmsnorm_fp4quant",
    "rmsnorm_quant",
]
