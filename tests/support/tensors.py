"""Dtypes, and factories of test tensors and schemes."""

import torch
from hypothesis import strategies as st

import isonorm
from isonorm.audit.bits import flatten_tensors

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = [BF16, FP16, FP32]
E4M3, E5M2, FNUZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
FILL_VALUE = 7
NORM_FUNCTIONS = ["rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"]


def randn(*shape, dtype=BF16, device="cpu", seed=0):
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(seed)).to(dtype)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def move_arguments(device, arguments):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}


def make_norm_inputs(function, x):
    """Return the keyword arguments x and, if `function` takes one, residual."""
    return {"x": x, "residual": x.flip(-1)} if function.startswith("add") else {"x": x}


def make_scheme(name, device="cpu", **options):
    return getattr(isonorm, name)(**move_arguments(device, options))


def get_stored_tensors(quantized):
    """Return the tensors of `quantized` as `quant_spec.quantize` does, with one-byte dtypes viewed as uint8."""
    return tuple(part.view(torch.uint8) if part.itemsize == 1 else part for part in flatten_tensors(quantized))


def draw_strided_view(draw, values, device, style=None):
    """Copy `values` into a view, with drawn strides and offset, of a new buffer filled with FILL_VALUE."""
    style = style or draw(st.sampled_from(["contiguous", "padded", "any"]))
    dims = list(range(values.ndim))
    order = draw(st.permutations(dims)) if style == "any" else dims
    strides, extent = [0] * values.ndim, draw(st.integers(1, 2)) if style == "any" else 1
    for dim in reversed(order):
        strides[dim] = extent
        extent = extent * values.shape[dim] + (0 if style == "contiguous" else draw(st.sampled_from([0, 8, 16, 3])))
    offset = 16 if style == "contiguous" else draw(st.sampled_from([8, 16, 4, 1]))
    buffer = torch.full((extent + 2 * offset,), FILL_VALUE, dtype=values.dtype, device=device)
    return buffer.as_strided(values.shape, strides, offset).copy_(values)
