"""`capneg replay`: decide recorded negotiations again."""

import asyncio
from argparse import Namespace
from contextlib import aclosing
from typing import get_args

from capneg import engine
from capneg._messages import printable
from capneg_ops.audit.case_files import write_case
from capneg_ops.audit.replaying import Comparison, Result, compare
from capneg_ops.audit.selection import Selection, selected
from capneg_ops.commands._audit import (
    Spool,
    counted,
    exit_after,
    find_record,
    selection_of,
    store_of,
)
from capneg_ops.output import Exit, clock_time, describe_decision, print_json
from capneg_ops.progress import progress
from capneg_schemas.canonical import plain
from capneg_schemas.errors import InvalidInput
from capneg_workers.ledger import Sieve
from capneg_workers.replay import Replayer


def run(arguments: Namespace) -> Exit:
    selection = selection_of(arguments)
    if arguments.id is None and arguments.export:
        raise InvalidInput("--export takes one negotiation: give its ID", code="usage")
    if arguments.id is not None and selection != Selection():
        raise InvalidInput("give an ID or filters, not both", code="usage")
    sieve = Sieve()
    replaying = _many(arguments, selection, sieve) if arguments.id is None else _one(arguments)
    return exit_after(sieve, is_well=asyncio.run(replaying))


async def _one(arguments: Namespace) -> bool:
    async with store_of(arguments) as store:
        sequence, record = await find_record(store, arguments.id)
        comparison, replayed = await compare(Replayer(store), sequence, record)
    files = (
        write_case(arguments.export, record, replayed) if arguments.export and replayed else None
    )
    if arguments.json:
        now = plain(replayed.verdict.decision) if replayed else None
        both = {"engine": engine.VERSION, "recorded": plain(record.decision), "replayed": now}
        print_json(plain(comparison) | both | {"export": files._asdict() if files else None})
        return comparison.result == "same"
    heading = f"{clock_time(record.time / 1000)}  {record.requester} asks {record.provider}:"
    print(heading, "\n".join(describe_decision(record.decision)))
    print("", *_describe(comparison, "replay:"), sep="\n")
    if files:
        print(
            f"\n{printable(files.command)}",
            *[f"note: {files.caveat}"] * bool(files.caveat),
            sep="\n",
        )
    elif arguments.export:
        print("no files were written")
    return comparison.result == "same"


async def _many(arguments: Namespace, selection: Selection, sieve: Sieve) -> bool:
    counts: dict[str, int] = dict.fromkeys(get_args(Result), 0)
    by_another_engine = 0
    with Spool() as spool:
        with progress("replaying") as advance:
            async with (
                store_of(arguments) as store,
                aclosing(selected(store, selection, sieve, advance)) as records,
            ):
                replayer = Replayer(store)
                async for sequence, record in records:
                    comparison, _ = await compare(replayer, sequence, record)
                    counts[comparison.result] += 1
                    by_another_engine += record.engine != engine.VERSION
                    if comparison.result != "same" and arguments.json:
                        spool.add_item(plain(comparison))
                    elif comparison.result != "same":
                        spool.add_line("\n".join(_describe(comparison, record.id)))
        total = sum(counts.values())
        if arguments.json:
            summary = {"records": total, **counts, "by_another_engine": by_another_engine}
            spool.print_within({**summary}, "others")
        else:
            results = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in counts.items())
            note = f"; another engine decided {by_another_engine:,}" if by_another_engine else ""
            spool.print(after=f"{counted(total, 'record')}: {results}{note}\n")
    return counts["same"] == total


def _describe(comparison: Comparison, label: str) -> list[str]:
    heading = f"{label} {comparison.result.replace('_', ' ')}"
    if comparison.result == "same" and comparison.recorded_engine != engine.VERSION:
        heading += f", by engine {engine.VERSION} as by engine {comparison.recorded_engine}"
    return [printable(line) for line in (heading, *(f"  {each}" for each in comparison.details))]
