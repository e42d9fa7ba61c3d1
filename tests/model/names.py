"""How names, tools, versions and durations compare."""

import functools
import re


def name_matches(pattern, name):
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name) is not None


def plain(kind, name, pinned=()):
    """Return the name that this is a qualified form of, or else itself."""
    stem = name.partition(":")[0]
    if kind == "tools":
        return name if name in pinned else stem
    return stem if kind == "features" and stem in ("prompts", "resources") else name


def covers(kind, pattern, name, pinned=()):
    stem = plain(kind, name, pinned)
    if name_matches(pattern, stem):
        return True
    return (kind != "tools" or ":" in pattern) and name_matches(pattern, name)


def denies(kind, pattern, name, pinned=()):
    # A plain name would cover whichever of its qualifiers is denied.
    if kind == "tools":
        is_plain = ":" in pattern and ":" not in name
        is_about_a_form = is_plain and name_matches(pattern.partition(":")[0], name)
    else:
        # Some form matches if one does that is spelled with an end of the pattern's own.
        forms = (f"{name}:{pattern[start:]}" for start in range(len(pattern)))
        has_forms = kind == "features" and name in ("prompts", "resources")
        is_about_a_form = has_forms and any(name_matches(pattern, form) for form in forms)
    return covers(kind, pattern, name, pinned) or covers(kind, pattern, name) or is_about_a_form


def is_offered(kind, name, descriptor):
    pinned = descriptor.get("tool_digests", {})
    return not {name, plain(kind, name, pinned)}.isdisjoint(descriptor.get(kind, []))


@functools.cache
def version_key(version):
    release, _, candidate = version.partition("-rc")
    numbers = [int(number) for number in re.split(r"[.-]", release)]
    return (*numbers, *[0] * (4 - len(numbers)), int(candidate) if candidate else float("inf"))


def seconds(duration):
    if isinstance(duration, int):
        return duration
    return int(duration[:-1]) * {"s": 1, "m": 60, "h": 3600}[duration[-1]]
