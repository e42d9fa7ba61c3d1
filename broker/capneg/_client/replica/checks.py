"""Hold a call of a served function to its grant's agreement.

What is checked is what the function receives: the values after conversion, and its defaults.
"""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple
from weakref import WeakValueDictionary

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from capneg._client.call_log import note_path
from capneg._client.call_shape import CallShape
from capneg._client.replica.functions import Function, PathValue, as_data
from capneg._paths import (
    Argument,
    CallPaths,
    Files,
    Protected,
    Schema,
    allows_path,
    check_call_with_paths,
    check_paths,
    with_link_targets,
)
from capneg._tools import (
    Misfit,
    check_size,
    fields_of,
    has_terms,
    misfits,
    narrowed_tool,
    refuse_misfits,
    unmeasured_limits,
)
from capneg_schemas.calls import Dues, budgets_for, counts_calls
from capneg_schemas.decision import Agreement, digests_in, holds, statements_for
from capneg_schemas.documents import (
    ACCESSES,
    ArgumentRule,
    ConfirmRule,
    Descriptor,
    Statement,
    applies_to,
)
from capneg_schemas.encoding import UNREADABLE
from capneg_schemas.errors import Denied, InvalidInput, Unavailable

Used = list[tuple[str, object]]
"""What a call uses, as the audit shows it."""

_MOST_PATHS: Final = 1000
_MOST_AGREEMENTS: Final = 256
_THREADS_OF_A_HOLDER: Final = 2
_BRIEF_BYTES: Final = 2048
_NOTHING: Final[tuple[object, ...]] = (None, "", [], (), {})
_NO_SCHEMA: Final = Schema(None)

_read_arguments: Final = msgspec.json.Decoder(dict[str, Any]).decode


class Checked(NamedTuple):
    function: Function
    bound: dict[str, Any]
    """For the function."""
    arguments: dict[str, Any]
    """As the rules saw them, and as a person is shown them."""
    dues: Dues | None


class Catalogue:
    """The functions that a replica serves. `secrets` are files that no grant opens."""

    def __init__(
        self,
        functions: Mapping[str, Function],
        descriptor: Descriptor,
        secrets: Iterable[Path],
    ) -> None:
        self._functions = functions
        self._schemas = {name: each.schema for name, each in functions.items()}
        self._cwd = str(Path.cwd())
        self._protected = Protected((), secrets, self._cwd)
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._misfits: LRUCache[int, tuple[Agreement, list[Misfit]]] = LRUCache(_MOST_AGREEMENTS)
        """By the agreement's `id`, which is its own for as long as it is kept here."""
        refuse_misfits(descriptor, self._schemas, "descriptor")
        for key in filter(counts_calls, descriptor.limits):
            problem = "no call is counted by a limit: state `budgets`"
            raise InvalidInput(problem, source="descriptor", field=f"limits.{key}")

    def tools(self, agreed: Agreement) -> list[dict[str, Any]]:
        """As they are granted, less those for which the terms cannot be enforced."""
        tools = []
        for name, function in self._functions.items():
            if holds(agreed, "tool", name):
                try:
                    shown = narrowed_tool(function.definition, self._terms(agreed, name))
                except Denied:
                    continue
                facts = {"digest": function.digest, "streams": function.streams}
                words = {"name": name, "description": shown["description"]}
                tools.append(words | {"input_schema": shown["inputSchema"]} | facts)
        return tools

    async def check(
        self, holder: str, agreed: Agreement, tool: str, sent: msgspec.Raw, used: Used
    ) -> Checked:
        """Raises `Denied`, `InvalidInput` or `Unavailable`. It adds to `used` as it goes."""
        function = self._functions.get(tool)
        # A grant of `a` covers `a:b`, but the provider never said that it serves that.
        if not (holds(agreed, "tool", tool) and (function or tool in agreed.tools)):
            raise Denied(f"the grant does not cover tool {tool[:200]!r}", code="not_granted")
        if function is None:
            problem = f"the tool {tool[:200]!r} is granted, but is not served over the bus"
            raise Unavailable(problem, code="not_served")
        if (pin := agreed.tool_digests.get(tool)) and function.digest not in digests_in(pin):
            problem = f"the grant pins another definition of {tool!r} than this replica's"
            raise Denied(problem, code="tool_changed")
        if agreed.limits:
            check_size(agreed.limits, len(sent))
            used += unmeasured_limits(agreed.limits)
        terms = self._terms(agreed, tool)
        try:
            given = _read_arguments(sent)
        except UNREADABLE as error:
            raise InvalidInput(f"cannot be read: {error}", field="arguments") from None
        used.append(("arguments", CallShape(agreed, tool, given)))
        bound = function.bind(given)
        if not (has_terms(terms) or function.may_take_paths):
            return Checked(function, bound, given, None)
        statements = _statements(terms, tool)
        check = partial(self._check_values, terms, function, given, bound, statements, used)
        # Aside if it may wait for the disk, or if there is much to parse.
        is_brief = len(sent) <= _BRIEF_BYTES and not any(map(_has_path_rule, statements))
        return check() if is_brief and not function.accesses else await self._aside(holder, check)

    async def _aside(self, holder: str, check: Callable[[], Checked]) -> Checked:
        """A holder has only a few of the threads, also while its cancelled checks run on."""
        turns = self._turns.setdefault(holder, asyncio.Semaphore(_THREADS_OF_A_HOLDER))
        await turns.acquire()
        checking = asyncio.get_running_loop().run_in_executor(None, check)
        checking.add_done_callback(lambda _: turns.release())
        return await asyncio.shield(checking)

    def _terms(self, agreed: Agreement, tool: str) -> Agreement:
        """Those for this tool alone. Raises `Denied` if they cannot be enforced."""
        if not has_terms(agreed):
            return agreed
        if id(agreed) not in self._misfits:
            self._misfits[id(agreed)] = agreed, list(misfits(agreed, self._schemas))
        confirm = [rule for rule in agreed.confirm if applies_to(rule.tool, tool)]
        for misfit in self._misfits[id(agreed)][1]:
            if tool in misfit.tools and misfit.key != "confirm":
                problem = f"the grant's `{misfit.key}` cannot be enforced for {tool!r}"
                raise Denied(f"{problem}: {misfit.problem}", code="unenforceable")
            if tool in misfit.tools:
                # That rule's `unless` tells nothing about a call of this tool.
                confirm = [ConfirmRule(tool)]
        return replace(
            agreed,
            arguments={k: each for k, each in agreed.arguments.items() if applies_to(k, tool)},
            budgets=budgets_for(agreed, tool),
            confirm=tuple(confirm),
        )

    def _check_values(
        self,
        terms: Agreement,
        function: Function,
        given: dict[str, Any],
        bound: dict[str, Any],
        statements: list[Statement],
        used: Used,
    ) -> Checked:
        received = as_data(bound)
        arguments = _ruled(received, given, statements)
        paths = list(function.paths(received)) if function.may_take_paths else []
        marked = [each for each in paths if each.accesses]
        if len(marked) > _MOST_PATHS:
            raise Denied(f"the call has over {_MOST_PATHS:,} paths", code="bad_path")
        noted: dict[tuple[str, str], None] = {}
        files = None
        if marked or any(map(_has_path_rule, statements)):
            files = Files(with_link_targets(terms.scope), self._protected)
        allows = partial(allows_path, files) if files else terms.scope.allows
        places = CallPaths(dict.fromkeys(each.name for each in marked), self._cwd)
        try:
            dues = check_call_with_paths(
                terms, function.name, arguments, partial(note_path, noted, allows), places
            )
            for path in marked:
                assert files
                _check_path(path, files, noted)
        finally:
            used[1:1] = noted
        if terms.scope.is_restricted:
            held = list(statements_for(terms, function.name))
            for path in paths:
                if path.value and not (path.accesses or _is_ruled_as_path(path.name, held)):
                    raise _unmarked(function.name, path.name)
        return Checked(function, bound, arguments, dues)


