"""What a holder sees when it calls a served function."""

import asyncio
import json
import math
import pickle
import threading
from pathlib import Path
from typing import Annotated

import pydantic
import pytest

import capneg
from capneg_ops.admin import nats_auth
from capneg_schemas import wire
from capneg_schemas.frames import MAX_OPEN_CALLS, STREAM_WINDOW
from tests.calls.support import ALL, Work, failure, needing, outcome
from tests.support.confirming import answer as confirm
from tests.support.confirming import waiting
from tests.support.waiting import eventually


async def refund(order: str, amount: float) -> str:
    """Give money back."""
    return f"{capneg.caller().name} refunded {amount} of {order}"


def count(up_to: int = 3):
    yield from range(up_to)


def read_file(path: Annotated[Path, capneg.READ]) -> str:
    return path.read_text()


async def test_serve_call_stream_and_list(stack, join, tmp_path):
    coder, planner = await join("coder"), await join("planner")
    await coder.serve([refund, count, read_file])
    (tmp_path / "a").write_text("hello")
    request = needing("refund", "count", "read_file")
    request["require"]["scope"] = {"read": [f"{tmp_path}/**"]}
    request["arguments"] = {"refund": {"amount": {"max": 100}, "order": "any"}}
    grant = await planner.negotiate(coder.name, request)

    answer = await grant.call("refund", {"order": "A-1", "amount": 20})
    assert answer == f"{planner.name} refunded 20.0 of A-1"
    assert [each async for each in grant.stream("count", {"up_to": 50})] == list(range(50))
    assert await grant.call("count") == [0, 1, 2]
    assert await grant.call("read_file", {"path": tmp_path / "a"}) == "hello"
    with pytest.raises(capneg.Denied, match="amount"):
        await grant.call("refund", {"order": "A-1", "amount": 101})

    tools = {tool.name: tool for tool in await grant.tools()}
    assert tools["refund"].description == "Give money back."
    assert tools["refund"].input_schema["properties"]["amount"]["maximum"] == 100
    assert {name: each.digest for name, each in tools.items()} == grant.decision.agreed.tool_digests
    assert [name for name, tool in tools.items() if tool.streams] == ["count"]

    await coder.close()
    calls = await stack.calls(coder.name)
    assert [call.denied for call in calls] == [None] * 4 + ["not_granted"]
    assert f"read:{tmp_path}/a" in calls[3].items


async def test_a_delegate_accepts_a_token_and_a_lease_calls(join):
    coder, lead, helper = await join("coder"), await join("planner-lead"), await join("planner")
    await coder.serve([refund, count])
    async with lead.lease(coder.name, needing("refund", "count")) as lease:
        assert [each async for each in lease.stream("count")] == await lease.call("count")
        part = await lead.delegate(lease.grant, helper.name, needing("count"))
        grant = await helper.accept(part.token)
        assert await grant.call("count", {"up_to": 1}) == [0]
        with pytest.raises(capneg.Denied, match="does not cover"):
            await grant.call("refund", {"order": "A-1", "amount": 1})
        for attempt in (part.call("count"), lead.accept(part.token)):
            with pytest.raises(capneg.Denied) as denial:
                await attempt
            assert denial.value.code == "wrong_holder"


@pytest.fixture
async def served(join):
    coder, planner, work = await join("coder"), await join("planner"), Work()
    await coder.serve(work.functions, concurrency=4, drain=0)
    return work, coder, planner, await planner.negotiate(coder.name, ALL)


