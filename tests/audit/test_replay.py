"""Recorded negotiations are listed, decided again, and tried under other policies."""

import asyncio
import copy
import gc
import json
import os
import pty
import shlex
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
from msgspec.structs import replace

from capneg_ops.audit.replay import compare
from capneg_schemas.records import StoredDocument
from capneg_workers import (
    DOCUMENTS,
    History,
    NotReplayable,
    Replayer,
    StreamEntry,
    StreamReader,
    document_key,
    read_records,
)
from tests.audit.traffic import POLICY, READING, SOON, record_traffic
from tests.support.commands import command
from tests.support.processes import CAPNEG, environment
from tests.support.stack import running_stack


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    async def run(stack):
        ids = await record_traffic(stack)
        async with stack.store() as store:
            records = [record async for _, record in read_records(store)]
        kinds = {kind: next(r for r in records if r.id == id_) for kind, id_ in ids.items()}
        return SimpleNamespace(stack=stack, records=records, kinds=kinds)

    with running_stack(tmp_path_factory.mktemp("replay"), POLICY, "--workers", "1") as stack:
        yield asyncio.run(run(stack))


def ask(past, *arguments, **options):
    return json.loads(past.stack.command(*arguments, "--json", **options).stdout)


def test_every_kind_of_record_replays_to_the_same_decision(past):
    refusals = {k: r.decision.findings for k, r in past.kinds.items() if not r.grant_id}
    assert {k: next(f.code for f in fs if f.severity == "error") for k, fs in refusals.items()} == {
        "declined": "refused",
        "too deep": "too_deep",
        "not enrolled": "not_allowed",
        "query refused": "refused",
        "disjoint": "not_offered",
        "approval refused": "refused",
        "unapproved": "needs_approval",
        "past sunset": "sunset",
        "expired": "expired",
        "not admitted": "not_allowed",
        "blocked": "on_hold",
        "suspended": "suspended",
    }
    assert past.kinds["cached"].cached
    assert past.kinds["parent"].expires_at == SOON
    assert past.kinds["answered"].decision.agreed.tools == ("read_file",)
    assert past.kinds["replicas"].decision.agreed.tools == ("bash", "read_file")
    assert "deploy" not in past.kinds["exchanged"].decision.agreed.tools
    found = ask(past, "replay")
    assert (found["others"], found["same"]) == ([], len(past.records))
    assert found["same"] > 200


def test_replay_holds_on_to_no_record(past):
    record, held = past.kinds["answered"], []

    async def within(_log, _places):
        for number in range(1, 51):
            if number in (10, 50):
                gc.collect()
                held.append(sys.getallocatedblocks())
            another = replace(record, id=f"{number:032x}")
            yield StreamEntry(number, 0, "", b"\n" + msgspec.json.encode(another))

    with mock.patch.object(StreamReader, "within", within):
        assert ask(past, "replay")["same"] == 50
    # A record that was kept would take dozens of blocks.
    assert held[1] - held[0] < 40 * 10


