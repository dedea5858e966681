"""Random options, shapes, strides, alignments and values, against the documented arithmetic."""

import math

import pytest
import torch
from hypothesis import given, seed
from hypothesis import strategies as st

import isonorm
from isonorm.audit.inputs import make_edge_case_rows, make_typical_rows
from support import spec
from support.assertions import assert_bitwise_equal
from support.tensors import DTYPES, FILL_VALUE, NORM_FUNCTIONS, draw_strided_view

dtypes = st.sampled_from(DTYPES)
widths = st.integers(1, 300) | st.integers(1, 1200).map(lambda n: 8 * n) | st.integers(300, 40000)


def draw_call(draw, function):
    width = draw(widths)
    leading_shape = draw(st.lists(st.integers(1, 6), max_size=4).filter(lambda sizes: math.prod(sizes) * width < 2**19))
    shape, seeds = (*leading_shape, width), st.integers(0, 1000)

    def draw_rows(dtype):
        row_count = math.prod(leading_shape)
        start = draw(st.integers(0, 15))
        return make_edge_case_rows((row_count + start, width), dtype, draw(seeds))[start:].view(shape)

    arguments = {"x": draw_rows(draw(dtypes))}
    optional = ["weight", "mod_scale", "mod_shift"]
    if "layer" in function:
        optional.append("bias")
    if function.startswith("add"):
        arguments["residual"] = draw_rows(draw(dtypes))
        optional.append("gate")
    for name in optional:
        if draw(st.booleans()):
            sizes = [
                size if draw(st.integers(0, 2)) else 1 for size in shape[draw(st.integers(0, len(leading_shape))) :]
            ]
            arguments[name] = make_typical_rows(tuple(sizes), draw(dtypes), draw(seeds))
    options = {
        "eps": draw(st.sampled_from([1e-6, 0.0, 1e-40, 3.0])),
        "round_before_weight": draw(st.booleans() | dtypes),
        "out_dtype": draw(st.none() | dtypes),
        "weight_offset": draw(st.sampled_from([0.0, 1.0, -0.3])) if "weight" in arguments else 0.0,
    }
    return arguments, options


@pytest.mark.parametrize("seed_index", range(2))
@pytest.mark.parametrize("function", NORM_FUNCTIONS)
def test_matches_the_spec_and_writes_only_its_outputs(device, function, seed_index):
    @seed(f"{function} {seed_index}")
    @given(st.data())
    def check_call(data):
        arguments, options = draw_call(data.draw, function)
        expected = spec.evaluate(function, **arguments, **options)
        views = {name: draw_strided_view(data.draw, values, device) for name, values in arguments.items()}

        outputs, in_place_candidates = {}, [views[name] for name in ("x", "residual") if name in views]
        for name, expected_output in zip(
            ["out", "residual_out"], expected if "residual" in views else [expected], strict=False
        ):
            matching_indices = [
                index for index, tensor in enumerate(in_place_candidates) if tensor.dtype == expected_output.dtype
            ]
            choice = data.draw(st.sampled_from(["allocated", "preallocated", *matching_indices]))
            if choice == "preallocated":
                outputs[name] = draw_strided_view(data.draw, torch.zeros_like(expected_output), device)
            elif choice != "allocated":
                outputs[name] = in_place_candidates.pop(choice)

        assert_bitwise_equal(getattr(isonorm, function)(**views, **outputs, **options), expected)
        for name, tensor in views.items():
            if not any(tensor is output for output in outputs.values()):
                assert_bitwise_equal(tensor, arguments[name])
        for tensor in (views | outputs).values():
            tensor.fill_(FILL_VALUE)
            assert (tensor._base == FILL_VALUE).all()

    check_call()
