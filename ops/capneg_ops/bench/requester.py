"""An agent that negotiates the workload through the public client, as an actor."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import capneg
from capneg_ops.bench import workload
from capneg_ops.bench.load import Round, closed_loop, open_loop


class Requester:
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
        return await closed_loop(self._repeat if cached else self._vary, in_flight, seconds)

    async def keep_pace(self, rate: float, seconds: float) -> Round:
        return await open_loop(self._repeat, rate, seconds)

    async def _repeat(self) -> None:
        grant = await self._agent.negotiate(next(self._providers), self._request)
        if not grant.cached:
            raise RuntimeError("a repeated request was not answered from the cache")

    async def _vary(self) -> None:
        request = workload.request(self._agent.name, next(self._serials))
        if (await self._agent.negotiate(next(self._providers), request)).cached:
            raise RuntimeError("a new request was answered from the cache")


class Requesters:
    """Each has one call at a time on its own connection, so none of them are bundled."""

    def __init__(self, idle: list[Requester]) -> None:
        self._idle = idle

    @classmethod
    async def start(cls, credentials: Sequence[Path], providers: Sequence[str]) -> Self:
        return cls([await Requester.start(each, providers) for each in credentials])

    async def keep_busy(self, seconds: float) -> Round:
        return await closed_loop(self._repeat, len(self._idle), seconds)

    async def _repeat(self) -> None:
        requester = self._idle.pop()
        await requester._repeat()
        self._idle.append(requester)
