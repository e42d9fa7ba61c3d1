"""What a program asks of a call, and the grant that it asks under."""

import math
import time
from collections.abc import Mapping
from typing import Any, Final, NamedTuple, Protocol

from capneg._client.sessions import to_exact_json, to_json
from capneg_schemas.decision import Agreement
from capneg_schemas.errors import Denied, InvalidInput
from capneg_schemas.signing import PrivateKey

_LONGEST_TOOL: Final = 1024
_LONGEST_SECONDS: Final = 10**9


class Ticket(NamedTuple):
    """What a call needs of a grant."""

    grant_id: str
    provider: str
    token: str
    issued_at: int
    expires_at: int
    key: PrivateKey
    agreed: Agreement | None


class Renewals(Protocol):
    """The later grants of a lease."""

    def latest(self) -> Ticket | None: ...

    def ending(self) -> Denied | None:
        """Why a call that runs under it need not wait for a renewal."""

    async def current(self, order: "Order") -> Ticket:
        """Waits out a gap as a new call does, or raises why the lease has no grant."""

    async def after(self, ticket: Ticket) -> Ticket: ...


class Order:
    """What the program asked for, checked. With no `tool`, that is the list of tools."""

    def __init__(
        self,
        tool: str | None,
        arguments: Mapping[str, Any] | None,
        timeout: float | None,
        wait: float = 0,
        *,
        streams: bool = False,
        renewals: Renewals | None = None,
    ) -> None:
        if timeout is not None and not (_is_seconds(timeout) and timeout > 0):
            raise InvalidInput("must be a number of seconds above 0", field="timeout")
        if not _is_seconds(wait):
            raise InvalidInput("must be a number of seconds from 0 up", field="wait")
        if not (arguments is None or isinstance(arguments, (dict, Mapping))):
            raise InvalidInput("expected a mapping of names to values", field="arguments")
        try:
            self.arguments = to_exact_json(dict(arguments or {}))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InvalidInput(f"cannot be sent as JSON: {error}", field="arguments") from None
        self.tool = tool
        self.timeout = timeout and min(timeout, _LONGEST_SECONDS)
        self.wait = min(wait, _LONGEST_SECONDS)
        self.streams = streams
        self.renewals = renewals
        self.trace: dict[str, str] = {}
        self._deadline = time.monotonic() + (self.timeout or math.inf)

    @property
    def left(self) -> float:
        return max(0, self._deadline - time.monotonic())

    def check_size(self, most: int) -> None:
        if (size := len(self.arguments) + len(to_json(self.tool))) > most:
            problem = f"they take {size:,} bytes, but NATS has room for {most:,}"
            raise InvalidInput(problem, field="arguments", code="too_large")


def tool_name(tool: object) -> str:
    if not (isinstance(tool, str) and 0 < len(tool) <= _LONGEST_TOOL and tool.isprintable()):
        raise InvalidInput("expected the name of a tool", field="tool")
    return str.__str__(tool)


def _is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= 0
