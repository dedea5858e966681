"""`isonorm bench`."""

import importlib.util
import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

from isonorm.bench import cases, implementations, models, report, runner, shims, wan
from isonorm.bench.attention import cases as attention_cases
from isonorm.bench.attention import implementations as attention_implementations
from isonorm.bench.attention import report as attention_report
from isonorm.bench.attention import runner as attention_runner
from isonorm.cli.options import (
    DTYPES_BY_NAME,
    DeviceOption,
    JsonOption,
    check_choices,
    check_output_path,
    exit_with_usage_error,
    require_models_extra,
    select_device,
)
from isonorm.cli.output import print_table, start_console, track_progress
from isonorm.core.numerics import MAX_WIDTH

_MODEL_MODULES = {name: module for module in (models, wan) for name in module.MODELS}
_ATTENTION_HELP = (
    "Time paged attention, its backward pass and token log-probabilities. Then --shape is BATCHxKEYS, "
    f"--op is one of {', '.join(attention_cases.OPERATIONS)}, "
    f"and --peer is one of {', '.join(attention_implementations.BASELINES)}."
)


def bench(
    device: DeviceOption = None,
    op: Annotated[list[str] | None, typer.Option(help=f"Operations: {', '.join(cases.OPERATIONS)}.")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="Such as 32x4096. Replaces the standard shapes.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Replaces the standard dtypes.")] = None,
    peer: Annotated[list[str] | None, typer.Option(help=f"Baselines: {', '.join(implementations.BASELINES)}.")] = None,
    model: Annotated[str | None, typer.Option(help=f"Time a model instead: {', '.join(_MODEL_MODULES)}.")] = None,
    compat: Annotated[bool, typer.Option("--compat", help="Time the overhead of the compat shims.")] = False,
    sweep: Annotated[bool, typer.Option("--sweep", help="Time more shapes, layouts and entry points.")] = False,
    attention: Annotated[bool, typer.Option("--attention", help=_ATTENTION_HELP)] = False,
    head_dim: Annotated[
        list[int] | None, typer.Option(help="With --attention. Repeatable.", min=1, show_default="128, 64 and 256")
    ] = None,
    chart: Annotated[
        Path | None, typer.Option(help="Also write a chart to this file.", callback=check_output_path)
    ] = None,
    json: JsonOption = None,
) -> None:
    """Time each operation against a memory copy and the baselines. --op, --shape and --peer are repeatable."""
    selected_device = select_device(device)
    if attention:
        if model or compat or sweep or chart:
            message = "cannot be combined with --model, --compat, --sweep or --chart"
            raise typer.BadParameter(message, param_hint="--attention")
        _run_attention_benchmark(selected_device, op, shape, head_dim, dtype, peer, json)
        return
    if head_dim:
        raise typer.BadParameter("requires --attention", param_hint="--head-dim")
    model_baselines = ["pytorch", "compile"] if model in wan.MODELS else ["pytorch"]
    default_baselines = model_baselines if model else implementations.BASELINES
    baselines = check_choices("--peer", peer or default_baselines, implementations.BASELINES)
    selected_cases = _select_cases(selected_device, op, shape, dtype, sweep)
    bind_functions, unavailable = implementations.load_implementations([] if compat else baselines, selected_device)
    if chart and chart.suffix not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter(f"must be a .png, .svg or .pdf file, got {chart.name}", param_hint="--chart")
    if chart and not importlib.util.find_spec("matplotlib"):
        exit_with_usage_error("--chart requires Matplotlib; in isonorm's source directory, pip install '.[chart]'")
    measured: Iterable[runner.Result]
    if compat:
        if op or shape or dtype or peer or model or sweep or chart:
            raise typer.BadParameter("can be combined only with --device and --json", param_hint="--compat")
        measured = shims.measure_shims(selected_device)
    elif model:
        if op or shape or peer or sweep:
            raise typer.BadParameter("cannot be combined with --op, --shape, --peer or --sweep", param_hint="--model")
        check_choices("--model", [model], _MODEL_MODULES)
        if model not in wan.MODELS:
            require_models_extra()
        elif not importlib.util.find_spec("diffusers"):
            exit_with_usage_error(
                "--model requires diffusers; in isonorm's source directory, pip install '.[diffusers]'"
            )
        measured = _MODEL_MODULES[model].measure_model(model, DTYPES_BY_NAME.get(dtype or ""), selected_device)
    else:
        measured = (
            runner.measure_case(case, bind_functions, selected_device)
            for case in track_progress(selected_cases, "Timing")
        )

    console, environment_info = start_console(selected_device)
    results = _collect_results(measured, json, environment_info, unavailable)
    tables = [report.make_shims_table(results)] if compat else report.make_tables(results, list(bind_functions))
    for table in tables:
        print_table(console, table)
    if chart:
        from isonorm.bench.chart import draw_chart

        draw_chart(results, environment_info.get("gpu", environment_info["cpu"]), chart)
    _report_failures(console, results, unavailable)


