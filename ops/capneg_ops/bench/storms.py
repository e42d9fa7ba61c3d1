"""One worker under a reconnection storm, an overload, and the flood of a single agent."""

import asyncio
import os
import resource
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple, Self, TypeVar

import capneg
from capneg_ops.bench import revocation, workload
from capneg_ops.bench.generators import (
    DEADLINE_SECONDS,
    FixedRateGenerator,
    LoadPlan,
    LoadResult,
    Requester,
    generator_arguments,
)
from capneg_ops.bench.harness import (
    Measurement,
    Target,
    Testbed,
    run_on_uvloop,
    running_testbed,
    show_step,
)
from capneg_ops.bench.load import (
    CpuMeter,
    Round,
    Series,
    for_each,
    interleave,
    percentile,
    resident_mb,
    settle,
    sleep_until,
)
from capneg_ops.bench.remote import RemoteObject, in_subprocess
from capneg_ops.bench.workload import agent_names

_OVERLOAD: Final = 5
_FLOOD: Final = 3
"""Times the sustainable load."""
_BYSTANDER_RATE: Final = 50
_LIMITED: Final = "planner-limited"
_UNLIMITED: Final = "planner-unlimited"
_LIMIT: Final = {
    "name": "limit",
    "match": {"requester": _LIMITED},
    "rate_limit": {"per_second": 50},
}

T = TypeVar("T")

_AGENTS_IN_A_PROCESS: Final = 125
"""Agents that share an event loop hold up each other's handshakes, as real ones would not."""
_SPARE_FILES: Final = 256
_RESTART_SECONDS: Final = 60


class _Size(NamedTuple):
    reconnecting: int
    requesters: int
    rounds: int
    seconds: float
    """The length of one round."""
    onset: float
    """The first seconds of an overload, while its queues fill, which do not count."""


def measure(quick: bool) -> list[Measurement]:
    size = _Size(20, 5, 1, 0.2, 0.1) if quick else _Size(1000, 100, 3, 2.5, DEADLINE_SECONDS)
    return run_on_uvloop(_measure(size))


async def _measure(size: _Size) -> list[Measurement]:
    show_step(f"{size.reconnecting:,} agents reconnect")
    reconnected = await _measure_reconnection(size.reconnecting)

    planners = agent_names("planner", size.requesters)
    policy = {"rules": [*workload.policy()["rules"], _LIMIT, revocation.RULE]}
    async with running_testbed(
        policy, ["coder", "planner", _LIMITED, _UNLIMITED, *planners]
    ) as testbed:
        await (await testbed.connect("coder")).advertise(workload.descriptor("coder"))
        generator = await testbed.exits.enter_async_context(
            in_subprocess(FixedRateGenerator.start, *generator_arguments(testbed))
        )
        await generator.call(FixedRateGenerator.keep_busy, planners, "coder", size.seconds / 2)
        sustained = (
            await generator.call(FixedRateGenerator.keep_busy, planners, "coder", size.seconds)
        ).rate
        storm = _Storm(testbed, generator, sustained, size)
        return [
            reconnected,
            await storm.overload(planners),
            *await storm.beside_floods(),
            await storm.revocations(),
        ]


class _Storm(NamedTuple):
    testbed: Testbed
    generator: RemoteObject[FixedRateGenerator]
    sustained: float
    size: _Size

    async def overload(self, planners: list[str]) -> Measurement:
        results, worker = {}, self.testbed.pids["worker-1"]
        for times, seconds in ((1, self.size.seconds), (_OVERLOAD, 2 * self.size.seconds)):
            show_step(f"{times * self.sustained:,.0f} a second, from {len(planners)} agents")
            plan = LoadPlan(planners, "coder", times * self.sustained, self.size.onset + seconds)
            await self.generator.call(FixedRateGenerator.prepare, plan)
            results[times] = await self.generator.call(FixedRateGenerator.send_all)
            await settle(worker)
        useful = {times: result.useful_rate(self.size.onset) for times, result in results.items()}
        return Measurement(
            name=f"useful throughput at {_OVERLOAD} times the sustainable load",
            unit="/s",
            value=useful[_OVERLOAD],
            baseline="its peak",
            baseline_value=max(self.sustained, *useful.values()),
            target=Target("at least", 0.7),
            details={"sustainable_per_s": self.sustained}
            | results[_OVERLOAD].details()
            | {"worker_peak_mb": resident_mb(worker, peak=True)},
        )

    async def beside_floods(self) -> list[Measurement]:
        show_step(f"one agent floods with {_FLOOD * self.sustained:,.0f} a second")
        floods: dict[str, LoadResult] = {}
        async with in_subprocess(
            Requester.start, self.testbed.credentials("planner"), ["coder"]
        ) as other:
            seconds = 3 * self.size.seconds
            ask = partial(other.call, Requester.keep_pace, _BYSTANDER_RATE, seconds)

            async def beside(flooder: str) -> Round:
                asked, floods[flooder] = await self._during_flood(
                    flooder, seconds, ask, is_from_the_start=True
                )
                return asked

            series = partial(Series, {"worker": self.testbed.pids["worker-1"]})
            usual, limited, unlimited = await interleave(
                self.size.rounds,
                series(ask),
                series(partial(beside, _LIMITED)),
                series(partial(beside, _UNLIMITED)),
            )
        return [
            _bystander("past its rate limit", limited, usual, floods[_LIMITED]),
            _bystander("under no limit", unlimited, usual, floods[_UNLIMITED]),
        ]

    async def revocations(self) -> Measurement:
        show_step("revocations during a flood")
        probe, seconds = await revocation.start_probe(self.testbed), 2 * self.size.seconds
        revoking = partial(probe.revoke_many, 500, seconds)
        samples, flood = await self._during_flood(_UNLIMITED, seconds, revoking)
        row = revocation.row_of(samples, "in a flood")
        row.details["flood_offered_per_s"] = flood.details()["offered_per_s"]
        return row

    async def _during_flood(
        self,
        flooder: str,
        seconds: float,
        work: Callable[[], Awaitable[T]],
        *,
        is_from_the_start: bool = False,
    ) -> tuple[T, LoadResult]:
        lead = 0 if is_from_the_start else self.size.onset / 2
        plan = LoadPlan([flooder], "coder", _FLOOD * self.sustained, lead + seconds)
        start = await self.generator.call(FixedRateGenerator.prepare, plan)

        async def meanwhile() -> T:
            await sleep_until(start + lead, time.time)
            return await work()

        return await asyncio.gather(meanwhile(), self.generator.call(FixedRateGenerator.send_all))


