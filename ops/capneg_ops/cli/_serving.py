"""The flags that the gateways and the dashboard share, each beside the function that reads it."""

from __future__ import annotations

import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Final

import capneg
from capneg_ops.cli._flags import address_type, deployment_folder, seconds_type
from capneg_ops.process import start_logging, terminated
from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg._gateway import Listener


_JOIN_FLAGS: Final = ("join", "token_file", "join_ca")
_HEADER: Final = re.compile(r"([\w!#$%&'*+.^`|~-]+):([\t -~]*)", re.ASCII)


def serving_flags(command: ArgumentParser) -> None:
    identity_flags(command)
    observe_flag(command)
    network_flags(command)
    headers_flag(command)
    drain_flag(command, 25)


def drain_flag(command: ArgumentParser, default: float) -> None:
    command.add_argument(
        "--drain",
        metavar="SECONDS",
        type=seconds_type,
        default=default,
        help=f"how long open calls may go on after SIGTERM; default: {default}",
    )


async def serve_until_drained(agent: capneg.Agent, listener: Listener, seconds: float) -> None:
    """On SIGTERM, send new callers to the other replicas, and let the open calls finish."""
    from capneg._client import withdraw

    await terminated()
    await withdraw(agent)
    await listener.drain(seconds)


def identity_flags(command: ArgumentParser) -> None:
    command.add_argument("--creds", metavar="FILE", help="the agent's credentials [CAPNEG_CREDS]")
    command.add_argument("--key", metavar="FILE", help="its private key, if enrolled with its own")
    join_flags(command)


def join_flags(command: ArgumentParser) -> None:
    group = command.add_argument_group("to join with a platform's token, in place of credentials")
    group.add_argument("--join", metavar="URL", help="the join route [CAPNEG_JOIN]")
    group.add_argument("--token-file", metavar="FILE", help="the token [CAPNEG_TOKEN_FILE]")
    group.add_argument("--join-ca", metavar="FILE", help="the route's authority [CAPNEG_JOIN_CA]")


def agent_folder(arguments: Namespace) -> Path | None:
    """The deployment whose `agents` has the credentials. --join outranks CAPNEG_DIR."""
    is_joining = any(getattr(arguments, flag) is not None for flag in _JOIN_FLAGS)
    return arguments.dir if is_joining else deployment_folder(arguments)


def connect_agent(
    arguments: Namespace, credentials: Path | None = None, timeout: float | None = None
) -> capneg.Agent:
    """Not yet connected, but one that joins has done so, and knows its name."""
    from capneg._client import DEFAULT_TIMEOUT, identified

    joining = {flag: getattr(arguments, flag) for flag in _JOIN_FLAGS}
    seconds = DEFAULT_TIMEOUT if timeout is None else timeout
    where = credentials or arguments.creds
    return identified(capneg.connect(where, key=arguments.key, timeout=seconds, **joining))


def observe_flag(command: ArgumentParser) -> None:
    command.add_argument(
        "--observe", action="store_true", help="log what would be denied, and let it through"
    )


def start_gateway_logging(arguments: Namespace) -> None:
    import logging

    from capneg._gateway import OBSERVING

    start_logging()
    if arguments.observe:
        logging.getLogger("capneg").warning(OBSERVING)


def listen_flag(command: ArgumentParser) -> None:
    command.add_argument(
        "--listen",
        metavar="HOST:PORT",
        type=address_type,
        default="127.0.0.1:0",
        help="default: a free loopback port",
    )


def network_flags(command: ArgumentParser) -> None:
    listen_flag(command)
    remote = command.add_argument_group("to admit callers on other machines, which needs TLS")
    remote.add_argument("--public-url", metavar="URL", help="the address that callers use")
    remote.add_argument("--tls-cert", metavar="FILE", type=Path, help="a certificate to serve")
    remote.add_argument("--tls-key", metavar="FILE", type=Path, help="its private key")
    remote.add_argument(
        "--behind-tls",
        action="store_true",
        help="TLS ends in front of it though its URL is http, as in a service mesh or a tunnel",
    )


def open_listener(arguments: Namespace) -> Listener:
    from capneg._gateway import Listener

    if bool(arguments.tls_cert) != bool(arguments.tls_key):
        raise InvalidInput("--tls-cert and --tls-key go together", code="usage")
    tls = (arguments.tls_cert, arguments.tls_key) if arguments.tls_cert else None
    return Listener(
        arguments.listen, public_url=arguments.public_url, tls=tls, behind_tls=arguments.behind_tls
    )


def headers_flag(command: ArgumentParser) -> None:
    command.add_argument(
        "--headers-file",
        metavar="FILE",
        help="'NAME: VALUE' lines to send to the upstream [CAPNEG_HEADERS]",
    )


def upstream_headers(flags: Iterable[str] = (), path: str | None = None) -> dict[str, str]:
    """From CAPNEG_HEADERS, a file and flags, each overriding those before it."""
    from capneg._readers import read_text

    written = [os.environ.get("CAPNEG_HEADERS", ""), read_text(path)[0] if path else ""]
    lines = filter(str.strip, "\n".join(written).splitlines())
    found = {}
    for line in (*lines, *flags):
        header = _HEADER.fullmatch(line.strip())
        if not header:
            # The line is not quoted: it is likely to hold a secret.
            raise InvalidInput("a header is not 'NAME: VALUE' in ASCII", code="usage")
        found[header[1].lower()] = header[2].strip()
    return found
