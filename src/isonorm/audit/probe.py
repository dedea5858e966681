"""The probe types, the probe runner, and the assertions that probes use."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from isonorm.audit import bits
from isonorm.audit.kernel import Kernel, UnsupportedInputError, describe_error, make_random_tensor

Verdict = Literal["fail", "refused", "pass", "skipped"]
VERDICTS: tuple[Verdict, ...] = ("fail", "refused", "pass", "skipped")  # in decreasing severity


class WrongResultError(Exception):
    """The kernel returned a wrong result."""


class UnavailableError(Exception):
    """This machine cannot run the case."""


class Case(NamedTuple):
    """One input of a probe. `description` appears in findings, and `parameter` is passed through to the check."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    description: str = ""
    parameter: Any = None
    gpu_only: bool = False

    def __str__(self) -> str:
        label = f"{str(self.dtype).removeprefix('torch.')} {self.shape}"
        return f"{label}, {self.description}" if self.description else label

    def make_random_input(self, device: torch.device) -> Tensor:
        return make_random_tensor(self.shape, self.dtype, device)

    def make_repeated_input(self, values: Sequence[float], device: torch.device) -> Tensor:
        """Return a tensor of this shape and dtype, filled by repeating `values`."""
        pattern = torch.tensor(values, dtype=self.dtype, device=device)
        return pattern.repeat(torch.Size(self.shape).numel() // len(values)).view(self.shape)


CheckFn = Callable[[Kernel, Case, torch.device], str | None]  # raises WrongResultError, or returns a remark


class Probe(NamedTuple):
    name: str
    kernels: tuple[str, ...]
    cases: tuple[Case, ...]  # from small to large
    check: CheckFn
    minimizes_rows: bool  # whether a failing case is bisected to the minimum failing row count


class Finding(NamedTuple):
    """The verdict of one probe on one kernel. `input` is the smallest failing input, or else the first refused one."""

    probe: str
    kernel: str
    verdict: Verdict
    input: str = ""
    detail: str = ""


def define_probe(
    name: str, kernels: tuple[str, ...], *cases: Case, minimizes_rows: bool = False
) -> Callable[[CheckFn], Probe]:
    return lambda check: Probe(name, kernels, cases, check, minimizes_rows)


def run_probe(
    probe: Probe, kernel: Kernel, device: torch.device, report_input: Callable[[str], object] = len
) -> Finding:
    """Run the cases until one fails. `report_input` is called before each, in case the kernel never returns."""

    def run_case(case: Case) -> Finding:
        report_input(str(case))
        verdict, detail = _run_case(probe.check, kernel, case, device)
        return Finding(probe.name, kernel.name, verdict, str(case) if verdict in ("fail", "refused") else "", detail)

    findings = []
    for case in probe.cases:
        findings.append(finding := run_case(case))
        if finding.verdict == "fail":
            can_minimize = probe.minimizes_rows and _is_device_usable(device)
            return _minimize_row_count(run_case, case, finding) if can_minimize else finding
    return get_worst_finding(findings)


def get_worst_finding(findings: Sequence[Finding]) -> Finding:
    return min(findings, key=lambda finding: VERDICTS.index(finding.verdict))


def _run_case(check: CheckFn, kernel: Kernel, case: Case, device: torch.device) -> tuple[Verdict, str]:
    if case.gpu_only and device.type != "cuda":
        return "skipped", "needs a GPU"
    try:
        with torch.no_grad():
            remark = check(kernel, case, device)
        torch.get_device_module(device).synchronize()
    except WrongResultError as error:
        return "fail", str(error)
    except (UnavailableError, torch.OutOfMemoryError, MemoryError) as error:
        return "skipped", str(error) if isinstance(error, UnavailableError) else "out of memory"
    except Exception as error:
        reason = str(error) if isinstance(error, UnsupportedInputError) else describe_error(error)
        if not _is_device_usable(device):
            return "fail", f"crashed: {reason}"
        return (
            ("refused", reason) if isinstance(error, UnsupportedInputError) else ("fail", f"invalid result: {reason}")
        )
    return "pass", remark or ""


def _is_device_usable(device: torch.device) -> bool:
    """Return False after a sticky GPU error, such as an illegal memory access."""
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError:
        return False
    return True


def _minimize_row_count(run_case: Callable[[Case], Finding], case: Case, failure: Finding) -> Finding:
    passing_row_count, failing_row_count = 0, case.shape[0]
    while failing_row_count - passing_row_count > 1:
        row_count = (passing_row_count + failing_row_count) // 2
        if (finding := run_case(case._replace(shape=(row_count, *case.shape[1:])))).verdict == "fail":
            failing_row_count, failure = row_count, finding
        else:
            passing_row_count = row_count
    return failure


def expect_bitwise_equal(results: Sequence[Tensor], expected_results: Sequence[Tensor], context: str) -> None:
    """Raise `WrongResultError` unless the tensors are bitwise identical. `context` completes "rows differ ..."."""
    for result, expected in zip(results, expected_results, strict=True):
        if result.shape != expected.shape:
            raise WrongResultError(f"shape {tuple(result.shape)}, but {tuple(expected.shape)} {context}")
        if row_count := bits.count_differing_rows(result, expected):
            ulps = float(bits.compute_ulp_distance(result, expected).max())
            raise WrongResultError(
                f"{row_count} of {expected.shape[:-1].numel()} rows differ {context}, by up to {ulps:.3g} ulp"
            )


def expect_close(result: Tensor, reference: Tensor | float, tolerance: Tensor | float) -> None:
    """Raise `WrongResultError` unless `result` is within the absolute `tolerance` of `reference`."""
    values = result.double().cpu()
    expected = torch.as_tensor(reference, dtype=torch.float64).cpu().expand_as(values)
    excess = ((values - expected).abs() - torch.as_tensor(tolerance).cpu()).nan_to_num(torch.inf).flatten()
    if excess.max() > 0:
        raise WrongResultError(
            f"{values.flatten()[excess.argmax()]:.6g}, not {expected.flatten()[excess.argmax()]:.6g}"
        )
