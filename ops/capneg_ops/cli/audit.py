"""`capneg audit`: read, export, verify and keep the record of decisions, calls and changes."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing
from functools import reduce
from operator import or_
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from capneg._messages import printable
from capneg_ops.cli._flags import (
    AddCommand,
    commands_of,
    deployment_flags,
    deployment_folder,
    operator_credentials,
    operator_flags,
)
from capneg_ops.cli._operator import (
    OutputSpool,
    exit_after,
    operate,
    operator_store,
    period_flags,
    record_source,
    selection_flags,
    selection_of,
    source_flags,
)
from capneg_ops.output import (
    Advance,
    Exit,
    clock_time,
    counted,
    describe_decision,
    paint,
    print_json,
    progress,
)
from capneg_ops.process import run_async
from capneg_schemas.errors import Error, InvalidInput

if TYPE_CHECKING:
    from capneg_ops.admin.control import Control
    from capneg_ops.audit.keys import AuditKeys
    from capneg_ops.audit.selection import Selection
    from capneg_ops.audit.usage import Usage
    from capneg_ops.audit.verification import VerificationResult
    from capneg_schemas.records import DecisionRecord
    from capneg_workers import RecordDecoder


_Records = AsyncGenerator[tuple[int, "DecisionRecord"], None]
_Entries = AsyncIterator[dict[str, Any]]

_LONGEST_KEEP = 36_500 * 86400
_SMALLEST_SIZE = 1 << 20
_LONGEST_DETAIL = 120


def add_commands(add: AddCommand) -> None:
    add = commands_of(add("audit", "read, verify and keep the record of decisions"))
    _list_flags(add("list", "list the decisions, oldest first", run_list))
    operator_flags(add("calls", "list the calls that guards have checked", run_calls))
    answers = "list the calls that a person was asked about, and who answered"
    operator_flags(add("confirmations", answers, run_confirmations))
    _changes_flags(add("changes", "list what operators have changed", run_changes))
    _show_flags(add("show", "show one decision with its complete findings", run_show))
    _export_flags(add("export", "write the signed records as JSON Lines", run_export))
    _verify_flags(add("verify", "find edited, missing or reordered records", run_verify))
    operator_flags(add("keys", "print the audit's public keys", run_keys))
    _retention_flags(add("retention", "show or set how much is kept", run_retention))


def _list_flags(command: ArgumentParser) -> None:
    selection_flags(command)
    source_flags(command)


def run_list(arguments: Namespace) -> Exit:
    from capneg_ops.audit.selection import Selection
    from capneg_workers import RecordDecoder

    selection = selection_of(arguments)
    decoder = RecordDecoder()
    records = _records(arguments, selection, decoder)
    nothing = "no decisions yet" if selection == Selection() else "no decision fits the filters"
    entries = (_entry(sequence, record) async for sequence, record in records)
    run_async(_print_as_json(entries) if arguments.json else _print_as_table(records, nothing))
    return exit_after(decoder)


async def _records(arguments: Namespace, selection: Selection, decoder: RecordDecoder) -> _Records:
    async with (
        record_source(arguments, decoder) as source,
        aclosing(source.select(selection)) as records,
    ):
        async for entry in records:
            yield entry


async def _print_as_table(records: _Records, nothing: str) -> None:
    count = 0
    async with aclosing(records):
        async for _, record in records:
            if not count:
                print(f"{'TIME':<20}  {'ID':<32}  {'OUTCOME':<8}  REQUESTER -> PROVIDER")
            count += 1
            pair = f"{record.address} -> {record.provider}"
            print(
                f"{clock_time(record.time / 1000)}  {record.id}  {paint(record.outcome, 8)}  {pair}"
            )
    if not count:
        print(nothing)


async def _print_as_json(entries: _Entries) -> None:
    with OutputSpool() as spool:
        async for entry in entries:
            spool.add_item(entry)
        spool.print("[", "\n]\n")


def _entry(sequence: int, record: DecisionRecord) -> dict[str, object]:
    from capneg_schemas.encoding import plain

    entry = {"sequence": sequence, **plain(record)}
    if record.grant_id is None:
        del entry["grant_id"]
    return entry


def run_calls(arguments: Namespace) -> Exit:
    from capneg_workers import RecordDecoder

    calls = _calls(arguments, decoder := RecordDecoder())
    run_async(_print_as_json(calls) if arguments.json else _print_calls(calls))
    return exit_after(decoder)


async def _calls(arguments: Namespace, decoder: RecordDecoder) -> _Entries:
    from cachetools import LRUCache

    from capneg_schemas.encoding import plain
    from capneg_workers import History, read_instances

    async with operator_store(arguments) as store:
        history = History(store, decoder)
        subjects = {(each.agent, each.id): each.subject for each in await read_instances(store)}
        joining = {agent for agent, _ in subjects}
        holders: LRUCache[tuple[str, str], dict[str, str | None]] = LRUCache(10_000)

        async def holder(provider: str, grant_id: str) -> dict[str, str | None]:
            """A guard reports the agent, and the grant's record says which instance that was."""
            if (key := (provider, grant_id)) not in holders:
                entry, holders[key] = await history.find_by_time(grant_id), {}
                grant = decoder.read(entry) if entry else None
                if grant and grant.instance and grant.provider == provider:
                    subject = subjects.get((grant.requester, grant.instance))
                    holders[key] = {"instance": grant.instance, "subject": subject}
            return holders[key]

        async for report in history.reports():
            if report.lost:
                yield {"time": report.sent, "provider": report.agent, "lost": report.lost}
            for call in report.calls:
                allowed = call.denied is None or call.observed
                # The search is slow, and the others have no instance to show.
                id_ = (call.caller in joining and call.grant_id) or ""
                whose = await holder(report.agent, id_) if id_.isalnum() else {}
                yield {"provider": report.agent, "allowed": allowed, **plain(call), **whose}


