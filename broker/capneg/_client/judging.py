"""Hold one call of a function to an agreement: for `serve`, the sidecar and the frameworks.

What is judged is what the function receives: the values after conversion, and its defaults. Under
a scope that restricts paths, all text in them is a marked path, is marked as text, or else is
judged as the MCP gateways judge text that no map settles.

A grant does not say who stated a rule, so its rules only ever deny. What accounts for a text is in
the `Callee`, all of which comes from the provider.
"""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any, Final, NamedTuple

from msgspec.structs import replace

from capneg._client.call_log import note_path
from capneg._client.signatures import (
    ANY,
    Branch,
    Default,
    Hint,
    Marks,
    Step,
    as_data,
    branches_for,
    branches_of,
    fields_in,
    opened,
    uses_in,
)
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
from capneg_schemas.arguments import ArgumentDenied, is_within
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
_DEEPEST_LISTED: Final = 4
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
    choices: Mapping[tuple[str, ...], tuple[object, ...]] = {}
    """The provider's own `one_of`, by the names of an argument and its fields."""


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


def with_own_rules(callee: Callee, statements: Iterable[Statement]) -> Callee:
    """For those of the provider's descriptor, never a grant's: a `path` rule is a mark."""
    marks, choices = dict(callee.marks), dict(callee.choices)
    waiting: list[tuple[tuple[str, ...], Statement]] = [((), each) for each in statements]
    for outer, statement in waiting:
        for name, rule in statement.items():
            for part in rule.parts if isinstance(rule, ArgumentRule) else ():
                names = (*outer, name)
                if part.path:
                    marks[names] = {*marks.get(names, ()), part.path}
                choices[names] = (*choices.get(names, ()), *(part.one_of or ()))
                waiting.append((names, part.fields or {}))
    return callee._replace(marks=marks, choices=choices)


def unmapped_in(callee: Callee) -> Iterator[str]:
    """The arguments and fields whose text a grant that restricts paths denies, whatever it is."""
    waiting: list[tuple[tuple[str, ...], Schema]] = [((), callee.schema)]
    for names, outer in waiting:
        schema = outer.item() if outer.states("items") else outer
        if callee.choices.get(names) or any(
            isinstance(mark, str) or _is_marked(mark, names[end:])
            for end in range(len(names) + 1)
            for mark in callee.marks.get(names[:end], ())
        ):
            continue
        if len(names) < _DEEPEST_LISTED and len(waiting) < _MOST_TEXTS:
            waiting += [((*names, name), schema.member(name)) for name in schema.names or ()]
        if schema.types == {"object"} and schema.names is None:
            schema = schema.beneath("propertyNames")
        is_text = names and not schema.choices and "string" in (schema.types or {"string"})
        if is_text and not _guess_at(callee.name, names[-1], schema):
            yield ".".join(names)


def _is_marked(hint: Hint, names: tuple[str, ...], depth: int = 0) -> bool:
    """In each branch that has those fields."""

    def holds(branch: Branch) -> bool:
        if inner := branch.members.get(Step.ITEMS):
            return depth > _DEEPEST_LISTED or _is_marked(inner, names, depth + 1)
        if not names and branch.members.keys() & {Step.KEYS, Step.VALUES}:
            return any(each.uses for each in branch.members.values())
        inner = branch.members.get(names[0]) if names else None
        return _is_marked(inner, names[1:]) if inner else bool(names)

    return all(each.uses or holds(each) for each in branches_of(hint))


def as_shown(terms: Agreement, schema: Schema) -> Agreement:
    """An argument cannot be left out if its default would not pass."""

    def shown(statement: Statement, schema: Schema) -> Statement:
        rules = dict(statement)
        for name, rule in statement.items():
            if isinstance(rule, ArgumentRule):
                member = schema.member(name)
                passes = _is_blank(member.default, [rule]) or is_within(
                    {name: rule}, {name: member.default}, lambda *_: True
                )
                inner = member.item() if member.states("items") else member
                fields = rule.fields and shown(rule.fields, inner)
                rules[name] = replace(rule, optional=rule.optional and passes, fields=fields)
        return rules

    return replace(terms, arguments={k: shown(each, schema) for k, each in terms.arguments.items()})


