"""`capneg replay`: decide recorded negotiations again."""

from __future__ import annotations

from argparse import Namespace
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from capneg._messages import printable
from capneg_ops.cli._flags import AddCommand
from capneg_ops.cli._operator import (
    OutputSpool,
    exit_after,
    record_source,
    selection_flags,
    selection_of,
    source_flags,
)
from capneg_ops.output import Exit, clock_time, counted, describe_decision, print_json, progress
from capneg_ops.process import run_async
from capneg_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from capneg_ops.audit.replay import Comparison
    from capneg_ops.audit.selection import Selection
    from capneg_workers import RecordDecoder


def add_commands(add: AddCommand) -> None:
    command = add("replay", "decide recorded negotiations again, and compare", run_replay)
    command.add_argument("id", metavar="ID", nargs="?", help="default: all that the filters select")
    exporting = "write its files for `capneg check` to that folder"
    command.add_argument("--export", metavar="FOLDER", type=Path, help=exporting)
    selection_flags(command)
    source_flags(command)


def run_replay(arguments: Namespace) -> Exit:
    from capneg_ops.audit.selection import Selection
    from capneg_workers import RecordDecoder

    selection = selection_of(arguments)
    if arguments.id is None and arguments.export:
        raise InvalidInput("--export takes one negotiation: give its ID", code="usage")
    if arguments.id is not None and selection != Selection():
        raise InvalidInput("give an ID or filters, not both", code="usage")
    decoder = RecordDecoder()
    replaying = (
        _replay_many(arguments, selection, decoder)
        if arguments.id is None
        else _replay_one(arguments, decoder)
    )
    return exit_after(decoder, is_well=run_async(replaying))


async def _replay_one(arguments: Namespace, decoder: RecordDecoder) -> bool:
    from capneg import engine
    from capneg_ops.audit.replay import compare, write_check_files
    from capneg_schemas.encoding import plain
    from capneg_workers import Replayer

    async with record_source(arguments, decoder) as source:
        sequence, record = await source.find(arguments.id)
        comparison, replayed = await compare(Replayer(source.reader), sequence, record)
    files = (
        write_check_files(arguments.export, record, replayed)
        if arguments.export and replayed
        else None
    )
    if arguments.json:
        now = plain(replayed.verdict.decision) if replayed else None
        both = {"engine": engine.VERSION, "recorded": plain(record.decision), "replayed": now}
        print_json(plain(comparison) | both | {"export": files._asdict() if files else None})
        return comparison.result == "same"
    heading = f"{clock_time(record.time / 1000)}  {record.address} asks {record.provider}:"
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


async def _replay_many(arguments: Namespace, selection: Selection, decoder: RecordDecoder) -> bool:
    from capneg import engine
    from capneg_ops.audit.replay import Result, compare
    from capneg_schemas.encoding import plain
    from capneg_workers import Replayer

    counts: dict[str, int] = dict.fromkeys(get_args(Result), 0)
    by_another_engine = 0
    with OutputSpool() as spool:
        with progress("replaying") as advance:
            async with (
                record_source(arguments, decoder) as source,
                aclosing(source.select(selection, advance)) as records,
            ):
                replayer = Replayer(source.reader)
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
    from capneg import engine

    heading = f"{label} {comparison.result.replace('_', ' ')}"
    if comparison.result == "same" and comparison.recorded_engine != engine.VERSION:
        heading += f", by engine {engine.VERSION} as by engine {comparison.recorded_engine}"
    return [printable(line) for line in (heading, *(f"  {each}" for each in comparison.details))]
