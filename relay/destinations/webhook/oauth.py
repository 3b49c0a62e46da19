"""OAuth2 client credentials: one token for all of a worker's requests, renewed before it expires."""

import asyncio
import math
import re
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Literal
from urllib.parse import quote_plus, urlencode

import orjson

from pool import Secret
from relay.destinations.http import HttpClient, HttpError, Reply, Url
from relay.errors import Unreachable

RENEW_EARLY = 60.0
"""Seconds before a token expires, or half of its life if that is less."""
KNOWN_ERRORS = (
    *("invalid_request", "invalid_client", "invalid_grant", "invalid_scope"),
    *("unauthorized_client", "unsupported_grant_type", "access_denied"),
)


@dataclass(frozen=True)
class OAuthOptions:
    token_url: str
    client_id: str
    client_secret: Secret
    scope: str | None = None
    parameters: dict[str, str] = field(default_factory=dict)
    credentials: Literal["basic", "body"] = "basic"

    def __post_init__(self) -> None:
        try:
            Url.parse(self.token_url)
        except ValueError:
            raise ValueError("token_url must look like https://example.com/oauth/token") from None


class Tokens:
    """No token is any message's fault, so every failure here is `Unreachable`, which uses no attempt."""

    def __init__(self, client: HttpClient, timeout: float) -> None:
        self._client = client
        self._timeout = timeout
        self._token = ""
        self._renew_at = self._expires_at = 0.0
        self._fetching: asyncio.Task[None] | None = None

    async def get(self, options: OAuthOptions) -> str:
        if (now := monotonic()) >= self._renew_at:
            if self._fetching is None or self._fetching.done():
                self._fetching = asyncio.create_task(self._fetch(options))
                self._fetching.add_done_callback(lambda task: task.cancelled() or task.exception())
            if now >= self._expires_at:  # else the old one serves meanwhile
                await asyncio.shield(self._fetching)
        return self._token

    def refused(self, token: str) -> None:
        if token == self._token:
            self._renew_at = self._expires_at = 0.0

    def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()
        self._client.close()

    async def _fetch(self, options: OAuthOptions) -> None:
        url, began = Url.parse(options.token_url), monotonic()
        self._renew_at = min(began + 1, self._expires_at)  # should this fail
        try:
            async with asyncio.timeout(self._timeout):
                status, received = await self._client.send(url.origin, self._request(url, options))
        except (TimeoutError, HttpError) as error:
            raise Unreachable(f"no OAuth2 token from {url.origin}: {str(error) or 'no answer'}") from None
        answer = _fields(Reply(received).body)
        token = answer.get("access_token")
        if status != 200 or not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token):
            code = f" ({answer['error']})" if answer.get("error") in KNOWN_ERRORS else ""
            raise Unreachable(
                f"no OAuth2 token from {url.origin}: it answered {status}{code}. Check the route's oauth2."
            )
        life = math.inf
        with suppress(KeyError, TypeError, ValueError):
            life = max(0.0, float(answer["expires_in"]))
        self._token, self._expires_at = token, began + life * 0.99
        self._renew_at = min(began + life - min(RENEW_EARLY, life / 2), self._expires_at)

    def _request(self, url: Url, options: OAuthOptions) -> bytes:
        form = {"grant_type": "client_credentials"} | ({"scope": options.scope} if options.scope else {})
        lines = "user-agent: outbox-relay\r\naccept: application/json\r\n"
        if options.credentials == "body":
            form |= {"client_id": options.client_id, "client_secret": options.client_secret}
        else:
            login = f"{quote_plus(options.client_id)}:{quote_plus(options.client_secret)}"
            lines += f"authorization: Basic {b64encode(login.encode()).decode()}\r\n"
        body = urlencode(form | options.parameters)
        lines += f"content-type: application/x-www-form-urlencoded\r\ncontent-length: {len(body)}\r\n"
        return f"{url.target.join(self._client.request_line('POST', url.origin))}{lines}\r\n{body}".encode()


def _fields(body: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(answer := orjson.loads(body), dict):
            return answer
    return {}
