"""The part that times calls over the bus runs, and times none that went unrecorded."""

import pytest

from capneg_ops.bench import calls
from capneg_ops.bench.harness import running_testbed

pytestmark = pytest.mark.environment


def test_each_kind_of_call_is_held_against_a_bare_request():
    *compared, stream = calls.measure(quick=True)
    assert [row.target and row.target.bound for row in compared] == [2, 2, 2, 2, None]
    assert all(row.ratio > 0 for row in compared)
    assert stream.value > 0


async def test_calls_that_are_not_recorded_fail_it(monkeypatch):
    monkeypatch.setattr(calls, "_PATIENCE_SECONDS", 0)
    async with running_testbed({"rules": []}) as testbed:
        with pytest.raises(RuntimeError, match="3 calls were made, but 0 are recorded"):
            await calls._require_records(testbed, 3)
