"""The fields of `/v1/models` and `/v1/completions` responses that the audit reads."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt, model_validator


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)


class ModelCard(Schema):
    id: str
    parent: str | None = None  # the base model of a LoRA adapter
    max_model_len: PositiveInt | None = None


class ModelList(Schema):
    data: list[ModelCard]


class Logprobs(Schema):
    tokens: list[str] = []
    token_logprobs: list[FiniteFloat | None] = []  # the first token of an echoed prompt has none

    @model_validator(mode="after")
    def check_lengths(self) -> Self:
        if self.tokens and self.token_logprobs and len(self.tokens) != len(self.token_logprobs):
            raise ValueError(f"got {len(self.tokens)} tokens and {len(self.token_logprobs)} token_logprobs")
        return self


class Choice(Schema):
    text: str
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class PromptTokensDetails(Schema):
    cached_tokens: int | None = None


class Usage(Schema):
    prompt_tokens: int | None = None
    prompt_tokens_details: PromptTokensDetails | None = None


class Completion(Schema):
    """A response with one choice. A list that the server omits is empty, and a count is None."""

    choices: Annotated[list[Choice], Field(min_length=1, max_length=1)]
    usage: Usage | None = None

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def tokens(self) -> list[str]:
        return (self.choices[0].logprobs or Logprobs()).tokens

    @property
    def logprobs(self) -> list[float | None]:
        values = (self.choices[0].logprobs or Logprobs()).token_logprobs
        return values if any(value is not None for value in values) else []

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids or []

    @property
    def prompt_token_ids(self) -> list[int]:
        return self.choices[0].prompt_token_ids or []

    @property
    def prompt_token_count(self) -> int | None:
        return len(self.prompt_token_ids) or (self.usage or Usage()).prompt_tokens or None

    @property
    def cached_token_count(self) -> int | None:
        details = (self.usage or Usage()).prompt_tokens_details
        return details.cached_tokens if details else None
