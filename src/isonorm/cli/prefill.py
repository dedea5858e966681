"""`isonorm prefill`."""

from pathlib import Path
from typing import Annotated

import typer

from isonorm.cli.options import (
    DTYPES_BY_NAME,
    DeviceOption,
    JsonOption,
    check_choices,
    exit_with_usage_error,
    require_models_extra,
    select_device,
)
from isonorm.cli.output import start_console, track_progress
from isonorm.prefill import prompts


def prefill(
    model: Annotated[str, typer.Argument(help="A hub name or a directory.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompt: Annotated[list[str] | None, typer.Option(help="Replaces the built-in prompts.")] = None,
    prompt_file: Annotated[list[Path] | None, typer.Option(help="A UTF-8 file, which is one prompt.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="Shown to the model before each prompt.")] = None,
    chunk: Annotated[int, typer.Option(help="The number of tokens in a prefill chunk.", min=1)] = 7,
    tokens: Annotated[int, typer.Option(help="The maximum number of tokens to generate.", min=1)] = 48,
    dtype: Annotated[str, typer.Option(help=f"{', '.join(DTYPES_BY_NAME)}.")] = "bfloat16",
    device: DeviceOption = None,
    json: JsonOption = None,
) -> None:
    """Compare whole and chunked prefill, unpatched and patched. Exits with 1 if the patched model's logits differ.

    Prompts, their files and images can be repeated.
    """
    target = select_device(device)
    check_choices("--dtype", [dtype], DTYPES_BY_NAME)
    try:
        texts = prompts.collect_prompts(prompt or [], prompt_file or [], bool(image))
        require_models_extra()
        from isonorm.prefill import loading, report, runner

        loaded = loading.load_model(model, texts, image or [], DTYPES_BY_NAME[dtype], target, tokens)
        console, facts = start_console(target)
        results, patch_report = runner.run_comparisons(loaded, texts, chunk, tokens, track_progress)
    except prompts.InputError as error:
        exit_with_usage_error(str(error))

    for result in results:
        console.print(report.build_table(result.prompt, result.token_count, chunk, result.by_model), "")
    console.print(str(patch_report))
    if json:
        settings = {"environment": facts, "model": model, "dtype": dtype, "chunk": chunk}
        json.write_text(runner.format_json(results, patch_report, settings), encoding="utf-8")
    if any(result.by_model["patched"].differing_logits for result in results):
        raise typer.Exit(1)
