"""Hold a history against what the broker promises, whatever went wrong while it was made."""

import json
import math
from collections import Counter, defaultdict

import jwt

import capneg
from tests.faults.workload import BRIEF_TTL, LEASE_TTL

LATE_SECONDS = 5
"""How far past its timeout a call may end, as a busy machine holds up any process."""
ELECTION_SECONDS = 4
"""The least for which NATS waits before it replaces a leader."""


def violations(history):
    """Each is a line that starts with the name of the promise."""
    offline = {id(call): offline_decision(history, call) for call in history.calls if call.request}
    return [
        *_audit(history),
        *_one_grant_each(history),
        *_decisions(history, offline),
        *_checks(history, offline),
        *_minority(history),
        *_delegations(history),
        *_last_checks(history),
        *_waits(history),
        *_epochs(history),
        *_verification(history),
        *_recovery(history),
    ]


def offline_decision(history, call):
    """A delegate is offered no more than the parent holds."""
    offer = history.descriptor
    if call.subject:
        held = call.subject.grant.decision.agreed.tools
        digests = {tool: offer["tool_digests"][tool] for tool in held}
        offer = offer | {"tools": list(held), "tool_digests": digests}
    return capneg.decide(call.request, offer, history.policy)


def _answer(call):
    """A grant or a rejection. Either has an `id` and a `decision`."""
    return call.error if isinstance(call.error, capneg.Rejected) else call.grant


def _may_be_lost(history, call):
    """Only what was asked for before a loss, and within the gap that the store reports."""
    is_earlier = any(call.began < loss.ended for loss in history.losses)
    return is_earlier and history.is_in_a_gap(history.unix(call.began), history.unix(call.ended))


def _audit(history):
    if count := sum(not history.is_in_a_gap(time, time) for time in history.vanished):
        yield f"audit: {count} earlier records are gone, and lie in no gap"
    records = defaultdict(list)
    for record in history.records:
        records[record.id].append(record)
    for call in history.calls:
        if not (answer := _answer(call)):
            continue
        if not (found := records[answer.id]) and _may_be_lost(history, call):
            continue
        if len(found) != 1:
            yield f"audit: {answer.id} has {len(found)} records"
        elif (found[0].requester, found[0].decision.agreed) != (
            call.request["agent"],
            answer.decision.agreed,
        ):
            yield f"audit: the record of {answer.id} is not what its caller got"


def _one_grant_each(history):
    """A call that failed may have left one. So may a delegation that lost the race with its
    parent's revocation, but that one dies with its parent, and no caller has it. Nor has any a
    grant that was void before its answer came."""
    epoch = max((each.number for each in history.epochs), default=0)
    received = Counter(call.grant.id for call in history.granted)
    yield from (f"one grant: {n} calls got {key}" for key, n in received.items() if n > 1)
    due = Counter(
        (call.request["agent"], call.request["ttl"])
        for call in history.calls
        if call.request and (call.grant or call.has_failed)
    )
    issued = Counter(
        (record.requester, json.loads(bytes(record.request))["ttl"])
        for record in history.records
        if record.grant_id
        and (
            record.id in received
            or not (_is_revoked(history, record) or record.digests.epoch < epoch)
        )
    )
    for mark in issued - due:
        if mark[1] not in (LEASE_TTL, BRIEF_TTL):
            yield f"one grant: {due[mark]} requests {mark} have {issued[mark]} grants"


def _is_revoked(history, record):
    return any(each.grant_id in history.revoked_in_store for each in record.lineage)


def _decisions(history, offline):
    for call in history.calls:
        if not (answer := _answer(call)):
            continue
        got, expected = _terms(answer.decision), _terms(offline[id(call)])
        if call.grant:
            signed = jwt.decode(call.grant.token, options={"verify_signature": False})
            if (signed["jti"], signed["agreed"]) != (answer.id, got["agreed"]):
                yield f"decision: the token of {answer.id} is not what its caller was told"
            if call.subject and signed["exp"] > call.subject.grant.expires_at:
                yield f"decision: {answer.id} outlasts its parent"
            if call.subject and expected["agreed"]:
                lifetimes = (each["agreed"]["ttl_seconds"] for each in (got, expected))
                expected["agreed"]["ttl_seconds"] = min(lifetimes)
        if got != expected:
            yield f"decision: {answer.id} is {got}, but offline {expected}"


def _terms(decision):
    """Not the findings, of which a requester is told less than the offline decision has."""
    return {key: decision.to_dict()[key] for key in ("outcome", "tier", "agreed")}


def earliest(times, call):
    return min((times.get(key, math.inf) for key in call.lineage), default=math.inf)