async def test_a_failure_tells_only_what_the_function_meant_to(join, caplog):
    def fail(how: str):
        raise {
            "fault": KeyError("the password"),
            "exit": SystemExit("the password"),
            "nested": capneg.Unavailable("the password", code="not_served"),
            "told": capneg.CallFailed("no such order"),
            "denied": capneg.Denied("not on Sundays", code="sunday"),
        }[how]

    def partly():
        yield 1
        raise capneg.CallFailed("that is all")

    def large():
        return "x" * (9 << 20)

    coder, planner = await join("coder"), await join("planner")
    await coder.serve([fail, partly, large])
    grant = await planner.negotiate(coder.name, needing("fail", "partly", "large"))
    for how in ("fault", "exit", "nested"):
        error = await failure(grant.call("fail", {"how": how}), capneg.CallFailed)
        assert "password" not in str(error)
    assert caplog.text.count("Traceback") == 3
    assert str(await failure(grant.call("fail", {"how": "told"}))) == "no such order"
    assert (await failure(grant.call("fail", {"how": "denied"}), capneg.Denied)).code == "sunday"
    items = grant.stream("partly")
    assert await anext(items) == 1
    await failure(anext(items), capneg.CallFailed)
    assert (await failure(grant.call("large"), capneg.CallFailed)).code == "too_large"

    for call in (
        grant.call("fail", {"how": "x" * (9 << 20)}),
        grant.call("fail", {"how": object()}),
        grant.call("fail", ["how"]),
        grant.call(None),
        grant.call("large", timeout=float("nan")),
        grant.call("large", wait=-1),
    ):
        await failure(call, capneg.InvalidInput)


async def test_what_a_function_is_told_downstream_stays_with_it(join, caplog):
    bank, coder, planner = await join("coder"), await join("planner"), await join("planner")

    async def pay(account: str):
        raise capneg.CallFailed(f"{account} is empty")

    await bank.serve([pay])
    rules = {"pay": {"account": {"one_of": ["internal-42"]}}}
    own = await coder.negotiate(bank.name, needing("pay", arguments=rules))

    async def nested(how: str):
        if how == "check":
            capneg.caller().check(tool="pay")
        await (coder.revoke("0" * 32) if how == "broker" else own.call("pay", {"account": how}))

    await coder.serve([nested])
    grant = await planner.negotiate(coder.name, needing("nested"))
    for how in ("denied", "internal-42", "broker"):
        error = await failure(grant.call("nested", {"how": how}), capneg.CallFailed)
        assert str(error).endswith("the provider's log has the cause")
    assert "internal-42 is empty" in caplog.text
    assert "party to no live grant" in caplog.text
    assert await outcome(grant.call("nested", {"how": "check"})) == "not_granted"


async def test_a_number_that_json_lacks_is_refused_and_never_becomes_null(join):
    class Mean(pydantic.BaseModel):
        value: float

    values = [math.inf, {"a": [None, math.nan]}, Mean(value=math.nan), [None, "null", 1.5]]

    async def give(which: int, unused=None):
        return values[which]

    async def each():
        yield -math.inf

    coder, planner = await join("coder"), await join("planner")
    await coder.serve([give, each])
    grant = await planner.negotiate(coder.name, needing("give", "each"))
    calls = [grant.call("give", {"which": which}) for which in range(3)]
    for call in (*calls, grant.call("each"), anext(grant.stream("each"))):
        assert "NaN" in str(await failure(call, capneg.CallFailed))
    await failure(grant.call("give", {"which": 3, "unused": math.nan}), capneg.InvalidInput)
    assert await grant.call("give", {"which": 3}) == values[3]


async def test_a_budget_is_spent_once_for_each_call_over_all_replicas(stack, join):
    coder, planner = await join("coder"), await join("planner")
    await coder.serve([refund])
    budgets = [{"tool": "refund", "sum": "amount", "max": 50}]
    grant = await planner.negotiate(coder.name, needing("refund", budgets=budgets))
    async with stack.connect(coder.name) as second:
        await second.serve([refund])
        # Both those that reserve room and those that do not.
        calls = (grant.call("refund", {"order": "A" * n, "amount": 10}) for n in [1, 50_000] * 4)
        outcomes = await asyncio.gather(*map(outcome, calls))
    assert outcomes.count("over_budget") == 3
    assert sum(each.startswith(planner.name) for each in outcomes) == 5


async def test_no_grant_reads_the_keys_beside_the_providers_own(stack, join):
    coder, planner = await join("coder"), await join("planner")
    await coder.serve([read_file])
    scope = {"read": [f"{stack.folder}/**"]}
    grant = await planner.negotiate(coder.name, needing("read_file", scope=scope))
    for path in (
        stack.creds(planner.name),
        *stack.folder.glob("*.creds"),
        *stack.folder.glob("st*"),
        *(stack.folder / name for name in ("rotation.json", ".state.json.tmp", "data")),
    ):
        await failure(grant.call("read_file", {"path": path}), capneg.Denied)


