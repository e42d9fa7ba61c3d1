"""The official client and a stateful server, through the real commands, while replicas change."""

import asyncio
import contextlib
import sys
from pathlib import Path

import pytest

from tests.gateway.fronts import ALL_TOOLS, written
from tests.gateway.test_real_servers import official
from tests.support.processes import CAPNEG, background
from tests.support.waiting import eventually, until

SERVER = Path(__file__).with_name("counting_mcp.py")
MODES = pytest.mark.parametrize("mode", ["legacy", "auto"])


@contextlib.asynccontextmanager
async def replica(stack, provider, folder, ending):
    log = folder / f"serve{ending}log"
    flags = "--creds", stack.creds(provider), "--no-files", "--drain", 600
    command = CAPNEG, "mcp", "serve", *flags, "--", sys.executable, SERVER, ending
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


@MODES
async def test_a_stream_and_a_stateful_server_run_through_ten_renewals_and_a_deploy(
    stack, tmp_path, mode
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
        replica(stack, provider, tmp_path, "") as old,
        connecting(stack, holder, provider, tmp_path, mode, 4) as client,
    ):
        stream = asyncio.create_task(
            client.call_tool("tick", {"until": str(stop)}, progress_callback=heard)
        )
        await count_through(8)
        async with replica(stack, provider, tmp_path, "."):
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
