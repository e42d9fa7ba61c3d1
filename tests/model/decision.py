"""The whole decision: the first tier whose requirements are met, and what it is granted."""

from dataclasses import dataclass, field

from tests.model.choice import PROTOCOL, choose
from tests.model.names import covers, is_offered, name_matches, plain, seconds
from tests.model.paths import scope_allows
from tests.model.policy import Rules

ACCESSES = ("read", "write")
NAMED_KINDS = {"tool": "tools", "skill": "skills", "feature": "features"}


@dataclass
class Decision:
    outcome: str
    tier: int | None = None
    agreed: dict | None = None
    unmet_wishes: list = field(default_factory=list)
    exact_tools: set = field(default_factory=set)

    def allows(self, **call):
        return self.agreed is not None and all(self._allows(*each) for each in call.items())

    def _allows(self, kind, name):
        if kind in ACCESSES:
            return scope_allows(self.agreed["scope"][kind], name)
        plural = NAMED_KINDS[kind]
        covering = {name, plain(plural, name)}.intersection(self.agreed[plural])
        return bool(covering - (self.exact_tools - {name}))

    def to_dict(self):
        return {"outcome": self.outcome, "tier": self.tier, "agreed": self.agreed}


def tiers(request):
    return [request | changes for changes in [{}, *request.get("fallback", [])]]


def items(tier, parts=("require", "want")):
    """Return what a tier asks for, as pairs such as ("tool", "bash") and ("read", "/p/**")."""
    found = []
    for ask in (tier.get(part, {}) for part in parts):
        found += [(kind, name) for kind, key in NAMED_KINDS.items() for name in ask.get(key, [])]
        found += [(access, p) for access in ACCESSES for p in ask.get("scope", {}).get(access, [])]
    return found


def asked(tier, kind):
    return [name for each, name in items(tier) if each == kind]


def names_granted(plural, name, descriptor, rules):
    offered = descriptor.get(plural, [])
    if "*" in name:
        names = [offer for offer in offered if covers(plural, name, offer, rules.pinned)]
    else:
        names = [name] if is_offered(plural, name, descriptor) else []
    return [each for each in names if rules.permits(plural, each)]


def all_names_granted(kind, tier, descriptor, rules):
    each = (names_granted(NAMED_KINDS[kind], name, descriptor, rules) for name in asked(tier, kind))
    return sorted(set().union(*each))


def scope_granted(access, tier, descriptor, rules):
    """Return the definition itself, with no list dropped: only its meaning is to be compared."""
    offer = descriptor.get("scope", {})
    return {
        "within": [
            asked(tier, access),
            offer.get(access, []),
            rules.pooled("allow", "scope", access),
        ],
        "except": offer.get("forbid", []) + tier.get("forbid", []) + rules.denied_paths(access),
    }


def pattern_is_met(pattern, scope, universe):
    left = universe.matching([pattern]) & ~universe.matching(scope["except"], beneath=True)
    return bool(left) and not left & ~universe.granted(scope)


def lowest_limits(tier, descriptor, rules):
    stated = [tier.get("limits", {}), descriptor.get("limits", {}), *rules.stated("limits")]
    return {key: min(each[key] for each in stated if key in each) for key in set().union(*stated)}


def provider_qualifies(require, descriptor, limits):
    if "model" in require and not (
        "model" in descriptor and name_matches(require["model"], descriptor["model"])
    ):
        return False
    return all(
        key in descriptor.get("limits", {}) and limits[key] >= floor
        for key, floor in require.get("limits", {}).items()
    )


def agreement(assignment, tier, descriptor, rules):
    protocol = assignment[PROTOCOL]
    lifetimes = [tier.get("ttl", "15m"), descriptor.get("ttl", "1h"), *rules.stated("max_ttl")]
    return {
        "protocol": protocol and {"name": protocol[0], "version": protocol[1]},
        "options": {
            k: v for (kind, k), v in assignment.items() if kind == "option" and v != "none"
        },
        "features": sorted(f for (kind, f), on in assignment.items() if kind == "feature" and on),
        "limits": lowest_limits(tier, descriptor, rules),
        "tools": all_names_granted("tool", tier, descriptor, rules),
        "skills": all_names_granted("skill", tier, descriptor, rules),
        "ttl_seconds": min(map(seconds, lifetimes)),
        "scope": {access: scope_granted(access, tier, descriptor, rules) for access in ACCESSES},
    }


def decide_tier(number, tier, descriptor, rules, universe):
    assignment = choose(tier, descriptor, rules)
    if assignment is None:
        return None
    agreed = agreement(assignment, tier, descriptor, rules)

    def is_met(kind, name):
        if kind in ACCESSES:
            return pattern_is_met(name, agreed["scope"][kind], universe)
        if kind == "feature":
            return name in agreed["features"]
        return bool(names_granted(NAMED_KINDS[kind], name, descriptor, rules))

    if not provider_qualifies(tier.get("require", {}), descriptor, agreed["limits"]):
        return None
    if not all(is_met(*item) for item in items(tier, ["require"])):
        return None
    unmet = [item for item in items(tier, ["want"]) if not is_met(*item)]
    exact = {tool.partition(":")[0] for tool in rules.pinned if ":" in tool}
    return Decision("partial" if number or unmet else "agreed", number, agreed, unmet, exact)


def decide(request, descriptor, policy, universe):
    rules = Rules(request, descriptor, policy)
    if rules.stated("allow"):
        for number, tier in enumerate(tiers(request)):
            if decision := decide_tier(number, tier, descriptor, rules, universe):
                return decision
    return Decision("rejected")
