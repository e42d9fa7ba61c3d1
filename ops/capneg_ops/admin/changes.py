"""Every change that an operator can make is a function marked with `change`.

The mark says which role it needs, and has it recorded in the audit under its author's name.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, Final, NamedTuple, ParamSpec, Protocol, TypeVar

from capneg_schemas.operators import Role


class Change(NamedTuple):
    action: str
    role: Role
    function: Callable[..., Awaitable[Any]]


class Performer(Protocol):
    async def perform(self, change: Change, arguments: dict[str, Any]) -> Any: ...


CHANGES: Final[dict[str, Change]] = {}

C = TypeVar("C", bound=Performer)
P = ParamSpec("P")
R = TypeVar("R")


def change(
    action: str, role: Role
) -> Callable[
    [Callable[Concatenate[C, P], Awaitable[R]]], Callable[Concatenate[C, P], Coroutine[Any, Any, R]]
]:
    """The function takes a `Control` first. It may run in the controller, so it touches no file,
    and msgspec can convert its other arguments and its result. The audit keeps the arguments."""

    def mark(
        function: Callable[Concatenate[C, P], Awaitable[R]],
    ) -> Callable[Concatenate[C, P], Coroutine[Any, Any, R]]:
        marked = CHANGES[action] = Change(action, role, function)

        @functools.wraps(function)
        async def ordered(control: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
            bound = inspect.signature(function).bind(control, *args, **kwargs)
            bound.apply_defaults()
            result: R = await control.perform(marked, dict(list(bound.arguments.items())[1:]))
            return result

        return ordered

    return mark