def _checks(history, offline):
    asked, done = (history.endings(acknowledged=each) for each in (False, True))
    seen_revoked = set()
    for time, guard, call, tool, verdict in [*history.checks, *history.last_checks]:
        key, is_granted = (guard, call.grant.id), offline[id(call)].allows(tool=tool)
        if verdict == "revoked":
            seen_revoked.add(key)
            if time < earliest(asked, call):
                yield f"guard: {key} is denied as revoked, and nobody revoked it"
        elif verdict == "allowed":
            if not is_granted:
                yield f"guard: {key} is allowed {tool}, and offline it is not"
            if key in seen_revoked:
                yield f"revocation: {key} is allowed again"
            elif earliest(done, call) < history.guards_began.get(guard, -math.inf):
                yield f"revocation: {key} is allowed, and had ended before the guard began"
            elif time > earliest(done, call) + history.max_silence[guard]:
                yield f"revocation: {key} is allowed past the guard's bound"
        elif verdict != "unconfirmed" and (verdict != "not_granted" or is_granted):
            yield f"guard: {key} is denied {tool} as {verdict}"


def _minority(history):
    """Once the majority can have a leader, its revocations may be missing on the other side."""
    for guard, (began, ended) in history.cut_off.items():
        bound = began + ELECTION_SECONDS + history.max_silence[guard]
        for check in history.checks:
            if (check.guard, check.verdict) == (guard, "allowed") and bound < check.time < ended:
                yield f"partition: {guard} was confirmed by a node that was cut off"


def _delegations(history):
    asked, done = (history.endings(acknowledged=each) for each in (False, True))
    for call in history.calls:
        if call.request and call.subject:
            if call.grant and call.began > earliest(done, call.subject):
                yield f"revocation: {call.grant.id} was delegated from a revoked grant"
            is_refused = call.error and call.error.code == "revoked"
            if is_refused and call.ended < earliest(asked, call.subject):
                yield f"guard: {call.subject.grant.id} is not delegated, and nobody revoked it"


def unsettled(history, checks):
    """The checks that show a guard which has not caught up with the store."""
    revoked = history.revoked_in_store | history.endings(acknowledged=True).keys()
    return [
        check
        for check in checks
        if check.verdict != ("allowed" if revoked.isdisjoint(check.call.lineage) else "revoked")
    ]


def _last_checks(history):
    for call in history.calls:
        if call.request is None and call.ended and not call.error:
            key = call.subject.grant.id
            if key not in history.revoked_in_store and not _may_be_lost(history, call):
                yield f"revocation: that of {key} was acknowledged, and is not in the store"
    for check in unsettled(history, history.last_checks):
        yield f"catching up: {check.call.grant.id} is {check.verdict} at {check.guard} in the end"
    seen = {(check.guard, check.call.grant.id) for check in history.last_checks}
    for guard in history.max_silence:
        if missed := sum((guard, call.grant.id) not in seen for call in history.granted):
            yield f"catching up: {guard} was not asked about {missed} grants"


def _waits(history):
    for call in history.calls:
        waited = (call.ended or math.inf) - call.began
        if waited > call.timeout + LATE_SECONDS:
            yield f"wait: a call with a timeout of {call.timeout} s took {waited:.1f} s"


def _epochs(history):
    """A false alarm voids every grant, and so does a second epoch for one loss."""
    epochs, losses = history.new_epochs, history.losses
    for epoch in epochs[len(losses) :]:
        yield f"epoch: one began for no loss: {epoch.cause}"
    for loss in losses[len(epochs) :]:
        yield f"epoch: none began after a loss: {loss.what}"


def _verification(history):
    gaps = [each.message for each in history.findings if each.kind == "gap"]
    if len(gaps) != len(history.epochs):
        yield f"verify: it reports {len(gaps)} gaps for {len(history.epochs)} epochs"
    for kind, message, stored_between in history.findings:
        # A loss may take a change and leave its entry, or the other way round.
        if gaps and (kind == "unrecorded" or (kind == "missing" and "change" in message)):
            continue
        if kind != "gap" and not (stored_between and history.is_in_a_gap(*stored_between)):
            yield f"verify: {kind}, and in no gap: {message}"


def _recovery(history):
    if history.lease != "allowed":
        yield f"lease: its grant is {history.lease} in the end"
    for text in history.about_the_disk:
        if "the disk" not in text:
            yield f"disk: it had no room, and is not named in {text!r}"


def unexcused(history, excuses):
    """The errors that the fault does not explain. Nobody knows a grant whose record is lost."""
    for call in history.calls:
        if call.has_failed and not (call.is_probe or excuses(call.error)):
            is_unknown = call.error.code in ("unknown_grant", "not_holder") and call.subject
            if not (is_unknown and _may_be_lost(history, call.subject)):
                yield f"error: a caller got {call.error.code}: {call.error}"
