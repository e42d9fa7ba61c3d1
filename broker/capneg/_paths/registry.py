"""The files of the gateways that this user is running, so that each protects the others' too.

A client often starts several, and one server's tools may reach another gateway's request. Each
gateway lists its files in the user's state folder for as long as it runs.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class OwnFiles(NamedTuple):
    """Absolute paths. No tool may change any of them, or read those that are `secret`."""

    kept: list[str]
    secret: list[str]


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "capneg")


@contextlib.contextmanager
def registered(files: OwnFiles) -> Iterator[None]:
    # Imported on use: the hook loads this module for every call.
    import logging
    import tempfile

    folder = state_folder() / "running"
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            entry = tempfile.NamedTemporaryFile("w", dir=folder, prefix=f"{os.getpid()}-")  # noqa: SIM115
            json.dump(files._asdict(), stack.enter_context(entry))
            entry.flush()
        except OSError as error:
            problem = "other gateways and the hook cannot be told to protect this one's files: %s"
            logging.getLogger("capneg").warning(problem, error)
        yield


def running() -> Iterator[OwnFiles]:
    """A gateway that was killed leaves its entry behind, so its process must still exist."""
    for entry in (state_folder() / "running").glob("*-*"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            try:
                os.kill(int(entry.name.partition("-")[0]), 0)
            except ProcessLookupError:
                entry.unlink()
            else:
                yield OwnFiles(**json.loads(entry.read_bytes()))
