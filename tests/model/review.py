"""Whether an agreement that was made earlier goes beyond a descriptor and a policy."""

import functools

from tests.model.choice import PROTOCOL, accepts, constraint_holds
from tests.model.decision import ACCESSES
from tests.model.generate import PATHS, SEGMENTS
from tests.model.names import is_offered, seconds
from tests.model.paths import Universe, matcher
from tests.model.policy import Rules

CASED = Universe.of_segments([*SEGMENTS, "P", "Q", "SRC", ".ENV", "A.PY"], depth=3)
ALL_PATHS = Universe([*PATHS.paths, *(path for path in CASED.paths if path != path.lower())])


@functools.cache
def forbidden(pattern):
    bits = map(matcher(pattern, beneath=True, any_case=True), reversed(ALL_PATHS.paths))
    return int("".join(["01"[bit] for bit in bits]), 2)


def usable(scope):
    """Return the paths that a check lets through, to which a forbid applies in any letter case."""
    paths = ALL_PATHS.granted(scope | {"except": []})
    for pattern in scope["except"]:
        paths &= ~forbidden(pattern)
    return paths


def names_beyond(agreed, descriptor, rules):
    for kind in ("tools", "skills", "features"):
        for name in agreed[kind]:
            if not (is_offered(kind, name, descriptor) and rules.permits(kind, name)):
                yield kind, name


def paths_beyond(agreed, descriptor, rules, reach=usable):
    offer = descriptor.get("scope", {})
    for access in ACCESSES:
        bounds = {
            "within": [offer.get(access, []), rules.pooled("allow", "scope", access)],
            "except": offer.get("forbid", []) + rules.denied_paths(access),
        }
        if path := ALL_PATHS.example(reach(agreed["scope"][access]) & ~usable(bounds)):
            yield "path", f"{access} {path}"


def protocol_beyond(agreed, descriptor, rules):
    offered = {entry["name"]: entry for entry in descriptor.get("protocols", [])}
    if agreed["protocol"] is None:
        if offered:
            yield "protocol", None
        return
    name, version = agreed["protocol"]["name"], agreed["protocol"]["version"]
    floors = [{"min": floor} for floor in rules.stated("min_versions", name)]
    if name not in offered or not all(accepts(e, version) for e in [offered[name], *floors]):
        yield "protocol", name


def options_beyond(agreed, descriptor, rules):
    offered = descriptor.get("options", {})
    for key in sorted({*agreed["options"], *offered, *rules.pooled("deny", "options")}):
        value = agreed["options"].get(key, "none")
        if value not in offered.get(key, ["none"]) or not rules.permits_value(key, value):
            yield "option", key


def constraints_broken(agreed, descriptor, rules):
    protocol = agreed["protocol"]
    assignment = {
        PROTOCOL: protocol and (protocol["name"], protocol["version"]),
        **{("option", key): value for key, value in agreed["options"].items()},
        **{("feature", name): True for name in agreed["features"]},
    }
    for constraint in descriptor.get("constraints", []) + rules.pooled("constraints"):
        if not constraint_holds(constraint, assignment):
            yield "constraint", constraint


def limits_beyond(agreed, descriptor, rules):
    for limits in (descriptor.get("limits", {}), *rules.stated("limits")):
        for key, most in limits.items():
            if agreed["limits"].get(key, float("inf")) > most:
                yield "limit", key


def beyond(agreed, seconds_left, holder, descriptor, policy):
    """Return each pair of a kind and an item for which the agreement is too broad."""
    rules = Rules({"agent": holder}, descriptor, policy)
    found = [] if rules.stated("allow") else [("pair", holder)]
    lifetimes = [descriptor.get("ttl", "1h"), *rules.stated("max_ttl")]
    if seconds_left > min(map(seconds, lifetimes)):
        found.append(("lifetime", seconds_left))
    for check in (
        names_beyond,
        paths_beyond,
        protocol_beyond,
        options_beyond,
        constraints_broken,
        limits_beyond,
    ):
        found += check(agreed, descriptor, rules)
    return found
