"""A replica's side of the bus: whom it listens to, its sessions, and its start and end.

It subscribes for each holder of a live grant, and never by wildcard. So NATS drops whatever any
other agent sends, before it can delay a call.
"""

import asyncio
import contextvars
import logging
import os
import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Final
from weakref import WeakValueDictionary

import msgspec
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from capneg._client.channel import Channel
from capneg._client.guard import GrantVerifier, Guard
from capneg._client.replica.admission import Allowance, Reservations
from capneg._client.replica.checks import Catalogue
from capneg._client.replica.execution import Execution, Service, failure_of
from capneg._client.replica.functions import Function
from capneg._client.replica.slots import Slots
from capneg._client.retry import DEFAULT_TIMEOUT, with_retries
from capneg._client.sessions import (
    TICK_SECONDS,
    KeyExchange,
    Peer,
    Session,
    Switchboard,
    new_id,
    unsubscribe,
)
from capneg._tasks import end, pause
from capneg_schemas import wire
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import Descriptor
from capneg_schemas.encoding import digest
from capneg_schemas.errors import Error, InvalidInput, Unavailable
from capneg_schemas.frames import (
    MAX_OPEN_CALLS,
    MAX_UNRESERVED_BYTES,
    Call,
    Cancel,
    Credit,
    Frame,
    Hello,
    Leaving,
    Renew,
    Reserve,
    Welcome,
    call_subject,
)
from capneg_schemas.grant import MAX_TOKEN_LENGTH
from capneg_schemas.instances import split_address
from capneg_schemas.signing import PublicKey, body_of

_POLL_SECONDS: Final = (4, 6)
_RELIST_SECONDS: Final = 600
"""How often it asks for all holders, and drops those with no live grant."""
_MOST_HOLDERS: Final = 10_000
_MOST_SESSIONS: Final = 1024
"""Of one holder."""
_MOST_SESSIONS_OF_AN_INSTANCE: Final = 64
_MOST_BYTES_BESIDE_ARGUMENTS: Final = 2 * MAX_TOKEN_LENGTH
_CANCELLING_SECONDS: Final = 1
_HANG_UP_SECONDS: Final = 0.5
_MOST_CONCURRENCY: Final = 10_000
_LONGEST_DRAIN: Final = 3600

_log = logging.getLogger("capneg")


@dataclass(frozen=True)
class Settings:
    concurrency: int
    drain: float
    max_silence: float

    def __post_init__(self) -> None:
        if not (type(self.concurrency) is int and 1 <= self.concurrency <= _MOST_CONCURRENCY):
            problem = f"must be a whole number from 1 to {_MOST_CONCURRENCY:,}"
            raise InvalidInput(problem, field="concurrency")
        if not (isinstance(self.drain, int | float) and 0 <= self.drain <= _LONGEST_DRAIN):
            raise InvalidInput(f"must be from 0 to {_LONGEST_DRAIN} seconds", field="drain")


