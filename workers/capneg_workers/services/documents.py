"""Parse the documents in agents' messages, and limit the CPU time that an agent can cost."""

import asyncio
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Final, TypeVar

from msgspec import Raw

from capneg._readers import read_document
from capneg._token_bucket import TokenBucket
from capneg_schemas.documents import Descriptor, Request, check_author
from capneg_schemas.encoding import Canonical
from capneg_schemas.errors import Unavailable
from capneg_schemas.memo import Memo

_FREE_SECONDS: Final = 0.005
"""This much of each piece of work is not charged, as the rate limits already cover it."""
_SHARE_OF_A_WORKER: Final = 0.25
_BURST_SECONDS: Final = 10

_CACHE_BYTES: Final = 8 << 20
_LIGHT_BYTES: Final = 4096
_BRACES: Final = re.compile(rb'\{[^"}]')

T = TypeVar("T")
_Document = TypeVar("_Document", Descriptor, Request)


class CpuQuota:
    """Over time, one agent's documents and decisions get at most a quarter of a worker."""

    def __init__(self) -> None:
        self._buckets: dict[str, TokenBucket] = {}
        """Only of those that were ever charged, which few are."""

    def run(self, agent: str, work: Callable[[], T]) -> T:
        """Charge the agent for `work`. Raises Unavailable if it has used up its quota."""
        if (bucket := self._buckets.get(agent)) and (wait := bucket.wait(0)):
            message = f"{agent} makes more costly requests than a worker has time for"
            raise Unavailable(message, code="rate_limited", retry_after=wait)
        began = time.thread_time()
        try:
            return work()
        finally:
            if (extra := time.thread_time() - began - _FREE_SECONDS) > 0:
                full = TokenBucket(_SHARE_OF_A_WORKER, _BURST_SECONDS)
                self._buckets.setdefault(agent, full).spend(extra)

    async def run_in_thread(self, agent: str, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(self.run, agent, work)


class DocumentReader:
    def __init__(self, quota: CpuQuota) -> None:
        self._quota = quota
        self._parsed: Memo[tuple[type, bytes], Canonical[Any]] = Memo(_CACHE_BYTES)

    async def read(
        self, raw: Raw, kind: type[_Document], author: str, sender: str | None = None
    ) -> Canonical[_Document]:
        """The document must name `author`. The CPU time is charged to `sender`, if one is given."""
        data = bytes(raw)
        key = kind, data
        if (document := self._parsed.get(key)) is None:
            parse, payer = (
                partial(read_document, data, kind, kind.__name__.lower()),
                sender or author,
            )
            if _is_light(data):
                document = self._quota.run(payer, parse)
            else:
                document = await self._quota.run_in_thread(payer, parse)
            self._parsed.keep(key, document, len(data) + 4 * document_size(document))
        check_author(document.value, author)
        return document


def _is_light(data: bytes) -> bool:
    """A large document would hold up other agents, and braces can expand a small one."""
    # Escapes, and encodings other than UTF-8, could hide a brace.
    if len(data) > _LIGHT_BYTES or b"\\" in data or b"\0" in data:
        return False
    if not _BRACES.search(data):
        return True
    texts = data.split(b'"')[1::2]
    # Each comma at most doubles the patterns that a text stands for.
    return sum(len(each) << each.count(b",") for each in texts if b"{" in each) <= _LIGHT_BYTES


def document_size(document: Canonical[Any]) -> int:
    """In bytes, for caches."""
    return 512 + len(document.json)
