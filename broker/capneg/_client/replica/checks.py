"""Hold a call of a served function to its grant's agreement."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Final, NamedTuple
from weakref import WeakValueDictionary

import msgspec
from cachetools import LRUCache

from capneg._client.call_shape import CallShape
from capneg._client.judging import Used, as_shown, judge, needs_disk, terms_for
from capneg._client.replica.functions import Function
from capneg._paths import Protected
from capneg._tools import (
    Misfit,
    check_size,
    has_terms,
    misfits,
    narrowed_tool,
    refuse_misfits,
    unmeasured_limits,
)
from capneg_schemas.calls import Dues, counts_calls
from capneg_schemas.decision import Agreement, digests_in, holds
from capneg_schemas.documents import (
    Descriptor,
)
from capneg_schemas.encoding import UNREADABLE
from capneg_schemas.errors import Denied, InvalidInput, Unavailable

__all__ = ["Catalogue", "Checked", "Used", "asks_no_more"]

_MOST_AGREEMENTS: Final = 256
_THREADS_OF_A_HOLDER: Final = 2
_BRIEF_BYTES: Final = 2048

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
                    terms = as_shown(self._terms(agreed, name), function.callee.schema)
                    shown = narrowed_tool(function.definition, terms)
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
        callee = function.callee
        is_bare = not (has_terms(terms) or function.accesses or terms.scope.is_restricted)

        def check() -> Checked:
            bound = function.bind(given)
            if is_bare:
                return Checked(function, bound, given, None)
            judged = judge(terms, callee, given, bound, self._protected, self._cwd, used)
            return Checked(function, bound, *judged)

        # Aside if it may wait for the disk, or if there is much to parse.
        is_brief = is_bare or (len(sent) <= _BRIEF_BYTES and not needs_disk(terms, callee))
        function.check_ready()
        return check() if is_brief and function.binds_quickly else await self._aside(holder, check)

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
        return terms_for(agreed, tool, self._misfits[id(agreed)][1])


def asks_no_more(later: Dues | None, paid: Dues | None) -> bool:
    """Whether a call that has settled `paid` owes nothing under a later grant."""
    if later is None or paid is None:
        return later is None
    return paid.needs_confirmation >= later.needs_confirmation and all(
        any(old.meter == new.meter and old.most <= new.most for old in paid.budgets)
        for new in later.budgets
    )
