"""A server's process is the same to it, and to the gateway, on either event loop."""

import asyncio
import os
from types import SimpleNamespace

import pytest
import uvloop

from capneg._gateway.mcp.child_link import ChildLink
from capneg_schemas.errors import Unavailable
from tests.support.waiting import PATIENCE


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_it_gets_real_pipes_and_no_other_descriptor_and_its_end_is_noticed(run):
    async def talk(script):
        heard = asyncio.Queue()
        inbox = SimpleNamespace(received=lambda m, _: heard.put_nowait(m), ended=heard.put_nowait)
        link = await ChildLink.start(["sh", "-c", script], inbox)
        async with asyncio.timeout(PATIENCE):
            await link.send(large)
            assert await heard.get() == large
            assert str(await heard.get()) == "the server has ended"
            with pytest.raises(Unavailable, match="stopped reading"):
                await link.send(large)
        await link.close()
        with pytest.raises(ChildProcessError):
            os.waitpid(link._child.pid, os.WNOHANG)

    large = {"jsonrpc": "2.0", "method": "x" * 300_000}
    with open(os.devnull) as other:  # noqa: PTH123
        os.set_inheritable(other.fileno(), True)
        run(talk(f"test ! -e /dev/fd/{other.fileno()} && head -n 1 /dev/stdin > /dev/stdout"))
