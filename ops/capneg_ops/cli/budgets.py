"""`capneg budgets`: what is left of each budget."""

from __future__ import annotations

import math
from argparse import Namespace
from typing import TYPE_CHECKING

from capneg_ops.cli._flags import AddCommand, operator_flags
from capneg_ops.cli._operator import operate
from capneg_ops.output import Exit, print_json, table
from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg_schemas.budgets import Balance


def add_commands(add: AddCommand) -> None:
    command = add("budgets", "show what is left of each budget", run_budgets)
    command.add_argument("--agent", metavar="NAME", help="only for its calls, or calls to it")
    command.add_argument("--grant", metavar="ID", help="only those of this live grant")
    resume = "after the store went back in time, go on from what it has, though it may lack spends"
    command.add_argument("--resume", action="store_true", help=resume)
    operator_flags(command)


def run_budgets(arguments: Namespace) -> Exit:
    from capneg_schemas.documents import agent_name
    from capneg_schemas.encoding import plain
    from capneg_workers import read_balances

    if arguments.resume:
        return _resume(arguments)
    agent = None if arguments.agent is None else agent_name(arguments.agent, "--agent")
    balances = operate(
        arguments,
        lambda control: read_balances(control.store, agent=agent, grant_id=arguments.grant),
    )
    if arguments.json:
        print_json([plain(each) for each in balances])
    elif balances:
        heading = ["REQUESTER", "PROVIDER", "LEASE", "BUDGET", "LEFT", "MORE IN"]
        print(*table([heading, *map(_row, balances)], wrap=False), sep="\n")
    else:
        print("no budgets")
    return Exit.SUCCESS


def _resume(arguments: Namespace) -> Exit:
    from capneg_workers import resume_budgets

    if arguments.agent is not None or arguments.grant is not None:
        raise InvalidInput("is for all budgets, so it takes no filter", field="--resume")
    had_gap = operate(arguments, lambda control: resume_budgets(control.store))
    if arguments.json:
        print_json({"resumed": had_gap})
    else:
        print("budgets go on from what the store has" if had_gap else "no budget was suspended")
    return Exit.SUCCESS


def _row(balance: Balance) -> list[str]:
    from capneg_schemas.arguments import describe_budget

    return [
        balance.requester,
        balance.provider,
        balance.lease or "",
        describe_budget(balance.budget),
        "suspended" if balance.suspended else f"{balance.left:f}",
        "" if balance.more_in is None else f"{math.ceil(balance.more_in):,} s",
    ]
