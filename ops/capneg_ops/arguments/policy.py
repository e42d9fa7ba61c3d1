"""The arguments of `capneg policy`."""

import argparse

from capneg_ops.arguments.audit import filters
from capneg_ops.arguments.shared import Add, commands_of, json_flag, operator_flags


def add_commands(add: Add) -> None:
    add = commands_of(add("policy", "manage the stored policy"))
    _set(add("set", "replace the policy, and revoke what it no longer allows", "policy:set_policy"))
    _check(add("check", "find a policy's mistakes, with no servers", "policy_check:run"))
    _test(add("test", "try a policy on the recorded negotiations", "policy_test:run"))
    _suggest(add("suggest", "write the tightest policy for the calls made", "policy_suggest:run"))


def _set(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE")
    operator_flags(command)


def _check(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help="a policy, or - for standard input")
    summary = "leave out findings with that code, or only that rule's; repeatable"
    command.add_argument(
        "--ignore", metavar="CODE[:RULE]", action="append", default=[], help=summary
    )
    json_flag(command)
    command.epilog = "Exits with 1 for an error or a warning, and with 2 if FILE is no policy."


def _test(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help="a policy, or - for standard input")
    summary = "apply the sunsets up to that day (default: up to now)"
    command.add_argument("--at", metavar="DATE", help=summary)
    summary = "do not fail for records that cannot be tested"
    command.add_argument("--allow-untested", action="store_true", help=summary)
    filters(command)
    operator_flags(command)
    command.epilog = "Exits with 1 if any agreement would change or a record cannot be tested."


def _suggest(command: argparse.ArgumentParser) -> None:
    summary = "also keep what is required by requests whose grants had no call"
    command.add_argument("--keep-idle", action="store_true", help=summary)
    operator_flags(command)
