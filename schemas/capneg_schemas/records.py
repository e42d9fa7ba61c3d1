"""What the broker keeps in JetStream."""

from typing import Final, Literal

from msgspec import UNSET, Raw, Struct, UnsetType

from capneg_schemas.decision import Agreement, Decision, Finding, Outcome, Verified, pin_of
from capneg_schemas.encoding import Stored
from capneg_schemas.instances import Instance, address_of

Side = Literal["requester", "provider"]
Cause = Literal["requester", "provider", "operator", "policy", "offer", "ancestor"]
DocumentKind = Literal["descriptor", "policy", "request", "decision", "agreement", "lineage"]
ConfirmationState = Literal["requested", "confirmed", "refused", "reserved", "released", "used"]

LONGEST_CONFIRMATION: Final = 86400
"""In seconds. The archiver leaves a log's last day in its stream."""
NO_REQUEST: Final = Raw(b"null")
ORDERED: Final[tuple[Cause, ...]] = ("requester", "provider", "operator")
"""The causes that are somebody's order, as opposed to the result of a change."""


class Enrolment(Stored, frozen=True):
    """An agent's identity. `nats_user` is the public key that it connects with. Both keys are
    empty for an agent that has only instances.

    After a rotation, `earlier_keys` has each former key with the Unix second at which it ends.
    """

    name: str
    public_key: str
    labels: dict[str, str]
    nats_user: str
    enrolled_at: int
    earlier_keys: dict[str, int] = {}
    removed_at: int | None = None
    earlier_users: dict[str, int] = {}
    """Like `earlier_keys`, for NATS users."""
    has_all_users: bool = False
    """False if an older capneg, which kept no `earlier_users`, may have rotated it."""
    relabelled_at: int | None = None
    """Once it is set, a write here makes the workers check grants."""
    reused_at: int | None = None
    """What is older than this Unix millisecond of NATS's was a removed agent's of the same name."""


class StoredDocument(Stored, frozen=True):
    """A document that records name, in the exact bytes that its digest covers."""

    kind: DocumentKind
    document: Raw


class Digests(Struct, frozen=True, omit_defaults=True):
    """The inputs of a decision. No descriptor is read for a pair that policy does not admit."""

    request: str
    descriptor: str | None
    policy: str
    epoch: int = 0
    """The store's `Epoch`. A token carries it here, where older guards pass it over."""


class Link(Struct, frozen=True):
    """An earlier record: its position, and the digest of its whole frame."""

    sequence: int
    digest: str
    time: int | None = None
    """The linked record's time, which shows whether it can have aged out."""


class Ancestor(Struct, frozen=True, omit_defaults=True):
    """A grant that another was delegated from or exchanged for. `lifetime` is in seconds."""

    grant_id: str
    holder: str
    lifetime: int
    instance: str | None = None

    @property
    def address(self) -> str:
        return address_of(self.holder, self.instance)


class Hold(Struct, frozen=True):
    """An agent is suspended; or, with `provider`, blocked from that one."""

    agent: str
    provider: str | None
    reason: str
    time: int


class Parent(Struct, frozen=True):
    """The grant that was delegated or exchanged, whose own record ages out first."""

    agreed: Agreement
    expires_at: int


class Circumstances(Struct, frozen=True, omit_defaults=True):
    """What else a decision rested on, or would have under another policy. Descriptors are named
    by their digests."""

    offered: tuple[str, ...] = ()
    """What the provider's replicas advertised."""
    answer: str | None = None
    """What the provider offered this requester, when it was asked."""
    refusal: tuple[Side, str] | None = None
    hold: Hold | None = None
    unapproved: tuple[str, ...] | None = None
    """Null unless policy asked for approvals. Each is a tool, or a tool and on a second line the
    digest that waited."""
    parent: Parent | None = None
    ancestor_labels: tuple[dict[str, str], ...] = ()
    sent: str | None = None
    """A delegation's request as JSON, before it inherited from its parent."""
    shortened: bool = False
    """It is a refusal, and of its findings only the first error is kept."""
    verified: Verified | None = None
    """Null unless the request or policy required verified capabilities."""


