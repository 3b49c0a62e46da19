"""The `reload` setting: replace the workers when a file changes."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from pool.errors import StartError
from pool.extras import how_to_install
from pool.plan import Plan


@contextlib.contextmanager
def watching(plan: Plan, reload: Callable[[], None]) -> Iterator[None]:
    try:
        import watchfiles
    except ImportError:
        raise StartError(f"reload needs watchfiles. {how_to_install('reload')}") from None
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    folders = {plan.settings.root, *(file.parent for file in plan.settings.files)}
    if plan.app_folder and not {"site-packages", "bin", "Scripts"} & set(plan.app_folder.parts):
        folders.add(plan.app_folder)
    sources = watchfiles.PythonFilter(extra_extensions=(".toml", ".env"))
    done = threading.Event()

    def watch() -> None:
        for changes in watchfiles.watch(
            *folders, watch_filter=sources, stop_event=done, raise_interrupt=False
        ):
            for _, path in changes:
                _forget_bytecode(Path(path))
            reload()

    watcher = threading.Thread(target=watch, name="reload", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join(1)


def _forget_bytecode(source: Path) -> None:
    """Python trusts cached bytecode if the size and the second match, which a quick edit can manage."""
    with contextlib.suppress(OSError):
        for cached in (source.parent / "__pycache__").glob(f"{source.stem}.*.pyc"):
            cached.unlink()
