"""While replicas word a tool differently, a grant pins each definition that may be used."""

import itertools

import pytest

from capneg import engine
from capneg._readers import read_document
from capneg_schemas.decision import digests_in
from capneg_schemas.documents import Descriptor, Policy, Request, convert
from capneg_schemas.encoding import canonical

PAIR = engine.Party("planner", {}), engine.Party("coder", {})
POLICY = convert(
    {"rules": [{"name": "r", "allow": {"tools": "*"}, "approve_changes": "*"}]}, Policy, ""
)
SUBSETS = [set(each) for size in (1, 2, 3) for each in itertools.combinations("123", size)]


def replica(digests, url="https://lb", **more):
    fields = {"tools": "a", "tool_digests": {"a": sorted(digests)}, "endpoints": [{"url": url}]}
    return convert({"agent": "coder"} | fields | more, Descriptor, "")


def rules_for(offer, approved):
    unapproved = engine.unapproved(offer, {"a": "\n".join(approved)})
    return engine.Rules(POLICY, *PAIR, unapproved=unapproved)


def decision_on(offer, approved="123", rules=None, **require):
    request = convert({"agent": "planner", "require": {"tools": "a"} | require}, Request, "")
    return engine.judge(request, offer, rules or rules_for(offer, approved), 0).decision


def pin_in(decision):
    return decision.agreed and digests_in(decision.agreed.tool_digests["a"])


def test_every_combination_of_offered_approved_and_pinned_digests():
    for offered, approved in itertools.product(SUBSETS, repeat=2):
        offer = engine.pool([replica([each]) for each in sorted(offered)])
        decision, rules = decision_on(offer, approved), rules_for(offer, approved)
        assert pin_in(decision) == (offered & approved or None)
        assert any(f.code == "needs_approval" for f in decision.findings) == bool(
            offered - approved
        )
        for pinned in SUBSETS:
            earlier = decision_on(replica(pinned)).agreed
            stands = bool(pinned & offered) and pinned & offered <= approved
            assert (engine.excess(earlier, 9, offer, rules, 0) is None) == stands
            within = engine.meet(offer, engine.as_offer(earlier, offer, 9))
            assert pin_in(decision_on(within, rules=rules)) == (pinned & offered & approved or None)


@pytest.mark.parametrize(
    ("approved", "urls"),
    [("1", ["old", "lb"]), ("2", ["canary", "lb"]), ("12", ["canary", "lb", "old"])],
)
def test_the_endpoints_are_those_that_serve_what_is_pinned(approved, urls):
    replicas = [replica("2", "canary"), replica("2", "lb"), replica("1", "lb"), replica("1", "old")]
    assert list(decision_on(engine.pool(replicas), approved).agreed.endpoints) == urls


def test_a_digest_with_a_space_is_one_digest():
    spaced = replica(["v 1"])
    assert engine.meet(spaced, replica(["v"])).tools == ()
    assert engine.awaiting(replica(["1"]), spaced.tool_digests) == {"a": "1"}
    assert pin_in(decision_on(engine.pool([spaced, replica(["v 2"])]), ["v 1"])) == {"v 1"}


def test_the_offer_of_many_replicas_can_be_read_back():
    offer = engine.pool([replica([f"sha256:{n:064}"], model=f"m{n}") for n in range(40)])
    assert read_document(canonical(offer).json, Descriptor, "").value == offer


def test_a_required_model_holds_while_every_replica_runs_one_that_matches():
    old, new = replica("1", model="large-1"), replica("1", model="large-2")
    assert decision_on(engine.pool([old, new]), model="large-*").agreed
    assert not decision_on(engine.pool([old, new]), model="large-1").agreed
    assert not decision_on(engine.pool([old, replica("1")]), model="*").agreed
