"""A call that needs a person waits for one, and then passes once."""

import asyncio
import json
import time
from decimal import Decimal
from functools import partial

import pytest

from capneg_schemas.confirmations import call_digest
from capneg_workers.store.confirmations import MOST_OF_A_HOLDER, MOST_OF_A_PAIR
from tests.support.budgets import left
from tests.support.confirming import Calls, answer, asking, is_erased, waiting
from tests.support.documents import offering
from tests.support.waiting import eventually, take, until
from tests.support.wire import now, wire_agent

slow = pytest.mark.environment


@pytest.fixture
async def calls(planner, coder):
    return await Calls.of(planner, coder)


async def test_a_confirmed_call_passes_once_and_no_other_does(stack, join, planner, coder, calls):
    mine, providers = planner.events(), coder.events()
    first = await calls.denial({"path": "a", "n": 5})
    assert first.code == "needs_confirmation"
    assert f"capneg confirm {first.id}" in str(first)
    assert (await calls.denial({"n": 5.0, "path": "a"})).id == first.id
    (row,) = await waiting(stack, planner)
    assert (row["id"], row["provider"], row["tool"]) == (first.id, coder.name, "read_file")
    assert row["arguments"] == {"n": 5, "path": "a"}
    assert row["expires_at"] == pytest.approx(time.time() + 3600, abs=60)

    await answer(stack, first.id)
    other = await Calls.of(await join("planner"), coder)
    assert (await other.denial({"path": "a", "n": 5})).code == "needs_confirmation"
    assert (await calls.denial({"path": "a", "n": 6})).code == "needs_confirmation"
    renewed = await Calls.of(planner, coder)
    await renewed.make({"path": "a", "n": Decimal(5)})
    assert (await calls.denial({"path": "a", "n": 5})).id not in (None, first.id)

    told = [
        ("confirmation_requested", first.id, "read_file"),
        ("confirmation_given", first.id, "read_file"),
    ]
    for events in mine, providers:
        assert [(e.type, e.confirmation_id, e.tool) for e in await take(events, 2)] == told


@slow
async def test_a_refusal_is_said_so_and_nobody_is_asked_again_for_now(stack, planner, calls):
    events, asked = planner.events(), await calls.denial({})
    await answer(stack, asked.id, "--refuse")
    refusal = await calls.denial({}, wait=60)
    assert (refusal.code, refusal.id) == ("confirmation_refused", asked.id)
    assert "a person refused" in str(refusal)
    assert refusal.retry_after == pytest.approx(3600, abs=60)
    assert await waiting(stack, planner) == []
    assert "is refused already, by" in (await answer(stack, asked.id, code=2)).stderr
    assert "no request" in (await answer(stack, "0" * 32, code=2)).stderr
    assert "no request" in (await answer(stack, "\udcff *", code=2)).stderr

    requested, refused = await take(events, 2)
    assert refused.type == "confirmation_refused"
    assert await take(planner.events(after=requested.cursor), 1) == [refused]


@slow
async def test_of_many_identical_calls_one_asks_and_one_passes(stack, planner, calls):
    async def at_once():
        return await asyncio.gather(*(calls.make({}) for _ in range(12)), return_exceptions=True)

    for _ in range(3):
        (request_id,) = {denial.id for denial in await at_once()}
        assert [row["id"] for row in await waiting(stack, planner)] == [request_id]
        await answer(stack, request_id)
        outcomes = sorted(getattr(each, "code", "allowed") for each in await at_once())
        assert outcomes == ["allowed", *["needs_confirmation"] * 11]


@slow
async def test_a_retry_gets_the_same_answer_but_only_for_the_same_call(stack, coder, calls):
    await answer(stack, (await calls.denial({"n": 1})).id)
    async with wire_agent(stack.creds(coder.name)) as wire:
        fields = {
            "grant_id": calls.grant.id,
            "key": "k" * 16,
            "started": now(),
            "tool": "read_file",
        }
        message = wire.message("authorize", arguments='{ "n": 1.0 }', **fields)
        copies = await asyncio.gather(*(wire.send_until_decided(message) for _ in range(4)))
        assert {reply["type"] for reply in copies} == {"done"}
        assert (await calls.denial({"n": 1})).code == "needs_confirmation"
        assert (await wire.send_until_decided(message))["type"] == "done"
        for text, code in ('{"n":2}', "needs_confirmation"), ("[", "bad_arguments"):
            assert (await wire.send_until_decided(message | {"arguments": text}))["code"] == code


