"""Read a JetStream stream by subject, and decode its entries.

A reader remembers no position between calls, so any worker can go on from where another stopped.
"""

import asyncio
import contextlib
import heapq
import logging
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from datetime import UTC, datetime
from time import monotonic
from typing import Any, Final, Generic, NamedTuple, TypeVar

import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import APIError

from capneg_schemas.encoding import Stored, decode_stored
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_workers.store.jetstream import STORE_TIMEOUT_SECONDS, Store
from capneg_workers.store.layout import stream_of

_FEW: Final = 8
"""Up to this many entries are quicker to read one by one than through a consumer."""
_NO_MESSAGE: Final = 10037
_SILENCE_SECONDS: Final = 0.2
_CONSUMER_SECONDS: Final = 1
_WITHOUT_CONSUMERS_SECONDS: Final = 10
_BATCH: Final = 256
_BATCH_BYTES: Final = 16 << 20
_CHUNK_BYTES: Final = 1 << 20

_MOST_WARNINGS: Final = 10

_log = logging.getLogger("capneg.audit")

T = TypeVar("T")
_Value = TypeVar("_Value", bound=Stored)


class StreamEntry(NamedTuple):
    sequence: int
    time: float
    """Unix seconds, by the server's clock."""
    subject: str
    data: bytes

    @classmethod
    def of(cls, message: Msg) -> "StreamEntry":
        facts = message.metadata
        time = facts.timestamp.timestamp()
        return cls(facts.sequence.stream, time, message.subject, message.data)


class _Stored(msgspec.Struct):
    seq: int
    time: str
    subject: str
    data: bytes = b""


def seconds_of(moment: str) -> float:
    """Rounded as nats-py rounds a consumer's messages, so that an entry has one time."""
    whole, _, fraction = moment.removesuffix("Z").partition(".")
    seconds = int(datetime.fromisoformat(f"{whole}Z").timestamp())
    nanoseconds = seconds * 10**9 + int(fraction.ljust(9, "0"))
    return datetime.fromtimestamp(nanoseconds / 1e9, UTC).timestamp()


class _Response(msgspec.Struct):
    message: _Stored | None = None
    error: dict[str, Any] | None = None


