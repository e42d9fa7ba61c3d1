"""An agent that repeats a request within moments gets the same ruling, without the look-ups.

A precedent is younger than the part of a lease that `Leases` leaves for it. So it rests on nothing
that a worker may no longer act on. Rate limits and presence are asked of Redis every time.
"""

from typing import Final, NamedTuple

from capneg_schemas.messages import Negotiate
from capneg_workers.allowances import Charge
from capneg_workers.cases import Case
from capneg_workers.judging import Ruling
from capneg_workers.leases import LEASE_SECONDS, is_recent
from capneg_workers.presence import Signs
from capneg_workers.registry import Member

_LARGEST_REQUEST: Final = 8 << 10


class Precedent(NamedTuple):
    case: Case
    ruling: Ruling
    charge: Charge
    signs: Signs
    began: float
    """Before any of it was read."""


Question = tuple[str, str, str, bytes]


def question_of(message: Negotiate, sender: Member) -> Question | None:
    """None if the answer depends on more than this, such as on another grant."""
    if type(message) is not Negotiate or message.parent or message.exchanges or message.renews:
        return None
    if len(message.request) > _LARGEST_REQUEST:
        return None
    return sender.name, sender.key.text, message.provider, bytes(message.request)


class Precedents:
    def __init__(self) -> None:
        self._known: dict[Question, Precedent] = {}
        self._clear_at = 0.0

    def find(self, question: Question) -> Precedent | None:
        known = self._known.get(question)
        return known if known and is_recent(known.began) else None

    def keep(self, question: Question, precedent: Precedent) -> None:
        if precedent.began > self._clear_at:
            self._known.clear()
            self._clear_at = precedent.began + LEASE_SECONDS
        self._known[question] = precedent
