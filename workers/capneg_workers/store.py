"""JetStream, which holds all that must survive: enrolments, the policy and the audit."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Final

import nats.errors
from nats.js import api
from nats.js.errors import KeyNotFoundError, KeyWrongLastSequenceError, NotFoundError
from nats.js.kv import KeyValue

from capneg._bus import Bus
from capneg_schemas.canonical import encode
from capneg_schemas.credentials import BusAccess
from capneg_schemas.errors import Unavailable
from capneg_schemas.messages import CLOCK_SKEW_SECONDS, MAX_TIMEOUT_SECONDS
from capneg_schemas.stored import Stored

INBOX: Final = "capneg-store.inbox"
DECISIONS: Final = "capneg-decisions"
DECISION_SUBJECT: Final = "capneg-store.v1.decision"
AGENTS: Final = "capneg-agents"
CONFIG: Final = "capneg-config"
DOCUMENTS: Final = "capneg-documents"

_MIB: Final = 1 << 20
_DAY: Final = 86400
_RETENTION: Final = 90 * _DAY

_DECISION_STREAM: Final = api.StreamConfig(
    name=DECISIONS,
    subjects=[DECISION_SUBJECT],
    max_bytes=4096 * _MIB,
    max_age=_RETENTION,
    # When full, refuse new grants rather than forget old ones.
    discard=api.DiscardPolicy.NEW,
    deny_delete=True,
    deny_purge=True,
    # Longer than any worker accepts a retry for, whatever the clocks say.
    duplicate_window=MAX_TIMEOUT_SECONDS + 6 * CLOCK_SKEW_SECONDS,
)
_BUCKETS: Final = (
    api.KeyValueConfig(AGENTS, max_bytes=128 * _MIB),
    api.KeyValueConfig(CONFIG, max_bytes=64 * _MIB, history=16),
    # A document in use is written again every hour, so it outlives each record that names it.
    api.KeyValueConfig(DOCUMENTS, max_bytes=512 * _MIB, ttl=_RETENTION + _DAY),
)


class Store:
    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.jetstream = bus.jetstream(timeout=2)
        self._buckets: dict[str, KeyValue] = {}

    @contextlib.contextmanager
    def reaching(self) -> Iterator[None]:
        """Inside, a failure of JetStream is `Unavailable`."""
        # A write buffered until NATS returns would land long after its caller was told it failed.
        if not self.bus.is_connected:
            raise Unavailable("the connection to JetStream is down", code="store_unavailable")
        try:
            yield
        except (OSError, nats.errors.Error) as error:
            cause = getattr(error, "description", None) or str(error) or type(error).__name__
            raise Unavailable(f"JetStream failed: {cause}", code="store_unavailable") from error

    async def get(self, bucket: str, key: str) -> bytes | None:
        with self.reaching():
            try:
                return (await self._buckets[bucket].get(key)).value
            except KeyNotFoundError:
                return None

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

    async def prepare(self) -> None:
        """Make what is missing. What exists is left as its operator may have tuned it."""
        with self.reaching():
            try:
                await self.jetstream.stream_info(DECISIONS)
            except NotFoundError:
                await self.jetstream.add_stream(_DECISION_STREAM)
            for config in _BUCKETS:
                try:
                    bucket = await self.jetstream.key_value(config.bucket)
                except NotFoundError:
                    bucket = await self.jetstream.create_key_value(config)
                self._buckets[config.bucket] = bucket

    def _encode(self, key: str, value: Stored) -> bytes:
        data = encode(value)
        self.bus.check_size(data, key)
        return data


@contextlib.asynccontextmanager
async def open_store(access: BusAccess, name: str) -> AsyncIterator[Store]:
    bus = Bus()
    await bus.open(access, name=name, inbox=INBOX)
    try:
        store = Store(bus)
        await store.prepare()
        yield store
    finally:
        await bus.shut()
