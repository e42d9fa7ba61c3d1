"""Seeded requests, descriptors and policies that use every part of the decision.

The vocabulary is small so that the three parties often speak of the same things.
"""

import random

from tests.model.names import version_key
from tests.model.paths import Universe

# Each version is the list of its spellings.
NUMBERED = [["0.3"], ["1", "1.0", "1.0.0"], ["1.9"], ["1.10", "1.10.0"], ["2.0-rc1"], ["2", "2.0"]]
DATED = [["2024-11-05"], ["2025-03-26"], ["2025-06-18"], ["2025-11-25"]]
PROTOCOLS = {"mcp": DATED, "a2a": NUMBERED, "api": NUMBERED}
OPTIONS = {
    "auth": ["mtls", "oauth2", "none"],
    "compression": ["zstd", "zlib", "gzip", "none"],
    "encoding": ["json", "jsonl", "msgpack", "cbor", "none"],
}
LIMITS = ["bytes", "page", "tokens"]
NAMES = {
    "features": ["streaming", "stateful", "batching", "roots"],
    "tools": ["read_file", "write_file", "bash", "bash:git", "bash:rm", "bash:read_file", "build"],
    "skills": ["python", "pytest", "rust", "rust:async"],
}
WILDCARDS = {
    "features": ["*", "st*", "*ing"],
    "tools": ["*", "b*", "*_file", "read_*", "bash:*", "bash:r*"],
    "skills": ["*", "py*", "rust*", "*async"],
}
PATTERNS = [
    *("/**", "/*", "/*/*", "/*/*/**", "/**/*.py", "/{p,q}/**", "/?/src/", "/[!p]/**", "/q/**"),
    *("/p", "/p/", "/p/**", "/p/*", "/p/*/*/**", "/p/src/**", "/p/src/*.py", "/p/**/*.py"),
]
FORBIDS = ["/**/.env", "/p/src", "/p/src/**", "/q", "/*/*/*", "/**/*.py", "/p/*/.env", "/p/"]

# One segment for each way in which the patterns can tell segments apart. No pattern counts past
# three segments, so a path of five has room for what any of them can ask for.
SEGMENTS = ["p", "q", "z", "src", ".env", "a.py", "other"]
PATHS = Universe.of_segments(SEGMENTS, depth=5)


