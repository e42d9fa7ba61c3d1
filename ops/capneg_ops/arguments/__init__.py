"""Every command's arguments. `run` names the function in `capneg_ops.commands` that does it."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from capneg_ops.arguments import (
    a2a,
    audit,
    bench,
    dashboard,
    hook,
    manifests,
    mcp,
    operating,
    policy,
    providers,
    servers,
)
from capneg_ops.arguments.shared import (
    address,
    commands_of,
    count,
    deployment,
    json_flag,
    operator_flags,
    setting,
)
from capneg_schemas.errors import InvalidInput


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InvalidInput(f"{message}\n{self.format_usage().strip()}", code="usage")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> NoReturn:
        from importlib.metadata import version

        print(f"capneg {version('capneg')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="capneg",
        description="Negotiate what one agent may do with another, as a signed grant.",
        epilog="Exit codes: 0 agreed or partial, 1 refused, 2 bad input, 3 unavailable.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    add = commands_of(parser)
    add("demo", "start a temporary stack, show real negotiations, and stop it", "demo:run")
    init = add("init", "write a starter descriptor, request and policy", "init:run")
    init.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: this one")
    _check(add("check", "show the decision for two documents, with no servers", "check:run"))
    _matrix(add("matrix", "show the outcome of each request with each provider", "matrix:run"))
    providers.add_commands(add)
    manifests.add_commands(add)
    mcp.add_commands(add)
    a2a.add_commands(add)
    hook.add_commands(add)
    _up(add("up", "run NATS, Redis, workers and the dashboard until interrupted", "up:run"))
    _enroll(add("enroll", "give agents their keys and credentials", "enroll:run"))
    dashboard.add_commands(add)
    operating.add_commands(add)
    audit.add_commands(add)
    policy.add_commands(add)
    servers.add_commands(add)
    bench.add_commands(add)
    _worker(add("worker", "run one worker against an existing NATS and Redis", "worker:run"))
    return parser


def _check(command: argparse.ArgumentParser) -> None:
    command.add_argument("request", metavar="REQUEST", help="a file, or - for standard input")
    command.add_argument("provider", metavar="PROVIDER", help="any file that `describe` reads")
    _offline(command)


def _matrix(command: argparse.ArgumentParser) -> None:
    command.add_argument("requests", metavar="REQUESTS", help="a folder of requests, or one")
    command.add_argument("providers", metavar="PROVIDERS", help="a folder of providers, or one")
    _offline(command)


def _offline(command: argparse.ArgumentParser) -> None:
    command.add_argument("--policy", metavar="FILE", help="without one, nothing is restricted")
    for side in ("requester", "provider"):
        _labels(command, f"--{side}-label", f"a label that the {side} was enrolled with")
    command.add_argument("--at", metavar="DATE", help="decide as on that day, to try a sunset")
    command.add_argument("--skill", metavar="NAME", help="decide an exchange, by its skill_tools")
    providers.provider_flags(command)
    json_flag(command)


def _up(command: argparse.ArgumentParser) -> None:
    command.add_argument("--dir", type=Path, required=True, help="where keys and data are kept")
    command.add_argument("--policy", metavar="FILE", help="the policy, if none is stored yet")
    command.add_argument("--workers", metavar="N", type=count(64), default=2, help="default: 2")
    remote = command.add_argument_group("to admit agents on other machines")
    remote.add_argument("--listen", metavar="IP", default="127.0.0.1", help="NATS's address")
    remote.add_argument("--public-host", metavar="HOST", help="the name that agents connect to")
    remote.add_argument("--tls-cert", metavar="FILE", type=Path, help="NATS's certificate")
    remote.add_argument("--tls-key", metavar="FILE", type=Path, help="its private key")
    remote.add_argument("--tls-ca", metavar="FILE", type=Path, help="the authority that signed it")


def _enroll(command: argparse.ArgumentParser) -> None:
    command.add_argument("names", metavar="NAME", nargs="+")
    _labels(command, "--label", "a label that policy can match")
    command.add_argument("--public-key", metavar="FILE", help="the agent's own Ed25519 key, as PEM")
    command.add_argument(
        "--out", metavar="FOLDER", type=Path, help="default: DIR/agents, or agents"
    )
    operator_flags(command)


def _worker(command: argparse.ArgumentParser) -> None:
    deployment(command, "its worker.creds")
    setting(command, "--nats-url", "URL", "instead of the one in the credentials")
    setting(command, "--redis-url", "URL", "instead of the one in the credentials")
    setting(command, "--policy", "FILE", "the policy, if none is stored yet")
    where = "where metrics, health and the JWKS are served; default: a free loopback port"
    setting(command, "--http", "HOST:PORT", where, type=address, default="127.0.0.1:0")
    bound = "messages in hand at once, in each lane; default: 128"
    setting(command, "--concurrency", "N", bound, type=count(4096), default="128")
    waiting = "negotiations that may wait their turn; default: 512"
    setting(command, "--backlog", "N", waiting, type=count(16384), default="512")
    least = "debug, info, warning or error; default: info, which logs each negotiation"
    setting(command, "--log-level", "LEVEL", least, type=_log_level, default="info")


def _log_level(text: str) -> str:
    if text.lower() not in ("debug", "info", "warning", "error"):
        raise argparse.ArgumentTypeError(f"{text!r} is not debug, info, warning or error")
    return text.lower()


def _labels(command: argparse.ArgumentParser, flag: str, summary: str) -> None:
    command.add_argument(flag, metavar="K=V", action="append", default=[], help=summary)