class Replica:
    """Made by `Agent.serve`. `secrets` are the files of the agent's credentials."""

    def __init__(
        self,
        channel: Channel,
        check_definition: Callable[[Agreement, str], None],
        secrets: Sequence[Path],
        settings: Settings,
    ) -> None:
        self.id = new_id()
        self.channel = channel
        self.voucher = ""
        self.service: Service
        self._check_definition = check_definition
        self._secrets = secrets = [*secrets, *_secrets_of_stacks(secrets)]
        self._settings = settings
        self._verifier = GrantVerifier(channel, settings.max_silence, secrets)
        self._board = Switchboard(channel.bus_for_calls(), channel.name, channel.address)
        self._holders: dict[str, _Holder] = {}
        self.allowances: WeakValueDictionary[str, Allowance] = WeakValueDictionary()
        self._after: tuple[int, ...] = ()
        self._listed_at = 0.0
        self._bell: Subscription | None = None
        self._tasks: list[asyncio.Task[None]] = []

    async def serve(
        self,
        functions: Mapping[str, Function],
        descriptor: Descriptor,
        settings: Settings,
        advertise: Callable[[], Awaitable[None]],
        timeout: float,
    ) -> None:
        """It is reachable before it is advertised. If its first start fails, nothing is left."""
        catalogue = Catalogue(functions, descriptor, self._secrets)
        if self._tasks:
            if settings != self._settings:
                problem = "concurrency, drain and max_silence must stay as they were first served"
                raise InvalidInput(problem)
            earlier, self.service.catalogue = self.service.catalogue, catalogue
            try:
                await advertise()
            except InvalidInput:
                self.service.catalogue = earlier
                raise
            return
        guard = Guard(self._verifier, self._check_definition)
        threads = ThreadPoolExecutor(settings.concurrency, "capneg-call")
        self.service = Service(guard, catalogue, Slots(settings.concurrency), threads)
        try:
            await self._start(timeout)
            await advertise()
        except BaseException:
            await self._shut()
            raise

    async def stop(self) -> None:
        """Take no new call, and give those that run a while to finish."""
        service = self.service
        service.is_draining = True
        try:
            for session in list(self._board.sessions.values()):
                await session.send(Leaving())
            await self._wait_for_calls(self._settings.drain)
            for each in list(service.running):
                await each.stop(_closing())
            await self._wait_for_calls(_CANCELLING_SECONDS)
            await self._wait_for_callers()
        finally:
            await self._shut()

    async def _start(self, timeout: float) -> None:
        changed = asyncio.Event()
        await self._verifier.start(timeout)
        self._verifier.on_change(changed.set)
        await self._board.start()
        # First, so that no grant falls between the list and the notifications.
        subject = wire.to_agent(self.channel.name, "bell.holder")
        self._bell = await self._board.bus.subscribe(subject, cb=self._rung)
        await self._list_holders(timeout)
        self._tasks = [
            asyncio.create_task(self._keep_listing()),
            asyncio.create_task(self._keep_reviewing(changed)),
        ]

    async def _shut(self) -> None:
        await end(*self._tasks)
        await unsubscribe(self._bell)
        await self._board.stop()
        self.service.threads.shutdown(wait=False)
        await self._verifier.close()

    async def _wait_for_calls(self, seconds: float) -> None:
        if tasks := {each.task for each in self.service.running}:
            await asyncio.wait(tasks, timeout=seconds)

    async def _wait_for_callers(self) -> None:
        """A caller hangs up once it has read all. Until then a call may be on its way, and is to be
        told that it did not start."""
        deadline = time.monotonic() + _HANG_UP_SECONDS
        while self._board.sessions and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.005)

    async def _rung(self, message: Msg) -> None:
        await self._admit(message.data.decode())

    async def _admit(self, name: str) -> None:
        if name not in self._holders and len(self._holders) < _MOST_HOLDERS:
            self._holders[name] = _Holder(self._board, name, self)
            await self._holders[name].open()
        if holder := self._holders.get(name):
            holder.named_at = time.monotonic()

    async def _list_holders(self, timeout: float) -> None:
        began = time.monotonic()
        after = self._after if began < self._listed_at + _RELIST_SECONDS else ()
        ask = partial(self.channel.ask, wire.ListHolders, wire.HolderList, after=after)
        try:
            found = await with_retries(ask, timeout)
        except InvalidInput as error:
            if error.code != "malformed":
                raise
            problem = f"the workers are older than calls over the bus: upgrade them ({error})"
            raise InvalidInput(problem, code=error.code) from None
        self.voucher, self._after = found.voucher, found.after
        for name in found.holders:
            await self._admit(name)
        if not after:
            self._listed_at = began
            for name, holder in list(self._holders.items()):
                if holder.named_at < began and not any(each.is_busy for each in holder.sessions):
                    await self._holders.pop(name).close()

    async def _keep_listing(self) -> None:
        """A notification may be lost, and the voucher must stay recent."""
        with self.channel.notifications.watch() as reconnected:
            while True:
                await pause(random.uniform(*_POLL_SECONDS), reconnected)
                try:
                    await self._list_holders(DEFAULT_TIMEOUT)
                except Error as error:
                    _log.info("%s cannot list its holders: %s", self.channel.name, error)

    async def _keep_reviewing(self, changed: asyncio.Event) -> None:
        while True:
            await pause(TICK_SECONDS, changed)
            for each in list(self.service.running):
                await each.review()


class _Holder(Peer):
    def __init__(self, board: Switchboard, name: str, replica: Replica) -> None:
        super().__init__(board, name, "hello")
        self.replica = replica
        self.named_at = 0.0
        """When the broker last said that it holds a grant."""
        agent, instance = split_address(name)
        self.allowance = replica.allowances.setdefault(agent, Allowance())
        self._most_sessions = _MOST_SESSIONS_OF_AN_INSTANCE if instance else _MOST_SESSIONS

    async def tick(self) -> None:
        await super().tick()
        self.allowance.offer()

    async def greeted(self, data: bytes) -> None:
        hello, replica = msgspec.json.decode(body_of(data), type=Hello), self.replica
        channel = replica.channel
        if (
            replica.id in hello.known
            or replica.service.is_draining
            or not replica.voucher
            or len(self.sessions) >= self._most_sessions
            or (hello.broker, hello.provider, hello.holder)
            != (channel.issuer, channel.name, self.name)
            or not self.handshakes.take()
            or not PublicKey(hello.key).has_signed("hello", data)
        ):
            return
        # A new key for each hello, so that one which is replayed opens a session of no use.
        exchange, session = KeyExchange(), new_id()
        await _Session(self, exchange.as_replica(hello.exchange_key), session, hello.key).open()
        welcome = Welcome(
            v=wire.VERSION,
            hello=digest(data),
            exchange_key=exchange.public,
            replica=replica.id,
            session=session,
            calls=len(replica.service.running),
            voucher=replica.voucher,
        )
        subject = call_subject(self.name, channel.name, f"welcome.{hello.link}")
        await self.board.publish(subject, channel.key.frame("welcome", welcome))


