"""The documents that the benchmark negotiates: 10 tools, 3 scopes and 20 policy rules."""

from typing import Any, Final

TOOLS: Final = 10
SCOPES: Final = 3
RULES: Final = 20

Document = dict[str, Any]


def descriptor(agent: str, *, tools: int = TOOLS, scopes: int = SCOPES) -> Document:
    return {
        "agent": agent,
        "version": "1.0",
        "protocols": [{"name": "mcp", "versions": ["2025-06-18", "2025-11-25"]}],
        "tools": _tools(tools),
        "scope": {"read": _trees(scopes)},
    }


def request(
    agent: str, serial: int | None = None, *, tools: int = TOOLS, scopes: int = SCOPES
) -> Document:
    """With a `serial`, one of its patterns is in no other request."""
    names, patterns = _tools(tools), _trees(scopes)
    if serial is not None:
        patterns[0] = f"/work/area-0/job-{serial}/**"
    return {
        "agent": agent,
        "protocols": [{"name": "mcp", "min": "2025-03-26"}],
        "require": {"tools": names[: tools // 2], "scope": {"read": patterns[:1]}},
        "want": {"tools": names[tools // 2 :], "scope": {"read": patterns[1:]}},
    }


def policy(*, rules: int = RULES) -> Document:
    """Two rules, and a fifth of the rest, match a `planner*` that asks a `coder*`."""
    general = [
        {
            "name": "planners",
            "match": {"requester": "planner*", "provider": "coder*"},
            "allow": {"tools": ["tool_*"], "scope": {"read": ["/work/**"]}},
        },
        {
            "name": "baseline",
            "deny": {"tools": ["bash:rm"], "scope": ["/**/.env"]},
            "min_versions": {"mcp": "2025-06-18"},
            "max_ttl": "15m",
            "rate_limit": {"per_second": 100_000},
            "provider_rate_limit": {"per_second": 100_000},
        },
    ]
    teams = [
        {
            "name": f"team-{number}",
            "match": {"requester": "planner*" if number % 5 == 0 else f"team-{number}-*"},
            "allow": {"tools": [f"team_{number}_*"], "scope": {"read": [f"/teams/{number}/**"]}},
        }
        for number in range(len(general) + 1, rules + 1)
    ]
    return {"rules": general + teams}


def _tools(count: int) -> list[str]:
    return [f"tool_{number}" for number in range(count)]


def _trees(count: int) -> list[str]:
    return [f"/work/area-{number}/**" for number in range(count)]


def agent_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}-{number}" for number in range(count)]
