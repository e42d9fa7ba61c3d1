"""Arguments, budgets and confirmation: what every party states about a tool's calls holds.

An agreement has the intersection of the statements under the name of each granted tool. It keeps a
party's patterns too where they can reach further: to a qualified form of a granted tool, or, if it
has a skill, to the tools that the grant may be exchanged for.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations, islice, zip_longest
from typing import Final, NamedTuple

from msgspec.structs import replace

from capneg.engine._findings import Reason, listing
from capneg.engine._parts import remembered
from capneg.engine._restrictions import (
    Reach,
    Stated,
    in_sight,
    misspellings,
    others_budgets,
    others_confirm,
    others_statements,
    own_statements,
    restricts,
    tools_named,
)
from capneg.engine._rules import agreed_budget
from capneg.engine._tier import Tier, parties
from capneg_schemas.arguments import (
    conjoin,
    describe_rule,
    is_required,
    meet,
    narrowed,
    rule_for,
    widen,
)
from capneg_schemas.decision import AgreedBudget, AgreedScope, Change, PathSet
from capneg_schemas.documents import (
    OTHERS,
    ArgumentRule,
    Arguments,
    ConfirmRule,
    Scope,
    Statement,
    applies_to,
)
from capneg_schemas.encoding import encode
from capneg_schemas.memo import exact_key
from capneg_schemas.scopes import Algebra, Budget

_MOST_FINDINGS: Final = 100


class CallTerms(NamedTuple):
    withheld: dict[str, Reason]
    """The tools for which no call could pass, or whose restriction is misspelt."""
    arguments: Arguments
    budgets: tuple[AgreedBudget, ...]
    confirm: tuple[ConfirmRule, ...]


def agree_calls(
    tier: Tier,
    tools: Sequence[str],
    exact: Sequence[str],
    skills: Sequence[str],
    scope: AgreedScope,
) -> CallTerms:
    request, rules = tier.request, tier.rules
    if not (
        restricts(request)
        or restricts(tier.offer)
        or rules.pool.restricting
        or (rules.parent and restricts(rules.parent))
        or (rules.exchange_context and rules.budgets)
    ):
        return CallTerms({}, {}, (), ())
    reads: tuple[object, ...] = (
        (tools, exact, skills, bool(scope.read.within), bool(scope.write.within)),
        exact_key((request.arguments, request.budgets, request.confirm)),
    )
    if request.budgets or tier.offer.budgets or rules.pool.budgets or rules.exchange_context:
        reads += (rules.requester, exact_key(rules.budgets))
    return remembered(tier, reads, _agree_terms, tier, tools, exact, skills, scope)


def _agree_terms(
    tier: Tier,
    tools: Sequence[str],
    exact: Sequence[str],
    skills: Sequence[str],
    scope: AgreedScope,
) -> CallTerms:
    request, rules = tier.request, tier.rules
    named = Reach(tools, exact, (), tier.budget)
    stated = [*own_statements(request), *others_statements(tier.offer, rules)]
    misspelt = _withhold_misspelt(tier, tools)
    tools = [tool for tool in tools if tool not in misspelt]
    reach = Reach(tools, exact, (), tier.budget) if misspelt else named
    arguments, impossible = _agree_arguments(tier, stated, reach, scope)
    tools = [tool for tool in tools if tool not in impossible]
    if impossible or skills:
        reach = Reach(tools, exact, skills, tier.budget)
    offer = tier.offer
    if skills:
        offer = in_sight(offer, rules, tools, exact, tier.budget)
        stated = [*own_statements(request), *others_statements(offer, rules)]
    further: dict[str, list[Statement]] = {}
    for each in stated:
        if each.pattern not in arguments and reach.goes_further(each.pattern):
            further.setdefault(each.pattern, []).append(each.statement)
    for pattern, statements in further.items():
        tier.budget.spend(len(statements) * sum(map(len, statements)) // 2)
        arguments[pattern] = conjoin(statements)
    _report_cuts_in_forms(tier, stated, reach, tools)
    budgets = [agreed_budget(each, rules.requester, rules.provider) for each in request.budgets]
    budgets += (budget for _, budget in others_budgets(offer, rules))
    confirm = [*request.confirm, *(rule for _, rule in others_confirm(offer, rules))]
    terms = CallTerms(
        impossible | misspelt,
        dict(sorted(arguments.items())),
        tuple(each for each in dict.fromkeys(budgets) if reach.calls(each.tool)),
        tuple(each for each in dict.fromkeys(confirm) if reach.calls(each.tool)),
    )
    # The agreement is stored, so its size is bounded too.
    for part in (*terms.arguments.items(), terms.budgets, terms.confirm):
        tier.budget.spend(len(encode(part)) // 2)
    _warn_of_unused(tier, named, has_skills=bool(skills))
    return terms


def _withhold_misspelt(tier: Tier, tools: Sequence[str]) -> dict[str, Reason]:
    """A restriction under a wrong name would leave the tool's calls free."""
    withheld: dict[str, Reason] = {}
    slips = list(misspellings(tier.request, tier.offer, tier.rules, tools, tier.budget))
    for count, slip in enumerate(slips):
        owner = {"requester": "the request", "provider": tier.rules.provider}.get(slip.who)
        says = f"has `{slip.key}` for {slip.written!r}, which is not offered"
        owner = "the caller's grant" if slip.is_inherited else owner
        message = f"{owner or f'rule {slip.rule!r}'} {says}"
        fix = f"if {slip.tool!r} is meant, write that; if both are, state each"
        reason = Reason("misspelt", message, fix, (slip.who,), slip.rule, public=True)
        if slip.rule:
            vague = f"the policy has `{slip.key}` for a tool of nearly this name"
            reason = reason._replace(public_message=vague)
        if slip.is_certain and slip.tool not in withheld:
            withheld[slip.tool] = reason
            _report_withheld(tier, [slip.tool], reason, is_stated=True)
        elif slip.who != "requester" and count < _MOST_FINDINGS:
            tier.report.caution(f"{slip.key}:{slip.tool}", reason)
    return withheld


