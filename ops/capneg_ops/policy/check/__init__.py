"""`policy check`: find what has no effect in a policy, and where it gives more than it seems to.

An entry counts as cancelled or overridden only if it is so for every pair that its rule matches.
The check knows no agents, so it takes any name with any labels for possible.
"""

from collections.abc import Iterator
from typing import Final

from capneg.engine import KINDS, Party, Rules, name_set, names_of
from capneg_ops.policy.check import breadth, calls, constraints, dead_rules
from capneg_ops.policy.check.constraints import check_each, unrestricted_model
from capneg_ops.policy.check.context import (
    CODES,
    PolicyContext,
    PolicyFinding,
    RuleContext,
    allowances,
)
from capneg_ops.policy.check.dead_rules import denied_paths
from capneg_schemas.documents import ACCESSES, Policy, Profile, rank
from capneg_schemas.scopes import Algebra, Budget, TooComplex

__all__ = ["CODES", "PolicyFinding", "check"]


STEPS_FOR_ONE: Final = 1_000_000
STEPS_FOR_ALL: Final = 20_000_000

_CHECKS: Final = (
    dead_rules.unmatchable,
    dead_rules.idle,
    dead_rules.cancelled,
    dead_rules.overridden,
    dead_rules.denied_preferences,
    dead_rules.unreachable_skills,
    dead_rules.idle_approvals,
    dead_rules.idle_baseline,
    dead_rules.no_prober,
    constraints.check_constraints,
    breadth.everything,
    breadth.denied_qualifiers,
    breadth.pooled,
    calls.idle,
    calls.clashes,
    calls.against_statements,
    calls.redundant,
    calls.loose,
)


def check(policy: Policy, now: int) -> list[PolicyFinding]:
    """The findings, in the order of the rules. `now` is in Unix seconds, for sunsets."""
    findings = list(dead_rules.admits_nobody(policy))
    left, whole = STEPS_FOR_ALL, PolicyContext(policy)
    for rule in policy.rules:
        steps = min(left, STEPS_FOR_ONE)
        context = RuleContext(whole, rule, Budget(steps), now)
        try:
            for one in _CHECKS if context.can_match else (dead_rules.unmatchable,):
                findings += one(context)
        except TooComplex:
            findings.append(_unchecked(rule.name, "match"))
        left -= steps - max(0, context.budget.left)
    for name, profile in policy.profiles.items():
        steps = min(left, STEPS_FOR_ONE)
        budget = Budget(steps)
        try:
            findings += _check_profile(policy, f"profiles.{name}", profile, budget)
        except TooComplex:
            findings.append(_unchecked(None, f"profiles.{name}"))
        left -= steps - max(0, budget.left)
    return findings


def _unchecked(rule: str | None, field: str) -> PolicyFinding:
    message = "the budget of steps ran out, so this was checked only in part"
    return PolicyFinding(
        "too_complex", rule, field, message, "use fewer or simpler patterns and rules"
    )


def _check_profile(
    policy: Policy, key: str, profile: Profile, budget: Budget
) -> Iterator[PolicyFinding]:
    algebra = Algebra(budget)
    model = unrestricted_model(profile.constraints, budget)
    findings = list(check_each([model], profile.constraints, None, f"{key}.constraints"))
    yield from findings
    if not findings and model.clash(profile.constraints):
        message = "they cannot hold together, so whoever names the profile is rejected"
        yield PolicyFinding(
            "unsatisfiable", None, f"{key}.constraints", message, "remove one of them"
        )
    for access in ACCESSES:
        for pattern in profile.scope.of(access):
            if not algebra.find_path((pattern,), forbidden=profile.scope.forbid):
                message = f"the profile's own forbid covers all of {pattern!r}"
                fix = f"remove {pattern!r}, or narrow the forbid"
                witness: dict[str, object] = {access: algebra.find_path((pattern,))}
                yield PolicyFinding(
                    "cancelled_allow", None, f"{key}.scope.{access}", message, fix, witness
                )
    if items := list(_withheld(policy, profile, algebra)):
        shown = ", ".join(items[:8]) + (f" and {len(items) - 8} more" if len(items) > 8 else "")
        message = f"no pair can be granted {shown}, which a request that names the profile asks for"
        fix = "allow them or take them out, unless only providers name the profile"
        yield PolicyFinding("profile_not_allowed", None, key, message, fix)


def _withheld(policy: Policy, profile: Profile, algebra: Algebra) -> Iterator[str]:
    """What no rule allows, or a rule for everyone denies."""
    budget, anyone = algebra.budget, Party("*", {})
    given = [each.gives for rule in policy.rules for each in allowances(rule)]
    budget.spend(8 * len(policy.rules))
    universal = Rules(policy, anyone, anyone)
    for kind in KINDS:
        allowed = name_set(kind, (name for gives in given for name in names_of(kind, gives)))
        for name in getattr(profile, f"{kind}s"):
            budget.spend(allowed.cost)
            objection = universal.objection(kind, name, budget)
            if not allowed.covers(name) or (objection and objection.code == "policy_denied"):
                yield f"{kind}:{name}"
    for access in ACCESSES:
        paths = tuple(path for gives in given for path in gives.scope.of(access))
        forbidden = profile.scope.forbid + denied_paths(universal, access)
        for pattern in profile.scope.of(access):
            is_left = algebra.find_path((pattern,), forbidden=forbidden)
            if not is_left or algebra.find_path((pattern,), outside=paths, forbidden=forbidden):
                yield f"{access}:{pattern}"
    for entry in profile.protocols:
        floor, highest = universal.pool.floors.get(entry.name), entry.versions or [entry.max]
        if floor and all(each and rank(each) < rank(floor.version) for each in highest):
            yield f"protocol:{entry.name}"
    for key, values in profile.options.items():
        if all(universal.rule_denying(key, value, budget) for value in values):
            yield f"option:{key}"
