"""Try the tiers in order; the first whose requirements can all be met wins."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Final

from msgspec import UNSET
from msgspec.structs import asdict, replace

from capneg.engine._baseline import agree_baseline
from capneg.engine._calls import agree_calls, within_callers_paths
from capneg.engine._choice import Choice, choose
from capneg.engine._deprecations import Deprecations
from capneg.engine._findings import FindingViews, Reason, TierFindings, Verdict, asked
from capneg.engine._limits import agree_limits, check_model
from capneg.engine._names import agree_names, agree_pins, exact_tools, restate_wildcards
from capneg.engine._parts import remembered, setting_of
from capneg.engine._protocols import accepted_values, accepts
from capneg.engine._rules import KINDS, Rules, names_of
from capneg.engine._scope import agree_scope
from capneg.engine._tier import Tier
from capneg.engine._verification import Verification, lack_of_verification
from capneg_schemas.decision import (
    Agreement,
    Change,
    Decision,
    Finding,
    Outcome,
    PathSet,
    Verified,
    digests_in,
    holds,
)
from capneg_schemas.documents import (
    ACCESSES,
    NONE,
    Capabilities,
    Descriptor,
    Endpoint,
    Request,
    Requirements,
    Rule,
    format_moment,
    rank,
)
from capneg_schemas.encoding import plain
from capneg_schemas.memo import Memo, exact_key, fingerprint
from capneg_schemas.scopes import DECISION_STEPS, EXPLANATION_STEPS, Algebra, Budget, TooComplex

_MOST_ITEMS_FOR_A_REFUSED_PAIR: Final = 100
_STEPS_FOR_GIVEN_UP: Final = 20_000
_REFUSALS: Final[Memo[bytes, Verdict]] = Memo(2 << 20)


def judge(request: Request, offer: Descriptor, rules: Rules, now: int) -> Verdict:
    """Decide the request. Call `expand` on both documents first. `now` is in Unix seconds.

    The verdict is the same until `next_sunset`. Its `at` gives the lifetime that is left.
    """
    if verdict := judge_within(DECISION_STEPS, request, offer, rules, now):
        return verdict
    # No later tier is tried: an earlier one might have won.
    message = f"deciding it takes more than {DECISION_STEPS:,} steps"
    fix = "use fewer or simpler patterns, names, constraints and tiers"
    return refusal("request", Reason("too_complex", message, fix, (), public=True))


def judge_within(
    steps: int, request: Request, offer: Descriptor, rules: Rules, now: int
) -> Verdict | None:
    """What `judge` answers, or None if that takes more steps."""
    if not rules.admit_pair:
        return refuse_pair(request, rules)
    if offer.expires_at is not None and offer.expires_at <= now:
        message = f"its descriptor expired on {format_moment(offer.expires_at)}"
        fix = f"have {offer.agent} publish a fresh one"
        reason = Reason("expired", message, fix, ("provider",), public=True)
        return refusal(f"provider:{offer.agent}", reason)
    budget, deprecations = Budget(steps), Deprecations(offer, rules, now)
    allowance = min(steps, EXPLANATION_STEPS)
    budgets = budget, Budget(allowance), Budget(allowance)
    algebra, for_fixes, for_clashes = map(Algebra, budgets)
    verifies = rules.requires_verified(request)
    first = Tier(
        request,
        offer,
        rules,
        deprecations,
        TierFindings(0, budget),
        algebra,
        for_fixes,
        for_clashes,
        budgets,
        setting_of(offer, rules, now, verifies=verifies),
        verification=Verification(offer, rules.verified or Verified(), now) if verifies else None,
    )
    try:
        verdict = _try_tiers(first)
    except TooComplex:
        return None
    cut_short = allowance < EXPLANATION_STEPS and min(budgets[1].left, budgets[2].left) < 0
    return None if cut_short else verdict


def refuse_pair(request: Request, rules: Rules, reason: Reason | None = None) -> Verdict:
    """The refusal of a pair that no rule admits. It takes no descriptor, so it can reveal none.

    With another hidden `reason`, it looks the same to the requester.
    """
    admitting = rules.admitting_rule()
    key = exact_key((admitting, reason, request.require, request.want))
    if (verdict := _REFUSALS.get(key)) is None:
        verdict = _refusal_of_pair(request, rules, reason, admitting)
        _REFUSALS.keep(key, verdict, len(key) + 2 * len(exact_key(verdict)))
    return verdict


def _refusal_of_pair(
    request: Request, rules: Rules, reason: Reason | None, admitting: Rule
) -> Verdict:
    pair = f"{rules.requester} and {rules.provider}"
    admission = Change("policy", "add", ("rules",), plain(admitting))
    changes = () if reason else (admission,)
    entry = ".".join(rules.allow_path) if rules.exchange_context else "an allow"
    reason = reason or Reason(
        "not_allowed",
        f"no rule with {entry} matches {pair}",
        f"add a rule that matches {pair} and has {entry}",
        ("policy",),
    )
    report = TierFindings(0, Budget())
    report.unmet(f"provider:{rules.provider}", reason._replace(changes=changes))
    items = asked(_items(request.require), _items(request.want))
    for item, required in islice(items.items(), _MOST_ITEMS_FOR_A_REFUSED_PAIR):
        report.unmet(item, reason, required=required)
    return _verdict("rejected", report.notes)


def tiers(request: Request) -> Iterator[tuple[Request, Collection[str]]]:
    """The request of each tier, and the keys that its fallback replaces."""
    yield request, ()
    for fallback in request.fallback:
        named = {key: value for key, value in asdict(fallback).items() if value is not UNSET}
        yield replace(request, **named), named


def refusal(item: str, reason: Reason) -> Verdict:
    """A verdict that rests on one reason, and not on the items."""
    report = TierFindings(0, Budget())
    report.unmet(item, reason)
    return _verdict("rejected", report.notes)


def _items(part: Requirements | Capabilities) -> list[str]:
    kinds = {"feature": part.features, "tool": part.tools, "skill": part.skills}
    kinds |= {"read": part.scope.read, "write": part.scope.write}
    if isinstance(part, Requirements):
        kinds |= {"limit": tuple(part.limits), "model": (part.model,) if part.model else ()}
    return [f"{kind}:{name}" for kind, names in kinds.items() for name in names]


def _try_tiers(first: Tier) -> Verdict:
    failed: list[FindingViews] = []
    for number, (request, replaced) in enumerate(tiers(first.request)):
        tier = first
        if number:
            report = TierFindings(number, first.budget)
            setting = fingerprint((first.setting, number, [*replaced]))
            tier = replace(tier, request=request, report=report, replaced=replaced, setting=setting)
        report = tier.report
        if agreement := _agree(tier):
            ends_at = tier.offer.expires_at or None
            if not tier.deprecations.is_empty:
                named = agreement.tools, agreement.skills, agreement.features, agreement.protocol
                ends_at = remembered(tier, named, _warn_of_deprecations, tier, agreement)
            if tier.verification and (result := tier.rules.verified):
                ends_at = min(ends_at or result.expires_at, result.expires_at)
            errors = [note for note in failed if note.complete.severity == "error"]
            notes = [note.softened() for note in errors]
            notes += _given_up_findings(first, number, agreement, errors) if number else ()
            outcome: Outcome = "partial" if number or report.lacks_a_wanted_item else "agreed"
            verdict = _verdict(outcome, notes + report.notes, number, agreement)
            return replace(verdict, ends_at=ends_at)
        failed += report.notes
    return _verdict("rejected", failed)


def _given_up_findings(
    first: Tier, number: int, agreed: Agreement, errors: list[FindingViews]
) -> Iterator[FindingViews]:
    """A warning for each requirement of tier 0 that was given up. Tier 0 has paid their steps."""
    unmet = {note.complete.item for note in errors if note.complete.tier == 0}
    message = f"tier 0 requires it, and tier {number} gives it up"
    # The requester sees these, so they must not depend on what hidden explanations have cost.
    algebra = Algebra(Budget(_STEPS_FOR_GIVEN_UP))
    for item in _given_up(first.request, agreed, unmet, algebra):
        finding = Finding(severity="warn", code="given_up", item=item, tier=number, message=message)
        yield FindingViews(finding, finding)


def _warn_of_deprecations(tier: Tier, agreed: Agreement) -> int | None:
    """Warn of each deprecated item that was agreed. Returns when the first of them ends."""
    deprecations, budget = tier.deprecations, tier.budget
    found = [
        (f"{kind}:{name}", "it", notice)
        for kind in KINDS
        for name in names_of(kind, agreed)
        for notice in deprecations.notices(kind, name, budget)
    ]
    if protocol := agreed.protocol:
        notices = deprecations.notices("protocol", protocol.name, budget, protocol.version)
        found += [("protocol", f"{protocol.name} {protocol.version}", each) for each in notices]
    for item, what, notice in found:
        tier.report.caution(item, deprecations.warning(notice, what, budget))
    ends = [tier.offer.expires_at, *(notice.entry.sunset for _, _, notice in found)]
    return min(filter(None, ends), default=None)


def _agree(tier: Tier) -> Agreement | None:
    """Every part runs even after one has failed, so that the findings are complete."""
    if tier.verification and (lapse := tier.verification.lapse):
        tier.report.unmet(
            f"provider:{tier.rules.provider}", lack_of_verification(tier.rules, lapse)
        )
    request, require, want = tier.request, tier.request.require, tier.request.want
    spoken = (
        (request.protocols, request.options, request.constraints, request.strategy),
        (require.features, want.features, request.limits, require.limits, require.model),
    )
    choice, limits = remembered(tier, exact_key(spoken), _agree_spoken, tier)
    named = require.tools, want.tools, require.skills, want.skills
    tools, skills, exact = remembered(tier, named, _agree_tools_and_skills, tier)
    scope = agree_scope(within_callers_paths(tier, tools), has_tools=bool(tools))
    withheld, arguments, budgets, confirm = agree_calls(tier, tools, exact, skills, scope)
    if withheld:
        tools = tuple(tool for tool in tools if tool not in withheld)
        exact = exact_tools(tier.offer, tools)
        restate_wildcards(tier, tools, withheld)
    if choice is None or tier.report.failed:
        return None
    pins = remembered(tier, tools, agree_pins, tier, tools) if tier.offer.tool_digests else {}
    endpoints = tier.offer.endpoints
    if tier.verification:
        endpoints = _verified_endpoints(tier, tier.verification, choice)
    if tier.report.failed:
        return None
    # The dicts are copied, as the caller may change them.
    agreed = Agreement(
        protocol=choice.protocol,
        options=dict(choice.options),
        features=choice.features,
        limits=dict(limits),
        tools=tools,
        skills=skills,
        ttl_seconds=min(tier.request.ttl, tier.offer.ttl, *tier.rules.pool.ttl_caps),
        scope=scope,
        endpoints=_endpoints(endpoints, choice, pins) if endpoints else (),
        tool_digests=dict(pins),
        exact_tools=exact,
        arguments={tool: dict(statement) for tool, statement in arguments.items()},
        budgets=budgets,
        confirm=confirm,
    )
    if not tier.rules.pool.baselines:
        return agreed
    inputs = agreed, tier.offer, tier.rules, tier.budget
    return replace(agreed, baseline=remembered(tier, (tools, exact), agree_baseline, *inputs))


def _agree_spoken(tier: Tier) -> tuple[Choice | None, dict[str, int | float]]:
    choice, limits = choose(tier), agree_limits(tier)
    check_model(tier)
    return choice, limits


def _agree_tools_and_skills(tier: Tier) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """The tools, the skills, and those of the tools that are exact."""
    tools = agree_names(tier, "tool")
    return tools, agree_names(tier, "skill"), exact_tools(tier.offer, tools)


def _verified_endpoints(
    tier: Tier, verification: Verification, choice: Choice
) -> tuple[Endpoint, ...]:
    usable = [each for each in tier.offer.endpoints if _applies(each, choice)]
    verified = tuple(each for each in usable if each.url in verification.endpoints)
    if usable and not verified:
        problem = "no probe has verified an endpoint for the agreed protocol and options"
        tier.report.unmet("protocol", lack_of_verification(tier.rules, problem))
    return verified


def _endpoints(
    offered: tuple[Endpoint, ...], choice: Choice, pins: dict[str, str]
) -> tuple[str, ...]:
    """Those that serve the pinned definitions, or else all, the nearest first.

    Replicas behind a load balancer share a URL, which comes after those where every replica serves.
    """
    lacks: dict[str, list[int]] = {}
    for endpoint in offered:
        if _applies(endpoint, choice):
            served = ((pins[t], pin) for t, pin in endpoint.tool_digests.items() if t in pins)
            count = sum(digests_in(ours).isdisjoint(digests_in(its)) for ours, its in served)
            lacks.setdefault(endpoint.url, []).append(count)
    ranked = sorted(lacks, key=lambda url: (min(lacks[url]), max(lacks[url])))
    return tuple([url for url in ranked if 0 in lacks[url]] or ranked)


def _applies(endpoint: Endpoint, choice: Choice) -> bool:
    protocol = choice.protocol
    if endpoint.protocol and not (protocol and protocol.name == endpoint.protocol):
        return False
    if endpoint.version and not (protocol and rank(protocol.version) == rank(endpoint.version)):
        return False
    return all(choice.options.get(key, NONE) == value for key, value in endpoint.options.items())


def _verdict(
    outcome: Outcome,
    notes: Sequence[FindingViews],
    tier: int | None = None,
    agreement: Agreement | None = None,
) -> Verdict:
    decision = Decision(outcome, tier, agreement, tuple([note.complete for note in notes]))
    return Verdict(decision, tuple([note.disclosed for note in notes]))


def _given_up(
    request: Request, agreed: Agreement, unmet: Collection[str], algebra: Algebra
) -> Iterator[str]:
    """What tier 0 required that a later tier's agreement lacks. Tier 0 failed on `unmet`."""
    require = request.require
    if not accepts(request.protocols, agreed.protocol):
        yield "protocol"
    for key in sorted({*request.options, *agreed.options}):
        if agreed.options.get(key, NONE) not in accepted_values(request, key):
            yield f"option:{key}"
    # No tier changes the limits or the model, so what tier 0 got of them still stands.
    fixed = [*(f"limit:{key}" for key in require.limits), f"model:{require.model}"]
    yield from (item for item in fixed if item in unmet)
    for kind in KINDS:
        lost = (name for name in names_of(kind, require) if not holds(agreed, kind, name))
        yield from (f"{kind}:{name}" for name in dict.fromkeys(lost))
    for access in ACCESSES:
        for pattern in dict.fromkeys(require.scope.of(access)):
            item = f"{access}:{pattern}"
            if item in unmet or not _has_all_paths(getattr(agreed.scope, access), pattern, algebra):
                yield item


def _has_all_paths(paths: PathSet, pattern: str, algebra: Algebra) -> bool:
    try:
        return bool(paths.within) and not any(
            pattern not in patterns
            and algebra.find_path((pattern,), outside=patterns, forbidden=paths.except_)
            for patterns in paths.within
        )
    except TooComplex:
        return False
