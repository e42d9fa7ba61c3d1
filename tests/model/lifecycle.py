"""One provider and the grants that its clients hold, as they are issued, changed and ended."""

import copy
import random
from dataclasses import dataclass, field

from tests.model import arguments, decision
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
RESTRICTED = ["write_file", "bash", "*"]
RULES = [{"max": 5}, {"max": 10}, {"one_of": [1, True, 7.5]}]
ARGUMENTS = [{"x": value} for value in (1, True, 2, 7, 7.5, 11)]
CALLS = [
    *({kind[:-1]: name} for kind, names in NAMES.items() for name in names),
    *({"tool": tool, "arguments": call} for tool in NAMES["tools"][1:4] for call in ARGUMENTS),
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
    documents: list = field(default_factory=list)
    """The request, the descriptor and the rules, as they were when it was issued."""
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

    @property
    def held_to(self):
        return [document for each in self.lineage for document in each.documents]

    def answer(self, call):
        """What a guard's `check` says while the grant stands."""
        if "limits" in call:
            limits = self.agreed["limits"]
            fits = all(used <= limits.get(key, used) for key, used in call["limits"].items())
            return "allowed" if fits else "beyond"
        named = {kind: item for kind, item in call.items() if kind != "arguments"}
        if not decision.Decision("agreed", 0, self.agreed).allows(**named):
            return "beyond"
        if "tool" not in call:
            return "allowed"
        answer = verdict(call["tool"], call.get("arguments"), self.held_to)
        is_counted = answer == "allowed" and arguments.budgets_on(call["tool"], self.held_to)
        return "needs_authorize" if is_counted else answer

    def escapes(self, documents):
        """Whether it, or what it is exchanged for, can make a call that these would hold back."""
        order = ["allowed", "needs_authorize", "beyond"]
        tools = [*NAMES["tools"], "other"] if self.agreed["skills"] else self.agreed["tools"]
        # A budget counts for one pair.
        own = [d for each in self.lineage if each.holder == self.holder for d in each.documents]
        return any(
            order.index(verdict(tool, call, self.held_to))
            < order.index(verdict(tool, call, documents))
            or not arguments.keeps_within(
                *(arguments.budgets_on(tool, d) for d in (own, documents))
            )
            for tool in tools
            for call in ARGUMENTS
        )


def verdict(tool, call, documents):
    def passes(statements):
        return all(each is not None and arguments.passes(each, call, None) for each in statements)

    if not passes(arguments.statements_on(tool, documents)):
        return "beyond"
    return "allowed" if passes(arguments.exemptions_on(tool, documents)) else "needs_authorize"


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
        return Held(request["agent"], agreed, parent, [request, *self.stated_for(request["agent"])])

    def stated_for(self, holder):
        return [self.descriptor, *Rules({"agent": holder}, self.descriptor, self.policy).matching]

    def review(self, cause, now):
        """End the grants that are too broad. Returns those that were live, ended or not."""
        live = [held for held in self.grants if not held.is_revoked and now < held.expires_at]
        for held in live:
            if held.holder in self.blocked:
                held.ended_by = "block"
            elif (
                self.is_too_deep(held.lineage[:-1])
                or held.escapes(self.stated_for(held.holder))
                or beyond(
                    held.agreed, held.expires_at - now, held.holder, self.descriptor, self.policy
                )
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

    def restrictions(self, probability, patterns):
        """Every rule passes 1, so no tool is withheld."""
        return self.keys(
            probability,
            arguments={self.choice(patterns): {"x": self.choice(RULES)}},
            budgets=[{"tool": self.choice(patterns), "calls": self.choice([1, 2]), "per": 60}],
            confirm=[{"tool": self.choice(patterns), "unless": {"x": self.choice(RULES)}}],
        )

    def request(self, name, greed):
        want = self.names(greed) | {"scope": self.scope(greed / 2)}
        ttl = BRIEF if self.chance(0.15) else self.choice(["20m", "50m"])
        request = {"agent": name, "want": want, "forbid": self.each(FORBIDS, 0.15), "ttl": ttl}
        return request | self.keys(0.5, limits=self.limits()) | self.restrictions(0.25, RESTRICTED)

    def descriptor(self, name):
        scope = self.scope(0.85) | {"forbid": self.each(FORBIDS, 0.05)}
        bounds = self.keys(0.1, limits=self.limits(), ttl="20m") | self.restrictions(0.06, ["*"])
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
            rule |= self.restrictions(0.06, RESTRICTED)
            rules.append(rule | self.keys(0.07, limits=self.limits(), max_ttl="20m"))
        return rules
