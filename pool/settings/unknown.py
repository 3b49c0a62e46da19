"""Finds the names that no options class knew, and what was probably meant."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from pool.redaction import printable, redact
from pool.settings.tree import Node, fold, join


def find_unknown(
    node: Node, path: str, known: Mapping[str, set[str]], whole: Collection[str]
) -> Iterator[tuple[Node, str]]:
    """Each outermost unknown node under `node`, with a line that describes it."""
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
            yield child, f"{not_a_setting(inner, child, ())} Move {name} above the first [table]."
        else:
            yield child, not_a_setting(inner, child, names)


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
