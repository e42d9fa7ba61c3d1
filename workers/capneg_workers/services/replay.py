"""Decide a recorded negotiation again, by its own policy or by another.

Only documents are cached, never verdicts, so a replay also checks the workers' decision cache.
"""

import contextlib
from typing import Any, Final, NamedTuple, TypeVar

from cachetools import LRUCache
from msgspec.structs import replace

from capneg import engine
from capneg._clock import now_millis
from capneg._readers import read_document
from capneg.engine import ExchangeContext, Party, Rules, Verdict
from capneg_schemas.decision import Verified
from capneg_schemas.documents import LAST_MOMENT, Deprecation, Descriptor, Policy, Request
from capneg_schemas.encoding import Canonical, canonical, digest
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import Approved, Circumstances, DecisionRecord, Parent
from capneg_workers.services import verdicts
from capneg_workers.services.documents import document_size
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import APPROVALS
from capneg_workers.store.offers import NoOffer, ResolvedOffer, common_offer
from capneg_workers.store.probes import Probes
from capneg_workers.store.records import DocumentLost, RecordReader, sender_of
from capneg_workers.store.registry import Registry

_CACHE_BYTES: Final = 4 << 20


_Document = TypeVar("_Document", Descriptor, Policy, Request)


class NotReplayable(Exception):
    """An input is missing. The message says which."""


class NoDecision(Exception):
    """A worker would not have come to decide at all. The message says why."""


class Replayed(NamedTuple):
    verdict: Verdict
    asking: Request
    offer: Descriptor | None
    """What the engine was given, if it came to that."""
    rules: Rules
    assumed: tuple[str, ...] = ()
    """What had to stand in for an input that the record's own policy did not need."""


