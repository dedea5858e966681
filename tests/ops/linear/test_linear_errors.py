"""Invalid operands of `linear` raise."""

import pytest

from isonorm import FP8, Quantized, linear, quantize
from support.tensors import E4M3, randn

INVALID_CALLS = [
    (lambda x, w: ([1.0], w), TypeError, "x must be a tensor, got list"),
    (lambda x, w: (x, w.data), TypeError, "weight must have dtype .*, got torch.float8_e4m3fn"),
    (lambda x, w: (x.scale[0, 0], w), ValueError, r"x must have at least one column, got shape \(\)"),
    (lambda x, w: (x.scale, w.dequantize()), ValueError, r"weight must have shape \(N, 1\), got \(8, 64\)"),
    (
        lambda x, w: (x, Quantized(w.data.T, w.scale[0])),
        ValueError,
        r"weight must have shape \(N, 64\), got \(64, 8\)",
    ),
    (lambda x, w: (x, Quantized(w.data, w.scale[:3])), ValueError, r"weight.scale must have shape .*, got \(3, 1\)"),
    (lambda x, w: (x, Quantized(w.data[:4], w.scale[:4, 0])), ValueError, r"must have shape \(4, 1\), .*, got \(4,\)"),
    (
        lambda x, w: (x, Quantized(w.data[:4], w.scale[:4].T)),
        ValueError,
        r"must have shape \(4, 1\), .*, got \(1, 4\)",
    ),
    (lambda x, w: (x, Quantized(w.data, w.scale.repeat(1, 8))), ValueError, "weight must .* got group size 8"),
    (
        lambda x, w: (x, Quantized(w.data, w.scale.half())),
        TypeError,
        "weight.scale must have dtype .*, got torch.float16",
    ),
    (
        lambda x, w: (x, Quantized(w.data.float(), w.scale)),
        TypeError,
        "weight.data must have dtype .*, got torch.float32",
    ),
    (
        lambda x, w: (x, Quantized(w.data, w.scale, swizzled=True)),
        TypeError,
        "weight.scale must have dtype .*, got torch.float32",
    ),
    (lambda x, w: (x, Quantized(w.data, w.scale.to(E4M3))), ValueError, r"must have shape \(8, 4\) for swizzled=False"),
    (lambda x, w: (x, Quantized(w.data, w.scale, w.scale)), ValueError, "weight.global_scale must have one element"),
    (lambda x, w: (x, w.to("meta")), ValueError, "weight.data must be on the device of x .*, got meta"),
    (lambda x, w: (Quantized(x.data, x.scale.new_ones(64)), w), ValueError, "x must .* got group size 1"),
    (lambda x, w: (x, w, x.scale[:, 0]), ValueError, r"bias must have shape \(8,\), got \(4,\)"),
]


@pytest.mark.parametrize(("make_arguments", "error", "message"), INVALID_CALLS, ids=[row[2] for row in INVALID_CALLS])
def test_invalid_call_raises_with_a_cached_plan(device, make_arguments, error, message):
    x, weight = quantize(randn(4, 64, device=device), FP8()), quantize(randn(8, 64, device=device), FP8())
    linear(x, weight)
    with pytest.raises(error, match=message):
        linear(*make_arguments(x, weight))
