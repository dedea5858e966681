"""Runs every check on every prompt and sampling mode."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from isonorm.audit.server.checks import CHECK_NAMES, Case, Outcome
from isonorm.audit.server.client import AuditError, Client
from isonorm.audit.server.comparison import Difference, Mismatch, Token
from isonorm.audit.server.prompts import DEFAULT_TOKEN_COUNTS, make_prompts

_FALLBACK_CONTEXT_LENGTH = 2048
_RESERVED_TOKEN_COUNT = 8  # for special tokens, and for the token that rescoring generates
_MIN_PROMPT_TOKEN_COUNT = 16


class Result(NamedTuple):
    """The outcome of one check. The last three fields are None if it concerns the server as a whole."""

    check: str
    outcome: Outcome
    sampling: str | None = None
    prompt_index: int | None = None
    prompt_token_count: int | None = None


class Report(NamedTuple):
    """The results of an audit. No field contains the server's copy of the API key."""

    url: str
    model: str
    context_length: int
    prompts: list[str]
    results: list[Result]

    def count_results(self, verdict: str) -> int:
        return sum(result.outcome.verdict == verdict for result in self.results)


def audit_server(
    url: str,
    *,
    model: str | None,
    api_key: str,
    prompts: Sequence[str],
    prompt_token_counts: Sequence[int],
    context_length: int | None,
    max_tokens: int,
    concurrency: int,
    seed: int,
    timeout: float,
    progress: Callable[[list[Any]], Iterable[Any]] = iter,
) -> Report:
    """Audit the server at `url`. The parameters are the options of `isonorm audit --url`.

    Raises:
        AuditError: An argument is invalid, or the server is unusable.
    """
    for name, text in [("--model", model), *(("a prompt", prompt) for prompt in prompts)]:
        if text is not None and (not text or text.encode(errors="replace").decode() != text):
            raise AuditError(f"{name} must be non-empty UTF-8 text")
    client = Client(url, api_key, timeout)
    # On Ctrl-C the runner cancels the requests in flight, which closes their connections.
    with asyncio.Runner() as runner:
        try:
            card = runner.run(client.select_model(model))
            context_length = context_length or card.max_model_len or _FALLBACK_CONTEXT_LENGTH
            token_limit = context_length - max_tokens - _RESERVED_TOKEN_COUNT
            if token_limit < _MIN_PROMPT_TOKEN_COUNT:
                raise AuditError(
                    f"--max-tokens must leave room for a prompt in a context of {context_length}, got {max_tokens}"
                )
            runner.run(client.negotiate_fields())
            token_counts = prompt_token_counts or (() if prompts else DEFAULT_TOKEN_COUNTS)
            built_in_prompts = runner.run(make_prompts(client, token_counts, token_limit)) if token_counts else []
            prompts = [*prompts, *built_in_prompts]
            limits = {"max_tokens": max_tokens, "concurrency": concurrency, "token_limit": token_limit}
            cases = {
                (index, sampling): Case(client, prompt, case_seed, **limits)
                for index, prompt in enumerate(prompts)
                for sampling, case_seed in (("greedy", None), ("seeded", seed))
            }
            results = []
            for (index, sampling), check in progress([(key, check) for key in cases for check in CHECK_NAMES]):
                case = cases[index, sampling]
                outcome = _redact_outcome(runner.run(case.run_check(check)), client)
                results.append(Result(check, outcome, sampling, index, case.prompt_token_count))
        finally:
            runner.run(client.close())
    if not any(case.has_logprobs for case in cases.values()):
        results.append(Result("log-probs", Outcome("not run", "the server returns no log-probs")))
    return Report(client.base_url, client.redact(client.model), context_length, prompts, results)


def _redact_outcome(outcome: Outcome, client: Client) -> Outcome:
    def redact_token(token: Token | None) -> Token | None:
        return token._replace(text=client.redact(token.text)) if token and token.text else token

    def redact_mismatch(mismatch: Mismatch) -> Mismatch:
        return mismatch._replace(expected=redact_token(mismatch.expected), actual=redact_token(mismatch.actual))

    if outcome.difference is None:
        return outcome
    first, first_token = outcome.difference.first_mismatch, outcome.difference.first_token_mismatch
    difference = Difference(redact_mismatch(first), redact_mismatch(first_token) if first_token else None)
    return outcome._replace(difference=difference)
