"""The connection to JetStream."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Final, TypeVar

import nats.errors
from nats.js import api
from nats.js.errors import Error as JetStreamError
from nats.js.errors import (
    KeyNotFoundError,
    KeyWrongLastSequenceError,
    NoStreamResponseError,
    NotFoundError,
    ServiceUnavailableError,
)
from nats.js.kv import KeyValue

from capneg._nats import Bus
from capneg_schemas.credentials import BusAccess
from capneg_schemas.encoding import Stored, decode_stored, encode
from capneg_schemas.errors import Unavailable
from capneg_workers.constants import INBOX
from capneg_workers.store.breaker import CircuitBreaker
from capneg_workers.store.layout import (
    APPROVALS,
    CONFIG,
    DECISIONS,
    REVOCATIONS,
    ROSTERS,
    create_missing,
    stream_of,
)

SWEEPERS: Final = "sweepers"

STORE_TIMEOUT_SECONDS: Final = 2
SWEEP_SILENCE_SECONDS: Final = 4
"""JetStream gives a change to another sweeper after this long without progress from the first."""

T = TypeVar("T", bound=Stored)

_SWEPT: Final = (stream_of(CONFIG), stream_of(ROSTERS), stream_of(APPROVALS), REVOCATIONS)


def _is_outage(error: Exception) -> bool:
    """A stream that is full or missing says so, and that is an answer."""
    is_reply = isinstance(error, JetStreamError) and not isinstance(error, NoStreamResponseError)
    return isinstance(error, OSError | nats.errors.Error) and not is_reply


class Store:
    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.jetstream = bus.jetstream(timeout=STORE_TIMEOUT_SECONDS)
        self.breaker = CircuitBreaker("JetStream", "store_unavailable", _is_outage)
        """It observes every call, but this class never checks it: a revocation is always tried."""
        self._buckets: dict[str, KeyValue] = {}

    @contextlib.contextmanager
    def reaching(self, *, expects_answer: bool = True) -> Iterator[None]:
        """Inside, a failure of JetStream is `Unavailable`."""
        # A write buffered until NATS returns would land long after its caller was told it failed.
        if not self.bus.is_connected:
            self.breaker.note_failure()
            raise Unavailable("the connection to JetStream is down", code="store_unavailable")
        try:
            with self.breaker.observing() if expects_answer else contextlib.nullcontext():
                yield
        except (OSError, nats.errors.Error) as error:
            cause = getattr(error, "description", None) or str(error) or type(error).__name__
            raise Unavailable(f"JetStream failed: {cause}", code="store_unavailable") from error

    async def append(self, subject: str, data: bytes, message_id: str) -> api.PubAck:
        """Wait for the acknowledgement. JetStream stores a `message_id` only once."""
        with self.reaching():
            headers = {api.Header.MSG_ID.value: message_id}
            return await self.jetstream.publish(subject, data, headers=headers)

    async def sync(self, *streams: str) -> None:
        """Return once all that these streams have acknowledged is on disk."""

    async def ping(self) -> None:
        """The breaker's trial, on the stream that every negotiation needs."""
        if not self.bus.is_connected:
            raise ConnectionError
        await self.jetstream.stream_info(DECISIONS)

    async def get(self, bucket: str, key: str) -> bytes | None:
        with self.reaching():
            try:
                return (await self._buckets[bucket].get(key)).value
            except KeyNotFoundError:
                return None

    async def load(self, bucket: str, key: str, kind: type[T]) -> tuple[T | None, int]:
        """The value and its revision, which is 0 for none."""
        with self.reaching():
            try:
                entry = await self._buckets[bucket].get(key)
            except KeyNotFoundError as missing:
                return None, missing.entry.revision if missing.entry else 0
        return decode_stored(entry.value or b"", kind, f"{key} in {bucket}"), entry.revision or 0

    async def edit(
        self, bucket: str, key: str, kind: type[T], edit: Callable[[T | None], T | None]
    ) -> tuple[T | None, int]:
        """Like `load`, after `edit`, which is called again if another writer came first."""
        while True:
            held, revision = await self.load(bucket, key, kind)
            edited = edit(held)
            if edited is None or edited == held:
                return held, revision
            with self.reaching(), contextlib.suppress(KeyWrongLastSequenceError):
                data = self._encode(key, edited)
                return edited, await self._buckets[bucket].update(key, data, revision)

    async def put(self, bucket: str, key: str, value: Stored) -> None:
        with self.reaching():
            await self._buckets[bucket].put(key, self._encode(key, value))

    async def create(self, bucket: str, key: str, value: Stored) -> bool:
        """Store the value unless the key has one. Returns whether it did."""
        with self.reaching():
            try:
                await self._buckets[bucket].create(key, self._encode(key, value))
            except KeyWrongLastSequenceError:
                return False
        return True

    async def prepare(self, *, needs_queues: bool = True) -> None:
        """Create what is missing.

        A sweep queue that has no leader does not answer, or says that it is unavailable. That is
        an error only with `needs_queues`, because the operator must still be able to revoke.
        """
        with self.reaching():
            self._buckets = await create_missing(self.jetstream)
            tolerated = () if needs_queues else (TimeoutError, ServiceUnavailableError)
            for name in _SWEPT:
                with contextlib.suppress(*tolerated):
                    await self._prepare_queue(name)

    async def _prepare_queue(self, stream: str) -> None:
        try:
            await self.jetstream.consumer_info(stream, SWEEPERS)
        except NotFoundError:
            queue = api.ConsumerConfig(durable_name=SWEEPERS, ack_wait=SWEEP_SILENCE_SECONDS)
            await self.jetstream.add_consumer(stream, queue)

    def _encode(self, key: str, value: Stored) -> bytes:
        data = encode(value)
        self.bus.check_size(data, key)
        return data


@contextlib.asynccontextmanager
async def open_store(
    access: BusAccess, name: str, *, needs_queues: bool = False
) -> AsyncIterator[Store]:
    """`needs_queues` is as for `Store.prepare`."""
    bus = Bus()
    await bus.open(access, name=name, inbox=INBOX)
    try:
        store = Store(bus)
        await store.prepare(needs_queues=needs_queues)
        yield store
    finally:
        await bus.shut()
