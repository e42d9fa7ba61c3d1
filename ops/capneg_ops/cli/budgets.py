"""`capneg budgets`: what is left of each budget."""

from __future__ import annotations

import math
import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from capneg_ops.cli._flags import AddCommand, label_flag, operator_flags, read_labels
from capneg_ops.cli._operator import operate
from capneg_ops.output import Exit, print_json, table
from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg._ledger import Account
    from capneg_schemas.budgets import Balance
    from capneg_schemas.documents import CallBudget


def add_commands(add: AddCommand) -> None:
    command = add("budgets", "show what is left of each budget", run_budgets)
    command.add_argument("--agent", metavar="NAME", help="only for its calls, or calls to it")
    command.add_argument("--grant", metavar="ID", help="only those of this live grant")
    resume = "after the store went back in time, go on from what it has, though it may lack spends"
    command.add_argument("--resume", action="store_true", help=resume)
    local = command.add_mutually_exclusive_group()
    local.add_argument("--request", metavar="FILE", help="those that wrap or the hook keep for it")
    local.add_argument("--token", metavar="FILE", help="those that the hook keeps with --jwks")
    command.add_argument("--policy", metavar="FILE", help="with --request: the policy's too")
    for side in ("requester", "provider"):
        label_flag(command, f"--{side}-label", f"a label of the {side}, for the policy")
    command.add_argument("--reset", action="store_true", help="refill those on this machine")
    operator_flags(command)


def run_budgets(arguments: Namespace) -> Exit:
    if arguments.request is not None or arguments.token is not None:
        return _run_locally(arguments)
    if arguments.reset or arguments.policy is not None:
        raise InvalidInput("--reset and --policy need --request, or --token", code="usage")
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


def _run_locally(arguments: Namespace) -> Exit:
    from capneg._hook import budgets_of_token
    from capneg._ledger import Account, Ledger
    from capneg_schemas.arguments import describe_budget
    from capneg_schemas.encoding import plain

    if arguments.grant is not None or arguments.resume:
        raise InvalidInput("--grant and --resume are for the broker's budgets", code="usage")
    ledger = Ledger()
    stated: list[tuple[Account, CallBudget]]
    if arguments.token is not None:
        stated = [*budgets_of_token(arguments.token)]
        accounts = [account for account, _ in stated]
    else:
        source = Account.of_request(arguments.request, "").source
        spent = ledger.accounts(source)
        accounts = [each for each in spent if arguments.agent in (None, _provider(each))]
        if arguments.reset and arguments.agent is not None and not accounts:
            known = ", ".join(sorted({*map(_provider, spent)})) or "none"
            problem = f"nothing is spent for {arguments.agent!r}; those with spends are: {known}"
            raise InvalidInput(problem, field="--agent")
        accounts = accounts or [Account(source, arguments.agent or "")]
        stated = [(each, budget) for each in accounts for budget in _stated(arguments, each)]
    for account in accounts if arguments.reset else ():
        ledger.reset(account)
    balances = [(each.server, ledger.balances(each, [budget])[0]) for each, budget in stated]
    if arguments.json:
        print_json([plain({"account": name} | each._asdict()) for name, each in balances])
    elif balances:
        rows = (
            [name, describe_budget(each.budget), f"{each.left:f}", _seconds(each.more_in)]
            for name, each in balances
        )
        print(*table([["ACCOUNT", "BUDGET", "LEFT", "MORE IN"], *rows], wrap=False), sep="\n")
    else:
        print("reset" if arguments.reset and accounts else "no budgets")
    return Exit.SUCCESS


def _provider(account: Account) -> str:
    """The hook adds the project to its name."""
    return account.server.partition(" in ")[0]


def _stated(arguments: Namespace, account: Account) -> list[CallBudget]:
    from capneg._hook import PROVIDER
    from capneg._local import read_local_documents

    labels = (
        read_labels(arguments.requester_label, "--requester-label"),
        read_labels(arguments.provider_label, "--provider-label"),
    )
    policy, provider = arguments.policy, _provider(account)
    # Only the hook reads the variable.
    if policy is None and provider in ("", PROVIDER) and (named := os.environ.get("CAPNEG_POLICY")):
        policy = Path(os.environ.get("CLAUDE_PROJECT_DIR", ""), Path(named).expanduser())
        provider = PROVIDER
    documents = read_local_documents(arguments.request, policy, labels, is_named=True)
    rules = documents.rules(provider).matching
    return [*documents.request.budgets, *(budget for rule in rules for budget in rule.budgets)]


def _seconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{math.ceil(seconds):,} s"


def _resume(arguments: Namespace) -> Exit:
    if arguments.agent is not None or arguments.grant is not None:
        raise InvalidInput("is for all budgets, so it takes no filter", field="--resume")
    had_gap = operate(arguments, lambda control: control.resume_budgets())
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
        _seconds(balance.more_in),
    ]
