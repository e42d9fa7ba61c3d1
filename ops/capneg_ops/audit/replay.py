"""Compare a record with its replay, and write it out for `capneg check`."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

import capneg
from capneg import engine
from capneg._files import write_json
from capneg.engine import Verdict
from capneg_ops.output import clock_time
from capneg_schemas.arguments import conjoin
from capneg_schemas.decision import AgreedScope, Agreement, Decision, Finding, PathSet
from capneg_schemas.documents import MAX_BUDGETS, CallBudget, Descriptor, Request
from capneg_schemas.encoding import encode, plain
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import Circumstances, DecisionRecord
from capneg_workers import NoDecision, NotReplayable, Replayed, Replayer, shortened

Result = Literal["same", "different", "not_replayable"]

_FIRST_TO_MARK_WITHHELD: Final = 5
"""The records of earlier engines do not say whether paths were withheld or never came up."""


class Comparison(Struct, frozen=True):
    """A record against its replay. `details` says how they differ, or what is missing."""

    id: str
    sequence: int
    result: Result
    details: tuple[str, ...]
    recorded_engine: int


async def compare(
    replayer: Replayer, sequence: int, record: DecisionRecord
) -> tuple[Comparison, Replayed | None]:
    result: Result
    replayed = None
    try:
        replayed = await replayer.replay(record)
        details = tuple(_differences(record, replayed.verdict))
        result = "different" if details else "same"
    except NoDecision as cause:
        result, details = "different", (f"there would be no decision: {cause}",)
    except NotReplayable as cause:
        result, details = "not_replayable", (str(cause),)
    if result == "different" and record.engine != engine.VERSION:
        details += (f"engine {record.engine} decided it, and this is engine {engine.VERSION}",)
    return Comparison(record.id, sequence, result, details, record.engine), replayed


def _differences(record: DecisionRecord, verdict: Verdict) -> Iterator[str]:
    if record.circumstances and record.circumstances.shortened:
        verdict = shortened(verdict)
    old, new = record.decision, verdict.decision
    is_unmarked = old.agreed and not old.agreed.scope.is_restricted
    if record.engine < _FIRST_TO_MARK_WITHHELD and is_unmarked and new.agreed:
        new = replace(new, agreed=_without_withheld(new.agreed))
    if encode([old, record.disclosed]) == encode([new, verdict.disclosed]):
        return
    found = [*_in_terms(old, new), *_in_findings(old.findings, new.findings)]
    yield from found or ["the findings differ in their order, or in what the requester was told"]


def _without_withheld(agreed: Agreement) -> Agreement:
    if agreed.scope.read.within or agreed.scope.write.within:
        return agreed
    return replace(agreed, scope=AgreedScope(PathSet(), PathSet()))


def _in_terms(old: Decision, new: Decision) -> Iterator[str]:
    if old.outcome != new.outcome:
        yield f"outcome {old.outcome} -> {new.outcome}"
    if old.agreed and new.agreed:
        if old.tier != new.tier:
            yield f"tier {old.tier} -> {new.tier}"
        lost, gained, other = found = engine.difference(old.agreed, new.agreed)
        yield from (f"loses {item}" for item in lost)
        yield from (f"gains {item}" for item in gained)
        yield from other
        if not any(found) and old.agreed != new.agreed:
            yield "the agreement permits the same, in other words or at other endpoints"


def _in_findings(old: tuple[Finding, ...], new: tuple[Finding, ...]) -> Iterator[str]:
    for when, ours, theirs in (("then", old, new), ("now", new, old)):
        others = set(map(encode, theirs))
        for each in ours:
            if encode(each) not in others:
                yield f"{when}: {each.item}: {each.message} ({each.code})"


class CheckFiles(NamedTuple):
    command: str
    caveat: str | None
    """Why the command does not come to the replay's decision, if it does not."""


