"""Console output and progress bars."""

import io
import sys
from collections.abc import Iterable
from typing import cast

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

from isonorm import environment
from isonorm.audit import runner as audit_runner


def start_console(device: torch.device) -> tuple[Console, dict[str, str]]:
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8
    console = Console(markup=False, highlight=False, emoji=False)
    environment_info = environment.describe_environment(device)
    console.print("; ".join(f"{name} {value}" for name, value in environment_info.items()), end="\n\n")
    return console, environment_info


def track_progress[T](items: list[T], description: str) -> Iterable[T]:
    # A refresh thread would compete for the GIL with the calls being timed.
    console = Console(stderr=True)
    return track(
        items, description, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )


def make_probe_progress(description: str) -> audit_runner.Progress:
    return lambda steps: track_progress(steps, f"Probing {description}")


def print_table(console: Console, table: Table) -> None:
    """Print a table at its natural width, since Rich would otherwise truncate numbers."""
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table, crop=False)
    console.print()
