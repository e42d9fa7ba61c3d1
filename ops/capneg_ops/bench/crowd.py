"""Many agents over one connection, speaking the wire protocol with as little work as it allows.

Each message is signed by its own agent, so a worker does all that it would for a real one. The
replies' signatures go unchecked: the load generator shares its cores with what it measures.
"""

import asyncio
import contextlib
import functools
import itertools
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final, Self

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg

from capneg._clock import now_millis
from capneg._readers.credentials import read_credentials
from capneg_ops.bench import plain, workload
from capneg_ops.bench.load import IN_FLIGHT, Round, closed_loop, for_each
from capneg_ops.bench.stage import Stage
from capneg_schemas import subjects
from capneg_schemas.credentials import AgentCredentials, BusAccess
from capneg_schemas.signing import PrivateKey, body_of

_PATIENCE_SECONDS: Final = 5
_ATTEMPTS: Final = 6

Fields = dict[str, Any]


class Answer(msgspec.Struct, frozen=True):
    """As much of any reply as the benchmark needs."""

    token: str | None = None
    error: str | None = None
    code: str = ""
    message: str = ""
    generation: int = 0
    digest: str = ""


_DECODER: Final = msgspec.json.Decoder(Answer)


def setting_of(stage: Stage) -> tuple[BusAccess, Path]:
    """The arguments of `Crowd.start`."""
    access = stage.user("crowd", [subjects.FROM_ANY_AGENT], [f"{subjects.inbox('*')}.>"])
    return access, stage.folder.agents


def names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}-{number}" for number in range(count)]


def asking(provider: str, request: workload.Document, started: int) -> Fields:
    key = secrets.token_hex(12)
    return {"provider": provider, "request": request, "key": key, "started": started}


class Crowd:
    def __init__(self, bus: Client, folder: Path) -> None:
        self._bus = bus
        self._identity = functools.cache(functools.partial(_identity, folder))
        self._serials = itertools.count()
        self._waiting: dict[int, Callable[[Answer], object]] = {}

    @classmethod
    async def start(cls, access: BusAccess, folder: Path) -> Self:
        crowd = cls(await plain.connect(access), folder)
        await crowd._bus.subscribe(f"{subjects.inbox('*')}.crowd.*", cb=crowd._hear)
        return crowd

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
        fields = asking(provider, request, now_millis())
        if (await self._ask(request["agent"], "negotiate", fields)).token is None:
            raise RuntimeError(f"{request['agent']} was refused a grant for {provider}")

    async def _ask(self, name: str, kind: str, fields: Fields) -> Answer:
        answer = Answer(error="unavailable", message="no worker answered")
        for _ in range(_ATTEMPTS):
            reply: asyncio.Future[Answer] = asyncio.Future()
            frame = self._frame(name, kind, fields, now_millis(), _PATIENCE_SECONDS)
            await self._send(name, kind, frame, reply.set_result)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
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
        self, name: str, kind: str, frame: bytes, hear: Callable[[Answer], object]
    ) -> None:
        serial = next(self._serials)
        self._waiting[serial] = hear
        inbox = f"{subjects.inbox(name)}.crowd.{serial}"
        await self._bus.publish(subjects.from_agent(name, kind), frame, inbox)

    async def _hear(self, message: Msg) -> None:
        # An empty message is NATS saying that no worker listens, which is as good as silence.
        hear = self._waiting.pop(int(message.subject.rpartition(".")[2]), None)
        if hear and message.data:
            hear(_DECODER.decode(body_of(message.data)))


def _identity(folder: Path, name: str) -> tuple[str, PrivateKey]:
    credentials = read_credentials(folder / f"{name}.creds", AgentCredentials)
    return credentials.broker.issuer, PrivateKey(credentials.private_key or "")
