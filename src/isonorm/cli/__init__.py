"""The `isonorm` command."""

from typing import Annotated

import typer

import isonorm
from isonorm.cli import audit, bench, check, prefill

app = typer.Typer(
    help="Deterministic, batch-invariant kernels for LLM inference and training.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_show_locals=False,  # a traceback would otherwise show the API key
)


def _print_version(requested: bool) -> None:
    if requested:
        typer.echo(f"isonorm {isonorm.__version__}")
        raise typer.Exit


@app.callback()
def _read_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None: ...


for command in (check.check, audit.audit, bench.bench, prefill.prefill):
    app.command()(command)
