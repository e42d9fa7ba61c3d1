import asyncio
import math
import random
import time
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.resources import Resource

from capneg_ops.dashboard import backlog, overview
from capneg_ops.dashboard.health import Workers
from capneg_ops.dashboard.traffic import RANGES, Decided, Traffic
from capneg_schemas.records import Epoch
from capneg_workers import METRIC_SUBJECT, MOST_NAMES, MetricsSnapshot, StreamEntry, quantile
from capneg_workers.services import snapshots
from capneg_workers.store import breaker
from capneg_workers.telemetry.metrics import Metrics
from capneg_workers.telemetry.snapshot import Increments, bucket_of
from tests.support.documents import decision_of, needing
from tests.support.waiting import until

NOW = 900_000


def snapshot(run="a", conditions=(), *, port=1, uptime=1000, is_last=False, **increments):
    return MetricsSnapshot(
        run=run,
        host="host",
        port=port,
        pid=1,
        uptime=uptime,
        seconds=5,
        conditions=conditions,
        conditions_before=conditions,
        increments=Increments(**increments),
        is_last=is_last,
    )


def heard(*snapshots):
    """Each is a snapshot and its age."""
    workers = Workers()
    for each, age in snapshots:
        workers.note(each, NOW - age)
    return workers


@pytest.mark.parametrize("least", [0.00002, 0.0011, 0.026, 0.3, 1.1, 11, 61, 3000])
@pytest.mark.parametrize("spread", [1, 1.09, 30])
def test_percentiles_are_close_at_any_scale(least, spread):
    draw = random.Random(1).random
    times = sorted(least * spread ** draw() for _ in range(1000))
    buckets = [*map(bucket_of, times)]
    counts = {bucket: buckets.count(bucket) for bucket in set(buckets)}
    for share in (0.5, 0.95, 0.99):
        exact = times[math.ceil(share * len(times)) - 1]
        assert quantile(share, counts) == pytest.approx(exact, rel=0.025)


def test_quiet_is_zero_and_an_outage_is_a_gap_with_its_cause():
    traffic = Traffic(NOW)
    for age in (5, 10, 40, 45):
        traffic.count_snapshot(snapshot(), NOW - age)
    for age in (15, 40):
        traffic.count_snapshot(snapshot("b", ("redis_unavailable",)), NOW - age)
    assert traffic.outages(NOW - 50, NOW, state_now="serving") == [
        {"from": NOW - 39, "until": NOW - 21, "cause": "no_report"},
        {"from": NOW - 21, "until": NOW - 16, "cause": "redis_unavailable"},
    ]
    assert traffic.outages(NOW - 50, NOW, state_now=None)[-1]["until"] == NOW
    points = traffic.over(RANGES["5m"], NOW, 0)["points"]
    assert [each and each["per_second"] for each in points[-9:-3]] == [0, None, None, None, 0, 0]


@pytest.mark.parametrize(
    ("state_now", "age", "outages"),
    [("serving", 4, []), (None, 30, [(-26, 0)]), ("redis_unavailable", 9, [(-5, 0)])],
)
def test_the_seconds_between_a_snapshot_and_a_decision_are_no_outage(state_now, age, outages):
    traffic = Traffic(NOW)
    traffic.count_snapshot(snapshot(), NOW - age)
    traffic.count_decision(Decided("agreed", False), NOW - age + 3)
    seen = traffic.outages(NOW - age, NOW, state_now=state_now)
    assert [(each["from"] - NOW, each["until"] - NOW) for each in seen] == outages


def test_what_a_restore_lost_is_no_outage():
    traffic = Traffic(NOW)
    for age in (0, 105, 200):
        traffic.count_snapshot(snapshot(), NOW - age)
    restore = Epoch(1, began=(NOW - 3) * 1000, lost_since=(NOW - 100) * 1000, cause="restored")
    assert traffic.outages(NOW - 200, NOW, [restore], state_now="serving") == [
        {"from": NOW - 199, "until": NOW - 111, "cause": "no_report"}
    ]


@pytest.mark.parametrize(("failures", "outages"), [(3, [(4, 18)]), (2, [])])
def test_an_outage_dates_from_the_first_unanswered_call(monkeypatch, failures, outages):
    clock = SimpleNamespace(monotonic=lambda: second, is_off=False, is_outvoted=False)
    for module in breaker, snapshots:
        monkeypatch.setattr(module, "time", clock)
    store, redis = (SimpleNamespace(breaker=breaker.CircuitBreaker("", "", bool)) for _ in "ab")
    second, traffic = 0, Traffic(NOW)
    writer = snapshots.SnapshotWriter(store, redis, clock, Metrics(Resource({})), 1)
    for second in range(26):
        if second in (5, 8, 11)[:failures]:
            redis.breaker.note_failure(waited=2)
        if second == 19:
            redis.breaker = breaker.CircuitBreaker("", "", bool)
        if second in (0, 5, 10, 11, 16, 19, 24):
            traffic.count_snapshot(writer._snapshot(is_last=False), NOW + second)
    seen = traffic.outages(NOW, NOW + 25, state_now="serving")
    assert [(each["from"] - NOW, each["until"] - NOW) for each in seen] == outages