async def _print_calls(calls: _Entries) -> None:
    from capneg_schemas.confirmations import show_holders
    from capneg_schemas.documents import LAST_MOMENT
    from capneg_schemas.instances import address_of

    async for call in calls:
        if "lost" in call:
            what = f"lost {call['lost']} calls"
        else:
            refusal = "only observed" if call["allowed"] else "denied"
            result = f"{refusal} ({call['denied']})" if call.get("denied") else "allowed"
            address = address_of(call["caller"] or "?", call.get("instance"))
            who = show_holders([address], call.get("subject"))
            what = f"{who}  {result}  {' '.join(call['items'])}"
        when = clock_time(min(call["time"] / 1000, LAST_MOMENT))
        print(printable(f"{when}  {call['provider']}  {what}"))


def run_confirmations(arguments: Namespace) -> Exit:
    from capneg_workers import RecordDecoder

    steps = _confirmations(arguments, decoder := RecordDecoder())
    run_async(_print_as_json(steps) if arguments.json else _print_confirmations(steps))
    return exit_after(decoder)


async def _confirmations(arguments: Namespace, decoder: RecordDecoder) -> _Entries:
    from capneg_workers import History, as_confirmation

    names = ("time", "state", "id", "holder", "provider", "tool", "digest", "grant_id", "by")
    whose = "on_behalf_of", "instance", "subject"
    async with operator_store(arguments) as store:
        log = History(store, decoder).confirmations
        async for entry in log.within(await log.extent()):
            try:
                step = as_confirmation(entry)
            except InvalidInput:
                decoder.skip(entry.sequence, "is no confirmation")
                continue
            if step.is_announced or step.state == "used":
                yield {name: getattr(step, name) for name in (*names, *whose)}


async def _print_confirmations(steps: _Entries) -> None:
    from capneg_schemas.confirmations import show_holders, visible
    from capneg_schemas.instances import address_of

    async for step in steps:
        address = address_of(step["holder"], step["instance"])
        whose = show_holders((*step["on_behalf_of"], address), step["subject"])
        line = "{id}  {state:<9}  {whose} -> {provider}  {tool}".format(whose=whose, **step)
        by = f"  by {step['by']}" if step["state"] in ("confirmed", "refused") else ""
        print(visible(f"{clock_time(step['time'] / 1000)}  {line}{by}"))


