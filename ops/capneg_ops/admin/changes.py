"""Every change that an operator can make is a function marked with `change`.

The mark says which role it needs, and has it recorded in the audit under its author's name.
"""

import functools
import inspect
import typing
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, Final, NamedTuple, ParamSpec, Protocol, TypeVar

import msgspec

from capneg_schemas.documents import Check, Part, convert
from capneg_schemas.encoding import UNREADABLE
from capneg_schemas.errors import Denied, InvalidInput
from capneg_schemas.operators import Operator, Role


class Change(NamedTuple):
    action: str
    role: Role
    function: Callable[..., Awaitable[Any]]

    def check_author(self, author: Operator) -> None:
        author.require(self.role, self.action)
        # A token passes through a browser and a dashboard, and the page needs no more.
        if author.through and self.role == "admin":
            problem = f"{self.action} needs an admin's credentials, not a {author.through} token"
            raise Denied(problem, code="forbidden")

    def read_arguments(self, data: bytes) -> dict[str, Any]:
        """From an order, by the function's annotations. Documents and names get every check."""
        signature, hints = inspect.signature(self.function), self._hints()
        try:
            bound = signature.bind(None, **msgspec.json.decode(data, type=dict[str, Any]))
        except (TypeError, *UNREADABLE) as error:
            raise InvalidInput(str(error)[:200], source=self.action) from None
        bound.apply_defaults()
        arguments = {}
        for name, value in list(bound.arguments.items())[1:]:
            try:
                if value is not None and _has_checks(hints[name]):
                    arguments[name] = convert(value, hints[name], name)
                else:
                    arguments[name] = msgspec.convert(value, hints[name])
            except UNREADABLE as error:
                raise InvalidInput(str(error)[:200], source=self.action, field=name) from None
        return arguments

    def read_result(self, data: bytes) -> Any:
        return msgspec.json.decode(data, type=self._hints()["return"])

    def _hints(self) -> dict[str, Any]:
        return typing.get_type_hints(self.function, include_extras=True)


def _has_checks(hint: object) -> bool:
    is_document = inspect.isclass(hint) and issubclass(hint, Part)
    return is_document or isinstance(hint, Check) or any(map(_has_checks, typing.get_args(hint)))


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
    and msgspec can convert its other arguments and its result. The audit keeps the arguments.

    They come from a client there, so it checks whatever their annotations do not. Its module is in
    this package, all of which the controller loads."""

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