def write_check_files(folder: Path, record: DecisionRecord, replayed: Replayed) -> CheckFiles:
    """Write a recorded negotiation as files for `capneg check`.

    The descriptor is the offer as the replicas, a callback and a parent grant had narrowed it.
    """
    offer = replace(replayed.offer or Descriptor(record.provider), agent=record.provider)
    asking = replayed.asking
    if parent := replayed.rules.parent:
        asking, offer = _with_restrictions(parent, asking, offer)
    documents = {"request": asking, "descriptor": offer, "policy": replayed.rules.policy}
    paths = {name: folder / f"{name}.json" for name in (*documents, "record")}
    if taken := next((path for path in paths.values() if path.exists()), None):
        raise InvalidInput("exists already; name another folder", source=str(taken))
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in (documents | {"record": record}).items():
        write_json(paths[name], value)

    now, where = record.time // 1000, {name: str(path.absolute()) for name, path in paths.items()}
    words = ["capneg", "check", where["request"], where["descriptor"], "--policy", where["policy"]]
    words += ["--at", clock_time(now)]
    sides = {"requester": record.requester_labels, "provider": record.provider_labels}
    for side, labels in sides.items():
        words += [f"--{side}-label={key}={value}" for key, value in labels.items()]
    words += [f"--skill={record.skill}"] if record.skill else []
    offline = capneg.decide(
        *map(plain, documents.values()),
        requester_labels=record.requester_labels,
        provider_labels=record.provider_labels,
        now=now,
        skill=record.skill,
    )
    decision = replayed.verdict.decision
    if encode(offline) == encode(decision):
        caveat = None
    elif offline.agreed == decision.agreed and replayed.offer:
        caveat = "`check` comes to the same terms, but words its findings differently"
    elif parent and _as_stated(offline.agreed) == _as_stated(decision.agreed) and replayed.offer:
        caveat = "`check` comes to the same terms, but takes inherited ones for the grant's own"
    else:
        unknown = _inputs_unknown_to_check(record, replayed)
        caveat = f"`check` decides otherwise, as it cannot be told of {unknown}"
    return CheckFiles(shlex.join(words), caveat)


def _with_restrictions(
    parent: Agreement, asking: Request, offer: Descriptor
) -> tuple[Request, Descriptor]:
    """With what a child inherits. Only a request can state a budget that has no `per`."""
    arguments = dict(offer.arguments)
    for pattern, statement in parent.arguments.items():
        own = arguments.get(pattern)
        arguments[pattern] = statement if own is None else conjoin([own, statement])
    budgets = _unowned(parent.budgets)
    for_lease = dict.fromkeys([*asking.budgets, *(each for each in budgets if not each.per)])
    for_pair = dict.fromkeys([*offer.budgets, *(each for each in budgets if each.per)])
    return replace(asking, budgets=tuple(for_lease)[:MAX_BUDGETS]), replace(
        offer,
        arguments=arguments,
        budgets=tuple(for_pair)[:MAX_BUDGETS],
        confirm=tuple(dict.fromkeys(offer.confirm + parent.confirm)),
    )


def _unowned(budgets: Iterable[CallBudget]) -> list[CallBudget]:
    """Without whose calls they count."""
    return [CallBudget(each.tool, each.calls, each.sum, each.max, each.per) for each in budgets]


def _as_stated(agreed: Agreement | None) -> object:
    if agreed is None:
        return None
    rest = replace(agreed, budgets=(), confirm=())
    return rest, set(_unowned(agreed.budgets)), set(agreed.confirm)


def _inputs_unknown_to_check(record: DecisionRecord, replayed: Replayed) -> str:
    known = record.circumstances or Circumstances()
    inputs = {
        "the hold": known.hold,
        "the party's refusal": known.refusal,
        "the provider's answer": known.answer and not replayed.offer,
        "the tools that lacked approval": known.unapproved,
        "what a probe had verified": known.verified,
        "the caller's grant": record.skill,
        "the parent grant": record.ancestors and not record.skill,
        "who is enrolled": not record.requester_key,
    }
    return " or ".join(name for name, mattered in inputs.items() if mattered) or "all the inputs"