class DecisionRecord(Stored, frozen=True, kw_only=True):
    """One negotiation: enough to decide it again, and to issue the same grant again."""

    id: str
    time: int
    """Unix milliseconds."""
    requester: str
    provider: str
    outcome: Outcome
    grant_id: str | None
    expires_at: int | None
    requester_key: str
    requester_labels: dict[str, str]
    provider_labels: dict[str, str]
    request: Raw
    """Null if the record is `shortened` and the request was large."""
    digests: Digests
    engine: int
    decision: Decision
    disclosed: tuple[Finding, ...]
    """The findings as the requester got them."""
    cached: bool
    issuer: str
    kid: str
    writer: str = ""
    after: tuple[Link, ...] = ()
    ancestors: tuple[Ancestor, ...] = ()
    """The root first."""
    renews: str | None = None
    skill: str | None = None
    """Set in an exchange alone. The ancestors are then grants that `requester` provides."""
    circumstances: Circumstances | None = None
    instance: str | None = None
    """The instance of `requester` that `requester_key` belongs to, if it is an instance's."""
    subject: str | None = None
    """That of the token which the instance joined with, under the entry `trust`."""
    trust: str | None = None
    reused_at: int | None = None
    """As in the requester's `Enrolment`."""

    @property
    def address(self) -> str:
        """The holder's."""
        return address_of(self.requester, self.instance)

    @property
    def has_request(self) -> bool:
        return self.request != NO_REQUEST

    @property
    def is_damaged(self) -> bool:
        """Its documents are lost, so nothing is known of its terms or its ancestors."""
        return not self.digests.policy

    @property
    def lifetime(self) -> int:
        return self.decision.agreed.ttl_seconds if self.decision.agreed else 0

    @property
    def lineage(self) -> tuple[Ancestor, ...]:
        """The ancestors that a child of this grant would have."""
        return (*self.ancestors, Ancestor(self.id, self.requester, self.lifetime, self.instance))

    @property
    def as_parent(self) -> Parent | None:
        agreed = self.decision.agreed
        return Parent(agreed, self.expires_at) if agreed and self.expires_at else None

    def is_live(self, now: int) -> bool:
        """Whether it has a grant that has not expired at that Unix second, revoked or not."""
        return self.expires_at is not None and now < self.expires_at


class Revocation(Stored, frozen=True, kw_only=True):
    """`reason` is for the grant's parties, and `detail` for the operator alone."""

    grant_id: str
    requester: str
    provider: str
    expires_at: int
    time: int
    cause: Cause
    reason: str
    detail: str = ""
    instance: str | None = None


class Notice(Stored, frozen=True):
    """What a provider offers to one requester has changed."""

    requester: str
    provider: str


class CallBatch(Stored, frozen=True):
    """A guard's `report` message, in the frame that its agent signed.

    `key` is there if an instance signed it, as the record outlasts the instance.
    """

    provider: str
    frame: str
    key: str | UnsetType = UNSET


class Confirmation(Stored, frozen=True, kw_only=True):
    """One step of a request that a person confirm a call, with all that is known of the request.

    `time` is in Unix milliseconds, and the other times are in seconds. `by` is who answered, and
    `key` is that of the `authorize` message which uses it. `on_behalf_of` has the holders of the
    grant's ancestors, the root first.
    """

    id: str
    state: ConfirmationState
    time: int
    holder: str
    provider: str
    tool: str
    digest: str
    grant_id: str
    requested_at: int
    expires_at: int
    epoch: int
    by: str | None = None
    key: str | None = None
    on_behalf_of: tuple[str, ...] = ()
    instance: str | None = None
    subject: str | None = None

    @property
    def address(self) -> str:
        return address_of(self.holder, self.instance)

    @property
    def callers(self) -> tuple[str, ...]:
        """As the digest covers them, so that no instance uses up another's confirmation."""
        return (*self.on_behalf_of, self.address)

    @property
    def holders(self) -> tuple[str, ...]:
        return (*self.on_behalf_of, self.holder)

    @property
    def is_announced(self) -> bool:
        return self.state in ("requested", "confirmed", "refused")

    @property
    def holds_until(self) -> float:
        """A refusal stands for as long as the request was to wait, however late it comes."""
        if self.state == "refused":
            return self.time / 1000 + self.expires_at - self.requested_at
        return self.expires_at


class StoredArguments(Stored, frozen=True):
    """Those of a call that waits for confirmation. Empty once it no longer does."""

    json: str
    context: str = "{}"


class Advertisement(Struct, frozen=True, omit_defaults=True):
    generation: int
    digest: str
    lifetime: int
    answers: bool
    approves: bool
    standing: int = 0
    instance: str | None = None


