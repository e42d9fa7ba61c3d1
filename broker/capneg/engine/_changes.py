"""The edits that would meet an item: choosing among them, trying them out, and putting them in
words. Until it is reported, a change holds a typed value and addresses the tier's own request."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final, TypeVar, get_args

import msgspec
from msgspec.structs import replace

from capneg.engine._pool import composed, name_set
from capneg.engine._rules import Rules
from capneg_schemas.budget import Budget
from capneg_schemas.canonical import encode
from capneg_schemas.decision import Change, Who

EVERYONE: Final[tuple[Who, ...]] = get_args(Who)
"""From the party that gives way most easily."""

_STEPS_PER_CHANGE: Final = 32

T = TypeVar("T")


def parties(named: Iterable[Who | None]) -> tuple[Who, ...]:
    found = set(named)
    return tuple(who for who in EVERYONE if who in found)


def smallest(alternatives: Iterable[Sequence[Change]]) -> tuple[Change, ...]:
    """The fewest edits; among those, the ones that spare the policy and then the provider."""

    def size(changes: Sequence[Change]) -> tuple[int, list[int]]:
        return len(changes), sorted((EVERYONE.index(c.who) for c in changes), reverse=True)

    return tuple(min(alternatives, key=size, default=()))


def lifted_denials(
    rules: Rules, kind: str, name: str, budget: Budget, key: str = ""
) -> Iterator[Change]:
    """The removal of each pattern that denies a name, or a value of the option `key`."""
    for rule in rules.matching:
        patterns = rule.deny.options.get(key, ()) if key else getattr(rule.deny, f"{kind}s")
        path = ("deny", "options", key) if key else ("deny", f"{kind}s")
        budget.spend(1)
        for pattern in dict.fromkeys(patterns):
            budget.spend(1 + pattern.count("*"))
            if name_set(kind, [composed(pattern)]).touches(composed(name)):
                yield Change("policy", "remove", path, pattern, rule.name)


def edited(document: T, changes: Iterable[Change]) -> T:
    for change in changes:
        document = _edited(document, change.path, change)
    return document


def _edited(node: Any, path: Sequence[Any], change: Change) -> Any:
    if not path:
        if change.action == "remove":
            return tuple(value for value in node if value != change.value)
        return (*node, change.value) if change.action == "add" else change.value
    key, *rest = path
    if isinstance(node, dict):
        return node | {key: _edited(node.get(key, ()), rest, change)}
    return replace(node, **{key: _edited(getattr(node, key), rest, change)})


def as_data(change: Change, budget: Budget) -> Change:
    """The change as it comes back from the cache. The charge bounds what the audit stores."""
    value = encode(change.value)
    budget.spend(_STEPS_PER_CHANGE + (len(value) + len(encode([change.path, change.rule]))) // 2)
    return replace(change, value=msgspec.json.decode(value))


def spell(change: Change, provider: str) -> str:
    key = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in change.path)[1:]
    owner = {"requester": "the request", "provider": provider, "policy": "the policy"}[change.who]
    place = f"{key} of rule {change.rule!r}" if change.rule else f"{owner}'s {key}"
    value = change.value
    text = repr(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    match change.action:
        case "add":
            return f"add {text} to {place}"
        case "remove":
            return f"remove {text} from {place}"
        case _:
            return f"set {place} to {text}"
