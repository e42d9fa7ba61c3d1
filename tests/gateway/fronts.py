"""The MCP commands, run in this process, and a client that can break the protocol's rules."""

import asyncio
import contextlib
import itertools
import json

from capneg._gateway import StdioEndpoint
from capneg_ops.cli import build_parser
from capneg_ops.cli import mcp as commands
from tests.gateway.scripted_mcp import STATELESS
from tests.support.waiting import PATIENCE

META = "io.modelcontextprotocol/"
ALL_TOOLS = {"want": {"tools": ["*"]}}
_serial = itertools.count()


def written(folder, document):
    path = folder / f"document-{next(_serial)}.json"
    path.write_text(json.dumps(document))
    return path


def parsed(*words):
    return build_parser("mcp").parse_args(["mcp", *map(str, words)])


def stateless(capabilities=None):
    meta = {f"{META}protocolVersion": STATELESS, f"{META}clientCapabilities": capabilities or {}}
    return {"_meta": meta}


def denial(reply):
    """The code of capneg's refusal, in either form. None if there is none."""
    if "error" in reply:
        return reply["error"].get("data", {}).get("capneg")
    return reply["result"].get("_meta", {}).get("capneg/denied")


class Talker:
    def __init__(self):
        self._lines = asyncio.Queue()
        self._news = asyncio.Event()
        self._ids = (f"id-{number}" for number in itertools.count())
        self.heard = []
        self.envelope = {}
        self.client = StdioEndpoint(self._read(), self._hear)
        self.task = None

    async def _read(self):
        while (line := await self._lines.get()) is not None:
            yield line

    def _hear(self, line):
        self.heard.append(json.loads(line))
        self._news.set()

    def write(self, text):
        self._lines.put_nowait(text and text.encode())

    def send(self, **message):
        self.write(json.dumps({"jsonrpc": "2.0"} | message))

    async def hear(self, **members):
        """The first message with those members, which is then forgotten."""
        async with asyncio.timeout(PATIENCE):
            while True:
                for message in self.heard:
                    if members.items() <= message.items():
                        self.heard.remove(message)
                        return message
                if self.task.done():
                    await self.task
                    raise AssertionError("the gateway has ended")
                self._news.clear()
                await self._news.wait()

    def start(self, method, **params):
        self.send(id=(number := next(self._ids)), method=method, params=self.envelope | params)
        return number

    async def ask(self, method, **params):
        return await self.hear(id=self.start(method, **params))

    async def call(self, tool, **arguments):
        return await self.ask("tools/call", name=tool, arguments=arguments)

    async def tools(self):
        return [tool["name"] for tool in (await self.ask("tools/list"))["result"]["tools"]]

    async def greet(self, revision="2025-11-25", **capabilities):
        if revision == STATELESS:
            self.envelope = stateless(capabilities)
            return await self.ask("server/discover")
        hello = {"capabilities": capabilities, "clientInfo": {"name": "test", "version": "1"}}
        reply = await self.ask("initialize", protocolVersion=revision, **hello)
        self.send(method="notifications/initialized")
        return reply

    @contextlib.asynccontextmanager
    async def running(self, command, arguments):
        self.task = asyncio.create_task(command(arguments, self.client))
        self.task.add_done_callback(lambda _: self._news.set())
        try:
            yield self
        finally:
            self.client.stop()
            await asyncio.wait_for(asyncio.wait([self.task]), PATIENCE)
        await self.task


def wrapped(script, request=ALL_TOOLS, policy=None, *flags):
    files = ["--request", written(script.folder, request)]
    if policy is not None:
        is_file = not isinstance(policy, dict)
        files += ["--policy", policy if is_file else written(script.folder, policy)]
    return Talker().running(commands.wrap, parsed("wrap", *files, *flags, "--", *script.command))


@contextlib.asynccontextmanager
async def served(stack, *words, replica_of=None):
    """Yields the provider's name and its URL."""
    (name,) = [replica_of] if replica_of else await stack.enrol("tools")
    arguments = parsed("serve", "--creds", stack.creds(name), *words)
    async with commands.served(arguments) as (url, *_):
        yield name, url


def connected(stack, holder, provider, folder, request=ALL_TOOLS):
    flags = ["--creds", stack.creds(holder), "--request", written(folder, request)]
    return Talker().running(commands.connect, parsed("connect", provider, *flags))


def listening(stack, holder, provider, folder, request=ALL_TOOLS):
    """Yields the URL of `connect --listen`."""
    flags = ["--creds", stack.creds(holder), "--request", written(folder, request)]
    return commands.listening(parsed("connect", provider, *flags, "--listen"))
