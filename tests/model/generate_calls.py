"""Seeded statements, budgets and `confirm` rules, and the calls that tell them all apart.

In one scenario the argument `x` has rules of one kind, for which the engine has to be exact. In the
kind "mixed" it has several at once, and the engine may err towards safety.
"""

import functools
import itertools
import json
import random

from tests.model import arguments

ENTRIES = {
    "like": ["a*", "*a", "*b*", "ab", "a*b", "b", "*"],
    "email": ["*@a.example", "x@a.example", "y@A.example", "*@s.a.example", "x@b.example"],
    "command": ["git *", "git log *", "git log", "git 'log' -p", "ls", "*"],
    "url": [
        *(
            "https://a.example",
            "https://a.example/x/*",
            "https://a.example/*/y",
            "http://a.example",
        ),
        *("https://*.a.example/x/**", "https://s.a.example:443/**", "https://*.s.a.example/*/y"),
    ],
}
_ORIGINS = ["https://" + host + "a.example" for host in ("", "s.", "t.", "t.s.")]
VALUES = {
    "number": [-6, -5, -1, 0, 1, 2.5, 5, 5.0, 7.5, 10, 11, True, False, "5"],
    "like": ["".join(word) for n in range(4) for word in itertools.product("abc", repeat=n)],
    "max_length": ["", "a", "b", "ab", "ba", "abc", "abcd"],
    "email": [
        *(f"{user}@{host}.example" for user in "xyz" for host in ("a", "s.a", "b")),
        *("x@A.EXAMPLE", "y@A.EXAMPLE", "x@B.EXAMPLE", "x@b.example, y@a.example"),
    ],
    "command": [
        *("git", "git log", "git log -p", "git log -p x", "git push", "ls", "ls x", "rm"),
        *("git  log", "git log  -p", "'ls'", "ls; rm", "A=1 ls"),
    ],
    "url": [
        *(origin + path for origin in _ORIGINS for path in ("/", "/x", "/x/y", "/x/z", "/z/y")),
        *(origin + "/z/../x/y?q" for origin in _ORIGINS),
        *("http://a.example/", "http://a.example/x", "https://a.example:8/", "https://xa.example"),
    ],
    "path": ["/r/a", "/rw/a", "/w/a", "/r/../z", "a"],
    "fields": [
        {"k": value} | more
        for value in (-6, -5, -1, 0, 2.5, 5, 7.5, 10, 11, None)
        for more in ({}, {"l": 1})
    ]
    + [{}, {"l": 1}],
}
VALUES["mixed"] = [v for kind in VALUES for v in VALUES[kind][:: 1 + len(VALUES[kind]) // 8]]
KINDS = list(VALUES)

SCOPE = {"read": ["/r/**", "/rw/**"], "write": ["/rw/**", "/w/**"]}
OFFERED = ["get", "put", "bash", "payroll"]
CALLED = [*OFFERED, *(f"{tool}:git" for tool in OFFERED), "bash:rm"]
PATTERNS = [*OFFERED, "get", "put", "*", "*", "p*", "bash:git", "bash:*", "*:git"]
_LEFT_OUT = object()


class Calls:
    """Every call of one tool that matters to a kind. Its subsets are integers."""

    def __init__(self, kind, has_paths):
        values = VALUES[kind]
        lists = [[], [values[1]], values[2:4], [values[0], None]]
        each = {
            "x": [*values, *lists, _LEFT_OUT, None, 99, "c" * 9],
            "y": [_LEFT_OUT, None, 1, 2, 3],
            "z": [_LEFT_OUT, 1],
        }
        self.calls = [
            {
                name: value
                for name, value in zip(each, chosen, strict=True)
                if value is not _LEFT_OUT
            }
            for chosen in itertools.product(*each.values())
        ]
        self.all = (1 << len(self.calls)) - 1
        self._has_paths = has_paths
        self._subsets = {}

    def where(self, test):
        return sum(1 << place for place, call in enumerate(self.calls) if test(call))

    def passing(self, statements):
        """None stands for a statement that nothing passes."""
        subset = self.all
        for statement in statements:
            if (key := json.dumps(statement)) not in self._subsets:
                passes = functools.partial(arguments.passes, statement, may_use=self._may_use)
                self._subsets[key] = 0 if statement is None else self.where(passes)
            subset &= self._subsets[key]
        return subset

    def example(self, subset):
        return self.calls[(subset & -subset).bit_length() - 1] if subset else None

    def _may_use(self, access, path):
        return (
            self._has_paths
            and any(arguments.matcher(p)(path) for p in SCOPE[access])
            and ".." not in path
        )


calls_of = functools.cache(Calls)


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.kind = KINDS[seed % len(KINDS)]
        self.has_paths = self.chance(0.8)
        self.calls = calls_of(self.kind, self.has_paths)

    def chance(self, probability):
        return self.random() < probability

    def some(self, values, least=1, most=2):
        return self.sample(values, self.randint(least, most))

    def keys_of_kind(self, kind):
        if kind in ENTRIES:
            return {kind: self.some(ENTRIES[kind], 1, 4)}
        least, most = sorted(self.choices([-5, 0, 5, 10], k=2))
        ranges = [{"min": least}, {"max": abs(most)}, {"min": least, "max": most}]
        field = self.choice([*ranges, ranges[1] | {"optional": True}, "any"])
        return {
            "number": self.choice(ranges),
            "max_length": {"max_length": self.choice([0, 2, 3, 20][: 3 + (self.kind == "mixed")])},
            "path": {"path": self.choice(["read", "write"])},
            "fields": {"fields": {"k": field} | self.choice([{}, {"*": "any"}])},
        }[kind]

    def rule(self):
        if self.chance(0.12):
            return self.choice(["any", "any", "absent"])
        scalars = [value for value in VALUES[self.kind] if not isinstance(value, dict)]
        kinds = self.some(KINDS[:-1]) if self.kind == "mixed" else [self.kind]
        rule = {key: each for kind in kinds for key, each in self.keys_of_kind(kind).items()}
        if self.kind not in ("fields", "path") and self.chance(0.2):
            rule = {"one_of": self.some(scalars, 1, 5)} | self.choice([{}, {}, rule])
        elif self.chance(0.1):
            rule["all_of"] = [self.keys_of_kind(kinds[0])]
        return rule | ({"optional": True} if self.chance(0.3) else {})

    def statement(self):
        y = self.choice(["any", "any", {"one_of": [1, 2], "optional": True}, {"one_of": [1]}])
        chances = {"x": (self.rule(), 0.9), "y": (y, 0.5), "*": ("any", 0.7)}
        return {name: rule for name, (rule, chance) in chances.items() if self.chance(chance)}

    def budget(self, spans):
        size = self.choice([1, 5])
        budget = self.choice([{"calls": size}, {"sum": "amount", "max": size + 0.1}])
        budget |= {"tool": self.choice(PATTERNS)} if self.chance(0.8) else {}
        return budget | ({"per": per} if (per := self.choice(spans)) else {})

    def confirm_rule(self):
        rule = {"tool": self.choice(PATTERNS)}
        unless = self.rule()
        return rule if unless == "any" or self.chance(0.3) else rule | {"unless": {"x": unless}}

    def restrictions(self, most=2, spans=(60, 3600)):
        return {
            "arguments": {each: self.statement() for each in self.some(PATTERNS, 0, most)},
            "budgets": [self.budget(spans) for _ in range(self.randint(0, 1))],
            "confirm": [self.confirm_rule() for _ in range(self.randint(0, 1))],
        }

    def request(self, name, skills=()):
        def tier():
            tools = self.some([*OFFERED, "bash:git", "*", "*", "p*"], 1, 3)
            scope = {"scope": SCOPE} if self.has_paths else {}
            return {
                "require": {"tools": self.some(OFFERED, 0, 2)},
                "want": {"tools": tools, "skills": list(skills)} | scope,
            }

        fallback = [tier() for _ in range(self.randint(0, 2))]
        stated = self.restrictions(3, (60, None))
        return {"agent": name, "fallback": fallback} | tier() | stated

    def descriptor(self, name, most=2):
        offer = {"agent": name, "tools": OFFERED, "skills": ["review"], "scope": SCOPE}
        return offer | self.restrictions(most)

    def policy(self, most=2):
        everything = {"tools": ["*"], "scope": SCOPE}
        base = {
            "name": "base",
            "allow": everything | {"skills": ["*"]},
            "skill_tools": {"review": everything},
            "deny": {"tools": self.some(["payroll"], 0, 1)},
        }
        matches = [{}, {}, {"requester": "planner"}, {"provider": "coder"}, {"requester": "other"}]
        rules = [
            {"name": f"rule-{n}", "match": self.choice(matches)} | self.restrictions(most)
            for n in range(self.randint(0, 2))
        ]
        return {"rules": [base, *rules]}
