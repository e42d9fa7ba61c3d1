"""The ways in which a call fails, split by what the caller should do next.

`Rejected` carries a decision, and so is defined beside that.
"""

from typing import Any


class Error(Exception):
    """The base of every capneg error. `code` is stable; the message is for people."""

    code: str = "error"

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        # Exception's own method calls the constructor with the message alone.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class InvalidInput(Error):
    """Something is malformed. `source` is the file or document, `field` the place in it."""

    code = "invalid_input"

    def __init__(
        self,
        problem: str,
        *,
        field: str | None = None,
        source: str | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(": ".join(filter(None, (source, field, problem))), code=code)
        self.problem = problem
        self.field = field
        self.source = source


class Unavailable(Error):
    """No answer for now. Try again after `retry_after` seconds."""

    code = "unavailable"

    def __init__(self, message: str, *, code: str | None = None, retry_after: float = 1.0) -> None:
        super().__init__(message, code=code)
        self.retry_after = retry_after


class Denied(Error):
    """A grant does not permit the call.

    For `needs_confirmation`, `id` is that of the request that a person has to answer. For
    `over_budget`, `retry_after` is the seconds until the call would fit, if it ever will.
    """

    code = "denied"

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        id: str | None = None,  # noqa: A002
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message, code=code)
        self.id = id
        self.retry_after = retry_after


class CallFailed(Error):
    """The provider's function ran and raised."""

    code = "call_failed"
