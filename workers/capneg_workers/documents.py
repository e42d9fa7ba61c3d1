"""Read the documents that arrive in messages, each once."""

import re
from functools import partial
from typing import Any, Final, TypeVar

from msgspec import Raw

from capneg_schemas.canonical import Canonical, read_document
from capneg_schemas.documents import Descriptor, Request, check_author
from capneg_workers.costs import Costs
from capneg_workers.memo import Memo

_CAPACITY: Final = 1 << 20
_LIGHT_BYTES: Final = 2048
_BRACES: Final = re.compile(rb'\{[^"}]|\\')

_Document = TypeVar("_Document", Descriptor, Request)


class DocumentReader:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._known: Memo[tuple[type, bytes], Canonical[Any]] = Memo(_CAPACITY)

    async def read(
        self, raw: Raw, kind: type[_Document], author: str, sender: str | None = None
    ) -> Canonical[_Document]:
        """`sender` is for a document that is not its author's own work."""
        data, source = bytes(raw), kind.__name__.lower()
        document: Canonical[_Document]
        if known := self._known.get((kind, data)):
            document = known
        else:
            read = partial(read_document, data, kind, source)
            # A large one in a thread, so that it does not hold up other agents. So too one with
            # braces, which stand for more than their text.
            is_light = len(data) <= _LIGHT_BYTES and not _BRACES.search(data)
            costs, payer = self._costs, sender or author
            document = costs.here(payer, read) if is_light else await costs.in_thread(payer, read)
            self._known.put((kind, data), document, 512 + len(data))
        check_author(document.value, author)
        return document
