"""Rules, and parts of rules, that can never apply."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from capneg.engine import Rules
from capneg.engine._pool import KINDS, Kind, composed, name_set, names_of
from capneg_ops.lint.flaws import Flaw, rules_named
from capneg_ops.lint.globs import instances, meet_tools, swallows
from capneg_ops.lint.pairs import (
    Allowance,
    Pair,
    Site,
    admits,
    allowances,
    providers,
    requesters,
    shared,
    shortest_name,
)
from capneg_schemas import moments
from capneg_schemas.budget import Budget
from capneg_schemas.documents import ACCESSES, Access
from capneg_schemas.policy import Policy, Rule
from capneg_schemas.versions import rank


def admits_nobody(policy: Policy) -> Iterator[Flaw]:
    if all(rule.allow is None for rule in policy.rules):
        message = "no rule has an allow, so every negotiation is rejected"
        yield Flaw("admits_nobody", None, "rules", message, "add a rule with an allow")


def unmatchable(site: Site) -> Iterator[Flaw]:
    for side in ("requester", "provider"):
        for pattern in getattr(site.rule.match, side):
            if shortest_name(pattern) is None:
                message = (
                    f"no agent can be enrolled under a name that fits {pattern!r}: a name starts "
                    "with a letter or digit, and has at most 63 characters"
                )
                fix = "correct the pattern"
                yield Flaw("unmatchable", site.rule.name, f"match.{side}", message, fix)


def idle(site: Site) -> Iterator[Flaw]:
    rule = site.rule
    if rule == Rule(rule.name, rule.match):
        message = "it allows nothing and restricts nothing"
        fix = "remove it, or write `allow: {}` to admit its pairs with no item"
        yield Flaw("idle_rule", rule.name, "match", message, fix)
        return
    # A rate limit holds for a requester that is turned away too.
    limits_rate = rule.rate_limit or rule.provider_rate_limit
    if admits(rule) or limits_rate or any(map(admits, site.neighbours)):
        return
    binds_callers = rule.approve_changes or rule.deny != Rule("").deny
    if any(map(admits, site.policy.rules)) and not (binds_callers and site.fetchers):
        message = "no rule admits any pair that it matches, so it restricts nobody"
        fix = "check the names and labels in its match, or remove it"
        yield Flaw("idle_rule", rule.name, "match", message, fix, site.witness(site.pairs[0]))


def deniers(rules: Rules, kind: Kind, pattern: str, budget: Budget) -> list[str]:
    """The rules that each deny all of the pattern."""
    found = []
    for rule in rules.matching:
        if denied := names_of(kind, rule.deny):
            budget.spend(1 + len(denied))
            if swallows(name_set(kind, map(composed, denied)), kind, composed(pattern)):
                found.append(rule.name)
    return found


def denied_paths(rules: Rules, access: Access) -> tuple[str, ...]:
    return tuple(path for rule in rules.matching for path in rule.deny.scope.of(access))


def cancelled(site: Site) -> Iterator[Flaw]:
    for allowance in allowances(site.rule):
        for kind in KINDS:
            for pattern in names_of(kind, allowance.gives):
                found = [deniers(cell, kind, pattern, site.budget) for cell in site.cells]
                if all(found):
                    item: dict[str, str] = {kind: next(instances(pattern))}
                    names = [each[0] for each in found]
                    yield _cancelled(site, allowance, f"{kind}s", pattern, names, item)
                else:
                    yield from _retired(site, allowance, kind, pattern)
        for access in ACCESSES:
            yield from _cancelled_paths(site, allowance, access)


def _cancelled_paths(site: Site, allowance: Allowance, access: Access) -> Iterator[Flaw]:
    for pattern in allowance.gives.scope.of(access):
        one, denials = (pattern,), [denied_paths(cell, access) for cell in site.cells]
        if not all(denials) or any(site.find_path(one, forbidden=each) for each in denials):
            continue
        names = [
            rule.name
            for cell in site.cells
            for rule in cell.matching
            if (trees := rule.deny.scope.of(access)) and site.find_path(one, _beneath(trees))
        ]
        item: dict[str, str] = {access: site.find_path(one) or pattern}
        yield _cancelled(site, allowance, f"scope.{access}", pattern, names, item)


def _beneath(trees: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{tree}/**" for tree in trees)


def _cancelled(
    site: Site, allowance: Allowance, key: str, pattern: str, by: list[str], item: dict[str, str]
) -> Flaw:
    return Flaw(
        "cancelled_allow",
        site.rule.name,
        f"{allowance.field}.{key}",
        f"all of {pattern!r} is denied by {rules_named(by)}, to every pair that this rule matches",
        f"remove {pattern!r}, or narrow the deny or its match: a deny always wins",
        site.witness(site.pairs[0], allowance.skill, **item),
        tuple(dict.fromkeys(by)),
    )


def _retired(site: Site, allowance: Allowance, kind: Kind, pattern: str) -> Iterator[Flaw]:
    def retirement(cell: Rules) -> tuple[str, int] | None:
        for rule in cell.matching:
            site.budget.spend(1 + len(rule.deprecated))
            for entry in rule.deprecated:
                if entry.subject[0] != kind or entry.sunset is None or entry.sunset > site.now:
                    continue
                spared = entry.successor and name_set(kind, [pattern]).covers(entry.successor)
                if swallows(name_set(kind, [entry.subject[1]]), kind, pattern) and not spared:
                    return rule.name, entry.sunset
        return None

    found = [retirement(cell) for cell in site.cells]
    if all(found) and found[0]:
        name, sunset = found[0]
        message = f"rule {name!r} retired {pattern!r} on {moments.spell(sunset)}"
        field, fix = f"{allowance.field}.{kind}s", f"remove {pattern!r}"
        yield Flaw("retired_allow", site.rule.name, field, message, fix, others=(name,))


def _bounds(rule: Rule) -> Mapping[str, Any]:
    """The settings of which the strictest counts."""
    rate, providers = rule.rate_limit, rule.provider_rate_limit
    stated = {
        "max_ttl": rule.max_ttl,
        "max_delegation_depth": rule.max_delegation_depth,
        "rate_limit.per_second": rate and rate.per_second,
        "rate_limit.burst": rate and rate.burst,
        "provider_rate_limit.per_second": providers and providers.per_second,
        "provider_rate_limit.burst": providers and providers.burst,
        **{f"limits.{key}": value for key, value in rule.limits.items()},
        **{f"min_versions.{name}": version for name, version in rule.min_versions.items()},
    }
    return {field: value for field, value in stated.items() if value is not None}


def overridden(site: Site) -> Iterator[Flaw]:
    for field, value in _bounds(site.rule).items():

        def stricter(cell: Rules, field: str = field, value: Any = value) -> Rule | None:
            site.budget.spend(4 * len(cell.matching))
            for rule in cell.matching:
                other = _bounds(rule).get(field, value)
                if rank(other) > rank(value) if isinstance(value, str) else other < value:
                    return rule
            return None

        if winners := _in_every_cell(site, stricter):
            why = f"{_bounds(winners[0])[field]} is stricter than {value}, and the strictest counts"
            yield _overridden(site, field, winners, why, "loosen or narrow the other rule")
    for key, values in site.rule.prefer.items():

        def earlier(cell: Rules, key: str = key, values: object = values) -> Rule | None:
            first = cell.pool.preferring[key]
            return None if first.prefer[key] == values else first

        if winners := _in_every_cell(site, earlier):
            why = "the first rule that prefers a key counts"
            yield _overridden(site, f"prefer.{key}", winners, why, "move this rule up")


def _in_every_cell(site: Site, find: Callable[[Rules], Rule | None]) -> list[Rule]:
    found = [rule for rule in map(find, site.cells) if rule]
    return found if len(found) == len(site.cells) else []


def _overridden(site: Site, field: str, winners: list[Rule], why: str, fix: str) -> Flaw:
    names = tuple(dict.fromkeys(rule.name for rule in winners))
    message = f"it gives way to {rules_named(names)} for every pair that this rule matches: {why}"
    witness = site.witness(site.pairs[0])
    return Flaw(
        "overridden", site.rule.name, field, message, f"remove it, or {fix}", witness, names
    )


def denied_preferences(site: Site) -> Iterator[Flaw]:
    for key, values in site.rule.prefer.items():
        for value in values:
            found = [cell.rule_denying(key, value, site.budget) for cell in site.cells]
            if all(found):
                names = tuple(dict.fromkeys(filter(None, found)))
                yield Flaw(
                    "denied_preference",
                    site.rule.name,
                    f"prefer.{key}",
                    f"{value!r} is denied by {rules_named(names)}, so it is never chosen",
                    f"remove {value!r} from prefer, or from the deny",
                    site.witness(site.pairs[0], option=f"{key}={value}"),
                    names,
                )


def unreachable_skills(site: Site) -> Iterator[Flaw]:
    for skill in site.rule.skill_tools:
        if not any(_grants_skill(site, rule, skill) for rule in site.policy.rules):
            servers = ", ".join(site.rule.match.requester)
            yield Flaw(
                "unreachable_skill",
                site.rule.name,
                f"skill_tools.{skill}",
                f"no caller can be granted the skill {skill!r} of {servers}, so there is no grant "
                "to exchange",
                "allow the skill in a rule whose provider is this rule's requester, or remove it",
            )


def _grants_skill(site: Site, rule: Rule, skill: str) -> bool:
    site.budget.spend(1 + len(rule.allow.skills if rule.allow else ()))
    if rule.allow is None or not name_set("skill", rule.allow.skills).covers(skill):
        return False
    callers = shared(requesters(rule.match), requesters(rule.match), site.budget)
    servers = shared(providers(rule.match), requesters(site.rule.match), site.budget)
    return any(
        not deniers(site.rules_for(Pair(caller, server)), "skill", skill, site.budget)
        for caller in callers
        for server in servers
    )


def idle_approvals(site: Site) -> Iterator[Flaw]:
    if not site.rule.approve_changes or not any(map(admits, site.neighbours + site.fetchers)):
        return
    given = [each for rule in site.neighbours for each in allowances(rule)]
    given += [each for rule in site.fetchers for each in allowances(rule) if each.skill]
    tools = dict.fromkeys(composed(tool) for each in given for tool in each.gives.tools)
    for pattern in site.rule.approve_changes:
        site.budget.spend(len(tools))
        met = filter(None, (meet_tools(composed(pattern), tool) for tool in tools))
        if all(all(deniers(c, "tool", tool, site.budget) for c in site.cells) for tool in met):
            message = f"{pattern!r} fits no tool that a pair of this rule can be granted"
            fix = "check its spelling, or remove it"
            yield Flaw("idle_approval", site.rule.name, "approve_changes", message, fix)
