"""What a profile lists in vain."""

from collections.abc import Iterator

from capneg.engine import Party, Rules
from capneg.engine._pool import KINDS, name_set, names_of
from capneg_ops.lint.constraints import one_by_one, unrestricted
from capneg_ops.lint.dead import denied_paths
from capneg_ops.lint.flaws import Flaw
from capneg_ops.lint.pairs import allowances
from capneg_schemas.budget import Budget
from capneg_schemas.documents import ACCESSES, Profile
from capneg_schemas.policy import Policy
from capneg_schemas.scopes.algebra import Algebra
from capneg_schemas.versions import rank


def check(policy: Policy, key: str, profile: Profile, budget: Budget) -> Iterator[Flaw]:
    algebra = Algebra(budget)
    world = unrestricted(profile.constraints, budget)
    flaws = list(one_by_one([world], profile.constraints, None, f"{key}.constraints"))
    yield from flaws
    if not flaws and world.clash(profile.constraints):
        message = "they cannot hold together, so whoever names the profile is rejected"
        yield Flaw("unsatisfiable", None, f"{key}.constraints", message, "remove one of them")
    for access in ACCESSES:
        for pattern in profile.scope.of(access):
            if not algebra.find_path((pattern,), forbidden=profile.scope.forbid):
                message = f"the profile's own forbid covers all of {pattern!r}"
                fix = f"remove {pattern!r}, or narrow the forbid"
                witness: dict[str, object] = {access: algebra.find_path((pattern,))}
                yield Flaw("cancelled_allow", None, f"{key}.scope.{access}", message, fix, witness)
    if items := list(_withheld(policy, profile, algebra)):
        shown = ", ".join(items[:8]) + (f" and {len(items) - 8} more" if len(items) > 8 else "")
        message = f"no pair can be granted {shown}, which a request that names the profile asks for"
        fix = "allow them or take them out, unless only providers name the profile"
        yield Flaw("profile_not_allowed", None, key, message, fix)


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
