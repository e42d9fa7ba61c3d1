"""Notice that the store has gone back in time, and begin an epoch, which voids all earlier grants.

A witness remembers the epoch, and a mark for each stream: the sequence and time of the last message
that it has read there. The store has gone back if its epoch is lower, if a stream ends before its
mark or has another message there, if that message is gone for no reason, or if a sweep queue is
ahead of its stream. A stream may lose its oldest messages, or be missing for a while: neither says
anything.

A false alarm voids every grant. So a replicated stream counts only while its leader hears from a
majority, and must look wrong for longer than a new leader takes to catch up.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Collection
from typing import Final, Protocol, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from capneg._clock import now_millis
from capneg._tasks import end
from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import Error, Unavailable
from capneg_schemas.records import Epoch, Epochs
from capneg_workers.constants import MAX_STALE_SECONDS
from capneg_workers.store.history import History
from capneg_workers.store.jetstream import STORE_TIMEOUT_SECONDS, SWEEPERS, SWEPT, Store
from capneg_workers.store.layout import (
    CALLS,
    CONFIG,
    CONFIRMATIONS,
    DECISIONS,
    DOCUMENTS,
    GRANTS,
    METRICS,
    MISSES,
    RECEIPTS,
    REVOCATIONS,
    SEGMENTS,
    SPANS,
    STATUS,
    closed_subjects,
    is_ours,
    stream_of,
)
from capneg_workers.store.meters import GAPS, Gaps
from capneg_workers.store.registry import EPOCHS
from capneg_workers.store.streams import StreamReader, seconds_of
from capneg_workers.store.vouching import vouch_for_others

LOOK_SECONDS: Final = 1.0

_ANSWER_SECONDS: Final = 1.0
_DOUBT_SECONDS: Final = 2.0
_HEARD_NANOSECONDS: Final = 2.5e9
"""A leader sends a heartbeat each second, and none is replaced before 4 s of silence."""
_ESSENTIAL: Final = (stream_of(CONFIG), REVOCATIONS)
_PURGED: Final = (DECISIONS, CALLS, CONFIRMATIONS, GRANTS, stream_of(DOCUMENTS))
_EVER: Final = 0.001
"""The earliest time, as 0 stands for one that is not known."""
_TAGS: Final = (1 << 13) - 1
_UNWATCHED: Final = frozenset({stream_of(STATUS), stream_of(RECEIPTS), stream_of(MISSES), METRICS})
"""They hold nothing for long, and their loss allows nothing."""

_log = logging.getLogger("capneg.store")

T = TypeVar("T")


class Mark(Struct, frozen=True):
    """A message's sequence, and its time in Unix seconds by NATS's clock."""

    sequence: int
    time: float


class Marks(Stored, frozen=True):
    epoch: int = 0
    streams: dict[str, Mark] = {}


class Memory(Protocol):
    """Where a witness keeps its marks, which must not go back in time with the store."""

    async def load(self) -> Marks | None: ...

    async def save(self, marks: Marks) -> None: ...


class Loss(Struct, frozen=True):
    """`since` is as `Epoch.lost_since`. A power cut is a loss that left all that was synced."""

    cause: str
    since: int
    is_power_cut: bool = False


class _Peer(Struct):
    active: int = 0


class _Cluster(Struct):
    name: str = ""
    leader: str = ""
    replicas: list[_Peer] | None = None


class _Config(Struct):
    name: str
    num_replicas: int
    subjects: list[str] | None = None
    max_age: int = 0
    max_msgs_per_subject: int = 0


class _State(Struct):
    last_seq: int
    last_ts: str

    @property
    def last_time(self) -> float:
        return seconds_of(self.last_ts)


class _Stream(Struct):
    config: _Config
    state: _State
    cluster: _Cluster | None = None

    @property
    def is_closed(self) -> bool:
        return self.config.subjects == closed_subjects(self.config.name)

    @property
    def is_clustered(self) -> bool:
        return bool(self.cluster and self.cluster.name)

    @property
    def is_led(self) -> bool:
        cluster, count = self.cluster or _Cluster(), self.config.num_replicas
        heard = sum(0 < peer.active < _HEARD_NANOSECONDS for peer in cluster.replicas or ())
        return count == 1 or (bool(cluster.leader) and 2 * (1 + heard) > count)


class _Names(Struct):
    streams: list[str] | None


class _Delivered(Struct):
    stream_seq: int


class _Queue(Struct):
    delivered: _Delivered


def epoch_tag(number: int) -> int:
    """13 bits that tell an epoch from the store's others. Only the first epoch has 0."""
    return number and 1 + number % _TAGS


