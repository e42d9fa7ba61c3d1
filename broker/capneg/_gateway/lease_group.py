"""The leases of a `connect`: one for each version of its protocol, as a grant names one."""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Final, Self

from capneg._client import Agent, Grant, Lease, branch_off, next_grant, renew_soon, renew_with
from capneg._tasks import end
from capneg_schemas.documents import Request
from capneg_schemas.encoding import plain
from capneg_schemas.errors import Error

WITH_ITS_GROUP: Final = "the grant for another version is revoked"
"""The reason that `connect` gives, so that `serve` can tell this from a client that is done."""

_SECONDS_BETWEEN_RENEWALS: Final = 1.0
_GOODBYE_SECONDS: Final = 2

_log = logging.getLogger("capneg")


class LeaseGroup(ABC):
    """An order that revokes one lease ends them all, and no other is taken.

    A budget without `per` is for one lease, and a client must not get another by changing its
    version. So under such a request they all branch off the first, and the broker counts them as
    one. Giving back any of their grants would then end the work of all.
    """

    def __init__(self, agent: Agent, provider: str, request: Request) -> None:
        self.shares_budgets = any(each.per is None for each in request.budgets)
        self.agent = agent
        self.provider = provider
        self.leases: dict[str, Lease] = {}
        """By their versions."""
        self.revocation: Error | None = None
        self._watching: dict[str, asyncio.Task[None]] = {}
        self._hurried_at: dict[str, float] = {}

    @abstractmethod
    def request_for(self, versions: Sequence[str]) -> Request: ...

    @abstractmethod
    def version_of(self, grant: Grant) -> str:
        """Raises `Denied` for a grant that is of no use."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await end(*self._watching.values())
        for lease in self.leases.values():
            await lease.__aexit__()

    def check_not_revoked(self) -> None:
        if self.revocation:
            # It is raised for every call, and would gather their tracebacks.
            raise self.revocation.with_traceback(None)

    async def add(self, versions: Sequence[str]) -> Grant:
        """Lease the best of the versions, unless that one is leased already."""
        self.check_not_revoked()
        lease = self.agent.lease(self.provider, plain(self.request_for(versions)))
        is_branch = self.shares_budgets and bool(self.leases)
        if is_branch:
            branch_off(lease, next(iter(self.leases.values())))
        async with contextlib.AsyncExitStack() as stack:
            grant = await (await stack.enter_async_context(lease)).current()
            if not is_branch:
                stack.push_async_callback(self._give_back, lease, "it is not needed")
            version = self.version_of(grant)
            self.check_not_revoked()
            if version in self.leases:
                return await self.leases[version].current()
            stack.pop_all()
        # A client keeps its version, so a renewal at another would be of no use to it.
        renew_with(lease, plain(self.request_for([version])))
        self.leases[version] = lease
        self._watching[version] = asyncio.create_task(self._watch(lease))
        return grant

    async def release(self, version: str) -> None:
        """A grant that is no longer needed should not stay live."""
        lease = self.leases.pop(version)
        await end(self._watching.pop(version))
        await self._give_back(lease, "its client is done")
        await lease.__aexit__()

    async def after(self, grant: Grant, seconds: float, *, renews: bool) -> Grant | None:
        """Its lease's next, if that comes in time. `renews` asks for it before it is due."""
        version = self.version_of(grant)
        lease = self.leases[version]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    since = time.monotonic() - self._hurried_at.get(version, 0)
                    if renews and since >= _SECONDS_BETWEEN_RENEWALS:
                        self._hurried_at[version] = time.monotonic()
                        renew_soon(lease)
                    with contextlib.suppress(TimeoutError):
                        following = next_grant(lease, grant)
                        return await asyncio.wait_for(following, _SECONDS_BETWEEN_RENEWALS)
        return None

    async def _watch(self, lease: Lease) -> None:
        ending = await lease.wait()
        if ending.code == "closed" or self.revocation:
            return
        _log.error("a lease of %s has ended, and is not taken again: %s", self.provider, ending)
        if ending.code == "revoked":
            self.revocation = ending
            for other in list(self.leases.values()):
                await self._give_back(other, WITH_ITS_GROUP)

    async def _give_back(self, lease: Lease, reason: str) -> None:
        with contextlib.suppress(Error):
            await self.agent.revoke(lease.grant, reason, timeout=_GOODBYE_SECONDS)
