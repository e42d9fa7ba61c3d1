"""Budgets are exact under load, and no fault refills one."""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import signal
from collections import Counter
from decimal import Decimal

import pytest

import capneg
from capneg._client import next_grant, renew_soon
from capneg_schemas.errors import Unavailable
from capneg_schemas.wire import Authorize
from capneg_workers.store.budgets import Budgets
from capneg_workers.store.layout import RECEIPTS, stream_of
from capneg_workers.store.meter_store import Receipt
from tests.support.budgets import TOOLS, asking, left, outcome, provide
from tests.support.confirming import answer, waiting
from tests.support.processes import frozen, is_running
from tests.support.stack import EVERYTHING, running_stack
from tests.support.waiting import eventually, until
from tests.support.wire import now, wire_agent

pytestmark = pytest.mark.environment

RULE = {"name": "open", "allow": EVERYTHING, "max_delegation_depth": 3}
POLICY = {"rules": [RULE, {"name": "skills", "skill_tools": {"serve": {"tools": TOOLS}}}]}
HOURLY = {"calls": 50, "per": "1h"}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("budgets"), POLICY, "--workers", "2") as running:
        yield running


@pytest.fixture
async def guards(stack, coder):
    """Of three replicas."""
    async with stack.connect(coder.name) as second, stack.connect(coder.name) as third:
        yield [await provide(each) for each in (coder, second, third)]


async def chain(join, provider, budgets, **require):
    """A grant, its child and its grandchild. Each child has budgets of its own, to spare."""
    holder = await join("planner")
    grants = [await holder.negotiate(provider.name, asking(holder, *budgets, **require))]
    for _ in range(2):
        delegate = await join("planner")
        own = asking(delegate, {"calls": 500}, {"calls": 500, "per": "1d"}, **require)
        grants.append(await holder.delegate(grants[-1], delegate.name, own))
        holder = delegate
    return grants


async def rush(routes, fault=lambda: None, **arguments):
    """200 calls at once, over the routes in turn. The fault comes with the tenth answer."""
    outcomes = []

    async def call(guard, grant):
        outcomes.append((grant.id, await outcome(guard, grant, **arguments)))
        if len(outcomes) == 10:
            fault()

    await asyncio.gather(*(call(*routes[number % len(routes)]) for number in range(200)))
    assert {code for _, code in outcomes} <= {"allowed", "over_budget"}
    return Counter(grant_id for grant_id, code in outcomes if code == "allowed")


def crossed(guards, grants):
    return [(guard, grant) for guard in guards for grant in grants]


@pytest.mark.parametrize("victim", ["nobody", "worker", "redis", "nats"])
@pytest.mark.parametrize(
    "budgets",
    [[{"calls": 50}], [HOURLY, {"calls": 60}, {"tool": "refund", "sum": "amount", "max": 5}]],
    ids=["one", "several"],
)
async def test_200_calls_spend_a_budget_of_50(stack, coder, guards, join, budgets, victim):
    grants, pids = await chain(join, coder, budgets), stack.info["pids"]
    pid = (pids | {"worker": pids["workers"][0]}).get(victim)
    routes = crossed(guards, grants)
    allowed = await rush(routes, lambda: pid and os.kill(pid, signal.SIGKILL), amount=0.1)
    await eventually(lambda: pid not in stack.pids)
    # A reservation whose worker died can deny others, but its own call is retried.
    assert allowed.total() == 50 if victim in ("nobody", "redis") else 40 <= allowed.total() <= 50
    assert (await left(grants[0]))[0] <= 50 - allowed.total()
    if victim in ("nobody", "redis"):
        assert await left(grants[0]) in ([0], [0, 10, 0])
        assert (await left(grants[2]))[:2] == [500 - allowed[grants[2].id]] * 2


async def test_many_leases_spend_exactly_their_pairs_budget(coder, guards, join):
    """Four calls race for each lease's one call, and the losers may reserve some of the pair's."""
    holder = await join("planner")
    leases = [
        await holder.negotiate(coder.name, asking(holder, HOURLY, {"calls": 1})) for _ in range(50)
    ]
    routes = [(guards[turn % 3], grant) for grant in leases for turn in range(4)]
    assert await rush(routes) == {grant.id: 1 for grant in leases}