def within_callers_paths(tier: Tier, tools: Sequence[str]) -> Tier:
    """In an exchange, a `path` rule of the caller's grant means that grant's paths, even if none.

    A rule can only name its own grant's scope, so the offer is cut down to the caller's.
    """
    if not (tier.rules.exchange_context and (parent := tier.rules.parent)):
        return tier
    reach = Reach(tools, (), (), tier.budget)
    stated = [*parent.arguments.items(), *((each.tool, each.unless) for each in parent.confirm)]
    named = {a for key, each in stated if each and reach.calls(key) for a in _accesses(each)}
    if not named:
        return tier
    read, write = (
        replace(paths, within=paths.within or ((),)) if access in named else PathSet()
        for access, paths in (("read", parent.scope.read), ("write", parent.scope.write))
    )
    scope, lists = tier.offer.scope, zip_longest(read.within, write.within, fillvalue=("/**",))
    scope = replace(
        scope,
        within=(*scope.within, *(Scope(*each) for each in lists)),
        forbid_read=scope.forbid_read + read.except_,
        forbid_write=scope.forbid_write + write.except_,
    )
    agent = f"{tier.offer.agent}, within the paths of the caller's grant,"
    return replace(tier, offer=replace(tier.offer, agent=agent, scope=scope))


def _accesses(statement: Statement) -> Iterator[str]:
    for rule in statement.values():
        for part in () if isinstance(rule, str) else rule.parts:
            yield from [part.path] if part.path else ()
            yield from _accesses(part.fields or {})


def _agree_arguments(
    tier: Tier, stated: Sequence[Stated], reach: Reach, scope: AgreedScope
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
        reads = exact_key(holding)
        met = remembered(tier, reads, meet, [each.statement for each in holding], tier.algebra)
        if isinstance(met, str):
            reason = _clash(tier, holding, met, scope)
        elif name := _without_a_path(met, scope, tier.budget):
            reason = _lack_of_paths(holding, name)
        else:
            arguments |= dict.fromkeys(tools, met)
            remembered(tier, (reads, *tools), _report_cuts, tier, tools, holding)
            continue
        is_stated = any(each.who == "requester" for each in holding)
        _report_withheld(tier, tools, reason, is_stated=is_stated)
        impossible |= dict.fromkeys(tools, reason)
    return arguments, impossible


def _without_a_path(statement: Statement, scope: AgreedScope, budget: Budget) -> str | None:
    """An argument that must be a path, where the scope has none that it could be."""
    for name, rule in statement.items():
        if not isinstance(rule, ArgumentRule) or rule.optional:
            continue
        accesses = [part.path for part in rule.parts if part.path]
        if not all(getattr(scope, access).within for access in accesses):
            return name
        values = [str(value) for value in rule.one_of or ()] if accesses else []
        if values:
            budget.is_repeatable = False  # It now matters which paths were granted.
        if values and not any(all(scope.allows(a, value) for a in accesses) for value in values):
            return name
        if rule.fields and (inner := _without_a_path(rule.fields, scope, budget)):
            return f"{name}.{inner}"
    return None


def _lack_of_paths(holding: Sequence[Stated], name: str) -> Reason:
    top = name if any(name in each.statement for each in holding) else name.partition(".")[0]
    authors = [each for each in holding if is_required(each.statement.get(top))]
    message = f"no call could pass: {name!r} must be a granted path, and no such path is granted"
    return _reason("no_arguments_pass", message, "ask for paths in scope", authors)


def _clash(tier: Tier, holding: Sequence[Stated], name: str, scope: AgreedScope) -> Reason:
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
    reason: Reason, holding: Sequence[Stated], scope: AgreedScope, aside: Tier
) -> Reason:
    """The fewest statements to widen, sparing the policy and then the provider."""
    editable = [each for each in holding if not each.is_inherited]
    for count in range(1, len(editable) + 1):
        for edited in combinations(editable, count):
            aside.budget.spend(len(holding))
            rest = [each.statement for each in holding if not any(each is e for e in edited)]
            met = meet(rest, aside.algebra)
            if not (isinstance(met, str) or _without_a_path(met, scope, aside.budget)):
                return reason._replace(changes=_widened(edited, met, aside.algebra))
    return reason