def scenario(seed):
    """Return a request from planner, a descriptor of coder, and a policy or None."""
    dice = Dice(seed)
    return dice.request(), dice.descriptor(), dice.policy()


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        # Any one obstacle rejects, so parties drawn evenly would almost never agree.
        self.friction = self.choice([0, 0.03, 0.1, 0.3])
        self.has_protocols = self.chance(0.7)
        self.option_keys = self.some(list(OPTIONS), 0, 3)

    def chance(self, probability):
        return self.random() < probability

    def some(self, values, least=1, most=2):
        return self.sample(values, self.randint(least, min(most, len(values))))

    def most(self, values):
        kept = [value for value in values if not self.chance(self.friction)]
        return self.sample(kept, len(kept)) or [self.choice(values)]

    def keys(self, probability, **values):
        return {key: value for key, value in values.items() if self.chance(probability)}

    def version(self, name):
        return self.choice(self.choice(PROTOCOLS[name]))

    def protocol(self, name, forms):
        versions = [self.choice(each) for each in self.some(PROTOCOLS[name], 2, 4)]
        stated = {
            "versions": versions,
            "min": min(versions, key=version_key),
            "max": max(versions, key=version_key),
        }
        return {"name": name} | {key: stated[key] for key in self.choice(forms)}

    def protocols(self, *more_forms):
        if self.has_protocols == self.chance(self.friction / 4):
            return []
        forms = [["versions"], ["versions"], ["min", "max"], ["min"], ["max"], *more_forms]
        return [self.protocol(name, forms) for name in self.most(list(PROTOCOLS))]

    def options(self):
        keys = [key for key in self.option_keys if self.chance(0.9)]
        return {key: self.most(OPTIONS[key]) for key in keys}

    def limits(self, keys, values=(10, 100, 1000)):
        return {key: self.choice(values) for key in keys}

    def duration(self):
        return self.choice([30, 600, 7200, "90s", "20m", "2h"])

    def term(self):
        key, name = self.choice(list(OPTIONS)), self.choice(list(PROTOCOLS))
        feature = f"feature:{self.choice(NAMES['features'])}"
        option = f"option:{key}={self.choice(OPTIONS[key])}"
        return self.choice([feature, option] * 2 + [f"protocol:{name}>={self.version(name)}"])

    def constraint(self):
        terms = list(dict.fromkeys(self.term() for _ in range(self.randint(1, 2))))
        if self.chance(self.friction / 4):
            return {"needs": terms}
        if self.chance(0.4):
            return {"conflict": list(dict.fromkeys([*terms, self.term()]))}
        return {"if": self.term(), self.choice(["needs", "conflict"]): terms}

    def constraints(self):
        return [self.constraint() for _ in range(self.randint(0, 2))]

    def names(self, kind, wildcards):
        return self.some(NAMES[kind] + (WILDCARDS[kind] if wildcards else []), 1, 3)

    def ask(self, probability, wildcards):
        return self.keys(
            probability,
            features=self.names("features", wildcards=False),
            tools=self.names("tools", wildcards),
            skills=self.names("skills", wildcards),
            scope=self.keys(0.7, read=self.some(PATTERNS), write=self.some(PATTERNS)),
        )

    def tier(self):
        floors = self.limits(self.some(LIMITS), values=(1, 10, 100))
        model = self.choice(["large-*", "large-2", "*", "*-1"])
        return {
            "protocols": self.protocols([]),
            "options": self.options(),
            "require": self.ask(0.25, wildcards=False) | self.keys(0.1, limits=floors, model=model),
            "want": self.ask(self.choice([0.3, 0.7]), wildcards=True),
        }

    def request(self):
        tier = {key: value for key, value in self.tier().items() if value}
        extras = self.keys(
            0.5,
            limits=self.limits(self.some(LIMITS)),
            constraints=self.constraints(),
            fallback=[self.keys(0.6, **self.tier()) for _ in range(self.randint(1, 3))],
            forbid=self.some(FORBIDS, 0, 1),
            ttl=self.duration(),
        )
        strategy = self.choice(["requester", "provider", "balanced"])
        return {"agent": "planner"} | tier | extras | self.keys(0.8, strategy=strategy)

    def wide_scope(self):
        return {
            access: self.some(PATTERNS, 0, 4) + ([] if self.chance(2 * self.friction) else ["/"])
            for access in ("read", "write")
        }

    def descriptor(self):
        offers = self.keys(
            1 - self.friction / 4,
            model=self.choice(["large-2", "large-2", "small-1"]),
            limits=self.limits(self.most(LIMITS)),
            scope=self.wide_scope() | self.keys(0.3, forbid=self.some(FORBIDS)),
            **{kind: self.most(names) for kind, names in NAMES.items()},
        )
        spoken = {"protocols": self.protocols(), "options": self.options()}
        extras = self.keys(0.6, ttl=self.duration(), constraints=self.constraints())
        return {"agent": "coder"} | offers | {k: v for k, v in spoken.items() if v} | extras

    def allow(self):
        names = {
            kind: self.names(kind, wildcards=True) if self.chance(2 * self.friction) else ["*"]
            for kind in NAMES
        }
        return self.keys(1 - self.friction / 2, scope=self.wide_scope(), **names)

    def deny(self):
        key, paths = self.choice(list(OPTIONS)), self.some(FORBIDS)
        return self.keys(
            0.15 + self.friction,
            options={key: self.some([*OPTIONS[key], "z*", "json*", "*s*", "*n*"])},
            scope=self.choice([paths, {"write": paths}]),
            **{kind: self.some(NAMES[kind] + WILDCARDS[kind]) for kind in NAMES},
        )

    def rule(self, number):
        match = self.keys(
            0.5,
            requester=self.choice(["planner", "plan*", "*", "*ner", "plan", "coder"]),
            provider=self.choice(["coder", "coder*", "*", "c*r", "code", "planner"]),
        )
        allow = self.choice([self.allow()] * 9 + [{}])
        restrictions = self.keys(
            0.4,
            deny=self.deny(),
            min_versions={name: self.version(name) for name in self.some(list(PROTOCOLS))},
            prefer={key: self.some(OPTIONS[key]) for key in self.some(list(OPTIONS))},
            limits=self.limits(self.some(LIMITS)),
            constraints=self.constraints(),
            max_ttl=self.duration(),
        )
        return (
            {"name": f"rule-{number}"}
            | self.keys(0.6 if number else 0.2, match=match)
            | self.keys(0.4 if number else 0.95, allow=allow)
            | restrictions
        )

    def policy(self):
        rules = [self.rule(number) for number in range(self.randint(1, 4))]
        return None if self.chance(0.15) else {"rules": self.sample(rules, len(rules))}
