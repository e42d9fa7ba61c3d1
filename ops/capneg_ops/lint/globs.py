"""Name patterns as sets.

No pattern can name a literal `*`. So a pattern, read as a name, is matched by another pattern
exactly if all its names are: the engine's own matching decides inclusion.
"""

from collections.abc import Iterable, Iterator

from capneg_schemas.names import NameSet, matches


def meet(first: str, second: str) -> str | None:
    """A pattern whose names both match. None proves that they share no name."""
    if matches(first, second):
        return second
    if matches(second, first):
        return first
    if "*" not in first or "*" not in second:
        return None
    ours, theirs = first.split("*"), second.split("*")
    short_head, head = sorted((ours[0], theirs[0]), key=len)
    short_tail, tail = sorted((ours[-1], theirs[-1]), key=len)
    if not (head.startswith(short_head) and tail.endswith(short_tail)):
        return None
    return "*".join((head, *ours[1:-1], *theirs[1:-1], tail))


def meet_tools(first: str, second: str) -> str | None:
    ours, _, our_form = first.partition(":")
    theirs, _, their_form = second.partition(":")
    name = meet(ours, theirs)
    if name is None or not (our_form or their_form):
        return name
    form = meet(our_form or "*", their_form or "*")
    return form and f"{name}:{form}"


def swallows(names: NameSet, kind: str, pattern: str) -> bool:
    """Whether a deny of those names leaves nothing of the pattern, not even a qualified form."""
    return names.covers(f"{pattern}:*" if kind == "tool" and ":" not in pattern else pattern)


def instances(pattern: str, fillers: Iterable[str] = ("x", "q7", "0z9")) -> Iterator[str]:
    return (pattern.replace("*", filler) for filler in fillers)
