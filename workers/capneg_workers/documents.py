"""Read the documents that arrive in messages, each once."""

import asyncio
from typing import Any, Final, TypeVar

from msgspec import Raw

from capneg_schemas.canonical import Canonical, read_document
from capneg_schemas.documents import Descriptor, Request, check_author
from capneg_workers.memo import Memo

_CAPACITY: Final = 4 << 20

_Document = TypeVar("_Document", Descriptor, Request)


class DocumentReader:
    def __init__(self) -> None:
        self._known: Memo[tuple[type, bytes], Canonical[Any]] = Memo(_CAPACITY)

    async def read(self, raw: Raw, kind: type[_Document], sender: str) -> Canonical[_Document]:
        data, source = bytes(raw), kind.__name__.lower()
        document: Canonical[_Document]
        if known := self._known.get((kind, data)):
            document = known
        else:
            # In a thread, so that a large document does not hold up other agents.
            document = await asyncio.to_thread(lambda: read_document(data, kind, source))
            self._known.put((kind, data), document, 512 + len(data))
        check_author(document.value, sender)
        return document
