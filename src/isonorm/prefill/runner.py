"""Comparing every prompt on the unpatched model, and then on the patched one."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import isonorm
from isonorm.prefill.comparison import Comparison, compare_prefills
from isonorm.prefill.loading import LoadedModel
from isonorm.prefill.prompts import InputError


class Result(NamedTuple):
    prompt: str
    token_count: int
    by_model: dict[str, Comparison]  # "unpatched" and "patched"


def run_comparisons(
    loaded: LoadedModel,
    prompts: list[str],
    chunk_size: int,
    max_new_tokens: int,
    progress: Callable[[list[Any], str], Iterable[Any]],
) -> tuple[list[Result], isonorm.PatchReport]:
    model, processor, requests = loaded
    results = [
        Result(prompt, request["input_ids"].shape[1], {}) for prompt, request in zip(prompts, requests, strict=True)
    ]

    def compare_all(label: str) -> None:
        for result, request in progress(list(zip(results, requests, strict=True)), f"Running the {label} model"):
            try:
                result.by_model[label] = compare_prefills(model, processor, request, chunk_size, max_new_tokens)
            except (NotImplementedError, ValueError) as error:
                raise InputError.from_error(f"the {label} model cannot run this", error) from error

    compare_all("unpatched")
    report = isonorm.patch(model, strict=False)  # the report and the comparison show what is not invariant
    compare_all("patched")
    return results, report


def format_json(results: list[Result], report: isonorm.PatchReport, settings: dict[str, Any]) -> str:
    rows = [
        {
            "prompt": result.prompt,
            "tokens": result.token_count,
            "stock": result.by_model["unpatched"],
            "patched": result.by_model["patched"],
        }
        for result in results
    ]
    return json.dumps(settings | {"left": report.left, "results": rows}, indent=1, default=dataclasses.asdict)
