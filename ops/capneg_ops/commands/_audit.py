"""What the commands that read the audit have in common."""

import json
import re
import shutil
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Final, Self

from capneg_ops.audit.selection import Selection
from capneg_ops.commands import _inputs
from capneg_ops.output import Exit
from capneg_schemas.convert import convert
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.errors import InvalidInput
from capneg_schemas.fields import Moment, agent_name
from capneg_schemas.records import DecisionRecord
from capneg_workers.ledger import Sieve
from capneg_workers.log import Log
from capneg_workers.store import DECISIONS, Store, open_store

_UNITS: Final = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def store_of(arguments: Namespace) -> AbstractAsyncContextManager[Store]:
    return open_store(_inputs.credentials(arguments, OperatorCredentials).store, "capneg-operator")


def selection_of(arguments: Namespace) -> Selection:
    agent, requester, provider = (
        None if (name := getattr(arguments, role)) is None else agent_name(name, f"--{role}")
        for role in ("agent", "requester", "provider")
    )
    since, until = _moment(arguments.since, "--since"), _moment(arguments.until, "--until")
    if since and until and since >= until:
        raise InvalidInput("is not before --until, so nothing is selected", field="--since")
    return Selection(agent, requester, provider, tuple(arguments.outcome or ()), since, until)


def _moment(text: str | None, flag: str) -> int | None:
    if text is None:
        return None
    if text.endswith(tuple(_UNITS)):
        # Not a `Duration`, which ends at a year: the audit can be kept for longer.
        if not (found := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6})?) ?([smhd])", text)):
            raise InvalidInput(f"{text!r} is not a while such as 90s, 15m or 400d", field=flag)
        return max(1, int(time.time()) - round(float(found[1]) * _UNITS[found[2]]))
    return int(convert(text, Moment, flag))


async def find_record(store: Store, record_id: str) -> tuple[int, DecisionRecord]:
    """It searches from the newest."""
    log, sieve, needle = Log(store, DECISIONS), Sieve(), json.dumps(record_id).encode()
    async with aclosing(log.backwards(await log.extent())) as entries:
        async for entry in entries:
            if needle in entry.data and (record := sieve.read(entry)) and record.id == record_id:
                return entry.sequence, record
    raise InvalidInput(f"the audit has no decision with the id {record_id!r}", code="not_found")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def exit_after(sieve: Sieve, *, is_well: bool = True) -> Exit:
    """What was printed may lack something if a message was skipped, so that is no success."""
    if sieve.skipped:
        count = counted(len(sieve.skipped), "unreadable message")
        print(f"capneg: skipped {count} in the audit; see `capneg audit verify`", file=sys.stderr)
    return Exit.SUCCESS if is_well and not sieve.skipped else Exit.REFUSED


class Spool:
    """Output that waits on disk: a long list needs no memory, and a failure leaves no half."""

    def __enter__(self) -> Self:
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
