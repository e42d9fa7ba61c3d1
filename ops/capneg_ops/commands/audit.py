"""`capneg audit`: the record of decisions."""

import asyncio
import json
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime

from capneg_ops.commands import _inputs
from capneg_ops.output import Exit, describe_decision, paint, print_json
from capneg_schemas.canonical import plain
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import DecisionRecord
from capneg_workers.audit import read_records
from capneg_workers.store import open_store

_Records = AsyncGenerator[tuple[int, DecisionRecord], None]


def list_records(arguments: Namespace) -> Exit:
    records = _records(_inputs.credentials(arguments, OperatorCredentials), newest_first=False)
    asyncio.run(_print_as_json(records) if arguments.json else _print_as_table(records))
    return Exit.SUCCESS


def show_record(arguments: Namespace) -> Exit:
    records = _records(_inputs.credentials(arguments, OperatorCredentials), newest_first=True)
    sequence, record = asyncio.run(_find(records, arguments.id))
    if arguments.json:
        print_json(_entry(sequence, record))
    else:
        heading = f"{_when(record)}  {record.requester} asks {record.provider}:"
        print(heading, "\n".join(describe_decision(record.decision)))
    return Exit.SUCCESS


async def _records(operator: OperatorCredentials, *, newest_first: bool) -> _Records:
    async with open_store(operator.store, "capneg-operator") as store:
        async for entry in read_records(store, newest_first=newest_first):
            yield entry


async def _find(records: _Records, record_id: str) -> tuple[int, DecisionRecord]:
    async with aclosing(records):
        async for sequence, record in records:
            if record.id == record_id:
                return sequence, record
    raise InvalidInput(f"the audit has no decision with the id {record_id!r}", code="not_found")


async def _print_as_table(records: _Records) -> None:
    count = 0
    async with aclosing(records):
        async for _, record in records:
            if not count:
                print(f"{'TIME':<20}  {'ID':<32}  {'OUTCOME':<8}  REQUESTER -> PROVIDER")
            count += 1
            pair = f"{record.requester} -> {record.provider}"
            print(f"{_when(record)}  {record.id}  {paint(record.outcome, 8)}  {pair}")
    if not count:
        print("no decisions yet")


async def _print_as_json(records: _Records) -> None:
    # Spooled, so that a long audit needs no memory and a failure leaves no half of a list.
    with tempfile.SpooledTemporaryFile(8 << 20, "w+") as spool:
        separator = "\n"
        async for sequence, record in records:
            spool.write(separator + json.dumps(_entry(sequence, record)))
            separator = ",\n"
        spool.seek(0)
        sys.stdout.write("[")
        shutil.copyfileobj(spool, sys.stdout)
        print("\n]")


def _entry(sequence: int, record: DecisionRecord) -> dict[str, object]:
    entry = {"sequence": sequence, **plain(record)}
    if record.grant_id is None:
        del entry["grant_id"]
    return entry


def _when(record: DecisionRecord) -> str:
    return f"{datetime.fromtimestamp(record.time / 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"
