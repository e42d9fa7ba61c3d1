"""What workers say to agents, asked or unasked. Times are Unix milliseconds unless noted."""

from typing import Any, Literal

from msgspec import Struct

from capneg_schemas.budgets import Balance
from capneg_schemas.decision import Agreement, Decision, Verified
from capneg_schemas.records import Cause
from capneg_schemas.wire.events import Event
from capneg_schemas.wire.messages import VERSION, Count, Millis, Terms, Work


class Reply(Struct, frozen=True, kw_only=True):
    """From a worker. It repeats the message's nonce and deadline. With a MAC, `kid` is empty."""

    v: Literal[1] = VERSION
    kid: str = ""
    nonce: str = ""
    deadline: Millis = 0


class Decided(Reply, frozen=True, tag="decided"):
    """The decision. `token` and `expires_at` (Unix seconds) are null when it is a refusal."""

    id: str
    decision: Decision
    token: str | None
    expires_at: int | None
    cached: bool


class Proposed(Reply, frozen=True, tag="proposed"):
    """What would be granted. `bind` names it by `proposal`."""

    id: str
    decision: Decision
    proposal: str


class Standing(Reply, frozen=True, tag="standing"):
    """The advertisement that the broker now holds for the replica. Generation 0 is none."""

    generation: Count
    digest: str


class Done(Reply, frozen=True, tag="done"):
    """The message has had its effect, now or before.

    For a `report`, `lost` is how many of its calls were past the quota, and are recorded as lost.
    """

    lost: Count = 0


class Match(Struct, frozen=True):
    """A provider that could meet a request, and what it would agree to. It is no grant."""

    provider: str
    decision: Decision
    away: bool = False
    """No replica is present, and this is its standing offer."""
    probe: Literal["verified", "unverified", "unproven", "failed"] = "unverified"
    """`verified` if a probe has seen all that would be agreed. If not: `failed` if a claim has
    lately proved false, and `unproven` if a recent probe saw none of it."""
    reported: bool = False
    """Whether calls have lately failed as not served: the requester's own, or several others'."""


class Found(Reply, frozen=True, tag="found"):
    """The best providers first. With none, `why` says why, and `refusals` has the nearest."""

    matches: tuple[Match, ...]
    why: str | None = None
    refusals: tuple[Match, ...] = ()


class ProviderPage(Reply, frozen=True, tag="provider_page"):
    """In order of name. An empty page is the last."""

    providers: tuple[str, ...]


class Inspected(Reply, frozen=True, tag="inspected"):
    """What the provider's replicas offer together, with its profile written out. Null with none."""

    descriptor: dict[str, Any] | None
    away: bool = False
    """No replica is present, and this is its standing offer."""
    results: tuple[Verified, ...] = ()
    """The `kept` and the `verified` of its last `record_probe`, whose other fields follow."""
    failed_until: int = 0
    probed_until: int = 0
    probed: str = ""
    is_own: bool = False
    """Whether the sender's key signed that."""


class Revoked(Struct, frozen=True):
    """`expires_at` is the grant's, in Unix seconds: from then on the entry can be forgotten."""

    grant_id: str
    expires_at: int
    reason: str
    cause: Cause | None = None


class RevocationList(Reply, frozen=True, tag="revocation_list"):
    """Revocations of the grants for one provider, and the keys that grants are signed with.

    Unless there are `more`, nothing else had been revoked when the message arrived. Every grant
    of an earlier `epoch` is void.
    """

    revoked: tuple[Revoked, ...]
    after: Count
    more: bool
    keys: tuple[str, ...]
    time: Millis
    epoch: Count = 0


class KeySet(Reply, frozen=True, tag="key_set"):
    """The keys that grants are signed with, oldest first."""

    keys: tuple[str, ...]


class Loaded(Reply, frozen=True, tag="loaded"):
    """An agreement that was too large for its token."""

    agreed: Agreement


class HolderList(Reply, frozen=True, tag="holder_list"):
    """`voucher` is a signed frame that names the key with which the message was signed."""

    holders: tuple[str, ...]
    after: tuple[Count, ...]
    voucher: str


class GrantStatus(Reply, frozen=True, tag="grant_status"):
    """`revoked` is the reason, if it is. `ended_keys` are among those that were asked about."""

    revoked: str | None
    ended_keys: tuple[str, ...]


class BudgetList(Reply, frozen=True, tag="budget_list"):
    """What is left of each of the agreement's budgets, in their order."""

    balances: tuple[Balance, ...]


class EventPage(Reply, frozen=True, tag="event_page"):
    """The events after `start`, in order. Ask again after `cursor`: at once if there are `more`.

    Every grant of an earlier `epoch` is void, whether or not an event says so.
    """

    events: tuple[Event, ...]
    start: str
    cursor: str
    more: bool
    epoch: Count = 0


class Owner(Struct, frozen=True, omit_defaults=True):
    """`holder` is null if two have claimed it. `time` is when it was stored, in Unix seconds."""

    holder: str | None
    time: int
    alias: str | None = None


class Owners(Reply, frozen=True, tag="owners"):
    """The owner of each id of the message, in their order. Null for one that was never claimed."""

    owners: tuple[Owner | None, ...]


class TaskCount(Reply, frozen=True, tag="task_count"):
    """It may be too high, but never too low."""

    count: Count


class WorkPage(Reply, frozen=True, tag="work_page"):
    """The entries saved since the position that was given, by key. Null for ended work."""

    entries: dict[str, Terms | Work | None]
    after: Count
    epoch: Count
    more: bool


class Failed(Reply, frozen=True, tag="failed"):
    """Nothing was done. Only `unavailable` is worth a retry."""

    error: Literal["invalid", "unavailable", "denied"]
    code: str
    message: str
    source: str | None = None
    field: str | None = None
    retry_after: float | None = None
    confirmation_id: str | None = None
    """For `needs_confirmation`, that of the request."""


class Consult(Reply, frozen=True, tag="consult"):
    """Unasked, to a provider: what do you offer this requester, or do you approve of this?"""

    id: str
    provider: str
    requester: str
    delegator: str | None
    request: dict[str, Any]
    decision: Decision | None
    proposal: str | None


class RevocationNews(Reply, frozen=True, tag="revocation_news"):
    """Unasked, to a provider's guards. It may be lost, so it confirms nothing."""

    revoked: tuple[Revoked, ...]


AnyReply = (
    Decided
    | Proposed
    | Standing
    | Done
    | Found
    | ProviderPage
    | Inspected
    | RevocationList
    | KeySet
    | Loaded
    | HolderList
    | GrantStatus
    | BudgetList
    | EventPage
    | Owners
    | TaskCount
    | WorkPage
    | Failed
)
AnyPush = Consult | RevocationNews
