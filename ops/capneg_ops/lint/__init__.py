"""Find what a policy says in vain, and where it gives more than it seems to."""

from typing import Final

from capneg_ops.lint import breadth, constraints, dead, profiles
from capneg_ops.lint.flaws import CODES, Flaw
from capneg_ops.lint.pairs import Site
from capneg_schemas.budget import Budget, TooComplex
from capneg_schemas.policy import Policy

__all__ = ["CODES", "Flaw", "check"]

STEPS_FOR_ONE: Final = 1_000_000
STEPS_FOR_ALL: Final = 20_000_000

_CHECKS: Final = (
    dead.unmatchable,
    dead.idle,
    dead.cancelled,
    dead.overridden,
    dead.denied_preferences,
    dead.unreachable_skills,
    dead.idle_approvals,
    constraints.of_rule,
    breadth.everything,
    breadth.denied_qualifiers,
    breadth.pooled,
)


def check(policy: Policy, now: int) -> list[Flaw]:
    """In the order of the rules. `now` is in Unix seconds, for sunsets."""
    flaws = list(dead.admits_nobody(policy))
    left = STEPS_FOR_ALL
    for rule in policy.rules:
        steps = min(left, STEPS_FOR_ONE)
        site = Site(policy, rule, Budget(steps), now)
        try:
            for one in _CHECKS if site.can_match else (dead.unmatchable,):
                flaws += one(site)
        except TooComplex:
            flaws.append(_unchecked(rule.name, "match"))
        left -= steps - max(0, site.budget.left)
    for name, profile in policy.profiles.items():
        steps = min(left, STEPS_FOR_ONE)
        budget = Budget(steps)
        try:
            flaws += profiles.check(policy, f"profiles.{name}", profile, budget)
        except TooComplex:
            flaws.append(_unchecked(None, f"profiles.{name}"))
        left -= steps - max(0, budget.left)
    return flaws


def _unchecked(rule: str | None, field: str) -> Flaw:
    message = "the budget of steps ran out, so this was checked only in part"
    return Flaw("too_complex", rule, field, message, "use fewer or simpler patterns and rules")
