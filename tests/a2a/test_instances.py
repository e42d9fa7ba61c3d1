"""A gateway keeps apart the holders that share a name."""

import asyncio

import pytest

from capneg_ops.admin.instances import end_instance
from tests.a2a.agent import SdkAgent
from tests.a2a.callers import TEXT, Caller, rpc, send
from tests.a2a.conftest import Served
from tests.support.instances import fleet_of
from tests.support.waiting import eventually
from tests.support.wire import wire_agent

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.environment]


async def test_a_task_is_its_instances_alone(stack, http, later, tmp_path):
    fleet = await later.enter_async_context(fleet_of(stack, tmp_path))
    name, provider = await fleet.agent("planner"), await fleet.join(await fleet.agent("coder"))
    a, b = await fleet.join(name), await fleet.join(name)
    served = Served(stack, http, a, provider, SdkAgent())
    await served.upstream.start()
    later.push_async_callback(served.upstream.stop)
    later.push_async_callback(served.running.aclose)
    await served.start()

    task = (await (await served.caller()).result(send("ask")))["task"]["id"]
    assert served.upstream.received[-1][0]["capneg-caller"] == a.address
    sibling, again = await served.caller(agent=b), await served.caller()
    assert await sibling.refusal(rpc("GetTask", id=task)) == (200, -32001, "unknown_task")
    assert (await sibling.result(rpc("ListTasks")))["tasks"] == []
    assert [each["id"] for each in (await again.result(rpc("ListTasks")))["tasks"]] == [task]


async def test_claiming_to_renew_the_same_grant_joins_no_leases(
    stack, http, served, later, tmp_path
):
    fleet = await later.enter_async_context(fleet_of(stack, tmp_path))
    name, tasks = await fleet.agent("planner"), []
    request = {
        "agent": name,
        "protocols": [{"name": "a2a", "versions": ["1.0"]}],
        "options": {"transport": ["JSONRPC"]},
        "require": {"features": [*TEXT]},
        "want": {"skills": "*"},
    }
    kept, ended = await fleet.join(name), await fleet.join(name)
    for each in (kept, ended):
        async with wire_agent(fleet.creds(each)) as raw:
            # The broker knows this id no more than that of a grant which expired long ago.
            reply = await raw.send(raw.negotiation(served.provider.name, request, renews="0" * 32))
        caller = Caller(http, served, each, await each.accept(reply["token"]))
        holding = send("hold", params={"configuration": {"returnImmediately": True}})
        tasks.append((await caller.result(holding))["task"]["id"])
    await end_instance(fleet.control, ended.address, "stolen")
    await eventually(lambda: tasks[1] in served.upstream.echo.cancelled)
    assert tasks[0] not in served.upstream.echo.cancelled


async def test_a_reused_name_has_a_conversation_and_tasks_of_its_own(stack, served, later):
    (name,), contexts, tasks = await stack.enrol("planner"), [], []
    for commands in ((), ("remove", "enroll")):
        for command in commands:
            await asyncio.to_thread(stack.command, command, name)
        caller = await served.caller(agent=await later.enter_async_context(stack.connect(name)))
        for task in tasks:
            assert await caller.refusal(rpc("GetTask", id=task)) == (200, -32001, "unknown_task")
        task = (await caller.result(send("hello", contextId="default")))["task"]
        contexts.append(served.last_params["message"]["contextId"])
        tasks.append(task["id"])
        assert task["contextId"] == "default"
        assert [e["id"] for e in (await caller.result(rpc("ListTasks")))["tasks"]] == tasks[-1:]
    assert contexts[0] != contexts[1]
