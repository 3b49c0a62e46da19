"""The host's own settings."""

from dataclasses import dataclass, field

from pool.platforms.resources import default_workers
from pool.settings import Duration, Size

FLUSH_SECONDS = 1.0
"""How long `stop()` may go on after the shutdown deadline."""


def _require_positive(options: object, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and value <= 0:
            raise ValueError(f"{name} must be more than 0, not {value:g}")


@dataclass(frozen=True)
class HealthOptions:
    port: int | None = None
    address: str = ""
    """The default is every interface, since an orchestrator probes from outside."""
    timeout: Duration = 5.0

    def __post_init__(self) -> None:
        _require_positive(self, "timeout")
        if self.port is not None and not 0 <= self.port <= 65535:
            raise ValueError(f"port must be from 0 to 65535, not {self.port}")


@dataclass(frozen=True)
class RecycleOptions:
    age: Duration | None = None
    messages: int | None = None
    memory: Size | None = None

    def __post_init__(self) -> None:
        _require_positive(self, "age", "messages", "memory")


@dataclass(frozen=True)
class HostOptions:
    workers: int = field(default_factory=default_workers)
    shutdown_timeout: Duration = 25.0
    heartbeat_timeout: Duration = 15.0
    start_timeout: Duration = 120.0
    """How long a new process may take to import the app."""
    max_lingering: int | None = None
    """How many replaced workers may live on to finish their work. By default, as many as `workers`."""
    reload: bool = False
    health: HealthOptions = HealthOptions()
    recycle: RecycleOptions = RecycleOptions()

    def __post_init__(self) -> None:
        _require_positive(self, "workers", "heartbeat_timeout", "start_timeout")
        if self.workers > 1024:
            raise ValueError(f"workers must be at most 1024, not {self.workers}")
        if self.max_lingering is not None and self.max_lingering < 0:
            raise ValueError(f"max_lingering must be 0 or more, not {self.max_lingering}")

    @property
    def most_lingering(self) -> int:
        return self.workers if self.max_lingering is None else self.max_lingering

    @property
    def most_workers(self) -> int:
        """The most worker processes at one time, apart from a spare: one more drains as it is replaced."""
        return self.workers + self.most_lingering + 1

    @property
    def longest_pause(self) -> float:
        """How long a loop may stand still. Less than a second could not be told from a healthy one."""
        return max(1.0, self.heartbeat_timeout)
