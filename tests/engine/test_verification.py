"""Where verified capabilities are required, a grant holds only what a probe has seen."""

import json

import pytest
from msgspec.structs import replace

import capneg
from capneg import engine
from capneg_schemas.decision import Verified
from capneg_schemas.documents import Descriptor, Policy, Request, convert
from tests.support.commands import command

NOW = 2_000_000_000
OFFER = {
    "agent": "coder",
    "tools": ["read", "pay", "bash", "secret"],
    "skills": ["review"],
    "tool_digests": {"read": ["old", "canary"], "pay": "p"},
    "endpoints": [{"url": "http://a"}, {"url": "http://b"}],
}
SEEN = Verified(NOW + 100, {"read": "old", "bash": ""}, (), ("http://a",))
ALLOW = {"name": "allow", "allow": {"tools": "*", "skills": "*"}, "deny": {"tools": "secret"}}
STRICT = {"name": "strict", "require_verified": True}
PAIR = engine.Party("planner", {}), engine.Party("coder", {})


def judged(request, *rules, seen=SEEN, offer=OFFER, now=NOW, **context):
    policy = convert({"rules": [ALLOW, *rules]}, Policy, "")
    asking = convert({"agent": "planner"} | request, Request, "")
    terms = engine.Rules(policy, *PAIR, verified=seen, **context)
    return engine.judge(asking, convert(offer, Descriptor, ""), terms, now).at(now)


@pytest.mark.parametrize(("more", "rules"), [({"require_verified": True}, []), ({}, [STRICT])])
def test_only_what_was_seen_is_granted_and_for_no_longer(more, rules):
    verdict = judged({"want": {"tools": "*", "skills": "*"}} | more, *rules)
    agreed = verdict.decision.agreed
    assert (agreed.tools, agreed.skills, agreed.ttl_seconds) == (("bash", "read"), (), 100)
    assert (agreed.tool_digests, agreed.endpoints) == ({"read": "old"}, ("http://a",))
    lacking = [each for each in verdict.disclosed if each.code == "unverified"]
    assert [each.item for each in lacking] == ["tool:pay", "skill:review"]
    assert all(each.fix.endswith("capneg probe coder") for each in lacking)
    assert "secret" not in str(verdict.disclosed)
    assert "strict" not in str(verdict.disclosed)


def test_a_result_changes_nothing_unless_it_is_required():
    request = {"want": {"tools": "*"}}
    assert judged(request) == judged(request, seen=None)


@pytest.mark.parametrize(
    "change",
    [
        {"seen": None},
        {"now": NOW + 100},
        {"offer": OFFER | {"tool_digests": {"read": "new"}}},
        {"offer": OFFER | {"tool_digests": {}}},
        {"offer": OFFER | {"endpoints": [{"url": "http://b"}]}},
        {"offer": OFFER | {"endpoints": []}},
        {"seen": replace(SEEN, endpoints=())},
    ],
)
def test_a_result_holds_only_for_what_it_saw(change):
    request = {"require": {"tools": "read"}}
    agreed = judged(request, STRICT).decision.agreed
    decision = judged(request, STRICT, **change).decision
    assert {each.code for each in decision.findings if each.severity == "error"} == {"unverified"}
    given = {"offer": OFFER, "seen": SEEN, "now": NOW} | change
    offer = convert(given["offer"], Descriptor, "")
    assert any(engine.Verification(offer, given["seen"] or Verified(), given["now"]).gaps(agreed))


def test_a_definition_must_be_both_approved_and_verified():
    vetted = {"name": "vetted", "approve_changes": "*"}
    waiting = frozenset({"read\nold"})
    verdict = judged({"require": {"tools": "read"}}, STRICT, vetted, unapproved=waiting)
    assert verdict.decision.agreed is None


def test_only_the_probers_own_grants_are_exempt():
    prober = {"name": "prober", "match": {"requester": "planner"}, "may_probe": True}
    request = {"require": {"tools": "pay"}}
    agreed = judged(request, STRICT, prober, seen=None).decision.agreed
    assert agreed.tools == ("pay",)
    assert judged(request, STRICT, prober, seen=None, parent=agreed).decision.agreed is None


def test_a_callers_requirement_follows_it_into_an_exchange():
    serving = {"name": "serving", "skill_tools": {"review": {"tools": "*"}}}
    callers = STRICT | {"match": {"requester": "boss"}}
    for caller, outcome in ("boss", "rejected"), ("other", "agreed"):
        context = engine.ExchangeContext("review", (engine.Party(caller, {}),))
        verdict = judged({"require": {"tools": "pay"}}, serving, callers, exchange_context=context)
        assert verdict.decision.outcome == outcome


def test_offline_nothing_is_verified_unless_assumed(tmp_path):
    request = {"agent": "planner", "require": {"tools": ["pay", "bash:git"], "skills": "review"}}
    strict = request | {"require_verified": True}
    assert capneg.decide(strict, OFFER).outcome == "rejected"
    assert capneg.decide(strict, OFFER, verified=True) == capneg.decide(request, OFFER)
    for name, document in ("request", strict), ("offer", OFFER):
        (tmp_path / f"{name}.json").write_text(json.dumps(document))
    files = tmp_path / "request.json", tmp_path / "offer.json"
    assert "capneg probe coder" in command("check", *files, code=1).stdout
    command("check", *files, "--verified")


@pytest.mark.parametrize(
    ("kind", "document", "words"),
    [
        (Policy, {"rules": [{"name": "all", "may_probe": True}]}, "name the probers"),
        (Descriptor, OFFER | {"probes": [{}]}, "exactly one of tool and skill"),
        (Descriptor, OFFER | {"probes": [{"skill": "review"}]}, "needs a message"),
        (Descriptor, OFFER | {"probes": [{"tool": "read"}] * 17}, "more than 16"),
    ],
)
def test_bad_documents_are_refused(kind, document, words):
    with pytest.raises(capneg.InvalidInput, match=words):
        convert(document, kind, "")


def test_a_probes_arguments_keep_their_types(tmp_path):
    (path := tmp_path / "descriptor.yaml").write_text(
        "agent: a\ntools: [t]\nprobes:\n- tool: t\n"
        '  arguments: {n: -2, s: "2", on: true, none: null, deep: [{text: " a\\n"}, []]}\n'
    )
    (call,) = convert(capneg.load(path), Descriptor, "").probes
    expected = {"n": -2, "s": "2", "on": True, "none": None, "deep": [{"text": " a\n"}, []]}
    assert call.arguments == expected
