"""Hold a framework's own tools to a grant, with the check that a served function gets.

An adapter lists a tool as `Enforcer.shown` says, and calls it only once `Enforcer.refusal` has
returned None for the very arguments that the tool is about to receive.
"""

import asyncio
import contextlib
import logging
import math
import re
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Final, NamedTuple, TypedDict, cast

from capneg._blocking import SyncGrant, SyncGuard, SyncLease, run_blocking, unwrap
from capneg._client import (
    Callee,
    Caller,
    CallShape,
    Grant,
    GrantVerifier,
    Guard,
    Lease,
    Used,
    as_shown,
    caller,
    judge,
    terms_for,
    verifier_of,
)
from capneg._frameworks.arguments import Declared, Marks, marks_in, plain, with_defaults
from capneg._gateway import refuse_encoded
from capneg._messages import printable
from capneg._paths import (
    Protected,
    Schema,
)
from capneg._tools import check_size, has_terms, misfits, narrowed_tool, unmeasured_limits
from capneg_schemas.calls import Dues
from capneg_schemas.decision import Agreement, holds
from capneg_schemas.documents import (
    matches,
)
from capneg_schemas.encoding import encode
from capneg_schemas.errors import Denied, Error, InvalidInput
from capneg_schemas.instances import split_address

Held = Caller | Grant | Lease | SyncGrant | SyncLease

_DEEPEST_LISTS: Final = 8

_log = logging.getLogger("capneg")


class Options(TypedDict, total=False):
    paths: Mapping[str, Mapping[str, object]]
    """By a tool's name or pattern, the mark of each argument that is a path. `{}` says none is."""
    wait: float
    """The seconds that a call waits for a person to confirm it."""


class LocalTool(NamedTuple):
    name: str
    description: str
    schema: dict[str, Any]
    marks: Callable[[], Marks] = dict
    """Read during the check, so that annotations which cannot be read block the call."""


def as_text(error: Error) -> str:
    """For the model."""
    return f"{'Denied' if isinstance(error, Denied) else 'Failed'} ({error.code}): {error}"


def unguardable(what: str) -> InvalidInput:
    problem = (
        f"{what} cannot be held to a grant, as its calls pass no check here. "
        "Remove it, or do its work in a function tool"
    )
    return InvalidInput(problem, code="unguardable")


@dataclass
class Enforcer:
    """With no `grant`, each call is held to that of `capneg.caller()`."""

    grant: Held | None = None
    guard: Guard | SyncGuard | None = None
    paths: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    wait: float = 0
    _latest: Caller | None = field(default=None, init=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.grant, Held | None):
            raise InvalidInput("must be a grant, a lease or a caller", field="grant")
        if isinstance(self.grant, Caller | None) == isinstance(self.guard, Guard | SyncGuard):
            problem = "a grant or a lease needs its provider's guard, and a caller brings its own"
            raise InvalidInput(problem, field="guard")
        if not (isinstance(self.wait, int | float) and 0 <= self.wait < math.inf):
            raise InvalidInput("must be a number of seconds from 0 up", field="wait")
        for tool, stated in self.paths.items():
            if not (isinstance(stated, Mapping) and all(marks_in(stated).values())):
                problem = "must map the names of arguments to capneg.READ, WRITE or TEXT"
                raise InvalidInput(problem, field=f"paths.{tool}")

    async def shown(self, tools: Sequence[LocalTool]) -> list[LocalTool | None]:
        """Each as it is granted, or None. A grant that has ended shows them still, so that the
        model hears why its call is denied."""
        return await _shown(self._for_listing(), tools)

    def shown_sync(self, tools: Sequence[LocalTool]) -> list[LocalTool | None]:
        whom = self._for_listing()
        return run_blocking(whom.guard, lambda _: _shown(whom, tools))

    async def refusal(self, tool: LocalTool, arguments: Callable[[], object]) -> str | None:
        """None if the call may go ahead, and otherwise the text for the model."""
        try:
            await self._authorize(self._caller(), tool, arguments)
        except Exception as error:  # noqa: BLE001 - a framework may swallow it, and run the tool
            return _refusal(tool, error)
        return None

    def refusal_sync(self, tool: LocalTool, arguments: Callable[[], object]) -> str | None:
        try:
            whom = self._caller()
            run_blocking(whom.guard, lambda _: self._authorize(whom, tool, arguments))
        except Exception as error:  # noqa: BLE001
            return _refusal(tool, error)
        return None

    def _caller(self) -> Caller:
        if isinstance(self.grant, Caller | None) or self.guard is None:
            return self.grant if isinstance(self.grant, Caller) else caller()
        held = unwrap(cast("Any", self.grant))
        grant = held.grant if isinstance(held, Lease) else held
        name, instance = split_address(grant.address)
        self._latest = Caller(name, grant.token, unwrap(self.guard), instance)
        return self._latest

    def _for_listing(self) -> Caller:
        try:
            return self._caller()
        except Error:
            if self._latest is None:
                raise
            return self._latest

    async def _authorize(
        self, whom: Caller, tool: LocalTool, arguments: Callable[[], object]
    ) -> None:
        verifier, grant_id = verifier_of(whom.guard), None
        used: list[tuple[str, object]] = [("tool", tool.name)]
        try:
            grant = verifier.verify(whom.token)
            grant_id = grant.id
            if whom.address != grant.address:
                raise Denied("the grant is another agent's", code="wrong_holder")
            verifier.confirm(grant, tool.name)
            await verifier.load(grant)
            agreed = verifier.agreement(grant)
            if not holds(agreed, "tool", tool.name):
                problem = f"the grant does not cover tool {tool.name[:200]!r}"
                raise Denied(problem, code="not_granted")
            whom.guard._check_definition(agreed, tool.name)
            used += unmeasured_limits(agreed.limits)
            check = partial(self._check, verifier, agreed, tool, arguments(), used)
            judged, dues = await asyncio.to_thread(check)
            if dues:
                confirm = partial(verifier.confirm, grant)
                confirm()  # No baseline covers what only the broker can settle.
                call = grant.id, tool.name, judged, dues, self.wait, confirm
                await verifier.settle(*call, whose=grant.whose)
            verifier.confirm(grant, tool.name)
            used.append(("arguments", CallShape(agreed, tool.name, judged)))
        except BaseException as error:
            code = "cancelled" if isinstance(error, asyncio.CancelledError) else "internal"
            verifier.record(
                grant_id, whom.name, used, error.code if isinstance(error, Error) else code
            )
            raise
        verifier.record(grant_id, whom.name, used, None)
        whom.note_enforced(tool.name)

    def _check(
        self,
        verifier: GrantVerifier,
        agreed: Agreement,
        tool: LocalTool,
        received: object,
        used: Used,
    ) -> tuple[dict[str, Any], Dues | None]:
        """Returns the arguments as the rules have judged them. It may wait for the disk."""
        if not isinstance(given := plain(received), dict):
            raise Denied("the arguments must be an object", code="not_granted")
        check_size(agreed.limits, len(encode(given)))
        terms, schema, declared = _fitting(agreed, tool), Schema(tool.schema), tool.marks()
        _refuse_misspelt(self.paths, tool.name)
        marks = {place: set(uses) for place, uses in declared.items()}
        for stated in (each for name, each in self.paths.items() if matches(name, tool.name)):
            for place, uses in (marks_in(stated) | {(): {"text"}}).items():
                marks.setdefault(place, set()).update(uses)
        if has_terms(terms) or any(marks):
            _refuse_unlisted(given, marks, schema)
        defaults = declared.defaults if isinstance(declared, Declared) else []
        if isinstance(received, dict):
            # The function fills in what is still missing, whatever the schema says of that.
            own = {
                name: make()
                for name, make in (defaults[0] if defaults else {}).items()
                if name not in received and (schema.is_open or name in (schema.names or ()))
            }
            received = with_defaults(own | received, schema)
        callee = Callee(tool.name, schema, marks, ChainMap(*reversed(defaults)))
        cwd = str(Path.cwd())
        protected = Protected((), map(Path, verifier.secrets), cwd)
        judged, dues = judge(terms, callee, given, received, protected, cwd, used)
        refuse_encoded(terms, judged, schema)
        return judged, dues


