"""What a reply other than 2xx means for the message."""

import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus

from relay.destinations.http import HttpError, Origin, Reply, Url
from relay.errors import Pause, Reject, Retry, SlowDown, Unreachable

MAX_RETRY_AFTER = 86_400.0
ABOUT_THE_MESSAGE = (HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY)
"""However many of these come, the receiver as a whole is well."""


def failure(origin: Origin, status: int, received: bytes, *, alone: bool = True) -> Exception:
    """The text quotes nothing of the reply's body, since error pages repeat the request's path."""
    headers = Reply(received).headers
    after = retry_after(headers.get("retry-after", ""))
    text = f"{origin} answered {status}"
    with suppress(ValueError):
        text += f" {HTTPStatus(status).phrase}"
    if status == HTTPStatus.GONE:
        return Pause(text)
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        return Unreachable(f"cannot connect to {origin}: the proxy answered {status}")
    if status == HTTPStatus.TOO_MANY_REQUESTS or (after and status >= 400):
        return SlowDown(text, after=after)
    if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE and alone and "retry-after" not in headers:
        return Reject(text)
    if status < 400 and "location" in headers:
        text += ", a redirect"
        with suppress(ValueError):
            text += f" to {Url.parse(headers['location']).origin}"
        text += ". Redirects are not followed: use the final address."
    return Retry(text) if status in ABOUT_THE_MESSAGE else HttpError(text)


def retry_after(value: str) -> float | None:
    """Seconds to wait. None leaves it to the back-off, so that "0" cannot start a storm."""
    try:
        date = parsedate_tz(value)
        seconds = mktime_tz(date) - time.time() if date else float(value)
    except (ValueError, OverflowError):
        return None
    return min(seconds, MAX_RETRY_AFTER) if seconds > 0 else None
