"""Probes of a norm's numerical range, accuracy and rounding points."""

import torch
from torch import Tensor

from isonorm.audit.bits import get_ulp
from isonorm.audit.kernel import RESIDUAL_NORMS, RMS_NORMS, ROWWISE_KERNELS, Kernel
from isonorm.audit.probe import Case, WrongResultError, define_probe, expect_close
from isonorm.audit.probes.reference import compute_reference_norm, expect_correct_values

WIDTH = 4096
ROW = Case((1, WIDTH))
NEARLY_CONSTANT = (15.6875,) * 2 + (15.75,) * 5118


def _run_with_identity_defaults(kernel: Kernel, x: Tensor, **overrides: object) -> list[Tensor]:
    """Run with a weight of ones and a bias and residual of zeros, unless `overrides` has them."""
    zeros = x.new_zeros(x.shape[-1])
    return kernel(x, **{"weight": zeros + 1, "bias": zeros, "residual": torch.zeros_like(x)} | overrides)


def _expect_within_one_ulp(y: Tensor, reference: Tensor) -> None:
    expect_close(y, reference, get_ulp(reference, y.dtype).clamp(min=2**-16))


def _identify_rounding(result: Tensor, expected_pairs: dict[str, list[float]]) -> str:
    """Return the name of the matching entry in `expected_pairs`. Every listed rounding is valid."""
    pairs = result.float().view(-1, 2).unique(dim=0).tolist()
    for name, pair in expected_pairs.items():
        if pairs == [pair]:
            return name
    raise WrongResultError(f"{pairs[0]}, not {' or '.join(map(str, expected_pairs.values()))}")


@define_probe("Ordinary input", (*ROWWISE_KERNELS, "fp8_tensor"), ROW, Case((300, WIDTH)))
def check_typical_input(kernel: Kernel, case: Case, device: torch.device) -> None:
    expect_correct_values(kernel, case.make_random_input(device))


@define_probe(
    "Cancellation",
    ("layer_norm",),
    Case((1, 5120), torch.bfloat16, "two of 15.6875, then 15.75", (NEARLY_CONSTANT, 1e-6)),
    Case((1, 5120), torch.bfloat16, "two of 15.6875, then 15.75, eps 1e-5", (NEARLY_CONSTANT, 1e-5)),
    Case((1, WIDTH), torch.float32, "40000 to 40003 repeated", ((40000, 40001, 40002, 40003), 1e-5)),
)
def check_cancellation(kernel: Kernel, case: Case, device: torch.device) -> None:
    values, eps = case.parameter
    x = case.make_repeated_input(values, device)
    _expect_within_one_ulp(
        _run_with_identity_defaults(kernel, x, eps=eps)[0], compute_reference_norm(x, eps, subtract_mean=True)
    )


@define_probe(
    "Overflow",
    (*RMS_NORMS, "layer_norm"),
    Case((1, WIDTH), torch.float16, "±256", (256, 1e-6)),
    Case((1, WIDTH), torch.bfloat16, "±1e20", (1e20, 1e-6)),
)
def check_overflow(kernel: Kernel, case: Case, device: torch.device) -> None:
    """Normalize values whose squares are outside the range of their dtype."""
    magnitude, eps = case.parameter
    y = _run_with_identity_defaults(kernel, case.make_repeated_input((magnitude, -magnitude), device), eps=eps)[0]
    _expect_within_one_ulp(y, case.make_repeated_input((1, -1), device).double())


check_underflow = check_overflow._replace(
    name="Underflow", cases=(ROW._replace(description="±1e-30, eps 0", parameter=(1e-30, 0.0)),)
)


@define_probe(
    "Float32 residual", RESIDUAL_NORMS, Case((1, WIDTH), torch.float16, "40000 and 20000, with the same in float32")
)
def check_float32_residual(kernel: Kernel, case: Case, device: torch.device) -> None:
    x = case.make_repeated_input((40000, 20000), device)
    h = 2 * x.double()
    y, stored_sum = _run_with_identity_defaults(kernel, x, residual=x.float())
    expect_close(stored_sum, h, 0)
    _expect_within_one_ulp(y, compute_reference_norm(h, 1e-6, subtract_mean=False))


@define_probe("Cast order", RMS_NORMS, ROW._replace(description="3 and 4, weight 1.5"))
def check_cast_order(kernel: Kernel, case: Case, device: torch.device) -> str:
    y = _run_with_identity_defaults(
        kernel, case.make_repeated_input((3, 4), device), weight=case.make_repeated_input((1.5,), device)[0]
    )[0]
    return _identify_rounding(
        y, {"rounds once": [1.2734375, 1.6953125], "rounds before the weight": [1.2734375, 1.703125]}
    )


@define_probe("Rounded sum", RESIDUAL_NORMS, ROW._replace(description="1 and 3, residual 2⁻⁸ and 0"))
def check_rounded_sum(kernel: Kernel, case: Case, device: torch.device) -> str:
    y = _run_with_identity_defaults(
        kernel, case.make_repeated_input((1, 3), device), residual=case.make_repeated_input((2**-8, 0), device)
    )[0]
    return _identify_rounding(
        y, {"reads the stored sum": [0.447265625, 1.34375], "reads the unrounded sum": [0.44921875, 1.34375]}
    )


@define_probe("Gemma offset", ("gemma_rms_norm",), ROW._replace(description="1 and 2, weight 2⁻⁸"))
def check_gemma_offset(kernel: Kernel, case: Case, device: torch.device) -> None:
    y = kernel(case.make_repeated_input((1, 2), device), weight=case.make_repeated_input((2**-8,), device)[0])[0]
    expect_close(y, case.make_repeated_input((0.63671875, 1.2734375), device), 0)


@define_probe("Fused or unfused", ("rms_norm_fp8",), ROW._replace(description="2 and 5, scale 1"))
def check_fusion_rounding(kernel: Kernel, case: Case, device: torch.device) -> str:
    quantized_data = _run_with_identity_defaults(
        kernel, case.make_repeated_input((2, 5), device), scale=torch.ones(1, device=device)
    )[0]
    return _identify_rounding(
        quantized_data, {"quantizes the stored result": [0.5, 1.25], "quantizes the unrounded result": [0.5, 1.375]}
    )


@define_probe("Parameter dtype", (*RMS_NORMS, "rms_norm_fp8"), ROW._replace(description="ones, float32 weight of ones"))
def check_parameter_dtype(kernel: Kernel, case: Case, device: torch.device) -> None:
    ones = torch.ones(WIDTH, dtype=torch.float32, device=device)
    expect_close(
        _run_with_identity_defaults(
            kernel, case.make_repeated_input((1,), device), weight=ones, scale=ones[:1].clone()
        )[0],
        1.0,
        0,
    )