def asks_no_more(later: Dues | None, paid: Dues | None) -> bool:
    """Whether a call that has settled `paid` owes nothing under a later grant."""
    if later is None or paid is None:
        return later is None
    return paid.needs_confirmation >= later.needs_confirmation and all(
        any(old.meter == new.meter and old.most <= new.most for old in paid.budgets)
        for new in later.budgets
    )


def _statements(terms: Agreement, tool: str) -> list[Statement]:
    """All that look at an argument's value."""
    summed: Statement = {each.sum: ArgumentRule(min=0) for each in terms.budgets if each.sum}
    exempting = (rule.unless for rule in terms.confirm if rule.unless)
    return [*statements_for(terms, tool), *exempting, summed]


def _ruled(received: Any, given: Any, statements: list[Statement]) -> Any:
    """What is received, less the defaults that no rule is about: a statement would take those for
    arguments that it does not grant."""
    if isinstance(received, list | tuple):
        is_alike = isinstance(given, list) and len(given) == len(received)
        pairs = zip(received, given if is_alike else received, strict=True)
        return [_ruled(each, sent, statements) for each, sent in pairs]
    if not isinstance(received, dict):
        return received
    given = given if isinstance(given, dict) else {}
    # A key that the type does not keep may be another spelling of a field.
    kept = {key: value for key, value in given.items() if key not in received}
    for key, value in received.items():
        rules = [rule for each in statements if isinstance(rule := each.get(key), ArgumentRule)]
        is_barred = value and any(each.get(key) == "absent" for each in statements)
        if key in given or is_barred or (rules and value not in _NOTHING):
            inner = [fields for rule in rules if (fields := fields_of(rule)) is not None]
            kept[key] = _ruled(value, given.get(key), inner) if inner else value
    return kept


def _has_path_rule(statement: Statement) -> bool:
    parts = (p for rule in statement.values() if isinstance(rule, ArgumentRule) for p in rule.parts)
    return any(part.path or _has_path_rule(part.fields or {}) for part in parts)


def _is_ruled_as_path(name: str, statements: list[Statement]) -> bool:
    key, _, rest = name.partition(".")
    rules = [rule for each in statements if isinstance(rule := each.get(key), ArgumentRule)]
    if rest:
        return _is_ruled_as_path(rest, [fields_of(rule) or {} for rule in rules])
    return any(part.path for rule in rules for part in rule.parts)


def _check_path(path: PathValue, files: Files, noted: dict[tuple[str, str], None]) -> None:
    """Nothing says what a function does with a folder, so all that is in it must be granted."""
    for access in (each for each in ACCESSES if each in path.accesses):
        # First by itself, so that no disk outside the scope is looked at.
        note_path(noted, partial(allows_path, files), access, path.value)
        extent: Any = "tree" if os.path.isdir(path.value) else "path"  # noqa: PTH112
        argument = Argument(read=extent) if access == "read" else Argument(write=extent)
        check_paths({path.name: argument}, {path.name: path.value}, _NO_SCHEMA, files, [])


def _unmarked(tool: str, name: str) -> Denied:
    problem = (
        f"the grant restricts paths, and {tool!r} does not say what it does with {name!r}. "
        "Its provider can annotate that with capneg.READ, capneg.WRITE or capneg.TEXT"
    )
    return Denied(problem, code="unmapped")
