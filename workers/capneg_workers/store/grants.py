"""Live grants and their revocations, found by their parties. JetStream's subjects are the index.

Nothing here needs the archive. Before the archiver frees a live grant's record, it `carries` a copy
to a second stream of its partition. So a reader that looks in the decisions first, and among the
carried afterwards, misses none. Their subjects have no id, as NATS 2.9 tries a wildcard on every
subject.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Final

from cachetools import TTLCache
from nats.js import api
from nats.js.errors import BadRequestError

from capneg._clock import now_millis
from capneg_schemas.compact import CompactRecord, without_documents
from capneg_schemas.encoding import decode_stored, encode
from capneg_schemas.errors import Error, InvalidInput
from capneg_schemas.instances import address_of
from capneg_schemas.records import Cause, DecisionRecord, Notice, Revocation
from capneg_workers.store.documents import read_document_bytes
from capneg_workers.store.history import History
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import (
    GRANT_SUBJECT,
    GRANTS,
    NOTICE_SUBJECT,
    NOTICES,
    REVOCATION_SUBJECT,
    REVOCATIONS,
    SPANS,
    in_partition,
)
from capneg_workers.store.logs import Log
from capneg_workers.store.partitions import by_partition, place_of
from capneg_workers.store.records import ANY, DocumentLost, RecordReader, decisions_of, span_of
from capneg_workers.store.streams import StreamEntry, StreamReader, in_chunks

_CLOCK_MARGIN: Final = 120
_WRONG_LAST_SEQUENCE: Final = 10071
_WRITES_AT_ONCE: Final = 32
_START_SECONDS: Final = 60
_READS_AT_ONCE: Final = 32
_ARCHIVE_SECONDS: Final = 0.5


def revocations_of(requester: str, provider: str, span: int | str = ANY, grant: str = ANY) -> str:
    return f"{REVOCATION_SUBJECT}.{span}.{requester}.{provider}.{grant}"


def _carried_of(partition: int, requester: str, provider: str, kind: str) -> str:
    return f"{in_partition(GRANT_SUBJECT, partition)}.{kind}.{requester}.{provider}"


def as_it_was(carried: StreamEntry) -> StreamEntry:
    """A carried message is the record's position, a space, and its frame."""
    position, _, frame = carried.data.partition(b" ")
    return carried._replace(sequence=int(position[:16]) if position.isdigit() else 0, data=frame)


