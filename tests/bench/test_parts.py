"""Each part runs, and times nothing that was answered wrongly. No test asserts a time."""

import pytest

from capneg_ops.bench import checks
from capneg_ops.bench.harness import running_testbed
from capneg_ops.bench.requesters import requesting
from capneg_ops.bench.runner import run_part
from capneg_ops.bench.workload import Workload
from tests.support.sweep import seeds

LONG = pytest.mark.skipif(seeds(True, full=False), reason="it runs only in the full sweep")


@pytest.mark.environment
@pytest.mark.parametrize(
    ("part", "bounds"),
    [
        ("storms", [3]),
        ("checks", [0.2, 1]),
        ("calls", [2, 1.5]),
        ("growth", [12] * 3),
        ("manifests", [1] * 4),
        pytest.param("pinned", [0.8], marks=LONG),
        pytest.param("revocation", [3], marks=LONG),
        pytest.param("gateway", [0.5], marks=LONG),
        pytest.param("memory", [150, 1.05], marks=LONG),
        pytest.param("workers", [1.1] * 2, marks=LONG),
        pytest.param("clusters", [1.2] * 6 + [None] * 4 + [0.7] * 6 + [None] * 3, marks=LONG),
        pytest.param("startup", [2] * 3, marks=LONG),
        pytest.param("replay", [None] * 8, marks=LONG),
    ],
)
def test_a_part_gives_its_rows(part, bounds):
    result = run_part(part, seed=3, quick=True)
    assert result.error is None
    assert [row.target and row.target.bound for row in result.rows] == bounds


@pytest.mark.environment
@LONG
def test_the_providers_of_the_large_stack_are_heard():
    presence, rate, _ = run_part("scale", seed=3, quick=True).rows
    assert presence.details["present_per_s"] > 0
    assert "not_present_per_s" not in presence.details
    assert rate.ratio > 0


@pytest.mark.environment
async def test_an_answer_that_is_not_the_offline_decision_fails_the_part():
    workload = Workload(1)
    async with running_testbed(Workload(2).policy) as testbed:
        await testbed.provide(workload.descriptor("coder"))
        with pytest.raises(RuntimeError, match="the broker says rejected, not"):
            async with requesting(testbed, workload, 1):
                pass


def test_a_check_that_denies_nothing_is_not_timed():
    with pytest.raises(RuntimeError, match="allows"):
        checks._require_sound(checks.Checker(str, str), checks.SampleCall("a", "/project/a"))
