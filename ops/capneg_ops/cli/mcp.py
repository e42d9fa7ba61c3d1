"""`capneg mcp`: enforce grants in front of an MCP server."""

from __future__ import annotations

import argparse
import contextlib
import json
import shlex
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Final

import capneg
from capneg._messages import printable
from capneg_ops.cli._flags import (
    AddCommand,
    address_type,
    commands_of,
    count_type,
    json_flag,
    label_flag,
    read_labels,
    seconds_type,
)
from capneg_ops.cli._protect import protect_flags, run_protect
from capneg_ops.cli._serving import (
    connect_agent,
    headers_flag,
    identity_flags,
    observe_flag,
    open_listener,
    serve_until_drained,
    serving_flags,
    start_gateway_logging,
    upstream_headers,
)
from capneg_ops.output import Exit, describe_decision, print_json
from capneg_ops.process import run_async, run_until_stopped, start_logging, until_stopped
from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg._gateway import Listener, RevisionLeases, ServerSettings, StdioEndpoint
    from capneg._readers import ServerDescription
    from capneg._upstream import McpUpstream
    from capneg_schemas.decision import Decision


_SCRIPTS: Final = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")


def add_commands(add: AddCommand) -> None:
    add = commands_of(add("mcp", "enforce grants in front of an MCP server"))
    protect_flags(add("protect", "put a client's servers behind `wrap`", run_protect))
    _wrap_flags(add("wrap", "stand between a client and a server, with no broker", run_wrap))
    _serve_flags(add("serve", "advertise a server, and serve it to those with a grant", run_serve))
    _connect_flags(add("connect", "stand in for a remote server, and hold its grant", run_connect))
    _map_flags(add("map", "draft a map of which arguments of a server's tools are paths", run_map))
    _approve_flags(add("approve", "show or approve a wrapped server's changed tools", run_approve))


def _wrap_flags(command: ArgumentParser) -> None:
    command.usage = "%(prog)s --request FILE [options] (-- COMMAND... | --upstream URL)"
    _upstream_flags(command)
    headers_flag(command)
    command.add_argument(
        "--env-file", metavar="FILE", type=_located, help="NAME=VALUE lines for the server"
    )
    _request_flag(command, Path)
    command.add_argument(
        "--policy", metavar="FILE", type=Path, help="without one, the request alone restricts"
    )
    observe_flag(command)
    command.add_argument("--log", metavar="FILE", type=Path, help="append decisions and calls here")
    command.add_argument(
        "--approvals", metavar="FILE", type=Path, help="where approved tool definitions are kept"
    )
    server = _server_flags(command)
    server.add_argument("--agent", metavar="NAME", help="its name; needed if a rule matches on it")
    for side in ("requester", "provider"):
        label_flag(
            command, f"--{side}-label", f"a label of the {side}, for rules that match on one"
        )


def run_wrap(arguments: Namespace) -> Exit:
    start_gateway_logging(arguments)
    try:
        run_until_stopped(wrap(arguments))
    except capneg.Rejected:
        return Exit.REFUSED
    return Exit.SUCCESS


async def wrap(arguments: Namespace, client: StdioEndpoint | None = None) -> None:
    from capneg._gateway import ApprovalFile, LocalBroker, LocalLog, WrapGateway, standard_endpoint
    from capneg._paths import registered
    from capneg_schemas.documents import agent_name

    arguments.headers_file = arguments.headers_file and _located(arguments.headers_file)
    if arguments.env_file:
        from capneg_ops.protect.secrets import load_variables

        load_variables(arguments.env_file)
    client, upstream = client or standard_endpoint(), _upstream(arguments)
    # A URL's name lacks its secrets, so that a new key does not reset the approvals.
    words = arguments.command or [upstream.origin.source]
    path = arguments.approvals
    approvals = ApprovalFile(path) if path else ApprovalFile.for_command(words)
    name = arguments.agent and agent_name(arguments.agent, "--agent")
    own = arguments.request, arguments.policy, arguments.log, approvals.path
    secret = arguments.headers_file, arguments.env_file
    server_settings = _server_settings(arguments, name, own, secret)
    labels = (
        read_labels(arguments.requester_label, "--requester-label"),
        read_labels(arguments.provider_label, "--provider-label"),
    )
    broker = LocalBroker(
        arguments.request,
        arguments.policy,
        approvals,
        is_named=bool(server_settings.agent),
        labels=labels,
    )
    journal = LocalLog(arguments.log)
    front = WrapGateway(
        client,
        upstream,
        broker,
        server_settings,
        journal,
        _report_decision,
        observe=arguments.observe,
    )
    with registered(server_settings.protected.own):
        async with contextlib.aclosing(upstream), front:
            await client.talk_to(front)


