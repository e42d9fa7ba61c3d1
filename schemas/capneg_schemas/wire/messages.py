"""What agents say to workers. Times are Unix milliseconds."""

from typing import Annotated, Final, Literal

from msgspec import Meta, Raw, Struct

from capneg_schemas.decision import Verified
from capneg_schemas.documents import AGENT_NAME, MAX_NUMBER, Descriptor
from capneg_schemas.instances import INSTANCE_ID, address_of

VERSION: Final = 1

CLOCK_SKEW_SECONDS: Final = 10
MAX_TIMEOUT_SECONDS: Final = 60
"""The longest that one negotiation may go on, retries included."""
PRESENCE_SECONDS: Final = 10
"""How long a provider counts as present after its last message, if its `ttl` is no shorter."""
MAX_REASON_LENGTH: Final = 200
MAX_MATCHES: Final = 100
MAX_CALLS: Final = 500
MAX_CLAIMED: Final = 16
MAX_LOOKED_UP: Final = 200
MAX_ALIAS_LENGTH: Final = 512
OWNERSHIP_SECONDS: Final = 30 * 86400
"""How long an owner or an entry of work is kept after it was last stored."""
RECLAIM_SECONDS: Final = 86400
"""A claim stores an owner again if it is older than this."""
MAX_PROBE_SECONDS: Final = 30 * 86400
"""The longest that a probe's result may count."""
MAX_PROBE_FAILURES: Final = 32
MAX_KEPT_RESULTS: Final = 2
ID: Final = "[0-9a-f]{32}"
ADDRESS: Final = f"{AGENT_NAME}(?:~{INSTANCE_ID})?"

Count = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]
Millis = Annotated[Count, Meta(description="Unix time in milliseconds.")]
Nonce = Annotated[str, Meta(min_length=16, max_length=64)]
Short = Annotated[str, Meta(max_length=128)]
Id = Annotated[str, Meta(pattern=f"^{ID}$", max_length=32)]
# In Python, `$` lets a last line feed pass.
Replica = Annotated[str, Meta(pattern=r"^[0-9A-Za-z_-]*$(?!\n)", max_length=32)]
Key = Annotated[str, Meta(pattern=rf"^{ID}$(?!\n)", max_length=32)]
Name = Annotated[str, Meta(pattern=rf"^{AGENT_NAME}$(?!\n)")]
Address = Annotated[str, Meta(pattern=rf"^{ADDRESS}$(?!\n)")]
InstanceId = Annotated[str, Meta(pattern=rf"^{INSTANCE_ID}$(?!\n)")]
Reason = Annotated[str, Meta(max_length=MAX_REASON_LENGTH)]


class Header(Struct, frozen=True):
    """What can be read of a message of any version: enough to refuse it in a way that is heard."""

    v: int = 0
    nonce: Short = ""
    deadline: Count = 0


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """From an agent to the broker, authenticated by the agent's key or its `instance`'s."""

    v: Literal[1]
    broker: Short
    agent: Short
    nonce: Nonce
    sent: Millis
    deadline: Millis
    instance: InstanceId | None = None

    @property
    def address(self) -> str:
        return address_of(self.agent, self.instance)


class Negotiate(Message, frozen=True, kw_only=True, tag="negotiate"):
    """Ask for a grant. A retry repeats every field that is listed here.

    With `parent` and `delegate`, the grant is a part of the sender's, for that address.
    With `exchanges`, a grant that the sender provides, it is for serving that one's `skill`.
    `within` is how long after `started` a handshake may go on. `lease` is the first grant with a
    budget among those that led to `renews`, for a store that has lost that one.
    """

    provider: Short
    request: Raw
    key: Nonce
    started: Millis
    within: Annotated[int, Meta(ge=1, le=MAX_TIMEOUT_SECONDS * 1000)] = MAX_TIMEOUT_SECONDS * 1000
    parent: Id | None = None
    delegate: Short | None = None
    renews: Id | None = None
    lease: Id | None = None
    exchanges: Id | None = None
    skill: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None

    def __post_init__(self) -> None:
        if (self.parent is None) != (self.delegate is None):
            raise ValueError("`parent` and `delegate` go together")
        if self.parent and self.exchanges:
            raise ValueError("a grant is either delegated or exchanged")
        if self.skill and not self.exchanges:
            raise ValueError("`skill` needs `exchanges`")


class Query(Negotiate, frozen=True, kw_only=True, tag="query"):
    """CAPABILITY_QUERY: ask what would be granted."""


class Bind(Negotiate, frozen=True, kw_only=True, tag="bind"):
    """CAPABILITY_BIND: take what the query with the same fields was proposed."""

    proposal: Short


class Decline(Negotiate, frozen=True, kw_only=True, tag="decline"):
    """NEGOTIATE_REJECT, from the requester."""

    reason: Reason


class Answer(Message, frozen=True, tag="answer"):
    """CAPABILITY_ADVERTISE: what the provider offers in this handshake."""

    id: Id
    descriptor: Raw


