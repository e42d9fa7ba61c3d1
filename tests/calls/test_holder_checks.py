"""A holder stops calling a provider that has lost its standing, even one that would go on."""

import asyncio
import functools

import pytest

import capneg
from capneg._client import grant_monitor
from capneg._client.guard import GrantVerifier
from capneg._client.replica import listener
from capneg._client.replica.execution import Execution
from tests.calls.support import ALL, Work, outcome
from tests.support.processes import frozen
from tests.support.stack import EVERYTHING, running_stack
from tests.support.waiting import eventually, until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(grant_monitor, "_REFRESH_SECONDS", 0.1)


@pytest.fixture
def heedless(monkeypatch):
    """Replicas that enforce no revocation."""
    monkeypatch.setattr(GrantVerifier, "confirm", lambda *_: None)
    monkeypatch.setattr(Execution, "_stands", lambda _: True)


class Listening(Work):
    def __init__(self):
        super().__init__()
        self.heard = []

    async def echo(self, text: str = "") -> str:
        self.heard.append(text)
        return text


async def command(stack, *words):
    await asyncio.to_thread(stack.command, *words)


async def ends(call):
    return await asyncio.wait_for(outcome(call), 30)


@pytest.mark.usefixtures("heedless")
async def test_a_revoked_ancestor_ends_a_delegates_calls(join):
    coder, lead, helper = [await join(each) for each in ("coder", "planner-lead", "planner")]
    await coder.serve((work := Listening()).functions, drain=0)
    parent = await lead.negotiate(coder.name, ALL)
    child = await helper.accept((await lead.delegate(parent, helper.name, ALL)).token)
    call = await work.running(child)
    await lead.revoke(parent)
    assert await ends(call) == await outcome(child.call("echo")) == "revoked"
    assert await work.was_cancelled()
    assert not work.heard


@pytest.mark.environment
@pytest.mark.usefixtures("heedless")
@pytest.mark.parametrize(
    ("words", "running", "later"),
    [
        (["remove"], {"revoked", "replica_lost"}, {"revoked"}),
        (["revoke", "--agent"], {"revoked"}, {"revoked"}),
        (["rotate", "agent", "--grace", "0"], {"replica_lost"}, {"no_replica"}),
    ],
    ids=["removed", "suspended", "re-keyed"],
)
async def test_it_gets_no_more_arguments(stack, join, monkeypatch, words, running, later):
    coder, planner, idle = [await join(each) for each in ("coder", "planner", "planner")]
    await coder.serve((work := Listening()).functions, drain=0)
    grant, unused = [await each.negotiate(coder.name, ALL) for each in (planner, idle)]
    async with planner.lease(coder.name, ALL) as lease:
        calls = [await work.running(each) for each in (grant, lease)]
        await command(stack, *words, coder.name)
        assert {await ends(each) for each in calls} <= running
        # As if its five seconds had passed.
        monkeypatch.setattr(grant_monitor, "_CURRENT_SECONDS", 0.2)
        for each in (grant, unused):
            assert await outcome(each.call("echo", {"text": "private"}, timeout=2)) in later
    assert not work.heard


@pytest.mark.environment
async def test_a_provider_changes_its_key_under_a_grant(stack, join):
    coder, planner = await join("coder"), await join("planner")
    await coder.serve((old := Listening()).functions, drain=0)
    grant = await planner.negotiate(coder.name, ALL)
    call = await old.running(grant)
    await command(stack, "rotate", "agent", coder.name)
    async with stack.connect(coder.name) as successor:
        await until(functools.partial(serves, successor, new := Listening()))

        async def both_answer():
            await grant.call("echo")
            return old.heard and new.heard

        await until(both_answer)
        old.go.set()
        assert await call == grant.id
        await coder.close()
        assert await grant.call("echo", {"text": "on"}) == new.heard[-1] == "on"


async def serves(agent, work):
    """A worker may take a second to hear of a new key."""
    return await outcome(agent.serve(work.functions)) != "unauthenticated"


@pytest.mark.environment
@pytest.mark.usefixtures("heedless")
async def test_in_a_long_outage_only_the_baseline_is_sent(tmp_path, monkeypatch):
    monkeypatch.setattr(grant_monitor, "_MAX_SILENCE", 3)
    rule = {"name": "all", "allow": EVERYTHING, "baseline": {"tools": ["echo"], "for": "10m"}}
    with running_stack(tmp_path, {"rules": [rule]}) as stack:
        names, work = await stack.enrol("coder", "planner"), Work()
        async with stack.connect(names[0]) as coder, stack.connect(names[1]) as planner:
            await coder.serve(work.functions, drain=0)
            grant = await planner.negotiate(coder.name, ALL)
            first, second = stack.info["pids"]["workers"]
            with frozen(first), frozen(second):
                assert await ends(await work.running(grant)) == "unconfirmed"
                assert await outcome(grant.call("wait")) == "unconfirmed"
                assert work.started.empty()
                async with stack.connect(names[1]) as restarted:
                    for each in (grant, await restarted.accept(grant)):
                        assert await each.call("echo", {"text": "on"}) == "on"
            work.go.set()

            async def is_back():
                return await outcome(grant.call("wait")) == grant.id

            await until(is_back)


@pytest.mark.environment
async def test_a_key_that_went_unchecked_does_not_lengthen_an_outage(tmp_path, monkeypatch):
    monkeypatch.setattr(grant_monitor, "_MAX_SILENCE", 8)
    monkeypatch.setattr(listener, "_POLL_SECONDS", (0.3, 0.4))
    with running_stack(tmp_path) as stack:
        names = await stack.enrol("coder", "planner")
        async with stack.connect(names[0]) as coder, stack.connect(names[1]) as planner:
            await coder.serve(Work().functions, drain=0)
            kept, last = [await planner.negotiate(coder.name, ALL) for _ in range(2)]
            await last.call("echo")
            await planner.revoke(last)
            (link,) = planner._channel.dialer._links.values()
            (session,) = link.sessions
            await eventually(lambda: link.monitor._key_age(session.key) > 8)
            first, second = stack.info["pids"]["workers"]
            with frozen(first), frozen(second):
                assert await kept.call("echo", {"text": "on"}) == "on"


@pytest.mark.environment
async def test_calls_go_on_while_the_broker_changes_its_key(tmp_path):
    with running_stack(tmp_path) as stack:
        names, work = await stack.enrol("coder", "planner"), Work()
        async with stack.connect(names[0]) as coder, stack.connect(names[1]) as planner:
            await coder.serve(work.functions, drain=0)
            earlier = await planner.negotiate(coder.name, ALL)
            call = await work.running(earlier)
            await command(stack, "rotate", "broker", "--after", "6s")

            async def with_the_new_key():
                assert await earlier.call("echo", {"text": "on"}) == "on"
                grant = await planner.negotiate(coder.name, ALL)
                return grant.token.split(".")[0] != earlier.token.split(".")[0] and grant

            later = await until(with_the_new_key)
            async with stack.connect(names[1]) as restarted:
                for each in (later, await restarted.accept(later), await restarted.accept(earlier)):
                    assert await each.call("echo", {"text": "on"}) == "on"
            work.go.set()
            assert await call == earlier.id
        await command(stack, "rotate", "broker", "--retire", "--force")
        async with stack.connect(names[0]) as coder, stack.connect(names[1]) as planner:
            await coder.serve(work.functions, drain=0)

            async def is_retired():
                assert await (await planner.accept(later)).call("echo", {"text": "on"}) == "on"
                with pytest.raises(capneg.Denied):
                    await (await planner.accept(earlier)).call("echo")
                return True

            await until(is_retired)
