"""The grants and leases that the program refers to by their ids."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final

from cachetools import TLRUCache

from capneg._client import Grant, Lease
from capneg._tasks import end
from capneg_schemas.errors import InvalidInput, Unavailable

MAX_GRANTS: Final = 4096
MAX_LEASES: Final = 256
_KEPT_PAST_EXPIRY_SECONDS: Final = 600
"""So that a late call hears that its grant has expired, and not that it is unknown."""


@dataclass
class _Kept:
    lease: Lease
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)
    keeper: asyncio.Task[None] | None = None


class Holdings:
    """A grant that is forgotten can be accepted again by its token, so the least used makes room.

    A lease cannot, and costs the broker renewals: it ends when idle, and one too many is refused.
    """

    def __init__(self) -> None:
        self._grants: TLRUCache[str, Grant] = TLRUCache(
            MAX_GRANTS,
            ttu=lambda _id, grant, _now: grant.expires_at + _KEPT_PAST_EXPIRY_SECONDS,
            timer=time.time,
        )
        self._leases: dict[str, _Kept] = {}

    def add(self, grant: Grant) -> None:
        self._grants[grant.id] = grant

    async def open(self, lease: Lease, idle: float) -> str:
        """Enter the lease, and return its id."""
        if len(self._leases) >= MAX_LEASES:
            problem = f"this sidecar keeps {MAX_LEASES} leases already: release one"
            raise Unavailable(problem, code="overloaded")
        key = f"lease-{secrets.token_hex(16)}"
        kept = self._leases[key] = _Kept(lease)
        try:
            await lease.__aenter__()
        except BaseException:
            del self._leases[key]
            raise
        kept.last_used = time.monotonic()
        kept.keeper = asyncio.create_task(self._release_when_idle(key, kept, idle))
        return key

    def is_lease(self, key: str) -> bool:
        return key.startswith("lease-")

    @contextlib.contextmanager
    def using(self, key: str) -> Iterator[Grant | Lease]:
        """A lease is not idle while the block lasts."""
        if kept := self._leases.get(key):
            kept.users += 1
            try:
                yield kept.lease
            finally:
                kept.users -= 1
                kept.last_used = time.monotonic()
        elif grant := self._grants.get(key):
            yield grant
        else:
            problem = (
                "is not the id of a grant or a lease that this sidecar holds: "
                "negotiate or lease again, or give a token to v1/accept"
            )
            raise InvalidInput(problem, field="grant", code="unknown_grant")

    async def current(self, key: str) -> Grant:
        with self.using(key) as held:
            return held if isinstance(held, Grant) else await held.current()

    async def release(self, key: str) -> None:
        self._grants.pop(key, None)
        if kept := self._leases.pop(key, None):
            await asyncio.shield(asyncio.gather(kept.lease.__aexit__(), end(kept.keeper)))

    async def close(self) -> None:
        await asyncio.gather(*map(self.release, list(self._leases)))

    async def _release_when_idle(self, key: str, kept: _Kept, idle: float) -> None:
        while (left := idle if kept.users else kept.last_used + idle - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left)
        kept.keeper = None
        await self.release(key)
