"""What the guards have reported of their checks."""

from collections.abc import AsyncIterator

import msgspec

from capneg_schemas.canonical import UNREADABLE
from capneg_schemas.errors import InvalidInput
from capneg_schemas.messages import Report
from capneg_schemas.records import CallBatch
from capneg_schemas.signing import body_of
from capneg_schemas.stored import decode_stored
from capneg_workers.log import Entry, Log
from capneg_workers.sieve import Sifter
from capneg_workers.store import CALLS, Store


async def read_reports(store: Store) -> AsyncIterator[Report]:
    """Oldest first."""
    sifter = Sifter(_as_report, "the calls")
    async for entry in Log(store, CALLS).read(">"):
        if report := sifter.read(entry):
            yield report


def _as_report(entry: Entry) -> Report:
    source = f"the calls at {entry.sequence}"
    frame = decode_stored(entry.data, CallBatch, source).frame
    try:
        return msgspec.json.decode(body_of(frame.encode()), type=Report)
    except UNREADABLE as error:
        raise InvalidInput(str(error), source=source) from None
