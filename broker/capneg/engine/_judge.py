"""Try the tiers in order; the first whose requirements can all be met wins."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Final

from msgspec import UNSET
from msgspec.structs import asdict, replace

from capneg.engine._choice import Choice, choose
from capneg.engine._limits import agree_limits, check_model
from capneg.engine._names import agree_names
from capneg.engine._report import Note, Reason, Report, Verdict, asked
from capneg.engine._rules import Rules
from capneg.engine._scope import agree_paths
from capneg.engine._tier import Tier
from capneg_schemas.budget import DECISION_STEPS, Budget, TooComplex
from capneg_schemas.decision import AgreedScope, Agreement, Decision, Outcome
from capneg_schemas.documents import Capabilities, Descriptor, Endpoint, Request, Requirements
from capneg_schemas.scopes.algebra import Algebra
from capneg_schemas.terms import NONE
from capneg_schemas.versions import rank

_MOST_ITEMS_FOR_A_REFUSED_PAIR: Final = 100


def judge(request: Request, offer: Descriptor, rules: Rules) -> Verdict:
    if verdict := judge_within(DECISION_STEPS, request, offer, rules):
        return verdict
    # No later tier is tried: an earlier one might have won.
    report = Report(0, Budget())
    message = f"deciding it takes more than {DECISION_STEPS:,} steps"
    fix = "use fewer or simpler patterns, names, constraints and tiers"
    report.unmet("request", Reason("too_complex", message, fix, public=True))
    return _verdict("rejected", report.notes)


def judge_within(steps: int, request: Request, offer: Descriptor, rules: Rules) -> Verdict | None:
    """What `judge` answers, or None if that takes more steps."""
    if not rules.admit_pair:
        return refuse_pair(request, rules)
    try:
        return _try_tiers(request, offer, rules, Budget(steps))
    except TooComplex:
        return None


def refuse_pair(request: Request, rules: Rules) -> Verdict:
    """The refusal of a pair that no rule admits. It takes no descriptor, so it can reveal none."""
    pair = f"{rules.requester} and {rules.provider}"
    reason = Reason(
        "not_allowed",
        f"no rule with an allow matches {pair}",
        f"add a rule that matches {pair} and has an allow",
    )
    report = Report(0, Budget())
    report.unmet(f"provider:{rules.provider}", reason)
    items = asked(_items(request.require), _items(request.want))
    for item, required in islice(items.items(), _MOST_ITEMS_FOR_A_REFUSED_PAIR):
        report.unmet(item, reason, required=required)
    return _verdict("rejected", report.notes)


def _items(part: Requirements | Capabilities) -> list[str]:
    kinds = {"feature": part.features, "tool": part.tools, "skill": part.skills}
    kinds |= {"read": part.scope.read, "write": part.scope.write}
    if isinstance(part, Requirements):
        kinds |= {"limit": tuple(part.limits), "model": (part.model,) if part.model else ()}
    return [f"{kind}:{name}" for kind, names in kinds.items() for name in names]


def _try_tiers(request: Request, offer: Descriptor, rules: Rules, budget: Budget) -> Verdict:
    algebra = Algebra(budget)
    failed: list[Note] = []
    for number, variant in enumerate(_tiers(request)):
        report = Report(number, budget)
        agreement = _agree(Tier(variant, offer, rules, report, budget, algebra))
        if agreement:
            given_up = [note.softened() for note in failed if note.complete.severity == "error"]
            outcome: Outcome = "partial" if number or report.lost_a_wish else "agreed"
            return _verdict(outcome, given_up + report.notes, number, agreement)
        failed += report.notes
    return _verdict("rejected", failed)


def _tiers(request: Request) -> Iterator[Request]:
    yield request
    for fallback in request.fallback:
        named = {key: value for key, value in asdict(fallback).items() if value is not UNSET}
        yield replace(request, **named)


def _agree(tier: Tier) -> Agreement | None:
    """Every part runs even after one has failed, so that the findings are complete."""
    choice = choose(tier)
    limits = agree_limits(tier)
    check_model(tier)
    tools = agree_names(tier, "tool")
    skills = agree_names(tier, "skill")
    scope = AgreedScope(agree_paths(tier, "read"), agree_paths(tier, "write"))
    if choice is None or tier.report.failed:
        return None
    caps = [rule.max_ttl for rule in tier.rules.matching if rule.max_ttl]
    defined = {*tools, *(tool.partition(":")[0] for tool in tools)}
    return Agreement(
        protocol=choice.protocol,
        options=choice.options,
        features=choice.features,
        limits=limits,
        tools=tools,
        skills=skills,
        ttl_seconds=min(tier.request.ttl, tier.offer.ttl, *caps),
        scope=scope,
        endpoints=tuple(dict.fromkeys(e.url for e in tier.offer.endpoints if _applies(e, choice))),
        tool_digests={
            tool: pin for tool, pin in tier.offer.tool_digests.items() if tool in defined
        },
    )


def _applies(endpoint: Endpoint, choice: Choice) -> bool:
    protocol = choice.protocol
    if endpoint.protocol and not (protocol and protocol.name == endpoint.protocol):
        return False
    if endpoint.version and not (protocol and rank(protocol.version) == rank(endpoint.version)):
        return False
    return all(choice.options.get(key, NONE) == value for key, value in endpoint.options.items())


def _verdict(
    outcome: Outcome,
    notes: Sequence[Note],
    tier: int | None = None,
    agreement: Agreement | None = None,
) -> Verdict:
    decision = Decision(outcome, tier, agreement, tuple(note.complete for note in notes))
    return Verdict(decision, tuple(note.disclosed for note in notes))
