"""Rules, and parts of rules, that can never apply."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from capneg.engine import KINDS, Kind, Rules, name_set, names_of
from capneg_ops.policy.check.context import (
    AgentPair,
    Allowance,
    PolicyFinding,
    RuleContext,
    admits,
    allowances,
    denies_all,
    instances,
    meet_tools,
    rules_named,
    shared,
    shortest_name,
)
from capneg_ops.policy.check.index import providers, requesters
from capneg_schemas.documents import (
    ACCESSES,
    Access,
    Policy,
    Rule,
    composed,
    format_moment,
    rank,
)
from capneg_schemas.scopes import Budget


def admits_nobody(policy: Policy) -> Iterator[PolicyFinding]:
    if all(rule.allow is None for rule in policy.rules):
        message = "no rule has an allow, so every negotiation is rejected"
        yield PolicyFinding("admits_nobody", None, "rules", message, "add a rule with an allow")


def unmatchable(context: RuleContext) -> Iterator[PolicyFinding]:
    for side in ("requester", "provider"):
        for pattern in getattr(context.rule.match, side):
            if shortest_name(pattern) is None:
                message = (
                    f"no agent can be enrolled under a name that fits {pattern!r}: a name starts "
                    "with a letter or digit, and has at most 63 characters"
                )
                fix = "correct the pattern"
                yield PolicyFinding("unmatchable", context.rule.name, f"match.{side}", message, fix)


def idle(context: RuleContext) -> Iterator[PolicyFinding]:
    rule = context.rule
    if rule == Rule(rule.name, rule.match):
        message = "it allows nothing and restricts nothing"
        fix = "remove it, or write `allow: {}` to admit its pairs with no item"
        yield PolicyFinding("idle_rule", rule.name, "match", message, fix)
        return
    # A rate limit or a quota holds for a requester that is turned away too.
    limits_rate = rule.rate_limit or rule.provider_rate_limit or rule.storage_quota
    if rule.may_probe and not any(context.overlapping(admits)):
        message = "no rule admits its probers, so they can get no grant to probe with"
        fix = "add `allow: {tools: ['*'], skills: ['*'], features: ['*']}` to it"
        yield PolicyFinding("idle_rule", rule.name, "may_probe", message, fix)
        return
    if admits(rule) or limits_rate or any(context.overlapping(admits)):
        return
    restricts_calls = rule.arguments or rule.budgets or rule.confirm
    withholds = rule.approve_changes or rule.require_verified
    binds_callers = restricts_calls or withholds or rule.deny != Rule("").deny
    if context.index.where(admits) and not (binds_callers and context.exchange_rules):
        message = "no rule admits any pair that it matches, so it restricts nobody"
        fix = "check the names and labels in its match, or remove it"
        yield PolicyFinding(
            "idle_rule", rule.name, "match", message, fix, context.witness(context.pairs[0])
        )


def deniers(rules: Rules, kind: Kind, pattern: str, budget: Budget) -> list[str]:
    """The rules that each deny all of the pattern."""
    found = []
    for rule, denied in rules.pool.names[kind].denied:
        budget.spend(1 + denied.cost)
        if denies_all(denied, kind, composed(pattern)):
            found.append(rule)
    return found


def denied_paths(rules: Rules, access: Access) -> tuple[str, ...]:
    return tuple(path for paths in rules.pool.denied_paths[access].values() for path in paths)


def cancelled(context: RuleContext) -> Iterator[PolicyFinding]:
    for allowance in allowances(context.rule):
        for kind in KINDS:
            for pattern in names_of(kind, allowance.gives):
                found = [
                    deniers(rules, kind, pattern, context.budget) for rules in context.pair_rules
                ]
                if all(found):
                    item: dict[str, str] = {kind: next(instances(pattern))}
                    names = [each[0] for each in found]
                    yield _cancelled(context, allowance, f"{kind}s", pattern, names, item)
                else:
                    yield from _retired(context, allowance, kind, pattern)
        for access in ACCESSES:
            yield from _cancelled_paths(context, allowance, access)


def _cancelled_paths(
    context: RuleContext, allowance: Allowance, access: Access
) -> Iterator[PolicyFinding]:
    for pattern in allowance.gives.scope.of(access):
        one, denials = (pattern,), [denied_paths(rules, access) for rules in context.pair_rules]
        if not all(denials) or any(context.find_path(one, forbidden=each) for each in denials):
            continue
        names = [
            rule.name
            for rules in context.pair_rules
            for rule in rules.matching
            if (trees := rule.deny.scope.of(access)) and context.find_path(one, _beneath(trees))
        ]
        item: dict[str, str] = {access: context.find_path(one) or pattern}
        yield _cancelled(context, allowance, f"scope.{access}", pattern, names, item)


def _beneath(trees: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{tree}/**" for tree in trees)


def _cancelled(
    context: RuleContext,
    allowance: Allowance,
    key: str,
    pattern: str,
    by: list[str],
    item: dict[str, str],
) -> PolicyFinding:
    return PolicyFinding(
        "cancelled_allow",
        context.rule.name,
        f"{allowance.field}.{key}",
        f"all of {pattern!r} is denied by {rules_named(by)}, to every pair that this rule matches",
        f"remove {pattern!r}, or narrow the deny or its match: a deny always wins",
        context.witness(context.pairs[0], allowance.skill, **item),
        tuple(dict.fromkeys(by)),
    )


def _retired(
    context: RuleContext, allowance: Allowance, kind: Kind, pattern: str
) -> Iterator[PolicyFinding]:
    def retirement(rules: Rules) -> tuple[str, int] | None:
        for rule in rules.pool.deprecating:
            context.budget.spend(1 + len(rule.deprecated))
            for entry in rule.deprecated:
                if entry.subject[0] != kind or entry.sunset is None or entry.sunset > context.now:
                    continue
                spared = entry.successor and name_set(kind, [pattern]).covers(entry.successor)
                if denies_all(name_set(kind, [entry.subject[1]]), kind, pattern) and not spared:
                    return rule.name, entry.sunset
        return None

    found = [retirement(rules) for rules in context.pair_rules]
    if all(found) and found[0]:
        name, sunset = found[0]
        message = f"rule {name!r} retired {pattern!r} on {format_moment(sunset)}"
        field, fix = f"{allowance.field}.{kind}s", f"remove {pattern!r}"
        yield PolicyFinding("retired_allow", context.rule.name, field, message, fix, others=(name,))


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


def overridden(context: RuleContext) -> Iterator[PolicyFinding]:
    for field, value in _bounds(context.rule).items():

        def stricter(rules: Rules, field: str = field, value: Any = value) -> Rule | None:
            context.budget.spend(4 * len(rules.matching))
            for rule in rules.matching:
                other = _bounds(rule).get(field, value)
                if rank(other) > rank(value) if isinstance(value, str) else other < value:
                    return rule
            return None

        if winners := _for_every_pair(context, stricter):
            why = f"{_bounds(winners[0])[field]} is stricter than {value}, and the strictest counts"
            yield _overridden(context, field, winners, why, "loosen or narrow the other rule")
    for key, values in context.rule.prefer.items():

        def earlier(rules: Rules, key: str = key, values: object = values) -> Rule | None:
            first = rules.pool.preferring[key]
            return None if first.prefer[key] == values else first

        if winners := _for_every_pair(context, earlier):
            why = "the first rule that prefers a key counts"
            yield _overridden(context, f"prefer.{key}", winners, why, "move this rule up")


def _for_every_pair(context: RuleContext, find: Callable[[Rules], Rule | None]) -> list[Rule]:
    found = [rule for rule in map(find, context.pair_rules) if rule]
    return found if len(found) == len(context.pair_rules) else []


def _overridden(
    context: RuleContext, field: str, winners: list[Rule], why: str, fix: str
) -> PolicyFinding:
    names = tuple(dict.fromkeys(rule.name for rule in winners))
    message = f"it gives way to {rules_named(names)} for every pair that this rule matches: {why}"
    witness = context.witness(context.pairs[0])
    return PolicyFinding(
        "overridden", context.rule.name, field, message, f"remove it, or {fix}", witness, names
    )


def denied_preferences(context: RuleContext) -> Iterator[PolicyFinding]:
    for key, values in context.rule.prefer.items():
        for value in values:
            found = [rules.rule_denying(key, value, context.budget) for rules in context.pair_rules]
            if all(found):
                names = tuple(dict.fromkeys(filter(None, found)))
                yield PolicyFinding(
                    "denied_preference",
                    context.rule.name,
                    f"prefer.{key}",
                    f"{value!r} is denied by {rules_named(names)}, so it is never chosen",
                    f"remove {value!r} from prefer, or from the deny",
                    context.witness(context.pairs[0], option=f"{key}={value}"),
                    names,
                )


def unreachable_skills(context: RuleContext) -> Iterator[PolicyFinding]:
    for skill in context.rule.skill_tools:
        granting = context.serving(requesters(context.rule.match), _allows_skills)
        if not any(_grants_skill(context, rule, skill) for rule in granting):
            servers = ", ".join(context.rule.match.requester)
            yield PolicyFinding(
                "unreachable_skill",
                context.rule.name,
                f"skill_tools.{skill}",
                f"no caller can be granted the skill {skill!r} of {servers}, so there is no grant "
                "to exchange",
                "allow the skill in a rule whose provider is this rule's requester, or remove it",
            )


def _allows_skills(rule: Rule) -> bool:
    return bool(rule.allow and rule.allow.skills)


def _grants_skill(context: RuleContext, rule: Rule, skill: str) -> bool:
    context.budget.spend(1 + len(rule.allow.skills if rule.allow else ()))
    if rule.allow is None or not name_set("skill", rule.allow.skills).covers(skill):
        return False
    callers = shared(requesters(rule.match), requesters(rule.match), context.budget)
    servers = shared(providers(rule.match), requesters(context.rule.match), context.budget)
    return any(
        not deniers(context.rules_for(AgentPair(caller, server)), "skill", skill, context.budget)
        for caller in callers
        for server in servers
    )


def idle_approvals(context: RuleContext) -> Iterator[PolicyFinding]:
    for pattern in unused_patterns(context, context.rule.approve_changes):
        message = f"{pattern!r} fits no tool that a pair of this rule can be granted"
        fix = "check its spelling, or remove it"
        yield PolicyFinding("idle_approval", context.rule.name, "approve_changes", message, fix)


def idle_baseline(context: RuleContext) -> Iterator[PolicyFinding]:
    rule = context.rule
    if rule.baseline is None:
        return

    def finding(message: str, fix: str) -> PolicyFinding:
        return PolicyFinding("idle_baseline", rule.name, "baseline.tools", message, fix)

    def is_left_out(pattern: str, rules: Rules) -> bool:
        stated = [other.baseline.tools for other in rules.matching if other.baseline]
        context.budget.spend(sum(map(len, stated)))
        return not all(any(meet_tools(pattern, tool) for tool in tools) for tools in stated)

    unused = unused_patterns(context, rule.baseline.tools)
    for pattern in rule.baseline.tools:
        if pattern in unused:
            message = f"{pattern!r} fits no tool that a pair of this rule can be granted"
            yield finding(message, "check its spelling, or remove it")
        elif all(is_left_out(pattern, rules) for rules in context.pair_rules):
            message = f"the baseline of another matching rule leaves out {pattern!r}"
            yield finding(message, "add it there, as a grant has only what all of them name")
    if not rule.baseline.tools and not any(context.overlapping(_has_baseline_tools)):
        yield finding("it names no tool, and cancels no other baseline", "name tools, or remove it")


def _has_baseline_tools(rule: Rule) -> bool:
    return bool(rule.baseline and rule.baseline.tools)


def _names_probers(rule: Rule) -> bool:
    return rule.may_probe


def no_prober(context: RuleContext) -> Iterator[PolicyFinding]:
    rule = context.rule
    if rule.require_verified and not any(context.serving(providers(rule.match), _names_probers)):
        message = "no agent may probe its providers, so its pairs are always refused"
        fix = "add a rule with `may_probe: true` for the agent that runs `capneg probe`"
        yield PolicyFinding("no_prober", rule.name, "require_verified", message, fix)


def unused_patterns(
    context: RuleContext, patterns: Sequence[str], *, is_inherited: bool = False
) -> list[str]:
    """Those that fit no tool of the rule's pairs.

    What `is_inherited` also reaches the tools that a grant with a skill is exchanged for.
    """
    if not patterns or not (any(context.overlapping(admits)) or context.exchange_rules):
        return []

    def given() -> Iterator[str]:
        for rule in context.overlapping(admits):
            yield from (tool for each in allowances(rule) for tool in each.gives.tools)
        for rule in context.exchange_rules:
            yield from (tool for entry in rule.skill_tools.values() for tool in entry.tools)
        if is_inherited and any(context.overlapping(_allows_skills)):
            yield from context.policy.exchanged_tools

    def is_left(pattern: str, tool: str) -> bool:
        context.budget.spend(1)
        met = meet_tools(composed(pattern), composed(tool))
        return met is not None and not all(
            deniers(rules, "tool", met, context.budget) for rules in context.pair_rules
        )

    return [each for each in patterns if not any(is_left(each, tool) for tool in given())]