class Approve(Message, frozen=True, tag="approve"):
    """The provider's consent to one proposal."""

    id: Id
    proposal: Short


class Refuse(Message, frozen=True, tag="refuse"):
    """NEGOTIATE_REJECT, from the provider."""

    id: Id
    reason: Reason


class GiveUp(Message, frozen=True, tag="give_up"):
    """The requester stopped retrying a negotiation that workers answered as unavailable."""


class Advertise(Message, frozen=True, tag="advertise"):
    """Offer a descriptor. It replaces the same replica's of a lower generation.

    With `answers` or `approves`, the provider is consulted at that step of every negotiation.
    """

    generation: Count
    descriptor: Raw
    replica: Replica = ""
    answers: bool = False
    approves: bool = False


class Heartbeat(Message, frozen=True, tag="heartbeat"):
    """The advertisement still stands."""

    generation: Count
    digest: Short
    replica: Replica = ""


class Withdraw(Message, frozen=True, tag="withdraw"):
    """The advertisement no longer stands. With `standing`, nor does the sender's standing offer."""

    generation: Count
    digest: Short
    replica: Replica = ""
    standing: bool = False


class Find(Message, frozen=True, tag="find"):
    """Ask which providers could meet a request."""

    request: Raw
    limit: Annotated[int, Meta(ge=1, le=MAX_MATCHES)]


class ListProbed(Message, frozen=True, tag="list_probed"):
    """Ask which providers the sender may probe: a page of those whose names come `after`."""

    after: Short = ""


class Inspect(Message, frozen=True, tag="inspect"):
    """Ask for all that a provider offers, in order to probe it."""

    provider: Name


class RecordProbe(Message, frozen=True, tag="record_probe"):
    """Replace a provider's result. `failures` has each claim that proved false, in words.

    `verified` is what this probe saw. Each of `kept` adds what it could not check and an earlier
    one saw, and counts instead until it expires; the soonest comes first. `probed` is the digest
    of the descriptor. The times are Unix seconds.
    """

    provider: Name
    verified: Verified
    failures: Annotated[tuple[Reason, ...], Meta(max_length=MAX_PROBE_FAILURES)] = ()
    kept: Annotated[tuple[Verified, ...], Meta(max_length=MAX_KEPT_RESULTS)] = ()
    failed_until: int = 0
    probed_until: int = 0
    probed: Annotated[str, Meta(max_length=128)] = ""


class ReportMiss(Message, frozen=True, tag="report_miss"):
    """A call under the sender's grant was not served. `item` is `tool:NAME` or `skill:NAME`.

    The provider said so (`not_served`), or never answered (`unreachable`), or has yet to
    (`waiting`). A provider that is away is woken, and nothing counts against it.
    """

    grant_id: Id
    provider: Name
    item: Annotated[str, Meta(pattern="^(tool|skill):", max_length=1100)] | None = None
    cause: Literal["not_served", "unreachable", "waiting"] = "not_served"


class Revoke(Message, frozen=True, tag="revoke"):
    """End a grant that the sender holds, provides or delegated."""

    grant_id: Id
    reason: Reason


class Confirm(Message, frozen=True, tag="confirm"):
    """Ask for the revocations of the sender's own grants as a provider.

    `after` is 0 or comes from the last reply. `complete` says that a reply without `more` was seen.
    """

    after: Count
    complete: bool


class ListKeys(Message, frozen=True, tag="list_keys"):
    """Ask for the keys that grants are signed with."""


class Load(Message, frozen=True, tag="load"):
    """Ask for the agreement of a grant that the sender holds or provides."""

    grant_id: Id


class ListHolders(Message, frozen=True, tag="list_holders"):
    """Ask who holds the sender's live grants. With `after` from a reply, only those made since."""

    after: Annotated[tuple[Count, ...], Meta(max_length=1024)] = ()


class CheckGrant(Message, frozen=True, tag="check_grant"):
    """Ask whether a grant of the sender's stands, and whether `keys` are still its provider's."""

    grant_id: Id
    keys: Annotated[tuple[Short, ...], Meta(max_length=64)] = ()


class Authorize(Message, frozen=True, tag="authorize"):
    """Spend a call's budgets and use up its confirmation: all of that, or nothing.

    The sender provides the grant, and has checked the call. A retry repeats every field that is
    listed here. `amounts` has the decimal value of each summed argument. `arguments` is the JSON
    of all of them, and is there only if the call needs confirming. So is `context`, the JSON of
    all else that decides what the call does. Nothing is spent after `until`, by the broker's clock.
    """

    grant_id: Id
    key: Nonce
    started: Millis
    tool: Annotated[str, Meta(min_length=1, max_length=1024)]
    amounts: dict[str, Short] = {}
    arguments: str | None = None
    context: str = "{}"
    until: Millis | None = None


