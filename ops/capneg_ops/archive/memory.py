"""The archiver's memory as a witness of the store. It also says whose the archive is."""

import logging
import math
import time
from typing import Final

from capneg_ops.archive.storage import Storage
from capneg_schemas.encoding import Stored, decode_stored, encode
from capneg_schemas.errors import InvalidInput
from capneg_workers import Marks

_NAME: Final = "witness.json"
_REMOTE_SECONDS: Final = 10
"""Between writes to an object store, where each is paid for."""

_log = logging.getLogger("capneg.archiver")


class _Kept(Stored, frozen=True):
    issuer: str
    marks: Marks


class ArchiveMemory:
    def __init__(self, storage: Storage, issuer: str) -> None:
        self._storage = storage
        self._issuer = issuer
        self._unsaved: Marks | None = None
        self._saved_epoch: int | None = None
        self._due = -math.inf

    async def load(self) -> Marks | None:
        """Raises InvalidInput for another broker's archive, whose files could be taken for ours."""
        try:
            data = await self._storage.get(_NAME)
            kept = decode_stored(data, _Kept, f"{self._storage.location}/{_NAME}")
        except FileNotFoundError:
            return None
        except InvalidInput as error:
            _log.warning("%s; it is written anew", error)
            return None
        if kept.issuer != self._issuer:
            problem = f"is the archive of another broker, {kept.issuer}; give each its own"
            raise InvalidInput(problem, source=self._storage.location)
        return kept.marks

    async def save(self, marks: Marks) -> None:
        """A new epoch is written at once, and other marks with the next `flush`."""
        self._unsaved = marks
        if marks.epoch != self._saved_epoch:
            await self.flush(at_once=True)

    async def flush(self, *, at_once: bool = False) -> None:
        if (marks := self._unsaved) and (at_once or time.monotonic() >= self._due):
            await self._storage.put(_NAME, encode(_Kept(self._issuer, marks)))
            self._saved_epoch = marks.epoch
            self._unsaved = None if self._unsaved is marks else self._unsaved
            self._due = time.monotonic() + (0 if self._storage.folder else _REMOTE_SECONDS)
