"""The attention benchmark's tables."""

import collections
import statistics
from collections.abc import Sequence

from rich.table import Table

from isonorm.bench.attention.cases import OPERATIONS
from isonorm.bench.attention.runner import AttentionResult
from isonorm.bench.report import TITLES, format_time

# Decode with too few sequences to fill a GPU unless the keys are split.
LONG_DECODE_MAX_BATCH_SIZE, LONG_DECODE_MIN_LENGTH = 4, 16000


def make_tables(results: Sequence[AttentionResult], implementation_names: list[str]) -> list[Table]:
    """Return one table of times per operation, and a summary of the speedups."""
    groups = [[result for result in results if result.operation == name] for name in OPERATIONS]
    names = [*implementation_names, "copy"]
    return [*(_make_timing_table(group, names) for group in groups if group), _make_summary_table(results)]


def _get_times(result: AttentionResult) -> dict[str, float]:
    return result.graph or result.eager


def _get_speedups(result: AttentionResult) -> dict[str, float]:
    """Return each baseline's time over isonorm's, and under "best" the minimum, which excludes the copy."""
    times = _get_times(result)
    if "isonorm" not in times:
        return {}
    speedups = {name: time / times["isonorm"] for name, time in times.items() if name != "isonorm"}
    if baseline_speedups := [speedup for name, speedup in speedups.items() if name != "copy"]:
        speedups["best"] = min(baseline_speedups)
    return speedups


def _format_shape(result: AttentionResult) -> str:
    return "x".join(map(str, result.shape))


def _make_timing_table(results: Sequence[AttentionResult], names: list[str]) -> Table:
    operation = results[0].operation
    names = [name for name in names if any(name in _get_times(result) | result.failures for result in results)]
    title = TITLES["graph" if any(result.graph for result in results) else "eager"]
    shape_heading = "rows x vocabulary" if operation == "logprobs" else "batch x keys x d"
    table = Table(shape_heading, title=f"{operation}. {title}", box=None, pad_edge=False)
    is_memory_bound = operation.endswith("decode") or operation == "logprobs"
    for heading in (*names, "GB/s" if is_memory_bound else "TFLOP/s", "speedup"):
        table.add_column(heading, justify="right")
    for result in results:
        times, speedups = _get_times(result), _get_speedups(result)
        cells = [format_time(times.get(name), name in result.failures) for name in names]
        if microseconds := times.get("isonorm"):
            throughput = (result.bytes_moved / 1e3 if is_memory_bound else result.flops / 1e6) / microseconds
            cells.append(f"{throughput:.0f}" if throughput >= 100 else f"{throughput:.3g}")
            cells.append(f"{speedups['best']:.2f}x" if "best" in speedups else "")
        table.add_row(_format_shape(result), *(["skipped"] if result.skipped else cells))
    return table


def _get_group_names(result: AttentionResult) -> list[str]:
    """Return the summary rows that include `result`."""
    if result.operation == "logprobs":
        return [result.operation]
    batch_size, length, head_dim = result.shape
    names = [result.operation.removeprefix("ragged-")]
    if result.operation == "decode" and batch_size <= LONG_DECODE_MAX_BATCH_SIZE and length >= LONG_DECODE_MIN_LENGTH:
        names.append("long decode")
    return [f"{name}, d={head_dim}" for name in names]


def _make_summary_table(results: Sequence[AttentionResult]) -> Table:
    groups: dict[str, dict[str, dict[str, float]]] = collections.defaultdict(lambda: collections.defaultdict(dict))
    for result in results:
        for group_name in _get_group_names(result):
            for baseline, speedup in _get_speedups(result).items():
                groups[group_name][baseline][f"{result.operation} {_format_shape(result)}"] = speedup

    table = Table("cases", "baseline", title="Speedup: baseline time / isonorm time", box=None, pad_edge=False)
    for heading in ("count", "geometric mean", "worst"):
        table.add_column(heading, justify="right")
    table.add_column("worst case")
    for group_name, speedups_by_baseline in groups.items():
        for baseline, speedups in speedups_by_baseline.items():
            worst_case = min(speedups, key=speedups.__getitem__)
            statistic_cells = (f"{statistics.geometric_mean(speedups.values()):.2f}x", f"{speedups[worst_case]:.2f}x")
            table.add_row(group_name, baseline, str(len(speedups)), *statistic_cells, worst_case)
    table.caption = (
        f"decode includes ragged-decode. long decode: at most {LONG_DECODE_MAX_BATCH_SIZE} sequences "
        f"of at least {LONG_DECODE_MIN_LENGTH} keys. best: the fastest baseline of each case."
    )
    return table
