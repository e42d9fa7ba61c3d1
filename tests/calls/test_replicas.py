"""Calls while replicas come, change and go, and while workers are away."""

import asyncio
import json
import sys

import pytest

import capneg
from tests.calls.support import ALL, Work, failure, needing, outcome
from tests.support.processes import ROOT, background, cli, frozen
from tests.support.stack import running_stack
from tests.support.waiting import eventually, until

PROGRAM = [sys.executable, ROOT / "tests" / "calls" / "program.py"]


def named(name):
    async def who():
        return name

    return who


async def test_calls_spread_over_replicas_and_find_the_definition_that_is_pinned(stack, join):
    async def who(verbose: bool = False):
        return "new"

    first, planner = await join("coder"), await join("planner")
    await first.serve([named("first")])
    grant = await planner.negotiate(first.name, needing("who"))
    async with stack.connect(first.name) as second, stack.connect(first.name) as newer:
        await second.serve([named("second")])
        await newer.serve([who])

        async def spread():
            answers = [await grant.call("who") for _ in range(6)]
            assert "new" not in answers
            return min(map(answers.count, ("first", "second"))) >= 2

        await until(spread)
        await first.close()
        assert {await grant.call("who") for _ in range(4)} == {"second"}


async def test_a_closing_replica_finishes_its_calls_and_its_successor_takes_the_rest(stack, join):
    coder, planner, work = await join("coder"), await join("planner"), Work()
    await coder.serve(work.functions)
    grant = await planner.negotiate(coder.name, ALL)
    call = await work.running(grant)
    async with stack.connect(coder.name) as successor:
        await successor.advertise({"tools": ALL["require"]["tools"]})
        closing = asyncio.create_task(coder.close())
        later = asyncio.create_task(grant.call("echo", {"text": "later"}))
        await successor.serve(Work().functions)
        assert await later == "later"
        work.go.set()
        assert await call == grant.id
        await closing


async def test_what_is_advertised_and_not_served_is_unavailable(join):
    coder, planner = await join("coder"), await join("planner")
    await coder.advertise({"tools": ["who", "invented"]})
    grant = await planner.negotiate(coder.name, needing("who", "invented"))
    assert (await failure(grant.call("who", timeout=0.1), capneg.Unavailable)).code == "no_replica"
    await coder.serve([named("me")], descriptor={"tools": ["invented"]})
    grant = await planner.negotiate(coder.name, needing("who", "invented"))
    assert [tool.name for tool in await grant.tools()] == ["who"]
    assert (await failure(grant.call("invented"), capneg.Unavailable)).code == "not_served"


@pytest.mark.environment
async def test_a_call_whose_replica_is_killed_does_not_run_again(stack, join, tmp_path):
    (name,), planner, work = await stack.enrol("coder"), await join("planner"), Work()
    log = tmp_path / "log"
    with background([*PROGRAM, "serve", stack.creds(name)], log) as process:
        await eventually(lambda: "serving" in log.read_text())
        grant = await planner.negotiate(name, ALL)
        call = asyncio.create_task(grant.call("wait"))
        await eventually(lambda: "started" in log.read_text())
        async with stack.connect(name) as other:
            await other.serve(work.functions)
            process.kill()
            assert await outcome(call) == "replica_lost"
            assert await grant.call("echo", {"text": "other"}) == "other"
            assert work.started.empty()


@pytest.mark.environment
async def test_no_call_is_sent_to_a_replica_that_has_fallen_silent(stack, join, tmp_path):
    (name,), planner = await stack.enrol("coder"), await join("planner")
    log = tmp_path / "log"
    with background([*PROGRAM, "serve", stack.creds(name)], log) as process:
        await eventually(lambda: "serving" in log.read_text())
        grant = await planner.negotiate(name, ALL)
        await grant.call("echo")
        (session,) = planner._dialer.board.sessions.values()
        with frozen(process.pid):
            await eventually(lambda: session.is_quiet)
            error = await failure(grant.call("echo", timeout=0.5), capneg.Unavailable)
            assert "before the call was sent" in str(error)
            waiting = asyncio.create_task(grant.call("echo", {"text": "other"}, timeout=20))
            async with stack.connect(name) as other:
                await other.serve(Work().functions)
                assert await waiting == await grant.call("echo", {"text": "other"}, timeout=20)


@pytest.mark.environment
async def test_no_call_fails_because_a_function_blocks_the_loop(stack, join, tmp_path):
    (name,), log = await stack.enrol("coder"), tmp_path / "log"
    planners = [await join("planner") for _ in range(3)]
    with background([*PROGRAM, "serve_blocking", stack.creds(name)], log):
        await eventually(lambda: "serving" in log.read_text())
        first, known, new = [await each.negotiate(name, needing("model")) for each in planners]
        await known.call("model", {"seconds": 0})
        slow = asyncio.create_task(first.call("model", {"seconds": 16}))
        await eventually(lambda: log.read_text().count("started") == 2)
        others = (outcome(each.call("model", {"seconds": 0})) for each in (first, known, new))
        assert await asyncio.gather(outcome(slow), *others) == ["answer"] * 4
        assert log.read_text().count("started") == 5


@pytest.mark.environment
async def test_a_call_ends_when_its_caller_is_killed(stack, join, tmp_path):
    (name,), coder, work = await stack.enrol("planner"), await join("coder"), Work()
    await coder.serve(work.functions)
    with background([*PROGRAM, "call", stack.creds(name), coder.name], tmp_path / "log") as process:
        await asyncio.wait_for(work.started.get(), 30)
        process.kill()
        assert await work.was_cancelled()


@pytest.mark.environment
async def test_calls_need_no_worker_until_the_guard_is_unconfirmed(tmp_path):
    with running_stack(tmp_path) as stack:
        names, work = await stack.enrol("coder", "planner"), Work()
        async with stack.connect(names[0]) as coder, stack.connect(names[1]) as planner:
            await coder.serve(work.functions, max_silence=3)
            grant = await planner.negotiate(coder.name, ALL)
            first, second = stack.info["pids"]["workers"]
            with frozen(first), frozen(second):
                assert await grant.call("echo", {"text": "direct"}) == "direct"
                assert await outcome(grant.call("wait")) == "unconfirmed"
                assert await work.was_cancelled()


@pytest.mark.environment
async def test_a_call_and_its_function_are_one_trace(stack):
    files = map(stack.creds, await stack.enrol("coder", "planner"))
    result = await asyncio.to_thread(cli, PROGRAM[1], "trace", *files, program=sys.executable)
    assert json.loads(result.stdout) == {
        "inside": "capneg serve traced",
        "capneg serve traced": "capneg call traced",
        "capneg call traced": "task",
        "task": None,
    }
