"""`capneg audit export`, `verify` and `keys`: the audit as evidence."""

import asyncio
import contextlib
import io
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import aclosing
from functools import reduce
from operator import or_
from pathlib import Path
from typing import IO, cast

from capneg._messages import printable
from capneg_ops.audit.export import Export, write_export
from capneg_ops.audit.scratch import scratch
from capneg_ops.audit.selection import Selection
from capneg_ops.audit.stretch import read_stretch
from capneg_ops.audit.trust import AuditKeys, keys_of, read_history, read_keys
from capneg_ops.audit.verification import TABLES, Findings, Verifier
from capneg_ops.commands import _inputs
from capneg_ops.commands._audit import counted, exit_after, selection_of, store_of
from capneg_ops.output import Exit, print_json
from capneg_ops.progress import Advance, progress
from capneg_schemas.canonical import plain
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.errors import InvalidInput
from capneg_workers.ledger import Sieve
from capneg_workers.log import Entry


def export(arguments: Namespace) -> Exit:
    selection, operator, sieve = selection_of(arguments), _operator(arguments), Sieve()
    path = None if arguments.out in (None, Path("-")) else arguments.out

    async def write(file: IO[str], advance: Advance) -> int:
        async with store_of(arguments) as store:
            return await write_export(store, operator, selection, sieve, file, advance)

    shows_bar = bool(path) or not sys.stdout.isatty()
    with _destination(path) as file, progress("exporting", wanted=shows_bar) as advance:
        count = asyncio.run(write(file, advance))
    if path:
        print(f"{counted(count, 'record')} in {path}")
    return exit_after(sieve)


def keys(arguments: Namespace) -> Exit:
    async def history() -> str | None:
        async with store_of(arguments) as store:
            return await read_history(store)

    print_json(plain(keys_of(_operator(arguments)).with_history(asyncio.run(history()))))
    return Exit.SUCCESS


def verify(arguments: Namespace) -> Exit:
    if [arguments.file, arguments.against, *arguments.keys].count("-") > 1:
        raise InvalidInput("only one file can come from standard input", code="usage")
    trusted = _trusted(arguments)
    with progress("verifying") as advance:
        if arguments.file is None:
            findings = asyncio.run(_verify_stream(arguments, trusted, advance))
        else:
            findings = _verify_export(arguments.file, trusted, advance, arguments.against)
    if arguments.json:
        print_json(plain(findings))
    else:
        print(*map(printable, _describe(findings)), sep="\n")
    return Exit.SUCCESS if findings.intact else Exit.REFUSED


def _operator(arguments: Namespace) -> OperatorCredentials:
    return _inputs.credentials(arguments, OperatorCredentials)


def _trusted(arguments: Namespace) -> AuditKeys:
    found = [read_keys(path) for path in arguments.keys]
    # An export and saved keys need no deployment, whichever one the environment names.
    if arguments.file is None or arguments.dir or arguments.creds or not found:
        try:
            found.append(keys_of(_operator(arguments)))
        except InvalidInput as error:
            if error.code == "usage" and arguments.file is not None:
                raise InvalidInput(f"{error}, or give its --keys", code="usage") from None
            raise
    return reduce(or_, found)


async def _verify_stream(arguments: Namespace, trusted: AuditKeys, advance: Advance) -> Findings:
    with scratch(TABLES) as tables:
        async with store_of(arguments) as store:
            trusted = trusted.with_history(await read_history(store))
            bounds, entries = await read_stretch(store, Selection(), trusted.seals, advance)
            verifier = Verifier(tables, trusted, bounds)
            async with aclosing(entries):
                async for entry in entries:
                    verifier.take(entry)
        return _finish(verifier, trusted, arguments.against)


def _verify_export(
    path: str, trusted: AuditKeys, advance: Advance, against: str | None
) -> Findings:
    with scratch(TABLES) as tables, _opened(path) as export:
        header, has_gaps = export.header, not export.header.selection.is_by_time_alone
        trusted = trusted.with_history(header.key_history)
        verifier = Verifier(
            tables, trusted, header.bounds, has_gaps=has_gaps, since=header.selection.since
        )
        for entry in export:
            if isinstance(entry, Entry):
                verifier.take(entry)
                advance(entry.sequence + 1 - header.first, header.last + 1 - header.first)
            else:
                verifier.report("damaged", None, entry)
        if fault := export.fault_of_seal(trusted.seals):
            verifier.report("seal", None, fault)
        notes = verifier.findings.notes
        if has_gaps:
            notes.append("it is a selection, so a gap in the stream would not show")
        if not trusted.seals:
            notes.append(
                "a JWKS cannot tell who sealed it, so it may have been cut and sealed anew; "
                "the keys from `capneg audit keys` can"
            )
        return _finish(verifier, trusted, against)


def _finish(verifier: Verifier, trusted: AuditKeys, against: str | None) -> Findings:
    if against is not None:
        with _opened(against) as earlier:
            for entry in earlier:
                if not isinstance(entry, Entry):
                    raise InvalidInput(entry, source=earlier.source)
                verifier.expect(entry)
            if fault := earlier.fault_of_seal(trusted.seals):
                raise InvalidInput(fault, source=earlier.source)
    return verifier.finish()


def _describe(findings: Findings) -> Iterator[str]:
    for each in findings.problems:
        where = "" if each.sequence is None else f"record {each.sequence}: "
        yield f"{each.kind:<10}{where}{each.message}"
    if unlisted := findings.problem_count - len(findings.problems):
        yield f"and {unlisted:,} more"
    state = "intact" if findings.intact else counted(findings.problem_count, "problem")
    extent = f", {findings.first} to {findings.last}" if findings.first <= findings.last else ""
    yield f"{state}: {counted(findings.records, 'record')}{extent}"
    if findings.unnamed:
        yield f"note: {findings.unnamed:,} of them are named by no later record"
    yield from (f"note: {note}" for note in findings.notes)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Export]:
    if path == "-":
        yield Export(cast("io.BufferedIOBase", sys.stdin.buffer), "standard input")
    else:
        with Path(path).open("rb") as file:
            yield Export(file, path)


@contextlib.contextmanager
def _destination(path: Path | None) -> Iterator[IO[str]]:
    """A file appears only once it is whole, and never in the place of another."""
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
