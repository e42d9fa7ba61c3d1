"""Separate agents negotiate through one worker, in turn with the floor on the same servers."""

import os
from functools import partial
from typing import Final

from capneg_ops.bench import floor
from capneg_ops.bench.floor import FloorClient, FloorWorker
from capneg_ops.bench.harness import Measurement, Testbed, compared, running_testbed, show_step
from capneg_ops.bench.load import IN_FLIGHT, Series, interleave
from capneg_ops.bench.remote import in_subprocess
from capneg_ops.bench.requesters import Requesters, requesting
from capneg_ops.bench.workload import REQUESTS_EACH, Workload
from capneg_workers import read_records

_FLOOR: Final = "the floor"


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
    rounds, seconds, agents = (1, 0.05, 4) if quick else (5, 1.5, IN_FLIGHT)
    async with running_testbed(workload.policy) as testbed:
        await testbed.provide(workload.descriptor("coder"))
        enter = testbed.exits.enter_async_context
        access = testbed.user("floor", floor.SUBJECTS, floor.SUBJECTS)
        redis_url = testbed.published["redis_url"]
        settings = floor.FloorSettings(access, redis_url, os.urandom(32), os.urandom(32))
        bare_worker = await enter(in_subprocess(FloorWorker.start, settings))
        bare_client = await enter(in_subprocess(FloorClient.start, settings))
        client = await enter(requesting(testbed, workload, agents))
        servers = {name: testbed.pids[name] for name in ("nats", "redis")}
        bare = partial(Series, {"client": bare_client.pid, "worker-1": bare_worker.pid} | servers)
        ours = partial(Series, {"client": client.pid} | testbed.pids)
        bare_busy = partial(bare_client.call, FloorClient.keep_busy, agents, seconds)
        bare_lone = partial(bare_client.call, FloorClient.keep_busy, 1, seconds)
        busy = partial(client.call, Requesters.keep_busy, seconds)
        warming, warm = await client.call(Requesters.keep_busy, seconds), await bare_busy()

        show_step(f"{agents} agents")
        peak, cached = bare(bare_busy), ours(busy)
        new = ours(partial(busy, new=True))
        for _ in range(rounds):
            await client.call(Requesters.draw, 2 * len(warm.latencies))
            await interleave(1, peak, cached, new)

        show_step("one at a time")
        bare_alone, alone = await interleave(
            rounds, bare(bare_lone), ours(partial(busy, alone=True))
        )

        show_step(f"{(rate := round(peak.rate / 2)):,} a second")
        bare_paced, paced = await interleave(
            rounds,
            bare(partial(bare_client.call, FloorClient.keep_pace, rate, seconds)),
            ours(partial(client.call, Requesters.keep_pace, rate, seconds)),
        )
        answers = sum(each.count - each.failed for each in (cached, new, alone, paced))
        await _require_records(testbed, answers + len(warming.latencies) + agents * REQUESTS_EACH)
    return [
        compared(f"{agents} separate agents, cached", cached, _FLOOR, peak, 1.0),
        compared("the same, each request different", new, _FLOOR, peak, 0.6),
        compared("one at a time", alone, _FLOOR, bare_alone, 1.2, rank=50),
        compared("arrivals at half the floor's peak", paced, _FLOOR, bare_paced, 2, rank=99),
    ]


async def _require_records(testbed: Testbed, answers: int) -> None:
    show_step("counting the audit's records")
    async with testbed.store() as store:
        records = sum([1 async for _ in read_records(store)])
    if records < answers:
        raise RuntimeError(f"{answers:,} answers left only {records:,} records")
