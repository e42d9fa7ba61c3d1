"""Keep a current grant: renew it in good time, and negotiate again after a change."""

import asyncio
import contextlib
import random
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final, Self

from capneg._client.channel import Channel
from capneg._client.events import follow_changes
from capneg._client.negotiation import Grant, NegotiationCall
from capneg._client.retry import TOLD_TO_WAIT, with_retries
from capneg._clock import now_millis
from capneg._tasks import end, pause
from capneg_schemas.decision import Rejected
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable
from capneg_schemas.records import ORDERED
from capneg_schemas.wire import Done, Event, Revoke

_RENEWAL_POINT: Final = (0.5, 0.7)
_JITTER_SECONDS: Final = 0.3
_SHORTEST_PAUSE: Final = 0.1


class Lease:
    """Made by `Agent.lease`, and used with `async with`."""

    def __init__(self, channel: Channel, provider: str, request: bytes, timeout: float) -> None:
        self._channel = channel
        self._provider = provider
        self._request = request
        self._timeout = timeout
        self._grants: list[Grant] = []
        # A revocation can arrive ahead of its grant.
        self._revoked: dict[str, Event] = {}
        self._ending: Error | None = InvalidInput("use it with `async with`", code="not_connected")
        self._is_stale = asyncio.Event()
        self._changed = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._revoking: asyncio.Task[None] | None = None

    @property
    def grant(self) -> Grant:
        """The current grant. Raises `Unavailable` during a gap, and once ended, what ended it."""
        if self._ending:
            raise self._ending
        if live := self._live():
            return live[-1]
        self._channel.check_process()
        raise Unavailable(f"the grant for {self._provider} is being renewed", code="renewing")

    @property
    def ended(self) -> bool:
        return self._ending is not None

    async def current(self) -> Grant:
        """Like `grant`, but it waits out a gap, for up to the agent's timeout."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeout):
                while not (self._ending or self._live()):
                    await self._wait_for_change()
        return self.grant

    async def wait(self) -> Error:
        """Wait until the lease ends. Returns what ended it."""
        while self._ending is None:
            await self._wait_for_change()
        return self._ending

    async def __aenter__(self) -> Self:
        if self._tasks:
            raise InvalidInput("a lease is used once; take a new one")
        since = now_millis()
        self._grants, self._ending = [await self._negotiate(None)], None
        self._tasks = [
            asyncio.create_task(self._run_then_end(work))
            for work in (self._renew, lambda: self._follow_changes(since))
        ]
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._channel.is_inherited:
            return
        self._end(Denied("the lease is over", code="closed"))
        await end(*self._tasks)
        if self._revoking:
            await self._revoking

    async def _wait_for_change(self) -> None:
        self._channel.check_process()
        await self._changed.wait()

    def _live(self) -> list[Grant]:
        now = time.time()
        return [g for g in self._grants if now < g.expires_at and g.id not in self._revoked]

    async def _negotiate(self, renews: str | None) -> Grant:
        asking = self._provider, self._request, self._timeout
        return await NegotiationCall(self._channel, *asking, renews=renews).settle(self._timeout)

    async def _run_then_end(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
            self._end(Denied("the agent is closed", code="closed"))
        except Error as error:
            if error.code == "revoked" and not self._ending:
                self._revoking = asyncio.create_task(self._revoke_all(self._live()))
            self._end(error)

    async def _revoke_all(self, grants: list[Grant]) -> None:
        """Renewals overlap, so revoking one of a lease's grants must end the others too."""
        for grant in grants:
            with contextlib.suppress(Error):
                fields: dict[str, Any] = {"grant_id": grant.id, "reason": "its lease has ended"}
                await with_retries(
                    partial(self._channel.ask, Revoke, Done, **fields), self._timeout
                )

    async def _renew(self) -> None:
        while self._channel.is_open:
            await self._sleep_until_due()
            if self._ending:
                return
            try:
                grant = await self._negotiate(self._grants[-1].id)
            except Unavailable as error:
                if error.code in TOLD_TO_WAIT:
                    # The call gave up instead of waiting that long, so the lease waits.
                    await asyncio.sleep(min(error.retry_after, self._timeout))
                self._is_stale.set()
                continue
            except Rejected:
                # The current grant is still valid, so the lease ends only when it does.
                if self._live():
                    continue
                raise
            self._grants = [*self._live(), grant]
            self._apply(self._revoked.get(grant.id))
            self._wake_waiters()

    async def _sleep_until_due(self) -> None:
        live = self._live()
        left = live[-1].expires_at - time.time() if live else 0
        due = time.monotonic() + max(left * random.uniform(*_RENEWAL_POINT), _SHORTEST_PAUSE)
        await pause(due - time.monotonic(), self._is_stale)
        if time.monotonic() < due:
            # Woken by a change, which every holder hears of at the same moment.
            await asyncio.sleep(random.uniform(0, _JITTER_SECONDS))

    async def _follow_changes(self, since: int) -> None:
        async with contextlib.aclosing(follow_changes(self._channel, since)) as events:
            async for event in events:
                if (event.requester, event.provider) == (self._channel.name, self._provider):
                    self._apply(event)

    def _apply(self, event: Event | None) -> None:
        if event is None:
            return
        if event.grant_id:
            now = time.time()
            kept = {
                key: each for key, each in self._revoked.items() if now < (each.expires_at or 0)
            }
            self._revoked = kept | {event.grant_id: event}
            if all(grant.id != event.grant_id for grant in self._grants):
                return
            if event.cause in ORDERED:
                raise Denied(f"the grant is revoked: {event.reason}", code="revoked")
        self._is_stale.set()

    def _end(self, error: Error) -> None:
        self._ending = self._ending or error
        self._is_stale.set()
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