async def test_an_exchange_spends_the_callers_budgets_too(coder, guards, join):
    server = await join("server")
    direct = await provide(server, skills=["serve"])
    total = {"sum": "amount", "max": 5}
    callers = await chain(join, server, [HOURLY, total], skills=["serve"])
    own = asking(server, {"calls": 100, "per": "1h"})
    exchanged = [await server.exchange(each, coder.name, own) for each in callers]
    routes = [*crossed(guards, exchanged), *crossed([direct], callers)]
    allowed = await rush(routes, amount=Decimal("0.1"))
    assert allowed.total() == 50
    assert await left(callers[0]) == [0, 0]
    assert (await left(exchanged[0]))[0] == 100 - sum(allowed[each.id] for each in exchanged)


async def test_no_call_is_denied_for_a_reservation_that_passes(stack, planner, coder):
    await provide(coder)
    grant = await planner.negotiate(coder.name, asking(planner, {"calls": 1}))
    (record,) = await stack.records(planner.name)
    header = {"v": 1, "broker": "", "agent": coder.name, "nonce": "", "sent": 0, "deadline": 0}
    loser, winner = (
        Authorize(**header, grant_id=grant.id, key=key, started=now(), tool="mail") for key in "ab"
    )
    async with stack.store() as store:
        first, second = Budgets(store), Budgets(store)
        conclude, judge = first._meters.conclude, second._judge
        is_reserved, is_seen = asyncio.Event(), asyncio.Event()

        async def lose_once_seen(call_id, _):
            is_reserved.set()
            await is_seen.wait()
            return await conclude(call_id, Receipt(denial="a copy of it was denied"))

        async def judge_once_reserved(*arguments):
            await is_reserved.wait()
            verdict = await judge(*arguments)
            is_seen.set()
            return verdict

        first._meters.conclude, second._judge = lose_once_seen, judge_once_reserved
        spends = first.spend(record, loser), second.spend(record, winner)
        lost, won = await asyncio.gather(*spends, return_exceptions=True)
    assert (lost.code, won, await left(grant)) == ("over_budget", None, [0])


async def test_a_reservation_that_loses_to_a_copy_of_itself_counts_once(stack, planner, coder):
    await provide(coder)
    grant = await planner.negotiate(coder.name, asking(planner, {"calls": 3}))
    (record,) = await stack.records(planner.name)
    header = {"v": 1, "broker": "", "agent": coder.name, "nonce": "", "sent": 0, "deadline": 0}
    call = Authorize(**header, grant_id=grant.id, key="a", started=now(), tool="mail")
    async with stack.store() as store:
        budgets = Budgets(store)
        write = budgets._meters._write

        async def write_twice(*arguments):
            budgets._meters._write = write
            await write(*arguments)
            return await write(*arguments)

        budgets._meters._write = write_twice
        await budgets.spend(record, call)
    assert await left(grant) == [2]


async def test_a_retry_after_a_death_between_the_two_steps_counts_once(stack, planner, coder):
    guard = await provide(coder)
    grant = await planner.negotiate(coder.name, asking(planner, {"calls": 1}, HOURLY))
    (record,) = await stack.records(planner.name)
    fields = {"grant_id": grant.id, "key": secrets.token_hex(16), "started": now(), "tool": "mail"}

    async def die(*_):
        raise Unavailable("killed")

    async with stack.store() as store, wire_agent(stack.creds(coder.name)) as provider:
        message, dying = provider.message("authorize", **fields), Budgets(store)
        dying._meters.conclude = die
        with pytest.raises(Unavailable):
            await dying.spend(
                record, Authorize(**{k: message[k] for k in message.keys() - {"type"}})
            )
        assert await outcome(guard, grant) == "over_budget"
        for _ in range(4):
            assert (await provider.send(provider.again(message)))["type"] == "done"
    assert await left(grant) == [0, 49]


async def test_with_no_worker_only_a_budgeted_call_is_denied(stack, planner, coder):
    guard = await provide(coder)
    grant = await planner.negotiate(coder.name, asking(planner, {"tool": "refund", "calls": 9}))
    with contextlib.ExitStack() as freezes:
        for pid in stack.info["pids"]["workers"]:
            freezes.enter_context(frozen(pid))
        assert await outcome(guard, grant) == "allowed"
        async with asyncio.timeout(15):
            assert await outcome(guard, grant, amount=1) == "unconfirmed"


