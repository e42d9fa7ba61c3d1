"""`capneg audit`: the record of decisions and of calls."""

import asyncio
from argparse import Namespace
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from capneg._messages import printable
from capneg_ops.audit.selection import Selection, selected
from capneg_ops.commands._audit import Spool, exit_after, find_record, selection_of, store_of
from capneg_ops.output import Exit, clock_time, describe_decision, paint, print_json
from capneg_schemas import moments
from capneg_schemas.canonical import plain
from capneg_schemas.records import DecisionRecord
from capneg_workers.ledger import Sieve
from capneg_workers.reports import read_reports

_Records = AsyncGenerator[tuple[int, DecisionRecord], None]
_Entries = AsyncIterator[dict[str, Any]]


def list_records(arguments: Namespace) -> Exit:
    selection = selection_of(arguments)
    sieve = Sieve()
    records = _records(arguments, selection, sieve)
    nothing = "no decisions yet" if selection == Selection() else "no decision fits the filters"
    entries = (_entry(sequence, record) async for sequence, record in records)
    asyncio.run(_print_as_json(entries) if arguments.json else _print_as_table(records, nothing))
    return exit_after(sieve)


def list_calls(arguments: Namespace) -> Exit:
    calls = _calls(arguments)
    asyncio.run(_print_as_json(calls) if arguments.json else _print_calls(calls))
    return Exit.SUCCESS


def show_record(arguments: Namespace) -> Exit:
    sequence, record = asyncio.run(_find(arguments))
    if arguments.json:
        print_json(_entry(sequence, record))
    else:
        heading = f"{clock_time(record.time / 1000)}  {record.requester} asks {record.provider}:"
        print(heading, "\n".join(describe_decision(record.decision)))
    return Exit.SUCCESS


async def _records(arguments: Namespace, selection: Selection, sieve: Sieve) -> _Records:
    async with store_of(arguments) as store, aclosing(selected(store, selection, sieve)) as records:
        async for entry in records:
            yield entry


async def _calls(arguments: Namespace) -> _Entries:
    async with store_of(arguments) as store:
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


async def _find(arguments: Namespace) -> tuple[int, DecisionRecord]:
    async with store_of(arguments) as store:
        return await find_record(store, arguments.id)


async def _print_as_table(records: _Records, nothing: str) -> None:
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
        print(nothing)


async def _print_as_json(entries: _Entries) -> None:
    with Spool() as spool:
        async for entry in entries:
            spool.add_item(entry)
        spool.print("[", "\n]\n")


def _entry(sequence: int, record: DecisionRecord) -> dict[str, object]:
    entry = {"sequence": sequence, **plain(record)}
    if record.grant_id is None:
        del entry["grant_id"]
    return entry
