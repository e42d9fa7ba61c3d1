"""Who pays for a write. `services.quotas` has the allowances."""

from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple

Purpose = Literal[
    "grants",
    "refusals",
    "offers",
    "answers",
    "calls",
    "anonymous_calls",
    "lost_calls",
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


Refund = Callable[[], None]
Charge = Callable[[Account, int], Awaitable[Refund]]
"""Counts bytes against an agent's quota, before they are stored. Raises Unavailable."""


async def free_of_charge(account: Account, size: int) -> Refund:
    return lambda: None
