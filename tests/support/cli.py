"""Runs the `isonorm` command in the test's process."""

from typer.testing import CliRunner

from isonorm.cli import app


def run_command(*arguments, charset="utf-8"):
    return CliRunner(charset).invoke(app, list(map(str, arguments)), catch_exceptions=False)
