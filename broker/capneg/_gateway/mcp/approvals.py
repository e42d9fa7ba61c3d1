"""The tool definitions that are approved for a wrapped server, kept in a file between its runs."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from capneg._files import write_json
from capneg._gateway.mcp.offer import Tool
from capneg._paths import state_folder
from capneg._readers import order_free_digest
from capneg._upstream import encode
from capneg_schemas.encoding import Stored, decode_stored, digest
from capneg_schemas.errors import Denied, InvalidInput


class WaitingTool(Struct, frozen=True):
    digest: str
    definition: str
    """As JSON text, for the operator to read."""

    @property
    def form(self) -> str:
        return order_free_digest(json.loads(self.definition))


class _Contents(Stored, frozen=True, kw_only=True):
    approved: dict[str, tuple[str, ...]]
    """By name: the digest of each approved definition, and of its order-free form."""
    waiting: dict[str, WaitingTool] = {}


class ApprovalFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def for_command(cls, words: Sequence[str]) -> "ApprovalFile":
        """By the command or the URL, since a server can change its name."""
        name = digest(encode(list(words))).rpartition(":")[2][:16]
        return cls(state_folder() / "approvals" / f"{name}.json")

    def unapproved(self, tools: Sequence[Tool]) -> frozenset[str]:
        """The first definitions that it is shown are trusted. Any other is noted as waiting."""
        if not (tools or self.path.exists()):
            # The server's tools may be yet to come.
            return frozenset()
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._locked():
            if not self.path.exists():
                write_json(self.path, _Contents(approved={t.name: (t.digest,) for t in tools}))
            stored = self._read()
            approved, waiting = dict(stored.approved), {}
            for tool in tools:
                known = approved.get(tool.name, ())
                if tool.digest in known or tool.form in known:
                    approved[tool.name] = tuple(dict.fromkeys((*known, tool.form)))
                elif (noted := stored.waiting.get(tool.name)) and noted.form == tool.form:
                    waiting[tool.name] = noted
                else:
                    waiting[tool.name] = WaitingTool(tool.digest, encode(tool.definition).decode())
            if (now := _Contents(approved=approved, waiting=waiting)) != stored:
                write_json(self.path, now)
        return frozenset(waiting)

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
                digests = *approved.get(tool, ()), entry.digest, entry.form
                approved[tool] = tuple(dict.fromkeys(digests))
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