async def test_it_reads_only_as_far_back_and_as_long_as_it_is_asked(monkeypatch):
    class Log:
        async def extent(self):
            return range(100)

        async def within(self, positions):
            await may_read.wait()
            for position in positions:
                yield StreamEntry(position, position, "", b"")

    logs, counted, may_read = [Log()], [], asyncio.Event()
    monkeypatch.setattr(backlog, "_WINDOW", 10)
    reader = backlog.Backlog(
        lambda: asyncio.sleep(0, logs),
        lambda entry: asyncio.sleep(0, entry),
        lambda _, at: counted.append(at),
    )
    may_read.set()
    await reader.catch_up(0, 85, 30)
    assert sorted(counted) == [*range(80, 100)]
    may_read.clear()
    await reader.catch_up(0, 0, 0.01)
    reader._wanted.expire(math.inf)  # The page is closed.
    may_read.set()
    await reader._reading
    assert len(counted) <= 30
    await reader.catch_up(0, 0, 30)
    assert sorted(counted) == [*range(100)]


def test_each_range_has_its_own_refusals():
    traffic = Traffic(NOW)
    for age, code in (1, "a"), (299, "a"), (3599, "b"), (86399, "c"), (88000, "d"):
        traffic.count_decision(Decided("rejected", False, (code, "tool:x")), NOW - age)
    seen = [traffic.over(span, NOW, 0)["refusals"] for span in RANGES.values()]
    assert [{row["code"]: row["count"] for row in rows} for rows in seen] == [
        {"a": 2},
        {"a": 2, "b": 1},
        {"a": 2, "b": 1, "c": 1},
    ]


def test_what_is_kept_does_not_grow():
    traffic, workers = Traffic(NOW), Workers()
    for name in map(str, range(1100)):
        traffic.count_decision(Decided("rejected", False, ("not_offered", name)), NOW)
        traffic.count_snapshot(snapshot(limited={name: 1, "loud": 1}), NOW)
        workers.note(snapshot(name), NOW)
    seen = traffic.over(RANGES["24h"], NOW, 0)
    assert (seen["refusals"][0]["count"], seen["limited"][0]) == (1100, ("loud", 1100))
    (counts,) = traffic._steps[RANGES["24h"]].values()
    assert max(len(counts.reasons), len(counts.limited)) <= 2 * MOST_NAMES
    assert len(workers.rows(NOW)) == 1024
    traffic.advance(NOW + 90_000)
    assert not traffic._states
    assert not any(traffic._steps.values())


@pytest.mark.parametrize(
    ("conditions", "failures", "causes", "warnings"),
    [
        ([(), ()], ["rate_limited", "provider_absent"], [], []),
        ([(), ()], ["overloaded", "busy"], [], ["overloaded", "busy"]),
        ([(), ()], ["internal"], ["internal"], []),
        ([("redis_unavailable",)] * 2, [], ["redis_unavailable"], []),
        ([("redis_unavailable",), ()], [], [], ["redis_unavailable"]),
        ([("worker_clock",), ()], ["worker_clock"], [], ["worker_clock"]),
        ([("clock_off",)], ["worker_clock"], ["worker_clock"], ["clock_off"]),
        ([("disk_full",)], ["store_unavailable"], ["disk_full"], []),
        ([("archiver_silent",)] * 2, [], [], ["archiver_silent"]),
    ],
)
def test_the_broker_fails_only_for_causes_of_its_own(conditions, failures, causes, warnings):
    workers = heard(*((snapshot(str(n), each, port=n), 1) for n, each in enumerate(conditions)))
    assert workers.health(NOW, failures) == {"causes": causes, "warnings": warnings}


@pytest.mark.parametrize(
    ("age", "port", "uptime", "states"),
    [
        (3, 1, 1, ["replaced", "up", "up"]),
        (3, 9, 1, ["up", "up", "up"]),
        (30, 9, 1, ["replaced", "silent", "up"]),
        (30, 9, 100, ["silent", "silent", "up"]),
    ],
)
def test_a_new_worker_replaces_one_that_is_gone(age, port, uptime, states):
    gone = [(snapshot(str(n), port=n), age) for n in (1, 2)]
    workers = heard((snapshot("new", port=port, uptime=uptime), 0), *gone)
    assert sorted(row["state"] for row in workers.rows(NOW)) == states


async def test_a_long_count_says_so_and_ends_exact(stack, coder, planner, monkeypatch):
    async with stack.store() as store:
        whole, slow = overview.Overview(store), overview.Overview(store)

        async def counted(which):
            seen = await which.report(RANGES["24h"])
            return not seen["counting"] and seen["traffic"]["total"]["decisions"] + 1

        before = await until(lambda: counted(whole))
        for tool in ["read_file"] * 5 + ["missing"] * 4:
            await decision_of(planner.negotiate(coder.name, needing(planner, tool)))
        await store.jetstream.publish(METRIC_SUBJECT, b'{"format": 2}')
        monkeypatch.setattr(overview, "READING_SECONDS", 0)
        monkeypatch.setattr(backlog, "_WINDOW", max(2, before // 4))
        assert not await counted(slow)
        assert await until(lambda: counted(slow)) == before + 9
        await slow.aclose()


@pytest.mark.parametrize("seconds", [600, -60])
async def test_a_dashboards_wrong_clock_is_put_right_at_once(stack, monkeypatch, seconds):
    monkeypatch.setattr(overview, "time", SimpleNamespace(time=lambda: time.time() + seconds))
    async with stack.store() as store:
        figures = overview.Overview(store)

        async def first_with_workers():
            seen = await figures.report(RANGES["5m"])
            return seen["workers"] and seen

        seen = await until(first_with_workers)
        await figures.aclose()
    assert seen["now"] == pytest.approx(time.time(), abs=30)
