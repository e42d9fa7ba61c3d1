"""A grant's statements, budgets and confirm rules, as they hold for the tools of one session."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Final

import cachetools
from msgspec.structs import replace

from capneg._gateway.mcp.offer import LiveOffer
from capneg._gateway.mcp.tool_pins import ToolPins
from capneg._messages import printable
from capneg._paths import Schema
from capneg._tools import (
    Misfit,
    fields_of,
    has_terms,
    misfits,
    narrowed_tool,
    objects_of,
    own_schema,
)
from capneg._upstream import Message
from capneg_schemas.arguments import ArgumentDenied, conjoin, is_required, is_within
from capneg_schemas.calls import budgets_for
from capneg_schemas.decision import Agreement, statements_for
from capneg_schemas.documents import AnyRule, ArgumentRule, ConfirmRule, Statement, applies_to
from capneg_schemas.errors import Denied

_MOST_LOGGED: Final = 100

_log = logging.getLogger("capneg")


class CallTerms:
    def __init__(self, source: LiveOffer, pins: ToolPins) -> None:
        self._source = source
        self._pins = pins
        self._inputs: tuple[object, ...] = (None,)
        self._misfits: dict[str, list[Misfit]] = {}
        self._terms: dict[str, tuple[Message, Agreement]] = {}
        """By tool, with the definition that they are for. Like `_misfits`, under `_inputs`."""
        self._logged: cachetools.FIFOCache[str, None] = cachetools.FIFOCache(_MOST_LOGGED)

    def of(self, definition: Message, agreed: Agreement) -> Agreement:
        """The terms to check a call of that tool by. Raises `Denied` if they cannot be enforced."""
        if not has_terms(agreed):
            return agreed
        unfit, name = self._misfits_under(agreed), definition["name"]
        known, terms = self._terms.get(name, (None, agreed))
        if known is not definition:
            terms = self._terms_of(definition, agreed, unfit.get(name, []))
            self._terms[name] = definition, terms
        return terms

    @staticmethod
    def _terms_of(definition: Message, agreed: Agreement, unfit: list[Misfit]) -> Agreement:
        name, schema = definition["name"], Schema(own_schema(definition))
        confirm = [rule for rule in agreed.confirm if applies_to(rule.tool, name)]
        for misfit in unfit:
            if misfit.key != "confirm":
                problem = f"the grant's `{misfit.key}` cannot be enforced for {name!r}"
                raise Denied(f"{problem}: {misfit.problem}", code="unenforceable")
            # That rule's `unless` tells nothing about a call of this tool.
            confirm = [ConfirmRule(name)]
        statements = [_heeding_defaults(each, schema) for each in statements_for(agreed, name)]
        return replace(
            agreed,
            arguments={name: conjoin(statements)} if statements else {},
            budgets=budgets_for(agreed, name),
            confirm=tuple(
                replace(rule, unless=rule.unless and _heeding_defaults(rule.unless, schema))
                for rule in confirm
            ),
        )

    def vouched(self, tool: str) -> list[Statement]:
        """The statements about the tool that whoever runs the gateway has made."""
        stated = (entry for each in self._source.documents for entry in each.arguments.items())
        return [statement for pattern, statement in stated if applies_to(pattern, tool)]

    def withholds_prompt(self, name: str, agreed: Agreement) -> bool:
        """A prompt that is named as a tool is, like `fetch`, may do that tool's work."""
        if name not in self._source.offer.tools and name not in self._pins.listed:
            return False
        patterns = [*agreed.arguments, *(each.tool for each in agreed.budgets)]
        patterns += (rule.tool for rule in agreed.confirm)
        return name not in agreed.tools or any(applies_to(each, name) for each in patterns)

    def shown(self, definitions: list[Message], agreed: Agreement) -> tuple[list[Message], Message]:
        """The tools as they are granted, and the schema of each that is withheld, with why."""
        if not has_terms(agreed):
            return definitions, {}
        shown, withheld = [], {}
        for definition in definitions:
            try:
                shown.append(narrowed_tool(definition, self.of(definition, agreed)))
            except Denied as denial:
                note = {"inputSchema": own_schema(definition), "reason": str(denial)}
                withheld[definition["name"]] = note
        return shown, withheld

    def _misfits_under(self, agreed: Agreement) -> Mapping[str, list[Misfit]]:
        inputs = agreed, self._source.offer, self._pins.listed
        if list(map(id, inputs)) != list(map(id, self._inputs)):
            listed = {name: own_schema(tool.definition) for name, tool in self._pins.listed.items()}
            schemas = self._source.offer.schemas | listed
            self._inputs, self._misfits, self._terms = inputs, {}, {}
            for terms in (*self._source.documents, agreed):
                for misfit in misfits(terms, schemas, self._source.offer.paths.tools):
                    self._note(misfit, agreed)
            for tool in agreed.arguments.keys() & schemas.keys():
                schema = Schema(schemas[tool])
                for own in (_heeding_defaults(each, schema) for each in self.vouched(tool)):
                    for name in _shut_out(own, agreed.arguments[tool]):
                        problem = f"a rule bars the default of {name!r}, and another omits it"
                        self._note(Misfit("arguments", tool, [tool], problem, False), agreed)
        return self._misfits

    def _note(self, misfit: Misfit, agreed: Agreement) -> None:
        granted = [tool for tool in misfit.tools if tool in agreed.tool_digests]
        for tool in granted:
            self._misfits.setdefault(tool, []).append(misfit)
        what = "always confirmed for" if misfit.key == "confirm" else "withheld from"
        line = f"{', '.join(granted)[:500]}: `{misfit.key}` does not fit: {misfit.problem}"
        if granted and line not in self._logged:
            self._logged[line] = None
            _log.warning("%s %s: %s", what, self._pins.holder, printable(line))