def _run_attention_benchmark(
    device: torch.device,
    names: list[str] | None,
    shapes: list[str] | None,
    head_dims: list[int] | None,
    dtype: str | None,
    baselines: list[str] | None,
    json_path: Path | None,
) -> None:
    names = check_choices("--op", names or attention_cases.OPERATIONS, attention_cases.OPERATIONS)
    all_baselines = attention_implementations.BASELINES
    baselines = check_choices("--peer", baselines or all_baselines, all_baselines)
    (dtype,) = check_choices("--dtype", [dtype or "bfloat16"], DTYPES_BY_NAME)
    selected_cases = attention_cases.select_cases(
        device,
        names,
        head_dims or list(attention_cases.HEAD_DIMS),
        [_parse_attention_shape(shape) for shape in shapes or ()],
        DTYPES_BY_NAME[dtype],
    )
    if not selected_cases:
        raise typer.BadParameter("no standard case has this --head-dim; give --shape", param_hint="--op")

    bind_functions, unavailable = attention_implementations.load_implementations(baselines, device)
    console, environment_info = start_console(device)
    progress = partial(track_progress, description="Timing")
    measured = attention_runner.measure_cases(selected_cases, bind_functions, device, progress)
    results = _collect_results(measured, json_path, environment_info, unavailable)
    for table in attention_report.make_tables(results, list(bind_functions)):
        print_table(console, table)
    for result in results:
        if result.skipped:
            console.print(f"Skipped {result.operation} {result.shape}: {result.skipped}")
    _report_failures(console, results, unavailable)


def _collect_results[T: runner.Result](
    measured: Iterable[T], json_path: Path | None, environment_info: dict[str, str], unavailable: dict[str, str]
) -> list[T]:
    """Rewrite the JSON file after each case, so that an interrupted run keeps its results."""
    results = []
    for result in measured:
        results.append(result)
        if json_path:
            json_path.write_text(report.to_json(results, environment_info, unavailable), encoding="utf-8")
    return results


def _report_failures(console: Console, results: Sequence[runner.Result], unavailable: dict[str, str]) -> None:
    """Print why implementations were not timed, and exit with status 1 if isonorm failed a case."""
    for name, reason in unavailable.items():
        console.print(f"{name} was not timed: {reason}")
    for result in results:
        for name, reason in result.failures.items():
            console.print(f"{name} failed {result.operation} {result.shape}: {reason}")
    if any("isonorm" in result.failures for result in results):
        raise typer.Exit(1)


def _select_cases(
    device: torch.device, names: list[str] | None, shapes: list[str] | None, dtype: str | None, sweep: bool
) -> list[cases.Case]:
    names = check_choices("--op", names or cases.OPERATIONS, cases.OPERATIONS)
    if shapes:
        selected_cases = [cases.Case(name, _parse_shape(shape)) for name in names for shape in shapes]
    else:
        listed_cases = cases.get_sweep_cases(device) if sweep else cases.get_standard_cases(device)
        selected_cases = [case for case in listed_cases if case.name in names]
    if dtype:
        check_choices("--dtype", [dtype], DTYPES_BY_NAME)
        selected_cases = [case._replace(dtype=DTYPES_BY_NAME[dtype]) for case in selected_cases]
    for case in selected_cases:
        if case.shape[-1] % (multiple := case.operation.width_multiple):
            message = f"{case.name} requires a width that is a multiple of {multiple}; select others with --op"
            raise typer.BadParameter(message, param_hint="--shape")
    return list(dict.fromkeys(selected_cases))


def _parse_attention_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise typer.BadParameter(f"must be BATCHxKEYS, got {text}", param_hint="--shape")
    return int(match[1]), int(match[2])


def _parse_shape(text: str) -> tuple[int, ...]:
    shape = tuple(map(int, text.split("x"))) if re.fullmatch(r"[1-9]\d*(x[1-9]\d*)+", text) else ()
    if not shape or shape[-1] > MAX_WIDTH:
        raise typer.BadParameter(f"must be ROWSxWIDTH with a width up to {MAX_WIDTH}, got {text}", param_hint="--shape")
    return shape