@slow
async def test_a_wait_ends_with_the_answer_and_is_for_the_arguments_as_they_were(
    stack, planner, calls, monkeypatch
):
    monkeypatch.setattr("capneg._client.authorization._POLL_SECONDS", (600, 600))
    arguments = {"to": ["a"]}
    asked = await calls.denial(arguments, wait=0.3)
    assert asked.code == "needs_confirmation"
    call = asyncio.create_task(calls.make(arguments, wait=600))
    await asyncio.wait([call], timeout=0.3)
    arguments["to"].append("b")
    await answer(stack, asked.id)
    await asyncio.wait_for(call, 30)
    assert await waiting(stack, planner) == []


@slow
async def test_a_wait_polls_when_no_notification_comes(stack, planner, coder, calls, monkeypatch):
    monkeypatch.setattr("capneg._client.authorization._POLL_SECONDS", (0.2, 0.2))
    monkeypatch.setattr(coder._channel.notifications, "wake", lambda *_: None)
    call = asyncio.create_task(calls.make({}, wait=600))
    (row,) = await until(partial(waiting, stack, planner))
    await answer(stack, row["id"])
    await asyncio.wait_for(call, 30)


@slow
@pytest.mark.parametrize("code", ["revoked", "expired", "closed"])
async def test_a_wait_ends_with_the_grant_or_the_guard(stack, planner, coder, code, monkeypatch):
    monkeypatch.setattr("capneg._client.authorization._POLL_SECONDS", (600, 600))
    calls = await Calls.of(planner, coder, ttl=4 if code == "expired" else 600)
    call = asyncio.create_task(calls.denial({}, wait=600))
    await until(partial(waiting, stack, planner))
    if code != "expired":
        await (coder.revoke(calls.grant) if code == "revoked" else coder.close())
    assert (await asyncio.wait_for(call, 30)).code == code


@slow
async def test_a_confirmation_does_not_save_a_revoked_grant(stack, coder, calls):
    await answer(stack, (await calls.denial({})).id)
    await coder.revoke(calls.grant)
    assert (await calls.denial({})).code == "revoked"


