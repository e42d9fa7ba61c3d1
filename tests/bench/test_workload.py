"""The documents that are drawn from a seed."""

import json

import pytest

from capneg_ops.bench.workload import Workload, agent_names


def documents(seed):
    workload = Workload(seed)
    return workload.policy, workload.descriptor("coder"), workload.request("planner", 5)


def test_a_seed_fixes_the_documents():
    assert documents(1) == documents(1)
    assert all(one != other for one, other in zip(documents(1), documents(2), strict=True))


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_every_request_differs_and_every_outcome_occurs(seed):
    workload = Workload(seed)
    requests = [workload.request(name, n) for name in agent_names("planner", 10) for n in range(4)]
    assert len({json.dumps(each | {"agent": ""}) for each in requests}) == 40
    assert set(map(workload.outcome, requests)) == {"agreed", "partial", "rejected"}
    assert workload.outcome(workload.whole_request("planner")) == "agreed"


def test_a_large_offer_pins_every_tool_and_keeps_those_asked_for():
    large = Workload(1).descriptor("coder", 1000)
    assert len(set(large["tools"])) == len(large["tool_digests"]) == 1000
    assert large["tools"][:10] == Workload(1).tools
