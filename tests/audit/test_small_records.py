"""A repeated decision takes little of JetStream, whatever was asked and agreed."""

import contextlib
import json

import pytest

import capneg
from capneg_ops.jetstream import on_stream, stream_names
from capneg_workers import DECISIONS, DOCUMENTS, StreamReader, document_key, signed_part
from tests.support.documents import decision_of, offering
from tests.support.guards import denial
from tests.support.stack import EVERYTHING, running_stack

ADMITTED = {"name": "all", "match": {"requester": ["p*"]}, "allow": EVERYTHING}
POLICY = {"rules": [ADMITTED | {"max_delegation_depth": 2}]}
TOOLS = [f"repository_tool_{number}" for number in range(300)]
PINS = {tool: f"sha256:{number:064x}" for number, tool in enumerate(TOOLS)}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("small"), POLICY, "--workers", "1") as running:
        yield running


async def stored_bytes(stack):
    async with stack.store() as store:
        infos = [await on_stream(store, "INFO", name) for name in await stream_names(store)]
    return sum(i["state"]["bytes"] for i in infos if "status" not in i["config"]["name"])


async def test_a_repeat_takes_at_most_a_kilobyte(stack, join):
    # The longest names that there can be.
    planner, coder, delegate = [await join(start.ljust(57, "x")) for start in ("p", "c", "pd")]
    await coder.advertise(offering(coder, *TOOLS, tool_digests=PINS))
    request = {"agent": planner.name, "require": {"tools": TOOLS}}
    parent = await planner.negotiate(coder.name, request)
    refused = {"agent": planner.name, "require": {"tools": [*TOOLS, "absent"]}}
    repeats = {
        "grant": lambda: planner.negotiate(coder.name, request),
        "refusal": lambda: decision_of(planner.negotiate(coder.name, refused)),
        "delegation": lambda: planner.delegate(
            parent, delegate.name, request | {"agent": delegate.name}
        ),
    }
    for what, repeat in repeats.items():
        await repeat()
        before = await stored_bytes(stack)
        for _ in range(5):
            await repeat()
        assert 0 < await stored_bytes(stack) - before <= 5 * 1000, what
    records = await stack.records(planner.name)
    assert records[0].decision.agreed == parent.decision.agreed
    assert (
        json.loads(stack.command("replay", "--agent", planner.name, "--json").stdout)["same"] == 19
    )


@pytest.mark.parametrize("count", [30, 3000])
async def test_a_pair_that_no_rule_admits_gets_a_short_record(stack, join, count):
    stranger = await join("stranger")
    request = {"agent": stranger.name, "require": {"tools": [f"tool_{n}" for n in range(count)]}}
    before = await stored_bytes(stack)
    decision = await decision_of(stranger.negotiate("coder", request))
    assert await stored_bytes(stack) - before < 5000
    assert len(decision.findings) > 30

    its = "--agent", stranger.name, "--json"
    assert json.loads(stack.command("replay", *its).stdout)["same"] == 1
    opened = json.dumps({"rules": [{"name": "all", "allow": EVERYTHING}]})
    tested = stack.command("policy", "test", "-", *its, input=opened, code=int(count > 30))
    assert json.loads(tested.stdout)["untested"] == (count > 30)


async def test_a_grant_whose_documents_are_lost_can_be_revoked_and_not_delegated(stack, join):
    planner, coder = await join("planner"), await join("coder")
    await coder.advertise(offering(coder, "read_file"))
    request = {"agent": planner.name, "want": {"tools": ["*"]}}
    grant, guard = await planner.negotiate(coder.name, request), await coder.guard()
    async with stack.store() as store:
        log = StreamReader(store, DECISIONS)
        signed = signed_part(await log.at(await log.last_sequence()))
        await (await store.jetstream.key_value(DOCUMENTS)).delete(document_key(signed.decision))
    with contextlib.suppress(capneg.Denied):
        await planner.delegate(grant, planner.name, request)
        pytest.fail("it was delegated")
    assert "no longer stored" in stack.command("audit", "verify", code=1).stdout
    assert grant.id in stack.command("revoke", grant.id, "--json").stdout
    await denial(guard, grant)
