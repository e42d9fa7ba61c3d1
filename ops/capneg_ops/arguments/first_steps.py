"""The arguments of the commands that need no deployment: `demo`, `init`, `check` and `matrix`."""

import argparse
from pathlib import Path

from capneg_ops.arguments import providers
from capneg_ops.arguments.shared import Add, json_flag, label_flag


def add_commands(add: Add) -> None:
    add("demo", "start a temporary stack, show real negotiations, and stop it", "demo:run")
    init = add("init", "write a starter descriptor, request and policy", "init:run")
    init.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: this one")
    _check(add("check", "show the decision for two documents, with no servers", "check:run"))
    _matrix(add("matrix", "show the outcome of each request with each provider", "matrix:run"))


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
        label_flag(command, f"--{side}-label", f"a label that the {side} was enrolled with")
    command.add_argument("--at", metavar="DATE", help="decide as on that day, to try a sunset")
    command.add_argument("--skill", metavar="NAME", help="decide an exchange, by its skill_tools")
    providers.provider_flags(command)
    json_flag(command)