class Replayer:
    """`store` has today's approvals and probes, which only another policy can need."""

    def __init__(self, reader: RecordReader, store: Store | None = None) -> None:
        self._reader = reader
        self._store = store
        self._probes = Probes(store, Registry(store)) if store else None
        self._documents: LRUCache[tuple[type, str], Canonical[Any]] = LRUCache(
            _CACHE_BYTES, document_size
        )
        self._offers: LRUCache[tuple[str, ...], ResolvedOffer] = LRUCache(
            _CACHE_BYTES, ResolvedOffer.size
        )

    async def replay(self, record: DecisionRecord) -> Replayed:
        """Raises NotReplayable or NoDecision."""
        policy = await self._stored(Policy, record.digests.policy, record)
        return await self.decide(record, policy, circumstances_of(record).parent)

    async def decide(
        self,
        record: DecisionRecord,
        policy: Canonical[Policy],
        parent: Parent | None,
        sunsets_until: int = 0,
    ) -> Replayed:
        """At the record's time, with that policy and that parent in place of its own.

        The policy's sunsets up to `sunsets_until` count as passed, even if they were yet to come.
        """
        known, now = circumstances_of(record), record.time // 1000
        provider = Party(record.provider, record.provider_labels)
        holders = (each.holder for each in record.ancestors)
        ancestors = tuple(map(Party, holders, known.ancestor_labels))
        exchange_context = (
            None if record.skill is None else ExchangeContext(record.skill, ancestors)
        )
        requester = Party(record.requester, record.requester_labels)
        inherited = parent.agreed if parent else None
        rules = Rules(
            policy.value, requester, provider, exchange_context=exchange_context, parent=inherited
        )
        delegated = None if exchange_context else parent
        try:
            _, asking = verdicts.expand_request(self._sent(record, known), policy.value, delegated)
        except InvalidInput as error:
            raise NoDecision(str(error)) from None
        if refusal := verdicts.early_refusal(
            asking,
            rules,
            provider,
            hold=known.hold,
            delegators=() if exchange_context else ancestors,
            is_enrolled=bool(record.requester_key),
        ):
            return Replayed(refusal, asking, None, rules)
        if not record.has_request:
            raise NotReplayable("its request was too large to keep for a pair that was refused")
        if known.refusal:
            side, words = known.refusal
            name = record.provider if side == "provider" else sender_of(record)
            return Replayed(verdicts.refused_by(side, name, words), asking, None, rules)

        standing, assumed = await self._standing(record, known, policy)
        if rules.asks_for_approval:
            unapproved = known.unapproved
            if unapproved is None:
                unapproved = await self._unapproved_today(standing.descriptor)
                assumed += ("today's approvals",)
            rules = rules.withholding(frozenset(unapproved))
        is_another = policy.digest != record.digests.policy
        if (
            is_another
            and delegated
            and verdicts.inherits_verification(ancestors, provider, policy.value, inherited)
        ):
            asking = replace(asking, require_verified=True)
        if rules.requires_verified(asking):
            verified = known.verified
            if verified is None or (is_another and await self._voids_result(record, policy.value)):
                verified = await self._verified_today(record.provider, policy.value)
                assumed += ("today's probes",)
            rules = rules.with_verified(verified)
        left = verdicts.narrowed(standing, await self._answer(record, known, policy), delegated)
        if isinstance(left, Verdict):
            return Replayed(left, asking, None, rules, assumed)
        asking = verdicts.as_judged(asking, left.descriptor, rules)
        verdict = _judge(asking, left.descriptor, rules, now, sunsets_until)
        if exchange_context and parent:
            verdict = verdicts.for_exchange(verdict, parent, inherits_forbids=bool(known.sent))
        return Replayed(verdict.at(now), asking, left.descriptor, rules, assumed)

    async def _stored(
        self, kind: type[_Document], name: str, record: DecisionRecord
    ) -> Canonical[_Document]:
        if known := self._documents.get((kind, name)):
            return known
        return self._parse(await self._document(kind.__name__.lower(), name, record), kind)

    def _parse(self, data: bytes, kind: type[_Document]) -> Canonical[_Document]:
        key = kind, digest(data)
        if (document := self._documents.get(key)) is None:
            try:
                document = read_document(data, kind, f"its {kind.__name__.lower()}")
            except InvalidInput as error:
                raise NotReplayable(str(error)) from None
            with contextlib.suppress(ValueError):  # It is larger than the whole cache.
                self._documents[key] = document
        return document

    async def _document(self, kind: str, name: str, record: DecisionRecord) -> bytes:
        try:
            return await self._reader.document(name, record.id)
        except DocumentLost as error:
            raise NotReplayable(f"its {kind} {name} {error.how}") from None

    def _sent(self, record: DecisionRecord, known: Circumstances) -> Canonical[Request]:
        if not record.has_request:
            return canonical(Request(agent=record.requester))
        if digest(data := bytes(record.request)) != record.digests.request:
            raise NotReplayable("its request does not have the digest that the record states")
        # A delegation inherits from its parent again. An exchange keeps its callers' forbids.
        data = known.sent.encode() if known.sent and record.skill is None else data
        return self._parse(data, Request)

    async def _standing(
        self, record: DecisionRecord, known: Circumstances, policy: Canonical[Policy]
    ) -> tuple[ResolvedOffer, tuple[str, ...]]:
        offered, assumed = known.offered, []
        if not offered:
            raise NoDecision(f"{record.provider} was not advertising")
        if record.digests.descriptor is None and known.answer is None:
            assumed.append("the provider's consent")
        key = (policy.digest, *offered)
        if (offer := self._offers.get(key)) is None:
            documents = [(await self._stored(Descriptor, each, record)).json for each in offered]
            try:
                offer = common_offer(documents, policy.value)
            except NoOffer as cause:
                raise NoDecision(f"{record.provider} {cause}") from None
            with contextlib.suppress(ValueError):  # It is larger than the whole cache.
                self._offers[key] = offer
        return offer, tuple(assumed)

    async def _answer(
        self, record: DecisionRecord, known: Circumstances, policy: Canonical[Policy]
    ) -> Descriptor | None:
        if known.answer is None:
            return None
        answer = await self._stored(Descriptor, known.answer, record)
        try:
            return engine.expand(answer.value, policy.value, "the provider's answer")
        except InvalidInput as error:
            raise NoDecision(str(error)) from None

    async def _unapproved_today(self, offer: Descriptor) -> tuple[str, ...]:
        if self._store is None:
            raise NotReplayable("its record does not say which tools were approved")
        approved, _ = await self._store.load(APPROVALS, offer.agent, Approved)
        return tuple(engine.unapproved(offer, approved.trusted)) if approved else ()

    async def _verified_today(self, provider: str, policy: Policy) -> Verified:
        if self._probes is None:
            raise NotReplayable("its record does not say what a probe had verified")
        return (await self._probes.result(provider, policy)).at(now_millis() // 1000)

    async def _voids_result(self, record: DecisionRecord, policy: Policy) -> bool:
        """Whether the policy does not name the agent that probes the record's provider."""
        result = await self._probes.result(record.provider, policy) if self._probes else None
        return result is not None and result.is_void_by_policy


def _judge(asking: Request, offer: Descriptor, rules: Rules, then: int, until: int) -> Verdict:
    """Decide at `then`, but with the policy's sunsets up to `until` passed.

    The engine has one clock. So it is set to `until`, and every other end is put off by as much.
    """
    sunsets = (entry.sunset for rule in rules.matching for entry in rule.deprecated)
    if not any(sunset and then < sunset <= until for sunset in sunsets):
        return engine.judge(asking, offer, rules, then)
    delay = until - then

    def put_off(end: int | None, after: int) -> int | None:
        return min(end + delay, LAST_MOMENT) if end and end > after else end

    def moved(entries: tuple[Deprecation, ...], after: int) -> tuple[Deprecation, ...]:
        return tuple(replace(entry, sunset=put_off(entry.sunset, after)) for entry in entries)

    offer = replace(
        offer, expires_at=put_off(offer.expires_at, then), deprecated=moved(offer.deprecated, then)
    )
    rules = rules.with_matching(
        replace(rule, deprecated=moved(rule.deprecated, until)) for rule in rules.matching
    )
    if verified := rules.verified:
        end = put_off(verified.expires_at, then) or 0
        rules = rules.with_verified(replace(verified, expires_at=end))
    verdict = engine.judge(asking, offer, rules, until)
    return replace(verdict, ends_at=verdict.ends_at and verdict.ends_at - delay)


def circumstances_of(record: DecisionRecord) -> Circumstances:
    """Raises NotReplayable. Every worker records them, but the record's schema does not insist."""
    if record.circumstances is None:
        raise NotReplayable("its record has no circumstances")
    return record.circumstances
