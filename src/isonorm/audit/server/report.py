"""The results of a server audit as a table and as JSON."""

import json
from typing import Any

from rich.table import Column, Table
from rich.text import Text

from isonorm.audit.server.checks import Outcome
from isonorm.audit.server.comparison import Mismatch, Token
from isonorm.audit.server.runner import Report

_VERDICT_COLORS = {"pass": "green", "fail": "red", "not run": "yellow"}


def make_results_table(report: Report) -> Table:
    headers = ("Prompt", "Tokens", "Sampling", "Check", "Verdict")
    columns = [*(Column(header, no_wrap=True) for header in headers), Column("Detail", overflow="fold")]
    table = Table(*columns, box=None, pad_edge=False)
    for result in report.results:
        labels = (result.prompt_index, result.prompt_token_count, result.sampling, result.check)
        table.add_row(
            *("" if label is None else str(label) for label in labels),
            Text(result.outcome.verdict, _VERDICT_COLORS[result.outcome.verdict]),
            Text(_format_detail(result.outcome)),
        )
    return table


def serialize_report(report: Report, metadata: dict[str, Any]) -> str:
    """Return `metadata` and `report` as ASCII JSON, with each outcome's fields merged into its result."""
    document = _convert_records(report)
    for result in document["results"]:
        result.update(result.pop("outcome"))
    return json.dumps(metadata | document, indent=1)


def _convert_records(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: _convert_records(field) for name, field in value._asdict().items()}
    return [_convert_records(item) for item in value] if isinstance(value, list) else value


def _format_detail(outcome: Outcome) -> str:
    if outcome.difference is None:
        return outcome.detail
    first, first_token = outcome.difference.first_mismatch, outcome.difference.first_token_mismatch
    lines = [outcome.detail]
    if first != first_token:
        lines.append(_format_mismatch("log-prob", first))
    if first_token:
        lines.append(_format_mismatch("token", first_token))
    return "\n".join(lines)


def _format_mismatch(kind: str, mismatch: Mismatch) -> str:
    return (
        f"first differing {kind} at index {mismatch.token_index}\n"
        f"  expected {_format_token(mismatch.expected)}\n"
        f"  got      {_format_token(mismatch.actual)}"
    )


def _format_token(token: Token | None) -> str:
    if token is None:
        return "the end of the output"
    fields = (("", token.text), ("id ", token.id), ("log-prob ", token.logprob))
    return ", ".join(f"{label}{value!r}" for label, value in fields if value is not None)  # repr escapes controls