class Witness:
    """With no `memory`, it knows only what it has seen since it was made."""

    def __init__(self, store: Store, memory: Memory | None = None) -> None:
        self._store = store
        self._memory = memory
        self._marks: Marks | None = None
        self._saved: Marks | None = None
        self._settled: dict[str, _State] = {}
        """The states that the marks were made from. While one lasts, no message need be read."""
        self._looking = asyncio.Lock()
        self._checked_on: int | None = None
        """The count of reconnections when all was last found in order."""
        self._doubted_since: float | None = None
        self._loss: Loss | None = None
        """One that is certain, and has no epoch yet."""
        self._is_beginning = False
        """Whether the epoch for that loss may have been stored, though that was not confirmed."""
        self._check: asyncio.Task[Marks] | None = None
        self._caches_expire = 0.0

    async def look(self, only: Collection[str] = (), *, loss: Loss | None = None) -> Marks:
        """Check the store, begin an epoch if it has gone back, and save the new marks.

        Raises Unavailable while it cannot tell. `only` narrows the check to some streams, unless
        the connection is new. `loss` is one that the caller knows of in another way.
        """
        async with self._looking:
            self._loss = self._loss or loss
            return await self._look(only if self._is_checked else ())

    async def vouch(self) -> None:
        """Return once the store was found in order on this connection, and no cache is older than
        its epoch. Usually that is at once."""
        while not self._is_checked:
            # Callers share one look, so that none waits for the failures of all the others.
            if self._check is None or self._check.done():
                self._check = asyncio.create_task(self.look())
                self._check.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.shield(self._check)
        if (wait := self._caches_expire - time.monotonic()) > 0:
            await asyncio.sleep(wait)

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(LOOK_SECONDS)
                with contextlib.suppress(Error):
                    await self.look()
        finally:
            await end(self._check)

    @property
    def _is_checked(self) -> bool:
        return self._checked_on == self._store.bus.stats["reconnects"]

    async def _look(self, only: Collection[str]) -> Marks:
        if self._marks is None and self._memory:
            self._marks = self._saved = await self._memory.load()
        connection = self._store.bus.stats["reconnects"]
        # A doubt counts only while every look renews it.
        started = time.monotonic()
        doubted_since, self._doubted_since = self._doubted_since or started, None
        while True:
            try:
                epoch = (await stored_epochs(self._store)).current
            except Unavailable:
                self._checked_on = None
                raise
            if self._marks is None or epoch > self._marks.epoch:
                self._enter(epoch)
            known = self._marks or Marks()
            queues = {} if self._is_checked else await self._queues()
            streams = await self._streams(known, only)
            found = await self._judge(known, epoch, streams, queues)
            if found is None and self._loss is None:
                break
            self._checked_on = None
            may_lag = self._loss is None and any(each.is_clustered for each in streams.values())
            if may_lag and started < doubted_since + _DOUBT_SECONDS:
                self._doubted_since = doubted_since
                raise _unchecked("a server is behind")
            self._loss, self._is_beginning = _together(self._loss, found), True
            # An epoch that has begun meanwhile is another witness's answer to the same loss.
            await begin_epoch(self._store, self._loss, known.epoch, unless_begun=True)
        marks = await self._new_marks(known, streams)
        if connection != self._store.bus.stats["reconnects"]:
            raise _unchecked("the connection to it was lost")
        self._marks = seen = Marks(epoch, marks)
        self._settled |= {name: each.state for name, each in streams.items() if name in marks}
        self._store.epoch, self._checked_on = epoch, connection
        if self._memory and seen != self._saved:
            await self._memory.save(seen)
            self._saved = seen
        return seen

    def _enter(self, epoch: int) -> None:
        if self._marks is not None:
            self._caches_expire = time.monotonic() + MAX_STALE_SECONDS
        if self._is_beginning:
            self._loss, self._is_beginning = None, False
        self._marks, self._settled = Marks(epoch), {}

    async def _new_marks(self, known: Marks, streams: dict[str, _Stream]) -> dict[str, Mark]:
        """Takes out of `streams` those that do not answer, which so keep their marks.

        NATS 2.15 counts a write that failed on a full disk as the last sequence, until it restarts.
        Nothing tells that from a message that was purged or deleted, so a mark moves only to a
        message that can be read.
        """
        marks = dict(known.streams)

        async def advance(name: str, stream: _Stream) -> None:
            state, mark = stream.state, marks.setdefault(name, Mark(0, 0))
            if stream.is_closed:
                del marks[name]
            elif state.last_seq != mark.sequence and self._settled.get(name) != state:
                try:
                    if entry := await StreamReader(self._store, name).at(state.last_seq):
                        marks[name] = Mark(entry.sequence, entry.time)
                except Unavailable:
                    del streams[name]

        await asyncio.gather(*(advance(*each) for each in streams.items()))
        if silent := [name for name in _ESSENTIAL if name not in streams]:
            raise _unchecked(f"{silent[0]} cannot be read")
        return marks

    async def _streams(self, known: Marks, only: Collection[str]) -> dict[str, _Stream]:
        """Those that answer with authority."""

        async def read(names: Collection[str]) -> dict[str, _Stream | None]:
            asked = (self._ask(f"STREAM.INFO.{name}", _Stream) for name in names)
            return dict(zip(names, await asyncio.gather(*asked), strict=True))

        if only:
            found = await read({*only, *_ESSENTIAL} - _UNWATCHED)
        else:
            listed, found = await asyncio.gather(
                self._ask("STREAM.NAMES", _Names), read({*known.streams, *_ESSENTIAL})
            )
            names = {name for name in (listed and listed.streams) or () if is_ours(name)}
            if listed and not names.issuperset(_ESSENTIAL):
                # It is being restored, so nothing that was found before still holds.
                self._checked_on = None
            found |= await read(names - found.keys() - _UNWATCHED)
        streams = {name: stream for name, stream in found.items() if stream and stream.is_led}
        if silent := [name for name in _ESSENTIAL if name not in streams]:
            raise _unchecked(f"{silent[0]} is missing, or has no leader")
        return streams

    async def _queues(self) -> dict[str, int]:
        """How far each has got. Read before the streams, which only grow meanwhile."""
        asked = (self._ask(f"CONSUMER.INFO.{name}.{SWEEPERS}", _Queue) for name in SWEPT)
        found = zip(SWEPT, await asyncio.gather(*asked), strict=True)
        return {name: queue.delivered.stream_seq for name, queue in found if queue}

    async def _ask(self, what: str, kind: type[T]) -> T | None:
        """None for no answer, and for an error."""
        with (
            contextlib.suppress(Unavailable, msgspec.DecodeError),
            self._store.reaching(expects_answer=False),
        ):
            reply = await self._store.bus.request(f"$JS.API.{what}", b"", _ANSWER_SECONDS)
            return msgspec.json.decode(reply.data, type=kind)
        return None

    async def _judge(
        self, known: Marks, epoch: int, streams: dict[str, _Stream], queues: dict[str, int]
    ) -> Loss | None:
        """Takes out of `streams` those that cannot be judged now, which so keep their marks."""
        behind: dict[str, float] = {}
        for name, stream in list(streams.items()):
            mark, state = known.streams.get(name, Mark(0, 0)), stream.state
            try:
                if not stream.is_closed and await self._has_lost(name, stream, mark):
                    behind[name] = await self._last_kept(name, mark.time)
                elif queues.get(name, 0) > state.last_seq:
                    behind[name] = max(0, state.last_time)
            except Unavailable:
                if name in _ESSENTIAL:
                    raise
                del streams[name]
        if epoch < known.epoch:
            config = stream_of(CONFIG)
            behind.setdefault(config, await self._last_kept(config, known.epoch / 1000))
        if not behind:
            return None
        times = list(behind.values())
        times += await self._last_listed() if SEGMENTS in behind else []
        times += await self._first_unarchived() if stream_of(DOCUMENTS) in behind else []
        cause = f"{', '.join(sorted(behind))} lost messages that had been acknowledged"
        # A stream that has kept nothing cannot say since when.
        return Loss(cause, int(1000 * min(filter(None, times), default=0)))

    async def _has_lost(self, name: str, stream: _Stream, mark: Mark) -> bool:
        state, reader = stream.state, StreamReader(self._store, name)
        if state.last_seq < mark.sequence:
            return True
        if not mark.sequence or (self._is_checked and self._settled.get(name) == state):
            return False
        if entry := await reader.at(mark.sequence):
            return entry.time != mark.time
        if self._is_checked:
            return False
        # A restarted NATS whose index outlived its messages still counts them.
        return not _may_have_dropped(name, stream.config, await reader.extent(), mark)

    async def _last_listed(self) -> list[float]:
        """Where the archive ends, for each log that was purged beyond it. What the lost segments
        held is older than their entries in the catalog."""
        history, times = History(self._store), []
        for log in (*await history.logs(), history.calls, history.confirmations):
            listed = await history.archive.segments(log.name)
            last, since = (listed[-1].last, listed[-1].last_time) if listed else (log.origin, _EVER)
            if (await log.in_stream()).start > last + 1:
                times.append(since)
        return times

    async def _first_unarchived(self) -> list[float]:
        """The time of each partition's oldest record that needs the bucket of documents. If a
        document's latest write is lost, NATS 2.9 has also dropped the one that it replaced."""
        logs = await History(self._store).logs()
        return [entry.time for log in logs for entry in await log.stream.first(1, ">", 0)]

    async def _last_kept(self, name: str, before: float) -> float:
        reader = StreamReader(self._store, name)
        sequence = await reader.last_before(before)
        entry = await reader.at(sequence) if sequence else None
        return entry.time if entry else 0


