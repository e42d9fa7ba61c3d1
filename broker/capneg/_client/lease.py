"""Keep a current grant: renew it in good time, negotiate again after a change, and keep trying
while there is no agreement."""

import asyncio
import contextlib
import random
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, NamedTuple, Self

from capneg._client.calling import Order, Ticket, Tool, dialer_of, tool_name
from capneg._client.channel import Channel
from capneg._client.clock import Moment
from capneg._client.events import follow_changes
from capneg._client.lineage import Lineage
from capneg._client.negotiation import Grant, NegotiationCall, ticket_of
from capneg._client.retry import TOLD_TO_WAIT, may_pass, with_retries
from capneg._client.tokens import unverified_claims
from capneg._tasks import end, pause
from capneg_schemas.budgets import Balance
from capneg_schemas.encoding import encode
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable
from capneg_schemas.records import ORDERED
from capneg_schemas.wire import CLOCK_SKEW_SECONDS, Cursor, Done, Event, Revoke

_RENEWAL_POINT: Final = (0.5, 0.7)
_JITTER_SECONDS: Final = 0.3
_SHORTEST_PAUSE: Final = 0.1
_WRONG_CLOCK_SECONDS: Final = 0.5
# Each refusal is a record in the audit, so the pauses between them grow.
_FIRST_BACKOFF: Final = 1.0
_LONGEST_BACKOFF: Final = 120.0
_LONGEST_BACKOFF_IN_USE: Final = 5.0


class _Held(NamedTuple):
    grant: Grant
    epoch: int


