"""The `audit` and `compare` entry points."""

import contextlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from isonorm import environment
from isonorm.audit import comparison, libraries
from isonorm.audit.conventions import CONVENTIONS
from isonorm.audit.kernel import ROWWISE_KERNELS
from isonorm.audit.probe import Finding
from isonorm.audit.probes import PROBES
from isonorm.audit.worker import InProcessWorker, Worker

TIMEOUT = 120.0

Implementation = str | Callable[..., Any]
Progress = Callable[[list[Any]], Iterable[Any]]


@dataclass(frozen=True)
class Report:
    """One finding per probe and applicable kernel."""

    findings: list[Finding]

    def problems(self, strict: bool = False) -> list[Finding]:
        """Return the failures. Refusals are included if `strict`, or if no probe passed."""
        counts_refusals = strict or not any(finding.verdict == "pass" for finding in self.findings)
        return [
            finding
            for finding in self.findings
            if finding.verdict == "fail" or (finding.verdict == "refused" and counts_refusals)
        ]

    def assert_passed(self, strict: bool = False) -> None:
        """Raise `AssertionError` if there are `problems`, or if every probe was skipped."""
        lines = [
            f"{finding.probe}, {finding.kernel}: {finding.verdict} on {finding.input}: {finding.detail}"
            for finding in self.problems(strict)
        ]
        if lines:
            raise AssertionError("\n".join(lines))
        if all(finding.verdict == "skipped" for finding in self.findings):
            raise AssertionError("no probe could run")


def audit(
    implementation: Implementation,
    convention: str | None = None,
    *,
    device: torch.device | str | None = None,
    probes: Collection[str] | None = None,
    timeout: float = TIMEOUT,
    isolate: bool = True,
    progress: Progress = iter,
) -> Report:
    """Run the probes that apply to an implementation.

    Args:
        implementation: The name of a known library. With `convention`: a function, "module:function" or "module".
        convention: The calling convention, such as "rms_norm", "vllm.fused_add_rms_norm", or for a module "flashinfer".
        device: Defaults to the GPU if there is one, otherwise the CPU.
        probes: The names of the probes to run. Defaults to all.
        timeout: The timeout per input in seconds, including compilation.
        isolate: Whether to run in a subprocess, so that a crash or a hang becomes a finding.
        progress: A wrapper around the list of steps, such as a progress bar.

    Returns:
        A `Report` with one finding per probe and applicable kernel.

    Raises:
        ValueError: A name in `probes` is unknown.
        ImplementationNotFoundError: `implementation` or `convention` cannot be resolved.
    """
    for name in probes or ():
        if name not in PROBES:
            raise ValueError(f"unknown probe {name!r}; choose from {', '.join(PROBES)}")
    with _open_worker(implementation, convention, device, timeout, isolate) as worker:
        kernel_names = worker.get_kernel_names()
        steps = [
            (name, kernel) for name in probes or PROBES for kernel in PROBES[name].kernels if kernel in kernel_names
        ]
        return Report([worker.run_probe(*step) for step in progress(steps)])


def compare(
    first: Implementation,
    second: Implementation,
    conventions: tuple[str | None, str | None] = (None, None),
    *,
    device: torch.device | str | None = None,
    timeout: float = TIMEOUT,
    isolate: bool = True,
    progress: Progress = iter,
) -> list[comparison.Difference]:
    """Run two implementations on the same random rows, for each row-wise kernel that both have.

    Args:
        first: As `implementation` in `audit`.
        second: Likewise.
        conventions: The conventions of `first` and `second`.
        device: As in `audit`, like `timeout`, `isolate` and `progress`.

    Returns:
        One `Difference` per kernel and input.

    Raises:
        ImplementationNotFoundError: An implementation cannot be resolved, or they share no row-wise kernel.
    """
    with (
        _open_worker(first, conventions[0], device, timeout, isolate) as first_worker,
        _open_worker(second, conventions[1], device, timeout, isolate) as second_worker,
    ):
        first_kernels, second_kernels = (
            {
                comparison.EQUIVALENT_KERNELS.get(name, name): name
                for name in side.get_kernel_names()
                if name in ROWWISE_KERNELS
            }
            for side in (first_worker, second_worker)
        )
        steps = [(kernel, case) for kernel in first_kernels if kernel in second_kernels for case in comparison.CASES]
        if not steps:
            raise libraries.ImplementationNotFoundError("the implementations share no row-wise kernel")
        differences = []
        for kernel, case in progress(steps):
            left = first_worker.compute_outputs(first_kernels[kernel], case)
            right = second_worker.compute_outputs(second_kernels[kernel], case)
            if isinstance(left, str) or isinstance(right, str):
                side, problem = ("first", left) if isinstance(left, str) else ("second", right)
                ulps = 0.0 if str(problem).startswith("refused") else torch.inf
                differences.append(comparison.Difference(kernel, str(case), [], ulps, f"the {side} {problem}"))
            else:
                differences.append(comparison.compute_difference(kernel, case, left, right))
        return differences


def _open_worker(
    implementation: Implementation,
    convention: str | None,
    device: torch.device | str | None,
    timeout: float,
    isolate: bool,
) -> contextlib.closing[InProcessWorker | Worker]:
    resolved_device = environment.get_default_device() if device is None else torch.device(device)
    if not isinstance(implementation, str):
        if convention not in CONVENTIONS:
            raise libraries.ImplementationNotFoundError(
                f"a function requires one of the conventions {', '.join(CONVENTIONS)}"
            )
        if not isolate:
            return contextlib.closing(InProcessWorker(CONVENTIONS[convention](implementation), resolved_device))
        module, name = getattr(implementation, "__module__", None), getattr(implementation, "__qualname__", "<unnamed>")
        if module == "__main__" or "<" in name:
            raise libraries.ImplementationNotFoundError(
                f"a subprocess cannot import {name}; move it to a module, or pass isolate=False"
            )
        implementation = f"{module}:{name}"
    libraries.check_name(implementation, convention)
    if isolate:
        return contextlib.closing(Worker(implementation, convention, resolved_device, timeout))
    return contextlib.closing(InProcessWorker(libraries.load_kernels(implementation, convention), resolved_device))
