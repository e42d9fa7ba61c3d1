"""Grants and revocations, found by their parties. JetStream alone is the index.

A subject names the requester, the provider and the shortest of a few spans that the grant's
lifetime fits in. So all live grants are found by reading each span only that far back.
"""

import asyncio
import math
import time
from bisect import bisect_left
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from typing import Final

from nats.js.api import Header
from nats.js.errors import BadRequestError

from capneg._clock import now_millis
from capneg_schemas.canonical import encode
from capneg_schemas.errors import InvalidInput
from capneg_schemas.events import Cause
from capneg_schemas.grant import LONGEST_LIFE
from capneg_schemas.records import DecisionRecord, Notice, Revocation
from capneg_schemas.signing import body_of
from capneg_schemas.stored import decode_stored
from capneg_workers import store as names
from capneg_workers.log import Entry, Log
from capneg_workers.sieve import Sifter
from capneg_workers.store import Store

ANY: Final = "*"

_SPANS: Final = (1200, 7200, 2 * 86400, LONGEST_LIFE)
_CLOCK_MARGIN: Final = 120
_WRONG_LAST_SEQUENCE: Final = 10071
_WRITES_AT_ONCE: Final = 32


def subject_of(record: DecisionRecord) -> str:
    """A refusal is filed under the agent that asked, even if it asked for a delegate."""
    if record.grant_id is None:
        return decisions_of(asker_of(record), record.provider, "refused", 0)
    kind = "exchanged" if record.skill else "delegated" if record.ancestors else "granted"
    return decisions_of(record.requester, record.provider, kind, _span(record.lifetime))


def asker_of(record: DecisionRecord) -> str:
    return (
        record.ancestors[-1].holder if record.ancestors and not record.skill else record.requester
    )


def decisions_of(requester: str, provider: str, kind: str = ANY, span: int | str = ANY) -> str:
    return f"{names.DECISION_SUBJECT}.{kind}.{span}.{requester}.{provider}"


def revocations_of(requester: str, provider: str, span: int | str = ANY, grant: str = ANY) -> str:
    return f"{names.REVOCATION_SUBJECT}.{span}.{requester}.{provider}.{grant}"


def notices_of(requester: str, provider: str) -> str:
    return f"{names.NOTICE_SUBJECT}.{requester}.{provider}"


def as_record(entry: Entry) -> DecisionRecord:
    return decode_stored(body_of(entry.data), DecisionRecord, f"audit record {entry.sequence}")


class Sieve(Sifter[DecisionRecord]):
    def __init__(self) -> None:
        super().__init__(as_record, "the audit")


def is_filed(subject: str) -> bool:
    """Whether a subject of the revocations names a grant. Only those that do are ever read."""
    return subject.count(".") == revocations_of(ANY, ANY).count(".")


def as_revocation(entry: Entry) -> Revocation:
    """Whatever lies on a grant's subject revokes it. The subject takes only one message, so to
    pass over one that cannot be read would leave a grant that nobody can revoke."""
    *_, span, requester, provider, grant_id = entry.subject.split(".")
    with suppress(InvalidInput):
        found = decode_stored(entry.data, Revocation, "a revocation")
        if (found.requester, found.provider, found.grant_id) == (requester, provider, grant_id):
            return found
    longest = next((each for each in _SPANS if str(each) == span), _SPANS[-1])
    return Revocation(
        grant_id=grant_id,
        requester=requester,
        provider=provider,
        expires_at=int(entry.time) + longest + _CLOCK_MARGIN,
        time=int(entry.time * 1000),
        cause="operator",
        reason="its revocation cannot be read",
        detail=f"message {entry.sequence} of the revocations",
    )


def earlier_of_now(at: float) -> int:
    return int(min(time.time(), at))


