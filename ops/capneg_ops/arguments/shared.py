"""What the groups of commands build their arguments from."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

KEY_VARIABLE = "CAPNEG_SECRET_KEY"

Add = Callable[..., argparse.ArgumentParser]
"""Adds a command by its name, its summary and, unless it has subcommands, what runs it."""


def commands_of(parser: argparse.ArgumentParser) -> Add:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(name: str, summary: str, run: str | None = None) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        return command

    return add


def json_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print one JSON value")


def label_flag(command: argparse.ArgumentParser, flag: str, summary: str) -> None:
    command.add_argument(flag, metavar="K=V", action="append", default=[], help=summary)


def private_network_flag(command: argparse.ArgumentParser) -> None:
    summary = "allow nats:// beyond loopback: the network is private or otherwise protected"
    command.add_argument("--private-network", action="store_true", help=summary)


def operator_flags(command: argparse.ArgumentParser) -> None:
    deployment(command, "its operator.creds")
    json_flag(command)


def deployment(command: argparse.ArgumentParser, credentials: str) -> None:
    either = command.add_mutually_exclusive_group()
    either.add_argument("--dir", type=Path, help="the deployment's folder [CAPNEG_DIR]")
    either.add_argument("--creds", metavar="FILE", help=f"{credentials} [CAPNEG_CREDS]")


def secret_key_flags(command: argparse.ArgumentParser) -> None:
    either = command.add_mutually_exclusive_group()
    summary = f"the secret that manifests are signed with [{KEY_VARIABLE}]"
    either.add_argument("--secret-key", metavar="KEY", help=summary)
    either.add_argument("--secret-key-file", metavar="FILE", help="a file that holds it")


def setting(
    command: argparse.ArgumentParser, flag: str, metavar: str, summary: str, **options: Any
) -> None:
    """A flag that a variable can stand in for."""
    variable = "CAPNEG_" + flag[2:].upper().replace("-", "_")
    if value := os.environ.get(variable):
        options |= {"default": value, "required": False}
    command.add_argument(flag, metavar=metavar, help=f"{summary} [{variable}]", **options)


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def count(most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {most}")
        return int(text)

    return read


def seconds(text: str) -> float:
    if not (re.fullmatch(r"[0-9]{1,5}(\.[0-9]+)?", text) and float(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return float(text)
