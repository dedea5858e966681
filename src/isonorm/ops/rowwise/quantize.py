"""The public quantizer."""

from torch import Tensor

from isonorm.ops.rowwise.op import run_rows
from isonorm.quantized import Quantized
from isonorm.schemes import Scheme


def quantize(x: Tensor, quant: Scheme, *, out: Quantized | None = None) -> Quantized:
    """Quantize x, bitwise identically on every device.

    Args:
        x: `[..., H]` in float32, bfloat16 or float16, with any rank and strides.
        quant: `FP8(...)`, `INT8(...)`, `NVFP4(...)`, `MXFP8(...)` or `MXFP4(...)`.
        out: The buffers to write to, such as an earlier result. It is returned.

    Returns:
        The quantized data and its scales, in the dtypes and layout of `quant`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or an output overlaps another tensor.
    """
    if quant is None:
        raise TypeError("quant must be a scheme such as FP8(), got None")
    return run_rows("none", x, None, 0.0, out, quant)  # no weight and no eps
