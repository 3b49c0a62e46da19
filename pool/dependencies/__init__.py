"""Dependencies injected by type. `docs/dependencies.md` describes them.

registry = Registry()                       # the host's, filled as the app is imported
registry.check(builtins=[Stopping], services=[Consumer])       # at start; builds nothing
scopes = Scopes(registry, {Stopping: stopping})                # one for each event loop
service = await scopes.create(Consumer)
await scopes.aclose()
"""

from pool.dependencies.graph import is_async
from pool.dependencies.registry import Registry
from pool.dependencies.scopes import Scope, Scopes

__all__ = ["Registry", "Scope", "Scopes", "is_async"]
