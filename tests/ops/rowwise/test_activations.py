"""SwiGLU and GeGLU: `silu_mul` and `gelu_mul`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import isonorm
from isonorm import FP8, INT8, MXFP4, NVFP4, gelu_mul, silu_mul
from isonorm.audit.inputs import make_edge_case_rows
from support import oracle, spec
from support.assertions import assert_bitwise_equal
from support.tensors import BF16, DTYPES, FP16, FP32, draw_strided_view, randn

each_function = pytest.mark.parametrize(
    ("function", "options"),
    [("silu_mul", {}), ("gelu_mul", {}), ("gelu_mul", {"approximate": "tanh"})],
    ids=["silu", "gelu", "tanh"],
)


@each_function
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_16_bit_input_matches_the_spec_and_is_within_one_ulp(device, function, options, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 1024)
    y = getattr(isonorm, function)(x.to(device), None, **options).cpu()
    assert_bitwise_equal(y, spec.apply_activation(function, x, **options))
    expected = oracle.activation(function, x, **options)
    assert ((y - expected).abs() <= 0.51 * oracle.get_ulp(expected, dtype))[x.isfinite()].all()
    assert y[x.isnan()].isnan().all()
    assert y[x.isinf()].tolist() == [0, torch.inf]


@each_function
def test_float32_is_accurate_far_into_the_tail(device, function, options):
    x = torch.cat([torch.linspace(-120, 20, 2**18).view(-1, 1024), make_edge_case_rows((64, 1024), FP32, 0)])
    y = getattr(isonorm, function)(x.to(device), None, **options).cpu()
    assert_bitwise_equal(y, spec.apply_activation(function, x, **options))
    expected = oracle.activation(function, x, **options)
    # GELU rounds the argument of exp, so the relative error grows with that argument's magnitude.
    ulps = 5 if function == "silu_mul" else 12 - 4 * (expected / x).nan_to_num(1).clamp(min=1e-50).log()
    assert ((y - expected).abs() <= ulps * oracle.get_ulp(expected, FP32))[x.isfinite()].all()


@given(st.data())
def test_any_strides_and_in_place(device, data):
    dtype, width = data.draw(st.sampled_from([(BF16, 100), (FP16, 1), (FP32, 1088)]))
    shape = (data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 17])), width)
    x, up = make_edge_case_rows(shape, dtype, 0), randn(*shape, dtype=dtype)
    style = data.draw(st.sampled_from(["padded", "any"]))
    views = [draw_strided_view(data.draw, tensor, device, style) for tensor in (x, up)]
    out = data.draw(st.sampled_from([None, *views]))
    y = silu_mul(*views, round_before_mul=True, out=out)
    assert out is None or y is out
    assert_bitwise_equal(y, spec.apply_activation("silu_mul", x, up, round_before_mul=True))


@pytest.mark.parametrize("dtype", DTYPES)
def test_round_before_mul_equals_unfused_calls_on_a_packed_buffer(device, dtype):
    x, up = randn(70, 2 * 1536, dtype=dtype, device=device).chunk(2, -1)
    assert_bitwise_equal(silu_mul(x, up, round_before_mul=True), silu_mul(x, None) * up)
    assert_bitwise_equal(silu_mul(x, up), spec.apply_activation("silu_mul", x, up))


@pytest.mark.parametrize("quant", [FP8(), FP8("tensor"), FP8(128), INT8(0.1), NVFP4(20.0), MXFP4()], ids=repr)
@pytest.mark.parametrize("row_count", [3, 600])
def test_fused_quantization_equals_unfused_calls(device, quant, row_count):
    x, up = make_edge_case_rows((row_count, 4864), BF16, 0).to(device), randn(row_count, 4864, device=device)
    y, unquantized = silu_mul(x, up), torch.empty_like(x)
    assert_bitwise_equal(silu_mul(x, up, quant=quant, unquantized_out=unquantized), isonorm.quantize(y, quant))
    assert_bitwise_equal(unquantized, y)


def test_compiles_with_fullgraph(device):
    x, up = randn(2, 5, 100, device=device)
    assert_bitwise_equal(torch.compile(gelu_mul, fullgraph=True, backend="aot_eager")(x, up), gelu_mul(x, up))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: silu_mul(x, x[:, :3]), ValueError, r"up must broadcast .*, got \(4, 3\)"),
        (lambda x: silu_mul(x, 2.0), TypeError, "up must be a tensor, got float"),
        (lambda x: silu_mul(x, x, round_before_mul="yes"), TypeError, "round_before_mul must be .*, got 'yes'"),
        (lambda x: silu_mul(x.clone(), x[0], out=x), ValueError, "out overlaps up; .* alias x or up exactly"),
        (lambda x: gelu_mul(x, x, approximate="sigmoid"), ValueError, "approximate must .* got 'sigmoid'"),
    ],
)
def test_invalid_arguments_raise(device, call, error, message):
    with pytest.raises(error, match=message):
        call(randn(4, 8, device=device))
