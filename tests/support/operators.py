"""A call of every public operation, and a recorder of operator calls."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import isonorm
from isonorm import FP8, Rope
from support.tensors import FP32, randn


class OperatorRecorder(TorchDispatchMode):
    """Records each call of one of isonorm's operators."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, _, arguments, options=None):
        if operator.namespace == "isonorm":
            self.seen.append((operator, arguments))
        return operator(*arguments, **(options or {}))


def make_rope(x):
    return Rope(*x.detach()[:, :1].chunk(2, -1))


def make_cu_seqlens(x):
    """A sequence of one token, and one of all the others."""
    return torch.arange(3, device=x.device).pow(20).clamp(max=x.shape[0])


def run_in_place(x, weight):
    packed = torch.cat([x, x.flip(1)], 1)
    q, k = packed[:, :4], packed[:, 4:6]
    isonorm.qk_rms_norm(q, k, weight, weight, rope=make_rope(x), q_out=q, k_out=k)
    return packed, isonorm.rms_norm(packed[:, 6:], weight, out=packed[:, 6:])


def write_caches(x, weight):
    """The write alone, and then fused into other slots."""
    k, v = x.chunk(2, 1)
    k_cache, v_cache = (x.new_zeros(3, 2, 2, 64) for _ in "kv")
    slots = torch.arange(x.shape[0], device=x.device)
    isonorm.write_kv_cache(k, v, k_cache, v_cache, slots)
    cache = isonorm.KVCacheWrite(v, k_cache, v_cache, 2 - slots)
    return isonorm.qk_rms_norm(x, k, weight, weight, rope=make_rope(x), cache=cache), k_cache, v_cache


# Each takes x of [rows, 4, 64], and a weight of [64].
DIFFERENTIABLE_CALLS = {
    "rms_norm": lambda x, w: isonorm.rms_norm(x, w, rope=make_rope(x)),
    "layer_norm": lambda x, w: isonorm.layer_norm(x, w, mod_scale=x[:, :1], mod_scale_bias=x[0, 0].detach()),
    "add_rms_norm": lambda x, w: isonorm.add_rms_norm(x, x.detach(), w),
    "add_layer_norm": lambda x, w: isonorm.add_layer_norm(x.detach(), x, gate=w)[1],
    "gated_add": lambda x, w: isonorm.gated_add(x, x.detach(), w),
    "gated_rms_norm": lambda x, w: isonorm.gated_rms_norm(x.detach(), x, w),
    "silu_mul": isonorm.silu_mul,
    "gelu_mul": isonorm.gelu_mul,
    "rotary": lambda x, w: isonorm.rotary(x, make_rope(x)),
    "qk_rotary": lambda x, w: isonorm.qk_rotary(x, x[:, :2].detach(), make_rope(x)),
    "qk_rms_norm": lambda x, w: isonorm.qk_rms_norm(x, x[:, :2].detach(), None, w, rope=make_rope(x)),
    "log_softmax": lambda x, w: isonorm.log_softmax(x, temperature=0.7),
    "token_logprobs": lambda x, w: isonorm.token_logprobs(x, x.argmin(-1), temperature=w[:4].detach().abs()),
    "linear": lambda x, w: isonorm.linear(x, w.expand(8, 64)),
    "attention": lambda x, w: isonorm.attention(*[x.transpose(0, 1)[None]] * 3, causal=True, window=3),
    "varlen_attention": lambda x, w: isonorm.varlen_attention(x, x, x, make_cu_seqlens(x), causal=True, sinks=w[:4]),
}
CALLS = DIFFERENTIABLE_CALLS | {
    "write_kv_cache": write_caches,
    "quantize": lambda x, w: isonorm.quantize(x, FP8()),
    "in place": run_in_place,
}


class CallsModule(torch.nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = list(calls.values())

    def forward(self, x, weight):
        return [call(x, weight) for call in self.calls]


def make_inputs(device, rows=5, requires_grad=False):
    shapes = (rows, 4, 64), (64,)
    return tuple(randn(*shape, dtype=FP32, device=device, seed=rows).requires_grad_(requires_grad) for shape in shapes)
