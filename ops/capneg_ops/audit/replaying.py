"""Hold a record against its replay."""

from collections.abc import Iterator
from typing import Final, Literal

from msgspec import Struct
from msgspec.structs import replace

from capneg import engine
from capneg.engine import Verdict
from capneg_schemas.canonical import encode
from capneg_schemas.decision import AgreedScope, Agreement, Decision, Finding, PathSet
from capneg_schemas.records import DecisionRecord
from capneg_workers.replay import NoDecision, NotReplayable, Replayed, Replayer

Result = Literal["same", "different", "not_replayable"]

_FIRST_TO_MARK_WITHHELD: Final = 5
"""The records of earlier engines do not say whether paths were withheld or never came up."""


class Comparison(Struct, frozen=True):
    """`details` says how it differs, or what is missing."""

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
