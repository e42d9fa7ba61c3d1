"""The connection to JetStream."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Final, TypeVar

import nats.errors
from nats.js import api
from nats.js.errors import (
    APIError,
    InvalidKeyError,
    KeyNotFoundError,
    KeyWrongLastSequenceError,
    NoStreamResponseError,
    NotFoundError,
    ServiceUnavailableError,
)
from nats.js.errors import Error as JetStreamError
from nats.js.kv import VALID_KEY_RE, KeyValue

from capneg._nats import Bus
from capneg_schemas.credentials import BusAccess
from capneg_schemas.encoding import Stored, decode_stored, encode
from capneg_schemas.errors import Error, Unavailable
from capneg_schemas.signing import from_base64
from capneg_workers.constants import INBOX
from capneg_workers.store.appends import Ack, Appender
from capneg_workers.store.breaker import CircuitBreaker
from capneg_workers.store.layout import (
    ACCESS,
    AGENTS,
    APPROVALS,
    CONFIG,
    DECISIONS,
    INSTANCES,
    LEASES,
    PROBES,
    REVOCATIONS,
    ROSTERS,
    create_missing,
    stream_of,
)
from capneg_workers.store.relayed import RelayedBus

SWEEPERS: Final = "sweepers"

UP_SERVER_NAME: Final = "capneg-up"
"""Given on NATS's command line, so that no backup or configuration takes it to another server."""
SYNC_SUBJECT: Final = f"{INBOX}.sync"
"""`capneg up` answers here; an operator's credentials may subscribe only to the inbox.

A request has the names of streams, and an empty one asks only about the disk. The reply says what
is wrong, and is empty if nothing is.
"""

STORE_TIMEOUT_SECONDS: Final = 2
SWEEP_SILENCE_SECONDS: Final = 4
"""JetStream gives a change to another sweeper after this long without progress from the first."""

T = TypeVar("T", bound=Stored)

SWEPT: Final = (*map(stream_of, (CONFIG, AGENTS, ROSTERS, APPROVALS, PROBES)), REVOCATIONS)

_SYNCED: Final = (ACCESS, AGENTS, APPROVALS, CONFIG, LEASES, PROBES, ROSTERS)
"""The buckets whose changes take something away. A narrower roster does too."""
SYNC_SECONDS: Final = 5.0
REPLY_SYNC_SECONDS: Final = 1.5
"""Less than an agent waits for its first attempt, so that it hears of the cause. It tries again."""
_RETRY_SECONDS: Final = 0.05
_MOST_PUTS: Final = 64

_written: Final[ContextVar[set[str]]] = ContextVar("written")


class StreamMissing(Unavailable):
    """And these credentials may not make it."""


def _note_write(place: str) -> None:
    if (written := _written.get(None)) is not None:
        written.add(place)


def _is_outage(error: Exception) -> bool:
    """A stream that is full or missing says so, and that is an answer."""
    is_reply = isinstance(error, JetStreamError) and not isinstance(error, NoStreamResponseError)
    return isinstance(error, OSError | nats.errors.Error) and not is_reply


async def _ask_up(bus: Bus, request: bytes, seconds: float) -> str | None:
    """None for no answer, as when it has not yet reconnected to a restarted NATS."""
    with contextlib.suppress(OSError, nats.errors.Error):
        return (await bus.request(SYNC_SUBJECT, request, seconds)).data.decode()
    return None


def _inbox_of(access: BusAccess) -> str:
    """A service hears only its own replies, so it cannot answer in JetStream's name to others."""
    with contextlib.suppress(ValueError, LookupError):
        first = json.loads(from_base64(access.jwt.split(".")[1]))["nats"]["sub"]["allow"][0]
        return str(first).removesuffix(".>") if first.startswith(INBOX) else INBOX
    return INBOX


@contextlib.asynccontextmanager
async def _connected(access: BusAccess, name: str) -> AsyncIterator[Bus]:
    bus = RelayedBus(access.relayed) if access.relayed else Bus()
    try:
        inbox = bus.inbox if isinstance(bus, RelayedBus) else _inbox_of(access)
        await bus.open(access, name=name, inbox=inbox)
        yield bus
    finally:
        await bus.shut()


