"""The protocol, options and features: every assignment is tried, best first.

An assignment maps ("protocol", "") to a name and a version or to None, ("option", KEY) to a value
and ("feature", NAME) to whether it is on.
"""

import itertools
import re

from tests.model.names import is_offered, plain, version_key

PROTOCOL = ("protocol", "")


def in_strategy_order(tier, ours, theirs):
    def rank(value):
        requester, provider = ours.index(value), theirs.index(value)
        ranks = {"requester": requester, "provider": provider, "balanced": requester + provider}
        return ranks[tier.get("strategy", "requester")], value

    return sorted(set(ours) & set(theirs), key=rank)


def named_versions(entry):
    return entry.get("versions", []) + [entry[bound] for bound in ("min", "max") if bound in entry]


def accepts(entry, version):
    key = version_key(version)
    if "versions" in entry:
        return key in map(version_key, entry["versions"])
    return version_key(entry.get("min", version)) <= key <= version_key(entry.get("max", version))


def protocol_values(tier, descriptor, rules):
    ours = {entry["name"]: entry for entry in tier.get("protocols", [])}
    theirs = {entry["name"]: entry for entry in descriptor.get("protocols", [])}
    if not ours and not theirs:
        return [None]
    values = []
    for name in in_strategy_order(tier, list(ours), list(theirs)):
        floors = rules.stated("min_versions", name)
        entries = [theirs[name], ours[name], *({"min": floor} for floor in floors)]
        spellings = {}
        for version in itertools.chain.from_iterable(map(named_versions, entries)):
            if all(accepts(entry, version) for entry in entries):
                spellings.setdefault(version_key(version), version)
        values += [(name, spellings[key]) for key in sorted(spellings, reverse=True)]
    return values


def option_values(key, tier, descriptor, rules):
    ours, theirs = (side.get("options", {}).get(key, ["none"]) for side in (tier, descriptor))
    values = [
        value for value in in_strategy_order(tier, ours, theirs) if rules.permits_value(key, value)
    ]
    preferred = next(iter(rules.stated("prefer", key)), [])
    return [v for v in preferred if v in values] + [v for v in values if v not in preferred]


def feature_values(name, tier, descriptor, rules):
    available = is_offered("features", name, descriptor) and rules.permits("features", name)
    required = name in tier.get("require", {}).get("features", [])
    return ([True] if available else []) + ([] if required else [False])


def domains(tier, descriptor, rules):
    """Return the values of each variable, best first, with the weightiest variable first."""
    preferred = set(rules.pooled("prefer"))
    others = {*tier.get("options", {}), *descriptor.get("options", {})}
    others = (others | set(rules.pooled("deny", "options"))) - preferred
    features = [f for part in ("require", "want") for f in tier.get(part, {}).get("features", [])]
    return {
        PROTOCOL: protocol_values(tier, descriptor, rules),
        **{("option", k): option_values(k, tier, descriptor, rules) for k in sorted(preferred)},
        **{("feature", f): feature_values(f, tier, descriptor, rules) for f in features},
        **{("option", k): option_values(k, tier, descriptor, rules) for k in sorted(others)},
    }


def term_holds(term, assignment, *, in_part=True):
    kind, _, rest = term.partition(":")
    if kind == "feature":
        if assignment.get((kind, rest)) or assignment.get((kind, plain("features", rest))):
            return True
        if not (in_part and rest in ("prompts", "resources")):
            return False
        return any(on for (_, name), on in assignment.items() if name.startswith(f"{rest}:"))
    if kind == "option":
        key, _, value = rest.partition("=")
        return assignment.get((kind, key), "none") == value
    name, sign, version = re.split("(>=|==)", rest)
    entry = {"min": version} if sign == ">=" else {"versions": [version]}
    protocol = assignment[PROTOCOL]
    return bool(protocol) and protocol[0] == name and accepts(entry, protocol[1])


def constraint_holds(constraint, assignment):
    if "if" in constraint and not term_holds(constraint["if"], assignment):
        return True
    if "needs" in constraint:
        return all(term_holds(term, assignment, in_part=False) for term in constraint["needs"])
    return not all(term_holds(term, assignment) for term in constraint["conflict"])


def all_constraints(tier, descriptor, rules):
    sides = tier.get("constraints", []) + descriptor.get("constraints", [])
    return sides + rules.pooled("constraints")


def choose(tier, descriptor, rules):
    variables = domains(tier, descriptor, rules)
    constraints = all_constraints(tier, descriptor, rules)
    for values in itertools.product(*variables.values()):
        assignment = dict(zip(variables, values, strict=True))
        broken = next((c for c in constraints if not constraint_holds(c, assignment)), None)
        if broken is None:
            return assignment
        # The next assignment differs little, so the same constraint is the likeliest to fail it.
        constraints.remove(broken)
        constraints.insert(0, broken)
    return None
