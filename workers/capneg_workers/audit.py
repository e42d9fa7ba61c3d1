"""The audit stream: one signed record for each decision, acknowledged before the reply.

Workers write at once and share no lock, so the records form a graph, not one chain. Each names,
by place and digest, the acknowledged records of its writer that no other record names yet.
"""

import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, Final, Literal, NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from capneg_schemas.canonical import Canonical, digest
from capneg_schemas.errors import Unavailable
from capneg_schemas.records import DecisionRecord, Link, StoredDocument
from capneg_workers.keyring import Keyring
from capneg_workers.leases import Leases
from capneg_workers.ledger import Sieve, as_record, subject_of
from capneg_workers.log import Log
from capneg_workers.memo import Memo
from capneg_workers.room import Room, full
from capneg_workers.store import DECISION_SUBJECT, DECISIONS, DOCUMENTS, Store, document_key

_REWRITE_SECONDS: Final = 3600
_OVER_A_LIMIT: Final = ("maximum bytes exceeded", "maximum messages exceeded")


class Sealed(NamedTuple):
    record: DecisionRecord
    frame: bytes
    after: tuple[Link, ...]


class AuditWriter:
    def __init__(self, store: Store, keyring: Keyring) -> None:
        self._store = store
        self._keyring = keyring
        self._name = secrets.token_hex(6)
        self._unnamed: dict[Link, bool] = {}
        self._latest: tuple[Link, ...] = ()
        self._written: Memo[str, float] = Memo(50_000)
        self._room = Leases(lambda _: Room.of(store))

    async def keep(self, kind: Literal["descriptor", "policy"], document: Canonical[Any]) -> None:
        """Store a document under its digest, so that records need only name it."""
        now, written = time.time(), self._written.get(document.digest)
        if written is None or now - written > _REWRITE_SECONDS:
            stored = StoredDocument(kind, Raw(document.json))
            await self._store.put(DOCUMENTS, document_key(document.digest), stored)
            self._written.put(document.digest, now, 1)

    def seal(self, record: DecisionRecord) -> Sealed:
        """It has no effect until it is appended."""
        after = tuple(self._unnamed) or self._latest
        key = self._keyring.by_kid(record.kid) or self._keyring.signer()
        return Sealed(
            record, key.frame("record", replace(record, writer=self._name, after=after)), after
        )

    async def append(
        self, sealed: Sealed, meanwhile: Callable[[], object] | None = None
    ) -> tuple[int, DecisionRecord | None]:
        """Its place; and, if its id was stored before, that first record."""
        record, frame, after = sealed
        taken = [link for link in after if self._unnamed.pop(link, False)]
        subject = subject_of(record) if self._store.files_decisions else DECISION_SUBJECT
        try:
            (await self._room.get(DECISIONS)).check(record.lifetime)
            self._store.bus.check_size(frame, "the decision's audit record")
            ack = await self._store.append(subject, frame, record.id, meanwhile)
            if not ack.duplicate:
                self._latest = (Link(ack.seq, digest(frame), record.time),)
                taken = [*self._latest]
                return ack.seq, None
        except Unavailable as error:
            limit = next((words for words in _OVER_A_LIMIT if words in str(error)), None)
            if limit:
                raise full(limit) from error
            raise
        finally:
            self._unnamed |= dict.fromkeys(taken, True)
        return ack.seq, await self._first(ack.seq, record.id)

    async def _first(self, sequence: int, record_id: str) -> DecisionRecord:
        entry = await Log(self._store, DECISIONS).at(sequence)
        if entry and any(key.has_signed("record", entry.data) for key in self._keyring.public):
            first = as_record(entry)
            if first.id == record_id:
                return first
        message = f"the audit has no sound record of {record_id} at {sequence}"
        raise Unavailable(message, code="store_unavailable")


async def read_records(
    store: Store, *, newest_first: bool = False, sieve: Sieve | None = None
) -> AsyncIterator[tuple[int, DecisionRecord]]:
    """Each record that the stream holds now, with its place."""
    log, sieve = Log(store, DECISIONS), sieve or Sieve()
    read = log.backwards if newest_first else log.within
    async with aclosing(read(await log.extent())) as entries:
        async for entry in entries:
            if record := sieve.read(entry):
                yield entry.sequence, record
