"""`isonorm check`."""

from concurrent.futures import ThreadPoolExecutor

import typer

from isonorm.audit import digests, libraries
from isonorm.audit import report as audit_report
from isonorm.audit import runner as audit_runner
from isonorm.bench import cases, implementations, report, runner
from isonorm.cli.options import (
    DeviceOption,
    select_device,
)
from isonorm.cli.output import make_probe_progress, print_table, start_console, track_progress

# A subset of the probes whose kernels compile in about a minute.
CHECKED_PROBES = (
    "Batch dependence",
    "32-bit stride",
    "Cancellation",
    "Overflow",
    "Underflow",
    "Scale precision",
    "Token padding",
    "FP4 magnitude",
)


def check(device: DeviceOption = None) -> None:
    """Verify isonorm's guarantees on this machine, and compare with PyTorch. Exits with 1 if isonorm fails one."""
    selected_device = select_device(device)
    console, _ = start_console(selected_device)
    findings = {
        name: audit_runner.audit(
            name, device=selected_device, probes=CHECKED_PROBES, isolate=False, progress=make_probe_progress(name)
        ).findings
        for name in libraries.BUILT_IN
    }
    table = audit_report.make_summary_table(findings)
    failed = list(
        dict.fromkeys(finding.probe for finding in audit_runner.Report(findings["isonorm"]).problems(strict=True))
    )

    with ThreadPoolExecutor(4) as pool:  # most of a first run is spent compiling
        futures = [
            (name, pool.submit(digests.reproduces_digest, case, selected_device))
            for name, case in digests.DIGEST_CASES.items()
        ]
        differing = [
            f"digest {name}" for name, future in track_progress(futures, "Comparing digests") if not future.result()
        ]
    digest_count = len(digests.DIGEST_CASES)
    table.add_row("Recorded digests", f"{digest_count - len(differing)} of {digest_count} match")
    console.print(table, "")

    loaded_implementations, _ = implementations.load_implementations(["pytorch"], selected_device)
    results = [
        runner.measure_case(case, loaded_implementations, selected_device)
        for case in track_progress(cases.QUICK_CASES, "Timing")
    ]
    for timing_table in report.make_tables(results, list(loaded_implementations)):
        print_table(console, timing_table)
    failed += differing + [f"timed {result.operation}" for result in results if "isonorm" in result.failures]
    if failed:
        console.print(f"isonorm failed on {selected_device}: {', '.join(failed)}", style="bold red")
        raise typer.Exit(1)
    console.print(f"isonorm passed on {selected_device}.", style="bold green")