class StreamReader:
    def __init__(self, store: Store, stream: str) -> None:
        self._store = store
        self._stream = stream
        self._no_consumer_until = 0.0

    async def server_time(self) -> float | None:
        """NATS 2.9 tells it to a reader only by stamping a new consumer. None if it made none."""
        if (consumer := await self._new_consumer(None, 0)) is None:
            return None
        with contextlib.suppress(Unavailable), self._store.reaching(expects_answer=False):
            await self._store.jetstream.delete_consumer(self._stream, consumer.name)
        return consumer.created.timestamp()

    async def last_sequence(self) -> int:
        with self._store.reaching():
            return (await self._store.jetstream.stream_info(self._stream)).state.last_seq

    async def at(self, sequence: int) -> StreamEntry | None:
        return await self._get(seq=sequence)

    async def latest(self, subject: str) -> StreamEntry | None:
        return await self._get(last_by_subj=subject)

    async def last_before(self, time: float) -> int:
        """The sequence after which every entry is from that time or later."""
        first = await self._next(">", 0)
        if first is None:
            return 0
        low = first.sequence - 1
        high = low if first.time >= time else await self.last_sequence()
        while low < high:
            middle = (low + high + 1) // 2
            entry = await self._next(">", middle - 1)
            low, high = (middle, high) if entry and entry.time < time else (low, middle - 1)
        return low

    async def read(self, subject: str, after: int = 0) -> AsyncGenerator[StreamEntry, None]:
        """Every entry on the subject, which may have wildcards, up to the stream's present end."""
        singles, end = 0, sys.maxsize
        # Only a direct look-up decides that there is no more. A consumer just speeds up long reads.
        while after < end and (entry := await self._next(subject, after)):
            yield entry
            after, singles = entry.sequence, singles + 1
            if singles == _FEW:
                # Without this, a reader that is no faster than the writers would never finish.
                end = await self.last_sequence()
            if singles % (2 * _FEW) == _FEW:
                async with contextlib.aclosing(self._in_batches(subject, after)) as entries:
                    async for entry in entries:
                        if entry.sequence > end:
                            return
                        yield entry
                        after = entry.sequence

    async def extent(self) -> range:
        """The sequences from its oldest entry to its newest."""
        with self._store.reaching():
            state = (await self._store.jetstream.stream_info(self._stream)).state
        return range(max(1, state.first_seq), state.last_seq + 1)

    async def within(self, places: range) -> AsyncGenerator[StreamEntry, None]:
        """Oldest first, in batches."""
        if not places:
            return
        async with contextlib.aclosing(self.read(">", places.start - 1)) as entries:
            async for entry in entries:
                if entry.sequence in places:
                    yield entry
                if entry.sequence >= places[-1]:
                    return
                # A busy reader must still answer the server's pings.
                await asyncio.sleep(0)

    async def first(self, count: int, subject: str, after: int) -> list[StreamEntry]:
        found = []
        async with contextlib.aclosing(self.read(subject, after)) as entries:
            async for entry in entries:
                found.append(entry)
                if len(found) == count:
                    break
        return found

    async def pull(
        self, consumer: str, batch: int, wait: float = 0, *, leaving: int = -1
    ) -> list[Msg]:
        """What a consumer has now; or, with `wait`, once it has `batch` messages.

        It stops once only `leaving` messages are said to be left, and when the server falls silent.
        """
        request: dict[str, int] = {"batch": batch, "max_bytes": _BATCH_BYTES}
        request |= {"expires": int(wait * 1e9)} if wait else {"no_wait": True}
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{consumer}"
        messages: list[Msg] = []
        with self._store.reaching(expects_answer=False), contextlib.suppress(TimeoutError):
            async with self._inbox() as inbox:
                await self._store.bus.publish(subject, msgspec.json.encode(request), inbox.subject)
                while len(messages) < batch:
                    message = await inbox.next_msg(wait + _SILENCE_SECONDS)
                    if not message.reply:
                        headers = message.headers or {}
                        if headers.get(api.Header.STATUS) == "503":
                            raise Unavailable(f"{consumer} is gone", code="store_unavailable")
                        # With replicas, the status that ends a pull can overtake its messages.
                        batch -= int(headers.get("Nats-Pending-Messages", batch))
                        continue
                    messages.append(message)
                    if message.metadata.num_pending <= leaving:
                        break
        return messages

    async def _in_batches(self, subject: str, after: int) -> AsyncGenerator[StreamEntry, None]:
        """It leaves no gap, but stops short of the end: NATS 2.9 can count too many messages for
        a filter with wildcards, and never answers a pull for those that do not exist."""
        if (consumer := await self._new_consumer(subject, after)) is None:
            return
        jetstream, delivered = self._store.jetstream, 0
        left = consumer.num_pending or 0
        try:
            while left > _FEW and (batch := await self.pull(consumer.name, _BATCH, leaving=_FEW)):
                for message in batch:
                    facts, delivered = message.metadata, delivered + 1
                    if facts.sequence.consumer != delivered:
                        return
                    left = facts.num_pending
                    yield StreamEntry.of(message)
        except Unavailable:
            # NATS drops the consumer of a slow reader. Any other failure meets the next look-up.
            return
        finally:
            with contextlib.suppress(Unavailable), self._store.reaching():
                await jetstream.delete_consumer(self._stream, consumer.name)

    async def _new_consumer(self, subject: str | None, after: int) -> api.ConsumerInfo | None:
        """A cluster may place it on a node that is down, and then never answers. That is no
        outage: the stream's leader still answers look-ups."""
        if monotonic() < self._no_consumer_until:
            return None
        config = api.ConsumerConfig(
            deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=after + 1,
            filter_subject=subject,
            ack_policy=api.AckPolicy.NONE,
            inactive_threshold=30,
            mem_storage=True,
            num_replicas=1,
        )
        with contextlib.suppress(Unavailable), self._store.reaching(expects_answer=False):
            return await self._store.jetstream.add_consumer(self._stream, config, _CONSUMER_SECONDS)
        self._no_consumer_until = monotonic() + _WITHOUT_CONSUMERS_SECONDS
        return None

    @contextlib.asynccontextmanager
    async def _inbox(self) -> AsyncIterator[Any]:
        subscription = await self._store.bus.subscribe(self._store.bus.new_inbox())
        try:
            yield subscription
        finally:
            with contextlib.suppress(OSError, nats.errors.Error):
                await subscription.unsubscribe()

    async def _next(self, subject: str, after: int) -> StreamEntry | None:
        return await self._get(seq=after + 1, next_by_subj=subject)

    async def _get(self, **request: int | str) -> StreamEntry | None:
        with self._store.reaching():
            reply = await self._store.bus.request(
                f"$JS.API.STREAM.MSG.GET.{self._stream}",
                msgspec.json.encode(request),
                STORE_TIMEOUT_SECONDS,
            )
            response = msgspec.json.decode(reply.data, type=_Response)
            if found := response.message:
                return StreamEntry(found.seq, seconds_of(found.time), found.subject, found.data)
            # A missing stream must not pass for an empty one.
            if (response.error or {}).get("err_code") != _NO_MESSAGE:
                raise APIError(description=str((response.error or {}).get("description")))
        return None