@pytest.mark.parametrize("budgets", [[], [{"calls": 9}]])
async def test_workers_that_wake_after_the_guard_gave_up_take_nothing(
    stack, planner, coder, budgets, monkeypatch
):
    guard = await provide(coder)
    request = asking(planner, *budgets) | {"confirm": [{"tool": "mail"}]}
    grant = await planner.negotiate(coder.name, request)
    await outcome(guard, grant)
    await answer(stack, (await waiting(stack, planner))[0]["id"])

    def served():
        return sum(n for key, n in stack.metrics().items() if "authorizations" in key[0])

    before = served()
    with contextlib.ExitStack() as freezes, monkeypatch.context() as patch:
        patch.setattr("capneg._client.authorization.DEFAULT_TIMEOUT", 3)
        for pid in stack.info["pids"]["workers"]:
            freezes.enter_context(frozen(pid))
        assert await outcome(guard, grant) == "unconfirmed"
    await eventually(lambda: served() > before)
    assert await outcome(guard, grant) == "allowed"
    assert await left(grant) == [8] * len(budgets)


async def pair_of_callers(join, provider, how, **terms):
    """Grants for two callers: their own, or what one agent holds for each."""
    server, grants = await join("server"), []
    await provide(server, skills=["serve"])
    for caller in await join("planner"), await join("planner"):
        target, more = (server, {"skills": ["serve"]}) if how == "exchanged" else (provider, {})
        grant = await caller.negotiate(target.name, asking(caller, **more) | terms)
        if how == "exchanged":
            grant = await server.exchange(grant, provider.name, asking(server))
        elif how == "delegated":
            grant = await caller.delegate(grant, server.name, asking(server))
        grants.append((caller, grant))
    return server, *grants


@pytest.mark.parametrize("how", ["own", "exchanged"])
async def test_a_burst_past_a_budget_waits_behind_itself_and_stores_nothing(
    stack, coder, join, how
):
    guard = await provide(coder)
    _, (_, spent), (_, other) = await pair_of_callers(join, coder, how, budgets=[{"calls": 1}])
    await outcome(guard, spent)
    async with stack.store() as store:

        async def receipts():
            return (await store.jetstream.stream_info(stream_of(RECEIPTS))).state.last_seq

        before = await receipts()
        burst = [asyncio.create_task(outcome(guard, spent)) for _ in range(600)]
        await asyncio.sleep(0)
        assert await outcome(guard, other) == "allowed"
        assert sum(each.done() for each in burst) < 400
        assert set(await asyncio.gather(*burst)) <= {"over_budget", "unconfirmed"}
        assert await receipts() == before + 1


@pytest.mark.parametrize("how", ["exchanged", "delegated"])
async def test_each_caller_of_one_agent_has_its_own_confirmations(stack, coder, join, how):
    guard, confirm = await provide(coder), [{"tool": "refund"}]
    server, (caller, first), (_, second) = await pair_of_callers(join, coder, how, confirm=confirm)
    for amount in range(2):
        await outcome(guard, first, amount=amount)
    yes, no = await waiting(stack, server)
    assert yes["on_behalf_of"] == [caller.name]
    for words in ["confirmations"], ["audit", "confirmations"]:
        assert f"{server.name} for {caller.name} " in stack.command(*words).stdout
    await answer(stack, yes["id"])
    await answer(stack, no["id"], "--refuse")
    outcomes = [await outcome(guard, each, amount=n) for each in (second, first) for n in range(2)]
    assert outcomes == [*["needs_confirmation"] * 2, "allowed", "confirmation_refused"]

    outcomes = [await outcome(guard, first, amount=n) for n in range(2, 20)]
    assert outcomes == ["needs_confirmation"] * 16 + ["too_many_confirmations"] * 2
    assert await outcome(guard, second, amount=2) == "needs_confirmation"


async def test_delegating_makes_no_more_room_to_wait_and_leaves_some_to_others(coder, join):
    guard, lead, helper = await provide(coder), await join("planner"), await join("planner")
    root = await lead.negotiate(coder.name, asking(lead) | {"confirm": [{"tool": "refund"}]})
    part = await lead.delegate(root, helper.name, asking(helper))

    async def room(holder, parent):
        delegate = await join("planner")
        grant = await holder.delegate(parent, delegate.name, asking(delegate))
        return [await outcome(guard, grant, n=n) for n in range(17)].count("needs_confirmation")

    assert [await room(helper, part) for _ in range(3)] == [16, 16, 8]
    assert [await room(lead, root) for _ in range(2)] == [8, 0]


