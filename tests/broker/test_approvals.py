"""A provider's first definitions are trusted, and later ones wait for the operator."""

import asyncio
import json

import pytest

import capneg
from capneg_ops.cli import build_parser
from tests.support.documents import needing, offering
from tests.support.guards import denial, verdict
from tests.support.waiting import until

FIRST = {"read_file": "r1", "write_file": "w1", "search": "s1"}


async def offer(provider, digests, *unpinned):
    await provider.advertise(offering(provider, *digests, *unpinned, tool_digests=digests))


def everything(agent):
    return {"agent": agent.name, "want": {"tools": "*"}}


async def tools_for(agent, provider):
    return set((await agent.negotiate(provider.name, everything(agent))).decision.agreed.tools)


@pytest.fixture
async def vetted(join):
    provider = await join("vetted")
    await offer(provider, FIRST)
    return provider


@pytest.fixture
def command(stack, capsys):
    """Runs `approvals` or `approve` in this process, and returns what it printed."""

    async def run(name, *words):
        arguments = build_parser(name).parse_args([name, "--dir", str(stack.folder), *words])
        await asyncio.to_thread(arguments.handler, arguments)
        printed = capsys.readouterr().out
        return json.loads(printed) if arguments.json else printed

    return run


async def test_the_operator_approves_exactly_what_was_shown(planner, vetted, command):
    assert await tools_for(planner, vetted) == FIRST.keys()
    await offer(vetted, {"read_file": "r2", "search": "s2", "-a_file": "n1"}, "write_file")
    assert await tools_for(planner, vetted) == {"search"}
    with pytest.raises(capneg.Rejected) as refusal:
        await planner.negotiate(vetted.name, needing(planner))
    assert refusal.value.code == "needs_approval"
    waiting = [list(each.values()) for each in await command("approvals", "--json")]
    assert [rest for name, *rest in waiting if name == vetted.name] == [
        ["-a_file", "new", None, "n1"],
        ["read_file", "changed", "r1", "r2"],
        ["write_file", "unpinned", "w1", ""],
    ]
    shown = await command("approvals", vetted.name)
    assert f"capneg approve --digest=n1 -- {vetted.name} -a_file" in shown
    assert f"capneg approve {vetted.name} read_file --digest=r2" in shown

    await offer(vetted, {"read_file": "r3", "-a_file": "n1"}, "write_file")
    with pytest.raises(capneg.Denied, match="is now 'r3'"):
        await command("approve", vetted.name, "read_file", "--digest=r2")
    for words in [["read_file", "search"], [], ["read_file", "--all"], ["--all", "--digest=r3"]]:
        with pytest.raises(capneg.InvalidInput):
            await command("approve", vetted.name, *words)
    async with planner.lease(vetted.name, everything(planner)) as lease:
        assert lease.grant.decision.agreed.tools == ()
        await command("approve", "--digest=n1", "--", vetted.name, "-a_file")
        assert await tools_for(planner, vetted) == {"-a_file"}
        approved = (await command("approve", vetted.name, "--all", "--json"))["approved"]
        assert approved == {"read_file": "r3", "write_file": ""}

        async def has_them_all():
            return len((await lease.current()).decision.agreed.tools) == 3

        await until(has_them_all)
    assert await command("approvals", vetted.name) == "nothing waits for approval\n"


async def test_a_provider_cannot_start_afresh(stack, planner):
    (name,) = await stack.enrol("vetted")
    async with stack.connect(name) as provider:
        await offer(provider, FIRST)
        await offer(provider, {})
    stack.redis().flushall()
    async with stack.connect(name) as provider:
        await offer(provider, FIRST | {"read_file": "r2"})
        assert await tools_for(planner, provider) == {"write_file", "search"}
        await offer(provider, FIRST)
        assert await tools_for(planner, provider) == FIRST.keys()


async def test_dropping_a_pin_ends_the_grants_of_that_tool_and_their_delegation(join, vetted):
    lead, tester, guard = await join("planner-lead"), await join("tester"), await vetted.guard()
    reading = await lead.negotiate(vetted.name, needing(lead))
    searching = await lead.negotiate(vetted.name, needing(lead, "search"))
    child = await lead.delegate(reading, tester.name, needing(tester))
    await offer(vetted, {}, *FIRST)
    with pytest.raises((capneg.Rejected, capneg.Denied), match=r"approve|revoked"):
        await lead.delegate(reading, tester.name, needing(tester))
    await denial(guard, reading)
    await denial(guard, child)
    assert verdict(guard, searching, tool="search") == "allowed"
