"""Negotiations through one worker, in turn with the floor on the same servers."""

import os
from functools import partial
from typing import Final

from capneg_ops.bench import floor, workload
from capneg_ops.bench.floor import FloorClient, FloorWorker
from capneg_ops.bench.generators import Requester, RequesterPool
from capneg_ops.bench.harness import (
    Measurement,
    Target,
    Testbed,
    run_on_uvloop,
    running_testbed,
    show_step,
)
from capneg_ops.bench.load import IN_FLIGHT, Round, Series, interleave, resident_mb
from capneg_ops.bench.remote import in_subprocess
from capneg_ops.bench.workload import agent_names
from capneg_workers import DECISIONS

MEMORY_TARGET: Final = Target("at most", 150)

_FLOOR: Final = "the floor"


def measure(quick: bool) -> list[Measurement]:
    return run_on_uvloop(_measure(*((1, 0.05, 2) if quick else (5, 1.5, IN_FLIGHT))))


async def _measure(rounds: int, seconds: float, agents: int) -> list[Measurement]:
    many = agent_names("planner", agents)
    async with running_testbed(workload.policy(), ["planner", "coder", *many]) as testbed:
        await (await testbed.connect("coder")).advertise(workload.descriptor("coder"))
        enter, pids = testbed.exits.enter_async_context, testbed.pids
        access = testbed.user("floor", floor.SUBJECTS, floor.SUBJECTS)
        settings = floor.FloorSettings(
            access, testbed.stack.redis_url, os.urandom(32), os.urandom(32)
        )
        bare_worker = await enter(in_subprocess(FloorWorker.start, settings))
        bare_client = await enter(in_subprocess(FloorClient.start, settings))
        client = await enter(
            in_subprocess(Requester.start, testbed.credentials("planner"), ["coder"])
        )
        servers = {"nats": pids["nats"], "redis": pids["redis"]}
        our_pids = {"client": client.pid, "worker": pids["worker-1"], **servers}
        bare_pids = {"client": bare_client.pid, "worker": bare_worker.pid, **servers}
        ours, bare = partial(Series, our_pids), partial(Series, bare_pids)

        async def busy(in_flight: int, seconds: float, *, cached: bool = True) -> Round:
            return await client.call(Requester.keep_busy, in_flight, seconds, cached=cached)

        async def bare_busy(in_flight: int, seconds: float) -> Round:
            return await bare_client.call(FloorClient.keep_busy, in_flight, seconds)

        await busy(IN_FLIGHT, seconds / 3)
        await bare_busy(IN_FLIGHT, seconds / 3)

        show_step(f"{IN_FLIGHT} in flight")
        records = await _records(testbed)
        peak, cached, uncached = await interleave(
            rounds,
            bare(lambda: bare_busy(IN_FLIGHT, seconds)),
            ours(lambda: busy(IN_FLIGHT, seconds)),
            ours(lambda: busy(IN_FLIGHT, seconds, cached=False)),
        )
        _check_records(records, await _records(testbed), cached.count + uncached.count, peak.count)

        show_step(f"{agents} agents, one in flight each")
        async with in_subprocess(
            RequesterPool.start, [*map(testbed.credentials, many)], ["coder"]
        ) as generator:
            bare_beside, apart = await interleave(
                rounds,
                bare(lambda: bare_busy(IN_FLIGHT, seconds / 2)),
                Series(
                    our_pids | {"client": generator.pid},
                    lambda: generator.call(RequesterPool.keep_busy, seconds / 2),
                ),
            )

        show_step("one at a time")
        bare_alone, alone = await interleave(
            rounds, bare(lambda: bare_busy(1, seconds / 2)), ours(lambda: busy(1, seconds / 2))
        )

        rate = round(peak.rate / 2)
        show_step(f"{rate:,} a second")
        bare_paced, paced = await interleave(
            rounds,
            bare(lambda: bare_client.call(FloorClient.keep_pace, rate, seconds)),
            ours(lambda: client.call(Requester.keep_pace, rate, seconds)),
        )
        pace: dict[str, float] = {"offered_per_s": rate, "failed_count": paced.failed}
        return [
            _throughput(f"cached negotiations, {IN_FLIGHT} in flight", cached, peak, 1.0),
            _throughput(f"uncached negotiations, {IN_FLIGHT} in flight", uncached, peak, 0.6),
            _throughput(f"cached, from {agents} agents with one each", apart, bare_beside, None),
            _latency("one at a time", 50, alone, bare_alone, Target("at most", 1.3), {}),
            _latency("at half the floor's peak", 50, paced, bare_paced, None, pace),
            _latency("at half the floor's peak", 99, paced, bare_paced, None, pace),
            Measurement(
                name="worker's peak resident memory",
                unit="MB",
                value=resident_mb(pids["worker-1"], peak=True),
                target=MEMORY_TARGET,
                details={"floor_worker_mb": resident_mb(bare_worker.pid, peak=True)},
            ),
        ]


async def _records(testbed: Testbed) -> list[int]:
    return [(await testbed.stream(name)).state.messages for name in (DECISIONS, floor.STREAM)]


def _check_records(before: list[int], after: list[int], *answers: int) -> None:
    for earlier, later, count in zip(before, after, answers, strict=True):
        if later - earlier != count:
            raise RuntimeError(f"{count} answers left {later - earlier} records")


def _throughput(name: str, ours: Series, bare: Series, least: float | None) -> Measurement:
    figures = {"p50_ms": ours.latency(50), "p99_ms": ours.latency(99)}
    return Measurement(
        name=name,
        unit="/s",
        value=ours.rate,
        baseline=_FLOOR,
        baseline_value=bare.rate,
        target=Target("at least", least) if least else None,
        details=figures | ours.spread() | ours.details() | bare.details("floor_"),
    )


def _latency(
    load: str,
    rank: int,
    ours: Series,
    bare: Series,
    target: Target | None,
    details: dict[str, float],
) -> Measurement:
    costs = ours.details() | bare.details("floor_") if rank == 50 else {}
    return Measurement(
        name=f"p{rank}, {load}",
        unit="ms",
        value=ours.latency(rank),
        baseline=_FLOOR,
        baseline_value=bare.latency(rank),
        target=target,
        details=details | costs,
    )
