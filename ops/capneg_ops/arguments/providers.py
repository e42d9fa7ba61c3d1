"""The arguments of `capneg describe`, and of every command that reads a provider."""

import argparse

from capneg_ops.arguments.shared import Add, json_flag, secret_key_flags


def add_commands(add: Add) -> None:
    command = add("describe", "show the descriptor for a file or a live server", "describe:run")
    command.usage = "%(prog)s [options] FILE|URL\n       %(prog)s [options] --mcp -- COMMAND..."
    command.add_argument(
        "target",
        metavar="FILE|URL|COMMAND",
        nargs="+",
        help="a descriptor, an A2A card, MCP replies or a manifest; or a server to ask",
    )
    provider_flags(command)
    json_flag(command)
    live = command.add_argument_group("to ask a live server")
    live.add_argument(
        "--mcp", action="store_true", help="start COMMAND as an MCP server, or take URL for one"
    )
    live.add_argument(
        "--header",
        metavar="'NAME: VALUE'",
        action="append",
        default=[],
        help="sent to the URL's origin alone; repeatable [CAPNEG_HEADERS, one to a line]",
    )
    live.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=20.0,
        help="how long to wait for each reply; default: 20",
    )


def provider_flags(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("to name and verify the provider")
    group.add_argument("--agent", metavar="NAME", help="its name; default: derived from its own")
    group.add_argument(
        "--keys",
        metavar="FILE",
        action="append",
        help="a JWKS, JWK or PEM public key that must have signed the A2A card; repeatable",
    )
    secret_key_flags(command)
