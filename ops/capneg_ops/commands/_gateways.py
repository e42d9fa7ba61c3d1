"""What the commands that stand in front of a server have in common."""

import logging
from argparse import Namespace
from typing import TYPE_CHECKING

import capneg
from capneg._gateway.permit import OBSERVING
from capneg_ops.commands._service import start_logging
from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg._gateway.web import Listener


def start(arguments: Namespace) -> None:
    start_logging()
    if arguments.observe:
        logging.getLogger("capneg").warning(OBSERVING)


def agent(arguments: Namespace) -> "capneg.Agent":
    return capneg.connect(arguments.creds, key=arguments.key)


def listener(arguments: Namespace) -> "Listener":
    from capneg._gateway.web import Listener

    if bool(arguments.tls_cert) != bool(arguments.tls_key):
        raise InvalidInput("--tls-cert and --tls-key go together", code="usage")
    tls = (arguments.tls_cert, arguments.tls_key) if arguments.tls_cert else None
    return Listener(
        arguments.listen, public_url=arguments.public_url, tls=tls, behind_tls=arguments.behind_tls
    )
