"""Findings and differences as tables and as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from isonorm.audit.comparison import Difference
from isonorm.audit.probe import Finding, get_worst_finding

_VERDICT_COLORS = {"pass": "green", "fail": "red", "refused": "yellow", "skipped": "dim"}


def format_verdict(finding: Finding) -> Text:
    return Text(finding.verdict, _VERDICT_COLORS[finding.verdict])


def group_by_probe(findings: Sequence[Finding]) -> dict[str, list[Finding]]:
    names = dict.fromkeys(finding.probe for finding in findings)
    return {name: [finding for finding in findings if finding.probe == name] for name in names}


def make_findings_table(findings: Sequence[Finding]) -> Table:
    """Return one row per group of kernels with identical findings, with each probe's worst verdict first."""
    table = _make_table("Probe", "Verdict", "Kernels", "Smallest input", "Detail")
    for name, group in group_by_probe(findings).items():
        remaining = group
        while remaining:
            worst = get_worst_finding(remaining)
            identical = [finding for finding in remaining if finding._replace(kernel=worst.kernel) == worst]
            kernels = "all" if len(identical) == len(group) > 1 else ", ".join(finding.kernel for finding in identical)
            table.add_row(
                name if remaining is group else "",
                format_verdict(worst),
                kernels,
                Text(worst.input),
                Text(worst.detail),
            )
            remaining = [finding for finding in remaining if finding not in identical]
    return table


def make_summary_table(findings: Mapping[str, Sequence[Finding]]) -> Table:
    """Return one row per probe and one column per implementation."""
    table, columns = _make_table("", *findings), [group_by_probe(group) for group in findings.values()]
    for name in columns[0]:
        worst = [get_worst_finding(column[name]) if name in column else None for column in columns]
        table.add_row(
            name,
            *(
                Text.assemble(format_verdict(finding), " ", finding.detail) if finding else "no such kernel"
                for finding in worst
            ),
        )
    return table


def make_differences_table(differences: Sequence[Difference]) -> Table:
    table = _make_table("Kernel", "Input", "Differing rows", "First indices", "Max ulps")
    for difference in differences:
        first_rows = ", ".join(map(str, difference.rows[:5]))
        cells = (
            (Text(difference.problem),)
            if difference.problem
            else (str(len(difference.rows)), first_rows, f"{difference.ulps:.3g}")
        )
        table.add_row(difference.kernel, difference.input, *cells)
    return table


def to_json(metadata: dict[str, Any], key: str, items: Sequence[Finding] | Sequence[Difference]) -> str:
    """Serialize `items` under `key`. An infinite distance becomes null, since JSON has no infinity."""
    rows = [{name: None if value == math.inf else value for name, value in item._asdict().items()} for item in items]
    return json.dumps(metadata | {key: rows}, indent=1, ensure_ascii=False)


def _make_table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table
