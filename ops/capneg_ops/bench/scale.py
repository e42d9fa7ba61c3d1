"""10,000 providers that heartbeat and 100,000 live grants, in turn with 100 and 1,000."""

import asyncio
import time
from functools import partial
from typing import Final, NamedTuple

from msgspec.structs import replace

from capneg_ops.bench.crowds import Crowd, running_crowd
from capneg_ops.bench.harness import (
    MEMORY_TARGET,
    Measurement,
    Target,
    Testbed,
    compared,
    running_testbed,
    show_step,
)
from capneg_ops.bench.load import IN_FLIGHT, Series, cpu_seconds, resident_mb
from capneg_ops.bench.remote import RemoteObject
from capneg_ops.bench.requesters import Requesters, requesting
from capneg_ops.bench.workload import Workload, agent_names
from capneg_workers import ROSTERS, SWEEPERS, stream_of

_GRANTS_EACH: Final = 10
_AT_A_TIME: Final = 1000
_LEAST_ANSWERED: Final = 0.9
"""Of the heartbeats that are due. With fewer, the rate of negotiations is not judged."""


class _Deployment(NamedTuple):
    providers: RemoteObject[Crowd]
    client: RemoteObject[Requesters]


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
    few, many, rounds, seconds = (2, 20, 1, 0.3) if quick else (100, 10_000, 5, 1.5)
    agents = min(few, IN_FLIGHT)
    async with (
        running_testbed(workload.policy) as first,
        running_testbed(workload.policy) as second,
    ):
        small = await _populate(second, workload, few, agents)
        large = await _populate(first, workload, many, agents)
        due = await large.providers.call(Crowd.heartbeats_due)
        presence = await _presence(first, large.providers, due, many, 2 * rounds * seconds)

        big, little = (
            Series({}, partial(each.client.call, Requesters.keep_busy, seconds))
            for each in (large, small)
        )
        answered = []
        for number in range(1, rounds + 1):
            show_step(f"round {number} of {rounds}")
            # The large one's heartbeats would slow the small one too, on the same cores. A round is
            # far shorter than a provider stays present.
            await large.providers.call(Crowd.pause)
            await little.add_round()
            await large.providers.call(Crowd.heartbeat)
            await big.add_round()
            answered.append((await large.providers.call(Crowd.tally)).get("present_per_s", 0))
        memory = resident_mb(first.pids["worker-1"], peak=True)

    size = f"{many:,} providers and {many * _GRANTS_EACH:,} grants"
    rate = compared(f"cached, with {size}", big, f"{few:,} and {few * _GRANTS_EACH:,}", little, 0.9)
    rate.details["heartbeats_answered_per_s"] = heard = sum(answered) / rounds
    if heard < _LEAST_ANSWERED * due:
        rate = replace(rate, name=f"{rate.name}, whose heartbeats fell behind", target=None)
    name = f"a worker's peak memory with {size}"
    return [presence, rate, Measurement(name, "MB", memory, target=MEMORY_TARGET)]


async def _populate(testbed: Testbed, workload: Workload, count: int, agents: int) -> _Deployment:
    """Each provider heartbeats from its advertisement on."""
    names, enter = agent_names("coder", count), testbed.exits.enter_async_context
    batches = [names[first : first + _AT_A_TIME] for first in range(0, count, _AT_A_TIME)]
    for batch in batches:
        show_step(f"{count:,} providers: enrolling up to {batch[-1]}")
        await testbed.enrol(batch)
    providers = await enter(running_crowd(testbed, workload))
    for batch in batches:
        show_step(f"{count:,} providers: advertising up to {batch[-1]}")
        await providers.call(Crowd.advertise, batch)
        await providers.call(Crowd.heartbeat)
    await _until_swept(testbed)
    # The grants that are timed expire at once, or the small deployment would not stay small.
    client = await enter(requesting(testbed, workload, agents, names[:: count // agents], "2s"))
    for batch in batches:
        show_step(f"{count * _GRANTS_EACH:,} grants: negotiating up to {batch[-1]}")
        await client.call(Requesters.take_grants, batch, _GRANTS_EACH)
    await client.call(Requesters.turn_to, names[:: count // agents])
    return _Deployment(providers, client)


async def _presence(
    testbed: Testbed, providers: RemoteObject[Crowd], due: float, count: int, seconds: float
) -> Measurement:
    """All that the broker's processes do while there is nothing but heartbeats."""
    show_step(f"{due:,.0f} heartbeats a second")
    before = {name: cpu_seconds(pid) for name, pid in testbed.pids.items()}
    await providers.call(Crowd.heartbeat)
    began = time.perf_counter()
    await asyncio.sleep(seconds)
    heard, took = await providers.call(Crowd.tally), time.perf_counter() - began
    cores = {name: (cpu_seconds(pid) - before[name]) / took for name, pid in testbed.pids.items()}
    # A worker that cannot keep up is charged for all that were due.
    shortfall = max(1, due / heard["present_per_s"])
    return Measurement(
        name=f"presence of {count:,} providers, in all of the broker's processes",
        unit="cores",
        value=sum(cores.values()) * shortfall,
        target=Target("at most", 0.5),
        details={"due_per_s": due} | heard | {f"{name}_cores": n for name, n in cores.items()},
    )


async def _until_swept(testbed: Testbed) -> None:
    """A worker revalidates a provider's live grants after each new offer, in the background."""
    async with testbed.store() as store:
        while True:
            queue = await store.jetstream.consumer_info(stream_of(ROSTERS), SWEEPERS)
            if not (queue.num_pending or queue.num_ack_pending):
                return
            await asyncio.sleep(0.25)
