"""Seeded negotiations over paths alone, in the full pattern language over two letters."""

import functools
import random
import re

from tests.model.paths import expand_braces, is_normalised

PATTERN_COUNT = 300


def piece(rng, letters):
    one, other = rng.sample(letters, 2)
    low, high = sorted(letters)
    classes = [f"[{one}]", f"[{one}{other}]", f"[!{one}]", f"[!{one}{other}]"]
    # Between other pairs lie characters that the universe does not have.
    if ord(high) == ord(low) + 1:
        classes += [f"[{low}-{high}]", f"[!{low}-{high}]"]
    braces = [f"{{{one},{other}}}", f"{{{one},*}}", f"{{,{one}}}", f"{{?,{{{one}/,*}}{other}}}"]
    return rng.choice([one, one, "*", "*", "?", "**", rng.choice(classes), rng.choice(braces)])


def segment(rng, letters):
    if rng.random() < 0.3:
        return "**"
    return "".join(piece(rng, letters) for _ in range(rng.choice([1, 1, 2, 2, 3])))


def is_short(plain):
    """Say whether a path of at most four characters matches. Long patterns rarely overlap."""
    parts = re.sub(r"\[.*?\]", "?", plain).strip("/").split("/")
    needed = [part.replace("*", "") or "?" for part in parts if not re.fullmatch(r"\*{2,}", part)]
    return len("/" + "/".join(needed)) <= 4


@functools.cache
def patterns(letters, seed=0):
    rng = random.Random(seed)
    found = ["/", "/**", "/*", "/*/*/**"]
    while len(found) < PATTERN_COUNT:
        segments = [segment(rng, letters) for _ in range(rng.randint(1, 3))]
        pattern = "/" + "/".join(segments) + rng.choice(["", "", "", "/"])
        if pattern not in found and all(
            is_normalised(plain[1:].removesuffix("/")) and is_short(plain)
            for plain in expand_braces(pattern)
        ):
            found.append(pattern)
    return found


def scope_scenario(seed, pool):
    """Return a request that only wishes to read, a descriptor and a policy."""
    rng = random.Random(seed)

    def some(least, most):
        return rng.sample(pool, rng.randint(least, most))

    def forbids():
        return some(1, 1) if rng.random() < 0.2 else []

    request = {"agent": "planner", "want": {"scope": {"read": some(1, 3)}}, "forbid": forbids()}
    descriptor = {"agent": "coder", "scope": {"read": some(1, 6), "forbid": forbids()}}
    rule = {"name": "paths", "allow": {"scope": {"read": some(1, 6)}}, "deny": {"scope": forbids()}}
    return request, descriptor, rng.choice([{"rules": [rule]}, {"rules": [rule]}, None])
