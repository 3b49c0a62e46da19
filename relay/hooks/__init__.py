"""`@app.middleware`, `@app.after_dead` and `@app.transform`. `docs/hooks.md` describes them."""

from relay.hooks.after_dead import LastAttempt
from relay.hooks.draft import Draft

__all__ = ["Draft", "LastAttempt"]
