"""Launches each kind of GPU kernel, and reads back every result. Run it under compute-sanitizer."""

import torch

import isonorm
from isonorm import FP8, INT8, MXFP8, NVFP4
from isonorm.audit.bits import flatten_tensors
from isonorm.audit.inputs import make_edge_case_rows
from support.attention_cases import make_paged_cache, make_qkv, pack_sequences
from support.random_calls import RandomCall
from support.tensors import E4M3, FP16, FP32, randn


def run_rowwise():
    for configuration in range(34):
        yield RandomCall(configuration, 0).run("cuda", scattered=True)
    for row_count in (16, 33):  # rows split across programs, and streamed rows
        x = make_edge_case_rows((row_count, 140000), FP16, 0).cuda()
        yield isonorm.add_layer_norm(x, x.flip(-1))
    for scheme in (FP8((128, 128)), FP8("tensor", pad_rows=1000), NVFP4("tensor"), MXFP8()):
        yield isonorm.quantize(randn(600, 384, device="cuda"), scheme)


def run_transposed():
    for row_count, width in ((3001, 100), (403, 4100), (37, 9001)):
        x = make_edge_case_rows((row_count, width), FP16, 0).cuda().T.contiguous().T
        yield isonorm.add_layer_norm(x, x), isonorm.silu_mul(x, x), isonorm.rms_norm(x, out=x)


def run_gradients():
    for shape in ((300, 1001), (5, 10000)):
        leaves = [randn(*size, device="cuda").requires_grad_() for size in (shape, shape[1:], shape[1:])]
        yield torch.autograd.grad(isonorm.layer_norm(*leaves), leaves, leaves[0].detach())


def run_gemms():
    x, weight = randn(1500, 384, device="cuda"), randn(520, 384, device="cuda")
    for scheme in (None, FP8(), FP8(128), INT8(), NVFP4(1.0), MXFP8()):
        for row_count in (3, 70, 1500):
            yield isonorm.linear(
                *(isonorm.quantize(t, scheme) if scheme else t for t in (x[:row_count].clone(), weight))
            )


def run_attention():
    for dtype, size in ((FP16, 128), (FP32, 40)):
        q, k = randn(2, 4, 700, size, dtype=dtype, device="cuda"), randn(2, 2, 9000, size, dtype=dtype, device="cuda")
        for query_count, keys in (
            (1, k),
            (700, k[:, :, :800].clone()),
        ):  # a longer prefill takes racecheck many minutes
            yield isonorm.attention(q[:, :, :query_count].clone(), keys, keys, causal=True)


def run_paged_attention():
    q, k, v = make_qkv("cuda", 1100, head_dim=128)
    packed, cu_seqlens = pack_sequences([q[:, :, -1:], q[:, :, :0], q[:, :, :70]])
    for dtype in (q.dtype, E4M3):
        keys, values = ([t[:, :, :length].to(dtype) for length in (1100, 0, 70)] for t in (k, v))
        k_cache, v_cache, used, table = make_paged_cache(keys, values, 16)
        table[0, 3] = len(k_cache)  # an out-of-range page, which also takes the pass that contains NaN
        yield isonorm.varlen_attention(
            packed, k_cache, v_cache, cu_seqlens, seqused_k=used, block_table=table, causal=True
        )
    leaves = [t[:, :, :200].clone().requires_grad_() for t in (q, k, v)]
    yield torch.autograd.grad(isonorm.attention(*leaves, causal=True), leaves, leaves[0].detach())


def run_logprobs():
    logits = randn(3, 50257, device="cuda").requires_grad_()
    for logprobs in (isonorm.log_softmax(logits), isonorm.token_logprobs(logits, logits.argmin(-1))):
        yield logprobs, *torch.autograd.grad(logprobs.sum(), logits)


if __name__ == "__main__":
    for run_kernels in (
        run_rowwise,
        run_transposed,
        run_gradients,
        run_gemms,
        run_attention,
        run_paged_attention,
        run_logprobs,
    ):
        outputs = [tensor.detach().cpu() for results in run_kernels() for tensor in flatten_tensors(results)]
        print(f"{run_kernels.__name__}: {len(outputs)} results", flush=True)