def needs_disk(terms: Agreement, callee: Callee) -> bool:
    """Whether `judge` may wait for it."""
    return (
        terms.scope.is_restricted
        or not uses_in(callee.marks).isdisjoint(ACCESSES)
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
            needed = str(denial).removesuffix(", or left out")
            problem = f"{needed}. It was left out, and its default does not pass"
            raise ArgumentDenied(problem, denial.argument) from None
        raise
    finally:
        used[1:1] = noted
    if files and terms.scope.is_restricted:
        _check_unmarked(tool, texts, files, cwd)
    if dues and dues.needs_confirmation:
        # A person confirms what will run. A factory's value would differ when the call is repeated.
        names = callee.schema.names or ()
        fixed = {k: v for k in names for v in callee.schema.member(k).states("default")}
        arguments = fixed | given | arguments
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
        is_blank = _is_blank(data, rules)
        is_judged = (rules and not is_blank and data not in (None, [])) or (
            data and "absent" in stated
        )
        is_barred = is_blank or None in stated or "absent" in stated
        if is_judged or (
            key in given and not (is_barred and _is_default(value, key, data, schema, defaults))
        ):
            if inner := [fields for rule in rules if (fields := fields_of(rule)) is not None]:
                data = _ruled(each, given.get(key), inner, schema.member(key), {})
            kept[key] = data
    return kept


def _is_blank(data: object, rules: list[ArgumentRule]) -> bool:
    """An empty text names no address. To any other rule it may mean much, such as "all rows"."""
    parts = [part for rule in rules for part in rule.parts]
    return (
        data == ""
        and any(part.email or part.url for part in parts)
        and all(rule.optional for rule in rules)
        and not any(p.one_of or p.like or p.command or p.path for p in parts)
        and all((p.min, p.max, p.fields) == (None, None, None) for p in parts)
    )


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
    names: tuple[str, ...]
    uses: frozenset[str]
    """Those that are stated by name, as under `paths`."""
    declared: list[list[tuple[frozenset[str], Hint]]]
    """For each annotation, the types that it allows here, with the marks from further out."""
    taken_as: str = ""
    """In a mapping, a name that says more of the text than its own does."""

    @property
    def has_marks(self) -> bool:
        return any(hint.uses for hints in self.declared for _, hint in hints)


class _Walk:
    def __init__(self, callee: Callee, with_unmarked: bool) -> None:
        self._callee = callee
        self._with_unmarked = with_unmarked
        self._above_marks = {names[:end] for names in callee.marks for end in range(len(names))}

    def texts(self, received: object) -> Iterator[_Text]:
        return self._beneath(received, self._marked(_At(self._callee.schema, (), frozenset(), [])))

    def _marked(self, at: _At) -> _At:
        stated = self._callee.marks.get(at.names, ())
        hints = [[(frozenset[str](), each)] for each in stated if isinstance(each, Hint)]
        uses = at.uses.union(each for each in stated if isinstance(each, str))
        return at._replace(uses=uses, declared=at.declared + hints)

    def _beneath(self, value: object, at: _At) -> Iterator[_Text]:
        if (members := opened(value)) is None:
            return
        # Where no annotation is left, the value's own class may still have marks.
        found = [branches_for(value, hints) for hints in at.declared or [[(frozenset(), ANY)]]]
        every = [each for branches in found for each in branches]
        # Of the branches that it may be of, each one's accesses hold, and so does a lack of marks.
        accesses = at.uses.union(*(each.uses for each in every)).intersection(ACCESSES)
        is_marked = at.uses or any(bs and all(each.uses for each in bs) for bs in found)
        is_open = self._with_unmarked and not is_marked
        inner_marks = (hint.uses for each in every for hint in each.members.values())
        if not (accesses or is_open or at.names in self._above_marks or any(inner_marks)):
            return
        if isinstance(members, dict):
            yield from self._in_object(members, at, found, isinstance(value, Mapping))
        elif isinstance(members, list):
            for place, each in enumerate(members):
                declared = _into(found, place, Step.ITEMS)
                inner = at._replace(schema=at.schema.item_at(place), declared=declared)
                yield from self._beneath(each, inner)
        elif accesses and not isinstance(members, str | PurePath):
            name = ".".join(at.names)[:200]
            raise Denied(f"the argument {name!r} must be a path, as text", code="bad_path")
        else:
            if accesses:
                yield _Text(at.names, str(members), accesses, None)
            if is_open and not isinstance(members, bytes | bytearray):
                yield from self._unmarked(members, at)

    def _in_object(
        self, members: dict[Any, Any], at: _At, found: list[list[Branch]], is_mapping: bool
    ) -> Iterator[_Text]:
        listed = set(at.schema.names or ())
        keys = _At(at.schema.beneath("propertyNames"), at.names, at.uses, _into(found, Step.KEYS))
        # Once the keys or the values are marked, a name such as `files` is accounted for.
        if at._replace(declared=_into(found, Step.VALUES)).has_marks:
            keys = keys._replace(taken_as="key")
        is_in_paths = at.taken_as == "path" or any(map(is_named_as_path, at.names[-1:]))
        taken_as = "content" if keys.has_marks else "path" if is_in_paths else ""
        for key, each in members.items():
            name = str(as_data(key))
            declared = _into(found, name, Step.VALUES, Step.ITEMS)
            inner = _At(at.schema.member(name), (*at.names, name), at.uses, declared)
            is_field = not is_mapping or name in listed
            if keys.has_marks or not is_field:
                yield from self._beneath(key, keys)
            if not is_field:
                schema = at.schema.beneath("additionalProperties")
                inner = inner._replace(schema=schema, taken_as=taken_as)
            yield from self._beneath(each, self._marked(inner))

    def _unmarked(self, value: object, at: _At) -> Iterator[_Text]:
        if not (isinstance(text := as_data(value), str) and text):
            return
        tool, name = self._callee.name, at.taken_as or "".join(at.names[-1:])[:200]
        by_value = _guess(tool, "choice", "")
        if isinstance(value, PurePath):
            yield _Text(at.names, text, frozenset(), None)
        elif text in at.schema.choices or text in self._callee.choices.get(at.names, ()):
            if may_be_path("", text):
                yield _Text(at.names, text, frozenset(), by_value)
        else:
            guess = _guess_at(tool, name, at.schema)
            # Under any name, a file's whole path is no prose.
            is_file = guess and text.startswith("/") and os.path.isfile(text)  # noqa: PTH113
            yield _Text(at.names, text, frozenset(), by_value if is_file else guess)


def _into(found: list[list[Branch]], *steps: Hashable) -> list[list[tuple[frozenset[str], Hint]]]:
    """By the first of the steps that each branch has. Annotations that say no more go."""
    inner = (
        [(b.uses, next(filter(None, map(b.members.get, steps)), ANY)) for b in branches]
        for branches in found
    )
    return [
        list(dict.fromkeys(hints)) for hints in inner if any(u or h is not ANY for u, h in hints)
    ]


def _guess_at(tool: str, name: str, schema: Schema) -> Argument | None:
    is_typed = any(each in _PATH_FORMATS for each in schema.states("format"))
    return None if is_typed else _guess(tool, name, schema.description)


@lru_cache(1024)
def _guess(tool: str, name: str, description: str) -> Argument | None:
    schema = Schema({"properties": {name: {"description": description}}})
    argument = guessed_entry(tool, schema, is_local=True).get(name)
    return argument if argument and argument.text else None


def _check_unmarked(tool: str, texts: list[_Text], files: Files, cwd: str) -> None:
    entry: dict[str, Argument] = {}
    values: dict[str, list[str]] = {}
    for text in texts:
        if not (argument := Argument(read="path") if text.accesses else text.guess):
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
