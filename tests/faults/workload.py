"""The documents of the load. A request's `ttl` marks it, and so finds it again in the audit."""

from capneg._client.replica import describe, read_functions
from tests.faults import replica

TOOLS = ("read_file", "write_file", "search", "bash", "deploy")
POLICY = {
    "rules": [
        {
            "name": "work",
            "allow": {"tools": ["*_file", "search", "bash"], "scope": {"read": ["/project/**"]}},
            "max_delegation_depth": 2,
            "max_ttl": "15m",
        },
        {"name": "juniors", "match": {"requester": "junior*"}, "deny": {"tools": ["write_file"]}},
        {"name": "baseline", "deny": {"tools": ["bash"], "scope": ["/**/.env"]}},
    ]
}
_ASKED = (
    {"require": {"tools": ["read_file"]}},
    {"require": {"tools": ["read_file"]}, "want": {"tools": ["write_file", "search"]}},
    {"require": {"tools": ["read_file"]}, "want": {"tools": ["bash", "deploy", "search"]}},
    {"require": {"tools": ["bash"]}, "fallback": [{"require": {"tools": ["read_file"]}}]},
    {"require": {"tools": ["deploy"]}},
)
_LONGER_THAN_ALLOWED = 1000
LEASE_TTL = _LONGER_THAN_ALLOWED - 1
BRIEF_TTL = 4
"""Of the lease that calls are made under, so that it is renewed while they run."""
BUDGET = 4
MOST_AMOUNT = 100
_BUDGETED = {
    "require": {"tools": ["read_file", "write_file", "search"]},
    "arguments": {"write_file": {"serial": "any", "amount": {"max": MOST_AMOUNT}}},
    "budgets": [{"tool": "write_file", "calls": BUDGET}],
}


def descriptor(provider):
    """What the replicas advertise."""
    return describe(read_functions(replica.functions("", None)), provider, replica.TERMS)


def repeated(rng, agent):
    return {"agent": agent, "ttl": _LONGER_THAN_ALLOWED + (n := rng.randrange(len(_ASKED)))} | (
        _ASKED[n]
    )


def distinct(rng, agent, serial):
    asked = rng.choice(_ASKED)
    want = asked.get("want", {}) | {"scope": {"read": [f"/project/{serial}/**"]}}
    return _marked(agent, serial) | asked | {"want": want}


def plain(agent, serial):
    return _marked(agent, serial) | _ASKED[0]


def leased(agent):
    return {"agent": agent, "ttl": LEASE_TTL} | _ASKED[0]


def brief(agent):
    return {"agent": agent, "ttl": BRIEF_TTL} | _BUDGETED


def budgeted(agent, serial):
    return _marked(agent, serial) | _BUDGETED


def barring(agent):
    """The policy, with nothing left for that agent."""
    rule = {"name": "barred", "match": {"requester": agent}, "deny": {"tools": ["*"]}}
    return {"rules": [*POLICY["rules"], rule]}


def passed_on(rng, agent, serial):
    return _marked(agent, serial) | rng.choice(_ASKED[:3])


def _marked(agent, serial):
    return {"agent": agent, "ttl": 2 * _LONGER_THAN_ALLOWED + serial}
