"""The flags that several command groups share, each beside the function that reads it."""

from __future__ import annotations

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg._readers import ReadOptions
    from capneg_schemas.credentials import Credentials, OperatorCredentials
    from capneg_schemas.documents import Descriptor, Policy


SECRET_KEY_VARIABLE = "CAPNEG_SECRET_KEY"

Handler = Callable[[Namespace], int]

AddCommand = Callable[..., ArgumentParser]
"""Adds a command by its name, its summary and, unless it has subcommands, its handler."""

C = TypeVar("C", bound="Credentials")


def commands_of(parser: ArgumentParser, summaries: dict[str, str] | None = None) -> AddCommand:
    """Given `summaries`, it collects them there, and leaves listing them to the caller."""
    note = None if summaries is None else "one of those below; each has its own --help"
    commands = parser.add_subparsers(metavar="COMMAND", required=True, help=note)

    def add(name: str, summary: str, handler: Handler | None = None) -> ArgumentParser:
        if summaries is None:
            command = commands.add_parser(name, help=summary, description=summary)
        else:
            command = commands.add_parser(name, description=summary)
            summaries[name] = summary
        command.set_defaults(handler=handler)
        return command

    return add


def json_flag(command: ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print one JSON value")


def private_network_flag(command: ArgumentParser) -> None:
    summary = "allow nats:// beyond loopback: the network is private or otherwise protected"
    command.add_argument("--private-network", action="store_true", help=summary)


def env_flag(
    command: ArgumentParser, flag: str, metavar: str, summary: str, **options: Any
) -> None:
    """A flag whose default is the variable of its name, as `--log-level` has CAPNEG_LOG_LEVEL."""
    variable = "CAPNEG_" + flag[2:].upper().replace("-", "_")
    if value := os.environ.get(variable):
        options |= {"default": value, "required": False}
    command.add_argument(flag, metavar=metavar, help=f"{summary} [{variable}]", **options)


def address_type(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise ArgumentTypeError(f"{text!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def count_type(most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= most):
            raise ArgumentTypeError(f"{text!r} is not a number from 1 to {most}")
        return int(text)

    return read


def seconds_type(text: str) -> float:
    if not (re.fullmatch(r"[0-9]{1,5}(\.[0-9]+)?", text) and float(text) > 0):
        raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return float(text)


def label_flag(command: ArgumentParser, flag: str, summary: str) -> None:
    command.add_argument(flag, metavar="K=V", action="append", default=[], help=summary)


def read_labels(pairs: list[str], flag: str) -> dict[str, str]:
    from capneg_schemas.documents import Labels, convert

    found: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise InvalidInput(f"{pair!r} is not KEY=VALUE", field=flag)
        if found.setdefault(key, value) != value:
            raise InvalidInput(f"{key!r} is given two values", field=flag)
    return convert(found, Labels, flag)


def read_policy(arguments: Namespace) -> Policy | None:
    from capneg._readers import load_as
    from capneg_schemas.documents import Policy

    # An empty name, as from an unset shell variable, must not pass for "no policy".
    return None if arguments.policy is None else load_as(arguments.policy, Policy)


def read_public_key(arguments: Namespace) -> str | None:
    from capneg._readers import read_text
    from capneg_schemas.signing import read_pem_key

    path = arguments.public_key
    return None if path is None else read_pem_key(*read_text(path), "PUBLIC")


def deployment_flags(command: ArgumentParser, credentials: str) -> None:
    either = command.add_mutually_exclusive_group()
    either.add_argument("--dir", type=Path, help="the deployment's folder [CAPNEG_DIR]")
    either.add_argument("--creds", metavar="FILE", help=f"{credentials} [CAPNEG_CREDS]")


def operator_flags(command: ArgumentParser) -> None:
    deployment_flags(command, "an operator's credentials")
    json_flag(command)


def deployment_folder(arguments: Namespace) -> Path | None:
    """From --dir, or from the environment if neither flag is given."""
    if arguments.dir or arguments.creds:
        return Path(arguments.dir) if arguments.dir else None
    named = os.environ.get("CAPNEG_DIR")
    return Path(named) if named else None


def agents_folder(arguments: Namespace) -> Path:
    """Where --out, or else the deployment, has the credentials of agents."""
    return Path(arguments.out or (deployment_folder(arguments) or Path()) / "agents")


def deployment_credentials(arguments: Namespace, kind: type[C]) -> C:
    from capneg._readers import VARIABLE, read_credentials

    folder = deployment_folder(arguments)
    if folder is None:
        if not (arguments.creds or os.environ.get(VARIABLE)):
            raise InvalidInput("name the deployment with --dir or --creds", code="usage")
        return read_credentials(arguments.creds, kind)
    path = folder / f"{kind.__struct_config__.tag}.creds"
    if not path.exists():
        problem = (
            f"has no {path.name}; `capneg up --dir {folder} --policy FILE` makes a stack there, "
            "so run that and wait until it is ready"
        )
        raise InvalidInput(problem, source=str(folder))
    return read_credentials(path, kind)


def operator_credentials(arguments: Namespace) -> OperatorCredentials:
    from capneg_schemas.credentials import OperatorCredentials

    return deployment_credentials(arguments, OperatorCredentials)


def secret_key_flags(command: ArgumentParser) -> None:
    either = command.add_mutually_exclusive_group()
    summary = f"the secret that manifests are signed with [{SECRET_KEY_VARIABLE}]"
    either.add_argument("--secret-key", metavar="KEY", help=summary)
    either.add_argument("--secret-key-file", metavar="FILE", help="a file that holds it")


def required_secret_key(arguments: Namespace) -> str:
    """An empty key is returned as it is: no signature verifies with it."""
    key = _given_secret_key(arguments)
    if key is None:
        raise InvalidInput(
            f"give the key with --secret-key, --secret-key-file or {SECRET_KEY_VARIABLE}",
            code="usage",
        )
    return key


def optional_secret_key(arguments: Namespace) -> str | None:
    key = _given_secret_key(arguments)
    # As from an unset shell variable: it must not pass for "do not check".
    if key == "":
        raise InvalidInput(
            "the secret key is empty; to go without one, do not give it at all", code="usage"
        )
    return key


def _given_secret_key(arguments: Namespace) -> str | None:
    from capneg._readers import read_text

    if arguments.secret_key_file is not None:
        return read_text(arguments.secret_key_file)[0].rstrip("\r\n")
    given: str | None = arguments.secret_key
    return os.environ.get(SECRET_KEY_VARIABLE) if given is None else given


def provider_flags(command: ArgumentParser) -> None:
    group = command.add_argument_group("to name and verify the provider")
    group.add_argument("--agent", metavar="NAME", help="its name; default: derived from its own")
    group.add_argument(
        "--keys",
        metavar="FILE",
        action="append",
        help="a JWKS, JWK or PEM public key that must have signed the A2A card; repeatable",
    )
    secret_key_flags(command)


def read_provider(
    arguments: Namespace,
    path: str | os.PathLike[str],
    on_tools: Callable[[list[object]], None] | None = None,
) -> Descriptor:
    from capneg._load import load_provider

    return load_provider(path, **provider_reading(arguments)._replace(on_tools=on_tools)._asdict())


def provider_reading(arguments: Namespace) -> ReadOptions:
    from capneg._readers import ReadOptions

    key = optional_secret_key(arguments)
    if arguments.secret_key is None and arguments.secret_key_file is None:
        return ReadOptions(arguments.agent, arguments.keys, default_secret_key=key)
    return ReadOptions(arguments.agent, arguments.keys, key)
