"""No call allocates a temporary of its input's size. The exceptions are listed under Memory in docs/api.md."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

import isonorm
from isonorm import FP8, MXFP4, NVFP4, Rope
from isonorm.compat import aiter, flashinfer, sglang, trtllm, vllm
from support.tensors import BF16, E4M3, FP32, randn

WIDTH, EPS = 256, 1e-6
# Large enough that scales and the backward pass's partial sums, which grow with the SM count, are negligible.
ROW_COUNTS = {"cpu": 2**12, "cuda": 2**17}


class Operands:
    """x is `[2, tokens, WIDTH]` and `flat` is a matrix. Neither could be reshaped without a copy."""

    def __init__(self, layout, device):
        make_tensor, row_count = partial(randn, device=device), ROW_COUNTS[device.type]
        if layout == "transposed":
            self.x, self.flat = make_tensor(WIDTH, row_count // 2, 2).permute(2, 1, 0), make_tensor(WIDTH, row_count).T
        else:
            self.x, self.flat = (
                make_tensor(2, 1, WIDTH).expand(2, row_count // 2, WIDTH),
                make_tensor(WIDTH).expand(row_count, WIDTH),
            )
        self.y, self.h = (torch.zeros(row_count, WIDTH, dtype=BF16, device=device) for _ in range(2))
        self.quantized_data, self.scales = self.y.to(E4M3), self.y[:, :1].float()
        self.weight, self.matrix, self.one = make_tensor(WIDTH), make_tensor(16, WIDTH), torch.ones(1, device=device)
        self.rope, self.keys = Rope(*make_tensor(2, 1, 1, WIDTH // 2)), make_tensor(1, 1, 16, WIDTH)
        self.positions = torch.zeros(row_count, dtype=torch.int64, device=device)


def bind_backward(function, *inputs):
    """Run the forward pass of `function`, and return a callable that runs only the backward pass."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        results = tree_leaves(function(*leaves))
    return partial(torch.autograd.grad, results, leaves, [inputs[0]] * len(results), retain_graph=True)


def bind_compiled(function, *inputs):
    torch.compiler.reset()
    return partial(torch.compile(function, fullgraph=True), *inputs)


CALLS = {
    "rms_norm": lambda t: partial(isonorm.rms_norm, t.x, t.weight, quant=FP8("tensor")),
    "layer_norm": lambda t: partial(isonorm.layer_norm, t.x, mod_scale=t.x, mod_scale_bias=t.weight),
    "add_rms_norm": lambda t: partial(isonorm.add_rms_norm, t.x, t.x, t.weight, round_sum=False),
    "add_layer_norm": lambda t: partial(isonorm.add_layer_norm, t.flat, t.h, out=t.y, residual_out=t.h),
    "gated_add": lambda t: partial(isonorm.gated_add, t.x, t.x, t.x),
    "gated_rms_norm": lambda t: partial(isonorm.gated_rms_norm, t.x, t.x, t.weight),
    "silu_mul": lambda t: partial(isonorm.silu_mul, t.x, t.x),
    "gelu_mul": lambda t: partial(isonorm.gelu_mul, t.x, None),
    "rotary": lambda t: partial(isonorm.rotary, t.x, t.rope),
    "qk_rotary": lambda t: partial(isonorm.qk_rotary, t.x, t.x, t.rope),
    "qk_rms_norm": lambda t: partial(isonorm.qk_rms_norm, t.x, t.x, t.weight, t.weight, rope=t.rope),
    "quantize": lambda t: partial(isonorm.quantize, t.x, NVFP4("tensor")),
    "linear": lambda t: partial(isonorm.linear, t.x, t.matrix),
    "attention": lambda t: partial(isonorm.attention, t.x[None], t.keys, t.keys, causal=False),
    "quantized linear": lambda t: partial(isonorm.linear, *(isonorm.quantize(x, MXFP4()) for x in (t.y, t.matrix))),
    "dequantize": lambda t: isonorm.Quantized(t.quantized_data, t.scales, t.one).dequantize,
    "compiled in place": lambda t: bind_compiled(vllm.fused_add_rms_norm, t.y, t.h, t.weight, EPS),
    "norm backward": lambda t: bind_backward(isonorm.layer_norm, t.x, t.weight, t.weight),
    "add_norm backward": lambda t: bind_backward(isonorm.add_rms_norm, t.x, t.x, t.weight),
    "activation backward": lambda t: bind_backward(isonorm.silu_mul, t.x, t.x),
    "rotary backward": lambda t: bind_backward(lambda x: isonorm.rotary(x, t.rope), t.x),
    "aiter": lambda t: partial(aiter.add_rmsnorm_quant, t.quantized_data, t.flat, t.flat, t.h, t.scales, t.weight, EPS),
    "flashinfer fp4": lambda t: partial(
        flashinfer.add_rmsnorm_fp4quant, t.flat, t.h, t.weight, output_both_sf_layouts=True
    ),
    "flashinfer dit": lambda t: partial(flashinfer.fused_dit_residual_layernorm_scale_shift, t.x, t.x, t.x),
    "vllm fp4": lambda t: partial(vllm.scaled_fp4_quant, t.x, t.one),
    "vllm blocks": lambda t: partial(vllm.scaled_fp8_quant, t.flat, t.one.expand(2, 2)),
    "vllm qk": lambda t: partial(
        vllm.fused_qk_norm_rope,
        t.y,
        2,
        1,
        1,
        64,
        EPS,
        t.weight[:64],
        t.weight[:64],
        t.matrix[:, :64],
        True,
        t.positions,
    ),
    "sglang layer": lambda t: partial(sglang.RMSNorm(WIDTH, weight_dtype=FP32).to(t.y.device), t.y, t.h),
    "sglang static": lambda t: partial(sglang.static_quant_fp8, t.x, t.one, True),
    "trtllm": lambda t: partial(
        trtllm.fused_adaptive_layernorm, t.flat, None, None, t.y[:2], t.y[:2], len(t.y) // 2, EPS
    ),
}


