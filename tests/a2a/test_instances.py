"""A gateway that is an instance, in front of instances."""

import pytest

from tests.a2a.agent import SdkAgent
from tests.a2a.callers import rpc, send
from tests.a2a.conftest import Served
from tests.support.instances import fleet_of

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
    sibling, again = await served.caller(agent=b), await served.caller()
    assert await sibling.refusal(rpc("GetTask", id=task)) == (200, -32001, "unknown_task")
    assert (await sibling.result(rpc("ListTasks")))["tasks"] == []
    assert [each["id"] for each in (await again.result(rpc("ListTasks")))["tasks"]] == [task]
