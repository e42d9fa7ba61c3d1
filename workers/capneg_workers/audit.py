"""The audit stream: one signed record for each decision, acknowledged before the reply.

Workers write at once and share no lock, so the records form a graph, not one chain. Each names,
by place and digest, the acknowledged records of its writer that no other record names yet.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, Final, Literal

from msgspec import Raw
from msgspec.structs import replace
from nats.js.errors import NotFoundError

from capneg_schemas.canonical import Canonical, digest
from capneg_schemas.errors import Unavailable
from capneg_schemas.records import DecisionRecord, Link, StoredDocument
from capneg_schemas.signing import PrivateKey, body_of
from capneg_schemas.stored import decode_stored
from capneg_workers.memo import Memo
from capneg_workers.store import DECISION_SUBJECT, DECISIONS, DOCUMENTS, Store

_REWRITE_SECONDS: Final = 3600
_READ_AHEAD: Final = 32


class AuditWriter:
    def __init__(self, store: Store, key: PrivateKey) -> None:
        self._store = store
        self._key = key
        self._name = secrets.token_hex(6)
        self._unnamed: list[Link] = []
        self._latest: tuple[Link, ...] = ()
        self._written: Memo[str, float] = Memo(50_000)

    async def keep(self, kind: Literal["descriptor", "policy"], document: Canonical[Any]) -> None:
        """Store a document under its digest, so that records need only name it."""
        now, written = time.time(), self._written.get(document.digest)
        if written is None or now - written > _REWRITE_SECONDS:
            stored = StoredDocument(kind, Raw(document.json))
            await self._store.put(DOCUMENTS, document.digest.replace(":", "."), stored)
            self._written.put(document.digest, now, 1)

    async def append(self, record: DecisionRecord) -> DecisionRecord | None:
        """None once the record is stored; or, if its id was stored before, that first record."""
        taken, self._unnamed = self._unnamed, []
        linked = replace(record, writer=self._name, after=tuple(taken) or self._latest)
        frame = self._key.frame("record", linked)
        try:
            self._store.bus.check_size(frame, "the decision's audit record")
            with self._store.reaching():
                ack = await self._store.jetstream.publish(
                    DECISION_SUBJECT, frame, headers={"Nats-Msg-Id": record.id}
                )
            if not ack.duplicate:
                self._latest = (Link(ack.seq, digest(frame)),)
                taken = [*self._latest]
                return None
        finally:
            self._unnamed += taken
        return await self._first(ack.seq, record.id)

    async def _first(self, sequence: int, record_id: str) -> DecisionRecord:
        frame = await _frame_at(self._store, sequence)
        if frame and self._key.public.has_signed("record", frame):
            first = _decode(frame, sequence)
            if first.id == record_id:
                return first
        message = f"the audit has no sound record of {record_id} at {sequence}"
        raise Unavailable(message, code="store_unavailable")


async def read_records(
    store: Store, *, newest_first: bool = False
) -> AsyncIterator[tuple[int, DecisionRecord]]:
    """Each record that the stream holds now, with its place."""
    with store.reaching():
        state = (await store.jetstream.stream_info(DECISIONS)).state
    places = range(max(1, state.first_seq), state.last_seq + 1)[:: -1 if newest_first else 1]
    for start in range(0, len(places), _READ_AHEAD):
        batch = places[start : start + _READ_AHEAD]
        frames = await asyncio.gather(*(_frame_at(store, place) for place in batch))
        for place, frame in zip(batch, frames, strict=True):
            if frame is not None:
                yield place, _decode(frame, place)


async def _frame_at(store: Store, sequence: int) -> bytes | None:
    with store.reaching():
        try:
            return (await store.jetstream.get_msg(DECISIONS, sequence)).data
        except NotFoundError:
            return None


def _decode(frame: bytes, sequence: int) -> DecisionRecord:
    return decode_stored(body_of(frame), DecisionRecord, f"audit record {sequence}")
