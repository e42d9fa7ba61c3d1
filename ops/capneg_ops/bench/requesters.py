"""Separate agents, each with the public client and a connection of its own, in one process."""

import contextlib
import gc
import itertools
from collections import deque
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Self

import capneg
from capneg_ops.bench.harness import PATIENCE_SECONDS, Testbed, show_step
from capneg_ops.bench.load import Round, closed_loop, for_each, open_loop
from capneg_ops.bench.remote import RemoteObject, in_subprocess
from capneg_ops.bench.workload import REQUESTS_EACH, Document, Workload, agent_names


class _Requester:
    def __init__(self, agent: capneg.Agent, workload: Workload, ttl: str | None) -> None:
        self.agent = agent
        self.provider = ""
        self.answers: set[tuple[int, str]] = set()
        """Those not yet checked: the request's number, and the outcome."""
        lifetime = {"ttl": ttl} if ttl else {}
        self._requests = (
            (n, workload.request(agent.name, n) | lifetime) for n in itertools.count()
        )
        self._usual = itertools.cycle(list(itertools.islice(self._requests, REQUESTS_EACH)))
        self._drawn: deque[tuple[int, Document]] = deque()

    def draw(self, count: int) -> None:
        self._drawn += itertools.islice(self._requests, max(0, count - len(self._drawn)))

    async def negotiate(self, *, is_new: bool = False) -> None:
        if is_new:
            self.draw(1)
        number, request = self._drawn.popleft() if is_new else next(self._usual)
        try:
            grant = await self.agent.negotiate(self.provider, request)
        except capneg.Rejected:
            self.answers.add((number, "rejected"))
            return
        if is_new and grant.cached:
            raise RuntimeError("a new request was answered from the cache")
        self.answers.add((number, grant.decision.outcome))


class Requesters:
    """They take turns, and at a fixed concurrency none has more than one call in flight."""

    def __init__(self, workload: Workload, members: list[_Requester]) -> None:
        self._workload = workload
        self._members = members

    @classmethod
    async def start(cls, workload: Workload, credentials: Sequence[Path], ttl: str | None) -> Self:
        agents = [await capneg.connect(each, timeout=PATIENCE_SECONDS) for each in credentials]
        return cls(workload, [_Requester(agent, workload, ttl) for agent in agents])

    async def turn_to(self, providers: Sequence[str]) -> None:
        """Each takes one of the providers, and asks its usual requests, which fills the cache."""
        for member, provider in zip(self._members, itertools.cycle(providers)):
            member.provider = provider
        for _ in range(REQUESTS_EACH):
            await for_each(self._members, _Requester.negotiate)

    async def draw(self, count: int) -> None:
        """Have that many new requests ready, so that drawing them is not timed."""
        for member in self._members:
            member.draw(count // len(self._members))
        gc.freeze()

    async def keep_busy(self, seconds: float, *, alone: bool = False, new: bool = False) -> Round:
        idle = deque(self._members)

        async def negotiate() -> None:
            await (member := idle.popleft()).negotiate(is_new=new)
            idle.append(member)

        return await closed_loop(negotiate, 1 if alone else len(idle), seconds)

    async def keep_pace(self, rate: float, seconds: float) -> Round:
        turns = itertools.cycle(self._members)
        return await open_loop(lambda: next(turns).negotiate(), rate, seconds)

    async def negotiate_mixed(self, count: int, new_every: int) -> None:
        turns = zip(range(count), itertools.cycle(self._members))
        await for_each(turns, lambda turn: turn[1].negotiate(is_new=turn[0] % new_every == 0))

    async def take_grants(self, providers: Sequence[str], count: int) -> None:
        """That many for each provider, which last an hour."""

        async def take(turn: tuple[str, _Requester]) -> None:
            provider, agent = turn[0], turn[1].agent
            request = self._workload.whole_request(agent.name) | {"ttl": "1h"}
            for _ in range(count):
                await agent.negotiate(provider, request)

        await for_each(zip(providers, itertools.cycle(self._members)), take)

    async def check(self) -> None:
        """Raises unless every answer so far had the outcome that `capneg.decide` gives."""
        for member in self._members:
            while member.answers:
                number, outcome = member.answers.pop()
                request = self._workload.request(member.agent.name, number)
                if outcome != (expected := self._workload.outcome(request)):
                    raise RuntimeError(f"the broker says {outcome}, not {expected}, to {request}")


@contextlib.asynccontextmanager
async def requesting(
    testbed: Testbed,
    workload: Workload,
    count: int,
    providers: Sequence[str] = ("coder",),
    ttl: str | None = None,
    prefix: str = "planner",
) -> AsyncIterator[RemoteObject[Requesters]]:
    """Enrol and connect that many. Their answers are checked at the end."""
    await testbed.enrol(names := agent_names(prefix, count))
    credentials = list(map(testbed.credentials, names))
    async with in_subprocess(Requesters.start, workload, credentials, ttl) as requesters:
        await requesters.call(Requesters.turn_to, providers)
        yield requesters
        show_step("checking the answers against capneg.decide")
        await requesters.call(Requesters.check)
