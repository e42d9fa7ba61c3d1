"""Parse the documents in agents' messages, and limit the CPU time that an agent can cost."""

import asyncio
import contextlib
import re
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, Final, TypeVar

from cachetools import LRUCache
from msgspec import Raw

from capneg._readers import read_document
from capneg._token_bucket import TokenBucket
from capneg_schemas.documents import Descriptor, Request, check_author
from capneg_schemas.encoding import Canonical, digest
from capneg_schemas.errors import Unavailable

_FREE_SECONDS: Final = 0.005
"""This much of each piece of work is not charged, as the rate limits already cover it."""
_SHARE_OF_A_WORKER: Final = 0.25
_BURST_SECONDS: Final = 10

_CACHE_BYTES: Final = 1 << 20
_LIGHT_BYTES: Final = 2048
_BRACES: Final = re.compile(rb'\{[^"}]|\\')

T = TypeVar("T")
_Document = TypeVar("_Document", Descriptor, Request)


class CpuQuota:
    """Over time, one agent's documents and decisions get at most a quarter of a worker."""

    def __init__(self) -> None:
        self._buckets: defaultdict[str, TokenBucket] = defaultdict(
            lambda: TokenBucket(_SHARE_OF_A_WORKER, _BURST_SECONDS)
        )

    def run(self, agent: str, work: Callable[[], T]) -> T:
        """Charge the agent for `work`. Raises Unavailable if it has used up its quota."""
        if wait := self._buckets[agent].wait(0):
            message = f"{agent} makes more costly requests than a worker has time for"
            raise Unavailable(message, code="rate_limited", retry_after=wait)
        began = time.thread_time()
        try:
            return work()
        finally:
            if (extra := time.thread_time() - began - _FREE_SECONDS) > 0:
                self._buckets[agent].spend(extra)

    async def run_in_thread(self, agent: str, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(self.run, agent, work)


class DocumentReader:
    def __init__(self, quota: CpuQuota) -> None:
        self._quota = quota
        self._parsed: LRUCache[tuple[type, str], Canonical[Any]] = LRUCache(
            _CACHE_BYTES, document_size
        )

    async def read(
        self, raw: Raw, kind: type[_Document], author: str, sender: str | None = None
    ) -> Canonical[_Document]:
        """The document must name `author`. The CPU time is charged to `sender`, if one is given."""
        data = bytes(raw)
        key = kind, digest(data)
        if (document := self._parsed.get(key)) is None:
            parse, payer = (
                partial(read_document, data, kind, kind.__name__.lower()),
                sender or author,
            )
            # A large one would hold up other agents, and braces can expand a small one.
            if len(data) > _LIGHT_BYTES or _BRACES.search(data):
                document = await self._quota.run_in_thread(payer, parse)
            else:
                document = self._quota.run(payer, parse)
            with contextlib.suppress(ValueError):  # It is larger than the whole cache.
                self._parsed[key] = document
        check_author(document.value, author)
        return document


def document_size(document: Canonical[Any]) -> int:
    """In bytes, for caches."""
    return 512 + len(document.json)
