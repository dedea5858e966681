"""Invalid schemes and invalid quantizing calls raise before any write."""

import pytest
import torch

import isonorm
from isonorm import FP8, INT8, MXFP4, MXFP8, NVFP4, Quantized, quantize
from support.tensors import E4M3, FNUZ, FP16, randn

INVALID_SCHEMES = [
    (lambda: FP8(scale=0.0), ValueError, "scale must be from 1.17549e-38 .*, got 0.0"),
    (lambda: FP8(scale=-1), ValueError, "scale must be .*, got -1"),
    (lambda: INT8(float("nan")), ValueError, "scale must be .*, got nan"),
    (lambda: INT8("0.5"), TypeError, "scale must be a tensor or a number, got str"),
    (lambda: NVFP4(float("inf")), ValueError, "global_scale must be .*, got inf"),
    (lambda: NVFP4(None), TypeError, 'global_scale must be "tensor", a tensor or a number, got NoneType'),
    (lambda: FP8("token", scale=1.0), ValueError, "cannot be combined with per"),
    (lambda: FP8(scale=1.0, power_of_two=True), ValueError, "cannot be combined with per"),
    (lambda: FP8("channel"), ValueError, "per must be .*, got 'channel'"),
    (lambda: FP8(100), ValueError, "per must be .*, got 100"),
    (lambda: FP8((64, 64)), ValueError, r"per must be .*, got \(64, 64\)"),
    (lambda: FP8(dtype=torch.int8), TypeError, "dtype must be .*, got torch.int8"),
    (lambda: MXFP8(FNUZ), TypeError, "dtype must be float8_e4m3fn or float8_e5m2"),
    (lambda: MXFP4(scale_rounding="nearest"), ValueError, "scale_rounding must be one of"),
    (lambda: FP8(dtype=FNUZ, maximum=448), ValueError, "maximum must be from 4 to 240, got 448"),
    (lambda: FP8(maximum=447), ValueError, "must be exactly representable"),
    (lambda: FP8(amax_bound=0), ValueError, "amax_bound must be .*, got 0"),
    (lambda: FP8(amax_floor=-1), ValueError, "amax_floor must be .*, got -1"),
    (lambda: INT8(0.5, amax_floor=1), ValueError, "cannot be combined with amax_floor"),
    (lambda: FP8(column_major=True), ValueError, "per must be a group size with column_major"),
    (lambda: FP8(pad_rows=17.5), ValueError, "pad_rows must be .*, got 17.5"),
    (lambda: FP8(pad_rows=-1), ValueError, "pad_rows must be .*, got -1"),
    (lambda: FP8((128, 128), pad_rows=17), ValueError, "pad_rows must be 0 with per="),
]


@pytest.mark.parametrize(("construct", "error", "message"), INVALID_SCHEMES, ids=[row[2] for row in INVALID_SCHEMES])
def test_invalid_scheme_raises(construct, error, message):
    with pytest.raises(error, match=message):
        construct()


INVALID_CALLS = [
    (lambda x, out: {"quant": FP8}, TypeError, "quant must .* got the class FP8"),
    (lambda x, out: {"quant": "fp8"}, TypeError, "quant must .* got str"),
    (lambda x, out: {"quant": None}, TypeError, "quant must be a scheme .* if unquantized_out"),
    (lambda x, out: {"quant": FP8(scale=x[:, 0])}, ValueError, r"the static scale must broadcast .*, got \(4,\)"),
    (
        lambda x, out: {"quant": FP8(scale=x[0, 0].double())},
        TypeError,
        "the static scale must have dtype .*, got torch.float64",
    ),
    (lambda x, out: {"quant": INT8(smooth=x[0, 1:])}, ValueError, r"smooth must broadcast .*, got \(95,\)"),
    (lambda x, out: {"quant": INT8(smooth=[1.0])}, TypeError, "smooth must be a tensor, got list"),
    (lambda x, out: {"quant": NVFP4(x[:, :1])}, ValueError, r"global_scale must have one element, got shape \(4, 1\)"),
    (
        lambda x, out: {"quant": FP8(amax_bound=x[0])},
        ValueError,
        r"amax_bound must have one element, got shape \(96,\)",
    ),
    (lambda x, out: {"quant": FP8(64)}, ValueError, "last dimension divisible by 64"),
    (lambda x, out: {"quant": FP8((128, 128))}, ValueError, "last dimension divisible by 128"),
    (lambda x, out: {"quant": FP8(32)}, ValueError, r"out.scale must have shape \(4, 3\), got \(4, 1\)"),
    (lambda x, out: {"quant": FP8(pad_rows=17)}, ValueError, r"out.data must have shape \(17, 96\), got \(4, 96\)"),
    (lambda x, out: {"quant": INT8()}, TypeError, "out.data must have dtype int8, got torch.float8_e4m3fn"),
    (lambda x, out: {"out": out.data}, TypeError, "out must be a Quantized .* got Tensor"),
    (
        lambda x, out: {"out": Quantized(out.data, out.scale, out.scale[0])},
        ValueError,
        "must be None unless the scheme is NVFP4",
    ),
    (
        lambda x, out: {"out": Quantized(out.data, out.scale[:1].expand(4, 1))},
        ValueError,
        "out.scale must not overlap itself",
    ),
    (lambda x, out: {"out": Quantized(x.view(E4M3)[:, :96], out.scale)}, ValueError, "out.data overlaps x"),
    (lambda x, out: {"unquantized_out": x.float()}, TypeError, "unquantized_out must have dtype .*, got torch.float32"),
    (lambda x, out: {"quant": None, "unquantized_out": None}, TypeError, "out must be a tensor, got Quantized"),
]


@pytest.mark.parametrize(("make_overrides", "error", "message"), INVALID_CALLS, ids=[row[2] for row in INVALID_CALLS])
def test_invalid_call_raises_with_a_cached_plan(device, make_overrides, error, message):
    x = randn(4, 96, device=device)
    out, y = quantize(x, FP8()), torch.empty_like(x)
    valid_arguments = {"x": x, "quant": FP8(), "out": out, "unquantized_out": y}
    isonorm.rms_norm(**valid_arguments)
    outputs = [out.data.view(torch.uint8).zero_(), out.scale.zero_(), y.zero_()]
    with pytest.raises(error, match=message):
        isonorm.rms_norm(**valid_arguments | make_overrides(x, out))
    assert not any(output.any() for output in outputs)


def test_unsupported_shapes_raise():
    with pytest.raises(ValueError, match="x must be 2-D with pad_rows"):
        quantize(randn(2, 3, 64), FP8(pad_rows=17))
    with pytest.raises(ValueError, match="x must be a matrix for block scales"):
        quantize(randn(2, 100, 128), FP8((128, 128)))
    with pytest.raises(ValueError, match="last dimension divisible by 16"):
        quantize(randn(2, 24), NVFP4("tensor"))
    with pytest.raises(TypeError, match=r"quant must .* got None"):
        quantize(randn(2, 24), None)


@pytest.mark.parametrize("target", [FP16, E4M3, torch.ones(1), None], ids=["float16", "float8", "tensor", "None"])
def test_quantized_to_accepts_only_a_device(target):
    """`Tensor.to` would convert the bytes of `data` as integers."""
    quantized = Quantized(torch.ones(2, 32).to(E4M3), torch.ones(2, 1))
    assert quantized.to("meta").data.is_meta
    with pytest.raises(TypeError, match=r"device must be a torch\.device, a string or an index, got"):
        quantized.to(target)
