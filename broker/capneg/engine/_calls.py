"""Arguments, budgets and confirmation: what every party states about a tool's calls holds.

An agreement has the intersection of the statements under the name of each granted tool. It keeps a
party's patterns too where they can reach further: to a qualified form of a granted tool, or, if it
has a skill, to the tools that the grant may be exchanged for.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations, islice
from typing import Final, NamedTuple

from capneg.engine._findings import Reason, listing
from capneg.engine._rules import Rules, agreed_budget
from capneg.engine._tier import Tier, parties
from capneg_schemas.arguments import conjoin, describe_rule, includes, is_required, meet, rule_for
from capneg_schemas.decision import AgreedBudget, AgreedScope, Agreement, Change, Who
from capneg_schemas.documents import (
    OTHERS,
    ArgumentRule,
    Arguments,
    ConfirmRule,
    Descriptor,
    Request,
    Statement,
    applies_to,
    composed,
    matches,
)
from capneg_schemas.encoding import encode
from capneg_schemas.scopes import Algebra, Budget

_MOST_FINDINGS: Final = 100


class CallTerms(NamedTuple):
    tools: tuple[str, ...]
    """Those for which some call could pass."""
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

    def __init__(self, tools: Sequence[str], skills: Sequence[str], budget: Budget) -> None:
        self._tools = tools
        self._is_exchangeable = bool(skills)
        self._budget = budget

    def named_by(self, pattern: str) -> list[str]:
        self._budget.spend(1 + len(self._tools) * (1 + pattern.count("*")) // 4)
        return [tool for tool in self._tools if applies_to(pattern, tool)]

    def goes_further(self, pattern: str) -> bool:
        """Whether the pattern can match a call that is granted under no name of its own."""
        if self._is_exchangeable or ":" not in pattern:
            return self._is_exchangeable
        stem = pattern.partition(":")[0].rstrip()
        return any(":" not in tool for tool in self.named_by(stem))

    def has(self, pattern: str) -> bool:
        return self.goes_further(pattern) or bool(self.named_by(pattern))


def agree_calls(
    tier: Tier, tools: tuple[str, ...], skills: tuple[str, ...], scope: AgreedScope
) -> CallTerms:
    request, rules = tier.request, tier.rules
    stated = [*_own_statements(request), *_others_statements(tier.offer, rules)]
    own_budgets = [agreed_budget(each, rules.requester, rules.provider) for each in request.budgets]
    budgets = [*own_budgets, *(budget for _, budget in _others_budgets(tier.offer, rules))]
    confirm = [*request.confirm, *(rule for _, rule in _others_confirm(tier.offer, rules))]
    if not (stated or budgets or confirm):
        return CallTerms(tools, {}, (), ())
    arguments, impossible = _agree_arguments(tier, stated, _Reach(tools, (), tier.budget), scope)
    tools = tuple(tool for tool in tools if tool not in impossible)
    reach = _Reach(tools, skills, tier.budget)
    further: dict[str, list[Statement]] = {}
    for each in stated:
        if each.pattern not in arguments and reach.goes_further(each.pattern):
            further.setdefault(each.pattern, []).append(each.statement)
    arguments |= {pattern: conjoin(statements) for pattern, statements in further.items()}
    terms = CallTerms(
        tools,
        dict(sorted(arguments.items())),
        tuple(each for each in dict.fromkeys(budgets) if reach.has(each.tool)),
        tuple(each for each in dict.fromkeys(confirm) if reach.has(each.tool)),
    )
    # The agreement is stored, so its size is bounded too.
    tier.budget.spend(len(encode(terms)) // 2)
    _warn_of_unused(tier, _Reach((*tools, *impossible), (), tier.budget), has_skills=bool(skills))
    return terms


def excess_in_calls(
    agreed: Agreement, offer: Descriptor, rules: Rules, algebra: Algebra
) -> Iterator[tuple[Who, str]]:
    """What the provider and the policy state now, and the agreement is not held to."""
    reach = _Reach(agreed.tools, agreed.skills, algebra.budget)
    for each in _others_statements(offer, rules):
        keys = reach.named_by(each.pattern) + [each.pattern] * reach.goes_further(each.pattern)
        for key in keys:
            held = agreed.arguments.get(key, {OTHERS: "any"})
            if not includes(each.statement, held, algebra):
                yield each.who, f"arguments:{key}"
    for who, budget in _others_budgets(offer, rules):
        caps = (each.most for each in agreed.budgets if each.meter == budget.meter)
        if reach.has(budget.tool) and not any(cap <= budget.most for cap in caps):
            yield who, f"calls beyond the budget for {budget.tool}"
    for who, rule in _others_confirm(offer, rules):
        if reach.has(rule.tool) and not any(_implies(c, rule, algebra) for c in agreed.confirm):
            yield who, f"calls of {rule.tool} without confirmation"


def _implies(held: ConfirmRule, rule: ConfirmRule, algebra: Algebra) -> bool:
    algebra.budget.spend(1)
    if not matches(composed(held.tool), composed(rule.tool)):
        return False
    if held.unless is None or rule.unless is None:
        return held.unless is None
    return includes(rule.unless | {OTHERS: "any"}, held.unless | {OTHERS: "any"}, algebra)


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
) -> tuple[Arguments, list[str]]:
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
    impossible: list[str] = []
    for group, tools in groups.items():
        holding = [stated[place] for place in group]
        met = meet([each.statement for each in holding], tier.algebra)
        if isinstance(met, str):
            _report_impossible(tier, tools, holding, _clash(tier, holding, met))
        elif name := _without_a_path(met, scope):
            _report_impossible(tier, tools, holding, _lack_of_paths(holding, name))
        else:
            arguments |= dict.fromkeys(tools, met)
            _report_cuts(tier, tools, holding)
            continue
        impossible += tools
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


def _clash(tier: Tier, holding: Sequence[_Stated], name: str) -> Reason:
    """It names the fewest statements that leave the argument no value."""
    culprits = list(holding)
    for each in reversed(holding):
        rest = [other for other in culprits if other is not each]
        if rest and meet([_about(other.statement, name) for other in rest], tier.algebra) == name:
            culprits = rest
    says = ", and ".join(_says(tier, each, name) for each in culprits)
    message = f"no call could pass: for {name!r}, {says}"
    reason = _reason("no_arguments_pass", message, "make the rules overlap", culprits)
    return tier.explained(reason, partial(_with_way_out, reason, holding))


def _about(statement: Statement, name: str) -> Statement:
    rule = rule_for(statement, name)
    return {} if rule is None else {name: rule}


def _with_way_out(reason: Reason, holding: Sequence[_Stated], aside: Tier) -> Reason:
    """The fewest statements to rewrite, sparing the policy and then the provider."""
    editable = [each for each in holding if not each.is_inherited]
    for count in range(1, len(editable) + 1):
        for edited in combinations(editable, count):
            aside.budget.spend(len(holding))
            rest = [each.statement for each in holding if not any(each is e for e in edited)]
            if not isinstance(met := meet(rest or [{OTHERS: "any"}], aside.algebra), str):
                return reason._replace(changes=tuple(_rewrite(each, met) for each in edited))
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


def _report_cuts(tier: Tier, tools: Sequence[str], holding: Sequence[_Stated]) -> None:
    """A finding for each party that takes something from what the request states."""
    if not (own := [each.statement for each in holding if each.who == "requester"]):
        return
    asked = conjoin(own)
    others = (each for each in holding if each.who != "requester")
    cutting = [each for each in others if not includes(each.statement, asked, tier.algebra)]
    for tool in islice(tools, _MOST_FINDINGS if not cutting else 0):
        tier.report.met(f"arguments:{tool}", "granted as stated")
    for who in parties(each.who for each in cutting):
        theirs = [each for each in cutting if each.who == who]
        says = listing(
            _says(tier, each, name) + f" for {name!r}"
            for each in theirs
            for name in _narrowed_names(each.statement, asked, tier.algebra)
        )
        code = "policy_denied" if who == "policy" else "not_offered"
        reason = _reason(code, says, "state no more than was agreed", theirs)
        reason = tier.explained(reason, partial(_with_widening, reason, theirs, asked))
        for tool in tools[:_MOST_FINDINGS]:
            tier.report.unmet(f"arguments:{tool}", reason, required=False, in_part=True)


def _narrowed_names(theirs: Statement, asked: Statement, algebra: Algebra) -> Iterator[str]:
    for name in sorted(theirs.keys() | asked.keys()):
        if not includes(_about(theirs, name), _about(asked, name), algebra):
            yield name


def _with_widening(
    reason: Reason, cutting: Sequence[_Stated], asked: Statement, aside: Tier
) -> Reason:
    if any(each.is_inherited for each in cutting):
        return reason
    simplest = meet([asked], aside.algebra)
    changes = tuple(
        _rewrite(each, asked if isinstance(simplest, str) else simplest) for each in cutting
    )
    return reason._replace(changes=changes, instead=reason.fix)


def _rewrite(stated: _Stated, statement: Statement) -> Change:
    return Change(stated.who, "set", ("arguments", stated.pattern), statement, stated.rule)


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
        if not reach.has(pattern)
    )
    for item in islice(unused, _MOST_FINDINGS):
        tier.report.warn("unused", item, message)
