"""Decide a recorded negotiation again, by its own policy or by another.

Nothing is cached but the documents, so that a replay also checks the workers' cache.
"""

from typing import Final, NamedTuple, TypeVar

from msgspec.structs import replace

from capneg import engine
from capneg.engine import Errand, Party, Rules, Verdict
from capneg_schemas import moments
from capneg_schemas.canonical import Canonical, digest, read_document
from capneg_schemas.documents import Deprecation, Descriptor, Request
from capneg_schemas.errors import InvalidInput
from capneg_schemas.policy import Policy
from capneg_schemas.records import (
    Approved,
    Circumstances,
    DecisionRecord,
    Parent,
    Roster,
    StoredDocument,
)
from capneg_workers import reasoning
from capneg_workers.ledger import asker_of
from capneg_workers.memo import Memo
from capneg_workers.offers import NoOffer, Offer, common_offer
from capneg_workers.store import APPROVALS, DOCUMENTS, ROSTERS, Store, document_key

_CAPACITY: Final = 2 << 20
_UNRECORDED: Final = {
    "on_hold": "the hold",
    "suspended": "the hold",
    "refused": "the party's refusal",
}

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
    def __init__(self, store: Store) -> None:
        self._store = store
        self._policies: Memo[str, Canonical[Policy]] = Memo(_CAPACITY)
        self._descriptors: Memo[str, Canonical[Descriptor]] = Memo(_CAPACITY)
        self._offers: Memo[tuple[str, ...], Offer] = Memo(_CAPACITY)
        self._requests: Memo[bytes, Canonical[Request]] = Memo(_CAPACITY // 8)

    async def replay(self, record: DecisionRecord) -> Replayed:
        """Raises NotReplayable or NoDecision."""
        policy = await self.policy(record.digests.policy)
        replayed = await self.decide(record, policy, circumstances_of(record).parent)
        if record.circumstances is None and replayed.assumed:
            raise _lacks("the approvals" if record.digests.descriptor else "the provider's offer")
        return replayed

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
        forebears = tuple(map(Party, holders, known.ancestor_labels))
        errand = None if record.skill is None else Errand(record.skill, forebears)
        requester = Party(record.requester, record.requester_labels)
        rules = Rules(policy.value, requester, provider, errand=errand)
        delegated = None if errand else parent
        try:
            _, asking = reasoning.written_out(self._sent(record, known), policy.value, delegated)
        except InvalidInput as error:
            raise NoDecision(str(error)) from None
        if refusal := reasoning.turned_away(
            asking,
            rules,
            provider,
            hold=known.hold,
            delegators=() if errand else forebears,
            is_enrolled=bool(record.requester_key),
        ):
            return Replayed(refusal, asking, None, rules)
        if known.refusal:
            side, words = known.refusal
            name = record.provider if side == "provider" else asker_of(record)
            return Replayed(reasoning.refused_by(side, name, words), asking, None, rules)

        standing, assumed = await self._standing(record, known, policy)
        if rules.asks_for_approval:
            unapproved = known.unapproved
            if unapproved is None:
                unapproved = await self._unapproved_today(standing.descriptor)
                assumed += ("today's approvals",)
            rules = rules.withholding(frozenset(unapproved))
        left = reasoning.narrowed(standing, await self._answer(known, policy), delegated)
        if isinstance(left, Verdict):
            return Replayed(left, asking, None, rules, assumed)
        asking = reasoning.as_judged(asking, left.descriptor, rules)
        verdict = _judge(asking, left.descriptor, rules, now, sunsets_until)
        if errand and parent:
            verdict = reasoning.ending_with(verdict, parent)
            if known.sent:
                verdict = reasoning.naming_callers(verdict)
        return Replayed(verdict.at(now), asking, left.descriptor, rules, assumed)

    async def policy(self, name: str) -> Canonical[Policy]:
        if (policy := self._policies.get(name)) is None:
            policy = _read(await self._document("policy", name), Policy)
            self._policies.put(name, policy, 512 + len(policy.json))
        return policy

    async def _descriptor(self, name: str) -> Canonical[Descriptor]:
        if (descriptor := self._descriptors.get(name)) is None:
            descriptor = _read(await self._document("descriptor", name), Descriptor)
            self._descriptors.put(name, descriptor, 512 + len(descriptor.json))
        return descriptor

    async def _document(self, kind: str, name: str) -> bytes:
        try:
            stored, _ = await self._store.load(DOCUMENTS, document_key(name), StoredDocument)
        except InvalidInput as error:
            raise NotReplayable(str(error)) from None
        if stored is None:
            raise NotReplayable(f"its {kind} {name} is no longer stored")
        if digest(data := bytes(stored.document)) != name:
            raise NotReplayable(f"its {kind} {name} has been altered in the store")
        return data

    def _sent(self, record: DecisionRecord, known: Circumstances) -> Canonical[Request]:
        if digest(data := bytes(record.request)) != record.digests.request:
            raise NotReplayable("its request does not have the digest that the record states")
        # A delegation inherits from its parent again. An exchange keeps its callers' forbids.
        data = known.sent.encode() if known.sent and record.skill is None else data
        if (request := self._requests.get(data)) is None:
            request = _read(data, Request)
            self._requests.put(data, request, 512 + len(data))
        return request

    async def _standing(
        self, record: DecisionRecord, known: Circumstances, policy: Canonical[Policy]
    ) -> tuple[Offer, tuple[str, ...]]:
        offered, assumed = known.offered, []
        if record.circumstances is None and not offered:
            roster, _ = await self._store.load(ROSTERS, record.provider, Roster)
            offered = roster.offered if roster else ()
            assumed.append("today's offer")
        if not offered:
            raise NoDecision(f"{record.provider} was not advertising")
        if record.digests.descriptor is None and known.answer is None:
            assumed.append("the provider's consent")
        key = (policy.digest, *offered)
        if (offer := self._offers.get(key)) is None:
            documents = [(await self._descriptor(each)).json for each in offered]
            try:
                offer = common_offer(documents, policy.value)
            except NoOffer as cause:
                raise NoDecision(f"{record.provider} {cause}") from None
            self._offers.put(key, offer, 512 + len(offer.stated.json))
        return offer, tuple(assumed)

    async def _answer(self, known: Circumstances, policy: Canonical[Policy]) -> Descriptor | None:
        if known.answer is None:
            return None
        answer = await self._descriptor(known.answer)
        try:
            return engine.expand(answer.value, policy.value, "the provider's answer")
        except InvalidInput as error:
            raise NoDecision(str(error)) from None

    async def _unapproved_today(self, offer: Descriptor) -> tuple[str, ...]:
        approved, _ = await self._store.load(APPROVALS, offer.agent, Approved)
        return tuple(engine.unapproved(offer, approved.pins)) if approved else ()


def _judge(asking: Request, offer: Descriptor, rules: Rules, then: int, until: int) -> Verdict:
    """The engine has one clock. So it is set to `until`, and every other end moves with it."""
    sunsets = (entry.sunset for rule in rules.matching for entry in rule.deprecated)
    if not any(sunset and then < sunset <= until for sunset in sunsets):
        return engine.judge(asking, offer, rules, then)
    delay = until - then

    def put_off(end: int | None, after: int) -> int | None:
        return min(end + delay, moments.LAST) if end and end > after else end

    def moved(entries: tuple[Deprecation, ...], after: int) -> tuple[Deprecation, ...]:
        return tuple(replace(entry, sunset=put_off(entry.sunset, after)) for entry in entries)

    offer = replace(
        offer, expires_at=put_off(offer.expires_at, then), deprecated=moved(offer.deprecated, then)
    )
    rules = rules.with_matching(
        replace(rule, deprecated=moved(rule.deprecated, until)) for rule in rules.matching
    )
    verdict = engine.judge(asking, offer, rules, until)
    return replace(verdict, ends_at=verdict.ends_at and verdict.ends_at - delay)


def circumstances_of(record: DecisionRecord) -> Circumstances:
    """For an older record, as far as they follow from it. Raises NotReplayable."""
    if record.circumstances is not None:
        return record.circumstances
    if record.ancestors:
        raise _lacks("its parent grant")
    if record.digests.descriptor:
        return Circumstances(offered=(record.digests.descriptor,))
    code = record.decision.findings[0].code if record.decision.findings else ""
    if code != "not_allowed":
        raise _lacks(_UNRECORDED.get(code, "the provider's answer"))
    return Circumstances()


def _lacks(what: str) -> NotReplayable:
    return NotReplayable(f"an older capneg recorded it without {what}")


def _read(data: bytes, kind: type[_Document]) -> Canonical[_Document]:
    try:
        return read_document(data, kind, f"its {kind.__name__.lower()}")
    except InvalidInput as error:
        raise NotReplayable(str(error)) from None
