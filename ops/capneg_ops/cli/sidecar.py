"""`capneg sidecar`: it prints its base URL when it is ready, and runs until a signal."""

from argparse import Namespace

from capneg_ops.cli._flags import AddCommand
from capneg_ops.cli._serving import (
    connect_agent,
    drain_flag,
    identity_flags,
    listen_flag,
    serve_until_drained,
)
from capneg_ops.output import Exit
from capneg_ops.process import run_until_stopped, start_logging


def add_commands(add: AddCommand) -> None:
    command = add("sidecar", "be an agent for a program that has only HTTP", run_sidecar)
    identity_flags(command)
    listen_flag(command)
    drain_flag(command, 5)


def run_sidecar(arguments: Namespace) -> Exit:
    from capneg._gateway import LocalListener, serve_sidecar

    start_logging()
    agent, listener = connect_agent(arguments), LocalListener(arguments.listen)

    async def work() -> None:
        async with agent, serve_sidecar(agent, listener) as url:
            print(url)
            await serve_until_drained(agent, listener, arguments.drain)

    run_until_stopped(work())
    return Exit.SUCCESS
