"""One block of diffusers' Wan with random weights: patched, against unpatched in eager mode and compiled."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import isonorm
from isonorm import Quantized
from isonorm.bench import reference, timing
from isonorm.bench.cases import HEAD_SIZE
from isonorm.bench.runner import Result, find_mismatch, measure_copy_time
from isonorm.models.forward import Forward, replacement_of
from isonorm.models.layers import FP8Linear

TEXT_TOKENS = 512
TOLERANCE = 0.05


class Model(NamedTuple):
    heads: int
    ffn_width: int
    tokens: int
    per_token: bool  # whether the modulation is per token


MODELS = {"wan2.1-14b": Model(40, 13824, 75600, False), "wan2.2-5b": Model(24, 14336, 27280, True)}


@torch.no_grad()
def measure_model(name: str, dtype: torch.dtype | None, device: torch.device) -> Iterator[Result]:
    from diffusers.models.transformers import transformer_wan

    model, dtype = MODELS[name], dtype or torch.bfloat16
    width = model.heads * HEAD_SIZE
    with device:
        unpatched = transformer_wan.WanTransformerBlock(
            width, model.ffn_width, model.heads, cross_attn_norm=True
        ).eval()
    for module in (unpatched.attn1, unpatched.attn2, unpatched.ffn):  # as in a checkpoint, the rest stays in float32
        module.to(dtype)
    inputs, make_random = _make_inputs(model, dtype, device), partial(torch.randn, dtype=dtype, device=device)

    def measure_blocks(label_suffix: str, blocks: dict[str, Any], bytes_moved: int = 0) -> Result:
        result = Result(f"{name} {label_suffix}", (model.tokens, width), str(dtype).removeprefix("torch."), bytes_moved)
        calls = {label: partial(block, *inputs) for label, block in blocks.items()}
        if mismatch := find_mismatch(calls["isonorm"]().float(), calls["pytorch"]().float(), TOLERANCE):
            result.failures["isonorm"] = mismatch
        timed = {label: [call] for label, call in calls.items() if label not in result.failures}
        copy_time = {"copy": measure_copy_time(bytes_moved, device)} if bytes_moved else {}
        if copy_time and device.type == "cuda":  # a skipped GEMM's host overhead exceeds a norm's GPU time
            for (call,) in timed.values():
                call()
            result.graph = copy_time | timing.measure_graph_times(timed, timing.ROUND_SECONDS)
            torch.cuda.empty_cache()
        else:
            result.eager = copy_time | timing.measure_eager_times(timed, device)
        return result

    for fp8 in (False, True):
        patched, unpatched_copy = (
            copy.deepcopy(unpatched, {id(parameter): parameter for parameter in unpatched.parameters()})
            for _ in range(2)
        )
        isonorm.patch(patched, only_norms=True, fp8=fp8)
        suffix = ", FP8" if fp8 else ""
        yield measure_blocks(f"block{suffix}", {"isonorm": patched, "pytorch": unpatched})

        _skip_gemms(patched, unpatched_copy, model.tokens, make_random, fp8)
        attention_output = make_random(1, model.tokens, model.heads, HEAD_SIZE)
        torch.compiler.reset()
        blocks = {
            "isonorm": patched,
            "pytorch": unpatched_copy,
            "compile": torch.compile(unpatched_copy, dynamic=False, fullgraph=True),
        }
        with mock.patch.object(transformer_wan, "dispatch_attention_fn", partial(_skip_gemm, attention_output)):
            result = measure_blocks(f"without GEMMs{suffix}", blocks, _count_min_bytes(model, dtype, fp8))
        yield result


def _make_inputs(model: Model, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    width, make_random = model.heads * HEAD_SIZE, partial(torch.randn, dtype=dtype, device=device)
    angles = torch.randn(1, model.tokens, 1, HEAD_SIZE // 2, device=device).repeat_interleave(2, -1)
    temb = make_random((1, model.tokens, 6, width) if model.per_token else (1, 6, width)) / 4
    return make_random(1, model.tokens, width), make_random(1, TEXT_TOKENS, width), temb, (angles.cos(), angles.sin())


def _count_min_bytes(model: Model, dtype: torch.dtype, fp8: bool) -> int:
    """Count the traffic of the Q, K and cross-attention Q norms, three sums, three norms, the modulation and GELU."""
    pass_count = 3 * 2 + 3 * 3 + 1 + (6 if model.per_token else 0)
    row_bytes = model.heads * HEAD_SIZE * (pass_count * dtype.itemsize + 3 * (1 if fp8 else dtype.itemsize))
    return model.tokens * (row_bytes + 2 * model.ffn_width * dtype.itemsize + 2 * HEAD_SIZE * 4)


@torch.library.custom_op("isonorm_bench::fake_gemm", mutates_args=("out",))
def _fake_gemm(out: Tensor, inputs: list[Tensor]) -> None:
    """A no-op that the compiler treats like a GEMM: it needs `inputs` in memory, and writes `out`."""


def _skip_gemm(out: Tensor, *inputs: Any, **_: Any) -> Tensor:
    _fake_gemm(out, [tensor for x in inputs for tensor in ((x.data, x.scale) if isinstance(x, Quantized) else (x,))])
    return out


class _SkippedFP8Linear(FP8Linear):
    def apply(self, module: Any, x: Tensor | Quantized) -> Tensor:
        return _skip_gemm(module.result, x)


def _skip_gemms(patched: Any, unpatched: Any, tokens: int, make_random: Callable[..., Tensor], fp8: bool) -> None:
    """Make each linear layer return a fixed tensor. With `fp8`, `unpatched` quantizes each norm's output once."""
    for (name, patched_module), unpatched_module in zip(patched.named_modules(), unpatched.modules(), strict=True):
        if hasattr(patched_module, "out_features"):
            result = make_random(
                1, TEXT_TOKENS if name in ("attn2.to_k", "attn2.to_v") else tokens, patched_module.out_features
            )
            patched_module.result, unpatched_module.forward = result, partial(_skip_gemm, result)
            patched_module.forward = (
                Forward(patched_module, _SkippedFP8Linear())
                if replacement_of(patched_module)
                else unpatched_module.forward
            )
    if not fp8:
        return
    for module in (unpatched.attn1, unpatched.attn2, unpatched.ffn):
        module.register_forward_pre_hook(lambda _, x: (reference.quantize(x[0], FP8Linear.scheme.encoding), *x[1:]))
