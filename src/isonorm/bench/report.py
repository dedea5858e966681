"""Benchmark results as tables and as JSON."""

import dataclasses
import json
from collections.abc import Sequence

from rich.table import Table

from isonorm.bench.runner import Result

TITLES = {"graph": "CUDA graph replay, µs per call", "eager": "Eager, µs per call"}


def make_tables(results: list[Result], implementations: list[str]) -> list[Table]:
    return [
        _make_timing_table(results, implementations, mode)
        for mode in TITLES
        if any(getattr(result, mode) for result in results)
    ]


def _make_timing_table(results: list[Result], implementations: list[str], mode: str) -> Table:
    table = Table("operation", "shape", "dtype", title=TITLES[mode], box=None, pad_edge=False)
    for heading in ("copy", *implementations, "of copy", "speedup"):
        table.add_column(heading, justify="right")
    for result in results:
        times = getattr(result, mode)
        cells = [format_time(times.get(name), name in result.failures) for name in ("copy", *implementations)]
        baseline_times = [time for name, time in times.items() if name not in ("copy", "isonorm")]
        if isonorm_time := times.get("isonorm"):
            cells += [
                f"{times['copy'] / isonorm_time:.0%}" if "copy" in times else "",
                f"{min(baseline_times) / isonorm_time:.2f}x" if baseline_times else "",
            ]
        table.add_row(result.operation, "x".join(map(str, result.shape)), result.dtype, *cells)
    table.caption = "of copy: copy time / isonorm time. speedup: best baseline time / isonorm time."
    return table


def make_shims_table(results: list[Result]) -> Table:
    table = Table("signature", title=TITLES["eager"], box=None, pad_edge=False)
    for heading in ("direct", "shim", "overhead"):
        table.add_column(heading, justify="right")
    for result in results:
        direct, shim = result.eager["isonorm"], result.eager["shim"]
        table.add_row(result.operation, *(f"{time:.2f}" for time in (direct, shim, shim - direct)))
    return table


def format_time(time: float | None, failed: bool) -> str:
    if time is None:
        return "failed" if failed else ""
    return f"{time:.2f}" if time < 10 else f"{time:.1f}" if time < 100 else f"{time:.0f}"


def to_json(results: Sequence[Result], environment: dict[str, str], unavailable: dict[str, str]) -> str:
    rows = [dataclasses.asdict(result) for result in results]
    return json.dumps({"environment": environment, "absent_peers": unavailable, "results": rows}, indent=1)
