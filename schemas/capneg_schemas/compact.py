"""A decision record as it is stored: a small signed part, and documents that it names by digest.

What repeats from one negotiation to the next is in the documents, which are stored once. So the
signed part is under a kilobyte, whatever was asked or agreed.
"""

from collections.abc import Awaitable
from typing import Any, Final, Protocol, TypeVar

from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.structs import replace

from capneg_schemas.decision import AgreedScope, Agreement, Decision, Finding, Outcome, PathSet
from capneg_schemas.encoding import Canonical, Stored, canonical, encoded_once
from capneg_schemas.memo import per_object
from capneg_schemas.records import (
    NO_REQUEST,
    Ancestor,
    Circumstances,
    DecisionRecord,
    Digests,
    DocumentKind,
    Link,
    Parent,
)

MOST_LINKS: Final = 2

T = TypeVar("T")

Documents = list[tuple[DocumentKind, Canonical[Any]]]


class _Link(Struct, frozen=True, array_like=True):
    sequence: int
    sha256: bytes
    time: int | None


class CompactRecord(Stored, frozen=True, kw_only=True):
    """The signed part. It has all that it takes to revoke its grant, should a document be lost."""

    format: int = 2
    id: str
    time: int
    requester: str
    provider: str
    outcome: Outcome
    expires_at: int | None
    decision: str
    lineage: str | None
    renews: str | None
    cached: bool
    writer: str
    after: tuple[_Link, ...]
    instance: str | UnsetType = UNSET

    def is_live(self, now: int) -> bool:
        return self.expires_at is not None and now < self.expires_at

    @property
    def lifetime(self) -> int:
        return self.expires_at - self.time // 1000 if self.expires_at else 0


