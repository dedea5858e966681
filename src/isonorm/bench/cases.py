"""The benchmark cases: operations, inputs and standard shapes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import isonorm
from isonorm import FP8, INT8, MXFP4, MXFP8, NVFP4, Scheme
from isonorm.core.formats import FORMATS
from isonorm.core.numerics import FLOAT_DTYPES
from isonorm.ops.rowwise.problem import ACTIVATIONS

EPS = 1e-6
HEAD_SIZE, KV_HEAD_COUNT = 128, 4
STATIC_SCALE, GLOBAL_SCALE = 0.125, 64.0
ON_CHIP_ROW_BYTES = 256 * 1024  # an SM's register file: a row of this size must be read twice


@dataclass(frozen=True)
class Operation:
    """A chain of isonorm calls, and their arguments."""

    norm: str | None = "rms"
    parameters: tuple[str, ...] = ("weight",)
    float32_inputs: tuple[str, ...] = ()  # inputs that are float32 for any dtype of x
    per_token: bool = False  # parameters have x's shape
    packed: bool = False  # x is the first third of each row of a wider buffer, as Q is of QKV
    in_place: bool = False
    round_sum: bool = True
    weight_offset: float = 0.0
    round_before_weight: bool = False
    activation: str | None = None
    silu_gate: str | None = None  # "first" or "last"
    rope: str | None = None  # "wan": across heads, with per-token tables; or "qkv": in place, by position
    has_backward: bool = False  # the forward pass, then the gradients of all inputs
    quant: Scheme | None = None
    matrix: tuple[int, Scheme | None] | None = None  # the output features and scheme of a following GEMM's weight
    attention: str | None = None  # "prefill" or "decode", over x's rows as tokens and its columns as heads

    @property
    def has_residual(self) -> bool:
        return "residual" in self.parameters

    @property
    def width_multiple(self) -> int:
        return HEAD_SIZE if self.attention or self.rope else (self.quant and self.quant.encoding.group) or 1

    @property
    def is_layer_norm(self) -> bool:
        return self.norm == "layer"


_MODULATION = ("mod_scale", "mod_shift")
_GATED = ("residual", "gate", *_MODULATION)
_NORMS = {
    "rms": Operation(),
    "rms-llama": Operation(round_before_weight=True),
    "rms-gemma": Operation(weight_offset=1.0),
    "rms-qk": Operation(packed=True),
    "add-rms": Operation(parameters=("residual", "weight")),
    "add-rms-in-place": Operation(parameters=("residual", "weight"), in_place=True),
    "add-rms-unrounded": Operation(parameters=("residual", "weight"), in_place=True, round_sum=False),
    "add-rms-fp32": Operation(parameters=("residual", "weight"), float32_inputs=("residual",)),
    "layer-plain": Operation("layer", parameters=()),
    "layer": Operation("layer", parameters=("weight", "bias")),
    "layer-modulated": Operation("layer", parameters=_MODULATION, float32_inputs=_MODULATION),
    "layer-per-token": Operation("layer", parameters=_MODULATION, per_token=True),
    "add-layer": Operation("layer", parameters=("residual", "weight", "bias")),
    "gate-add-layer": Operation("layer", parameters=_GATED, float32_inputs=_GATED[1:]),
}
_ACTIVATIONS = {
    f"{name.replace('_', '-')}-mul": Operation(None, ("up",), per_token=True, activation=name) for name in ACTIVATIONS
}
_GATED_NORMS = {f"rms-gate-{order}": Operation(silu_gate=order) for order in ("first", "last")}
_ROTARY = {"rms+rope": Operation(rope="wan"), "qk-rms+rope": Operation(rope="qkv")}
_UNQUANTIZED = _NORMS | _ACTIVATIONS
_SCHEMES = {
    "fp8-static": FP8(scale=STATIC_SCALE),
    "fp8": FP8(),
    "fp8-tensor": FP8("tensor"),
    "fp8-group": FP8(128, column_major=True),
    "int8": INT8(),
    "nvfp4": NVFP4(GLOBAL_SCALE),
    "mxfp8": MXFP8(),
    "mxfp4": MXFP4(),
}
_FUSIONS = {
    "rms": ("fp8-group", "int8", "mxfp8", "nvfp4", "mxfp4"),
    "add-rms": ("fp8-static", "fp8"),
    "layer-modulated": ("fp8", "int8", "nvfp4"),
    "silu-mul": ("fp8", "fp8-group"),
}
_QUANTIZERS = {name: Operation(None, (), quant=scheme) for name, scheme in _SCHEMES.items()}
_FUSED = {
    f"{norm}+{name}": replace(_UNQUANTIZED[norm], quant=_SCHEMES[name])
    for norm, names in _FUSIONS.items()
    for name in names
}
_QUANTIZED_GEMMS = {
    "fp8+linear": replace(_QUANTIZERS["fp8"], matrix=(4096, FP8())),
    "fp8+linear-14336": replace(_QUANTIZERS["fp8"], matrix=(14336, FP8())),
    "fp8-static+linear": replace(_QUANTIZERS["fp8-static"], matrix=(4096, FP8("tensor"))),
    "fp8-group+linear": replace(_QUANTIZERS["fp8-group"], matrix=(4096, FP8((128, 128)))),
    "int8+linear": replace(_QUANTIZERS["int8"], matrix=(4096, INT8())),
    "nvfp4+linear": replace(_QUANTIZERS["nvfp4"], matrix=(4096, NVFP4("tensor"))),
}
_LINEARS = {f"linear-{columns}": Operation(None, (), matrix=(columns, None)) for columns in (512, 3584, 18944)}
_ATTENTION = {f"attention-{phase}": Operation(None, (), attention=phase) for phase in ("prefill", "decode")}
_TRAINING = {
    f"{name}+backward": replace(_UNQUANTIZED[name], has_backward=True) for name in ("rms", "layer", "silu-mul")
}
OPERATIONS = (
    _UNQUANTIZED | _GATED_NORMS | _ROTARY | _TRAINING | _QUANTIZERS | _FUSED | _QUANTIZED_GEMMS | _LINEARS | _ATTENTION
)


# Memory layouts of x. Each maps a contiguous tensor to an uninitialized view of the same shape.
VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "sliced": lambda x: x.new_empty(x.shape[0], 3, *x.shape[1:])[:, 0],
    "misaligned": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape),
    "transposed": lambda x: x.new_empty(x.mT.shape).mT,
}
INTERFACES = ("out", "module", "compiled")  # alternative entry points of a norm


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    variant: str = ""  # one of VIEWS or INTERFACES

    @property
    def label(self) -> str:
        return f"{self.name} ({self.variant})" if self.variant else self.name

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.name]

    def get_input_specs(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Return the shape and dtype of each input."""
        operation = self.operation
        if operation.attention:
            *leading_shape, tokens, width = self.shape
            batch, heads = math.prod(leading_shape), width // HEAD_SIZE
            q_shape = (batch, heads, tokens if operation.attention == "prefill" else 1, HEAD_SIZE)
            kv_shape = (batch, math.gcd(heads, KV_HEAD_COUNT), tokens, HEAD_SIZE)
            return {"x": (q_shape, self.dtype), "k": (kv_shape, self.dtype), "v": (kv_shape, self.dtype)}
        *leading_shape, width = self.shape
        if operation.rope == "qkv":  # x is the queries
            heads, table_spec = width // HEAD_SIZE, ((math.prod(leading_shape), HEAD_SIZE // 2), self.dtype)
            weight, k = ((HEAD_SIZE,), self.dtype), (*leading_shape, math.gcd(heads, KV_HEAD_COUNT), HEAD_SIZE)
            q = ((*leading_shape, heads, HEAD_SIZE), self.dtype)
            return {"x": q, "k": (k, self.dtype), "weight": weight, "cos": table_spec, "sin": table_spec}
        extra_specs: dict[str, Any] = {}
        if operation.silu_gate:
            extra_specs["silu_gate"] = (self.shape, self.dtype)
        if operation.has_backward:
            extra_specs["dy"] = (self.shape, self.dtype)
        if operation.rope:
            extra_specs |= dict.fromkeys(("cos", "sin"), ((*leading_shape, HEAD_SIZE // 2), torch.float32))
        return extra_specs | {
            name: (
                self.shape if name in ("x", "residual") or operation.per_token else self.shape[-1:],
                torch.float32 if name in operation.float32_inputs else self.dtype,
            )
            for name in ("x", *operation.parameters)
        }

    def make_inputs(self, device: torch.device, seed: int) -> dict[str, Any]:
        generator = torch.Generator(device).manual_seed(seed)
        inputs: dict[str, Any] = {
            name: torch.randn(shape, dtype=dtype, device=device, generator=generator)
            for name, (shape, dtype) in self.get_input_specs().items()
        }
        if view := VIEWS.get("sliced" if self.operation.packed else self.variant):
            inputs["x"] = view(inputs["x"]).copy_(inputs["x"])
        if self.operation.rope:
            inputs |= {"cos": inputs["cos"].cos(), "sin": inputs["cos"].sin()}
        if self.operation.rope == "qkv":
            heads = [inputs[name].shape[-2] for name in ("x", "k", "k")]
            inputs["x"], inputs["k"], _ = torch.cat([inputs["x"], inputs["k"], inputs["k"]], -2).split(heads, -2)
            positions = torch.randperm(len(inputs["cos"]), device=device, generator=generator)
            inputs["positions"] = positions.view(*self.shape[:-1], 1)
            inputs["weight"].sign_()  # otherwise repeated in-place calls produce subnormals, which are slow on x86
        if self.operation.matrix:
            rows, scheme = self.operation.matrix
            matrix = torch.randn(rows, self.shape[-1], dtype=self.dtype, device=device, generator=generator)
            inputs["matrix"] = isonorm.quantize(matrix, scheme) if scheme else matrix
        return inputs

    def count_bytes_moved(self, device: torch.device) -> int:
        """Return the minimum memory traffic: each tensor once, and twice for a row that exceeds the registers."""
        operation, (*leading_shape, width) = self.operation, self.shape
        rows = math.prod(leading_shape)
        input_bytes = {
            name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in self.get_input_specs().items()
        }
        sum_bytes = input_bytes.get("residual", input_bytes["x"])
        is_read_twice = device.type == "cuda" and sum_bytes // rows >= ON_CHIP_ROW_BYTES
        output_bytes = _count_quantized_bytes(operation.quant, rows, width) if operation.quant else input_bytes["x"]
        if operation.matrix:
            columns, scheme = operation.matrix
            output_bytes = (
                _count_quantized_bytes(scheme, columns, width) if scheme else columns * width * self.dtype.itemsize
            )
            output_bytes += rows * columns * self.dtype.itemsize
        if operation.rope == "qkv":
            output_bytes += input_bytes["k"]
        if operation.has_backward:  # the inputs are read again, and each has a gradient
            output_bytes += 2 * (sum(input_bytes.values()) - input_bytes["dy"])
        output_bytes += input_bytes.get("residual", 0)
        return sum(input_bytes.values()) + output_bytes + (sum_bytes if is_read_twice else 0)


def _count_quantized_bytes(scheme: Scheme, rows: int, width: int) -> int:
    encoding = scheme.encoding
    if encoding.group and encoding.per != "block":
        scale_count = width // encoding.group
    else:
        scale_count = 1 if encoding.per == "token" else 0
    return rows * (width * FORMATS[encoding.dtype].bits // 8 + scale_count * encoding.scale_dtype.itemsize)


_PLAIN_FP8 = ("fp8-static", "fp8", "fp8-tensor")
QUICK_CASES = [Case("rms", (1, 4096)), Case("layer", (32, 5120)), Case("add-rms", (7311, 3584), torch.float16)]


def get_standard_cases(device: torch.device) -> list[Case]:
    if device.type == "cpu":
        shapes = [(1, 576), (1, 4096), (16, 4096), (128, 768), (128, 4096), (4096, 128), (2048, 3584)]
        dtypes = [torch.float32, torch.bfloat16]
        return [
            *(Case(name, shape, dtype) for name in ("rms", "layer") for dtype in dtypes for shape in shapes),
            *(Case(name, (128, 4096)) for name in OPERATIONS if name not in ("rms", "layer")),
            *(Case("linear-3584", (rows, 3584), dtype) for dtype in dtypes for rows in (1, 32, 1024)),
            *(Case(name, (1024, 3584)) for name in _ATTENTION),
            *(Case(name, (rows, 4096)) for name in (*_PLAIN_FP8, "nvfp4", "fp8+linear") for rows in (1, 2048)),
        ]
    small_row_counts = (1, 32, 256)
    wide_cases = [Case(name, shape) for name in ("rms", "layer") for shape in ((4096, 32768), (512, 262144))]
    return [
        *(
            Case(name, (rows, width))
            for name in ("rms", "add-rms", "layer")
            for width in (1024, 2880, 4096, 8192)
            for rows in small_row_counts
        ),
        *(Case(name, (rows, 4096)) for name in ("add-rms-in-place", "add-rms-unrounded") for rows in small_row_counts),
        Case("rms", (1, 4096), variant="out"),
        *(Case("rms-qk", (rows, 32, 128)) for rows in small_row_counts),
        *(Case(name, (32, 5120)) for name in ("layer-modulated", "gate-add-layer")),
        Case("add-rms", (7311, 3584), torch.float16),
        *(Case(name, (75600, 5120)) for name in _NORMS if name != "rms-qk"),
        Case("rms-qk", (32768, 32, 128)),
        *(Case(name, shape) for name in ("rms", "layer") for shape in ((131072, 768), (16384, 8192), (8192, 16384))),
        *(Case(name, (16384, 4096), torch.float32) for name in ("rms", "layer")),
        *wide_cases,
        *(Case(name, (rows, 4096)) for name in (*_GATED_NORMS, "qk-rms+rope") for rows in (1, 32, 32768)),
        Case("rms+rope", (75600, 5120)),
        *(Case(name, shape) for name in _TRAINING for shape in ((8192, 4096), (32768, 8192))),
        *(Case(name, (rows, 4096)) for name in _PLAIN_FP8 for rows in (1, 64, 4096)),
        *(Case("add-rms+fp8", (rows, width)) for width in (2880, 4096, 8192) for rows in small_row_counts),
        *(Case("add-rms+fp8-static", (rows, 4096)) for rows in small_row_counts),
        Case("add-rms+fp8", (8192, 7168)),
        *(Case(name, (75600, 5120)) for name in _FUSED),
        *(Case("layer-modulated+fp8", shape) for shape in ((131072, 768), (32768, 3072), (8192, 28672))),
        Case("rms+nvfp4", (32768, 3072)),
        *(Case(name, (rows, 18944)) for name in (*_ACTIVATIONS, "silu-mul+fp8") for rows in (1, 32, 7311)),
        *(Case(name, (rows, 4096)) for name in ("fp8+linear", "fp8+linear-14336") for rows in (1, 32, 256, 4096)),
        *(Case(name, (rows, 4096)) for name in list(_QUANTIZED_GEMMS)[2:] for rows in (32, 4096)),
        *(
            Case(name, (rows, k_size), torch.float16)
            for name, k_size in (*((name, 3584) for name in _LINEARS), ("linear-3584", 18944))
            for rows in (1, 32, 1024, 7311)
        ),
        *(Case("attention-prefill", (tokens, 3584), torch.float16) for tokens in (1024, 7311)),
        *(Case("attention-decode", (*sizes, 3584), torch.float16) for sizes in ((1, 7311), (32, 7311), (1, 131072))),
    ]


def get_sweep_cases(device: torch.device) -> list[Case]:
    """Return model and odd widths at every batch size, and the alternative layouts and entry points."""
    norms, row_counts = ("rms", "add-rms", "layer"), (4, 200, 1024, 4096) if device.type == "cuda" else (4, 200, 2048)
    max_row_count = 10**6 if device.type == "cuda" else 10**5
    return [
        *(
            Case(name, (rows, width))
            for name in norms
            for width in (64, 576, 896, 1001, 1536, 7168)
            for rows in row_counts
        ),
        *(Case(name, (rows, 16384)) for name in norms for rows in row_counts[:3]),
        *(
            Case(name, (rows, width))
            for name in ("add-rms+fp8", "silu-mul", "fp8", "fp8-group", "silu-mul+fp8-group")
            for width in (896, 7168)
            for rows in row_counts
        ),
        *(Case(name, (rows, 2880), dtype) for name in norms for dtype in FLOAT_DTYPES[::2] for rows in row_counts[1:3]),
        *(
            Case(name, shape)
            for name in ("rms", "layer")
            for shape in ((max_row_count, 64), (max_row_count, 576), (4, 2**16), (4, 2**20))
        ),
        *(
            Case(name, (rows, 1536), variant=variant)
            for name in ("rms", "layer")
            for variant in (*VIEWS, *INTERFACES)
            for rows in (4, row_counts[-1])
        ),
        Case("rms", (row_counts[-1], 4096), variant="transposed"),
    ]
