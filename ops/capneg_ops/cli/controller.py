"""`capneg controller`: admit workloads and serve operators, until a signal."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from capneg_ops.cli._flags import (
    AddCommand,
    deployment_credentials,
    deployment_flags,
    env_flag,
    read_policy,
)
from capneg_ops.cli._serving import network_flags, open_listener
from capneg_ops.output import Exit
from capneg_ops.process import run_until_stopped, start_logging

if TYPE_CHECKING:
    from capneg_schemas.credentials import ControllerCredentials


def add_commands(add: AddCommand) -> None:
    summary = "serve the join route and named operators, and end NATS users"
    command = add("controller", summary, run_controller)
    deployment_flags(command, "its controller.creds")
    env_flag(command, "--policy", "FILE", "the policy, if none is stored yet")
    network_flags(command)


def run_controller(arguments: Namespace) -> Exit:
    from capneg_schemas.credentials import ControllerCredentials

    credentials = deployment_credentials(arguments, ControllerCredentials)
    start_logging()
    run_until_stopped(_serve(arguments, credentials))
    return Exit.SUCCESS


async def _serve(arguments: Namespace, credentials: ControllerCredentials) -> None:
    from capneg._nats import first_closed
    from capneg_ops.admin.control import controlling
    from capneg_ops.admin.policy import seed_policy
    from capneg_ops.controller.serving import serving_controller

    if policy := read_policy(arguments):
        async with controlling(credentials.root) as control:
            await seed_policy(control, policy)
    listener = open_listener(arguments)
    async with serving_controller(credentials, listener) as buses:
        print(listener.url)
        raise await first_closed(buses)
