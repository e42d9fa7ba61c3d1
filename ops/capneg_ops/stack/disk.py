"""The disk under a local stack: flush NATS's files to it, and tell whether it is full."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Final

_ROOM_BYTES: Final = 8 << 20
"""NATS is not started with less, as it rewrites some of its files when it starts."""


def has_room(folder: Path) -> bool:
    return shutil.disk_usage(folder).free >= _ROOM_BYTES


def flush(path: Path) -> None:
    """A file, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # On macOS, fsync leaves the data in the drive's cache.
        if command := getattr(fcntl, "F_FULLFSYNC", None):
            fcntl.fcntl(descriptor, command)
        else:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


class StreamFiles:
    """NATS writes a message to its file before it acknowledges it, so any process can flush it."""

    def __init__(self, data: Path) -> None:
        self._data = data
        self._flushed: dict[Path, dict[Path, tuple[int, int, int]]] = {}

    def flush(self, streams: Collection[str] | None = None) -> None:
        """Those streams or all, with the folders above them. It blocks."""
        folders = list(self._data.glob("jetstream/*/streams/*"))
        if missing := set(streams or ()) - {folder.name for folder in folders}:
            raise FileNotFoundError(f"{self._data} has no folder for {min(missing)}")
        for folder in folders:
            if streams is None or folder.name in streams:
                self._flush_stream(folder)

    def _flush_stream(self, folder: Path) -> None:
        before, now = self._flushed.get(folder, {}), {}
        for path in _files_then_folders(folder):
            # NATS removes a file when all its messages have gone.
            with contextlib.suppress(FileNotFoundError):
                facts = path.stat()
                now[path] = facts.st_ino, facts.st_size, facts.st_mtime_ns
                # A folder's time is too coarse to show each new name.
                has_new_name = path.is_dir() and not now.keys() <= before.keys()
                if now[path] != before.get(path) or has_new_name:
                    flush(path)
        if now.get(folder) != before.get(folder):
            for parent in folder.parents[: len(folder.relative_to(self._data).parts) + 1]:
                flush(parent)
        self._flushed[folder] = now


def _files_then_folders(stream: Path) -> Iterator[Path]:
    """Without its consumers, which are made anew after a loss."""
    for folder in (stream / "msgs", stream):
        yield from (path for path in folder.glob("*") if path.is_file())
        yield folder
