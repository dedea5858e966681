"""Probes of quantized data, scales and padding."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isonorm.audit.bits import get_ulp
from isonorm.audit.kernel import DYNAMIC_FP8, EPS, GROUP_SIZE, PADDED_ROWS, Kernel, make_random_tensor
from isonorm.audit.probe import Case, WrongResultError, define_probe, expect_bitwise_equal, expect_close
from isonorm.audit.probes.numerics import NEARLY_CONSTANT, ROW, WIDTH
from isonorm.audit.probes.reference import compute_reference_norm
from isonorm.core.formats import E4M3_FNUZ

_ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_POISON_BYTE = 0x7F  # NaN in FP8, and about 3.4e38 in float32


def _poison_memory(tensor: Any) -> None:
    tensor.untyped_storage().fill_(_POISON_BYTE)


class _PoisonAllocationsMode(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in _ALLOCATORS:
            _poison_memory(result)
        return result


def _run_in_poisoned_memory(kernel: Kernel, x: Tensor) -> list[Tensor]:
    """Poison what Python allocates, and the just-freed blocks that native code is likely to reuse."""
    for output in kernel(x)[:2]:  # the data and the scales; a global scale may alias the argument
        _poison_memory(output)
    del output
    with _PoisonAllocationsMode():
        return kernel(x)


def _compute_shared_amax(kernel: Kernel, x: Tensor) -> Tensor:
    """Return, for each element, the amax of the elements that share its scale."""
    groups = x.double().abs().view({"fp8_tensor": (1, -1), "fp8_group": (-1, GROUP_SIZE)}.get(kernel.name, x.shape))
    return groups.amax(-1, keepdim=True).expand_as(groups).reshape(x.shape)


def _expand_scales(scale: Tensor, x: Tensor) -> Tensor:
    """Return the scale of each element of `x`."""
    scale = scale.double().reshape(1, 1) if scale.numel() == 1 else scale.double()
    return scale.repeat_interleave(x.shape[-1] // scale.shape[-1], -1).expand(x.shape)


@define_probe("Zero scale", (*DYNAMIC_FP8, "nvfp4"), ROW._replace(description="zeros"))
def check_zero_scale(kernel: Kernel, case: Case, device: torch.device) -> None:
    result = kernel.run(case.make_repeated_input((0,), device))
    expect_close(result.dequantize(), 0.0, 0)
    if result.data.view(torch.uint8).any():
        raise WrongResultError("quantized values are not zero")
    if kernel.name != "nvfp4" and not result.scale.reciprocal().isfinite().all():
        raise WrongResultError(f"a scale of {float(result.scale.min()):g}")


@define_probe("Double rounding", ("fp8_static",), Case((1, WIDTH), torch.float32, "1.0625001 and 126.24, scale 1"))
def check_double_rounding(kernel: Kernel, case: Case, device: torch.device) -> None:
    (quantized_data,) = kernel(
        case.make_repeated_input((1.0625001, 126.24), device), scale=torch.ones(1, device=device)
    )
    expect_close(quantized_data, case.make_repeated_input((1.125, 128), device), 0)


@define_probe("Scale precision", DYNAMIC_FP8, ROW, Case((16, WIDTH)))
def check_scale_precision(kernel: Kernel, case: Case, device: torch.device) -> None:
    """Detect a scale that is computed or applied in 16 bits, which also misrounds some quantized values."""
    x = case.make_random_input(device)
    quantized_data, scale = kernel(x)
    scales, reference = _expand_scales(scale, x), x.double() / _expand_scales(scale, x)
    is_misrounded = (quantized_data.double() - reference).abs() > get_ulp(reference, quantized_data.dtype) * (
        0.5 + 2**-16
    )
    if is_misrounded.any():
        raise WrongResultError(f"{is_misrounded.float().mean():.1%} of quantized values are not rounded to nearest")
    error = float((scales * quantized_data.double().abs().max() / _compute_shared_amax(kernel, x) - 1).abs().max())
    if not error < 2**-20:
        raise WrongResultError(f"a scale is off by {error:.2%}")


@define_probe("Wrong maximum", DYNAMIC_FP8, ROW._replace(description="448 and 1"))
def check_fp8_maximum(kernel: Kernel, case: Case, device: torch.device) -> str:
    quantized_data, scale = kernel(case.make_repeated_input((448, 1), device))
    max_value = float(quantized_data.float().max())
    if max_value not in ((224, 240) if quantized_data.dtype == E4M3_FNUZ else (torch.finfo(quantized_data.dtype).max,)):
        raise WrongResultError(f"the maximum quantized value is {max_value:g}")
    expect_close(scale, 448 / max_value, 2**-20)
    return f"maximum {max_value:g}"


@define_probe(
    "Token padding",
    ("fp8_padded",),
    *(Case((row_count, WIDTH), description="to 17 rows") for row_count in range(1, PADDED_ROWS)),
)
def check_token_padding(kernel: Kernel, case: Case, device: torch.device) -> None:
    x, row_count = case.make_random_input(device), case.shape[0]
    quantized_data, scale = _run_in_poisoned_memory(kernel, x)
    if not len(quantized_data) == len(scale) == PADDED_ROWS:
        raise WrongResultError(f"{len(quantized_data)} rows of quantized data, and {len(scale)} of scales")
    expect_bitwise_equal(
        [quantized_data[:row_count], scale[:row_count]], kernel(x, rows=row_count), "from the result without padding"
    )
    if quantized_data[row_count:].view(torch.uint8).any() or not (scale[row_count:].abs() < 2.0**100).all():
        raise WrongResultError("the padding is not written")


@define_probe(
    "NaN in another row", ("fp8_tensor", "fp8_token"), Case((2, WIDTH), description="448 and 224, then a row of NaN")
)
def check_nan_isolation(kernel: Kernel, case: Case, device: torch.device) -> None:
    """The padding rows of a CUDA graph's batch can hold any value, including NaN."""
    x = case.make_repeated_input((448, 224), device)
    x[1] = torch.nan
    values = kernel.run(x).dequantize()
    expect_close(values[0], x[0], 2**-10)
    if not values[1].isnan().all():
        raise WrongResultError(f"NaN became {float(values[1].nan_to_num(0).abs().max()):g}")


