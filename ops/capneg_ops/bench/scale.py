"""Negotiation with 10,000 advertised agents and 100,000 live grants, against 100 and 1,000.

A provider is present for ten seconds after its last heartbeat, and heartbeats at that scale are
work for several workers. So each provider sends one just before a round and none during it, and
what a heartbeat costs has its own row.
"""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Final, Self

from nats.aio.client import Client

from capneg_ops.bench import workload
from capneg_ops.bench.generators import Fields, LoadGenerator, Requester, generator_arguments
from capneg_ops.bench.harness import (
    Measurement,
    Target,
    Testbed,
    run_on_uvloop,
    running_testbed,
    show_step,
)
from capneg_ops.bench.load import IN_FLIGHT, CpuMeter, Series, for_each, resident_mb
from capneg_ops.bench.remote import RemoteObject, in_subprocess
from capneg_ops.bench.workload import agent_names
from capneg_schemas.wire import PRESENCE_SECONDS
from capneg_workers import ROSTERS, SWEEPERS, open_store, stream_of

_GRANTS_EACH: Final = 10
_GRANT_SECONDS: Final = 900
"""The workload's. Any later, the first grants would not be live."""
_BEATS_PER_PRESENCE: Final = 4
"""As the client sends them."""
_AT_A_TIME: Final = 1000


class ProviderGenerator(LoadGenerator):
    def __init__(self, bus: Client, folder: Path) -> None:
        super().__init__(bus, folder)
        self._advertised: dict[str, Fields] = {}
        self._heard: dict[str, float] = {}

    async def advertise(self, providers: Sequence[str]) -> None:
        async def advertise(name: str) -> None:
            offer = {"generation": 1, "descriptor": workload.descriptor(name)}
            held = await self._ask(name, "advertise", offer)
            self._advertised[name] = {"generation": held.generation, "digest": held.digest}

        await for_each(providers, advertise)

    async def heartbeat(self, providers: Sequence[str], grants: int = 0) -> None:
        """After its heartbeat, each is asked for that many grants."""

        async def beat(name: str) -> None:
            self._heard[name] = time.monotonic()
            if not (await self._ask(name, "heartbeat", self._advertised[name])).generation:
                raise RuntimeError(f"the broker has dropped the advertisement of {name}")
            for _ in range(grants):
                await self._negotiate(name, workload.request("planner"))

        await for_each(providers, beat)

    async def count_present(self) -> int:
        return sum(time.monotonic() - heard < PRESENCE_SECONDS for heard in self._heard.values())


class _Deployment:
    def __init__(
        self,
        testbed: Testbed,
        generator: RemoteObject[ProviderGenerator],
        client: RemoteObject[Requester],
        providers: list[str],
    ) -> None:
        self._stage = testbed
        self._crowd = generator
        self._client = client
        self.providers = providers
        self.worker = testbed.pids["worker-1"]
        self.pids = {"worker": self.worker} | {
            name: testbed.pids[name] for name in ("nats", "redis")
        }
        self.heartbeat_cpu = CpuMeter(self.pids)
        self.present: list[int] = []

    @classmethod
    async def build(cls, testbed: Testbed, count: int, asked: int) -> Self:
        """The providers that are asked while it is timed come last, so they are heard last."""
        providers, enter = agent_names("coder", count), testbed.exits.enter_async_context
        generator = await enter(
            in_subprocess(ProviderGenerator.start, *generator_arguments(testbed))
        )
        batches = [providers[first : first + _AT_A_TIME] for first in range(0, count, _AT_A_TIME)]
        for batch in batches:
            show_step(f"{count:,} agents: advertising up to {batch[-1]}")
            await testbed.enrol(batch)
            await generator.call(ProviderGenerator.advertise, batch)
        await _until_swept(testbed)
        for batch in batches:
            show_step(f"{count * _GRANTS_EACH:,} grants: negotiating up to {batch[-1]}")
            await generator.call(ProviderGenerator.heartbeat, batch, _GRANTS_EACH)
        await generator.call(ProviderGenerator.heartbeat, providers[-asked:])
        # The grants that are timed expire at once, or the small deployment would not stay small.
        starting = in_subprocess(
            Requester.start, testbed.credentials("planner"), providers[-asked:], "2s"
        )
        return cls(testbed, generator, await enter(starting), providers)

    def series(self, in_flight: int, seconds: float) -> Series:
        return Series(
            self.pids, partial(self._client.call, Requester.keep_busy, in_flight, seconds)
        )

    async def add_round(self, *series: Series) -> None:
        async with self.heartbeat_cpu:
            await self._crowd.call(ProviderGenerator.heartbeat, self.providers)
        for each in series:
            await each.add_round()
        self.present.append(await self._crowd.call(ProviderGenerator.count_present))

    async def admit_newcomers(self, count: int) -> CpuMeter:
        """One by one, each until the worker has looked for its grants in the audit."""
        newcomers, meter = agent_names("coder-new", count), CpuMeter(self.pids)
        await self._stage.enrol(newcomers)
        async with meter:
            for name in newcomers:
                await self._crowd.call(ProviderGenerator.advertise, [name])
                await _until_swept(self._stage)
        return meter


