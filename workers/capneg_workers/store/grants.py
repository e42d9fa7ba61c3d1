"""Live grants and their revocations, found by their parties. JetStream's subjects are the index."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from typing import Final

from cachetools import TTLCache
from nats.js import api
from nats.js.errors import BadRequestError

from capneg._clock import now_millis
from capneg_schemas.encoding import decode_stored, encode
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import Cause, DecisionRecord, Notice, Revocation
from capneg_workers.store.audit import ANY, SPANS, RecordDecoder, decisions_of, span_of
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import (
    DECISIONS,
    NOTICE_SUBJECT,
    NOTICES,
    REVOCATION_SUBJECT,
    REVOCATIONS,
)
from capneg_workers.store.streams import StreamEntry, StreamReader

_CLOCK_MARGIN: Final = 120
_WRONG_LAST_SEQUENCE: Final = 10071
_WRITES_AT_ONCE: Final = 32
_START_SECONDS: Final = 60


def revocations_of(requester: str, provider: str, span: int | str = ANY, grant: str = ANY) -> str:
    return f"{REVOCATION_SUBJECT}.{span}.{requester}.{provider}.{grant}"


def notices_of(requester: str, provider: str) -> str:
    return f"{NOTICE_SUBJECT}.{requester}.{provider}"


def names_a_grant(subject: str) -> bool:
    """Whether a subject of the revocations names a grant. Only those that do are ever read."""
    return subject.count(".") == revocations_of(ANY, ANY).count(".")


def as_revocation(entry: StreamEntry) -> Revocation:
    """Any message on a grant's subject revokes it. The subject takes only one message, so skipping
    an unreadable one would leave a grant that nobody can revoke."""
    *_, span, requester, provider, grant_id = entry.subject.split(".")
    with suppress(InvalidInput):
        found = decode_stored(entry.data, Revocation, "a revocation")
        if (found.requester, found.provider, found.grant_id) == (requester, provider, grant_id):
            return found
    longest = next((each for each in SPANS if str(each) == span), SPANS[-1])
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


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.decisions = StreamReader(store, DECISIONS)
        self.revocations = StreamReader(store, REVOCATIONS)
        self.notices = StreamReader(store, NOTICES)
        self.decoder = RecordDecoder()
        self._starts: TTLCache[tuple[StreamReader, int], int] = TTLCache(
            2 * len(SPANS), _START_SECONDS
        )

    async def live_grants(
        self,
        requester: str = ANY,
        provider: str = ANY,
        kind: str = ANY,
        *,
        after: int = 0,
        at: float = math.inf,
    ) -> AsyncGenerator[tuple[int, DecisionRecord], None]:
        """Each grant that has not expired, revoked or not, with its sequence. In no set order.

        Expiry is judged by this process's clock, or at `at` if that is earlier. The sweeper passes
        NATS's time, so that a worker whose clock is ahead misses no live grant.
        """
        earliest = max(after, await self._start(self.decisions, SPANS[-1]))
        # Usually there is no such grant in any span, which one look-up shows.
        any_span = decisions_of(requester, provider, kind)
        for span in SPANS if await self.decisions.first(1, any_span, earliest) else ():
            start = max(after, await self._start(self.decisions, span))
            subject = decisions_of(requester, provider, kind, span)
            async with aclosing(self.decisions.read(subject, start)) as entries:
                async for entry in entries:
                    if (record := self.decoder.read(entry)) and record.is_live(earlier_of_now(at)):
                        yield entry.sequence, record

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
            for span in SPANS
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
        """The revocation of its oldest revoked ancestor, or else its own."""
        earlier = record.requester if record.skill else record.provider
        providers = [earlier] * len(record.ancestors) + [record.provider]
        subjects = (
            revocations_of(grant.holder, provider, span_of(grant.lifetime), grant.grant_id)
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
                span = span_of(record.lifetime)
                subject = revocations_of(record.requester, record.provider, span, record.id)
                return revocation if await self._append_first(subject, revocation) else None

        revocations = await asyncio.gather(*map(revoke_one, records))
        if revocations:
            # Also for one that was there already, whose first writer may have died before this.
            await self._store.sync(REVOCATIONS)
        return list(filter(None, revocations))

    async def notify(self, notice: Notice, change: str) -> None:
        """Store the notice once for each `change`, however often that is swept."""
        subject = notices_of(notice.requester, notice.provider)
        await self._store.append(subject, encode(notice), f"{change}.{notice.requester}")

    async def _append_first(self, subject: str, revocation: Revocation) -> bool:
        headers = {api.Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: "0"}
        with self._store.reaching():
            try:
                await self._store.jetstream.publish(subject, encode(revocation), headers=headers)
            except BadRequestError as error:
                if error.err_code != _WRONG_LAST_SEQUENCE:
                    raise
                return False
        return True

    async def _start(self, log: StreamReader, span: int) -> int:
        """The sequence before the span's oldest entry that can matter. A stale one is harmless."""
        if (start := self._starts.get((log, span))) is None:
            start = await log.last_before(time.time() - span - _CLOCK_MARGIN)
            self._starts[log, span] = start
        return start
