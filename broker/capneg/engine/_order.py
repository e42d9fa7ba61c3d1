"""The order of what both sides list."""

from collections.abc import Iterable

from capneg_schemas.documents import Strategy


def positions(values: Iterable[str]) -> dict[str, int]:
    return {value: position for position, value in enumerate(dict.fromkeys(values))}


def in_order(ours: Iterable[str], theirs: Iterable[str], strategy: Strategy) -> list[str]:
    """What both sides list, ordered by the strategy and then by name."""
    requester, provider = positions(ours), positions(theirs)
    sides = {"requester": [requester], "provider": [provider], "balanced": [requester, provider]}
    return sorted(
        requester.keys() & provider.keys(),
        key=lambda value: (sum(side[value] for side in sides[strategy]), value),
    )