async def begin_epoch(
    store: Store,
    loss: Loss,
    known: int,
    *,
    unless_begun: bool = False,
    queues: Collection[str] = SWEPT,
) -> None:
    """Void every grant, with an epoch above `known`, which is the highest that the caller has seen.

    The sweep `queues` are made anew first, as one that is ahead would skip the epoch's own entry.
    They start where the streams end before that entry, so a second caller drops nothing from them.
    """
    ends = {name: await StreamReader(store, name).last_sequence() for name in queues}

    def extended(held: Epochs | None) -> Epochs:
        held = held or Epochs()
        if unless_begun and held.current > known:
            return held
        now, taken = now_millis(), {epoch_tag(each.number) for each in held.epochs[-100:]}
        number = max(known + 1, held.current + 1, now)
        while epoch_tag(number) in (*taken, epoch_tag(known)):
            number += 1
        return Epochs((*held.epochs, Epoch(number, now, min(loss.since, now), loss.cause)))

    if unless_begun and (await stored_epochs(store)).current > known:
        return
    for name, last in ends.items():
        await store.remake_queue(name, after=last)
    gap = {"power_cut" if loss.is_power_cut else "lost": now_millis()}
    await store.edit(CONFIG, GAPS, Gaps, lambda held: replace(held or Gaps(), **gap))
    await store.edit(CONFIG, EPOCHS, Epochs, extended)
    _log.warning("the store has gone back in time, so all earlier grants are void: %s", loss.cause)


