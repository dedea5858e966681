"""Recorded digests of results. Every device must reproduce them, in every release."""

import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

import isonorm
from isonorm import FP8, INT8, MXFP4, MXFP8, NVFP4, Quantized, Rope
from isonorm.audit import inputs
from isonorm.audit.bits import count_differing_rows, flatten_tensors, to_canonical_bits
from isonorm.core.int_math import cdiv

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32
LARGE_BATCH_ELEMENTS, LARGE_BATCH_ROWS = 2**22, 512  # enough to select a GPU's large-batch launch configuration


class DigestCase(NamedTuple):
    """A call of `function`, with x of `shape` and `dtype`. A tensor in `arguments` is a `(shape, dtype)` tuple."""

    function: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    arguments: dict[str, Any]
    digest: str

    def make_arguments(self) -> dict[str, Any]:
        arguments = {}
        for seed, (name, value) in enumerate({"x": (self.shape, self.dtype), **self.arguments}.items()):
            make_rows = inputs.make_edge_case_rows if name in ("x", "residual") else inputs.make_typical_rows
            arguments[name] = make_rows(value[0], value[1], seed) if isinstance(value, tuple) else value
        return arguments


def _make_tensor_specs(shape: tuple[int, ...], dtype: torch.dtype, *names: str) -> dict[str, Any]:
    return dict.fromkeys(names, (shape, dtype))


# One case per tile width. Float32 outputs expose any change in the reduction order.
DIGEST_CASES = {
    "tiny": DigestCase("layer_norm", (64, 7), _FP32, {"eps": 0.0}, "0a9f3d5de65d244f"),
    "head": DigestCase(
        "layer_norm",
        (16, 4, 64),
        _FP16,
        _make_tensor_specs((4, 64), _FP16, "weight", "bias") | {"out_dtype": _FP32},
        "42ebe6cf2b682217",
    ),
    "qk": DigestCase(
        "rms_norm",
        (16, 8, 128),
        _BF16,
        _make_tensor_specs((128,), _BF16, "weight") | {"out_dtype": _FP32},
        "cb5e695c0bef6ffb",
    ),
    "gemma": DigestCase(
        "rms_norm",
        (64, 256),
        _FP32,
        _make_tensor_specs((256,), _BF16, "weight") | {"weight_offset": 1.0},
        "dadb072a68fe832d",
    ),
    "odd": DigestCase(
        "layer_norm", (64, 769), _FP32, _make_tensor_specs((769,), _FP32, "weight", "bias"), "387d7280dade4cbd"
    ),
    "llama": DigestCase(
        "rms_norm",
        (256, 2048),
        _BF16,
        _make_tensor_specs((2048,), _BF16, "weight") | {"round_before_weight": True},
        "830e71ae865b560f",
    ),
    "residual": DigestCase(
        "add_rms_norm",
        (256, 3584),
        _FP16,
        _make_tensor_specs((256, 3584), _FP16, "residual") | _make_tensor_specs((3584,), _FP16, "weight"),
        "778f1b361c835c36",
    ),
    "adaptive": DigestCase(
        "add_layer_norm",
        (2, 32, 5120),
        _BF16,
        _make_tensor_specs((2, 32, 5120), _FP32, "residual")
        | _make_tensor_specs((2, 1, 5120), _FP32, "gate", "mod_scale", "mod_shift")
        | {"out_dtype": _FP32},
        "4e009d417eb2265a",
    ),
    "wide": DigestCase("layer_norm", (32, 12288), _BF16, {"out_dtype": _FP32}, "e4f95a1106cb46cb"),
    "wider": DigestCase("rms_norm", (32, 20000), _FP32, {"eps": 0.0}, "0e6d4fb6a53bd306"),
    "streamed": DigestCase(
        "add_layer_norm",
        (16, 270000),
        _BF16,
        _make_tensor_specs((16, 270000), _BF16, "residual") | {"out_dtype": _FP32},
        "b026e733bf13a0e4",
    ),
    # One case per activation.
    "silu": DigestCase("silu_mul", (64, 1536), _FP32, _make_tensor_specs((1536,), _BF16, "up"), "0bc5374d10cc279a"),
    "gelu": DigestCase("gelu_mul", (64, 1536), _FP32, {"up": None}, "a2d73a8bf34fcfab"),
    "gelu tanh": DigestCase("gelu_mul", (64, 1536), _FP32, {"up": None, "approximate": "tanh"}, "e1f3298680118a2a"),
    # Rotary embedding and gradients, through the wrappers below.
    "halves": DigestCase(
        "rotate",
        (64, 128),
        _FP32,
        _make_tensor_specs((64,), _FP32, "cos", "sin") | {"interleaved": False},
        "75e513307711a3fa",
    ),
    "neighbours": DigestCase(
        "rotate",
        (64, 128),
        _FP32,
        _make_tensor_specs((48,), _FP32, "cos", "sin") | {"interleaved": True},
        "787c16a715e2e793",
    ),
    "norm gradient": DigestCase(
        "gradient",
        (64, 1500),
        _FP32,
        {"of": "layer_norm"} | _make_tensor_specs((1500,), _BF16, "dy", "weight"),
        "1010a5ccfd8cf40b",
    ),
    "activation gradient": DigestCase(
        "gradient",
        (64, 1536),
        _FP32,
        {"of": "silu_mul"} | _make_tensor_specs((1536,), _BF16, "dy", "up"),
        "7ebb4d416bcdf989",
    ),
    # One case per quantized format, and per scale computation.
    "fp8": DigestCase(
        "add_rms_norm",
        (64, 3584),
        _BF16,
        _make_tensor_specs((64, 3584), _BF16, "residual") | {"quant": FP8()},
        "ac082893ba8d5a05",
    ),
    "fp8 tensor": DigestCase(
        "rms_norm", (64, 1368), _FP16, {"quant": FP8("tensor", torch.float8_e5m2)}, "99f48981c76e403f"
    ),
    "fp8 group": DigestCase("quantize", (64, 1024), _FP32, {"quant": FP8(128, power_of_two=True)}, "5284eccdd104e948"),
    "fp8 block": DigestCase("quantize", (256, 512), _BF16, {"quant": FP8((128, 128))}, "02a0a15ee19be7d8"),
    "fnuz": DigestCase(
        "quantize",
        (64, 1076),
        _FP32,
        {"quant": FP8(dtype=torch.float8_e4m3fnuz, scale=0.013, maximum=224)},
        "fe19f12f8facb846",
    ),
    "int8": DigestCase("quantize", (64, 2048), _FP32, {"quant": INT8()}, "1c47e9299ca80121"),
    "nvfp4": DigestCase(
        "layer_norm",
        (64, 5120),
        _BF16,
        _make_tensor_specs((5120,), _FP32, "mod_scale", "mod_shift") | {"quant": NVFP4(100.0)},
        "c765a285c1ce83ee",
    ),
    "mxfp8": DigestCase("quantize", (64, 2880), _BF16, {"quant": MXFP8()}, "767103ad2dcea815"),
    "mxfp4": DigestCase("quantize", (64, 2880), _FP32, {"quant": MXFP4()}, "d98f6b330ab81e0e"),
    "mxfp8 even": DigestCase(
        "quantize", (64, 2880), _BF16, {"quant": MXFP8(scale_rounding="even")}, "4a7525c32095d387"
    ),
    "mxfp8 down": DigestCase(
        "quantize", (64, 2880), _BF16, {"quant": MXFP8(scale_rounding="down")}, "690f80b2ab09a4f8"
    ),
    "mxfp4 even": DigestCase(
        "quantize", (64, 2880), _FP32, {"quant": MXFP4(scale_rounding="even")}, "ee54af3afb33ac6e"
    ),
    "mxfp4 down": DigestCase(
        "quantize", (64, 2880), _FP32, {"quant": MXFP4(scale_rounding="down")}, "57d8ad14df89a578"
    ),
}


