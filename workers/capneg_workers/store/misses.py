"""Requesters' reports that a provider did not serve what it granted.

Nobody can check a report. So it counts in full only in its reporter's own view. For anyone else, a
requester and all its delegates have one vote together, and one vote alone changes nothing.
An outage is no lie, so a report of one fades ten times as fast, and a later probe cancels it.
"""

from typing import Final, NamedTuple

from capneg_schemas.records import Miss, Misses
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import MISSES
from capneg_workers.store.ttl_cache import BucketCache

HALF_LIFE_SECONDS: Final = 600
OUTAGE_HALF_LIFE_SECONDS: Final = 60

_LEAST_COUNT: Final = 0.5
"""Below this a reporter is forgotten: one half-life after a single report."""
_MOST_COUNT: Final = 8
_SECONDS_BETWEEN_REPORTS: Final = 10
_VOTES_TO_BREAK_A_TIE: Final = 2
_VOTES_TO_DEMOTE: Final = 3
_MOST_OF_ONE_ROOT: Final = 8
_MOST_REPORTERS: Final = 256


class Reputation(NamedTuple):
    """A provider's, as one requester sees it."""

    is_demoted: bool
    votes: int


def reputation(misses: Misses, viewer: str, now: int, excused_until: int = 0) -> Reputation:
    """Outages up to the Unix second `excused_until` do not count."""
    current = {
        name: each
        for name, each in _current(misses, now).items()
        if not (each.is_outage and each.time <= excused_until)
    }
    votes = len({each.root for each in current.values()})
    is_demoted = viewer in current or votes >= _VOTES_TO_DEMOTE
    return Reputation(is_demoted, votes if votes >= _VOTES_TO_BREAK_A_TIE else 0)


def with_report(
    misses: Misses, reporter: str, root: str, now: int, *, is_outage: bool = False
) -> Misses:
    """Unchanged for a report that comes too soon, or would take another requester's place."""
    current = _current(misses, now)
    if last := current.get(reporter):
        if last.is_outage and not is_outage:
            last = None
        elif is_outage != last.is_outage or now < last.time + _SECONDS_BETWEEN_REPORTS:
            return misses
    elif len(current) >= _MOST_REPORTERS:
        return misses
    kin = sum(each.root == root for name, each in current.items() if name != reporter)
    if reporter != root and kin >= _MOST_OF_ONE_ROOT:
        return misses
    count = min(_MOST_COUNT, 1 + (_count(last, now) if last else 0))
    return Misses(current | {reporter: Miss(root, count, now, is_outage)})


def _count(miss: Miss, now: int) -> float:
    half_life = OUTAGE_HALF_LIFE_SECONDS if miss.is_outage else HALF_LIFE_SECONDS
    return float(miss.count * 0.5 ** (max(0, now - miss.time) / half_life))


def _current(misses: Misses, now: int) -> dict[str, Miss]:
    entries = misses.by_reporter.items()
    return {name: each for name, each in entries if _count(each, now) >= _LEAST_COUNT}


class MissStore:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._misses = BucketCache(store, MISSES, self._read)

    async def of(self, provider: str) -> Misses:
        return await self._misses.get(provider)

    async def add(
        self, provider: str, reporter: str, root: str, now: int, *, is_outage: bool
    ) -> None:
        await self._store.edit(
            MISSES,
            provider,
            Misses,
            lambda held: with_report(held or Misses(), reporter, root, now, is_outage=is_outage),
        )

    async def _read(self, provider: str) -> Misses:
        return (await self._store.load(MISSES, provider, Misses))[0] or Misses()
