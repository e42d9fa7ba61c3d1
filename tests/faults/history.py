"""What callers and guards saw in one run, and what the audit holds. Times are monotonic."""

from dataclasses import dataclass, field
from typing import NamedTuple

import capneg


@dataclass
class Call:
    """With a `request` it negotiates, or delegates its `subject`. With none it revokes that."""

    timeout: float
    began: float
    request: dict | None = None
    subject: "Call | None" = None
    is_probe: bool = False
    """Made to see whether the fault bites or is over, and so no part of the load."""
    ended: float | None = None
    grant: capneg.Grant | None = None
    error: capneg.Error | None = None

    @property
    def lineage(self):
        """The ids of its grant and of those that it came from."""
        own = [self.grant.id] if self.grant else []
        return own + (self.subject.lineage if self.subject else [])

    @property
    def has_failed(self):
        """A rejection is an answer, and so is the refusal to delegate what is revoked."""
        is_answer = isinstance(self.error, capneg.Rejected) or (
            isinstance(self.error, capneg.Denied) and self.error.code == "revoked"
        )
        return bool(self.error) and not is_answer


class Check(NamedTuple):
    time: float
    guard: str
    call: Call
    tool: str
    verdict: str
    """The code of the denial, or "allowed"."""


@dataclass
class History:
    descriptor: dict
    policy: dict
    max_silence: dict = field(default_factory=dict)
    """By guard."""
    calls: list = field(default_factory=list)
    checks: list = field(default_factory=list)
    last_checks: list = field(default_factory=list)
    """Every grant at every guard, once all was quiet again."""
    records: list = field(default_factory=list)
    revoked_in_store: set = field(default_factory=set)

    @property
    def granted(self):
        return [call for call in self.calls if call.grant]

    def revocations(self, *, acknowledged):
        """By grant, when the first was acknowledged; or else when the first was asked for."""
        times = {}
        for call in self.calls:
            if call.request is None and not (acknowledged and (call.error or not call.ended)):
                moment, key = call.ended if acknowledged else call.began, call.subject.grant.id
                times[key] = min(moment, times.get(key, moment))
        return times
