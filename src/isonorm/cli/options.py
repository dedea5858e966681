"""The options and checks that commands share."""

import importlib.util
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Annotated, NoReturn

import torch
import typer

from isonorm import environment
from isonorm.core.numerics import FLOAT_DTYPES

DTYPES_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


DeviceOption = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="cuda if available")]


def check_output_path(path: Path | None) -> Path | None:
    if path and not path.parent.is_dir():
        raise typer.BadParameter(f"directory {path.parent} does not exist")
    return path


JsonOption = Annotated[
    Path | None,
    typer.Option(help="Also write the results to this JSON file.", dir_okay=False, callback=check_output_path),
]


def require_models_extra() -> None:
    # An older `generate` can drop the images from a chunked prefill, and an older model ignores `cache`.
    is_installed = all(map(importlib.util.find_spec, ("transformers", "PIL")))
    if not is_installed or tuple(map(int, metadata.version("transformers").split(".")[:2])) < (5, 27):
        exit_with_usage_error(
            "this command requires Pillow and transformers 5.27 or later; "
            "in isonorm's source directory, pip install '.[models]'"
        )


def exit_with_usage_error(message: str) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(2)


def select_device(name: str | None) -> torch.device:
    if name is None:
        return environment.get_default_device()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    check_choices("--device", [name], ["cpu", *(["cuda", *gpus] if gpus else [])])
    if name in gpus:
        torch.cuda.set_device(name)
    return torch.device(name)


def check_choices(option: str, values: Collection[str], choices: Collection[str]) -> list[str]:
    for value in values:
        if value not in choices:
            raise typer.BadParameter(f"{value} is not available; choose from {', '.join(choices)}", param_hint=option)
    return list(values)
