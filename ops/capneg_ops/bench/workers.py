"""The long runs of workers: how they share load, what 100,000 a second would take, and memory."""

import asyncio
import math
import secrets
import time
from typing import Final, NamedTuple
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from capneg_ops.bench import workload
from capneg_ops.bench.generators import LoadGenerator, generator_arguments
from capneg_ops.bench.harness import (
    Measurement,
    Target,
    Testbed,
    run_on_uvloop,
    running_testbed,
    show_step,
)
from capneg_ops.bench.load import CpuMeter, connect_plain, for_each, resident_mb
from capneg_ops.bench.negotiation import MEMORY_TARGET
from capneg_ops.bench.remote import in_subprocess
from capneg_ops.bench.workload import agent_names
from capneg_workers import DECISIONS, METRICS_PATH

_WORKERS: Final = 4
_REQUESTERS: Final = 20
_MOST_SECONDS_FOR_SHARING: Final = 300
_COPIES: Final = "copies"

RATE: Final = 100_000

_LOAD: Final = 0.7
"""The part of a core that each process is planned to use."""

_NEGOTIATIONS: Final = 200_000
_STEPS: Final = 20
_MOST_SECONDS_FOR_MEMORY: Final = 600


def measure_sharing(quick: bool) -> list[Measurement]:
    """How evenly four workers share the load, and what is projected from their costs."""
    return run_on_uvloop(_sharing(200 if quick else 20_000), _MOST_SECONDS_FOR_SHARING)


