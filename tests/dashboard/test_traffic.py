import pytest
from opentelemetry.sdk.resources import Resource

from capneg_ops.dashboard.traffic import RANGES, Traffic, quantile
from capneg_workers import MetricsSnapshot, Totals
from capneg_workers.telemetry.labels import OutcomeLabels
from capneg_workers.telemetry.metrics import Metrics

START = 900_000


def figures(run="a", uptime=1, agreed=0, rejected=0, **more):
    outcomes = {"agreed": agreed, "rejected": rejected}
    return MetricsSnapshot(
        run=run, host="host", pid=1, uptime=uptime, totals=Totals(outcomes, **more)
    )


def counted(traffic, seconds, span="24h"):
    return traffic.over(RANGES[span], START + seconds)["total"]["negotiations"]


def test_a_workers_totals_are_its_metrics_summed_over_other_labels():
    telemetry = Metrics(Resource({}))
    for protocol in ("mcp", "a2a"):
        telemetry.count_negotiation(OutcomeLabels("agreed", "none", "none", protocol))
    for seconds in (0.01, 0.011, 100):
        telemetry.record_agreement(exchange=seconds, decision=0)
    totals = telemetry.totals()
    assert totals.outcomes == {"agreed": 2}
    assert {float(bound): count for bound, count in totals.within.items()} == {
        float(sample.labels["le"]): sample.value
        for family in telemetry.registry.collect()
        for sample in family.samples
        if sample.name == "capneg_time_to_agreement_seconds_bucket"
    }


def test_each_step_has_its_own_figures_and_silence_is_a_gap():
    traffic = Traffic(START)
    traffic.record(figures(agreed=9, rejected=1, lookups={"hit": 1, "miss": 3}), START + 2)
    traffic.record(figures(uptime=11, agreed=9, rejected=6), START + 12)
    seen = traffic.over(RANGES["5m"], START + 14)
    first, gap, last = seen["points"][-3:]
    assert (first["success"], first["per_second"], first["cache_hits"]) == (0.9, 2, 0.25)
    assert gap is None
    assert (last["success"], last["failed_per_second"], last["cache_hits"]) == (0, 1.25, None)
    assert seen["total"]["success"] == 9 / 15


def test_a_restarted_worker_counts_from_zero_and_an_older_one_from_when_it_was_heard():
    traffic = Traffic(START)
    traffic.record(figures("old", uptime=50, agreed=1000), START + 1)
    traffic.record(figures("old", uptime=51, agreed=1002), START + 2)
    traffic.record(figures("new", uptime=1, agreed=5), START + 9)
    assert counted(traffic, 9) == 7
    assert [(w["run"], w["state"]) for w in traffic.workers(START + 9)] == [
        ("new", "up"),
        ("old", "silent"),
    ]


def test_the_broker_is_failing_for_a_while_after_a_failure_of_its_own():
    traffic = Traffic(START)
    traffic.record(figures(failures={"redis_unavailable": 2, "provider_absent": 3}), START + 2)
    assert traffic.health(START + 19)["causes"] == ["redis_unavailable"]
    assert traffic.health(START + 20)["causes"] == []
    total = traffic.over(RANGES["5m"], START + 20)["total"]
    assert total["failures"] == [("provider_absent", 3), ("redis_unavailable", 2)]


@pytest.mark.parametrize(("fill", "causes"), [(None, []), (0.98, []), (0.985, ["audit_full"])])
def test_a_full_audit_is_a_cause_before_anything_fails(fill, causes):
    traffic = Traffic(START)
    traffic.record(figures(audit_fill=fill), START + 2)
    assert traffic.health(START + 3) == {"causes": causes, "audit_fill": fill or 0}
    assert traffic.health(START + 9)["causes"] == []


def test_a_worker_that_was_forgotten_is_not_counted_twice():
    traffic = Traffic(START)
    traffic.record(figures(agreed=5), START + 2)
    assert traffic.workers(START + 400) == []
    traffic.record(figures(uptime=400, agreed=5), START + 401)
    assert (counted(traffic, 401), counted(traffic, 401, "5m")) == (5, 0)


def test_what_is_kept_does_not_grow():
    traffic = Traffic(START)
    for number in range(1100):
        traffic.record(figures(str(number)), START + 2)
    assert len(traffic.workers(START + 2)) == 1024
    for number in range(1, 300):
        traffic.record(figures(), START + 900 * number)
    assert all(len(steps) <= span.steps for span, steps in traffic._steps.items())


@pytest.mark.parametrize(
    ("share", "within", "seconds"),
    [
        (0.5, {"0.1": 0, "0.2": 10, "+Inf": 10}, 0.15),
        (0.5, {"10": 4, "2": 4, "+Inf": 4}, 1),
        (0.99, {"0.1": 1, "60": 1, "+Inf": 2}, 60),
        (0.5, {"0.1": 0, "+Inf": 0}, None),
        (0.5, {}, None),
    ],
)
def test_percentiles_are_estimated_within_their_bucket(share, within, seconds):
    assert quantile(share, within) == pytest.approx(seconds)
