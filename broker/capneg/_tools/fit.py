"""Hold statements, budgets and confirm rules against the schemas of a server's tools.

A server passes over an argument that it does not know. So a rule on one restricts nothing: a caller
can give whatever meets the rule, and the argument that was meant stays free. A rule that no call
can meet is as surely a mistake.
"""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Final, NamedTuple, Protocol

from capneg._paths import Entry, Schema, path_arguments
from capneg._tools.narrowing import left_without_values, summing
from capneg_schemas.arguments import conjoin, describe_rule, is_required, rule_for
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import (
    OTHERS,
    ArgumentRule,
    Arguments,
    CallBudget,
    ConfirmRule,
    Rule,
    Statement,
    applies_to,
    matches,
)
from capneg_schemas.errors import InvalidInput

_NEAR: Final = 0.8
_NEAR_TOOL: Final = 0.85
_WORTH_A_HINT: Final = 0.7


class Terms(Protocol):
    """A request, a descriptor, a policy rule or an agreement."""

    @property
    def arguments(self) -> Arguments: ...
    @property
    def budgets(self) -> tuple[CallBudget, ...]: ...
    @property
    def confirm(self) -> tuple[ConfirmRule, ...]: ...


class Misfit(NamedTuple):
    key: str
    """`arguments`, `budgets` or `confirm`."""
    pattern: str
    tools: list[str]
    """Those for which the rule cannot be enforced."""
    problem: str
    is_error: bool
    """False if the rule may be meant for other tools, and so is no slip of the pen."""

    def as_error(self, source: str) -> InvalidInput:
        return InvalidInput(self.problem, source=source, field=f"{self.key}.{self.pattern}")


def has_terms(terms: Terms) -> bool:
    return bool(terms.arguments or terms.budgets or terms.confirm)


def refuse_misfits(
    terms: Terms, schemas: Mapping[str, object], source: str, maps: Mapping[str, Entry] = {}
) -> None:
    """Raise `InvalidInput` for the first that is an error."""
    for misfit in misfits(terms, schemas, maps):
        if misfit.is_error:
            raise misfit.as_error(source)


def misfits(
    terms: Terms, schemas: Mapping[str, object], maps: Mapping[str, Entry] = {}
) -> Iterator[Misfit]:
    """`schemas` has the input schema of each of the server's tools, and `maps` its path map."""
    known = {tool: Schema(each) for tool, each in schemas.items()} if has_terms(terms) else {}
    # These are written for many servers, and a request or an overlay for this one.
    is_general = isinstance(terms, Rule | Agreement)

    def of(key: str, pattern: str, statements: Mapping[str, Statement]) -> Iterator[Misfit]:
        is_aimed = not (is_general and "*" in pattern)
        yield from _lacking(key, pattern, statements, known, is_aimed=is_aimed)
        faults = {t: [*_faults(s, schemas[t], maps.get(t, {}))] for t, s in statements.items()}
        # Such an `unless` only leads to more questions.
        is_error = is_aimed and key != "confirm" and all(faults.values())
        for tool, found in faults.items():
            for problem, bars_calls in found:
                if bars_calls or is_error:
                    yield Misfit(key, pattern, [tool], f"for {tool!r}, {problem}", is_error)

    stated = [("arguments", *entry) for entry in terms.arguments.items()]
    if isinstance(terms, Agreement):
        # It has lost its parties' patterns.
        yield from of("arguments", "*", {tool: each for _, tool, each in stated if tool in known})
        stated = [each for each in stated if each[1] not in known]
    free: Statement = {OTHERS: "any"}
    stated += [("budgets", b.tool, summing(b.sum) if b.sum else free) for b in terms.budgets]
    stated += [("confirm", rule.tool, (rule.unless or {}) | free) for rule in terms.confirm]
    for key, pattern, statement in stated:
        matched = [tool for tool in known if applies_to(pattern, tool)]
        if stems := _qualified(pattern, known):
            problem = (
                f"{pattern!r} is no tool of the server's, and a gateway cannot tell a call's "
                f"qualifier; name {stems[0]!r}, with a rule on its arguments"
            )
            yield Misfit(key, pattern, stems, problem, True)
        elif matched and statement != free:
            yield from of(key, pattern, dict.fromkeys(matched, statement))
        elif not (matched or is_general or "*" in pattern):
            named = {name for other, name, _ in stated if other == key}
            if near := [t for t in known if t not in named and _is_slip(pattern, t)]:
                problem = f"the server has no tool {pattern!r}; the nearest is {near[0]!r}"
                yield Misfit(key, pattern, near, problem, True)


def _is_slip(written: str, tool: str) -> bool:
    """`send_mail` is one for `send_email`, but `set_user` is not for `get_user`."""
    ours, theirs = (re.sub(r"[\W_]", "", each[:200].casefold()) for each in (written, tool))
    if ours[:1] != theirs[:1] or abs(len(ours) - len(theirs)) > 1:
        return False
    is_near = difflib.get_close_matches(ours, [theirs], 1, _NEAR_TOOL)
    return bool(is_near) or sorted(ours) == sorted(theirs)