@contextlib.asynccontextmanager
async def witnessing(store: Store, memory: Memory | None = None) -> AsyncIterator[None]:
    """Inside, `Store.vouch` waits for a witness of this process's own, and so do new workers."""
    witness = Witness(store, memory)
    store.voucher = witness.vouch
    with contextlib.suppress(Unavailable):
        await witness.look()
    await vouch_for_others(store)
    task = asyncio.create_task(witness.run())
    try:
        yield
    finally:
        await end(task)


async def end_by_majority(store: Store, name: str) -> int:
    """The stream's last sequence. A leader that is cut off goes on answering for a while, though
    another may have been elected and have stored more, so its word raises Unavailable."""
    with store.reaching():
        reply = await store.bus.request(f"$JS.API.STREAM.INFO.{name}", b"", STORE_TIMEOUT_SECONDS)
    with contextlib.suppress(msgspec.DecodeError):
        if (stream := msgspec.json.decode(reply.data, type=_Stream)).is_led:
            return stream.state.last_seq
    problem = f"{name} is missing, or has no leader that hears from a majority"
    raise Unavailable(problem, code="store_unavailable")


async def stored_epochs(store: Store) -> Epochs:
    """Read from the bucket's stream, so the store need not be prepared."""
    entry = await StreamReader(store, stream_of(CONFIG)).latest(f"$KV.{CONFIG}.{EPOCHS}")
    return decode_stored(entry.data, Epochs, EPOCHS) if entry and entry.data else Epochs()


def _may_have_dropped(name: str, config: _Config, extent: range, mark: Mark) -> bool:
    """Whether the marked message can have been replaced, deleted, purged or aged out."""
    is_spent = name == REVOCATIONS and mark.time < time.time() - SPANS[0] / 2
    has_later = extent.stop > mark.sequence + 1
    if name == SEGMENTS or (has_later and (is_spent or config.max_msgs_per_subject > 0)):
        return True
    # Half the age, as this clock may not be NATS's.
    is_old = 0 < config.max_age / 2e9 < time.time() - mark.time
    return extent.start > mark.sequence and (is_old or name.startswith(_PURGED))


def _together(told: Loss | None, found: Loss | None) -> Loss:
    """The first one's cause, and the earlier time."""
    first, *_ = losses = [each for each in (told, found) if each]
    return replace(first, since=min((each.since for each in losses if each.since), default=0))


def _unchecked(why: str) -> Unavailable:
    problem = f"cannot tell yet whether the store has lost anything: {why}"
    return Unavailable(problem, code="store_unavailable")
