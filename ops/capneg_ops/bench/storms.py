"""One worker under a reconnection storm, an overload, and the flood of a single agent."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Final, NamedTuple, TypeVar

from capneg_ops.bench import revocation, workload
from capneg_ops.bench.actor import Actor, acting
from capneg_ops.bench.barrage import DEADLINE_SECONDS, Barrage, Plan, Tally
from capneg_ops.bench.crowd import names, setting_of
from capneg_ops.bench.load import Round, until
from capneg_ops.bench.reconnection import measure_reconnection
from capneg_ops.bench.requester import Requester
from capneg_ops.bench.rows import Effort, Row, Target
from capneg_ops.bench.series import Series, in_turn
from capneg_ops.bench.stage import Stage, run, say, staged
from capneg_ops.bench.usage import resident_mb, settle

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


class _Size(NamedTuple):
    reconnecting: int
    requesters: int
    rounds: int
    seconds: float
    """Of one round."""
    onset: float
    """The first seconds of an overload, while its queues fill, which do not count."""


def measure(effort: Effort) -> list[Row]:
    size = _Size(20, 5, 1, 0.2, 0.1) if effort.quick else _Size(1000, 100, 3, 2.5, DEADLINE_SECONDS)
    return run(_measure(size))


async def _measure(size: _Size) -> list[Row]:
    say(f"{size.reconnecting:,} agents reconnect")
    reconnected = await measure_reconnection(size.reconnecting)

    planners = names("planner", size.requesters)
    policy = {"rules": [*workload.policy()["rules"], _LIMIT, revocation.RULE]}
    async with staged(policy, ["coder", "planner", _LIMITED, _UNLIMITED, *planners]) as stage:
        await (await stage.connect("coder")).advertise(workload.descriptor("coder"))
        barrage = await stage.exits.enter_async_context(acting(Barrage.start, *setting_of(stage)))
        await barrage.call(Barrage.keep_busy, planners, "coder", size.seconds / 2)
        sustained = (await barrage.call(Barrage.keep_busy, planners, "coder", size.seconds)).rate
        storm = _Storm(stage, barrage, sustained, size)
        return [
            reconnected,
            await storm.overload(planners),
            *await storm.beside_floods(),
            await storm.revocations(),
        ]


class _Storm(NamedTuple):
    stage: Stage
    barrage: Actor[Barrage]
    sustained: float
    size: _Size

    async def overload(self, planners: list[str]) -> Row:
        tallies, worker = {}, self.stage.pids["worker-1"]
        for times, seconds in ((1, self.size.seconds), (_OVERLOAD, 2 * self.size.seconds)):
            say(f"{times * self.sustained:,.0f} a second, from {len(planners)} agents")
            plan = Plan(planners, "coder", times * self.sustained, self.size.onset + seconds)
            await self.barrage.call(Barrage.prepare, plan)
            tallies[times] = await self.barrage.call(Barrage.fire)
            await settle(worker)
        useful = {times: tally.useful_rate(self.size.onset) for times, tally in tallies.items()}
        return Row(
            name=f"useful throughput at {_OVERLOAD} times the sustainable load",
            unit="/s",
            value=useful[_OVERLOAD],
            baseline="its peak",
            baseline_value=max(self.sustained, *useful.values()),
            target=Target("at least", 0.7),
            details={"sustainable_per_s": self.sustained}
            | tallies[_OVERLOAD].details()
            | {"worker_peak_mb": resident_mb(worker, peak=True)},
        )

    async def beside_floods(self) -> list[Row]:
        say(f"one agent floods with {_FLOOD * self.sustained:,.0f} a second")
        floods: dict[str, Tally] = {}
        async with acting(Requester.start, self.stage.credentials("planner"), ["coder"]) as other:
            seconds = 3 * self.size.seconds
            ask = partial(other.call, Requester.keep_pace, _BYSTANDER_RATE, seconds)

            async def beside(flooder: str) -> Round:
                asked, floods[flooder] = await self._during_flood(
                    flooder, seconds, ask, is_from_the_start=True
                )
                return asked

            series = partial(Series, {"worker": self.stage.pids["worker-1"]})
            usual, limited, unlimited = await in_turn(
                self.size.rounds,
                series(ask),
                series(partial(beside, _LIMITED)),
                series(partial(beside, _UNLIMITED)),
            )
        return [
            _bystander("past its rate limit", limited, usual, floods[_LIMITED]),
            _bystander("under no limit", unlimited, usual, floods[_UNLIMITED]),
        ]

    async def revocations(self) -> Row:
        say("revocations during a flood")
        watch, seconds = await revocation.set_watch(self.stage), 2 * self.size.seconds
        revoking = partial(watch.revoke_many, 500, seconds)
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
    ) -> tuple[T, Tally]:
        lead = 0 if is_from_the_start else self.size.onset / 2
        plan = Plan([flooder], "coder", _FLOOD * self.sustained, lead + seconds)
        start = await self.barrage.call(Barrage.prepare, plan)

        async def meanwhile() -> T:
            await until(start + lead, time.time)
            return await work()

        return await asyncio.gather(meanwhile(), self.barrage.call(Barrage.fire))


def _bystander(flood: str, flooded: Series, usual: Series, last_flood: Tally) -> Row:
    figures = {"p50_ms": flooded.latency(50), "usual_p50_ms": usual.latency(50)}
    counts = {"calls_count": flooded.count, "failed_count": flooded.failed}
    of_flood = {f"flood_{key}": value for key, value in last_flood.details().items()}
    return Row(
        name=f"p99 while another agent floods {flood}",
        unit="ms",
        value=flooded.latency(99),
        baseline="usual",
        baseline_value=usual.latency(99),
        target=Target("at most", 3),
        details=figures | counts | of_flood,
    )
