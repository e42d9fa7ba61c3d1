"""Turn a stream's entries into decision records, of either stored format.

A record's subject names its kind, its requester, its provider, and the shortest of a few spans
that its grant's lifetime fits in. So all live grants are found by reading each span only that far
back in time.
"""

import asyncio
import contextlib
import logging
from bisect import bisect_left
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from operator import itemgetter
from typing import Any, Final, TypeVar

import msgspec
from cachetools import LRUCache

from capneg_schemas.compact import (
    CompactRecord,
    inputs_of,
    join,
    named_by_decision,
    named_by_lineage,
)
from capneg_schemas.encoding import UNREADABLE, decode_stored, digest, format_of
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import DecisionRecord
from capneg_schemas.signing import body_of
from capneg_workers.store.layout import DECISION_SUBJECT, SPANS, in_partition
from capneg_workers.store.streams import EntryDecoder, StreamEntry, in_chunks

ANY: Final = "*"

_CACHE_BYTES: Final = 1 << 20
"""Of JSON. A parsed document takes two to three times that."""
_MOST_NAMED: Final = 20_000
_AT_ONCE: Final = 32

_log = logging.getLogger("capneg.audit")

T = TypeVar("T")

SignedRecord = CompactRecord | DecisionRecord
"""What an entry itself holds. In format 1, that is the whole record."""
DocumentSource = Callable[[str, str], Awaitable[bytes | None]]
"""From a document's digest, and the id of a record that names it."""


def span_of(lifetime: int) -> int:
    return SPANS[bisect_left(SPANS, lifetime, hi=len(SPANS) - 1)]


def decisions_of(
    requester: str, provider: str, kind: str = ANY, span: int | str = ANY, *, partition: int = 0
) -> str:
    return f"{in_partition(DECISION_SUBJECT, partition)}.{kind}.{span}.{requester}.{provider}"


def subject_of(record: DecisionRecord, partition: int = 0) -> str:
    """A refusal is filed under the agent that asked, even if it asked for a delegate."""
    if record.grant_id is None:
        return decisions_of(sender_of(record), record.provider, "refused", 0, partition=partition)
    kind = "exchanged" if record.skill else "delegated" if record.ancestors else "granted"
    span = span_of(record.lifetime)
    return decisions_of(record.requester, record.provider, kind, span, partition=partition)


def sender_of(record: DecisionRecord) -> str:
    return (
        record.ancestors[-1].holder if record.ancestors and not record.skill else record.requester
    )


def signed_part(entry: StreamEntry) -> SignedRecord:
    body, source = body_of(entry.data), f"audit record {entry.sequence}"
    if format_of(body, source) == 1:
        return decode_stored(body, DecisionRecord, source)
    return decode_stored(body, CompactRecord, source, formats=(2,))


class RecordDecoder(EntryDecoder[SignedRecord]):
    def __init__(self) -> None:
        super().__init__(signed_part, "the audit")
        self.skipped_files: set[str] = set()

    def skip_file(self, damage: Exception) -> None:
        if str(damage) not in self.skipped_files:
            _log.warning("%s, so what it holds is skipped", damage)
            self.skipped_files.add(str(damage))


class DocumentLost(InvalidInput):
    """A record names a document that is gone or altered."""

    def __init__(self, name: str, how: str, *, is_altered: bool = False) -> None:
        super().__init__(f"its document {name} {how}", code="damaged")
        self.how = how
        self.is_altered = is_altered


class RecordReader:
    """Puts records together from their signed parts and their documents."""

    def __init__(self, source: DocumentSource, decoder: RecordDecoder | None = None) -> None:
        self.decoder = decoder or RecordDecoder()
        self._source = source
        self._parsed: LRUCache[tuple[str, type], tuple[Any, int]] = LRUCache(
            _CACHE_BYTES, itemgetter(1)
        )
        self._read: LRUCache[str, bytes] = LRUCache(_CACHE_BYTES, lambda data: 256 + len(data))
        self._named: LRUCache[str, set[str]] = LRUCache(_MOST_NAMED)
        self._loading: dict[str, asyncio.Future[bytes | None]] = {}

    async def document(self, name: str, record_id: str) -> bytes:
        """Raises DocumentLost."""
        if known := self._read.get(name):
            return known
        is_shared = (loading := self._loading.get(name)) is not None
        if loading is None:
            loading = self._loading[name] = asyncio.ensure_future(self._source(name, record_id))
            loading.add_done_callback(partial(self._note_loaded, name))
        try:
            data = await asyncio.shield(loading)
            if data is None and is_shared:
                # That was for another record, whose segment may be the one that is lost.
                data = await self._source(name, record_id)
        except InvalidInput as error:
            raise DocumentLost(name, error.problem) from None
        if data is None:
            raise DocumentLost(name, "is no longer stored")
        if digest(data) != name:
            raise DocumentLost(name, "has been altered", is_altered=True)
        with contextlib.suppress(ValueError):  # It is larger than the whole cache.
            self._read[name] = data
        return data

    async def whole(self, signed: SignedRecord) -> DecisionRecord:
        """Raises DocumentLost."""
        if isinstance(signed, DecisionRecord):
            return signed
        return await join(signed, partial(self._parse, signed.id))

    async def documents_of(self, signed: SignedRecord) -> set[str]:
        """The digests of all that it takes to read and replay the record, as far as is known."""
        if isinstance(signed, DecisionRecord):
            return inputs_of(signed.digests, signed.circumstances)
        found: set[str] = set()
        fetch = partial(self._parse, signed.id)
        for name, read in (signed.decision, named_by_decision), (signed.lineage, named_by_lineage):
            with contextlib.suppress(DocumentLost):
                if name:
                    named = self._named.get(name) or await read(name, fetch)
                    self._named[name] = named
                    found |= named
        return found

    async def read(self, entry: StreamEntry) -> DecisionRecord | None:
        """None for an entry that is no record or has lost a document. The decoder counts those."""
        try:
            return await self.whole(signed) if (signed := self.decoder.read(entry)) else None
        except DocumentLost as error:
            self.decoder.skip(entry.sequence, f"cannot be read: {error}")
            return None

    async def read_all(
        self, entries: AsyncGenerator[StreamEntry, None]
    ) -> AsyncGenerator[tuple[int, DecisionRecord], None]:
        """Like `read` for each, with its sequence."""
        async with contextlib.aclosing(in_chunks(entries, _AT_ONCE)) as chunks:
            async for chunk in chunks:
                records = await asyncio.gather(*map(self.read, chunk))
                for entry, record in zip(chunk, records, strict=True):
                    if record:
                        yield entry.sequence, record

    async def _parse(self, record_id: str, name: str, kind: type[T]) -> T:
        if (known := self._parsed.get((name, kind))) is None:
            data = await self.document(name, record_id)
            try:
                known = msgspec.json.decode(data, type=kind), 512 + len(data)
            except UNREADABLE as error:
                raise DocumentLost(name, f"is damaged: {error}") from None
            with contextlib.suppress(ValueError):  # It is larger than the whole cache.
                self._parsed[name, kind] = known
        value: T = known[0]
        return value

    def _note_loaded(self, name: str, loading: asyncio.Future[bytes | None]) -> None:
        del self._loading[name]
        if not loading.cancelled():
            loading.exception()  # Nobody may be left to await it.
