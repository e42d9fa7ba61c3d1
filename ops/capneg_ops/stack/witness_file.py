"""Where `capneg up` keeps its witness's marks, and what it can tell before NATS is asked.

The marks are outside `data/`, so they show an earlier copy of it. Two losses need more. A power cut
can take writes that are newer than the marks: it shows as a run that did not end, on another boot.
A copy of the whole folder brings its own marks: it shows in the change time of a file in `data/`,
which no program can set. A copy from before the folder had a witness has neither file: it shows in
a note in the user's state folder.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import secrets
import subprocess
import sys
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from capneg._clock import now_millis
from capneg._files import write_json, write_private
from capneg._paths import state_folder
from capneg_ops.admin.folder import Folder
from capneg_ops.stack.disk import flush
from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import InvalidInput
from capneg_workers import Loss, Marks

_UNSYNCED_MILLIS: Final = 120_000
"""NATS flushes its files at least this often."""

_log = logging.getLogger("capneg.up")


class _Record(Stored, frozen=True):
    """`boot` is null after a clean end, and `stamp` while the stamp is being renewed."""

    marks: Marks
    time: int
    boot: str | None
    stamp: int | None


class WitnessFile:
    def __init__(self, folder: Folder, issuer: str) -> None:
        self._identity = os.fsencode(f"{issuer} {folder.path.resolve()}\n")
        self._path = folder.path / "witness.json"
        self._stamp = folder.data / "stamp"
        self._record: _Record | None = None
        self._boot = _boot_id()
        self.loss = self._read()
        """What has happened to the folder since the last run."""

    async def load(self) -> Marks | None:
        return self._record.marks if self._record else None

    async def save(self, marks: Marks) -> None:
        """The folder is not flushed: after a power cut, any record of this run shows the loss."""
        stamp = self._record.stamp if self._record else None
        record = _Record(marks, now_millis(), self._boot, stamp)
        await asyncio.to_thread(write_json, self._path, record)
        self._record = record

    def renew_stamp(self, *, is_running: bool) -> None:
        """Its content changes too, so that a restore which skips equal files does not skip it."""
        if record := self._record:
            record = replace(record, time=now_millis(), boot=self._boot if is_running else None)
            self._write(replace(record, stamp=None))
            write_private(self._stamp, secrets.token_hex(8).encode())
            flush(self._stamp.parent)
            self._write(replace(record, stamp=self._stamp.stat().st_ctime_ns))

    def leave_note(self) -> None:
        """Call it once the folder has its stamp. It only warns if it cannot."""
        try:
            if not (note := self._note()).exists():
                note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_private(note, self._identity)
                flush(note.parent)
        except (OSError, RuntimeError) as error:
            problem = "a copy of this folder from before its upgrade would go unnoticed: %s"
            _log.warning(problem, error)

    def _note(self) -> Path:
        """Raises RuntimeError for a user without a home."""
        return state_folder() / "witnessed" / hashlib.sha256(self._identity).hexdigest()

    def _write(self, record: _Record) -> None:
        write_json(self._path, record)
        flush(self._path.parent)
        self._record = record

    def _read(self) -> Loss | None:
        stamp = self._stamp.stat().st_ctime_ns if self._stamp.exists() else None
        if stamp is None and not self._path.exists():
            with contextlib.suppress(OSError, RuntimeError):
                if self._note().exists():
                    return Loss("the stack's folder was put back from a copy without a witness", 0)
            return None
        try:
            record = decode_stored(self._path.read_bytes(), _Record, str(self._path))
        except (FileNotFoundError, InvalidInput):
            return Loss(f"{self._path.name} is missing or damaged, so the data may be a copy", 0)
        self._record = record
        since = record.time - (0 if record.boot is None else _UNSYNCED_MILLIS)
        if record.stamp not in (None, stamp):
            return Loss("the stack's data was put back from a copy", since)
        if record.boot not in (None, self._boot):
            cause = "the machine went down while the stack was running"
            return Loss(cause, since, is_power_cut=True)
        return None


def _boot_id() -> str:
    with contextlib.suppress(OSError):
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"]
            return subprocess.run(command, capture_output=True, text=True, check=False).stdout
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    # Then any run that did not end may have been a power cut.
    return secrets.token_hex(8)
