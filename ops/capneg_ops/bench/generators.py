"""The load generators. Each runs in a process of its own."""

import asyncio
import contextlib
import functools
import itertools
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple, Self

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg

import capneg
from capneg._clock import now_millis
from capneg._readers import read_credentials
from capneg_ops.bench import workload
from capneg_ops.bench.harness import Testbed
from capneg_ops.bench.load import (
    IN_FLIGHT,
    Round,
    closed_loop,
    connect_plain,
    for_each,
    open_loop,
    sleep_until,
)
from capneg_schemas import wire
from capneg_schemas.credentials import AgentCredentials, BusAccess
from capneg_schemas.signing import PrivateKey, body_of

_TIMEOUT_SECONDS: Final = 5
_ATTEMPTS: Final = 6

Fields = dict[str, Any]

DEADLINE_SECONDS: Final = 2
"""As long as the client waits for its first answer."""

_MOST_FRAMES: Final = 400_000
_TRIAL_FRAMES: Final = 200


class WireReply(msgspec.Struct, frozen=True):
    """As much of any reply as the benchmark needs."""

    token: str | None = None
    error: str | None = None
    code: str = ""
    message: str = ""
    generation: int = 0
    digest: str = ""


_DECODER: Final = msgspec.json.Decoder(WireReply)


def generator_arguments(testbed: Testbed) -> tuple[BusAccess, Path]:
    """The arguments of `LoadGenerator.start`."""
    access = testbed.user("load", [wire.FROM_ANY_AGENT], [f"{wire.inbox('*')}.>"])
    return access, testbed.folder.agents


def negotiate_fields(provider: str, request: workload.Document, started: int) -> Fields:
    key = secrets.token_hex(12)
    return {"provider": provider, "request": request, "key": key, "started": started}


