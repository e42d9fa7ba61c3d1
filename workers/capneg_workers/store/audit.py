"""Write the audit: one signed record for each decision.

Workers write concurrently and share no lock, so the records form a graph rather than one chain.
Each record names, by position and digest, the oldest of its writer's records in the same partition
that none names yet.
"""

import asyncio
import secrets
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, Final, NamedTuple

from msgspec.structs import replace
from nats.js.errors import APIError

from capneg_schemas.compact import MOST_LINKS, linked, split
from capneg_schemas.encoding import Canonical, digest
from capneg_schemas.errors import Unavailable
from capneg_schemas.records import DecisionRecord, DocumentKind, Link
from capneg_workers.store.accounts import Account, Charge, Refund, free_of_charge
from capneg_workers.store.appends import Ack
from capneg_workers.store.capacity import AuditCapacity, AuditFull, CapacityCheck
from capneg_workers.store.documents import DocumentWriter
from capneg_workers.store.history import History
from capneg_workers.store.jetstream import Store
from capneg_workers.store.keys import Keyring
from capneg_workers.store.layout import DECISIONS, in_partition
from capneg_workers.store.partitions import position_of
from capneg_workers.store.records import sender_of, subject_of
from capneg_workers.store.registry import Registry

_STORE_FAILED: Final = 10077
"""JetStream's error code for a message that a stream could not take, as when it is at a limit."""
_MESSAGE_OVERHEAD: Final = 512
"""At least the bytes that a stream adds for a record's subject and headers."""
_COMPRESSION: Final = 3
"""Of records in the archive. They hold digests and names, so their senders cannot change it."""


class Input(NamedTuple):
    """A document that a record names, and whose quota it counts against."""

    kind: DocumentKind
    document: Canonical[Any]
    payer: Account | None


class Appended(NamedTuple):
    position: int
    record: DecisionRecord
    """For a repeat, this is the record that the first attempt stored."""
    is_repeat: bool


class _Chain:
    """One writer's acknowledged records in one partition."""

    def __init__(self) -> None:
        self.unnamed: deque[Link] = deque()
        self.latest: tuple[Link, ...] = ()


class AuditWriter:
    def __init__(self, store: Store, keyring: Keyring, charge: Charge = free_of_charge) -> None:
        self._store = store
        self._keyring = keyring
        self._charge = charge
        self._name = secrets.token_hex(6)
        self._registry = Registry(store)
        self._history = History(store)
        self._documents = DocumentWriter(store, charge)
        self._capacity = CapacityCheck(store)
        self._chains: defaultdict[int, _Chain] = defaultdict(_Chain)
        self._epoch = 0

    async def keep(
        self, kind: DocumentKind, document: Canonical[Any], payer: Account | None
    ) -> None:
        """Store a document under its digest, so that others need only name it."""
        self._enter((await self._registry.epochs()).current)
        await self._keep_all([Input(kind, document, payer)])

    async def append(self, record: DecisionRecord, inputs: Iterable[Input] = ()) -> Appended:
        """Sign the record, and wait until JetStream has it and all the documents that it names.

        An id is stored only once.
        """
        self._enter(record.digests.epoch)
        partition = await self._history.partitioning.partition_for(record.id)
        await self._capacity.check(in_partition(DECISIONS, partition), record.lifetime)
        await (await self._history.logs())[partition].check_is_past_archive(self._epoch)
        is_grant = record.grant_id is not None
        payer = Account(sender_of(record), "grants" if is_grant else "refusals", is_grant)
        await self._keep_all(list(inputs))
        record = await self._with_stored_offer(record)
        compact, parts = split(replace(record, writer=self._name))
        await self._keep_all([Input(*part, payer) for part in parts])

        key = self._keyring.by_kid(record.kid) or self._keyring.signer()
        chain = self._chains[partition]
        taken = [chain.unnamed.popleft() for _ in range(min(MOST_LINKS, len(chain.unnamed)))]
        refund: Refund | None = None
        try:
            frame = key.frame("record", linked(compact, tuple(taken) or chain.latest))
            refund = await self._charge(payer, len(frame), len(frame) // _COMPRESSION)
            ack = await self._publish(record, partition, frame)
            position = position_of(partition, ack.seq)
            if not ack.duplicate:
                chain.latest = (Link(position, digest(frame), record.time),)
                taken, refund = [*chain.latest], None
                return Appended(position, record, is_repeat=False)
        finally:
            # Either the new record, or those that it was to name and now does not.
            chain.unnamed += taken
            if refund is not None:
                refund()
        return Appended(position, await self._first(position, record.id), is_repeat=True)

    def _enter(self, epoch: int) -> None:
        """What was written in an earlier epoch may be lost."""
        if epoch > self._epoch:
            self._epoch = epoch
            self._chains.clear()
            self._documents.forget_all()

    async def _with_stored_offer(self, record: DecisionRecord) -> DecisionRecord:
        """A roster may name a descriptor that found no room. It then offers nothing."""
        known, documents = record.circumstances, self._documents
        for name in known.offered if known else ():
            is_stored = documents.is_fresh(name) or await documents.rewrite(name)
            if known and not is_stored and record.digests.descriptor is None:
                return replace(record, circumstances=replace(known, offered=()))
        return record

    async def _keep_all(self, inputs: list[Input]) -> None:
        is_fresh = self._documents.is_fresh
        due = {each.document.digest: each for each in inputs if not is_fresh(each.document.digest)}
        if due:
            await asyncio.gather(*(self._documents.write(*each) for each in due.values()))

    async def _publish(self, record: DecisionRecord, partition: int, frame: bytes) -> Ack:
        try:
            return await self._store.append(subject_of(record, partition), frame, record.id)
        except Unavailable as error:
            if isinstance(cause := error.__cause__, APIError) and cause.err_code == _STORE_FAILED:
                capacity = await AuditCapacity.of(self._store, in_partition(DECISIONS, partition))
                if capacity.fill(len(frame) + _MESSAGE_OVERHEAD) >= 1:
                    raise AuditFull(str(cause.description)) from error
            raise

    async def _first(self, position: int, record_id: str) -> DecisionRecord:
        entry = await self._history.at(position)
        if entry and any(key.has_signed("record", entry.data) for key in self._keyring.public):
            first = await self._history.reader.read(entry)
            if first and first.id == record_id:
                return first
        message = f"the audit has no sound record of {record_id} at {position}"
        raise Unavailable(message, code="store_unavailable")
