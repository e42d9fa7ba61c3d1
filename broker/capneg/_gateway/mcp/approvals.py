"""The tool definitions that are approved for a wrapped server, kept in a file between its runs."""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from capneg._files import write_json
from capneg._paths import state_folder
from capneg._readers import tool_digest
from capneg._upstream import encode
from capneg.engine import unapproved
from capneg_schemas.documents import Descriptor
from capneg_schemas.encoding import Stored, decode_stored, digest
from capneg_schemas.errors import Denied, InvalidInput


class WaitingTool(Struct, frozen=True):
    digest: str
    definition: str
    """As JSON text, for the operator to read."""


class _Contents(Stored, frozen=True, kw_only=True):
    approved: dict[str, tuple[str, ...]]
    """By name. A server may word one tool differently for different clients."""
    waiting: dict[str, WaitingTool] = {}


class ApprovalFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def for_command(cls, words: Sequence[str]) -> "ApprovalFile":
        """By the command, since a server can change its name."""
        name = digest(encode(list(words))).rpartition(":")[2][:16]
        return cls(state_folder() / "approvals" / f"{name}.json")

    def unapproved(self, offer: Descriptor, listing: Sequence[Any]) -> frozenset[str]:
        """The first definitions that it is shown are trusted. Any other is noted as waiting."""
        pins = offer.tool_digests
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._locked():
            if not self.path.exists():
                write_json(self.path, _Contents(approved={k: (v,) for k, v in pins.items()}))
            stored = self._read()
            standing = {k: v for k, v in pins.items() if v in stored.approved.get(k, ())}
            names = unapproved(offer, standing)
            waiting = {
                tool["name"]: WaitingTool(tool_digest(tool), encode(tool).decode())
                for tool in listing
                if isinstance(tool, dict) and str(tool.get("name")) in names
            }
            if waiting != stored.waiting:
                write_json(self.path, replace(stored, waiting=waiting))
        return names

    def waiting(self) -> Mapping[str, WaitingTool]:
        return self._read().waiting

    def approve(self, tools: Sequence[str], shown_digest: str | None) -> None:
        """All of them, or none."""
        with self._locked():
            stored = self._read()
            approved, waiting = dict(stored.approved), dict(stored.waiting)
            for tool in dict.fromkeys(tools):
                entry = waiting.pop(tool, None)
                if entry is None:
                    raise InvalidInput(f"{tool!r} is not waiting for approval", code="not_found")
                if shown_digest not in (None, entry.digest):
                    problem = f"{tool!r} has changed again: its digest is {entry.digest}"
                    raise Denied(problem, code="tool_changed")
                approved[tool] = (*approved.get(tool, ()), entry.digest)
            write_json(self.path, _Contents(approved=approved, waiting=waiting))

    def _read(self) -> _Contents:
        return decode_stored(self.path.read_bytes(), _Contents, str(self.path))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The file is replaced whole, so the lock is on its folder."""
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)
