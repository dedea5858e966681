"""Exact comparison of completions."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from isonorm.audit.server.protocol import Completion


class Token(NamedTuple):
    """A generated token. A field is None if the server does not return it."""

    id: int | None
    text: str | None
    logprob: float | None


class Mismatch(NamedTuple):
    """A zero-based index at which two outputs differ. A token is None past the end of its output."""

    token_index: int
    expected: Token | None
    actual: Token | None


class Difference(NamedTuple):
    """The first mismatch in token or log-prob, and the first in token, if the outputs diverge."""

    first_mismatch: Mismatch
    first_token_mismatch: Mismatch | None


def get_tokens(completion: Completion) -> list[Token]:
    """Return the generated tokens. If the server returns only text, each character counts as a token."""
    texts = completion.tokens or ([] if completion.token_ids else list(completion.text))
    return [Token(*fields) for fields in zip_longest(completion.token_ids, texts, completion.logprobs)]


def describe_fields(completion: Completion) -> str:
    """Name the fields of `completion` that `find_difference` compares."""
    identity = "token ids" if completion.token_ids else "tokens" if completion.tokens else "text"
    return f"{identity} and log-probs" if completion.logprobs else identity


def find_difference(expected: Sequence[Token], actual: Sequence[Token]) -> Difference | None:
    """Compare tokens by id, or else by text, and log-probs bitwise. Return None if they are identical."""
    first_mismatch = None
    for index, (left, right) in enumerate(zip_longest(expected, actual)):
        mismatch = Mismatch(index, left, right)
        if left is None or right is None or left.id != right.id or (left.id is None and left.text != right.text):
            return Difference(first_mismatch or mismatch, mismatch)
        if first_mismatch is None and repr(left.logprob) != repr(right.logprob):  # == equates 0.0 and -0.0
            first_mismatch = mismatch
    return Difference(first_mismatch, None) if first_mismatch else None
