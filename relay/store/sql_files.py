"""Reads the files of `sql/` and fills in the names in braces."""

import gzip
import re
from functools import cache
from graphlib import TopologicalSorter
from importlib.resources import files
from pathlib import Path

from psycopg.sql import Identifier, Literal

FOLDER = Path(str(files("relay.sql")))

# A queue's statistics are always wrong, so plans are pinned: index scans in nested loops, planned once.
_SCANNING = "SET search_path = {schema}, pg_temp SET jit = off SET work_mem = '32MB'"
_PLANNER = ("seqscan", "bitmapscan", "hashjoin", "mergejoin")
_PINNED = " ".join(
    [
        _SCANNING,
        "SET plan_cache_mode = force_generic_plan",
        *(f"SET enable_{plan} = off" for plan in _PLANNER),
    ]
)
_UNPINNED = " ".join([_SCANNING, *(f"SET enable_{plan} = on" for plan in _PLANNER)])
# A message's own columns, which go with it between the outbox, the log and the dead letters.
_CONTENT = "created_at, id, topic, key, headers, payload, payload_bytes, priority"
# What the pieces of a range keep when it is split.
_INHERITED = "epoch, priority, tenant, expires_at, watched, attempts, crashes, suspicion, error"


def fill(text: str, schema: str, **given: object) -> str:
    quoted = Identifier(schema).as_string()
    names = {
        "schema": quoted,
        "schema_text": Literal(quoted).as_string(),
        "outbox": Literal(f"{quoted}.outbox").as_string(),
        "positions": Literal(f"{quoted}.outbox_position_seq").as_string(),
        "content": _CONTENT,
        "large": "1024",  # bytes of a payload that is stored apart
        "inherited": _INHERITED,
        "pinned": _PINNED.format(schema=quoted),
        "scanning": _UNPINNED.format(schema=quoted),
    } | {name: str(value) for name, value in given.items()}
    return re.sub(r"\{(\w+)\}", lambda found: names.get(found[1], found[0]), text)


def read_folder(name: str) -> list[str]:
    return [path.read_text("utf-8") for path in sorted((FOLDER / name).glob("*.sql"))]


def functions() -> list[str]:
    """The files of `sql/functions`, each after those that it names in a line `-- needs: core/runs`."""
    folder = FOLDER / "functions"
    texts = {
        f"{path.parent.name}/{path.stem}": path.read_text("utf-8") for path in sorted(folder.glob("*/*.sql"))
    }
    needs = {
        name: " ".join(re.findall(r"^-- needs: (.+)", text, re.MULTILINE)).split()
        for name, text in texts.items()
    }
    return [texts[name] for name in TopologicalSorter(needs).static_order()]


def released_functions(version: int) -> str:
    return gzip.decompress((FOLDER / "released" / f"{version:03}.sql.gz").read_bytes()).decode()


def migrations() -> list[str]:
    """Each version is a numbered folder, with a file for each subject."""
    return [
        "\n".join(read_folder(f"migrations/{path.name}")) for path in sorted(FOLDER.glob("migrations/[0-9]*"))
    ]


@cache
def _statements() -> dict[str, str]:
    found: dict[str, str] = {}
    for text in read_folder("statements"):
        parts = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
        found.update(zip(parts[1::2], parts[2::2], strict=True))
    return found


@cache
def statement(name: str, schema: str, **given: object) -> str:
    """The statement under `-- name: NAME` in `sql/statements`. Its parameters are $1, $2 and so on."""
    return fill(_statements()[name], schema, **given).strip()
