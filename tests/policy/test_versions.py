"""`policy get`, `history`, `diff` and `set --if-digest`."""

import asyncio
import json

import pytest

from capneg_ops.admin.control import controlling
from capneg_ops.admin.policy import set_policy
from capneg_ops.audit.changes import recording
from capneg_schemas.documents import Policy, convert
from capneg_schemas.errors import InvalidInput
from capneg_schemas.operators import Operator
from capneg_workers import CHANGES, Registry
from tests.support.commands import command
from tests.support.stack import running_stack

AWKWARD = ["1e3", "09", "1_0", "no", "null", "1.10", "-", "é", "a: b", 1e-07, 0.1, 7, True]
FIRST = {
    "rules": [
        {
            "name": "1e3",
            "match": {"requester": "*", "provider_labels": {"tier": "007"}},
            "allow": {"tools": ["read"], "scope": {"read": ["/a/**"]}},
            "max_ttl": "1h",
            "storage_quota": "64MiB",
            "min_versions": {"a2a": "1.10"},
            "arguments": {"read": {"mode": {"one_of": AWKWARD}}},
        }
    ]
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    with running_stack(folder, FIRST, "--workers", "1", "--no-archiver") as running:
        yield running


def as_json(stack, *words, **options):
    return json.loads(stack.command("policy", *words, "--json", **options).stdout)


def named(name):
    return convert({"rules": [{"name": name}]}, Policy, "policy")


def test_what_get_prints_is_the_same_policy(stack):
    digest, text = as_json(stack, "get")["digest"], stack.command("policy", "get").stdout
    assert text.startswith(f"# {digest}\n")
    assert as_json(stack, "set", "-", "--if-digest", digest, input=text)["digest"] == digest


async def test_of_those_that_start_from_one_policy_only_one_replaces_it(stack):
    base = as_json(stack, "get")["digest"]

    async def attempt(name):
        async with controlling(stack.operator) as control:
            return await set_policy(control, named(name), base)

    results = await asyncio.gather(*map(attempt, "abcd"), return_exceptions=True)
    ((winner, _),) = [each for each in results if not isinstance(each, InvalidInput)]
    late = stack.command("policy", "set", "-", "--if-digest", base, input="rules: []", code=2)
    assert f"is {winner}, not {base}, so nothing was changed" in late.stderr
    assert as_json(stack, "get")["digest"] == as_json(stack, "history")[-1]["digest"] == winner
    stack.command("audit", "verify")


async def test_the_history_outlasts_the_buckets_revisions(stack):
    async with stack.store() as store:
        for policy in map(named, map(str, range(20))):
            author, arguments = Operator("ada", "admin"), {"policy": policy}
            async with recording(store, stack.operator, author, "policy.set", arguments):
                await Registry(store).set_policy(policy)
        config = (await store.jetstream.stream_info(CHANGES)).config
    assert (config.max_age, config.max_bytes, config.max_msgs) == (0, -1, -1)
    first, *others, last = as_json(stack, "history")
    assert (first["operator"], last["operator"], last["in_force"]) == ("root", "ada", True)
    assert not any(each["in_force"] for each in others)
    assert f"ada       {last['digest']}  in force" in stack.command("policy", "history").stdout
    text = stack.command("policy", "get", first["digest"][7:15]).stdout
    assert as_json(stack, "diff", "-", first["digest"], input=text)["differences"] == []
    since = as_json(stack, "diff", first["digest"], code=1)["differences"]
    assert [(d["name"], d["change"]) for d in since] == [("1e3", "removed"), ("19", "added")]
    planned = as_json(stack, "diff", "-", input=text, code=1)
    assert (planned["from"], planned["to"]) == (last["digest"], first["digest"])
    assert "no recorded policy" in stack.command("policy", "get", "0" * 64, code=2).stderr


def test_two_files_are_compared_by_rule_with_no_broker(tmp_path):
    (old := tmp_path / "old.yaml").write_text(
        "rules: [{name: a, allow: {tools: [x]}, max_ttl: 1h}, {name: b}, {name: c}, {name: d}]"
    )
    new = "rules: [{name: d}, {name: a, allow: {tools: [x, y]}, max_ttl: 60m}, {name: b}]"
    assert command("policy", "diff", old, "-", input=new, code=1).stdout.splitlines()[2:] == [
        "changed rule 'a'",
        '  - allow.tools: ["x"]',
        '  + allow.tools: ["x", "y"]',
        "removed rule 'c'",
        "moved rule 'd'",
    ]
    assert "no difference" in command("policy", "diff", old, old).stdout
