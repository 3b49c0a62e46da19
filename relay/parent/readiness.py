"""Whether this host can deliver, and the problems that say why it cannot."""

import math
import time

from pool import Workers
from relay.parent.heartbeats import Heartbeats
from relay.store import schema
from relay.store.database import Database
from relay.store.functions import release_digest
from relay.store.problems import Problems, host_name

EVERY = 2.0
PATIENCE = 10.0
"""How long a worker may be in trouble, or unknown to the database, before that is a problem."""


class Readiness:
    def __init__(
        self, database: Database, workers: Workers, heartbeats: Heartbeats, problems: Problems
    ) -> None:
        self.due = 0.0
        self._database = database
        self._workers = workers
        self._heartbeats = heartbeats
        self._problems = problems
        self._troubled_since: dict[str, float] = {}
        self._stopped_by_a_worker = False

    async def is_connected(self) -> bool:
        return self._database.connected and self._heartbeats.is_fresh()

    async def can_deliver(self) -> bool:
        own = self._problems.current.values()
        return not self._stopped_by_a_worker and not any(problem.stops_host for problem in own)

    async def reconnected(self) -> None:
        self._troubled_since = {}  # the workers have most likely had the same outage

    async def step(self) -> None:
        self.due = time.monotonic() + EVERY
        self._look_at_workers()
        pids = [worker.pid for worker in self._workers.live()]
        [self._stopped_by_a_worker] = await self._database.one("look_at_problems", host_name(), pids)

    def _look_at_workers(self) -> None:
        now, causes = time.monotonic(), {}
        running = [w for w in self._workers.live() if w.state == "running" and not w.spare]
        for worker in running:
            if trouble := worker.trouble:
                causes[worker.id] = trouble
            elif worker.id not in self._heartbeats.joined:
                causes[worker.id] = "it has not joined this database"
        self._troubled_since = {name: self._troubled_since.get(name, now) for name in causes}
        lasting = [name for name, since in self._troubled_since.items() if now - since >= PATIENCE]
        if lasting:
            self._problems.report(
                "workers",
                f"{len(lasting)} of {len(running)} workers cannot use the database: {causes[lasting[0]]}",
                "Mend that cause. The workers keep trying, and the host's log says more.",
                stops_host=len(lasting) == len(running),
            )
        else:
            self._problems.clear("workers")
            if causes.keys() - self._heartbeats.joined and self._database.has_moved:
                self._database.close()  # after a reload, the workers have gone to the new address


class SchemaCheck:
    """A new connection may have reached another database, or one that was migrated meanwhile."""

    def __init__(self, database: Database, problems: Problems) -> None:
        self.due = 0.0
        self._database = database
        self._problems = problems

    async def reconnected(self) -> None:
        self.due = 0.0

    async def step(self) -> None:
        version, oldest_reader = await self._database.one("schema_version")
        ours, cause, fix = schema.latest_version(), "", "Run: relay migrate"
        if oldest_reader > ours:
            cause, fix = f"is at version {version}, too new for this host", "Upgrade outbox-relay."
        elif version < ours:
            cause = f"is at version {version}, and this host needs {ours}"
        elif version == ours and await self._database.all("stale_functions", release_digest()):
            cause = "has functions that are missing, changed or another release's"
        if cause:
            self._problems.report("schema", f"Schema {self._database.schema} {cause}", fix, stops_host=True)
        else:
            self._problems.clear("schema")
        self.due = time.monotonic() + EVERY if cause else math.inf