def _bystander(flood: str, flooded: Series, usual: Series, last_flood: LoadResult) -> Measurement:
    figures = {"p50_ms": flooded.latency(50), "usual_p50_ms": usual.latency(50)}
    counts = {"calls_count": flooded.count, "failed_count": flooded.failed}
    of_flood = {f"flood_{key}": value for key, value in last_flood.details().items()}
    return Measurement(
        name=f"p99 while another agent floods {flood}",
        unit="ms",
        value=flooded.latency(99),
        baseline="usual",
        baseline_value=usual.latency(99),
        target=Target("at most", 3),
        details=figures | counts | of_flood,
    )


class AgentPool:
    """Public clients with their default timeout, each on a connection of its own."""

    def __init__(self, agents: Sequence[capneg.Agent]) -> None:
        self._agents = agents

    @classmethod
    async def start(cls, credentials: Sequence[Path]) -> Self:
        async def join(agent: capneg.Agent) -> None:
            await (await agent).negotiate("coder", workload.request(agent.name))

        agents = [capneg.connect(path) for path in credentials]
        await for_each(agents, join)
        return cls(agents)

    async def negotiate_at_once(self) -> tuple[list[float], Counter[str]]:
        """The milliseconds that each took, and the codes of those that failed."""
        start, failures = time.perf_counter(), Counter[str]()

        async def negotiate(agent: capneg.Agent) -> float:
            try:
                await agent.negotiate("coder", workload.request(agent.name))
            except capneg.Unavailable as error:
                failures[error.code] += 1
            return 1000 * (time.perf_counter() - start)

        return await asyncio.gather(*map(negotiate, self._agents)), failures


async def _measure_reconnection(count: int) -> Measurement:
    """NATS restarts, and all its agents reconnect and negotiate again in the same instant."""
    _allow_open_files(count + _SPARE_FILES)
    planners = agent_names("planner", count)
    async with running_testbed(workload.policy(), ["coder", *planners]) as testbed:
        await (await testbed.connect("coder")).advertise(workload.descriptor("coder"))
        credentials, pools = list(map(testbed.credentials, planners)), []
        for first in range(0, count, _AGENTS_IN_A_PROCESS):
            starting = in_subprocess(
                AgentPool.start, credentials[first : first + _AGENTS_IN_A_PROCESS]
            )
            pools.append(await testbed.exits.enter_async_context(starting))
        meter = CpuMeter({str(pool.pid): pool.pid for pool in pools})
        async with meter:
            await _restart_nats(testbed)
            ends = await asyncio.gather(*(each.call(AgentPool.negotiate_at_once) for each in pools))
    latencies = [latency for of_pool, _ in ends for latency in of_pool]
    failures = sum((failed for _, failed in ends), Counter[str]())
    figures = {
        "p50_ms": percentile(latencies, 50),
        "max_ms": max(latencies),
        "client_cpu_us": sum(meter.micros_each(count).values()),
    }
    return Measurement(
        name=f"of {count:,} agents that reconnect at once, granted",
        unit="agents",
        value=count - failures.total(),
        target=Target("at least", count),
        details=figures | {f"{code}_count": failed for code, failed in failures.items()},
    )


async def _restart_nats(testbed: Testbed) -> None:
    """Returns as soon as the new server listens."""
    old = testbed.pids["nats"]
    os.kill(old, signal.SIGTERM)
    async with asyncio.timeout(_RESTART_SECONDS):
        while testbed.pids["nats"] == old:  # noqa: ASYNC110 (a file tells of it)
            await asyncio.sleep(0.005)


def _allow_open_files(needed: int) -> None:
    """For this process, and so for the servers and pools that it starts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise RuntimeError(f"this needs {needed} open files, and `ulimit -Hn` allows {hard}")
    if soft != resource.RLIM_INFINITY and soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