async def _shown(whom: Caller, tools: Sequence[LocalTool]) -> list[LocalTool | None]:
    verifier = verifier_of(whom.guard)
    grant = verifier.verify(whom.token)
    await verifier.load(grant)
    agreed = verifier.agreement(grant)
    whom.note_enforced()
    return [_narrowed(agreed, tool) for tool in tools]


def _narrowed(agreed: Agreement, tool: LocalTool) -> LocalTool | None:
    if holds(agreed, "tool", tool.name):
        with contextlib.suppress(Denied):
            own = {"name": tool.name, "description": tool.description, "inputSchema": tool.schema}
            shown = narrowed_tool(own, as_shown(_fitting(agreed, tool), Schema(tool.schema)))
            return tool._replace(description=shown["description"], schema=shown["inputSchema"])
    return None


def _fitting(agreed: Agreement, tool: LocalTool) -> Agreement:
    """The terms for that tool alone. A rule on an argument that it lacks would restrict nothing."""
    try:
        return terms_for(agreed, tool.name, misfits(agreed, {tool.name: tool.schema}))
    except Denied as denial:
        _warn_once(str(denial))
        raise


@lru_cache(100)
def _warn_once(problem: str) -> None:
    _log.warning("withheld: %s", printable(problem))


def _refuse_unlisted(final: Mapping[str, object], marks: Marks, schema: Schema) -> None:
    """Rules and marks go by the schema's names, so they would miss a value under another."""
    listed = schema.names or ()
    for name in () if schema.is_open else final:
        if name not in listed:
            problem = f"the argument {name[:80]!r} cannot be checked: the tool's schema lacks it"
            raise Denied(problem, code="unenforceable")
    for place in marks:
        inner = schema
        for step in map(str, place):
            # A dotted name passes through lists.
            for _ in range(_DEEPEST_LISTS):
                inner = inner.item() if inner.states("items") and not inner.names else inner
            if not (inner.is_open or step in (inner.names or ())):
                name = ".".join(map(str, place))[:80]
                problem = f"the marked path {name!r} cannot be checked: the tool's schema lacks it"
                raise Denied(problem, code="unenforceable")
            inner = inner.member(step)


def _refuse_misspelt(names: Collection[str], tool: str) -> None:
    """Beside `"*"`, marks under a wrong name would leave the tool's paths free."""
    for name in () if tool in names else names:
        if re.sub(r"[\s_.-]", "", name.casefold()) == re.sub(r"[\s_.-]", "", tool.casefold()):
            raise Denied(f"`paths` has {name!r}, and the tool is {tool!r}", code="unenforceable")


def _refusal(tool: LocalTool, error: Exception) -> str:
    if isinstance(error, Error):
        return as_text(error)
    _log.error("the check of a call to %r failed", tool.name, exc_info=error)
    return as_text(Denied("the call could not be checked, so it was not made", code="internal"))
