"""Read past a message that is no record, as a stream lets nobody delete one."""

import logging
from collections.abc import Callable
from typing import Final, Generic, TypeVar

from capneg_schemas.errors import InvalidInput
from capneg_workers.log import Entry

_MOST_WARNINGS: Final = 10

_log = logging.getLogger("capneg.audit")

T = TypeVar("T")


class Sifter(Generic[T]):
    """A record of a newer format still raises, as it may be a grant that has to be revoked."""

    def __init__(self, decode: Callable[[Entry], T], stream: str) -> None:
        self._decode = decode
        self._stream = stream
        self.skipped: set[int] = set()

    def read(self, entry: Entry) -> T | None:
        try:
            return self._decode(entry)
        except InvalidInput as error:
            if error.field == "format":
                raise
        place = entry.sequence
        if place not in self.skipped and len(self.skipped) < _MOST_WARNINGS:
            _log.warning("message %d of %s is no record, and is skipped", place, self._stream)
        self.skipped.add(place)
        return None
