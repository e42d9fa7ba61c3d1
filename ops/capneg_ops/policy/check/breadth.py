"""Where a policy gives more than its author is likely to think."""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Final

from capneg.engine import KINDS, Rules, name_set, names_of
from capneg_ops.policy.check.context import (
    AgentPair,
    Allowance,
    PolicyFinding,
    RuleContext,
    admits,
    allowances,
    instances,
)
from capneg_ops.policy.check.dead_rules import denied_paths, deniers
from capneg_schemas.documents import ACCESSES, Access, Capabilities, Rule, Scope

_MOST_POOLINGS: Final = 5
"""For one allow. Rules that all overlap would otherwise give a finding for each two of them."""
_NOTHING: Final = Capabilities()


def everything(context: RuleContext) -> Iterator[PolicyFinding]:
    for allowance in allowances(context.rule):
        opened = dict(_opened(context, allowance.gives))
        if not opened:
            continue
        words = (f"{key} of every path" if key in ACCESSES else f"every {key}" for key in opened)
        is_grave = bool(opened.keys() - {"skill", "feature"})
        key, (pair, example) = next(iter(opened.items()))
        yield PolicyFinding(
            "grants_everything" if is_grave else "open_names",
            context.rule.name,
            allowance.field,
            f"it allows {', '.join(words)}, bar what is denied, whatever a provider comes to offer",
            "list what is needed; `capneg policy suggest` shows what is used",
            context.witness(pair, allowance.skill, **{key: example}),
        )


def _opened(
    context: RuleContext, gives: Capabilities
) -> Iterator[tuple[str, tuple[AgentPair, str]]]:
    """Each kind that is allowed whole, with a pair that gets some of it, and an example."""
    pair_rules = list(zip(context.pairs, context.pair_rules, strict=True))
    for kind in KINDS:
        if name_set(kind, names_of(kind, gives)).covers("*"):
            for pair, rules in pair_rules:
                names = instances("*", ("anything", "x", "q7"))
                if name := next(
                    (n for n in names if not deniers(rules, kind, n, context.budget)), ""
                ):
                    yield kind, (pair, name)
                    break
    for access in ACCESSES:
        patterns = gives.scope.of(access)
        # The root itself is left aside: `/*/**` is as good as everything.
        if patterns and not context.find_path(("/*/**",), outside=patterns):
            for pair, rules in pair_rules:
                if path := context.find_path(("/*/**",), forbidden=denied_paths(rules, access)):
                    yield access, (pair, path)
                    break


def denied_qualifiers(context: RuleContext) -> Iterator[PolicyFinding]:
    for denied in context.rule.deny.tools:
        tool, colon, _ = denied.partition(":")
        if (
            colon
            and "*" not in tool
            and (found := next(_allowing_other_forms(context, tool), None))
        ):
            other, allowance, pair, form = found
            yield PolicyFinding(
                "denied_qualifier",
                context.rule.name,
                "deny.tools",
                f"{denied!r} is denied, but rule {other.name!r} allows {tool!r} under any other "
                f"qualifier, which is a label that a provider may ignore; and a request for plain "
                f"{tool!r} is refused",
                f"allow only the qualified forms that are needed, or deny {tool!r} whole",
                context.witness(pair, allowance.skill, tool=form),
                (other.name,),
            )


def _allowing_other_forms(
    context: RuleContext, tool: str
) -> Iterator[tuple[Rule, Allowance, AgentPair, str]]:
    for other in context.overlapping(admits):
        for allowance in allowances(other):
            context.budget.spend(1 + len(allowance.gives.tools))
            if not name_set("tool", allowance.gives.tools).covers(f"{tool}:*"):
                continue
            for pair in context.pairs_with(other):
                rules = context.rules_for(pair, allowance.skill)
                for form in instances(f"{tool}:*"):
                    if rules.objection("tool", form, context.budget) is None:
                        yield other, allowance, pair, form


def pooled(context: RuleContext) -> Iterator[PolicyFinding]:
    """Find where this rule's tools combine with another rule's paths."""
    for ours in allowances(context.rule):
        if ours.gives.tools:
            yield from islice(_poolings(context, ours), _MOST_POOLINGS)


def _poolings(context: RuleContext, ours: Allowance) -> Iterator[PolicyFinding]:
    @cache
    def is_wider(scope: Scope) -> bool:
        own = ours.gives.scope
        return any(context.find_path(scope.of(each), outside=own.of(each)) for each in ACCESSES)

    for other in context.near(_gives_paths):
        context.budget.spend(1)
        if other is not context.rule and is_wider(_gives(other, ours.skill).scope):
            found = (_pool(context, ours, other, pair) for pair in context.pairs_with(other))
            yield from islice(filter(None, found), 1)


def _gives_paths(rule: Rule) -> bool:
    return any(each.gives.scope.read or each.gives.scope.write for each in allowances(rule))


def _gives(rule: Rule, skill: str | None) -> Capabilities:
    if skill is None:
        return rule.allow or _NOTHING
    return next((each.gives for each in allowances(rule) if each.skill == skill), _NOTHING)


def _pool(
    context: RuleContext, ours: Allowance, other: Rule, pair: AgentPair
) -> PolicyFinding | None:
    rules, theirs = context.rules_for(pair, ours.skill), _gives(other, ours.skill)
    everyone = [_gives(rule, ours.skill) for rule in rules.matching]
    givers = [(name_set("tool", gives.tools), gives) for gives in everyone]
    for tool in _live_tools(context, rules, ours.gives):
        context.budget.spend(sum(names.cost for names, _ in givers))
        with_tool = [gives for names, gives in givers if names.covers(tool)]
        # An access that the rule itself bounds makes the better example.
        for access in sorted(ACCESSES, key=lambda each: not ours.gives.scope.of(each)):
            given = tuple(path for gives in with_tool for path in gives.scope.of(access))
            wider = theirs.scope.of(access)
            if wider and (
                path := context.find_path(
                    wider, outside=given, forbidden=denied_paths(rules, access)
                )
            ):
                return _pooling(context, ours, other, pair, tool, access, path)
    return None


def _live_tools(context: RuleContext, rules: Rules, gives: Capabilities) -> Iterator[str]:
    """For each pattern, a name of it that the pair can be granted."""
    for pattern in gives.tools:
        forms = [*instances(pattern), *(() if ":" in pattern else instances(f"{pattern}:*"))]
        live = (form for form in forms if not rules.objection("tool", form, context.budget))
        if tool := next(live, None):
            yield tool


def _pooling(
    context: RuleContext,
    ours: Allowance,
    other: Rule,
    pair: AgentPair,
    tool: str,
    access: Access,
    path: str,
) -> PolicyFinding:
    has_paths = bool(ours.gives.scope.read or ours.gives.scope.write)
    return PolicyFinding(
        "pooled_allows" if has_paths else "borrowed_paths",
        context.rule.name,
        f"{ours.field}.tools",
        f"allows pool, so {tool!r} of this rule comes with {access} access to {path!r} of rule "
        f"{other.name!r}, and no one rule gives both",
        "keep the two matches apart, or give both in one rule if that is meant",
        context.witness(pair, ours.skill, tool=tool, **{access: path}),
        (other.name,),
    )
