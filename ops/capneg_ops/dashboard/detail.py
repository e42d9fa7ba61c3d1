"""One negotiation, with what was asked, offered, allowed and agreed side by side.

What agents wrote may hold credentials. Each text is redacted before it is joined or cut, so that
one cannot hide its neighbours.
"""

import asyncio
import math
import re
import time
from itertools import zip_longest
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from capneg import engine
from capneg._readers import read_document
from capneg.engine import ExchangeContext, Party, Row, Rules, Verdict
from capneg_ops.admin.control import Control
from capneg_ops.audit.selection import not_found
from capneg_ops.dashboard.negotiations import kind_of
from capneg_ops.output import agreed_terms
from capneg_schemas.arguments import describe_budget, describe_statement
from capneg_schemas.budgets import Balance
from capneg_schemas.decision import Agreement, Finding, PathSet
from capneg_schemas.documents import (
    OTHERS,
    AnyRule,
    ConfirmRule,
    Descriptor,
    Policy,
    Request,
    Statement,
)
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import Circumstances, DecisionRecord
from capneg_workers import (
    REDACTED,
    Budgets,
    DocumentLost,
    RecordReader,
    ResolvedOffer,
    as_judged,
    names_a_secret,
    narrowed,
    redact,
    signed_part,
)


class _NoSurvey(Exception):
    """The comparison cannot be made. The page shows the message in its place."""


async def record_at(control: Control, sequence: int) -> DecisionRecord:
    history = control.ledger.history
    if entry := await history.at(sequence):
        return await history.reader.whole(signed_part(entry))
    raise InvalidInput(f"the audit has no record {sequence}", code="not_found")


async def position_with_id(control: Control, record_id: str) -> int:
    if found := await control.ledger.history.find(record_id):
        return found[0]
    raise not_found(record_id)


async def describe_standing(control: Control, record: DecisionRecord) -> dict[str, Any]:
    """The part of a negotiation's description that changes, which an open sheet asks for again."""
    revocation = await control.ledger.revocation_over(record) if record.grant_id else None
    is_live = record.is_live(int(time.time())) and revocation is None
    balances = await _balances(control, record) if is_live else []
    agreed = record.decision.agreed
    return {
        "live": is_live,
        "revocation": safe_json(msgspec.to_builtins(revocation)),
        "calls": _call_rules(agreed, balances) if agreed else [],
    }


async def describe_negotiation(control: Control, sequence: int) -> dict[str, Any]:
    record = await record_at(control, sequence)
    try:
        rows, note = await _survey(control.ledger.history.reader, record), None
    except (_NoSurvey, InvalidInput) as error:
        rows, note = [], str(error)
    agreed, findings = record.decision.agreed, record.decision.findings
    terms = agreed_terms(safe_agreement(agreed)) if agreed else []
    return await describe_standing(control, record) | {
        "sequence": sequence,
        "id": record.id,
        "time": record.time / 1000,
        "requester": record.requester,
        "instance": record.instance,
        "subject": safe_json(record.subject),
        "trust": record.trust,
        "provider": record.provider,
        "outcome": record.outcome,
        "tier": record.decision.tier,
        "kind": kind_of(record),
        "skill": safe_json(record.skill),
        "cached": record.cached,
        "expires_at": record.expires_at,
        "ancestors": record.ancestors,
        "survey": [safe_row(row) for row in rows],
        "survey_note": safe_json(note),
        "terms": [term for term in terms if term[1]],
        "findings": [safe_finding(finding) for finding in findings if finding.severity != "ok"],
        "request": safe_json(msgspec.json.decode(record.request)),
        "digests": record.digests,
    }


async def _balances(control: Control, record: DecisionRecord) -> list[Balance]:
    """In the order of the grant's budgets."""
    budgets = Budgets(control.store)
    gaps = await budgets.gaps(control.store.epoch)
    return [await budgets.balance(share, gaps) for share in await budgets.shares(record)]


def _call_rules(
    agreed: Agreement, balances: list[Balance]
) -> list[tuple[str, list[dict[str, str]]]]:
    arguments = [
        {"tool": redact(tool), "text": _safe_statement(statement)}
        for tool, statement in agreed.arguments.items()
    ]
    budgets = [
        {"text": redact(describe_budget(budget)), "left": _left(balance) if balance else ""}
        for budget, balance in zip_longest(agreed.budgets, balances)
    ]
    confirm = [{"tool": redact(rule.tool), "text": _when(rule)} for rule in agreed.confirm]
    kinds = ("arguments", arguments), ("budgets", budgets), ("confirm", confirm)
    return [kind for kind in kinds if kind[1]]


def _left(balance: Balance) -> str:
    left = "suspended" if balance.suspended else f"{balance.left:f} left"
    return left if balance.more_in is None else f"{left}, more in {math.ceil(balance.more_in):,} s"


def _when(rule: ConfirmRule) -> str:
    if rule.unless is None:
        return "always"
    return f"unless {_safe_statement(rule.unless | {OTHERS: 'any'})}"


def _safe_statement(statement: Statement) -> str:
    return describe_statement(
        {redact(name): _safe_rule(name, statement[name]) for name in statement}
    )