class Store:
    def __init__(self, bus: Bus, access: BusAccess | None = None) -> None:
        self.bus = bus
        self._access = access
        self.jetstream = bus.jetstream(timeout=STORE_TIMEOUT_SECONDS)
        self.breaker = CircuitBreaker("JetStream", "store_unavailable", _is_outage)
        """It observes every call, but this class never checks it: a revocation is always tried."""
        self.epoch = 0
        """As a witness last saw it. Key on it whatever is remembered of the store for long."""
        self.voucher: Callable[[], Awaitable[None]] | None = None
        self.sync_seconds = SYNC_SECONDS
        self._buckets: dict[str, KeyValue] = {}
        self._appender = Appender(bus, STORE_TIMEOUT_SECONDS)

    @property
    def is_synced_by_up(self) -> bool:
        return self.bus.server_name == UP_SERVER_NAME

    async def vouch(self) -> None:
        """Wait until this process's witness, if it has one, knows the store's epoch to be right."""
        if self.voucher:
            await self.voucher()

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

    @contextlib.contextmanager
    def noting_writes(self) -> Iterator[set[str]]:
        """The buckets and subjects that this task, and those that it starts, write inside."""
        outside = _written.set(written := set[str]())
        try:
            yield written
        finally:
            _written.reset(outside)

    async def append(self, subject: str, data: bytes, message_id: str) -> Ack:
        """Wait for the acknowledgement. JetStream stores a `message_id` only once."""
        with self.reaching():
            _note_write(subject)
            return await self._appender.append(subject, data, message_id)

    async def sync(self, *streams: str, seconds: float = 0) -> None:
        """Return once all that these streams have acknowledged is on disk.

        Only `capneg up` can do that. Any other NATS has done it by then or not, as it is set up.
        `seconds` replaces `sync_seconds` as the longest wait.
        """
        if not self.is_synced_by_up:
            return
        request = " ".join(streams).encode()
        seconds = seconds or self.sync_seconds
        try:
            async with asyncio.timeout(seconds):
                while True:
                    if (problem := await _ask_up(self.bus, request, seconds)) is not None:
                        break
                    await asyncio.sleep(_RETRY_SECONDS)
        except TimeoutError:
            problem = "`capneg up` did not confirm that the change is on disk; try again"
        if problem:
            raise Unavailable(problem, code="store_unavailable")

    async def explain(self, error: Unavailable) -> Unavailable:
        """The same failure, with the disk named if that is its cause. NATS does not say so."""
        if "$js.api.stream.create." in str(self.bus.last_error).lower():
            problem = (
                "a stream is missing, and only an operator may make it: start the controller, "
                "or run `capneg store status` with root's credentials"
            )
            return StreamMissing(problem, code=error.code)
        trouble = await self.diagnose() if error.code == "store_unavailable" else None
        if trouble and trouble not in str(error):
            return Unavailable(f"{trouble} ({error})", code=error.code)
        return error

    async def diagnose(self) -> str | None:
        """Like `disk_trouble`, after a failure."""
        if not (self._access and self.is_synced_by_up):
            return None
        # NATS 2.9 stops reading from a connection that has touched a stream with a failed write.
        with contextlib.suppress(Error):
            async with _connected(self._access, "capneg-diagnosis") as bus:
                return await _ask_up(bus, b"", STORE_TIMEOUT_SECONDS) or None
        return None

    async def disk_trouble(self) -> str | None:
        """What `capneg up` has to say of a full disk."""
        if not self.is_synced_by_up:
            return None
        return await _ask_up(self.bus, b"", STORE_TIMEOUT_SECONDS) or None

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
                break
            with self.reaching(), contextlib.suppress(KeyWrongLastSequenceError):
                data = self._encode(key, edited)
                held, revision = edited, await self._buckets[bucket].update(key, data, revision)
                _note_write(bucket)
                break
        await self._sync_bucket(bucket)
        return held, revision

    async def put(self, bucket: str, key: str, value: Stored) -> None:
        data = self._encode(key, value)
        for _ in range(_MOST_PUTS):
            with self.reaching(), contextlib.suppress(KeyNotFoundError, KeyWrongLastSequenceError):
                if await self._is_kept(bucket, key, await self._overwrite(bucket, key, data)):
                    break
        else:
            raise Unavailable(
                f"JetStream does not keep {key} in {bucket}", code="store_unavailable"
            )
        _note_write(bucket)
        await self._sync_bucket(bucket)

    async def _overwrite(self, bucket: str, key: str, data: bytes) -> int:
        """A worker can have a stored message delivered to its bucket again. One that names the
        revision before it is then refused, so an earlier policy cannot be put back."""
        values = self._buckets[bucket]
        if bucket not in (ACCESS, AGENTS, CONFIG, INSTANCES):
            if not VALID_KEY_RE.fullmatch(key):
                raise InvalidKeyError(key)
            return (await self._appender.append(f"$KV.{bucket}.{key}", data)).seq
        try:
            revision = (await values.get(key)).revision
        except KeyNotFoundError as missing:
            revision = missing.entry.revision if missing.entry else 0
        return await values.update(key, data, revision)

    async def swap(self, bucket: str, key: str, value: Stored, revision: int) -> bool:
        """Store the value if the key is at that revision, which is 0 for none. It does not sync."""
        data = self._encode(key, value)
        for _ in range(_MOST_PUTS):
            with self.reaching(), contextlib.suppress(KeyNotFoundError):
                try:
                    stored = await self._buckets[bucket].update(key, data, revision)
                except KeyWrongLastSequenceError:
                    return False
                if await self._is_kept(bucket, key, stored):
                    return True
        raise Unavailable(f"JetStream does not keep {key} in {bucket}", code="store_unavailable")

    async def _is_kept(self, bucket: str, key: str, revision: int) -> bool:
        """After losing a tail, NATS 2.9 acknowledges and drops a write at each sequence that it
        had marked as replaced."""
        return not self.epoch or ((await self._buckets[bucket].get(key)).revision or 0) >= revision

    async def create(self, bucket: str, key: str, value: Stored) -> bool:
        """Store the value unless the key has one. Returns whether it did."""
        is_new = False
        with self.reaching(), contextlib.suppress(KeyWrongLastSequenceError):
            await self._buckets[bucket].create(key, self._encode(key, value))
            _note_write(bucket)
            is_new = True
        await self._sync_bucket(bucket)
        return is_new

    async def _sync_bucket(self, bucket: str) -> None:
        """Also for a value that was there already, whose writer may have failed before its sync."""
        if bucket in _SYNCED:
            await self.sync(stream_of(bucket))

    async def prepare(self, *, needs_queues: bool = True) -> None:
        """Create what is missing.

        A sweep queue that has no leader does not answer, or says that it is unavailable. That is
        an error only with `needs_queues`, because the operator must still be able to revoke.
        """
        with self.reaching():
            self._buckets = await create_missing(self.jetstream)
            tolerated = () if needs_queues else (TimeoutError, ServiceUnavailableError)
            for name in SWEPT:
                with contextlib.suppress(*tolerated):
                    await self._prepare_queue(name)

    async def open_bucket(self, bucket: str) -> None:
        """Instead of `prepare`, where nothing may be created."""
        with self.reaching():
            self._buckets[bucket] = await self.jetstream.key_value(bucket)

    async def remake_queue(self, stream: str, *, after: int) -> None:
        """If the stream is one that is swept."""
        if stream not in SWEPT:
            return
        queue = api.ConsumerConfig(
            durable_name=SWEEPERS,
            ack_wait=SWEEP_SILENCE_SECONDS,
            deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=after + 1,
        )
        with self.reaching():
            with contextlib.suppress(NotFoundError):
                await self.jetstream.delete_consumer(stream, SWEEPERS)
            await self._add_queue(stream, queue)

    async def _prepare_queue(self, stream: str) -> None:
        try:
            await self.jetstream.consumer_info(stream, SWEEPERS)
        except NotFoundError:
            queue = api.ConsumerConfig(durable_name=SWEEPERS, ack_wait=SWEEP_SILENCE_SECONDS)
            await self._add_queue(stream, queue)

    async def _add_queue(self, stream: str, queue: api.ConsumerConfig) -> None:
        try:
            await self.jetstream.add_consumer(stream, queue)
        except APIError as refusal:
            # Another process may have made it meanwhile, from another starting point.
            try:
                await self.jetstream.consumer_info(stream, SWEEPERS)
            except NotFoundError:
                raise refusal from None

    def _encode(self, key: str, value: Stored) -> bytes:
        data = encode(value)
        self.bus.check_size(data, key)
        return data


@contextlib.asynccontextmanager
async def open_store(
    access: BusAccess, name: str, *, needs_queues: bool = False
) -> AsyncIterator[Store]:
    """`needs_queues` is as for `Store.prepare`."""
    async with _connected(access, name) as bus:
        store = Store(bus, access)
        try:
            await store.prepare(needs_queues=needs_queues)
            yield store
        except Unavailable as error:
            if (explained := await store.explain(error)) is error:
                raise
            raise explained from error
