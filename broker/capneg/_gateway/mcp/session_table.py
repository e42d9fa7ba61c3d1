"""The sessions that `serve` has open, and when it closes them."""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from capneg._gateway.gate import GrantPermit
from capneg._gateway.mcp import protocol
from capneg._gateway.mcp.session import Session
from capneg._gateway.permit import Permit
from capneg_schemas.errors import Denied, Unavailable

IDLE_SECONDS: Final = 900
_RENEWAL_SECONDS: Final = 60
"""How long a session waits for its holder's next grant."""
_WATCH_SECONDS: Final = 0.2
_NAMED: Final = "s-"


@dataclass
class _Entry:
    session: Session
    permit: GrantPermit
    """Follows the lease of the latest request."""
    is_named: bool
    lapsed_at: float | None = None

    def is_over(self) -> bool:
        try:
            self.permit.stands()
        except Denied:
            self.lapsed_at = self.lapsed_at or time.monotonic()
            # A holder that gives a grant back may bring another to a session that it can name.
            may_return = self.is_named and self.permit.revoked_by == "requester"
            if self.permit.revoked_by and not may_return:
                return True
            patience = IDLE_SECONDS if self.permit.waits_for_return else _RENEWAL_SECONDS
            return time.monotonic() > self.lapsed_at + patience
        self.lapsed_at = None
        # A client that names no session could not tell that its server has been replaced.
        return self.is_named and self.session.idle_seconds > IDLE_SECONDS


class SessionTable:
    """The open sessions, each with one holder and a connection of its own to the server.

    One that began with `initialize` has a random name. A client that names none gets the session
    of its grant, which the grant's renewals share.
    """

    def __init__(self, make: Callable[[Permit], Session], most_per_holder: int) -> None:
        self._make = make
        self._most = most_per_holder
        self._open: dict[str, _Entry] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def has_tasks(self) -> bool:
        return any(each.session.has_tasks and not each.lapsed_at for each in self._open.values())

    def begin(self, permit: GrantPermit) -> tuple[str, Session]:
        name = _NAMED + secrets.token_urlsafe(24)
        return name, self._add(name, permit)

    async def of_lease(self, permit: GrantPermit) -> Session:
        key = f"lease {permit.holder} {await permit.lease()} {revision_of(permit)}"
        return self._resume(key, permit) or self._add(key, permit)

    def find(self, name: str, permit: GrantPermit) -> Session | None:
        return self._resume(name, permit) if name.startswith(_NAMED) else None

    def revision_in(self, name: str, address: str) -> str | None:
        """Of that holder's session."""
        entry = self._open.get(name)
        return entry.session.revision if entry and entry.permit.address == address else None

    def is_at_work(self, address: str) -> bool:
        own = (entry.session for entry in self._of(address).values() if not entry.lapsed_at)
        return any(each.has_tasks or not each.idle_seconds for each in own)

    def end_all_of(self, address: str) -> None:
        for key in self._of(address):
            self.end(key)

    def end(self, key: str) -> None:
        if entry := self._open.pop(key, None):
            task = asyncio.create_task(entry.session.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

    async def close_lapsed(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            for key, entry in list(self._open.items()):
                if entry.session.ending or entry.is_over():
                    self.end(key)

    async def close(self) -> None:
        for key in list(self._open):
            self.end(key)
        await asyncio.gather(*self._closing)

    def _of(self, address: str) -> dict[str, _Entry]:
        return {key: entry for key, entry in self._open.items() if entry.permit.address == address}

    def _resume(self, key: str, permit: GrantPermit) -> Session | None:
        entry = self._open.get(key)
        if entry is None or entry.permit.address != permit.address:
            return None
        if entry.session.ending:
            self.end(key)
            return None
        entry.permit, entry.lapsed_at = permit.anew(), None
        return entry.session

    def _add(self, key: str, permit: GrantPermit) -> Session:
        own = {k: entry for k, entry in self._open.items() if entry.permit.caller == permit.caller}
        if len(own) >= self._most:
            idle = {
                k: (entry.lapsed_at is not None, seconds)
                for k, entry in own.items()
                if (seconds := entry.session.idle_seconds)
            }
            if not idle:
                problem = f"{permit.caller} has {self._most} sessions in use, which is the most"
                raise Unavailable(problem, code="busy")
            self.end(max(idle, key=idle.__getitem__))
        session = self._make(permit)
        self._open[key] = _Entry(session, permit.anew(), key.startswith(_NAMED))
        return session


def revision_of(permit: Permit) -> str:
    if revision := protocol.agreed_revision(permit.agreed):
        return revision
    raise Denied("the grant is for no revision of MCP", code="wrong_version")
