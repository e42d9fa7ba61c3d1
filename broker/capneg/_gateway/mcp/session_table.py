"""The sessions that `serve` has open."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Final

from capneg._gateway.mcp.session import Session
from capneg._gateway.permit import Permit
from capneg_schemas.errors import Denied, Unavailable

_IDLE_SECONDS: Final = 900
_RENEWAL_SECONDS: Final = 60
"""How long a session that has a name waits for its holder's next grant."""


class SessionTable:
    """The open sessions, each with one holder and a connection of its own to the server.

    One that began with `initialize` has a random name. A client that names none gets the session
    of its grant, which is kept under the grant's id.
    """

    def __init__(self, make: Callable[[Permit], Session], most_per_holder: int) -> None:
        self._make = make
        self._most = most_per_holder
        self._open: dict[str, Session] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def begin(self, permit: Permit) -> tuple[str, Session]:
        name = f"s-{secrets.token_urlsafe(24)}"
        return name, self._add(name, permit)

    def of_grant(self, permit: Permit) -> Session:
        return self._live(permit.grant_id) or self._add(permit.grant_id, permit)

    def find(self, name: str, permit: Permit) -> Session | None:
        session = self._live(name) if name.startswith("s-") else None
        return session if session and session.permit.holder == permit.holder else None

    def end(self, name: str) -> None:
        if session := self._open.pop(name, None):
            task = asyncio.create_task(session.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

    async def close_idle(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            for name, session in list(self._open.items()):
                if session.ending or session.idle_seconds > _idle_limit(name, session):
                    self.end(name)

    async def close(self) -> None:
        for name in list(self._open):
            self.end(name)
        await asyncio.gather(*self._closing)

    def _live(self, name: str) -> Session | None:
        if (session := self._open.get(name)) and session.ending:
            self.end(name)
        return self._open.get(name)

    def _add(self, name: str, permit: Permit) -> Session:
        idle = {
            k: s.idle_seconds for k, s in self._open.items() if s.permit.holder == permit.holder
        }
        if len(idle) >= self._most:
            if not any(idle.values()):
                problem = f"{permit.holder} has {self._most} sessions in use, which is the most"
                raise Unavailable(problem, code="busy")
            self.end(max(idle, key=idle.__getitem__))
        self._open[name] = session = self._make(permit)
        return session


def _idle_limit(name: str, session: Session) -> float:
    try:
        session.permit.stands()
    except Denied:
        return _RENEWAL_SECONDS if name.startswith("s-") else 0
    return _IDLE_SECONDS