def _faults(statement: Statement, schema: object, entry: Entry) -> Iterator[tuple[str, bool]]:
    """Each rule that does not do what it seems to, and whether the tool is unusable for it."""
    yield from _misread(statement, Schema(schema), entry)
    for name in left_without_values(schema, statement):
        if isinstance(rule := rule_for(statement, name), ArgumentRule):
            problem = f"no value that the argument {name!r} takes is {describe_rule(rule)}"
            yield problem, is_required(rule) or Schema(schema).requires(name)
        else:
            problem = f"the argument {name!r} is required and not allowed; give it a rule, or `any`"
            yield problem, True


def _misread(
    statement: Statement, schema: Schema, entry: Entry, within: str = ""
) -> Iterator[tuple[str, bool]]:
    for key, rule in statement.items():
        name, mapped = within + key, path_arguments(entry).get(key)
        if rule == "absent" and (default := schema.member(key).default):
            problem = (
                f"the argument {name!r} is {json.dumps(default)[:200]} if it is left out, so "
                "`absent` does not turn it off; state what it may be, with `one_of`"
            )
            yield problem, True
        if fields := fields_of(rule):
            inner = mapped.fields if mapped else {}
            yield from _misread(fields, objects_of(schema, key), inner, f"{name}.")
        elif mapped and not mapped.base and isinstance(rule, ArgumentRule) and _is_relative(rule):
            problem = (
                f"the path {name!r} is absolute when it is checked, so no relative entry matches; "
                "write it whole, or state `path: read` (or `write`) and a scope like './docs/**'"
            )
            yield problem, is_required(rule)


def _is_relative(rule: ArgumentRule) -> bool:
    lists = (each for part in rule.parts for each in (part.one_of, part.like) if each)
    return any(not any(str(entry).startswith(("/", "*")) for entry in each) for each in lists)


def _qualified(pattern: str, tools: Collection[str]) -> list[str]:
    """The tools of which the pattern names only a qualified form."""
    stem, colon, _ = pattern.partition(":")
    if not colon or any(applies_to(pattern, tool) for tool in tools):
        return []
    return [tool for tool in tools if ":" not in tool and matches(stem.rstrip(), tool)]


def _lacking(
    key: str,
    pattern: str,
    statements: Mapping[str, Statement],
    schemas: Mapping[str, Schema],
    within: str = "",
    *,
    is_aimed: bool,
) -> Iterator[Misfit]:
    """`statements` is by tool. `is_aimed` says that they are meant for one of these tools."""
    naming: dict[str, list[str]] = {}
    for tool, statement in statements.items():
        for name in sorted(statement.keys() - {OTHERS}):
            naming.setdefault(name, []).append(tool)
    listed = {tool: set(schemas[tool].names or ()) for tool in statements}
    for name, tools in naming.items():
        having = [tool for tool in tools if name in listed[tool]]
        near = [t for t in tools if t not in having and _has_near(name, schemas[t], statements[t])]
        lacking = [
            t for t in tools if t not in having and (having or t in near or not schemas[t].is_open)
        ]
        is_meant = is_aimed and len(lacking) == len(tools)
        slips = [] if having else lacking if is_meant else near
        needing = [t for t in lacking if t not in slips and is_required(statements[t][name])]
        for barred, is_error in ((slips, True), (needing, False)):
            if barred:
                problem = _problem(within, name, barred, {n for t in barred for n in listed[t]})
                yield Misfit(key, pattern, barred, problem, is_error)
        if inner := {t: fields for t in having if (fields := fields_of(statements[t][name]))}:
            ours = {tool: objects_of(schemas[tool], name) for tool in inner}
            yield from _lacking(key, pattern, inner, ours, f"{within}{name}.", is_aimed=is_aimed)


def _has_near(name: str, schema: Schema, statement: Statement) -> bool:
    """Whether the schema lists an argument that is all but that name, and has no rule itself."""
    unnamed = {each.casefold() for each in schema.names or () if each not in statement}
    return bool(difflib.get_close_matches(name.casefold()[:200], unnamed, 1, _NEAR))


def _problem(within: str, name: str, tools: list[str], listed: Iterable[str]) -> str:
    more = f" (nor have {len(tools) - 1} more)" if tools[1:] else ""
    by_folded = {each.casefold(): within + each for each in sorted(listed)}
    hint = f"there are: {', '.join(by_folded.values())[:300]}" if by_folded else "it has none"
    for nearest in difflib.get_close_matches(name.casefold()[:200], by_folded, 1, _WORTH_A_HINT):
        hint = f"the nearest is {by_folded[nearest]!r}"
    return f"the tool {tools[0]!r} has no argument {(within + name)[:200]!r}{more}; {hint}"


def fields_of(rule: object) -> Statement | None:
    parts = rule.parts if isinstance(rule, ArgumentRule) else ()
    stated = [part.fields for part in parts if part.fields is not None]
    return conjoin(stated) if stated else None


def objects_of(schema: Schema, name: str) -> Schema:
    """That of the objects in an argument which is one, or a list of them."""
    member = schema.member(name)
    return member.item() if member.names is None and "array" in member.types else member
