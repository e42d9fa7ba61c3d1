"""Who states which restrictions on calls, and which of a grant's calls each one reaches."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Final, NamedTuple

from msgspec.structs import replace

from capneg.engine._rules import Rules, agreed_budget
from capneg_schemas.decision import AgreedBudget, Agreement, Who
from capneg_schemas.documents import (
    ConfirmRule,
    Descriptor,
    Request,
    Rule,
    Statement,
    applies_to,
    composed,
    matches,
)
from capneg_schemas.memo import per_document
from capneg_schemas.scopes import Budget

_SEPARATORS: Final = re.compile(r"[\s_.-]")
_WORD_BREAKS: Final = re.compile(r"[\s_.-]|(?<=[a-z0-9])(?=[A-Z])|(?=:)")
_COMPARED_LENGTHS: Final = range(6, 65)
"""Shorter names that differ in one character are seldom slips."""


class Stated(NamedTuple):
    """One statement, and whose it is. Nobody can edit one that is inherited."""

    who: Who
    pattern: str
    statement: Statement
    rule: str | None = None
    is_inherited: bool = False


class Reach:
    """The calls that a grant, and what is exchanged for it, can make."""

    def __init__(
        self, tools: Sequence[str], exact: Sequence[str], skills: Sequence[str], budget: Budget
    ) -> None:
        self._tools = tools
        self._exact = set(exact)
        self._is_exchangeable = bool(skills)
        self._budget = budget
        self._by_stem: dict[str, list[str]] = {}
        for tool in tools:
            self._by_stem.setdefault(_stem(tool), []).append(tool)

    def named_by(self, pattern: str) -> list[str]:
        tools = self._tools if "*" in pattern else self._by_stem.get(_stem(pattern), [])
        self._budget.spend(1 + len(tools) * (1 + pattern.count("*")) // 4)
        return [tool for tool in tools if applies_to(pattern, tool)]

    def forms(self, pattern: str) -> list[str]:
        """The qualified forms of granted tools that the pattern stands for, as patterns."""
        stem, colon, qualifier = pattern.partition(":")
        tools = self.named_by(stem.rstrip()) if colon else []
        return [f"{t}:{qualifier}" for t in tools if ":" not in t and t not in self._exact]

    def goes_further(self, pattern: str) -> bool:
        """Whether the pattern can match a call that is granted under no name of its own."""
        return self._is_exchangeable or bool(self.forms(pattern))

    def calls(self, pattern: str) -> list[str]:
        """Names and patterns that stand for all the calls that the pattern matches."""
        further = [pattern] if self._is_exchangeable else self.forms(pattern)
        return self.named_by(pattern) + further


def restricts(party: Request | Descriptor | Rule | Agreement) -> bool:
    return bool(party.arguments or party.budgets or party.confirm)


def _stem(tool: str) -> str:
    return (tool if tool.isascii() else composed(tool)).partition(":")[0].strip()


@per_document
def _offered_stems(offer: Descriptor) -> set[str]:
    return set(map(_stem, offer.tools))


def in_sight(
    offer: Descriptor, rules: Rules, tools: Sequence[str], exact: Sequence[str], budget: Budget
) -> Descriptor:
    """Less what it states about only those of its own tools that are not granted.

    A grant with a skill would keep that too, and so show the requester what policy withholds.
    """
    offered, granted = Reach(offer.tools, (), (), budget), Reach(tools, exact, (), budget)

    def is_kept(pattern: str) -> bool:
        if pattern == "*" or granted.calls(pattern):
            return True
        # A child is offered only its parent's tools, and inherits what is stated about others.
        return not (rules.parent or offered.calls(pattern))

    return replace(
        offer,
        arguments={key: each for key, each in offer.arguments.items() if is_kept(key)},
        budgets=tuple(each for each in offer.budgets if is_kept(each.tool)),
        confirm=tuple(each for each in offer.confirm if is_kept(each.tool)),
    )


def own_statements(request: Request) -> Iterator[Stated]:
    return (Stated("requester", *entry) for entry in request.arguments.items())


def others_statements(offer: Descriptor, rules: Rules) -> Iterator[Stated]:
    yield from (Stated("provider", *entry) for entry in offer.arguments.items())
    for rule in rules.pool.restricting:
        yield from (Stated("policy", *entry, rule.name) for entry in rule.arguments.items())
    for entry in rules.parent.arguments.items() if rules.parent else ():
        yield Stated("provider", *entry, is_inherited=True)


def others_budgets(offer: Descriptor, rules: Rules) -> Iterator[tuple[Who, AgreedBudget]]:
    for each in offer.budgets:
        yield "provider", agreed_budget(each, rules.requester, rules.provider)
    yield from (("policy", each) for each in rules.budgets)
    for inherited in rules.parent.budgets if rules.parent else ():
        yield "provider", inherited.for_child()


def others_confirm(offer: Descriptor, rules: Rules) -> Iterator[tuple[Who, ConfirmRule]]:
    inherited = rules.parent.confirm if rules.parent else ()
    yield from (("provider", each) for each in (*offer.confirm, *inherited))
    yield from (("policy", each) for rule in rules.pool.restricting for each in rule.confirm)


class Misspelling(NamedTuple):
    """A restriction on a tool that is not offered, whose name is close to a granted one's."""

    who: Who
    rule: str | None
    key: str
    written: str
    tool: str
    is_certain: bool
    """Whether the two differ only in case and separators, as `WebFetch` and `web_fetch` do."""
    is_inherited: bool


