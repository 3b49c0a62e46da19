"""Reading a reply as loosely as servers write them. Refusing a 200 would send its message again."""

import io
import re
from contextlib import suppress
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

_HEAD = re.compile(rb"[\r\n]*(HTTP/.*?\n\r?\n)", re.DOTALL)


def lenient_parser(protocol: object) -> HttpResponseParser:
    """The danger in these is to servers, which must agree with a proxy on where a request ends."""
    parser = HttpResponseParser(protocol)
    parser.set_dangerous_leniencies(
        lenient_headers=True,
        lenient_optional_cr_before_lf=True,
        lenient_optional_crlf_after_chunk=True,
        lenient_spaces_after_chunk_size=True,
    )
    return parser


class Reply:
    """The headers and body of a reply. Few callers need them, so they are parsed on demand."""

    def __init__(self, received: bytes) -> None:
        self.status = 0  # until all the headers of a final reply are in
        self.headers: dict[str, str] = {}
        self.body = b""
        self._parser = lenient_parser(self)
        with suppress(HttpParserError, HttpParserUpgrade):
            self._parser.feed_data(received)
        del self._parser
        if not self.status:
            self._read_loosely(received)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").strip().lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        if not self.status and (status := self._parser.get_status_code()) >= 200:
            self.status = status

    def on_body(self, body: bytes) -> None:
        self.body += body

    def _read_loosely(self, received: bytes) -> None:
        """For what llhttp refuses under any setting, such as a repeated Content-Length."""
        from http.client import HTTPException, HTTPResponse

        at = 0
        while head := _HEAD.match(received, at):
            at = head.end()
            response = HTTPResponse(_Recorded(head[1]))  # type: ignore[arg-type]
            with suppress(HTTPException):
                response.begin()
                if response.status >= 200:
                    self.status, self.body = response.status, received[at:]
                    self.headers = {name.lower(): value.strip() for name, value in response.getheaders()}
                    return


class _Recorded(bytes):
    def makefile(self, *_: Any) -> io.BytesIO:
        return io.BytesIO(self)
