"""Hold one call of a function to an agreement: for `serve`, the sidecar and the frameworks.

What is judged is what the function receives: the values after conversion, and its defaults. Under
a scope that restricts paths, all text in them is a marked path, is under a `path` rule, is marked
as text, or else is judged as the MCP gateways judge text that no map settles.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any, Final, NamedTuple

from msgspec.structs import replace

from capneg._client.call_log import note_path
from capneg._client.signatures import Default, Marks, Place, Step, as_data, fields_in, opened
from capneg._paths import (
    Argument,
    CallPaths,
    Files,
    Protected,
    Schema,
    allows_path,
    check_call_with_paths,
    check_guesses,
    check_paths,
    guessed_entry,
    is_named_as_path,
    likely_paths,
    may_be_path,
    with_link_targets,
)
from capneg._tools import Misfit, fields_of
from capneg_schemas.arguments import ArgumentDenied
from capneg_schemas.calls import Dues, budgets_for
from capneg_schemas.decision import Agreement, statements_for
from capneg_schemas.documents import (
    ACCESSES,
    Access,
    ArgumentRule,
    ConfirmRule,
    Statement,
    applies_to,
)
from capneg_schemas.errors import Denied

Used = list[tuple[str, object]]
"""What a call uses, as the audit shows it."""

_MOST_PATHS: Final = 1000
_MOST_TEXTS: Final = 10_000
_NO_SCHEMA: Final = Schema(None)
_PATH_FORMATS: Final = ("path", "file-path", "directory-path")
_MARKS: Final = "an annotation (capneg.TEXT) or `paths`"
_REMEDY: Final = "its provider can mark it as text in"


class Callee(NamedTuple):
    name: str
    schema: Schema
    marks: Marks
    defaults: Mapping[str, Default]
    """Those of its parameters, where they are known better than from the schema."""


class _Text(NamedTuple):
    names: tuple[str, ...]
    """Of the argument, and of the fields that lead to it."""
    value: str
    accesses: frozenset[object]
    guess: Argument | None
    """With no `accesses`, what the text is taken for. None if it may well reach a file."""

    @property
    def name(self) -> str:
        return ".".join(self.names)


def terms_for(agreed: Agreement, tool: str, misfits: Iterable[Misfit]) -> Agreement:
    """Those for this tool alone. Raises `Denied` if they cannot be enforced."""
    confirm = [rule for rule in agreed.confirm if applies_to(rule.tool, tool)]
    for misfit in (each for each in misfits if tool in each.tools):
        if misfit.key != "confirm":
            problem = f"the grant's `{misfit.key}` cannot be enforced for {tool!r}"
            raise Denied(f"{problem}: {misfit.problem}", code="unenforceable")
        # That rule's `unless` tells nothing about a call of this tool.
        confirm = [ConfirmRule(tool)]
    return replace(
        agreed,
        arguments={k: each for k, each in agreed.arguments.items() if applies_to(k, tool)},
        budgets=budgets_for(agreed, tool),
        confirm=tuple(confirm),
    )


def needs_disk(terms: Agreement, callee: Callee) -> bool:
    """Whether `judge` may wait for it."""
    return (
        terms.scope.is_restricted
        or any(not uses.isdisjoint(ACCESSES) for uses in callee.marks.values())
        or any(map(_has_path_rule, _statements(terms, callee.name)))
    )


def judge(
    terms: Agreement,
    callee: Callee,
    given: dict[str, Any],
    received: object,
    protected: Protected,
    cwd: str,
    used: Used,
) -> tuple[dict[str, Any], Dues | None]:
    """Returns the arguments as the rules saw them, and what the call owes. Raises `Denied`.

    `terms` are from `terms_for`. `given` is `received` as data, and may lack what was left out.
    """
    tool, noted = callee.name, dict[tuple[str, str], None]()
    files, texts = None, []
    try:
        arguments = _ruled(
            received, given, _statements(terms, tool), callee.schema, callee.defaults
        )
        if needs_disk(terms, callee):
            files = Files(with_link_targets(terms.scope), protected)
            texts = _texts(callee, received, terms.scope.is_restricted)
    except RecursionError:
        raise Denied("the arguments are nested too deeply", code="not_granted") from None
    marked = [each for each in texts if each.accesses]
    allows = partial(note_path, noted, partial(_allows, files) if files else terms.scope.allows)
    likely = likely_paths(arguments, cwd) if terms.arguments or terms.confirm else ()
    places = CallPaths(dict.fromkeys([*likely, *(each.name for each in marked)]), cwd)
    try:
        dues = check_call_with_paths(terms, tool, arguments, allows, places)
        for path in marked:
            for access in (each for each in ACCESSES if each in path.accesses):
                allows(access, path.value)
    except ArgumentDenied as denial:
        if denial.argument in arguments.keys() - given.keys():
            problem = f"{denial}. It was left out, and its default does not pass"
            raise ArgumentDenied(problem, denial.argument) from None
        raise
    finally:
        used[1:1] = noted
    if files and terms.scope.is_restricted:
        _check_unmarked(tool, texts, list(statements_for(terms, tool)), files, cwd)
    return arguments, dues


def _statements(terms: Agreement, tool: str) -> list[Statement]:
    """All that look at an argument's value."""
    summed: Statement = {each.sum: ArgumentRule(min=0) for each in terms.budgets if each.sum}
    exempting = (rule.unless for rule in terms.confirm if rule.unless)
    return [*statements_for(terms, tool), *exempting, {"*": "any", **summed}]