def _changes_flags(command: ArgumentParser) -> None:
    group = command.add_argument_group("to select changes")
    group.add_argument("--operator", metavar="NAME", help="its author")
    group.add_argument("--action", metavar="ACTION", help="such as policy.set, or just policy")
    group.add_argument("--agent", metavar="NAME", help="one that its details name")
    outcomes = ("done", "refused", "failed", "unfinished")
    group.add_argument(
        "--outcome", dest="ended", choices=outcomes, action="append", help="repeatable"
    )
    period_flags(command)
    operator_flags(command)


def run_changes(arguments: Namespace) -> Exit:
    from capneg_workers import RecordDecoder

    changes = _changes(arguments, selection_of(arguments), decoder := RecordDecoder())
    run_async(_print_as_json(changes) if arguments.json else _print_changes(changes))
    return exit_after(decoder)


async def _changes(arguments: Namespace, selection: Selection, decoder: RecordDecoder) -> _Entries:
    from capneg_ops.audit.changes import recorded_changes
    from capneg_ops.audit.keys import known_keys

    async with operator_store(arguments) as store:
        keys = await known_keys(store, operator_credentials(arguments))
        async for change in recorded_changes(store, keys, decoder):
            entry = change.entry
            if (
                selection.has_time(entry.time // 1000)
                and arguments.operator in (None, entry.operator)
                and arguments.action in (None, entry.action, entry.action.partition(".")[0])
                and entry.outcome in (arguments.ended or [entry.outcome])
                and (selection.agent is None or change.names(selection.agent))
            ):
                yield change.summary()


async def _print_changes(changes: _Entries) -> None:
    row, count = "{:<20}  {:<12}  {:<16}  {:<10}  {}".format, 0
    async for change in changes:
        if (count := count + 1) == 1:
            print(row("TIME", "OPERATOR", "ACTION", "OUTCOME", "DETAILS"))
        given = ((k, v) for k, v in change["details"].items() if v not in (None, "", [], {}))
        details = [f"{name}={_brief(value)}" for name, value in given]
        details += [f"through {change['through']}"] if change["through"] else []
        details += [f"({change['error']})"] if change["error"] else []
        facts = (change[name] for name in ("operator", "action", "outcome"))
        print(printable(row(clock_time(change["time"] / 1000), *facts, " ".join(details)).rstrip()))
    if not count:
        print("no changes")


def _brief(value: object) -> str:
    is_word = isinstance(value, str) and re.fullmatch(r"[\w.:/@*-]+", value)
    text = str(value) if is_word else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_DETAIL else f"{text[: _LONGEST_DETAIL - 3]}..."


def _show_flags(command: ArgumentParser) -> None:
    command.add_argument("id", metavar="ID", help="a grant's or a refusal's id")
    source_flags(command)


def run_show(arguments: Namespace) -> Exit:
    sequence, record = run_async(_find(arguments))
    if arguments.json:
        print_json(_entry(sequence, record))
    else:
        heading = f"{clock_time(record.time / 1000)}  {record.address} asks {record.provider}:"
        print(heading, "\n".join(describe_decision(record.decision)))
        if record.instance:
            print(printable(f"it joined as {record.subject}, under the trust {record.trust}"))
    return Exit.SUCCESS


async def _find(arguments: Namespace) -> tuple[int, DecisionRecord]:
    from capneg_workers import RecordDecoder

    async with record_source(arguments, RecordDecoder()) as source:
        return await source.find(arguments.id)


def _export_flags(command: ArgumentParser) -> None:
    command.add_argument("--out", metavar="FILE", type=Path, help="default: standard output")
    selection_flags(command)
    deployment_flags(command, "an operator's credentials")


def run_export(arguments: Namespace) -> Exit:
    from capneg_ops.audit.export import write_export
    from capneg_workers import History, RecordDecoder

    selection, operator, decoder = (
        selection_of(arguments),
        operator_credentials(arguments),
        RecordDecoder(),
    )
    path = None if arguments.out in (None, Path("-")) else arguments.out

    async def write(file: IO[str], advance: Advance) -> int:
        async with operator_store(arguments) as store:
            return await write_export(History(store, decoder), operator, selection, file, advance)

    shows_bar = bool(path) or not sys.stdout.isatty()
    with _destination(path) as file, progress("exporting", wanted=shows_bar) as advance:
        count = run_async(write(file, advance))
    if path:
        print(f"{counted(count, 'record')} in {path}")
    return exit_after(decoder)


@contextlib.contextmanager
def _destination(path: Path | None) -> Iterator[IO[str]]:
    """A file appears only once it is whole, and never in the place of another."""
    import tempfile

    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", line_buffering=False)
        yield sys.stdout
        sys.stdout.flush()
        return
    if os.path.lexists(path):
        raise InvalidInput("exists already, and may be the only copy", source=str(path))
    if not path.parent.is_dir():
        raise InvalidInput("is not a folder", source=str(path.parent))
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _verify_flags(command: ArgumentParser) -> None:
    command.add_argument(
        "file", metavar="EXPORT", nargs="?", help="default: the store and its archive"
    )
    trusted = "also trust these keys, from `audit keys` or a JWKS; repeatable"
    command.add_argument("--keys", metavar="FILE", action="append", default=[], help=trusted)
    earlier = "an earlier export, whose records must still be there"
    command.add_argument("--against", metavar="EXPORT", help=earlier)
    period_flags(command)
    operator_flags(command)


def run_verify(arguments: Namespace) -> Exit:
    from capneg_ops.audit.verification import verify_export, verify_store
    from capneg_schemas.encoding import plain
    from capneg_workers import History, RecordDecoder

    if [arguments.file, arguments.against, *arguments.keys].count("-") > 1:
        raise InvalidInput("only one file can come from standard input", code="usage")
    period = selection_of(arguments)
    if (period.since or period.until) and (arguments.file or arguments.against):
        raise InvalidInput(
            "an export is verified whole: leave out --since and --until", code="usage"
        )
    trusted = _trusted_keys(arguments)

    async def verify_stored(advance: Advance) -> VerificationResult:
        async with operator_store(arguments) as store:
            return await verify_store(
                History(store, RecordDecoder()), period, trusted, advance, arguments.against
            )

    with progress("verifying") as advance:
        if arguments.file is None:
            result = run_async(verify_stored(advance))
        else:
            result = run_async(verify_export(arguments.file, trusted, advance, arguments.against))
    if arguments.json:
        print_json(plain(result))
    else:
        print(*map(printable, _describe_verification(result)), sep="\n")
    return Exit.SUCCESS if result.intact else Exit.REFUSED


def _trusted_keys(arguments: Namespace) -> AuditKeys:
    from capneg_ops.admin.folder import Folder
    from capneg_ops.audit.keys import keys_of, known_keys, read_keys

    async def stored() -> AuditKeys:
        async with operator_store(arguments) as store:
            return await known_keys(store, operator_credentials(arguments))

    found = [read_keys(path) for path in arguments.keys]
    # An export and saved keys need no deployment, whichever one the environment names.
    if arguments.file is None or arguments.dir or arguments.creds or not found:
        try:
            found.append(keys_of(operator_credentials(arguments)))
        except InvalidInput as error:
            if error.code == "usage" and arguments.file is not None:
                raise InvalidInput(f"{error}, or give its --keys", code="usage") from None
            raise
        if arguments.file is not None:
            # These have the seals that were replaced since, but an export needs neither.
            with contextlib.suppress(Error, OSError):
                if folder := deployment_folder(arguments):
                    found.append(Folder(folder).keys().history)
            with contextlib.suppress(Error):
                found.append(run_async(stored()))
    return reduce(or_, found)


def _describe_verification(result: VerificationResult) -> Iterator[str]:
    for each in result.problems:
        where = "" if each.sequence is None else f"record {each.sequence}: "
        yield f"{each.kind:<10}{where}{each.message}"
    if unlisted := result.problem_count - len(result.problems):
        yield f"and {unlisted:,} more"
    state = "intact" if result.intact else counted(result.problem_count, "problem")
    # With partitions, the ends are only those of the first.
    is_one_range = 0 < result.last + 1 - result.first >= result.records
    extent = f", {result.first} to {result.last}" if is_one_range else ""
    yield f"{state}: {counted(result.records, 'record')}{extent}"
    if result.changes:
        yield f"and {counted(result.changes, 'change')} by operators"
    if result.unnamed:
        yield f"note: {result.unnamed:,} of them are named by no later record"
    yield from (f"note: {note}" for note in result.notes)


def run_keys(arguments: Namespace) -> Exit:
    from capneg_ops.audit.keys import keys_of, read_history
    from capneg_schemas.encoding import plain

    async def history() -> str | None:
        async with operator_store(arguments) as store:
            return await read_history(store)

    print_json(plain(keys_of(operator_credentials(arguments)).with_history(run_async(history()))))
    return Exit.SUCCESS


def _retention_flags(command: ArgumentParser) -> None:
    command.add_argument(
        "--keep", metavar="AGE", type=_age_type, help="such as 36h, 400d or forever"
    )
    command.add_argument(
        "--size",
        metavar="SIZE",
        type=_size_type,
        help="of each stream of decisions, such as 512MiB",
    )
    command.add_argument("--force", action="store_true", help="drop records older than --keep")
    operator_flags(command)


def _age_type(text: str) -> int:
    if text == "forever":
        return 0
    found = re.fullmatch(r"([0-9]{1,6}) ?([hd])", text)
    seconds = int(found[1]) * {"h": 3600, "d": 86400}[found[2]] if found else 0
    if not 0 < seconds <= _LONGEST_KEEP:
        raise ArgumentTypeError(f"{text!r} is not forever, or from 1h to 36500d")
    return seconds


def _size_type(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,6}) ?([MGT])iB", text)
    size = int(found[1]) << {"M": 20, "G": 30, "T": 40}[found[2]] if found else 0
    if size < _SMALLEST_SIZE:
        raise ArgumentTypeError(f"{text!r} is not 1MiB or more, in MiB, GiB or TiB")
    return size