class StandingOffer(Struct, frozen=True, omit_defaults=True):
    """What a provider leaves for `seconds` after `since`, a Unix millisecond at which it was there.

    `offered` has descriptors' digests. If it `is_consulted`, it has a say in each grant.
    """

    offered: tuple[str, ...]
    since: int
    seconds: int
    is_consulted: bool
    instances: tuple[str, ...] = ()
    """Those of the replicas that left it."""


class Roster(Stored, frozen=True):
    """A provider's replicas. `offered` has their descriptors' digests, and outlasts them all.

    `silent` names those that a worker has seen stop sending heartbeats. Only they are dropped.
    """

    replicas: dict[str, Advertisement] = {}
    offered: tuple[str, ...] = ()
    offered_before: tuple[str, ...] = ()
    standing: StandingOffer | None = None
    silent: tuple[str, ...] = ()

    def standing_at(self, millis: int) -> StandingOffer | None:
        """The standing offer, unless it has lapsed."""
        offer = self.standing
        return offer if offer and millis < offer.since + 1000 * offer.seconds else None


class Approved(Stored, frozen=True):
    """The pin that each of a provider's tools is trusted with; empty if it is trusted with none.

    `latest` has the tools of the operator's last approval. `superseded` has the digests that an
    approval replaced while they were on offer. They are trusted until they leave it.
    """

    pins: dict[str, str]
    latest: tuple[str, ...] = ()
    superseded: dict[str, tuple[str, ...]] = {}

    @property
    def trusted(self) -> dict[str, str]:
        return self.pins | {
            tool: pin_of([*self.pins[tool].split("\n"), *digests])
            for tool, digests in self.superseded.items()
        }


class ProbeRecord(Stored, frozen=True):
    """A provider's latest `record_probe` message, in the frame that its prober signed."""

    frame: str
    sent: int
    epoch: int
    key: str = ""
    """The public key that signed it."""
    rotations: int = 0
    """Raised when the prober's key is rotated, as a write here makes the workers check grants."""
    instance: Instance | None = None
    """Whose key it is. The result outlasts an instance that lapses, but not one that is cut off."""


class Miss(Struct, frozen=True):
    """One agent's reports that a provider does not serve what it granted.

    `root` began the chain of delegations that gave the agent its grant. `count` is as it stood at
    `time`, in Unix seconds, and decays from then on.
    """

    root: str
    count: float
    time: int
    is_outage: bool = False
    """The provider only failed to answer, which an honest one does too."""


class Misses(Stored, frozen=True):
    by_reporter: dict[str, Miss] = {}


class Holds(Stored, frozen=True):
    holds: tuple[Hold, ...] = ()

    def on(self, requester: str, provider: str) -> Hold | None:
        """The hold on this pair. The requester's own comes first: only that may be told to it."""
        for subject in ((requester, None), (provider, None), (requester, provider)):
            for hold in self.holds:
                if (hold.agent, hold.provider) == subject:
                    return hold
        return None


class BrokerKey(Struct, frozen=True):
    """A public key of the broker's, and the Unix second from which it signs grants."""

    key: str
    signs_from: int


class BrokerKeys(Stored, frozen=True):
    """Oldest first. Nothing is stored until the first rotation."""

    keys: tuple[BrokerKey, ...]


class Partitions(Stored, frozen=True):
    """Each step is a Unix millisecond, and among how many streams the negotiations that start from
    then on are spread. Before the first step there is one."""

    steps: tuple[tuple[int, int], ...] = ()


class Epoch(Struct, frozen=True):
    """A store begins a new epoch when it has gone back in time, and all earlier grants are void.

    `number` is greater than that of any earlier epoch, and the first epoch is 0. What was written
    from `lost_since` to `began`, both in Unix milliseconds, may be lost. `cause` is for people.
    """

    number: int
    began: int
    lost_since: int
    cause: str


class Epochs(Stored, frozen=True):
    """Oldest first, without the first epoch."""

    epochs: tuple[Epoch, ...] = ()

    @property
    def current(self) -> int:
        return self.epochs[-1].number if self.epochs else 0


class ArchiverStatus(Stored, frozen=True):
    """What the archiver last saw, at `time` in Unix seconds.

    `free` and `total` are the bytes of the fullest disk that it watches, and `disk` is a folder
    there. `total` is 0 if it watches none. `error` says why it cannot archive, or what is missing.
    """

    time: int
    location: str
    disk: str = ""
    free: int = 0
    total: int = 0
    error: str | None = None
