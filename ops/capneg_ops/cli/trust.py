"""`capneg trust`: say whose tokens let a workload join, and as which agent."""

from __future__ import annotations

import json
import re
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capneg_ops.cli._flags import AddCommand, commands_of, label_flag, operator_flags, read_labels
from capneg_ops.cli._operator import operate
from capneg_ops.output import Exit, counted, print_json, table
from capneg_ops.process import run_async
from capneg_schemas.errors import Error, InvalidInput

if TYPE_CHECKING:
    from capneg_ops.admin.issuer_keys import KeySource
    from capneg_ops.admin.trust import Trust


def add_commands(add: AddCommand) -> None:
    sub = commands_of(add("trust", "let workloads join with their platform's tokens"))
    _add_flags(sub("add", "admit an issuer's subjects as instances of an agent", run_add))
    operator_flags(sub("list", "list the trust entries", run_list))
    _settings_flags(sub("update", "replace an entry's keys, or its lifetime", run_update))
    remove = sub("remove", "remove an entry, and end the instances that it admitted", run_remove)
    remove.add_argument("name", metavar="NAME")
    operator_flags(remove)


def _add_flags(command: ArgumentParser) -> None:
    for flag, metavar, summary in (
        ("--issuer", "ISSUER", "the tokens' `iss`; for JWT-SVIDs with none, spiffe://DOMAIN"),
        ("--audience", "AUDIENCE", "what their `aud` must hold; a URL is that of an `mcp serve`"),
        ("--subject", "PATTERN", "their `sub`, where * stands for any text"),
        ("--agent", "NAME", "the agent that they join as, which is enrolled if it is new"),
    ):
        command.add_argument(flag, metavar=metavar, required=True, help=summary)
    summary = "admit at no gateway; an --audience that is a URL needs this to join"
    command.add_argument("--join-only", action="store_true", help=summary)
    label_flag(command, "--label", "a label of the agent, which policy can match")
    _settings_flags(command)


def _settings_flags(command: ArgumentParser) -> None:
    command.add_argument("name", metavar="NAME")
    command.add_argument(
        "--jwks",
        metavar="FILE_OR_URL",
        help="the issuer's keys: a file to copy, or an https:// or file:// URL that the "
        "controller follows; default: by OpenID Connect discovery",
    )
    command.add_argument("--jwks-ca", metavar="FILE", type=Path, help="that server's authority")
    command.add_argument(
        "--jwks-token-file",
        metavar="FILE",
        type=Path,
        help="a bearer token for that server, on the controller's machine",
    )
    command.add_argument("--lifetime", metavar="DURATION", help="of credentials; at most 1h")
    operator_flags(command)


def run_add(arguments: Namespace) -> Exit:
    from capneg_ops.admin.trust import Trust, add_trust
    from capneg_schemas.instances import LONGEST_CREDENTIALS

    named = ("name", "issuer", "audience", "subject", "agent", "join_only")
    entry = Trust(
        **{key: getattr(arguments, key) for key in named},
        keys=_key_source(arguments),
        lifetime=_lifetime(arguments) or LONGEST_CREDENTIALS,
    )
    labels = read_labels(arguments.label, "--label")
    operate(arguments, lambda control: add_trust(control, entry, labels))
    return _report(arguments, entry)


def run_update(arguments: Namespace) -> Exit:
    from capneg_ops.admin.trust import update_trust

    has_keys = arguments.jwks is not None or arguments.jwks_ca or arguments.jwks_token_file
    keys, lifetime = _key_source(arguments) if has_keys else None, _lifetime(arguments)
    if not (keys or lifetime):
        raise InvalidInput("give --jwks or --lifetime", code="usage")
    entry = operate(arguments, lambda it: update_trust(it, arguments.name, keys, lifetime))
    return _report(arguments, entry)


def run_list(arguments: Namespace) -> Exit:
    from capneg_ops.admin.trust import list_trust

    rows = list(map(_described, operate(arguments, lambda control: list_trust(control.store))))
    if arguments.json:
        print_json(rows)
    elif rows:
        columns = "name", "agent", "issuer", "audience", "admits_at", "subject", "keys"
        lines = [[*(row[key] for key in columns), f"{row['lifetime']}s"] for row in rows]
        print(*table([[*map(str.upper, columns), "LIFETIME"], *lines], wrap=False), sep="\n")
    else:
        print("no issuer is trusted; see `capneg trust add --help`")
    return Exit.SUCCESS


def run_remove(arguments: Namespace) -> Exit:
    from capneg_ops.admin.trust import remove_trust

    operate(arguments, lambda control: remove_trust(control, arguments.name))
    if arguments.json:
        print_json({"name": arguments.name, "removed": True})
    else:
        print(f"removed {arguments.name}, and ended the instances that it admitted")
    return Exit.SUCCESS


def _key_source(arguments: Namespace) -> KeySource:
    from capneg._readers import read_text
    from capneg_ops.admin.issuer_keys import KeySource, signing_jwks
    from capneg_ops.stack.network import read_authority

    given, bearer = arguments.jwks, arguments.jwks_token_file
    is_url = given is None or re.match(r"\w+://", given)
    return KeySource(
        jwks=None if is_url else signing_jwks(*read_text(given)),
        url=given if is_url else None,
        ca=arguments.jwks_ca and read_authority(arguments.jwks_ca),
        bearer_file=bearer and str(bearer.absolute()),
    )


def _lifetime(arguments: Namespace) -> int | None:
    from capneg_schemas.documents import Duration, convert

    given = arguments.lifetime
    return None if given is None else int(convert(given, Duration, "--lifetime"))


def _report(arguments: Namespace, entry: Trust) -> Exit:
    from capneg_ops.admin.issuer_keys import fetch_keys

    # Only a warning: the controller may reach what this machine cannot.
    try:
        problem = None if run_async(fetch_keys(entry.keys, entry.issuer)) else "none is usable"
    except Error as error:
        problem = str(error)
    if problem:
        print(f"capneg: warning: found no keys from this machine: {problem}", file=sys.stderr)
    if arguments.json:
        print_json(_described(entry))
        return Exit.SUCCESS
    verb = "is admitted" if entry.gateway else "joins"
    print(f"{entry.name}: {entry.subject} of {entry.issuer} {verb} as {entry.agent}")
    if entry.gateway:
        print(f"at the gateway {entry.gateway} alone; an entry for joining needs --join-only")
    elif entry.is_for_all_gateways:
        print("each `mcp serve` admits it too, with a token for its URL; see --join-only")
    if entry.keys.jwks:
        print(
            f"its keys are a copy; after a rotation: capneg trust update {entry.name} --jwks FILE"
        )
    return Exit.SUCCESS


def _described(entry: Trust) -> dict[str, Any]:
    shown = ("name", "agent", "issuer", "audience", "subject", "lifetime")
    source = entry.keys
    copied = source.jwks and counted(len(json.loads(source.jwks)["keys"]), "copied key")
    return {key: getattr(entry, key) for key in shown} | {
        "admits_at": entry.gateway or ("join,gateways" if entry.is_for_all_gateways else "join"),
        "keys": copied or source.url or "discovery",
    }