async def in_chunks(
    entries: AsyncGenerator[StreamEntry, None], count: int
) -> AsyncGenerator[list[StreamEntry], None]:
    """Up to `count` at a time, and fewer if they are large."""
    chunk, size = [], 0
    async with contextlib.aclosing(entries):
        async for entry in entries:
            chunk.append(entry)
            size += len(entry.data)
            if len(chunk) == count or size > _CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
    if chunk:
        yield chunk


async def merged(
    sources: Sequence[AsyncGenerator[StreamEntry, None]], *, newest_first: bool = False
) -> AsyncGenerator[StreamEntry, None]:
    """The entries of several streams in the order of their times, each stream's in its own."""
    heads: list[tuple[float, int, StreamEntry]] = []

    async def advance(number: int) -> None:
        if entry := await anext(sources[number], None):
            heapq.heappush(heads, (-entry.time if newest_first else entry.time, number, entry))

    async with contextlib.AsyncExitStack() as stack:
        for number, source in enumerate(sources):
            stack.push_async_callback(source.aclose)
            await advance(number)
        while heads:
            _, number, entry = heapq.heappop(heads)
            yield entry
            await advance(number)


async def put_timed(store: Store, bucket: str, key: str, value: Stored) -> float | None:
    """Store the value, and return NATS's time: 2.9 tells that only by stamping what it stores."""
    await store.put(bucket, key, value)
    entry = await StreamReader(store, stream_of(bucket)).latest(f"$KV.{bucket}.{key}")
    return entry.time if entry else None


async def latest_values(store: Store, bucket: str, kind: type[_Value]) -> dict[str, _Value]:
    # Not `>`: a worker can have another bucket's entry delivered into this one's stream.
    entries = StreamReader(store, stream_of(bucket)).read(f"$KV.{bucket}.>")
    latest = {entry.subject.rpartition(".")[2]: entry.data async for entry in entries}
    return {key: decode_stored(data, kind, key) for key, data in latest.items() if data}


class EntryDecoder(Generic[T]):
    """Skips entries that cannot be decoded, since nobody can delete one from a stream.

    A record of a newer format still raises, as it may be a grant that has to be revoked.
    """

    def __init__(self, decode: Callable[[StreamEntry], T], stream: str) -> None:
        self._decode = decode
        self._stream = stream
        self.skipped: set[int] = set()

    def read(self, entry: StreamEntry) -> T | None:
        try:
            return self._decode(entry)
        except InvalidInput as error:
            if error.field == "format":
                raise
        self.skip(entry.sequence, "is no record")
        return None

    def skip(self, place: int, why: str) -> None:
        if place not in self.skipped and len(self.skipped) < _MOST_WARNINGS:
            _log.warning("message %d of %s %s; it is skipped", place, self._stream, why)
        self.skipped.add(place)