def test_filters_select_by_agent_outcome_and_time(past):
    def listed(*filters):
        return [each["id"] for each in ask(past, "audit", "list", *filters)]

    def those(test):
        return [record.id for record in past.records if test(record)]

    assert listed("--agent", "live") == those(lambda r: r.provider == "live")
    assert past.kinds["not enrolled"].id in listed("--agent", "planner", "--outcome", "rejected")
    assert listed("--requester", "tester", "--outcome=agreed", "--outcome=partial") == those(
        lambda r: r.requester == "tester" and r.grant_id
    )
    last = past.records[-1].time // 1000
    assert listed("--since", last) == those(lambda r: r.time // 1000 >= last)
    assert listed("--since", "1h", "--until", last) == those(lambda r: r.time // 1000 < last)
    assert len(listed("--agent=live", "--since=400d")) == 4
    assert listed("--until=99999d") == []
    assert ask(past, "replay", "--provider", "live")["records"] == 4
    assert "is not a date" in past.stack.command("audit", "list", "--since=2026", code=2).stderr


async def test_the_stream_reads_the_same_in_both_directions(past):
    async with past.stack.store() as store:
        backwards = [record async for _, record in read_records(store, newest_first=True)]
    assert backwards[::-1] == past.records


@pytest.mark.parametrize("kind", ["delegated", "answered", "replicas", "not admitted"])
def test_check_comes_to_the_recorded_decision_from_the_exported_files(past, tmp_path, kind):
    record = past.kinds[kind]
    files = ask(past, "replay", record.id, "--export", tmp_path / "a case")["export"]
    assert files["caveat"] is None
    checked = command(*shlex.split(files["command"])[1:], "--json", code=int(not record.grant_id))
    assert json.loads(checked.stdout) == record.decision.to_dict()


def test_an_export_says_what_check_cannot_know(past, tmp_path):
    exporting = "replay", past.kinds["query refused"].id, "--export", tmp_path
    shown = past.stack.command(*exporting).stdout
    assert "replay: same" in shown
    assert "cannot be told of the party's refusal" in shown
    assert "\x1b" not in shown
    assert "exists already" in past.stack.command(*exporting, code=2).stderr


async def test_a_decision_that_differs_is_explained(past):
    record = past.kinds["answered"]
    agreed = replace(record.decision.agreed, tools=("bash", "read_file"))
    wider = replace(record, decision=replace(record.decision, agreed=agreed), engine=2)
    async with past.stack.store() as store:
        replayer = Replayer(History(store).reader)
        comparison, _ = await compare(replayer, 1, wider)
        assert comparison.result == "different"
        assert comparison.details[0] == "loses tool:bash"
        assert "engine 2 decided it" in comparison.details[1]
        assert (await compare(replayer, 1, replace(record, disclosed=())))[0].result == "different"

        other = "sha256:" + "0" * 64
        lost = replace(record, digests=replace(record.digests, policy=other))
        assert "no longer stored" in (await compare(replayer, 1, lost))[0].details[0]
        await store.put(DOCUMENTS, document_key(other), StoredDocument("policy", msgspec.Raw("{}")))
        assert "has been altered" in (await compare(replayer, 1, lost))[0].details[0]


@pytest.mark.environment
def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not(past):
    ours, theirs = pty.openpty()
    words = [CAPNEG, "replay", "--provider", "live", "--dir", past.stack.folder]
    env = environment({"TERM": "xterm"})
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=theirs, env=env) as process:
        out, _ = process.communicate(timeout=60)
    drawn = os.read(ours, 1 << 16).decode(errors="replace")
    for end in (ours, theirs):
        os.close(end)
    assert "replaying" in drawn
    assert out == b"4 records: 4 same, 0 different, 0 not replayable\n"
    assert past.stack.command(*words[1:4]).stderr == ""


def trial(past, edit, *filters, code=1):
    policy = copy.deepcopy(POLICY)
    edit(policy, {rule["name"]: rule for rule in policy["rules"]})
    return ask(past, "policy", "test", "-", *filters, input=json.dumps(policy), code=code)


def group_of(past, found, kind):
    (group,) = (each for each in found["groups"] if past.kinds[kind].id in each["ids"])
    return group


def test_the_same_policy_in_other_words_changes_nothing(past):
    def respell(_, rules):
        rules["planners"]["allow"]["scope"] = {"read": ["/p", "/p/{[!0]*,0*}/**"]}
        rules["testers"]["deny"] = {"scope": ["/q"]}

    found = trial(past, respell, "--provider", "coder", code=0)
    assert (found["groups"], found["unchanged"]) == ([], 84)


def test_a_tighter_policy_breaks_and_narrows_in_groups(past):
    def tighten(_, rules):
        rules["testers"]["deny"] = {"tools": ["bash"], "scope": ["/P/1/key"]}

    found = trial(past, tighten, "--requester", "tester", "--provider", "twin")
    changes = {(g["effect"], *g["lost"], *g["reasons"]): g["count"] for g in found["groups"]}
    key = "paths to read, such as /p/1/key"
    assert changes == {
        ("break", "tool:bash: rule 'testers' denies it"): 3,
        ("break", "tool:bash:git: rule 'testers' denies it"): 3,
        ("narrow", key): 5,
        ("narrow", "tool:bash"): 2,
        ("narrow", "tool:bash", key): 1,
        ("narrow", "tool:bash:git"): 2,
        ("narrow", "tool:bash:git", key): 1,
    }
    assert (found["break"], found["narrow"], found["widen"]) == (6, 11, 0)


def test_a_refusal_that_would_be_granted_is_a_widening(past):
    def admit(policy, rules):
        policy["rules"].append({"name": "all", "allow": {"tools": ["bash"], "scope": READING}})
        rules["depth"]["max_delegation_depth"] = 2
        del rules["vetting"]["approve_changes"]

    found = trial(past, admit, "--outcome", "rejected")
    assert {group["effect"] for group in found["groups"]} == {"widen"}
    guest = group_of(past, found, "not admitted")
    assert guest["gained"][1:] == ["tool:bash", "paths to read, in /p/**"]
    assert guest["assumed"] == ["the provider's consent"]
    assert group_of(past, found, "too deep")
    assert group_of(past, found, "unapproved")
    assert not {"banned", "rogue", "ghost"} & {group["requester"] for group in found["groups"]}


def test_a_child_follows_what_its_parent_would_get_even_if_that_is_not_selected(past):
    def narrow(_, rules):
        rules["planners"]["allow"] |= {"tools": ["read_file", "ls"], "skills": []}

    found = trial(past, narrow, "--requester", "tester", "--provider", "coder")
    assert group_of(past, found, "delegated")["lost"] == ["tool:bash"]
    assert found["unchanged"] == found["records"] - 1
    exchanged = group_of(past, trial(past, narrow, "--requester", "reviewer"), "exchanged")
    assert exchanged["reasons"] == ["its parent grant would lack skill review"]


def test_profiles_and_approvals_are_those_of_the_candidate(past):
    found = trial(past, lambda policy, _: policy.pop("profiles"), "--requester", "planner")
    assert "does not define files@1" in group_of(past, found, "profile")["reasons"][0]
    assert "profile that no longer fits" in group_of(past, found, "replicas")["reasons"][0]
    rule = {"name": "all", "approve_changes": ["*"]}
    vetted = trial(past, lambda policy, _: policy["rules"].append(rule), "--agent=live", code=0)
    assert vetted["unchanged"] == 4


def test_a_sunset_counts_from_now_although_the_records_are_older(past):
    sunset = past.records[-1].time // 1000 + 86400

    def retire(policy, _):
        rule = {"name": "retire", "deprecated": [{"tool": "read_file", "sunset": sunset}]}
        policy["rules"].append(rule)

    assert trial(past, retire, "--agent=live", code=0)["unchanged"] == 4
    later = trial(past, retire, "--agent=live", "--at", sunset)
    assert group_of(past, later, "answered")["lost"] == ["tool:read_file"]
    with mock.patch("capneg_ops.cli.policy.time", mock.Mock(time=lambda: sunset)):
        assert trial(past, retire, "--agent=live") == later


def test_a_sunset_in_force_is_not_the_candidates_doing(past):
    def reworded(_, rules):
        rules["callers"]["name"] = "others"

    def reprieved(_, rules):
        rules["callers"]["deprecated"].pop()

    flags = "--provider=coder", "--at", SOON + 1
    assert trial(past, reworded, *flags, code=0)["unchanged"] == 84
    found = trial(past, reprieved, "--requester=planner", *flags)
    assert {group["effect"] for group in found["groups"]} == {"widen"}
    assert "tool:ls" in group_of(past, found, "parent")["gained"]


def test_untested_records_fail_unless_they_are_allowed(past):
    def unchanged(*_):
        pass

    def reworded(_, rules):
        rules["testers"]["name"] = "others"

    with mock.patch.object(Replayer, "_document", side_effect=NotReplayable("it is gone")):
        assert trial(past, unchanged, "--agent=live")["untested"]
        assert trial(past, unchanged, "--agent=live", "--allow-untested", code=0)["untested"]
    with mock.patch("capneg_ops.policy.impact.ImpactAnalysis._find_parent", return_value=None):
        assert trial(past, unchanged, "--requester=reviewer", code=0)["unchanged"] == 1
        assert trial(past, reworded, "--requester=reviewer")["untested"] == 1


def has(found, fields):
    assert set(fields.split()) - found.keys() == set()


def test_scripts_can_rely_on_these_fields(past):
    listed = {each["id"]: each for each in ask(past, "audit", "list", "--provider=live")}
    has(listed[past.kinds["answered"].id], "sequence grant_id decision disclosed request digests")
    assert all(("grant_id" in each) == (each["outcome"] != "rejected") for each in listed.values())
    verified = ask(past, "audit", "verify")
    has(verified, "intact records first last unnamed changes problem_count problems notes")
    one = ask(past, "replay", past.kinds["answered"].id)
    has(one, "id sequence result details recorded_engine engine recorded replayed export")
    many = ask(past, "replay", "--provider=live")
    has(many, "records same different not_replayable others")

    tested = trial(past, lambda policy, _: policy.update(rules=[]), "--provider=live")
    has(tested, "records unchanged break narrow widen change untested groups revoked")
    has(tested["groups"][0], "effect requester provider lost gained other reasons assumed")
    has(tested["groups"][0], "count ids denied_calls doubtful_calls")

    suggested = ask(past, "policy", "suggest")
    has(suggested, "format policy based_on grants calls lost_calls unmatched_calls pairs")
    for pair in suggested["pairs"]:
        has(pair, "requester provider skill grants calls granted used unused kept suggested")
    has(next(note for pair in suggested["pairs"] for note in pair["notes"]), "code count example")


def test_scripts_can_rely_on_the_lines_of_an_export(past):
    text = past.stack.command("audit", "export", "--provider=live").stdout
    lines = {line["type"]: line for line in map(json.loads, text.splitlines())}
    has(lines["capneg-audit"], "format issuer exported_at selection first last kept_since")
    has(lines["capneg-audit"], "key_history")
    has(lines["document"], "digest document")
    has(lines["record"], "sequence stored_at subject signature record")
    has(lines["record"]["record"], "id time requester provider outcome expires_at")
    has(lines["seal"], "records frame")
