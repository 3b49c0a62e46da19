"""Questions about shell-style topic patterns that need no topic."""

import re
from fnmatch import fnmatchcase

_PART = re.compile(r"\[(?:!.|[^!])[^]]*\]|.", re.DOTALL)


def names_something(pattern: str) -> bool:
    """False for `*`, and for the likes of `*.*` and `[a-z]*`, which are as good as that."""
    return any(part.isalnum() for part in _PART.findall(pattern))


def overlap(first: str, second: str) -> bool:
    """Whether some topic could match both. Two sets are taken to have a character in common."""
    ours, theirs = _PART.findall(first), _PART.findall(second)
    # For each start of `theirs`: can it and the parts of `ours` so far stand for the same text?
    reached = [all(part == "*" for part in theirs[:end]) for end in range(len(theirs) + 1)]
    for our in ours:
        before, reached = reached, [reached[0] and our == "*"]
        for at, their in enumerate(theirs):
            if "*" in (our, their):
                reached.append(before[at + 1] or reached[at])
            else:
                reached.append(before[at] and _can_be_the_same(our, their))
    return reached[-1]


def _can_be_the_same(one: str, other: str) -> bool:
    short, long = sorted((one, other), key=len)
    return (
        short == long
        or "?" in (short, long)
        or len(short) > 1
        or (len(long) > 1 and fnmatchcase(short, long))
    )
