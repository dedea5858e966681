"""`isonorm audit`."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from rich.console import Console

from isonorm.audit import libraries
from isonorm.audit import report as audit_report
from isonorm.audit import runner as audit_runner
from isonorm.audit.probes import PROBES
from isonorm.cli.options import DeviceOption, JsonOption, check_choices, exit_with_usage_error, select_device
from isonorm.cli.output import make_probe_progress, start_console, track_progress

_KERNEL_OPTIONS = ("convention", "against", "against_convention", "ulps", "probe", "device")
_SERVER_OPTIONS = (
    "model",
    "api_key",
    "prompt",
    "prompt_file",
    "prompt_tokens",
    "context_length",
    "max_tokens",
    "concurrency",
    "seed",
)


def _make_server_option(help_text: str, **settings: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Server options", **settings)


def audit(
    context: typer.Context,
    implementation: Annotated[
        str | None, typer.Argument(help=f"{', '.join(libraries.KNOWN_LIBRARIES)}; module:function; or a module.")
    ] = None,
    convention: Annotated[
        str | None, typer.Option(help="The calling convention: rms_norm, vllm.rms_norm, vllm...")
    ] = None,
    against: Annotated[str | None, typer.Option(help="Compare row by row with this one, instead of probing.")] = None,
    against_convention: Annotated[str | None, typer.Option(help="The calling convention of --against.")] = None,
    ulps: Annotated[float, typer.Option(help="The maximum distance from --against, in ulps.", min=0)] = 1.0,
    probe: Annotated[list[str] | None, typer.Option(help="Run only this probe. Repeatable.")] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Count a refusal, or a check not run, as a failure.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(help="The timeout per input or request, in seconds.", min=0.1)
    ] = audit_runner.TIMEOUT,
    device: DeviceOption = None,
    json: JsonOption = None,
    url: Annotated[str | None, _make_server_option("Audit the OpenAI-compatible server at this URL.")] = None,
    model: Annotated[str | None, _make_server_option("The model.", show_default="the server's only model")] = None,
    api_key: Annotated[str | None, _make_server_option("The API key.", show_default="$OPENAI_API_KEY")] = None,
    prompt: Annotated[list[str] | None, _make_server_option("A prompt to use. Repeatable.")] = None,
    prompt_file: Annotated[list[Path] | None, _make_server_option("A UTF-8 file with one prompt. Repeatable.")] = None,
    prompt_tokens: Annotated[
        list[int] | None, _make_server_option("The approximate length of a built-in prompt. Repeatable.", min=1)
    ] = None,
    context_length: Annotated[
        int | None, _make_server_option("The model's context length.", min=1, show_default="the server's, or 2048")
    ] = None,
    max_tokens: Annotated[int, _make_server_option("The tokens to generate per request.", min=1)] = 32,
    concurrency: Annotated[int, _make_server_option("The maximum number of requests in flight.", min=2, max=256)] = 16,
    seed: Annotated[int, _make_server_option("The seed for sampling.", min=0, max=2**63 - 1)] = 42,
) -> None:
    """Probe kernels for known faults, or check a server for determinism. Exits with 1 if a fault is found."""
    if url is not None and implementation is None:
        _reject_options(context, _KERNEL_OPTIONS, "cannot be combined with --url")
        _audit_server(
            url,
            strict,
            json,
            model=model,
            api_key=os.environ.get("OPENAI_API_KEY", "") if api_key is None else api_key,
            prompts=[*(prompt or []), *map(_read_prompt, prompt_file or [])],
            prompt_token_counts=prompt_tokens or [],
            context_length=context_length,
            max_tokens=max_tokens,
            concurrency=concurrency,
            seed=seed,
            timeout=timeout,
        )
        return
    if url is not None or implementation is None:
        exit_with_usage_error("pass either the name of an implementation or --url")
    _reject_options(context, _SERVER_OPTIONS, "requires --url")
    selected_device = select_device(device)
    check_choices("--probe", probe or [], PROBES)
    if against_convention and not against:
        raise typer.BadParameter("requires --against", param_hint="--against-convention")
    if against and (probe or strict):
        raise typer.BadParameter("cannot be combined with --probe or --strict", param_hint="--against")
    sys.path.append(str(Path.cwd()))  # for the user's module
    options: Any = {"device": selected_device, "timeout": timeout, "progress": make_probe_progress(implementation)}
    items: Any
    try:
        if against:
            items = audit_runner.compare(implementation, against, (convention, against_convention), **options)
            key, table = "differences", audit_report.make_differences_table(items)
            passed = all(difference.ulps <= ulps for difference in items) and not all(
                difference.problem for difference in items
            )
        else:
            report = audit_runner.audit(implementation, convention, probes=probe, **options)
            key, items, table = "findings", report.findings, audit_report.make_findings_table(report.findings)
            if all(finding.verdict == "skipped" for finding in items):
                exit_with_usage_error(f"none of these probes applies to {implementation} on {selected_device}")
            passed = not report.problems(strict)
    except libraries.ImplementationNotFoundError as error:
        exit_with_usage_error(str(error))

    console, environment_info = start_console(selected_device)
    console.print(table, "")
    if json:
        metadata = {
            "environment": environment_info,
            "implementation": implementation,
            "convention": convention,
            "passed": passed,
        }
        json.write_text(audit_report.to_json(metadata | {"against": against}, key, items), encoding="utf-8")
    console.print(
        f"{implementation} {'passed' if passed else 'failed'} on {selected_device}.",
        style=f"bold {'green' if passed else 'red'}",
    )
    if not passed:
        raise typer.Exit(1)


def _reject_options(context: typer.Context, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        source = context.get_parameter_source(name)
        if source is not None and source.name == "COMMANDLINE":
            exit_with_usage_error(f"--{name.replace('_', '-')} {reason}")


def _read_prompt(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        exit_with_usage_error(f"cannot read --prompt-file {str(path)!r}: {error}")


def _audit_server(url: str, strict: bool, json_path: Path | None, **options: Any) -> None:
    # Imported here, so that the other commands do not load httpx2 and pydantic.
    from isonorm.audit.server.client import AuditError, escape_text
    from isonorm.audit.server.report import make_results_table, serialize_report
    from isonorm.audit.server.runner import audit_server

    try:
        report = audit_server(url, progress=lambda steps: track_progress(steps, "Auditing the server"), **options)
    except AuditError as error:
        exit_with_usage_error(str(error))
    except KeyboardInterrupt:
        typer.echo("Interrupted.", err=True)
        raise typer.Exit(130) from None

    pass_count, fail_count, not_run_count = map(report.count_results, ("pass", "fail", "not run"))
    is_complete = pass_count > 0 and not (strict and not_run_count)
    passed = is_complete and not fail_count
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(escape_text(f"{report.model} at {report.url}; context length {report.context_length}"), end="\n\n")
    console.print(make_results_table(report), "")
    console.print(
        f"{pass_count} passed, {fail_count} failed, {not_run_count} not run.",
        style=f"bold {'green' if passed else 'red'}",
    )
    if json_path:
        metadata = {"passed": passed} | {name: options[name] for name in ("max_tokens", "concurrency", "seed")}
        try:
            json_path.write_text(serialize_report(report, metadata), encoding="utf-8")
        except OSError as error:
            exit_with_usage_error(f"cannot write --json: {error}")
    if fail_count:
        raise typer.Exit(1)
    if not is_complete:
        exit_with_usage_error("--strict requires every check to run" if pass_count else "no check could run")
