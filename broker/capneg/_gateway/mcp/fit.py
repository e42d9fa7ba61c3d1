"""Hold statements, budgets and confirm rules against the schemas of a server's tools.

A server passes over an argument that it does not know. So a rule on one restricts nothing: a caller
can give whatever meets the rule, and the argument that was meant stays free.
"""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Final, NamedTuple, Protocol

from capneg._paths import Schema
from capneg_schemas.arguments import conjoin, is_required
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import (
    OTHERS,
    ArgumentRule,
    Arguments,
    CallBudget,
    ConfirmRule,
    Statement,
    applies_to,
    matches,
)
from capneg_schemas.errors import InvalidInput

OWN_SCHEMA_KEY: Final = "capneg/inputSchema"
"""In the `_meta` of a tool whose schema a gateway has narrowed: the server's own."""

_SUMMED: Final = ArgumentRule(min=0)
_NEAR: Final = 0.8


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
    """False if the rule fits other tools that its pattern matches, and so is no slip of the pen."""

    def as_error(self, source: str) -> InvalidInput:
        return InvalidInput(self.problem, source=source, field=f"{self.key}.{self.pattern}")


def own_schema(definition: Mapping[str, Any]) -> object:
    meta = definition.get("_meta")
    own = meta.get(OWN_SCHEMA_KEY) if isinstance(meta, dict) else None
    return own if isinstance(own, dict) else definition.get("inputSchema")


def has_terms(terms: Terms) -> bool:
    return bool(terms.arguments or terms.budgets or terms.confirm)


def summing(name: str) -> Statement:
    """What a budget asks of the argument that it sums."""
    return {name: _SUMMED, OTHERS: "any"}


def refuse_misfits(terms: Terms, schemas: Mapping[str, object], source: str) -> None:
    """Raise `InvalidInput` for the first that is an error."""
    for misfit in misfits(terms, schemas):
        if misfit.is_error:
            raise misfit.as_error(source)


def misfits(terms: Terms, schemas: Mapping[str, object]) -> Iterator[Misfit]:
    """`schemas` has the input schema of each of the server's tools."""
    known = {tool: Schema(each) for tool, each in schemas.items()} if has_terms(terms) else {}
    stated = [("arguments", *entry) for entry in terms.arguments.items()]
    if isinstance(terms, Agreement):
        # It has lost its parties' patterns, any of which may also match a tool that is not granted.
        granted = {tool: each for _, tool, each in stated if tool in known}
        others = {tool: known[tool] for tool in known.keys() - terms.tools}
        yield from _lacking("arguments", "*", granted, known, others)
        stated = [each for each in stated if each[1] not in known]
    stated += [("budgets", b.tool, summing(b.sum) if b.sum else {}) for b in terms.budgets]
    stated += [("confirm", rule.tool, rule.unless or {}) for rule in terms.confirm]
    for key, pattern, statement in stated:
        if stems := _qualified(pattern, known):
            problem = (
                f"{pattern!r} is no tool of the server's, and a gateway cannot tell a call's "
                f"qualifier; name {stems[0]!r}, with a rule on its arguments"
            )
            yield Misfit(key, pattern, stems, problem, True)
        elif statement:
            matched = {tool: statement for tool in known if applies_to(pattern, tool)}
            yield from _lacking(key, pattern, matched, known, {})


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
    others: Mapping[str, Schema],
    within: str = "",
) -> Iterator[Misfit]:
    """`statements` is by tool. An argument of one of the `others` is no error either."""
    naming: dict[str, list[str]] = {}
    for tool, statement in statements.items():
        for name in sorted(statement.keys() - {OTHERS}):
            naming.setdefault(name, []).append(tool)
    listed = {tool: set(schemas[tool].names or ()) for tool in statements}
    elsewhere = {name for schema in others.values() for name in schema.names or ()}
    for name, tools in naming.items():
        having = [tool for tool in tools if name in listed[tool]]
        lacking = [
            tool
            for tool in tools
            if name not in listed[tool]
            and (having or not _may_take(name, schemas[tool], statements[tool]))
        ]
        is_error = not (having or name in elsewhere or len(lacking) < len(tools))
        if barred := [t for t in lacking if is_error or is_required(statements[t][name])]:
            problem = _problem(within, name, barred, {n for t in barred for n in listed[t]})
            yield Misfit(key, pattern, barred, problem, is_error)
        if inner := {t: fields for t in having if (fields := fields_of(statements[t][name]))}:
            ours = {tool: objects_of(schemas[tool], name) for tool in inner}
            theirs = {tool: objects_of(schema, name) for tool, schema in others.items()}
            yield from _lacking(key, pattern, inner, ours, theirs, f"{within}{name}.")


def _may_take(name: str, schema: Schema, statement: Statement) -> bool:
    """Whether the schema invites further properties, and lists none that is all but that name."""
    if not schema.is_open:
        return False
    unnamed = {each.casefold() for each in schema.names or () if each not in statement}
    return not difflib.get_close_matches(name.casefold(), unnamed, 1, _NEAR)


def _problem(within: str, name: str, tools: list[str], listed: Iterable[str]) -> str:
    more = f" (nor have {len(tools) - 1} more)" if tools[1:] else ""
    by_folded = {each.casefold(): each for each in sorted(listed)}
    nearest = difflib.get_close_matches(name.casefold()[:200], by_folded, 1, 0)
    hint = f"the nearest is {within + by_folded[nearest[0]]!r}" if nearest else "it has none"
    return f"the tool {tools[0]!r} has no argument {(within + name)[:200]!r}{more}; {hint}"


def fields_of(rule: object) -> Statement | None:
    parts = rule.parts if isinstance(rule, ArgumentRule) else ()
    stated = [part.fields for part in parts if part.fields is not None]
    return conjoin(stated) if stated else None


def objects_of(schema: Schema, name: str) -> Schema:
    """That of the objects in an argument which is one, or a list of them."""
    member = schema.member(name)
    return member.item() if member.names is None and "array" in member.types else member