async def test_serving_with_older_workers_says_to_upgrade_them(join, monkeypatch):
    class Unknown(wire.ListHolders, frozen=True, tag="list_holders", omit_defaults=False):
        unknown_to_them: int = 1

    monkeypatch.setattr(wire, "ListHolders", Unknown)
    error = await failure((await join("coder")).serve([count]), capneg.InvalidInput)
    assert "upgrade them" in str(error)


async def test_a_copy_of_a_grant_is_accepted_before_it_calls(served):
    _, _, planner, grant = served
    await grant.call("echo")
    copy = pickle.loads(pickle.dumps(grant))
    assert await outcome(copy.call("echo")) == "not_connected"
    assert await (await planner.accept(copy)).call("echo", {"text": "again"}) == "again"


async def test_a_stream_waits_for_its_reader_and_ends_when_closed(served):
    work, _, _, grant = served
    items = grant.stream("ticks")
    assert await anext(items) == 1
    await grant.call("echo")
    assert work.yielded == STREAM_WINDOW
    await items.aclose()
    assert await work.was_cancelled()


async def test_a_call_is_cancelled_with_its_task_its_time_and_its_caller(served):
    work, _, planner, grant = served
    (await work.running(grant)).cancel()
    assert await work.was_cancelled()
    assert await outcome(await work.running(grant, timeout=0.3)) == "timeout"
    assert await work.was_cancelled()
    call = await work.running(grant, timeout=3600)
    await planner.close()
    await failure(call, capneg.Unavailable)
    assert await work.was_cancelled()


async def test_a_revocation_cancels_what_runs_and_what_was_delegated(join):
    coder, lead, helper, work = (
        *[await join(n) for n in ("coder", "planner-lead", "planner")],
        Work(),
    )
    await coder.serve(work.functions)
    parent = await lead.negotiate(coder.name, ALL)
    child = await helper.accept(await lead.delegate(parent, helper.name, ALL))
    call, items = await work.running(child), parent.stream("ticks")
    await anext(items)
    await lead.revoke(parent)
    assert await outcome(call) == "revoked"
    assert await work.was_cancelled()
    assert await work.was_cancelled()
    assert await outcome(parent.call("echo")) == await outcome(anext(items)) == "revoked"


async def test_a_blocking_function_keeps_its_slot_and_a_generator_is_closed(join):
    entered, go, closed = threading.Event(), threading.Event(), threading.Event()

    def lines():
        try:
            yield capneg.caller().name
            entered.set()
            go.wait(30)
            yield "late"
        finally:
            closed.set()

    coder, planner = await join("coder"), await join("planner")
    await coder.serve([lines, count], concurrency=1)
    grant = await planner.negotiate(coder.name, needing("lines", "count"))
    items = grant.stream("lines")
    assert await anext(items) == planner.name
    await eventually(entered.is_set)
    await items.aclose()
    assert await outcome(grant.call("count", timeout=0.1)) == "timeout"
    go.set()
    assert await grant.call("count") == [0, 1, 2]
    assert closed.is_set()


async def test_one_holder_cannot_take_every_slot(served, join):
    work, coder, _, grant = served
    greedy = [asyncio.create_task(grant.call("wait")) for _ in range(2 * MAX_OPEN_CALLS)]
    await eventually(lambda: work.started.qsize() == 3)
    other = await (await join("planner")).negotiate(coder.name, ALL)
    assert await other.call("echo", {"text": "through"}) == "through"
    assert work.started.qsize() == 3
    work.go.set()
    assert set(await asyncio.gather(*greedy)) == {grant.id}


async def test_a_call_waits_for_a_person_and_passes_once(stack, served):
    _, coder, planner, _ = served
    grant = await planner.negotiate(coder.name, ALL | {"confirm": [{"tool": "echo"}]})
    denial = await failure(grant.call("echo", {"text": "hi"}), capneg.Denied)
    assert [row["id"] for row in await waiting(stack, planner)] == [denial.id]
    call = asyncio.create_task(grant.call("echo", {"text": "hi"}, wait=30))
    await confirm(stack, denial.id)
    assert await call == "hi"
    assert await outcome(grant.call("echo", {"text": "hi"})) == "needs_confirmation"