def _ruled(
    value: Any,
    given: Any,
    statements: list[Statement],
    schema: Schema,
    defaults: Mapping[str, Default],
) -> Any:
    """As data, less the defaults that no rule is about. A statement denies an argument that it
    does not name: that fixes the argument at its default, and must not deny the default itself."""
    if isinstance(members := opened(value), list):
        is_alike = isinstance(given, list) and len(given) == len(members)
        pairs = zip(members, given if is_alike else as_data(members), strict=True)
        return [_ruled(each, sent, statements, schema.item(), {}) for each, sent in pairs]
    if not isinstance(members, dict):
        return as_data(members)
    members = {str(as_data(key)): each for key, each in members.items()}
    given = given if isinstance(given, dict) else {}
    # A key that the type does not keep may be another spelling of a field.
    kept = {key: each for key, each in given.items() if key not in members}
    for key, each in members.items():
        stated = [statement.get(key, statement.get("*")) for statement in statements]
        rules = [rule for rule in stated if isinstance(rule, ArgumentRule)]
        data = as_data(each)
        is_judged = (rules and data not in (None, [])) or (data and "absent" in stated)
        is_barred = None in stated or "absent" in stated
        if is_judged or (
            key in given and not (is_barred and _is_default(value, key, data, schema, defaults))
        ):
            if inner := [fields for rule in rules if (fields := fields_of(rule)) is not None]:
                data = _ruled(each, given.get(key), inner, schema.member(key), {})
            kept[key] = data
    return kept


def _is_default(
    owner: Any, key: str, data: object, schema: Schema, defaults: Mapping[str, Default]
) -> bool:
    """Whether to leave it out would have been the same. A schema shows no factory's default."""
    for field in () if isinstance(owner, dict) else fields_in(type(owner)) or ():
        if field.name == key:
            is_unset = field.attribute not in getattr(owner, "model_fields_set", [field.attribute])
            return is_unset or bool(field.default and as_data(field.default()) == data)
    if key in defaults:
        return bool(as_data(defaults[key]()) == data)
    stated = schema.member(key).states("default")
    return bool(stated) and not schema.requires(key) and all(each == data for each in stated)


def _has_path_rule(statement: Statement) -> bool:
    parts = (p for rule in statement.values() if isinstance(rule, ArgumentRule) for p in rule.parts)
    return any(part.path or _has_path_rule(part.fields or {}) for part in parts)


def _is_ruled_as_path(names: tuple[str, ...], statements: list[Statement]) -> bool:
    stated = (each.get(name) for each in statements for name in names[:1])
    rules = [rule for rule in stated if isinstance(rule, ArgumentRule)]
    if names[1:]:
        return _is_ruled_as_path(names[1:], [fields_of(rule) or {} for rule in rules])
    return any(part.path for rule in rules for part in rule.parts)


def _allows(files: Files, access: Access, path: str) -> bool:
    """Nothing says what a function does with a folder, so all that is in it must be granted."""
    # First by itself, so that no disk outside the scope is looked at.
    allows_path(files, access, path)
    extent: Any = "tree" if os.path.isdir(path) else "path"  # noqa: PTH112
    argument = Argument(read=extent) if access == "read" else Argument(write=extent)
    check_paths({"path": argument}, {"path": path}, _NO_SCHEMA, files, [])
    return True


def _texts(callee: Callee, received: object, with_unmarked: bool) -> list[_Text]:
    found: dict[object, _Text] = {}
    paths = 0
    for text in _Walk(callee, with_unmarked).texts(received):
        key = text.names, text.value, text.accesses, text.guess is None
        paths += bool(text.accesses) and key not in found
        found[key] = text
        if paths > _MOST_PATHS:
            raise Denied(f"the call has over {_MOST_PATHS:,} paths", code="bad_path")
        if len(found) > _MOST_TEXTS:
            problem = f"the call has over {_MOST_TEXTS:,} texts that could name a file"
            raise Denied(f"{problem}. If one never does, {_REMEDY} {_MARKS}", code="unmapped")
    return list(found.values())


class _At(NamedTuple):
    """Where a value is in a call."""

    schema: Schema
    places: frozenset[Place]
    names: tuple[str, ...] = ()
    uses: frozenset[object] = frozenset()
    lists: frozenset[Place] = frozenset()
    """The places of the lists around it, since a dotted name passes through those."""
    taken_as: str = ""
    """In a mapping, a name that says more of the text than its own does."""