def _serve_flags(command: ArgumentParser) -> None:
    command.usage = "%(prog)s --creds FILE [options] (-- COMMAND... | --upstream URL)"
    _upstream_flags(command)
    serving_flags(command)
    command.add_argument(
        "--max-sessions",
        metavar="N",
        type=count_type(4096),
        default=32,
        help="per caller; default: 32",
    )
    _server_flags(command).add_argument(
        "--refresh",
        metavar="SECONDS",
        type=seconds_type,
        default=60.0,
        help="how often to look for changed tools; default: 60",
    )


def run_serve(arguments: Namespace) -> Exit:
    import uvloop

    async def serve() -> None:
        async with served(arguments) as (url, agent, listener):
            print(url)
            await serve_until_drained(agent, listener, arguments.drain)

    start_gateway_logging(arguments)
    uvloop.run(until_stopped(serve()))
    return Exit.SUCCESS


@contextlib.asynccontextmanager
async def served(arguments: Namespace) -> AsyncIterator[tuple[str, capneg.Agent, Listener]]:
    from capneg._gateway import serve_mcp
    from capneg._paths import registered

    upstream, agent = _upstream(arguments), connect_agent(arguments)
    own = arguments.creds, arguments.key, arguments.token_file
    secret = *own, arguments.tls_key, arguments.headers_file
    server_settings = _server_settings(arguments, agent.name, [arguments.tls_cert], secret)
    listener = open_listener(arguments)
    settings = {key: getattr(arguments, key) for key in ("observe", "refresh", "max_sessions")}
    with registered(server_settings.protected.own):
        async with (
            contextlib.aclosing(upstream),
            agent,
            serve_mcp(agent, listener, upstream, server_settings, **settings) as url,
        ):
            yield url, agent, listener


def _connect_flags(command: ArgumentParser) -> None:
    command.add_argument("provider", metavar="PROVIDER", help="the agent that serves it")
    identity_flags(command)
    _request_flag(command, str)
    command.add_argument(
        "--listen",
        metavar="HOST:PORT",
        type=address_type,
        nargs="?",
        const="127.0.0.1:0",
        help="serve HTTP on loopback, in place of standard input and output",
    )
    command.add_argument(
        "--observe", action="store_true", help="has no effect: the provider's gateway decides"
    )


def run_connect(arguments: Namespace) -> Exit:
    import asyncio
    import logging

    start_logging()
    if arguments.observe:
        logging.getLogger("capneg").warning(
            "--observe HAS NO EFFECT here: connect blocks nothing, and the provider's gateway "
            "goes on enforcing. Give it to `capneg mcp serve`."
        )
    if arguments.request == "-" and not arguments.listen:
        raise InvalidInput("standard input carries MCP, so name a file", code="usage")

    async def listen() -> None:
        async with listening(arguments) as url:
            print(url)
            await asyncio.Event().wait()

    run_until_stopped(listen() if arguments.listen else connect(arguments))
    return Exit.SUCCESS


async def connect(arguments: Namespace, client: StdioEndpoint | None = None) -> None:
    from capneg._gateway import ConnectGateway, standard_endpoint

    client = client or standard_endpoint()
    async with _leases(arguments) as leases, ConnectGateway(client, leases) as front:
        await client.talk_to(front)


@contextlib.asynccontextmanager
async def listening(arguments: Namespace) -> AsyncIterator[str]:
    from capneg._gateway import LocalListener, listen_mcp

    listener = LocalListener(arguments.listen)
    async with _leases(arguments) as leases, listen_mcp(listener, leases) as url:
        yield url


@contextlib.asynccontextmanager
async def _leases(arguments: Namespace) -> AsyncIterator[RevisionLeases]:
    from capneg._gateway import RevisionLeases, check_fit, read_request
    from capneg._paths import Protected, registered

    agent = connect_agent(arguments)
    request = read_request(arguments.request, agent.name)
    secret = filter(None, (arguments.creds, arguments.key, arguments.token_file))
    leases = RevisionLeases(agent, arguments.provider, request, _report_decision)
    with registered(Protected([arguments.request], secret, None).own):
        async with agent, leases:
            await check_fit(leases, arguments.request)
            yield leases


def _map_flags(command: ArgumentParser) -> None:
    command.usage = "%(prog)s [options] (-- COMMAND... | --upstream URL)"
    _upstream_flags(command)
    headers_flag(command)
    _timeout_flag(command)
    command.set_defaults(same_machine=None)


def run_map(arguments: Namespace) -> Exit:
    from capneg._paths import draft_map, schemas_of, shipped_map

    server = run_async(_survey(arguments))
    schemas = {tool: forms[0] for tool, forms in schemas_of([server.tools]).items()}
    print(draft_map(schemas, shipped_map(server.info.get("name"), schemas)), end="")
    return Exit.SUCCESS


