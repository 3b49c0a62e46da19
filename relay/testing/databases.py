"""Databases that last for one test. DATABASE_URL is never read here, since it may name a real one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

from relay.embedded import EmbeddedPostgres
from relay.errors import RelayError
from relay.store.connection import connect, parameters


@contextmanager
def server() -> Iterator[str]:
    if url := os.environ.get("RELAY_TEST_DATABASE_URL"):
        yield url
        return
    with EmbeddedPostgres(tcp=True, settings={"fsync": "off"}) as embedded:
        yield embedded.url


@contextmanager
def throwaway_database(server_url: str | None = None) -> Iterator[str]:
    """The URL of a new, empty database, which is dropped afterwards. The server's role needs CREATEDB."""
    with ExitStack() as stack:
        server_url = server_url or stack.enter_context(server())
        name = f"relay_test_{secrets.token_hex(6)}"
        address = urlsplit(server_url)
        url = f"{address.scheme}://{address.netloc}/{name}" + (f"?{address.query}" if address.query else "")
        if not address.scheme or parameters(url)["dbname"] != name:
            raise RelayError(
                "Write the test server as postgresql://user:password@host/database, with no dbname=."
            )
        with connect(server_url) as conn:
            conn.execute(f"CREATE DATABASE {name} TEMPLATE template0")
        try:
            yield url
        finally:
            with connect(server_url) as conn:
                conn.execute(f"DROP DATABASE {name} WITH (FORCE)")
