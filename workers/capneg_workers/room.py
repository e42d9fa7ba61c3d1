"""Whether the audit can take one more record, and keep it for as long as its grant is honoured."""

from typing import Final, NamedTuple

from capneg_schemas.errors import Unavailable
from capneg_schemas.grant import LONGEST_LIFE
from capneg_workers.store import DECISIONS, Store

RESERVE: Final = 64
"""One part in so many stays free. At the very cap, NATS 2.9 admits a record by its size without
its subject, and then drops the oldest to make room for the difference."""
FULL_AT: Final = 1 - 1 / RESERVE
IS_FULL: Final = "the audit is full"
"""How the refusal's message begins. Its code is that of any other failure of the store."""


class Room(NamedTuple):
    """A limit of 0 is none."""

    records: int
    used: int
    size: int
    max_age: int

    @classmethod
    async def of(cls, store: Store) -> "Room":
        with store.reaching():
            info = await store.jetstream.stream_info(DECISIONS)
        size, age = max(0, info.config.max_bytes or 0), int(info.config.max_age or 0)
        return cls(info.state.messages, info.state.bytes, size, age)

    @property
    def is_full(self) -> bool:
        return bool(self.size) and self.used >= self.size - self.size // RESERVE

    def outlasts(self, lifetime: int) -> bool:
        return not self.max_age or min(lifetime, LONGEST_LIFE) <= self.max_age

    def check(self, lifetime: int) -> None:
        if self.is_full:
            raise full(f"{self.used:,} of {self.size:,} bytes")
        if not self.outlasts(lifetime):
            message = (
                f"the audit keeps a record for {self.max_age} s, and the grant would last "
                f"{lifetime} s; ask for less, or have the operator run `capneg audit retention`"
            )
            raise Unavailable(message, code="store_unavailable")


def full(detail: str) -> Unavailable:
    message = (
        f"{IS_FULL} ({detail}), so nothing is granted; "
        "the operator makes room with `capneg audit retention`"
    )
    return Unavailable(message, code="store_unavailable")
