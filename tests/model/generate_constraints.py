"""Seeded negotiations in which the constraints are the only obstacle, and a hard one."""

import random

from tests.model.choice import PROTOCOL, constraint_holds

KEYS = ["auth", "compression", "encoding", "transport"]
VALUES = ["x", "y", "none"]
FEATURES = ["batching", "roots", "sampling", "streaming"]
VERSIONS = ["1.0", "1.9", "1.10"]
TERMS = [
    *(f"option:{key}={value}" for key in KEYS for value in VALUES),
    *(f"feature:{name}" for name in FEATURES),
    *(f"protocol:api>={version}" for version in VERSIONS[1:]),
    "protocol:api==1.9",
]


def tangled_scenario(seed, solvable=False):
    """Return a request, a descriptor and a policy.

    If `solvable`, an assignment is drawn first and only constraints that it meets are kept.
    """
    rng = random.Random(seed)
    features = rng.sample(FEATURES, len(FEATURES))
    required = features[: rng.randint(0, 1)]
    constraints = [constraint(rng) for _ in range(rng.randint(20, 60))]
    if solvable:
        planted = {
            PROTOCOL: ("api", rng.choice(VERSIONS)),
            **{("option", key): rng.choice(VALUES) for key in KEYS},
            **{("feature", name): name in required or rng.random() < 0.5 for name in FEATURES},
        }
        constraints = [each for each in constraints if constraint_holds(each, planted)]
    request = side(rng, "planner", constraints[0::3]) | {
        "require": {"features": required},
        "want": {"features": features[len(required) :]},
        "strategy": rng.choice(["requester", "provider", "balanced"]),
    }
    descriptor = side(rng, "coder", constraints[1::3]) | {"features": list(FEATURES)}
    rule = {
        "name": "tangle",
        "allow": {"features": ["*"]},
        "prefer": {key: rng.sample(VALUES, 1) for key in rng.sample(KEYS, rng.randint(0, 2))},
        "constraints": constraints[2::3],
    }
    return request, descriptor, {"rules": [rule]}


def hidden_conflict_scenario(seed):
    """Return a negotiation over two-valued options that can be agreed.

    Each conflict is stated once for each value of an unrelated option. It holds just the same, but
    no single constraint rules a value out, so it shows only after the value has been chosen.
    """
    rng = random.Random(seed)
    options = {f"key{number}": rng.sample(VALUES, 2) for number in range(6)}
    planted = {("option", key): rng.choice(values) for key, values in options.items()}
    constraints = []
    while len(constraints) < 16:
        unrelated, *keys = rng.sample(list(options), rng.choice([2, 3, 3]))
        terms = [f"option:{key}={rng.choice(options[key])}" for key in keys]
        if constraint_holds({"conflict": terms}, planted):
            halves = [f"option:{unrelated}={value}" for value in options[unrelated]]
            constraints += [{"conflict": [*terms, half]} for half in halves]
    request = side(rng, "planner", constraints[0::2]) | {"options": options}
    return request, side(rng, "coder", constraints[1::2]) | {"options": options}, None


def side(rng, agent, constraints):
    return {
        "agent": agent,
        "protocols": [{"name": "api", "versions": rng.sample(VERSIONS, len(VERSIONS))}],
        "options": {key: rng.sample(VALUES, len(VALUES)) for key in KEYS},
        "constraints": constraints,
    }


def constraint(rng):
    first, second, third = rng.sample(TERMS, 3)
    return rng.choice(
        [
            {"if": first, "needs": [second]},
            {"if": first, "conflict": [second, third]},
            {"conflict": [first, second]},
            {"conflict": [first, second, third]},
        ]
    )