async def _survey(arguments: Namespace) -> ServerDescription:
    from capneg._gateway import CLIENT_FEATURES

    async with contextlib.aclosing(_upstream(arguments)) as upstream:
        return await upstream.survey(lambda probe: probe.run(briefly=True), CLIENT_FEATURES)


def _approve_flags(command: ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", type=Path, help="the approvals that `wrap` named")
    command.add_argument("tools", metavar="TOOL", nargs="*", help="with none, show what waits")
    command.add_argument("--digest", help="approve only if the definition is still this one")
    json_flag(command)


def run_approve(arguments: Namespace) -> Exit:
    from capneg._gateway import ApprovalFile

    approvals = ApprovalFile(arguments.file)
    if arguments.digest and len(arguments.tools) != 1:
        raise InvalidInput("goes with exactly one TOOL", field="--digest", code="usage")
    if arguments.tools:
        approvals.approve(arguments.tools, arguments.digest)
        if arguments.json:
            print_json({"approved": arguments.tools})
        else:
            print(f"approved {printable(', '.join(arguments.tools))}, from the next decision on")
        return Exit.SUCCESS
    waiting = [
        {"tool": tool, "digest": entry.digest, "definition": json.loads(entry.definition)}
        for tool, entry in approvals.waiting().items()
    ]
    if arguments.json:
        print_json(waiting)
        return Exit.SUCCESS
    for entry in waiting:
        words = [f"--digest={entry['digest']}", "--", str(arguments.file), entry["tool"]]
        print_json(entry["definition"])
        print(printable(f"to approve it: capneg mcp approve {shlex.join(words)}"))
    if not waiting:
        print("nothing waits for approval")
    return Exit.SUCCESS


def _upstream_flags(command: ArgumentParser) -> None:
    command.add_argument("command", metavar="COMMAND", nargs="*", help="starts the server")
    command.add_argument("--upstream", metavar="URL", help="a server that is running")


def _upstream(arguments: Namespace) -> McpUpstream:
    from capneg._upstream import CommandUpstream, HttpUpstream

    if bool(arguments.command) == bool(arguments.upstream):
        raise InvalidInput("give either -- COMMAND or --upstream URL", code="usage")
    timeout, is_local = arguments.timeout, arguments.same_machine
    if arguments.upstream:
        headers = upstream_headers(path=arguments.headers_file)
        return HttpUpstream(arguments.upstream, headers, timeout, is_local=is_local)
    if arguments.headers_file:
        raise InvalidInput("goes only with --upstream", field="--headers-file", code="usage")
    return CommandUpstream(arguments.command, timeout, is_local=is_local)


def _request_flag(command: ArgumentParser, kind: type) -> None:
    def file(name: str) -> object:
        return kind(_located(name))

    command.add_argument("--request", metavar="FILE", type=file, required=True, help="what to ask")


def _located(name: str) -> str:
    from capneg._readers import locate

    return locate(name)


def _server_flags(command: ArgumentParser) -> argparse._ArgumentGroup:
    group = command.add_argument_group("about the server")
    group.add_argument("--overlay", metavar="FILE", help="a descriptor that offers less of it")
    group.add_argument(
        "--paths", metavar="FILE", type=_located, help="which arguments of its tools are paths"
    )
    group.add_argument(
        "--no-files", action="store_true", help="declare that it touches no files, and needs no map"
    )
    group.add_argument(
        "--same-machine",
        action=argparse.BooleanOptionalAction,
        help="whether it sees this machine's files; default: yes for a command or a loopback URL",
    )
    _timeout_flag(group)
    return group


def _timeout_flag(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=seconds_type,
        default=60.0,
        help="how long it may take to start or to list its tools; default: 60",
    )


def _server_settings(
    arguments: Namespace,
    name: str | None,
    own: Iterable[str | Path | None] = (),
    secret: Iterable[str | Path | None] = (),
) -> ServerSettings:
    """How the server is offered. No call may write `own`, or read or write `secret`."""
    from capneg._gateway import ServerSettings, read_overlay
    from capneg._paths import PathMap, Protected, read_path_map

    own = (*own, arguments.overlay, arguments.paths, *_programs(arguments.command))
    return ServerSettings(
        Protected(filter(None, own), filter(None, secret), str(Path.cwd())),
        name,
        read_overlay(arguments.overlay) if arguments.overlay else {},
        read_path_map(arguments.paths) if arguments.paths else PathMap(),
        arguments.paths,
        arguments.no_files,
        arguments.overlay,
    )


def _programs(words: list[str]) -> Iterator[str | None]:
    """The server's own code, as far as its command shows it. It is run anew for each session."""
    yield from map(shutil.which, words[:1])
    yield from (word for word in words if word.endswith(_SCRIPTS) and Path(word).is_file())


def _report_decision(pair: str, decision: Decision) -> None:
    """On standard error, since standard output carries MCP."""
    print(f"capneg: {pair}:", "\n".join(describe_decision(decision)), file=sys.stderr)