def may_be_honoured(expires_at: int | None, at: float) -> bool:
    """By a guard whose clock is behind, too."""
    return expires_at is not None and earlier_of_now(at) - _CLOCK_MARGIN < expires_at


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
        self.history = History(store)
        self.decoder = self.history.decoder
        self.revocations = StreamReader(store, REVOCATIONS)
        self.notices = StreamReader(store, NOTICES)
        self._carried: dict[int, StreamReader] = {}
        self._reader = RecordReader(lambda name, _: read_document_bytes(store, name), self.decoder)
        self._starts: TTLCache[tuple[StreamReader, int, int, int], int] = TTLCache(
            math.inf, _START_SECONDS
        )

    def carried(self, partition: int) -> StreamReader:
        reader = StreamReader(self._store, in_partition(GRANTS, partition))
        return self._carried.setdefault(partition, reader)

    async def ends(self) -> list[int]:
        """The position of the newest decision, in each partition."""
        return [(await log.in_stream()).stop - 1 for log in await self.history.logs()]

    async def live_grants(
        self,
        requester: str = ANY,
        provider: str = ANY,
        kind: str = ANY,
        *,
        after: Sequence[int] = (),
        at: float = math.inf,
        only: str = "",
    ) -> AsyncGenerator[tuple[int, DecisionRecord], None]:
        """Each grant that has not expired, revoked or not, with its position. In no set order, and
        maybe twice if it was carried. `after` has positions, at most one in each partition.
        `only` is an id.

        Expiry is judged by this process's clock, or at `at` if that is earlier. The sweeper passes
        NATS's time, so that a worker whose clock is ahead misses no live grant.
        """

        async def live(entry: StreamEntry) -> DecisionRecord | None:
            return await self._live(entry, at) if only.encode() in entry.data else None

        entries = self._entries((requester, provider, kind), by_partition(after), at)
        async with aclosing(in_chunks(entries, _READS_AT_ONCE)) as chunks:
            async for chunk in chunks:
                records = await asyncio.gather(*map(live, chunk))
                for entry, record in zip(chunk, records, strict=True):
                    if record and only in ("", record.id):
                        yield entry.sequence, record

    async def holders(
        self,
        provider: str,
        after: Sequence[int],
        most: int,
        is_live: Callable[[str, str], Awaitable[object]],
    ) -> set[str]:
        """The addresses that hold its unexpired grants, revoked or not. `after` is as for
        `live_grants`. `is_live` judges instances, or those that are gone would crowd others out."""
        judged: set[str] = set()
        found: set[str] = set()
        subjects: set[str] = set()
        entries = self._entries((ANY, provider, ANY), by_partition(after), math.inf)
        async with aclosing(entries):
            async for entry in entries:
                # A subject names the agent, so one live grant on it is enough, but for instances.
                is_known = entry.subject in subjects and b'"instance"' not in entry.data
                signed = None if is_known else self.decoder.read(entry)
                if not (signed and may_be_honoured(signed.expires_at, math.inf)):
                    continue
                if not signed.instance:
                    subjects.add(entry.subject)
                    found.add(signed.requester)
                elif (address := address_of(signed.requester, signed.instance)) not in judged:
                    judged.add(address)
                    if await is_live(signed.requester, signed.instance):
                        found.add(address)
                if len(found) == most:
                    break
        return found

    async def grant_at(self, position: int) -> DecisionRecord | None:
        """The record there, expired or not, unless it has left the decisions."""
        logs, (partition, sequence) = await self.history.logs(), place_of(position)
        is_there = 0 <= partition < len(logs) and sequence
        entry = await logs[partition].stream.at(sequence) if is_there else None
        return await self._live(entry, 0) if entry else None

    async def find_grant(
        self, grant_id: str, *where: tuple[str, str] | tuple[str, str, str]
    ) -> DecisionRecord | None:
        """A live grant, whose parties the caller must check. If the id does not lead to it, each
        of `where` has arguments for `live_grants` to search with."""
        if not grant_id.isalnum():
            return None
        entry = await self.history.find_by_time(grant_id)
        # Only a short cut, as the search below covers the carried.
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(_ARCHIVE_SECONDS):
                entry = entry or await self.history.find_archived(grant_id)
        if entry:
            return await self._live(entry, math.inf)
        for arguments in where:
            async with aclosing(self.live_grants(*arguments, only=grant_id)) as grants:
                async for _, record in grants:
                    return record
        return None

    async def carry(self, partition: int, entries: Iterable[StreamEntry], at: float) -> None:
        """Keep these decisions at hand, and on disk, for as long as their grants may be live."""
        turns = asyncio.Semaphore(_WRITES_AT_ONCE)

        async def carry_one(entry: StreamEntry) -> None:
            signed = self.decoder.read(entry)
            if signed and may_be_honoured(signed.expires_at, at):
                kind = entry.subject.rsplit(".", 4)[1]
                subject = _carried_of(partition, signed.requester, signed.provider, kind)
                data = b"%d %s" % (entry.sequence, entry.data)
                async with turns:
                    await self._store.append(subject, data, signed.id)

        await asyncio.gather(*map(carry_one, entries))
        await self._store.sync(in_partition(GRANTS, partition))

    async def read_carried(
        self, partition: int, requester: str = ANY, provider: str = ANY, kind: str = ANY
    ) -> AsyncGenerator[StreamEntry, None]:
        """The archiver writes a live one again at the end before it purges the stream's start. So
        after a purge the read goes on."""
        stream, subject = self.carried(partition), _carried_of(partition, requester, provider, kind)
        after, first = 0, None
        while first != (first := (await stream.extent()).start):
            async with aclosing(stream.read(subject, after)) as entries:
                async for entry in entries:
                    yield as_it_was(entry)
                    after = entry.sequence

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

    async def revoked_since(self, requester: str, provider: str, since: float) -> list[Revocation]:
        """Oldest first, also of grants that have expired. `since` is in Unix seconds."""
        start = await self.revocations.last_before(since)
        entries = self.revocations.read(revocations_of(requester, provider), start)
        return [as_revocation(entry) async for entry in entries]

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
        """`append_revocations`, and then `sync`."""
        if not (records := list(records)):
            return []
        revocations = await self.append_revocations(records, cause, reason, detail)
        await self.sync()
        return revocations

    async def sync(self, seconds: float = 0) -> None:
        """Wait until the revocations are on disk. That is needed for one that was there already
        too, as its first writer may have died before this. `seconds` is as for `Store.sync`."""
        await self._store.sync(REVOCATIONS, seconds=seconds)

    async def append_revocations(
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
                    instance=record.instance,
                )
                span = span_of(record.lifetime)
                subject = revocations_of(record.requester, record.provider, span, record.id)
                return revocation if await self._append_first(subject, revocation) else None

        return list(filter(None, await asyncio.gather(*map(revoke_one, records))))

    async def notify(self, notice: Notice, change: str) -> None:
        """Store the notice once for each `change`, however often that is swept."""
        subject = notices_of(notice.requester, notice.provider)
        await self._store.append(subject, encode(notice), f"{change}.{notice.requester}")

    async def _entries(
        self, wanted: tuple[str, str, str], after: dict[int, int], at: float
    ) -> AsyncGenerator[StreamEntry, None]:
        for partition, log in enumerate(await self.history.logs()):
            floor = after.get(partition, 0)
            async with aclosing(self._in_stream(log, wanted, floor, at)) as entries:
                async for entry in entries:
                    yield log.placed(entry)
            if moved := range(log.origin + floor + 1, (await log.in_stream()).start):
                async with aclosing(self.read_carried(partition, *wanted)) as entries:
                    async for entry in entries:
                        if entry.sequence in moved:
                            yield entry

    async def _in_stream(
        self, log: Log, wanted: tuple[str, str, str], after: int, at: float
    ) -> AsyncGenerator[StreamEntry, None]:
        stream, partition = log.stream, log.partition
        earliest = max(after, await self._start(stream, SPANS[-1], at))
        # Usually there is no such grant in any span, which one look-up shows.
        any_span = decisions_of(*wanted, partition=partition)
        for span in SPANS if await stream.first(1, any_span, earliest) else ():
            start = max(after, await self._start(stream, span, at))
            subject = decisions_of(*wanted, span, partition=partition)
            async with aclosing(stream.read(subject, start)) as entries:
                async for entry in entries:
                    yield entry

    async def _live(self, entry: StreamEntry, at: float) -> DecisionRecord | None:
        signed = self.decoder.read(entry)
        if not (signed and signed.is_live(earlier_of_now(at))):
            return None
        if not isinstance(signed, CompactRecord):
            return signed
        try:
            return await self._reader.whole(signed)
        except DocumentLost:
            return without_documents(signed)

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

    async def _start(self, log: StreamReader, span: int, at: float = math.inf) -> int:
        """The sequence before the span's oldest entry that can matter. Only callers that ask about
        the same minute share one: a later one would hide grants, and an earlier slow a sweep."""
        now = earlier_of_now(at)
        key = log, span, self._store.epoch, now // _START_SECONDS
        if (found := self._starts.get(key)) is None:
            found = self._starts[key] = await log.last_before(now - span - _CLOCK_MARGIN)
        return found