def _safe_rule(name: str, rule: AnyRule) -> Any:
    if isinstance(rule, str):
        return rule

    def safe(entries: tuple[Any, ...] | None) -> Any:
        return (REDACTED,) if entries and names_a_secret(name) else safe_json(entries)

    lists = {key: safe(getattr(rule, key)) for key in ("one_of", "like", "email", "url", "command")}
    fields = rule.fields and {redact(k): _safe_rule(k, each) for k, each in rule.fields.items()}
    all_of = rule.all_of and tuple(_safe_rule(name, each) for each in rule.all_of)
    return replace(rule, **lists, fields=fields, all_of=all_of)


async def _survey(reader: RecordReader, record: DecisionRecord) -> list[Row]:
    if not record.has_request:
        raise _NoSurvey("the request was too large to keep for a pair that was refused")
    policy = await _document(reader, record, "policy", record.digests.policy)
    digest = record.digests.descriptor
    descriptor = await _document(reader, record, "descriptor", digest) if digest else None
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
        standing = ResolvedOffer(
            stated, engine.expand(stated.value, policy, "the recorded descriptor")
        )
        left = narrowed(standing, None, None if record.skill else known.parent)
        if isinstance(left, Verdict):
            raise _NoSurvey("the offer has nothing in common with the parent grant")
        offer = left.descriptor
    asking = engine.expand(request, policy, "the recorded request")
    asking = as_judged(asking, offer, rules)
    rows = engine.survey(asking, offer, rules, record.time // 1000, record.decision)
    return rows if descriptor else [row._replace(offered="not read") for row in rows]


def _rules(record: DecisionRecord, policy: Policy, known: Circumstances) -> Rules:
    labelled = zip(record.ancestors, known.ancestor_labels, strict=False)
    callers = tuple(Party(ancestor.holder, labels) for ancestor, labels in labelled)
    return Rules(
        policy,
        Party(record.requester, record.requester_labels),
        Party(record.provider, record.provider_labels),
        unapproved=frozenset(known.unapproved or ()),
        exchange_context=ExchangeContext(record.skill, callers) if record.skill else None,
        parent=known.parent.agreed if known.parent else None,
        verified=known.verified,
    )


async def _document(reader: RecordReader, record: DecisionRecord, kind: str, digest: str) -> bytes:
    try:
        return await reader.document(digest, record.id)
    except DocumentLost:
        raise _NoSurvey(f"the store no longer has its {kind}, {digest}") from None


def origin(url: str) -> str:
    """Any other part of an endpoint may be a secret, whatever its shape."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port
    except ValueError:
        return REDACTED
    if not (parts.scheme and re.fullmatch(r"[\w.:%-]+", host)):
        return REDACTED
    host = f"[{host}]" if ":" in host else host
    return f"{parts.scheme}://{host}" + ("" if port is None else f":{port}")


def safe_json(value: Any) -> Any:
    match value:
        case str():
            return redact(value)
        case list() | tuple():
            return tuple(map(safe_json, value))
        case dict():
            return {
                redact(key): REDACTED if names_a_secret(key) else safe_json(member)
                for key, member in value.items()
            }
    return value


def safe_agreement(agreed: Agreement) -> Agreement:
    """Without its rules for calls, which have a section of their own."""

    def paths(given: PathSet) -> PathSet:
        return replace(given, within=safe_json(given.within), except_=safe_json(given.except_))

    scope, protocol, baseline = agreed.scope, agreed.protocol, agreed.baseline
    return replace(
        agreed,
        protocol=replace(protocol, name=redact(protocol.name)) if protocol else None,
        endpoints=tuple(dict.fromkeys(map(origin, agreed.endpoints))),
        options=safe_json(agreed.options),
        features=safe_json(agreed.features),
        tools=safe_json(agreed.tools),
        skills=safe_json(agreed.skills),
        arguments={},
        budgets=(),
        confirm=(),
        baseline=baseline and replace(baseline, tools=safe_json(baseline.tools)),
        limits={redact(key): value for key, value in agreed.limits.items()},
        scope=replace(scope, read=paths(scope.read), write=paths(scope.write)),
    )


def safe_row(row: Row) -> dict[str, str]:
    cells = {side: redact(text) for side, text in row._asdict().items()}
    if _is_secret_option(row.item):
        return dict.fromkeys(cells, REDACTED) | {"item": cells["item"]}
    return cells


def safe_finding(finding: Finding) -> dict[str, Any]:
    """Only what the page shows."""
    shown = ("severity", "code", "item", "tier", "rule", "message", "fix")
    safe = {name: safe_json(getattr(finding, name)) for name in shown}
    is_secret = _is_secret_option(finding.item) or _is_about_secret_argument(finding)
    return safe | {"message": REDACTED, "fix": None} if is_secret else safe


def _is_about_secret_argument(finding: Finding) -> bool:
    """A message names an argument in quotes, or before a colon."""
    names = re.findall(r"'[\w.-]+'|[\w.-]+: ", finding.message)
    is_about_arguments = (
        finding.item.startswith("arguments:") or finding.code == "no_arguments_pass"
    )
    return is_about_arguments and any(names_a_secret(name.strip("': ")) for name in names)


def _is_secret_option(item: str) -> bool:
    return item.startswith("option:") and names_a_secret(item.partition("=")[0])
