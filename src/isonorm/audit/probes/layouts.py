"""Probes that run the same rows with different batch sizes, strides and alignment."""

import torch
from torch import Tensor

from isonorm.audit.bits import compute_ulp_distance, count_differing_rows, to_canonical_bits
from isonorm.audit.kernel import GROUP_SIZE, NORMS, RMS_NORMS, ROWWISE_KERNELS, Kernel, UnsupportedInputError
from isonorm.audit.probe import Case, UnavailableError, WrongResultError, define_probe, expect_bitwise_equal
from isonorm.audit.probes.numerics import WIDTH
from isonorm.audit.probes.reference import expect_correct_values

CONTIGUOUS_CONTEXT = "from the contiguous result"
GUARD_VALUE = 7.0


def _run_in_chunks(kernel: Kernel, x: Tensor, chunk_size: int) -> list[Tensor]:
    return [torch.cat(chunks) for chunks in zip(*(kernel(chunk) for chunk in x.clone().split(chunk_size)), strict=True)]


def _expect_within_two_ulps(results: list[Tensor], expected: list[Tensor], subject: str) -> None:
    """Ignore last-bit differences, which the batch invariance probe reports."""
    if any(
        count_differing_rows(*pair) and compute_ulp_distance(*pair).max() > 2
        for pair in zip(results, expected, strict=True)
    ):
        raise WrongResultError(f"{subject} wrong")


def _allocate_strided(case: Case, device: torch.device) -> Tensor:
    """Allocate an uninitialized tensor with the strides in `case.parameter`."""
    try:
        return torch.empty_strided(case.shape, case.parameter, dtype=case.dtype, device=device)
    except RuntimeError as error:
        raise UnavailableError("out of memory") from error


def _expect_same_as_contiguous(kernel: Kernel, case: Case, device: torch.device) -> None:
    x = case.make_random_input(device)
    expected = kernel(x.clone())
    expect_bitwise_equal(kernel(_allocate_strided(case, device).copy_(x)), expected, CONTIGUOUS_CONTEXT)


@define_probe(
    "Batch dependence", ROWWISE_KERNELS, Case((300, WIDTH)), Case((7311, 3584), torch.float16), minimizes_rows=True
)
def check_batch_invariance(kernel: Kernel, case: Case, device: torch.device) -> None:
    """Batch-dependent reductions change about 2% of rows, so the larger case has thousands."""
    x = case.make_random_input(device)
    unchunked = kernel(x.clone())
    for chunk_size in (1024, 256, 255, 7, 1):
        if chunk_size < len(x):
            expect_bitwise_equal(_run_in_chunks(kernel, x, chunk_size), unchunked, f"in chunks of {chunk_size}")


@define_probe(
    "Grid limit",
    ("rms_norm", "rms_norm_into", "fp8_token", "fp8_group"),
    Case((262141, GROUP_SIZE)),
    minimizes_rows=True,
)
def check_grid_limit(kernel: Kernel, case: Case, device: torch.device) -> None:
    x = case.make_random_input(device)
    _expect_within_two_ulps(kernel(x), _run_in_chunks(kernel, x, 65535), "some rows are")


# The outer stride matters only with two rows or more.
check_int32_stride = define_probe(
    "32-bit stride",
    ROWWISE_KERNELS,
    Case((2, WIDTH), description="outer stride 2³¹", parameter=(2**31, 1)),
)(_expect_same_as_contiguous)


@define_probe(
    "32-bit offset",
    ROWWISE_KERNELS,
    Case((3, WIDTH), description="outer stride 2³⁰", parameter=(2**30, 1)),
    Case((139812, 5120), description="outer stride 15360", parameter=(15360, 1), gpu_only=True),
    Case((4194305, 512), parameter=(512, 1), gpu_only=True),
)
def check_int32_offset(kernel: Kernel, case: Case, device: torch.device) -> None:
    """Every stride fits in 32 bits, but the offset of the last row does not."""
    x = _allocate_strided(case, device).zero_()
    last_row = case._replace(shape=(1, case.shape[-1])).make_random_input(device)
    x[-1:] = last_row
    _expect_within_two_ulps([result[-1:] for result in kernel(x)], kernel(last_row), "the last row is")


