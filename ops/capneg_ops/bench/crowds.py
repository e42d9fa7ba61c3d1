"""Load that one process could not make with whole clients: a flood, and thousands of providers.

Each agent still has the client's own `Channel`, which makes its frames and reads the replies. Only
the connection is shared, and nothing is retried.
"""

import asyncio
import contextlib
import functools
import itertools
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, Final, Self

from msgspec import Raw
from nats.aio.client import Client
from nats.aio.msg import Msg

from capneg._client import Channel, heartbeat_timing
from capneg._clock import now_millis
from capneg._readers import read_credentials
from capneg._tasks import end
from capneg_ops.bench.harness import PATIENCE_SECONDS, Testbed
from capneg_ops.bench.load import connect_plain, for_each, sleep_until
from capneg_ops.bench.remote import RemoteObject, in_subprocess
from capneg_ops.bench.workload import REQUESTS_EACH, Workload
from capneg_schemas import wire
from capneg_schemas.credentials import AgentCredentials, BusAccess
from capneg_schemas.documents import Descriptor, Request, convert
from capneg_schemas.encoding import canonical
from capneg_schemas.signing import PrivateKey

_FLOOD_DEADLINE_SECONDS: Final = 2
"""As long as the client waits for its first answer."""
_READ_ONE_IN: Final = 50
"""Of a flood's replies. The generator shares its cores with what it measures."""
_MOST_UNANSWERED_HEARTBEATS: Final = 256


class _Speaker(Channel):
    """It is never opened."""

    def frame(self, message: wire.Message) -> bytes:
        return self._frame(message, self._mac_keys_for(message))

    def read(self, message: wire.Message, response: Msg) -> wire.Reply:
        return self._read_reply(self._mac_keys_for(message), response)


