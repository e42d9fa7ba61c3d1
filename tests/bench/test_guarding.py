"""The parts that time the guard and the gateway run, each having seen its check allow and deny."""

import pytest

from capneg_ops.bench import checks, gateway
from capneg_ops.bench.checks import Checker, SampleCall
from tests.support.sweep import seeds


@pytest.mark.environment
def test_the_checks_are_timed():
    rows = checks.measure(quick=True)
    assert [row.target.bound for row in rows] == [0.25, 1.0, 0.5, 1.1, 1.1]
    assert rows[-1].ratio > 0
    assert rows[0].details["reporting_cpu_us"] > 0


def test_a_check_that_denies_nothing_is_not_timed():
    with pytest.raises(RuntimeError, match="allows"):
        checks._require_sound(Checker(str, str), SampleCall("tool_0", "/work/area-0/a"))


@pytest.mark.skipif(seeds(True, full=False), reason="it runs only in the full sweep")
def test_the_gateway_is_timed():
    rows = gateway.measure(quick=True)
    assert [row.name.rpartition(", ")[2] for row in rows] == ["one tool", "tools in turn"]
    assert all(row.details["direct_ms"] > 0 for row in rows)
