import math
import random
import time

import pytest

from capneg_ops.dashboard import backlog, overview
from capneg_ops.dashboard.health import Workers
from capneg_ops.dashboard.traffic import RANGES, Decided, Traffic
from capneg_workers import METRIC_SUBJECT, MOST_NAMES, MetricsSnapshot, quantile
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
        {"from": NOW - 39, "until": NOW - 21, "cause": "no_worker"},
        {"from": NOW - 21, "until": NOW - 16, "cause": "redis_unavailable"},
    ]
    assert traffic.outages(NOW - 50, NOW, state_now=None)[-1]["until"] == NOW
    points = traffic.over(RANGES["5m"], NOW, 0)["points"]
    assert [each and each["per_second"] for each in points[-9:-3]] == [0, None, None, None, 0, 0]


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


@pytest.mark.environment
@pytest.mark.parametrize("seconds", [600, -600])
async def test_a_dashboards_wrong_clock_makes_no_outage(stack, monkeypatch, seconds):
    class Wrong:
        time = staticmethod(lambda: time.time() + seconds)

    monkeypatch.setattr(overview, "time", Wrong)
    async with stack.store() as store:
        figures = overview.Overview(store)

        async def is_right():
            seen = await figures.report(RANGES["5m"])
            states = [each["state"] for each in seen["workers"]]
            return abs(seen["now"] - time.time()) < 10 and states == ["up"] * 2

        await until(is_right)
        await figures.aclose()
