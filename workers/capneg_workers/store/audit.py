"""The audit: one signed record for each decision, and the calls that guards have reported.

Workers write concurrently and share no lock, so the records form a graph rather than one chain.
Each record names, by sequence and digest, those of its writer's records that none names yet.

A record's subject names its kind, its requester, its provider, and the shortest of a few spans
that its grant's lifetime fits in. So all live grants are found by reading each span only that far
back in time.
"""

import secrets
from bisect import bisect_left
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, Final, Literal, NamedTuple

import msgspec
from cachetools import TTLCache
from msgspec import Raw
from msgspec.structs import replace
from nats.js import api
from nats.js.errors import APIError

from capneg_schemas.encoding import UNREADABLE, Canonical, decode_stored, digest
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.grant import LONGEST_LIFE
from capneg_schemas.records import CallBatch, DecisionRecord, Link, StoredDocument
from capneg_schemas.signing import body_of
from capneg_schemas.wire import Report
from capneg_workers.store.jetstream import Store
from capneg_workers.store.keys import Keyring
from capneg_workers.store.layout import CALLS, DECISION_SUBJECT, DECISIONS, DOCUMENTS, document_key
from capneg_workers.store.streams import EntryDecoder, StreamEntry, StreamReader
from capneg_workers.store.ttl_cache import AsyncTTLCache

ANY: Final = "*"
SPANS: Final = (1200, 7200, 2 * 86400, LONGEST_LIFE)


RESERVE: Final = 64
"""1/RESERVE of the audit stays free. At the very cap, NATS 2.9 admits a record by its size without
its subject, and then drops the oldest to make room for the difference."""
FULL_AT: Final = 1 - 1 / RESERVE

_REWRITE_SECONDS: Final = 3600
_MOST_DOCUMENTS: Final = 50_000
_STORE_FAILED: Final = 10077
"""JetStream's error code for a message that a stream could not take, as when it is at a limit."""
_MESSAGE_OVERHEAD: Final = 512
"""At least the bytes that a stream adds for a record's subject and headers."""


def span_of(lifetime: int) -> int:
    return SPANS[bisect_left(SPANS, lifetime, hi=len(SPANS) - 1)]


def decisions_of(requester: str, provider: str, kind: str = ANY, span: int | str = ANY) -> str:
    return f"{DECISION_SUBJECT}.{kind}.{span}.{requester}.{provider}"


def subject_of(record: DecisionRecord) -> str:
    """A refusal is filed under the agent that asked, even if it asked for a delegate."""
    if record.grant_id is None:
        return decisions_of(sender_of(record), record.provider, "refused", 0)
    kind = "exchanged" if record.skill else "delegated" if record.ancestors else "granted"
    return decisions_of(record.requester, record.provider, kind, span_of(record.lifetime))


def sender_of(record: DecisionRecord) -> str:
    return (
        record.ancestors[-1].holder if record.ancestors and not record.skill else record.requester
    )


def as_record(entry: StreamEntry) -> DecisionRecord:
    return decode_stored(body_of(entry.data), DecisionRecord, f"audit record {entry.sequence}")


class RecordDecoder(EntryDecoder[DecisionRecord]):
    def __init__(self) -> None:
        super().__init__(as_record, "the audit")


class AuditFull(Unavailable):
    """Agents get the code of any other failure of the store. The metrics tell it apart."""

    def __init__(self, detail: str) -> None:
        message = (
            f"the audit is full ({detail}), so nothing is granted; "
            "the operator makes room with `capneg audit retention`"
        )
        super().__init__(message, code="store_unavailable")


class AuditCapacity(NamedTuple):
    """The decision stream's use and limits. A limit of 0 is none."""

    records: int
    used: int
    size: int
    max_age: int
    max_records: int = 0

    @classmethod
    async def of(cls, store: Store) -> "AuditCapacity":
        with store.reaching():
            info = await store.jetstream.stream_info(DECISIONS)
        config, state = info.config, info.state
        size, most = max(0, config.max_bytes or 0), max(0, config.max_msgs or 0)
        return cls(state.messages, state.bytes, size, int(config.max_age or 0), most)

    @property
    def is_full(self) -> bool:
        return bool(self.size) and self.used >= self.size - self.size // RESERVE

    def fill(self, more_bytes: int = 0) -> float:
        """From 0 to 1, by whichever limit is nearer."""
        limits = (self.used + more_bytes, self.size), (self.records, self.max_records)
        return max((used / limit for used, limit in limits if limit), default=0.0)

    def check(self, lifetime: int) -> None:
        """Raise unless one more record fits, and would be kept for as long as its grant lasts."""
        if self.is_full:
            raise AuditFull(f"{self.used:,} of {self.size:,} bytes")
        if self.max_age and min(lifetime, LONGEST_LIFE) > self.max_age:
            message = (
                f"the audit keeps a record for {self.max_age} s, and the grant would last "
                f"{lifetime} s; ask for less, or have the operator run `capneg audit retention`"
            )
            raise Unavailable(message, code="store_unavailable")


