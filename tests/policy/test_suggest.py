"""The suggestion, from a made-up audit, held against `capneg.decide`."""

import tracemalloc

import pytest
from msgspec.structs import replace

import capneg
from capneg._hook.call import ToolCall
from capneg._hook.tools import summary_of
from capneg_ops.audit.retention import check_policy
from capneg_ops.policy.suggest.paths import MOST_PATTERNS
from capneg_schemas.documents import Policy, convert
from capneg_schemas.encoding import encode, plain
from tests.model.generate import NAMES, SEGMENTS, Dice
from tests.policy.recording import TIME, Recording
from tests.support.stack import EVERYTHING, OPEN_POLICY
from tests.support.sweep import seeds

SCOPE = {"read": ["/**"], "write": ["/**"]}
OFFER = {
    "agent": "coder",
    "tools": ["read_file", "write_file", "bash", "grep", "agent:a", "agent:b"],
    "skills": ["s", "t"],
    "features": ["f", "output:text"],
    "scope": SCOPE,
}
WISH = {"agent": "planner", "want": EVERYTHING | {"features": OFFER["features"]}}


def suggested(*calls, request=WISH, offer=OFFER, policy=OPEN_POLICY, **report):
    """The decision under the suggestion, and the pair's comparison."""
    recording = Recording(policy)
    recording.report(recording.negotiate(request, offer), *calls, **report)
    tighter, (pair,) = recording.suggest()
    return capneg.decide(request, offer, tighter), pair


@pytest.mark.parametrize(
    ("path", "neighbour"),
    [
        ("/p/*", "/p/a"),
        ("/p/**", "/p/a/b"),
        ("/p/a?", "/p/ab"),
        ("/p/[ab]", "/p/a"),
        ("/p/{a,b}", "/p/a"),
        ("/p/{a, b}/{", "/p/a/{"),
        ("/p/{1..3}", "/p/1"),
        ("/p/a ", "/p/a"),
        ("/p/a\nb", "/p/ab"),
        ("/p/e\u0301", "/p/e"),
        ("/p/x/../dir/", "/p/dir/a"),
        ("/", "/a"),
        ("/p/" + "*" * 900, "/q"),
    ],
    ids=lambda text: ascii(text[:16]),
)
def test_a_path_is_no_pattern(path, neighbour):
    decision, _ = suggested([f"read:{path}"])
    assert decision.allows(read=path)
    assert not decision.allows(read=neighbour)
    assert not decision.allows(write=path)


@pytest.mark.parametrize(
    ("items", "reason", "kept", "gone"),
    [
        (["tool:read_file", "paths:not-checked"], "not_path_checked", "write:/a", "tool:bash"),
        (["read:/" + "a" * 1018], "clipped", "read:/b", "write:/b"),
        (["method:x", *(f"read:/{n}" for n in range(15))], "clipped", "write:/b", "tool:bash"),
        (["method:x", "write:src/a"], "relative_path", "write:/b", "read:/b"),
        (["tool:grep"], "not_recorded", "read:/b", "write:/b"),
        (["tool:Skill"], "not_recorded", "skill:t", "read:/b"),
        (["tool:bash:git"], "covers_a_call", "tool:bash", "tool:grep"),
        (["tool:agent", "subagent:b"], None, "tool:agent:b", "tool:agent:a"),
        (["method:x", "read:/p"], None, "read:/p/deep/a", "read:/q"),
        (["method:x", "resource:file:///p/a%20b"], None, "read:/p/a b", "read:/p/c"),
    ],
)
def test_what_a_record_does_not_show_is_kept(items, reason, kept, gone):
    decision, pair = suggested(items)
    assert decision.allows(**dict([kept.split(":", 1)]))
    assert not decision.allows(**dict([gone.split(":", 1)]))
    assert list(pair["kept"]) == [reason] * bool(reason)


def test_a_tool_with_a_colon_and_a_single_prompt_are_kept_as_they_were_granted():
    tools = ["db", "db:drop", "db:read"]
    offer = OFFER | {"tools": tools, "tool_digests": dict.fromkeys(tools, "1")}
    offer["features"] = ["prompts", "resources"]
    want = {"tools": "*", "features": ["prompts:a", "prompts:b", "resources"]}
    calls = ["tool:db"], ["tool:db:read"], ["feature:prompts:a"], ["feature:resources:x://1"]
    _, pair = suggested(*calls, request={"agent": "planner", "want": want}, offer=offer)
    assert pair["suggested"] == {"features": ["prompts:a", "resources"], "tools": ["db", "db:read"]}