class _Session(Session):
    def __init__(self, holder: _Holder, keys: tuple[bytes, bytes], name: str, key: str) -> None:
        super().__init__(holder, keys, (f"{name}.replica", f"{name}.caller"))
        self._holder = holder
        self._key = key
        self._calls: dict[int, Execution] = {}
        self._reservations = Reservations(holder.allowance, self)
        self._free_refusals = MAX_OPEN_CALLS
        """A caller cannot know that there is no room until it is told. Then it must reserve."""

    @property
    def is_busy(self) -> bool:
        return bool(self._calls or self._reservations)

    async def receive(self, frame: Frame, size: int) -> bool:
        match frame:
            case Call() if frame.id not in self._calls:
                return await self._start(frame, size)
            case Reserve() if frame.id not in self._reservations:
                return await self._reserve(frame)
            case Credit() if call := self._calls.get(frame.id):
                return call.give_credit(frame.amount)
            case Renew() if call := self._calls.get(frame.id):
                call.renew(frame.token)
            case Cancel() if call := self._calls.get(frame.id):
                call.cancel()
                return call.has_started
            case Cancel():
                self._reservations.cancel(frame.id)
            case Leaving():
                await self.close("it has gone")
        return False

    async def leave(self, cause: str) -> None:
        """Once it is closed, a late copy of a call would bounce as if the call had never come."""
        problem = f"the replica of {self.board.name} was lost, and the call may have run: {cause}"
        for call_id in list(self._calls):
            lost = Unavailable(problem, code="replica_lost")
            await self.send(failure_of(call_id, lost, started=True))
        await super().leave(cause)

    def ended(self, cause: str) -> None:
        if self._calls:
            _log.info("%s's calls are cancelled: %s", self._holder.name, cause)
        self._reservations.cancel(*self._reservations.waiting, *self._reservations.ready)
        for call in list(self._calls.values()):
            call.cancel()

    @property
    def _is_full(self) -> bool:
        return len(self._calls) + len(self._reservations) >= MAX_OPEN_CALLS

    async def _reserve(self, frame: Reserve) -> bool:
        if self._is_full or frame.size > self.board.largest_frame:
            await self._refuse(frame.id)
            return False
        self._reservations.add(frame.id, frame.size)
        return True

    async def _start(self, call: Call, size: int) -> bool:
        allowance, service = self._holder.allowance, self._holder.replica.service
        # The rest of the frame is kept too, and has room only for a token and a trace.
        needed = max(len(call.arguments), size - _MOST_BYTES_BESIDE_ARGUMENTS)
        if call.reservation is not None:
            kept = self._reservations.use(call.reservation, needed)
            is_fair = kept is not None
            self._free_refusals = min(self._free_refusals + is_fair, MAX_OPEN_CALLS)
        else:
            may_start = not (self._is_full or self._holder.is_wasteful)
            kept = needed if may_start and allowance.take(needed) else None
            is_fair = needed <= MAX_UNRESERVED_BYTES and self._free_refusals > 0
        if kept is None or service.is_draining:
            if kept is not None:
                allowance.release(kept)
            self._free_refusals -= is_fair
            await self._refuse(call.id)
            return is_fair
        on_end = partial(self._forget, call.id, kept)
        # In an empty context: a subscription's task has that of whoever made it.
        start = contextvars.Context().run
        self._calls[call.id] = start(Execution, service, self, self._key, call, on_end)
        return True

    async def _refuse(self, number: int) -> None:
        problem = f"{self.board.name} has too many of {self._holder.name}'s calls in hand"
        is_draining = self._holder.replica.service.is_draining
        refusal = _closing() if is_draining else Unavailable(problem, code="busy")
        await self.send(failure_of(number, refusal, started=False))

    def _forget(self, call_id: int, size: int) -> None:
        del self._calls[call_id]
        self._holder.allowance.release(size)


def _secrets_of_stacks(files: Sequence[Path]) -> list[Path]:
    """Credentials that are used from a deployment's folder lie beside all its other keys."""
    folders = {each.parent.parent for each in files if each.parent.name == "agents"}
    return [each for each in folders if os.path.exists(each / "state.json")]  # noqa: PTH110


def _closing() -> Unavailable:
    return Unavailable("the replica is closing, and cancelled the call", code="closing")
