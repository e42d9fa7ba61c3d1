"""Who the running code works for, so that what it does can be held to that agent's grant."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from capneg._client.guard import Clearance, Guard
from capneg_schemas.errors import Denied


@dataclass(eq=False)
class Caller:
    """An agent that has proved to hold a grant, and the guard of the provider that it called.

    In a call under a lease, `token` follows the renewals.
    """

    name: str
    token: str = field(repr=False)
    guard: Guard = field(repr=False)

    def check(self, **call: Any) -> Clearance:
        """`Guard.check`, for this caller's grant."""
        return self.guard.check(self.token, caller=self.name, **call)

    async def authorize(self, **call: Any) -> Clearance:
        """`Guard.authorize`, for this caller's grant."""
        return await self.guard.authorize(self.token, caller=self.name, **call)


_current: ContextVar[Caller] = ContextVar("capneg.caller")


def caller() -> Caller:
    """The caller of the served function or the guarded request that is running."""
    try:
        return _current.get()
    except LookupError:
        problem = "no call is being served here, so there is no grant to hold this to"
        raise Denied(problem, code="no_holder") from None


@contextlib.contextmanager
def serving(whom: Caller) -> Iterator[None]:
    """Make `caller` return this one, also in the tasks and `asyncio.to_thread` calls it starts."""
    earlier = _current.set(whom)
    try:
        yield
    finally:
        _current.reset(earlier)
