"""One negotiation, with what was asked, offered, allowed and agreed side by side."""

import asyncio
import time
from typing import Any

import msgspec

from capneg import engine
from capneg.engine import Errand, Party, Row, Rules, Verdict
from capneg_ops.control import Control
from capneg_ops.dashboard.negotiations import kind_of
from capneg_ops.dashboard.redaction import safe_agreement, safe_finding, safe_json, safe_row
from capneg_ops.output import agreed_terms
from capneg_schemas.canonical import read_document
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.errors import InvalidInput
from capneg_schemas.policy import Policy
from capneg_schemas.records import Circumstances, DecisionRecord, StoredDocument
from capneg_workers import reasoning
from capneg_workers.ledger import as_record
from capneg_workers.offers import Offer
from capneg_workers.store import DOCUMENTS, Store, document_key


class _NoSurvey(Exception):
    """The message says why, to the operator."""


async def record_at(control: Control, sequence: int) -> DecisionRecord:
    if sequence > 0 and (entry := await control.ledger.decisions.at(sequence)):
        return as_record(entry)
    raise InvalidInput(f"the audit has no record {sequence}", code="not_found")


async def describe(control: Control, sequence: int) -> dict[str, Any]:
    record = await record_at(control, sequence)
    try:
        rows, note = await _survey(control.store, record), None
    except (_NoSurvey, InvalidInput) as error:
        rows, note = [], str(error)
    revocation = await control.ledger.revocation_over(record) if record.grant_id else None
    agreed, findings = record.decision.agreed, record.decision.findings
    terms = agreed_terms(safe_agreement(agreed)) if agreed else []
    return {
        "sequence": sequence,
        "id": record.id,
        "time": record.time / 1000,
        "requester": record.requester,
        "provider": record.provider,
        "outcome": record.outcome,
        "tier": record.decision.tier,
        "kind": kind_of(record),
        "skill": safe_json(record.skill),
        "cached": record.cached,
        "expires_at": record.expires_at,
        "live": record.is_live(int(time.time())) and revocation is None,
        "revocation": safe_json(msgspec.to_builtins(revocation)),
        "ancestors": record.ancestors,
        "survey": [safe_row(row) for row in rows],
        "survey_note": safe_json(note),
        "terms": [term for term in terms if term[1]],
        "findings": [safe_finding(finding) for finding in findings if finding.severity != "ok"],
        "request": safe_json(msgspec.json.decode(record.request)),
        "digests": record.digests,
    }


async def _survey(store: Store, record: DecisionRecord) -> list[Row]:
    policy = await _document(store, "policy", record.digests.policy)
    digest = record.digests.descriptor
    descriptor = await _document(store, "descriptor", digest) if digest else None
    rows = await asyncio.to_thread(_rows, record, policy, descriptor)
    if not rows:
        raise _NoSurvey("the request names no items, or its paths are too intricate to compare")
    return rows


def _rows(record: DecisionRecord, stored_policy: bytes, descriptor: bytes | None) -> list[Row]:
    policy = read_document(stored_policy, Policy, "the recorded policy").value
    request = read_document(bytes(record.request), Request, "the recorded request").value
    known = record.circumstances or Circumstances()
    rules = _rules(record, policy, known)
    offer = Descriptor(agent=record.provider)
    if descriptor is not None:
        stated = read_document(descriptor, Descriptor, "the recorded descriptor")
        standing = Offer(stated, engine.expand(stated.value, policy, "the recorded descriptor"))
        left = reasoning.narrowed(standing, None, None if record.skill else known.parent)
        if isinstance(left, Verdict):
            raise _NoSurvey("the offer has nothing in common with the parent grant")
        offer = left.descriptor
    asking = engine.expand(request, policy, "the recorded request")
    asking = reasoning.as_judged(asking, offer, rules)
    rows = engine.survey(asking, offer, rules, record.time // 1000, record.decision)
    return rows if descriptor else [row._replace(offered="not read") for row in rows]


def _rules(record: DecisionRecord, policy: Policy, known: Circumstances) -> Rules:
    if record.ancestors and known.parent is None:
        raise _NoSurvey("this record is from before records kept their parent grant's terms")
    labelled = zip(record.ancestors, known.ancestor_labels, strict=False)
    callers = tuple(Party(ancestor.holder, labels) for ancestor, labels in labelled)
    return Rules(
        policy,
        Party(record.requester, record.requester_labels),
        Party(record.provider, record.provider_labels),
        unapproved=frozenset(known.unapproved or ()),
        errand=Errand(record.skill, callers) if record.skill else None,
    )


async def _document(store: Store, kind: str, digest: str) -> bytes:
    stored, _ = await store.load(DOCUMENTS, document_key(digest), StoredDocument)
    if stored is None:
        raise _NoSurvey(f"the store no longer has its {kind}, {digest}")
    return bytes(stored.document)
