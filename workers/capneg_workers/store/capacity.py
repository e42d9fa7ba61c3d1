"""How full a stream is, and the refusal to write to one that is full."""

from typing import Final, NamedTuple

from capneg_schemas.errors import Unavailable
from capneg_schemas.grant import LONGEST_LIFE
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import DECISIONS
from capneg_workers.store.ttl_cache import AsyncTTLCache

FULL_AT: Final = 63 / 64
"""Of a stream that is not small."""

_IN_FLIGHT_BYTES: Final = 4 << 20
_SAFE_ROOM: Final = 32 << 20
"""More than a stream takes in a second."""


def usable_part(size: int) -> int:
    """The rest stays free, with room for the writes that are under way. At the very cap, NATS 2.9
    admits a message by its size without its subject, and drops the oldest for the difference."""
    return min(int(size * FULL_AT), size - min(size // 4, _IN_FLIGHT_BYTES))


class AuditFull(Unavailable):
    """Agents get the code of any other failure of the store. The metrics tell it apart."""

    def __init__(self, detail: str) -> None:
        message = (
            f"the audit is full ({detail}), so nothing is granted; "
            "`capneg audit retention` tells the operator why the archiver has not made room"
        )
        super().__init__(message, code="store_unavailable")


class AuditCapacity(NamedTuple):
    """A stream's use and limits. A limit of 0 is none."""

    records: int
    used: int
    size: int
    max_age: int
    max_records: int = 0

    @classmethod
    async def of(cls, store: Store, stream: str = DECISIONS) -> "AuditCapacity":
        with store.reaching():
            info = await store.jetstream.stream_info(stream)
        config, state = info.config, info.state
        size, most = max(0, config.max_bytes or 0), max(0, config.max_msgs or 0)
        return cls(state.messages, state.bytes, size, int(config.max_age or 0), most)

    @property
    def is_full(self) -> bool:
        return bool(self.size) and self.used >= usable_part(self.size)

    def fill(self, more_bytes: int = 0) -> float:
        """From 0 to 1, by whichever limit is nearer."""
        limits = (self.used + more_bytes, self.size), (self.records, self.max_records)
        return max((used / limit for used, limit in limits if limit), default=0.0)


class CapacityCheck:
    """Its figures are up to a second old, unless they are close to a limit."""

    def __init__(self, store: Store) -> None:
        self._capacities = AsyncTTLCache(lambda stream: AuditCapacity.of(store, stream))

    async def check(self, stream: str, lifetime: int = 0) -> None:
        """Raise unless one more message fits, and would be kept for so many seconds."""
        room = await self._capacities.get(stream)
        if 0 < room.size < room.used + _SAFE_ROOM:
            room = await self._capacities.get(stream, fresh=True)
        if room.is_full:
            raise AuditFull(f"{room.used:,} of {room.size:,} bytes in {stream}")
        if room.max_age and min(lifetime, LONGEST_LIFE) > room.max_age:
            message = (
                f"the audit keeps a record for {room.max_age} s, and the grant would last "
                f"{lifetime} s; ask for less, or have the operator run `capneg audit retention`"
            )
            raise Unavailable(message, code="store_unavailable")
