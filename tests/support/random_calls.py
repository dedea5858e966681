"""Random calls of the row-wise operations. The configuration seed selects the kernels; the variant, the data."""

import math
import random

import torch

import isonorm
from isonorm.audit.inputs import make_edge_case_rows, make_typical_rows
from isonorm.core.int_math import round_up
from support.tensors import DTYPES, E4M3, E5M2, FILL_VALUE, FNUZ, NORM_FUNCTIONS, as_tuple, make_scheme

OPERATIONS = [*NORM_FUNCTIONS * 2, "gated_rms_norm", "gated_add", "silu_mul", "gelu_mul", "rotary", "qk_rms_norm"]
OPERATIONS += ["quantize"] * 3
MODEL_WIDTHS = [64, 80, 128, 576, 896, 1536, 2880, 4096, 5120, 7168, 16384, 18944]
MAX_ELEMENTS = 2**18


class RandomCall:
    def __init__(self, configuration, variant):
        self.seed, self.config_rng = configuration, random.Random(configuration)
        self.variant_rng = random.Random(f"{configuration} {variant}")
        self.name = name = OPERATIONS[configuration % len(OPERATIONS)]
        self.style = self.config_rng.choice(["contiguous", "contiguous", "padded", "any"])
        self.tensors, self.options, self.rope, self.scheme = {}, {}, None, None
        rotates = name in ("rotary", "qk_rms_norm") or (name in NORM_FUNCTIONS[:2] and self._draw_bool(0.2))
        quantizes = name == "quantize" or (name not in ("gated_add", "qk_rms_norm") and self._draw_bool(0.4))
        self.shape = self._draw_shape(self._draw_scheme() if quantizes else 1, rotates)
        self._draw_arguments()
        if rotates:
            self._draw_rope()
        self.requires_grad = not quantizes and name != "qk_rms_norm" and self._draw_bool(0.25)
        self.in_place = not self.requires_grad and name != "quantize" and self._draw_bool(0.4)

    def __repr__(self):
        shapes = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in self.tensors.items()}
        return f"{self.name}({shapes}, {self.options}, {self.scheme}, {self.rope}), {self.style}"

    def run(self, device, scattered):
        """Return the results. With `scattered`, the tensors get random strides and offsets, and may be overwritten."""
        tensors = {
            name: self._make_strided_copy(name, t, device) if scattered else t.clone()
            for name, t in self.tensors.items()
        }
        options = dict(self.options)
        if self.rope is not None:
            tables = (tensors.pop(name, None) for name in ("cos", "sin", "positions"))
            options["rope"] = isonorm.Rope(*tables, **self.rope)
        if self.scheme:
            scheme_tensors = {name: tensors.pop(name) for name in ("scale", "smooth", "amax_bound") if name in tensors}
            options["quant"] = make_scheme(self.scheme[0], device, **self.scheme[1] | scheme_tensors)
        if scattered and self.in_place:
            options |= self._get_in_place_outputs(tensors)
        if self.requires_grad:
            tensors["x"].requires_grad_()
        results = as_tuple(getattr(isonorm, self.name)(**tensors, **options))
        if self.requires_grad:
            dy = make_typical_rows(self.shape, results[0].dtype, self.seed).to(device)
            results += torch.autograd.grad(results[0], tensors["x"], dy)
        return results

    def _draw_bool(self, probability=0.5):
        return self.config_rng.random() < probability

    def _draw_scheme(self):
        """Set `self.scheme`, and return the number that must divide the width."""
        choose = self.config_rng.choice
        name, options, group_size = choose(["FP8"] * 4 + ["INT8", "NVFP4", "MXFP8", "MXFP4"]), {}, 32
        magnitude = 2.0 ** self.variant_rng.uniform(-12, 12)
        if name == "FP8":
            per = choose(["static", "token", "token", "tensor", 16, 64, 128, 256])
            options, group_size = {"dtype": choose([E4M3, E4M3, E5M2, FNUZ])}, per if isinstance(per, int) else 1
            if per == "static":
                options["scale"] = magnitude
            else:
                options |= {
                    "per": per,
                    "power_of_two": self._draw_bool(0.3),
                    "column_major": group_size > 1 and self._draw_bool(),
                }
                options |= {choose(["amax_bound", "amax_floor"]): magnitude} if self._draw_bool(0.3) else {}
        elif name == "INT8":
            options, group_size = {"scale": magnitude} if self._draw_bool() else {}, 1
        else:
            options = {"swizzled": self._draw_bool()}
            if name == "NVFP4":
                options["global_scale"], group_size = choose([magnitude, magnitude, "tensor"]), 16
            else:
                options["scale_rounding"] = choose(["up", "even", "down"])
        self.scheme = name, options
        return group_size

    def _draw_shape(self, multiple, rotates):
        draw = self.config_rng.randint
        width = self.config_rng.choice(
            [draw(1, 300), 8 * draw(1, 1200), draw(300, 70000), *self.config_rng.sample(MODEL_WIDTHS, 2)]
        )
        multiple = math.lcm(multiple, 2 if rotates else 1)
        width = round_up(min(width, 16384) if rotates else width, multiple)
        inner = [draw(1, 4) for _ in range(draw(0, 2 if width < 10000 else 0))]
        # With permuted dimensions, the row count affects the alignment of other strides, and so the kernel.
        row_count_rng = self.config_rng if self.style == "any" else self.variant_rng
        return (row_count_rng.randint(2, max(3, min(MAX_ELEMENTS // width // math.prod(inner), 300))), *inner, width)

    def _draw_rows(self, dtype):
        start, row_count = self.variant_rng.randrange(16), math.prod(self.shape[:-1])
        rows = make_edge_case_rows((start + row_count, self.shape[-1]), dtype, self.variant_rng.randrange(2**20))
        return rows[start:].view(self.shape)

    def _draw_parameter(self, shape=None):
        if shape is None:
            shape = [
                size if self._draw_bool(0.7) else 1 for size in self.shape[self.config_rng.randrange(len(self.shape)) :]
            ]
        return make_typical_rows(tuple(shape), self.config_rng.choice(DTYPES), self.variant_rng.randrange(2**20))

    def _draw_arguments(self):
        name, tensors, options, dtype = self.name, self.tensors, self.options, self.config_rng.choice(DTYPES)
        tensors["q" if name == "qk_rms_norm" else "x"] = self._draw_rows(dtype)
        optional = ["weight", "mod_scale", "mod_shift"]
        if "layer" in name:
            optional.append("bias")
        if "add" in name:
            optional.append("gate")
        required = {"gated_add": ["gate"], "silu_mul": ["up"], "gelu_mul": ["up"], "gated_rms_norm": ["weight"]}
        for argument in [
            argument for argument in optional if name in NORM_FUNCTIONS and self._draw_bool()
        ] + required.get(name, []):
            tensors[argument] = self._draw_parameter()
        if "add" in name:
            tensors["residual"] = self._draw_rows(self.config_rng.choice([dtype, *DTYPES]))
        if name == "qk_rms_norm":
            tensors |= {
                "k": self._draw_rows(dtype),
                "q_weight": self._draw_parameter(),
                "k_weight": self._draw_parameter(),
            }
        if name == "gated_rms_norm":
            tensors["gate"], options["gate_first"] = self._draw_rows(dtype), self._draw_bool()
        if name == "gelu_mul":
            options["approximate"] = self.config_rng.choice(["none", "tanh"])
        if name.endswith("norm"):
            options |= {
                "eps": self.variant_rng.choice([1e-6, 1e-5, 0.0, 1e-40, 3.0]),
                "round_before_weight": self._draw_bool(0.3),
            }
            options |= {"weight_offset": 1.0} if "weight" in tensors and self._draw_bool(0.3) else {}
            options |= {"round_sum": self._draw_bool()} if "add" in name else {}
        if name not in ("quantize", "gated_add"):
            options["out_dtype"] = self.config_rng.choice([dtype, dtype, *DTYPES])
        if self.scheme and name not in ("quantize", "rotary"):
            options["round_before_quant"] = self._draw_bool()
        if self.scheme and self.scheme[0] == "INT8" and self._draw_bool():
            tensors["smooth"] = self._draw_parameter()
        if self.scheme and "scale" in self.scheme[1] and self._draw_bool():
            tensors["scale"] = self._draw_parameter().abs()

    def _draw_rope(self):
        width = self.shape[-1]
        head_size = self.config_rng.choice([size for size in (64, 80, 128, width) if width % size == 0])
        pair_count, per_column = (
            self.config_rng.choice([head_size // 2, self.config_rng.randint(1, head_size // 2)]),
            self._draw_bool(),
        )
        self.rope = {"interleaved": self._draw_bool(), "per_column": per_column, "head_size": head_size}
        self.rope["round_before"], rows = self._draw_bool(), (self.shape[0], *[1] * (len(self.shape) - 2))
        if self._draw_bool():
            positions = [self.variant_rng.randint(-1, 9) for _ in range(rows[0])]
            self.tensors["positions"], rows = torch.tensor(positions).view(rows), (9,)
        self.tensors |= {
            name: self._draw_parameter((*rows, 2 * pair_count if per_column else pair_count)) for name in ("cos", "sin")
        }

    def _get_in_place_outputs(self, tensors):
        if self.name == "gated_add":
            return {"out": tensors["residual"]}
        outputs = {"residual_out": tensors["residual"]} if "residual" in tensors else {}
        names = {"q": "q_out", "k": "k_out"} if "q" in tensors else {"x": "unquantized_out" if self.scheme else "out"}
        return outputs | {
            out: tensors[name] for name, out in names.items() if tensors[name].dtype == self.options["out_dtype"]
        }

    def _make_strided_copy(self, name, values, device):
        if self.style == "contiguous":
            return values.to(device, copy=True)  # an exact allocation, so that compute-sanitizer sees any overrun
        rng, dims = random.Random(f"{self.seed} {name}"), list(range(values.ndim))
        strides, extent = [0] * values.ndim, rng.randint(1, 2) if self.style == "any" else 1
        for dim in reversed(rng.sample(dims, len(dims)) if self.style == "any" else dims):
            strides[dim], extent = extent, extent * values.shape[dim] + rng.choice([0, 8, 16, 3])
        offset = rng.choice([0, 8, 4, 1])
        buffer = torch.full((offset + extent,), FILL_VALUE, dtype=values.dtype, device=device)
        return buffer.as_strided(values.shape, strides, offset).copy_(values)
