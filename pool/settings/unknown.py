"""Finds the names that no options class knew, and what was probably meant."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from pool.redaction import printable, redact
from pool.settings.tree import Node, fold, join


def find_unknown(
    node: Node, path: str, known: Mapping[str, set[str]], whole: Collection[str]
) -> Iterator[tuple[Node, str, str]]:
    """Each outermost unknown node under `node`, with its path and a line that describes it."""
    if fold(path) in whole:
        return
    names = known.get(fold(path), set())
    folded = {fold(name): name for name in names}
    for name, child in (node.children or {}).items():
        inner = join(path, name)
        # Of `workers` and `Workers` in one table, only one was read.
        shadowed = name not in names and node.spelling(folded.get(fold(name), name)) != name
        if fold(name) in folded and not shadowed:
            yield from find_unknown(child, inner, known, whole)
        elif path and name in known.get("", ()) and not child.variable and not closest(name, names):
            yield child, inner, f"{not_a_setting(inner, child, ())} Move {name} above the first [table]."
        elif not path and child.variable and _is_spelt_flat(name, known):
            yield child, inner, f"{not_a_setting(inner, child, ())} Put __ after each table's name."
        else:
            yield child, inner, not_a_setting(inner, child, names)


def not_a_setting(path: str, node: Node, names: Iterable[str]) -> str:
    meant = closest(path.rpartition(".")[2], names)
    hint = f" Did you mean {meant}?" if meant else ""
    return printable(redact(f"{path[:200]} is not a setting ({node.origin}).{hint}"))


def closest(name: str, names: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    by_fold = {fold(each): each for each in sorted(names)}
    wanted = fold(name)[:100]
    anagrams = [each for each in by_fold if sorted(each) == sorted(wanted)]
    return next((by_fold[each] for each in anagrams or get_close_matches(wanted, by_fold, 1, 0.7)), None)


def is_meant_as_a_setting(node: Node, path: str, known: Mapping[str, set[str]]) -> bool:
    """Whether an unknown variable is surely a mistake. Kubernetes injects RELAY_PORT and the like."""
    if "." in path or (path and node.children is not None and node.value is None):  # it has a __
        return True
    return _is_spelt_flat(path, known) and not str(node.value).startswith(("tcp://", "udp://"))


def _is_spelt_flat(name: str, known: Mapping[str, set[str]]) -> bool:
    """Whether it would be a setting, had it __ in place of some _."""
    flat = {fold(f"{table}_{each}") for table, names in known.items() if table for each in names}
    return name in flat or name.removesuffix("_file") in flat
