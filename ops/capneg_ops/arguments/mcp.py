"""The arguments of `capneg mcp`."""

import argparse
from pathlib import Path

from capneg_ops.arguments import gateways
from capneg_ops.arguments.shared import Add, commands_of, count, json_flag, seconds


def add_commands(add: Add) -> None:
    add = commands_of(add("mcp", "enforce grants in front of an MCP server"))
    _wrap(add("wrap", "stand between a client and a stdio server, with no broker", "mcp_wrap:run"))
    _serve(add("serve", "advertise a server, and serve it to those with a grant", "mcp_serve:run"))
    _connect(add("connect", "be a stdio server for one that is served", "mcp_connect:run"))
    _map(add("map", "draft a map of which arguments of a server's tools are paths", "mcp_map:run"))
    _approve(add("approve", "show or approve a wrapped server's changed tools", "mcp_approve:run"))


def _wrap(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s --request FILE [--policy FILE] [options] -- COMMAND..."
    command.add_argument("command", metavar="COMMAND", nargs="+", help="starts the server")
    _request_flag(command, Path)
    command.add_argument(
        "--policy", metavar="FILE", type=Path, help="without one, the request alone restricts"
    )
    gateways.observe_flag(command)
    command.add_argument("--log", metavar="FILE", type=Path, help="append decisions and calls here")
    command.add_argument(
        "--approvals", metavar="FILE", type=Path, help="where approved tool definitions are kept"
    )
    server = _server_flags(command)
    server.add_argument("--agent", metavar="NAME", help="its name; needed if a rule matches on it")


def _serve(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s --creds FILE [options] (-- COMMAND... | --upstream URL)"
    _upstream_flags(command)
    gateways.serving_flags(command)
    command.add_argument(
        "--max-sessions", metavar="N", type=count(4096), default=32, help="per caller; default: 32"
    )
    _server_flags(command).add_argument(
        "--refresh",
        metavar="SECONDS",
        type=seconds,
        default=60.0,
        help="how often to look for changed tools; default: 60",
    )


def _connect(command: argparse.ArgumentParser) -> None:
    command.add_argument("provider", metavar="PROVIDER", help="the agent that serves it")
    gateways.identity_flags(command)
    _request_flag(command, str)
    command.add_argument(
        "--observe", action="store_true", help="has no effect: the provider's gateway decides"
    )


def _map(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s [options] (-- COMMAND... | --upstream URL)"
    _upstream_flags(command)
    gateways.headers_flag(command)
    _timeout_flag(command)
    command.set_defaults(same_machine=None)


def _approve(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", type=Path, help="the approvals that `wrap` named")
    command.add_argument("tools", metavar="TOOL", nargs="*", help="with none, show what waits")
    command.add_argument("--digest", help="approve only if the definition is still this one")
    json_flag(command)


def _upstream_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("command", metavar="COMMAND", nargs="*", help="starts the server")
    command.add_argument("--upstream", metavar="URL", help="a server that is running")


def _request_flag(command: argparse.ArgumentParser, kind: type) -> None:
    command.add_argument("--request", metavar="FILE", type=kind, required=True, help="what to ask")


def _server_flags(command: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = command.add_argument_group("about the server")
    group.add_argument("--overlay", metavar="FILE", help="a descriptor that offers less of it")
    group.add_argument("--paths", metavar="FILE", help="which arguments of its tools are paths")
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
        type=seconds,
        default=60.0,
        help="how long it may take to start or to list its tools; default: 60",
    )
