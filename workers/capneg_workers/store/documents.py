"""Documents in JetStream, each stored once under its digest."""

import time
from typing import Any, Final

from msgspec import Raw

from capneg_schemas.encoding import Canonical
from capneg_schemas.errors import Unavailable
from capneg_schemas.memo import Memo
from capneg_schemas.records import DocumentKind, StoredDocument
from capneg_workers.store.accounts import Account, Charge, archived_size
from capneg_workers.store.capacity import CapacityCheck
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import DOCUMENTS, document_key, stream_of

REWRITE_SECONDS: Final = 600
"""No record names a document that was last written longer ago. The archiver relies on that."""

_REMEMBERED_BYTES: Final = 4 << 20


async def read_document_bytes(store: Store, digest: str) -> bytes | None:
    stored, _ = await store.load(DOCUMENTS, document_key(digest), StoredDocument)
    return bytes(stored.document) if stored else None


class DocumentWriter:
    def __init__(self, store: Store, charge: Charge) -> None:
        self._store = store
        self._charge = charge
        self._capacity = CapacityCheck(store)
        # By the wall clock, like the archiver: the other one stops while the machine sleeps.
        self._written: Memo[str, float] = Memo(_REMEMBERED_BYTES)

    def is_fresh(self, digest: str) -> bool:
        return time.time() - self._written.get(digest, 0) < REWRITE_SECONDS

    def forget_all(self) -> None:
        self._written.clear()

    async def write(
        self, kind: DocumentKind, document: Canonical[Any], payer: Account | None
    ) -> None:
        data = document.json
        refund = await self._charge(payer, len(data), archived_size(data)) if payer else None
        try:
            await self._put(document.digest, StoredDocument(kind, Raw(data)))
        except Unavailable:
            if refund:
                refund()
            raise

    async def rewrite(self, digest: str) -> bool:
        """For a document that another worker has stored. False if none has."""
        stored, _ = await self._store.load(DOCUMENTS, document_key(digest), StoredDocument)
        if stored:
            await self._put(digest, stored)
        return stored is not None

    async def _put(self, digest: str, stored: StoredDocument) -> None:
        await self._capacity.check(stream_of(DOCUMENTS))
        await self._store.put(DOCUMENTS, document_key(digest), stored)
        self._written.keep(digest, time.time(), 0)
