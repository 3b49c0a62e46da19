"""Metrics, traffic figures and traces. `docs/telemetry.md` describes them."""

from typing import Any


def redacted(event: Any, hint: object = None) -> Any:
    """For Sentry's `before_send`, which sees log records as they were made: masks what the log would."""
    from pool import redact

    if isinstance(event, dict):
        return {name: redacted(value) for name, value in event.items()}
    if isinstance(event, list | tuple):
        return [redacted(value) for value in event]
    return redact(event) if isinstance(event, str) else event