class _DecisionDocument(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`agreement` has no lifetime, as that shrinks with each second when a parent bounds it."""

    requester_key: str
    requester_labels: dict[str, str]
    provider_labels: dict[str, str]
    digests: Digests
    has_request: bool = True
    engine: int
    tier: int | None
    agreement: str | None
    findings: tuple[Finding, ...]
    disclosed: tuple[Finding, ...] | None = None
    """Left out if the requester got the findings as they are."""
    issuer: str
    kid: str
    skill: str | None = None
    circumstances: Circumstances | None
    """Without the parent, which is in the lineage."""
    subject: str | None = None
    trust: str | None = None


class _Lineage(Struct, frozen=True):
    """The grants that a record rests on, and the terms of the last of them."""

    ancestors: tuple[Ancestor, ...]
    agreement: str
    lifetime: int
    expires_at: int


def split(record: DecisionRecord) -> tuple[CompactRecord, Documents]:
    """The record has at most `MOST_LINKS` links."""
    documents: Documents = []

    def named(kind: DocumentKind, value: object) -> str:
        documents.append((kind, canonical(value)))
        return documents[-1][1].digest

    def terms(agreed: Agreement) -> str:
        documents.append(("agreement", _terms_of(agreed)))
        return documents[-1][1].digest

    decision, known = record.decision, record.circumstances
    if record.has_request:
        request = Canonical(None, bytes(record.request), record.digests.request)
        documents.append(("request", request))
    lineage = None
    if known and (parent := known.parent):
        life = parent.agreed.ttl_seconds, parent.expires_at
        lineage = named("lineage", _Lineage(record.ancestors, terms(parent.agreed), *life))
    details = _DecisionDocument(
        requester_key=record.requester_key,
        requester_labels=record.requester_labels,
        provider_labels=record.provider_labels,
        digests=record.digests,
        has_request=record.has_request,
        engine=record.engine,
        tier=decision.tier,
        agreement=terms(decision.agreed) if decision.agreed else None,
        findings=encoded_once(decision.findings),
        disclosed=None if record.disclosed == decision.findings else encoded_once(record.disclosed),
        issuer=record.issuer,
        kid=record.kid,
        skill=record.skill,
        circumstances=known and replace(known, parent=None),
        subject=record.subject,
        trust=record.trust,
    )
    compact = CompactRecord(
        id=record.id,
        time=record.time,
        requester=record.requester,
        provider=record.provider,
        outcome=record.outcome,
        expires_at=record.expires_at,
        decision=named("decision", details),
        lineage=lineage,
        renews=record.renews,
        cached=record.cached,
        writer=record.writer,
        after=(),
        instance=record.instance or UNSET,
    )
    return linked(compact, record.after), documents


@per_object
def _terms_of(agreed: Agreement) -> tuple[Canonical[Agreement], int]:
    terms = canonical(replace(agreed, ttl_seconds=0))
    return terms, len(terms.json)


def linked(compact: CompactRecord, links: tuple[Link, ...]) -> CompactRecord:
    after = (_Link(each.sequence, bytes.fromhex(each.digest[7:]), each.time) for each in links)
    return replace(compact, after=tuple(after))


class Fetch(Protocol):
    """Gives the document with that digest as that type, or raises."""

    def __call__(self, digest: str, kind: type[T], /) -> Awaitable[T]: ...


async def join(compact: CompactRecord, fetch: Fetch) -> DecisionRecord:
    details = await fetch(compact.decision, _DecisionDocument)
    request = await fetch(details.digests.request, Raw) if details.has_request else NO_REQUEST
    agreed = await fetch(details.agreement, Agreement) if details.agreement else None
    known = details.circumstances
    ancestors: tuple[Ancestor, ...] = ()
    if compact.lineage and known:
        lineage = await fetch(compact.lineage, _Lineage)
        terms = replace(await fetch(lineage.agreement, Agreement), ttl_seconds=lineage.lifetime)
        known = replace(known, parent=Parent(terms, lineage.expires_at))
        ancestors = lineage.ancestors
    return _record(compact, details, request, agreed, known, ancestors)


async def named_by_decision(digest: str, fetch: Fetch) -> set[str]:
    """That document's digest, and those of all that it names."""
    details = await fetch(digest, _DecisionDocument)
    request = details.digests.request if details.has_request else None
    own = filter(None, (digest, request, details.agreement))
    return {*own, *inputs_of(details.digests, details.circumstances)}


async def named_by_lineage(digest: str, fetch: Fetch) -> set[str]:
    return {digest, (await fetch(digest, _Lineage)).agreement}


def inputs_of(digests: Digests, known: Circumstances | None) -> set[str]:
    """The policy and the descriptors that a replay needs."""
    offers = (*known.offered, known.answer) if known else ()
    return set(filter(None, (digests.policy, digests.descriptor, *offers)))


def without_documents(compact: CompactRecord) -> DecisionRecord:
    """A record that agrees to nothing and `is_damaged`, so that its grant can still be revoked."""
    nothing = Agreement(None, {}, (), {}, (), (), 0, AgreedScope(PathSet(), PathSet()))
    details = _DecisionDocument(
        requester_key="",
        requester_labels={},
        provider_labels={},
        digests=Digests("", None, ""),
        engine=0,
        tier=None,
        agreement=None,
        findings=(),
        issuer="",
        kid="",
        circumstances=None,
    )
    return _record(compact, details, NO_REQUEST, nothing if compact.expires_at else None, None, ())


def _record(
    compact: CompactRecord,
    details: _DecisionDocument,
    request: Raw,
    agreed: Agreement | None,
    known: Circumstances | None,
    ancestors: tuple[Ancestor, ...],
) -> DecisionRecord:
    agreed = agreed and replace(agreed, ttl_seconds=compact.lifetime)
    return DecisionRecord(
        id=compact.id,
        time=compact.time,
        requester=compact.requester,
        provider=compact.provider,
        outcome=compact.outcome,
        grant_id=compact.id if agreed else None,
        expires_at=compact.expires_at,
        requester_key=details.requester_key,
        requester_labels=details.requester_labels,
        provider_labels=details.provider_labels,
        request=request,
        digests=details.digests,
        engine=details.engine,
        decision=Decision(compact.outcome, details.tier, agreed, details.findings),
        disclosed=details.findings if details.disclosed is None else details.disclosed,
        cached=compact.cached,
        issuer=details.issuer,
        kid=details.kid,
        writer=compact.writer,
        after=tuple(Link(a.sequence, f"sha256:{a.sha256.hex()}", a.time) for a in compact.after),
        ancestors=ancestors,
        renews=compact.renews,
        skill=details.skill,
        circumstances=known,
        instance=compact.instance or None,
        subject=details.subject,
        trust=details.trust,
    )
