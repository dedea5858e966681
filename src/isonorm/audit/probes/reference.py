"""Float64 reference results for each kernel."""

from typing import Any

import torch
from torch import Tensor

from isonorm import Quantized
from isonorm.audit.bits import flatten_tensors
from isonorm.audit.kernel import NORMS, Kernel
from isonorm.audit.probe import WrongResultError, expect_close


def compute_reference_norm(x: Tensor, eps: float, subtract_mean: bool) -> Tensor:
    values = x.double()
    if subtract_mean:
        values = values - values.mean(-1, keepdim=True)
    return values / (values.square().mean(-1, keepdim=True) + eps).sqrt()


def expect_correct_values(kernel: Kernel, x: Tensor, **overrides: Any) -> None:
    """Compare with the float64 reference, within a tolerance that allows any library's rounding points."""
    arguments = kernel.make_arguments(x, **overrides)
    y, bias = x.double(), arguments.get("bias", x.new_zeros(()))
    h = y + arguments["residual"] if kernel.has_parameter("residual") else None
    if kernel.has_parameter("weight"):
        y = compute_reference_norm(y if h is None else h, arguments["eps"], kernel.has_parameter("bias"))
        y = y * (arguments["weight"].double() + (kernel.name == "gemma_rms_norm"))

    result = kernel.run(**arguments)
    output, *other_outputs = flatten_tensors(result)
    if output.shape != x.shape:
        raise WrongResultError(f"shape {tuple(output.shape)}")
    relative_tolerance = 2 * torch.finfo(x.dtype).eps
    if kernel.name in NORMS:
        expect_close(output, y + bias, (y.abs() + bias.abs()) * relative_tolerance + 2**-16)
    else:
        quantized = result if isinstance(result, Quantized) else Quantized(result, torch.as_tensor(arguments["scale"]))
        expect_close(
            quantized.dequantize(), y, y.abs() * (1 / 16 + relative_tolerance) + float(quantized.scale.max()) * 2**-9
        )
    if h is not None:
        expect_close(other_outputs[0], h, h.abs() * relative_tolerance / 2)
