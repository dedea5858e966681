"""A decoder block in FP8. Each norm and activation quantizes its output for the next GEMM."""

import torch

import isonorm
from isonorm import FP8, Rope

device = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS, WIDTH, HEADS, KV_HEADS, HEAD_SIZE = 100, 512, 8, 2, 64


def make_random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def make_weight(out_features, in_features):
    return isonorm.quantize(make_random(out_features, in_features) / in_features**0.5, FP8())


qkv_weight, out_weight = make_weight((HEADS + 2 * KV_HEADS) * HEAD_SIZE, WIDTH), make_weight(WIDTH, HEADS * HEAD_SIZE)
gate_up_weight, down_weight = make_weight(4 * WIDTH, WIDTH), make_weight(WIDTH, 2 * WIDTH)
norm_weights, head_weights = 1 + make_random(2, WIDTH) / 8, 1 + make_random(2, HEAD_SIZE) / 8
angles = torch.outer(torch.arange(TOKENS), 1e4 ** -torch.linspace(0, 1, HEAD_SIZE // 2)).to(device)
cos, sin = angles.cos(), angles.sin()


def run_block(h, start, kv_cache):
    """Run the block on `h`, the tokens from position `start`, and append their keys and values to `kv_cache`."""
    end = start + len(h)
    qkv = isonorm.linear(isonorm.rms_norm(h, norm_weights[0], quant=FP8()), qkv_weight)
    q, k, v = qkv.unflatten(1, (-1, HEAD_SIZE)).split([HEADS, KV_HEADS, KV_HEADS], 1)
    rope = Rope(cos, sin, torch.arange(start, end, device=device)[:, None])
    isonorm.qk_rms_norm(q, k, *head_weights, rope=rope, q_out=q, k_out=kv_cache[0, start:end])
    kv_cache[1, start:end] = v

    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, *kv_cache[:, :end]))
    attention_output = isonorm.attention(q, k, v, causal=True)[0].transpose(0, 1).flatten(1)
    update = isonorm.linear(isonorm.quantize(attention_output, FP8()), out_weight)
    y, h = isonorm.add_rms_norm(update, h, norm_weights[1], quant=FP8())
    return h + isonorm.linear(
        isonorm.silu_mul(*isonorm.linear(y, gate_up_weight).chunk(2, 1), quant=FP8()), down_weight
    )


def run_prefill(h, chunk_size):
    kv_cache = h.new_empty(2, TOKENS, KV_HEADS, HEAD_SIZE)
    return torch.cat(
        [run_block(h[start : start + chunk_size], start, kv_cache) for start in range(0, TOKENS, chunk_size)]
    )


hidden_states = make_random(TOKENS, WIDTH)
differing_count = int((run_prefill(hidden_states, TOKENS) != run_prefill(hidden_states, 7)).sum())
print(f"{differing_count} values differ between unchunked prefill and chunks of 7")
