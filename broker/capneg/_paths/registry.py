"""The files of the gateways that this user is running, so that each protects the others' too.

A client often starts several, and one server's tools may reach another gateway's request. Each
gateway lists its files in the user's state folder for as long as it runs.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple


class OwnFiles(NamedTuple):
    """Absolute paths. No tool may change any of them, or read those that are `secret`."""

    kept: list[str]
    secret: list[str]


def state_folder() -> Path:
    return Path(_state_folder())


def _state_folder() -> str:
    """As text, since `running` is asked for each call, and pathlib would be most of its time."""
    return f"{os.environ.get('XDG_STATE_HOME') or os.path.expanduser('~/.local/state')}/capneg"  # noqa: PTH111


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
    folder = f"{_state_folder()}/running"
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    for name in names:
        with contextlib.suppress(OSError, ValueError, TypeError):
            try:
                os.kill(int(name.partition("-")[0]), 0)
            except ProcessLookupError:
                Path(folder, name).unlink()
            else:
                yield _entry(folder, name)


@lru_cache(maxsize=256)
def _entry(folder: str, name: str) -> OwnFiles:
    """An entry has a random name and is written once. One that is half written raises."""
    return OwnFiles(**json.loads(Path(folder, name).read_bytes()))
