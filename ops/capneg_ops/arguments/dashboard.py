"""The arguments of `capneg dashboard`."""

from capneg_ops.arguments.gateways import network_flags
from capneg_ops.arguments.shared import Add, deployment

TOKEN_VARIABLE = "CAPNEG_DASHBOARD_TOKEN"


def add_commands(add: Add) -> None:
    command = add("dashboard", "serve the live page for a running deployment", "dashboard:run")
    deployment(command, "its operator.creds")
    network_flags(command)
    token = f"holds the operator's token [{TOKEN_VARIABLE}]; default: a new one"
    command.add_argument("--token-file", metavar="FILE", help=token)
