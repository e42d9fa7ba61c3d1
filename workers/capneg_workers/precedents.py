"""What was looked up for one agent's request to a provider serves its next ones, for a moment.

A precedent is younger than the part of a lease that `Leases` leaves for it. So it rests on nothing
that a worker may no longer act on. Rate limits and presence are asked of Redis every time.
"""

from typing import Final

from msgspec import Struct

from capneg_schemas.messages import Negotiate
from capneg_workers.allowances import Charge
from capneg_workers.cases import Case
from capneg_workers.judging import Ruling
from capneg_workers.leases import LEASE_SECONDS, is_recent
from capneg_workers.presence import Signs
from capneg_workers.registry import Member

_LARGEST_REQUEST: Final = 8 << 10
"""Up to here, all requests spend the same allowance."""

Parties = tuple[str, str, str]


class Precedent(Struct, frozen=True):
    """`began` is from before any of it was read."""

    case: Case
    charge: Charge
    signs: Signs
    began: float
    rulings: dict[bytes, tuple[Case, Ruling]] = {}
    """On the requests that the agent keeps repeating."""


def parties_to(message: Negotiate, sender: Member) -> Parties | None:
    """None for a message that needs more look-ups than the plainest, such as of another grant."""
    if type(message) is not Negotiate or message.parent or message.exchanges or message.renews:
        return None
    if len(message.request) > _LARGEST_REQUEST:
        return None
    return sender.name, sender.key.text, message.provider


class Precedents:
    def __init__(self) -> None:
        self._known: dict[Parties, Precedent] = {}
        self._clear_at = 0.0

    def find(self, parties: Parties) -> Precedent | None:
        known = self._known.get(parties)
        return known if known and is_recent(known.began) else None

    def keep(self, parties: Parties, precedent: Precedent) -> None:
        if precedent.began > self._clear_at:
            self._known.clear()
            self._clear_at = precedent.began + LEASE_SECONDS
        self._known[parties] = precedent