class _Walk:
    def __init__(self, callee: Callee, with_unmarked: bool) -> None:
        self._callee = callee
        self._with_unmarked = with_unmarked
        self._ways = {place[:end] for place in callee.marks for end in range(len(place) + 1)}

    def texts(self, received: object) -> Iterator[_Text]:
        return self._beneath(received, _At(self._callee.schema, frozenset({()})))

    def _beneath(self, value: object, at: _At) -> Iterator[_Text]:
        marks = self._callee.marks
        again = {p[: len(p) - n] for p in at.places for n in marks.get(p, ()) if isinstance(n, int)}
        uses = at.uses | {use for p in at.places for use in marks.get(p, ())}
        at = at._replace(places=at.places | again, uses=uses)
        accesses = uses.intersection(ACCESSES)
        is_open = self._with_unmarked and "text" not in uses
        if value is None or not (accesses or is_open or at.places or at.lists):
            return
        if isinstance(members := opened(value), dict):
            yield from self._in_object(members, at, isinstance(value, Mapping))
        elif isinstance(members, list):
            for place, each in enumerate(members):
                places = self._step(at.places, Step.ITEMS, place)
                inner = at._replace(schema=at.schema.item_at(place), lists=at.places | at.lists)
                yield from self._beneath(each, inner._replace(places=places))
        elif accesses and not isinstance(members, str | PurePath | None):
            name = ".".join(at.names)[:200]
            raise Denied(f"the argument {name!r} must be a path, as text", code="bad_path")
        elif accesses and members is not None:
            yield _Text(at.names, str(members), accesses, None)
        elif is_open and not isinstance(members, bytes | bytearray):
            yield from self._unmarked(members, at)

    def _in_object(self, members: dict[Any, Any], at: _At, is_mapping: bool) -> Iterator[_Text]:
        listed, places = set(at.schema.names or ()), at.places | at.lists
        keys = _At(at.schema.beneath("propertyNames"), self._step(places, Step.KEYS), at.names)
        # Once the keys or the values are marked, a name such as `files` is accounted for.
        if self._step(places, Step.VALUES):
            keys = keys._replace(taken_as="key")
        is_in_paths = at.taken_as == "path" or any(map(is_named_as_path, at.names[-1:]))
        taken_as = "content" if keys.places else "path" if is_in_paths else ""
        for key, each in members.items():
            name = str(as_data(key))
            inner = _At(at.schema.member(name), self._step(places, name, Step.VALUES))
            is_field = not is_mapping or name in listed
            if keys.places or not is_field:
                yield from self._beneath(key, keys._replace(uses=at.uses))
            if not is_field:
                schema = at.schema.beneath("additionalProperties")
                inner = inner._replace(schema=schema, taken_as=taken_as)
            yield from self._beneath(each, inner._replace(names=(*at.names, name), uses=at.uses))

    def _step(self, places: frozenset[Place], *steps: object) -> frozenset[Place]:
        return frozenset((*place, step) for place in places for step in steps) & self._ways

    def _unmarked(self, value: object, at: _At) -> Iterator[_Text]:
        if not (isinstance(text := as_data(value), str) and text):
            return
        tool, name = self._callee.name, at.taken_as or "".join(at.names[-1:])[:200]
        if text in at.schema.choices and not isinstance(value, PurePath):
            if may_be_path("", text):
                yield _Text(at.names, text, frozenset(), _guess(tool, "choice", ""))
            return
        is_typed = any(each in _PATH_FORMATS for each in at.schema.states("format"))
        is_path = is_typed or isinstance(value, PurePath)
        guess = None if is_path else _guess(tool, name, at.schema.description)
        yield _Text(at.names, text, frozenset(), guess)


@lru_cache(1024)
def _guess(tool: str, name: str, description: str) -> Argument | None:
    schema = Schema({"properties": {name: {"description": description}}})
    argument = guessed_entry(tool, schema, is_local=True).get(name)
    return argument if argument and argument.text else None


def _check_unmarked(
    tool: str, texts: list[_Text], statements: list[Statement], files: Files, cwd: str
) -> None:
    entry: dict[str, Argument] = {}
    values: dict[str, list[str]] = {}
    for text in texts:
        is_checked = text.accesses or _is_ruled_as_path(text.names, statements)
        if not (argument := Argument(read="path") if is_checked else text.guess):
            problem = (
                f"the grant restricts paths, and {tool[:200]!r} does not say what it does with "
                f"{text.name[:200]!r}. Its provider can mark that with capneg.READ, capneg.WRITE "
                "or capneg.TEXT, in an annotation or under `paths`"
            )
            raise Denied(problem, code="unmapped")
        # Two places can have one dotted name.
        name = text.name
        while entry.setdefault(name, argument) != argument:
            name += " "
        values.setdefault(name, []).append(text.value)
    check_guesses(tool, entry, values, files, cwd, _MARKS, remedy=_REMEDY)
