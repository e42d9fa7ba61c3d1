"""`capneg dashboard`: the live page, for a deployment that is already running."""

import asyncio
import os
import re
import secrets
import sys
from argparse import Namespace
from typing import Final

from capneg._gateway.web import Listener
from capneg._readers.files import read_text
from capneg_ops.arguments.dashboard import TOKEN_VARIABLE
from capneg_ops.commands import _gateways, _inputs
from capneg_ops.commands._service import start_logging, until_stopped
from capneg_ops.dashboard.service import follow_workers, serving_dashboard, with_token
from capneg_ops.output import Exit
from capneg_ops.stack.network import LOOPBACK, free_ports, host_port
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_workers.store import open_store

_SHORTEST_TOKEN: Final = 16
_LONGEST_TOKEN: Final = 512
_LOOPBACK_FOR: Final = {"0.0.0.0": LOOPBACK, "::": "::1"}


def run(arguments: Namespace) -> Exit:
    operator, given = _inputs.credentials(arguments, OperatorCredentials), _given_token(arguments)
    start_logging()
    asyncio.run(until_stopped(_serve(arguments, operator, given)))
    return Exit.SUCCESS


async def _serve(arguments: Namespace, operator: OperatorCredentials, given: str | None) -> None:
    token = given or secrets.token_urlsafe(32)
    async with open_store(operator.store, "capneg-dashboard") as store:
        listener = _listener(arguments)
        async with serving_dashboard(store, await follow_workers(store), listener, token):
            # A lasting token stays out of logs. A new one has no other way to the operator.
            is_shown = given is None or sys.stdout.isatty()
            print(with_token(listener.url, token) if is_shown else f"{listener.url}/")
            await store.bus.closed.wait()
    raise Unavailable(f"NATS closed the connection: {store.bus.last_error}", code="bus_unavailable")


def _given_token(arguments: Namespace) -> str | None:
    if arguments.token_file is not None:
        text, source = read_text(arguments.token_file)
    elif TOKEN_VARIABLE in os.environ:
        text, source = os.environ[TOKEN_VARIABLE], TOKEN_VARIABLE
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
    host, port = arguments.listen
    if arguments.public_url is None and host in _LOOPBACK_FOR:
        port = port or free_ports(1)[0]
        scheme = "https" if arguments.tls_cert else "http"
        arguments.listen = host, port
        arguments.public_url = f"{scheme}://{host_port(_LOOPBACK_FOR[host], port)}"
    return _gateways.listener(arguments)
