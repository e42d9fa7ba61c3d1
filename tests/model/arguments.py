"""Whether one call meets one statement, rule by rule. Nothing here intersects or compares rules.

The parsers are good only for plain spellings. `hostile/test_fuzzed_values.py` has the others.
"""

import math
import posixpath
import re
import shlex
from urllib.parse import urlsplit

from tests.model.paths import matcher

PORTS = {"http": 80, "https": 443}


def is_number(value):
    return type(value) in (int, float) and math.isfinite(value)


def is_like(pattern, text):
    return bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), text, re.DOTALL))


def is_same(one, other):
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def is_address(entry, text):
    if not re.fullmatch(r"[\w.]+@[\w.]+", text):
        return False
    (user, domain), (entry_user, entry_domain) = text.split("@"), entry.split("@")
    return entry_user in ("*", user) and entry_domain.lower() == domain.lower()


def is_url(entry, text):
    if not re.fullmatch(r"\w+://[\w.]+(:\d+)?([/?][\w./?=]*)?", text):
        return False
    url, allowed = urlsplit(text), urlsplit(entry)
    host = re.escape(allowed.hostname).replace(r"\*\.", r"(\w+\.)+")
    return (
        url.scheme == allowed.scheme
        and bool(re.fullmatch(host, url.hostname))
        and (url.port or PORTS[url.scheme]) == (allowed.port or PORTS[url.scheme])
        and matcher(allowed.path or "/")(posixpath.normpath(url.path or "/"))
    )


def is_command(entry, text):
    if re.search(r"[;&|<>$`()\n]|^\w+=|^$|^\S*[?*]", text):
        return False
    words, allowed = shlex.split(text), shlex.split(entry)
    if allowed[-1] == "*":
        return words[: len(allowed) - 1] == allowed[:-1]
    return words == allowed


TEXT_RULES = {"like": is_like, "email": is_address, "url": is_url, "command": is_command}


def value_passes(rule, value, may_use):
    def holds(key, stated):
        if key in TEXT_RULES:
            return isinstance(value, str) and any(TEXT_RULES[key](each, value) for each in stated)
        return {
            "optional": lambda: True,
            "one_of": lambda: any(is_same(value, each) for each in stated),
            "min": lambda: is_number(value) and value >= stated,
            "max": lambda: is_number(value) and rule.get("min", 0) <= value <= stated,
            "max_length": lambda: isinstance(value, str) and len(value) <= stated,
            "path": lambda: isinstance(value, str) and may_use(stated, value),
            "fields": lambda: isinstance(value, dict) and passes(stated, value, may_use),
            "all_of": lambda: all(value_passes(each, value, may_use) for each in stated),
        }[key]()

    return all(holds(key, stated) for key, stated in rule.items())


def argument_passes(rule, value, may_use):
    if rule == "any":
        return True
    if value is None or value == []:
        return rule == "absent" or rule.get("optional", False)
    values = value if isinstance(value, list) else [value]
    return rule != "absent" and all(value_passes(rule, each, may_use) for each in values)


def passes(statement, arguments, may_use):
    """`may_use` tells whether the grant's scope gives an access to a path."""
    if arguments is None or ("*" not in statement and arguments.keys() - statement.keys()):
        return False
    return all(
        argument_passes(rule, arguments.get(name), may_use) for name, rule in statement.items()
    )


def applies(pattern, tool):
    return is_like(pattern, tool.partition(":")[0]) or (":" in pattern and is_like(pattern, tool))


def statements_on(tool, documents):
    stated = (entry for each in documents for entry in each.get("arguments", {}).items())
    return [statement for pattern, statement in stated if applies(pattern, tool)]


def budgets_on(tool, documents):
    """Each as its pattern, what it sums, its span and its most."""
    budgets = [
        (each.get("tool", "*"), each.get("sum"), each.get("per"), each.get("calls") or each["max"])
        for document in documents
        for each in document.get("budgets", [])
    ]
    return [budget for budget in budgets if applies(budget[0], tool)]


def keeps_within(held, stated):
    """Whether each stated budget is held, on the same meter and with no higher a most."""
    return all(any(ours[:3] == its[:3] and ours[3] <= its[3] for ours in held) for its in stated)


def exemptions_on(tool, documents):
    """For each `confirm` rule, the statement that a call must pass to go unconfirmed, or None."""
    stated = (rule for each in documents for rule in each.get("confirm", []))
    unless = (rule.get("unless") for rule in stated if applies(rule["tool"], tool))
    return [statement and statement | {"*": "any"} for statement in unless]
