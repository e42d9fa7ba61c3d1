"""How an exchange with an upstream server fails."""

import contextlib
import copy
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from capneg_schemas.errors import Error, InvalidInput, Unavailable


class UpstreamError(Unavailable):
    """The message may go to a gateway's callers, so it never holds the server's address.

    `detail` words the same failure for the operator, to follow the server's name.
    """

    code = "upstream"

    def __init__(self, message: str, detail: str | None = None) -> None:
        super().__init__(message)
        self.detail = detail or message

    def for_operator(self, source: str) -> Error:
        named = copy.copy(self)
        named.args, named.code = (f"{source}: {self.detail}",), Unavailable.code
        return named


class Unreachable(UpstreamError):
    """No connection could be made."""


class Unusable(UpstreamError):
    """Asking again will not help, as with a reply past a limit or a command that cannot start."""

    def for_operator(self, source: str) -> Error:
        return InvalidInput(self.detail, source=source)


class ExchangeFailed(UpstreamError):
    """The server was reached, but this exchange failed. Another may work."""


class NoReply(ExchangeFailed):
    """The server did not answer in time."""


class BrokeOff(ExchangeFailed):
    """The connection failed before the answer was whole."""


class ErrorAnswer(ExchangeFailed):
    """The server answered with a JSON-RPC error, or with an HTTP `status` that is no success.

    `reply` is the JSON-RPC message that holds the error, if there is one. `asked_wait` is how
    many seconds its `Retry-After` asks for, if it has one.
    """

    def __init__(
        self,
        message: str,
        detail: str | None = None,
        *,
        status: int | None = None,
        reply: dict[str, Any] | None = None,
        asked_wait: float | None = None,
    ) -> None:
        super().__init__(message, detail)
        self.status = status
        self.reply = reply
        self.asked_wait = asked_wait
        error = reply.get("error") if reply else None
        self.rpc_error: dict[str, Any] = error if isinstance(error, dict) else {}
        self.rpc_code: object = self.rpc_error.get("code")

    @property
    def is_overload(self) -> bool:
        """Whether it says nothing about the request: the server is busy, or down behind a proxy."""
        return self.status in (429, 502, 503, 504)

    @property
    def is_rate_limit(self) -> bool:
        return self.status == HTTPStatus.TOO_MANY_REQUESTS or (
            self.is_overload and self.asked_wait is not None
        )


@contextlib.contextmanager
def for_operator(source: str) -> Iterator[None]:
    """Reword the block's failures for the operator, who may be told which server it was."""
    try:
        yield
    except UpstreamError as error:
        raise error.for_operator(source) from None
