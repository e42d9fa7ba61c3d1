"""The official client and a stateful server, through the real commands, while replicas change."""

import asyncio
import contextlib
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from capneg._client import withdraw
from capneg._gateway.mcp import leases
from capneg._tasks import end
from capneg._upstream import HttpClient
from capneg_ops.cli import mcp as commands
from tests.gateway.fronts import ALL_TOOLS, connected, denial, parsed, written
from tests.gateway.scripted_mcp import STATELESS
from tests.gateway.test_real_servers import official
from tests.gateway.test_wrap_items import TASKS, WITH_TASKS
from tests.support.processes import CAPNEG, background
from tests.support.waiting import PATIENCE, eventually, until

SERVER = Path(__file__).with_name("counting_mcp.py")
MODES = pytest.mark.parametrize("mode", ["legacy", "auto"])


@contextlib.asynccontextmanager
async def replica(stack, provider, folder, ending, url=None):
    log = folder / f"serve{ending}log"
    flags = "--creds", stack.creds(provider), "--no-files", "--drain", 100
    server = ("--upstream", url) if url else ("--", sys.executable, SERVER, ending)
    command = CAPNEG, "mcp", "serve", *flags, *server
    with background(command, log) as process:
        await until(lambda: asyncio.to_thread(lambda: "/mcp\n" in log.read_text()), 120)
        yield process
    assert "Traceback" not in log.read_text()


def connecting(stack, holder, provider, folder, mode, ttl):
    asked = written(folder, ALL_TOOLS | {"ttl": ttl})
    words = "connect", provider, "--creds", stack.creds(holder), "--request", asked
    return official(words, mode=mode)


async def count(client):
    reply = await client.call_tool("count")
    assert not reply.is_error, reply.content
    return reply.structured_content["result"]


@pytest.fixture(params=["process", "upstream"])
def upstream(request):
    """The URL of a server whose count is outside its sessions, or None."""
    if request.param == "process":
        yield None
        return
    with socket.create_server(("127.0.0.1", 0)) as bound:
        command = [sys.executable, SERVER, ".", str(bound.fileno())]
        with subprocess.Popen(command, pass_fds=[bound.fileno()]) as server:
            yield f"http://127.0.0.1:{bound.getsockname()[1]}/mcp"
            server.kill()


@MODES
async def test_a_stream_and_a_stateful_server_run_through_ten_renewals_and_a_deploy(
    stack, tmp_path, mode, upstream
):
    async def heard(progress, *_):
        ticks.append(progress)

    async def count_through(renewals):
        async def has_renewed():
            counted.append(await count(client))
            return len(await stack.records(holder)) >= wanted

        wanted = len(await stack.records(holder)) + renewals
        await until(has_renewed, 120)

    provider, holder = await stack.enrol("tools", "planner")
    ticks, counted, stop = [], [], tmp_path / "stop"
    async with (
        replica(stack, provider, tmp_path, "", upstream) as old,
        connecting(stack, holder, provider, tmp_path, mode, 4) as client,
    ):
        stream = asyncio.create_task(
            client.call_tool("tick", {"until": str(stop)}, progress_callback=heard)
        )
        await count_through(8)
        async with replica(stack, provider, tmp_path, ".", upstream):
            await count_through(3)
            assert counted == list(range(1, len(counted) + 1))
            old.terminate()
            await count_through(3)
            assert (old.poll(), stream.done()) == (None, False)
            stop.touch()
            sent = (await stream).structured_content["result"]
            assert ticks == list(range(1, sent + 1))
            await eventually(lambda: old.poll() == 0)
            await count_through(1)
            listed = await client.list_tools()
            assert [tool.description[-1] for tool in listed.tools] == [".", "."]
    if upstream:
        assert counted == list(range(1, len(counted) + 1))
    else:
        # The old replica's process ends with it, and the count starts again just once.
        assert counted.count(1) == 2


@MODES
async def test_a_client_follows_a_provider_that_is_killed_and_comes_back_elsewhere(
    stack, tmp_path, mode
):
    provider, holder = await stack.enrol("tools", "planner")
    async with (
        replica(stack, provider, tmp_path, "") as old,
        connecting(stack, holder, provider, tmp_path, mode, "15m") as client,
    ):
        assert await count(client) == 1
        old.kill()
        async with replica(stack, provider, tmp_path, "."):
            assert await count(client) == 1


@pytest.mark.parametrize("revision", ["2025-11-25", STATELESS])
@pytest.mark.parametrize("is_fetched", [True, False], ids=["fetched", "left"])
async def test_a_task_stays_with_its_draining_replica(stack, script, planner, revision, is_fetched):
    async def renewals(number):
        async def are_over():
            return len(await stack.records(planner.name)) >= wanted

        wanted = len(await stack.records(planner.name)) + number
        await until(are_over)

    def answered_by(reply):
        return reply["result"].get("by")

    (provider,) = await stack.enrol("tools")
    script.set(capabilities=WITH_TASKS)
    arguments = parsed("serve", "--creds", stack.creds(provider), "--", *script.command)
    asked = {"want": {"tools": ["*"], "features": ["tasks", TASKS]}, "ttl": 3}
    task = {"taskId": "t", "status": "working"}
    began = task | {"resultType": "task"} if revision == STATELESS else {"task": task}
    marked = {"results": {"tools/call": {"by": "old"}, "tasks/get": task | {"by": "old"}}}
    clients = []

    def http_client(url):
        clients.append(client := HttpClient(url))
        client.aclose = mock.AsyncMock(wraps=client.aclose)
        return client

    async with contextlib.AsyncExitStack() as stack_of_old, contextlib.AsyncExitStack() as rest:
        rest.enter_context(mock.patch.object(leases, "HttpClient", http_client))
        _, agent, listener = await stack_of_old.enter_async_context(commands.served(arguments))
        client = await rest.enter_async_context(
            connected(stack, planner.name, provider, script.folder, asked)
        )
        await client.greet(revision)
        await client.call("read", result=began)
        await client.call("read", set=marked)
        await rest.enter_async_context(commands.served(arguments))
        await withdraw(agent)
        draining = asyncio.create_task(listener.drain(600))
        await renewals(3)
        assert answered_by(await client.call("read")) == "old"
        listener.new_calls_until = 0
        assert answered_by(await client.call("read")) is None
        await renewals(2)
        assert answered_by(await client.ask("tasks/get", taskId="t")) == "old"
        assert (draining.done(), clients[0].aclose.called) == (False, False)
        if is_fetched:
            done = (
                task | {"status": "completed"} | ({"result": {}} if revision == STATELESS else {})
            )
            script.set(on={"tasks/get": {"set": {"results": {"tasks/get": done}}}})
            polled = [await client.ask("tasks/get", taskId="t") for _ in range(2)]
            assert [each["result"]["status"] for each in polled] == ["working", "completed"]
            if revision != STATELESS:
                assert listener.has_tasks()
                await client.ask("tasks/result", taskId="t")
            await asyncio.wait_for(draining, PATIENCE)
        await end(draining)
        await stack_of_old.aclose()
        assert denial(await client.ask("tasks/get", taskId="t")) == "unknown_task"
        await eventually(lambda: clients[0].aclose.called)
    assert len(script.received("tasks/cancel")) == (not is_fetched)
