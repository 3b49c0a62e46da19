"""What all network connections share: addresses, TLS settings, and what counts as unreachable."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from relay.errors import Unreachable

MAX_CONNECT_SECONDS = 10.0


@dataclass(frozen=True)
class TlsOptions:
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    tls_verify: bool = True

    def check_tls(self, *, in_use: bool) -> None:
        """Raises ValueError for files that do not load, or that a plain connection would ignore."""
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs a cert_file")
        if self.ca_file or self.cert_file:
            if not in_use:
                raise ValueError("ca_file and cert_file need an address that uses TLS")
            self.tls_context()

    def tls_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise ValueError(f"ca_file {self.ca_file} must be a PEM file: {describe(error)}") from None
        if self.cert_file:
            try:
                # With no password at all, OpenSSL would ask for one on the terminal.
                context.load_cert_chain(self.cert_file, self.key_file, password="")
            except OSError as error:
                raise ValueError(
                    f"cert_file and key_file must be a PEM certificate and unlocked key: {describe(error)}"
                ) from None
        if not self.tls_verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context


def split_url(url: str | None, example: str) -> SplitResult:
    """A URL with an ASCII host and a valid port. The error never quotes it, since it may hold a secret."""
    try:
        parts = urlsplit((url or "").strip())
        login, at, place = parts.netloc.rpartition("@")
        if not place.isascii():
            import idna  # Python's own codec would make strasse.example of straße.example, another domain

            host, colon, port = place.partition(":")
            parts = parts._replace(netloc=login + at + idna.encode(host, uts46=True).decode() + colon + port)
        if parts.hostname and parts.port != 0 and parts.hostname.encode("idna") and parts.geturl().encode():
            return parts
    except ValueError:
        pass
    raise ValueError(f"the address must look like {example}, with any password percent-encoded")


def host_and_port(parts: SplitResult) -> str:
    """The part of an address that is safe to show."""
    return parts.netloc.rpartition("@")[2]


def connect_timeout(attempt_timeout: float) -> float:
    """Shorter than the attempt, so that a silent host is found unreachable before it costs one."""
    return min(attempt_timeout / 2, MAX_CONNECT_SECONDS)


@asynccontextmanager
async def connecting(place: str, seconds: float, *failures: type[Exception]) -> AsyncIterator[None]:
    """Bounds the making of a connection, and turns its failure into `Unreachable`."""
    failures = (OSError, *failures)
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise Unreachable(f"cannot connect to {place}: no answer within {seconds:g} s") from None
    except failures as error:
        raise Unreachable(f"cannot connect to {place}: {describe(error)}") from None


def describe(error: BaseException) -> str:
    if "certificate verify failed" in str(error):  # OpenSSL's words, whichever client passes them on
        reason = getattr(error, "verify_message", None) or "verification failed"
        return f"its certificate is not trusted ({reason}). Set ca_file to the authority that signed it."
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason or error})"
    if isinstance(error, ConnectionError | FileNotFoundError) and isinstance(error.errno, int):
        return os.strerror(error.errno)
    return str(error) or type(error).__name__
