"""The HTTP client: requests, the negotiation of optional fields, and errors."""

import asyncio
from http import HTTPStatus
from typing import Any

import httpx2
from pydantic import ValidationError

from isonorm.audit.server.protocol import Completion, ModelCard, ModelList, Schema

# Optional request fields, each with a valid value. A server may reject any of them, or ignore it.
_OPTIONAL_FIELDS = {"logprobs": 1, "return_token_ids": True, "ignore_eos": True, "seed": 1, "cache_salt": "isonorm"}
_STATUS_HINTS = {
    401: "check OPENAI_API_KEY or --api-key",
    403: "check OPENAI_API_KEY or --api-key",
    404: "check --url and --model",
    429: "lower --concurrency",
}
_MAX_QUOTE_LENGTH = 300


class AuditError(Exception):
    """The input is invalid or the server is unusable. The message is one printable line without the API key."""


class RequestRejectedError(AuditError):
    """The server does not accept a field of the request, or its value."""


class NotFoundError(AuditError):
    """The server has no such endpoint or model."""


def escape_text(text: str) -> str:
    """Replace control characters and other unprintable characters with their Python escape sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def parse_base_url(url: str) -> str:
    """Return the URL of the `/v1` root, from that of the server, of the root or of an endpoint."""
    # No message quotes `url`, which may contain a password.
    try:
        parsed = httpx2.URL(url)
        is_valid = parsed.scheme in ("http", "https") and bool(parsed.host) and 0 <= (parsed.port or 0) < 2**16
    except (httpx2.InvalidURL, UnicodeError):
        is_valid = False
    if not is_valid:
        raise AuditError("--url must have the form http://HOST:PORT or https://HOST:PORT, with an optional path")
    if parsed.userinfo or parsed.query or parsed.fragment:
        raise AuditError("--url must have no credentials, query or fragment; use OPENAI_API_KEY or --api-key")
    root = str(parsed).rstrip("/?#")
    for suffix in ("/v1", "/v1/completions", "/v1/chat/completions", "/v1/models"):
        if parsed.path.rstrip("/").endswith(suffix):
            return root.removesuffix(suffix) + "/v1"
    return root + "/v1"


class Client:
    """A client of one server. Call `select_model` and `negotiate_fields` before `complete`."""

    def __init__(self, url: str, api_key: str, timeout: float) -> None:
        if not (api_key.isascii() and api_key.isprintable()):
            raise AuditError("the API key must consist of printable ASCII characters")
        self.base_url = parse_base_url(url)
        self.model = ""
        self.rejected_fields: set[str] = set()
        self.validates_cache_salt = False
        self._api_key = api_key.strip()
        self._timeout = timeout
        self._http = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else {},
            follow_redirects=False,
            timeout=None,  # this one is per read; `_request` limits the whole request
            # The load check limits the concurrency. Reusing a connection would race with the server's idle timeout.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )

    async def close(self) -> None:
        await self._http.aclose()

    def redact(self, text: str) -> str:
        """Remove the API key from `text`, which came from the server."""
        return text.replace(self._api_key, "***") if self._api_key else text

    def quote(self, text: str) -> str:
        """Return the server's `text` as one short, printable line without the API key."""
        return escape_text(" ".join(self.redact(text).split())[:_MAX_QUOTE_LENGTH])

    async def select_model(self, name: str | None) -> ModelCard:
        """Select the model `name`, or the server's only base model, and return its card."""
        try:
            cards = (await self._request("models", ModelList)).data
        except NotFoundError:
            if name is None:
                raise
            cards = []
        if name is None:
            names = [card.id for card in cards if card.parent is None]
            if len(names) != 1:
                raise AuditError(
                    f"--model is required, since the server lists {self.quote(', '.join(names) or 'none')}"
                )
            name = names[0]
        self.model = name
        cards_by_name = {card.id: card for card in cards}
        card = cards_by_name.get(name, ModelCard(id=name))
        return cards_by_name.get(card.parent, card) if card.parent and not card.max_model_len else card

    async def negotiate_fields(self) -> None:
        """Find the optional fields that the server rejects, and whether it reads `cache_salt`."""
        await self.complete("Hello", max_tokens=1)
        for name, value in _OPTIONAL_FIELDS.items():
            if not await self._accepts_fields({name: value}):
                self.rejected_fields.add(name)
        # Most servers ignore unknown fields. One that rejects a value of the wrong type knows the field.
        self.validates_cache_salt = not await self._accepts_fields({"cache_salt": 0.5})

    async def complete(self, prompt: str | list[int], **fields: Any) -> Completion:
        """Request a completion, greedy by default, without the `fields` that the server rejects."""
        accepted = {name: value for name, value in fields.items() if name not in self.rejected_fields}
        body = {"model": self.model, "prompt": prompt, "temperature": 0.0} | accepted
        return await self._request("completions", Completion, body)

    async def _accepts_fields(self, fields: dict[str, Any]) -> bool:
        try:
            await self.complete("Hello", max_tokens=1, **fields)
        except RequestRejectedError:
            return False
        return True

    async def _request[T: Schema](self, endpoint: str, schema: type[T], body: dict[str, Any] | None = None) -> T:
        url = f"{self.base_url}/{endpoint}"
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._http.request("GET" if body is None else "POST", url, json=body)
        except TimeoutError:
            raise AuditError(f"{url} did not respond within {self._timeout:g} s; see --timeout") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            action = "cannot connect to" if isinstance(error, httpx2.ConnectError) else "the request failed for"
            raise AuditError(f"{action} {url}: {self.quote(str(error) or type(error).__name__)}") from None
        if not response.is_success:
            raise self._make_status_error(url, response)
        try:
            return schema.model_validate_json(response.content)
        except ValidationError as error:
            first_error = error.errors()[0]
            problem = f"{'.'.join(map(str, first_error['loc'])) or 'body'}: {first_error['msg']}"
            raise AuditError(f"{url} returned a malformed response: {self.quote(problem)}") from None

    def _make_status_error(self, url: str, response: httpx2.Response) -> AuditError:
        status = response.status_code
        prefix = f"{url} returned HTTP {status}"
        if response.has_redirect_location:
            location = self.quote(response.headers["location"])
            return AuditError(f"{prefix}, a redirect to {location}; redirects are not followed, so pass it as --url")
        hint = f" ({_STATUS_HINTS[status]})" if status in _STATUS_HINTS else ""
        message = f"{prefix}{hint}: {self.quote(_get_error_message(response)) or 'no message'}"
        if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY, HTTPStatus.NOT_IMPLEMENTED):
            return RequestRejectedError(message)
        return NotFoundError(message) if status == HTTPStatus.NOT_FOUND else AuditError(message)


def _get_error_message(response: httpx2.Response) -> str:
    try:
        body = response.json()
    except ValueError:
        return response.text
    match body:
        case {"error": {"message": message}} | {"message": message} | {"error": message} | {"detail": message}:
            return str(message)
    return str(body)
