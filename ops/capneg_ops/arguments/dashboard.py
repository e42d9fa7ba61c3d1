"""The arguments of `capneg dashboard`."""

from pathlib import Path

from capneg_ops.arguments.gateways import listen_flag
from capneg_ops.arguments.shared import Add, deployment

TOKEN_VARIABLE = "CAPNEG_DASHBOARD_TOKEN"


def add_commands(add: Add) -> None:
    command = add("dashboard", "serve the live page for a running deployment", "dashboard:run")
    deployment(command, "its operator.creds")
    listen_flag(command)
    token = f"holds the operator's token [{TOKEN_VARIABLE}]; default: a new one"
    command.add_argument("--token-file", metavar="FILE", help=token)
    remote = command.add_argument_group("to open it from other machines")
    remote.add_argument("--public-url", metavar="URL", help="the address that browsers use")
    remote.add_argument("--tls-cert", metavar="FILE", type=Path, help="a certificate to serve")
    remote.add_argument("--tls-key", metavar="FILE", type=Path, help="its private key")
