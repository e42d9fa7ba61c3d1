"""The documents that the benchmark negotiates, drawn from a seed.

A seed fixes one deployment's tools, paths, options and policy, and every request of every agent.
Requesters are named `planner*` and providers `coder*`. No rule changes a default limit.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, Final

from capneg import decide
from capneg_schemas.encoding import digest

Document = dict[str, Any]

REQUESTS_EACH: Final = 4
"""How many requests an agent repeats."""

_VERBS: Final = ("read", "write", "list", "search", "create", "update", "get", "send", "run")
_NOUNS: Final = (
    *("file", "issue", "branch", "message", "invoice", "ticket", "secret", "token", "page"),
    *("query", "report", "customer", "order", "event", "build", "note", "password_reset"),
)
_ROOTS: Final = ("/project", "/srv/app", "/home/dev/work", "/data/shared", "/var/lib/reports")
_FOLDERS: Final = ("src", "docs", "tests", "lib", "api", "config", "auth/tokens", "web/static")
_ENDS: Final = ("**", "**", "**", "*.py", "**/*.md", "index.json")
_PRIVATE: Final = ("secrets/**", ".git", "credentials", "keys/*.pem", "**/id_rsa", ".aws/**")
_OPTIONS: Final = {"encoding": ["json", "msgpack", "cbor"], "compression": ["zstd", "gzip", "none"]}
_FEATURES: Final = ["streaming", "batching", "progress"]
_ARGUMENT_RULES: Final[tuple[Document, ...]] = (
    {"url": {"url": ["https://docs.acme.example/**", "https://*.acme.example/api/**"]}},
    {"to": {"email": ["*@acme.example"]}, "body": {"max_length": 2000}},
    {"amount": {"max": 500}, "currency": {"one_of": ["USD", "EUR"]}},
    {"command": {"command": ["npm test", "pytest *"]}},
    {"name": {"like": ["draft-*"]}, "force": "absent"},
)
_OUTCOMES: Final = {"agreed": 6, "partial": 3, "rejected": 1}


@dataclass(frozen=True)
class Workload:
    seed: int
    tool_count: int = 10
    pattern_count: int = 3
    rule_count: int = 20
    most_unasked: int = 3
    """How many of the tools a request may leave out."""

    @cached_property
    def tools(self) -> list[str]:
        names = [f"{verb}_{noun}" for verb in _VERBS for noun in _NOUNS]
        return self._random("tools").sample(names, self.tool_count)

    @property
    def plain_tools(self) -> list[str]:
        """Those that no argument rule names."""
        return self.tools[3:]

    @cached_property
    def roots(self) -> list[str]:
        roots = itertools.cycle(self._random("roots").sample(_ROOTS, len(_ROOTS)))
        suffixes = (f"-{n}" if n >= len(_ROOTS) else "" for n in range(self.pattern_count))
        return [next(roots) + suffix for suffix in suffixes]

    @cached_property
    def policy(self) -> Document:
        """Two rules, and about a fifth of the rest, match a planner that asks a coder."""
        draw = self._random("policy")
        verbs = sorted({f"{tool.partition('_')[0]}_*" for tool in self.tools})
        rules = [
            {
                "name": "planners",
                "match": {"requester": "planner*", "provider": "coder*"},
                "allow": {"tools": verbs, "features": _FEATURES, "scope": self._scope()},
                "arguments": _arguments(draw, self.tools[0]),
            },
            {
                "name": "baseline",
                "deny": {"tools": ["bash:rm", "delete_*"], "scope": ["/**/.env"]},
                "min_versions": {"mcp": "2025-06-18"},
                "prefer": {"encoding": draw.sample(_OPTIONS["encoding"], 2)},
                "limits": {"max_payload_bytes": 1 << draw.randint(16, 20)},
                "max_ttl": "1h",
            },
        ]
        for number in range(len(rules), self.rule_count):
            team = f"{draw.choice(_NOUNS)}-{number}"
            rule = {
                "name": f"team-{team}",
                "match": {"requester": "planner*" if number % 5 == 0 else f"{team}-*"},
                "allow": {"tools": [f"{team}_*"], "scope": {"read": [f"/teams/{team}/**"]}},
                "deny": {"scope": [f"/teams/{team}/{draw.choice(_PRIVATE)}"]},
            }
            rules.append(rule)
        return {"rules": rules}

    def descriptor(self, agent: str, offered: int = 0) -> Document:
        """Every tool is pinned. `offered` adds tools that nobody asks for, up to that many."""
        draw = self._random("descriptor")
        tools = self.tools + [f"{_VERBS[n % 9]}_item_{n}" for n in range(self.tool_count, offered)]
        forbids = [f"{self.roots[0]}/secrets/**", self._private(draw)]
        return {
            "agent": agent,
            "version": f"1.{draw.randrange(20)}.0",
            "protocols": [{"name": "mcp", "versions": ["2025-06-18", "2025-11-25"]}],
            "options": {key: draw.sample(values, 3) for key, values in _OPTIONS.items()},
            "features": _FEATURES,
            "limits": {"context_window_tokens": draw.choice((128_000, 200_000))},
            "constraints": [
                {"if": "feature:streaming", "needs": ["protocol:mcp>=2025-06-18"]},
                {"conflict": ["feature:batching", "option:compression=zstd"]},
            ],
            "tools": tools,
            "tool_digests": {tool: digest(f"{self.seed} {tool}".encode()) for tool in tools},
            "arguments": _arguments(draw, self.tools[1]),
            "scope": self._scope() | {"forbid": forbids},
        }

    def request(self, agent: str, number: int = 0) -> Document:
        """No two agents or numbers have the same one.

        Six in ten ask for what can be had, three wish for more, and one requires more.
        """
        draw = self._random(f"{agent} {number}")
        tools = draw.sample(self.tools, self.tool_count - draw.randint(0, self.most_unasked))
        split = draw.randint(1, len(tools) - 1)
        own = f"{self.roots[0]}/{draw.choice(_FOLDERS)}/{agent}-{number}/**"
        paths = [f"{root}/{draw.choice(_FOLDERS)}/{draw.choice(_ENDS)}" for root in self.roots[1:]]
        require: Document = {"tools": tools[:split], "scope": {"read": [own]}}
        want: Document = {"tools": tools[split:], "scope": {"read": paths}}
        want["features"] = draw.sample(_FEATURES, draw.randint(0, 2))
        if draw.random() < 0.5:
            want["scope"]["write"] = [own]
        (aim,) = draw.choices([*_OUTCOMES], [*_OUTCOMES.values()])
        if aim != "agreed":
            tier = want if aim == "partial" else require
            if draw.random() < 0.5:
                tier["tools"].append(f"delete_{draw.choice(_NOUNS)}")
            else:
                tier["scope"]["read"].append(f"/etc/{draw.choice(_FOLDERS)}/**")
        return {
            "agent": agent,
            "protocols": [{"name": "mcp", "min": "2025-03-26"}],
            "options": {key: draw.sample(values, 2) for key, values in _OPTIONS.items()},
            "require": require,
            "want": want,
            "forbid": [self._private(draw) for _ in range(draw.randint(0, 2))],
            "arguments": _arguments(draw, self.tools[2]) if draw.random() < 0.5 else {},
        }

    def whole_request(self, agent: str) -> Document:
        """For all the tools, and to read all the roots. It is granted, less the forbids."""
        terms = {"tools": self.tools, "scope": {"read": self._scope()["read"]}}
        spoken = {"protocols": [{"name": "mcp"}], "options": _OPTIONS}
        return {"agent": agent, **spoken, "require": terms}

    def outcome(self, request: Document) -> str:
        """What the broker must answer, whichever provider is asked."""
        return decide(request, self._offer, self.policy).outcome

    @cached_property
    def _offer(self) -> Document:
        return self.descriptor("coder")

    def _random(self, purpose: str) -> Random:
        return Random(f"{self.seed} {purpose}")

    def _scope(self) -> Document:
        return {"read": [f"{root}/**" for root in self.roots], "write": [f"{self.roots[0]}/**"]}

    def _private(self, draw: Random) -> str:
        return f"{draw.choice(self.roots)}/{draw.choice(_PRIVATE)}"


def _arguments(draw: Random, tool: str) -> Document:
    return {tool: draw.choice(_ARGUMENT_RULES) | {"*": "any"}}


def agent_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}-{number}" for number in range(count)]
