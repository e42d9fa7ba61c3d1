"""The broker decides exactly as `capneg.decide` does, from the cache or not."""

import copy

import pytest

import capneg
from tests.model.generate import scenario
from tests.support.cases import CASES, assert_as_expected, every_case
from tests.support.documents import decision_of
from tests.support.stack import OPEN_POLICY, running_stack
from tests.support.sweep import seeds

SEEDS_OF_A_POLICY = seeds(9, full=30, few=3)
DESCRIPTORS_OF_A_PROVIDER = 3


@pytest.fixture(scope="module")
def stack_with(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("decisions")) as stack:
        stack.command("enroll", "planner", "coder")
        in_force = OPEN_POLICY

        def switch(policy):
            nonlocal in_force
            if policy != in_force:
                stack.set_policy(in_force := policy)
            return stack

        yield switch


async def test_a_changed_policy_is_never_answered_from_the_cache(stack_with):
    request = {"agent": "planner", "want": {"tools": ["a", "b"]}}
    stack = stack_with(OPEN_POLICY)
    async with stack.connect("coder") as coder, stack.connect("planner") as planner:
        await coder.advertise({"agent": "coder", "tools": ["a", "b"]})
        for _ in range(10):
            assert (await planner.negotiate("coder", request)).decision.allows(tool="b")
        stack_with({"rules": [{"name": "everything", "allow": {"tools": ["a"]}}]})
        for _ in range(10):
            assert (await planner.negotiate("coder", request)).decision.agreed.tools == ("a",)


async def test_a_profile_means_what_the_policy_in_force_says(stack_with):
    request = {"agent": "planner", "want": {"tools": "*"}}
    stack = stack_with(OPEN_POLICY | {"profiles": {"coder@2": {"tools": ["a", "b"]}}})
    async with stack.connect("coder") as coder, stack.connect("planner") as planner:
        with pytest.raises(capneg.InvalidInput, match="does not define coder@1"):
            await coder.advertise({"agent": "coder", "profile": "coder@1"})
        await coder.advertise({"agent": "coder", "profile": "coder@2", "remove": {"tools": "b"}})
        assert (await planner.negotiate("coder", request)).decision.agreed.tools == ("a",)
        with pytest.raises(capneg.Rejected, match="tool:b"):
            await planner.negotiate("coder", {"agent": "planner", "profile": "coder@2"})
        stack_with(OPEN_POLICY)
        with pytest.raises(capneg.Unavailable, match="no longer fits"):
            await planner.negotiate("coder", request, timeout=0.5)


async def new_coder(stack, prefix="coder"):
    """Each new descriptor has all of its provider's grants reviewed, so no provider has many."""
    (name,) = await stack.enrol(prefix)
    return stack.connect(name)


def policy_of_all_cases():
    """Each case's rules match only its own provider, as a change of policy takes a second."""
    rules = []
    for number, case in enumerate(CASES):
        policy = case["policy"] or OPEN_POLICY
        assert policy.keys() == {"rules"}
        for rule in policy["rules"]:
            match = dict(provider=f"case{number}-*", **rule.get("match", {}))
            rules.append(rule | {"name": f"case{number}-{rule['name']}", "match": match})
    return {"rules": rules}


@every_case
async def test_worked_decision(stack_with, case):
    stack, provider = stack_with(policy_of_all_cases()), f"case{CASES.index(case)}"
    async with await new_coder(stack, provider) as coder, stack.connect("planner") as planner:
        await coder.advertise(case["provider"] | {"agent": coder.name})
        decision = await decision_of(planner.negotiate(coder.name, case["request"]))
    assert_as_expected(decision, case["expect"])


def for_any_coder(policy):
    policy = copy.deepcopy(policy)
    for match in (rule.get("match", {}) for rule in policy["rules"]):
        if match.get("provider") in ("coder", "c*r"):
            match["provider"] += "-*"
    return policy


async def decided_twice(planner, coder, seed, policy):
    request, descriptor, _ = scenario(seed)
    descriptor["agent"] = coder.name
    offline = capneg.decide(request, descriptor, policy)
    await coder.advertise(descriptor)
    for _ in range(2):
        decision = await decision_of(planner.negotiate(coder.name, request))
        assert (decision.outcome, decision.agreed) == (offline.outcome, offline.agreed)
    return offline


# Last, as each later policy would have all of its grants reviewed.
@pytest.mark.sampled
async def test_cached_equals_fresh_equals_offline(stack_with):
    policies = [for_any_coder(policy) for seed in range(20) if (policy := scenario(seed)[2])][:4]
    expected = []
    for number, policy in enumerate([OPEN_POLICY, *policies]):
        stack = stack_with(policy)
        stack.redis().flushall()
        start = number * SEEDS_OF_A_POLICY
        for first in range(start, start + SEEDS_OF_A_POLICY, DESCRIPTORS_OF_A_PROVIDER):
            async with await new_coder(stack) as coder, stack.connect("planner") as planner:
                for seed in range(first, first + DESCRIPTORS_OF_A_PROVIDER):
                    expected.append(await decided_twice(planner, coder, seed, policy))

    records = (await stack.records("planner"))[-2 * len(expected) :]
    for offline, fresh, cached in zip(expected, records[::2], records[1::2], strict=True):
        assert (fresh.cached, cached.cached) == (False, True)
        assert fresh.decision == cached.decision == offline
        assert fresh.disclosed == cached.disclosed
    assert {decision.outcome for decision in expected} == {"agreed", "partial", "rejected"}