def measure(quick: bool) -> list[Measurement]:
    size = (2, 20, 1, 0.1) if quick else (100, 10_000, 5, 1.5)
    return run_on_uvloop(_measure(*size), _GRANT_SECONDS)


async def _measure(few: int, many: int, rounds: int, seconds: float) -> list[Measurement]:
    policy = workload.policy()
    async with (
        running_testbed(policy, ["planner"]) as first,
        running_testbed(policy, ["planner"]) as second,
    ):
        large = await _Deployment.build(first, many, few)
        small = await _Deployment.build(second, few, few)
        busy = {each: each.series(IN_FLIGHT, seconds) for each in (small, large)}
        alone = {each: each.series(1, seconds / 3) for each in (small, large)}
        for number in range(1, rounds + 1):
            show_step(f"round {number} of {rounds}")
            for each in (small, large):
                await each.add_round(busy[each], alone[each])
        memory = resident_mb(large.worker, peak=True)
        joined = await large.admit_newcomers(rounds)

    size = f"{many:,} agents and {many * _GRANTS_EACH:,} grants"
    baseline = f"{few:,} and {few * _GRANTS_EACH:,}"
    presence = {"present_count": median(large.present), "worker_peak_mb": memory}
    return [
        Measurement(
            name=f"cached negotiations with {size}, no heartbeats meanwhile",
            unit="/s",
            value=busy[large].rate,
            baseline=baseline,
            baseline_value=busy[small].rate,
            target=Target("at least", 0.9),
            details=presence | busy[large].details() | busy[small].details("small_"),
        ),
        Measurement(
            name=f"p50, one at a time, with {size}, no heartbeats meanwhile",
            unit="ms",
            value=alone[large].latency(50),
            baseline=baseline,
            baseline_value=alone[small].latency(50),
            target=Target("at most", 1.1),
        ),
        _heartbeats(large.heartbeat_cpu, many, rounds),
        Measurement(
            name=f"CPU for a first advertisement with {size}, no heartbeats meanwhile",
            unit="ms",
            value=sum(joined.micros_each(rounds).values()) / 1000,
            details=joined.details(rounds),
        ),
    ]


async def _until_swept(testbed: Testbed) -> None:
    """A worker revalidates a provider's live grants after each new offer, in the background."""
    async with open_store(testbed.stack.operator.store, "capneg-bench") as store:
        while True:
            queue = await store.jetstream.consumer_info(stream_of(ROSTERS), SWEEPERS)
            if not (queue.num_pending or queue.num_ack_pending):
                return
            await asyncio.sleep(0.25)


def _heartbeats(meter: CpuMeter, providers: int, rounds: int) -> Measurement:
    costs = meter.micros_each(providers * rounds)
    rate = providers * _BEATS_PER_PRESENCE / PRESENCE_SECONDS
    cores = {f"{name}_cores": cost * rate / 1e6 for name, cost in costs.items()}
    return Measurement(
        name=f"a worker's CPU for a heartbeat from one of {providers:,}",
        unit="µs",
        value=costs["worker"],
        details=meter.details(providers * rounds) | {"clients_would_send_per_s": rate} | cores,
    )