def _report_withheld(tier: Tier, tools: Sequence[str], reason: Reason, *, is_stated: bool) -> None:
    """`is_stated` makes the outcome partial, even for a tool that only a wildcard asked for."""
    request = tier.request
    for count, tool in enumerate(tools):
        item, is_needed = f"tool:{tool}", tool in request.require.tools
        tier.report.withdraw(item)
        if is_needed or tool in request.want.tools or (is_stated and count < _MOST_FINDINGS):
            tier.report.unmet(item, reason, required=is_needed)
        elif count < _MOST_FINDINGS and reason.public:
            tier.report.caution(item, reason)


def _report_cuts_in_forms(
    tier: Tier, stated: Sequence[Stated], reach: Reach, tools: Sequence[str]
) -> None:
    """For a statement on `bash:git`, where it is `bash` that is granted."""
    if tier.request.arguments:
        forms = {form for each in stated for form in reach.forms(each.pattern)}
        for form in sorted(forms.difference(tools)):
            tier.budget.spend(len(stated))
            holding = [each for each in stated if applies_to(each.pattern, form)]
            _report_cuts(tier, [form], holding)


def _spoken(argument: str) -> str:
    return "other arguments" if argument == OTHERS else repr(argument)


def _report_cuts(tier: Tier, tools: Sequence[str], holding: Sequence[Stated]) -> None:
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
            f"{_says(tier, each, name)} for {_spoken(name)}"
            for each, names in cuts
            if each.who == who
            for name in names
        )
        code = "policy_denied" if who == "policy" else "not_offered"
        reason = _reason(code, says, "state no more than was agreed", theirs)
        if who == "policy":
            # The agreement shows the bounds anyway. The rule's name and other values stay hidden.
            cut = listing({_spoken(n): None for each, names in cuts if each.rule for n in names})
            reason = reason._replace(
                public=True, public_message=f"the policy narrows {cut}", names_policy=True
            )
        reason = tier.explained(reason, partial(_with_widening, reason, theirs, asked))
        for tool in tools[:_MOST_FINDINGS]:
            tier.report.unmet(f"arguments:{tool}", reason, required=False, in_part=True)


def _with_widening(
    reason: Reason, cutting: Sequence[Stated], asked: Statement, aside: Tier
) -> Reason:
    if any(each.is_inherited for each in cutting):
        return reason
    return reason._replace(changes=_widened(cutting, asked, aside.algebra), instead=reason.fix)


def _widened(stated: Sequence[Stated], inner: Statement, algebra: Algebra) -> tuple[Change, ...]:
    """A statement may hold for other tools and other agents too, so no change narrows one."""
    return tuple(
        Change(s.who, "set", ("arguments", s.pattern), widen(s.statement, inner, algebra), s.rule)
        for s in stated
    )


def _reason(code: str, message: str, fix: str, authors: Sequence[Stated]) -> Reason:
    rule = next((each.rule for each in authors if each.rule), None)
    who = parties(each.who for each in authors)
    return Reason(code, message, fix, who, rule, public=rule is None)


def _says(tier: Tier, stated: Stated, name: str) -> str:
    if stated.is_inherited:
        owner = "the parent grant"
    elif stated.rule:
        owner = f"rule {stated.rule!r}"
    else:
        owner = "the request" if stated.who == "requester" else tier.rules.provider
    rule = rule_for(stated.statement, name)
    return f"{owner} allows " + ("no value" if rule in (None, "absent") else describe_rule(rule))


def _warn_of_unused(tier: Tier, reach: Reach, *, has_skills: bool) -> None:
    """A misspelt tool would leave its calls free, with nothing to show for it."""
    message = "it matches no tool that is granted"
    if has_skills:
        message += "; a skill is no tool, so it holds only for tools that are got by an exchange"
    unused = (
        f"{key}:{pattern}"
        for key, stated in tools_named(tier.request).items()
        for pattern in stated
        if not reach.calls(pattern)
    )
    for item in islice(unused, _MOST_FINDINGS):
        tier.report.warn("unused", item, message)
