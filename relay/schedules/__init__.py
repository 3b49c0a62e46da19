"""Messages that are enqueued by the clock. `docs/schedules.md` describes them."""
