"""`capneg audit`: the record of decisions and of calls."""

import asyncio
import json
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from capneg._readers.foreign import printable
from capneg_ops.commands import _inputs
from capneg_ops.output import Exit, clock_time, describe_decision, paint, print_json
from capneg_schemas import moments
from capneg_schemas.canonical import plain
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import DecisionRecord
from capneg_workers.audit import read_records, read_reports
from capneg_workers.store import open_store

_Records = AsyncGenerator[tuple[int, DecisionRecord], None]
_Entries = AsyncIterator[dict[str, Any]]


def list_records(arguments: Namespace) -> Exit:
    records = _records(_inputs.credentials(arguments, OperatorCredentials), newest_first=False)
    entries = (_entry(sequence, record) async for sequence, record in records)
    asyncio.run(_print_as_json(entries) if arguments.json else _print_as_table(records))
    return Exit.SUCCESS


def list_calls(arguments: Namespace) -> Exit:
    calls = _calls(_inputs.credentials(arguments, OperatorCredentials))
    asyncio.run(_print_as_json(calls) if arguments.json else _print_calls(calls))
    return Exit.SUCCESS


def show_record(arguments: Namespace) -> Exit:
    records = _records(_inputs.credentials(arguments, OperatorCredentials), newest_first=True)
    sequence, record = asyncio.run(_find(records, arguments.id))
    if arguments.json:
        print_json(_entry(sequence, record))
    else:
        heading = f"{clock_time(record.time / 1000)}  {record.requester} asks {record.provider}:"
        print(heading, "\n".join(describe_decision(record.decision)))
    return Exit.SUCCESS


async def _records(operator: OperatorCredentials, *, newest_first: bool) -> _Records:
    async with open_store(operator.store, "capneg-operator") as store:
        async for entry in read_records(store, newest_first=newest_first):
            yield entry


async def _calls(operator: OperatorCredentials) -> _Entries:
    async with open_store(operator.store, "capneg-operator") as store:
        async for report in read_reports(store):
            if report.lost:
                yield {"time": report.sent, "provider": report.agent, "lost": report.lost}
            for call in report.calls:
                allowed = call.denied is None or call.observed
                yield {"provider": report.agent, "allowed": allowed, **plain(call)}


async def _print_calls(calls: _Entries) -> None:
    async for call in calls:
        if "lost" in call:
            what = f"lost {call['lost']} calls"
        else:
            refusal = "only observed" if call["allowed"] else "denied"
            result = f"{refusal} ({call['denied']})" if call.get("denied") else "allowed"
            what = f"{call['caller'] or '?'}  {result}  {' '.join(call['items'])}"
        when = clock_time(min(call["time"] / 1000, moments.LAST))
        print(printable(f"{when}  {call['provider']}  {what}"))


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
            print(
                f"{clock_time(record.time / 1000)}  {record.id}  {paint(record.outcome, 8)}  {pair}"
            )
    if not count:
        print("no decisions yet")


async def _print_as_json(entries: _Entries) -> None:
    # Spooled, so that a long audit needs no memory and a failure leaves no half of a list.
    with tempfile.SpooledTemporaryFile(8 << 20, "w+") as spool:
        separator = "\n"
        async for entry in entries:
            spool.write(separator + json.dumps(entry))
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
