"""`capneg dashboard`: the live page, for a deployment that is already running."""

from __future__ import annotations

import os
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Final

from capneg_ops.cli._flags import (
    AddCommand,
    deployment_flags,
    deployment_folder,
    operator_credentials,
)
from capneg_ops.cli._serving import network_flags, open_listener
from capneg_ops.output import Exit
from capneg_ops.process import run_until_stopped, start_logging
from capneg_schemas.errors import InvalidInput, Unavailable

if TYPE_CHECKING:
    from capneg._gateway import Listener
    from capneg_schemas.credentials import OperatorCredentials


_TOKEN_VARIABLE = "CAPNEG_DASHBOARD_TOKEN"

_SHORTEST_TOKEN: Final = 16
_LONGEST_TOKEN: Final = 512


def add_commands(add: AddCommand) -> None:
    command = add("dashboard", "serve the live page for a running deployment", run_dashboard)
    deployment_flags(command, "its operator.creds")
    network_flags(command)
    token = f"holds the operator's token [{_TOKEN_VARIABLE}]; default: a new one"
    command.add_argument("--token-file", metavar="FILE", help=token)


def run_dashboard(arguments: Namespace) -> Exit:
    operator, given = operator_credentials(arguments), _given_token(arguments)
    start_logging()
    run_until_stopped(_serve(arguments, operator, given))
    return Exit.SUCCESS


async def _serve(arguments: Namespace, operator: OperatorCredentials, given: str | None) -> None:
    import secrets

    from capneg_ops.admin.control import controlling
    from capneg_ops.dashboard.app import serving_dashboard
    from capneg_ops.stack.network import with_token

    token = given or secrets.token_urlsafe(32)
    async with controlling(operator) as control:
        store, listener = control.store, _listener(arguments)
        async with serving_dashboard(control, listener, token, _deployment(arguments)):
            # A lasting token stays out of logs. A new one has no other way to the operator.
            is_shown = given is None or sys.stdout.isatty()
            print(with_token(listener.url, token) if is_shown else f"{listener.url}/")
            await store.bus.closed.wait()
    raise Unavailable(f"NATS closed the connection: {store.bus.last_error}", code="bus_unavailable")


def _deployment(arguments: Namespace) -> Path | None:
    """Credentials may also come as text or through a pipe, which no other command could name."""
    from capneg._readers import VARIABLE

    named = arguments.creds or os.environ.get(VARIABLE, "")
    is_file = os.path.isfile(named)  # noqa: PTH113 - `Path` raises for a text that long
    return deployment_folder(arguments) or (Path(named) if is_file else None)


def _given_token(arguments: Namespace) -> str | None:
    from capneg._readers import read_text

    if arguments.token_file is not None:
        text, source = read_text(arguments.token_file)
    elif _TOKEN_VARIABLE in os.environ:
        text, source = os.environ[_TOKEN_VARIABLE], _TOKEN_VARIABLE
    else:
        return None
    token = text.strip()
    if not re.fullmatch(f"[!-~]{{{_SHORTEST_TOKEN},{_LONGEST_TOKEN}}}", token):
        problem = (
            f"a token is {_SHORTEST_TOKEN} to {_LONGEST_TOKEN} ASCII characters with no spaces; "
            "`openssl rand -hex 32` makes one"
        )
        raise InvalidInput(problem, source=source)
    return token


def _listener(arguments: Namespace) -> Listener:
    from capneg_ops.stack.network import LOOPBACK_FOR, free_ports, host_port

    host, port = arguments.listen
    if arguments.public_url is None and host in LOOPBACK_FOR:
        port = port or free_ports(1)[0]
        scheme = "https" if arguments.tls_cert else "http"
        arguments.listen = host, port
        arguments.public_url = f"{scheme}://{host_port(LOOPBACK_FOR[host], port)}"
    return open_listener(arguments)