class LoadGenerator:
    """Many agents over one connection, speaking the wire protocol with as little work as it allows.

    Each message is signed by its own agent, so a worker does all that it would for a real one. The
    replies' signatures go unchecked: the generator shares its cores with what it measures.
    """

    def __init__(self, bus: Client, folder: Path) -> None:
        self._bus = bus
        self._identity = functools.cache(functools.partial(_identity, folder))
        self._serials = itertools.count()
        self._waiting: dict[int, Callable[[WireReply], object]] = {}

    @classmethod
    async def start(cls, access: BusAccess, folder: Path) -> Self:
        generator = cls(await connect_plain(access), folder)
        await generator._bus.subscribe(f"{wire.inbox('*')}.load.*", cb=generator._on_message)
        return generator

    async def keep_busy(self, requesters: Sequence[str], provider: str, seconds: float) -> Round:
        requests = itertools.cycle([workload.request(name) for name in requesters])
        return await closed_loop(
            lambda: self._negotiate(provider, next(requests)), IN_FLIGHT, seconds
        )

    async def negotiate_mixed(self, requesters: Sequence[str], provider: str, count: int) -> None:
        """Every other request is like none before it."""

        async def negotiate(number: int) -> None:
            name = requesters[number // 2 % len(requesters)]
            serial = next(self._serials) if number % 2 else None
            await self._negotiate(provider, workload.request(name, serial))

        await for_each(range(count), negotiate)

    async def _negotiate(self, provider: str, request: workload.Document) -> None:
        fields = negotiate_fields(provider, request, now_millis())
        if (await self._ask(request["agent"], "negotiate", fields)).token is None:
            raise RuntimeError(f"{request['agent']} was refused a grant for {provider}")

    async def _ask(self, name: str, kind: str, fields: Fields) -> WireReply:
        answer = WireReply(error="unavailable", message="no worker answered")
        for _ in range(_ATTEMPTS):
            reply: asyncio.Future[WireReply] = asyncio.Future()
            frame = self._frame(name, kind, fields, now_millis(), _TIMEOUT_SECONDS)
            await self._send(name, kind, frame, reply.set_result)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    answer = await asyncio.shield(reply)
            if answer.error != "unavailable":
                break
            await asyncio.sleep(0.3)
        if answer.error:
            raise RuntimeError(f"{name}'s {kind} failed: {answer.message}")
        return answer

    def _frame(self, name: str, kind: str, fields: Fields, sent: int, seconds: float) -> bytes:
        issuer, key = self._identity(name)
        envelope = {"v": 1, "type": kind, "broker": issuer, "agent": name}
        times = {"sent": sent, "deadline": sent + int(1000 * seconds)}
        return key.frame("message", {**envelope, "nonce": secrets.token_hex(12), **times, **fields})

    async def _send(
        self, name: str, kind: str, frame: bytes, on_reply: Callable[[WireReply], object]
    ) -> None:
        serial = next(self._serials)
        self._waiting[serial] = on_reply
        inbox = f"{wire.inbox(name)}.load.{serial}"
        await self._bus.publish(wire.from_agent(name, kind), frame, inbox)

    async def _on_message(self, message: Msg) -> None:
        # An empty message is NATS saying that no worker listens, which is as good as silence.
        on_reply = self._waiting.pop(int(message.subject.rpartition(".")[2]), None)
        if on_reply and message.data:
            on_reply(_DECODER.decode(body_of(message.data)))


def _identity(folder: Path, name: str) -> tuple[str, PrivateKey]:
    credentials = read_credentials(folder / f"{name}.creds", AgentCredentials)
    return credentials.broker.issuer, PrivateKey(credentials.private_key or "")


class LoadPlan(NamedTuple):
    requesters: Sequence[str]
    provider: str
    rate: float
    seconds: float


class LoadResult(NamedTuple):
    sent: int
    seconds: float
    """How long the sending took: longer than planned if the generator fell behind."""
    granted: list[tuple[float, float]]
    """When each grant was due to be asked for and when it arrived, in seconds from the start."""
    refused: Counter[str]

    def useful_rate(self, since: float) -> float:
        """Of the grants that met their deadline, and arrived from then until the sending ended."""
        useful = sum(
            since <= arrived <= self.seconds and arrived - due <= DEADLINE_SECONDS
            for due, arrived in self.granted
        )
        return useful / (self.seconds - since)

    def details(self) -> dict[str, float]:
        refusals = {f"{code}_count": count for code, count in self.refused.items()}
        unanswered = self.sent - len(self.granted) - self.refused.total()
        counts = {"granted_count": len(self.granted), **refusals, "unanswered_count": unanswered}
        return {"offered_per_s": self.sent / self.seconds, **counts}


class FixedRateGenerator(LoadGenerator):
    """Negotiates at a fixed rate, whatever comes back. It signs every message beforehand."""

    _start: float
    _plan: LoadPlan
    _frames: list[tuple[float, str, bytes]]

    async def prepare(self, plan: LoadPlan) -> float:
        """Returns the time at which `send_all` begins, since each frame states when it is sent."""
        count = min(_MOST_FRAMES, max(1, round(plan.rate * plan.seconds)))
        self._plan, lead = plan, 0.0
        for number in (_TRIAL_FRAMES, count, count, count):
            began = time.time()
            self._start = began + lead
            self._frames = self._signed(number)
            if time.time() < self._start:
                return self._start
            lead = 0.1 + 1.5 * (time.time() - began) * count / number
        raise RuntimeError("the machine is too busy to sign the frames in time")

    async def send_all(self) -> LoadResult:
        """Returns once all are answered or past their deadline, and the worker answers again."""
        granted: list[tuple[float, float]] = []
        refused: Counter[str] = Counter()

        def on_reply(due: float, answer: WireReply) -> None:
            if answer.token:
                granted.append((due, time.time() - self._start))
            else:
                refused[answer.code or "rejected"] += 1

        for due, name, frame in self._frames:
            await sleep_until(self._start + due, time.time)
            await self._send(name, "negotiate", frame, partial(on_reply, due))
        seconds = time.time() - self._start + 1 / self._plan.rate
        while self._waiting and time.time() < self._start + seconds + DEADLINE_SECONDS:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        await self._ask(self._plan.provider, "list_keys", {})
        self._waiting.clear()
        return LoadResult(len(self._frames), seconds, granted, refused)

    def _signed(self, count: int) -> list[tuple[float, str, bytes]]:
        plan, frames = self._plan, []
        requests = itertools.cycle([workload.request(name) for name in plan.requesters])
        for number, request in zip(range(count), requests, strict=False):
            due, name = number / plan.rate, request["agent"]
            sent = int(1000 * (self._start + due))
            fields = negotiate_fields(plan.provider, request, sent)
            frames.append(
                (due, name, self._frame(name, "negotiate", fields, sent, DEADLINE_SECONDS))
            )
        return frames


class Requester:
    """An agent that negotiates the workload through the public client."""

    def __init__(self, agent: capneg.Agent, providers: Sequence[str], ttl: str | None) -> None:
        self._agent = agent
        self._providers = itertools.cycle(providers)
        self._serials = itertools.count()
        self._request = workload.request(agent.name) | ({"ttl": ttl} if ttl else {})

    @classmethod
    async def start(
        cls, credentials: Path, providers: Sequence[str], ttl: str | None = None
    ) -> Self:
        """It asks the providers in turn. Here it asks each once, which fills the cache."""
        requester = cls(await capneg.connect(credentials, timeout=30), providers, ttl)
        for provider in providers:
            await requester._agent.negotiate(provider, requester._request)
        return requester

    async def keep_busy(self, in_flight: int, seconds: float, *, cached: bool = True) -> Round:
        return await closed_loop(
            self.negotiate_cached if cached else self.negotiate_uncached, in_flight, seconds
        )

    async def keep_pace(self, rate: float, seconds: float) -> Round:
        return await open_loop(self.negotiate_cached, rate, seconds)

    async def negotiate_cached(self) -> None:
        grant = await self._agent.negotiate(next(self._providers), self._request)
        if not grant.cached:
            raise RuntimeError("a repeated request was not answered from the cache")

    async def negotiate_uncached(self) -> None:
        request = workload.request(self._agent.name, next(self._serials))
        if (await self._agent.negotiate(next(self._providers), request)).cached:
            raise RuntimeError("a new request was answered from the cache")


class RequesterPool:
    """Requesters with a connection each and one call at a time, so that no call is bundled."""

    def __init__(self, idle: list[Requester]) -> None:
        self._idle = idle

    @classmethod
    async def start(cls, credentials: Sequence[Path], providers: Sequence[str]) -> Self:
        return cls([await Requester.start(each, providers) for each in credentials])

    async def keep_busy(self, seconds: float) -> Round:
        return await closed_loop(self.negotiate_cached, len(self._idle), seconds)

    async def negotiate_cached(self) -> None:
        requester = self._idle.pop()
        await requester.negotiate_cached()
        self._idle.append(requester)
