"""The four checks of one request: repeated alone, under load, from the prefix cache, and rescored."""

import asyncio
import random
import uuid
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from isonorm.audit.server.client import AuditError, Client, RequestRejectedError
from isonorm.audit.server.comparison import Difference, Token, describe_fields, find_difference, get_tokens
from isonorm.audit.server.prompts import make_text
from isonorm.audit.server.protocol import Completion

CHECK_NAMES = ("repeat", "load", "cache", "rescore")
_REPEAT_COUNT = 3
_LOAD_COPY_INTERVAL = 4  # every fourth request of the load is the audited one
_MAX_BACKGROUND_LENGTH = 4000  # in characters


class Outcome(NamedTuple):
    verdict: Literal["pass", "fail", "not run"]
    detail: str
    difference: Difference | None = None


class Case:
    """One prompt with one sampling mode: seeded if `seed` is given, otherwise greedy.

    The "repeat" check must run first, since it records the reference for the others.
    """

    def __init__(
        self, client: Client, prompt: str, seed: int | None, *, max_tokens: int, concurrency: int, token_limit: int
    ) -> None:
        self.prompt_token_count: int | None = None
        self.has_logprobs = False
        self._client = client
        self._prompt = prompt
        self._max_tokens = max_tokens
        self._concurrency = concurrency
        self._token_limit = token_limit
        # At any other temperature, an engine may scale the log-probs of generated tokens but not those of a prompt.
        self._sampling: dict[str, Any] = {} if seed is None else {"temperature": 1.0, "top_p": 1.0, "seed": seed}
        self._shared_salt = _make_salt()
        self._can_bypass_cache = False
        self._is_repeatable = False

    async def run_check(self, name: str) -> Outcome:
        if self._sampling and "seed" in self._client.rejected_fields:
            return Outcome("not run", "the server rejects seed")
        if name in ("load", "cache") and not self._is_repeatable:
            return Outcome("not run", "the repeat check did not pass")
        checks = (self._check_repeat, self._check_load, self._check_cache, self._check_rescore)
        return await dict(zip(CHECK_NAMES, checks, strict=True))[name]()

    async def _check_repeat(self) -> Outcome:
        self._first = await self._generate(self._shared_salt)
        self._second = await self._generate(self._shared_salt)
        self.prompt_token_count = self._first.prompt_token_count
        self.has_logprobs = bool(self._first.logprobs)
        if self._second.cached_token_count:
            self._can_bypass_cache = not (await self._generate(_make_salt())).cached_token_count
        else:
            self._can_bypass_cache = self._client.validates_cache_salt
        # Only the cache check may compare cached with uncached. The others run all uncached, or else all cached.
        self._reference = self._first if self._can_bypass_cache else self._second
        outcome = _compare_completions(self._reference, [await self._replay() for _ in range(_REPEAT_COUNT)])
        self._is_repeatable = outcome.verdict == "pass"
        return outcome

    async def _check_load(self) -> Outcome:
        # With twice as many requests as slots, prefills join batches that are already decoding.
        semaphore, generator = asyncio.Semaphore(self._concurrency), random.Random(0)
        copies: list[Completion] = []

        async def send_request(index: int) -> None:
            # The lengths are in characters, each of which is at most one token.
            prompt_length = generator.randint(1, min(self._token_limit, _MAX_BACKGROUND_LENGTH))
            max_tokens = generator.randint(1, self._max_tokens)
            async with semaphore:
                if index % _LOAD_COPY_INTERVAL == 1:
                    copies.append(await self._replay())
                else:
                    prompt = make_text(prompt_length, f"background {index}")
                    fields = {"ignore_eos": True, "cache_salt": _make_salt(), "temperature": float(index % 2)}
                    await self._client.complete(prompt, max_tokens=max_tokens, **fields)

        try:
            async with asyncio.TaskGroup() as group:
                for index in range(2 * self._concurrency):
                    group.create_task(send_request(index))
        except* AuditError as errors:
            raise errors.exceptions[0] from None
        note = "" if self._can_bypass_cache else "; the prompt may have been cached"
        return _compare_completions(self._reference, copies, note)

    async def _check_cache(self) -> Outcome:
        cached = [self._second]
        if self._can_bypass_cache:
            salt = _make_salt()
            await self._client.complete(self._prompt[: len(self._prompt) // 2 + 1], max_tokens=1, cache_salt=salt)
            cached.append(await self._generate(salt))
        hit_count = self._second.cached_token_count
        note = "; the server does not report cache hits" if hit_count is None else f"; {hit_count} tokens were cached"
        outcome = _compare_completions(self._first, cached, note)
        if outcome.verdict == "pass":
            if hit_count == 0:
                return Outcome("not run", "the server reports no cache hit")
            if self._first.cached_token_count or not (self._can_bypass_cache or hit_count):
                return Outcome("not run", "cache_salt is not known to bypass the server's cache")
        return outcome

    async def _check_rescore(self) -> Outcome:
        reference = self._reference
        tokens, start = get_tokens(reference), reference.prompt_token_count
        if not reference.logprobs or start is None:
            return Outcome("not run", "the server returns no log-probs, or no prompt token count")
        has_ids = bool(reference.prompt_token_ids and reference.token_ids)
        prompt = reference.prompt_token_ids + reference.token_ids if has_ids else self._prompt + reference.text
        try:
            # SGLang rejects max_tokens=0, and scores no prompt with logprobs=0. Nor does vLLM with return_token_ids.
            echo = await self._client.complete(prompt, max_tokens=1, echo=True, logprobs=1, cache_salt=_make_salt())
        except RequestRejectedError as error:
            return Outcome("not run", str(error))
        end = start + len(tokens)
        if len(echo.logprobs) <= start:
            return Outcome("not run", "the server does not echo the prompt's log-probs")
        is_aligned = len(echo.logprobs) in (end, end + 1) and echo.prompt_token_count in (end, None)
        if not is_aligned or (not has_ids and echo.tokens[start:end] != reference.tokens):
            return Outcome("not run", "the echoed tokens are not the generated tokens")
        if None in echo.logprobs[start:end]:
            return Outcome("not run", "the server omits some of the prompt's log-probs")
        rescored = [token._replace(logprob=echo.logprobs[start + index]) for index, token in enumerate(tokens)]
        return _compare_outputs(tokens, [rescored], "log-probs")

    async def _replay(self) -> Completion:
        """Repeat the request in the cache state of the reference."""
        return await self._generate(_make_salt() if self._can_bypass_cache else self._shared_salt)

    async def _generate(self, cache_salt: str) -> Completion:
        return await self._client.complete(
            self._prompt,
            max_tokens=self._max_tokens,
            logprobs=1,
            return_token_ids=True,
            ignore_eos=True,
            cache_salt=cache_salt,
            **self._sampling,
        )


def _make_salt() -> str:
    """Return a `cache_salt` that no earlier request or audit has used."""
    return uuid.uuid4().hex


def _compare_completions(reference: Completion, completions: Sequence[Completion], note: str = "") -> Outcome:
    outputs = [get_tokens(completion) for completion in completions]
    return _compare_outputs(get_tokens(reference), outputs, describe_fields(reference) + note)


def _compare_outputs(expected: list[Token], outputs: Sequence[list[Token]], description: str) -> Outcome:
    differences = [difference for output in outputs if (difference := find_difference(expected, output))]
    if differences:
        earliest = min(differences, key=lambda difference: difference.first_mismatch.token_index)
        return Outcome("fail", f"{len(differences)} of {len(outputs)} responses differ", earliest)
    if not expected:
        return Outcome("not run", "the server generated no tokens")
    return Outcome("pass", f"identical {description}")
