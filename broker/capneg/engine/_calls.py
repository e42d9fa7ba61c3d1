"""Arguments, budgets and confirmation: what every party states about a tool's calls holds.

An agreement has the intersection of the statements under the name of each granted tool. It keeps a
party's patterns too where they can reach further: to a qualified form of a granted tool, or, if it
has a skill, to the tools that the grant may be exchanged for.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import combinations, islice
from typing import Final, NamedTuple

from msgspec.structs import replace

from capneg.engine._findings import Reason, listing
from capneg.engine._rules import Rules, agreed_budget
from capneg.engine._tier import Tier, parties
from capneg_schemas.arguments import (
    conjoin,
    describe_rule,
    includes,
    is_required,
    meet,
    narrowed,
    rule_for,
    widen,
)
from capneg_schemas.decision import AgreedBudget, AgreedScope, Agreement, Change, Who
from capneg_schemas.documents import (
    OTHERS,
    ArgumentRule,
    Arguments,
    ConfirmRule,
    Descriptor,
    Request,
    Rule,
    Statement,
    applies_to,
    composed,
)
from capneg_schemas.encoding import encode
from capneg_schemas.scopes import DECISION_STEPS, Algebra, Budget

_MOST_FINDINGS: Final = 100
_ANYTHING: Final[Statement] = {OTHERS: "any"}
_REVALIDATION_STEPS: Final = 4 * DECISION_STEPS
"""To compare an intersection with its parts can cost more than it did to find it."""


class CallTerms(NamedTuple):
    withheld: dict[str, Reason]
    """The tools for which no call could pass."""
    arguments: Arguments
    budgets: tuple[AgreedBudget, ...]
    confirm: tuple[ConfirmRule, ...]


class _Stated(NamedTuple):
    """One statement, and whose it is. Nobody can edit one that is inherited."""

    who: Who
    pattern: str
    statement: Statement
    rule: str | None = None
    is_inherited: bool = False


class _Reach:
    """The calls that a grant, and what is exchanged for it, can make."""

    def __init__(
        self, tools: Sequence[str], exact: Sequence[str], skills: Sequence[str], budget: Budget
    ) -> None:
        self._tools = tools
        self._exact = set(exact)
        self._is_exchangeable = bool(skills)
        self._budget = budget
        self._by_stem: dict[str, list[str]] = {}
        for tool in tools:
            self._by_stem.setdefault(_stem(tool), []).append(tool)

    def named_by(self, pattern: str) -> list[str]:
        tools = self._tools if "*" in pattern else self._by_stem.get(_stem(pattern), [])
        self._budget.spend(1 + len(tools) * (1 + pattern.count("*")) // 4)
        return [tool for tool in tools if applies_to(pattern, tool)]

    def forms(self, pattern: str) -> list[str]:
        """The qualified forms of granted tools that the pattern stands for, as patterns."""
        stem, colon, qualifier = pattern.partition(":")
        tools = self.named_by(stem.rstrip()) if colon else []
        return [f"{t}:{qualifier}" for t in tools if ":" not in t and t not in self._exact]

    def goes_further(self, pattern: str) -> bool:
        """Whether the pattern can match a call that is granted under no name of its own."""
        return self._is_exchangeable or bool(self.forms(pattern))

    def calls(self, pattern: str) -> list[str]:
        """Names and patterns that stand for all the calls that the pattern matches."""
        further = [pattern] if self._is_exchangeable else self.forms(pattern)
        return self.named_by(pattern) + further


def agree_calls(
    tier: Tier,
    tools: Sequence[str],
    exact: Sequence[str],
    skills: Sequence[str],
    scope: AgreedScope,
) -> CallTerms:
    request, rules = tier.request, tier.rules
    if not (
        _restricts(request)
        or _restricts(tier.offer)
        or any(map(_restricts, rules.matching))
        or (rules.parent and _restricts(rules.parent))
        or (rules.exchange_context and rules.budgets)
    ):
        return CallTerms({}, {}, (), ())
    named = _Reach(tools, exact, (), tier.budget)
    stated = [*_own_statements(request), *_others_statements(tier.offer, rules)]
    arguments, impossible = _agree_arguments(tier, stated, named, scope)
    tools = [tool for tool in tools if tool not in impossible]
    reach = _Reach(tools, exact, skills, tier.budget)
    offer = _in_sight(tier.offer, rules, tools, exact, tier.budget) if skills else tier.offer
    stated = [*_own_statements(request), *_others_statements(offer, rules)]
    further: dict[str, list[Statement]] = {}
    for each in stated:
        if each.pattern not in arguments and reach.goes_further(each.pattern):
            further.setdefault(each.pattern, []).append(each.statement)
    for pattern, statements in further.items():
        tier.budget.spend(len(statements) * sum(map(len, statements)) // 2)
        arguments[pattern] = conjoin(statements)
    _report_cuts_in_forms(tier, stated, reach, tools)
    budgets = [agreed_budget(each, rules.requester, rules.provider) for each in request.budgets]
    budgets += (budget for _, budget in _others_budgets(offer, rules))
    confirm = [*request.confirm, *(rule for _, rule in _others_confirm(offer, rules))]
    terms = CallTerms(
        impossible,
        dict(sorted(arguments.items())),
        tuple(each for each in dict.fromkeys(budgets) if reach.calls(each.tool)),
        tuple(each for each in dict.fromkeys(confirm) if reach.calls(each.tool)),
    )
    # The agreement is stored, so its size is bounded too.
    for part in (*terms.arguments.items(), terms.budgets, terms.confirm):
        tier.budget.spend(len(encode(part)) // 2)
    _warn_of_unused(tier, named, has_skills=bool(skills))
    return terms


def excess_in_calls(
    agreed: Agreement, offer: Descriptor, rules: Rules
) -> Iterator[tuple[Who, str]]:
    """What the provider and the policy state now, and the agreement is not held to."""
    algebra = Algebra(steps := Budget(_REVALIDATION_STEPS))
    reach = _Reach(agreed.tools, agreed.exact_tools, agreed.skills, steps)
    if agreed.skills:
        offer = _in_sight(offer, rules, agreed.tools, agreed.exact_tools, steps)
    granted = set(agreed.tools)

    @cache
    def held_to(call: str) -> tuple[bytes, Statement]:
        if call in granted and call in agreed.arguments:
            held = agreed.arguments[call]
        else:
            steps.spend(len(agreed.arguments) // 2)
            held = conjoin([s for key, s in agreed.arguments.items() if applies_to(key, call)])
        return encode(held), held

    for each in _others_statements(offer, rules):
        # Tools under the same statement share the work.
        for call in {held_to(call)[0]: call for call in reach.calls(each.pattern)}.values():
            if not includes(each.statement, held_to(call)[1], algebra):
                yield each.who, f"arguments:{call}"
    for who, budget in _others_budgets(offer, rules):
        steps.spend(len(agreed.budgets) // 2)
        caps = (each.most for each in agreed.budgets if each.meter == budget.meter)
        if reach.calls(budget.tool) and not any(cap <= budget.most for cap in caps):
            yield who, f"calls beyond the budget for {budget.tool}"
    confirming = set(agreed.confirm)
    for who, rule in _others_confirm(offer, rules):
        for call in () if rule in confirming else reach.calls(rule.tool):
            steps.spend(1 + len(agreed.confirm) // 2)
            held = [each.unless for each in agreed.confirm if applies_to(each.tool, call)]
            if None not in held and not _exempts(rule, held_to(call)[1], held, algebra):
                yield who, f"calls of {rule.tool} without confirmation"


def _restricts(party: Request | Descriptor | Rule | Agreement) -> bool:
    return bool(party.arguments or party.budgets or party.confirm)


def _exempts(
    rule: ConfirmRule, allowed: Statement, unless: Sequence[Statement | None], algebra: Algebra
) -> bool:
    """Whether the rule lets every allowed call go unconfirmed that each of `unless` does."""
    exempt = meet([allowed, *(each | _ANYTHING for each in unless if each)], algebra)
    if isinstance(exempt, str):
        return True
    return rule.unless is not None and includes(rule.unless | _ANYTHING, exempt, algebra)


def _stem(tool: str) -> str:
    return composed(tool).partition(":")[0].strip()


def _in_sight(
    offer: Descriptor, rules: Rules, tools: Sequence[str], exact: Sequence[str], budget: Budget
) -> Descriptor:
    """Less what it states about only those of its own tools that are not granted.

    A grant with a skill would keep that too, and so show the requester what policy withholds.
    """
    offered, granted = _Reach(offer.tools, (), (), budget), _Reach(tools, exact, (), budget)

    def is_kept(pattern: str) -> bool:
        if pattern == "*" or granted.calls(pattern):
            return True
        # A child is offered only its parent's tools, and inherits what is stated about others.
        return not (rules.parent or offered.calls(pattern))

    return replace(
        offer,
        arguments={key: each for key, each in offer.arguments.items() if is_kept(key)},
        budgets=tuple(each for each in offer.budgets if is_kept(each.tool)),
        confirm=tuple(each for each in offer.confirm if is_kept(each.tool)),
    )


def _own_statements(request: Request) -> Iterator[_Stated]:
    return (_Stated("requester", *entry) for entry in request.arguments.items())


def _others_statements(offer: Descriptor, rules: Rules) -> Iterator[_Stated]:
    yield from (_Stated("provider", *entry) for entry in offer.arguments.items())
    for rule in rules.matching:
        yield from (_Stated("policy", *entry, rule.name) for entry in rule.arguments.items())
    for entry in rules.parent.arguments.items() if rules.parent else ():
        yield _Stated("provider", *entry, is_inherited=True)


def _others_budgets(offer: Descriptor, rules: Rules) -> Iterator[tuple[Who, AgreedBudget]]:
    for each in offer.budgets:
        yield "provider", agreed_budget(each, rules.requester, rules.provider)
    yield from (("policy", each) for each in rules.budgets)
    for inherited in rules.parent.budgets if rules.parent else ():
        yield "provider", inherited.for_child()


def _others_confirm(offer: Descriptor, rules: Rules) -> Iterator[tuple[Who, ConfirmRule]]:
    inherited = rules.parent.confirm if rules.parent else ()
    yield from (("provider", each) for each in (*offer.confirm, *inherited))
    yield from (("policy", each) for rule in rules.matching for each in rule.confirm)


def _agree_arguments(
    tier: Tier, stated: Sequence[_Stated], reach: _Reach, scope: AgreedScope
) -> tuple[Arguments, dict[str, Reason]]:
    """The statement of each tool that has one, and the tools for which no call could pass."""
    places: dict[str, list[int]] = {}
    for place, each in enumerate(stated):
        for tool in reach.named_by(each.pattern):
            places.setdefault(tool, []).append(place)
    # Tools under the same statements share the work.
    groups: dict[tuple[int, ...], list[str]] = {}
    for tool in sorted(places):
        groups.setdefault(tuple(places[tool]), []).append(tool)
    arguments: Arguments = {}
    impossible: dict[str, Reason] = {}
    for group, tools in groups.items():
        holding = [stated[place] for place in group]
        met = meet([each.statement for each in holding], tier.algebra)
        if isinstance(met, str):
            reason = _clash(tier, holding, met, scope)
        elif name := _without_a_path(met, scope):
            reason = _lack_of_paths(holding, name)
        else:
            arguments |= dict.fromkeys(tools, met)
            _report_cuts(tier, tools, holding)
            continue
        _report_impossible(tier, tools, holding, reason)
        impossible |= dict.fromkeys(tools, reason)
    return arguments, impossible


def _without_a_path(statement: Statement, scope: AgreedScope) -> str | None:
    """An argument that must be a path, where the scope has none that it could be."""
    for name, rule in statement.items():
        if not isinstance(rule, ArgumentRule) or rule.optional:
            continue
        accesses = [part.path for part in rule.parts if part.path]
        if not all(getattr(scope, access).within for access in accesses):
            return name
        values = [str(value) for value in rule.one_of or ()] if accesses else []
        if values and not any(all(scope.allows(a, value) for a in accesses) for value in values):
            return name
        if rule.fields and (inner := _without_a_path(rule.fields, scope)):
            return f"{name}.{inner}"
    return None


def _lack_of_paths(holding: Sequence[_Stated], name: str) -> Reason:
    top = name if any(name in each.statement for each in holding) else name.partition(".")[0]
    authors = [each for each in holding if is_required(each.statement.get(top))]
    message = f"no call could pass: {name!r} must be a granted path, and no such path is granted"
    return _reason("no_arguments_pass", message, "ask for paths in scope", authors)


def _clash(tier: Tier, holding: Sequence[_Stated], name: str, scope: AgreedScope) -> Reason:
    """It names the fewest statements that leave the argument no value."""
    culprits = list(holding)
    for each in reversed(holding):
        rest = [other for other in culprits if other is not each]
        if rest and meet([_about(other.statement, name) for other in rest], tier.algebra) == name:
            culprits = rest
    says = ", and ".join(_says(tier, each, name) for each in culprits)
    message = f"no call could pass: for {name!r}, {says}"
    reason = _reason("no_arguments_pass", message, "make the rules overlap", culprits)
    return tier.explained(reason, partial(_with_way_out, reason, holding, scope))


def _about(statement: Statement, name: str) -> Statement:
    rule = rule_for(statement, name)
    return {} if rule is None else {name: rule}


def _with_way_out(
    reason: Reason, holding: Sequence[_Stated], scope: AgreedScope, aside: Tier
) -> Reason:
    """The fewest statements to widen, sparing the policy and then the provider."""
    editable = [each for each in holding if not each.is_inherited]
    for count in range(1, len(editable) + 1):
        for edited in combinations(editable, count):
            aside.budget.spend(len(holding))
            rest = [each.statement for each in holding if not any(each is e for e in edited)]
            met = meet(rest, aside.algebra)
            if not (isinstance(met, str) or _without_a_path(met, scope)):
                return reason._replace(changes=_widened(edited, met, aside.algebra))
    return reason


def _report_impossible(
    tier: Tier, tools: Sequence[str], holding: Sequence[_Stated], reason: Reason
) -> None:
    request = tier.request
    is_stated = any(each.who == "requester" for each in holding)
    for count, tool in enumerate(tools):
        item, is_needed = f"tool:{tool}", tool in request.require.tools
        tier.report.withdraw(item)
        if is_needed or tool in request.want.tools or (is_stated and count < _MOST_FINDINGS):
            tier.report.unmet(item, reason, required=is_needed)
        elif count < _MOST_FINDINGS and reason.public:
            tier.report.caution(item, reason)


def _report_cuts_in_forms(
    tier: Tier, stated: Sequence[_Stated], reach: _Reach, tools: Sequence[str]
) -> None:
    """For a statement on `bash:git`, where it is `bash` that is granted."""
    if tier.request.arguments:
        forms = {form for each in stated for form in reach.forms(each.pattern)}
        for form in sorted(forms.difference(tools)):
            tier.budget.spend(len(stated))
            holding = [each for each in stated if applies_to(each.pattern, form)]
            _report_cuts(tier, [form], holding)


def _report_cuts(tier: Tier, tools: Sequence[str], holding: Sequence[_Stated]) -> None:
    """A finding for each party that takes something from what the request states."""
    if not (own := [each.statement for each in holding if each.who == "requester"]):
        return
    asked = conjoin(own)
    cuts = [
        (each, names)
        for each in holding
        if each.who != "requester" and (names := narrowed(each.statement, asked, tier.algebra))
    ]
    for tool in () if cuts else tools[:_MOST_FINDINGS]:
        tier.report.met(f"arguments:{tool}", "granted as stated")
    for who in parties(each.who for each, _ in cuts):
        theirs = [each for each, _ in cuts if each.who == who]
        says = listing(
            f"{_says(tier, each, name)} for {'other arguments' if name == OTHERS else repr(name)}"
            for each, names in cuts
            if each.who == who
            for name in names
        )
        code = "policy_denied" if who == "policy" else "not_offered"
        reason = _reason(code, says, "state no more than was agreed", theirs)
        reason = tier.explained(reason, partial(_with_widening, reason, theirs, asked))
        for tool in tools[:_MOST_FINDINGS]:
            tier.report.unmet(f"arguments:{tool}", reason, required=False, in_part=True)


def _with_widening(
    reason: Reason, cutting: Sequence[_Stated], asked: Statement, aside: Tier
) -> Reason:
    if any(each.is_inherited for each in cutting):
        return reason
    return reason._replace(changes=_widened(cutting, asked, aside.algebra), instead=reason.fix)


def _widened(stated: Sequence[_Stated], inner: Statement, algebra: Algebra) -> tuple[Change, ...]:
    """A statement may hold for other tools and other agents too, so no change narrows one."""
    return tuple(
        Change(s.who, "set", ("arguments", s.pattern), widen(s.statement, inner, algebra), s.rule)
        for s in stated
    )


def _reason(code: str, message: str, fix: str, authors: Sequence[_Stated]) -> Reason:
    rule = next((each.rule for each in authors if each.rule), None)
    who = parties(each.who for each in authors)
    return Reason(code, message, fix, who, rule, public=rule is None)


def _says(tier: Tier, stated: _Stated, name: str) -> str:
    if stated.is_inherited:
        owner = "the parent grant"
    elif stated.rule:
        owner = f"rule {stated.rule!r}"
    else:
        owner = "the request" if stated.who == "requester" else tier.rules.provider
    rule = rule_for(stated.statement, name)
    return f"{owner} allows " + ("no value" if rule in (None, "absent") else describe_rule(rule))


def _warn_of_unused(tier: Tier, reach: _Reach, *, has_skills: bool) -> None:
    """A misspelt tool would leave its calls free, with nothing to show for it."""
    request = tier.request
    patterns = {
        "arguments": list(request.arguments),
        "budgets": [each.tool for each in request.budgets],
        "confirm": [each.tool for each in request.confirm],
    }
    message = "it matches no tool that is granted"
    if has_skills:
        message += "; a skill is no tool, so it holds only for tools that are got by an exchange"
    unused = (
        f"{key}:{pattern}"
        for key, stated in patterns.items()
        for pattern in dict.fromkeys(stated)
        if not reach.calls(pattern)
    )
    for item in islice(unused, _MOST_FINDINGS):
        tier.report.warn("unused", item, message)
