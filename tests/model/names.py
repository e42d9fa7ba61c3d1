"""How names, tools, versions and durations compare."""

import functools
import re


def name_matches(pattern, name):
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name) is not None


def tool_covers(pattern, tool):
    pattern_name, _, pattern_qualifier = pattern.partition(":")
    name, _, qualifier = tool.partition(":")
    if not name_matches(pattern_name, name):
        return False
    return not pattern_qualifier or (bool(qualifier) and name_matches(pattern_qualifier, qualifier))


def covers(kind, pattern, name):
    return tool_covers(pattern, name) if kind == "tools" else name_matches(pattern, name)


def denies(kind, pattern, name):
    # A plain tool would cover whichever of its qualifiers is denied.
    return covers(kind, pattern, name) or (kind == "tools" and pattern.partition(":")[0] == name)


@functools.cache
def version_key(version):
    release, _, candidate = version.partition("-rc")
    numbers = [int(number) for number in re.split(r"[.-]", release)]
    return (*numbers, *[0] * (4 - len(numbers)), int(candidate) if candidate else float("inf"))


def seconds(duration):
    if isinstance(duration, int):
        return duration
    return int(duration[:-1]) * {"s": 1, "m": 60, "h": 3600}[duration[-1]]
