"""The order of what two sides list."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from capneg_schemas.documents import Strategy

T = TypeVar("T")


def joined(first: Iterable[T], second: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys((*first, *second)))


def positions(values: Iterable[str]) -> dict[str, int]:
    return {value: position for position, value in enumerate(dict.fromkeys(values))}


def in_order(ours: Collection[str], theirs: Collection[str], strategy: Strategy) -> list[str]:
    """What both sides list, ordered by the strategy and then by name."""
    if len(both := set(ours).intersection(theirs)) < 2:
        return list(both)
    requester, provider = positions(ours), positions(theirs)
    sides = {"requester": [requester], "provider": [provider], "balanced": [requester, provider]}
    return sorted(
        both,
        key=lambda value: (sum(side[value] for side in sides[strategy]), value),
    )