def test_an_a2a_call_keeps_the_skills_that_its_gateway_checks():
    spoken = {"protocols": [{"name": "a2a", "versions": ["1.0"]}]}
    decision, _ = suggested(["method:SendMessage"], request=WISH | spoken, offer=OFFER | spoken)
    assert (decision.agreed.skills, decision.agreed.features) == (("s", "t"), ("output:text",))


@pytest.mark.parametrize(
    ("report", "code"), [({"lost": 1}, "lost_calls"), ({"by": "x"}, "no_reports")]
)
def test_with_calls_missing_all_that_was_granted_stays_and_no_more(report, code):
    request = {"agent": "planner", "want": {"tools": ["*_file"], "scope": {"read": ["/p/**"]}}}
    _, pair = suggested(["tool:read_file"], request=request, **report)
    assert pair["suggested"] == {"tools": ["read_file", "write_file"], "scope": {"read": ["/p/**"]}}
    assert [note["code"] for note in pair["notes"]] == [code]


def test_a_loss_casts_no_doubt_on_later_grants():
    recording = Recording(OPEN_POLICY)
    later = recording.negotiate(WISH, OFFER, time=TIME + 60_000)
    recording.report(later, ["tool:bash"], lost=5)
    recording.report(later, ["tool:grep"], by="another")
    assert recording.suggest()[1][0]["suggested"] == {"tools": ["bash"]}


def test_a_grant_older_than_the_call_records_is_kept_as_granted():
    recording = Recording(OPEN_POLICY)
    recording.report(recording.negotiate(WISH, OFFER), ["tool:bash"])
    recording.evidence.calls_begin = TIME + 1
    assert "tool:write_file" in recording.suggest()[1][0]["kept"]["lost_calls"]


def test_a_denied_call_is_no_use_and_an_observed_one_needs_only_a_grant():
    decision, pair = suggested(["tool:bash"], denied="over_limit")
    assert (decision.outcome, pair["calls"]["denied"]) == ("rejected", 1)
    assert [note["code"] for note in pair["notes"]] == ["idle_rejected"]
    decision, pair = suggested(["tool:bash"], denied="not_granted", observed=True)
    assert (decision.agreed.tools, pair["calls"]["observed"]) == ((), 1)


def test_a_feature_that_a_constraint_needs_stays():
    offer = OFFER | {"features": ["a", "b", "c"]}
    offer["constraints"] = [{"if": "feature:a", "needs": ["feature:b"]}]
    request = {"agent": "planner", "want": {"features": ["a", "b", "c"]}}
    decision, pair = suggested(["feature:a"], request=request, offer=offer)
    assert decision.agreed.features == ("a", "b")
    assert pair["kept"] == {"constraint": ["feature:b"]}


def test_a_required_pattern_is_not_taken_beyond_the_policy():
    policy = {"rules": [{"name": "r", "allow": {"scope": {"read": ["/p/[!s]*"]}}}]}
    request = {"agent": "planner", "require": {"scope": {"read": ["/p/*"]}}, "forbid": ["/p/s*"]}
    decision, pair = suggested(["read:/p/a"], request=request, policy=policy)
    assert decision.outcome == "agreed"
    assert pair["suggested"] == {"scope": {"read": ["/p/[!s]*"]}}


def test_a_use_that_the_policy_has_since_withdrawn_is_not_brought_back():
    recording = Recording(OPEN_POLICY)
    recording.report(recording.negotiate(WISH, OFFER), ["tool:bash"], ["tool:read_file"])
    recording.policy = {"rules": [{"name": "r", "allow": {"tools": ["*_file"]}}]}
    _, (pair,) = recording.suggest()
    assert pair["suggested"] == {"tools": ["read_file"]}
    assert [(note["code"], note["count"]) for note in pair["notes"]] == [("denied_now", 1)]


def test_many_paths_fold_into_folders_and_the_agreement_stays_in_its_token():
    paths = [f"/project/{part}/a-rather-long-name-{n}.py" for part in "ab" for n in range(45)]
    decision, pair = suggested(*([f"read:{path}"] for path in paths))
    assert all(decision.allows(read=path) for path in paths)
    assert not decision.allows(read="/project/c")
    assert len(encode(decision.agreed)) <= 2000
    assert pair["kept"]["folded"]


def test_memory_does_not_grow_with_grants_or_calls():
    def peak(count):
        recording = Recording(OPEN_POLICY)
        first = recording.negotiate(WISH, OFFER)
        tracemalloc.start()
        for n in range(count):
            record = replace(first, id=f"{n:032}", grant_id=f"{n:032}")
            recording.evidence.add_record(record)
            recording.report(record, [f"read:/p/{n}"])
        _, (pair,) = recording.suggest()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (pair["calls"]["allowed"], pair["used"]) == (count, ["read:/p/**"])
        return most

    peak(MOST_PATTERNS + 1)  # It fills the caches of patterns.
    # Python keeps up to 2,000 freed tuples, which count as in use.
    assert peak(30 * MOST_PATTERNS) < peak(MOST_PATTERNS + 1) + 120_000


