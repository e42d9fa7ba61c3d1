"""What the broker keeps in JetStream."""

from typing import Literal

from msgspec import Raw, Struct

from capneg_schemas.decision import Decision, Finding, Outcome
from capneg_schemas.stored import Stored


class Enrolment(Stored, frozen=True):
    """An agent's identity. `nats_user` is the public key that it connects with."""

    name: str
    public_key: str
    labels: dict[str, str]
    nats_user: str
    enrolled_at: int


class StoredDocument(Stored, frozen=True):
    """A descriptor or a policy, in the exact bytes that its digest covers."""

    kind: Literal["descriptor", "policy"]
    document: Raw


class Digests(Struct, frozen=True):
    """The inputs of a decision. No descriptor is read for a pair that policy does not admit."""

    request: str
    descriptor: str | None
    policy: str


class Link(Struct, frozen=True):
    """An earlier record: its place in the stream, and the digest of its whole frame."""

    sequence: int
    digest: str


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
