"""`capneg operator`: the named operators, their roles and their credentials."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Final

from capneg_ops.cli._flags import (
    AddCommand,
    commands_of,
    deployment_folder,
    operator_credentials,
    operator_flags,
)
from capneg_ops.cli._operator import operate
from capneg_ops.output import Exit, print_json, table
from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg_ops.admin.control import Control
    from capneg_schemas.credentials import OperatorCredentials

_ROLES: Final = ("viewer", "responder", "admin")


def add_commands(add: AddCommand) -> None:
    add = commands_of(add("operator", "give people and jobs credentials of their own, with roles"))
    adding = _named(add("add", "write a new operator's credentials", run_add))
    adding.add_argument("--role", choices=_ROLES, required=True)
    operator_flags(add("list", "list the operators, with their roles", run_list))
    changing = _named(add("role", "change an operator's role", run_role))
    changing.add_argument("role", choices=_ROLES)
    rotating = _named(add("rotate", "replace an operator's credentials and token", run_rotate))
    _named(add("remove", "end an operator's credentials and token", run_remove))
    operator_flags(add("token", "print the dashboard token of these credentials", run_token))
    for command in (adding, rotating):
        where = "default: DIR/operators, or operators"
        command.add_argument("--out", metavar="FOLDER", type=Path, help=where)


def _named(command: ArgumentParser) -> ArgumentParser:
    command.add_argument("name", metavar="NAME")
    operator_flags(command)
    return command


def _name(arguments: Namespace) -> str:
    from capneg_schemas.documents import agent_name

    return agent_name(arguments.name, "NAME")


def run_add(arguments: Namespace) -> Exit:
    from capneg_ops.admin.operators import add_operator

    name, role = _name(arguments), arguments.role
    news = f"{name} has the role {role}"
    return _issue(arguments, lambda control: add_operator(control, name, role), news, role=role)


def run_rotate(arguments: Namespace) -> Exit:
    from capneg_ops.admin.operators import rotate_operator

    name = _name(arguments)
    news = f"the old credentials and token of {name} no longer work"
    return _issue(arguments, lambda control: rotate_operator(control, name), news)


def _issue(
    arguments: Namespace,
    make: Callable[[Control], Awaitable[OperatorCredentials]],
    news: str,
    **facts: str,
) -> Exit:
    from capneg._files import write_json
    from capneg_ops.admin.operator_credentials import signer_of

    folder = arguments.out or (deployment_folder(arguments) or Path()) / "operators"
    path = folder / f"{arguments.name}.creds"

    async def issue(control: Control) -> OperatorCredentials:
        if control.operator.has("admin"):  # The controller refuses anyone else, and records that.
            _check_place(path, control.credentials.broker.issuer)
        return await make(control)

    credentials = operate(arguments, issue)
    write_json(path, credentials)
    token = signer_of(credentials).token
    if arguments.json:
        print_json({"name": arguments.name, **facts, "credentials": str(path), "token": token})
    else:
        print(news, f"credentials: {path}", f"dashboard token: {token}", sep="\n")
    return Exit.SUCCESS


def _check_place(path: Path, issuer: str) -> None:
    """Before the change, as the keys exist nowhere else. It replaces only what that change ends."""
    from capneg._readers import read_credentials
    from capneg_schemas.credentials import OperatorCredentials

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InvalidInput("cannot be written to", source=str(path.parent))
    if path.exists():
        held = read_credentials(path, OperatorCredentials)
        if (held.named and held.named.name, held.broker.issuer) != (path.stem, issuer):
            raise InvalidInput("holds another's credentials; move it away", source=str(path))


def run_list(arguments: Namespace) -> Exit:
    from capneg_ops.admin.operators import list_operators
    from capneg_schemas.documents import format_moment

    found = operate(arguments, lambda control: list_operators(control.store))
    if arguments.json:
        print_json([{"name": o.name, "role": o.role, "issued_at": o.issued_at} for o in found])
    elif found:
        rows = ([each.name, each.role, format_moment(each.issued_at)] for each in found)
        print(*table([["OPERATOR", "ROLE", "KEYS FROM"], *rows], wrap=False), sep="\n")
    else:
        print("no operator but root")
    return Exit.SUCCESS


def run_role(arguments: Namespace) -> Exit:
    from capneg_ops.admin.operators import set_role

    name, role = _name(arguments), arguments.role
    operate(arguments, lambda control: set_role(control, name, role))
    return _report(arguments, f"{name} has the role {role}", name=name, role=role)


def run_remove(arguments: Namespace) -> Exit:
    from capneg_ops.admin.operators import remove_operator

    name = _name(arguments)
    operate(arguments, lambda control: remove_operator(control, name))
    return _report(arguments, f"the credentials and token of {name} no longer work", name=name)


def run_token(arguments: Namespace) -> Exit:
    from capneg_ops.admin.operator_credentials import signer_of

    signer = signer_of(operator_credentials(arguments))
    return _report(arguments, signer.token, name=signer.operator, token=signer.token)


def _report(arguments: Namespace, news: str, **facts: str) -> Exit:
    if arguments.json:
        print_json(facts)
    else:
        print(news)
    return Exit.SUCCESS