def misspellings(
    request: Request | None, offer: Descriptor, rules: Rules, tools: Sequence[str], budget: Budget
) -> Iterator[Misspelling]:
    authors: list[tuple[Who, str | None, Request | Descriptor | Rule | Agreement | None]] = [
        ("requester", None, request),
        ("provider", None, offer),
        ("provider", None, rules.parent if rules.exchange_context else None),
    ]
    authors += [("policy", rule.name, rule) for rule in rules.pool.restricting]
    budget.spend(len(offer.tools) // 8)
    look_alikes = _LookAlikes(_offered_stems(offer), tools, budget)
    for who, rule, document in authors:
        is_inherited = isinstance(document, Agreement)
        for key, patterns in tools_named(document).items() if document else ():
            budget.spend(len(patterns) // 2)
            for written in patterns:
                for tool in look_alikes[written]:
                    folded = _folded(written)
                    budget.spend(1 + len(patterns) // 2)
                    # A document for several providers may state both spellings.
                    twins = (each for each in patterns if _folded(each) == folded)
                    if tool not in patterns and not any(applies_to(each, tool) for each in twins):
                        is_certain = "*" in written or _folded(tool) == folded
                        yield Misspelling(who, rule, key, written, tool, is_certain, is_inherited)


class _LookAlikes(dict[str, list[str]]):
    """For each name or pattern, the granted tools that it may have been meant for."""

    def __init__(self, offered: set[str], tools: Sequence[str], budget: Budget) -> None:
        self._offered = offered
        self._tools = tools
        self._budget = budget

    def __missing__(self, written: str) -> list[str]:
        self[written] = found = self._of_pattern(written) if "*" in written else self._of(written)
        return found

    def _of(self, written: str) -> list[str]:
        if _stem(written) in self._offered:
            return []
        forms = _near_forms(_folded(written), self._budget)
        return sorted({tool for form in forms for tool in self._near.get(form, ())})

    def _of_pattern(self, written: str) -> list[str]:
        if written == "*" or not (alike := self._loose_names.matched_by(written)):
            return []
        self._budget.spend(len(self._offered) * written.count("*") // 4)
        stem = _stem(written)
        return [] if any(matches(stem, each) for each in self._offered) else alike

    @cached_property
    def _near(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for tool in self._tools:
            for form in _near_forms(_folded(tool), self._budget):
                found.setdefault(form, []).append(tool)
        return found

    @cached_property
    def _loose_names(self) -> "_LooseNames":
        return _LooseNames(self._tools, self._budget)


class _LooseNames:
    """Tools as a pattern would match them but for case and separators.

    A separator beside a `*` still parts two words, so `set_*` is no `settings`. The `__` that
    follows a server's name is kept.
    """

    def __init__(self, tools: Sequence[str], budget: Budget) -> None:
        budget.spend(sum(map(len, tools)) // 16)
        self._budget = budget
        self._names: dict[str, tuple[str, set[int]]] = {}
        for tool in tools:
            words = [_folded(word) for word in _WORD_BREAKS.split(tool.replace("__", "/"))]
            name = "".join(words)
            self._names[tool] = name, set(accumulate(map(len, words))) - {0, len(name)}
        self._all = " ".join(name for name, _ in self._names.values())

    def matched_by(self, pattern: str) -> list[str]:
        pieces = [(each, _folded(each)) for each in pattern.replace("__", "/").split("*")]
        longest = max((text for _, text in pieces), key=len)
        self._budget.spend(1 + len(self._all) // 4096)
        if longest not in self._all:
            return []
        holding = [tool for tool, (name, _) in self._names.items() if longest in name]
        self._budget.spend(len(self._names) // 16 + len(holding) * len(pieces))
        return [tool for tool in holding if self._matches(pieces, *self._names[tool])]

    @staticmethod
    def _matches(pieces: list[tuple[str, str]], name: str, breaks: set[int]) -> bool:
        start = 0
        for count, (piece, text) in enumerate(pieces, 1):
            first = len(name) - len(text) if count == len(pieces) else start
            ends = (
                place + len(text)
                for place in range(max(start, first), 1 if count == 1 else len(name) + 1)
                if name.startswith(text, place)
                and (place in breaks or not _SEPARATORS.match(piece))
                and (place + len(text) in breaks or not _SEPARATORS.match(piece[-1:]))
            )
            if (start := next(ends, -1)) < 0:
                return False
        return True


def tools_named(document: Request | Descriptor | Rule | Agreement) -> dict[str, dict[str, None]]:
    """The tools and patterns under each of the three keys."""
    return {
        "arguments": dict.fromkeys(document.arguments),
        "budgets": {each.tool: None for each in document.budgets},
        "confirm": {each.tool: None for each in document.confirm},
    }


def _folded(tool: str) -> str:
    return _SEPARATORS.sub("", composed(tool).casefold())


def _near_forms(name: str, budget: Budget) -> list[str]:
    """Two names that are one edit apart share one of these."""
    places = range(len(name) if len(name) in _COMPARED_LENGTHS else 0)
    budget.spend(1 + len(places) // 2)
    return [name, *(name[:place] + name[place + 1 :] for place in places)]
