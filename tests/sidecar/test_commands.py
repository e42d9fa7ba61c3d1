"""`capneg call` and `capneg sidecar`, as a shell runs them."""

import asyncio
import json
import os
import re
import signal
import subprocess
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest

import capneg
from tests.sidecar.support import client_of
from tests.support.commands import command
from tests.support.manual import example
from tests.support.processes import CAPNEG, background, cli, environment
from tests.support.waiting import PATIENCE, eventually, take, until

pytestmark = pytest.mark.environment


async def echo(
    text: str = "",
    count: int | None = None,
    flag: bool = False,
    tags: tuple[str, ...] = (),
    level: Literal[1, 2] = 1,
    price: Decimal = Decimal(0),
    anything=None,
):
    return [text, count, flag, tags, level, price, anything]


async def read_file(path: Annotated[str, capneg.READ]) -> str:
    return Path(path).read_text()


async def lines():
    yield "a\nb"
    yield {"c": 1}


@pytest.fixture
async def shop(join):
    agent = await join("coder")
    await agent.serve([echo, read_file, lines])
    return agent


@pytest.fixture
def call(stack, planner, shop):
    async def run(*words, how=None, **options):
        how = how or ("--creds", stack.creds(planner.name))
        return await asyncio.to_thread(cli, "call", shop.name, *words, *how, **options)

    return run


async def test_call_types_each_value_by_the_schema(call):
    words = ["text=007", "count=7", "flag=true", 'tags=["a"]', "level=2", "price=1.10"]
    printed = await call("echo", *words, "anything=true")
    assert json.loads(printed.stdout) == ["007", 7, True, ["a"], 2, "1.10", "true"]
    printed = await call("echo", "--arguments", "-", "anything:=[1]", input='{"text": "a=b"}')
    assert json.loads(printed.stdout) == ["a=b", None, False, [], 1, "0", [1]]
    for cause, words in {
        "takes integer": ["count=seven"],
        "given twice": ["text=a", "--arguments", '{"text": "b"}'],
        "duplicate key": ["--arguments", '{"text": "a", "text": "b"}'],
        "--arguments": ['{"text": "a=b"}'],
        "unrecognized arguments: --nope": ["--nope"],
        "do not fit": ["text:=5"],
    }.items():
        assert cause in (await call("echo", *words, code=2)).stderr


async def test_call_asks_for_no_more_than_it_uses(stack, planner, shop, call, tmp_path):
    (file := tmp_path / "a [1].txt").write_text("hello")
    assert (await call("read_file", f"path={file}")).stdout == '"hello"\n'
    agreed = (await stack.records(planner.name))[-1].decision
    assert agreed.agreed.tools == ("read_file",)
    assert not agreed.allows(read=tmp_path / "b")
    assert not agreed.allows(write=file)
    refused = await call("missing", "--json", code=1)
    assert json.loads(refused.stdout)["error"]["code"] == "not_offered"


async def test_call_takes_a_request_or_a_token(stack, planner, shop, call):
    request = {"require": {"tools": ["lines"]}}
    in_folder = ("--dir", stack.folder)
    streamed = await call("lines", "--request", "-", input=json.dumps(request))
    assert streamed.stdout == '"a\\nb"\n{"c": 1}\n'
    grant = await planner.negotiate(shop.name, request)
    with_token = {"input": f"{grant.token}\n", "how": in_folder}
    assert (await call("lines", "--token", "-", **with_token)).stdout == streamed.stdout
    assert "does not cover" in (await call("echo", "--token", "-", **with_token, code=1)).stderr
    assert "--agent" in (await call("lines", how=in_folder, code=2)).stderr


@pytest.mark.parametrize("code", [130, 141])
async def test_a_signal_or_a_closed_pipe_cancels_a_stream(stack, planner, join, code):
    coder, ended = await join("coder"), asyncio.Event()

    async def endless():
        try:
            while True:
                yield "more"
        finally:
            ended.set()

    await coder.serve([endless])
    words = ["call", coder.name, "endless", "--creds", stack.creds(planner.name)]
    with subprocess.Popen([CAPNEG, *words], stdout=subprocess.PIPE, env=environment()) as process:
        assert await asyncio.to_thread(process.stdout.readline) == b'"more"\n'
        if code == 130:
            process.terminate()
            await asyncio.to_thread(process.stdout.read)
        process.stdout.close()
        assert await asyncio.to_thread(process.wait, PATIENCE) == code
    await asyncio.wait_for(ended.wait(), PATIENCE)


async def started(log):
    return (await eventually(lambda: re.match(r"http.*\n", log.read_text())))[0].strip()


async def test_sigterm_lets_a_taken_call_finish_and_tells_every_client(stack, planner, tmp_path):
    (name,) = await stack.enrol("coder")
    assert (
        "loopback"
        in command("sidecar", "--creds", stack.creds(name), "--listen", "0.0.0.0:0", code=2).stderr
    )
    with background([CAPNEG, "sidecar", "--creds", stack.creds(name)], tmp_path / "log") as process:
        url = await started(tmp_path / "log")
        async with client_of(url) as coder, coder.stream("events") as events:
            await coder.post("serve", tools=[{"name": "work", "input_schema": {"type": "object"}}])
            grant = await planner.negotiate(name, {"require": {"tools": ["work"]}})
            await take(events, 1)
            calling = asyncio.create_task(grant.call("work"))
            call = (await coder.post("take"))["call"]
            polling = asyncio.create_task(coder.post("take", 503))
            process.terminate()

            async def is_withdrawn():
                found = await planner.find({"require": {"tools": ["work"]}})
                return name not in [match.provider for match in found]

            await until(is_withdrawn)
            await coder.post("reply", call=call["id"], result="done")
            assert await calling == "done"
            assert (await polling)["code"] == "closed"
            assert [each async for each in events][-1]["error"]["code"] == "closed"
        assert await asyncio.to_thread(process.wait, PATIENCE) == 0
    assert (tmp_path / "log").read_text() == f"{url}\n"


async def test_the_manuals_shell_scripts_provide_and_call(stack, tmp_path):
    calling, providing = (example("docs/agents.md", route) for route in ("v1/call", "v1/serve"))
    coder, planner = await stack.enrol("coder", "planner")
    sidecars = {
        name: [CAPNEG, "sidecar", "--creds", stack.creds(name)] for name in (coder, planner)
    }

    async def shell(script, name):
        script = script.replace('"shop"', f'"{coder}"')
        variables = environment({"URL": await started(tmp_path / name), "no_proxy": "*"})
        options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        return subprocess.Popen(["sh", "-ec", script], env=variables, **options)

    with (
        background(sidecars[coder], tmp_path / coder),
        background(sidecars[planner], tmp_path / planner),
        await shell(providing, coder) as provider,
    ):
        try:
            assert provider.stdout.read(2) == "{}"
            printed, _ = (await shell(calling, planner)).communicate(timeout=PATIENCE)
        finally:
            os.killpg(provider.pid, signal.SIGTERM)
    assert json.loads(printed) == {"result": "refunded 20"}