async def _sharing(count: int) -> list[Measurement]:
    planners = agent_names("planner", _REQUESTERS)
    async with running_testbed(
        workload.policy(), ["coder", *planners], workers=_WORKERS
    ) as testbed:
        await (await testbed.connect("coder")).advertise(workload.descriptor("coder"))
        show_step(f"{count:,} negotiations through {_WORKERS} workers")
        async with in_subprocess(LoadGenerator.start, *generator_arguments(testbed)) as generator:
            await generator.call(LoadGenerator.negotiate_mixed, planners, "coder", count // 10)
            before, meter = await _negotiations(testbed), CpuMeter(testbed.pids)
            async with meter:
                await generator.call(LoadGenerator.negotiate_mixed, planners, "coder", count)
        after = await _negotiations(testbed)
        audit = await testbed.stream(DECISIONS)
        show_step("appends to one stream")
        append = await _append_micros(testbed, audit.state.last_seq, count)

    shares = [100 * (late - early) / count for early, late in zip(before, after, strict=True)]
    used = meter.micros_each(count)
    nats, redis = used.pop("nats"), used.pop("redis")
    costs = NegotiationCosts(
        sum(used.values()), redis, nats, append, audit.state.bytes / audit.state.messages
    )
    share = Measurement(
        name=f"the least share of {_WORKERS} workers",
        unit="%",
        value=min(shares),
        baseline="an even one",
        baseline_value=100 / _WORKERS,
        target=Target("at least", 0.9),
        details={f"worker-{number}_percent": each for number, each in enumerate(shares, start=1)},
    )
    return [share, *project(costs)]


async def _negotiations(testbed: Testbed) -> list[float]:
    """Each worker's own count."""
    pages = [await asyncio.to_thread(_scrape, url) for url in testbed.stack.worker_urls]
    return [
        sum(
            sample.value
            for family in text_string_to_metric_families(page)
            for sample in family.samples
            if sample.name == "capneg_negotiations_total"
        )
        for page in pages
    ]


def _scrape(worker_url: str) -> str:
    with build_opener(ProxyHandler({})).open(worker_url + METRICS_PATH, timeout=30) as page:
        return str(page.read().decode())


async def _append_micros(testbed: Testbed, sequence: int, count: int) -> float:
    """NATS's CPU time to store and acknowledge a copy of that audit record, with nothing else."""
    bus = await connect_plain(testbed.user(_COPIES, [">"], [">"]))
    try:
        jetstream, meter = bus.jetstream(timeout=30), CpuMeter({"nats": testbed.pids["nats"]})
        record = await jetstream.get_msg(DECISIONS, sequence)
        await jetstream.add_stream(name=_COPIES, subjects=[f"{_COPIES}.>"], storage="file")

        async def append(_: int) -> None:
            headers = {"Nats-Msg-Id": secrets.token_hex(16)}
            subject = f"{_COPIES}.{record.subject}"
            await jetstream.publish(subject, record.data or b"", headers=headers)

        async with meter:
            await for_each(range(count), append)
    finally:
        await bus.close()
    return meter.micros_each(count)["nats"]


class NegotiationCosts(NamedTuple):
    """Of one negotiation. CPU times are in microseconds."""

    worker: float
    redis: float
    nats: float
    append: float
    """The part of NATS's time that falls on the leader of the audit stream."""
    record_bytes: float


def project(costs: NegotiationCosts) -> list[Measurement]:
    """What 100,000 negotiations a second would take, if each cost what it was measured to cost."""
    # A cost below the resolution of the CPU clock reads as zero, and bounds nothing.
    serial = {"the audit's one leader": costs.append, "one provider's Redis shard": costs.redis}
    ceilings = {name: 1e6 / cost for name, cost in serial.items() if cost}
    return [
        _needed("workers", costs.worker),
        _needed("Redis shards", costs.redis),
        _needed("NATS cores", costs.nats),
        Measurement(
            name=f"projected: written to the audit, at {RATE:,} a second",
            unit="MB/s",
            value=RATE * costs.record_bytes / 1e6,
            details={"record_bytes": costs.record_bytes},
        ),
        *(
            Measurement(name=f"projected: ceiling {place}, {name}", unit="/s", value=ceilings[name])
            for place, name in enumerate(sorted(ceilings, key=ceilings.__getitem__), start=1)
        ),
    ]


def _needed(what: str, micros: float) -> Measurement:
    cores = RATE * micros / 1e6
    return Measurement(
        name=f"projected: {what} for {RATE:,} a second",
        unit=what.split()[-1],
        value=max(1, math.ceil(cores / _LOAD)),
        details={"cpu_us": micros, "busy_cores": cores, "planned_load_percent": 100 * _LOAD},
    )


def measure_memory(quick: bool) -> list[Measurement]:
    """A worker's resident memory over 200,000 negotiations, of which half are distinct.

    It is flat if the second half of the run, when the caches have filled, adds at most 5%.
    """
    return run_on_uvloop(_memory(200 if quick else _NEGOTIATIONS), _MOST_SECONDS_FOR_MEMORY)


async def _memory(count: int) -> list[Measurement]:
    planners, sizes = agent_names("planner", _REQUESTERS), {}
    async with running_testbed(workload.policy(), ["coder", *planners]) as testbed:
        await (await testbed.connect("coder")).advertise(workload.descriptor("coder"))
        worker, step = testbed.pids["worker-1"], count // _STEPS
        async with in_subprocess(LoadGenerator.start, *generator_arguments(testbed)) as generator:
            start = time.monotonic()
            for done in range(step, count + 1, step):
                await generator.call(LoadGenerator.negotiate_mixed, planners, "coder", step)
                sizes[done] = resident_mb(worker)
                show_step(f"{done:,} negotiations: {sizes[done]:.1f} MB")
            rate = count / (time.monotonic() - start)
        peak = max(resident_mb(worker, peak=True), *sizes.values())
    return [
        growth_row(sizes),
        Measurement(
            name=f"worker's peak resident memory over {count:,} negotiations",
            unit="MB",
            value=peak,
            target=MEMORY_TARGET,
            details={"negotiations_per_s": rate},
        ),
    ]


def growth_row(sizes: dict[int, float]) -> Measurement:
    """`sizes` has the memory after each number of negotiations."""
    count = max(sizes)
    return Measurement(
        name=f"worker's memory, most in the second half of {count:,}",
        unit="MB",
        value=max(size for done, size in sizes.items() if done > count / 2),
        baseline="in the first",
        baseline_value=max(size for done, size in sizes.items() if done <= count / 2),
        target=Target("at most", 1.05),
        details={f"at_{done}_mb": size for done, size in list(sizes.items())[1::2]},
    )
