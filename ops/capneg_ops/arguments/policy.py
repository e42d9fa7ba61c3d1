"""The arguments of `capneg policy`."""

import argparse

from capneg_ops.arguments.shared import Add, commands_of, operator_flags


def add_commands(add: Add) -> None:
    add = commands_of(add("policy", "manage the stored policy"))
    _set(add("set", "replace the policy, and revoke what it no longer allows", "policy:set_policy"))


def _set(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE")
    operator_flags(command)