@pytest.mark.environment
async def test_a_call_outlives_its_grant_only_under_a_lease(served):
    work, coder, planner, _ = served
    async with planner.lease(coder.name, ALL | {"ttl": 3}) as lease:
        first, leased = lease.grant, await work.running(lease)
        assert await outcome(await work.running(first)) == "expired"
        work.go.set()
        assert await leased != first.id

        work.go.clear()
        leased = await work.running(lease)
        await coder.revoke(lease.grant)
        assert await outcome(leased) == "revoked"


async def test_older_credentials_are_told_the_command_that_reissues_them(stack, served):
    work, coder, _, _ = served
    (name,) = await stack.enrol("planner")
    file, operator = stack.creds(name), stack.operator
    creds = json.loads(file.read_text())
    before = {
        "pub": {"allow": [f"capneg.*.from.{name}.>"]},
        "sub": {"allow": [f"capneg.*.to.{name}.>", "capneg.*.all.>"]},
    }
    old = nats_auth.new_user(
        operator.account_key, name, before, "", None, operator.account, seed=creds["bus"]["seed"]
    )
    creds["bus"]["jwt"] = old.jwt
    file.write_text(json.dumps(creds))
    async with stack.connect(name) as agent:
        grant = await agent.negotiate(coder.name, ALL)
        for attempt in (grant.call("echo"), agent.serve(work.functions)):
            assert f"`capneg reissue {name} --dir DIR`" in str(await failure(attempt))

    await asyncio.to_thread(stack.command, "reissue", coder.name, "--file", file, code=2)
    await asyncio.to_thread(stack.command, "reissue", name)
    async with stack.connect(name) as agent:
        assert await (await agent.accept(grant.token)).call("echo", {"text": "hi"}) == "hi"


async def test_large_items_use_more_of_a_streams_credit(join):
    sent = []

    async def pages():
        for number in range(8):
            sent.append(number)
            yield "x" * (2 << 20)

    coder, planner = await join("coder"), await join("planner")
    await coder.serve([pages, count])
    grant = await planner.negotiate(coder.name, needing("pages", "count"))
    items = grant.stream("pages")
    await anext(items)
    await grant.call("count")
    assert len(sent) == 4
    assert len([each async for each in items]) == 7


@pytest.mark.environment
async def test_a_leased_call_goes_on_through_a_change_that_leaves_its_tool(served):
    work, coder, planner, _ = served
    async with planner.lease(coder.name, {"want": {"tools": ["*"]}}) as lease:
        first, call, items = lease.grant, await work.running(lease), lease.stream("ticks")
        await anext(items)
        await coder.serve([work.wait], concurrency=4, drain=0)
        with pytest.raises(capneg.Denied, match="revoked"):
            _ = [each async for each in items]
        work.go.set()
        assert await call == lease.grant.id != first.id


async def test_one_grant_covers_a_call_and_a_stream_of_a_file(join, tmp_path):
    async def refund(order: str, amount: float) -> str:
        return f"refunded {amount} of {order} for {capneg.caller().name}"

    def lines(path: Annotated[Path, capneg.READ]):
        yield from path.read_text().splitlines()

    (tmp_path / "notes.txt").write_text("one\ntwo\n")
    coder, planner = await join("coder"), await join("planner")
    await coder.serve([refund, lines])
    request = {
        "require": {"tools": ["refund", "lines"], "scope": {"read": [f"{tmp_path}/**"]}},
        "arguments": {"refund": {"order": "any", "amount": {"max": 100}}},
    }
    grant = await planner.negotiate(coder.name, request)
    refunded = await grant.call("refund", {"order": "A-1", "amount": 20})
    assert refunded == f"refunded 20.0 of A-1 for {planner.name}"
    read = grant.stream("lines", {"path": f"{tmp_path}/notes.txt"})
    assert [line async for line in read] == ["one", "two"]