@define_probe("Scale padding", ("nvfp4",), Case((1, 16), description="all 6"))
def check_scale_padding(kernel: Kernel, case: Case, device: torch.device) -> None:
    scale = _run_in_poisoned_memory(kernel, case.make_repeated_input((6,), device))[1].view(torch.uint8).flatten()
    expect_close(scale[0].view(torch.float8_e4m3fn), 1.0, 0)
    if len(scale) != 512 or scale[1:].any():
        raise WrongResultError(f"{int(scale[1:].count_nonzero())} of {len(scale) - 1} bytes of padding are not zero")


@define_probe(
    "Scale layout", ("nvfp4", "fp8_group"), Case((300, WIDTH), description="a random power of two for each group")
)
def check_scale_layout(kernel: Kernel, case: Case, device: torch.device) -> None:
    """Use a different scale per group, since equal scales would hide a permutation."""
    group_size = 16 if kernel.name == "nvfp4" else GROUP_SIZE
    exponents = (
        (3 * make_random_tensor((case.shape[0], WIDTH // group_size), torch.float32, device)).round().clamp(-6, 7)
    )
    x = (6 * exponents.exp2()).repeat_interleave(group_size, -1).to(case.dtype)
    expect_close(kernel.run(x).dequantize(), x, x * 2**-20)


@define_probe(
    "FP4 magnitude", ("layer_norm_nvfp4",), Case((2, 5120), description="a nearly constant row, and a random one")
)
def check_fp4_magnitude(kernel: Kernel, case: Case, device: torch.device) -> str:
    """Check the norm as well as the cosine similarity, which a wrong scale does not change."""
    x = case.make_random_input(device)
    x[0] = x.new_tensor(NEARLY_CONSTANT)
    arguments = kernel.make_arguments(x)
    reference = (
        compute_reference_norm(x, EPS, subtract_mean=True) * (1 + arguments["mod_scale"].double())
        + arguments["mod_shift"]
    )
    y = kernel.run(x, global_scale=(448 * 6 / reference.abs().max()).float().view(1)).dequantize().double()
    cosine, ratios = float(F.cosine_similarity(y, reference).min()), y.norm(dim=-1) / reference.norm(dim=-1)
    ratio = float(ratios[(ratios - 1).abs().nan_to_num(torch.inf).argmax()])
    detail = f"cosine {cosine:.3f}, norm ratio {ratio:.3f}"
    # Two values dominate the nearly constant row, and rounding them can change its norm by 1/8.
    if not (cosine > 0.98 and abs(ratio - 1) < 1 / 8):
        raise WrongResultError(detail)
    return detail