class Crowd:
    """It sends either a flood or heartbeats, until `pause`."""

    def __init__(self, bus: Client, folder: Path, workload: Workload) -> None:
        self._bus = bus
        self._workload = workload
        self._speaker = functools.cache(functools.partial(_speaker, folder))
        self._serials = itertools.count()
        self._awaited: dict[str, Callable[[Msg], object]] = {}
        self._sending: asyncio.Task[None] | None = None
        self._counts: Counter[str] = Counter()
        self._since = 0.0
        self._heartbeats: list[tuple[str, dict[str, Any]]] = []
        self._next_heartbeat = 0
        offer = convert(workload.descriptor("coder"), Descriptor, "descriptor")
        self._interval = sum(heartbeat_timing(wire.presence_seconds(offer))[1]) / 2

    @classmethod
    async def start(cls, access: BusAccess, folder: Path, workload: Workload) -> Self:
        crowd = cls(await connect_plain(access), folder, workload)
        await crowd._bus.subscribe(f"{wire.inbox('*')}.crowd.*", cb=crowd._receive)
        return crowd

    async def flood(self, name: str, provider: str, rate: float) -> None:
        """One agent repeats its usual requests at that rate, whatever it is told."""
        documents = (self._workload.request(name, number) for number in range(REQUESTS_EACH))
        requests = [Raw(canonical(convert(each, Request, "request")).json) for each in documents]
        speaker = self._speaker(name)

        def count(message: wire.Message, response: Msg) -> None:
            reply = speaker.read(message, response)
            self._counts[reply.code if isinstance(reply, wire.Failed) else "decided"] += (
                _READ_ONE_IN
            )

        async def send(number: int) -> None:
            fields = {"provider": provider, "request": requests[number % len(requests)]}
            once = {"key": secrets.token_urlsafe(16), "started": now_millis()}
            message = speaker.message(wire.Negotiate, _FLOOD_DEADLINE_SECONDS, fields | once)
            is_read = number % _READ_ONE_IN == 0
            await self._send(message, functools.partial(count, message) if is_read else None)

        await self._begin(send, lambda: rate)

    async def advertise(self, providers: Sequence[str]) -> None:
        async def advertise(name: str) -> None:
            offer = canonical(convert(self._workload.descriptor(name), Descriptor, "descriptor"))
            fields = {"replica": secrets.token_urlsafe(9), "generation": 1}
            speaker, answer = self._speaker(name), asyncio.Future[Msg]()
            whole = fields | {"descriptor": Raw(offer.json)}
            message = speaker.message(wire.Advertise, PATIENCE_SECONDS, whole)
            await self._send(message, answer.set_result)
            reply = speaker.read(message, await asyncio.wait_for(answer, PATIENCE_SECONDS))
            if isinstance(reply, wire.Failed):
                raise RuntimeError(f"{name} could not advertise: {reply.message}")
            self._heartbeats.append((name, fields | {"digest": offer.digest}))

        await for_each(providers, advertise)

    async def heartbeat(self) -> None:
        """All that have advertised, or do so later, take turns: each as often as a client would."""
        room = asyncio.Semaphore(_MOST_UNANSWERED_HEARTBEATS)

        def count(message: wire.Message, response: Msg) -> None:
            room.release()
            reply = self._speaker(message.agent).read(message, response)
            is_present = isinstance(reply, wire.Standing) and reply.generation
            self._counts["present" if is_present else "not_present"] += 1

        async def send(_: int) -> None:
            await room.acquire()
            self._next_heartbeat = (self._next_heartbeat + 1) % len(self._heartbeats)
            name, fields = self._heartbeats[self._next_heartbeat]
            message = self._speaker(name).message(wire.Heartbeat, PATIENCE_SECONDS, fields)
            await self._send(message, functools.partial(count, message))

        await self._begin(send, lambda: len(self._heartbeats) / self._interval)

    async def heartbeats_due(self) -> float:
        """In a second."""
        return len(self._heartbeats) / self._interval

    async def tally(self) -> dict[str, float]:
        """What was sent since the sending last began, and what came of it."""
        seconds = time.perf_counter() - self._since
        return {f"{kind}_per_s": count / seconds for kind, count in self._counts.items()}

    async def pause(self) -> None:
        if self._sending and self._sending.done() and not self._sending.cancelled():
            self._sending.result()
        await end(self._sending)

    async def _begin(
        self, send: Callable[[int], Awaitable[None]], rate: Callable[[], float]
    ) -> None:
        async def keep_sending() -> None:
            due = self._since
            for number in itertools.count():
                await send(number)
                self._counts["sent"] += 1
                await sleep_until(due := due + 1 / rate())
                if number % _READ_ONE_IN == 0:
                    await asyncio.sleep(0)  # One that is behind must still hear `pause`.

        await self.pause()
        self._counts, self._since = Counter(), time.perf_counter()
        self._sending = asyncio.create_task(keep_sending())

    async def _send(self, message: wire.Message, on_reply: Callable[[Msg], object] | None) -> None:
        name = message.agent
        inbox = f"{wire.inbox(name)}.{'crowd' if on_reply else 'unread'}.{next(self._serials)}"
        if on_reply:
            self._awaited[inbox] = on_reply
        subject = wire.from_agent(name, wire.kind_of(message))
        await self._bus.publish(subject, self._speaker(name).frame(message), inbox)

    async def _receive(self, response: Msg) -> None:
        if on_reply := self._awaited.pop(response.subject, None):
            on_reply(response)


def _speaker(folder: Path, name: str) -> _Speaker:
    credentials = read_credentials(folder / f"{name}.creds", AgentCredentials)
    return _Speaker(credentials, PrivateKey(credentials.private_key or ""))


@contextlib.asynccontextmanager
async def running_crowd(testbed: Testbed, workload: Workload) -> AsyncIterator[RemoteObject[Crowd]]:
    access = testbed.user("crowd", [wire.FROM_ANY_AGENT], [f"{wire.inbox('*')}.>"])
    async with in_subprocess(Crowd.start, access, testbed.folder.agents, workload) as crowd:
        yield crowd