check_strided_heads = define_probe(
    "Heads",
    ("rms_norm", "rms_norm_into"),
    Case((2, 4, 128), description="outer stride 2³¹", parameter=(2**31, 128, 1)),
    Case((19, 32, 128), description="Q of a packed QKV", parameter=(6144, 128, 1)),
)(_expect_same_as_contiguous)


@define_probe("Packed QKV in place", ("rms_norm_into",), Case((1, 32, 128)), Case((19, 32, 128)))
def check_packed_qkv_in_place(kernel: Kernel, case: Case, device: torch.device) -> None:
    qkv = case._replace(shape=(case.shape[0], 48, 128)).make_random_input(device)
    q, k_and_v = qkv[:, :32], qkv[:, 32:].clone()
    expected = kernel(q.contiguous())
    expect_bitwise_equal(kernel(q, out=q), expected, CONTIGUOUS_CONTEXT)
    expect_bitwise_equal([qkv[:, 32:]], [k_and_v], "in K and V")


check_transposed_input = define_probe(
    "Transposed",
    RMS_NORMS + ("layer_norm", "fp8_token"),
    Case((300, WIDTH), description="column-major", parameter=(1, 300)),
)(_expect_same_as_contiguous)


@define_probe(
    "Misaligned",
    ROWWISE_KERNELS,
    *(Case((300, WIDTH), description=f"{name} at offset 1", parameter=name) for name in ("x", "weight", "out")),
)
def check_misaligned_tensors(kernel: Kernel, case: Case, device: torch.device) -> None:
    x = case.make_random_input(device)
    if kernel.has_parameter(case.parameter):
        expected, arguments = kernel(x.clone()), kernel.make_arguments(x)
        aligned = arguments[case.parameter]
        arguments[case.parameter] = aligned.new_empty(aligned.numel() + 1)[1:].view(aligned.shape).copy_(aligned)
        expect_bitwise_equal(kernel(**arguments), expected, "from the aligned result")


@define_probe("Odd width", (*NORMS, "fp8_token"), Case((7, 769)), Case((7, 1076)), Case((7, 1368)))
def check_odd_width(kernel: Kernel, case: Case, device: torch.device) -> None:
    buffer = torch.full((case.shape[0] * case.shape[1] + 256,), GUARD_VALUE, dtype=case.dtype, device=device)
    out = buffer[128:-128].view(case.shape)
    expect_correct_values(kernel, case.make_random_input(device), out=out)
    out.fill_(GUARD_VALUE)
    if (buffer != GUARD_VALUE).any():
        raise WrongResultError("wrote outside the output")


@define_probe("Empty batch", ROWWISE_KERNELS, Case((0, WIDTH)))
def check_empty_batch(kernel: Kernel, case: Case, device: torch.device) -> None:
    for result, nonempty_result in zip(
        kernel(case.make_random_input(device)),
        kernel(case._replace(shape=(2, WIDTH)).make_random_input(device)),
        strict=True,
    ):
        if result.shape != (0, *nonempty_result.shape[1:]):
            raise WrongResultError(f"shape {tuple(result.shape)}")


@define_probe("Aliasing", tuple(name for name in ROWWISE_KERNELS if "in_place" not in name), Case((300, WIDTH)))
def check_aliasing(kernel: Kernel, case: Case, device: torch.device) -> str | None:
    """Inputs must not change. An output that partly overlaps x must be rejected, or be correct."""
    arguments = kernel.make_arguments(case.make_random_input(device))
    original_inputs = {
        name: value.clone() for name, value in arguments.items() if isinstance(value, Tensor) and name != "out"
    }
    expected = kernel(**arguments)
    for name, value in original_inputs.items():
        if not torch.equal(to_canonical_bits(value), to_canonical_bits(arguments[name])):
            raise WrongResultError(f"changed {name}")
    if not kernel.has_parameter("out"):
        return None
    buffer = torch.cat([original_inputs["x"], original_inputs["x"][:1]])
    try:
        results = kernel(buffer[:-1], out=buffer[1:])
    except UnsupportedInputError:
        return "refuses an overlap"
    expect_bitwise_equal(results, expected, "with an output that overlaps x in all but one row")
    return None