def _shut_out(own: Statement, agreed: Statement) -> Iterator[str]:
    """The arguments that `own` needs for their defaults' sake, and that no call may give."""
    for name, rule in own.items():
        if name not in agreed and is_required(rule):
            yield name
        elif (ours := fields_of(rule)) and (theirs := fields_of(agreed.get(name))) is not None:
            yield from _shut_out(ours, theirs)


def refuse_encoded(agreed: Agreement, given: Message, schema: Schema) -> None:
    """The Python SDK decodes text as JSON for an argument that can be more than text."""
    for statement in (*agreed.arguments.values(), *(r.unless or {} for r in agreed.confirm)):
        for name, rule in statement.items():
            text, member = given.get(name), schema.member(name)
            may_be_decoded = isinstance(text, str) and member.types != {"string"}
            if may_be_decoded and rule != "any" and _is_structured(str(text)):
                problem = f"the argument {name!r} is JSON in text, which a server may decode"
                raise ArgumentDenied(f"{problem}: give the list or object itself", name)


def _is_structured(text: str) -> bool:
    if text.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text) is not None
    return False


def _heeding_defaults(statement: Statement, schema: Schema) -> Statement:
    """An optional argument is required if the default that the server would take fails its rule."""
    return {name: _heeding_default(name, rule, schema) for name, rule in statement.items()}


def _heeding_default(name: str, rule: AnyRule, schema: Schema) -> AnyRule:
    if isinstance(rule, str):
        return rule

    def with_fields(part: ArgumentRule) -> ArgumentRule:
        if part.fields is None:
            return part
        return replace(part, fields=_heeding_defaults(part.fields, objects_of(schema, name)))

    rule = with_fields(rule)
    if rule.all_of:
        rule = replace(rule, all_of=tuple(map(with_fields, rule.all_of)))
    default = schema.member(name).default
    # Only a path that is given is checked on the disk.
    is_safe = default in (None, "", [], {}) or is_within({name: rule}, {name: default}, _no_path)
    return rule if is_safe else replace(rule, optional=False)


def _no_path(*_: object) -> bool:
    return False
