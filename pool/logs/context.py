"""The fields that a record gets from where it was made."""

import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar

# Holds a function, so that work which logs nothing builds no fields.
log_context: ContextVar[Callable[[], Mapping[str, object]] | None] = ContextVar("log_context", default=None)


def context_fields() -> dict[str, object]:
    context = log_context.get()
    fields = dict(context()) if context else {}
    current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if current_span and (span := current_span().get_span_context()).is_valid:
        fields |= {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"}
    return fields
