"""What the operator's commands share: reaching the store, selecting records, and reporting."""

from __future__ import annotations

import json
import re
import shutil
import sys
import time
from argparse import ArgumentParser, Namespace, _ActionsContainer
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Final, Self, TypeVar

from capneg_ops.cli._flags import operator_credentials, operator_flags
from capneg_ops.output import Exit, counted, print_json
from capneg_ops.process import run_async
from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg_ops.admin.control import Control, Effect
    from capneg_ops.audit.selection import Selection
    from capneg_ops.audit.sources import RecordSource
    from capneg_schemas.credentials import OperatorCredentials
    from capneg_workers import RecordDecoder, Store


T = TypeVar("T")

_UNITS: Final = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def operate(arguments: Namespace, action: Callable[[Control], Awaitable[T]]) -> T:
    """Connect to the deployment that the flags name, and run the action."""
    from capneg_ops.admin.control import controlling

    async def connected(operator: OperatorCredentials) -> T:
        async with controlling(operator) as control:
            return await action(control)

    return run_async(connected(operator_credentials(arguments)))


def report_effect(arguments: Namespace, effect: Effect, news: str, **facts: object) -> Exit:
    revoked = [revocation.grant_id for revocation in effect.revoked]
    if not effect.is_settled:
        print("capneg: warning: no worker has followed this up yet; one will", file=sys.stderr)
    if arguments.json:
        print_json({**facts, "revoked": revoked, "settled": effect.is_settled})
    else:
        print(f"{news}; {len(revoked)} grant{'' if len(revoked) == 1 else 's'} ended")
    return Exit.SUCCESS


def operator_store(arguments: Namespace) -> AbstractAsyncContextManager[Store]:
    from capneg_workers import open_store

    return open_store(operator_credentials(arguments).store, "capneg-operator")


def source_flags(command: ArgumentParser) -> None:
    exported = "read an export, and need no broker; - is standard input"
    command.add_argument("--from", dest="source", metavar="EXPORT", help=exported)
    operator_flags(command)


@asynccontextmanager
async def record_source(
    arguments: Namespace, decoder: RecordDecoder
) -> AsyncIterator[RecordSource]:
    from capneg_ops.audit.sources import StoredRecords, exported_records
    from capneg_workers import History

    if arguments.source is not None:
        with exported_records(arguments.source, decoder) as exported:
            yield exported
    else:
        async with operator_store(arguments) as store:
            yield StoredRecords(History(store, decoder))


def selection_flags(command: ArgumentParser) -> None:
    group = command.add_argument_group("to select records")
    group.add_argument("--agent", metavar="NAME", help="as requester, provider or delegator")
    group.add_argument("--requester", metavar="NAME")
    group.add_argument("--provider", metavar="NAME")
    instance_flag(group)
    outcomes = ("agreed", "partial", "rejected")
    group.add_argument("--outcome", choices=outcomes, action="append", help="repeatable")
    period_flags(command)


def instance_flag(command: _ActionsContainer) -> None:
    command.add_argument("--instance", metavar="ID", help="of the requester; or AGENT~ID")


def instance_of(arguments: Namespace) -> str | None:
    from capneg_schemas.instances import INSTANCE_ID

    if (given := getattr(arguments, "instance", None)) is None:
        return None
    if not re.fullmatch(INSTANCE_ID, id_ := given.rpartition("~")[2]):
        raise InvalidInput("must be an instance's 20 hexadecimal digits", field="--instance")
    return str(id_)


def period_flags(command: ArgumentParser) -> None:
    group = command.add_argument_group("to select a period")
    when = "a date, a time with its zone, or a while ago such as 10m"
    group.add_argument("--since", metavar="WHEN", help=when)
    group.add_argument("--until", metavar="WHEN", help="likewise, and not included")


def selection_of(arguments: Namespace) -> Selection:
    from capneg_ops.audit.selection import Selection
    from capneg_schemas.documents import agent_name

    agent, requester, provider = (
        None if (name := getattr(arguments, role, None)) is None else agent_name(name, f"--{role}")
        for role in ("agent", "requester", "provider")
    )
    since, until = _moment(arguments.since, "--since"), _moment(arguments.until, "--until")
    if since and until and since >= until:
        raise InvalidInput("is not before --until, so nothing is selected", field="--since")
    outcomes = tuple(getattr(arguments, "outcome", None) or ())
    return Selection(agent, requester, provider, outcomes, since, until, instance_of(arguments))


def _moment(text: str | None, flag: str) -> int | None:
    from capneg_schemas.documents import Moment, convert

    if text is None:
        return None
    if text.endswith(tuple(_UNITS)):
        # Not a `Duration`, which ends at a year: the audit can be kept for longer.
        if not (found := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6})?) ?([smhd])", text)):
            raise InvalidInput(f"{text!r} is not a while such as 90s, 15m or 400d", field=flag)
        return max(1, int(time.time()) - round(float(found[1]) * _UNITS[found[2]]))
    return int(convert(text, Moment, flag))


def exit_after(decoder: RecordDecoder, *, is_well: bool = True) -> Exit:
    """Fail also if an unreadable message was skipped, as the output may be incomplete."""
    skipped = {
        "unreadable message": len(decoder.skipped),
        "archive file": len(decoder.skipped_files),
    }
    for what in (counted(count, kind) for kind, count in skipped.items() if count):
        print(f"capneg: skipped {what} in the audit; see `capneg audit verify`", file=sys.stderr)
    return Exit.SUCCESS if is_well and not any(skipped.values()) else Exit.REFUSED


class OutputSpool:
    """Holds output on disk: a long list needs no memory, and a failure prints none of it."""

    def __enter__(self) -> Self:
        import tempfile

        self._file = tempfile.SpooledTemporaryFile(1 << 20, "w+", encoding="utf-8")
        self._separator = "\n"
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add_line(self, text: str) -> None:
        self._file.write(f"{text}\n")

    def add_item(self, value: object) -> None:
        self._file.write(self._separator + json.dumps(value))
        self._separator = ",\n"

    def print(self, before: str = "", after: str = "") -> None:
        self._file.seek(0)
        sys.stdout.write(before)
        shutil.copyfileobj(self._file, sys.stdout)
        sys.stdout.write(after)

    def print_within(self, summary: dict[str, object], key: str) -> None:
        """As one JSON object, with the items in a list under that key."""
        self.print(f"{json.dumps(summary)[:-1]}, {json.dumps(key)}: [", "\n]}\n")