@pytest.fixture(scope="module", params=["transposed", "broadcast"])
def tensors(request, device):
    return Operands(request.param, device)


@pytest.fixture(autouse=True)
def _stub_cpu_kernels(monkeypatch):
    """CPU kernels compile slowly and use only a fixed workspace. The host code still makes all its allocations."""
    monkeypatch.setattr(isonorm.runtime.plan_cache, "_plans", {})
    for name in ("rowwise.cpu.launch", "rowwise.cpu.backward_launch", "linear.cpu.launch", "attention.cpu.launch"):
        monkeypatch.setattr(f"isonorm.ops.{name}.compile_kernel", lambda *_: SimpleNamespace(address=0))
        monkeypatch.setattr(f"isonorm.ops.{name}.make_launcher", lambda *_: len)


def measure_allocations(function, device):
    """Return the results of `function` and the total bytes that it allocated, including those that it freed."""
    if device.type == "cuda":
        before = torch.cuda.memory_stats(device)["requested_bytes.all.allocated"]
        return function(), torch.cuda.memory_stats(device)["requested_bytes.all.allocated"] - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        results = function()
    return results, sum(max(event.nbytes(), 0) for event in profile.kineto_results.events())


def get_storage_sizes(tensors):
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if torch.is_tensor(t)}


@pytest.mark.parametrize("name", CALLS)
@torch.no_grad()
def test_temporaries_are_small(device, tensors, name):
    function = CALLS[name](tensors)
    function()  # the first call also builds a plan
    results, allocated_bytes = measure_allocations(function, device)
    input_storages = get_storage_sizes(vars(tensors).values())
    returned_bytes = sum(
        size for address, size in get_storage_sizes(tree_leaves(results)).items() if address not in input_storages
    )
    assert 0 <= allocated_bytes - returned_bytes < tensors.y.nbytes / 3


@pytest.mark.parametrize(("width", "gpu_copies"), [(5120, 0), (5121, 1)])
def test_only_wide_transposed_rows_on_a_gpu_are_copied(device, width, gpu_copies):
    x = randn(width, 400, device=device).T
    isonorm.rms_norm(x)
    y, allocated_bytes = measure_allocations(partial(isonorm.rms_norm, x), device)
    assert allocated_bytes - y.nbytes == x.nbytes * gpu_copies * (device.type == "cuda")
