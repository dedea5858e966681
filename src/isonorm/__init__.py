"""Deterministic, batch-invariant kernels for LLM and diffusion inference."""

from isonorm import nn
from isonorm.backends import fork  # noqa: F401 - a fork must be noticed even before the CPU back end is loaded
from isonorm.models.patch import PatchReport, patch
from isonorm.models.warm_up import warm_up
from isonorm.ops.attention.op import attention, varlen_attention
from isonorm.ops.linear.op import linear
from isonorm.ops.rowwise.activation import gelu_mul, silu_mul
from isonorm.ops.rowwise.gated_norm import gated_rms_norm
from isonorm.ops.rowwise.kv_cache import KVCacheWrite, write_kv_cache
from isonorm.ops.rowwise.norm import add_layer_norm, add_rms_norm, gated_add, layer_norm, rms_norm
from isonorm.ops.rowwise.quantize import quantize
from isonorm.ops.rowwise.rotary import qk_rms_norm, qk_rotary, rotary
from isonorm.ops.sampling.op import log_softmax, token_logprobs
from isonorm.quantized import Quantized
from isonorm.rope import Rope
from isonorm.schemes import FP8, INT8, MXFP4, MXFP8, NVFP4, Scheme

__version__ = "0.1.0"
__all__ = [
    "FP8",
    "INT8",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "KVCacheWrite",
    "PatchReport",
    "Quantized",
    "Rope",
    "Scheme",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "gated_add",
    "gated_rms_norm",
    "gelu_mul",
    "layer_norm",
    "linear",
    "log_softmax",
    "nn",
    "patch",
    "qk_rms_norm",
    "qk_rotary",
    "quantize",
    "rms_norm",
    "rotary",
    "silu_mul",
    "token_logprobs",
    "varlen_attention",
    "warm_up",
    "write_kv_cache",
]
