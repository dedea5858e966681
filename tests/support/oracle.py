"""Float64 reference implementations, named after the operations. They share no code with the library."""

import torch


def norm(x, *, subtract_mean, eps, weight=None, bias=None, weight_offset=0.0, mod_scale=None, mod_shift=None):
    y = x.cpu().double()
    if subtract_mean:
        y = y - y[..., :1]  # exact, so that float64 does not cancel either
        y = y - y.mean(-1, keepdim=True)
    std = (y.square().mean(-1, keepdim=True) + eps).sqrt()
    y = y / std.masked_fill(std == 0, 1)
    if weight is not None:
        y = y * (weight.cpu().double() + weight_offset)
    if bias is not None:
        y = y + bias.cpu().double()
    if mod_scale is not None:
        y = y * (1 + mod_scale.cpu().double())
    if mod_shift is not None:
        y = y + mod_shift.cpu().double()
    return y


def activation(function, x, approximate="none"):
    x = x.cpu().double()
    if function == "silu_mul":
        return x * torch.sigmoid(x)
    if approximate == "tanh":  # (1 + tanh(u)) / 2 would cancel
        return x * torch.sigmoid(2 * (2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))
    return x * torch.special.erfc(-x / 2**0.5) / 2


def rotary(x, cos, sin, interleaved):
    """Rotary embedding as complex multiplication. `cos` and `sin` have one entry per pair."""
    pair_count, x = cos.shape[-1], x.cpu().double()
    a, b = (
        x[..., : 2 * pair_count].unflatten(-1, (-1, 2)).unbind(-1)
        if interleaved
        else x[..., : 2 * pair_count].chunk(2, -1)
    )
    z = torch.complex(a, b) * torch.complex(cos.cpu().double(), sin.cpu().double())
    return torch.cat(
        [torch.stack([z.real, z.imag], -1 if interleaved else -2).flatten(-2), x[..., 2 * pair_count :]], -1
    )


def attention(
    q, k, v, *, causal, window=None, key_start=None, key_end=None, origin=None, scale=None, softcap=None, sinks=None
):
    q, k, v = (t.cpu().double().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (q, k, v))
    (batch, _, query_count, head_size), key_index = q.shape, torch.arange(k.shape[2])
    start, end = (
        torch.tensor(default) if bound is None else bound.cpu().view(batch, 1, -1, 1)
        for bound, default in ((key_start, 0), (key_end, len(key_index)))
    )
    visible = (key_index >= start) & (key_index < end)
    if causal:
        query_position = (end.clamp(max=len(key_index)) - query_count).clamp(min=0) + torch.arange(query_count)[:, None]
        visible = visible & (key_index <= query_position) & (key_index > query_position - (window or len(key_index)))
    scores = q @ k.mT * (scale or head_size**-0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.cpu().double()[:, None, None].expand(batch, -1, query_count, 1)], -1)
    return scores.softmax(-1).nan_to_num(0)[..., : len(key_index)] @ v


def get_ulp(values, dtype):
    """Return the unit in the last place of `dtype` at each of `values`."""
    info = torch.finfo(dtype)
    return info.eps * values.abs().clamp(min=info.smallest_normal).log2().floor().exp2()