def run_retention(arguments: Namespace) -> Exit:
    from capneg_schemas.encoding import plain

    usage = operate(arguments, lambda control: _set_and_read(arguments, control))
    if arguments.json:
        print_json(plain(usage))
    else:
        print(*map(printable, _describe_usage(usage)), sep="\n")
    if usage.full:
        cause = usage.archive.problem or "the archiver is behind"
        print(f"capneg: the audit is full, so nothing is granted: {cause}", file=sys.stderr)
    return Exit.UNAVAILABLE if usage.full else Exit.SUCCESS


def _describe_usage(usage: Usage) -> Iterator[str]:
    from capneg_ops.audit.retention import spell_keep

    def size(count: int) -> str:
        return f"{count / 2**20:,.1f} MiB"

    archive, cap = usage.archive, usage.size_bytes
    each = f", for each of {usage.partitions} streams" if usage.partitions > 1 else ""
    yield f"keep     {spell_keep(usage.keep_seconds or 0)}"
    yield f"size     {f'{cap / 2**20:,.0f} MiB' if cap else 'unlimited'}{each}"
    yield f"used     {size(usage.bytes)}, by {counted(usage.records, 'record')}"
    held = f"{counted(archive.records, 'record')} and the calls"
    where = f", at {archive.location}" if archive.location else ""
    segments = counted(archive.segments, "segment")
    yield f"archive  {size(archive.bytes)}, by {held} in {segments}{where}"
    if archive.free_bytes is not None:
        yield f"disk     {archive.free_bytes / 2**30:,.1f} GiB free, at {archive.disk}"
    if archive.problem:
        yield f"problem  {archive.problem}"


async def _set_and_read(arguments: Namespace, control: Control) -> Usage:
    from capneg_ops.admin.retention import change_retention
    from capneg_ops.audit.usage import usage_of

    if arguments.keep is not None or arguments.size is not None:
        await change_retention(control, arguments.keep, arguments.size, force=arguments.force)
    return await usage_of(control.store)
