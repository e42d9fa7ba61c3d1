"""`capneg instances`: list the processes that have joined, and cut one off."""

from __future__ import annotations

import sys
import time
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from capneg_ops.cli._flags import AddCommand, commands_of, operator_flags
from capneg_ops.cli._operator import operate
from capneg_ops.output import Exit, clock_time, counted, print_json, table

if TYPE_CHECKING:
    from capneg_schemas.instances import Instance


def add_commands(add: AddCommand) -> None:
    add = commands_of(add("instances", "list the processes that have joined, or cut one off"))
    _list_flags(add("list", "list the instances with live credentials", run_list))
    _end_flags(add("end", "cut an instance off, and revoke its grants", run_end))


def _list_flags(command: ArgumentParser) -> None:
    command.add_argument("--agent", metavar="NAME", help="only that agent's")
    command.add_argument("--all", action="store_true", help="those that ended in the last day too")
    operator_flags(command)


def run_list(arguments: Namespace) -> Exit:
    from capneg_schemas.documents import agent_name
    from capneg_workers import ANY, read_instances

    agent = ANY if arguments.agent is None else agent_name(arguments.agent, "--agent")
    found = operate(arguments, lambda it: read_instances(it.store, agent, live=not arguments.all))
    entries = [_entry(each) for each in sorted(found, key=lambda i: (i.agent, i.joined_at, i.id))]
    if arguments.json:
        print_json(entries)
    else:
        heading = ["INSTANCE", "STATE", "EXPIRES", "TRUST", "SUBJECT"]
        rows = [
            [e["address"], e["state"], clock_time(e["expires_at"]), e["trust"], e["subject"]]
            for e in entries
        ]
        print(*(table([heading, *rows], wrap=False) if rows else ["no instances"]), sep="\n")
    return Exit.SUCCESS


def _entry(instance: Instance) -> dict[str, Any]:
    from capneg_schemas.encoding import plain

    state = "active" if instance.is_live(time.time()) else "expired"
    state = state if instance.ended_at is None else "ended"
    return {"address": instance.address, "state": state, **plain(instance)}


def _end_flags(command: ArgumentParser) -> None:
    command.add_argument("instance", metavar="AGENT~ID")
    told = "told to both parties of each grant"
    command.add_argument("--reason", metavar="TEXT", default="its holder was cut off", help=told)
    operator_flags(command)


def run_end(arguments: Namespace) -> Exit:
    from capneg_ops.admin.instances import end_instance

    address = arguments.instance
    revoked, is_told = operate(arguments, lambda it: end_instance(it, address, arguments.reason))
    if not is_told:
        warning = "workers refuse it, but NATS has yet to be told to close its connection"
        print(f"capneg: warning: {warning}", file=sys.stderr)
    if arguments.json:
        print_json({"instance": address, "revoked": revoked, "disconnected": is_told})
    else:
        print(f"{address} is cut off; {counted(len(revoked), 'grant')} ended")
    return Exit.SUCCESS