class Pair:
    """A lease of 40 calls under an hourly budget of 100, through the runs of one stack."""

    def __init__(self, parent):
        self.parent = parent
        self.latest = None

    @contextlib.asynccontextmanager
    async def running(self):
        with running_stack(self.parent, POLICY, "--workers", "1") as stack:
            self.stack = stack
            if not stack.creds("coder").exists():
                stack.command("enroll", "planner", "coder")
            async with (
                stack.connect("coder", timeout=30) as coder,
                wire_agent(stack.creds("planner")) as self.holder,
            ):
                self.coder, self.guard = coder, await provide(coder)
                yield stack

    async def renew(self):
        request = asking(self.holder, {"calls": 40}, {"calls": 100, "per": "1h"})
        fields = {"renews": self.latest["id"]} if self.latest else {}
        message = self.holder.negotiation("coder", request, **fields)
        self.latest = await self.holder.send_until_decided(message)

    async def spend(self, calls):
        for _ in range(calls):
            await self.guard.authorize(self.latest["token"], caller="planner", tool="mail")

    async def left(self):
        return [each.left for each in await self.coder.budgets(self.latest["token"])]


async def test_a_restart_refills_nothing_and_a_power_cut_costs_a_twentieth_at_most(tmp_path):
    pair, copy = Pair(tmp_path), tmp_path / "synced"
    async with pair.running():
        await pair.renew()
        await pair.spend(6)
    async with pair.running() as stack:
        stack.redis().flushall()
        await pair.coder.advertise({"agent": "coder", "tools": TOOLS})
        await pair.renew()
        assert await pair.left() == [34, 94]
        await pair.spend(1)
        # A worker's first spend is synced. The next two are not, and the power cut takes them.
        shutil.copytree(stack.folder / "data" / "jetstream", copy)
        await pair.spend(2)
        pids = [stack.process.pid, *stack.pids]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        stack.process.wait()
        await eventually(lambda: not any(map(is_running, pids)))
    shutil.rmtree(stack.folder / "data" / "jetstream")
    shutil.copytree(copy, stack.folder / "data" / "jetstream")
    record = json.loads((path := stack.folder / "witness.json").read_text())
    path.write_text(json.dumps(record | {"boot": "an earlier boot"}))
    async with pair.running():
        await pair.renew()
        lease, hourly = await pair.left()
        assert (31 - 2 <= lease <= 31, 91 - 5 <= hourly <= 91) == (True, True)
        await pair.spend(1)
        assert await pair.left() == [lease - 1, hourly - 1]


async def test_a_restore_suspends_budgets_for_their_span_or_until_the_operator_resumes(tmp_path):
    pair, backup = Pair(tmp_path), tmp_path / "backup.zip"
    async with pair.running() as stack, stack.connect("planner", timeout=30) as planner:
        await pair.renew()
        await pair.spend(1)
        await asyncio.to_thread(stack.command, "store", "backup", backup)
        await pair.renew()
        await pair.spend(2)
        async with planner.lease("coder", asking(planner, {"calls": 1})) as lease:
            assert await outcome(pair.guard, earlier := lease.grant) == "allowed"
            await asyncio.to_thread(stack.restore, backup)
            renew_soon(lease)
            assert await outcome(pair.guard, await next_grant(lease, earlier)) == "over_budget"
        await pair.renew()
        with pytest.raises(capneg.Denied, match=r"is suspended.*until an operator.*--resume`$"):
            await pair.spend(1)
        assert await pair.left() == [0, 0]
        assert "suspended" in (await asyncio.to_thread(stack.command, "budgets")).stdout

        fresh = await planner.negotiate("coder", asking(planner, {"calls": 1}))
        assert await outcome(pair.guard, fresh) == "allowed"
        brief = await planner.negotiate("coder", asking(planner, {"calls": 1, "per": "8s"}))

        async def is_allowed():
            return await outcome(pair.guard, brief) == "allowed"

        async def is_resumed():
            return (await pair.left())[1] == 99

        await until(is_allowed)
        await asyncio.to_thread(stack.command, "budgets", "--resume")
        await until(is_resumed)
        await pair.spend(1)


async def test_a_lease_whose_renewal_a_restore_lost_goes_on_with_its_count(tmp_path):
    pair, backup = Pair(tmp_path), tmp_path / "backup.zip"
    async with (
        pair.running() as stack,
        stack.connect("planner", timeout=30) as planner,
        planner.lease("coder", asking(planner, {"calls": 3})) as lease,
    ):
        first = lease.grant
        for _ in range(2):
            assert await outcome(pair.guard, first) == "allowed"
        await asyncio.to_thread(stack.command, "store", "backup", backup)
        renew_soon(lease)
        lost = await next_grant(lease, first)
        await asyncio.to_thread(stack.restore, backup)
        renew_soon(lease)
        await next_grant(lease, lost)
        await asyncio.to_thread(stack.command, "budgets", "--resume")

        async def is_resumed():
            return not (await lease.budgets())[0].suspended

        await until(is_resumed)
        assert await left(lease) == [1]
