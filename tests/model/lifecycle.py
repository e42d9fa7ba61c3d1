"""One provider and the grants that its clients hold, as they are issued, changed and ended."""

import copy
import random
from dataclasses import dataclass

from tests.model import decision
from tests.model.decision import ACCESSES
from tests.model.names import covers
from tests.model.paths import Universe
from tests.model.policy import Rules
from tests.model.review import beyond

NAMES = {
    "tools": ["read_file", "write_file", "bash", "bash:git", "bash:rm"],
    "skills": ["python", "rust"],
    "features": ["streaming", "batching"],
}
PATTERNS = ["/p/**", "/p/src/**", "/q/**", "/**/*.py"]
FORBIDS = ["/**/.env", "/p/src", "/q"]
PATHS = ["/p/a.py", "/p/src/z", "/p/SRC/z", "/p/.env", "/q/z", "/z", "/p/../q/a.py"]
CALLS = [
    *({kind[:-1]: name} for kind, names in NAMES.items() for name in names),
    *({access: path} for access in ACCESSES for path in PATHS),
    *({"limits": {"bytes": amount}} for amount in (10, 11, 101)),
]
BRIEF = 2

# Wishes are granted as far as they go, so no decision here depends on the universe.
_ROOT = Universe(["/"])


@dataclass(eq=False)
class Held:
    holder: str
    agreed: dict
    parent: "Held | None"
    expires_at: float = 0
    ended_by: str | None = None

    @property
    def lineage(self):
        return [*(self.parent.lineage if self.parent else []), self]

    @property
    def is_revoked(self):
        return any(each.ended_by for each in self.lineage)

    @property
    def is_brief(self):
        return any(each.agreed["ttl_seconds"] == BRIEF for each in self.lineage)

    def permits(self, call):
        if "limits" in call:
            limits = self.agreed["limits"]
            return all(used <= limits.get(key, used) for key, used in call["limits"].items())
        return decision.Decision("agreed", 0, self.agreed).allows(**call)


def within_parent(agreed, parent):
    narrowed = copy.deepcopy(agreed)
    for kind in NAMES:
        narrowed[kind] = [n for n in agreed[kind] if any(covers(kind, p, n) for p in parent[kind])]
    for access in ACCESSES:
        for key in ("within", "except"):
            narrowed["scope"][access][key] += parent["scope"][access][key]
    for key, most in parent["limits"].items():
        narrowed["limits"][key] = min(most, agreed["limits"].get(key, most))
    return narrowed


class World:
    def __init__(self, descriptor, rules):
        self.descriptor = descriptor
        self.policy = {"rules": rules}
        self.blocked = set()
        self.grants = []

    def is_too_deep(self, ancestors):
        def depth(holder):
            rules = Rules({"agent": holder}, self.descriptor, self.policy)
            return min(rules.stated("max_delegation_depth"), default=0)

        return any(depth(each.holder) < len(ancestors) for each in ancestors)

    def decide(self, request, parent=None):
        """Return the grant that is due, or None for a rejection."""
        agreed = decision.decide(request, self.descriptor, self.policy, _ROOT).agreed
        if agreed is None or request["agent"] in self.blocked:
            return None
        if parent and self.is_too_deep(parent.lineage):
            return None
        agreed = within_parent(agreed, parent.agreed) if parent else agreed
        return Held(request["agent"], agreed, parent)

    def review(self, cause, now):
        """End the grants that are too broad. Returns those that were live, ended or not."""
        live = [held for held in self.grants if not held.is_revoked and now < held.expires_at]
        for held in live:
            if held.holder in self.blocked:
                held.ended_by = "block"
            elif self.is_too_deep(held.lineage[:-1]) or beyond(
                held.agreed, held.expires_at - now, held.holder, self.descriptor, self.policy
            ):
                held.ended_by = cause
        return live


class Dice(random.Random):
    """Documents that give most things, so that a change ends some grants and spares others.

    Lifetimes are seconds or lie far apart, so that no review depends on when it runs.
    """

    def chance(self, probability):
        return self.random() < probability

    def each(self, values, probability):
        return [value for value in values if self.chance(probability)]

    def keys(self, probability, **values):
        return {key: values[key] for key in self.each(values, probability)}

    def names(self, probability):
        return {kind: self.each(names, probability) for kind, names in NAMES.items()}

    def scope(self, probability):
        return {
            access: ["/**"] if self.chance(probability) else self.sample(PATTERNS, 2)
            for access in ACCESSES
        }

    def limits(self):
        return {"bytes": self.choice([10, 100])}

    def request(self, name, greed):
        want = self.names(greed) | {"scope": self.scope(greed / 2)}
        ttl = BRIEF if self.chance(0.15) else self.choice(["20m", "50m"])
        request = {"agent": name, "want": want, "forbid": self.each(FORBIDS, 0.15), "ttl": ttl}
        return request | self.keys(0.5, limits=self.limits())

    def descriptor(self, name):
        scope = self.scope(0.85) | {"forbid": self.each(FORBIDS, 0.05)}
        bounds = self.keys(0.1, limits=self.limits(), ttl="20m")
        return {"agent": name, "scope": scope} | self.names(0.93) | bounds

    def rules(self, provider, clients):
        rules = []
        for client in clients:
            rule = {
                "name": f"{client}-{provider}",
                "match": {"requester": client, "provider": provider},
                "deny": self.names(0.03) | {"scope": self.each(FORBIDS, 0.07)},
            }
            rule |= self.keys(0.93, allow=self.names(0.93) | {"scope": self.scope(0.85)})
            rule |= self.keys(0.93, max_delegation_depth=self.choice([1, 2, *[4] * 6]))
            rules.append(rule | self.keys(0.07, limits=self.limits(), max_ttl="20m"))
        return rules
