"""Who the running code works for, so that what it does can be held to that agent's grant."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from capneg._client.guard import Clearance, Guard
from capneg._threads import block_on, blocking_loop
from capneg_schemas.errors import Denied
from capneg_schemas.instances import address_of


@dataclass(eq=False)
class Caller:
    """An agent that has proved to hold a grant, and the guard of the provider that it called.

    In a call under a lease, `token` follows the renewals.
    """

    name: str
    token: str = field(repr=False)
    guard: Guard = field(repr=False)
    instance: str | None = None

    @property
    def address(self) -> str:
        return address_of(self.name, self.instance)

    def check(self, **call: Any) -> Clearance:
        """`Guard.check`, for this caller's grant."""
        return self.guard.check(self.token, caller=self.address, **call)

    async def authorize(self, **call: Any) -> Clearance:
        """`Guard.authorize`, for this caller's grant."""
        return await self.guard.authorize(self.token, caller=self.address, **call)

    def authorize_sync(self, **call: Any) -> Clearance:
        """Like `authorize`, for a function that is not `async`."""
        return block_on(blocking_loop(), self.authorize(**call))

    def note_enforced(self, tool: str | None = None) -> None:
        """For an adapter, which checks by itself: it holds an agent to the grant, or has allowed
        that tool. Whatever serves the caller may need to know."""


_current: ContextVar[list[Caller]] = ContextVar("capneg.caller")
"""Tasks and connections copy the context and may outlive the call, so its end empties the list."""


def caller() -> Caller:
    """The caller of the served function or the guarded request that is running."""
    for whom in _current.get([]):
        return whom
    problem = "no call is being served here, so there is no grant to hold this to"
    raise Denied(problem, code="no_holder")


@contextlib.contextmanager
def serving(whom: Caller | None) -> Iterator[None]:
    """Make `caller` return this one until the block ends, also in the tasks and
    `asyncio.to_thread` calls that it starts. With None, the block has no caller."""
    earlier = _current.set(cell := [whom] if whom else [])
    try:
        yield
    finally:
        cell.clear()
        _current.reset(earlier)
