"""One prompt's comparisons, as a table."""

import re

from rich.table import Table
from rich.text import Text

from isonorm.prefill.comparison import Comparison, Completion

MAX_PROMPT_CHARACTERS = 100


def build_table(prompt: str, token_count: int, chunk_size: int, by_model: dict[str, Comparison]) -> Table:
    title = " ".join(prompt.split())
    if len(title) > MAX_PROMPT_CHARACTERS:
        title = title[:MAX_PROMPT_CHARACTERS] + "…"
    table = Table(title=escape_text(f"{title} ({token_count} tokens)"), title_justify="left", show_lines=True)
    for heading in ("", *by_model):
        table.add_column(heading, overflow="fold")
    runs = by_model.values()
    table.add_row(
        "Differing logits",
        *(_format_verdict(f"{run.differing_logits:,} of {run.logits:,}", not run.differing_logits) for run in runs),
    )
    table.add_row("First difference", *(escape_text(run.first_difference or "none") for run in runs))
    table.add_row(
        "Text",
        *(
            _format_verdict(
                "identical" if (is_identical := run.whole.text == run.chunked.text) else "changed", is_identical
            )
            for run in runs
        ),
    )
    table.add_row("Whole", *(_format_completion(run.whole) for run in runs))
    table.add_row(f"Chunks of {chunk_size}", *(_format_completion(run.chunked) for run in runs))
    return table


def escape_text(text: str) -> Text:
    """Escape control characters, and keep Rich from parsing the text as markup."""
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text))


def _format_verdict(text: str, passed: bool) -> Text:
    return Text(text, "green" if passed else "red")


def _format_completion(completion: Completion) -> Text:
    decode = "" if completion.ms_per_token is None else f", then {completion.ms_per_token:.1f} ms per token"
    return Text.assemble(escape_text(completion.text), (f"\nprefill {completion.prefill_ms:.0f} ms{decode}", "dim"))
