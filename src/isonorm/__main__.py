"""`python -m isonorm` runs the command."""

from isonorm.cli import app

app(prog_name="isonorm")