def _span(lifetime: int) -> int:
    return _SPANS[bisect_left(_SPANS, lifetime, hi=len(_SPANS) - 1)]


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.decisions = Log(store, names.DECISIONS)
        self.revocations = Log(store, names.REVOCATIONS)
        self.notices = Log(store, names.NOTICES)
        self.sieve = Sieve()
        self._starts: dict[tuple[Log, int], tuple[float, int]] = {}
        self._unfiled_are_over_until = 0

    async def live_grants(
        self,
        requester: str = ANY,
        provider: str = ANY,
        kind: str = ANY,
        *,
        after: int = 0,
        at: float = math.inf,
    ) -> AsyncGenerator[tuple[int, DecisionRecord], None]:
        """Each grant that has not expired, revoked or not, with its place. In no set order.

        `at` is a time by another clock, which counts if it is earlier than now by this one.
        """
        earliest = max(after, await self._start(self.decisions, _SPANS[-1]))
        # Mostly there is none of the kind at all, which one look-up shows.
        any_span = decisions_of(requester, provider, kind)
        for span in _SPANS if await self.decisions.first(1, any_span, earliest) else ():
            start = max(after, await self._start(self.decisions, span))
            subject = decisions_of(requester, provider, kind, span)
            async with aclosing(self.decisions.read(subject, start)) as entries:
                async for entry in entries:
                    if (record := self.sieve.read(entry)) and record.is_live(earlier_of_now(at)):
                        yield entry.sequence, record
        if kind == "delegated":
            return
        async with aclosing(self._unfiled(after, at)) as unfiled:
            async for sequence, record in unfiled:
                parties = zip(
                    (requester, provider), (record.requester, record.provider), strict=True
                )
                if all(wanted in (ANY, name) for wanted, name in parties):
                    yield sequence, record

    async def has_unfiled(self, at: float) -> bool:
        async with aclosing(self._unfiled(0, at)) as grants:
            return await anext(grants, None) is not None

    async def find_grant(self, grant_id: str, *where: tuple[str, ...]) -> DecisionRecord | None:
        """Search the live grants. Each of `where` has arguments for `live_grants`."""
        for arguments in where:
            async with aclosing(self.live_grants(*arguments)) as grants:
                async for _, record in grants:
                    if record.id == grant_id:
                        return record
        return None

    async def recent_revocations(self, requester: str, provider: str) -> list[tuple[str, int]]:
        """Subjects, each with the sequence after which its revocations may still matter."""
        return [
            (revocations_of(requester, provider, span), await self._start(self.revocations, span))
            for span in _SPANS
        ]

    async def revoked(self, requester: str = ANY, provider: str = ANY) -> dict[str, Revocation]:
        """By id, the revocations of at least all the live grants."""
        found = [
            as_revocation(entry)
            for subject, start in await self.recent_revocations(requester, provider)
            async for entry in self.revocations.read(subject, start)
        ]
        return {revocation.grant_id: revocation for revocation in found}

    async def revocation_over(self, record: DecisionRecord) -> Revocation | None:
        """That of the first of its ancestors to have one, or else its own."""
        earlier = record.requester if record.skill else record.provider
        providers = [earlier] * len(record.ancestors) + [record.provider]
        subjects = (
            revocations_of(grant.holder, provider, _span(grant.lifetime), grant.grant_id)
            for grant, provider in zip(record.lineage, providers, strict=True)
        )
        entries = await asyncio.gather(*map(self.revocations.latest, subjects))
        return next(map(as_revocation, filter(None, entries)), None)

    async def revoke(
        self, records: Iterable[DecisionRecord], cause: Cause, reason: str, detail: str = ""
    ) -> list[Revocation]:
        """Returns the revocations that are new. A grant keeps its first."""
        turns = asyncio.Semaphore(_WRITES_AT_ONCE)

        async def revoke_one(record: DecisionRecord) -> Revocation | None:
            async with turns:
                revocation = Revocation(
                    grant_id=record.id,
                    requester=record.requester,
                    provider=record.provider,
                    expires_at=record.expires_at or 0,
                    time=now_millis(),
                    cause=cause,
                    reason=reason,
                    detail=detail,
                )
                span = _span(record.lifetime)
                subject = revocations_of(record.requester, record.provider, span, record.id)
                return revocation if await self._append_first(subject, revocation) else None

        return list(filter(None, await asyncio.gather(*map(revoke_one, records))))

    async def notify(self, notice: Notice, change: str) -> None:
        """Once for each change, however often it is swept."""
        subject = notices_of(notice.requester, notice.provider)
        await self._store.append(subject, encode(notice), f"{change}.{notice.requester}")

    async def _append_first(self, subject: str, revocation: Revocation) -> bool:
        headers = {Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: "0"}
        with self._store.reaching():
            try:
                await self._store.jetstream.publish(subject, encode(revocation), headers=headers)
            except BadRequestError as error:
                if error.err_code != _WRONG_LAST_SEQUENCE:
                    raise
                return False
        return True

    async def _start(self, log: Log, span: int) -> int:
        """An earlier start is only slower, so one is kept for a minute."""
        known_until, start = self._starts.get((log, span), (0, 0))
        if time.monotonic() >= known_until:
            start = await log.last_before(time.time() - span - _CLOCK_MARGIN)
            self._starts[log, span] = time.monotonic() + 60, start
        return start

    async def _unfiled(
        self, after: int, at: float
    ) -> AsyncGenerator[tuple[int, DecisionRecord], None]:
        """The live grants from before the stream took subjects that name their parties."""
        is_from_the_start = after <= self._unfiled_are_over_until
        start = max(after, self._unfiled_are_over_until)
        async with aclosing(self.decisions.read(names.DECISION_SUBJECT, start)) as entries:
            async for entry in entries:
                if (record := self.sieve.read(entry)) and record.is_live(earlier_of_now(at)):
                    yield entry.sequence, record
                if record and record.is_live(int(time.time()) - _CLOCK_MARGIN):
                    is_from_the_start = False
                elif is_from_the_start:
                    self._unfiled_are_over_until = entry.sequence
