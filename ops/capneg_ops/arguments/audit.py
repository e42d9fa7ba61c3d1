"""The arguments of `capneg audit` and `capneg replay`."""

import argparse
import re
from pathlib import Path

from capneg_ops.arguments.shared import Add, commands_of, deployment, operator_flags

_LONGEST_KEEP = 36_500 * 86400
_SMALLEST_SIZE = 256 << 20


def add_commands(add: Add) -> None:
    _audit(commands_of(add("audit", "read, verify and keep the record of decisions")))
    replay = add("replay", "decide recorded negotiations again, and compare", "replay:run")
    replay.add_argument("id", metavar="ID", nargs="?", help="default: all that the filters select")
    exporting = "write its files for `capneg check` to that folder"
    replay.add_argument("--export", metavar="FOLDER", type=Path, help=exporting)
    filters(replay)
    operator_flags(replay)


def filters(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("to select records")
    group.add_argument("--agent", metavar="NAME", help="as requester, provider or delegator")
    group.add_argument("--requester", metavar="NAME")
    group.add_argument("--provider", metavar="NAME")
    outcomes = ("agreed", "partial", "rejected")
    group.add_argument("--outcome", choices=outcomes, action="append", help="repeatable")
    when = "a date, a time with its zone, or a while ago such as 10m"
    group.add_argument("--since", metavar="WHEN", help=when)
    group.add_argument("--until", metavar="WHEN", help="likewise, and not included")


def _audit(add: Add) -> None:
    listing = add("list", "list the decisions, oldest first", "audit:list_records")
    filters(listing)
    operator_flags(listing)
    operator_flags(add("calls", "list the calls that guards have checked", "audit:list_calls"))
    show = add("show", "show one decision with its complete findings", "audit:show_record")
    show.add_argument("id", metavar="ID", help="a grant's or a refusal's id")
    operator_flags(show)

    export = add("export", "write the signed records as JSON Lines", "audit_evidence:export")
    export.add_argument("--out", metavar="FILE", type=Path, help="default: standard output")
    filters(export)
    deployment(export, "its operator.creds")
    _verify(add("verify", "find edited, missing or reordered records", "audit_evidence:verify"))
    operator_flags(add("keys", "print the public keys that verify it", "audit_evidence:keys"))
    _retention(add("retention", "show or set how much is kept", "audit_retention:run"))


def _verify(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", metavar="EXPORT", nargs="?", help="default: the stream itself")
    trusted = "also trust these keys, from `audit keys` or a JWKS; repeatable"
    command.add_argument("--keys", metavar="FILE", action="append", default=[], help=trusted)
    earlier = "an earlier export, whose records must still be there"
    command.add_argument("--against", metavar="EXPORT", help=earlier)
    operator_flags(command)


def _retention(command: argparse.ArgumentParser) -> None:
    command.add_argument("--keep", metavar="AGE", type=_age, help="such as 36h, 400d or forever")
    command.add_argument("--size", metavar="SIZE", type=_size, help="such as 512MiB or 8GiB")
    command.add_argument("--force", action="store_true", help="drop records older than --keep")
    operator_flags(command)


def _age(text: str) -> int:
    if text == "forever":
        return 0
    found = re.fullmatch(r"([0-9]{1,6}) ?([hd])", text)
    seconds = int(found[1]) * {"h": 3600, "d": 86400}[found[2]] if found else 0
    if not 0 < seconds <= _LONGEST_KEEP:
        raise argparse.ArgumentTypeError(f"{text!r} is not forever, or from 1h to 36500d")
    return seconds


def _size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,6}) ?([MGT])iB", text)
    size = int(found[1]) << {"M": 20, "G": 30, "T": 40}[found[2]] if found else 0
    if size < _SMALLEST_SIZE:
        raise argparse.ArgumentTypeError(f"{text!r} is not 256MiB or more, in MiB, GiB or TiB")
    return size
