"""How the benchmark turns what it saw into figures."""

import os
import time
from collections import Counter

import pytest

from capneg import Unavailable
from capneg_ops.bench import load
from capneg_ops.bench.clusters import Costs, Spread, project
from capneg_ops.bench.harness import Measurement, Target
from capneg_ops.bench.load import Round, Series, interleave, open_loop
from capneg_ops.bench.memory import growth_row
from capneg_ops.bench.runner import figure


@pytest.mark.parametrize(
    ("fields", "met"),
    [
        ({"target": Target("at most", 10)}, True),
        ({"target": Target("at most", 9)}, False),
        ({"target": Target("at least", 0.5), "baseline": "b", "baseline_value": 20}, True),
        ({"target": Target("at least", 0.6), "baseline": "b", "baseline_value": 20}, False),
        ({"target": Target("at least", 0.6), "baseline": "b"}, None),
        ({"target": Target("at most", 1), "baseline": "b", "baseline_value": 0}, None),
        ({"target": Target("at most", 1), "baseline": "b", "baseline_value": -5}, None),
        ({}, None),
    ],
)
def test_a_target_is_on_the_ratio_if_there_is_a_baseline(fields, met):
    assert Measurement(name="row", unit="ms", value=10, **fields).is_met is met


async def test_a_series_takes_medians_of_rounds_in_turn(monkeypatch):
    monkeypatch.setattr(load, "_LONGEST_SETTLING", 0)
    rounds = iter(Round(1, [number] * number) for number in (1, 20, 9, 40, 2, 30))

    async def play():
        return next(rounds)

    first, second = await interleave(3, Series({}, play), Series({}, play))
    assert (first.rate, first.latency(99), first.count) == (2, 2, 12)
    assert (second.rate, second.latency(99), second.count) == (30, 30, 90)


async def test_a_stall_counts_against_the_calls_that_were_due_during_it():
    stalls = iter([0.2])

    async def call():
        time.sleep(next(stalls, 0))
        raise Unavailable("busy")

    played = await open_loop(call, 100, 0.1)
    assert (len(played.latencies), played.failed, played.rate) == (10, 10, 0)
    assert min(played.latencies) >= 100


@pytest.mark.parametrize(
    ("sizes", "flat"),
    [([50, 80, 81, 80], True), ([50, 55, 60, 65], False), ([50, 50, 70, 50], False)],
)
def test_memory_is_flat_if_the_second_half_adds_little(sizes, flat):
    assert growth_row(dict(zip((10, 20, 30, 40), sizes, strict=True))).is_met is flat


def test_the_projection_follows_from_the_costs():
    records, keys = Counter(a=40, b=40, c=48), Counter(hot=30, cold=20, colder=10)
    costs = Costs(64, 40, 1200, 200, moving=320, carrying=32, clearing=16, naming=50)
    rows = project(Spread(300, 80, 20, records, Counter(), Counter(), keys), costs)
    values = [row.value for row in rows]
    assert values[:4] == [43, 26, 3, 55]
    assert values[4:10] == pytest.approx([0.1125, 0.05625, 0.5625, 0.1125, 1, 4])
    assert [row.is_met for row in rows[4:10]] == [True] * 4 + [False] * 2
    assert values[10:] == [24_000, 24_000, 6000]
    assert all(row.name.startswith("projected ") for row in rows)
    assert rows[8].name.endswith("the busiest key, hot")


@pytest.mark.parametrize(
    ("text", "seconds"), [("0:01.25", 1.25), ("01:02:03", 3723), ("2-00:00:01", 172_801)]
)
def test_the_cpu_time_that_ps_prints_is_read(text, seconds):
    assert load.clock_seconds(text) == seconds


def test_cpu_time_is_that_of_the_process():
    before = time.process_time()
    read = load.cpu_seconds(os.getpid())
    assert before - 0.1 <= read <= time.process_time() + 0.1


def test_figures_keep_three_digits():
    shown = [figure(value) for value in (0.06654, 1.0, 99.96, 12345.6)]
    assert shown == ["0.0665", "1", "100", "12,346"]