def some_calls(dice, decision):
    items = [(kind[:-1], name) for kind, names in NAMES.items() for name in names]
    for _ in range(12):
        path = "/" + "/".join(dice.choices(SEGMENTS, k=dice.randint(1, 3)))
        items.append((dice.choice(["read", "write"]), path))
    return [(k, item) for k, item in items if decision.allows(**{k: item}) and dice.chance(0.5)]


def given(policy, requester, labels):
    """All that the policy lets the pair have, of the generator's names and of any path."""
    bare = [
        {k: r[k] for k in ("name", "match", "allow") if k in r} for r in policy.get("rules", [])
    ]
    items = NAMES | {"scope": SCOPE}
    request, offer = {"agent": requester, "want": items}, {"agent": "coder", **items}
    return capneg.decide(request, offer, {"rules": bare}, requester_labels=labels)


def restrictions(policy):
    rules = plain(convert(policy, Policy, "policy")).get("rules", [])
    stripped = ({k: v for k, v in rule.items() if k != "allow"} for rule in rules)
    return [rule for rule in stripped if rule.keys() - {"name", "match"}]


def test_the_suggestion_passes_the_calls_and_is_never_broader():
    passed = dropped = 0
    for seed in range(seeds(16, full=200)):
        dice = Dice(seed)
        policy, offer, labels = dice.policy() or OPEN_POLICY, dice.descriptor(), {"team": "red"}
        if dice.chance(0.4):
            by_label = {"name": "red", "match": {"requester_labels": {"team": "r*"}}}
            policy = {"rules": [*policy["rules"], by_label | {"allow": dice.allow()}]}
        recording, made = Recording(policy), []
        for request in (dice.request() for _ in range(3)):
            record = recording.negotiate(request, offer, labels=labels)
            calls = some_calls(dice, record.decision)
            recording.report(record, *([f"{kind}:{item}"] for kind, item in calls))
            made += [(request, calls)] * bool(calls)
        tighter, pairs = recording.suggest()

        for request, calls in made:
            decision = capneg.decide(request, offer, tighter, requester_labels=labels)
            assert all(decision.allows(**{kind: item}) for kind, item in calls), seed
            passed += len(calls)
        kept = [rule for rule in restrictions(tighter) if "-uses-" not in rule["name"]]
        assert kept == restrictions(policy), seed
        for agent in (("planner", labels), ("planner", {}), ("planner2", labels)):
            new, old = given(tighter, *agent), given(policy, *agent)
            assert old.agreed or not new.agreed, seed
            items = (each for _ in range(4) for each in some_calls(dice, new))
            assert all(old.allows(**{kind: item}) for kind, item in items), seed
        for pair in pairs:
            assert "not_tightened" not in [note["code"] for note in pair["notes"]], seed
            explained = {*pair["used"], *(item for kept in pair["kept"].values() for item in kept)}
            allow = pair["suggested"] or {}
            listed = [f"{kind[:-1]}:{name}" for kind in NAMES for name in allow.get(kind, [])]
            listed += [f"{a}:{p}" for a, each in allow.get("scope", {}).items() for p in each]
            assert set(listed) <= explained, seed
            dropped += len(set(pair["granted"]) - set(listed))
    assert passed > 50
    assert dropped > 10


def test_an_edit_under_the_hook_keeps_both_accesses():
    recorded = summary_of(ToolCall("Edit", {"file_path": "/p/a"}, "/p", None))
    decision, _ = suggested([f"{kind}:{item}" for kind, item in recorded.items()])
    assert decision.allows(tool="write_file", read="/p/a", write="/p/a")


def test_a_suggestion_fits_the_retention_that_the_policy_in_force_fits():
    mine = {"name": "mine", "match": {"requester": "planner"}, "allow": EVERYTHING, "max_ttl": "1h"}
    others = {"name": "others", "match": {"requester": "tester"}, "max_ttl": "1m"}
    recording = Recording({"rules": [mine, others, {"name": "all", "max_ttl": "30d"}]})
    recording.report(recording.negotiate(WISH, OFFER), ["tool:read_file"])
    tighter, _ = recording.suggest()
    assert tighter["rules"][0]["max_ttl"] == 3600
    check_policy(convert(tighter, Policy, "policy"), 7200)
