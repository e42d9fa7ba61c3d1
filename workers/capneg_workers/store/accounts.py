"""Who pays for a write. `services.quotas` has the allowances."""

import zlib
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

from capneg_schemas.errors import Unavailable

Purpose = Literal[
    "grants",
    "refusals",
    "offers",
    "narrowing",
    "answers",
    "calls",
    "anonymous_calls",
    "lost_calls",
    "tasks",
    "cache",
    "handshakes",
    "replicas",
]


class Account(NamedTuple):
    """An agent has one for each purpose, so that a flood of one kind starves no other."""

    agent: str
    purpose: Purpose
    is_for_grant: bool = False
    """The write is part of a grant to or from the agent, so the agent counts as having one."""
    part: str = ""
    """Names the other party that caused the write, which then cannot use up the whole allowance."""


class NoRoom(Unavailable):
    """A quota or the disk's reserve refuses a write. The store itself is in order."""


Refund = Callable[[], None]


class Charge(Protocol):
    async def __call__(self, account: Account, size: int, archived: int = 0) -> Refund:
        """Count bytes against an agent's quota, before they are stored. Raises Unavailable.

        `archived` is about how many they will be in the archive.
        """


async def free_of_charge(account: Account, size: int, archived: int = 0) -> Refund:
    return lambda: None


def archived_size(data: bytes) -> int:
    return len(zlib.compress(data, 1))