@slow
async def test_waiting_requests_are_bounded_for_a_pair_and_for_a_holder(stack, join, planner):
    async def flood(holder, count):
        provider = await join("coder")
        await provider.advertise(offering(provider, "read_file"))
        calls = await Calls.of(holder, provider)
        denials = await asyncio.gather(*(calls.denial({"n": n}) for n in range(count)))
        assert {each.code for each in denials} <= {"needs_confirmation", "too_many_confirmations"}
        return calls, [each.id for each in denials if each.id]

    for _ in range(MOST_OF_A_HOLDER // MOST_OF_A_PAIR):
        calls, ids = await flood(planner, MOST_OF_A_PAIR + 8)
        assert len(ids) == MOST_OF_A_PAIR
    assert (await flood(planner, 1))[1] == []
    assert len((await flood(await join("planner"), 1))[1]) == 1
    await answer(stack, ids[0], "--refuse")
    assert (await calls.denial({"n": "more"})).code == "needs_confirmation"


@slow
async def test_the_terminal_shows_all_and_the_audit_keeps_who_but_no_argument(
    stack, planner, coder, calls
):
    text = "secret\x1b[2K\u202e\u200b\u3164\n" + "x" * 5000 + "end"
    asked = await calls.denial({"text": text, "n": 2**70})
    shown = stack.command("confirmations").stdout
    assert json.dumps(text) in shown
    assert str(2**70) in shown
    await answer(stack, asked.id)
    await calls.make({"text": text, "n": 2**70})

    audit = stack.command("audit", "confirmations", "--json").stdout
    steps = [each for each in json.loads(audit) if each["id"] == asked.id]
    assert [each["state"] for each in steps] == ["requested", "confirmed", "used"]
    assert steps[1]["by"] == "root"
    exact = json.dumps({"n": 2**70, "text": text}, ensure_ascii=False, separators=(",", ":"))
    assert steps[1]["digest"] == call_digest([planner.name], coder.name, "read_file", exact, "{}")
    assert f"read_file  by {steps[1]['by']}" in stack.command("audit", "confirmations").stdout
    assert "secret" not in audit
    await until(partial(is_erased, stack, asked.id))


@slow
async def test_nobody_is_asked_about_a_call_past_its_budget(stack, planner, coder):
    calls = await Calls.of(planner, coder, budgets=[{"calls": 1}])
    for n in range(2):
        await answer(stack, (await calls.denial({"n": n})).id)
    outcomes = await asyncio.gather(*(calls.make({"n": n}) for n in (0, 1)), return_exceptions=True)
    codes = [getattr(each, "code", "allowed") for each in outcomes]
    assert sorted(codes) == ["allowed", "over_budget"]
    assert (await calls.denial({"n": 2})).code == "over_budget"
    assert await waiting(stack, planner) == []
    await (await Calls.of(planner, coder)).make({"n": codes.index("over_budget")})


@slow
async def test_no_agent_can_write_an_answer(stack, planner, coder, calls):
    asked = await calls.denial({})
    for agent in planner, coder:
        async with wire_agent(stack.creds(agent.name)) as wire:
            subject = f"capneg-store.v1.confirmation.{planner.name}.{coder.name}"
            await wire.connection.publish(subject, b"{}")
            assert "permissions violation" in (await eventually(lambda: wire.errors))[0].lower()
        stack.command("confirm", asked.id, "--creds", stack.creds(agent.name), code=2)
    assert (await calls.denial({})).id == asked.id


@slow
async def test_a_subscriber_that_does_not_ask_hears_of_no_confirmation(
    stack, planner, coder, calls
):
    since = now()
    await calls.denial({})
    grant = await planner.negotiate(coder.name, asking(planner))
    async with wire_agent(stack.creds(planner.name)) as wire:
        page = await wire.send_until_decided(wire.message("follow", since=since - 60_000))
    assert [each["type"] for each in page["events"]] == ["agreed", "agreed"]
    assert [len(page[name].split(".")) for name in ("start", "cursor")] == [5, 5]

    heard = await take(planner.events(after=page["events"][0]["cursor"]), 2)
    assert [each.type for each in heard] == ["confirmation_requested", "agreed"]
    assert heard[1].grant_id == grant.id


@slow
async def test_all_else_that_a_call_names_is_shown_and_confirmed_with_it(stack, planner, coder):
    offer = {"skills": ["a", "b"], "features": ["a", "b"]}
    offer |= {"scope": {"read": ["/repo/**"], "write": ["/repo/**"]}}
    await coder.advertise(offering(coder, "read_file") | offer)
    calls = await Calls.of(planner, coder, require={"tools": ["read_file"], **offer})
    items = {"read": "/repo/a", "write": "/repo/a\u202e", "skill": "a", "feature": "a"}
    items |= {"limits": {"n": 5}}
    asked = await calls.denial(None, **items)
    assert [row["context"] for row in await waiting(stack, planner)] == [items]
    shown = stack.command("confirmations").stdout
    assert "with no arguments given\nand the context {" in shown
    assert '"write": "/repo/a\\u202e"' in shown
    await answer(stack, asked.id)
    others = {"read": "/repo/b", "write": "/repo/b", "skill": "b", "feature": "b"}
    for name, other in (others | {"limits": {"n": 6}}).items():
        for value in other, None:
            assert (await calls.denial(None, **items | {name: value})).code == "needs_confirmation"
    await calls.make(None, **items | {"limits": {"n": 5.0}})


@slow
async def test_a_refusal_withdraws_a_confirmation_until_it_is_used(stack, calls):
    stopped, used = [(await calls.denial({"n": n})).id for n in range(2)]
    for request_id in stopped, used:
        await answer(stack, request_id)
    await calls.make({"n": 1})
    await answer(stack, stopped, "--refuse")
    assert (await calls.denial({"n": 0})).code == "confirmation_refused"
    assert "is refused already" in (await answer(stack, stopped, code=2)).stderr
    assert "has gone ahead" in (await answer(stack, used, "--refuse", code=2)).stderr
    assert "split the call" in str(await calls.denial({"text": "x" * 70_000}))


@slow
async def test_a_late_copy_from_earlier_in_a_wait_spends_nothing(stack, planner, coder):
    grant = (await Calls.of(planner, coder, budgets=[{"calls": 5}])).grant
    fields = {"grant_id": grant.id, "key": "k" * 16, "tool": "read_file", "arguments": "{}"}
    async with wire_agent(stack.creds(coder.name)) as wire:
        early, late = (wire.message("authorize", started=now() - n, **fields) for n in (5000, 0))
        await answer(stack, (await wire.send_until_decided(early))["confirmation_id"])
        for message in late, early:
            assert (await wire.send_until_decided(message))["type"] == "done"
    assert await left(grant) == [4]