def _apply_rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    leading_axes = (None,) * (x.ndim - 1)
    return isonorm.rotary(x, Rope(cos[leading_axes], sin[leading_axes], interleaved=interleaved))


@torch.enable_grad()
def _compute_input_gradient(x: Tensor, of: str, dy: Tensor, **parameters: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(getattr(isonorm, of)(x, **parameters), x, dy.to(x.dtype).expand_as(x))[0]


def compute_digest(results: Any) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of the canonical bits of `results`."""
    tensors = flatten_tensors(results)
    data = b"".join(to_canonical_bits(tensor).cpu().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(data).hexdigest()[:16]


def reproduces_digest(case: DigestCase, device: torch.device) -> bool:
    """Return whether `device` reproduces the digest, both for the input alone and as the last item of a large batch."""
    arguments = {
        name: value.to(device) if isinstance(value, Tensor) else value for name, value in case.make_arguments().items()
    }
    wrappers = {"rotate": _apply_rotary, "gradient": _compute_input_gradient}
    function: Any = wrappers.get(case.function) or getattr(isonorm, case.function)
    min_element_count = max(LARGE_BATCH_ELEMENTS, LARGE_BATCH_ROWS * min(case.shape[-1], 32768))
    copy_count = cdiv(min_element_count, arguments["x"].numel())
    stacked = {name: torch.stack([arguments[name]] * copy_count) for name in ("x", "residual") if name in arguments}
    single_results, batched_results = function(**arguments), function(**arguments | stacked)
    pairs = zip(
        *(results if isinstance(results, tuple) else (results,) for results in (single_results, batched_results)),
        strict=True,
    )
    is_batch_invariant = not any(
        count_differing_rows(_dequantize(single), _dequantize(batched)[-1]) for single, batched in pairs
    )
    return is_batch_invariant and compute_digest(single_results) == case.digest


def _dequantize(result: Tensor | Quantized) -> Tensor:
    return result.dequantize() if isinstance(result, Quantized) else result