class Appended(NamedTuple):
    sequence: int
    record: DecisionRecord
    """For a repeat, this is the record that the first attempt stored."""
    is_repeat: bool


Charge = Callable[[str, int], Awaitable[None]]
"""Counts bytes against an agent's quota, before they are stored. Raises Unavailable."""


async def _free_of_charge(agent: str, size: int) -> None:
    pass


class AuditWriter:
    def __init__(self, store: Store, keyring: Keyring, charge: Charge = _free_of_charge) -> None:
        self._charge = charge
        self._store = store
        self._keyring = keyring
        self._name = secrets.token_hex(6)
        self._unnamed: list[Link] = []
        """This writer's acknowledged records that no other record names yet."""
        self._latest: list[Link] = []
        self._stored_documents: TTLCache[str, bool] = TTLCache(_MOST_DOCUMENTS, _REWRITE_SECONDS)
        self._capacity = AsyncTTLCache(lambda _: AuditCapacity.of(store))

    async def keep(
        self, kind: Literal["descriptor", "policy"], document: Canonical[Any], payer: str | None
    ) -> None:
        """Store a document under its digest, so that records need only name it."""
        if document.digest not in self._stored_documents:
            if payer:
                await self._charge(payer, len(document.json))
            stored = StoredDocument(kind, Raw(document.json))
            await self._store.put(DOCUMENTS, document_key(document.digest), stored)
            self._stored_documents[document.digest] = True

    async def append(self, record: DecisionRecord) -> Appended:
        """Sign the record and wait until JetStream has it. An id is stored only once."""
        (await self._capacity.get(DECISIONS)).check(record.lifetime)
        key = self._keyring.by_kid(record.kid) or self._keyring.signer()
        unnamed, self._unnamed = self._unnamed, []
        try:
            linked = replace(record, writer=self._name, after=tuple(unnamed or self._latest))
            frame = key.frame("record", linked)
            await self._charge(sender_of(record), len(frame))
            ack = await self._publish(record, frame)
            if not ack.duplicate:
                unnamed = self._latest = [Link(ack.seq, digest(frame), record.time)]
                return Appended(ack.seq, record, is_repeat=False)
        finally:
            # Either the new record, or those that it was to name and now does not.
            self._unnamed += unnamed
        return Appended(ack.seq, await self._first(ack.seq, record.id), is_repeat=True)

    async def _publish(self, record: DecisionRecord, frame: bytes) -> api.PubAck:
        self._store.bus.check_size(frame, "the decision's audit record")
        try:
            return await self._store.append(subject_of(record), frame, record.id)
        except Unavailable as error:
            if isinstance(cause := error.__cause__, APIError) and cause.err_code == _STORE_FAILED:
                capacity = await AuditCapacity.of(self._store)
                if capacity.fill(len(frame) + _MESSAGE_OVERHEAD) >= 1:
                    raise AuditFull(str(cause.description)) from error
            raise

    async def _first(self, sequence: int, record_id: str) -> DecisionRecord:
        entry = await StreamReader(self._store, DECISIONS).at(sequence)
        if entry and any(key.has_signed("record", entry.data) for key in self._keyring.public):
            first = as_record(entry)
            if first.id == record_id:
                return first
        message = f"the audit has no sound record of {record_id} at {sequence}"
        raise Unavailable(message, code="store_unavailable")


async def read_records(
    store: Store, *, newest_first: bool = False, decoder: RecordDecoder | None = None
) -> AsyncIterator[tuple[int, DecisionRecord]]:
    """Each record that the stream holds now, with its sequence."""
    log, decoder = StreamReader(store, DECISIONS), decoder or RecordDecoder()
    read = log.backwards if newest_first else log.within
    async with aclosing(read(await log.extent())) as entries:
        async for entry in entries:
            if record := decoder.read(entry):
                yield entry.sequence, record


async def read_reports(store: Store) -> AsyncIterator[Report]:
    """What the guards have reported of their checks, oldest first."""
    decoder = EntryDecoder(_as_report, "the calls")
    async for entry in StreamReader(store, CALLS).read(">"):
        if report := decoder.read(entry):
            yield report


def _as_report(entry: StreamEntry) -> Report:
    source = f"the calls at {entry.sequence}"
    frame = decode_stored(entry.data, CallBatch, source).frame
    try:
        return msgspec.json.decode(body_of(frame.encode()), type=Report)
    except UNREADABLE as error:
        raise InvalidInput(str(error), source=source) from None
