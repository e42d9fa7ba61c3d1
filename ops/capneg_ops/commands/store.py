"""`capneg store`: the streams' sizes and replicas, their backup and their restoration."""

import asyncio
import contextlib
import os
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from capneg._bus import Bus
from capneg_ops.commands import _inputs
from capneg_ops.commands._operating import operate
from capneg_ops.output import Exit, clock_time, print_json, table
from capneg_ops.streams.backup import Backup, Manifest, back_up
from capneg_ops.streams.replicas import Status, set_replicas, statuses
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.errors import InvalidInput
from capneg_workers.store import INBOX, Store


def status(arguments: Namespace) -> Exit:
    return _show(arguments, operate(arguments, lambda control: statuses(control.store)))


def replicas(arguments: Namespace) -> Exit:
    return _show(arguments, operate(arguments, lambda c: set_replicas(c.store, arguments.count)))


def backup(arguments: Namespace) -> Exit:
    is_piped = arguments.file == "-"
    if is_piped and (arguments.json or sys.stdout.isatty()):
        raise InvalidInput("a backup to - needs a pipe or a file, and no --json", code="usage")
    issuer = _inputs.credentials(arguments, OperatorCredentials).broker.issuer
    piped = contextlib.nullcontext(sys.stdout.buffer) if is_piped else None
    with piped or _new_file(Path(arguments.file)) as file:
        manifest = operate(arguments, lambda control: back_up(control.store, issuer, file))
    return _tell(arguments, "backed up", manifest, sys.stderr if is_piped else sys.stdout)


def restore(arguments: Namespace) -> Exit:
    operator = _inputs.credentials(arguments, OperatorCredentials)
    source = "standard input" if arguments.file == "-" else arguments.file

    async def load(found: Backup) -> None:
        # Not `open_store`, which would make the very streams that are to be restored.
        bus = Bus()
        await bus.open(operator.store, name="capneg-operator", inbox=INBOX)
        try:
            await found.restore(Store(bus), replace=arguments.replace, replicas=arguments.replicas)
        finally:
            await bus.shut()

    with _seekable(arguments.file) as file:
        found = Backup(file, source)
        if found.manifest.issuer != operator.broker.issuer:
            problem = "is another broker's; restore the keys that it was made with first"
            raise InvalidInput(problem, source=source)
        asyncio.run(load(found))
    return _tell(arguments, "restored", found.manifest, sys.stdout)


@contextlib.contextmanager
def _new_file(path: Path) -> Iterator[IO[bytes]]:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            path.unlink()
            raise


@contextlib.contextmanager
def _seekable(name: str) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() if name == "-" else Path(name).open("rb") as file:
        if name == "-":
            shutil.copyfileobj(sys.stdin.buffer, file)
        yield file


def _show(arguments: Namespace, found: list[Status]) -> Exit:
    if arguments.json:
        print_json([each._asdict() for each in found])
        return Exit.SUCCESS
    rows = [["STREAM", "MESSAGES", "MIB", "CAP", "REPLICAS"]]
    for each in found:
        cap = f"{each.max_bytes >> 20:,}" if each.max_bytes > 0 else "none"
        sizes = f"{each.messages:,}", f"{each.bytes / 2**20:,.1f}", cap
        rows.append([each.stream, *sizes, f"{each.current} of {each.replicas} current"])
    print("\n".join(table(rows, wrap=False)))
    return Exit.SUCCESS


def _tell(arguments: Namespace, done: str, manifest: Manifest, to: IO[str]) -> Exit:
    messages = {each.stream: each.messages for each in manifest.snapshots}
    if arguments.json:
        print_json({"time": manifest.time, "messages": messages})
    else:
        size = f"{sum(messages.values()):,} messages in {len(messages)} streams"
        print(f"{done} {size}, as of {clock_time(manifest.time)}", file=to)
    return Exit.SUCCESS
