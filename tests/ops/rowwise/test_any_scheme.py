"""Random schemes, shapes, strides and output buffers, against the documented arithmetic."""

import math

import pytest
import torch
from hypothesis import given, seed
from hypothesis import strategies as st

import isonorm
from isonorm.audit.bits import flatten_tensors
from isonorm.audit.inputs import make_edge_case_rows, make_typical_rows
from isonorm.core.int_math import round_up
from support import quant_spec, spec
from support.assertions import assert_bitwise_equal
from support.tensors import (
    BF16,
    DTYPES,
    E5M2,
    FILL_VALUE,
    FNUZ,
    NORM_FUNCTIONS,
    as_tuple,
    draw_strided_view,
    get_stored_tensors,
    make_scheme,
)


def draw_scheme(draw, leading_shape):
    """Return a scheme's name and options, and an input shape that it accepts."""
    name = draw(st.sampled_from(["FP8", "FP8", "FP8", "INT8", "NVFP4", "MXFP8", "MXFP4"]))
    group_size, options = {"NVFP4": 16, "MXFP8": 32, "MXFP4": 32}.get(name, 1), {}
    static = draw(st.sampled_from([None, None, "number", "tensor"]))
    if name == "FP8":
        options = {"dtype": draw(st.sampled_from([torch.float8_e4m3fn, E5M2, FNUZ]))}
        options["maximum"] = draw(st.sampled_from([None, 224]))
        if not static:
            block_sizes = [(128, 128)] if len(leading_shape) == 1 else []
            per = draw(st.sampled_from(["token", "tensor", 16, 64, 128, 256, *block_sizes]))
            group_size = 128 if isinstance(per, tuple) else per if isinstance(per, int) else 1
            options |= {"per": per, "power_of_two": draw(st.booleans()), "amax_bound": draw(st.none() | st.just(2.0))}
            options["column_major"] = isinstance(per, int) and draw(st.booleans())
        if len(leading_shape) == 1 and options.get("per") != (128, 128):
            options["pad_rows"] = draw(st.sampled_from([0, 17]))
    elif name != "INT8":
        options["swizzled"] = draw(st.booleans())
    if name.startswith("MX"):
        options["scale_rounding"] = draw(st.sampled_from(["up", "even", "down"]))
    width = draw(st.integers(1, 300) | st.integers(1, 600).map(lambda n: 8 * n) | st.integers(300, 40000))
    shape = (*leading_shape, round_up(width, group_size))

    def draw_parameter():
        sizes = [size if draw(st.booleans()) else 1 for size in shape[draw(st.integers(0, len(shape))) :]]
        return make_typical_rows((math.prod(sizes),), draw(st.sampled_from(DTYPES)), 5).abs().view(sizes)

    if name == "NVFP4":
        options["global_scale"] = {None: "tensor", "number": 37.5, "tensor": torch.tensor([2.7])}[static]
    elif static and name in ("FP8", "INT8"):
        options["scale"] = 0.03 if static == "number" else draw_parameter()
    if name == "INT8" and draw(st.booleans()):
        options["smooth"] = draw_parameter()
    return name, options, shape


@pytest.mark.parametrize(("seed_index", "function"), list(enumerate(["quantize"] * 2 + NORM_FUNCTIONS)))
def test_matches_the_spec_and_writes_only_its_outputs(device, seed_index, function):
    @seed(seed_index)
    @given(st.data())
    def check_call(data):
        draw = data.draw
        name, options, shape = draw_scheme(draw, draw(st.lists(st.integers(1, 6), max_size=3)))

        def make_rows(dtype, start):
            return make_edge_case_rows((math.prod(shape[:-1]) + start, shape[-1]), dtype, start)[start:].view(shape)

        arguments = {"x": make_rows(draw(st.sampled_from(DTYPES)), draw(st.integers(0, 15)))}
        if function.startswith("add"):
            arguments["residual"] = make_rows(draw(st.sampled_from(DTYPES)), 16)
        if function != "quantize":
            arguments |= {"weight": make_typical_rows(shape[-1:], BF16, 1), "out_dtype": draw(st.sampled_from(DTYPES))}
        y, *h = as_tuple(arguments["x"] if function == "quantize" else spec.evaluate(function, **arguments))

        def draw_views(values):
            return {
                key: draw_strided_view(draw, value, device) if torch.is_tensor(value) else value
                for key, value in values.items()
            }

        views, quant = draw_views(arguments), make_scheme(name, device, **draw_views(options))
        call, buffers = getattr(isonorm, function), []
        if draw(st.booleans()):
            template = as_tuple(call(**views, quant=quant))[0]
            for part in get_stored_tensors(template):
                is_flat = len(buffers) == 1 and (template.swizzled or options.get("per") == (128, 128))
                buffers.append(
                    draw_strided_view(
                        draw, torch.full_like(part, FILL_VALUE), device, "contiguous" if is_flat else None
                    )
                )
            views["out"] = isonorm.Quantized(
                *(b.view(t.dtype) for b, t in zip(buffers, flatten_tensors(template), strict=True))
            )
        result, *actual_h = as_tuple(call(**views, quant=quant))

        assert_bitwise_equal((get_stored_tensors(result), *actual_h), (quant_spec.quantize(y, name, **options), *h))
        assert result is views.get("out", result)
        assert result.dequantize().shape == result.shape
        assert_bitwise_equal(views["x"], arguments["x"])
        for buffer in buffers:
            buffer.fill_(FILL_VALUE)
            assert (buffer._base == FILL_VALUE).all()

    check_call()
