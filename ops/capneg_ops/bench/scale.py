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
from capneg_ops.bench.actor import Actor, acting
from capneg_ops.bench.crowd import Crowd, Fields, names, setting_of
from capneg_ops.bench.load import IN_FLIGHT, for_each
from capneg_ops.bench.requester import Requester
from capneg_ops.bench.rows import Effort, Row, Target
from capneg_ops.bench.series import Series
from capneg_ops.bench.stage import Stage, run, say, staged
from capneg_ops.bench.usage import Meter, resident_mb
from capneg_schemas.messages import PRESENCE_SECONDS
from capneg_workers.store import ROSTERS, SWEEPERS, open_store, stream_of

_GRANTS_EACH: Final = 10
_GRANT_SECONDS: Final = 900
"""The workload's. Any later, the first grants would not be live."""
_BEATS_PER_PRESENCE: Final = 4
"""As the client sends them."""
_AT_A_TIME: Final = 1000


class Providers(Crowd):
    def __init__(self, bus: Client, folder: Path) -> None:
        super().__init__(bus, folder)
        self._standing: dict[str, Fields] = {}
        self._heard: dict[str, float] = {}

    async def advertise(self, providers: Sequence[str]) -> None:
        async def advertise(name: str) -> None:
            offer = {"generation": 1, "descriptor": workload.descriptor(name)}
            held = await self._ask(name, "advertise", offer)
            self._standing[name] = {"generation": held.generation, "digest": held.digest}

        await for_each(providers, advertise)

    async def beat(self, providers: Sequence[str], grants: int = 0) -> None:
        """After its heartbeat, each is asked for that many grants."""

        async def beat(name: str) -> None:
            self._heard[name] = time.monotonic()
            if not (await self._ask(name, "heartbeat", self._standing[name])).generation:
                raise RuntimeError(f"the broker has dropped the advertisement of {name}")
            for _ in range(grants):
                await self._negotiate(name, workload.request("planner"))

        await for_each(providers, beat)

    async def count_present(self) -> int:
        return sum(time.monotonic() - heard < PRESENCE_SECONDS for heard in self._heard.values())


class _Deployment:
    def __init__(
        self, stage: Stage, crowd: Actor[Providers], client: Actor[Requester], providers: list[str]
    ) -> None:
        self._stage = stage
        self._crowd = crowd
        self._client = client
        self.providers = providers
        self.worker = stage.pids["worker-1"]
        self.pids = {"worker": self.worker} | {name: stage.pids[name] for name in ("nats", "redis")}
        self.beating = Meter(self.pids)
        self.present: list[int] = []

    @classmethod
    async def build(cls, stage: Stage, count: int, asked: int) -> Self:
        """The providers that are asked while it is timed come last, so they are heard last."""
        providers, enter = names("coder", count), stage.exits.enter_async_context
        crowd = await enter(acting(Providers.start, *setting_of(stage)))
        batches = [providers[first : first + _AT_A_TIME] for first in range(0, count, _AT_A_TIME)]
        for batch in batches:
            say(f"{count:,} agents: advertising up to {batch[-1]}")
            await stage.enrol(batch)
            await crowd.call(Providers.advertise, batch)
        await _until_swept(stage)
        for batch in batches:
            say(f"{count * _GRANTS_EACH:,} grants: negotiating up to {batch[-1]}")
            await crowd.call(Providers.beat, batch, _GRANTS_EACH)
        await crowd.call(Providers.beat, providers[-asked:])
        # The grants that are timed expire at once, or the small deployment would not stay small.
        starting = acting(Requester.start, stage.credentials("planner"), providers[-asked:], "2s")
        return cls(stage, crowd, await enter(starting), providers)

    def series(self, in_flight: int, seconds: float) -> Series:
        return Series(
            self.pids, partial(self._client.call, Requester.keep_busy, in_flight, seconds)
        )

    async def add_round(self, *series: Series) -> None:
        async with self.beating:
            await self._crowd.call(Providers.beat, self.providers)
        for each in series:
            await each.add_round()
        self.present.append(await self._crowd.call(Providers.count_present))

    async def admit_newcomers(self, count: int) -> Meter:
        """One by one, each until the worker has looked for its grants in the audit."""
        newcomers, meter = names("coder-new", count), Meter(self.pids)
        await self._stage.enrol(newcomers)
        async with meter:
            for name in newcomers:
                await self._crowd.call(Providers.advertise, [name])
                await _until_swept(self._stage)
        return meter


def measure(effort: Effort) -> list[Row]:
    size = (2, 20, 1, 0.1) if effort.quick else (100, 10_000, 5, 1.5)
    return run(_measure(*size), _GRANT_SECONDS)


async def _measure(few: int, many: int, rounds: int, seconds: float) -> list[Row]:
    policy = workload.policy()
    async with staged(policy, ["planner"]) as first, staged(policy, ["planner"]) as second:
        large = await _Deployment.build(first, many, few)
        small = await _Deployment.build(second, few, few)
        busy = {each: each.series(IN_FLIGHT, seconds) for each in (small, large)}
        alone = {each: each.series(1, seconds / 3) for each in (small, large)}
        for number in range(1, rounds + 1):
            say(f"round {number} of {rounds}")
            for each in (small, large):
                await each.add_round(busy[each], alone[each])
        memory = resident_mb(large.worker, peak=True)
        joined = await large.admit_newcomers(rounds)

    size = f"{many:,} agents and {many * _GRANTS_EACH:,} grants"
    baseline = f"{few:,} and {few * _GRANTS_EACH:,}"
    presence = {"present_count": median(large.present), "worker_peak_mb": memory}
    return [
        Row(
            name=f"cached negotiations with {size}, no heartbeats meanwhile",
            unit="/s",
            value=busy[large].rate,
            baseline=baseline,
            baseline_value=busy[small].rate,
            target=Target("at least", 0.9),
            details=presence | busy[large].details() | busy[small].details("small_"),
        ),
        Row(
            name=f"p50, one at a time, with {size}, no heartbeats meanwhile",
            unit="ms",
            value=alone[large].latency(50),
            baseline=baseline,
            baseline_value=alone[small].latency(50),
            target=Target("at most", 1.1),
        ),
        _heartbeats(large.beating, many, rounds),
        Row(
            name=f"CPU for a first advertisement with {size}, no heartbeats meanwhile",
            unit="ms",
            value=sum(joined.micros_each(rounds).values()) / 1000,
            details=joined.details(rounds),
        ),
    ]


async def _until_swept(stage: Stage) -> None:
    """A worker holds a provider's live grants against each new offer, in the background."""
    async with open_store(stage.stack.operator.store, "capneg-bench") as store:
        while True:
            queue = await store.jetstream.consumer_info(stream_of(ROSTERS), SWEEPERS)
            if not (queue.num_pending or queue.num_ack_pending):
                return
            await asyncio.sleep(0.25)


def _heartbeats(meter: Meter, providers: int, rounds: int) -> Row:
    costs = meter.micros_each(providers * rounds)
    rate = providers * _BEATS_PER_PRESENCE / PRESENCE_SECONDS
    cores = {f"{name}_cores": cost * rate / 1e6 for name, cost in costs.items()}
    return Row(
        name=f"a worker's CPU for a heartbeat from one of {providers:,}",
        unit="µs",
        value=costs["worker"],
        details=meter.details(providers * rounds) | {"clients_would_send_per_s": rate} | cores,
    )
