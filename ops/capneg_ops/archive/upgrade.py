"""Change the streams of a store of format 1, so that the archiver can keep it running.

Its logs deny purging, and NATS lets nobody take that back. So each is made anew, once, at the same
sequence. It takes no writes for that moment, and callers retry.
"""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Final

from capneg_ops.jetstream import Json, on_stream, purge_through, stream_names, update_stream
from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import Error, InvalidInput
from capneg_schemas.signing import PrivateKey, body_of
from capneg_workers import (
    CALLS,
    DECISIONS,
    DOCUMENTS,
    NOTICES,
    NOTICES_OF_A_PAIR,
    REVOCATIONS,
    SEGMENTS,
    STATUS,
    Log,
    Store,
    closed_subjects,
    remaking_key,
    stream_of,
    subjects_of,
)

_PASSES_WHILE_OPEN: Final = 3

_log = logging.getLogger("capneg.archiver")


class _Remaking(Stored, frozen=True):
    """All of the stream is archived, and it is to be made again with these."""

    config: Json
    last_sequence: int


class _SealedRemaking(Stored, frozen=True):
    """Workers can write to its bucket too."""

    frame: str


async def lift_limits(store: Store) -> None:
    """Take the caps off what cannot be archived, and let no agent push out another's entries."""
    if (await on_stream(store, "INFO", CALLS))["config"]["discard"] == "new":
        return
    for stream in (REVOCATIONS, stream_of(DOCUMENTS)):
        try:
            await update_stream(store, stream, max_bytes=-1)
        except InvalidInput as error:
            _log.warning("%s keeps its cap: %s", stream, error)
    await update_stream(store, NOTICES, max_msgs_per_subject=NOTICES_OF_A_PAIR)
    await update_stream(store, CALLS, discard="new")


async def remake(
    store: Store, seal: PrivateKey, log: Log, archive: Callable[[int], Awaitable[bool]]
) -> None:
    """`archive` lists a segment up to a position, and returns False when there is none to list."""
    for _ in range(_PASSES_WHILE_OPEN):
        last = await log.stream.last_sequence()
        while await archive(last):
            pass
    try:
        await update_stream(store, log.name, subjects=closed_subjects(log.name))
        # A write that was under way can still land.
        while await archive(last := await log.stream.last_sequence()):
            pass
        config = (await on_stream(store, "INFO", log.name))["config"]
        await store.sync(SEGMENTS)
        frame = seal.frame("remaking", _Remaking(config, last))
        await store.put(STATUS, remaking_key(log.name), _SealedRemaking(frame.decode()))
        await store.sync(stream_of(STATUS))
    finally:
        # If this fails too, the archiver's next round does it.
        with contextlib.suppress(Error):
            await resume(store, seal)


async def resume(store: Store, seal: PrivateKey) -> None:
    """Finish making a log anew, or open it again if it was closed and not wholly archived."""
    present = await stream_names(store)
    for name in (DECISIONS, CALLS):
        if note := await store.get(STATUS, remaking_key(name)):
            if (remaking := _unsealed(note, seal)) and remaking.config["name"] == name:
                await _make_anew(store, name, remaking, is_present=name in present)
            with store.reaching():
                await (await store.jetstream.key_value(STATUS)).delete(remaking_key(name))
        config = (await on_stream(store, "INFO", name))["config"]
        if config["subjects"] == closed_subjects(name):
            await update_stream(store, name, subjects=subjects_of(name))


async def _make_anew(store: Store, name: str, remaking: _Remaking, *, is_present: bool) -> None:
    info = await on_stream(store, "INFO", name) if is_present else None
    if info and info["config"].get("deny_purge"):
        # Unless another archiver has opened it again meanwhile.
        found = info["config"]["subjects"], info["state"]["last_seq"]
        if found == (remaking.config["subjects"], remaking.last_sequence):
            await on_stream(store, "DELETE", name)
            info = None
    if info is None:
        info = await on_stream(store, "CREATE", name, remaking.config | {"deny_purge": False})
    if not info["config"].get("deny_purge"):
        await purge_through(store, name, remaking.last_sequence)
        await store.sync(name)
        _log.info("%s can be purged now", name)


def _unsealed(note: bytes, seal: PrivateKey) -> _Remaking | None:
    with contextlib.suppress(InvalidInput):
        frame = decode_stored(note, _SealedRemaking, "a note").frame.encode()
        if seal.public.has_signed("remaking", frame):
            return decode_stored(body_of(frame), _Remaking, "a note")
    return None
