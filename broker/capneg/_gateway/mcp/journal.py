"""The local log of `wrap`: a line for people on standard error, and JSON Lines in a file."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from capneg._clock import now_millis
from capneg._gateway.jsonrpc import encode
from capneg._gateway.permit import Item
from capneg._messages import printable
from capneg_schemas.decision import Decision
from capneg_schemas.errors import Denied
from capneg_schemas.stored import FORMAT

_log = logging.getLogger("capneg")


class Journal:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        # A file that cannot be written is bad input now, and not a surprise later.
        self._append(b"")

    def decision(self, grant_id: str | None, provider: str, decision: Decision) -> None:
        self._write(event="decision", grant_id=grant_id, provider=provider, **decision.to_dict())

    def call(
        self, grant_id: str | None, items: Sequence[Item], denial: Denied | None, observed: bool
    ) -> None:
        spelled = [f"{kind}:{item}"[:1024] for kind, item in items]
        if denial is None and len(items) > 1:
            _log.info("allowed: %s", printable(" ".join(spelled[1:17])))
        outcome = {"denied": denial.code, "message": str(denial)} if denial else {}
        allowed = denial is None or observed
        self._write(event="call", grant_id=grant_id, items=spelled, allowed=allowed, **outcome)

    def _write(self, **entry: object) -> None:
        try:
            self._append(encode({"format": FORMAT, "time": now_millis(), **entry}) + b"\n")
        except OSError as error:
            _log.warning("%s: an entry is lost: %s", self._path, error.strerror)

    def _append(self, line: bytes) -> None:
        # Opened each time, so that the file can be rotated.
        if self._path:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            with os.fdopen(os.open(self._path, flags, 0o600), "ab", buffering=0) as file:
                file.write(line)
