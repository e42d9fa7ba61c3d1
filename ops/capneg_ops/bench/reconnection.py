"""NATS restarts, and all its agents reconnect and negotiate again in the same instant."""

import asyncio
import os
import resource
import signal
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Final, Self

import capneg
from capneg_ops.bench import workload
from capneg_ops.bench.actor import acting
from capneg_ops.bench.crowd import names
from capneg_ops.bench.load import for_each, percentile
from capneg_ops.bench.rows import Row, Target
from capneg_ops.bench.stage import Stage, staged
from capneg_ops.bench.usage import Meter

_AGENTS_IN_A_PROCESS: Final = 125
"""Agents that share an event loop hold up each other's handshakes, as real ones would not."""
_SPARE_FILES: Final = 256
_RESTART_SECONDS: Final = 60


class Fleet:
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


async def measure_reconnection(count: int) -> Row:
    _allow_open_files(count + _SPARE_FILES)
    planners = names("planner", count)
    async with staged(workload.policy(), ["coder", *planners]) as stage:
        await (await stage.connect("coder")).advertise(workload.descriptor("coder"))
        credentials, fleets = list(map(stage.credentials, planners)), []
        for first in range(0, count, _AGENTS_IN_A_PROCESS):
            starting = acting(Fleet.start, credentials[first : first + _AGENTS_IN_A_PROCESS])
            fleets.append(await stage.exits.enter_async_context(starting))
        meter = Meter({str(fleet.pid): fleet.pid for fleet in fleets})
        async with meter:
            await _restart_nats(stage)
            ends = await asyncio.gather(*(each.call(Fleet.negotiate_at_once) for each in fleets))
    latencies = [latency for of_fleet, _ in ends for latency in of_fleet]
    failures = sum((failed for _, failed in ends), Counter[str]())
    figures = {
        "p50_ms": percentile(latencies, 50),
        "max_ms": max(latencies),
        "client_cpu_us": sum(meter.micros_each(count).values()),
    }
    return Row(
        name=f"of {count:,} agents that reconnect at once, granted",
        unit="agents",
        value=count - failures.total(),
        target=Target("at least", count),
        details=figures | {f"{code}_count": failed for code, failed in failures.items()},
    )


async def _restart_nats(stage: Stage) -> None:
    """Returns as soon as the new server listens."""
    old = stage.pids["nats"]
    os.kill(old, signal.SIGTERM)
    async with asyncio.timeout(_RESTART_SECONDS):
        while stage.pids["nats"] == old:  # noqa: ASYNC110 (a file tells of it)
            await asyncio.sleep(0.005)


def _allow_open_files(needed: int) -> None:
    """For this process, and so for the servers and actors that it starts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise RuntimeError(f"this needs {needed} open files, and `ulimit -Hn` allows {hard}")
    if soft != resource.RLIM_INFINITY and soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