class Lease:
    """Made by `Agent.lease`, and used with `async with`."""

    def __init__(self, channel: Channel, provider: str, request: bytes, timeout: float) -> None:
        self._channel = channel
        self._provider = provider
        self._request = request
        self._timeout = timeout
        self._renews: str | None = None
        self._first_budgeted: str | None = None
        """None without a budget for the lease, as a worker that knows no budgets refuses it."""
        self._held: list[_Held] = []
        """Oldest first. A grant stays until no revocation of it can still be on its way."""
        self._heard_until = 0.0
        """By the broker's clock. It knows of all revocations up to then."""
        self._lineage: Lineage | None = None
        """The grants of all processes, from the first fork on."""
        self._epoch = 0
        # A revocation can arrive ahead of its grant.
        self._revoked: dict[str, Event] = {}
        self._ending: Error | None = InvalidInput("use it with `async with`", code="not_connected")
        self._failure: Error | None = None
        """Why the last renewal failed, if it did."""
        self._backoff = 0.0
        self._is_wanted = False
        """Whether a caller has met the refusal since the last attempt."""
        self._is_stale = False
        self._is_asking_anew = False
        """Whether a renewal that a change set off is under way."""
        self._wake = asyncio.Event()
        self._changed = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._revoking: list[asyncio.Task[None]] = []

    @property
    def grant(self) -> Grant:
        """The current grant. Raises `Rejected` while there is no agreement, `Unavailable` during
        any other gap, and once ended, what ended it."""
        if self._ending:
            # Or each raise would add to one traceback.
            raise self._ending.with_traceback(None)
        if self._channel.loop and self._channel.loop.is_closed():
            self._channel.check_loop()
        if live := self._live():
            return live[-1]
        self._channel.check_process()
        if refusal := self._refusal():
            self._is_wanted = True
            self._wake.set()
            raise refusal.with_traceback(None)
        problem = f"the grant for {self._provider} is being renewed"
        cause = self._failure
        raise Unavailable(f"{problem}: {cause}" if cause else problem, code="renewing")

    @property
    def ended(self) -> bool:
        return self._ending is not None

    async def current(self) -> Grant:
        """Like `grant`, but it waits for a renewal that is under way, up to the agent's timeout."""
        self._channel.check_loop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeout):
                while not (self._ending or self._live() or self._is_refused()):
                    await self._wait_for_change()
        return self.grant

    async def call(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        wait: float = 0,
    ) -> Any:
        """`Grant.call` with the `current` grant. It goes on under each renewal that allows it."""
        order = Order(tool_name(tool), arguments, timeout, wait, renewals=_Renewals(self))
        ticket = await self._ticket(order)
        return await dialer_of(self._channel).call(ticket, order)

    async def stream(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        wait: float = 0,
    ) -> AsyncGenerator[Any, None]:
        """`Grant.stream`, in the same way."""
        renewals = _Renewals(self)
        order = Order(tool_name(tool), arguments, timeout, wait, streams=True, renewals=renewals)
        ticket = await self._ticket(order)
        async with contextlib.aclosing(dialer_of(self._channel).answers(ticket, order)) as items:
            async for item in items:
                yield item

    async def tools(self, *, timeout: float | None = None) -> list[Tool]:
        """`Grant.tools` of the `current` grant."""
        ticket = ticket_of(await self.current())
        return await dialer_of(self._channel).tools(ticket, timeout, _Renewals(self))

    async def budgets(self) -> list[Balance]:
        """What is left of the `current` grant's budgets."""
        return await (await self.current()).budgets(timeout=self._timeout)

    async def wait(self) -> Error:
        """Wait until the lease ends. Returns what ended it."""
        while self._ending is None:
            await self._wait_for_change()
        return self._ending

    async def __aenter__(self) -> Self:
        if self._tasks:
            raise InvalidInput("a lease is used once; take a new one")
        since = Moment()
        self._held, self._ending = [await self._negotiate(self._renews)], None
        self._tasks = [
            asyncio.create_task(self._run_then_end(work))
            for work in (self._renew, lambda: self._follow_changes(since))
        ]
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._channel.is_inherited:
            return
        self._channel.check_loop()
        self._end(Denied("the lease is over", code="closed"))
        await end(*self._tasks)
        await asyncio.gather(*self._revoking)

    async def _ticket(self, order: Order) -> Ticket:
        if self._ending or not self._live():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.current(), order.timeout and order.left)
        return ticket_of(self.grant)

    async def _wait_for_change(self) -> None:
        self._channel.check_loop()
        await self._changed.wait()

    def _refusal(self) -> Error | None:
        return self._failure if self._failure and not may_pass(self._failure) else None

    def _is_refused(self) -> bool:
        """Whether the refusal is the last word: no change has been heard of since."""
        return bool(self._refusal()) and not (self._is_stale or self._is_asking_anew)

    def _live(self) -> list[Grant]:
        return self._standing_at(self._channel.clock.latest())

    def _standing_at(self, now: float) -> list[Grant]:
        return [
            grant
            for grant, epoch in self._held
            if now < grant.expires_at and grant.id not in self._revoked and epoch >= self._epoch
        ]

    async def _negotiate(self, renews: str | None) -> _Held:
        asking = self._provider, self._request, self._timeout
        call = NegotiationCall(self._channel, *asking, renews=renews, lease=self._first_budgeted)
        grant = await call.settle(self._timeout)
        if (agreed := grant.decision.agreed) and any(not each.per for each in agreed.budgets):
            self._first_budgeted = self._first_budgeted or grant.id
        return _Held(grant, unverified_claims(grant.token).digests.epoch)

    async def _run_then_end(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
            self._end(Denied("the agent is closed", code="closed"))
        except Error as error:
            if error.code == "revoked" and not self._ending:
                now = self._channel.clock.earliest()
                others = [grant.id for grant in self._standing_at(now)]
                if self._lineage and not self._renews:
                    # The first process sees to those of children that are gone.
                    others += self._lineage.standing_at(now)
                self._revoking.append(asyncio.create_task(self._revoke_all(others)))
            self._end(error)

    async def _revoke_all(self, grant_ids: list[str]) -> None:
        """Renewals overlap, so revoking one of a lease's grants must end the others too."""
        for grant_id in dict.fromkeys(grant_ids):
            fields: dict[str, Any] = {"grant_id": grant_id, "reason": "its lease has ended"}
            try:
                await with_retries(
                    partial(self._channel.ask, Revoke, Done, **fields), self._timeout
                )
            except Error as error:
                if may_pass(error):  # Each of the others would wait as long.
                    return

    async def _renew(self) -> None:
        with self._channel.notifications.watch() as self._wake:
            while self._channel.is_open:
                await self._sleep_until_due()
                if self._ending or not self._channel.is_open:
                    return
                await self._renew_once()

    async def _renew_once(self) -> None:
        self._is_asking_anew, self._is_stale, self._is_wanted = self._is_stale, False, False
        try:
            held = await self._negotiate(self._held[-1].grant.id)
        except Error as error:
            if isinstance(error, Denied) and not may_pass(error):
                raise
            self._failure, self._is_asking_anew = error, False
            await self._after_failure(error)
        else:
            self._failure, self._is_asking_anew, self._backoff = None, False, 0
            self._held.append(held)
            if self._ending and self._ending.code == "revoked":
                # The order was heard of while this grant was on its way.
                self._revoking.append(asyncio.create_task(self._revoke_all([held.grant.id])))
            self._apply(self._revoked.get(held.grant.id))
            self._is_stale |= held.epoch < self._epoch
            self._wake_waiters()

    async def _after_failure(self, error: Error) -> None:
        if not may_pass(error):
            # A grant in hand serves until it expires, and sets the pace until then.
            if not self._live():
                self._backoff = min(2 * self._backoff or _FIRST_BACKOFF, _LONGEST_BACKOFF)
            self._wake_waiters()
            return
        self._is_stale = True
        if not isinstance(error, Unavailable):
            await pause(_WRONG_CLOCK_SECONDS, self._wake)
        elif error.code in TOLD_TO_WAIT:
            # The call gave up instead of waiting that long, so the lease waits.
            await asyncio.sleep(min(error.retry_after, self._timeout))

    async def _sleep_until_due(self) -> None:
        """It goes by the calendar, and is woken when that jumps: a timer stops during a sleep."""
        clock, live = self._channel.clock, self._live()
        start, share = clock.latest(), random.uniform(*_RENEWAL_POINT)
        await asyncio.sleep(_SHORTEST_PAUSE)
        while self._channel.is_open and not self._ending:
            if self._is_stale:
                # Every holder hears of a change at the same moment.
                await asyncio.sleep(random.uniform(0, _JITTER_SECONDS))
            longest = _LONGEST_BACKOFF_IN_USE if self._is_wanted else _LONGEST_BACKOFF
            span = live[-1].expires_at - start if live else min(self._backoff, longest)
            if self._is_stale or (left := start + span * share - clock.latest()) <= 0:
                return
            await pause(left, self._wake)

    async def _follow_changes(self, since: Moment) -> None:
        async with contextlib.aclosing(follow_changes(self._channel, since)) as pages:
            async for page in pages:
                if page.epoch > self._epoch:
                    self._epoch = page.epoch
                    if self._held[-1].epoch < self._epoch:
                        self._renew_soon()
                for event in page.events:
                    if (event.requester, event.provider) == (self._channel.name, self._provider):
                        self._apply(event)
                if not page.more:
                    self._forget(Cursor.parse(page.cursor).time / 1000 - 2 * CLOCK_SKEW_SECONDS)

    def _forget(self, before: float) -> None:
        """`before` is by the broker's clock, and all revocations up to then have been heard of."""
        self._heard_until = before
        *earlier, last = self._held
        self._held = [*(each for each in earlier if each.grant.expires_at > before), last]
        self._revoked = {
            key: each for key, each in self._revoked.items() if (each.expires_at or 0) > before
        }

    def _apply(self, event: Event | None) -> None:
        if event is None:
            return
        if event.grant_id:
            self._revoked[event.grant_id] = event
            if all(each.grant.id != event.grant_id for each in self._held):
                return
            if event.cause in ORDERED:
                raise Denied(f"the grant is revoked: {event.reason}", code="revoked")
        self._renew_soon()

    def _renew_soon(self) -> None:
        self._is_stale = True
        self._wake.set()

    def _end(self, error: Error) -> None:
        self._ending = self._ending or error
        self._wake.set()
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


@dataclass(frozen=True)
class _Renewals:
    """What a call sees of its lease."""

    lease: Lease

    def latest(self) -> Ticket | None:
        live = self.lease._live()
        # An order ends the lease before its other grants have been given back.
        return ticket_of(live[-1]) if live and not self.ending() else None

    def ending(self) -> Denied | None:
        ending = self.lease._ending
        return ending if isinstance(ending, Denied) and ending.code == "revoked" else None

    async def current(self, order: Order) -> Ticket:
        return await self.lease._ticket(order)

    async def after(self, ticket: Ticket) -> Ticket:
        for grant, _ in self.lease._held:
            if grant.id == ticket.grant_id:
                return ticket_of(await next_grant(self.lease, grant))
        return ticket_of(await self.lease.current())


# These are functions, so that `Lease` shows users nothing but its documented interface.


async def next_grant(lease: Lease, earlier: Grant) -> Grant:
    """Wait, through any gap, until the lease has another grant. Raises what ends it."""
    while lease._ending is None and all(each is earlier for each in lease._live()[-1:]):
        await lease._wait_for_change()
    return lease.grant


def renew_soon(lease: Lease) -> None:
    lease._renew_soon()


def _lineage_of(lease: Lease) -> Lineage:
    if lease._lineage is None:
        grants = {grant.id: grant.expires_at for grant, _ in lease._held}
        first = unverified_claims(lease._held[0].grant.token).iat
        # A renewal may have been under way for as long as the timeout.
        since = max(first, lease._heard_until - lease._timeout)
        lease._lineage = Lineage(lease._provider, grants, since)
        for event in lease._revoked.values():
            lease._lineage.note(event)
    return lease._lineage


def follow_lineage(lease: Lease) -> None:
    """From now on, it also ends with a grant that another process got. Call it on its loop."""
    if not (lease._ending or lease._lineage):
        _follow(lease, _lineage_of(lease))


def branch_off(lease: Lease, earlier: Lease) -> None:
    """Before it is entered: its first grant renews the other's latest, and shares its budgets."""
    lease._renews, lease._first_budgeted = earlier._held[-1].grant.id, earlier._first_budgeted


async def enter_in_child(lease: Lease, earlier: Lease) -> None:
    """Enter it in a forked child, as a renewal of the lease that was inherited.

    It renews the latest grant of any process, which the others know and whose budgets are current.
    """
    lineage = _lineage_of(earlier)
    try:
        async with asyncio.timeout(lease._timeout):
            await lineage.follow(lease._channel, stop_at_present=True)
        lease._renews, lease._first_budgeted = lineage.latest, earlier._first_budgeted
        await lease.__aenter__()
    except TimeoutError:
        raise Unavailable("no worker answered in time", code="timeout") from None
    except Denied as denial:
        if denial.code != "revoked":
            raise
        lease._ending = denial
    else:
        _follow(lease, lineage)


def _follow(lease: Lease, lineage: Lineage) -> None:
    lease._lineage = lineage
    following = lease._run_then_end(partial(lineage.follow, lease._channel))
    lease._tasks.append(asyncio.create_task(following))


def renew_with(lease: Lease, request: object) -> None:
    """From now on it asks for this."""
    lease._request = encode(request)