class ListBudgets(Message, frozen=True, tag="list_budgets"):
    """Ask what is left of the budgets of a grant that the sender holds, provides or delegated."""

    grant_id: Id


class CallRecord(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One check by a guard. `denied` has the code of the refusal, and is null if it was allowed."""

    time: Millis
    grant_id: Id | None
    caller: Short | None
    items: Annotated[tuple[Annotated[str, Meta(max_length=1100)], ...], Meta(max_length=16)]
    denied: Short | None = None
    observed: bool = False
    """A gateway that only observes let it through, although it is denied."""


class Report(Message, frozen=True, tag="report"):
    """A guard's calls, for the audit. A retry repeats `key`. `lost` counts those it had to drop."""

    key: Nonce
    calls: Annotated[tuple[CallRecord, ...], Meta(max_length=MAX_CALLS)]
    lost: Count


class Follow(Message, frozen=True, tag="follow"):
    """Ask for the sender's events after a cursor, or else for those from the time `since`.

    `only` narrows them: to revocations and changes, or to the agreements of grants still live.
    Those are the grants that the sender holds, or with `holder`, that it provides to that address.
    Without `confirmations` there are no such events and no `wake`, and cursors are of version 1.
    """

    after: Annotated[str, Meta(max_length=1024)] | None = None
    since: Millis = 0
    only: Literal["changes", "live"] | None = None
    holder: Address | None = None
    confirmations: bool = False


class Claimed(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A task's or a context's id, by its digest. `alias` is what its holder calls it, if not so."""

    key: Key
    kind: Literal["task", "context"]
    alias: Annotated[str, Meta(max_length=MAX_ALIAS_LENGTH)] | None = None


class Claim(Message, frozen=True, tag="claim"):
    """Make `holder` the owner of ids of the sender's. One that is another's becomes nobody's."""

    holder: Address
    ids: Annotated[tuple[Claimed, ...], Meta(min_length=1, max_length=MAX_CLAIMED)]


class LookUp(Message, frozen=True, tag="look_up"):
    """Ask who owns ids of the sender's."""

    keys: Annotated[tuple[Key, ...], Meta(max_length=MAX_LOOKED_UP)]


class CountTasks(Message, frozen=True, tag="count_tasks"):
    """Ask how many of the sender's tasks `holder` owns, at most."""

    holder: Address


class Terms(Struct, frozen=True, forbid_unknown_fields=True, tag="terms"):
    """The latest grants of a lease that work goes on under, and what the work needs of a grant.

    `time` is when it was saved, in Unix seconds.
    """

    holder: Address
    grant_ids: tuple[Id, ...]
    skills: tuple[str, ...]
    features: tuple[str, ...]
    time: Count


class Webhook(Struct, frozen=True, forbid_unknown_fields=True):
    """Both are digests, and it may have no name."""

    name: Key | None
    url: Key


class Work(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, tag="work"):
    """A running task, or else a `webhook` on a task. `terms` is the key of another entry."""

    holder: Address
    task: str
    terms: Key
    time: Count
    webhook: Webhook | None = None


class SaveWork(Message, frozen=True, tag="save_work"):
    """Store an entry for all of the sender's replicas. Null says that the work has ended."""

    key: Key
    entry: Terms | Work | None


class ListWork(Message, frozen=True, tag="list_work"):
    """Ask for the sender's entries. `after` and `epoch` are 0, or come from the last reply."""

    after: Count
    epoch: Count


HandshakeMessage = Answer | Approve | Refuse
PresenceMessage = Advertise | Heartbeat | Withdraw
GrantMessage = Revoke | Confirm | ListKeys | Load | ListHolders | CheckGrant
OwnershipMessage = Claim | LookUp | CountTasks | SaveWork | ListWork
ProbeMessage = ListProbed | Inspect | RecordProbe | ReportMiss
AnyMessage = (
    (Negotiate | Query | Bind | Decline | GiveUp | Find | Follow | Report)
    | (HandshakeMessage | PresenceMessage | GrantMessage | OwnershipMessage | ProbeMessage)
    | (Authorize | ListBudgets)
)

SIGNED_KINDS: Final = frozenset(
    {
        # Stored as evidence for readers who lack the broker's private key.
        *("report", "record_probe"),
        # Others' calls are let through on the reply, so a thief of the asker's key must not be
        # able to forge it: with a forged `key_set`, he could make grants.
        *("list_keys", "confirm", "load", "check_grant", "list_holders", "authorize"),
        *("claim", "look_up", "list_work"),
        # Carried out even for an agent that knows only a retired key of the broker's.
        "revoke",
    }
)
"""These messages and their replies are always signed. Any other may have a MAC instead."""


def presence_seconds(descriptor: Descriptor) -> int:
    """How long an advertisement stands after its provider's last message."""
    return min(descriptor.ttl, PRESENCE_SECONDS)


def kind_of(message: Message | type[Message]) -> str:
    """The message's `type`, which is also the last token of its subject."""
    return str(message.__struct_config__.tag)
