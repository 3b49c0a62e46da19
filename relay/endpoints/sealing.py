"""Endpoints' signing secrets and headers, and their encryption for the database."""

import hmac
import os
from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress

import orjson

from pool import Secret
from pool.extras import how_to_install
from relay.errors import RelayError

FORMAT = b"\x01"
NONCE_BYTES = 12
SHORTEST_KEY = 32


def new_secret() -> Secret:
    return Secret(f"whsec_{b64encode(os.urandom(32)).decode()}")


class Keyring:
    """The first key seals, and any opens. A secret opens only for the endpoint that it was sealed for."""

    def __init__(self, keys: Sequence[str]) -> None:
        try:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        except ModuleNotFoundError:
            raise RelayError(
                f"Endpoints need the package cryptography. {how_to_install('endpoints')}"
            ) from None
        keys = [key.strip() for key in keys]
        if not keys or min(map(len, keys)) < SHORTEST_KEY:
            raise RelayError(
                f"encryption_key must be set, to {SHORTEST_KEY} or more random characters with no comma. "
                "Make one: openssl rand -base64 32"
            )
        self._wrong_key = InvalidTag
        self._ciphers = [AESGCM(hmac.digest(key.encode(), b"endpoint secrets", "sha256")) for key in keys]

    def seal(self, endpoint: object, secret: str) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        return FORMAT + nonce + self._ciphers[0].encrypt(nonce, secret.encode(), str(endpoint).encode())

    def open(self, endpoint: object, sealed: bytes) -> Secret:
        body = sealed.removeprefix(FORMAT)
        nonce, text = body[:NONCE_BYTES], body[NONCE_BYTES:]
        for cipher in self._ciphers:
            with suppress(self._wrong_key, ValueError):
                return Secret(cipher.decrypt(nonce, text, str(endpoint).encode()).decode())
        raise RelayError(
            f"No encryption_key opens the secret of endpoint {endpoint}. Add the key that sealed it, "
            f"or run: relay endpoints rotate {endpoint} --overlap 0"
        )

    def seal_headers(self, endpoint: object, headers: Mapping[str, str]) -> bytes | None:
        return self.seal(f"{endpoint} headers", orjson.dumps(headers).decode()) if headers else None

    def open_headers(self, endpoint: object, sealed: bytes | None) -> dict[str, str]:
        try:
            return dict(orjson.loads(str(self.open(f"{endpoint} headers", sealed)))) if sealed else {}
        except RelayError:
            raise RelayError(
                f"No encryption_key opens the headers of endpoint {endpoint}. Add the key that sealed them, "
                f"or run: relay endpoints update {endpoint} --no-headers"
            ) from None
