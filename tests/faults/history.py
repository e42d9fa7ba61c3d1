"""What callers and guards saw in one run, and what the audit holds. Times are monotonic."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import capneg
from tests.support.waiting import PATIENCE

VERDICTS = ("not_granted", "over_budget", "revoked")
_SILENT_SECONDS = 60
"""The longest that a caller takes to notice that a replica has gone."""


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


class Step(NamedTuple):
    """A function began, or its stream made an item. It is also the value that the caller gets."""

    serial: int
    run: str
    index: int
    replica: str
    tool: str
    caller: str
    grant_id: str
    expires_at: int
    time: float


@dataclass
class ToolCall:
    """A call over the bus, `under` the grant of that negotiation, or with none under the lease."""

    tool: str
    arguments: dict
    under: Call | None
    timeout: float | None
    began: float
    is_probe: bool = False
    ended: float | None = None
    values: list = field(default_factory=list)
    error: capneg.Error | None = None

    @property
    def serial(self):
        return self.arguments["serial"]

    @property
    def longest(self):
        """With no timeout it may look for a replica for the agent's, and then lose that one."""
        return self.timeout or PATIENCE + self.arguments.get("seconds", 0) + _SILENT_SECONDS

    @property
    def has_failed(self):
        """A denial that the checker can hold against the grant is an answer."""
        return bool(self.error) and self.error.code not in VERDICTS


class Check(NamedTuple):
    time: float
    guard: str
    call: Call
    tool: str
    verdict: str
    """The code of the denial, or "allowed"."""


class Loss(NamedTuple):
    """The store went back in time, and served nothing from `began` to `ended`."""

    began: float
    ended: float
    what: str


class Finding(NamedTuple):
    """A problem that `audit verify` reports."""

    kind: str
    message: str
    stored_between: tuple | None = None
    """In Unix seconds, if it is about a record."""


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
    began: float = field(default_factory=time.monotonic)
    unix_offset: float = field(default_factory=lambda: time.time() - time.monotonic())
    guards_began: dict = field(default_factory=dict)
    """When each guard that came later was first asked for."""
    cut_off: dict = field(default_factory=dict)
    """By guard, from and to when it could reach only a minority of NATS's nodes."""
    losses: list = field(default_factory=list)
    epochs: list = field(default_factory=list)
    """All that the store has, also from earlier runs."""
    vanished: list = field(default_factory=list)
    """The Unix times of the records that were there after the last run, and are gone."""
    findings: list = field(default_factory=list)
    lease: str = "allowed"
    """What a new guard said in the end of the lease's grant, or why there was none."""
    about_the_disk: list = field(default_factory=list)
    """What was said while the disk had no room."""
    replicas: dict = field(default_factory=dict)
    """The `max_silence` of each."""
    killed_replicas: set = field(default_factory=set)
    lease_holder: str = ""
    tool_calls: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    """As the functions wrote them down."""
    mended: float | None = None
    """When the fault was over."""

    def unix(self, moment):
        return moment + self.unix_offset

    @property
    def new_epochs(self):
        return [each for each in self.epochs if each.began >= 1000 * self.unix(self.began)]

    def is_in_a_gap(self, first, last):
        """Whether the store reports that it may have lost something between those Unix seconds."""
        return any(
            each.lost_since <= 1000 * last and 1000 * first <= each.began for each in self.epochs
        )

    def voided(self):
        """By grant, when the first loss after it began."""
        return {
            call.grant.id: loss.began
            for loss in reversed(self.losses)
            for call in self.granted
            if call.ended < loss.ended
        }

    def endings(self, *, acknowledged):
        """Like `revocations`, where a loss counts as one of every earlier grant."""
        times = self.revocations(acknowledged=acknowledged)
        return times | {key: min(at, times.get(key, at)) for key, at in self.voided().items()}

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
