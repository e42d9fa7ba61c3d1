import pytest

import capneg
from tests.support.documents import decision_of, needing
from tests.support.waiting import eventually
from tests.support.wire import now

COUNTER = "capneg_negotiations_total"
HISTOGRAM = "capneg_time_to_agreement_seconds"


def outcomes(metrics):
    return {key[1]: value for key, value in metrics.items() if key[0] == COUNTER}


async def test_each_negotiation_is_counted_once_by_its_outcome(stack, planner, wire, coder):
    before = stack.metrics()
    retried = wire.negotiation(coder.name, needing(wire))
    for _ in range(3):
        await wire.send(wire.again(retried))
    await planner.negotiate(coder.name, {"agent": planner.name, "want": {"tools": ["fly"]}})
    await decision_of(planner.negotiate(coder.name, needing(planner, "fly")))
    await wire.send(wire.negotiation(coder.name, {"agent": wire.name, "ttl": "soon"}))
    await wire.send_frame(b"unsigned\n{}")
    with pytest.raises(capneg.Unavailable):
        await planner.negotiate("nobody", needing(planner), timeout=1)

    await eventually(lambda: (stack.metrics() - before)[COUNTER, "unavailable"])
    change = stack.metrics() - before
    once = dict.fromkeys(["agreed", "partial", "rejected", "invalid", "unavailable"], 1)
    assert outcomes(change) == once
    assert change[(f"{HISTOGRAM}_count",)] == 2
    assert change["capneg_cache_lookups_total", "hit"] >= 2


async def test_time_to_agreement_runs_from_the_first_send(stack, wire, coder):
    before = stack.metrics()
    await wire.send(wire.negotiation(coder.name, needing(wire), started=now() - 11_000))
    change = stack.metrics() - before
    assert change[(f"{HISTOGRAM}_sum",)] >= 11
    assert change[f"{HISTOGRAM}_bucket", "10"] == 0
    assert change[f"{HISTOGRAM}_bucket", "+Inf"] == 1
